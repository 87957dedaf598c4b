"""No problem of an evaluation set or of the validation set is trained on, however it is worded."""

import random

import pytest
from test_data import DAPO, jsonl, load, verl_row  # noqa: F401 (load is a fixture)
from tiny import flags, settings

import rollout
import train
from data import load_problems
from data.overlap import find_twins
from data.problems import INSTRUCTION
from engine.chat import Problem
from harness.sets import load_sets, trained_on

# ruff: noqa: F811


@pytest.mark.parametrize(
    "first, second, same",
    [
        (DAPO.format("What is $3 + 4$?"), f"what is 3+4\n\n{INSTRUCTION}", True),
        (r"Find \(x\), a two-digit number!", r"Find $x$ a two digit number. Put it in \boxed{}.", True),
        ("Find $x.$ Please reason step by step, and put your final answer within \\boxed{}.", "Find x", True),
        ("What is 3 + 4?", "What is 3 * 4?", False),
        ("What is (3 + 4) * 5?", "What is 3 + 4 * 5?", False),
        ("What is 1.5 + 2?", "What is 15 + 2?", False),
        ("What is 5!?", "What is 5?", False),
        (r"Find \frac{1}{23}.", r"Find \frac{12}{3}.", False),
        (DAPO.format("求三角形的面积"), DAPO.format("求正方形的面积"), False),
        ("Let x = 2.\n\nFind x + 1.", "Let x = 2.\n\nFind x + 2.", False),
    ],
)
def test_twins(first, second, same):
    assert find_twins([Problem(first, "1")], {"test": [Problem(second, "1")]}) == {"test": {0: [0]} if same else {}}


def test_an_instruction_in_any_words_is_ignored(load):
    test = load([{"question": q, "answer": 1} for q in ("Why?", "How?")], instruction="Be brief.")
    assert find_twins(load([verl_row("How?", "1")]), {"test": test}) == {"test": {1: [0]}}
    assert find_twins(load([verl_row("How?", "1")]), {"test": test[1:]}, "Be brief.") == {"test": {0: [0]}}
    opened = load([{"question": f"You are a tutor.\n{q}\nThink hard.", "answer": 1} for q in ("how?", "Who?")])
    assert find_twins(opened, {"test": test}) == {"test": {1: [0]}}


def test_problems_that_differ_only_in_the_sentence_that_asks_for_a_format_are_no_twins():
    problems = [Problem(f"Be careful. Make {n} from 1 and 2, in <answer> tags.", "") for n in range(20)]
    assert find_twins(problems[:-1], {"test": problems[-2:]}) == {"test": {0: [18]}}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads a run's sets. Problem n of a file is "What is n * 7?", which the evaluation files shout."""
    monkeypatch.chdir(tmp_path)
    files = {"train": range(10), "few": [20, 21, 2, 3], "other": [5, 22], "low": range(5), "high": range(5, 10)}
    for name, numbers in files.items():
        form = "What is {} * 7?" if name == "train" else "WHAT  IS {}*7"
        rows = [{"question": form.format(n), "answer": n * 7} for n in numbers]
        (tmp_path / f"{name}.jsonl").write_bytes(jsonl(rows))

    def start(stored=None, **changes):
        said = []
        chosen = settings(**{"data": "train.jsonl"} | changes)
        sets = load_sets(chosen, said.append, stored)
        start.said = "\n".join(said)
        start.stored = vars(chosen) | sets.checksums | {"data_record": sets.record}
        return sets

    return start


