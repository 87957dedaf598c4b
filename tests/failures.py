"""Ways in which the third step of a run fails on its last rank. Under torchrun, this tries several in turn."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from tiny import flags, log, weights

import rollout
import train
import update
from engine.ranks import joined
from harness.grading import Grader
from harness.metrics import StepReport

RUN = dict(max_steps=4, save_every=50, eval_every=2, eval_limit=2, max_new_tokens=6, minibatches=2)
LOGS = ("metrics", "samples", "groups", "eval_counts")


def raise_error():
    raise KeyError("a fault")


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory")


def hang_until_stopped():
    threading.Timer(0.05, lambda: os.kill(os.getpid(), signal.SIGTERM)).start()
    time.sleep(600)


# Where it fails, how, on which call of the third step, and the step that must then be saved.
FAILURES = {
    "a tool raises": (rollout, "respond", raise_error, 1, 2),
    "a tool hangs": (rollout, "respond", hang_until_stopped, 1, 2),
    "a reward raises": (Grader, "grade", raise_error, 1, 2),
    "a fork's advantage raises": (update, "token_advantages", raise_error, 1, 2),
    "a fork exits": (update, "set_token_weights", sys.exit, 1, 2),
    "the sampler runs out of memory": (rollout, "draw", run_out_of_memory, 2, 2),
    "a pass runs out of memory": (update, "objective_losses", run_out_of_memory, 1, 2),
    "a fork raises just before the update": (StepReport, "add_minibatch", raise_error, 1, 2),
    "a fork raises between two updates": (StepReport, "add_minibatch", raise_error, 2, None),
}
ON_TWO_RANKS = [  # one for each place in which the other rank may be waiting
    "a tool hangs",
    "a reward raises",
    "a pass runs out of memory",
    "a fork raises just before the update",
    "a fork raises between two updates",
]


@contextmanager
def failing(name):
    owner, function, fail, failing_call, _ = FAILURES[name]
    plain = getattr(owner, function)
    next_problems = train.next_problems
    is_last_rank = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
    calls = {}

    def note_step(run, step, attempt):
        run.state["steps"] = [*run.state.get("steps", []), step]  # a failed step must leave no trace here
        if step == 3:
            calls["count"] = 0
        return next_problems(run, step, attempt)

    def fails(*args, **kwargs):
        if is_last_rank and calls:
            calls["count"] += 1
            if calls["count"] == failing_call:
                fail()
        return plain(*args, **kwargs)

    with patch.object(train, "next_problems", note_step), patch.object(owner, function, fails):
        yield


def check(name, model, out, unbroken):
    from harness.checkpoint import find_newest, load_state

    with failing(name), pytest.raises((SystemExit, KeyError)):
        train.main(flags(model, out, **RUN))
    step, saved = find_newest(out / "checkpoints", print)
    assert step == (FAILURES[name][-1] or 0), name
    assert load_state(saved, torch.device("cpu")).get("steps", []) == list(range(1, step + 1))
    train.main(flags(model, out, **RUN, change_code=True))
    assert weights(out) == weights(unbroken), name
    for file in LOGS:
        assert log(out, file) == log(unbroken, file), (name, file)


if __name__ == "__main__":
    model, root = map(Path, sys.argv[1:])
    with joined(1):
        train.main(flags(model, root / "unbroken", **RUN))
        for number, name in enumerate(ON_TWO_RANKS):
            check(name, model, root / str(number), root / "unbroken")
