"""How well does each arm's gradient point along the true gradient of the expected reward? Nothing is trained.

    python -m study.gradient --common="--model=Qwen/Qwen3-0.6B --thinking=false --data=mine.jsonl"

A large sample of each problem gives the true gradient. All arms then share other, independent groups.
Repeating a command resumes it, and a larger --problems extends it.
"""

import shlex
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

import bicc
import configurator
import rcc
import update
from configurator import InputError
from engine.memory import tune_allocator
from engine.ranks import Ranks
from examples import parting
from harness.custom_rewards import RewardError
from harness.files import atomic, write_json
from model import Model
from rollout import Answer, Group
from study.cosines import cosines, shown
from study.probe import WIDTH, Projection, Task, claim, load_task
from study.report import table
from train import settings_from

common: str = "config/equations.py"  # presets and flags of train.py: the model, data, reward, group size and clip
arms: str = ""  # comma-separated, such as after_question/paper,parting; by default all. GRPO is always measured.
problems: int = 24  # of those that get both right and wrong answers
samples: int = 128  # of each problem, for the true gradient
groups: int = 2  # of each problem, for the arms
out_dir: str = "out/gradient"  # each problem's gradients, and cosines.json

BICC_ARMS = [f"{place}/{form}" for place in get_args(bicc.Place) for form in get_args(bicc.Form)]
_TRUSTED_COSINE = 0.5  # between the true gradient's halves


