"""The code that decides a run's results: ours, the script that was run, and the reward with its local imports.

A run keeps a copy of it, and a checksum of each file in which comments, docstrings and layout do not count.
"""

import ast
import importlib.util
import re
import sys
import sysconfig
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from os.path import commonpath
from pathlib import Path
from typing import Any, NamedTuple

from configurator import flag_nodes
from harness.files import atomic, value_checksum

VERSION = "0.2.0"
ROOT = Path(__file__).resolve().parent.parent

_PYTHON = Path(sysconfig.get_path("stdlib")).resolve()
_LIBRARIES = ("torch", "transformers")  # too large to follow, even where they are installed from a checkout
_PACKAGE = "bicc_rcc."  # begins our imports in the installed package, and not in a checkout
_SCRIPT = "script/"
_REWARD = "reward/"

# Our files that only launch, store or show a run. All else that train.py imports is its code.
_AROUND = """
    __init__.py __main__.py configurator.py compare.py eval.py pretrained/hub.py
    harness/checkpoint.py harness/code.py harness/dry_run.py harness/estimate.py harness/exports.py harness/files.py
    harness/launch.py harness/metrics.py harness/plots.py harness/resume.py harness/runfolder.py harness/settings.py
    harness/signals.py harness/trackers.py harness/variance.py harness/intervals.py harness/responses.py
"""


class Source(NamedTuple):
    path: Path
    contents: bytes  # as they were at the start, since the file may be edited for the next run while this one loads
    checksum: int


Code = dict[str, Source]  # by names such as "update.py", "script/parting.py" and "reward/judge.py"


def program_code() -> Code:
    """Ours, and the script that was run, if that is the user's own."""
    code = {}
    unimported = [ROOT / "harness/prompts.py", *ROOT.glob("engine/*.c")]  # by train.py and the rest of its code
    for path, source in _with_imports([ROOT / "train.py", *unimported], known=()).items():
        name = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else _SCRIPT + path.name
        code[name] = source
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()  # a notebook has none
    if _is_local(script):
        code |= _users_code(_SCRIPT, [script], code)
    return code


def with_reward(code: Code, files: list[Path]) -> Code:
    """Call this once the reward is imported, since that decides where its own imports are found."""
    return code | _users_code(_REWARD, [file.resolve() for file in files], code)


def _users_code(prefix: str, entries: list[Path], known: Code) -> Code:
    sources = _with_imports(entries, [source.path for source in known.values()])
    if not sources:
        return {}
    folder = commonpath([path.parent for path in sources])
    return {prefix + path.relative_to(folder).as_posix(): source for path, source in sources.items()}


def checksums(code: Code) -> dict[str, int]:
    return {name: code[name].checksum for name in sorted(code)}


def changed_files(then: dict[str, int], now: dict[str, int]) -> list[str]:
    """The names that differ between two sets of checksums. A file that only has another name is the same."""
    edited = [name for name in then.keys() & now.keys() if then[name] != now[name]]
    gone = [name for name in then.keys() - now.keys() if then[name] not in now.values()]
    new = [name for name in now.keys() - then.keys() if now[name] not in then.values()]
    return sorted(edited + gone + new)


def edits_since(config: dict[str, Any], code: Code) -> list[str]:
    """The files that differ from those of a stored run, apart from what an upgrade has brought."""
    if "code" not in config:
        return []
    changed = changed_files(config["code"], checksums(code))
    if config["version"] == VERSION:
        return changed
    examples = [name for name in config["code"] if name in code and code[name].path.parent == ROOT / "examples"]
    return [name for name in changed if name.startswith((_SCRIPT, _REWARD)) and name not in examples]


def copy_name(code: Code) -> str:
    """The place of the copy in a run's folder. Other code has another place, so no copy is ever replaced."""
    numbers = sorted(checksums(code).values())
    return f"code/{value_checksum(numbers):08x}"


