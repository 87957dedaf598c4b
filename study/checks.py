"""What is checked of a preset's arms before the first of them starts, with no weights and nothing written."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from bicc import context_budget
from configurator import InputError, Settings
from harness import resume
from harness.dry_run import memory_plan, too_large
from harness.estimate import Plan
from harness.origin import Origin
from harness.prompts import make_prompts
from harness.runfolder import RunFolder
from harness.sets import load_sets
from harness.settings import check_method
from pretrained.loading import read_config
from study.plan import SHARE_ABLATIONS, Part
from train import settings_from


def say(text: str) -> None:
    """A dry run's standard output holds its commands alone."""
    print(text, file=sys.stderr, flush=True)


def check_arms(part: Part, root: Path, ranks: int, device: torch.device) -> dict[str, Plan]:
    """The memory plan of each arm that is worth training. One error names all the arms that could not run."""
    settings = {arm: settings_from(part.flags(arm, 0, None)) for arm in part.arms}
    shared = next(iter(settings.values()))  # the arms have one model, one reward and the same data
    origin = Origin(shared.model)
    sets = load_sets(shared, say)
    longest_prompt = make_prompts(sets.problems, sets.benchmarks, origin, shared, say).longest

    window = read_config(origin.config_folder, longest_prompt + shared.max_new_tokens).window
    ablations = [arm for arm in part.arms if arm in SHARE_ABLATIONS]
    if ablations and (reason := _why_no_share_ablation(window, shared.max_new_tokens)):
        if len(ablations) == len(part.arms):
            raise InputError(f"{part.name} has no ablation of the share: {reason}")
        say(f"{part.name} leaves out {' and '.join(ablations)}: {reason}")
        settings = {arm: settings[arm] for arm in settings if arm not in ablations}

    plans = {}
    faults = []
    for arm, its_settings in settings.items():
        plans[arm] = _memory_plan(its_settings, origin.config_folder, device, ranks, longest_prompt)
        try:
            check_method(its_settings, ranks, say)
            for seed in part.seeds:
                folder = RunFolder(root / part.name / arm / f"seed{seed}")
                resume.check_same_settings(folder, settings_from(part.flags(arm, seed, None)), sets.grader)
            if not plans[arm].fits():
                raise InputError(too_large(plans[arm]))
        except InputError as error:
            faults.append(f"\n  {arm}: {error}")
    if faults:
        raise InputError(
            f"these arms of {part.name} cannot run. Change --ranks, or pass train.py's flags in --common:"
            + "".join(faults)
        )
    return plans


def _why_no_share_ablation(window: int, max_new_tokens: int) -> str:
    """Empty unless the window caps the paper's share of 40%, even after the shortest prompt."""
    room = window - max_new_tokens
    if room >= context_budget(0.4, 0, max_new_tokens):
        return ""
    return (
        f"beside answers of {max_new_tokens} tokens, the model's window of {window} caps a context's share at "
        f"{room / window:.0%}, so the shares 0.4 and 0.6 would give the same prompts"
    )


def _memory_plan(settings: Settings, folder: Path, device: torch.device, ranks: int, prompt_tokens: int) -> Plan:
    plan = memory_plan(settings, folder, device, ranks, prompt_tokens)
    if device.type == "cpu" and not settings.memory_gb:  # the ranks will share what this process has alone
        return replace(plan, memory_gb=plan.memory_gb / ranks)
    return plan
