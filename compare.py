"""Train several arms over several seeds, and report which is better.

    python compare.py --arms="grpo: --bicc=false --rcc=false; both:" --seeds=0,1,2
    python compare.py --runs=out/a,out/b     only report on runs that exist
    python compare.py --runs=out/a           one run's dashboard
    python compare.py --evals=a.json,b.json  two saved evaluations, problem by problem

A seed gives every arm the same problems and random numbers, so differences are paired. Repeating a command resumes.
"""

import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import configurator
import train
from configurator import InputError, Settings
from harness import plots
from harness.arms import Arms, StoredRun, find_runs, group_into_arms, report_what_differs
from harness.differences import compare_evaluations
from harness.evaluation import aligned, grader_of
from harness.files import read_object, write_json
from harness.intervals import format_interval, interval, paired
from harness.launch import train_all

arms: str = "grpo: --bicc=false --rcc=false; bicc: --rcc=false; rcc: --bicc=false; both:"  # name: flags; name: flags
common: str = ""  # presets and flags of train.py for every arm
seeds: str = "0,1,2,3,4"  # comma-separated
ranks: int = 1  # processes of each run
jobs: int = 1  # runs side by side, which share the CPU's cores and print to their own output.txt
runs: str = ""  # comma-separated run folders or patterns: report on these, and train nothing
evals: str = ""  # two files of eval.py, or two run folders: compare these problem by problem, and train nothing
baseline: str = ""  # the arm that the others are paired with; by default the first given, or else the plainest
metric: str = ""  # a name in metrics.jsonl; by default every evaluation's pass@1, or else the reward
out_dir: str = "out/compare"  # the runs as <arm>/seed<n>, results.json and the plots


def _parse_arms() -> dict[str, list[str]]:
    """Every arm's arguments, checked against train.py's settings before any run starts."""
    parsed: dict[str, list[str]] = {}
    for arm in filter(str.strip, re.split(r"[;\n]", arms)):
        name, colon, flags = map(str.strip, arm.partition(":"))
        if not colon or not re.fullmatch(r"\w[\w.+=-]*", name) or name in parsed:
            raise InputError(f"--arms must be `name: flags; name: flags` with distinct plain names, not {arm!r}")
        try:
            parsed[name] = shlex.split(common) + shlex.split(flags)
            train.settings_from(parsed[name])
        except ValueError as error:
            raise InputError(f"arm {name}: {error}") from None
    if not parsed:
        raise InputError("--arms names no arm")
    return parsed


def _train_arms() -> list[StoredRun]:
    """Returns the runs to report on, which include the seeds that earlier commands finished."""
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", seeds):
        raise InputError(f"--seeds must be whole numbers with commas between, not {seeds!r}")
    flags_by_arm = _parse_arms()
    _require_ours([Path(out_dir, "results.json")])
    planned = {}
    for seed in map(int, seeds.split(",")):  # seeds first, so a comparison that stops early still has whole pairs
        for name, flags in flags_by_arm.items():
            planned[Path(out_dir, name, f"seed{seed}")] = [*flags, f"--seed={seed}"]
    list(train_all(planned, ranks, jobs))

    folders = list(planned)
    for name in flags_by_arm:
        folders += [summary.parent for summary in sorted(Path(out_dir, name).glob("seed*/summary.json"))]
    return [StoredRun(folder) for folder in dict.fromkeys(folders)]


def _existing_runs() -> list[StoredRun]:
    found = []
    for pattern in map(str.strip, runs.split(",")):
        earlier_arms = [arm for result in _own_results(Path(pattern)).values() for arm in result["by_arm_and_seed"]]
        found += find_runs(pattern, earlier_arms)
    return found


def _report(stored: list[StoredRun]) -> None:
    by_arm = group_into_arms(stored)
    if baseline:
        if baseline not in by_arm:
            raise InputError(f"--baseline must be one of the arms {', '.join(by_arm)}, not {baseline!r}")
        by_arm = {baseline: by_arm[baseline]} | by_arm
    report_what_differs(by_arm, print)
    Path(out_dir).mkdir(parents=True, exist_ok=True)

    first_log = next(iter(by_arm.values()))[0].log
    if len(stored) == 1:
        dashboard = Path(out_dir, "dashboard.png")
        _require_ours([dashboard, _plot_path(metric)])
        plots.draw_curves(first_log, dashboard)
        if metric:
            _report_metric(by_arm, metric)
    else:
        scores = sorted(key for key in set().union(*first_log) if key.endswith("/pass@1"))
        keys = [metric] if metric else scores or ["reward"]
        _require_ours([Path(out_dir, "results.json"), *map(_plot_path, keys)])
        results = _own_results(Path(out_dir)) | {key: _report_metric(by_arm, key) for key in keys}
        write_json(Path(out_dir, "results.json"), results)
    print(f"\nwritten to {out_dir}")


