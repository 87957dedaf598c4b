"""Problems: from the rows of a file, from a named data set or from the built-in task, and the order to train on."""

import difflib
import functools
import hashlib
import json
import os
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from datafiles import DoubtfulCell, read_rows
from reward import _box_content

INSTRUCTION = r"Work through the problem step by step, and put your final answer in \boxed{}."

_Key = tuple[str, str, str]  # what makes a row distinct: question, history, other content

_BUILT_IN = ("arithmetic", "arithmetic-validation")
_NAMED = {
    "dapo": "hf://BytedTsinghua-SIA/DAPO-Math-17k/data/dapo-math-17k.parquet",
    "math500": "hf://HuggingFaceH4/MATH-500/test.jsonl",
    "amc23": "hf://math-ai/amc23/test-00000-of-00001.parquet",
    "aime24": "hf://Maxwell-Jia/AIME_2024/aime_2024_problems.parquet",
    "aime25": "hf://math-ai/aime25/test.jsonl",
    "gsm8k": "hf://openai/gsm8k/main/{split}-00000-of-00001.parquet",
}
# In order of preference. A dot reaches into a nested column, as in verl's schema.
_QUESTIONS = ("problem", "question", "prompt", "messages", "query", "input")
_ANSWERS = ("answer", "final_answer", "reward_model.ground_truth", "ground_truth", "target", "solution")
_MAX_CHARS = 100_000  # of one prompt or one answer

# A request for an answer format. A box with content, such as \boxed{\phantom{0}}, is part of the problem.
_ASKS_FORMAT = re.compile(
    r"""\\boxed(?!\s*\{)|\\boxed\s*\{+[\s.<]*(\}|[\w ]{0,20}answer)|<answer>"""
    r"""|(["'“`]|\b(form|format|after|with):? )(####|(final )?answer:|the (final )?answer is)""",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Problem:
    question: str  # the last user turn as the model sees it, instruction included
    answer: str  # the gold
    row: dict[str, Any] = field(default_factory=dict, hash=False)  # the source row, for custom rewards
    history: tuple[dict[str, str], ...] = field(default=(), hash=False)  # the chat messages before the question
    source: str = ""  # such as "train.jsonl:17"


def dataset_name(spec: str) -> str:
    """A short name for logs: the name itself, or the file's stem."""
    return Path(spec).stem


def load_problems(
    spec: str,
    split: Literal["train", "test"] = "train",
    *,
    question_column: str = "",
    answer_column: str = "",
    instruction: str = INSTRUCTION,
    need_answer: bool = True,
    report: Callable[[str], None] = print,
) -> list[Problem]:
    """Load a name, a path or `hf://owner/repo/file`. Rows that are merged or left out are told to `report`."""
    if spec in _BUILT_IN:
        return _arithmetic(split if spec == "arithmetic" else "validation")
    file, label = spec, Path(spec).name
    if spec in _NAMED:
        file, label = _NAMED[spec].format(split=split), spec
        question_column, answer_column, need_answer = "", "", True
    elif not Path(spec).suffix and "/" not in spec and not os.path.exists(spec):
        names = [*_BUILT_IN, *_NAMED]
        hint = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(spec.lower(), names, 1))
        raise ValueError(f"unknown data set {spec!r}.{hint} Give a file, hf://owner/repo/file or: {', '.join(names)}")
    questions, answers = _wanted(question_column, _QUESTIONS, split), _wanted(answer_column, _ANSWERS, split)
    answer_required = need_answer or answers == (answer_column,)

    found: dict[_Key, tuple[int, Problem]] = {}
    conflicts: dict[_Key, list[int]] = {}
    repeats, blanks = [], []
    for line, row in read_rows(file, {name.lower() for name in questions + answers}, report):
        try:
            question, history = _prompt(_cell(row, questions, "question")[1])
            answer = _gold(*_cell(row, answers, "answer", answer_required), need_answer)
        except ValueError as error:
            raise ValueError(f"{spec}:{line}: {error}") from None
        key = (question, repr(history) if history else "", "")
        if not need_answer and key in found and _content(row) != _content(found[key][1].row):
            key = (question, key[1], repr(sorted(_content(row).items())))
        if not question or (need_answer and not answer):
            blanks.append(line)
        elif (first := found.get(key)) is None:
            texts = [question, *(message["content"] for message in history)]
            if instruction and not any(instruction in text or _ASKS_FORMAT.search(text) for text in texts):
                question += "\n\n" + instruction
            found[key] = line, Problem(question, answer, row, history, f"{label}:{line}")
        elif answer.lstrip("0") != first[1].answer.lstrip("0"):  # AIME's 025 is 25
            conflicts.setdefault(key, [first[0]]).append(line)
        else:
            repeats.append(line)

    notes = [
        f"{count:,} {what} (line {', '.join(map(str, where[:6]))}{', ...' * (len(where) > 6)})"
        for count, what, where in (
            (len(repeats), "duplicate row(s) merged", repeats),
            (len(conflicts), "question(s) with conflicting answers left out", [*chain(*conflicts.values())]),
            (len(blanks), "row(s) with no question or no final answer left out", blanks),
        )
        if count
    ]
    if len(found) == len(conflicts):
        raise ValueError(f"{spec}: no problems: {'; '.join(notes) or 'the file has no rows'}")
    for note in notes:
        report(f"{spec}: {note}")
    return [problem for key, (_, problem) in found.items() if key not in conflicts]


