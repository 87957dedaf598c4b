"""--dry_run: a real start, up to the weights. It writes nothing, and --device=cuda needs no GPU."""

import fnmatch
import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from configurator import InputError, Settings, short_errors
from data.rows import asks_format
from engine.chat import Problem
from engine.ranks import Ranks, Report, use_gpu
from harness.estimate import Plan, most_tokens, plan_for, require_room
from harness.origin import at_one_commit, find_origin
from harness.run import Run
from harness.runfolder import RunFolder
from harness.sets import Sets
from harness.settings import check_method
from harness.start import check_start
from harness.upgrade import read_config
from pretrained.hub import file_names

# Control characters but for the tab and the newline, and those that change the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def rehearse(
    settings: Settings, train_globals: dict[str, Any], planned: Ranks, report: Report, shared_sets: Sets | None = None
) -> tuple[Run, Plan]:
    """The checks of a start on the `planned` ranks, made in this one process. The caller checks that the plan fits."""
    check_method(settings, planned.size, report)
    settings = Settings(**vars(settings) | {"dry_run": True})
    run = check_start(settings, train_globals, RunFolder(Path(settings.out_dir)), Ranks(), report, shared_sets)
    _require_safetensors(run.origin.config_folder)
    return run, plan_for(settings, run.origin, planned, run.prompts.longest)


@short_errors(OSError)
def dry_run_report(settings: Settings, train_globals: dict[str, Any]) -> None:
    if int(os.environ.get("RANK", 0)) > 0:
        return
    on_gpu = settings.device == "cuda" or use_gpu(settings.device)
    planned = Ranks(0, int(os.environ.get("WORLD_SIZE", 1)), torch.device("cuda" if on_gpu else "cpu"))
    try:
        run, plan = rehearse(settings, train_globals, planned, _show)
    except (InputError, OSError):  # the estimate needs only the model's config, so it is printed whatever else failed
        model = at_one_commit(settings.model, read_config(Path(settings.out_dir)))
        origin = find_origin(model, settings.transformers_layers)
        _show_estimate(settings, plan_for(settings, origin, planned, settings.max_prompt_tokens))
        raise

    _show_inputs(run)
    if run.checkpoint:
        _show(f"{run.folder.path} holds this run, so the command would resume it after step {run.step}")
    _show_estimate(settings, plan)
    require_room(plan)
    _show("All checks passed. The model's weights were not read, and the reward was not called.")


def _show(text: str) -> None:
    """A terminal would obey a control character from the data, so it is spelled out."""
    print(_CONTROL.sub(lambda found: ascii(found[0]).strip("'"), text))


def _show_inputs(run: Run) -> None:
    prompts = run.prompts
    _show(f"training: {len(prompts.problems)} problems, graded by {run.grader.name}")
    if run.grader.may_need_scored_by:
        _show("note: unless just one function of --reward returns `right`, the run will stop and ask for --scored_by")
    for name, benchmark in prompts.benchmarks.items():
        _show(f"evaluation: {len(benchmark)} problems of {name}")
    in_training, in_evaluation = most_tokens(run)
    _show(f"training can sample at most {in_training:,} tokens, and evaluation at most {in_evaluation:,}")

    # A model that is trained on one format of answer may be scored on another.
    shown = {_format_of(prompts.problems[0]): prompts.chat.prompt(prompts.problems[0])}
    for first, *_ in prompts.benchmarks.values():
        shown.setdefault(_format_of(first.problem), first)
    for number, prompt in enumerate(shown.values()):
        use = "an evaluation's prompt in another format" if number else "a training prompt"
        _show(f"\n--- {use}: {prompt.problem.source}, as the model sees it ({len(prompt.ids)} tokens) ---")
        _show(prompts.chat.decode(prompt.ids))
        _show(f"--- its gold answer: {prompt.problem.answer!r} ---\n")


def _format_of(problem: Problem) -> str:
    """The parts of a prompt that tell the model how to answer."""
    requests = [line for line in problem.question.split("\n") if asks_format(line)]
    return repr([requests, problem.history, problem.frame])


def _require_safetensors(folder: Path) -> None:
    names = file_names(folder)
    if fnmatch.filter(names, "pytorch_model*.bin") and not fnmatch.filter(names, "model*.safetensors"):
        raise InputError(f"{folder} has no model.safetensors or index of shards (pickled .bin weights are not read)")


def _show_estimate(settings: Settings, plan: Plan) -> None:
    print(f"{settings.model} in {plan.dtype} on {plan.device}, with {plan.memory_gb:.1f} GB a rank (--memory_gb).")
    print(f"GB a rank, if prompts have {plan.prompt_tokens} tokens and answers {plan.max_new_tokens}:")
    print("ranks  always  sampling  updating  answers at once  host, all ranks")
    rank_counts = sorted({plan.ranks, 1, 2, 4, 8}) if plan.cuda else [plan.ranks]
    for ranks in rank_counts:
        other = replace(plan, ranks=ranks)
        always, sampling, updating, answers = other.estimate()
        verdict = "" if other.fits() else "  too large"
        print(f"{ranks:5}{always:8.1f}{sampling:10.1f}{updating:10.1f}{answers:17}{other.host_gb():17.1f}{verdict}")
    if plan.rough:
        print(
            f"On transformers' layers these figures are rough. The weights, gradients, Adam's state and the reference "
            f"take {plan.known_gb():.1f} GB a rank on {plan.ranks}, and only that can refuse a run."
        )
    print(
        f"Under Slurm, ask for --mem={math.ceil(plan.host_gb())}G or more for {plan.ranks} rank(s) on one node, "
        "and see docs/scaling.md for a script whose --signal=... lets the run save and resume at its time limit."
    )
