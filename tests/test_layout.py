"""The root's files, the four folders, and the direction of imports."""

import ast
import re
from graphlib import TopologicalSorter

from tiny import ROOT

LAYERS = [  # an import points down this list, or stays in its row
    "train eval compare reference __main__",
    "harness",
    "data",
    "pretrained",
    "update",
    "rollout",
    "model",
    "engine",
    "bicc rcc reward configurator",
]
FOLDERS = {"data", "engine", "harness", "pretrained"}
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
PATHS = [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in PATHS}


def imported(path):
    """Each module of ours that the file imports, with the name that it takes from there."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((alias.name, "") for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield (inner, "") if inner in MODULES else (node.module, alias.name)


def test_the_root_has_twelve_files_and_each_folder_one_level():
    assert {path.stem for path in ROOT.glob("*.py")} == DEPTH.keys() - FOLDERS and len(DEPTH) == 12 + 4
    assert all(module.count(".") <= 1 for module in MODULES)


def test_imports_point_down_and_take_no_private_name():
    for module, path in MODULES.items():
        depth = DEPTH[module.partition(".")[0]]
        for other, name in imported(path):
            assert depth <= DEPTH[other.partition(".")[0]], f"{module} imports {other}"
            assert depth < len(LAYERS) - 1, f"{module} must work when it is copied alone"
            assert not name.startswith("_"), f"{module} imports {name}"


def test_imports_form_no_cycle():
    graph = {module: {other for other, _ in imported(path)} for module, path in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_test_file_imports_another():
    """The text is searched, so that an import in a script that a test writes counts too."""
    imports_a_test = re.compile(r"\b(?:from|import) (?:tests\.|tests import )?test_\w+")
    files = [*ROOT.glob("tests/*.py"), *ROOT.glob("bench/*.py")]
    assert [(path.name, found) for path in files for found in imports_a_test.findall(path.read_text())] == []
