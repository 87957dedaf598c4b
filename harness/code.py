"""The code behind a number: a checksum of each file that can change a gradient or a score.

Those are the files listed here, the reward, and any file whose functions have replaced ours, each with the local
files that it imports. Comments, docstrings and layout do not count. A run keeps a copy of the listed files alone,
since a user's may hold a secret.
"""

import ast
import importlib.util
import inspect
import re
import sys
import sysconfig
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, is_dataclass
from functools import cache, partial
from os.path import commonpath
from pathlib import Path
from typing import Any

from configurator import flag_nodes
from harness.files import atomic, value_checksum

VERSION = "0.3.0"
ROOT = Path(__file__).resolve().parent.parent
SCRIPT = "script/"  # begins the name of a file whose functions have replaced ours
REWARD = "reward/"  # begins the name of a reward's file

_GRADING = ("reward.py", "harness/grading.py", "harness/custom_rewards.py")
_SCORING = (  # these sample or grade an answer
    *_GRADING,
    *("model.py", "rollout.py", "harness/evaluation.py", "harness/origin.py", "harness/responses.py"),
    *("engine/attention.py", "engine/chat.py", "engine/cuda_graphs.py", "engine/kernels.c", "engine/kernels.py"),
    *("engine/lora.py", "engine/precision.py", "engine/transformers_model.py", "engine/tree.py"),
    *("pretrained/decoder.py", "pretrained/loading.py", "pretrained/other_families.py"),
)
_TRAINING = (  # these can change a gradient, and no score of a given model
    *("train.py", "update.py", "bicc.py", "rcc.py", "data/problems.py", "harness/prompts.py", "harness/run.py"),
    *("engine/logprobs.py", "engine/memory.py", "engine/passes.py", "engine/ranks.py"),
)
_AROUND = (  # these, and the rest of harness/, only read, start, store or show a run
    *("__init__.py", "__main__.py", "configurator.py", "compare.py", "eval.py", "engine/__init__.py"),
    *("data/__init__.py", "data/files.py", "data/golds.py", "data/overlap.py", "data/rows.py"),
    *("pretrained/__init__.py", "pretrained/hub.py"),
)

_PYTHON = Path(sysconfig.get_path("stdlib")).resolve()
_LIBRARIES = ("torch", "transformers")  # too large to follow, even where they are installed from a checkout
_PACKAGE = "bicc_rcc."  # begins our imports in the installed package, and not in a checkout

Checksums = dict[str, int]  # by names such as "update.py", "script/parting.py" and "reward/judge.py"


@dataclass(frozen=True)
class Code:
    checksums: Checksums
    paths: dict[str, Path]
    copies: dict[str, bytes]  # our files as they were at the start, since one may be edited while the model loads


def scoring_code(reward_files: list[Path]) -> Code:
    """All that samples or grades an answer. Call this once the reward is imported."""
    return _read_code(_SCORING, reward_files, {})


def training_code(reward_files: list[Path], train_globals: dict[str, Any]) -> Code:
    """That, and all that leads from the answers to a gradient."""
    return _read_code((*_SCORING, *_TRAINING), reward_files, {"train.py": train_globals})


def _read_code(listed: Collection[str], reward_files: list[Path], namespaces: dict[str, dict[str, Any]]) -> Code:
    # 1. Our files, and any new file that a fork's edit imports.
    ours = [ROOT / name for name in listed if (ROOT / name).is_file()]  # the CPU kernels may be deleted
    paths = {}
    for path in _with_imports(ours):
        name = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else SCRIPT + path.name
        paths[name] = path

    # 2. What a script has replaced in them, and the files that the replacements come from.
    package = __name__.removesuffix("harness.code")  # empty in a checkout
    for name in listed:
        module = sys.modules.get(package + name.removesuffix(".py").replace("/", "."))
        if module and _resolved(module.__file__ or "") == ROOT / name:
            namespaces.setdefault(name, vars(module))
    replaced, script_files = _replacements(namespaces)
    paths |= _users_files(SCRIPT, script_files, paths.values())

    # 3. The reward.
    paths |= _users_files(REWARD, [file.resolve() for file in reward_files], paths.values())
    checksums = replaced | {name: file_checksum(path) for name, path in paths.items()}
    copies = {name: paths[name].read_bytes() for name in listed if name in paths}
    return Code(dict(sorted(checksums.items())), paths, copies)


def changed_files(then: Checksums, now: Checksums) -> list[str]:
    """The names that differ between two sets of checksums. A file that only has another name is the same."""
    edited = [name for name in then.keys() & now.keys() if then[name] != now[name]]
    gone = [name for name in then.keys() - now.keys() if then[name] not in now.values()]
    new = [name for name in now.keys() - then.keys() if now[name] not in then.values()]
    return sorted(edited + gone + new)


def edits_since(then: Checksums, version: str | None, code: Code) -> list[str]:
    """The files that differ from a run's. Under another version, our own files and examples are expected to."""
    changed = changed_files(then, code.checksums)
    if version == VERSION:
        return changed
    examples = [name for name, path in code.paths.items() if name in then and path.parent == ROOT / "examples"]
    return [name for name in changed if name.startswith((SCRIPT, REWARD)) and name not in examples]


def grades(name: str) -> bool:
    """Whether this entry of the checksums is of code that grades, and not of code that samples."""
    return name in _GRADING or name.startswith((REWARD, "reward.", "grading."))


