"""What can be known of a run before its weights are downloaded: whether it fits, and --dry_run."""

import fnmatch
import math
import os
import re
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import torch

from configurator import InputError, Settings, short_errors
from engine.ranks import Ranks, use_gpu
from harness.estimate import Plan, device_gb
from harness.origin import Origin
from harness.resume import Start, find_start
from harness.runfolder import RunFolder
from harness.settings import at_recorded_commit, check_method
from pretrained.hub import file_names
from pretrained.loading import compute_dtype, read_config
from update import needs_reference

_ASSUMED_GPU_GB = 80
# Control characters but for the tab and the newline, and those that change the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def memory_plan(settings: Settings, folder: Path, device: torch.device, ranks: int, prompt_tokens: int) -> Plan:
    """Of a GPU that is not at hand, bfloat16 and 80 GB are assumed."""
    given = {field.name: getattr(settings, field.name) for field in fields(Plan) if field.name in vars(settings)}
    if device.type == "cuda" and not torch.cuda.is_available():
        given["dtype"] = settings.dtype.replace("auto", "bfloat16")
        given["memory_gb"] = settings.memory_gb or _ASSUMED_GPU_GB
    else:
        given["dtype"] = str(compute_dtype(device, settings.dtype)).removeprefix("torch.")
        given["memory_gb"] = settings.memory_gb or device_gb(device)
    config = read_config(folder, transformers_layers=settings.transformers_layers)
    with suppress(InputError):  # a length that the model cannot take is reported elsewhere, and still gets an estimate
        length = prompt_tokens + settings.max_new_tokens  # this chooses the rope table, and so the window
        config = read_config(folder, length, settings.transformers_layers)
    return Plan(config, device.type == "cuda", ranks, prompt_tokens, needs_reference(settings), **given)


def too_large(plan: Plan) -> str:
    lacks_bfloat16 = torch.cuda.is_available() and compute_dtype(torch.device("cuda")) == torch.float32
    needs = f"this run needs about {plan.needed_gb():.1f} GB a rank, and has {plan.memory_gb:.1f}"
    return f"{needs}. {plan.advice('float16' if lacks_bfloat16 else 'bfloat16')}"


def require_room(settings: Settings, origin: Origin, ranks: Ranks, prompt_tokens: int) -> None:
    plan = _plan_for(settings, origin, ranks, prompt_tokens)
    if not plan.fits():
        raise InputError(f"{too_large(plan)}. A larger --memory_gb overrules this estimate")


def _plan_for(settings: Settings, origin: Origin, ranks: Ranks, prompt_tokens: int) -> Plan:
    settings = Settings(**vars(settings) | {"transformers_layers": origin.transformers_layers})  # a checkpoint's own
    return memory_plan(settings, origin.config_folder, ranks.device, ranks.size, prompt_tokens)


@short_errors(OSError)
def preflight(settings: Settings) -> None:
    """--dry_run: a real start, up to the weights. It writes nothing, and --device=cuda needs no GPU."""
    if int(os.environ.get("RANK", 0)) > 0:
        return
    on_gpu = settings.device == "cuda" or use_gpu(settings.device)
    planned = Ranks(0, int(os.environ.get("WORLD_SIZE", 1)), torch.device("cuda" if on_gpu else "cpu"))
    check_method(settings, planned.size, _show)
    folder = RunFolder(Path(settings.out_dir))
    try:
        start = find_start(settings, folder, Ranks(), _show)
    except (InputError, OSError):  # the estimate needs only the model's config, so it is printed whatever else failed
        origin = Origin(at_recorded_commit(settings.model, folder.config), settings.transformers_layers)
        _show_estimate(settings, _plan_for(settings, origin, planned, settings.max_prompt_tokens))
        raise

    _show_inputs(start)
    if start.checkpoint:
        _show(f"{folder.path} holds this run, so the command would resume it after step {start.step}")
    _show_estimate(settings, _plan_for(settings, start.origin, planned, start.prompts.longest))
    _require_safetensors(start.origin.config_folder)
    require_room(settings, start.origin, planned, start.prompts.longest)
    _show("All checks passed. The model's weights were not read, and the reward was not called.")


def _show(text: str) -> None:
    """A terminal would obey a control character from the data, so it is spelled out."""
    print(_CONTROL.sub(lambda found: ascii(found[0]).strip("'"), text))


def _show_inputs(start: Start) -> None:
    prompts = start.prompts
    _show(f"training: {len(prompts.problems)} problems, graded by {start.grader.name}")
    for name, benchmark in prompts.benchmarks.items():
        _show(f"evaluation: {len(benchmark)} problems of {name}")
    problem = prompts.problems[0]
    ids = prompts.chat.prompt(problem).ids
    _show(f"\n--- {problem.source}, as the model sees it ({len(ids)} tokens) ---")
    _show(prompts.chat.decode(ids))
    _show(f"--- its gold answer: {problem.answer!r} ---\n")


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
        "and for --signal=TERM@600, so that the run has time to save before its limit."
    )