def _report_metric(by_arm: Arms, key: str) -> dict[str, object]:
    """Print one metric's table, draw its plot, and return its entry in results.json."""
    curves = {arm: curve([run.log for run in seed_runs], key) for arm, seed_runs in by_arm.items()}
    shared_steps = set.intersection(*[{step for step, *_ in points} for points in curves.values()])
    if not shared_steps:
        raise InputError(f"there is no step at which every run has logged a number as {key}; choose another --metric")
    for arm, points in curves.items():
        curves[arm] = [point for point in points if point[0] in shared_steps]
    plots.curves(curves, key, _plot_path(key))

    last_step = max(shared_steps)
    final = {}
    graders = {}
    for arm, seed_runs in by_arm.items():
        rows = [next(row for row in run.log if row["step"] == last_step and key in row) for run in seed_runs]
        final[arm] = {run.seed: row[key] for run, row in zip(seed_runs, rows, strict=True)}
        if score := re.fullmatch(r"eval/(.+)/.+", key):
            functions = {grader_of(row, score[1], Settings(**seed_runs[0].config)) for row in rows}
            graders[arm] = ", ".join(sorted(functions))

    first = next(iter(final))
    table = []
    for arm, by_seed in final.items():
        mean = format_interval(list(by_seed.values()), scale=1, form=".4f")
        differences = paired(final, {arm: 1, first: -1}) if arm != first else []
        cells = {"arm": arm, "seeds": len(by_seed), "mean ± 95%": mean}
        cells[f"paired difference from {first}"] = format_interval(differences, scale=1, form="+.4f")
        table.append(cells | {"graded by": graders[arm]} if graders else cells)
    print(f"\n{key} at step {last_step}\n{aligned(table)}")
    return {"step": last_step, "by_arm_and_seed": final, "grader_by_arm": graders}


def curve(logs: Iterable[list[dict[str, Any]]], key: str) -> list[plots.Point]:
    """The mean and its interval over these runs, at each step that all of them have logged."""
    series = [_series(rows, key) for rows in logs]
    points = []
    for step in sorted(set.intersection(*map(set, series))):
        minutes, values = zip(*[run[step] for run in series], strict=True)
        mean, half_width = interval(values)
        points.append((step, fmean(minutes), mean, half_width))
    return points


def _series(rows: list[dict[str, Any]], key: str) -> dict[float, tuple[float, float]]:
    """For each step that logged the key: the minutes of training so far, and the value."""
    minutes = 0.0
    series = {}
    for row in rows:
        minutes += row.get("time/step", 0) / 60
        if isinstance(row.get(key), int | float):
            series[row["step"]] = minutes, row[key]
    return series


def _own_results(folder: Path) -> dict[str, Any]:
    """The folder's results.json, if this script wrote it."""
    results = read_object(folder / "results.json")
    is_ours = all(isinstance(result, dict) and "by_arm_and_seed" in result for result in results.values())
    return results if is_ours else {}


def _plot_path(key: str) -> Path:
    return Path(out_dir, re.sub(r"[^\w@-]+", "_", key) + ".png")


def _require_ours(paths: Iterable[Path]) -> None:
    """Refuse to replace a file that this script did not write. An older plot has no mark, but results.json lists it."""
    listed = []
    if results := _own_results(Path(out_dir)):
        listed = [Path(out_dir, "results.json"), *map(_plot_path, results)]
    for path in paths:
        if path.exists() and not (path in listed or plots.drawn_by_us(path)):
            raise InputError(f"compare.py did not write {path}; move it away, or choose another --out_dir")


def main(argv: Sequence[str] | None = None) -> None:
    with (
        configurator.short_errors(InputError, OSError),
        configurator.applied(globals(), configurator.parse(globals(), argv)) as settings,
    ):
        configurator.require(settings, "ranks jobs", lambda x: x > 0, "above 0")
        if evals:
            configurator.require(settings, "evals", lambda x: x.count(",") == 1, "two paths with a comma between")
            first, second = (Path(name.strip()) for name in evals.split(","))
            compare_evaluations(first, second, Path(out_dir, "gained_and_lost.html"), print)
        else:
            plots.require_matplotlib()
            _report(_existing_runs() if runs else _train_arms())


if __name__ == "__main__":
    main()
