"""Train several arms over several seeds, and report which is better.

    python compare.py --arms="grpo: --bicc=false --rcc=false; both:" --seeds=0,1,2
    python compare.py --runs=out/a,out/b     only report on runs that exist
    python compare.py --runs=out/a           one run's dashboard
    python compare.py --evals=a.json,b.json  two saved evaluations, problem by problem
    python compare.py --evals=out/a          the same for a run's first and last evaluation

A seed gives every arm the same problems and random numbers, so differences are paired. Repeating a command resumes.
"""

import glob
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import configurator
import train
from configurator import InputError
from engine.ranks import cores_each
from harness import plots
from harness.code import changed_files
from harness.differences import compare_evaluations, first_and_last, format_interval, interval, paired
from harness.evaluation import aligned
from harness.files import read_log, read_object, write_json
from harness.settings import LOGGING, SCHEDULE, SPEED_ONLY
from harness.signals import stop_requests
from harness.upgrade import read_config

arms: str = "grpo: --bicc=false --rcc=false; bicc: --rcc=false; rcc: --bicc=false; both:"  # name: flags; name: flags
common: str = ""  # presets and flags of train.py for every arm
seeds: str = "0,1,2,3,4"  # comma-separated
ranks: int = 1  # processes of each run
jobs: int = 1  # runs side by side, which share the CPU's cores and print to their own output.txt
runs: str = ""  # comma-separated run folders or patterns: report on these, and train nothing
evals: str = ""  # two files of eval.py, or one or two run folders: compare these problem by problem, and train nothing
baseline: str = ""  # the arm that the others are paired with; by default the first given, or else the plainest
metric: str = ""  # a name in metrics.jsonl; by default every evaluation's pass@1, or else the reward
out_dir: str = "out/compare"  # the runs as <arm>/seed<n>, results.json and the plots

_NO_EFFECT = (*SPEED_ONLY, *LOGGING, "change_lr", "change_code", "max_steps")  # a longer run takes the same first steps
# A run's own book-keeping in config.json, beside each entry whose value is a list or a dict.
_RECORDS = ("format", "version", "run_id", "working_dir", "code_copy", "scoring_code", "reward_crc32", "own_head")
_TRAIN = Path(__file__).parent / "train.py"
_POLL_SECONDS = 0.1


class StoredRun:
    def __init__(self, folder: Path) -> None:
        stored = read_config(folder)
        if not stored:
            raise InputError(f"{folder} has no config.json of a run")
        self.folder = folder
        self.arm_folder = folder.parent if re.fullmatch(r"seed\d+", folder.name) else None  # as grpo, of grpo/seed0
        self.seed = stored["seed"]
        self.log = read_log(folder / "metrics.jsonl")

        self.config = {}  # the entries that can tell arms apart
        for name, value in stored.items():
            if name not in (*_RECORDS, "seed", "out_dir") and not isinstance(value, list | dict):
                self.config[name] = value
        # Two runs that end with the same learning rate, or the same code, may have come to it in different ways.
        changes = stored["changes"]
        self.config["changes"] = [change for change in changes if change["setting"] in SCHEDULE]
        self.code_changes = [change for change in changes if change["setting"] == "code"]

        self.version = stored["version"]
        self.code = stored["code"]  # each file's checksum

    def flags(self, names: Iterable[str]) -> str:
        return " ".join(f"--{name}={self.config[name]}" for name in names)


Arms = dict[str, list[StoredRun]]


# The runs to report on


def _parse_arms() -> dict[str, str]:
    parsed: dict[str, str] = {}
    for arm in filter(str.strip, re.split(r"[;\n]", arms)):
        name, colon, flags = map(str.strip, arm.partition(":"))
        if not colon or not re.fullmatch(r"\w[\w.+=-]*", name) or name in parsed:
            raise InputError(f"--arms must be `name: flags; name: flags` with distinct plain names, not {arm!r}")
        parsed[name] = f"{common} {flags}"
    if not parsed:
        raise InputError("--arms names no arm")
    return parsed


def plan_runs(root: Path, flags_by_arm: dict[str, str], seeds: Iterable[int]) -> dict[Path, list[str]]:
    """Each run's folder and arguments. The arms are checked against train.py's settings before any run starts."""
    words = {}
    for name, flags in flags_by_arm.items():
        try:
            words[name] = shlex.split(flags)
            train.settings_from(words[name])
        except ValueError as error:
            raise InputError(f"arm {name}: {error}") from None
    # The seeds are the outer loop, so a comparison that stops early still has whole pairs.
    return {root / name / f"seed{seed}": [*words[name], f"--seed={seed}"] for seed in seeds for name in words}


