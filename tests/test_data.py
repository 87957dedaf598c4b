"""Rows become the right problems, nothing is dropped unreported, and the order is a pure function."""

import json
import random
from fractions import Fraction

import pytest
from sample_rows import DAPO, load, verl_row  # noqa: F401 (load is a fixture)

from data import load_problems
from data.overlap import find_twins
from data.problems import INSTRUCTION, dataset_name, pick
from engine.chat import Problem

# ruff: noqa: F811


def test_a_row_becomes_a_problem(load):
    row = {"Problem": " Why? ", "Final Answer": 2, "level": 3}
    assert load([row]) == [Problem(f"Why?\n\n{INSTRUCTION}", "2", row, (), "a.jsonl:1")]
    assert load.notes == []


def test_chat_messages(load):
    system, user = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
    [problem] = load([{"messages": [system, user], "answer": "1"}], instruction="Box it.")
    assert (problem.question, problem.history) == ("Why?\n\nBox it.", (system,))
    cell = json.dumps([system, user]).replace('"', '""')
    assert load(f'prompt,answer\n"{cell}",1'.encode(), name="a.csv")[0].history == (system,)


@pytest.mark.parametrize(
    "text, has_one",
    [
        (DAPO.format("Why?"), True),
        (r"Why? Put the result in \boxed{}.", True),
        (r"Why? End with \boxed{your answer}.", True),
        ('Why? Give the result after "####".', True),
        ("Why? Use <answer> tags.", True),
        ("Why?\n\n" + INSTRUCTION, True),
        (r"Fill in 3 + \boxed{\phantom{0}} = 5.", False),
        ("A boxed set has 5 pieces. The final answer can be written in the form m/n.", False),
    ],
)
def test_the_instruction_is_added_only_where_there_is_none(load, text, has_one):
    assert load([{"prompt": text, "answer": 1}])[0].question == (text if has_one else f"{text}\n\n{INSTRUCTION}")
    chat = [{"role": "system", "content": text}, {"role": "user", "content": "How?"}]
    assert (load([{"prompt": chat, "answer": 1}])[0].question == "How?") == has_one
    assert load([{"prompt": text, "answer": 1}], instruction="")[0].question == text


@pytest.mark.parametrize(
    "cell, gold",
    [
        ('"answer": 27.0', "27"),
        ('"answer": "27.0"', "27"),
        ('"answer": "025"', "025"),
        ('"answer": 0', "0"),
        ('"answer": 100', "100"),
        ('"answer": 1e-7', "0.0000001"),
        ('"answer": "1.5E+03"', "1500"),
        ('"answer": 1e999999999', "1e999999999"),
        ('"answer": 123456789012345678901234567891', "123456789012345678901234567891"),
        ('"answer": 9007199254740993.0', "9007199254740993"),
        ('"answer": ["x+1"]', "x+1"),
        ('"answer": "1,234"', "1,234"),
        (r'"answer": "So 2 * 617.\n#### 1,234"', "1234"),
        (r'"answer": "\\boxed{7}", "solution": "\\boxed{8}"', "7"),
        (r'"solution": "Not \\boxed{1} but $\\boxed{\\{\\frac{1}{2}}$."', r"\{\frac{1}{2}"),
        ('"solution": "12"', "12"),
        (r'"solution": "<think>In <answer> tags.\n</think>\n<answer>\n$\\boxed{5}$\n</answer>"', "5"),
        ('"answer": "<answer>1</answer> No. <answer>It is 2.</answer>"', "2"),
        ('"answer": "So 6 * 7. #### 42 The answer is: 42"', "42"),
        (r'"solution": "Add them.\nTherefore, the final answer is 1,250."', "1,250"),
        (r'"answer": "Halve it.\nAnswer: 0.5"', "0.5"),
        (r'"answer": "The answer is $\\boxed{3}$, as we saw."', "3"),
        (r'"answer": "The answer is: 4\nor so"', "4"),
        ('"answer": "None"', "None"),
        ('"answer": "n/a"', "n/a"),
    ],
)
def test_gold_answers(load, cell, gold):
    assert load(('{"question": "q", ' + cell + "}").encode())[0].answer == gold


