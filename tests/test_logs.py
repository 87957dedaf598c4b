"""What a run writes to its logs, to Weights & Biases and to the terminal."""

import json
import math
import shutil
from unittest.mock import Mock

import pytest
from tiny import BEST, ROOT, flags, log

import compare
import train
from harness.files import read_log
from harness.runfolder import RunFolder


def test_the_logs_are_strict_json_whatever_they_are_given(tmp_path):
    with RunFolder(tmp_path) as folder:
        folder.claim()
        folder.begin({"run_id": "", "tensorboard": False, "wandb_project": ""}, 0)
        folder.log(
            {"step": 1, "loss": math.nan}, [{"answers": [{"delta": -math.inf, "parts": {"x": (math.nan, 1)}}]}], {}
        )
        folder.add_scores({"step": 1, "eval/a/length": math.inf}, {})
    assert log(tmp_path) == [{"step": 1, "loss": None, "eval/a/length": None}]
    assert log(tmp_path, "samples") == [{"answers": [{"delta": None, "parts": {"x": [None, 1]}}]}]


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


def test_wandb_gets_every_metric_offline(tiny, tmp_path, monkeypatch):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    train.main(flags(tiny, tmp_path, wandb_project="test"))
    wandb.teardown()
    stored = next(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert json.loads((tmp_path / "config.json").read_text())["run_id"] in stored.name
    for row in log(tmp_path):
        assert b"grad_norm" in stored.read_bytes() and repr(row["grad_norm"]).encode() in stored.read_bytes()


def test_a_run_is_compared_with_its_own_start(tiny, tmp_path, capsys):
    out = tmp_path / "out"
    for max_steps in (2, 4):  # a resume keeps the first evaluation
        train.main(flags(tiny, out, max_steps=max_steps, eval_every=2, eval_samples=3, max_new_tokens=6))
    compare.main([f"--evals={out}", f"--out_dir={tmp_path}"])

    counts = [row["sets"]["arithmetic"] for row in log(out, "eval_counts")]
    for name, expected in (("first", counts[0]), ("last", counts[-1])):
        records = log(out, f"{name}_eval.responses")
        assert [sum(r["correct"] for r in records if r["id"] == i) for i in expected["id"]] == expected["right"]
    changes = [after - before for before, after in zip(counts[0]["right"], counts[-1]["right"], strict=True)]
    page = (tmp_path / "gained_and_lost.html").read_text()
    assert f"{sum(x > 0 for x in changes)} gained" in page and f"{sum(x < 0 for x in changes)} lost" in page
    assert len(counts) == 3 and any(changes) and "at step 0" in capsys.readouterr().out
