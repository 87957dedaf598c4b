"""Run folders that the released code wrote go on, with the gradients and rewards of that release.

Each folder in stored/ is named after the commit that wrote it. To add one:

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

import json
import shutil
from pathlib import Path

import pytest

import eval as evaluation
import train
from harness.code import VERSION

STORED = Path(__file__).parent / "stored"
RUNS = json.loads((STORED / "runs.json").read_text())


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    """A copy of the stored run, in a working folder that holds its model, data and rewards."""
    shutil.copytree(STORED / "inputs", tmp_path, dirs_exist_ok=True)
    shutil.copytree(STORED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path / name


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_goes_on(name, run):
    train.main([*RUNS[name]["command"].split(), "--max_steps=4"])

    for log in ("metrics.jsonl", "samples.jsonl"):
        assert (run / log).read_bytes().startswith((STORED / name / log).read_bytes())
    new_rows = logged(run)[len(logged(STORED / name)) :]
    assert [row["step"] for row in new_rows] == [3, 4]
    assert (run / "model" / "model.safetensors").exists()
    for metric in ("grad_norm", "reward"):
        assert [row[metric] for row in new_rows] == pytest.approx(RUNS[name][metric], rel=1e-3)
    changes = json.loads((run / "config.json").read_text())["changes"]
    assert changes == [{"after_step": 2, "setting": "version", "from": None, "to": VERSION}]


@pytest.mark.parametrize("name", ["c3ae915-paper"])
def test_the_refusal_of_a_stored_paper_run_gives_the_flag_that_goes_on(name, run):
    command = [word for word in RUNS[name]["command"].split() if word != "--rcc_cov=step"]
    with pytest.raises(SystemExit, match=r"goes on with --rcc_cov=step\."):
        train.main([*command, "--max_steps=4"])


@pytest.mark.parametrize("name", ["c63f66b-lora", "c63f66b-golds", "c3ae915-lora"])
def test_a_released_checkpoint_gets_the_scores_that_its_run_logged(name, run):
    evaluation.main([f"--model={name}/checkpoints/step-000002", "--as_trained", "--out=scores.json"])

    scores = json.loads(Path("scores.json").read_text())["validation"]
    at_step_2 = logged(run)[-1]
    for metric in ("problems", "samples", "length", "cut", "pass@1"):
        assert scores[metric] == pytest.approx(at_step_2[f"eval/validation/{metric}"])