def test_random_numbers_keep_their_value(load):
    rng = random.Random(0)
    numbers = [
        rng.choice(["", "-"])
        + str(rng.randrange(10 ** rng.randint(1, 40)))
        + rng.choice(["", ".0", ".500", f".{rng.randrange(10**30)}"])
        + rng.choice(["", "", f"e{rng.randint(-40, 40):+}"])
        for _ in range(500)
    ]
    from_json = load("".join(f'{{"question": "q{i}", "answer": {n}}}\n' for i, n in enumerate(numbers)).encode())
    table = "question,answer\n" + "".join(f"q{i},{n}\n" for i, n in enumerate(numbers))
    for problems in (from_json, load(table.encode(), name="a.csv")):
        assert [Fraction(p.answer) for p in problems] == [Fraction(n) for n in numbers]
        assert not any("e" in p.answer for p in problems)


def test_column_flags(load):
    row = {"Task": "a", "meta": {"gold": 1}, "question": "b", "answer": 2}
    flags = {"question_column": "task", "answer_column": "meta.gold", "instruction": ""}
    usual = [{"question": "b", "answer": 2}]
    assert [(p.question, p.answer) for p in load([row], **flags) + load([row], "test", **flags)] == [("a", "1")] * 2
    assert [(p.question, p.answer) for p in load(usual, "test", **flags)] == [("b", "2")]
    with pytest.raises(ValueError, match="a.jsonl:1: no column 'task' among .*--question_column"):
        load(usual, **flags)
    with pytest.raises(ValueError, match="no column 'gold'"):
        load(usual, answer_column="gold", need_answer=False)


def test_duplicates_conflicts_and_blanks_are_reported(load):
    pairs = [("a", "025"), ("b", 1), ("a", 25.0), ("b", 2), ("c", None), ("", 4), ("d", float("nan")), ("b", 1)]
    assert [p.source for p in load([{"question": q, "answer": a} for q, a in pairs])] == ["a.jsonl:1"]
    assert [note.partition("a.jsonl: ")[2] for note in load.notes] == [
        "2 duplicate row(s) merged (a.jsonl:3, a.jsonl:8)",
        "2 row(s) with one question and conflicting answers left out (a.jsonl:2, a.jsonl:4)",
        "2 row(s) have no answer in 'answer'; --answer_column can name another of ['question', 'answer'] "
        "(a.jsonl:5, a.jsonl:7)",
        "3 row(s) with no question or no final answer left out (a.jsonl:5, a.jsonl:6, a.jsonl:7)",
    ]


def test_random_files_keep_each_undisputed_question_once(load):
    rng = random.Random(0)
    for _ in range(50):
        pairs = [("safe", "1")] + [(f"q{rng.randrange(12)}", rng.choice("1112")) for _ in range(20)]
        expected = [(q, a) for q, a in dict(pairs).items() if all(a == b for other, b in pairs if other == q)]
        problems = load([{"question": q, "answer": a} for q, a in pairs], instruction="")
        assert [(p.question, p.answer) for p in problems] == expected


def test_custom_rewards_need_no_answer_and_tell_rows_apart(load):
    rows = [{"prompt": "Rhyme.", "word": word} for word in ("cat", "dog", "cat", "dog")]
    assert [(p.answer, p.row["word"]) for p in load(rows, need_answer=False)] == [("", "cat"), ("", "dog")]
    assert "2 duplicate" in load.notes[0]
    assert len(load([verl_row("a", "1", index) for index in "xyz"], need_answer=False)) == 1
    assert load([{"prompt": "Sort.", "answer": [1, 2]}], need_answer=False)[0].answer == "[1, 2]"


@pytest.mark.parametrize(
    "row, message",
    [
        ({"text": "a", "answer": 1}, r":1: no question column among \['text', 'answer'\]"),
        ({"question": "a"}, ":1: no answer column .*--answer_column"),
        ({"question": {"text": "a"}, "answer": 1}, ":1: the question must be text"),
        ({"question": "[{'role': 'user'}]", "answer": 1}, ":1: the chat messages .* not valid JSON"),
        ({"messages": [{"role": "assistant", "content": "a"}], "answer": 1}, ":1: the last message must be the user's"),
        ({"question": "a", "answer": {"x": 1}}, ": no problems: 1 answer.* are objects"),
        ({"question": "a\ud83d", "answer": 1}, ":1: .*surrogates"),
        ({"question": "a" * 100_001, "answer": 1}, ":1: a prompt of 100,001 characters is over the limit"),
        ({"question": "a", "answer": "1" * 100_001}, ":1: an answer of 100,001 characters is over the limit"),
        ({"question": "a", "solution": "No\nbox"}, r": no problems: .*1 row\(s\) with no question or no final answer"),
    ],
)
def test_bad_rows_name_the_cause(load, row, message):
    with pytest.raises(ValueError, match="a.jsonl" + message):
        load([row])


