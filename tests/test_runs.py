"""A run from start to score: the best step, changes on resuming, stop strings, and files that are not ours."""

import json
import math
import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from test_checkpoint import contents
from test_compare import write_run
from tiny import CPU, ROOT, flags, log, oracle, weights

import compare
import eval as evaluation
import train
from engine.chat import Chat, Problem
from harness.files import atomic, read_log
from harness.runfolder import RunFolder
from pretrained import load_model
from rollout import Sampling, sample

BEST = dict(validation=12, eval_every=1, eval_data="", max_steps=5, save_every=1, keep_checkpoints=9, lr=0.01)


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "out"
    train.main(flags(tiny, out, **BEST, sample_groups=4))
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def test_the_best_step_is_kept_named_and_scored_as_in_training(tiny, out, tmp_path, capsys):
    scores = [row["eval/validation/pass@1"] for row in log(out)]
    best = scores.index(max(scores))
    train.main(flags(tiny, out, **BEST))
    assert f"best on validation: step {best}," in capsys.readouterr().out and len(set(scores)) > 2
    assert json.loads((out / "summary.json").read_text())["best_step"] == best
    for model, expected in (("best", scores[best]), ("model", scores[5]), ("checkpoints/step-000002", scores[2])):
        evaluation.main([f"--model={out / model}", "--as_trained", f"--out={tmp_path}/e.json"])
        assert json.loads((tmp_path / "e.json").read_text())["validation"]["pass@1"] == expected
    assert "note:" not in capsys.readouterr().out
    assert not {r["source"] for r in log(tmp_path, "e.responses")} & {r["source"] for r in log(out, "samples")}
    evaluation.main([f"--model={out}/best", "--limit=1", f"--out={tmp_path}/e.json"])
    assert "--max_new_tokens=12; --as_trained" in capsys.readouterr().out


@pytest.fixture
def scripted(monkeypatch):
    """Validation scores by (eval_temperature, step). Each evaluation is noted, with the weights that it scored."""
    scores, seen = {}, []

    def score(run, step, model, *_):
        seen.append((step, model.head.weight.detach().clone()))
        value = scores[run.settings.eval_temperature][step]
        if isinstance(value, Exception):
            raise value
        return {"step": step} | {f"eval/validation/{name}": value for name in ("pass@1", "cut", "right_if_finished")}

    monkeypatch.setattr(train.Run, "score", score)
    return scores, seen


def best_of(out):
    mark = json.loads((out / "best/run.json").read_text())
    return mark["step"], mark["pass@1"]


@pytest.mark.parametrize("again, expected", [(0.2, (3, 0.3)), (0.4, (1, 0.4))])
def test_the_best_step_is_scored_again_when_the_sampling_changes(tiny, tmp_path, scripted, again, expected):
    scores, seen = scripted
    scores |= {0.6: [0.1, 0.9, 0.5], 1.0: [None, again, None, 0.3, 0.1]}
    train.main(flags(tiny, tmp_path, **BEST | dict(max_steps=2)))
    for steps in (3, 4):
        train.main(flags(tiny, tmp_path, **BEST | dict(max_steps=steps, eval_temperature=1.0)))
    assert [step for step, _ in seen] == [0, 1, 2, 1, 3, 4] and torch.equal(seen[1][1], seen[3][1])
    assert best_of(tmp_path) == expected


@pytest.mark.parametrize("lost", [False, True])
def test_the_best_step_is_never_one_that_a_resume_dropped(tiny, tmp_path, scripted, lost):
    scores, _ = scripted
    options = BEST | dict(max_steps=4, save_every=2)
    scores[0.6] = [0.1, 0.1, 0.2, 0.9, RuntimeError("a crash")]
    with pytest.raises(RuntimeError):
        train.main(flags(tiny, tmp_path, **options | dict(max_steps=5, save_every=5)))
    if lost:
        shutil.rmtree(tmp_path / "checkpoints/step-000003")
    scores[0.6] = [None, None, 0.2, 0.15, 0.1]
    train.main(flags(tiny, tmp_path, **options | dict(lr=0.001, change_lr=True)))
    logged = [row["eval/validation/pass@1"] for row in log(tmp_path)]
    assert best_of(tmp_path) == (logged.index(max(logged)), max(logged)) == ((2, 0.2) if lost else (3, 0.9))