def copy_name(code: Code) -> str:
    """The place of the copy in a run's folder. Other code has another place, so no copy is ever replaced."""
    return f"code/{value_checksum(sorted(code.checksums.values())):08x}"


def keep_copy(code: Code, run: Path) -> None:
    folder = run / copy_name(code)
    if folder.exists():
        return
    with atomic(folder) as unfinished:
        for name, contents in code.copies.items():
            (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
            (unfinished / name).write_bytes(contents)


# What a script has replaced


def _replacements(namespaces: dict[str, dict[str, Any]]) -> tuple[Checksums, list[Path]]:
    """A checksum of each global that holds a user's function, as "rollout.respond", and those functions' files.

    The constants of bicc.py get one too, since a script can set its words and objectives without any function.
    """
    checksums = {}
    files = set()
    for file, namespace in namespaces.items():
        for name, value in _without_dunders(namespace).items():
            if isinstance(value, type) and _is_ours_elsewhere(value, file):
                continue
            parts = list(_parts(value, seen=set()))
            theirs = {path for path in map(_defining_file, parts) if path and _is_users(path)}
            if theirs or (file == "bicc.py" and name.isupper()):
                described = [getattr(part, "__qualname__", None) or _if_plain(part) for part in parts]
                checksums[f"{Path(file).stem}.{name}"] = value_checksum([name, described])
                files |= theirs
    return checksums, sorted(files)


def _is_ours_elsewhere(kind: type, file: str) -> bool:
    """A class that this file only imports is looked at where it is defined."""
    path = _defining_file(kind)
    return path is not None and path != ROOT / file and _is_ours(path)


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """A value, and all that it holds: its items, the methods of one of our classes, or the function that it wraps."""
    yield value
    if id(value) in seen:
        return
    seen.add(id(value))
    inside: Collection[Any] = []
    if isinstance(value, dict):
        inside = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        inside = value
    elif isinstance(value, partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, type):
        file = _defining_file(value)
        inside = _without_dunders(vars(value)).values() if file and _is_ours(file) else []
    elif is_dataclass(value):
        inside = getattr(value, "__dict__", {}).values()
    elif callable(value) or isinstance(value, property | classmethod):
        inside = [getattr(value, name) for name in ("__wrapped__", "__func__", "fget") if hasattr(value, name)]
    for item in inside:
        yield from _parts(item, seen)


def _without_dunders(namespace: Any) -> dict[str, Any]:
    """Python's own entries, such as __doc__, are left out. A method such as __init__ stays."""
    return {name: value for name, value in namespace.items() if not name.startswith("__") or inspect.isfunction(value)}


def _if_plain(value: Any) -> Any:
    return value if isinstance(value, str | int | float) else None


def _defining_file(value: Any) -> Path | None:
    """The file of a function, of a class, or of the class of any other object."""
    if inspect.isfunction(value):
        return _resolved(value.__code__.co_filename)
    kind = value if isinstance(value, type) else type(value)
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return _resolved(file) if file else None


@cache
def _resolved(file: str) -> Path:
    return Path(file).resolve()


# Whose a file is


def _is_ours(path: Path) -> bool:
    if not path.is_relative_to(ROOT):
        return False
    name = path.relative_to(ROOT).as_posix()
    return name.startswith("harness/") or name in (*_AROUND, *_SCORING, *_TRAINING)


@cache
def _is_users(path: Path) -> bool:
    """Whether this file is neither ours, nor Python's, nor that of an installed package."""
    is_installed = "site-packages" in path.parts or "dist-packages" in path.parts
    return not (is_installed or path.is_relative_to(_PYTHON) or _is_ours(path)) and path.is_file()


def _users_files(prefix: str, entries: list[Path], known: Collection[Path]) -> dict[str, Path]:
    paths = [path for path in _with_imports(entries) if path not in known]
    if not paths:
        return {}
    folder = commonpath([path.parent for path in paths])
    return {prefix + path.relative_to(folder).as_posix(): path for path in paths}


def _with_imports(entries: list[Path]) -> list[Path]:
    """These files, and the user's files that they import. sys.modules would miss an import inside a function."""
    paths = list(dict.fromkeys(entries))
    seen = set(paths)
    for path in paths:  # the list grows as it is read
        _, imports = _parse(path.read_bytes(), path.suffix, has_flags=False)
        new = {file for name in imports for file in _files_of(name, path)} - seen
        seen |= new
        paths += sorted(file for file in new if file.is_file() and _is_users(file))
    return paths


def _files_of(name: str, importer: Path) -> Iterator[Path]:
    """The files that importing a dotted name may run. Nothing is imported."""
    parts = name.lstrip(".").split(".")
    dots = len(name) - len(name.lstrip("."))
    if dots:
        folders = list(importer.parents[dots - 1 : dots])
    elif parts[0] not in (*_LIBRARIES, "__main__") and (spec := importlib.util.find_spec(parts.pop(0))):
        folders = [_resolved(folder) for folder in spec.submodule_search_locations or []]
        if spec.has_location and spec.origin:
            yield _resolved(spec.origin)
    else:
        return
    for folder in folders:
        yield folder / "__init__.py"
        for part in parts:
            yield folder / f"{part}.py"
            yield folder / part / "__init__.py"
            folder = folder / part


# What a file says


def file_checksum(path: Path) -> int:
    checksum, _ = _parse(path.read_bytes(), path.suffix, has_flags=path == ROOT / "train.py")
    return checksum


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
