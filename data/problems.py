"""Problems: from the rows of a file, from a named data set or from the built-in task, and the order to train on."""

import functools
import glob
import hashlib
import itertools
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from configurator import InputError
from data.files import Commits, find_files, first_few, layout_advice, local_path, read_rows
from data.golds import same_gold
from data.rows import Row, RowReader, find_cell, with_instruction
from engine.chat import Problem
from pretrained.hub import split_revision

INSTRUCTION = r"Work through the problem step by step, and put your final answer in \boxed{}."

_BUILT_IN = ("arithmetic", "arithmetic-validation", "equations", "equations-validation")
NAMED = {  # the data set on the hub, and the file in it
    "dapo": ("BytedTsinghua-SIA/DAPO-Math-17k", "data/dapo-math-17k.parquet"),
    "math500": ("HuggingFaceH4/MATH-500", "test.jsonl"),
    "amc23": ("math-ai/amc23", "test-00000-of-00001.parquet"),
    "aime24": ("Maxwell-Jia/AIME_2024", "aime_2024_problems.parquet"),
    "aime25": ("math-ai/aime25", "test.jsonl"),
    "gsm8k": ("openai/gsm8k", "main/{split}-00000-of-00001.parquet"),
}

Benchmarks = dict[str, list[Problem]]  # by name

_Key = tuple[str, str, str]  # what makes a row distinct: its question, the text around that, and its other cells

_Operation = tuple[int, str, int]

# `equations` is `arithmetic` after these turns, which fix the answer's form.
SOLVED_EXAMPLES: tuple[dict[str, str], ...] = (
    {"role": "system", "content": "You are a calculator."},
    {"role": "user", "content": "What is 7 + 5?"},
    {"role": "assistant", "content": "7 + 5 = 12"},
    {"role": "user", "content": "What is 31 * 2?"},
    {"role": "assistant", "content": "31 * 2 = 62"},
)

_SUM_PAIRS = 300
# The test and validation sides have 200 problems each, with the same share of products as the training side.
_HELD_OUT_PRODUCTS = 78
_HELD_OUT_SUMS = 122


def load_problems(
    spec: str,
    split: Literal["train", "test"] = "train",
    *,
    question_column: str = "",
    answer_column: str = "",
    instruction: str = INSTRUCTION,
    need_answer: bool = True,
    report: Callable[[str], None] = print,
    question_template: str = "",
    raw_prompts: bool = False,
    commits: Commits | None = None,
) -> list[Problem]:
    """Load a name, a path, a glob or `hf://owner/repo/file`, or several of them with commas between, as one set.

    `report` hears of rows that are changed or left out.
    """
    parts = split_specs(spec) or [spec]
    mixed = len(parts) > 1
    commits = {} if commits is None else commits

    # 1. Read each row. The flags describe the training file, so other files may have the usual columns instead.
    rows = _DistinctRows()
    for part in parts:
        flags_may_miss = split == "test" or mixed
        reader = RowReader(question_column, answer_column, question_template, raw_prompts, need_answer, flags_may_miss)
        if _is_built_in(part):
            if question_template or raw_prompts:
                report(f"{part}: --question_template and --raw_prompts do not apply to the built-in task")
            for problem in _built_in(part, split):
                rows.add(problem, reader, notes=[])
            continue
        if _is_named(part):
            reader = replace(reader, question_column="", answer_column="", need_answer=True, flags_may_miss=True)
        label = dataset_name(part) if _is_named(part) else Path(part).name
        header_names = {name.lower() for name in reader.question_names + reader.answer_names}
        for prefix, file in find_files(_address(part, split), split, report).items():
            for line, row in read_rows(file, header_names, report, commits):
                notes: list[str] = []
                try:
                    problem = reader.read(row, f"{label}:{prefix}{line}", notes)
                except ValueError as error:
                    raise InputError(f"{part}:{prefix}{line}: {error}") from None
                rows.add(problem, reader, notes)
        reader.finish(part)

    # 2. Say what was merged, changed or left out.
    kept = [problem for key, problem in rows.first.items() if key not in rows.conflicts]
    notes = [f"{len(where):,} {what} ({first_few(where)})" for what, where in rows.noted.items()]
    if not kept:
        cause = "; ".join(notes) or f"the file has no rows. {layout_advice(spec)}"
        raise InputError(f"{spec}: no problems: {cause}")
    for column in (question_column, answer_column):
        if mixed and column and not any(find_cell(problem.row, (column,))[0] for problem in kept):
            raise InputError(f"{spec}: none of these sets has the column {column!r}")
    for note in notes:
        report(f"{spec}: {note}")
    return [with_instruction(problem, instruction) for problem in kept]


