"""A run's sets: which problems it trains on, and which it is scored on.

The first start reads them from their sources, keeps them apart, and writes them to problems/ in the run's folder, one
problem a line. Training, a resume and every evaluation of the run's models use those files.
"""

import gc
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from configurator import InputError, Settings
from data.files import Commits
from data.overlap import Twins, find_twins
from data.problems import (
    Benchmarks,
    dataset_name,
    load_problems,
    pick,
    read_again,
    set_names,
    some_sources,
    source_files,
    split_specs,
)
from engine.chat import Problem
from engine.ranks import Report
from harness.custom_rewards import reward_terms
from harness.files import atomic, checksum, tagged, untagged
from reward import is_readable

Split = Literal["train", "test"]
Source = dict[str, Any]  # where a set came from: its "spec", and the "files_crc32" and "problems_crc32" that it had

_CHECKED_GOLDS = 20_000  # enough to show a fault in a set, and parsing all of a large one would delay the first step


@dataclass(frozen=True)
class KeptSet:
    """One file in problems/. Its name holds its checksum, so no file is ever replaced."""

    problems: list[Problem]
    file: str  # relative to the run's folder
    source: Source


@dataclass(frozen=True)
class Sets:
    training: KeptSet
    evaluation: dict[str, KeptSet]  # by name, each whole, with the held-out problems as "validation"
    commits: Commits
    unwritten: dict[str, bytes]  # the files that the run's folder does not have yet

    def benchmarks(self, limit: int) -> Benchmarks:
        """The evaluation sets under --eval_limit, which leaves the validation set whole."""
        benchmarks = {}
        for name, kept in self.evaluation.items():
            is_held_out = not kept.source
            benchmarks[name] = kept.problems if is_held_out else kept.problems[: limit or None]
        return benchmarks

    def record(self) -> dict[str, Any]:
        """The entry "sets" of config.json."""
        evaluation = {name: {"file": kept.file, "source": kept.source} for name, kept in self.evaluation.items()}
        training = {"file": self.training.file, "source": self.training.source}
        return {"training": training, "evaluation": evaluation, "commits": self.commits}

    def write(self, run: Path) -> None:
        for name, contents in self.unwritten.items():
            with atomic(run / name) as partial:
                partial.write_bytes(contents)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's garbage collector would walk a large set again and again as it grows, for a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


# A new run


@_without_collection()
def new_sets(settings: Settings, report: Report) -> Sets:
    # 1. Read the sources.
    commits: Commits = {}
    problems, source = read_source(settings.data, "train", settings, report, commits)
    tests: Benchmarks = {}
    sources: dict[str, Source] = {}
    for name, spec in evaluation_specs(settings.eval_data, settings).items():
        tests[name], sources[name] = read_source(spec, "test", settings_of_set(name, settings), report, commits)

    # 2. Hold the validation set out. Its draw is the same for every seed, so that runs compare.
    if settings.validation >= len(problems):
        raise InputError(f"--validation={settings.validation} leaves none of the {len(problems)} problems to train on")
    held_out = [pick(len(problems), (), position) for position in range(settings.validation)]
    validation = {"validation": [problems[index] for index in held_out]} if held_out else {}
    problems = _without(problems, set(held_out))

    # 3. Leave out of training the twins of the problems that the run is scored on.
    twins = find_twins(problems, validation | tests, settings.instruction)
    left_out = _training_side(twins["validation"]) if validation else set()
    if len(left_out) == len(problems):
        raise InputError(f"--validation={settings.validation} leaves no problem to train on")
    if not settings.train_on_test:
        left_out |= _leaks([twins[name] for name in tests], set(range(len(problems))) - left_out)

    # 4. Make the files, and say what was found.
    unwritten: dict[str, bytes] = {}
    training = keep("train", _without(problems, left_out), source, unwritten)
    evaluation = {}
    for name, test in (validation | tests).items():
        trained_on = {index for index, others in twins[name].items() if not left_out.issuperset(others)}
        evaluation[name] = keep(f"eval-{name}", _marked(test, trained_on), sources.get(name, {}), unwritten)
        if twins[name]:
            shared = _describe_twins(name, test, problems, twins[name], unwritten)
            count = len(_training_side(twins[name]))
            advice = "; --train_on_test=true keeps them" if name in tests else ""
            if trained_on:
                report(_trained_on_warning(name, shared, is_all=len(trained_on) == len(test)))
            else:
                report(f"{shared}, so {count} problem(s) are left out of training{advice}")
    return Sets(training, evaluation, commits, unwritten)


