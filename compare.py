"""Train several arms over several seeds, and report which is better.

    python compare.py --arms="grpo: --bicc=false --rcc=false; both:" --seeds=0,1,2
    python compare.py --runs=out/a,out/b     only report on runs that exist
    python compare.py --runs=out/a           one run's dashboard

A seed gives every arm the same problems and random numbers, so differences are paired. Repeating a command resumes.
"""

import glob
import json
import re
import shlex
import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import configurator
from configurator import InputError
from harness import plots
from harness.files import read_log, write_json
from harness.intervals import format_interval, interval, paired
from harness.launch import checked_settings, train_all
from harness.plots import drawn_by_us
from harness.settings import LOGGING, RECORDS, SCHEDULE, SPEED_ONLY, with_defaults

arms: str = "grpo: --bicc=false --rcc=false; bicc: --rcc=false; rcc: --bicc=false; both:"  # name: flags; name: flags
common: str = ""  # presets and flags of train.py for every arm
seeds: str = "0,1,2,3,4"  # comma-separated
ranks: int = 1  # processes of each run
jobs: int = 1  # runs side by side, which share the CPU's cores and print to their own output.txt
runs: str = ""  # comma-separated run folders or patterns: report on these, and train nothing
baseline: str = ""  # the arm that the others are paired with; by default the first given, or else the plainest
metric: str = ""  # a name in metrics.jsonl; by default every evaluation's pass@1, or else the reward
out_dir: str = "out/compare"  # the runs as <arm>/seed<n>, results.json and the plots

_Log = list[dict[str, float]]  # the lines of a metrics.jsonl
_Logs = dict[str, dict[int, _Log]]  # by arm, and then by seed
_UNMARKED_DASHBOARD = (1728, 816)  # the pixels of a dashboard from before plots carried our mark

_NO_EFFECT = (*SPEED_ONLY, *LOGGING, "change_lr", "max_steps")  # a longer run takes the same first steps
# These keys of config.json are not settings that tell arms apart, and nor is any whose value is a list or a dict.
_IGNORED = (*RECORDS, "own_head", "seed", "out_dir")


def _parse_arms() -> dict[str, list[str]]:
    """Every arm's arguments, checked against train.py's settings before any run starts."""
    parsed: dict[str, list[str]] = {}
    for arm in filter(str.strip, re.split(r"[;\n]", arms)):
        name, colon, flags = map(str.strip, arm.partition(":"))
        if not colon or not re.fullmatch(r"\w[\w.+=-]*", name) or name in parsed:
            raise InputError(f"--arms must be `name: flags; name: flags` with distinct plain names, not {arm!r}")
        try:
            parsed[name] = shlex.split(common) + shlex.split(flags)
            checked_settings(parsed[name])
        except ValueError as error:
            raise InputError(f"arm {name}: {error}") from None
    if not parsed:
        raise InputError("--arms names no arm")
    return parsed


def _train_all() -> list[Path]:
    """Returns the folders to report on, which include the seeds that earlier commands finished."""
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", seeds):
        raise InputError(f"--seeds must be whole numbers with commas between, not {seeds!r}")
    flags_by_arm = _parse_arms()
    planned = {}
    for seed in map(int, seeds.split(",")):  # seeds first, so a comparison that stops early still has whole pairs
        for name, flags in flags_by_arm.items():
            planned[Path(out_dir, name, f"seed{seed}")] = [*flags, f"--seed={seed}"]
    list(train_all(planned, ranks, jobs))

    folders = list(planned)
    for name in flags_by_arm:
        for summary in sorted(Path(out_dir, name).glob("seed*/summary.json")):
            if summary.parent not in planned:
                folders.append(summary.parent)
    return folders


def _find_runs() -> list[Path]:
    folders = []
    for pattern in map(str.strip, runs.split(",")):
        matches = [pattern] if Path(pattern).is_dir() else sorted(glob.glob(pattern))
        found = []
        for match in matches:
            found += _runs_in(Path(match))
        if not found:
            raise InputError(f"--runs: {pattern} is not a run folder with a metrics.jsonl, or a folder of arms")
        folders += _baseline_first(found, _own_results(Path(pattern)))
    return folders


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, or the seeds of an arm, or those of all arms."""
    for below in ("", "seed*/", "*/seed*/"):
        if logs := sorted(folder.glob(f"{below}metrics.jsonl")):
            return [log.parent for log in logs]
    return []


def _baseline_first(folders: list[Path], earlier_results: dict[str, Any]) -> list[Path]:
    """The order of an earlier report holds. After that, arms with less of BiCC and RCC come first."""
    earlier_arms = []
    for result in earlier_results.values():
        earlier_arms += result["by_arm_and_seed"]

    def position(folder: Path) -> tuple[int, int]:
        arm = folder.parent.name
        settings = StoredRun.read(folder).settings
        in_report = earlier_arms.index(arm) if arm in earlier_arms else len(earlier_arms)
        return in_report, settings.get("bicc", 0) + settings.get("rcc", 0)

    return sorted(folders, key=position)


def _own_results(folder: Path) -> dict[str, Any]:
    """The folder's results.json, if this script wrote it."""
    with suppress(OSError, ValueError, AttributeError):
        results = json.loads((folder / "results.json").read_bytes())
        if all(result.keys() == {"step", "by_arm_and_seed"} for result in results.values()):
            return results
    return {}