def test_a_doubtful_cell_matters_only_as_the_answer(load):
    assert load(b"question;answer;weight\na;1;0,5", name="a.csv")[0].answer == "1"
    with pytest.raises(ValueError, match="a.csv:2: the answer '0,5' may have a decimal comma"):
        load(b"question;answer\na;0,5", name="a.csv")


def test_names():
    assert [dataset_name(spec) for spec in ("gsm8k", "x/dev.v2.csv", "hf://a/b/c/d.json")] == ["gsm8k", "dev.v2", "d"]
    with pytest.raises(ValueError, match="unknown data set 'MATH-500'.* math500"):
        load_problems("MATH-500")
    with pytest.raises(ValueError, match="hf://owner/repo/"):
        load_problems("openai/gsm8k")


def test_pick_deals_fresh_permutations_in_any_order_of_calls():
    rng = random.Random(0)
    for count in (1, 2, 20, 57):
        stream = [pick(count, (count, 1), position) for position in range(12 * count)]
        epochs = [stream[start : start + count] for start in range(0, len(stream), count)]
        assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
        assert all(pick(count, (count, 1), at) == stream[at] for at in rng.choices(range(len(stream)), k=50))
    assert len(set(map(tuple, epochs))) == 12
    assert epochs[0] != [pick(57, (57, 2), position) for position in range(57)]


def test_the_order_never_changes():
    """A run resumed under another version must see the same stream."""
    assert [pick(10, (0,), position) for position in range(5)] == [6, 8, 3, 7, 0]


def test_arithmetic():
    sides = [load_problems("arithmetic"), load_problems("arithmetic", "test"), load_problems("arithmetic-validation")]
    assert sides[2] == load_problems("arithmetic-validation", "test")
    assert [len(side) for side in sides] == [584, 200, 200]
    assert len({p.question for side in sides for p in side}) == 984
    for side in sides:
        questions = {p.question for p in side}
        assert 0.38 < sum("*" in p.question for p in side) / len(side) < 0.42
        assert 10 <= sum("*" in p.question for p in side[:50]) <= 30
        for problem in side:
            a, sign, b = problem.question.removeprefix("What is ").removesuffix("?").split()
            low, high = sorted([int(a), int(b)])
            assert (2 <= low <= 9 and high <= 29) if sign == "*" else (low >= 10 and high <= 59)
            assert problem.answer == str(low * high if sign == "*" else low + high)
            assert f"What is {b} {sign} {a}?" in questions
    assert find_twins(sides[0], {"others": sides[1] + sides[2]}) == {"others": {}}


@pytest.mark.parametrize(
    "name, count, gold",
    [
        ("math500.jsonl", 500, lambda row: row["answer"]),
        ("amc23.jsonl", 40, lambda row: str(int(row["answer"]))),
        ("aime24.jsonl", 30, lambda row: row["answer"]),
        ("aime25.jsonl", 30, lambda row: row["answer"]),
        ("gsm8k_test.jsonl", 1319, lambda row: row["answer"].split("#### ")[1].replace(",", "")),
        ("gsm8k_train_first2000.jsonl", 2000, lambda row: row["answer"].split("#### ")[1].replace(",", "")),
        ("dapo_math_17k_sample.parquet", 293, lambda row: row["reward_model"]["ground_truth"]),
    ],
)
def test_published_benchmarks(public_data, name, count, gold):
    problems = load_problems(str(public_data / "benchmarks" / name))
    assert len(problems) == count
    assert [p.answer for p in problems] == [gold(p.row) for p in problems]
    assert all(p.question.endswith(INSTRUCTION) != name.startswith("dapo") for p in problems)
