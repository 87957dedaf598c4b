"""A number knows its code. A run goes on, and its model is scored, under other code only when the user asks."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from scripts import run_script
from tiny import ROOT, config_of, contents, evaluated, log, project_flags, train_in_project

import compare
import train
from harness import code

pytestmark = pytest.mark.usefixtures("project")


def append(path, text="EDITED = 1\n"):
    Path(path).write_text(Path(path).read_text() + text)


def checksums():
    return code.training_code([], vars(train)).checksums


# The trainer's own files


def test_edited_code_stops_a_run_until_the_change_is_recorded(edit_ours):
    first = train_in_project()
    original = (ROOT / "update.py").read_bytes()
    edit_ours("update.py")
    edit_ours("engine/tree.py")
    before = contents("out")
    for options in (dict(max_steps=1), dict(max_steps=2), dict(max_steps=2, dry_run=True)):
        with pytest.raises(SystemExit, match=r"differs in engine/tree.py, update.py\..*--out_dir.*--change_code=true"):
            train_in_project(**options)
    train_in_project(change_code=True)  # the run is finished, so there is nothing to record
    assert contents("out") == before

    second = train_in_project(max_steps=2, change_code=True)
    copies = {"from": first["code_copy"], "to": second["code_copy"]}
    assert second["changes"] == [
        {"after_step": 1, "setting": "code", "files": ["engine/tree.py", "update.py"]} | copies
    ]
    assert Path("out", first["code_copy"], "update.py").read_bytes() == original
    assert b"EDITED" in Path("out", second["code_copy"], "update.py").read_bytes()
    assert train_in_project(max_steps=3)["changes"] == second["changes"]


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
def test_only_what_can_change_a_result_counts(edit_ours, name, old, new, counts):
    before = checksums()
    edit_ours(name, old, new)
    assert code.changed_files(before, checksums()) == [name] * counts


def test_relabelled_progress_bars_stop_neither_a_resume_nor_an_evaluation(edit_ours):
    train_in_project(eval_data="seen.jsonl")
    edit_ours("harness/loop.py", 'desc="train"', 'desc="my run"')
    edit_ours("harness/trackers.py", 'unit="answer"', 'unit="sample"')
    assert evaluated("--model=out/model", "--as_trained")["seen"]["changed_code"] == []
    assert train_in_project(eval_data="seen.jsonl", max_steps=2)["changes"] == []


def test_an_edited_default_is_a_change_of_setting(monkeypatch):
    train_in_project()
    monkeypatch.setattr(train, "grad_clip", 2.0)
    with pytest.raises(SystemExit, match="goes on with --grad_clip=1.0"):
        train_in_project(max_steps=2)
    assert train_in_project(max_steps=2, grad_clip=1.0)["changes"] == []


def test_the_method_and_all_of_the_engine_count():
    method = {"train.py", "update.py", "bicc.py", "rcc.py", "rollout.py", "model.py", "reward.py"}
    engine = {f"engine/{path.name}" for path in ROOT.glob("engine/[!_]*.py")}
    assert method | engine < checksums().keys()
    assert all((ROOT / name).is_file() for name in (*code._SCORING, *code._TRAINING))  # a missing one is passed over


def test_a_users_own_code_folder_is_left_alone():
    Path("out/code").mkdir(parents=True)
    Path("out/code/train.py").write_text("mine")
    copy = Path("out", train_in_project()["code_copy"], "train.py")
    assert copy.read_bytes() == (ROOT / "train.py").read_bytes()
    copy.write_text("my notes")
    train_in_project(max_steps=2)
    assert (Path("out/code/train.py").read_text(), copy.read_text(), len(log("out"))) == ("mine", "my notes", 2)


def test_the_package_has_the_version_that_runs_record():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    from_source = project["tool"]["setuptools"].get("dynamic", {}).get("version", {}).get("attr", "")
    assert from_source.endswith("code.VERSION") or project["project"]["version"] == code.VERSION


# A user's scripts

SWEEP = """
import sys, train
def launch(seed): train.main([*sys.argv[1:], f"--seed={seed}", f"--out_dir=seed{seed}"])
for seed in [0]: launch(seed)
"""
SCRIPT = """
import dataclasses, functools, sys
import bicc, eval, model, rollout, train, update

def passing_on(plain):
    def replacement(*args, **kwargs): return plain(*args, **kwargs)
    return replacement