def _plot_path(key: str) -> Path:
    return Path(out_dir, re.sub(r"[^\w@-]+", "_", key) + ".png")


def _is_unmarked_dashboard(path: Path) -> bool:
    """A PNG's header ends its first 24 bytes with the width and the height."""
    return path.name == "dashboard.png" and path.read_bytes()[:24].endswith(struct.pack(">II", *_UNMARKED_DASHBOARD))


def _require_ours(paths: Iterable[Path]) -> None:
    """Refuse to replace a file that this script did not write. An older plot has no mark, but results.json lists it."""
    listed = []
    if results := _own_results(Path(out_dir)):
        listed = [Path(out_dir, "results.json"), *map(_plot_path, results)]
    for path in paths:
        if path.exists() and not (path in listed or drawn_by_us(path) or _is_unmarked_dashboard(path)):
            raise InputError(f"compare.py did not write {path}; move it away, or choose another --out_dir")


def _read_logs(folders: list[Path]) -> _Logs:
    """The baseline comes first. This also prints the settings that tell the arms apart."""
    stored = [StoredRun.read(folder) for folder in dict.fromkeys(map(Path.resolve, folders))]
    runs_by_arm = group_into_arms(stored)
    if between_arms := differing_settings([seed_runs[0] for seed_runs in runs_by_arm.values()]):
        print("\nthe settings that differ")
        for arm, seed_runs in runs_by_arm.items():
            print(f"  {arm}: {seed_runs[0].flags(between_arms)}")

    logs = {}
    for arm, seed_runs in runs_by_arm.items():
        if within_arm := differing_settings(seed_runs):
            print(f"note: the seeds of {arm} are pooled, though they differ in {', '.join(within_arm)}")
        logs[arm] = {run.seed: read_log(run.folder / "metrics.jsonl") for run in seed_runs}
    if not baseline:
        return logs
    if baseline not in logs:
        raise InputError(f"--baseline must be one of the arms {', '.join(logs)}, not {baseline!r}")
    return {baseline: logs[baseline]} | logs


def _series(rows: _Log, key: str) -> dict[float, tuple[float, float]]:
    """For each step that logged the key: the minutes of training so far, and the value."""
    minutes = 0.0
    series = {}
    for row in rows:
        minutes += row.get("time/step", 0) / 60
        if row.get(key) is not None:
            series[row["step"]] = minutes, row[key]
    return series


def curve(logs: Iterable[list[dict[str, float]]], key: str) -> list[plots.Point]:
    """The mean and its interval over these runs, at each step that all of them have logged."""
    series = [_series(rows, key) for rows in logs]
    points = []
    for step in sorted(set.intersection(*map(set, series))):
        minutes, values = zip(*[run[step] for run in series], strict=True)
        mean, half_width = interval(values)
        points.append((step, fmean(minutes), mean, half_width))
    return points


def _report(logs: _Logs, key: str) -> dict[str, object]:
    """Print one metric's table, draw its plot, and return its entry in results.json."""
    curves = {arm: curve(by_seed.values(), key) for arm, by_seed in logs.items()}
    steps_of_each_arm = []
    for points in curves.values():
        steps_of_each_arm.append({step for step, *_ in points})
    shared_steps = set.intersection(*steps_of_each_arm)
    if not shared_steps:
        raise InputError(f"there is no step at which every run has logged {key}; choose another --metric")

    last_step = max(shared_steps)
    final: dict[str, dict[int, float]] = {arm: {} for arm in logs}
    for arm, by_seed in logs.items():
        curves[arm] = [point for point in curves[arm] if point[0] in shared_steps]
        for seed, rows in by_seed.items():
            _, final[arm][seed] = _series(rows, key)[last_step]

    print(f"\n{key} at step {last_step}")
    _print_table(final)
    plots.curves(curves, key, _plot_path(key))
    return {"step": last_step, "by_arm_and_seed": final}