def _wanted(flag: str, usual: tuple[str, ...], split: str) -> tuple[str, ...]:
    """The flag describes the training file, so an evaluation file may have the usual columns instead."""
    return usual if not flag else (flag,) if split == "train" else (flag, *usual)


@functools.lru_cache(maxsize=256)
def _paths(columns: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str, list[str]]]:
    """For each name that these columns may hold: the name, its column, and the keys below that column."""
    folded = {re.sub(r"[ -]", "_", column.strip().lower()): column for column in reversed(columns)}
    paths = []
    for name in names:
        for top, *below in ([name], name.split("."))[: 1 + ("." in name)]:
            if column := top if top in columns else folded.get(re.sub(r"[ -]", "_", top.lower())):
                paths.append((name.lower(), column, below))
    return paths


def _cell(row: dict[str, Any], names: tuple[str, ...], what: str, required: bool = True) -> tuple[str, Any]:
    for name, column, below in _paths(tuple(row), names):
        try:
            value = row[column]
            for key in below:
                value = value if value is None else value[key]
            return name, value
        except (KeyError, TypeError):
            continue
    if required:
        missing = f"no column {names[0]!r}" if len(names) == 1 else f"no {what} column"
        raise ValueError(f"{missing} among {str(list(row))[:200]}; name one with --{what}_column")
    return "", None


def _prompt(value: Any) -> tuple[str, tuple[dict[str, str], ...]]:
    """Split plain text or a list of chat messages into the question and the messages before it."""
    if isinstance(value, str) and re.match(r"""\[\s*\{\s*["'](role|content)["']""", value):  # messages in a CSV cell
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("the chat messages in this cell are not valid JSON") from None
    if value is None or value == [] or value != value:  # pandas writes a missing value as NaN
        return "", ()
    turns, size = [], 0
    for message in value if isinstance(value, list) else [{"role": "user", "content": value}]:
        if not isinstance(message, dict) or "role" not in message or not isinstance(message.get("content"), str):
            raise ValueError(f"the question must be text, or messages with a role and text content: {str(value)[:60]}")
        turns.append({"role": message["role"], "content": message["content"]})
        size += len(message["content"])
    if size > _MAX_CHARS:
        raise ValueError(f"a prompt of {size:,} characters is over the limit of {_MAX_CHARS:,}")
    last = turns.pop()
    if last["role"] != "user":
        raise ValueError(f"the last message must be the user's, but its role is {last['role']!r}")
    last["content"].encode()  # half of a surrogate pair should fail here, with its line, and not in the tokenizer
    return last["content"].strip(), tuple(turns)


def _gold(column: str, value: Any, need_answer: bool) -> str:
    """The final answer in a cell, as text; "" if it has none."""
    if need_answer and type(value) is not str:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, DoubtfulCell):
            raise ValueError(f"the answer {value!r} {value.why}")
        if value and isinstance(value, list | dict | bytes):
            raise ValueError(f"the answer must be text or a number, not {str(value)[:60]}")
    if isinstance(value, (list, dict)):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""
    text = "" if value is None or value != value else str(value).strip()
    if len(text) > _MAX_CHARS:
        raise ValueError(f"an answer of {len(text):,} characters is over the limit of {_MAX_CHARS:,}")
    if text.isdigit() or (column == "solution" and not need_answer):
        return text
    if marked := re.search(r"(?<!\S)####([^#\n]+)\Z", text):  # GSM8K
        text = marked[1].strip()
        text = text.replace(",", "") if re.fullmatch(r"-?\d{1,3}(,\d{3})+", text) else text
    elif text.count("\\boxed{") == 1 or (column == "solution" and "\\boxed{" in text):
        text = _box_content(text, text.rindex("\\boxed{") + len("\\boxed")) or ""
    elif column == "solution" and (len(text) > 200 or "\n" in text):
        return ""
    # One spelling for a number from any format. Decimal is exact, and the short exponent bounds its length.
    # Other text stays as written: a custom reward may care that 007 is not 7.
    is_number = isinstance(value, float | Decimal) or re.fullmatch(r"-?\d+(\.0+|(\.\d+)?[eE][-+]\d+)", text)
    if is_number and re.fullmatch(r"-?[\d.]+([eE][-+]?\d{1,3})?", text):
        text = format(Decimal(text), "f")
        text = text.rstrip("0").rstrip(".") if "." in text else text
    return text


