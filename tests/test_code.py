"""A run knows its code, and goes on under other code only when asked."""

import json
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest
from test_checkpoint import contents
from tiny import ROOT, flags, log

import train
from harness import code

SMALL = dict(prompts_per_step=2, max_new_tokens=4)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the trainer, whose files the run reads as its own. Editing it does not change what runs here."""
    root = tmp_path / "checkout"
    for pattern in ("*.py", "data/*.py", "engine/*.[pc]*", "harness/*.py", "pretrained/*.py", "examples/parting.py"):
        for path in ROOT.glob(pattern):
            (root / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, root / path.relative_to(ROOT))
    found = code._files_of

    def in_the_copy(name, importer):
        for path in found(name, importer):
            is_ours = path.is_relative_to(ROOT) and ".venv" not in path.parts
            yield root / path.relative_to(ROOT) if is_ours else path

    monkeypatch.setattr(code, "ROOT", root)
    monkeypatch.setattr(code, "_files_of", in_the_copy)
    return root


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def go(tiny, out):
    def train_to(step, **changes):
        train.main(flags(tiny, out, **SMALL, max_steps=step, **changes))
        return json.loads((out / "config.json").read_text())

    return train_to


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def append(path, text="EDITED = 1\n"):
    path.write_text(path.read_text() + text)


def run_as(monkeypatch, script):
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__file__=str(script)))


def test_edited_code_stops_a_run_until_the_change_is_recorded(checkout, go, out):
    first = go(1)
    original = (checkout / "update.py").read_bytes()
    append(checkout / "update.py")
    append(checkout / "engine/tree.py")
    before = contents(out)
    for options in (dict(step=1), dict(step=1, change_code=True), dict(step=2), dict(step=2, dry_run=True)):
        with pytest.raises(SystemExit, match=r"differs in engine/tree.py, update.py;.*--out_dir.*--change_code=true"):
            go(**options)
    assert contents(out) == before

    second = go(2, change_code=True)
    copies = {"from": first["code_copy"], "to": second["code_copy"]}
    assert second["changes"] == [
        {"after_step": 1, "setting": "code", "files": ["engine/tree.py", "update.py"]} | copies
    ]
    assert (out / first["code_copy"] / "update.py").read_bytes() == original
    assert (out / second["code_copy"] / "update.py").read_bytes() == (checkout / "update.py").read_bytes()
    assert go(3)["changes"] == second["changes"]


@pytest.mark.parametrize(
    "name, old, new, counts",
    [
        ("rcc.py", '"""', '"""Other words. ', False),
        ("train.py", "# The method", "\n\n# Our method", False),
        ("train.py", "grad_clip: float = 1.0", "grad_clip: float = 2.0", False),  # it is a change of setting
        ("train.py", "import rollout", "from bicc_rcc import rollout", False),
        ("update.py", "from rollout import", "from bicc_rcc.rollout import", False),
        ("engine/kernels.c", "#include", "// A remark.\n#include", False),
        ("harness/plots.py", "\nimport", "\nX = 1\nimport", False),
        ("compare.py", "\nimport", "\nX = 1\nimport", False),
        ("train.py", "0.45", "0.4", True),
        ("train.py", "min(1.0, step", "min(1, step", True),
        ("train.py", "extra_loss = None", "extra_loss = 0", True),
        ("train.py", "import rollout", "import update as rollout", True),
        ("reward.py", "\nimport", "\nLIMIT: int = 1\nimport", True),
        ("engine/kernels.c", "#include", "#define X 1\n#include", True),
        ("harness/grading.py", "\nimport", "\nX = 1\nimport", True),
        ("data/problems.py", "def pick(", "def pick(x, ", True),
    ],
)
def test_only_what_can_change_a_result_counts(checkout, name, old, new, counts):
    before = code.checksums(code.program_code())
    edit(checkout / name, old, new)
    assert code.changed_files(before, code.checksums(code.program_code())) == [name] * counts


def test_an_edited_default_is_a_change_of_setting(go, monkeypatch):
    go(1)
    monkeypatch.setattr(train, "grad_clip", 2.0)
    with pytest.raises(SystemExit, match="goes on with --grad_clip=1.0"):
        go(2)
    assert go(2, grad_clip=1.0)["changes"] == []


def test_the_record_does_not_depend_on_where_the_checkout_lies(request):
    here = code.checksums(code.program_code())
    request.getfixturevalue("checkout")
    assert code.checksums(code.program_code()) == here
    assert {"train.py", "update.py", "bicc.py", "rcc.py", "rollout.py", "model.py", "reward.py"} < here.keys()


def test_train_py_does_not_take_over_the_run_of_another_script(tiny, go, out):
    options = dict(bicc=False, rcc=False)
    command = [sys.executable, "-m", "examples.parting", *flags(tiny, out, **SMALL, max_steps=1, **options)]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with pytest.raises(SystemExit, match="differs in script/parting.py;"):
        go(2, **options)
    assert next(out.glob("code/*/script/parting.py")).read_bytes() == (ROOT / "examples/parting.py").read_bytes()


def test_all_that_a_reward_imports_from_its_own_project_counts(go, out, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    files = {
        "judge.py": "import json, torch, judge_keys\nfrom . import beside\n"
        "def f(response, problem):\n    from judge_kit.late import value\n    return value\n",
        "beside.py": "",
        "judge_keys.py": "KEY = 'secret'\n",
        "judge_kit/__init__.py": "",
        "judge_kit/late.py": "from .deep import value\nfrom .inner.leaf import y\n",
        "judge_kit/deep.py": "value = 1\n",
        "judge_kit/inner/__init__.py": "x = 1\n",
        "judge_kit/inner/leaf.py": "from . import x as y\n",
        "unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mine" / name).write_text(text)
    (tmp_path / "mine/judge_keys.py").chmod(0o600)
    reward = f"{tmp_path}/mine/judge.py:f"
    config = go(1, reward=reward)
    assert {name for name in config["code"] if "reward/" in name} == {f"reward/{n}" for n in files if n != "unused.py"}
    assert not (out / config["code_copy"] / "reward/judge_keys.py").stat().st_mode & 0o077

    append(tmp_path / "mine/judge.py", "# A remark.\n")
    append(tmp_path / "mine/unused.py")
    assert go(2, reward=reward)["changes"] == []
    append(tmp_path / "mine/judge_kit/deep.py")
    with pytest.raises(SystemExit, match="differs in reward/judge_kit/deep.py;"):
        go(3, reward=reward)


def test_a_later_release_goes_on_with_no_flag_but_not_under_another_script(checkout, go, tmp_path, monkeypatch):
    run_as(monkeypatch, checkout / "examples/parting.py")
    go(1)
    monkeypatch.setattr(code, "VERSION", "9.0.0")
    append(checkout / "update.py")
    append(checkout / "examples/parting.py")
    run_as(monkeypatch, checkout / "train.py")
    with pytest.raises(SystemExit, match="differs in script/parting.py;"):
        go(2)
    run_as(monkeypatch, checkout / "examples/parting.py")
    [change] = go(2)["changes"]
    assert (change["setting"], change["after_step"], change["to"]) == ("version", 1, "9.0.0")
    append(checkout / "update.py", "AGAIN = 1\n")
    with pytest.raises(SystemExit, match="differs in update.py;"):
        go(3)


def test_a_users_own_code_folder_is_left_alone(go, out):
    (out / "code").mkdir(parents=True)
    (out / "code/train.py").write_text("mine")
    copy = out / go(1)["code_copy"] / "train.py"
    assert copy.read_bytes() == (ROOT / "train.py").read_bytes()
    copy.write_text("my notes")
    go(2)
    assert ((out / "code/train.py").read_text(), copy.read_text(), len(log(out))) == ("mine", "my notes", 2)


def test_the_package_has_the_version_that_runs_record():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    from_source = project["tool"]["setuptools"].get("dynamic", {}).get("version", {}).get("attr", "")
    assert from_source.endswith("code.VERSION") or project["project"]["version"] == code.VERSION


def test_each_module_is_a_runs_code_or_is_listed_as_around_it():
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("*.py")}
    for folder in ("data", "engine", "harness", "pretrained"):
        modules |= {path.relative_to(ROOT).as_posix() for path in (ROOT / folder).glob("*.py")}
    never_run = {"reference.py", "harness/differences.py"}
    assert modules - code.program_code().keys() - set(code._AROUND.split()) == never_run
