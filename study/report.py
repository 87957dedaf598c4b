"""From a part's run folders to its per-seed numbers, its tables and its plots."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import plots
from compare import _cell, _paired, curve, interval
from pretrained import read_json
from runfolder import read_log
from study.plan import CONTRASTS, Part, baseline

Row = dict[str, Any]
_Log = list[dict[str, float]]
_SCORES = ("pass@1", "right_if_finished", "cut", "length")


def _values(log: _Log, key: str) -> list[float]:
    return [row[key] for row in log if row.get(key) is not None]


def _steps_to(level: float, points: Sequence[tuple[float, float]]) -> float | None:
    """Where the line through (step, score) first reaches the level."""
    crossings = (a + (b - a) * (level - x) / (y - x) for (a, x), (b, y) in pairwise(points) if x < level <= y)
    return next(crossings, None)


def _training(log: _Log) -> Row:
    figures = {key: fmean(values) for key in ("clip/wrong", "rcc/flipped", "skipped") if (values := _values(log, key))}
    if cov := _values(log, "rcc/cov"):
        quarter = max(1, len(cov) // 4)
        figures |= {"cov_early": fmean(cov[:quarter]), "cov_late": fmean(cov[-quarter:])}
    for suffix in ("", "_relative"):
        if total := sum(_values(log, f"variance/mean{suffix}")):
            figures[f"variance{suffix}_change"] = sum(_values(log, f"variance/rcc{suffix}")) / total - 1
    return figures


def run_rows(part: Part, root: Path) -> Iterator[Row]:
    """One row for each finished run and benchmark, after one for the untrained model. The search's runs come last."""
    for folder in [*(root / arm / f"seed{s}" for arm in part.arms for s in part.seeds), *sorted(root.glob("search/*"))]:
        if not (folder / "summary.json").is_file():
            continue
        log, config = read_log(folder / "metrics.jsonl"), read_json(folder / "config.json")
        search = folder.parent.name == "search"
        arm = f"search/{folder.name.partition('-')[0]}" if search else folder.parent.name
        paired = root / "grpo" / folder.name  # GRPO's run of the same seed
        grpo = read_log(paired / "metrics.jsonl") if (paired / "summary.json").is_file() else []
        for key in (key for key in log[-1] if key.endswith("/pass@1")):
            name = key.split("/")[1]
            row = {"part": part.name, "arm": arm, "seed": config["seed"], "set": name}
            if arm == "grpo":
                yield row | {"arm": "untrained"} | {score: log[0][f"eval/{name}/{score}"] for score in _SCORES}
            row |= {"lr": config["lr"]} | {score: log[-1][f"eval/{name}/{score}"] for score in _SCORES}
            points = [(r["step"], r[key]) for r in log if key in r and r["step"]]
            if len(points) > 1 and len(ends := _values(grpo, key)) > 1:  # GRPO's run has the score before training
                row["steps_to_half"] = _steps_to((ends[0] + ends[-1]) / 2, [(0, ends[0]), *points])
            yield row | ({} if search else _training(log))


def json_lines(rows: Sequence[Row]) -> str:
    rounded = ({key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in row.items()} for row in rows)
    return "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rounded)


def _by_seed(rows: Sequence[Row], key: str) -> dict[str, dict[int, float]]:
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        if row.get(key) is not None:
            values[row["arm"]][row["seed"]] = row[key]
    return values