def test_among_equal_scores_the_earliest_step_is_best_and_has_its_adapter(tiny, tmp_path, scripted, capsys):
    scores, _ = scripted
    scores[0.6] = [0.25, 0.5, 0.5, 0.25]
    for name, steps in (("long", 3), ("short", 1)):
        train.main(flags(tiny, tmp_path / name, **BEST | dict(max_steps=steps, lora_rank=2)))
    assert json.loads((tmp_path / "long/summary.json").read_text()) == {"step": 3, "best_step": 1}
    assert f"its adapter, for peft: {tmp_path}/long/best_adapter" in capsys.readouterr().out
    best, at_step_1, last = (
        (tmp_path / folder / "adapter_model.safetensors").read_bytes()
        for folder in ("long/best_adapter", "short/adapter", "long/adapter")
    )
    assert best == at_step_1 != last


@pytest.mark.parametrize(
    "name", ["best/tokenizer.json", "best/run.json", "model/run.json", "adapter/run.json", "best_adapter/run.json"]
)
def test_a_users_lone_file_is_not_replaced(tiny, out, tmp_path, name):
    """model/ is refused in a new folder whatever it holds, so that case starts from a finished run."""
    folder = out if name.startswith("model") else tmp_path / "new"
    shutil.rmtree(out / "model")
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} is not from this run"):
        train.main(flags(tiny, folder, **BEST, lora_rank=0 if folder == out else 2))
    assert (folder / name).read_text() == "mine"


def test_the_logs_are_strict_json_whatever_they_are_given(tmp_path):
    with RunFolder(tmp_path) as folder:
        folder.claim()
        folder.begin({"run_id": "", "tensorboard": False, "wandb_project": ""}, 0)
        folder.log({"step": 1, "loss": math.nan}, [{"answers": [{"delta": -math.inf, "parts": {"x": (math.nan, 1)}}]}])
        folder.add_scores({"step": 1, "eval/a/length": math.inf})
    assert log(tmp_path) == [{"step": 1, "loss": None, "eval/a/length": None}]
    assert log(tmp_path, "samples") == [{"answers": [{"delta": None, "parts": {"x": [None, 1]}}]}]


def test_a_validation_set_is_not_drawn_anew_from_changed_data(tiny, tmp_path):
    data = tmp_path / "d.csv"
    data.write_text("question,answer\n" + "".join(f"{n}?,{n}\n" for n in range(9)))
    train.main(flags(tiny, tmp_path / "out", data=data, validation=3, eval_every=2))
    data.write_text(data.read_text() + "9?,9\n")
    with pytest.raises(SystemExit, match="has changed since the run"):
        evaluation.main([f"--model={tmp_path}/out/best", "--as_trained", f"--out={tmp_path}/e.json"])


def test_a_checkpoint_is_a_model_and_can_be_exported(tiny, out, tmp_path):
    train.main(flags(tiny, tmp_path / "two", **BEST | dict(max_steps=2)))
    shutil.rmtree(out / "model")
    evaluation.main([f"--model={out}/checkpoints/step-000002", f"--export={tmp_path}/x/model"])
    assert weights(tmp_path / "x") == weights(tmp_path / "two")
    for name, model in (("a", out / "checkpoints/step-000002"), ("b", tmp_path / "x/model")):
        train.main(flags(model, tmp_path / name))
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
    with pytest.raises(SystemExit, match="new or empty folder"):
        evaluation.main([f"--model={tiny}", f"--export={tmp_path}/x"])
    with pytest.raises(SystemExit, match="must lie in its run's folder"):
        train.main(flags(shutil.copytree(out / "checkpoints/step-000002", tmp_path / "moved"), tmp_path / "c"))


def test_evaluation_may_change_on_resuming_and_the_rate_when_asked(tiny, out):
    changes = BEST | dict(max_steps=6, eval_samples=3, eval_data="arithmetic-validation", lr=0.002)
    with pytest.raises(SystemExit, match="--lr was 0.01.*--change_lr"):
        train.main(flags(tiny, out, **changes))
    train.main(flags(tiny, out, **changes, change_lr=True))
    assert (log(out)[-1]["lr"], log(out)[-1]["eval/arithmetic-validation/samples"]) == (0.002, 3)
    recorded = json.loads((out / "config.json").read_text())["changes"]
    assert {"after_step": 5, "setting": "lr", "from": 0.01, "to": 0.002} in recorded and len(recorded) == 3


