"""From a part's run folders to its per-seed numbers, its tables and its plots."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from compare import Arms, StoredRun, curve, differing_settings, runs_in, what_differs
from configurator import InputError
from harness import plots
from harness.differences import format_interval, interval, paired, paired_difference, shares
from study.plan import CONTRASTS, PAPER_MATH500, VARIANCE_ARMS, Part, baseline

Row = dict[str, Any]
_Log = list[dict[str, float]]
_SCORES = ("pass@1", "right_if_finished", "cut", "length")
_TRAINING_COLUMNS = {  # a column's title, and then its key in a row, its scale and its format
    "steps to half of GRPO's gain, change in %": ("steps_change", 100, "+.0f"),
    "steps not finite, %": ("skipped", 100, ".0f"),
    "wrong tokens clipped, %": ("clip/wrong", 100, ".0f"),
    "Cov, first quarter": ("cov_early", 1, ".4f"),
    "Cov, last quarter": ("cov_late", 1, ".4f"),
    "signs flipped, %": ("rcc/flipped", 100, ".1f"),
    "variance, change in %": ("variance_change", 100, "+.1f"),
    "relative variance, change in %": ("variance_relative_change", 100, "+.1f"),
}
_ONE_SEED = (
    "† With one seed, this is the 95% interval of the paired difference over problems. "
    "It covers the choice of problems and their sampling, and not the seed of training.\n"
)
_FROM_SUMMARIES = "‡ The paper's scores come from summaries of it, and were not checked against its text.\n"


class _Difference(NamedTuple):
    """In points of pass@1."""

    seeds: list[float]
    mean: float
    half_width: float  # of its 95% interval, or NaN if there is none

    def cell(self) -> str:
        if math.isnan(self.half_width):
            return f"{self.mean:+.1f}"
        mark = " †" if len(self.seeds) == 1 else ""
        return f"{self.mean:+.1f} ± {self.half_width:.1f}{mark}"


def _values(log: _Log, key: str) -> list[float]:
    return [row[key] for row in log if row.get(key) is not None]


def _steps_to(level: float, points: Sequence[tuple[float, float]]) -> float | None:
    """Where the line through (step, score) first reaches the level."""
    for (step, score), (next_step, next_score) in pairwise(points):
        if score < level <= next_score:
            return step + (next_step - step) * (level - score) / (next_score - score)
    return None


def _training_figures(log: _Log) -> Row:
    figures = {}
    for key in ("clip/wrong", "rcc/flipped", "skipped"):
        if values := _values(log, key):
            figures[key] = fmean(values)
    if cov := _values(log, "rcc/cov"):
        quarter = max(1, len(cov) // 4)
        figures["cov_early"] = fmean(cov[:quarter])
        figures["cov_late"] = fmean(cov[-quarter:])
    for suffix in ("", "_relative"):
        if total := sum(_values(log, f"variance/mean{suffix}")):
            figures[f"variance{suffix}_change"] = sum(_values(log, f"variance/rcc{suffix}")) / total - 1
    return figures


def finished_arms(part: Part, root: Path) -> Arms:
    by_arm = {arm: runs_in(root / arm, finished=True) for arm in part.arms}
    return {arm: runs for arm, runs in by_arm.items() if runs}


def run_rows(part: Part, root: Path, by_arm: Arms) -> Iterator[Row]:
    """One row for each run and benchmark, after one for the untrained model. The search's runs come last."""
    grpo_by_seed = {run.seed: run for run in by_arm.get("grpo", [])}
    for arm, runs in by_arm.items():
        for run in runs:
            yield from _rows_of_run(part, arm, run, grpo_by_seed.get(run.seed))
    for folder in sorted(root.glob("search/*")):
        for run in runs_in(folder, finished=True):
            yield from _rows_of_run(part, f"search/{folder.name.partition('-')[0]}", run, None)


