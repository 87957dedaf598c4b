"""Problems made ready for one model: tokenised, and checked for what would spoil a run or a score."""

import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from chat import Chat, Prompt
from configurator import InputError
from data import Problem, dataset_name, load_problems, overlap
from reward import is_readable

_Report = Callable[[str], None]


def _some(problems: Sequence[Problem]) -> str:
    return ", ".join(problem.source for problem in problems[:3]) + (", ..." if len(problems) > 3 else "")


def load_set(spec: str, split: Literal["train", "test"], settings: dict[str, Any], report: _Report) -> list[Problem]:
    """Load one set under the data settings that train.py and eval.py share."""
    built_in = not settings["reward"]
    options = {name: settings[name] for name in ("question_column", "answer_column", "instruction")}
    problems = load_problems(spec, split, need_answer=built_in, report=report, **options)
    if built_in and (unreadable := [problem for problem in problems if not is_readable(problem.answer)]):
        report(
            f"{dataset_name(spec)}: the verifier cannot read {len(unreadable)} gold answers as values, "
            f"so only the same text will match them ({_some(unreadable)})"
        )
    return problems


def load_benchmarks(specs: str, limit: int, settings: dict[str, Any], report: _Report) -> dict[str, list[Problem]]:
    """Comma-separated sets by name, each cut to its first `limit` problems (0 keeps all)."""
    benchmarks: dict[str, list[Problem]] = {}
    for spec in [specs] if Path(specs[:255]).is_file() else filter(None, map(str.strip, specs.split(","))):
        if (name := dataset_name(spec)) in benchmarks:
            raise InputError(f"two evaluation sets are both called {name!r}; rename one of the files")
        benchmarks[name] = load_set(spec, "test", settings, report)[: limit or None]
    return benchmarks


def report_overlap(train: list[Problem], benchmarks: dict[str, list[Problem]], report: _Report) -> None:
    for name, problems in benchmarks.items():
        if shared := overlap(train, problems):
            report(f"warning: {len(shared)} of {name}'s {len(problems)} problems are also in --data ({_some(shared)})")


def training_prompts(problems: list[Problem], chat: Chat, max_prompt_tokens: int, report: _Report) -> list[Prompt]:
    """Over-long prompts are left out, never cut."""
    prompts = [chat.prompt(problem) for problem in problems]
    too_long = [prompt.problem for prompt in prompts if len(prompt.ids) > max_prompt_tokens]
    if len(too_long) == len(prompts):
        raise InputError(f"every prompt is longer than --max_prompt_tokens={max_prompt_tokens}")
    if too_long:
        report(f"left out {len(too_long)} prompts over --max_prompt_tokens={max_prompt_tokens} ({_some(too_long)})")
    return [prompt for prompt in prompts if len(prompt.ids) <= max_prompt_tokens]


def fingerprint(problems: list[Problem], with_rows: bool) -> int:
    """A checksum of all that a run reads from the problems. Only a custom reward reads their rows."""
    parts = [(p.history, p.question, p.answer, p.row if with_rows else None) for p in problems]
    return zlib.crc32(json.dumps(parts, default=str).encode())