def _leaks(twins_by_set: list[Twins], rest: set[int]) -> set[int]:
    """The training problems to leave out. A set that would leave none of the `rest` is the training data itself."""
    sides = [_training_side(twins) for twins in twins_by_set]
    leaks = set().union(*(side for side in sides if not side.issuperset(rest)))
    return set() if leaks.issuperset(rest) else leaks


def _training_side(twins: Twins) -> set[int]:
    return {index for indices in twins.values() for index in indices}


def _without(problems: list[Problem], indices: Iterable[int]) -> list[Problem]:
    dropped = set(indices)
    return [problem for index, problem in enumerate(problems) if index not in dropped]


def _marked(test: list[Problem], trained_on: Iterable[int]) -> list[Problem]:
    marked = list(test)
    for index in trained_on:
        marked[index] = replace(test[index], trained_on=True)
    return marked


def mark_trained_on(benchmarks: Benchmarks, training: list[Problem], instruction: str) -> Benchmarks:
    twins = find_twins(training, benchmarks, instruction)
    return {name: _marked(test, twins[name]) for name, test in benchmarks.items()}


def _describe_twins(
    name: str, test: list[Problem], training: list[Problem], twins: Twins, unwritten: dict[str, bytes]
) -> str:
    """Add a file of the pairs, for a person to read, and return the start of a sentence about them."""
    pairs = []
    for index, others in twins.items():
        alike = [test[index], *(training[other] for other in others)]
        pairs.append("\n".join(f"{one.source}, with the answer {one.answer}:\n{one.question}\n" for one in alike))
    contents = f"\n{'-' * 80}\n".join(pairs).encode(errors="backslashreplace")
    file = _file_name(f"twins-{name}", contents, ".txt")
    unwritten[file] = contents
    where = some_sources([test[index] for index in twins])
    return f"{len(twins)} of {name}'s {len(test)} problems are also in --data ({where}; a run lists them in {file})"


def _trained_on_warning(name: str, shared: str, is_all: bool) -> str:
    if is_all:
        return f"warning: {name} is the training data itself, so its scores say nothing of new problems"
    return f"warning: {shared}. They are trained on, and are also scored apart"


# A run that goes on


def resumed_sets(kept: Sets, settings: Settings, report: Report) -> Sets:
    """The run keeps its training and validation problems. Its other evaluation sets follow --eval_data."""
    commits = dict(kept.commits)
    unwritten = dict(kept.unwritten)
    training = _if_unchanged(kept.training, settings.data, "train", settings, report, commits)
    if not training:
        raise InputError(
            f"{settings.out_dir} holds another run: --data has other contents. Undo that, or choose another --out_dir"
        )
    evaluation = {"validation": kept.evaluation["validation"]} if settings.validation else {}
    for name, spec in evaluation_specs(settings.eval_data, settings).items():
        its_settings = settings_of_set(name, settings)
        unchanged = None
        if name in kept.evaluation:
            unchanged = _if_unchanged(kept.evaluation[name], spec, "test", its_settings, report, commits)
        if unchanged:
            evaluation[name] = unchanged
        else:
            test, source = read_source(spec, "test", its_settings, report, commits)
            test = without_trained(name, test, training.problems, settings, report, unwritten)
            evaluation[name] = keep(f"eval-{name}", test, source, unwritten)
    return Sets(training, evaluation, commits, unwritten)


