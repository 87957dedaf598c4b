"""A run's sets: which problems it trains on and which it is scored on, kept apart, and the same on a resume."""

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from configurator import InputError, Settings
from data.files import Sources
from data.overlap import Twins, find_twins
from data.problems import Benchmarks, dataset_name, load_problems, pick, set_names, some_sources, split_specs
from data.rows import READERS, RowReader
from engine.chat import Problem
from engine.ranks import Report
from harness.custom_rewards import reward_terms
from harness.grading import Grader, has_text_prompts
from reward import is_readable

_Reader = type[RowReader]
_T = TypeVar("_T")

_KEY_DIGITS = 12  # of the hash that names a row or a question
_CHECKED_GOLDS = 20_000  # enough to show a fault in a set, and parsing all of a large one would delay the first step


@dataclass(frozen=True)
class Sets:
    """The problems as they were read, and their grader. No model is involved yet."""

    problems: list[Problem]  # to train on
    benchmarks: Benchmarks  # with the held-out problems as "validation"
    grader: Grader
    checksums: dict[str, int]  # of the problems, as data_crc32 and eval_data_crc32, which a resume compares
    record: dict[str, Any]  # to be stored as data_record, from which a resume makes the same sets
    note: str  # not empty if a stored run's files are unchanged but give other problems, so that data_crc32 may differ


class _Training(NamedTuple):
    problems: list[Problem]
    held_out: list[Problem]
    files_crc32: int  # of the files' bytes and the flags that read them


def load_sets(settings: Settings, report: Report, stored: dict[str, Any] | None = None) -> Sets:
    """`stored` is the config.json of a run that goes on. Such a run keeps the problems that it began with."""
    grader = Grader.from_settings(settings)
    stored = stored or {}
    record = stored.get("data_record", {})
    commits = recorded_commits(stored)

    # 1. Read the files.
    (problems, held_out, files_crc32), reader = _read_training(settings, stored, commits, report)
    validation = {"validation": held_out} if held_out else {}
    whole, eval_reader = _read_evaluation(settings, stored, commits, held_out, report)
    given = _limited(whole, settings.eval_limit)

    # 2. Keep training and evaluation apart. Once a run has trained, it is the evaluation that gives way.
    left_out = record.get("left_out", "").split()
    note = ""
    if stored and _checksum(settings, problems) == stored["data_crc32"]:
        data_crc32 = stored["data_crc32"]
        if left_out:
            report(f"{len(left_out)} question(s) of --data stay out of training, as when the run began")
        same_sets = _checksum(settings, held_out, *given.values()) == stored["eval_data_crc32"]
        given = _without_trained(given, problems, same_sets or settings.train_on_test, settings, report)
    else:
        twins = _to_leave_out(problems, validation, whole, settings, report)
        left_out = sorted({*left_out, *map(_question_key, twins)})
        problems = _without(problems, twins)
        data_crc32 = _checksum(settings, problems)
        if files_crc32 == record.get("data_crc32"):
            note = "the training data is unchanged, but the code that reads it now gives other problems"
    if not problems:
        raise InputError(f"--validation={settings.validation} leaves no problem to train on")

    # 3. Record what a resume must know.
    checksums = {"data_crc32": data_crc32, "eval_data_crc32": _checksum(settings, held_out, *given.values())}
    record = {
        "data_crc32": files_crc32,
        "commits": commits,
        "held_out": " ".join(map(_row_key, held_out)),
        "left_out": " ".join(left_out),
        "reader": min(READERS.index(reader), READERS.index(eval_reader)),
    }
    grader.text_completions = has_text_prompts(problems)
    return Sets(problems, validation | given, grader, checksums, record, note)


def _to_leave_out(
    problems: list[Problem], validation: Benchmarks, given: Benchmarks, settings: Settings, report: Report
) -> list[Problem]:
    """The training problems that a set has too. A set counts whole, since --eval_limit may be raised later."""
    twins = find_twins(problems, validation | given, settings.instruction)
    indices = {name: _training_side(pairs) for name, pairs in twins.items()}
    left_out = indices["validation"] if validation else set()
    if left_out:
        report(f"left {len(left_out)} twin(s) of validation problems out of training")

    # A set that would leave nothing to train on, alone or with the others, is the training data itself.
    rest = set(range(len(problems))) - left_out
    whole = {name for name in given if indices[name].issuperset(rest)}
    leaks = set().union(*(indices[name] for name in given if name not in whole))
    leaves_nothing = leaks.issuperset(rest)
    if not settings.train_on_test and not leaves_nothing:
        left_out = left_out | leaks

    for name, test in given.items():
        if not twins[name]:
            continue
        if indices[name].issubset(left_out):
            advice = "--train_on_test=true keeps them"
            report(f"{_shared(name, test, twins[name])}, so {len(indices[name])} are left out of training; {advice}")
        else:
            report(_trained_on_warning(name, test, twins[name], name in whole or leaves_nothing))
    return [problems[index] for index in left_out]