def test_the_decay_does_not_jump_when_a_run_is_extended(tiny, tmp_path):
    for steps in (3, 7):
        train.main(flags(tiny, tmp_path, max_steps=steps, warmup_steps=2, decay_steps=4, lr=1e-3, max_new_tokens=2))
    cosine = [0.1 + 0.9 * math.cos(math.pi * k / 8) ** 2 for k in range(5)]
    assert [1e3 * row["lr"] for row in log(tmp_path)] == pytest.approx([0.5, *cosine, 0.1])


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_stop_strings_cut_the_same_draws(tiny, fixed_shapes):
    chat, model = Chat(tiny, stop=r"a||b||\n||E"), load_model(tiny, CPU)
    prompt = chat.prompt(Problem("q", ""))
    whole, cut = (
        sample(model, [prompt.ids], [(0,)], 24, Sampling(70, {200}, fixed_shapes=fixed_shapes, stop_at=stop_at))[0]
        for stop_at in (None, chat.stop_at)
    )
    for long, short in zip(whole, cut, strict=True):
        end = next((n + 1 for n, token in enumerate(long.tokens) if {*chat.decode([token])} & {*"ab\nE"}), None)
        assert short.tokens == long.tokens[:end] and short.truncated == (long.truncated and not end)
        assert torch.allclose(short.sampler_logp, long.sampler_logp[:end], atol=1e-4)
    assert [answer.tokens for answer in cut] != [answer.tokens for answer in whole]
    chat = Chat(tiny, stop=r"\n\nQ:||\nuser")
    ids = chat.encode("x" * 99 + "\n\nQ: next")
    assert chat.stop_at(ids) == 103 and chat.response(prompt, ids) == "x" * 99 and chat.stops[1] == "\nuser"


def test_the_system_prompt_and_stop_reach_a_run(tiny, tmp_path):
    train.main(flags(tiny, tmp_path, system_prompt="Be brief.", stop="||".join("abcdefghijklmnopqrstuvwxyz")))
    groups = log(tmp_path, "samples")
    assert all(g["prompt"].startswith("<|start|>system\nBe brief.<|end|>") for g in groups)
    assert not any(
        "a" <= char <= "z"
        for g in groups
        for a in g["answers"]
        for char in a["text"].replace("<think>", "").replace("<|start|>", "").replace("<|bos|>", "")
    )


def test_samples_hold_each_answers_figures(out):
    step = log(out)[3]
    answers = [a for g in log(out, "samples") if g["step"] == 3 for a in g["answers"]]
    mixed = [
        a
        for g in log(out, "samples")
        if g["step"] == 3 and len(g["scored_after"]) == 2
        for a in g["answers"]
        if a["right"]
    ]
    right = [a["delta"] for a in answers if a["right"]]
    assert sum(a["length"] for a in answers) / 16 == step["length"] and sum(right) / len(right) == pytest.approx(
        step["rcc/delta_right"]
    )
    assert sum(a["log_w"] * a["length"] for a in mixed) / sum(a["length"] for a in mixed) == pytest.approx(
        step["log_w/right"], abs=1e-5
    )


def test_wandb_gets_samples_its_own_step_axis_and_the_exit_code(tiny, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "init", Mock())
    seen = wandb.init.return_value
    train.main(flags(tiny, tmp_path / "a", wandb_project="p"))
    seen.define_metric.assert_called_with("*", step_metric="step")
    assert [(call.args[0]["step"], len(call.args[0]["samples"].data), call.kwargs) for call in seen.log.mock_calls] == [
        (1, 8, {}),
        (2, 8, {}),
    ]
    with pytest.raises(SystemExit):
        train.main(flags(tiny, tmp_path / "b", wandb_project="p", reward=f"{ROOT}/tests/rewards.py:raises"))
    assert [call.kwargs["exit_code"] for call in seen.finish.mock_calls] == [0, 1]