def _true_halves(task: Task, model: Model, project: Projection, graded: Group) -> Tensor:
    """∇ E[r] from each half of a large group, (2, W): mean (r - the others' mean)·∇ log π(o), which is unbiased."""
    group = task.records(graded, model)
    halves = group[: len(group) // 2], group[len(group) // 2 :]
    weights = []
    for half in halves:
        centred = rcc.centred_advantages(torch.tensor([answer.reward for answer in half]))
        weights.append(dict(zip(half, (centred / (len(half) - 1)).tolist(), strict=True)))

    total = torch.zeros(2, WIDTH)
    for batch in task.passes(model, [answer.prompt for answer in group], group):
        for i, weight in enumerate(weights):
            total[i] += project(torch.stack([weight.get(answer, 0) * logp.sum() for answer, logp in batch]).sum())
    return total


def _arm_gradients(task: Task, model: Model, project: Projection, graded: Group, names: list[str]) -> dict[str, Tensor]:
    """Each arm's ascent direction on one group, at a rollout's first update. Equal prompts share a pass."""
    total = {name: torch.zeros(WIDTH) for name in names}
    group = task.records(graded, model)
    if not any(answer.advantage for answer in group):
        return total
    settings = task.grpo(dual_clip_always=True)
    counts = update.count([group], Ranks())
    update.score_old_policy(group, settings, model)  # in half precision, the sampler's would differ by rounding

    # Each arm has its own copy of the records.
    records = {name: {answer: copy(answer) for answer in group} for name in names}
    for answer, record in records.get("parting", {}).items():
        record.token_advantages = parting.token_advantages(answer, group, settings)

    def objective(record: Answer, logp: Tensor) -> Tensor:
        shares = bicc.token_shares(settings.algo, record.counted, *counts, settings.max_new_tokens)
        return -(shares * update.objective_losses(record, logp, settings, moved=False)).sum()

    def add_gradients(batch: list[tuple[Answer, Tensor]], arms: list[str]) -> None:
        for name in arms:
            total[name] += project(torch.stack([objective(records[name][a], logp) for a, logp in batch]).sum())

    without_context = [name for name in names if name not in BICC_ARMS]
    for place in get_args(bicc.Place):
        forms: dict[str, Any] = {name: name.partition("/")[2] for name in names if name.startswith(f"{place}/")}
        if not forms:
            continue
        in_place = task.grpo(bicc=True, context_place=place)
        contexts = update.conditioned_prompts(graded, graded, in_place, task.chat, model.config.window)
        for batch in task.passes(model, [prompt for prompt, _ in contexts], group):
            for name, form in forms.items():
                for answer, logp in batch:
                    records[name][answer].form = form
                    records[name][answer].conditioned_logp = logp.detach()
            add_gradients(batch, [name for name, form in forms.items() if bicc.gradient_sees_context(form)])
        without_context += [name for name, form in forms.items() if not bicc.gradient_sees_context(form)]
    for batch in task.passes(model, [answer.prompt for answer in group], group):
        add_gradients(batch, without_context)
    return total


def _measure(task: Task, folder: Path, names: list[str]) -> list[Path]:
    """One file for each problem. Those that exist are kept."""
    done = sorted(folder.glob("problem-*.safetensors"))
    if len(done) >= problems:
        return done[:problems]
    model = task.load(task.settings.model)
    indices = tqdm(task.open_problems(model, problems), "choosing", problems, leave=False)
    index_of = {folder / f"problem-{index:06d}.safetensors": index for index in indices}
    files = list(index_of)
    # All sampling comes first, since the projection's adapters would be merged for each call.
    drawn = {}
    for file in tqdm([file for file in files if file not in done], "sampling"):
        index = index_of[file]
        prompt = task.prompt(index)
        keys: list[tuple[int, ...]] = [(index, 1 + k) for k in range(groups)]
        drawn[file] = task.draw(model, [prompt], [(index, 0)], samples)
        drawn[file] += task.draw(model, [prompt] * groups, keys, task.settings.group_size)
    project = Projection(model)
    for file, (large, *small) in tqdm(drawn.items(), "gradients"):
        found = [_arm_gradients(task, model, project, g, names) for g in small]
        tensors = {name: torch.stack([gradients[name] for gradients in found]) for name in names}
        facts = {
            "right": [answer.right for answer in large.answers],
            "mixed": [group.mixed for group in small],
            "length": [answer.length for answer in large.answers],
        }
        tensors |= {name: torch.tensor(fmean(values)) for name, values in facts.items()}
        with atomic(file) as partial:
            save_file(tensors | {"truth": _true_halves(task, model, project, large)}, partial)
    return files


def _report(files: list[Path], names: list[str], step: int) -> dict[str, Any]:
    parts = [load_file(file) for file in files]
    truth = torch.stack([part["truth"] for part in parts])
    gradients = {}
    for name in names:
        gradients[name] = torch.stack([part[name] for part in parts])
    facts = {name: round(fmean(part[name].item() for part in parts), 3) for name in ("right", "mixed", "length")}
    return {"problems": len(parts), **facts, **cosines(truth, gradients, step)}


def markdown(result: dict[str, Any]) -> str:
    rows = []
    for name, figures in result["arms"].items():
        row = {"arm": name}
        row["mean gradient"] = shown(figures["mean"])
        row["from GRPO"] = shown(figures["mean_difference"], "+.2f")
        row["one step"] = shown(figures["step"])
        row["from GRPO's step"] = shown(figures["step_difference"], "+.2f")
        rows.append(row)
    facts = "{problems} problems: {right:.0%} right, {mixed:.0%} of groups mixed, {length:.0f} tokens an answer."
    facts = f"{facts.format(**result)} The true gradient's halves have a cosine of {shown(result['halves'])}."
    _, lower_bound, _ = result["halves"]
    if lower_bound is None or lower_bound <= _TRUSTED_COSINE:
        facts += "\nwarning: that is too low to trust these figures; raise --samples"
    return f"{table(rows)}\n{facts}\n"


def main(argv: Sequence[str] | None = None) -> None:
    with (
        configurator.short_errors(InputError, OSError, RewardError),
        configurator.applied(globals(), configurator.parse(globals(), argv)) as own,
    ):
        configurator.require(own, "groups", lambda x: x >= 2, "2 or more, so that their noise can be taken out")
        configurator.require(own, "problems", lambda x: x >= 4, "4 or more, for an interval")
        configurator.require(own, "samples", lambda x: x >= 4 and x % 2 == 0, "even, and 4 or more")
        known = ["grpo", *BICC_ARMS, "parting"]
        names = list(dict.fromkeys(["grpo", *map(str.strip, arms.split(","))])) if arms else known
        if unknown := set(names) - set(known):
            raise InputError(f"--arms has {unknown.pop()!r}, and takes {', '.join(known)}")
        settings = settings_from(shlex.split(common))
        folder = Path(out_dir)
        tune_allocator(settings.device)
        task = load_task(settings)
        claim(folder, task.described() | {"arms": names, "samples": samples, "groups": groups})
        result = _report(_measure(task, folder, names), names, settings.prompts_per_step)
        write_json(folder / "cosines.json", result)
        print(markdown(result))


if __name__ == "__main__":
    main()