def _without_trained(
    given: Benchmarks, problems: list[Problem], keep_all: bool, settings: Settings, report: Report
) -> Benchmarks:
    """The evaluation sets of a run that goes on, without the problems that it trains on."""
    kept = dict(given)
    for name, twins in find_twins(problems, given, settings.instruction).items():
        test = given[name]
        is_all = len(twins) == len(test) or len(_training_side(twins)) == len(problems)
        if twins and (keep_all or is_all):
            report(_trained_on_warning(name, test, twins, is_all))
        elif twins:
            report(f"{_shared(name, test, twins)}; the run began with them, so they are left out of its scores")
            kept[name] = [problem for index, problem in enumerate(test) if index not in twins]
    return kept


def _training_side(twins: Twins) -> set[int]:
    return {index for indices in twins.values() for index in indices}


def _shared(name: str, test: list[Problem], twins: Twins) -> str:
    where = some_sources([test[index] for index in twins])
    return f"{len(twins)} of {name}'s {len(test)} problems are also in --data ({where})"


def _trained_on_warning(name: str, test: list[Problem], twins: Twins, is_all: bool) -> str:
    if is_all:
        return f"warning: {name} is the training data itself, so its scores say nothing of new problems"
    return f"warning: {_shared(name, test, twins)}, and are trained on"


def _without(problems: list[Problem], others: list[Problem]) -> list[Problem]:
    questions = {problem.question for problem in others}
    return [problem for problem in problems if problem.question not in questions]


# A stored run's sets. The checksums and keys here belong to the stored format.


def stored_problems(run: dict[str, Any]) -> list[Problem]:
    """The training set of the run with this config.json. Files that are gone or have changed raise an error."""
    training, _ = _stored_training(run)
    return training.problems


def trained_on(run: dict[str, Any], benchmarks: Benchmarks) -> dict[str, set[int]]:
    """For each set, the indices of its problems that are in the run's training set. Raises as `stored_problems`."""
    twins = find_twins(stored_problems(run), benchmarks, run["instruction"])
    return {name: set(indices) for name, indices in twins.items()}


def stored_benchmarks(run: dict[str, Any], changes: dict[str, Any], report: Report) -> Benchmarks:
    """The run's validation and evaluation sets. `changes` replace settings of the run, under train.py's names."""
    settings = Settings(**run | changes)
    held_out: list[Problem] = []
    if run["validation"]:
        training, reader = _stored_training(run)
        held_out = training.held_out
        wording = {"instruction": settings.instruction, "system_prompt": settings.system_prompt}
        if any(run[name] != text for name, text in wording.items()):
            sources = Sources(recorded_commits(run))
            reworded = load_set(run["data"], "train", Settings(**run | wording), _say_nothing, sources, reader)
            held_out = _with_row_keys(reworded, map(_row_key, held_out))
    whole, _ = _read_evaluation(settings, run, recorded_commits(run), held_out, report)
    validation = {"validation": held_out} if held_out else {}
    return validation | _limited(whole, settings.eval_limit)


def recorded_commits(run: dict[str, Any]) -> dict[str, str]:
    """The commit at which the run read each data set on the hub."""
    return dict(run.get("data_record", {}).get("commits", {}))


def _stored_training(run: dict[str, Any]) -> tuple[_Training, _Reader]:
    settings = Settings(**run)
    training, reader = _read_training(settings, run, recorded_commits(run), _say_nothing)
    same_files = training.files_crc32 == run.get("data_record", {}).get("data_crc32")
    if not same_files and _checksum(settings, training.problems) != run["data_crc32"]:
        raise InputError(f"{run['data']} has changed since the run")
    return training, reader


def _read_training(
    settings: Settings, stored: dict[str, Any], commits: dict[str, str], report: Report
) -> tuple[_Training, _Reader]:
    """--data, apart from the validation set and the questions that the stored run left out."""
    record = stored.get("data_record", {})
    held_out_keys = record.get("held_out", "").split()
    left_out_keys = set(record.get("left_out", "").split())

    def read(reader: _Reader, report: Report) -> _Training:
        sources = Sources(commits)
        problems = load_set(settings.data, "train", settings, report, sources, reader)
        files_crc32 = sources.checksum((_reading_flags(settings), settings.validation))
        if settings.validation >= len(problems):
            raise InputError(
                f"--validation={settings.validation} leaves none of the {len(problems)} problems to train on"
            )
        # The draw is the same for every seed, so that runs compare.
        held_out = [problems[pick(len(problems), (), position)] for position in range(settings.validation)]
        # Another reading of the same files may draw other problems, which the run has trained on.
        if files_crc32 == record.get("data_crc32") and list(map(_row_key, held_out)) != held_out_keys:
            held_out = _with_row_keys(problems, held_out_keys)
        if left_out_keys:
            problems = [problem for problem in problems if _question_key(problem) not in left_out_keys]
        return _Training(_without(problems, held_out), held_out, files_crc32)

    return _as_begun("data", read, lambda training: _checksum(settings, training.problems), stored, report)


