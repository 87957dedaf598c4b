"""Builds the package bicc_rcc from the checkout. pyproject.toml hands this step to setuptools.

The checkout's files import each other by plain names, such as `data` and `model`, which a user's files have too.
In the package, `import update` becomes `from bicc_rcc import update`, and `from data.rows import ...` becomes
`from bicc_rcc.data.rows import ...`. Nothing else changes, and no line moves.
"""

import ast
import shutil
from pathlib import Path

from setuptools.command.build_py import build_py


class BuildPackage(build_py):
    def run(self) -> None:
        if self.editable_mode:  # `pip install -e` runs the checkout as it is
            return
        package = Path(self.build_lib, "bicc_rcc")
        shutil.rmtree(package, ignore_errors=True)  # or the files of an earlier build would ship too
        super().run()
        ours = {path.stem for path in package.iterdir()}
        for path in package.rglob("*.py"):
            path.write_bytes(_with_package_imports(path, ours))
        (package / "__init__.py").touch()

    def get_source_files(self) -> list[str]:
        """What an sdist holds."""
        return [*super().get_source_files(), ".ci/package.py"]


def _with_package_imports(path: Path, ours: set[str]) -> bytes:
    source = path.read_bytes()
    lines = source.splitlines(keepends=True)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and not node.level and str(node.module).split(".")[0] in ours:
            old, new = b"from ", b"from bicc_rcc."
        elif isinstance(node, ast.Import) and any(alias.name.split(".")[0] in ours for alias in node.names):
            if len(node.names) > 1 or "." in node.names[0].name:
                raise ValueError(f"{path}:{node.lineno}: write `import update` or `from harness import run`")
            old, new = b"import ", b"from bicc_rcc import "
        else:
            continue
        line = lines[node.lineno - 1]
        lines[node.lineno - 1] = line[: node.col_offset] + line[node.col_offset :].replace(old, new, 1)
    return b"".join(lines)
