"""Stopping and resuming, and what guards a run's folder."""

import os
import resource
import shlex
import shutil
import signal

import pytest
import torch
from tiny import ROOT, contents, flags, log, weights, write_model

import rollout
import train
from harness import loop
from harness.loop import Loop
from harness.runfolder import RunFolder

RUN = dict(max_steps=6, save_every=2, eval_every=3, warmup_steps=4, kl_coef=0.1, algo="dapo")


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train.main(flags(tiny, out, **RUN))
    return out


@pytest.fixture
def stopped(tiny, tmp_path, monkeypatch):
    """A run that got a signal during step 3."""

    def stop(number=signal.SIGTERM):
        plain = Loop.save
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
            patch.setattr(Loop, "save", lambda run, i: (i == 3 and os.kill(os.getpid(), number), plain(run, i)))
            train.main(flags(tiny, tmp_path, **RUN))
        assert exit.value.code == 128 + number and steps(tmp_path) == [2, 3]

    return stop


def steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())


def assert_identical(out, expected):
    assert weights(out) == weights(expected)
    assert log(out) == log(expected) and log(out, "samples") == log(expected, "samples")


def test_a_signal_saves_and_the_same_command_finishes_bit_for_bit(tiny, tmp_path, unbroken, stopped):
    stopped(signal.SIGINT)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "reward": 9}\n{"step": 5, "rew')
    train.main(flags(tiny, tmp_path, **RUN))
    assert_identical(tmp_path, unbroken)
    assert steps(tmp_path) == [4, 6]


@pytest.mark.parametrize("step", [0, 3])
def test_a_signal_ends_an_evaluation_which_a_resume_then_makes(tiny, tmp_path, unbroken, monkeypatch, step):
    plain_score, plain_draw = loop._score, rollout.draw
    draws = []

    def draw_and_signal(*args):
        draws.append(None)
        signal.raise_signal(signal.SIGTERM)
        return plain_draw(*args)

    def score(run, now, model, *rest):
        if now == step:
            patch.setattr(rollout, "draw", draw_and_signal)
        try:
            return plain_score(run, now, model, *rest)
        finally:  # as if the signal had come while the sampler was putting the model's own weights back
            if now == step:
                model.blocks[0].down.weight = torch.nn.Parameter(torch.zeros_like(model.blocks[0].down.weight))

    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setattr(loop, "_score", score)
        train.main(flags(tiny, tmp_path, **RUN))
    assert exit.value.code == 128 + signal.SIGTERM and len(draws) == 1
    if step:
        assert steps(tmp_path) == [2, 3] and "eval/arithmetic/pass@1" not in log(tmp_path)[-1]
    train.main(flags(tiny, tmp_path, **RUN))
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(tiny, tmp_path, unbroken, stopped, capsys, damage):
    stopped()
    path = tmp_path / "checkpoints/step-000003" / ("manifest.json" if damage == "manifest" else "rank-0.safetensors")
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if damage == "flip" else data[:20])
    if damage == "delete":
        path.unlink()
    train.main(flags(tiny, tmp_path, **RUN))
    output = capsys.readouterr().out
    assert "step-000003 is damaged" in output and f"resuming from {tmp_path}/checkpoints/step-000002" in output
    assert_identical(tmp_path, unbroken)


def test_no_whole_checkpoint_or_a_newer_format_stops_and_loses_nothing(tiny, tmp_path, stopped):
    stopped()
    for text, message in (("{}", "no checkpoint in"), ('{"format": 2}', "upgrade")):
        for manifest in tmp_path.glob("checkpoints/*/manifest.json"):
            manifest.write_text(text)
        before = contents(tmp_path)
        with pytest.raises(SystemExit, match=message):
            train.main(flags(tiny, tmp_path, **RUN))
        assert contents(tmp_path) == before


def test_a_failed_write_leaves_the_previous_checkpoints_whole(tiny, tmp_path, unbroken, stopped):
    stopped()
    before, limits = contents(tmp_path / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # a write past this fails as on a full disk
    try:
        with pytest.raises(SystemExit, match="could not write.*rank-0"):
            train.main(flags(tiny, tmp_path, **RUN))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "checkpoints") == before
    train.main(flags(tiny, tmp_path, **RUN))
    assert_identical(tmp_path, unbroken)