def _train_arms() -> list[StoredRun]:
    """Returns the runs to report on, which include the seeds that earlier commands finished."""
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", seeds):
        raise InputError(f"--seeds must be whole numbers with commas between, not {seeds!r}")
    flags_by_arm = _parse_arms()
    planned = plan_runs(Path(out_dir), flags_by_arm, map(int, seeds.split(",")))
    _require_ours([Path(out_dir, "results.json")])
    list(train_all(planned, ranks, jobs))
    return [run for name in flags_by_arm for run in runs_in(Path(out_dir, name), finished=True)]


def _find_runs(pattern: str) -> list[StoredRun]:
    """The runs in a folder or a glob. The arms of an earlier report come first, then those with less BiCC and RCC."""
    matches = [pattern] if Path(pattern).is_dir() else sorted(glob.glob(pattern))
    found = [run for match in matches for run in runs_in(Path(match), finished=False)]
    if not found:
        raise InputError(f"--runs: {pattern} is not a run folder with a metrics.jsonl, or a folder of arms")
    earlier = [arm for result in _own_results(Path(pattern)).values() for arm in result["by_arm_and_seed"]]

    def position(run: StoredRun) -> tuple[int, int]:
        arm = run.folder.parent.name
        in_report = earlier.index(arm) if arm in earlier else len(earlier)
        return in_report, run.config["bicc"] + run.config["rcc"]

    return sorted(found, key=position)


def runs_in(folder: Path, finished: bool) -> list[StoredRun]:
    """The folder itself, or the seeds of an arm, or those of all arms. Only a finished run has a summary."""
    for below in ("", "seed*/", "*/seed*/"):
        if files := sorted(folder.glob(below + ("summary.json" if finished else "metrics.jsonl"))):
            return [StoredRun(file.parent.resolve()) for file in files]
    return []


# Training them, as subprocesses


