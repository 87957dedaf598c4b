"""Whatever fails, the last whole step is saved, and the same command then ends as an unbroken run does."""

import os
import signal
from contextlib import suppress
from unittest.mock import Mock

import pytest
from failures import FAILURES, ON_TWO_RANKS, RUN, check
from quick_ranks import on_ranks
from tiny import flags, log, weights

import train
from harness import checkpoint


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train.main(flags(tiny, out, **RUN))
    return out


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_saves_the_last_whole_step(tiny, tmp_path, unbroken, name):
    check(name, tiny, tmp_path, unbroken)


def test_so_does_a_failure_on_one_rank_of_two(tiny, tmp_path, unbroken):
    printed = on_ranks(2, "tests/failures.py", tiny, tmp_path)
    assert printed.count("steps 1 to 2 could not be saved") == 1
    assert printed.count("step 2 is saved") == len(ON_TWO_RANKS) - 1
    for name in ("groups", "eval_counts"):
        assert log(tmp_path / "unbroken", name) == log(unbroken, name)


def test_a_run_outlives_the_helper_process_of_wandb(tiny, tmp_path, unbroken, monkeypatch, capsys):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    next_problems = train.next_problems

    def end_the_helper(run, step, attempt):
        if step == 2:
            helper = wandb.setup()._connection._proc._process  # the one that this run started
            os.kill(helper.pid, signal.SIGKILL)
            helper.wait()
        return next_problems(run, step, attempt)

    monkeypatch.setattr(train, "next_problems", end_the_helper)
    try:
        train.main(flags(tiny, tmp_path / "out", **RUN, wandb_project="p"))
    finally:
        with suppress(ConnectionError):
            wandb.teardown()
    assert capsys.readouterr().out.count("warning: wandb gets no more steps") == 1
    assert weights(tmp_path / "out") == weights(unbroken)


def test_the_state_takes_a_checkpoints_form_only_in_the_first_steps_and_for_a_save(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "freeze_state", Mock(wraps=checkpoint.freeze_state))
    train.main(flags(tiny, tmp_path, max_steps=12, max_new_tokens=1, prompts_per_step=1))
    assert checkpoint.freeze_state.call_count == 5 + 1