def test_raising_max_steps_continues_a_finished_run(tiny, tmp_path, unbroken):
    for count in (3, 6):
        train.main(flags(tiny, tmp_path, **RUN | dict(max_steps=count)))
    assert_identical(tmp_path, unbroken)


def test_a_finished_run_is_never_overwritten(tiny, tmp_path, unbroken, capsys):
    before = contents(unbroken)
    train.main(flags(shutil.copytree(tiny, tmp_path / "moved"), unbroken, **RUN))
    assert "finished" in capsys.readouterr().out
    for changes, message in [
        (dict(lr=0.5, seed=1), "--lr was 0.001 and is now 0.5; --seed was 0"),
        (dict(max_steps=5), "already at step 6"),
        (dict(model=write_model(tmp_path / "other", seed=1)), "--model has other contents"),
        (dict(data="arithmetic-validation", eval_data="arithmetic", strict=False, eval_samples=2), "--data has other"),
    ]:
        with pytest.raises(SystemExit, match=message):
            train.main(flags(tiny, unbroken, **RUN) + [f"--{name}={value}" for name, value in changes.items()])
    assert contents(unbroken) == before


def test_a_finished_run_does_not_go_on_from_a_checkpoint_before_its_last_step(tiny, tmp_path):
    train.main(flags(tiny, tmp_path, max_steps=1))
    train.main(flags(tiny, tmp_path, max_steps=2, save_every=0))
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="finished at step 2, and has no checkpoint of that step"):
        train.main(flags(tiny, tmp_path, max_steps=3))
    assert contents(tmp_path) == before
    (tmp_path / "summary.json").unlink()
    train.main(flags(tiny, tmp_path, max_steps=3))
    assert [row["step"] for row in log(tmp_path)] == [1, 2, 3]


def test_a_refusal_gives_the_flags_that_go_on(tiny, unbroken, capsys):
    argv = flags(tiny, unbroken, **RUN, bicc=False, clip_low=0.1, instruction="Be brief.", rcc_cov="step")
    with pytest.raises(SystemExit) as refusal:
        train.main(argv)
    advice = str(refusal.value).partition("goes on with ")[2].partition(". For a new one")[0]
    train.main(argv + shlex.split(advice))
    assert "finished" in capsys.readouterr().out and "--clip_low=auto" in advice


def test_without_checkpoints_a_finished_run_cannot_go_on(tiny, tmp_path):
    train.main(flags(tiny, tmp_path, save_every=0))
    assert not (tmp_path / "checkpoints").exists()
    with pytest.raises(SystemExit, match="no checkpoint"):
        train.main(flags(tiny, tmp_path, save_every=0, max_steps=3))


def test_a_run_that_failed_before_its_first_step_takes_new_settings(tiny, tmp_path):
    with pytest.raises(SystemExit):
        train.main(flags(tiny, tmp_path, reward=f"{ROOT}/tests/rewards.py:raises"))
    train.main(flags(tiny, tmp_path))
    assert len(log(tmp_path)) == 2


def test_a_folder_in_use_or_of_something_else_is_refused(tiny, tmp_path):
    with RunFolder(tmp_path) as other, pytest.raises(SystemExit, match="another run is using"):
        other.claim()
        train.main(flags(tiny, tmp_path))
    with pytest.raises(SystemExit, match="not from a run"):
        train.main(flags(tiny, tiny))


def test_a_resume_is_exact_on_several_threads(tmp_path):
    """Wide enough for torch to split its loops, where an unordered sum would show."""
    source = write_model(tmp_path / "m", hidden_size=256, num_hidden_layers=1, tie_word_embeddings=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for name, count in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
            train.main(flags(source, tmp_path / name, max_steps=count, group_size=8, max_new_tokens=8))
    finally:
        torch.set_num_threads(threads)
    assert_identical(tmp_path / "resumed", tmp_path / "unbroken")
