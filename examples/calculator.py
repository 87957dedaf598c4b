"""Turns and a tool: the model writes a call such as <<347 * 29>>, is given the result, and goes on.

    python -m examples.calculator
    python -m examples.calculator --bicc=true --rcc=true --out_dir=out/calculator-both
    python -m examples.calculator eval --model=out/calculator/model --as_trained

SmolLM2-135M learns products that are too large for it alone, and take two calls. The results are not the policy's
tokens, so they count in nothing. docs/forking.md has the scores.
"""

import json
import operator
import random
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import combinations
from pathlib import Path

import eval as evaluation
import rollout
import train
from engine.chat import Chat, Prompt
from model import Model
from rollout import Group, Sampling

CALL_ENDS = [">>"]
CALL = re.compile(r"<< *(-?\d{1,30}) *([-+*/]) *(-?\d{1,30}) *>>")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": Fraction}

SOLVED_EXAMPLE = [
    {"role": "system", "content": "Use the calculator."},
    {"role": "user", "content": "What is 12 * 34 * 56?"},
    {"role": "assistant", "content": "<<12 * 34>> = 408\n<<408 * 56>> = 22848\nThe answer is 22848."},
]
TASK = Path("out/calculator-task")
SETTINGS = (
    f"--data={TASK}/train.jsonl --eval_data={TASK}/test.jsonl --instruction= --out_dir=out/calculator "
    "--bicc=false --rcc=false --max_new_tokens=56 --prompts_per_step=4 --max_steps=15 --lr=3e-6 --warmup_steps=2 "
    "--eval_every=15 --eval_samples=2 --eval_temperature=1 --eval_top_p=1"
)

one_turn = rollout.respond


def calculate(turn: str) -> str:
    """The tool. It reads two whole numbers and a sign, and never runs the model's text."""
    call = CALL.search(turn)
    if not call:
        return " error\n"
    a, sign, b = call.groups()
    if sign == "/" and int(b) == 0:
        return " error\n"
    return f" = {OPERATIONS[sign](int(a), int(b))}\n"


def respond(
    model: Model,
    chat: Chat,
    prompts: Sequence[Prompt],
    keys: Sequence[tuple[int, ...]],
    samples: int,
    sampling: Sampling,
    on_answer: Callable[[], object] = lambda: None,
) -> list[Group]:
    """A call ends a turn. The answer then gets the result and another turn, until it ends or runs out of tokens."""
    sampling = replace(sampling, stop_at=partial(chat.stop_at, stops=CALL_ENDS))
    groups = one_turn(model, chat, prompts, keys, samples, sampling, on_answer)

    turn_starts = {answer: 0 for group in groups for answer in group.answers}
    while turn_starts:
        callers = []
        for answer, start in turn_starts.items():
            turn = chat.decode(answer.tokens[start:])
            if any(end in turn for end in CALL_ENDS):
                answer.insert(chat.encode(calculate(turn)), sampling)
                callers.append(answer)
        turn_starts = {answer: len(answer.tokens) for answer in callers}
        rollout.take_turn(model, callers, sampling)
    return groups


def write_task() -> None:
    """Products of three two-digit numbers, in three sets that share none. Existing files stay."""
    rng = random.Random(0)
    triples = [triple for triple in combinations(range(11, 100), 3) if triple != (12, 34, 56)]
    triples.sort(key=lambda _: rng.random())
    TASK.mkdir(parents=True, exist_ok=True)
    for name, part in {"test": triples[:100], "validation": triples[100:200], "train": triples[200:2200]}.items():
        lines = []
        for triple in part:
            a, b, c = sorted(triple, key=lambda _: rng.random())
            question = {"role": "user", "content": f"What is {a} * {b} * {c}?"}
            lines.append(json.dumps({"prompt": [*SOLVED_EXAMPLE, question], "answer": a * b * c}) + "\n")
        path = TASK / f"{name}.jsonl"
        if not path.exists():
            path.write_text("".join(lines))


if __name__ == "__main__":
    rollout.respond = respond
    if sys.argv[1:2] == ["eval"]:  # the model needs its tool in an evaluation too
        evaluation.main(sys.argv[2:])
    else:
        write_task()
        train.main([*SETTINGS.split(), *sys.argv[1:]])