def numbers(problems):
    return [int(problem.answer) // 7 for problem in problems]


@pytest.mark.parametrize("limit", [0, 2])
def test_a_whole_evaluation_set_is_left_out_whatever_its_limit(start, limit):
    sets = start(eval_data="few.jsonl", eval_limit=limit)
    assert numbers(sets.problems) == [0, 1, 4, 5, 6, 7, 8, 9]
    assert numbers(sets.benchmarks["few"]) == [20, 21, 2, 3][: limit or 4]
    assert "2 of few's 4 problems are also in --data (few.jsonl:3, few.jsonl:4), so 2 are left out" in start.said
    assert trained_on(start.stored, {"other": load_problems("other.jsonl")} | sets.benchmarks) == {
        "other": {0},
        "few": set(),
    }


def test_a_user_may_train_on_the_test(start):
    sets = start(eval_data="few.jsonl", train_on_test=True)
    assert len(sets.problems) == 10 and "and are trained on" in start.said
    assert trained_on(start.stored, sets.benchmarks) == {"few": {2, 3}}


@pytest.mark.parametrize(
    "changes, left",
    [
        ({"eval_data": "train.jsonl"}, 10),
        ({"eval_data": "train.jsonl", "eval_limit": 3}, 10),
        ({"eval_data": "train.jsonl", "validation": 3}, 7),
        ({"eval_data": "train.jsonl,few.jsonl"}, 8),
        ({"eval_data": "low.jsonl,high.jsonl"}, 10),
    ],
)
def test_the_training_data_itself_is_called_so_and_stays(start, changes, left):
    sets = start(**changes)
    assert len(sets.problems) == left and "is the training data itself" in start.said
    assert start(start.stored, **changes).benchmarks == sets.benchmarks and "is the training data itself" in start.said


@pytest.mark.parametrize("train_on_test", [False, True])
def test_validation_has_no_twin_in_training(start, train_on_test):
    sets = start(data="train.jsonl,low.jsonl,high.jsonl", validation=4, train_on_test=train_on_test)
    held_out = set(numbers(sets.benchmarks["validation"]))
    assert sorted(numbers(sets.problems)) == sorted(2 * list(set(range(10)) - held_out))
    with pytest.raises(ValueError, match="leaves no problem to train on"):
        start(data="train.jsonl,low.jsonl,high.jsonl", validation=19)


def test_a_resume_keeps_its_problems_and_scores_an_added_set_without_them(start, tmp_path):
    began = start(eval_data="few.jsonl")
    for eval_data in ("", "other.jsonl", "few.jsonl,other.jsonl", "few.jsonl,other.jsonl"):
        sets = start(start.stored, eval_data=eval_data)
        assert (sets.problems, sets.note) == (began.problems, "")
    assert numbers(sets.benchmarks["few"]) == [20, 21, 2, 3] and numbers(sets.benchmarks["other"]) == [22]
    assert "1 of other's 2 problems are also in --data (other.jsonl:1); the run began with them" in start.said
    assert len(start(start.stored, eval_data="other.jsonl", train_on_test=True).benchmarks["other"]) == 2

    (tmp_path / "train.csv").write_text("problem,answer\n" + "".join(f"What is {n} * 7?,{n * 7}\n" for n in range(10)))
    assert start(start.stored, data="train.csv").checksums["data_crc32"] == began.checksums["data_crc32"]


def test_a_run_on_dapo_never_samples_a_planted_problem(public_data, tiny, tmp_path, monkeypatch):
    data = public_data / "benchmarks" / "dapo_math_17k_sample.parquet"
    problems = load_problems(str(data))
    before, after = DAPO.split("{}")
    wordings = [
        lambda text: text,
        str.upper,
        lambda text: "  " + text.replace(" ", "  ").lower(),
        lambda text: text + "\nPlease reason step by step, and put your final answer within \\boxed{}.",
        lambda text: f"Give the result in <answer> tags.\n{' '.join(text.split())}",
    ]
    planted = random.Random(0).sample(problems, 40)
    rows = []
    for n, problem in enumerate(planted):
        bare = problem.question.removeprefix(before).removesuffix(after)
        assert len(bare) == len(problem.question) - len(before + after)
        rows.append({"problem": wordings[n % len(wordings)](bare), "answer": problem.answer})
    (tmp_path / "test.jsonl").write_bytes(jsonl(rows))

    sampled = set()
    respond = rollout.respond

    def watched(decoder, chat, prompts, *rest):
        sampled.update(prompt.problem.source for prompt in prompts)
        return respond(decoder, chat, prompts, *rest)

    monkeypatch.setattr(rollout, "respond", watched)
    sizes = dict(max_steps=3, prompts_per_step=100, group_size=2, max_new_tokens=1, max_prompt_tokens=4096)
    sets = dict(data=data, eval_data=tmp_path / "test.jsonl", reward="")
    train.main(flags(tiny, tmp_path / "out", bicc=False, rcc=False, **sizes, **sets))
    assert sampled == {problem.source for problem in problems if problem not in planted}