def _rows_of_run(part: Part, arm: str, run: StoredRun, grpo: StoredRun | None) -> Iterator[Row]:
    """`grpo` is GRPO's run of the same seed, which alone has the scores before training."""
    log = run.log
    by_problem = {}
    if not part.built_in:
        with suppress(InputError):  # a run with no responses, or with those to other problems, cannot be paired
            by_problem = shares((grpo or run).folder, run.folder)
    for key in log[-1]:
        if not key.endswith("/pass@1"):
            continue
        benchmark = key.split("/")[1]
        row = {"part": part.name, "arm": arm, "seed": run.seed, "set": benchmark}
        if arm == "grpo" and log[0]["step"] == 0:
            yield row | {"arm": "untrained"} | _scores(log[0], benchmark)
        row |= {"lr": run.config["lr"], **_scores(log[-1], benchmark)}
        if benchmark in by_problem:
            _, row["by_problem"] = by_problem[benchmark]

        points = [(line["step"], line[key]) for line in log if key in line and line["step"] > 0]
        grpo_scores = _values(grpo.log, key) if grpo else []
        if len(points) > 1 and len(grpo_scores) > 1:
            halfway = (grpo_scores[0] + grpo_scores[-1]) / 2
            row["steps_to_half"] = _steps_to(halfway, [(0, grpo_scores[0]), *points])
        if not arm.startswith("search/"):
            row |= _training_figures(log)
        yield row


def _scores(line: dict[str, float], benchmark: str) -> Row:
    return {score: line[f"eval/{benchmark}/{score}"] for score in _SCORES}


def json_lines(rows: Sequence[Row]) -> str:
    text = ""
    for row in rows:
        rounded = {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in row.items()}
        text += json.dumps(rounded, separators=(",", ":")) + "\n"
    return text


def _by_seed(rows: Sequence[Row], key: str) -> dict[str, dict[int, Any]]:
    values: dict[str, dict[int, Any]] = defaultdict(dict)
    for row in rows:
        if row.get(key) is not None:
            values[row["arm"]][row["seed"]] = row[key]
    return values


def _difference(rows: Sequence[Row], weights: dict[str, int]) -> _Difference | None:
    """The arms with weight 1 minus those with -1, paired by seed. If they share only one, it is paired by problem."""
    seeds = [100 * value for value in paired(_by_seed(rows, "pass@1"), weights)]
    if not seeds:
        return None
    mean, half_width = interval(seeds)
    by_problem = _by_seed(rows, "by_problem")
    shared = set.intersection(*[set(by_problem[arm]) for arm in weights])
    if len(seeds) == 1 and shared:
        (seed,) = shared
        sides = []
        for sign in (-1, 1):
            arms = [by_problem[arm][seed] for arm in weights if weights[arm] == sign]
            sides.append([sum(problem) for problem in zip(*arms, strict=True)])
        _, share = paired_difference(*sides)
        half_width = 100 * share
    return _Difference(seeds, mean, half_width)


def _from_baseline(rows: Sequence[Row], arm: str) -> _Difference | None:
    return None if baseline(arm) == arm else _difference(rows, {arm: 1, baseline(arm): -1})


def table(rows: Sequence[Row]) -> str:
    """Markdown, with the first row's keys as the header."""
    if not rows:
        return ""
    header = list(rows[0])
    lines = [header, ["---"] * len(header)] + [list(row.values()) for row in rows]
    text = ""
    for line in lines:
        cells = [str(cell).replace("|", r"\|") for cell in line]
        text += "| " + " | ".join(cells) + " |\n"
    return text


def _score_table(rows: Sequence[Row]) -> str:
    pass_at_1, right_if_finished, truncated, length = [_by_seed(rows, score) for score in _SCORES]
    learning_rates = {row["arm"]: row.get("lr", "") for row in rows}
    published = PAPER_MATH500.get(rows[0]["part"], {}) if rows[0]["set"] == "math500" else {}
    lines = []
    for arm, by_seed in pass_at_1.items():
        line = {"arm": arm, "lr": learning_rates[arm], "seeds": len(by_seed)}
        line["pass@1"] = format_interval(list(by_seed.values()))
        if published:
            line["the paper's pass@1 ‡"] = published.get(arm, "")
        line |= {"difference": "", "from": ""}
        if difference := _from_baseline(rows, arm):
            line |= {"difference": difference.cell(), "from": baseline(arm)}
        line["right if finished"] = format_interval(list(right_if_finished[arm].values()))
        line["truncated, %"] = f"{100 * fmean(truncated[arm].values()):.1f}"
        line["length"] = f"{fmean(length[arm].values()):.1f}"
        lines.append(line)
    return table(lines)


def _contrast_table(rows: Sequence[Row]) -> str:
    lines = []
    for name, weights in CONTRASTS.items():
        if difference := _difference(rows, weights):
            lines.append({"contrast": name, "pass@1": difference.cell()})
    return table(lines)


