"""The package, built from an sdist, and used by someone whose own files have the names of ours."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from tiny import ROOT, flags, launcher, log

import train
from harness.code import training_code

SHIPPED = ["*.py", "config/*.py", "data/*.py", "engine/*.py", "engine/*.c", "harness/*.py", "pretrained/*.py"]
NAMES = ["data", "metrics", "model", "reward", "train", "engine", "harness"]
REWARD = f"""
import multiprocessing, zlib
from concurrent.futures import ProcessPoolExecutor
import {", ".join(NAMES)}
from bicc_rcc.reward import is_correct

def coin(text):
    assert all(module.MINE for module in ({", ".join(NAMES)})) and is_correct(r"\\boxed{{1}}", "1")
    return zlib.crc32(text.encode()) % 2

def without_workers(completions, **kwargs):
    return [coin(completion[0]["content"]) for completion in completions]

def f(completions, **kwargs):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(coin, [completion[0]["content"] for completion in completions]))
"""
IMPORT_ALL = """
import importlib, pkgutil, runpy, sys, bicc_rcc
from bicc_rcc.data import load_problems
from bicc_rcc.pretrained import find_model, load_model

for module in pkgutil.walk_packages(bicc_rcc.__path__, "bicc_rcc."):
    importlib.import_module(module.name)
assert load_problems("arithmetic") and not any("bicc_rcc" in folder for folder in sys.path)
runpy.run_path(sys.argv[1])
sys.argv[:2] = ["bicc-rcc"]
bicc_rcc.__main__.main()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    left_out = shutil.ignore_patterns(".git", ".venv", ".*_cache", "*.egg-info", "out", "tests", "docs", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", f"--outdir={folder}"], cwd=source, check=True)
    install = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "-t", folder / "site"]
    subprocess.run([sys.executable, *install, *folder.glob("*.whl")], check=True)
    return folder / "site"


@pytest.fixture
def as_user(site, tmp_path):
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/mine.py").write_text(REWARD)
    for name in NAMES:
        (tmp_path / f"rewards/{name}.py").write_text("MINE = True")
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong file was imported')")

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and "gcc could not" not in done.stderr, done.stdout + done.stderr

    return run


def test_the_package_is_the_checkout_under_one_name(site):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bicc_rcc", "bin"}
    package = site / "bicc_rcc"
    names = {path.relative_to(ROOT) for pattern in SHIPPED for path in ROOT.glob(pattern)}
    shipped = {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}
    assert {str(name) for name in shipped ^ names} == {"__init__.py"}
    for name in names:
        text = (package / name).read_text().replace("from bicc_rcc import ", "import ")
        assert text.replace("from bicc_rcc.", "from ") == (ROOT / name).read_text()


def test_ranks_and_their_workers_import_the_users_own_modules(site, as_user, tiny, tmp_path):
    argv = flags(tiny, "out", reward="rewards/mine.py:f", max_steps=1)
    as_user(*launcher(2), "-m", "bicc_rcc", "train", "config/arithmetic.py", *argv)
    assert 0 < log(tmp_path / "out")[0]["reward"] < 1
    code = json.loads((tmp_path / "out/config.json").read_text())["code"]
    in_the_checkout = training_code([], vars(train)).checksums
    assert {name: crc for name, crc in code.items() if not name.startswith("reward/")} == in_the_checkout
    assert {f"reward/{name}.py" for name in NAMES} < code.keys()
    evaluate = ["eval", "--model=out/model", "--limit=3"]
    as_user(sys.executable, "-c", IMPORT_ALL, ROOT / "examples/trl_bicc.py", *evaluate)
    assert json.loads((tmp_path / "eval.json").read_text())["arithmetic"]["problems"] == 3


def test_so_do_the_runs_of_a_comparison(site, as_user, tiny, tmp_path):
    common = " ".join(flags(tiny, "unused", reward="rewards/mine.py:without_workers", max_steps=1))
    as_user(site / "bin/bicc-rcc", "compare", "--arms=a:", "--seeds=0", "--metric=reward", f"--common={common}")
    assert 0 < log(tmp_path / "out/compare/a/seed0")[0]["reward"] < 1


def test_the_pinned_and_the_oldest_versions_are_within_the_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}
    pins = {}
    for name in ("requirements.txt", "requirements-oldest.txt"):
        pins[name] = dict(line.split("==") for line in (ROOT / name).read_text().splitlines() if "==" in line)
        assert all(version in ranges[package] for package, version in pins[name].items() if package in ranges)
    for package in ranges.keys() - {"numpy", "regex"}:  # their low ends have no release for Python 3.14
        low_end = next(bound.version for bound in ranges[package] if bound.operator == ">=")
        assert Version(pins["requirements-oldest.txt"][package]) == Version(low_end)
