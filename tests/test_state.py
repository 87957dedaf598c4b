"""run.state comes back from a checkpoint as it was at the end of that step."""

import collections
import shutil

import numpy
import pytest
import torch
from tiny import flags, log

import train
from engine.ranks import Ranks
from harness import checkpoint
from harness.custom_rewards import RewardError


def before_each_step(monkeypatch, action):
    plain = train.next_problems

    def next_problems(run, step, attempt):
        action(run.state, step)
        return plain(run, step, attempt)

    monkeypatch.setattr(train, "next_problems", next_problems)


def test_every_kind_of_value_comes_back_as_it_was(tiny, tmp_path, monkeypatch):
    table = torch.arange(6).view(2, 3)
    values = {
        1: (1, [2.0, None], ()),
        "1": {(2, "x"): True, None: float("inf"), 0.1: 2**70, "tuple": [], "é\ud800": {"tensor": "x"}},
        "tensors": [table, table.T, table[1], torch.tensor(0.5, dtype=torch.bfloat16), torch.zeros(0, dtype=bool)],
    }
    seen = {}
    before_each_step(monkeypatch, lambda state, step: seen.update({step: state.setdefault("kept", values)}))
    for count in (1, 2):
        train.main(flags(tiny, tmp_path, max_steps=count))
    assert seen[2] is not values and repr(seen[2]) == repr(values)


def test_a_failed_reward_saves_the_state_of_the_last_whole_step(tiny, tmp_path, monkeypatch):
    def count(state, step):
        state.setdefault("steps", []).append(step)
        state.setdefault("sum", torch.zeros(())).add_(step)
        if step == 3 and failures:
            raise failures.pop()

    failures = [RewardError("the judge is down")]
    before_each_step(monkeypatch, count)
    with pytest.raises(SystemExit, match="judge is down"):
        train.main(flags(tiny, tmp_path, max_steps=3))
    train.main(flags(tiny, tmp_path, max_steps=3))
    for step, steps in ((2, [1, 2]), (3, [1, 2, 3])):
        state = checkpoint.load_state(tmp_path / f"checkpoints/step-{step:06d}", torch.device("cpu"))
        assert state["steps"] == steps and state["sum"] == sum(steps) and len(state["last_rewards"]) == 4


@pytest.mark.parametrize(
    "value", [{1}, collections.defaultdict(int), numpy.float64(1), torch.ones(1, requires_grad=True), b"x"]
)
def test_a_value_that_would_change_is_refused_by_name(value):
    with pytest.raises(ValueError, match=rf"run.state\['a'\]\[1\] is of type {type(value).__name__}"):
        checkpoint.freeze_state({"a": [0, value]}, Ranks())


def test_the_refusal_comes_at_the_first_step_and_not_at_the_first_save(tiny, tmp_path, monkeypatch):
    before_each_step(monkeypatch, lambda state, step: state.setdefault("solved", set()))
    with pytest.raises(SystemExit, match="'solved'.* set"):
        train.main(flags(tiny, tmp_path, max_steps=5))
    assert len(log(tmp_path)) == 1


@pytest.mark.parametrize("other", [{"a": 2, "b": torch.ones(2)}, {"a": 1, "b": torch.zeros(2)}])
def test_ranks_whose_states_differ_are_refused(other):
    told = []

    class Second(Ranks):
        def gather(self, value):
            told.append(value)
            return told

    for _ in range(2):
        checkpoint.freeze_state({"a": 1, "b": torch.ones(2)}, Second())
    with pytest.raises(ValueError, match="differs between the ranks"):
        checkpoint.freeze_state(other, Second())


def test_a_checkpoint_that_lost_its_state_counts_as_damaged(tiny, tmp_path, capsys):
    train.main(flags(tiny, tmp_path, save_every=1))
    shutil.copy(tmp_path / "checkpoints/step-000001/state.json", tmp_path / "checkpoints/step-000002")
    assert checkpoint.find_newest(tmp_path / "checkpoints", print)[0] == 1
    assert "state.json fails its checksum" in capsys.readouterr().out
