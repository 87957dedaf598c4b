"""Importing a user's file or module, so that the workers which it spawns can import it too.

A file outside any package is imported from a package that stands for its folder. So it can have any name, even that
of a module which is already imported, and `from . import data` gives it the data.py beside it.
"""

import importlib
import importlib.util
import sys
import zlib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


def import_source(source: str) -> ModuleType:
    """`source` is the path of a .py file, or a module's name."""
    if not source.endswith(".py"):
        _add_to_path(Path.cwd())
        return importlib.import_module(source)
    file = Path(source).resolve()
    if (file.parent / "__init__.py").is_file():
        return _import_from_package(file)
    return _import_lone_file(file)


def _import_lone_file(file: Path) -> ModuleType:
    _add_to_path(file.parent, Path.cwd())
    name = f"{_package_for(str(file.parent))}.{file.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader  # as for any .py file
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _import_from_package(file: Path) -> ModuleType:
    """Under its dotted name, as in open_r1.rewards, unless another package has taken that."""
    top = file.parent
    while top.parent != top and (top.parent / "__init__.py").is_file():
        top = top.parent
    _add_to_path(file.parent, top.parent, Path.cwd())
    name = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    found = importlib.util.find_spec(top.name)
    if not (found and found.origin and Path(found.origin).resolve().parent == top):
        name = f"{_package_for(str(top.parent))}.{name}"
    return importlib.import_module(name)


def _add_to_path(*folders: Path) -> None:
    """At the end, so that a user's code.py or datasets.py hides nothing from torch and transformers."""
    for folder in folders:
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _package_for(folder: str) -> str:
    """The name of the package that stands for this folder. It can be imported from then on."""
    name = f"{__name__}.f{zlib.crc32(ascii(folder).encode()):08x}"
    spec = ModuleSpec(name, loader=None)
    spec.submodule_search_locations = [folder]
    sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return name


# A spawned worker inherits sys.path, and imports this file on its way to a name from _package_for.
for _folder in sys.path:
    _package_for(_folder)