@pytest.mark.parametrize("linked", [False, True])
def test_going_on_keeps_a_users_files(tiny, out, tmp_path, linked):
    if linked:
        (out / "model").symlink_to((out / "model").rename(tmp_path / "elsewhere"))
        (out / "checkpoints/step-000003").symlink_to((out / "checkpoints/step-000003").rename(tmp_path / "moved"))
    mine = [
        out / "model/README.md",
        out / "model/notes/config.json",
        out / "best/card.md",
        out / "checkpoints/step-000001/x",
    ]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = weights(out)
    train.main(flags(tiny, out, **BEST | dict(max_steps=6, keep_checkpoints=1)))
    assert [path.read_text() for path in mine] == ["mine"] * 4 and weights(out) != before
    assert (out / "model").is_symlink() == linked and not (out / "checkpoints/step-000002").exists()


def test_every_file_has_the_umasks_mode_and_a_users_keeps_its_own(tiny, tmp_path):
    mine = tmp_path / "model/notes.txt"
    before = os.umask(0o027)
    try:
        train.main(flags(tiny, tmp_path, max_steps=1, lora_rank=2))
        mine.touch(0o600)
        train.main(flags(tiny, tmp_path, max_steps=2, lora_rank=2))
    finally:
        os.umask(before)
    modes = {path: path.stat().st_mode & 0o777 for path in contents(tmp_path)}
    assert modes.pop(mine) == 0o600 and set(modes.values()) == {0o640}


def test_a_kill_between_two_renames_loses_no_file(tmp_path):
    (tmp_path / ".model.old").mkdir()
    (tmp_path / ".model.old/mine").write_text("mine")
    with atomic(tmp_path / "model") as partial:
        partial.mkdir()
    assert (tmp_path / "model/mine").read_text() == "mine"


@pytest.mark.parametrize("emptied", [False, True])
@pytest.mark.parametrize("name", ["model", "best"])
def test_another_model_in_the_runs_place_is_not_replaced(tiny, out, name, emptied):
    if emptied:
        shutil.rmtree(out / name)
    shutil.copytree(tiny, out / name, dirs_exist_ok=True)
    before = contents(out)
    with pytest.raises(SystemExit, match="not from this run"):
        train.main(flags(tiny, out, **BEST | dict(max_steps=6)))
    assert contents(out) == before


@pytest.mark.parametrize("text", ['{"format": 1}', '{"format": "pt", "run_id": 3}', '["format", "run_id"]', "{"])
def test_a_foreign_config_is_no_run(tiny, tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit, match="not from a run"):
        train.main(flags(tiny, tmp_path))


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "metrics.jsonl", "config.json", "summary.json", "r.py", "x.json"]
)
def test_eval_replaces_only_its_own_files(tiny, out, name):
    (out / "r.py").write_text("def f(a, b): return 1")
    (out / "x.responses.jsonl").write_text('{"mine": 1}\n')
    before = contents(out)
    with pytest.raises(SystemExit, match="did not write"):
        evaluation.main([f"--model={tiny}", "--limit=1", f"--out={out / name}"])
    assert contents(out) == before


@pytest.mark.parametrize("steps", [2, 3])
def test_overflowed_weights_are_neither_saved_nor_exported(tiny, tmp_path, steps):
    train.main(flags(tiny, tmp_path, max_steps=1))
    before = contents(tmp_path / "checkpoints"), weights(tmp_path)
    with pytest.raises(SystemExit, match="overflowed"):
        train.main(flags(tiny, tmp_path, max_steps=steps, lr=1e38, change_lr=True, save_every=steps - 2))
    assert (contents(tmp_path / "checkpoints"), weights(tmp_path)) == before


