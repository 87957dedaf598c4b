"""Whether two results differ: saved evaluations problem by problem, and the intervals of such differences."""

import html
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from configurator import InputError
from engine.ranks import Report
from harness.code import changed_files
from harness.evaluation import aligned
from harness.files import atomic
from harness.responses import FIRST_EVAL, LAST_EVAL, Record, Responses, by_problem, read_responses, responses_path

_PAGE_START = """<!doctype html>
<meta charset="utf-8"><meta name="generator" content="bicc-rcc"><title>Gained and lost problems</title>
<style>
table { width: 100%; table-layout: fixed }
td { vertical-align: top; border: 1px solid #ccc; padding: 0.5em }
pre { white-space: pre-wrap; overflow-wrap: anywhere }
</style>
"""
_CONFIDENCE = 0.95
_SLICES = 20_000  # of the integral in t_quantile


class _Pair(NamedTuple):
    """One problem's responses in each evaluation."""

    first: list[Record]
    second: list[Record]

    @property
    def change(self) -> float:
        return _share(self.second) - _share(self.first)


def shares(first: Path, second: Path) -> dict[str, tuple[list[float], list[float]]]:
    """For each set that both have, each problem's share of right answers in the first and in the second."""
    return {name: _shares(pairs) for name, pairs in _pair_up(_read(first), _read(second)).items()}


def compare_evaluations(first: Path, second: Path, page: Path, report: Report) -> None:
    """Report the paired differences, and write the problems that were gained and lost to the page."""
    if page.exists() and not page.read_bytes().startswith(_PAGE_START[:80].encode()):
        raise InputError(f"compare.py did not write {page}; move it away, or choose another --out_dir")
    evaluations = _read(first), _read(second)
    sets = _pair_up(*evaluations)

    lines = [_title("a", first, evaluations[0]), _title("b", second, evaluations[1])]
    if unshared := evaluations[0].keys() ^ evaluations[1].keys():
        lines.append(f"note: only one of them has {', '.join(sorted(unshared))}, which is left out")
    lines += _differing_settings(sets)
    other_code = _differing_code(sets)
    lines += other_code
    groups = dict(sets)
    if len(sets) > 1:
        groups["all together"] = [pair for pairs in sets.values() for pair in pairs]
    lines += ["", aligned([_cells(name, pairs) for name, pairs in groups.items()]), ""]
    caveat = "; the code may be the cause, and not the model" if other_code else ""
    lines += [f"{name}: {_conclusion(pairs)}{caveat}" for name, pairs in groups.items()]
    summary = "\n".join(lines)
    report(summary)

    with atomic(page) as partial:
        partial.write_text(_page(summary, sets), encoding="utf-8", errors="backslashreplace")
    report(f"\nthe problems that were gained and lost: {page}")


def first_and_last(run: Path) -> tuple[Path, Path]:
    if not (run / FIRST_EVAL).is_file():
        raise InputError(f"{run} has no {FIRST_EVAL}; give --evals a run that has one, or two evaluations")
    return run / FIRST_EVAL, run / LAST_EVAL


def _read(path: Path) -> Responses:
    """The graded sets of a run's folder, a file of scores, or a file of responses."""
    file = path
    if path.is_dir():
        file = path / LAST_EVAL
    elif path.suffix != ".jsonl":
        file = responses_path(path)
    if not file.is_file():
        raise InputError(f"{path} cannot be compared without its responses, {file}; eval.py writes them")
    responses = read_responses(file)
    graded = {name: records for name, records in responses.items() if all("correct" in record for record in records)}
    if not graded:
        raise InputError(f"{file} holds no verdicts; grade it with eval.py --rescore")
    return graded


