"""How well does each arm's gradient point along the true gradient of the expected reward? Nothing is trained.

    python -m study.gradient --common="--model=Qwen/Qwen3-0.6B --thinking=false --data=mine.jsonl"

A large sample of each problem gives the true gradient. All arms then share other, independent groups.
Repeating a command resumes it, and a larger --problems extends it.
"""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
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
from checkpoint import atomic, write_json
from configurator import InputError
from grading import Graded, RewardError
from launch import _all_settings
from memory import tune_allocator
from model import Decoder
from study.cosines import _cosines, _shown
from study.forms import _FORMS, _HINTED, _contrast
from study.probe import _WIDTH, _claim, _Projection, _Task
from study.report import table
from update import Batch

common: str = "config/equations.py"  # presets and flags of train.py: the model, data, reward, group size and clip
arms: str = ""  # comma-separated, such as after_question/paper,rlcsd; by default all. GRPO is always measured.
problems: int = 24  # of those that get both right and wrong answers
samples: int = 128  # of each problem, for the true gradient
groups: int = 2  # of each problem, for the arms
out_dir: str = "out/gradient"  # each problem's gradients, and cosines.json

_BICC = [f"{place}/{form}" for place in get_args(bicc.Place) for form in get_args(bicc.Form)]


def _true_halves(task: _Task, model: Decoder, project: _Projection, g: Graded) -> Tensor:
    """∇ E[r] from each half of a large group, (2, W): mean (r - the others' mean)·∇ log π(o), which is unbiased."""
    batch, half = Batch([g], replace(task.method, bicc=False, rcc=False), task.chat, model, None), len(g.rewards) // 2
    rewards = torch.tensor(g.rewards, device=model.device).view(2, half)
    weights, total = torch.block_diag(*rcc.centred_advantages(rewards) / (half - 1)), torch.zeros(2, _WIDTH)
    for rows in batch._split(batch.rows, batch.plain):
        logp = batch._logp(model, batch.plain, rows).sum(1)
        total += torch.stack([project(weight[rows] @ logp) for weight in weights])
    return total


def _arm_gradients(task: _Task, model: Decoder, project: _Projection, g: Graded, names: list[str]) -> dict[str, Tensor]:
    """Each arm's ascent direction on one group, at a rollout's first update. Equal prompts share a pass."""
    m = replace(task.method, bicc=False, rcc=False, kl_coef=0.0, dual_clip_always=True, unrelated_context=False)
    batch, total = Batch([g], m, task.chat, model, None), {name: torch.zeros(_WIDTH) for name in names}
    weights = bicc.token_weights(m.algo, batch.mask, batch.size, int(batch.mask.sum()), m.max_new_tokens)
    e = _contrast(batch, task.chat, model) if _HINTED & set(names) else torch.zeros_like(weights)
    old = batch.score(model, batch.plain, batch.rows)  # in half precision, the sampler's would differ by rounding
    conditioned: dict[str, Tensor] = defaultdict(lambda: torch.zeros_like(weights))  # log π(o | q, O∓) in each place

    def run(place: str, prefixes: list[list[int]], forms: dict[str, Any]) -> None:
        for rows in batch._split(batch.rows, prefixes):
            logp, A = batch._logp(model, prefixes, rows), batch.advantages[0, rows]
            conditioned[place][rows] = logp.detach()
            for name, form in forms.items():
                hinted = conditioned[name.partition("/")[0]][rows]
                ratio = bicc.ratio(form, logp, logp.detach(), old[rows], hinted.clone)
                gain, _ = bicc.surrogate(m.algo, *ratio, A, batch.mask[rows], m.clip, m.cap)
                credit = _FORMS[name](batch, e)[rows] if name in _FORMS else 1
                total[name] += project((weights[rows] * credit * gain).sum())

    forms: dict[str, Any] = {name: name.partition("/")[2] or None for name in names}
    for place in dict.fromkeys(name.partition("/")[0] for name in names if name in _BICC):
        batch.method = replace(m, context_place=place)  # type: ignore[arg-type]
        own = [name for name in forms if name.startswith(place) and bicc.gradient_sees_context(forms[name])]
        prefixes = [prefix for prefix, _ in batch._contexts(0, task.chat, model.config.window)]
        run(place, prefixes, {name: forms.pop(name) for name in own})
    run("", batch.plain, forms)
    return total


