"""Problems made ready for one model: tokenised, and checked for what would spoil a run or a score."""

import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from chat import Chat, Prompt
from configurator import InputError
from data import _TOKEN, Problem, _overlaps, dataset_name, load_problems, pick
from grading import _terms
from reward import is_readable

_Report = Callable[[str], None]
_CHECKED_GOLDS = 20_000  # enough to show a fault in a set, and parsing all of a large one would delay the first step


def _some(problems: Sequence[Problem]) -> str:
    return ", ".join(problem.source for problem in problems[:3]) + (", ..." if len(problems) > 3 else "")


def load_set(spec: str, split: Literal["train", "test"], settings: dict[str, Any], report: _Report) -> list[Problem]:
    """Load one set under the data settings that train.py and eval.py share."""
    built_in = not all(file for file, _, _ in _terms(settings["reward"]))
    options = {name: settings[name] for name in ("question_column", "answer_column", "instruction")}
    options |= {name: settings[name] for name in ("question_template", "raw_prompts") if name in settings}
    problems = load_problems(spec, split, need_answer=built_in, report=report, **options)
    if any(p.frame == ("", "") for p in problems[:1]) and not options.get("question_template"):
        report(f"{dataset_name(spec)}: under --raw_prompts, its bare questions get no chat template or instruction")
    if built_in and (unreadable := [p for p in problems[:_CHECKED_GOLDS] if not is_readable(p.answer)]):
        among = f" among the first {_CHECKED_GOLDS:,}" * (len(problems) > _CHECKED_GOLDS)
        report(
            f"{dataset_name(spec)}: the verifier cannot read {len(unreadable)} gold answers{among} as values, "
            f"so only the same text will match them ({_some(unreadable)})"
        )
    if system := settings.get("system_prompt"):
        if re.search(r"[\ud800-\udfff]", system):
            raise InputError("--system_prompt holds half of a surrogate pair, so it is not valid text")
        turn = {"role": "system", "content": system}
        problems = [replace(p, history=(turn, *(t for t in p.history if t["role"] != "system"))) for p in problems]
    return problems


def _hold_out(problems: list[Problem], count: int) -> tuple[list[Problem], dict[str, list[Problem]]]:
    """The problems to train on, and the set "validation". It is the same for every seed, so that runs compare."""
    if count >= len(problems):
        raise InputError(f"--validation={count} leaves none of the {len(problems)} problems to train on")
    held = [problems[pick(len(problems), (), i)] for i in range(count)]
    asked = {problem.question for problem in held}  # a question that stands twice must not be on both sides
    return [problem for problem in problems if problem.question not in asked], {"validation": held} if count else {}


def _verified(settings: dict[str, Any]) -> set[str]:
    return {name.strip() for name in settings.get("verified", "").split(",")} - {""}


def load_benchmarks(specs: str, limit: int, settings: dict[str, Any], report: _Report) -> dict[str, list[Problem]]:
    """Comma-separated sets by name, each cut to its first `limit` problems (0 keeps all)."""
    benchmarks: dict[str, list[Problem]] = {}
    given = [specs] if Path(specs[:255]).exists() and specs else [*filter(None, map(str.strip, specs.split(",")))]
    for spec in given:
        name = dataset_name(spec)
        if len(namesakes := {os.path.abspath(other) for other in given if dataset_name(other) == name}) > 1:
            # A "/" would part a metric's name.
            name = os.path.relpath(spec, os.path.commonpath(namesakes)).replace(os.sep, "-")
        if name in benchmarks:
            raise InputError(f"two evaluation sets are both called {name!r}; give each set once")
        own = settings | {"reward": ""} if name in _verified(settings) else settings
        benchmarks[name] = load_set(spec, "test", own, report)[: limit or None]
    if unknown := _verified(settings) - benchmarks.keys():
        raise InputError(f"--verified names {min(unknown)!r}, which is not among the sets {list(benchmarks)}")
    return benchmarks


def report_overlap(train: list[Problem], benchmarks: dict[str, list[Problem]], report: _Report) -> None:
    for (name, problems), shared in zip(benchmarks.items(), _overlaps(train, [*benchmarks.values()]), strict=True):
        if shared:
            report(f"warning: {len(shared)} of {name}'s {len(problems)} problems are also in --data ({_some(shared)})")


def _report_tokens(problems: list[Problem], chat: Chat, report: _Report) -> None:
    """Name the control tokens, of this model or of another, that Chat will keep as text."""
    texts = ((p, " ".join([p.question, *(turn["content"] for turn in p.history)])) for p in problems if not p.frame)
    if found := [(p, token[0]) for p, text in texts if (token := chat._controls.search(text) or _TOKEN.search(text))]:
        report(
            f"{len(found)} prompts hold a special token such as {found[0][1]}, which stays plain text; "
            f"--raw_prompts sends prompts as they are written ({_some([problem for problem, _ in found])})"
        )


def _benchmark_prompts(benchmarks: dict[str, list[Problem]], chat: Chat, report: _Report) -> dict[str, list[Prompt]]:
    for problems in benchmarks.values():
        _report_tokens(problems, chat, report)
    return {name: [chat.prompt(problem) for problem in problems] for name, problems in benchmarks.items()}


def _training_problems(problems: list[Problem], chat: Chat, max_prompt_tokens: int, report: _Report) -> list[Problem]:
    """Over-long prompts are left out, never cut."""
    _report_tokens(problems, chat, report)
    kept: list[Problem] = []
    too_long: list[Problem] = []
    for problem in problems:
        (too_long if chat._length(problem, max_prompt_tokens) > max_prompt_tokens else kept).append(problem)
    if not kept:
        raise InputError(f"every prompt is longer than --max_prompt_tokens={max_prompt_tokens}")
    if too_long:
        report(f"left out {len(too_long)} prompts over --max_prompt_tokens={max_prompt_tokens} ({_some(too_long)})")
    return kept


def training_prompts(problems: list[Problem], chat: Chat, max_prompt_tokens: int, report: _Report) -> list[Prompt]:
    """The prompts that fit, all tokenised now. train.py tokenises each one when a step needs it."""
    return [chat.prompt(problem) for problem in _training_problems(problems, chat, max_prompt_tokens, report)]


def fingerprint(problems: list[Problem], with_rows: bool) -> int:
    """A checksum of all that a run reads from the problems. Only a custom reward reads their rows."""
    parts = [(p.history, p.question, p.answer, p.row if with_rows else None, *(p.frame or ())) for p in problems]
    return zlib.crc32(json.dumps(parts, default=str).encode())