def test_a_resume_compares_the_model_and_the_reward_by_content(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = shutil.copytree(tiny, tmp_path / "m")
    shutil.copy(ROOT / "tests/rewards.py", "c.py")
    for steps, spec in enumerate(("c.py:coin", "./c.py:coin", f"{ROOT}/tests/rewards.py:coin"), 1):
        train.main(flags(source, "out", reward=spec, max_steps=steps))
    with pytest.raises(SystemExit, match="--reward was"):
        train.main(flags(source, "out", reward="c.py:rare", max_steps=4))
    for name, old, new in (("chat_template.jinja", "assistant", "bot"), ("config.json", "{", '{"rope_theta": 500,')):
        text = (source / name).read_text()
        (source / name).write_text(text.replace(old, new, 1))
        with pytest.raises(SystemExit, match="config or tokenizer has other contents"):
            train.main(flags(source, "out", max_steps=4))
        (source / name).write_text(text)


def test_a_deleted_model_is_exported_again(tiny, finished, out):
    shutil.rmtree(out / "model")
    train.main(flags(tiny, out, **BEST))
    assert weights(out) == weights(finished) and log(out) == log(finished) and oracle(out / "model")


@pytest.mark.parametrize("damage", ["cut line", "deleted"])
@pytest.mark.parametrize("steps", [5, 6])
def test_damaged_logs_stop_nothing(tiny, out, damage, steps, capsys):
    for path in (out / "metrics.jsonl", out / "samples.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text(
            "".join([lines[0], lines[1][:30] + "\n", *lines[2:]])
        ) if damage == "cut line" else path.unlink()
    train.main(flags(tiny, out, **BEST | dict(max_steps=steps)))
    expected = [0, *range(2, steps + 1)] if damage == "cut line" else [5, 6] * (steps == 6)
    assert [row["step"] for row in read_log(out / "metrics.jsonl")] == expected
    assert f"trained {steps} steps" in capsys.readouterr().out


def test_with_none_finished_there_is_no_accuracy_among_them(tiny, tmp_path, capsys):
    source = shutil.copytree(tiny, tmp_path / "m")
    (source / "generation_config.json").unlink()
    train.main(flags(source, tmp_path / "out", max_new_tokens=1, eval_every=2, eval_limit=1))
    output = capsys.readouterr().out
    assert "none finished -> none finished" in output and "--thinking=false" in output


def test_rescoring_reads_false_as_text(tmp_path):
    row = dict(data="d", problem=0, question="q", gold="1", response=r"\boxed{1}", tokens=3)
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(row | {"finished": x}) + "\n" for x in ("false", "True", 0)))
    evaluation.main([f"--rescore={tmp_path}/r.jsonl"])
    assert [row["correct"] for row in log(tmp_path, "r.rescored.responses")] == [False, True, False]


def study(folder):
    for arm, on in (("both", True), ("grpo", False)):
        for seed in (0, 1):
            write_run(folder / arm / f"seed{seed}", seed, 1, [0, seed + on])
            config = dict(seed=seed, lr=1, bicc=on)
            (folder / arm / f"seed{seed}/config.json").write_text(json.dumps(config))
            (folder / arm / f"seed{seed}/summary.json").write_text("{}")
    return [f"--runs={folder}", f"--out_dir={folder}"]


def test_compare_reads_its_own_folder_and_says_what_differs(tmp_path, capsys):
    words = study(tmp_path)
    for extra, first in (([], "grpo"), (["--baseline=both"], "both"), ([], "both")):
        compare.main(words + extra)
        output = capsys.readouterr().out
        assert f"paired difference from {first}" in output and "both: --bicc=True" in output
    (tmp_path / "both/seed1/config.json").write_text(json.dumps(dict(seed=1, lr=2, bicc=True)))
    compare.main(words)
    arms = json.loads((tmp_path / "results.json").read_text())["eval/$x_$/pass@1"]["by_arm_and_seed"]
    assert sorted(map(len, arms.values())) == [1, 1, 2] and "--lr=2" in capsys.readouterr().out
    compare.main([f"--runs={tmp_path}/grpo/seed1", f"--out_dir={tmp_path}", "--metric=time/step"])
    assert "time/step at step 1" in capsys.readouterr().out and (tmp_path / "time_step.png").exists()


def test_one_more_seed_joins_the_earlier_ones(tmp_path, monkeypatch):
    study(tmp_path)
    monkeypatch.setattr(compare, "train_all", lambda *_: [])
    compare.main(["--arms=grpo:; both:", "--seeds=1", f"--out_dir={tmp_path}"])
    arms = json.loads((tmp_path / "results.json").read_text())["eval/$x_$/pass@1"]["by_arm_and_seed"]
    assert arms == {"grpo": {"0": 0, "1": 1}, "both": {"0": 1, "1": 2}}


@pytest.mark.parametrize("name", ["results.json", "eval_x__pass@1.png", "dashboard.png"])
def test_compare_replaces_only_its_own_files(tmp_path, name):
    words = study(tmp_path) + [f"--runs={tmp_path}/grpo/seed0"] * (name == "dashboard.png")
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="did not write"):
        compare.main(words)
    assert contents(tmp_path) == before
