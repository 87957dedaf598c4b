"""Problems: from the rows of a file, from a named data set or from the built-in task, and the order to train on."""

import difflib
import functools
import glob
import hashlib
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote

from configurator import InputError
from data.files import Sources, first_few, header_advice, read_split
from data.rows import MissingColumn, Reading, Row, RowReader, column_names, find_cell, with_instruction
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


class _Entry(NamedTuple):
    reading: Reading
    row: Row
    source: str  # such as "train.jsonl:17"
    line: str  # as a report names it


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
    sources: Sources | None = None,
    reader_class: type[RowReader] = RowReader,
) -> list[Problem]:
    """Load a name, a path, a glob or `hf://owner/repo/file`, or several of them with commas between, as one set.

    `report` hears of rows that are changed or left out. The last two arguments serve stored runs, and are internal.
    """
    if re.search(r"[\ud800-\udfff]", instruction + question_template):
        raise InputError("--instruction or --question_template holds half of a surrogate pair, so it is not valid text")
    parts = split_specs(spec) or [spec]
    mixed = len(parts) > 1
    sources = sources or Sources()

    # 1. Read each row. The flags describe the training file, so other files may have the usual columns instead.
    rows = _DistinctRows()
    for part in parts:
        flags_may_miss = split == "test" or mixed
        reader = reader_class(
            question_column, answer_column, question_template, raw_prompts, need_answer, flags_may_miss
        )
        if _is_built_in(part):
            if question_template or raw_prompts:
                report(f"{part}: --question_template and --raw_prompts do not apply to the built-in task")
            sources.read.append(part)
            entries = _built_in_entries(part, split)
        else:
            if _is_named(part):
                reader = replace(reader, question_column="", answer_column="", need_answer=True, flags_may_miss=True)
            entries = _file_entries(part, split, reader, report, sources)
        for entry in entries:
            rows.add(entry._replace(line=entry.source) if mixed else entry, reader)

    # 2. Say what was merged, changed or left out.
    kept = rows.kept()
    if not kept:
        cause = "; ".join(rows.notes()) or f"the file has no rows{header_advice(spec)}"
        raise InputError(f"{spec}: no problems: {cause}")
    for column in (question_column, answer_column):
        if mixed and column and not any(find_cell(entry.row, (column,))[0] for entry in kept):
            raise InputError(f"{spec}: none of these sets has the column {column!r}")
    for note in rows.notes():
        report(f"{spec}: {note}")
    return [_problem(entry, instruction) for entry in kept]


def _problem(entry: _Entry, instruction: str) -> Problem:
    """A raw prompt gets no instruction, and neither does the built-in task, which has no rows."""
    reading, row, source, _ = entry
    question = reading.question
    if row and not reading.frame:
        question = with_instruction(question, reading.history, instruction)
    return Problem(
        question, reading.answer, row, reading.history, source, reading.frame, reading.alternatives, reading.cue
    )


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
    if spec.startswith("equations") and os.path.exists(spec):  # a user's own folder of that name comes first
        return False
    return spec in _BUILT_IN


def _is_named(spec: str) -> bool:
    name, revision = split_revision(spec)
    return name in NAMED and not (revision and os.path.exists(spec))


def _built_in_entries(spec: str, split: str) -> Iterator[_Entry]:
    task, _, side = spec.partition("-")
    side = side or split
    history = SOLVED_EXAMPLES if task == "equations" else ()
    for number, (question, answer) in enumerate(_arithmetic(side), 1):
        yield _Entry(Reading(question, answer, history), {}, f"arithmetic-{side}:{number}", str(number))


def _file_entries(
    spec: str, split: str, reader: RowReader, report: Callable[[str], None], sources: Sources
) -> Iterator[_Entry]:
    file = _address(spec, split)
    label = dataset_name(spec) if _is_named(spec) else Path(spec).name
    header_names = {name.lower() for name in reader.question_names + reader.answer_names}
    for line, row in read_split(file, split, header_names, report, sources):
        try:
            reading = reader.read(row)
        except MissingColumn as error:
            raise InputError(f"{spec}:{line}: {error}{header_advice(file)}") from None
        except ValueError as error:
            raise InputError(f"{spec}:{line}: {error}") from None
        yield _Entry(reading, row, f"{label}:{line}", line)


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
    names = [*_BUILT_IN, *NAMED]
    similar = difflib.get_close_matches(spec.lower(), names, n=1)
    hint = f" Did you mean {similar[0]}?" if similar else ""
    raise InputError(f"unknown data set {spec!r}.{hint} Give a file, hf://owner/repo/file or: {', '.join(names)}")