def _training_table(rows: Sequence[Row]) -> str:
    grpo_steps = _by_seed(rows, "steps_to_half")["grpo"]
    # If one seed never gets halfway, the mean of the other seeds would flatter its arm.
    never_halfway = {row["arm"] for row in rows if row.get("steps_to_half") is None}
    for row in rows:
        if row["arm"] != "grpo" and never_halfway.isdisjoint({row["arm"], "grpo"}):
            row["steps_change"] = row["steps_to_half"] / grpo_steps[row["seed"]] - 1

    lines = {row["arm"]: {"arm": row["arm"]} for row in rows if row["arm"] != "untrained"}
    for title, (key, scale, form) in _TRAINING_COLUMNS.items():
        values = _by_seed(rows, key)
        for arm, line in lines.items():
            line[title] = format_interval(list(values[arm].values()), scale, form)
    return table(list(lines.values()))


def _search_table(rows: Sequence[Row]) -> str:
    lines: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: row["lr"]):
        line = lines.setdefault(row["arm"], {"validation pass@1": row["arm"]})
        line[f"lr {row['lr']}"] = f"{100 * row['pass@1']:.1f}"
    return table(list(lines.values()))


def tables(rows: Sequence[Row]) -> str:
    """Markdown. Each ± is the half-width of a 95% Student interval over seeds, and differences are paired by seed."""
    search_rows = []
    by_benchmark = defaultdict(list)
    for row in rows:
        if row["arm"].startswith("search/"):
            search_rows.append(row)
        else:
            by_benchmark[row["set"]].append(dict(row))

    sections = []
    for benchmark, its_rows in by_benchmark.items():
        sections.append(f"## {its_rows[0]['part']}: {benchmark}\n")
        sections += [_score_table(its_rows), _contrast_table(its_rows), _training_table(its_rows)]
    sections.append(_search_table(search_rows))
    for note in (_ONE_SEED, _FROM_SUMMARIES):
        if any(note[0] in section for section in sections):  # a note begins with its mark
            sections.append(note)
    return "\n".join(section for section in sections if section)


def with_what_differs(text: str, by_arm: Arms) -> str:
    """The tables, and then compare.py's account of the arms. A new commit on the hub can give them other inputs."""
    if not by_arm:
        return text
    differing = differing_settings([run for runs in by_arm.values() for run in runs])
    if checksums := ", ".join(name for name in differing if name.endswith("_crc32")):
        text = f"**Warning: these runs had different models or data ({checksums}), and cannot be compared.**\n\n{text}"
    if lines := "\n".join(what_differs(by_arm)):
        text += f"\n## How the arms differ\n\n```\n{lines}\n```\n"
    return text


def draw(part: Part, root: Path, rows: Sequence[Row], by_arm: Arms) -> None:
    """Each arm's difference from its baseline on the first benchmark, and the course of RCC's two quantities."""
    rows = [row for row in rows if row["set"] == rows[0]["set"]]
    differences = {}
    for arm in part.arms:
        if difference := _from_baseline(rows, arm):
            differences[f"{arm} − {baseline(arm)}"] = difference
    if differences:
        _draw_differences(differences, f"{part.name}: held-out pass@1, points", root / "differences.png")

    logs = {arm: [_with_variance_ratio(run.log) for run in by_arm[arm]] for arm in VARIANCE_ARMS if arm in by_arm}
    if logs:
        titles = {"rcc/cov": "Cov(R, δ)", "variance_ratio": "gradient variance, RCC / mean"}
        with plots.panel_grid(root / "rcc.png", 1, 2) as panels:
            for panel, (key, title) in zip(panels, titles.items(), strict=True):
                plots.draw_bands(panel, {arm: curve(logs[arm], key) for arm in logs}, title)
            panels[0].legend()


def _draw_differences(differences: dict[str, _Difference], title: str, path: Path) -> None:
    count = len(differences)
    with plots.panel_grid(path, 1, 1, inches=(7, 1 + 0.3 * count)) as (panel,):
        for y, (seeds, mean, half_width) in enumerate(differences.values()):
            panel.plot(seeds, [y] * len(seeds), ".", color="0.6")
            panel.errorbar(mean, y, xerr=0 if math.isnan(half_width) else half_width, fmt="o", color="C0", capsize=3)
        panel.axvline(0, color="black", linewidth=0.8)
        panel.set_yticks(range(count), list(differences))
        panel.set(xlabel=f"{title} (mean, 95% interval and seeds)", ylim=(count - 0.5, -0.5))


def _with_variance_ratio(log: _Log) -> _Log:
    for line in log:
        if line.get("variance/mean"):
            line["variance_ratio"] = line["variance/rcc"] / line["variance/mean"]
    return log
