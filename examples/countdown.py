"""Countdown, with rewards in TRL's signature: reach a target from two numbers, each used once.

python examples/countdown.py > countdown.jsonl
python train.py examples/countdown_settings.py
python eval.py --model=out/countdown/best --as_trained
"""

import json
import operator
import re
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_EXAMPLES = [
    ("Make 5 from 9 and 4.", "9 - 4 = 5"),
    ("Make 14 from 7 and 2.", "7 * 2 = 14"),
    ("Make 11 from 3 and 8.", "3 + 8 = 11"),
]


def correct(completions: list[Any], numbers: list[list[int]], target: list[int], **_: Any) -> list[float]:
    """Whether the first calculation uses the numbers and gives the target. As the first reward, this is the verdict."""

    def reaches(text: str, given: list[int], wanted: int) -> bool:
        found = re.search(r"(\d{1,4}) ?([-+*]) ?(\d{1,4})\b(?! ?[-+*/]|\.\d)", text)
        if not found or sorted([int(found[1]), int(found[3])]) != sorted(given):
            return False
        return _OPERATIONS[found[2]](int(found[1]), int(found[3])) == wanted

    return [float(reaches(c[0]["content"], n, t)) for c, n, t in zip(completions, numbers, target, strict=True)]


def tidy(completions: list[Any], **_: Any) -> list[float]:
    """One equation and nothing else."""
    return [float(bool(re.fullmatch(r"\d+ [-+*] \d+ = \d+", c[0]["content"].strip()))) for c in completions]


if __name__ == "__main__":
    shown = [
        {"role": role, "content": text}
        for pair in _EXAMPLES
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    for a in range(3, 21):
        for b in range(2, min(a, 10)):
            for operation in _OPERATIONS.values():
                question = f"Make {operation(a, b)} from {a} and {b}."
                if question not in dict(_EXAMPLES):
                    prompt = [*shown, {"role": "user", "content": question}]
                    print(json.dumps({"prompt": prompt, "numbers": [a, b], "target": operation(a, b)}))