def _if_unchanged(
    kept: KeptSet, spec: str, split: Split, settings: Settings, report: Report, commits: Commits
) -> KeptSet | None:
    """The set, if its source is gone, has the same bytes, or gives the same problems from other bytes."""
    try:
        files_crc32 = files_checksum(spec, split, reading_flags(settings), commits)
    except (InputError, OSError):
        if spec != kept.source["spec"]:
            raise
        report(f"note: {spec} cannot be read, so the run uses its own copy, {kept.file}")
        return kept
    if files_crc32 != kept.source["files_crc32"]:
        problems = load_set(spec, split, settings, lambda text: None, commits)
        if fingerprint(problems, with_rows=bool(settings.reward)) != kept.source["problems_crc32"]:
            return None
    return replace(kept, source=kept.source | {"spec": spec, "files_crc32": files_crc32})


def without_trained(
    name: str,
    test: list[Problem],
    training: list[Problem],
    settings: Settings,
    report: Report,
    unwritten: dict[str, bytes],
) -> list[Problem]:
    """A set that is added to a run. The run has trained already, so now it is the evaluation that gives way."""
    twins = find_twins(training, {name: test}, settings.instruction)[name]
    if not twins:
        return test
    shared = _describe_twins(name, test, training, twins, unwritten)
    is_all = len(twins) == len(test)
    if is_all or settings.train_on_test:
        report(_trained_on_warning(name, shared, is_all))
        return _marked(test, twins)
    report(f"{shared}; the run began with them, so they are left out of its scores")
    return _without(test, twins)


# The files in problems/

_FIELDS = ["id", *(field.name for field in fields(Problem) if field.name != "id")]


def keep(name: str, problems: list[Problem], source: Source, unwritten: dict[str, bytes]) -> KeptSet:
    """Add the set's file to `unwritten`. The problems are read back from it, so a resume gets the very same ones."""
    encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=tagged).encode
    lines = io.BytesIO()
    for problem in problems:
        values = vars(problem)
        line = {name: values[name] for name in _FIELDS if values[name] or name in ("id", "question", "answer")}
        text = encode(line) + "\n"
        lines.write(text.encode(errors="backslashreplace"))  # half of a surrogate pair becomes JSON's escape
    contents = lines.getvalue()
    file = _file_name(name, contents, ".jsonl")
    unwritten[file] = contents
    return KeptSet(_problems_in(contents), file, source)


@_without_collection()
def read_sets(run: Path, record: dict[str, Any]) -> Sets:
    """`record` is the entry "sets" of the run's config.json."""

    def read(file: str, source: Source) -> KeptSet:
        contents = (run / file).read_bytes() if (run / file).is_file() else b""
        if not file.endswith(f"{zlib.crc32(contents):08x}.jsonl"):
            raise InputError(f"{run / file} holds problems of this run, and is gone or was edited; put it back")
        return KeptSet(_problems_in(contents), file, source)

    evaluation = {name: read(**entry) for name, entry in record["evaluation"].items()}
    return Sets(read(**record["training"]), evaluation, record["commits"], unwritten={})


def _file_name(name: str, contents: bytes, suffix: str) -> str:
    return f"problems/{name}-{zlib.crc32(contents):08x}{suffix}"


def _problems_in(contents: bytes) -> list[Problem]:
    decoder = json.JSONDecoder(object_hook=untagged if b'{"$python.' in contents else None)
    problems = []
    for text in io.BytesIO(contents):
        line, _ = decoder.raw_decode(text.decode())
        for name in line.keys() & {"history", "frame", "alternatives"}:
            line[name] = tuple(line[name])
        problems.append(Problem(**line))
    return problems


# Sources, under the flags that train.py and eval.py share


def read_source(
    spec: str, split: Split, settings: Settings, report: Report, commits: Commits
) -> tuple[list[Problem], Source]:
    problems = load_set(spec, split, settings, report, commits)
    files_crc32 = files_checksum(spec, split, reading_flags(settings), commits)
    problems_crc32 = fingerprint(problems, with_rows=bool(settings.reward))
    return problems, {"spec": spec, "files_crc32": files_crc32, "problems_crc32": problems_crc32}


def files_checksum(spec: str, split: Split, flags: object, commits: Commits) -> int:
    """A checksum of the flags that read a set, and of its files' bytes."""
    crc = zlib.crc32(repr(flags).encode())
    for source in source_files(spec, split, commits):
        crc = zlib.crc32(source.encode(), crc) if isinstance(source, str) else checksum([source], crc)
    return crc


