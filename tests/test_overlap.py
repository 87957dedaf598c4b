"""A copy of a test problem is found however it is wrapped or reworded, and a problem that only looks alike is not."""

import csv
import itertools
import random

import pytest
from sample_rows import DAPO

from data import load_problems, overlap
from data.overlap import find_twins
from data.problems import INSTRUCTION, SOLVED_EXAMPLES
from engine.chat import Problem

WRAPPERS = [
    "{}",
    "Solve this problem: {}",
    "{} Show your work.",
    "Question: {}\nAnswer:",
    "Problem 12. {}",
    "{}\nUse at most 200 words.",
    "{}\n\n" + INSTRUCTION.replace("{}", "{{}}"),
    DAPO,
]
FORMS = [
    "What is {} * {}?",
    "A farm has {} hens and buys {} more at the market. How many hens does it have now?",
    "一个长方形的长是{}，宽是{}。求它的面积。",
]


def twins(train, test, **options):
    """Problems may be given as their questions."""
    train, test = ([Problem(p, "1") if isinstance(p, str) else p for p in side] for side in (train, test))
    return find_twins(train, {"test": test}, **options)["test"]


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "first, second, same",
    [
        (DAPO.format("What is $3 + 4$?"), f"what is 3+4\n\n{INSTRUCTION}", True),
        (r"Find \(x\), a two-digit number!", r"Find $x$ a two-digit number. Put it in \boxed{}.", True),
        ("What is 1,000 + 1{,}500?", "What is 1000 + 1500?", True),
        (r"Find $\left| \dfrac{10}{21} \right|$.", r"Find \(|\frac{10}{21}|\).", True),
        (
            "Find the least prime that is a sum of two cubes.",
            "What is the least prime that is a sum of two cubes?",
            True,
        ),
        ("求三角形的面积", "请回答：求三角形的面积。", True),
        ("What is 3 * 7?", "Solve what is 3 * 7", True),
        ("Solve $x − 1\\,000 = 2$ Show your work.", "Solve $x - 1000 = 2$", True),
        ("162) What is 3 * 7?", "What is 3 * 7?", True),
        ("Why?", "WHY", True),
        ("???", "???", True),
        ("What is 3 + 4?", "What is 3 * 4?", False),
        ("What is 3 * 4?", "What is 3 / 4?", False),
        ("What is 3 * 4?", "What is 4 * 3?", False),
        ("What is 3 + 4?", "What is 3 + 4 + 0?", False),
        ("What is (3 + 4) * 5?", "What is 3 + 4 * 5?", False),
        ("What is 1.5 + 2?", "What is 15 + 2?", False),
        ("What is 5!?", "What is 5?", False),
        (r"Find \frac{1}{23}.", r"Find \frac{12}{3}.", False),
        (
            "Find the least root of x^2 + 5x + 6 over the reals.",
            "Find the least root of x^2 - 5x + 6 over the reals.",
            False,
        ),
        ("求三角形的面积", "求正方形的面积", False),
        ("Let x = 2.\n\nFind x + 1.", "Let x = 2.\n\nFind x + 2.", False),
    ],
)
def test_one_problem_against_another(first, second, same):
    assert twins([first], [second]) == twins([second], [first]) == ({0: [0]} if same else {})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [1, 3, 40])
def test_a_copy_is_found_under_any_wrapper_and_other_numbers_are_not(form, count):
    questions = [form.format(a, b) for a, b in itertools.product(range(2, 9), range(3, 13))]
    random.Random(0).shuffle(questions)
    for outer, inner in itertools.product(WRAPPERS, repeat=2):
        if all(any(map(str.isdigit, wrapper)) for wrapper in (outer, inner)):  # each has numbers that the other lacks
            continue
        found = twins(map(outer.format, questions), map(inner.format, questions[:count]))
        assert found == {index: [index] for index in range(count)}, (outer, inner)


def test_a_mix_may_have_a_copy_under_each_wrapper():
    train = [wrapper.format(f"What is {n} * 7?") for n in range(50) for wrapper in WRAPPERS]
    assert twins(train, ["What is 3 * 7?"]) == {0: list(range(24, 32))}


def test_the_added_instruction_is_no_part_of_a_problem():
    instruction = "Write 2 lines, and think long and hard before you do."
    train, test = ([f"{question}\n\n{instruction}"] for question in ("Why?", "How?"))
    assert twins(train, test, instruction=instruction) == {}