def _measure(task: _Task, folder: Path, names: list[str]) -> list[Path]:
    """One file for each problem. Those that exist are kept."""
    done = sorted(folder.glob("problem-*.safetensors"))
    if len(done) >= problems:
        return done[:problems]
    model = task.load(task.settings["model"])
    places = list(tqdm(task.open_problems(model, problems), "choosing", problems, leave=False))
    files = [folder / f"problem-{place:06d}.safetensors" for place in places]
    # All sampling comes first, since the projection's adapters would be merged for each call.
    size, drawn = task.settings["group_size"], {}
    for file, place in tqdm([pair for pair in zip(files, places, strict=True) if pair[0] not in done], "sampling"):
        prompt = task.prompt(place)
        drawn[file] = task.draw(model, [prompt], [(place, 0)], samples)
        drawn[file] += task.draw(model, [prompt] * groups, [(place, 1 + k) for k in range(groups)], size)
    project = _Projection(model)
    for file, (large, *small) in tqdm(drawn.items(), "gradients"):
        found = [_arm_gradients(task, model, project, g, names) for g in small]
        tensors = {name: torch.stack([gradients[name] for gradients in found]) for name in names}
        facts = {"right": large.right, "mixed": [g.mixed for g in small], "length": [*map(len, large.group.answers)]}
        tensors |= {name: torch.tensor(fmean(values)) for name, values in facts.items()}
        with atomic(file) as partial:
            save_file(tensors | {"truth": _true_halves(task, model, project, large)}, partial)
    return files


def _report(files: list[Path], names: list[str], step: int) -> dict[str, Any]:
    parts = [load_file(file) for file in files]
    truth, *gradients = (torch.stack([part[name] for part in parts]) for name in ("truth", *names))
    facts = {name: round(fmean(part[name].item() for part in parts), 3) for name in ("right", "mixed", "length")}
    return {"problems": len(parts), **facts, **_cosines(truth, dict(zip(names, gradients, strict=True)), step)}


def _text(result: dict[str, Any]) -> str:
    titles = {"mean": "mean gradient", "mean_difference": "from GRPO", "step": "one step"}
    titles["step_difference"] = "from GRPO's step"
    rows = [
        {"arm": name} | {title: _shown(row[key], "+.2f" if "_" in key else ".2f") for key, title in titles.items()}
        for name, row in result["arms"].items()
    ]
    facts = "{problems} problems: {right:.0%} right, {mixed:.0%} of groups mixed, {length:.0f} tokens an answer."
    facts = f"{facts.format(**result)} The true gradient's halves have a cosine of {_shown(result['halves'])}."
    if (result["halves"][1] or 0) <= 0.5:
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
        known = ["grpo", *_BICC, *_FORMS]
        names = list(dict.fromkeys(["grpo", *map(str.strip, arms.split(","))])) if arms else known
        if unknown := set(names) - set(known):
            raise InputError(f"--arms has {unknown.pop()!r}, and takes {', '.join(known)}")
        settings, folder = _all_settings(shlex.split(common)), Path(out_dir)
        tune_allocator(settings["device"])
        task = _Task(settings)
        _claim(folder, task.described() | {"arms": names, "samples": samples, "groups": groups})
        result = _report(_measure(task, folder, names), names, settings["prompts_per_step"])
        write_json(folder / "cosines.json", result)
        print(_text(result))


if __name__ == "__main__":
    main()