def fingerprint(problems: Iterable[Problem], with_rows: bool) -> int:
    """A checksum of all that a run reads from the problems. Only a custom reward reads their rows."""
    parts = []
    for problem in problems:
        row = problem.row if with_rows else None
        frame = problem.frame or ()
        parts.append([problem.history, problem.question, problem.answer, row, *frame, *problem.alternatives])
    return zlib.crc32(json.dumps(parts, default=str).encode())


def evaluation_specs(specs: str, settings: Settings) -> dict[str, str]:
    """Comma-separated sets by name."""
    named = set_names(specs)
    if unknown := verified_sets(settings) - named.keys():
        raise InputError(f"--verified names {min(unknown)!r}, which is not among the sets {list(named)}")
    if "validation" in named and vars(settings).get("validation"):
        raise InputError("--validation makes a set called 'validation', and --eval_data has one too; rename that")
    return named


def verified_sets(settings: Settings) -> set[str]:
    """The evaluation sets that the verifier grades in place of the custom reward."""
    return {name.strip() for name in settings.verified.split(",")} - {""}


def settings_of_set(name: str, settings: Settings) -> Settings:
    """A set that --verified names is read and graded as if there were no custom reward."""
    if name in verified_sets(settings):
        return Settings(**vars(settings) | {"reward": "", "scored_by": ""})
    return settings


def reading_flags(settings: Settings) -> dict[str, Any]:
    """The settings that decide which problems a file gives. Their order belongs to the stored format."""
    return {
        "question_column": settings.question_column,
        "answer_column": settings.answer_column,
        "instruction": settings.instruction,
        "question_template": settings.question_template,
        "raw_prompts": settings.raw_prompts,
        "system_prompt": settings.system_prompt,
        "need_answer": any(not file for file, _, _ in reward_terms(settings.reward)),  # the verifier has no file
    }


def load_set(
    spec: str, split: Split, settings: Settings, report: Report, commits: Commits | None = None
) -> list[Problem]:
    """`load_problems` under a script's settings. Each problem's id is its position among them."""
    flags = reading_flags(settings)
    for flag, value in flags.items():
        if re.search(r"[\ud800-\udfff]", str(value)):
            raise InputError(f"--{flag} holds half of a surrogate pair, so it is not valid text")
    system_prompt = flags.pop("system_prompt")
    problems = load_problems(spec, split, report=report, commits=commits, **flags)

    name = ",".join(map(dataset_name, split_specs(spec)))
    if problems[0].frame == ("", "") and not settings.question_template:
        report(f"{name}: under --raw_prompts, its bare questions get no chat template or instruction")
    if flags["need_answer"]:
        _report_unreadable_golds(name, problems, report)
    for position, problem in enumerate(problems):
        object.__setattr__(problem, "id", position)  # nothing else holds them yet, and copies would take seconds
    return _with_system_prompt(problems, system_prompt)


def reworded(problems: list[Problem], settings: Settings) -> list[Problem]:
    """A run's problems under other flags than the run's, such as another --instruction."""
    flags = reading_flags(settings)
    system_prompt = flags.pop("system_prompt")
    pairs = zip(problems, read_again(problems, **flags), strict=True)
    again = [replace(new, id=old.id, trained_on=old.trained_on) for old, new in pairs]
    return _with_system_prompt(again, system_prompt)


def _report_unreadable_golds(name: str, problems: list[Problem], report: Report) -> None:
    unreadable = [problem for problem in problems[:_CHECKED_GOLDS] if not is_readable(problem.answer)]
    if not unreadable:
        return
    golds = f"{len(unreadable)} gold answers"
    if len(problems) > _CHECKED_GOLDS:
        golds += f" among the first {_CHECKED_GOLDS:,}"
    report(
        f"{name}: the verifier cannot read {golds} as values, "
        f"so only the same text will match them ({some_sources(unreadable)})"
    )


def _with_system_prompt(problems: list[Problem], text: str) -> list[Problem]:
    if not text:
        return problems
    changed = []
    for problem in problems:
        other_turns = [turn for turn in problem.history if turn["role"] != "system"]
        changed.append(replace(problem, history=({"role": "system", "content": text}, *other_turns)))
    return changed
