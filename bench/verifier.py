"""Measure the verifier: its errors on labelled responses, its robustness, and how its time grows.

python -m bench.verifier score cases.jsonl    (rows with "response", "gold" and a boolean "correct")
python -m bench.verifier fuzz --seconds 600
python -m bench.verifier length
python -m bench.verifier questions
python -m bench.verifier group
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from reward import extract_answer, group_answers, is_correct, is_readable
from tests.verifier_inputs import HOSTILE, HOSTILE_QUESTIONS, fuzz_case


def _cpu_ms(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return 1000 * (time.process_time() - start)


def _score(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line.strip()]
    judges: dict[str, Callable[[str, str], bool]] = {"strict": is_correct, "lenient": partial(is_correct, strict=False)}
    try:
        from math_verify import parse, verify

        def peer(response: str, gold: str) -> bool:
            return verify(parse(gold if gold.startswith("$") else f"${gold}$"), parse(response))

        judges["math-verify"] = peer
    except ImportError:
        print("pip install math-verify to compare with it")
    boxed = {i for i, row in enumerate(rows) if "\\boxed" in row["response"]}
    marked = boxed | {i for i, row in enumerate(rows) if extract_answer(row["response"]) is not None}
    labelled_wrong = {i for i, row in enumerate(rows) if not row["correct"]}
    print(f"{len(rows)} rows, {len(boxed)} with a box, {len(marked)} marked; errors (of which false accepts)")
    print(f"{'':12}{'with a box':>12}{'marked':>12}{'all rows':>12}{'ms a case':>12}")
    for name, judge in judges.items():
        start = time.process_time()
        wrong = {i for i, row in enumerate(rows) if judge(row["response"], str(row["gold"])) != row["correct"]}
        ms = 1000 * (time.process_time() - start) / len(rows)
        cells = [f"{len(errors)} ({len(errors & labelled_wrong)})" for errors in (wrong & boxed, wrong & marked, wrong)]
        print(f"{name:12}{cells[0]:>12}{cells[1]:>12}{cells[2]:>12}{ms:12.2f}")


def _fuzz(seconds: float, seed: int) -> None:
    rng = random.Random(seed)
    deadline = time.monotonic() + seconds
    cases = 0
    exceptions = 0
    slowest = (0.0, "", "")  # milliseconds, response and gold
    while time.monotonic() < deadline:
        response, gold = fuzz_case(rng)
        question = f"Find ${fuzz_case(rng)[1]}$."
        cases += 1
        try:
            is_readable(gold)
            milliseconds = _cpu_ms(partial(is_correct, response, gold, rng.random() < 0.3, question))
            slowest = max(slowest, (milliseconds, response, gold))
        except Exception as error:
            exceptions += 1
            print(f"{error!r} on {response!a} against {gold!a}, asked {question!a}")
    milliseconds, response, gold = slowest
    print(f"{cases} cases, {exceptions} exceptions, slowest {milliseconds:.1f} ms of CPU time:")
    print(f"{response!a:.200} against {gold!a:.200}")
    raise SystemExit(exceptions > 0)


def _length() -> None:
    sizes = [1_000, 10_000, 100_000, 1_000_000]
    print(f"{'ms, best of 3':20}" + "".join(f"{size:>12,}" for size in sizes))
    for name, shape in HOSTILE.items():
        times = []
        for size in sizes:
            call = partial(is_correct, shape(size), "2", strict=False)
            times.append(min(_cpu_ms(call) for _ in range(3)))
        print(f"{name:20}" + "".join(f"{ms:12.2f}" for ms in times))


def _questions() -> None:
    """The answer is a list in another form than the gold's, so both its order and its form depend on the question."""
    print(f"{'ms at 100 kB':20}{'first':>12}{'again':>12}")
    for name, shape in HOSTILE_QUESTIONS.items():
        call = partial(is_correct, r"\boxed{2^8, 2^9}", "512, 256", question=shape(100_000))
        print(f"{name:20}{_cpu_ms(call):12.2f}{_cpu_ms(call):12.2f}")


def _group() -> None:
    forms = ["@", r"\frac{@}{7919}", r"@\sqrt{2}", "x^2 + @x", "(1, @)"]
    for size in (256, 4_096, 65_536):
        answers = [forms[n % len(forms)].replace("@", str(n + 100_000)) for n in range(size)]
        print(f"{size:>7,} distinct answers: {_cpu_ms(partial(group_answers, answers)) / 1000:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("score", help="count errors on a labelled JSONL file").add_argument("path", type=Path)
    fuzz = commands.add_parser("fuzz", help="look for exceptions and slow cases")
    fuzz.add_argument("--seconds", type=float, default=10)
    fuzz.add_argument("--seed", type=int, default=0)
    commands.add_parser("length", help="time hostile responses of up to 1 MB")
    commands.add_parser("questions", help="time hostile questions of 100 kB")
    commands.add_parser("group", help="time the grouping of up to 65,536 distinct answers")
    args = parser.parse_args()
    if args.command == "score":
        _score(args.path)
    elif args.command == "fuzz":
        _fuzz(args.seconds, args.seed)
    elif args.command == "length":
        _length()
    elif args.command == "questions":
        _questions()
    else:
        _group()


if __name__ == "__main__":
    main()
