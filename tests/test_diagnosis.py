"""A run names a learning rate that is too high, keeps the way back, and says which groups gave no signal."""

import re
from collections import Counter

import pytest
from tiny import flags, log, settings

import train
from harness.diagnosis import Advisor, harmful_step

AT_PEAK = settings(lr=1e-4, warmup_steps=0)


def step(number, drift=0.003, reward=0.5, lr=1e-4, **more):
    return {"step": number, "lr": lr, "drift": drift, "entropy": 0.2, "reward": reward, "skipped": 0} | more


def scored(score):
    return {"eval/a/pass@1": score}


def warnings_of(steps, chosen=AT_PEAK):
    rows = []
    advisor = Advisor(1e-3, chosen, rows)
    warnings = []
    for row in steps:
        rows.append(row)
        warnings += advisor.warnings(last=False)
    return warnings


def test_the_suggested_rate_brings_the_drift_to_a_twentieth_of_the_entropy():
    [warning] = warnings_of([step(1), step(2, drift=1.002), step(3, drift=3)])
    assert "step 2 had a drift of 1," in warning and warning.endswith("--lr=1e-05")
    assert not warnings_of([step(1, drift=0.19)])
    assert harmful_step([step(1, drift=2, entropy=5)])


def test_a_step_of_the_warm_up_counts_at_the_peak_rate_but_its_rounding_does_not():
    warming = settings(lr=1e-4, warmup_steps=10)
    steps = [step(1, drift=0.012, lr=1e-5), step(2, drift=0.05, lr=2e-5)]
    [warning] = warnings_of(steps, warming)
    assert "would have been 1," in warning and warning.endswith("--lr=1e-05")
    assert not harmful_step(steps)  # they have done no harm themselves
    assert not warnings_of([step(1, drift=0.002, lr=1e-6)], warming)
    assert not warnings_of([step(50, drift=0.012, lr=1e-5)], warming)  # the rate has decayed


def test_only_an_evaluation_shows_a_recovery_where_the_run_has_one():
    rows = [{"step": 0} | scored(0.5), step(1, drift=1, reward=0.1), *(step(n, reward=0.9) for n in range(2, 9))]
    assert harmful_step(rows)
    assert harmful_step([*rows, step(9) | scored(0.4) | {"eval/easier/pass@1": 1.0}])
    assert not harmful_step([*rows, step(9) | scored(0.6)])
    assert not harmful_step(rows[1:]) and harmful_step(rows[1:5])


@pytest.mark.parametrize("drift, expected", [(0.003, ["truncated", "no group is mixed"]), (1, ["learning rate"])])
def test_advice_on_data_and_length_is_not_given_when_the_cause_is_the_rate(drift, expected):
    warnings = warnings_of([step(n, drift if n == 1 else 0, reward=0, cut=1, mixed=0) for n in range(1, 9)])
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected))


@pytest.mark.parametrize(
    "cut, changes, remedies",
    [
        (1, {}, {"--max_new_tokens"}),
        (0, {}, {"--strict", "--data", "--group_size"}),
        (0, {"strict": False}, {"--data", "--group_size"}),
        (0, {"reward": "mine.py:f"}, {"--data", "--group_size"}),
    ],
)
def test_a_run_with_no_right_answer_is_told_only_the_remedies_that_can_help(cut, changes, remedies):
    steps = [step(n, 0, reward=0, cut=cut, mixed=0) for n in range(1, 9)]
    warning = warnings_of(steps, settings(**changes))[-1]
    assert set(re.findall(r"--\w+", warning)) == remedies


def test_the_checkpoint_before_a_harmful_step_is_kept_and_named(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(train, "schedule", lambda step: 1e6 if step == 3 else 1.0)
    run = dict(lr=1e-6, save_every=1, keep_checkpoints=1, max_new_tokens=6, prompts_per_step=4)
    train.main(flags(tiny, tmp_path, max_steps=5, **run))
    train.main(flags(tiny, tmp_path, max_steps=7, **run))

    printed = capsys.readouterr().out
    assert "warning at step 3: the learning rate is too high" in printed
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000002", "step-000007"]
    model, lr = re.findall(r"--model=(\S+) --lr=(\S+)", printed)[-1]
    assert model == str(tmp_path / "checkpoints/step-000002") and float(lr) < 1
    train.main(flags(model, tmp_path / "again", max_steps=1, lr=lr))


def test_the_log_of_groups_and_the_summary_count_what_was_sampled(tiny, tmp_path, capsys):
    train.main(flags(tiny, tmp_path, max_steps=4, group_size=2, max_new_tokens=12, sample_groups=99))
    sampled = Counter()
    for group in log(tmp_path, "samples"):
        right = sum(answer["right"] for answer in group["answers"])
        truncated = sum(not answer["finished"] for answer in group["answers"])
        sampled[group["step"], right, truncated] += 1
    logged = Counter()
    for row in log(tmp_path, "groups"):
        logged.update((row["step"], *counts) for counts in zip(row["right"], row["truncated"], strict=True))
    assert logged == sampled

    kinds = [counts[1:] for counts in sampled.elements()]
    shares = [sum(right == 2 for right, _ in kinds), kinds.count((0, 0)) + kinds.count((0, 1)), kinds.count((0, 2))]
    all_right, all_wrong, truncated = (f"{count / len(kinds):.0%}" for count in shares)
    assert sum(shares) > 0
    expected = f"{all_right} were all right, {truncated} mostly truncated, and {all_wrong} all wrong"
    assert expected in capsys.readouterr().out