{}
eval.main(sys.argv[2:]) if sys.argv[1] == "eval" else train.main(sys.argv[1:])
"""
RESPOND = "rollout.respond = passing_on(rollout.respond)"
LOGITS = "model.Decoder.logits = passing_on(model.Decoder.logits)"
PREPARE = "update.prepare = passing_on(update.prepare)"


def write_script(replacement):
    Path("mine.py").write_text(SCRIPT.format(replacement))


def test_a_sweep_script_may_gain_a_seed_and_train_py_may_go_on_with_its_runs():
    Path("sweep.py").write_text(SWEEP)
    run_script("sweep.py", *project_flags())
    Path("sweep.py").write_text(SWEEP.replace("[0]", "[0, 1]"))
    run_script("sweep.py", *project_flags())
    assert config_of("seed0")["code"] == config_of("seed1")["code"] == checksums()
    assert train_in_project(out_dir="seed0", max_steps=2)["changes"] == []


@pytest.mark.parametrize(
    "replacement, name",
    [
        (RESPOND, "rollout.respond"),
        (PREPARE, "update.prepare"),
        (LOGITS, "model.Decoder"),
        ("train.schedule = lambda step: 1.0", "train.schedule"),
        ("train.extra_loss = lambda logits, tokens: 0 * logits[:, 0]", "train.extra_loss"),
        ("update.prepare = functools.wraps(update.prepare)(passing_on(update.prepare))", "update.prepare"),
        ("update.prepare = functools.partial(passing_on(update.prepare))", "update.prepare"),
        ("bicc.OBJECTIVES['grpo'] = bicc.Objective(term=passing_on(bicc.ppo))", "bicc.OBJECTIVES"),
        ("bicc.OBJECTIVES['grpo'] = bicc.Objective(clip=(0.1, 0.3))", "bicc.OBJECTIVES"),
        ("bicc.OBJECTIVES['grpo'] = bicc.Objective(advantage=bicc.only_centred)", "bicc.OBJECTIVES"),
        ("bicc.OPENING = 'Earlier tries: '", "bicc.OPENING"),
    ],
)
def test_train_py_does_not_take_over_the_run_of_a_script_that_replaces_something(replacement, name):
    write_script(replacement)
    run_script("mine.py", *project_flags())
    with pytest.raises(SystemExit, match=f"differs in .*{name}"):
        train_in_project(max_steps=2)
    run_script("mine.py", *project_flags(max_steps=2))
    assert config_of("out")["changes"] == []
    [change] = train_in_project(max_steps=3, change_code=True)["changes"]
    assert change["after_step"] == 2 and name in change["files"]


def test_an_edit_to_such_a_script_counts_but_not_a_remark_or_another_name():
    write_script(PREPARE)
    run_script("mine.py", *project_flags())
    append("mine.py", "# A remark.\n")
    shutil.move("mine.py", "renamed.py")
    run_script("renamed.py", *project_flags(max_steps=2))
    append("renamed.py")
    with pytest.raises(SystemExit, match="differs in script/renamed.py"):
        run_script("renamed.py", *project_flags(max_steps=3))


def test_a_later_release_goes_on_with_no_flag_but_not_under_another_script(edit_ours, monkeypatch):
    parting = ROOT / "examples/parting.py"
    run_script(parting, *project_flags())
    for module in ("code", "resume"):
        monkeypatch.setattr(f"harness.{module}.VERSION", "9.0.0")
    edit_ours("update.py")
    edit_ours("examples/parting.py")
    with pytest.raises(SystemExit, match="differs in script/parting.py"):
        train_in_project(max_steps=2, bicc=False, rcc=False)
    run_script(parting, *project_flags(max_steps=2))
    [change] = config_of("out")["changes"]
    assert (change["setting"], change["after_step"], change["to"]) == ("version", 1, "9.0.0")
    edit_ours("update.py")
    with pytest.raises(SystemExit, match="differs in update.py"):
        run_script(parting, *project_flags(max_steps=3))


# A user's rewards


def test_all_that_a_reward_imports_from_its_own_project_counts():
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
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text(text)
    reward = "mine/judge.py:f"
    config = train_in_project(reward=reward)
    assert {name for name in config["code"] if "reward/" in name} == {f"reward/{n}" for n in files if n != "unused.py"}

    append("mine/judge.py", "# A remark.\n")
    append("mine/unused.py")
    assert train_in_project(max_steps=2, reward=reward)["changes"] == []
    append("mine/judge_kit/deep.py")
    with pytest.raises(SystemExit, match="differs in reward/judge_kit/deep.py"):
        train_in_project(max_steps=3, reward=reward)


@pytest.mark.parametrize("replacement", ["", RESPOND])
def test_no_file_of_a_users_is_copied(replacement):
    Path("keys.py").write_text("KEY = 'private words'")
    Path("r.py").write_text("import keys\nNOTE = 'private words'\ndef f(response, problem): return len(response) % 2")
    write_script(f"TOKEN = 'private words'\n{replacement}")
    run_script("mine.py", *project_flags(reward="r.py:f", eval_data="seen.jsonl", eval_every=1))
    config = config_of("out")
    assert "reward/keys.py" in config["code"] and ("script/mine.py" in config["code"]) == bool(replacement)
    assert [path for path, stored in contents("out").items() if b"private words" in stored] == []
    copy = Path("out", config["code_copy"])
    for path, stored in contents(copy).items():
        assert stored == (ROOT / path.relative_to(copy)).read_bytes()


# An evaluation of a run's model

AS_TRAINED = ["--model=out/model", "--as_trained"]


def assert_stops_until_it_may_record(files, capsys, *argv):
    """before.json is an evaluation of the same model under its run's code."""
    with pytest.raises(SystemExit, match=f"differs in {', '.join(files)}\\..*--change_code=true"):
        evaluated(*argv)
    assert not Path("e.json").exists()
    before = contents("out")
    assert evaluated(*argv, "--change_code=true")["seen"]["changed_code"] == files
    assert contents("out") == before

    capsys.readouterr()
    for first in ("before.json", "out"):
        compare.main([f"--evals={first},e.json", "--out_dir=compared"])
        output = capsys.readouterr().out
        assert f"sampled or graded by other code, which differs in {', '.join(files)}\n" in output
        assert "b was not scored by its run's code" in output and "the code may be the cause" in output


