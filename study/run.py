"""Test the paper's claims: train every arm, then write the tables and plots of docs/results.md.

    python -m study.run --jobs=2                                              on 2 CPU cores
    python -m study.run --parts=config/qwen3_4b.py --ranks=4                  the paper's own tables, on GPUs
    python -m study.run --parts=config/qwen3_4b.py --ranks=4 --dry_run=true   check their arms, and list the commands

Repeating a command resumes it. docs/paper.md shows the paper's tables as a Slurm array.
"""

import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import configurator
import train
from bicc import context_budget
from compare import StoredRun, train_all
from configurator import InputError
from engine.ranks import Dtype, Ranks, use_gpu
from harness import plots
from harness.custom_rewards import RewardError
from harness.dry_run import rehearse
from harness.estimate import Plan, require_room
from harness.runfolder import RunFolder
from study import evidence, plan, report
from study.disk import Keep, disk_gb, remove_weights
from study.pretrain import pretrain
from study.tasks import write_tasks

parts: str = "gradients,training,chains"  # comma-separated: these, or presets for the paper's tables
arms: str = ""  # comma-separated: train only these. The report covers every arm that has finished.
seeds: int = 0  # how many; 0 is 8 for training, 3 for chains and 1 for a preset
only_seed: int | None = None  # train only this one of them
common: str = ""  # flags of train.py for every arm, such as "--tensorboard=true"
dtype: Dtype = "auto"  # for gradients. On a CPU that has bfloat16, that halves their time.
ranks: int = 1  # processes of each run
jobs: int = 1  # runs side by side, which share the CPU's cores
keep: Keep = "model"  # what stays of a preset's run once it finishes; all includes the checkpoints
dry_run: bool = False  # check a preset's arms, and list the command of each with what it needs
train_only: bool = False  # write no report, as in a job that runs beside others
report_only: bool = False  # train nothing, and report on the runs that have finished
out_dir: str = "out/study"  # the runs as <part>/<arm>/seed<n>, and the report

_BUILT_IN = {"training": plan.training, "chains": plan.chains}


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _say(text: str) -> None:
    """A dry run's standard output holds its commands alone."""
    print(text, file=sys.stderr, flush=True)


def _part(name: str, root: Path) -> plan.Part:
    """A part of --parts under --seeds and --common, with every arm's settings checked."""
    part = _BUILT_IN[name](root) if name in _BUILT_IN else plan.paper(name)
    try:
        train.settings_from(part.common)
    except ValueError as error:
        raise InputError(f"--parts takes gradients, training, chains and presets: {error}") from None
    try:
        part = replace(part, overrides=shlex.split(common), seeds=range(seeds) if seeds else part.seeds)
    except ValueError as error:
        raise InputError(f"--common: {error}") from None

    part.runs(root, rates={})  # this names an arm whose flags train.py would refuse
    settings = {arm: train.settings_from(part.flags(arm)) for arm in part.arms}
    if len({repr((plan.RECIPES.get(arm), settings[arm])) for arm in settings}) < len(settings):
        raise InputError("--common sets what the arms differ in, so two would be the same; use a preset")
    if not (settings["grpo"].eval_data and settings["grpo"].eval_every):
        raise InputError(f"the preset {part.name} needs eval_data and eval_every, or there is nothing to compare")
    return part


def _chosen(part: plan.Part) -> plan.Part:
    """The arms and seeds that this command trains."""
    for arm in _names(arms):
        if arm not in part.arms:
            raise InputError(f"--arms: {part.name} has no arm {arm!r}; it has {', '.join(part.arms)}")
    if _names(arms):
        part = replace(part, arms={arm: part.arms[arm] for arm in _names(arms)})
    if only_seed is None:
        return part
    if only_seed not in part.seeds:
        raise InputError(f"--only_seed must be from 0 to {part.seeds[-1]}, unless you raise --seeds")
    return replace(part, seeds=range(only_seed, only_seed + 1))


