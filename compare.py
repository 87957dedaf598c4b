"""Train several arms over several seeds, and report which is better.

    python compare.py --arms="grpo: --bicc=false --rcc=false; both:" --seeds=0,1,2
    python compare.py --runs=out/a,out/b     only report on runs that exist
    python compare.py --runs=out/a           one run's dashboard

A seed gives every arm the same problems and random numbers, so differences are paired. Repeating a command resumes.
"""

import glob
import json
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean, stdev

import configurator
import plots
from checkpoint import write_json
from configurator import InputError
from launch import checked_settings, train_all
from runfolder import _IF_ABSENT, read_log

arms: str = "grpo: --bicc=false --rcc=false; bicc: --rcc=false; rcc: --bicc=false; both:"  # name: flags; name: flags
common: str = ""  # presets and flags of train.py for every arm
seeds: str = "0,1,2,3,4"  # comma-separated
ranks: int = 1  # processes of each run
jobs: int = 1  # runs side by side, which share the CPU's cores and print to their own output.txt
runs: str = ""  # comma-separated run folders or patterns: report on these, and train nothing
metric: str = ""  # a name in metrics.jsonl; by default every evaluation's pass@1, or else the reward
out_dir: str = "out/compare"  # the runs as <arm>/seed<n>, results.json and the plots

# Runs of one arm may differ in these. The data has its checksum.
_SAME_ARM = ("seed", "out_dir", "run_id", "source_crc32", "kernels", "own_head", "question_template", "raw_prompts")
_Logs = dict[str, dict[int, list[dict[str, float]]]]  # arm -> seed -> metrics.jsonl