def keep_as_before():
    assert json.loads(Path("e.json").read_text())["seen"]["changed_code"] == []
    Path("e.json").rename("before.json")
    Path("e.responses.jsonl").rename("before.responses.jsonl")


@pytest.mark.parametrize(
    "file, argv",
    [
        ("model.py", AS_TRAINED),
        ("reward.py", ["--model=out/checkpoints/step-000001", "--as_trained"]),
        ("rollout.py", ["--model=out/model", "--data=seen.jsonl", "--max_new_tokens=6"]),
    ],
)
def test_an_evaluation_stops_at_an_edit_to_our_code_that_samples_or_grades(edit_ours, capsys, file, argv):
    train_in_project(eval_data="seen.jsonl", eval_every=1)
    edit_ours("update.py")  # it cannot change a given model's score
    evaluated(*argv)
    keep_as_before()
    compare.main(["--evals=out,before.json", "--out_dir=compared"])
    assert "code" not in capsys.readouterr().out.partition("a: out")[2]
    edit_ours(file)
    assert_stops_until_it_may_record([file], capsys, *argv)


def test_an_evaluation_stops_at_an_edited_reward_but_another_reward_is_a_setting(capsys):
    train_in_project(reward="sums.py:accuracy", eval_data="seen.jsonl", eval_every=1)
    evaluated(*AS_TRAINED)
    keep_as_before()
    append("sums.py")
    assert_stops_until_it_may_record(["reward/sums.py"], capsys, *AS_TRAINED)
    for reward in ("", "judges.py:plural"):
        assert evaluated(*AS_TRAINED, f"--reward={reward}")["seen"]["changed_code"] == []


def test_an_edited_reward_is_noticed_however_its_path_is_spelled():
    train_in_project(reward="sums.py:accuracy", eval_data="seen.jsonl")
    append("sums.py")
    with pytest.raises(SystemExit, match="differs in reward/sums.py"):
        evaluated(*AS_TRAINED, "--reward=./sums.py:accuracy")


@pytest.mark.parametrize(
    "replacement, files",
    [(RESPOND, ["rollout.respond", "script/mine.py"]), (LOGITS, ["model.Decoder", "script/mine.py"])],
)
def test_the_model_of_a_script_that_samples_is_scored_under_that_script(capsys, replacement, files):
    write_script(replacement)
    run_script("mine.py", *project_flags(eval_data="seen.jsonl", eval_every=1))
    run_script("mine.py", "eval", *AS_TRAINED, "--out=e.json")
    keep_as_before()
    with pytest.raises(SystemExit, match="under its own script"):
        evaluated(*AS_TRAINED)
    append("mine.py")
    with pytest.raises(SystemExit, match="differs in script/mine.py"):
        run_script("mine.py", "eval", *AS_TRAINED)
    assert_stops_until_it_may_record(files, capsys, *AS_TRAINED)


def test_the_model_of_a_script_that_only_changes_the_update_needs_no_script():
    write_script(PREPARE)
    run_script("mine.py", *project_flags(eval_data="seen.jsonl"))
    assert evaluated(*AS_TRAINED)["seen"]["changed_code"] == []


def test_rescored_responses_keep_the_code_that_sampled_them_and_get_the_code_that_grades_them(edit_ours):
    sampled = evaluated("--model=model", "--data=seen.jsonl", "--max_new_tokens=6")["seen"]["code"]
    edit_ours("model.py")
    edit_ours("reward.py")
    rescored = evaluated(f"--rescore={shutil.copy('e.responses.jsonl', 'saved.jsonl')}")["seen"]["code"]
    assert code.changed_files(sampled, rescored) == ["reward.py"]