def _rehearse(part: plan.Part, root: Path) -> dict[str, Plan]:
    """The trainer's dry run of each run, and each arm's memory plan. One error names all the runs that would fail."""
    say_once = cache(_say)
    sets = None  # of a new run. All arms have the same data, so it is read only once.
    plans = {}
    faults = []
    for folder, flags in part.runs(root, rates={}).items():
        arm = folder.parent.name
        settings = train.settings_from([*flags, f"--out_dir={folder}"])
        # A dry run plans for GPUs unless it is told otherwise, since a cluster's login node has none.
        on_gpu = settings.device != "cpu" if dry_run else use_gpu(settings.device)
        planned = Ranks(0, ranks, torch.device("cuda" if on_gpu else "cpu"))
        try:
            run, memory = rehearse(settings, vars(train), planned, say_once, sets)
            if not run.stored:
                sets = run.sets
            if not on_gpu and not settings.memory_gb:  # the ranks will share what this process has alone
                memory = replace(memory, memory_gb=memory.memory_gb / ranks)
            if arm in plan.SHARE_ABLATIONS and _caps_the_share(memory):
                say_once(f"{part.name} leaves out {arm}, since the model's window caps a context's share below 40%")
                continue
            require_room(memory)
            plans[arm] = memory
        except InputError as error:
            faults.append(f"\n  {arm}/{folder.name}: {error}")
    if faults:
        advice = "Change --ranks, or pass train.py's flags in --common"
        raise InputError(f"these runs of {part.name} cannot start. {advice}:{''.join(faults)}")
    if not plans:
        raise InputError(f"--arms leaves {part.name} no arm to train")
    return plans


def _caps_the_share(memory: Plan) -> bool:
    """Whether the shares 0.4 and 0.6 would give the same prompts, even for the shortest question."""
    return memory.config.window - memory.max_new_tokens < context_budget(0.4, 0, memory.max_new_tokens)


def _list_commands(preset: str, part: plan.Part, plans: dict[str, Plan]) -> None:
    """One line for each run. The lines need nothing from one another, so they can run in any order."""
    study = [sys.executable, "-m", "study.run", f"--parts={preset}", f"--out_dir={out_dir}"]
    if seeds:
        study.append(f"--seeds={seeds}")
    if common:
        study.append(f"--common={common}")

    total_kept = 0.0
    for seed in part.seeds:
        for arm, memory in plans.items():
            most, kept = disk_gb(memory, train.settings_from(part.flags(arm)), keep)
            total_kept += kept
            run = [f"--arms={arm}", f"--only_seed={seed}", f"--ranks={ranks}", f"--keep={keep}", "--train_only=true"]
            needs = f"memory {memory.peak_gb():.1f} of {memory.memory_gb:.0f} GB a rank on {memory.device}"
            disk = f"disk up to {most:.0f} GB, and {kept:.0f} GB once finished"
            print(f"{shlex.join(study + run)}  # {needs}; host {memory.host_gb():.0f} GB; {disk}")
    host_gb = max(memory.host_gb() for memory in plans.values())
    _say(f"{part.name}: under Slurm, ask for --mem={math.ceil(host_gb)}G in the script of docs/paper.md")
    _say(f"{part.name}: these {len(part.seeds) * len(plans)} runs keep about {total_kept:.0f} GB. Then report with")
    _say(f"  {shlex.join([*study, '--report_only=true'])}")


def _train(part: plan.Part, runs: dict[Path, list[str]]) -> None:
    its_keep = "logs" if part.built_in else keep  # a built-in part's run takes minutes to redo
    unfinished = [folder for folder in runs if not RunFolder(folder).finished_at()]  # what the others kept stays
    commands = {folder: plan.RECIPES.get(folder.parent.name, []) + flags for folder, flags in runs.items()}
    try:
        for folder in train_all(commands, ranks, jobs):
            if folder in unfinished:
                remove_weights(folder, its_keep)
    finally:  # a run can still finish after a signal to stop, and train_all does not yield that one
        for folder in unfinished:
            if RunFolder(folder).finished_at():
                remove_weights(folder, its_keep)


