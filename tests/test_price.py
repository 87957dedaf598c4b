"""What a run will cost: the tokens of a dry run, and the time that a run foretells."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from tiny import flags, log, project_flags, settings, write_rows

import train
from engine.ranks import Ranks
from harness.estimate import Clock


def test_a_dry_run_gives_the_tokens_that_answers_of_full_length_take(tiny, tmp_path, capsys):
    argv = flags(tiny, tmp_path, max_steps=5, eval_every=2, eval_samples=3, max_new_tokens=1)
    train.main([*argv, "--dry_run=true"])
    foretold = re.search(r"at most (\d+) tokens, and evaluation at most (\d+)", capsys.readouterr().out)
    train.main(argv)

    in_training = sum(sum(row["answers"]) for row in log(tmp_path, "groups"))
    evaluations = [counts for row in log(tmp_path, "eval_counts") for counts in row["sets"].values()]
    in_evaluation = sum(counts["samples"] * len(counts["id"]) for counts in evaluations)
    assert foretold.groups() == (str(in_training), str(in_evaluation))
    assert capsys.readouterr().out.count("the whole run takes") == 1


@pytest.mark.parametrize("request_in_training, prompts", [("", 1), ('\nEnd with "Answer: 3".', 2)])
def test_it_shows_an_evaluations_prompt_only_in_another_format(project, capsys, request_in_training, prompts):
    write_rows("a.jsonl", [{"question": "What is 1 + 1?" + request_in_training, "answer": 2}])
    write_rows("b.jsonl", [{"question": "What is 5 - 4?", "answer": 1}])
    train.main(project_flags(data="a.jsonl", eval_data="b.jsonl", eval_every=1, dry_run=True))
    assert capsys.readouterr().out.count("as the model sees it") == prompts


def test_the_time_left_has_the_steps_the_evaluations_and_the_saves():
    chosen = settings(max_steps=100, eval_every=40, save_every=25)
    run = SimpleNamespace(settings=chosen, ranks=Ranks(), folder=SimpleNamespace(path=Path()))
    clock = Clock(run, [{"step": 0, "time/eval": 30.0}], checkpoint_bytes=12, export_bytes=4)
    clock.checkpoint_seconds = 6.0
    for step, seconds in enumerate([1.0, 2.0, 3.0], start=1):
        clock.add_step({"step": step, "time/step": seconds, "time/sample": 0.5})
    evaluations = [40, 80, 100]
    saves = [25, 50, 75, 100]
    assert clock.seconds_left() == pytest.approx((97 * 2, len(evaluations) * 30, len(saves) * 6 + 2))