class _DistinctRows:
    """Takes rows one by one, and keeps account of every row that is changed or left out."""

    def __init__(self) -> None:
        self._first: dict[_Key, _Entry] = {}
        self._conflicts: dict[_Key, list[str]] = {}
        self._noted: dict[str, list[str]] = defaultdict(list)  # what was done, and to which lines
        self._blanks: list[str] = []
        self._empty_column_advice = ""

    def add(self, entry: _Entry, reader: RowReader) -> None:
        reading = entry.reading
        for note in dict.fromkeys(reading.notes):
            self._noted[note].append(entry.line)
        if not reading.question or (reader.need_answer and not reading.answer):
            self._add_blank(entry, reader)
            return

        key = self._key(entry, by_whole_row=not reader.need_answer)
        first = self._first.get(key)
        if first is None:
            self._first[key] = entry
        elif reader.agree(first.reading, reading):
            self._noted["duplicate row(s) merged"].append(entry.line)
        else:
            self._conflicts.setdefault(key, [first.line]).append(entry.line)

    def _add_blank(self, entry: _Entry, reader: RowReader) -> None:
        self._blanks.append(entry.line)
        if entry.reading.question and not self._empty_column_advice:
            column, _ = reader.answer_cell(entry.row)
            self._empty_column_advice = (
                f"; the column {column!r} gives no answer there, and --answer_column can name another "
                f"among {column_names(entry.row)}"
            )

    def _key(self, entry: _Entry, by_whole_row: bool) -> _Key:
        reading = entry.reading
        around = repr((reading.history, reading.frame)) if reading.history or reading.frame else ""
        key = (reading.question, around, "")
        if by_whole_row and key in self._first:
            content = _content(entry.row)
            if content != _content(self._first[key].row):
                return reading.question, around, repr(sorted(content.items()))
        return key

    def kept(self) -> list[_Entry]:
        return [entry for key, entry in self._first.items() if key not in self._conflicts]

    def notes(self) -> list[str]:
        notes = [_note(len(lines), what, lines) for what, lines in self._noted.items()]
        if self._conflicts:
            lines = [line for group in self._conflicts.values() for line in group]
            notes.append(_note(len(self._conflicts), "question(s) with conflicting answers left out", lines))
        if self._blanks:
            note = _note(len(self._blanks), "row(s) with no question or no final answer left out", self._blanks)
            notes.append(note + self._empty_column_advice)
        return notes


def _content(row: Row) -> Row:
    """All that a custom reward could tell two rows apart by, except verl's serial number."""
    extra = row.get("extra_info")
    if isinstance(extra, dict):
        return row | {"extra_info": extra | {"index": None}}
    return row


def _note(count: int, what: str, lines: list[str]) -> str:
    return f"{count:,} {what} (line {first_few(lines)})"


# The built-in task


def _arithmetic(side: str) -> list[tuple[str, str]]:
    """The questions and golds of "train", "validation" or "test"."""
    products = [(a, "*", b) for a in range(2, 10) for b in range(a, 30)]
    sums = [(a, "+", b) for a in range(10, 60) for b in range(a + 1, 60)]
    sums = sorted(sums, key=_scramble)[:_SUM_PAIRS]
    operations = _sides(products, _HELD_OUT_PRODUCTS)[side] + _sides(sums, _HELD_OUT_SUMS)[side]
    operations.sort(key=lambda operation: _scramble([operation]))  # the list gives an order unrelated to the split's
    return [(f"What is {a} {sign} {b}?", str(a * b if sign == "*" else a + b)) for a, sign, b in operations]


def _sides(operations: list[_Operation], held_out: int) -> dict[str, list[_Operation]]:
    """a * b and b * a go to the same side, or training would give the test away."""
    sides: dict[str, list[_Operation]] = {"test": [], "validation": [], "train": []}
    for a, sign, b in sorted(operations, key=_scramble):
        if a == b:
            sides["train"].append((a, sign, b))
            continue
        with_room = [name for name in ("test", "validation") if len(sides[name]) < held_out]
        side = with_room[0] if with_room else "train"
        sides[side] += [(a, sign, b), (b, sign, a)]
    return sides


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