def keep_copy(code: Code, run: Path) -> None:
    folder = run / copy_name(code)
    if folder.exists():
        return
    with atomic(folder) as partial:
        for name, source in code.items():
            copy = partial / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            is_private = source.path.exists() and not source.path.stat().st_mode & 0o044  # as a file of keys may be
            copy.touch(0o600 if is_private else 0o666)
            copy.write_bytes(source.contents)


# Following import statements, also those inside functions that have not yet run


def _with_imports(entries: list[Path], known: Collection[Path]) -> dict[Path, Source]:
    around = {ROOT / name for name in _AROUND.split()}
    sources: dict[Path, Source] = {}
    waiting = list(entries)
    while waiting:
        path = waiting.pop()
        if path in sources or path in known or path in around:
            continue
        contents = path.read_bytes()
        checksum, imports = _parse(contents, path.suffix, has_flags=path == ROOT / "train.py")
        sources[path] = Source(path, contents, checksum)
        files = {file for name in imports for file in _files_of(name, path)}
        waiting += filter(_is_local, sorted(files - sources.keys()))
    return sources


def _files_of(name: str, importer: Path) -> Iterator[Path]:
    """The files that importing a dotted name may run. Nothing is imported."""
    parts = name.lstrip(".").split(".")
    dots = len(name) - len(name.lstrip("."))
    if dots:
        folders = list(importer.parents[dots - 1 : dots])
    elif spec := _find_spec(parts.pop(0)):
        folders = [Path(folder).resolve() for folder in spec.submodule_search_locations or []]
        if spec.has_location and spec.origin:
            yield Path(spec.origin).resolve()
    else:
        return
    for folder in folders:
        yield folder / "__init__.py"
        for part in parts:
            yield folder / f"{part}.py"
            yield folder / part / "__init__.py"
            folder = folder / part


def _find_spec(top_level: str) -> ModuleSpec | None:
    if top_level in _LIBRARIES:
        return None
    with suppress(ValueError):  # __main__, for one, may have no spec
        return importlib.util.find_spec(top_level)
    return None


def _is_local(path: Path) -> bool:
    """Whether this is a file of ours or of the user's, and not of Python, an installed package or its command."""
    if not path.is_file():  # first, since most candidates do not exist and the rest is slow
        return False
    parts = path.relative_to(ROOT).parts if path.is_relative_to(ROOT) else path.parts
    is_installed = "site-packages" in parts or "dist-packages" in parts
    is_command = path.parent.name == "bin" and path.name in ("bicc-rcc", "pytest")
    return not (is_installed or is_command or path.is_relative_to(_PYTHON))


# What a file says


@cache
def _parse(contents: bytes, suffix: str, has_flags: bool) -> tuple[int, list[str]]:
    """A file's checksum, and the dotted names that it imports."""
    if suffix == ".c":
        return zlib.crc32(re.sub(rb"//[^\n]*|/\*.*?\*/|\s", b"", contents, flags=re.DOTALL)), []
    try:
        module = ast.parse(contents)
    except (SyntaxError, ValueError):  # such as a compiled module
        return zlib.crc32(contents), []
    if has_flags:  # their values are settings, which a run compares by themselves
        for flag in flag_nodes(module).values():
            module.body.remove(flag)
    imports = [name for node in ast.walk(module) for name, _ in _imported(node)]
    return value_checksum(_meaning(module)), imports


def _imported(node: ast.AST) -> list[tuple[str, str | None]]:
    """The dotted name of all that an import statement takes, each with its `as` name."""
    if isinstance(node, ast.Import):
        return [(alias.name, alias.asname) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        module = "." * node.level + (f"{node.module}." if node.module else "")
        return [(module + alias.name, alias.asname) for alias in node.names]
    return []


def _meaning(node: Any) -> Any:
    """The syntax tree as plain values. It leaves out empty fields, since each version of Python has others."""
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    if imported := _imported(node):
        return [(name.removeprefix(_PACKAGE), alias) for name, alias in imported]
    fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
    return type(node).__name__, [(name, value) for name, value in fields if value not in (None, [])]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
