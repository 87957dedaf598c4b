"""From a part's run folders to its per-seed numbers, its tables and its plots."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from compare import curve, format_interval, interval, paired
from harness import plots
from harness.files import read_log
from harness.resume import DESCRIPTION
from study.plan import CONTRASTS, VARIANCE_ARMS, Part, baseline

Row = dict[str, Any]
_Log = list[dict[str, float]]
_SCORES = ("pass@1", "right_if_finished", "cut", "length")
_SHARED_INPUTS = {  # keys of a run's config.json
    "model_crc32": "the model's weights",
    DESCRIPTION: "the model's config or tokenizer",
    "data_crc32": "the training data",
    "eval_data_crc32": "the evaluation data",
}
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


def is_finished(folder: Path) -> bool:
    return (folder / "summary.json").is_file()


def run_rows(part: Part, root: Path) -> Iterator[Row]:
    """One row for each finished run and benchmark, after one for the untrained model. The search's runs come last."""
    for arm in part.arms:
        for seed in part.seeds:
            yield from _rows_of_run(part, arm, root / arm / f"seed{seed}", root / "grpo" / f"seed{seed}")
    for folder in sorted(root.glob("search/*")):
        yield from _rows_of_run(part, f"search/{folder.name.partition('-')[0]}", folder, None)


def unlike_inputs(part: Part, root: Path) -> str:
    """A warning if the finished runs had different models or data, as after a new commit on the hub."""
    folders = [root / arm / f"seed{seed}" for arm in part.arms for seed in part.seeds]
    configs = {folder: json.loads((folder / "config.json").read_bytes()) for folder in folders if is_finished(folder)}
    text = ""
    for key, what in _SHARED_INPUTS.items():
        runs = defaultdict(list)
        for folder, config in configs.items():
            runs[config.get(key)].append(str(folder.relative_to(root)))
        if len(runs) > 1:
            sides = " against ".join(", ".join(names) for names in runs.values())
            text += f"**Warning: these runs differ in {what}, so they cannot be compared: {sides}.**\n\n"
    return text


def _rows_of_run(part: Part, arm: str, folder: Path, grpo_folder: Path | None) -> Iterator[Row]:
    """`grpo_folder` is GRPO's run of the same seed, which alone has the scores before training. A search has none."""
    if not is_finished(folder):
        return
    log = read_log(folder / "metrics.jsonl")
    config = json.loads((folder / "config.json").read_bytes())
    grpo_log = read_log(grpo_folder / "metrics.jsonl") if grpo_folder and is_finished(grpo_folder) else []
    for key in log[-1]:
        if not key.endswith("/pass@1"):
            continue
        benchmark = key.split("/")[1]
        row = {"part": part.name, "arm": arm, "seed": config["seed"], "set": benchmark}
        if arm == "grpo" and log[0]["step"] == 0:
            yield row | {"arm": "untrained"} | _scores(log[0], benchmark)
        row |= {"lr": config["lr"], **_scores(log[-1], benchmark)}

        points = [(line["step"], line[key]) for line in log if key in line and line["step"] > 0]
        grpo_scores = _values(grpo_log, key)
        if len(points) > 1 and len(grpo_scores) > 1:
            halfway = (grpo_scores[0] + grpo_scores[-1]) / 2
            row["steps_to_half"] = _steps_to(halfway, [(0, grpo_scores[0]), *points])
        if grpo_folder:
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


def _by_seed(rows: Sequence[Row], key: str) -> dict[str, dict[int, float]]:
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        if row.get(key) is not None:
            values[row["arm"]][row["seed"]] = row[key]
    return values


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
    lines = []
    for arm, by_seed in pass_at_1.items():
        line = {"arm": arm, "lr": learning_rates[arm], "seeds": len(by_seed)}
        line["pass@1"] = format_interval(list(by_seed.values()))
        line |= {"difference": "", "from": ""}
        if baseline(arm) != arm:
            line["difference"] = format_interval(paired(pass_at_1, {arm: 1, baseline(arm): -1}), form="+.1f")
            line["from"] = baseline(arm)
        line["right if finished"] = format_interval(list(right_if_finished[arm].values()))
        line["truncated, %"] = f"{100 * fmean(truncated[arm].values()):.1f}"
        line["length"] = f"{fmean(length[arm].values()):.1f}"
        lines.append(line)
    return table(lines)


def _contrast_table(rows: Sequence[Row]) -> str:
    pass_at_1 = _by_seed(rows, "pass@1")
    lines = []
    for name, weights in CONTRASTS.items():
        if differences := paired(pass_at_1, weights):
            lines.append({"contrast": name, "pass@1": format_interval(differences, form="+.1f")})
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
    return "\n".join(section for section in sections if section)


def draw(part: Part, root: Path, rows: Sequence[Row]) -> None:
    """Each arm's difference from its baseline on the first benchmark, and the course of RCC's two quantities."""
    pass_at_1 = _by_seed([row for row in rows if row["set"] == rows[0]["set"]], "pass@1")
    differences = {}
    for arm in part.arms:
        points = paired(pass_at_1, {arm: 100, baseline(arm): -100})
        if points and baseline(arm) != arm:
            differences[f"{arm} − {baseline(arm)}"] = (points, *interval(points))
    if differences:
        plots.differences(differences, f"{part.name}: held-out pass@1, points", root / "differences.png")

    covariance = {}
    variance = {}
    for arm in VARIANCE_ARMS:
        if logs := [_log_with_variance_ratio(root / arm / f"seed{seed}") for seed in pass_at_1[arm]]:
            covariance[arm] = curve(logs, "rcc/cov")
            variance[arm] = curve(logs, "variance_ratio")
    if covariance:
        plots.courses({"Cov(R, δ)": covariance, "gradient variance, RCC / mean": variance}, root / "rcc.png")


def _log_with_variance_ratio(folder: Path) -> _Log:
    log = read_log(folder / "metrics.jsonl")
    for line in log:
        if line.get("variance/mean"):
            line["variance_ratio"] = line["variance/rcc"] / line["variance/mean"]
    return log
