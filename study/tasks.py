"""The study's two tasks, each as a training, a validation and a test file that share no problem."""

import json
import random
from collections.abc import Sequence
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from data import load_problems
from data.problems import SOLVED_EXAMPLES
from harness.files import atomic

TERMS = 6  # of a chain
_HELD_OUT = 400  # chains in the test set, and as many in the validation set

_WORKED = (  # one solved example, whose answer has over 50 tokens
    {"role": "system", "content": "You are a calculator."},
    {"role": "user", "content": "Add 7, 5, 9, 4, 8, 6."},
    {"role": "assistant", "content": "7 + 5 = 12\n12 + 9 = 21\n21 + 4 = 25\n25 + 8 = 33\n33 + 6 = 39\nThe sum is 39."},
)


def random_chain(rng: random.Random) -> list[int]:
    """Terms from 2 to 9."""
    return [2 + int(8 * rng.random()) for _ in range(TERMS)]


def chain_question(terms: list[int]) -> str:
    return " ".join(f"then add {term} ," for term in terms) + " total ?"


def chain_solution(terms: list[int], steps: list[int] | None = None) -> str:
    """`steps` is what each line really adds, for a solution with slips."""
    totals = list(accumulate(steps or terms))
    return " ".join(f"+ {term} = {total}" for term, total in zip(terms, totals, strict=True)) + f" so {totals[-1]}"


def chains() -> dict[str, list[list[int]]]:
    rng = random.Random(0)
    drawn = [tuple(random_chain(rng)) for _ in range(3000)]
    distinct = [list(terms) for terms in dict.fromkeys(drawn)]
    return {
        "test": distinct[:_HELD_OUT],
        "validation": distinct[_HELD_OUT : 2 * _HELD_OUT],
        "train": distinct[2 * _HELD_OUT :],
    }


def _chat_row(examples: Sequence[dict[str, str]], question: str, answer: object) -> dict[str, Any]:
    return {"prompt": [*examples, {"role": "user", "content": question}], "answer": answer}


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    with atomic(path) as partial:
        partial.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_tasks(folder: Path) -> None:
    """Write <task>/<split>.jsonl for the tasks `equations` and `chains`."""
    arithmetic = {
        "train": load_problems("arithmetic"),
        "validation": load_problems("arithmetic-validation"),
        "test": load_problems("arithmetic", "test"),
    }
    for task in ("equations", "chains"):
        (folder / task).mkdir(parents=True, exist_ok=True)
    for split, problems in arithmetic.items():
        rows = [_chat_row(SOLVED_EXAMPLES, problem.question, problem.answer) for problem in problems]
        _write(folder / "equations" / f"{split}.jsonl", rows)
    for split, part in chains().items():
        rows = [{"prompt": chain_question(terms), "answer": sum(terms)} for terms in part]
        _write(folder / "chains" / f"{split}.jsonl", rows)


def write_harder(folder: Path) -> None:
    """Write <task>.jsonl: products that 360M and 1.7B get right about half of the time, and worked sums."""
    factors = {
        "products": product(range(101, 300), range(3, 10)),
        "long-products": product(range(31, 100), range(12, 30)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, pairs in factors.items():
        _write(folder / f"{name}.jsonl", [_chat_row(SOLVED_EXAMPLES, f"What is {a} * {b}?", a * b) for a, b in pairs])

    rows = []
    for chain in chains()["train"]:
        terms = [term + 2 for term in chain]
        rows.append(_chat_row(_WORKED, f"Add {', '.join(map(str, terms))}.", sum(terms)))
    _write(folder / "worked.jsonl", rows)