def source_files(spec: str, split: str, commits: Commits) -> list[Path | str]:
    """The files that `load_problems` would read, and the names of the built-in sets. No row is read."""
    sources: list[Path | str] = []
    for part in split_specs(spec):
        if _is_built_in(part):
            sources.append(part)
            continue
        files = find_files(_address(part, split), split, report=lambda text: None)
        sources += [local_path(file, commits) for file in files.values()]
    return list(dict.fromkeys(sources))


def read_again(problems: list[Problem], instruction: str, **flags: Any) -> list[Problem]:
    """The problems that the same rows give under other flags of `load_problems`. A built-in problem has no row."""
    reader = RowReader(**flags, flags_may_miss=True)
    again = [reader.read(problem.row, problem.source, []) if problem.row else problem for problem in problems]
    return [with_instruction(problem, instruction) for problem in again]


def split_specs(specs: str) -> list[str]:
    """The sets in a comma-separated list. A path or a glob that matches as a whole may hold commas itself."""
    path = os.path.expanduser(specs)
    if os.path.exists(path) or ("," in specs and glob.glob(path, recursive=True)):
        return [specs]
    return [spec.strip() for spec in specs.split(",") if spec.strip()]


def dataset_name(spec: str) -> str:
    """A short name for logs: the name itself, or the file's stem."""
    if _is_named(spec):
        return split_revision(spec)[0]
    return Path(spec.removesuffix(".gz")).stem


def set_names(specs: str) -> dict[str, str]:
    """The evaluation sets in a comma-separated list, by the names that they are logged under."""
    given = split_specs(specs)
    named = {}
    for spec in given:
        name = dataset_name(spec)
        namesakes = {os.path.abspath(other) for other in given if dataset_name(other) == name}
        if len(namesakes) > 1:  # take as much of the path as tells them apart
            path = os.path.relpath(spec, os.path.commonpath(namesakes))
            name = path.replace(os.sep, "-")  # a slash separates the parts of a metric's name
        if name in named:
            raise InputError(f"two evaluation sets are both called {name!r}; give each set once")
        named[name] = spec
    return named


def some_sources(problems: list[Problem]) -> str:
    """Where the first few of these problems stand, for a message."""
    return first_few([problem.source for problem in problems], 3)


def _is_built_in(spec: str) -> bool:
    is_own_folder = spec.startswith("equations") and os.path.exists(spec)
    return spec in _BUILT_IN and not is_own_folder


def _is_named(spec: str) -> bool:
    name, revision = split_revision(spec)
    return name in NAMED and not (revision and os.path.exists(spec))


def _address(spec: str, split: str) -> str:
    """The path, the glob or the hf:// address that a set is read from."""
    if _is_named(spec):
        name, revision = split_revision(spec)
        repo, file = NAMED[name]
        if revision:
            repo += "@" + quote(revision, safe="")
        return f"hf://{repo}/{file.format(split=split)}"
    if Path(spec).suffix or "/" in spec or "*" in spec or os.path.exists(spec):
        return spec
    names = ", ".join([*_BUILT_IN, *NAMED])
    raise InputError(f"unknown data set {spec!r}. Give a file, hf://owner/repo/file or one of {names}")


