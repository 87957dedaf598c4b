"""best/ holds the step with the best validation score, among scores that were taken in the same way."""

import json
import shutil

import pytest
import torch
from tiny import BEST, flags, log, train_in_project

import eval as evaluation
import train
from harness import loop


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
        row = {f"eval/validation/{name}": value for name in ("pass@1", "cut", "right_if_finished")}
        return {"step": step} | row, {}

    monkeypatch.setattr(loop, "_score", score)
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
        train.main(flags(tiny, tmp_path, **options | dict(max_steps=5, save_every=5, keep_checkpoints=3)))
    if lost:
        for step in (3, 4):  # the crash has saved step 4
            shutil.rmtree(tmp_path / f"checkpoints/step-00000{step}")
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


@pytest.mark.parametrize("file, expected", [("model.py", (3, 0.3)), ("reward.py", (3, 0.3)), ("update.py", (1, 0.9))])
def test_the_best_step_is_scored_again_when_the_code_that_scores_changes(
    tiny, tmp_path, scripted, edit_ours, file, expected
):
    scores, _ = scripted
    scores[0.6] = [0.1, 0.9, 0.5]
    train.main(flags(tiny, tmp_path, **BEST | dict(max_steps=2)))
    edit_ours(file)
    scores[0.6] = [None, 0.2, None, 0.3]
    train.main(flags(tiny, tmp_path, **BEST | dict(max_steps=3, change_code=True)))
    assert best_of(tmp_path) == expected


def test_under_an_edited_reward_the_best_step_has_that_rewards_score(project):
    options = dict(reward="r.py:f", validation=3, eval_every=1, change_code=True)
    (project / "r.py").write_text("def f(response, problem): return 1")
    train_in_project(**options)
    assert best_of(project / "out") == (0, 1)
    (project / "r.py").write_text("def f(response, problem): return 0.0")
    train_in_project(**options, max_steps=2)
    assert best_of(project / "out") == (0, 0)