def table(rows: Sequence[Row]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    return "".join("| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def _score_tables(rows: Sequence[Row]) -> Iterator[str]:
    first, finished, cut, length = (_by_seed(rows, score) for score in _SCORES)
    rates = {row["arm"]: row.get("lr", "") for row in rows}
    lines = []
    for arm in first:
        line = {"arm": arm, "lr": rates[arm], "seeds": len(first[arm]), "pass@1": _cell([*first[arm].values()])}
        line["difference"] = line["from"] = ""
        if arm != "grpo":
            line["difference"] = _cell(_paired(first, {arm: 1, baseline(arm): -1}), form="+.1f")
            line["from"] = baseline(arm)
        line["right if finished"] = _cell([*finished[arm].values()])
        line["cut, %"], line["length"] = f"{100 * fmean(cut[arm].values()):.1f}", f"{fmean(length[arm].values()):.1f}"
        lines.append(line)
    yield table(lines)
    differences = {name: values for name, weights in CONTRASTS.items() if (values := _paired(first, weights))}
    yield table([{"contrast": name, "pass@1": _cell(values, form="+.1f")} for name, values in differences.items()])


def _training_table(rows: Sequence[Row]) -> str:
    steps = _by_seed(rows, "steps_to_half")
    never = {row["arm"] for row in rows if row.get("steps_to_half") is None}  # a mean of the other seeds would flatter
    for row in rows:
        if not never & {row["arm"], "grpo"} and row["arm"] != "grpo":
            row["steps_change"] = row["steps_to_half"] / steps["grpo"][row["seed"]] - 1
    columns = {
        "steps to half of GRPO's gain, change in %": ("steps_change", 100, "+.0f"),
        "steps not finite, %": ("skipped", 100, ".0f"),
        "wrong tokens clipped, %": ("clip/wrong", 100, ".0f"),
        "Cov, first quarter": ("cov_early", 1, ".4f"),
        "Cov, last quarter": ("cov_late", 1, ".4f"),
        "signs flipped, %": ("rcc/flipped", 100, ".1f"),
        "variance, change in %": ("variance_change", 100, "+.1f"),
        "relative variance, change in %": ("variance_relative_change", 100, "+.1f"),
    }
    return table(
        [
            {"arm": arm}
            | {title: _cell([*_by_seed(rows, c[0])[arm].values()], c[1], c[2]) for title, c in columns.items()}
            for arm in dict.fromkeys(row["arm"] for row in rows if row["arm"] != "untrained")
        ]
    )


def tables(rows: Sequence[Row]) -> str:
    """Markdown. Each ± is the half-width of a 95% Student interval over seeds, and differences are paired by seed."""
    search: dict[str, Row] = defaultdict(dict)
    sets: dict[str, list[Row]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["lr"] if row["arm"].startswith("search/") else 0):
        if row["arm"].startswith("search/"):
            search[row["arm"]] |= {"validation pass@1": row["arm"], f"lr {row['lr']}": f"{100 * row['pass@1']:.1f}"}
        else:
            sets[row["set"]].append(dict(row))
    parts = []
    for name, part in sets.items():
        parts += [f"## {part[0]['part']}: {name}\n", *_score_tables(part), _training_table(part)]
    return "\n".join(filter(None, [*parts, table([*search.values()])]))


def draw(part: Part, root: Path, rows: Sequence[Row]) -> None:
    """Each arm's difference from its baseline on the first benchmark, and the course of RCC's two quantities."""
    first = _by_seed([row for row in rows if row["set"] == rows[0]["set"]], "pass@1")
    pairs = {arm: _paired(first, {arm: 100, baseline(arm): -100}) for arm in part.arms if arm != "grpo"}
    labelled = {f"{arm} − {baseline(arm)}": (values, *interval(values)) for arm, values in pairs.items() if values}
    plots.differences(labelled, f"{part.name}: held-out pass@1, points", root / "differences.png")

    logs = {arm: [read_log(root / arm / f"seed{s}/metrics.jsonl") for s in first[arm]] for arm in ("rcc", "both")}
    for row in (row for runs in logs.values() for log in runs for row in log if row.get("variance/mean")):
        row["variance"] = row["variance/rcc"] / row["variance/mean"]
    titles = {"rcc/cov": "Cov(R, δ)", "variance": "gradient variance, RCC / mean"}
    courses = {title: {arm: curve(runs, key) for arm, runs in logs.items()} for key, title in titles.items()}
    plots.courses(courses, root / "rcc.png")