class _DistinctRows:
    """Takes rows one by one, and keeps account of every row that is changed or left out."""

    def __init__(self) -> None:
        self.first: dict[_Key, Problem] = {}
        self.conflicts: set[_Key] = set()
        self.noted: dict[str, list[str]] = defaultdict(list)  # what was done, and to which rows

    def add(self, problem: Problem, reader: RowReader, notes: list[str]) -> None:
        for note in dict.fromkeys(notes):
            self.noted[note].append(problem.source)
        if not problem.question or (reader.need_answer and not problem.answer):
            self.noted["row(s) with no question or no final answer left out"].append(problem.source)
            return

        around = repr((problem.history, problem.frame)) if problem.history or problem.frame else ""
        key = (problem.question, around, "")
        if not reader.need_answer and key in self.first and _content(problem.row) != _content(self.first[key].row):
            key = (problem.question, around, repr(sorted(_content(problem.row).items())))
        first = self.first.setdefault(key, problem)
        if first is problem:
            return
        is_alternative = first.answer in problem.alternatives or problem.answer in first.alternatives
        if is_alternative or same_gold(first.answer, problem.answer):
            self.noted["duplicate row(s) merged"].append(problem.source)
        else:
            left_out = [problem.source] if key in self.conflicts else [first.source, problem.source]
            self.noted["row(s) with one question and conflicting answers left out"] += left_out
            self.conflicts.add(key)


def _content(row: Row) -> Row:
    """All that a custom reward could tell two rows apart by, except verl's serial number."""
    extra = row.get("extra_info")
    if isinstance(extra, dict):
        return row | {"extra_info": extra | {"index": None}}
    return row


# The built-in task


def _built_in(spec: str, split: str) -> Iterator[Problem]:
    task, _, side = spec.partition("-")
    side = side or split
    history = SOLVED_EXAMPLES if task == "equations" else ()
    products = [(a, "*", b) for a in range(2, 10) for b in range(a, 30)]
    sums = [(a, "+", b) for a in range(10, 60) for b in range(a + 1, 60)]
    sums = sorted(sums, key=_scramble)[:_SUM_PAIRS]
    operations = _side(products, _HELD_OUT_PRODUCTS, side) + _side(sums, _HELD_OUT_SUMS, side)
    operations.sort(key=lambda operation: _scramble([operation]))  # the list gives an order unrelated to the split's
    for number, (a, sign, b) in enumerate(operations, 1):
        answer = a * b if sign == "*" else a + b
        yield Problem(f"What is {a} {sign} {b}?", str(answer), history=history, source=f"arithmetic-{side}:{number}")


def _side(operations: list[_Operation], held_out: int, side: str) -> list[_Operation]:
    """a * b and b * a go to the same side, or training would give the test away."""
    pairs = [[(a, sign, b), (b, sign, a)] for a, sign, b in sorted(operations, key=_scramble) if a != b]
    mixed = list(itertools.chain(*pairs))
    squares = [(a, sign, b) for a, sign, b in operations if a == b]
    sides = {"test": mixed[:held_out], "validation": mixed[held_out : 2 * held_out]}
    return sides.get(side, mixed[2 * held_out :] + squares)


def _scramble(item: object) -> bytes:
    """A sort key that looks random, and is the same under every version of Python."""
    return hashlib.sha256(repr(item).encode()).digest()


# The order of training


def pick(count: int, key: tuple[int, ...], position: int) -> int:
    """The index at `position` of an endless stream of shuffled epochs. It is pure, so a resumed run needs no cursor."""
    epoch, offset = divmod(position, count)
    return _permutation(count, key, epoch)[offset]


@functools.lru_cache(maxsize=8)
def _permutation(count: int, key: tuple[int, ...], epoch: int) -> list[int]:
    # Of the random module, only random() is promised to stay the same across Python versions.
    rng = random.Random(",".join(map(str, (*key, epoch))))
    return sorted(range(count), key=lambda _: rng.random())
