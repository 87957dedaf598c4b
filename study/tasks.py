"""The study's two tasks, each as a training, a validation and a test file that share no problem."""

import json
import random
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from checkpoint import atomic
from data import _SOLVED, load_problems

TERMS = 6  # of a chain

_WORKED = (  # one solved example, whose answer has over 50 tokens
    {"role": "system", "content": "You are a calculator."},
    {"role": "user", "content": "Add 7, 5, 9, 4, 8, 6."},
    {"role": "assistant", "content": "7 + 5 = 12\n12 + 9 = 21\n21 + 4 = 25\n25 + 8 = 33\n33 + 6 = 39\nThe sum is 39."},
)


def random_chain(rng: random.Random) -> list[int]:
    return [2 + int(8 * rng.random()) for _ in range(TERMS)]


def chain_question(terms: list[int]) -> str:
    return " ".join(f"then add {term} ," for term in terms) + " total ?"


def chain_solution(terms: list[int], steps: list[int] | None = None) -> str:
    """`steps` is what each line really adds, for a solution with slips."""
    totals = list(accumulate(steps or terms))
    return " ".join(f"+ {term} = {total}" for term, total in zip(terms, totals, strict=True)) + f" so {totals[-1]}"


def chains() -> dict[str, list[list[int]]]:
    rng = random.Random(0)
    distinct = [list(terms) for terms in dict.fromkeys(tuple(random_chain(rng)) for _ in range(3000))]
    return {"test": distinct[:400], "validation": distinct[400:800], "train": distinct[800:]}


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
        rows = [{"prompt": [*_SOLVED, {"role": "user", "content": p.question}], "answer": p.answer} for p in problems]
        _write(folder / "equations" / f"{split}.jsonl", rows)
    for split, part in chains().items():
        _write(folder / "chains" / f"{split}.jsonl", [{"prompt": chain_question(t), "answer": sum(t)} for t in part])


def _write_harder(folder: Path) -> None:
    """Write <task>.jsonl: products that 360M and 1.7B get right about half of the time, and worked sums."""
    factors = {
        "products": product(range(101, 300), range(3, 10)),
        "long-products": product(range(31, 100), range(12, 30)),
    }
    asked = {name: [(_SOLVED, f"What is {a} * {b}?", a * b) for a, b in pairs] for name, pairs in factors.items()}
    sums = [[term + 2 for term in terms] for terms in chains()["train"]]
    asked["worked"] = [(_WORKED, f"Add {', '.join(map(str, terms))}.", sum(terms)) for terms in sums]
    folder.mkdir(parents=True, exist_ok=True)
    for name, problems in asked.items():
        rows = [{"prompt": [*turns, {"role": "user", "content": q}], "answer": a} for turns, q, a in problems]
        _write(folder / f"{name}.jsonl", rows)
