"""Kinds of answer that a verifier easily gets wrong, as listed cases and as a property."""

import json
from pathlib import Path

import pytest

from reward import is_correct

HERE = Path(__file__).parent


def listed_cases(path):
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith(("+", "-")):
            gold, *answers = (cell.strip() for cell in line[1:].split("¦"))
            for answer in answers:
                response = answer[1:].replace("⏎", "\n") if answer[0] == "»" else f"So $\\boxed{{{answer}}}$."
                yield response, gold, line[0] == "+"


def reported_cases():
    rows = map(json.loads, (HERE / "reward_faults.jsonl").read_text(encoding="utf-8").splitlines())
    return [(row["response"], row["gold"], row["correct"]) for row in rows]


@pytest.mark.parametrize("response, gold, correct", [*reported_cases(), *listed_cases(HERE / "reward_cases.txt")])
def test_cases(response, gold, correct):
    assert is_correct(response, gold) == correct
    assert correct or not is_correct(response, gold, strict=False)
