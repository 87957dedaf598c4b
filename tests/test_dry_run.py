"""--dry_run, and what a run says or refuses before it loads weights."""

import json
import shutil
from pathlib import Path

import pytest
from families import PHI
from mock_hub import hub  # noqa: F401
from tiny import contents, flags, log, settings, write_model

import train
from engine.ranks import Ranks
from harness.estimate import Plan, plan_for
from harness.origin import find_origin


@pytest.fixture
def no_weights(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "d.csv"
    path.write_text("question,answer\nWhat is 6 * 7?,42\n" + "x" * 100 + ",1\n")
    return path


def test_a_dry_run_shows_the_prompt_that_training_uses_and_writes_nothing(tiny, no_weights, data, tmp_path, capsys):
    options = dict(data=data, instruction="", system_prompt="Be brief.", max_steps=1, sample_groups=4)
    before = contents(tmp_path)
    train.main(flags(no_weights, tmp_path / "out", **options, dry_run=True))
    output = capsys.readouterr().out
    assert contents(tmp_path) == before and not (tmp_path / "out").exists()

    train.main(flags(tiny, tmp_path / "out", **options))
    prompts = {group["gold"]: group["prompt"] for group in log(tmp_path / "out", "samples")}
    assert f"---\n{prompts['42']}\n--- its gold answer: '42'" in output
    longest = len(prompts["1"].replace("<|start|>", "s").replace("<|end|>", "e"))  # a token is a byte or a marker
    assert f"if prompts have {longest} tokens" in output and "All checks passed" in output


@pytest.mark.parametrize(
    "change, message",
    [
        (dict(data="absent.jsonl"), "absent.jsonl"),
        (dict(eval_data="absent.jsonl"), "absent.jsonl"),
        (dict(reward="absent.py:f"), "absent.py"),
        (dict(thinking=True), "no such switch"),
        (dict(max_new_tokens=9000), "max_position_embeddings"),
        (dict(memory_gb=0.01), "needs about"),
    ],
)
def test_a_dry_run_fails_where_the_run_would_and_still_estimates(no_weights, data, tmp_path, capsys, change, message):
    for dry_run in (True, False):
        with pytest.raises(SystemExit, match=message):
            train.main(flags(no_weights, tmp_path / "out", **dict(data=data) | change, dry_run=dry_run))
        output = capsys.readouterr().out
        assert ("answers at once" in output) == dry_run and "passed" not in output


def test_a_dry_run_spells_out_control_characters(no_weights, tmp_path, capsys):
    data = tmp_path / "d\x1b[2J.jsonl"
    data.write_text(json.dumps({"question": "a\x1b]0;title\x07\r\x9b\u202e\tb\né", "answer": "1\x1b"}))
    train.main(flags(no_weights, tmp_path / "out", data=data, dry_run=True))
    output = capsys.readouterr().out
    assert "a\\x1b]0;title\\x07\\r\\x9b\\u202e\tb\né" in output
    assert all(char.isprintable() or char in "\t\n" for char in output)


def test_a_dry_run_says_what_to_ask_a_scheduler_for(no_weights, data, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(Plan, "host_gb", lambda plan: 10 * plan.ranks + 0.5)
    train.main(flags(no_weights, tmp_path / "out", data=data, dry_run=True, device="cuda"))
    output = capsys.readouterr().out
    assert "--mem=41G" in output and "--signal=" in output and "80.5\n" in output


def test_the_estimate_is_for_the_window_and_the_layers_that_the_runs_length_chooses(tmp_path):
    def plan(name, **fields):
        folder = write_model(tmp_path / name, **fields)
        return plan_for(settings(max_new_tokens=100), find_origin(str(folder)), Ranks(), 20)

    assert plan("longrope", **PHI).config.window >= 120
    assert plan("sliding", model_type="phi3", sliding_window=50).rough


def test_a_dry_run_knows_whether_its_folder_would_resume(tiny, data, tmp_path, capsys):
    train.main(flags(tiny, tmp_path / "out", data=data, max_steps=1))
    before = contents(tmp_path)
    train.main(flags(tiny, tmp_path / "out", data=data, dry_run=True))
    assert "would resume" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--seed was 0"):
        train.main(flags(tiny, tmp_path / "out", data=data, dry_run=True, seed=1))
    assert contents(tmp_path) == before


def test_a_dry_run_downloads_no_weights(tiny, data, tmp_path, hub):  # noqa: F811
    hub.commit("me/model", tiny)
    train.main(flags("me/model", tmp_path / "out", data=data, dry_run=True))
    downloaded = {path.name for path in Path(hub.env["HF_HOME"]).rglob("snapshots/*/*")}
    assert "tokenizer.json" in downloaded and "model.safetensors" not in downloaded


def test_a_dry_run_refuses_pickled_weights(no_weights, data, tmp_path, hub):  # noqa: F811
    (no_weights / "pytorch_model.bin").touch()
    hub.commit("me/model", no_weights)
    for model in (no_weights, "me/model"):
        with pytest.raises(SystemExit, match="pickled"):
            train.main(flags(model, tmp_path / "out", data=data, dry_run=True))


def test_a_dry_run_refuses_a_folder_that_cannot_be_written(no_weights, data):
    with pytest.raises(SystemExit, match="cannot be written"):
        train.main(flags(no_weights, data / "out", data=data, dry_run=True))


@pytest.mark.parametrize("window, capped", [(100, True), (400, False)])
def test_a_share_that_the_window_caps_is_named_at_the_start(tmp_path, capsys, window, capped):
    source = write_model(tmp_path / "m", max_position_embeddings=window)
    (tmp_path / "d.jsonl").write_text(json.dumps({"question": "q" * 40, "answer": 1}))
    options = dict(data=tmp_path / "d.jsonl", instruction="", max_new_tokens=22, max_steps=1)
    train.main(flags(source, tmp_path / "out", **options))
    # The prompt has 58 tokens, so a window of 100 leaves 20 for the context.
    assert ("caps --context_share=0.4: contexts get at most 20%" in capsys.readouterr().out) == capped


@pytest.mark.parametrize(
    "name", ["eval_samples", "updates_per_rollout", "group_size", "prompts_per_step", "dapo_rounds"]
)
def test_a_billion_is_refused(tmp_path, name):
    with pytest.raises(SystemExit, match=f"--{name} must be"):
        train.main(flags("never-read", tmp_path, **{name: 10**9}))