def _search(part: plan.Part, root: Path) -> dict[str, float]:
    """Each arm's learning rate: the one that ends best on the validation set."""
    folders = {(arm, lr): root / "search" / f"{arm}-{lr}" for arm in part.searched for lr in part.rates}
    seed = f"--seed={plan.SEARCH_SEED}"
    _train(part, {folder: [*part.flags(arm, lr, search=True), seed] for (arm, lr), folder in folders.items()})

    best = {}
    for arm in part.searched:
        scored = [(StoredRun(folders[arm, lr]).log[-1]["eval/validation/pass@1"], lr) for lr in part.rates]
        _, best[arm] = max(scored)
        if best[arm] in (min(part.rates), max(part.rates)):
            print(f"warning: {arm}'s best lr, {best[arm]}, is at the edge of the search; add one in study/plan.py")
    return {arm: best.get(arm.partition("-")[0], best[part.searched[0]]) for arm in part.arms}


def _train_built_in(part: plan.Part, root: Path) -> None:
    write_tasks(root / "tasks")
    if part.name == "chains" and not (root / plan.SMALL_MODEL).exists():
        pretrain(root / plan.SMALL_MODEL)
    rates = _search(part, root / part.name)
    _train(part, _chosen(part).runs(root, rates))


def _report(part: plan.Part, folder: Path) -> None:
    by_arm = report.finished_arms(part, folder)
    rows = list(report.run_rows(part, folder, by_arm))
    if not rows:
        raise InputError(f"{folder} has too few finished runs for a report; leave out --report_only")
    (folder / "seeds.jsonl").write_text(report.json_lines(rows), encoding="utf-8")
    report.draw(part, folder, rows, by_arm)
    text = report.with_what_differs(report.tables(rows), by_arm)
    (folder / "tables.md").write_text(text, encoding="utf-8")
    print(f"\n{text}\nwritten to {folder}")
    if missing := [arm for arm in part.arms if arm not in by_arm]:
        print(f"these arms have no finished run: {', '.join(missing)}")


def _gradients(root: Path, is_only_part: bool) -> None:
    folder = root / "gradients"
    if not report_only:
        evidence.measure(root, dtype)
    if train_only:
        return
    if text := evidence.report(folder):
        (folder / "tables.md").write_text(text, encoding="utf-8")
        print(f"\n{text}\nwritten to {folder}")
    elif is_only_part:
        raise InputError(f"{folder} has no finished measurement; leave out --report_only")


def _study(root: Path) -> None:
    # 1. Check every arm of every part.
    names = [name for name in _names(parts) if name != "gradients"]
    planned = {name: _part(name, root) for name in names}
    if len({part.name for part in planned.values()}) < len(names):
        raise InputError(f"--parts must have distinct names, not {parts!r}")
    chosen = {name: _chosen(part) for name, part in planned.items()}
    plans = {}
    for name, part in chosen.items():
        if not (part.built_in or report_only):
            plans[name] = _rehearse(part, root)
            chosen[name] = replace(part, arms={arm: part.arms[arm] for arm in plans[name]})
    if dry_run:
        for name, part in chosen.items():
            _list_commands(name, part, plans[name])
        return

    # 2. Train and report, part by part.
    if "gradients" in _names(parts):
        _gradients(root, is_only_part=not planned)
    for name, part in planned.items():
        if part.built_in and not report_only:
            _train_built_in(part, root)
        elif not report_only:
            _train(part, chosen[name].runs(root, rates={}))
        if not train_only:
            _report(part, root / part.name)


def main(argv: Sequence[str] | None = None) -> None:
    with (
        configurator.short_errors(InputError, OSError, RewardError),
        configurator.applied(globals(), configurator.parse(globals(), argv)) as settings,
    ):
        configurator.require(settings, "ranks jobs", lambda x: x > 0, "above 0")
        configurator.require(settings, "seeds", lambda x: 0 <= x <= plan.SEARCH_SEED, f"from 0 to {plan.SEARCH_SEED}")
        configurator.require(settings, "parts", lambda x: len(_names(x)) > 0, "given")
        if report_only and (dry_run or train_only):
            raise InputError("--report_only goes with neither --dry_run nor --train_only")
        if dry_run and not {"gradients", *_BUILT_IN}.isdisjoint(_names(parts)):
            raise InputError("--dry_run lists the arms of presets alone, as with --parts=config/qwen3_4b.py")
        if not train_only:
            plots.require_matplotlib()
        _study(Path(out_dir))


if __name__ == "__main__":
    main()