def launcher(ranks: int) -> list[str]:
    """The start of a command that runs a script on this many ranks."""
    if ranks > 1:
        return [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
    return [sys.executable]


def _start(folder: Path, flags: Sequence[str], ranks: int, jobs: int) -> subprocess.Popen[bytes]:
    """Flags that begin with -m and a module run that in place of train.py."""
    command = launcher(ranks)
    if "-m" not in flags[:1]:
        # Running the package's train.py as a file would put its folder on sys.path, where it hides a user's modules.
        command += ["-m", "bicc_rcc", "train"] if __name__.startswith("bicc_rcc.") else [str(_TRAIN)]
    command += [*flags, f"--out_dir={folder}"]
    print(f"== {folder}", flush=True)
    if jobs == 1:
        # After a signal, torchrun waits 30 s, which is less than a step. It has a flag for this only from torch 2.12.
        env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600", **os.environ}
        # torchrun takes every further signal as a demand to hurry, so it must get ours and not the terminal's too.
        return subprocess.Popen(command, env=env, start_new_session=ranks > 1)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("a") as log:
        env = os.environ | {"OMP_NUM_THREADS": str(cores_each(jobs))}
        return subprocess.Popen(command, stdout=log, stderr=log, env=env)


def train_all(runs: Mapping[Path, Sequence[str]], ranks: int = 1, jobs: int = 1) -> Iterator[Path]:
    """Train into each folder with its flags, and yield it once done. After a failure, no further run starts."""
    if jobs > 1 and ranks > 1:
        raise InputError("--jobs and --ranks each divide the machine, so only one of them can be above 1")
    waiting = list(runs)
    running: dict[Path, subprocess.Popen[bytes]] = {}
    failures = []
    with stop_requests(patient=True) as signals:
        try:
            while (running or waiting) and not signals:
                if waiting and len(running) < jobs:
                    folder = waiting.pop(0)
                    running[folder] = _start(folder, runs[folder], ranks, jobs)
                time.sleep(_POLL_SECONDS)
                ended = [folder for folder, child in running.items() if child.poll() is not None]
                for folder in ended:
                    exit_code = running.pop(folder).returncode
                    if exit_code == 0:
                        yield folder
                    else:
                        where = f"in {folder / 'output.txt'}" if jobs > 1 else "above"
                        failures.append(f"{folder} ended with exit code {exit_code}; its output is {where}")
                        waiting.clear()
        finally:
            for child in running.values():
                child.terminate()  # it ends its step and saves
            for child in running.values():
                while child.poll() is None:
                    if signals.count(signal.SIGINT) > 1:  # a second Ctrl-C stops at once
                        child.kill()
                    time.sleep(_POLL_SECONDS)
    if signals:
        raise InputError("stopped by a signal; repeating the command resumes")
    if failures:
        raise InputError(failures[0])


# Which of them are seeds of one arm


def group_into_arms(stored: Iterable[StoredRun]) -> Arms:
    """An arm's runs have the same code, and differ only in the seed and in settings of speed, memory and logging."""
    distinct = list({run.folder.resolve(): run for run in stored}.values())
    differing = differing_settings(distinct)
    groups = []
    for group in _split_by(distinct, [name for name in differing if name not in _NO_EFFECT]):
        if _repeats_a_seed(group):  # then the speed settings are what is being compared
            groups += _split_by(group, differing)
        else:
            groups.append(group)

    by_arm: Arms = {}
    for group in groups:
        name = (group[0].arm_folder or group[0].folder).name
        if name in by_arm:
            name = str(group[0].folder)
        by_arm[name] = []
        for run in group:
            if _repeats_a_seed([*by_arm[name], run]):
                by_arm[str(run.folder)] = [run]
            else:
                by_arm[name].append(run)
    return by_arm


def differing_settings(stored: Collection[StoredRun]) -> list[str]:
    """Among those that all the runs have, since a fork may add one."""
    shared = set.intersection(*[set(run.config) for run in stored])
    return [name for name in sorted(shared) if len({repr(run.config[name]) for run in stored}) > 1]


def _split_by(stored: Iterable[StoredRun], names: list[str]) -> list[list[StoredRun]]:
    groups = defaultdict(list)
    for run in stored:
        code = tuple(sorted(run.code.values()))  # a file that only has another name is the same code
        earlier_code = tuple((change["after_step"], change["from"]) for change in run.code_changes)
        groups[run.arm_folder, run.flags(names), code, earlier_code].append(run)
    return list(groups.values())


def _repeats_a_seed(stored: list[StoredRun]) -> bool:
    return len({run.seed for run in stored}) < len(stored)


def what_differs(by_arm: Arms) -> Iterator[str]:
    """Lines that name the settings and the code in which the arms differ. The first arm is the baseline."""
    one_of_each = {arm: stored[0] for arm, stored in by_arm.items()}
    if differing := differing_settings(one_of_each.values()):
        yield "the settings that differ"
        for arm, run in one_of_each.items():
            yield f"  {arm}: {run.flags(differing)}"

    first, first_run = next(iter(one_of_each.items()))
    for arm, run in one_of_each.items():
        if run.version != first_run.version:
            yield f"{arm} ran under another version of bicc-rcc than {first}"
        elif files := changed_files(first_run.code, run.code):
            yield f"{arm} has other code than {first}, in {', '.join(files)}"
        for change in run.code_changes:
            yield f"{arm} changed its code after step {change['after_step']}, in {', '.join(change['files'])}"
        if within_arm := differing_settings(by_arm[arm]):
            yield f"note: the seeds of {arm} are pooled, though they differ in {', '.join(within_arm)}"


# The report


def _report(stored: list[StoredRun]) -> None:
    by_arm = group_into_arms(stored)
    if baseline:
        if baseline not in by_arm:
            raise InputError(f"--baseline must be one of the arms {', '.join(by_arm)}, not {baseline!r}")
        by_arm = {baseline: by_arm[baseline]} | by_arm
    print("", *what_differs(by_arm), sep="\n")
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
            functions = {row.get(f"eval/{score[1]}/grader", "?") for row in rows}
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
    """Refuse to replace a file, unless results.json lists it or it has the mark of our plots."""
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
            configurator.require(settings, "evals", lambda x: x.count(",") <= 1, "a run's folder, or two paths")
            paths = [Path(name.strip()) for name in evals.split(",")]
            first, second = paths if len(paths) == 2 else first_and_last(paths[0])
            compare_evaluations(first, second, Path(out_dir, "gained_and_lost.html"), print)
        else:
            plots.require_matplotlib()
            if runs:
                _report([run for pattern in runs.split(",") for run in _find_runs(pattern.strip())])
            else:
                _report(_train_arms())


if __name__ == "__main__":
    main()
