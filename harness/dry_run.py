"""What can be known of a run before its weights are downloaded: whether it fits, and --dry_run."""

import fnmatch
import os
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from configurator import InputError, Settings, short_errors
from engine.ranks import Ranks, use_gpu
from harness import resume
from harness.estimate import Plan, device_gb
from harness.origin import Origin
from harness.resume import model_to_load
from harness.runfolder import RunFolder
from harness.sets import Prompts, Sets, load_sets, make_prompts
from harness.settings import at_recorded_commit, check_method, check_settings, run_settings
from pretrained.hub import file_names
from pretrained.loading import compute_dtype, read_config
from update import needs_reference

_ASSUMED_GPU_GB = 80


def memory_plan(settings: dict[str, Any], folder: Path, device: torch.device, ranks: int, prompt_tokens: int) -> Plan:
    """Of a GPU that is not at hand, bfloat16 and 80 GB are assumed."""
    given = {field.name: settings[field.name] for field in fields(Plan) if field.name in settings}
    if device.type == "cuda" and not torch.cuda.is_available():
        given["dtype"] = settings["dtype"].replace("auto", "bfloat16")
        given["memory_gb"] = settings["memory_gb"] or _ASSUMED_GPU_GB
    else:
        given["dtype"] = str(compute_dtype(device, settings["dtype"])).removeprefix("torch.")
        given["memory_gb"] = settings["memory_gb"] or device_gb(device)
    config = read_config(folder, transformers_layers=settings["transformers_layers"])
    with suppress(InputError):  # a length that the model cannot take is reported elsewhere, and still gets an estimate
        length = prompt_tokens + settings["max_new_tokens"]  # this chooses the rope table, and so the window
        config = read_config(folder, length, settings["transformers_layers"])
    with_reference = needs_reference(Settings(**settings))
    return Plan(config, device.type == "cuda", ranks, prompt_tokens, with_reference, **given)


def too_large(plan: Plan) -> str:
    lacks_bfloat16 = torch.cuda.is_available() and compute_dtype(torch.device("cuda")) == torch.float32
    needs = f"this run needs about {plan.needed_gb():.1f} GB a rank, and has {plan.memory_gb:.1f}"
    return f"{needs}. {plan.advice('float16' if lacks_bfloat16 else 'bfloat16')}"


def require_room(settings: dict[str, Any], origin: Origin, ranks: Ranks, prompt_tokens: int) -> None:
    plan = _plan_for(settings, origin, ranks, prompt_tokens)
    if not plan.fits():
        raise InputError(f"{too_large(plan)}. A larger --memory_gb overrules this estimate")


def _plan_for(settings: dict[str, Any], origin: Origin, ranks: Ranks, prompt_tokens: int) -> Plan:
    settings = settings | {"transformers_layers": origin.transformers_layers}  # a checkpoint chooses its own
    return memory_plan(settings, origin.config_folder, ranks.device, ranks.size, prompt_tokens)


@short_errors(OSError)
def preflight(settings: dict[str, Any]) -> None:
    """--dry_run: the checks of a real start, with no weights and nothing written. --device=cuda needs no GPU here."""
    check_settings(settings)
    if int(os.environ.get("RANK", 0)) > 0:
        return
    on_gpu = settings["device"] == "cuda" or use_gpu(settings["device"])
    ranks = Ranks(0, int(os.environ.get("WORLD_SIZE", 1)), torch.device("cuda" if on_gpu else "cpu"))
    check_method(settings, ranks.size, print)
    folder = RunFolder(Path(settings["out_dir"]))
    model = at_recorded_commit(settings["model"], run_settings(folder.path))
    origin = Origin(model, settings["transformers_layers"])

    prompt_tokens = settings["max_prompt_tokens"]
    try:
        folder.read()  # without its lock, which is a file
        stored = folder.trained_settings()
        sets = load_sets(settings, print, stored)
        resume.check_same_settings(folder, settings, sets.grader)
        origin = Origin(model_to_load(settings["model"], stored), settings["transformers_layers"])
        prompts = make_prompts(sets, origin, settings, print)
        prompt_tokens = prompts.longest
        _print_inputs(sets, prompts)
        _check_folder(folder, settings, sets, prompts, origin)
        _require_writable(folder.path)
        _require_safetensors(origin.config_folder)
    finally:  # the estimate needs only the model's config, so it is printed whatever failed
        _print_estimate(settings, _plan_for(settings, origin, ranks, prompt_tokens))
    require_room(settings, origin, ranks, prompt_tokens)
    print("All checks passed. The weights were not read, and the reward was not called.")


def _print_inputs(sets: Sets, prompts: Prompts) -> None:
    print(f"training: {len(prompts.problems)} problems, graded by {sets.grader.name}")
    for name, benchmark in prompts.benchmarks.items():
        print(f"evaluation: {len(benchmark)} problems of {name}")
    problem = prompts.problems[0]
    ids = prompts.chat.prompt(problem).ids
    print(f"\n--- {problem.source}, as the model sees it ({len(ids)} tokens) ---")
    print(prompts.chat.decode(ids))
    print(f"--- its gold answer: {problem.answer!r} ---\n")


def _check_folder(folder: RunFolder, settings: dict[str, Any], sets: Sets, prompts: Prompts, origin: Origin) -> None:
    _, reread = resume.check_same_inputs(folder, sets, prompts, origin, print)
    if resume.is_finished(folder, settings):
        print(f"{folder.path} holds this run, finished; {resume.GO_ON}")
        return
    resume.check_exports(folder, settings)
    if folder.has_trained():
        print(f"{folder.path} holds this run, so the command would resume it")
    for sentence in reread.values():
        print(f"note: from then on, {sentence}")


def _require_writable(out_dir: Path) -> None:
    nearest = next(path for path in (out_dir, *out_dir.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"--out_dir={out_dir} cannot be written")


def _require_safetensors(folder: Path) -> None:
    names = file_names(folder)
    if fnmatch.filter(names, "pytorch_model*.bin") and not fnmatch.filter(names, "model*.safetensors"):
        raise InputError(f"{folder} has no model.safetensors or index of shards (pickled .bin weights are not read)")


def _print_estimate(settings: dict[str, Any], plan: Plan) -> None:
    print(f"{settings['model']} in {plan.dtype} on {plan.device}, with {plan.memory_gb:.1f} GB a rank (--memory_gb).")
    print(f"GB a rank, if prompts have {plan.prompt_tokens} tokens and answers {plan.max_new_tokens}:")
    print("ranks  always  sampling  updating  answers at once")
    rank_counts = sorted({plan.ranks, 1, 2, 4, 8}) if plan.cuda else [plan.ranks]
    for ranks in rank_counts:
        other = replace(plan, ranks=ranks)
        always, sampling, updating, answers = other.estimate()
        verdict = "" if other.fits() else "  too large"
        print(f"{ranks:5}{always:8.1f}{sampling:10.1f}{updating:10.1f}{answers:17}{verdict}")
    if plan.rough:
        print(
            f"On transformers' layers these figures are rough. The weights, gradients, Adam's state and the reference "
            f"take {plan.known_gb():.1f} GB a rank on {plan.ranks}, and only that can refuse a run."
        )
