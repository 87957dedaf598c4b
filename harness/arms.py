"""Stored runs as the arms of a comparison: which runs are seeds of one arm, and what tells the arms apart."""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from configurator import InputError
from engine.ranks import Report
from harness.code import changed_files
from harness.files import read_log
from harness.settings import LOGGING, SCHEDULE, SPEED_ONLY, with_defaults

_NO_EFFECT = (*SPEED_ONLY, *LOGGING, "change_lr", "change_code", "max_steps")  # a longer run takes the same first steps
# A run's own book-keeping in config.json, beside each entry whose value is a list or a dict.
_RECORDS = ("format", "version", "run_id", "marks", "working_dir", "code_copy", "reward_crc32", "own_head")


class StoredRun:
    def __init__(self, folder: Path) -> None:
        stored = with_defaults(json.loads((folder / "config.json").read_bytes()))
        self.folder = folder
        self.arm_folder = folder.parent if re.fullmatch(r"seed\d+", folder.name) else None  # as grpo, of grpo/seed0
        self.seed = stored["seed"]
        self.log = read_log(folder / "metrics.jsonl")

        self.config = {}  # the entries that can tell arms apart
        for name, value in stored.items():
            if name not in (*_RECORDS, "seed", "out_dir") and not isinstance(value, list | dict):
                self.config[name] = value
        # Two runs that end with the same learning rate, or the same code, may have come to it in different ways.
        changes = stored.get("changes", [])
        self.config["changes"] = [change for change in changes if change["setting"] in SCHEDULE]
        self.code_changes = [change for change in changes if change["setting"] == "code"]

        self.version = stored.get("version")  # runs of two versions have checksums of two kinds
        without_version = stored.get("source_crc32", {}) | {"--reward's file": stored.get("reward_crc32", 0)}
        self.code = stored.get("code", without_version)  # each file's checksum

    def flags(self, names: Iterable[str]) -> str:
        return " ".join(f"--{name}={self.config[name]}" for name in names)


Arms = dict[str, list[StoredRun]]


def find_runs(pattern: str, earlier_arms: list[str]) -> list[StoredRun]:
    """The runs in a folder or a glob. The arms of an earlier report come first, then those with less BiCC and RCC."""
    runs: list[StoredRun] = []
    for match in [pattern] if Path(pattern).is_dir() else sorted(glob.glob(pattern)):
        runs += map(StoredRun, _runs_in(Path(match)))
    if not runs:
        raise InputError(f"--runs: {pattern} is not a run folder with a metrics.jsonl, or a folder of arms")

    def position(run: StoredRun) -> tuple[int, int]:
        arm = run.folder.parent.name
        in_report = earlier_arms.index(arm) if arm in earlier_arms else len(earlier_arms)
        return in_report, run.config["bicc"] + run.config["rcc"]

    return sorted(runs, key=position)


def _runs_in(folder: Path) -> list[Path]:
    """The folder itself, or the seeds of an arm, or those of all arms."""
    for below in ("", "seed*/", "*/seed*/"):
        if logs := sorted(folder.glob(f"{below}metrics.jsonl")):
            return [log.parent.resolve() for log in logs]
    return []


def group_into_arms(runs: Iterable[StoredRun]) -> Arms:
    """An arm's runs have the same code, and differ only in the seed and in settings of speed, memory and logging."""
    distinct = list({run.folder.resolve(): run for run in runs}.values())
    differing = _differing_settings(distinct)
    groups = []
    for group in _split_by(distinct, [name for name in differing if name not in _NO_EFFECT]):
        if _repeats_a_seed(group):  # then the speed settings are what is being compared
            groups += _split_by(group, differing)
        else:
            groups.append(group)

    arms: Arms = {}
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


def _differing_settings(runs: Collection[StoredRun]) -> list[str]:
    """Among those that all the runs have stored, since older runs lack some."""
    shared = set.intersection(*[set(run.config) for run in runs])
    return [name for name in sorted(shared) if len({repr(run.config[name]) for run in runs}) > 1]


def _split_by(runs: Iterable[StoredRun], names: list[str]) -> list[list[StoredRun]]:
    groups = defaultdict(list)
    for run in runs:
        code = tuple(sorted(run.code.values()))  # a file that only has another name is the same code
        earlier_code = tuple((change["after_step"], change["from"]) for change in run.code_changes)
        groups[run.arm_folder, run.flags(names), code, earlier_code].append(run)
    return list(groups.values())


def _repeats_a_seed(runs: list[StoredRun]) -> bool:
    return len({run.seed for run in runs}) < len(runs)


def report_what_differs(arms: Arms, report: Report) -> None:
    """The first arm is the baseline."""
    firsts = {arm: runs[0] for arm, runs in arms.items()}
    if differing := _differing_settings(firsts.values()):
        report("\nthe settings that differ")
        for arm, run in firsts.items():
            report(f"  {arm}: {run.flags(differing)}")

    baseline, baseline_run = next(iter(firsts.items()))
    for arm, run in firsts.items():
        if run.version != baseline_run.version:
            report(f"{arm} ran under another version of bicc-rcc than {baseline}")
        elif files := changed_files(baseline_run.code, run.code):
            report(f"{arm} has other code than {baseline}, in {', '.join(files)}")
        for change in run.code_changes:
            report(f"{arm} changed its code after step {change['after_step']}, in {', '.join(change['files'])}")
        if within_arm := _differing_settings(arms[arm]):
            report(f"note: the seeds of {arm} are pooled, though they differ in {', '.join(within_arm)}")
