"""Run folders that the released code wrote go on, with the gradients and rewards of that release.

stored/two-ranks is a whole working folder of the first release. Each other run in stored/ is named after the commit
that wrote it. To add one:

1. Unpack `git archive <commit>`, and run its train.py in a copy of stored/inputs, with relative paths and
   --max_steps=2. With BICC_RCC_CURVES=0 it draws no picture.
2. Copy the run's folder to stored/, and in its JSON files replace the working folder's path with /project. If that
   changes an adapter_config.json, put its new CRC-32 in the run.json beside it. The exported model/ may be left out,
   since a user may delete it too.
3. Let the same code go on to --max_steps=4, and add the command to stored/runs.json, with the grad_norm and reward
   of steps 3 and 4. Neither grad_norm may be 0, or it would say nothing of the stored weights and optimizer.

Never make a stored folder again with newer code. The model has random weights, but some of its tokens are whole boxes,
such as \\boxed{1}. It often draws one and then stops, so groups are mixed, and the verifiers of all releases agree.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from scripts import run_script
from tiny import STORED, config_of, contents, evaluated, log, relative_error, saved, settings, weights, write_rows

import compare
import train
from harness import upgrade
from harness.code import VERSION
from harness.sets import fingerprint

RUNS = json.loads((STORED / "runs.json").read_text())
READ_DIFFERENTLY = ["a220064-options", "a220064-listed", "c63f66b-golds"]  # their files now give other problems
LEFT_OUT = "24fabd1-left-out"  # it has all three kinds of set, and best/


@pytest.fixture
def run(name, project):
    """A copy of the stored run, in a working folder that holds its model, data and rewards."""
    return shutil.copytree(STORED / name, project / name)


def command(name, *more):
    return [*RUNS[name]["command"].split(), "--max_steps=4", *more]


def new_steps(run):
    """The steps that were added to the stored run, whose logs must be whole."""
    for file in ("metrics.jsonl", "samples.jsonl"):
        assert (run / file).read_bytes().startswith((STORED / run.name / file).read_bytes())
    rows = log(run)[len(log(STORED / run.name)) :]
    assert [row["step"] for row in rows] == [3, 4]
    assert (run / "model/model.safetensors").exists() and config_of(run)["format"] == upgrade.FORMAT
    return rows


def assert_released_gradients(run):
    for metric in ("grad_norm", "reward"):
        assert [row[metric] for row in new_steps(run)] == pytest.approx(RUNS[run.name][metric], rel=1e-3)


def changed(run):
    return [change["setting"] for change in config_of(run)["changes"]]


@pytest.mark.parametrize("name", [name for name in RUNS if name not in [*READ_DIFFERENTLY, "24fabd1-sum"]])
def test_a_released_run_goes_on(name, run):
    began_under = config_of(run).get("version")
    if name == "24fabd1-launched":
        run_script("launcher.py", *command(name))
    else:
        train.main(command(name))
    assert_released_gradients(run)
    assert config_of(run)["changes"] == [{"after_step": 2, "setting": "version", "from": began_under, "to": VERSION}]


@pytest.mark.parametrize("name", READ_DIFFERENTLY)
def test_a_run_whose_files_are_now_read_differently_says_so_once_and_records_it(name, run, capsys):
    train.main(command(name, "--max_steps=3"))
    assert "is now read as other problems" in capsys.readouterr().out
    train.main(command(name))
    assert "is now read as other problems" not in capsys.readouterr().out

    assert set(saved(run, "step").tolist()) == {4} and len(new_steps(run)) == 2
    [change] = [change for change in config_of(run)["changes"] if change["setting"] == "data_crc32"]
    assert (change["after_step"], change["from"]) == (2, config_of(STORED / name)["data_crc32"])


@pytest.mark.parametrize("name", ["24fabd1-sum"])
@pytest.mark.parametrize("choice", ["accuracy", "boxed"])
def test_a_stored_sum_of_rewards_asks_for_scored_by_and_goes_on_with_any_choice(name, run, choice):
    with pytest.raises(SystemExit, match="--scored_by=accuracy or --scored_by=boxed"):
        train.main(command(name))
    assert log(run) == log(STORED / name)

    train.main(command(name, f"--scored_by={choice}"))
    assert changed(run) == ["version", "scored_by"] and len(new_steps(run)) == 2
    answers = [answer for group in log(run, "samples")[2:] for answer in group["answers"]]
    assert [answer["right"] for answer in answers] == [answer["parts"][choice] == 1 for answer in answers]
    if choice == "accuracy":  # the first function gave the verdict then
        assert_released_gradients(run)


@pytest.mark.parametrize("name", ["c3ae915-paper"])
def test_the_refusal_of_a_stored_paper_run_gives_the_flag_that_goes_on(name, run):
    with pytest.raises(SystemExit, match=r"goes on with --rcc_cov=step\."):
        train.main([word for word in command(name) if word != "--rcc_cov=step"])


@pytest.mark.parametrize("name", ["c3ae915-plain", "24fabd1-plain", LEFT_OUT])
def test_a_released_run_whose_file_has_changed_is_refused_and_not_upgraded(name, run):
    data = Path("plain.jsonl")
    data.write_text(data.read_text().replace("11 - 9", "12 - 10").replace("9 - 8", "10 - 9"))
    before = contents(run)
    with pytest.raises(SystemExit, match="other contents"):
        train.main(command(name))
    assert contents(run) == before


@pytest.mark.parametrize("name", ["24fabd1-sum"])
def test_a_released_run_notices_an_edited_reward(name, run):
    Path("sums.py").write_text(Path("sums.py").read_text().replace('"boxed" in', '"box" in'))
    with pytest.raises(SystemExit, match="differs in reward/sums.py"):
        train.main(command(name, "--scored_by=accuracy"))


# Evaluating and comparing a released run


@pytest.mark.parametrize("name", ["c63f66b-lora", "c3ae915-lora", LEFT_OUT])
def test_a_released_checkpoint_gets_the_scores_that_its_run_logged(name, run):
    scores = evaluated(f"--model={name}/checkpoints/step-000002", "--as_trained")
    assert list(scores) == (["validation", "seen"] if name == LEFT_OUT else ["validation"])
    for set_name, its_scores in scores.items():
        for metric in ("problems", "samples", "length", "cut", "pass@1"):
            assert its_scores[metric] == pytest.approx(log(run)[-1][f"eval/{set_name}/{metric}"])


@pytest.mark.parametrize("name", ["a220064-plain", "c63f66b-plain", LEFT_OUT])
def test_a_dry_run_an_evaluation_and_a_comparison_write_nothing_to_a_released_folder(name, run, monkeypatch, capsys):
    for slow in ("curves", "draw_curves"):
        monkeypatch.setattr(compare.plots, slow, lambda *_: None)
    before = contents(run)
    train.main(command(name, "--dry_run"))
    assert "would resume it after step 2" in capsys.readouterr().out
    scores = evaluated(f"--model={name}/model", "--as_trained", "--data=plain.jsonl")["plain"]
    assert scores["step"] == 2 and (scores["trained_on"]["problems"] == 10) == (name != LEFT_OUT)
    compare.main([f"--runs={name}", "--metric=reward", "--out_dir=compared"])
    assert contents(run) == before


# The upgrade itself


@pytest.mark.parametrize("name", [LEFT_OUT])
def test_a_kill_at_any_write_of_an_upgrade_loses_nothing(name, run, monkeypatch):
    """Each write ends in a rename. A copy of the folder from just before that is what a kill would leave."""
    argv = command(name, "--max_steps=3")
    left_by_kills = []
    replace = os.replace

    def copy_and_replace(source, target):
        if log(run)[-1]["step"] == 2:
            copy = shutil.copytree(run, f"killed{len(left_by_kills)}")
            left_by_kills.append((Path(copy), Path(target).parent.name))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        train.main(argv)
    unbroken = run.rename("unbroken")
    interrupted = {(written_to, config_of(copy)["format"]) for copy, written_to in left_by_kills}
    assert interrupted >= {("problems", 1), ("model", 1), (name, 1), (name, 2)}

    for copy, _ in left_by_kills:
        copy.rename(run)
        train.main(argv)
        assert weights(run) == weights(unbroken) and log(run) == log(unbroken)
        assert config_of(run) == config_of(unbroken)
        shutil.rmtree(run)


@pytest.mark.parametrize("name", [LEFT_OUT])
def test_a_folder_is_upgraded_once_and_then_needs_no_source(name, run):
    train.main(command(name, "--max_steps=3"))
    written = {path: path.stat().st_ino for path in run.glob("problems/*")}
    Path("plain.jsonl").unlink()
    Path("seen.jsonl").unlink()
    train.main(command(name))
    assert_released_gradients(run)
    assert changed(run) == ["version"] and len(written) >= 3
    assert {path: path.stat().st_ino for path in run.glob("problems/*")} == written


@pytest.mark.parametrize("name", ["24fabd1-plain"])
def test_a_folder_of_a_later_format_is_refused_and_left_alone(name, run):
    (run / "config.json").write_text(json.dumps(config_of(run) | {"format": upgrade.FORMAT + 1}))
    before = contents(run)
    with pytest.raises(SystemExit, match="upgrade bicc-rcc"):
        train.main(command(name))
    assert contents(run) == before


# A run of the first release, on two ranks


@pytest.fixture
def two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "two-ranks", tmp_path / "f"))


def test_a_run_of_two_ranks_goes_on_with_one(two_ranks):
    before, trained = log("run"), saved("run", "weight")
    train.main(["settings.py", "--max_steps=3"])
    assert log("run")[:-1] == before and log("run")[-1]["step"] == 3
    assert set(saved("run", "step").tolist()) == {3} and 0 < relative_error(saved("run", "weight"), trained) < 0.01


def test_a_run_stored_without_the_new_settings_keeps_its_meaning(two_ranks):
    for name, value in dict(minibatches=2, context_place="after_prompt", rcc_cov="step", dual_clip_always=True).items():
        with pytest.raises(SystemExit, match=f"--{name} was"):
            train.main(["settings.py", "--max_steps=3", f"--{name}={value}"])


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_reward_gets_the_format_of_a_released_runs_data_or_a_warning_says_that_it_is_gone(two_ranks, capsys, is_gone):
    Path("r.py").write_text("def is_text(completions, **_): return [isinstance(c, str) for c in completions]")
    write_rows("text.jsonl", [{"prompt": "1 + 1?", "answer": 2}])
    write_rows("other.jsonl", [{"question": "2 + 2?", "answer": 4}])
    config = config_of("run") | dict(data="text.jsonl", reward="r.py:is_text")
    if is_gone:
        Path("text.jsonl").unlink()
        config["text_completions"] = True
    Path("run/config.json").write_text(json.dumps(config))
    scores = evaluated("--model=run/model", "--as_trained", "--data=other.jsonl")
    assert ("may include problems that the run trained on" in capsys.readouterr().out) == is_gone
    assert scores["other"]["pass@1"] == 1


# Files that a release read in another way


def rows(**columns):
    return [{"question": f"{n} * 7?", "answer": n * 7} | columns for n in range(8)]


TEMPLATED = "<|im_start|>user\n{} * 7?<|im_end|>\n<|im_start|>assistant\n"
FILES = {
    "plain": rows(),
    "options": rows(options=["A) 1", "B) 2"], answer="A"),
    "context": rows(context="Al has 9."),
    "listed": rows(answer="[5]"),
    "templated": [{"question": TEMPLATED.format(n), "answer": 1} for n in range(8)],
    "token": [{"question": "What is <eos>?", "answer": 1}],
    "ambiguous": rows(choices=["7", "8"], answer=2),
    "boxes": rows(answer=r"So \boxed{3}. Again, \boxed{3}."),
    "spellings": rows(answer="['3/8', '0.375']"),
    "twice": [{"question": "Half of 31?", "answer": gold} for gold in (15.5, r"\frac{31}{2}")] + rows(),
    "eaten": rows(answer="\frac{1}{2}"),
    "alternatives": [{"question": f"{n} * 7?", "ground_truth": ["1", "2"]} for n in range(8)],
    "cased": rows() + [{"question": f"{n}*7", "answer": n * 7} for n in range(8)],
}
# What the released code stored for a file as both --data and --eval_data: data_crc32, then eval_data_crc32.
A220064 = {
    "plain": (1600309401, 1600309401),
    "options": (1885680500, 1885680500),
    "context": (1600309401, 1600309401),
    "listed": (1012746015, 1012746015),
    "templated": (3230697015, 3230697015),
    "token": (1923804337, 1923804337),
    "ambiguous": (800734111, 800734111),
    "twice": (1600309401, 1600309401),
}
# These two had --validation=3. The last also stored a checksum of the file, and the held-out rows.
C63F66B = {"boxes": (805631390, 4148492362), "spellings": (41103095, 2893521584), "twice": (4132755184, 3205592027)}
C3AE915 = {
    "eaten": (3591037765, 1151945626, 1691758325, "2f2b1f19948e 193f38703baa 984af28ae495"),
    "alternatives": (3437532677, 1961107246, 1857264542, "c2ed0f4c3e48 430205bf2802 44c3b9fb2bac"),
    "cased": (245633302, 3149908453, 4057087140, "d6ab3628b9d7 ef6ff6b01981 f79387364fb4"),
}
RELEASED = [
    *((name, 0, stored) for name, stored in A220064.items()),
    *((name, 3, stored) for name, stored in [*C63F66B.items(), *C3AE915.items()]),
]


def upgraded(folder, content, validation, stored, report):
    data = str(write_rows(folder / "a.jsonl", content))
    config = vars(settings(data=data, eval_data=data, validation=validation, instruction=""))
    config |= {"format": 1, "run_id": "a1", "data_crc32": stored[0], "eval_data_crc32": stored[1]}
    if stored[2:]:
        config["data_record"] = {"data_crc32": stored[2], "commits": {}, "held_out": stored[3]}
    (folder / "config.json").write_text(json.dumps(config))
    return upgrade.open_sets(folder, upgrade.read_config(folder), data, data, report)


@pytest.mark.parametrize("name, validation, stored", RELEASED)
def test_a_released_run_is_never_refused_for_how_its_file_is_now_read(tmp_path, name, validation, stored):
    said = []
    config, sets = upgraded(tmp_path, FILES[name], validation, stored, said.append)
    is_same = fingerprint(sets.training.problems, with_rows=False) == stored[0]
    assert is_same or name not in ("plain", "token", "cased")
    assert any("is now read as other problems" in line for line in said) != is_same
    assert [change["setting"] for change in config["changes"]] == ([] if is_same else ["data_crc32"])
    if stored[2:]:
        held_out = [json.dumps(problem.row).encode() for problem in sets.evaluation["validation"].problems]
        assert [hashlib.sha256(row).hexdigest()[:12] for row in held_out] == stored[3].split()


def test_a_changed_file_is_not_excused_where_its_bytes_were_recorded(tmp_path):
    with pytest.raises(ValueError, match="other contents"):
        upgraded(tmp_path, FILES["eaten"][:-1], 3, C3AE915["eaten"], print)