def _content(row: dict[str, Any]) -> dict[str, Any]:
    """All that a custom reward could tell two rows apart by, except verl's serial number."""
    extra = row.get("extra_info")
    return row | {"extra_info": extra | {"index": None}} if isinstance(extra, dict) else row


def overlap(train: list[Problem], test: list[Problem]) -> list[Problem]:
    """The test problems that are also in `train`, ignoring case, spacing, punctuation and answer instructions."""
    # A closing paragraph that a whole set shares is an instruction, whatever its words.
    endings = [Counter(p.question.rpartition("\n\n")[2] for p in problems) for problems in (train, test)]
    shared = ["\n\n" + text for ending in endings for text, count in ending.items() if count == ending.total() > 1]
    seen = {_fingerprint(problem.question, shared) for problem in train} - {""}
    return [problem for problem in test if _fingerprint(problem.question, shared) in seen]


def _fingerprint(question: str, endings: Iterable[str]) -> str:
    for ending in endings:
        question = question.removesuffix(ending)
    text = question.replace(INSTRUCTION, "").lower()
    text = re.sub(r"(solve the following math problem|let's think|please reason) step by step", "\n", text)
    if _ASKS_FORMAT.search(text):
        sentences = re.split(r"\n|[.?]\$?\s", text)
        text = " ".join(sentence for sentence in sentences if not _ASKS_FORMAT.search(sentence)).strip() or text
    text = re.sub(r"\\[()]|(?<=[a-z]{2})-(?=[a-z]{2})|(?<![\d)])!|!\s*\Z", "", text)  # prose that looks like maths
    # Numbers stay apart, so that \frac{1}{23} is not \frac{12}{3}.
    parts = re.findall(r"\d+(?:\.\d+)?|[^\W\d_]+|[-+*/^=<>()|!%×÷\u2200-\u22ff]", text)
    return "".join(part + " " if part[0].isdigit() else part for part in parts)


def pick(count: int, key: tuple[int, ...], position: int) -> int:
    """The index at `position` of an endless stream of shuffled epochs. Pure, so a resumed run needs no cursor."""
    epoch, offset = divmod(position, count)
    return _permutation(count, key, epoch)[offset]


@functools.lru_cache(maxsize=8)
def _permutation(count: int, key: tuple[int, ...], epoch: int) -> list[int]:
    # Of the random module, only random() is promised to stay the same across Python versions.
    rng = random.Random(",".join(map(str, (*key, epoch))))
    return sorted(range(count), key=lambda _: rng.random())


def _arithmetic(side: str) -> list[Problem]:
    def scramble(item: object) -> bytes:
        return hashlib.sha256(repr(item).encode()).digest()

    products = [(a, "*", b) for a in range(2, 10) for b in range(a, 30)]
    sums = sorted(((a, "+", b) for a in range(10, 60) for b in range(a + 1, 60)), key=scramble)[:300]
    chosen = []
    for kind, held_out in ((products, 78), (sums, 122)):  # so that every side has the same mix
        sides: dict[str, list[tuple[int, str, int]]] = {"test": [], "validation": [], "train": []}
        for a, sign, b in sorted(kind, key=scramble):
            twins = {(a, sign, b), (b, sign, a)}  # kept together, or training would give the test away
            room = (name for name in ("test", "validation") if a != b and len(sides[name]) < held_out)
            sides[next(room, "train")] += twins
        chosen += sides[side]
    return [
        Problem(f"What is {a} {sign} {b}?", str(a * b if sign == "*" else a + b), source=f"arithmetic-{side}:{number}")
        for number, (a, sign, b) in enumerate(sorted(chosen, key=lambda item: scramble([item])), 1)
    ]
