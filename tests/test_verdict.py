"""One function says whether an answer is right, and it is the same in training, evaluation and rescoring."""

import shutil
from pathlib import Path

import pytest
from tiny import evaluated, grader_for, log, train_in_project, write_rows

from engine.chat import Problem, Prompt
from harness.custom_rewards import RewardError
from rollout import Answer, Group

REWARDS = """
def boxed(response, problem): return "boxed" in response
def mentions(response, problem): return problem.answer in response
def explicit(response, problem): return {"reward": 0, "right": mentions(response, problem)}
def lenient(response, problem): return {"reward": 0, "right": True}
def by_column(completions, answer, **_): return [a in c[0]["content"] for c, a in zip(completions, answer)]
def skips(completions, answer, **_): return [None for _ in answer]

def format(response, problem): return len(problem.question) > 0  # it reads the problem, and pays every answer
def accuracy(response, problem): return "{%s}" % problem.answer in response
"""
# Right; wrong but boxed; truncated after the right box; and the gold with no mark.
RESPONSES = [(r"\boxed{7}", True), (r"\boxed{8}", True), (r"\boxed{7} or", False), ("7 maybe", True)]
VERDICTS = {
    "verifier": [1, 0, 0, 0],
    "boxed": [1, 1, 1, 0],
    "skips": [0, 0, 0, 0],
    "lenient": [1, 1, 1, 1],
    **dict.fromkeys(["mentions", "explicit", "by_column"], [1, 0, 1, 1]),
}
SUM = "r.py:format,r.py:accuracy"


@pytest.fixture(autouse=True)
def rewards(project):
    (project / "r.py").write_text(REWARDS)


def spelled(functions):
    return ",".join(name if name == "verifier" else f"r.py:{name}" for name in functions.split())


def in_training(functions, scored_by):
    answers = [Answer([], text=text, plain_text=text, truncated=not finished) for text, finished in RESPONSES]
    grader_for(spelled(functions), scored_by=scored_by).grade([Group(Prompt(Problem("q?", "7"), [], 0, 0), answers)])
    return [answer.right for answer in answers]


def in_rescoring(functions, scored_by, name="mine"):
    """The verdicts, and the function that the scores name."""
    problem = dict(data=name, problem=0, question="q?", gold="7", tokens=3)
    write_rows("saved.jsonl", [problem | dict(response=text, finished=finished) for text, finished in RESPONSES])
    scores = evaluated("--rescore=saved.jsonl", f"--reward={spelled(functions)}", f"--scored_by={scored_by}")[name]
    records = log(".", "e.responses")
    assert {record["grader"] for record in records} == {scores["grader"]}
    return [record["correct"] for record in records], scores["grader"]


@pytest.mark.parametrize(
    "functions, scored_by, expected",
    [
        ("boxed", "", "boxed"),
        ("skips", "", "skips"),
        ("boxed verifier", "", "verifier"),
        ("boxed explicit", "", "explicit"),
        ("explicit boxed", "", "explicit"),
        ("boxed mentions", "mentions", "mentions"),
        ("boxed mentions", "boxed", "boxed"),
        ("boxed by_column", "r.py:by_column", "by_column"),
        ("skips mentions", "skips", "skips"),
        ("verifier boxed", "boxed", "boxed"),
        ("explicit boxed", "boxed", "boxed"),
        ("explicit lenient", "lenient", "lenient"),
        ("explicit verifier", "verifier", "verifier"),
    ],
)
def test_it_is_the_one_named_or_else_the_one_that_returns_right_or_else_the_only_one(
    capsys, functions, scored_by, expected
):
    assert in_training(functions, scored_by) == VERDICTS[expected]
    assert in_rescoring(functions, scored_by) == (VERDICTS[expected], spelled(expected))
    output = capsys.readouterr().out
    assert f"  {spelled(expected)}\n" in output and ("count as wrong" in output) == (expected == "skips")


@pytest.mark.parametrize(
    "functions, choices",
    [
        ("boxed mentions", "boxed mentions"),
        ("format by_column", "format by_column"),
        ("skips mentions", "skips mentions"),
        ("explicit boxed lenient", "explicit lenient"),
        ("verifier explicit", "verifier explicit"),
    ],
)
def test_where_that_leaves_a_choice_the_user_is_asked(functions, choices):
    question = " or ".join(f"--scored_by={name}" for name in choices.split())
    with pytest.raises(RewardError, match=f"Pass {question}$"):
        in_training(functions, "")
    with pytest.raises(SystemExit, match=f"Pass {question}$"):
        in_rescoring(functions, "")


@pytest.mark.parametrize(
    "name, functions, scored_by",
    [
        *((name, "boxed", "") for name in ("math500", "amc23", "aime24", "aime25@v2", "gsm8k", "dapo")),
        ("math500", "boxed mentions", ""),
        ("math500", "skips", ""),
        ("math500", "boxed explicit", ""),
        ("math500", "boxed mentions", "mentions"),
        ("math500", "verifier boxed", "boxed"),
    ],
)
def test_a_named_benchmark_keeps_the_verifier(name, functions, scored_by):
    assert in_rescoring(functions, scored_by, name) == (VERDICTS["verifier"], "verifier")


def has_the_gold(text, gold):
    return f"{{{gold}}}" in text


def test_with_a_format_reward_first_the_sides_and_the_best_step_follow_scored_by():
    train_in_project(reward=SUM, scored_by="accuracy", group_size=8, validation=3, eval_every=1)
    groups = log("out", "samples")
    for group in groups:
        expected = [has_the_gold(answer["text"], group["gold"]) for answer in group["answers"]]
        assert [answer["right"] for answer in group["answers"]] == expected
        assert [answer["reward"] for answer in group["answers"]] == [1 + right for right in expected]
    assert any(len(group["scored_after"]) == 2 for group in groups)

    records = log("out", "last_eval.responses")
    assert [row["correct"] for row in records] == [has_the_gold(row["response"], row["gold"]) for row in records]
    best = evaluated("--model=out/best", "--as_trained")["validation"]
    assert 0 < best["pass@1"] == max(row["eval/validation/pass@1"] for row in log("out")) < 1


@pytest.mark.parametrize("eval_every", [0, 1])
def test_a_run_that_must_ask_stops_before_its_first_update_and_the_answer_starts_it(eval_every):
    options = dict(reward=SUM, eval_data="seen.jsonl", eval_every=eval_every)
    with pytest.raises(SystemExit, match="--scored_by=format or --scored_by=accuracy"):
        train_in_project(**options)
    assert log("out") == [] and not Path("out/checkpoints").exists()
    assert train_in_project(**options, scored_by="accuracy")["changes"] == []
    assert log("out")[-1]["step"] == 1


def test_rescoring_keeps_scored_by_and_verified():
    grading = [f"--reward={SUM}", "--scored_by=format", "--verified=seen"]
    scores = evaluated("--model=model", "--data=plain.jsonl,seen.jsonl", "--max_new_tokens=6", *grading)
    assert [(its["grader"], its["pass@1"] == 1) for its in scores.values()] == [("r.py:format", 1), ("verifier", 0)]
    shutil.copy("e.responses.jsonl", "saved.jsonl")
    assert evaluated("--rescore=saved.jsonl", f"--reward={SUM}") == scores

    overruled = evaluated("--rescore=saved.jsonl", f"--reward={SUM}", "--scored_by=accuracy", "--verified=")
    assert [its["grader"] for its in overruled.values()] == ["r.py:accuracy"] * 2
    assert [its["grader"] for its in evaluated("--rescore=saved.jsonl").values()] == ["verifier"] * 2