def _read_evaluation(
    settings: Settings, stored: dict[str, Any], commits: dict[str, str], held_out: list[Problem], report: Report
) -> tuple[Benchmarks, _Reader]:
    """The whole sets of --eval_data."""

    def read(reader: _Reader, report: Report) -> Benchmarks:
        whole = load_benchmarks(settings.eval_data, 0, settings, report, Sources(commits), reader)
        if held_out and "validation" in whole:
            raise InputError("--validation makes a set called 'validation', and --eval_data has one too; rename that")
        return whole

    def checksum(whole: Benchmarks) -> int:
        return _checksum(settings, held_out, *_limited(whole, settings.eval_limit).values())

    return _as_begun("eval_data", read, checksum, stored, report)


def _as_begun(
    flag: str,
    read: Callable[[_Reader, Report], _T],
    checksum: Callable[[_T], int],
    stored: dict[str, Any],
    report: Report,
) -> tuple[_T, _Reader]:
    """The reading that gives the stored checksum, or else today's, and its reader."""
    oldest = stored.get("data_record", {}).get("reader", 0)
    if stored and READERS[oldest] is not RowReader:
        for reader in reversed(READERS[oldest:]):
            with suppress(InputError):
                result = read(reader, _say_nothing)
                if checksum(result) == stored[f"{flag}_crc32"]:
                    if reader is not RowReader:
                        report(f"note: this run keeps reading --{flag} as it began; a new run reads it differently")
                    return result, reader
    return read(RowReader, report), RowReader


def fingerprint(problems: Iterable[Problem], with_rows: bool) -> int:
    """A checksum of all that a run reads from the problems. Only a custom reward reads their rows."""
    parts = []
    for problem in problems:
        row = problem.row if with_rows else None
        frame = problem.frame or ()
        parts.append([problem.history, problem.question, problem.answer, row, *frame, *problem.alternatives])
    return zlib.crc32(json.dumps(parts, default=str).encode())


def _checksum(settings: Settings, *sets: list[Problem]) -> int:
    return fingerprint((problem for problems in sets for problem in problems), with_rows=bool(settings.reward))


def _with_row_keys(problems: list[Problem], keys: Iterable[str]) -> list[Problem]:
    """The problems with these keys, in that order, as far as their rows still give problems."""
    by_key = {_row_key(problem): problem for problem in problems}
    return [by_key[key] for key in keys if key in by_key]


def _row_key(problem: Problem) -> str:
    """Names a problem by its row, so that neither the reader nor the file's name matters."""
    content = problem.row or problem.source  # the built-in task has no rows
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:_KEY_DIGITS]


def _question_key(problem: Problem) -> str:
    return hashlib.sha256(problem.question.encode()).hexdigest()[:_KEY_DIGITS]


def _say_nothing(text: str) -> None:
    """The report for a file that the run has reported on already."""


# Sets under the flags that train.py and eval.py share


def load_benchmarks(
    specs: str,
    limit: int,
    settings: Settings,
    report: Report,
    sources: Sources | None = None,
    reader: _Reader = RowReader,
) -> Benchmarks:
    """Comma-separated sets by name, each with only its first `limit` problems. A limit of 0 keeps all."""
    benchmarks: Benchmarks = {}
    verified = verified_sets(settings)
    for name, spec in set_names(specs).items():
        own_settings = Settings(**vars(settings) | {"reward": ""}) if name in verified else settings
        benchmarks[name] = load_set(spec, "test", own_settings, report, sources, reader)
    if unknown := verified - benchmarks.keys():
        raise InputError(f"--verified names {min(unknown)!r}, which is not among the sets {list(benchmarks)}")
    return _limited(benchmarks, limit)


def verified_sets(settings: Settings) -> set[str]:
    """The evaluation sets that the verifier grades in place of the custom reward."""
    return {name.strip() for name in settings.verified.split(",")} - {""}


def _limited(benchmarks: Benchmarks, limit: int) -> Benchmarks:
    return {name: problems[: limit or None] for name, problems in benchmarks.items()}


def load_set(
    spec: str,
    split: Literal["train", "test"],
    settings: Settings,
    report: Report,
    sources: Sources | None = None,
    reader: _Reader = RowReader,
) -> list[Problem]:
    """`load_problems` under a script's settings."""
    flags = _reading_flags(settings)
    for flag, value in flags.items():
        if re.search(r"[\ud800-\udfff]", str(value)):
            raise InputError(f"--{flag} holds half of a surrogate pair, so it is not valid text")
    system_prompt = flags.pop("system_prompt")
    problems = load_problems(spec, split, report=report, sources=sources, reader_class=reader, **flags)

    name = ",".join(map(dataset_name, split_specs(spec)))
    if problems[0].frame == ("", "") and not settings.question_template:
        report(f"{name}: under --raw_prompts, its bare questions get no chat template or instruction")
    if flags["need_answer"]:
        _report_unreadable_golds(name, problems, report)
    if system_prompt:
        problems = [_with_system_prompt(problem, system_prompt) for problem in problems]
    return problems


def _reading_flags(settings: Settings) -> dict[str, Any]:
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


def _with_system_prompt(problem: Problem, text: str) -> Problem:
    other_turns = [turn for turn in problem.history if turn["role"] != "system"]
    return replace(problem, history=({"role": "system", "content": text}, *other_turns))
