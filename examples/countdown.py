"""Countdown, with rewards in TRL's signature: reach a target from two numbers, each used once.

python examples/countdown.py > countdown.jsonl
python train.py examples/countdown_settings.py
python eval.py --model=out/countdown/best --as_trained

These train with a validation split, and score the best step. The run is too short to learn the task.
"""

import json
import operator
import re
from typing import Any

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_CALCULATION = re.compile(r"(\d{1,4}) ?([-+*]) ?(\d{1,4})\b(?! ?[-+*/]|\.\d)")  # two whole numbers, and no third
_EQUATION = re.compile(r"\d+ [-+*] \d+ = \d+")
_EXAMPLES = {
    "Make 5 from 9 and 4.": "9 - 4 = 5",
    "Make 14 from 7 and 2.": "7 * 2 = 14",
    "Make 11 from 3 and 8.": "3 + 8 = 11",
}


def correct(completions: list[Any], numbers: list[list[int]], target: list[int], **_: Any) -> list[float]:
    """Whether the first calculation uses the numbers and gives the target. --scored_by makes this the verdict."""
    rewards = []
    for messages, given, wanted in zip(completions, numbers, target, strict=True):
        rewards.append(float(_reaches(messages[0]["content"], given, wanted)))
    return rewards


def tidy(completions: list[Any], **_: Any) -> list[float]:
    """Whether the answer is one equation and nothing else."""
    texts = [messages[0]["content"].strip() for messages in completions]
    return [1.0 if _EQUATION.fullmatch(text) else 0.0 for text in texts]


def _reaches(text: str, given: list[int], wanted: int) -> bool:
    found = _CALCULATION.search(text)
    if not found:
        return False
    left, sign, right = found.groups()
    operands = [int(left), int(right)]
    return sorted(operands) == sorted(given) and _OPERATIONS[sign](*operands) == wanted


def main() -> None:
    shown = []
    for question, answer in _EXAMPLES.items():
        shown += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for a in range(3, 21):
        for b in range(2, min(a, 10)):
            for operation in _OPERATIONS.values():
                target = operation(a, b)
                question = f"Make {target} from {a} and {b}."
                if question not in _EXAMPLES:
                    prompt = [*shown, {"role": "user", "content": question}]
                    print(json.dumps({"prompt": prompt, "numbers": [a, b], "target": target}))


if __name__ == "__main__":
    main()