@cache
def _t_quantile(df: int) -> float:
    """The t with P(|T| < t) = 0.95. With t = √df·tan(a), the angle's density is proportional to cos(a)^(df-1)."""
    step = math.pi / 2 / 20000
    mass = 0.95 * math.sqrt(math.pi) / 2 * math.exp(math.lgamma(df / 2) - math.lgamma((df + 1) / 2))
    angle = 0.0
    while (slab := math.cos(angle + step / 2) ** (df - 1) * step) < mass:
        angle, mass = angle + step, mass - slab
    return math.sqrt(df) * math.tan(angle + step * mass / slab)


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% Student interval (NaN for one value)."""
    n = len(values)
    return fmean(values), _t_quantile(n - 1) * stdev(values) / math.sqrt(n) if n > 1 else math.nan


def _cell(values: Sequence[float], scale: float = 100, form: str = ".1f") -> str:
    if not values:
        return ""
    mean, half = interval([scale * value for value in values])
    return f"{mean:{form}}" + ("" if math.isnan(half) else f" ± {half:{form.lstrip('+')}}")


def _paired(values: Mapping[str, Mapping[int, float]], weights: Mapping[str, int]) -> list[float]:
    """The weighted sum of these arms, for each seed that all of them have."""
    seeds = set.intersection(*(set(values.get(arm, ())) for arm in weights))
    return [sum(weight * values[arm][seed] for arm, weight in weights.items()) for seed in sorted(seeds)]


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
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", seeds):
        raise InputError(f"--seeds must be whole numbers with commas between, not {seeds!r}")
    commands = _parse_arms()
    planned = {
        Path(out_dir, name, f"seed{seed}"): [*flags, f"--seed={seed}"]
        for seed in map(int, seeds.split(","))  # seeds first, so a study cut short still has whole pairs
        for name, flags in commands.items()
    }
    list(train_all(planned, ranks, jobs))
    return list(planned)


def _find_runs() -> list[Path]:
    folders = []
    for pattern in map(str.strip, runs.split(",")):
        matches = [pattern] if Path(pattern).is_dir() else sorted(glob.glob(pattern))
        if not (found := [Path(match) for match in matches if Path(match, "metrics.jsonl").is_file()]):
            raise InputError(f"--runs: {pattern} is not a run folder with a metrics.jsonl")
        folders += found
    return folders


def _read(folders: list[Path]) -> _Logs:
    """An arm is the seed<n> folders of one parent, or runs whose settings differ only in the seed."""
    logs: _Logs = defaultdict(dict)
    names: dict[str, str] = {}
    for folder in map(Path.resolve, folders):
        config = _IF_ABSENT | json.loads((folder / "config.json").read_bytes())
        in_study = re.fullmatch(r"seed\d+", folder.name)
        name = folder.parent.name if in_study else folder.name
        settings = repr({k: v for k, v in sorted(config.items()) if k not in _SAME_ARM})
        arm = str(folder.parent) if in_study else settings
        name = names.setdefault(arm, str(folder) if name in names.values() else name)
        name = str(folder) if config["seed"] in logs[name] else name
        logs[name][config["seed"]] = read_log(folder / "metrics.jsonl")
    return logs


def _series(rows: list[dict[str, float]], key: str) -> dict[float, tuple[float, float]]:
    """Step -> (minutes of training so far, value)."""
    minutes, series = 0.0, {}
    for row in rows:
        minutes += row.get("time/step", 0) / 60
        if row.get(key) is not None:
            series[row["step"]] = minutes, row[key]
    return series


def curve(logs: Iterable[list[dict[str, float]]], key: str) -> list[plots.Point]:
    """The mean and its interval over these runs, at each step that all of them have logged."""
    series = [_series(rows, key) for rows in logs]
    steps = sorted(set.intersection(*map(set, series)))
    return [(s, fmean(run[s][0] for run in series), *interval([run[s][1] for run in series])) for s in steps]


def _report(logs: _Logs, key: str) -> dict[str, object]:
    series = {arm: {seed: _series(rows, key) for seed, rows in part.items()} for arm, part in logs.items()}
    shared = set.intersection(*(set(run) for part in series.values() for run in part.values()))
    if not shared:
        raise InputError(f"there is no step at which every run has logged {key}; choose another --metric")
    step = max(shared)
    final = {arm: {seed: run[step][1] for seed, run in part.items()} for arm, part in series.items()}
    first = next(iter(final))
    width = max(map(len, [*final, "arm"]))
    print(f"\n{key} at step {step}\n{'arm':{width}}  seeds  {'mean ± 95%':18} paired difference from {first}")
    for arm, values in final.items():
        difference = _cell(_paired(final, {arm: 1, first: -1}), 1, "+.4f") if arm != first else ""
        print(f"{arm:{width}}  {len(values):5}  {_cell([*values.values()], 1, '.4f'):18} {difference}")

    curves = {arm: [point for point in curve(part.values(), key) if point[0] in shared] for arm, part in logs.items()}
    plots.curves(curves, key, Path(out_dir, re.sub(r"[^\w@-]+", "_", key) + ".png"))
    return {"step": step, "by_arm_and_seed": final}


def main(argv: Sequence[str] | None = None) -> None:
    with (
        configurator.short_errors(InputError, OSError),
        configurator.applied(globals(), configurator.parse(globals(), argv)) as settings,
    ):
        configurator.require(settings, "ranks jobs", lambda x: x > 0, "above 0")
        plots.require_matplotlib()
        folders = _find_runs() if runs else _train_all()
        logs = _read(folders)
        rows = next(iter(next(iter(logs.values())).values()))
        Path(out_dir).mkdir(parents=True, exist_ok=True)
        if len(folders) == 1:
            plots.dashboard(rows, Path(out_dir, "dashboard.png"))
        else:
            scores = sorted({key for row in rows for key in row if key.endswith("/pass@1")})
            keys = [metric] if metric else scores or ["reward"]
            write_json(Path(out_dir, "results.json"), {key: _report(logs, key) for key in keys})
        print(f"\nwritten to {out_dir}")


if __name__ == "__main__":
    main()