def _pair_up(first: Responses, second: Responses) -> dict[str, list[_Pair]]:
    sets = {}
    for name in filter(second.__contains__, first):
        problems = by_problem(first[name]), by_problem(second[name])
        counts = [len(side) for side in problems]
        if counts[0] != counts[1]:
            raise InputError(f"these evaluations are of other problems: {name} has {counts[0]} and {counts[1]}")
        sets[name] = list(map(_Pair, *problems))
        for (a, *_), (b, *_) in sets[name]:
            if not _same_problem(a, b):
                raise InputError(
                    f"these evaluations are of other problems: in {name}, {a['source']} and {b['source']} "
                    "differ in their question or gold"
                )
    if not sets:
        raise InputError(f"these evaluations are of other problems: one has {list(first)}, the other {list(second)}")
    return sets


def _same_problem(a: Record, b: Record) -> bool:
    """Two of three must agree, since another instruction changes the question, and a better reading the gold."""
    same_row = bool(a.get("row")) and a["row"] == b.get("row")
    return sum([same_row, a["question"] == b["question"], str(a["gold"]) == str(b["gold"])]) >= 2


def _share(records: list[Record]) -> float:
    return fmean(record["correct"] for record in records)


def _shares(pairs: list[_Pair]) -> tuple[list[float], list[float]]:
    return [_share(pair.first) for pair in pairs], [_share(pair.second) for pair in pairs]


def _title(letter: str, path: Path, responses: Responses) -> str:
    record = next(iter(responses.values()))[0]
    title = f"{letter}: {path}"
    if record.get("model"):
        title += f", of {record['model']}"
    if record.get("step") is not None:
        title += f" at step {record['step']}"
    return title


def _differing_settings(sets: dict[str, list[_Pair]]) -> list[str]:
    pair = next(iter(sets.values()))[0]
    a, b = (records[0].get("settings", {}) for records in pair)
    return [
        f"note: --{name} is {a[name]!r} in a, and {b[name]!r} in b" for name in a if b.get(name, a[name]) != a[name]
    ]


def _differing_code(sets: dict[str, list[_Pair]]) -> list[str]:
    a, b = (records[0] for records in next(iter(sets.values()))[0])
    warnings = []
    if a.get("code") and b.get("code") and (files := changed_files(a["code"], b["code"])):
        warnings.append(f"warning: a and b were sampled or graded by other code, which differs in {', '.join(files)}")
    for letter, record in (("a", a), ("b", b)):
        if files := record.get("changed_code", []):
            warnings.append(f"warning: {letter} was not scored by its run's code, which differs in {', '.join(files)}")
    return warnings


def _cells(name: str, pairs: list[_Pair]) -> dict[str, object]:
    first, second = _shares(pairs)
    mean, half_width = paired_difference(first, second)
    low = max(-1.0, mean - half_width)  # one problem has no half-width, and gets the whole range
    high = min(1.0, mean + half_width)
    graders = []
    for side in zip(*pairs, strict=True):
        graders.append(", ".join(sorted({record.get("grader", "?") for records in side for record in records})))
    return {
        "set": name,
        "problems": len(pairs),
        "a": f"{fmean(first):.1%}",
        "b": f"{fmean(second):.1%}",
        "b - a": f"{100 * mean:+.1f}",
        "95% interval": f"{100 * low:+.1f} to {100 * high:+.1f}",
        "gained": sum(pair.change > 0 for pair in pairs),
        "lost": sum(pair.change < 0 for pair in pairs),
        "graded by": graders[0] if graders[0] == graders[1] else f"{graders[0]} in a, but {graders[1]} in b",
    }


def _conclusion(pairs: list[_Pair]) -> str:
    mean, half_width = paired_difference(*_shares(pairs))
    if abs(mean) > half_width:
        return f"b is {'better' if mean > 0 else 'worse'}, and the interval excludes 0"
    if round(100 * mean, 1) == 0:
        return "no difference shows, but the set is too small to rule out one within the interval"
    return f"too small to show a difference of {100 * abs(mean):.1f} points, since the interval includes 0"