def _print_table(final: dict[str, dict[int, float]]) -> None:
    first = next(iter(final))
    width = max(map(len, [*final, "arm"]))
    print(f"{'arm':{width}}  seeds  {'mean ± 95%':18} paired difference from {first}")
    for arm, by_seed in final.items():
        mean = format_interval(list(by_seed.values()), scale=1, form=".4f")
        difference = ""
        if arm != first:
            difference = format_interval(paired(final, {arm: 1, first: -1}), scale=1, form="+.4f")
        print(f"{arm:{width}}  {len(by_seed):5}  {mean:18} {difference}")


def _first_log(logs: _Logs) -> _Log:
    by_seed = next(iter(logs.values()))
    return next(iter(by_seed.values()))


def _report_on_one_run(logs: _Logs) -> None:
    dashboard = Path(out_dir, "dashboard.png")
    _require_ours([dashboard, _plot_path(metric)] if metric else [dashboard])
    plots.dashboard(_first_log(logs), dashboard)
    if metric:
        _report(logs, metric)


def _report_on_arms(logs: _Logs) -> None:
    logged = set().union(*_first_log(logs))
    scores = sorted(key for key in logged if key.endswith("/pass@1"))
    keys = scores or ["reward"]
    if metric:
        keys = [metric]
    _require_ours([Path(out_dir, "results.json"), *map(_plot_path, keys)])
    results = _own_results(Path(out_dir))
    for key in keys:
        results[key] = _report(logs, key)
    write_json(Path(out_dir, "results.json"), results)


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    seed: int
    settings: dict[str, Any]  # all but the seed and out_dir

    @classmethod
    def read(cls, folder: Path) -> "StoredRun":
        config = with_defaults(json.loads((folder / "config.json").read_bytes()))
        settings = {}
        for name, value in config.items():
            if name not in _IGNORED and not isinstance(value, list | dict):
                settings[name] = value
        # Two runs that end with the same learning rate may have come to it in different ways.
        settings["changes"] = [change for change in config.get("changes", []) if change["setting"] in SCHEDULE]
        return cls(folder, config["seed"], settings)

    @property
    def arm_folder(self) -> Path | None:
        """The parent of a folder such as grpo/seed0."""
        return self.folder.parent if re.fullmatch(r"seed\d+", self.folder.name) else None

    def flags(self, names: Iterable[str]) -> str:
        return " ".join(f"--{name}={self.settings[name]}" for name in names)


def differing_settings(runs: Collection[StoredRun]) -> list[str]:
    """Among those that all the runs have stored, since older runs lack some."""
    shared = set.intersection(*[set(run.settings) for run in runs])
    differing = []
    for name in sorted(shared):
        values = {repr(run.settings[name]) for run in runs}
        if len(values) > 1:
            differing.append(name)
    return differing


def group_into_arms(runs: Collection[StoredRun]) -> dict[str, list[StoredRun]]:
    """An arm's runs differ only in the seed, and in settings of speed, memory and logging."""
    differing = differing_settings(runs)
    groups = []
    for group in _split_by(runs, [name for name in differing if name not in _NO_EFFECT]):
        if _repeats_a_seed(group):  # then the speed settings are what is being compared
            groups += _split_by(group, differing)
        else:
            groups.append(group)

    arms: dict[str, list[StoredRun]] = {}
    for group in groups:
        name = (group[0].arm_folder or group[0].folder).name
        if name in arms:
            name = str(group[0].folder)
        arms[name] = []
        for run in group:
            if _repeats_a_seed([*arms[name], run]):
                arms[str(run.folder)] = [run]
            else:
                arms[name].append(run)
    return arms


def _split_by(runs: Iterable[StoredRun], names: list[str]) -> list[list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.arm_folder, run.flags(names)].append(run)
    return list(groups.values())


def _repeats_a_seed(runs: list[StoredRun]) -> bool:
    return len({run.seed for run in runs}) < len(runs)


def main(argv: Sequence[str] | None = None) -> None:
    with (
        configurator.short_errors(InputError, OSError),
        configurator.applied(globals(), configurator.parse(globals(), argv)) as settings,
    ):
        configurator.require(settings, "ranks jobs", lambda x: x > 0, "above 0")
        plots.require_matplotlib()
        if runs:
            folders = _find_runs()
        else:
            _require_ours([Path(out_dir, "results.json")])
            folders = _train_all()
        logs = _read_logs(folders)
        Path(out_dir).mkdir(parents=True, exist_ok=True)
        if len(folders) == 1:
            _report_on_one_run(logs)
        else:
            _report_on_arms(logs)
        print(f"\nwritten to {out_dir}")


if __name__ == "__main__":
    main()