def chain_of_steps(rng):
    steps = [rng.randint(1, 9) for _ in range(rng.randint(1, 4))]
    start = rng.randrange(10, 300)
    return Problem(f"Start with {start}." + "".join(f" Add {step}." for step in steps), str(start + sum(steps)))


def countdown(rng):
    target = rng.randrange(300)
    return Problem(f"Make {target}. Use {[rng.randint(1, 4) for _ in range(rng.randint(2, 4))]}.", str(target))


def signed(rng):
    a, b = rng.randint(-30, 30), rng.randint(-30, 30)
    return Problem(f"A line passes through the origin and ({a}, {b}), as the teacher says. Is it steep?", "yes")


def word(rng):
    return Problem(f"Reverse the word {''.join(rng.choices('abcdefgh', k=4))} and write it in capitals.", "")


def rectangle(rng):
    a, b = rng.randint(5, 40), rng.randint(5, 40)
    asked, gold = rng.choice([("area", a * b), ("perimeter", 2 * (a + b))])
    return Problem(f"A rectangle has length {a} cm and width {b} cm. What is its {asked}?", str(gold))


def grid(rng):
    rows = [" ".join(rng.choices("XO", k=4)) for _ in range(4)]
    return Problem("Count the crosses:\n" + "\n".join(rows), str("".join(rows).count("X")))


def fixed_number(rng):
    return Problem(
        f"Tom has {rng.randrange(60)} eggs. A box holds 12. He buys {rng.randrange(60)}. Is it enough?", "no"
    )


@pytest.mark.parametrize("generate", [chain_of_steps, countdown, signed, word, rectangle, grid, fixed_number])
def test_a_generated_set_loses_only_its_copies(generate):
    rng = random.Random(0)
    train = [generate(rng) for _ in range(3000)]
    test = [generate(rng) for _ in range(100)]
    copies = {index: [n for n, other in enumerate(train) if other == problem] for index, problem in enumerate(test)}
    assert twins(train, test) == {index: found for index, found in copies.items() if found} != {}


@pytest.mark.parametrize("role", ["user", "system"])
@pytest.mark.parametrize("last_turns, gold", [(20, lambda n: 1), (20, str), (400, str)])
def test_conversations_that_share_a_last_turn_are_told_apart(role, last_turns, gold):
    problems = [
        Problem(f"Now add {n % last_turns} to it.", str(gold(n)), history=(turn(role, f"Think of {n}."),))
        for n in range(1000)
    ]
    assert twins(problems[20:] + problems[:1], problems[:20]) == {0: [980]}


@pytest.mark.parametrize("history", [(), (turn("system", "Write 3 lines."),), SOLVED_EXAMPLES[:3]])
def test_a_question_is_found_after_another_system_prompt_or_other_examples(history):
    train = [Problem(f"What is {n} * 7?", str(n * 7), history=SOLVED_EXAMPLES) for n in range(100)]
    assert twins(train, [Problem("What is 3 * 7?", "21", history=history)]) == {0: [3]}


def test_a_training_problem_is_compared_with_few_test_problems(monkeypatch):
    compared = []
    monkeypatch.setattr(overlap, "_are_twins", lambda *pair: compared.append(pair))
    rng = random.Random(0)
    twins([signed(rng) for _ in range(3000)], [signed(rng) for _ in range(300)])
    assert len(compared) < 3000


def test_what_dapo_holds_of_the_benchmarks(public_data):
    def read(name):
        return load_problems(str(public_data / "benchmarks" / name), report=lambda text: None)

    train = read("dapo_math_17k.parquet")
    tests = {name: read(f"{name}.jsonl") for name in ("math500", "amc23", "aime24", "aime25")}
    found = find_twins(train, tests)
    with open(public_data / "faults/fourth/amc23-in-dapo.csv") as file:
        known = {int(row["test_line"]) - 1 for row in csv.DictReader(file)}
    assert len(known - found["amc23"].keys()) <= 2 and len(found["math500"]) >= 15
    assert found["aime24"] == found["aime25"] == {}
    assert len({index for each in found.values() for indices in each.values() for index in indices}) < 150
    assert twins(read("gsm8k_train_first2000.jsonl"), read("gsm8k_test.jsonl")) == {}