def _page(summary: str, sets: dict[str, list[_Pair]]) -> str:
    parts = [_PAGE_START, _verbatim(summary)]
    for name, pairs in sets.items():
        gained = sorted((pair for pair in pairs if pair.change > 0), key=lambda pair: -pair.change)
        lost = sorted((pair for pair in pairs if pair.change < 0), key=lambda pair: pair.change)
        for title, changed in (("gained", gained), ("lost", lost)):
            parts.append(f"<h2>{html.escape(name)}: {len(changed)} {title}</h2>")
            parts += map(_problem_html, changed)
    return "\n".join(parts)


def _problem_html(pair: _Pair) -> str:
    """The question above a right answer of the better side, and a wrong one of the other."""
    cells = []
    for letter, records, is_better in (("a", pair.first, pair.change < 0), ("b", pair.second, pair.change > 0)):
        shown = next(record for record in records if record["correct"] == is_better)
        verdict = "right" if is_better else "wrong"
        if not shown["finished"]:
            verdict += " and truncated"
        right = sum(record["correct"] for record in records)
        heading = f"{letter}: {right} of {len(records)} right. This one is {verdict}."
        cells.append(f"<td><b>{heading}</b>{_verbatim(shown['response'])}</td>")
    problem = pair.first[0]
    question = _verbatim(f"{problem['question']}\n\nGold: {problem['gold']}")
    return f"<h3>{html.escape(str(problem['source']))}</h3>{question}<table><tr>{''.join(cells)}</tr></table>"


def _verbatim(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"


# 95% intervals: of a mean over seeds, and of a paired difference


@cache
def t_quantile(df: int) -> float:
    """The t with P(|T| < t) = 0.95. With t = √df·tan(a), the angle's density is proportional to cos(a)^(df-1)."""
    whole_area = math.sqrt(math.pi) / 2 * math.exp(math.lgamma(df / 2) - math.lgamma((df + 1) / 2))
    remaining = _CONFIDENCE * whole_area
    step = math.pi / 2 / _SLICES
    angle = 0.0
    while True:
        area = math.cos(angle + step / 2) ** (df - 1) * step
        if area >= remaining:
            return math.sqrt(df) * math.tan(angle + step * remaining / area)
        remaining -= area
        angle += step


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval (NaN for one value)."""
    count = len(values)
    if count < 2:
        return fmean(values), math.nan
    return fmean(values), t_quantile(count - 1) * stdev(values) / math.sqrt(count)


def format_interval(values: Sequence[float], scale: float = 100, form: str = ".1f") -> str:
    """Such as "50.0 ± 2.4". One value has no interval, and no values give an empty cell."""
    if not values:
        return ""
    mean, half_width = interval([scale * value for value in values])
    if math.isnan(half_width):
        return format(mean, form)
    return f"{mean:{form}} ± {half_width:{form.lstrip('+')}}"


def paired(values: Mapping[str, Mapping[int, float]], weights: Mapping[str, int]) -> list[float]:
    """The weighted sum of these arms, for each seed that all of them have. `values` is by arm and then by seed."""
    seeds_of_each_arm = [set(values.get(arm, ())) for arm in weights]
    sums = []
    for seed in sorted(set.intersection(*seeds_of_each_arm)):
        sums.append(sum(weight * values[arm][seed] for arm, weight in weights.items()))
    return sums


def paired_difference(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """The mean of second - first, and the half-width of its 95% interval (NaN for one problem).

    Each value is one problem's share of right answers. Student's interval alone is far too narrow where few problems
    differ, and has no width where none does. So the sum of squares gets two more terms, whose sizes were chosen by
    simulation: 1.5 changes like those that were seen, and 40/n whole gains or losses, which a small set easily misses.
    """
    differences = [b - a for a, b in zip(first, second, strict=True)]
    n = len(differences)
    mean = fmean(differences)
    if n < 2:
        return mean, math.nan
    changes = [d**2 for d in differences if d]
    typical_change = fmean(changes) if changes else 1.0
    squares = sum((d - mean) ** 2 for d in differences) + 1.5 * typical_change + 40 / n
    return mean, t_quantile(n - 1) * math.sqrt(squares / (n - 1) / n)
