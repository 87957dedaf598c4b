"""Does RCC's baseline lower the gradient's variance where it should: off-policy? And how far could any baseline?

    python -m study.baselines --old=out/checkpoints/step-000010 --new=out/checkpoints/step-000011

π_old samples a large pool for each problem, and each answer's gradient is taken once, under π_θ. Groups are then drawn
from the pools many times, so every baseline meets the same groups. As in RCC's derivation, nothing is clipped.
Shapes: n problems, P answers in a pool, G in a group, and R repeats.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

import configurator
import rcc
import update
from configurator import InputError
from engine.memory import tune_allocator
from harness.custom_rewards import RewardError
from harness.files import write_json
from harness.origin import find_origin
from study.cosines import resamples, shown, with_interval
from study.probe import Projection, Task, claim, load_task
from study.report import table
from train import settings_from

common: str = "config/equations.py"  # presets and flags of train.py; its --model is π_ref
old: str = ""  # π_old, which samples: a model or a checkpoint
new: str = ""  # π_θ, some updates later
problems: int = 24  # of those that get both right and wrong answers
samples: int = 64  # in each problem's pool
out_dir: str = "out/baselines"  # for baselines.json

_REPEATS = 4000


@dataclass
class _Pools:
    rewards: Tensor  # (n, P)
    products: Tensor  # ⟨g_i, g_j⟩ within each pool, (n, P, P)
    deltas: dict[str, Tensor]  # each (n, P)


def _advantages(pools: _Pools, drawn: Tensor, step: int) -> dict[str, Tensor]:
    """Under each baseline, for groups (R, n, G) of indices into the pools. A pooled covariance spans `step` groups."""
    own = torch.arange(len(pools.rewards))[:, None], drawn
    r = pools.rewards[own]
    found = {"the group's mean": rcc.centred_advantages(r)}
    for name, delta in pools.deltas.items():
        pooled = []
        for step_r, step_delta in zip(r.split(step, dim=1), delta[own].split(step, dim=1), strict=True):
            pooled.append(rcc.covariance(step_r.flatten(1), step_delta.flatten(1))[..., None].expand_as(step_r))
        found[f"RCC, {name}, per group"] = rcc.corrected_advantages(r, delta[own])
        found[f"RCC, {name}, pooled"] = rcc.corrected_advantages(r, delta[own], torch.cat(pooled, dim=1))
    # Cov(r·g, g) / Var(g) has the least variance of all constants. No trainer knows it, since it takes the whole pool.
    # That is Σ r·‖g‖² / Σ ‖g‖² only where E g = 0, and dividing by an answer's length breaks that.
    spread = pools.products.diagonal(dim1=1, dim2=2) - pools.products.mean(2)  # ⟨g, g - E g⟩
    best = ((pools.rewards * spread).sum(1) / spread.sum(1)).where(pools.rewards.std(1) > 0, pools.rewards[:, 0])
    found["the best constant"] = r - best[:, None]
    return found


def _moments(pools: _Pools, size: int, step: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Each problem's variance of a group's gradient, mean A·g, and the square of its expectation: (n,) and (n,)."""

    def mean_square(weights: Tensor) -> Tensor:
        """‖Σ weight·g‖², averaged over the repeats."""
        return ((weights @ pools.products) * weights).sum(2).mean(1)

    n, P = pools.rewards.shape
    found = {}
    drawn = torch.randint(P, (_REPEATS, n, size), generator=torch.Generator().manual_seed(0))
    for name, A in _advantages(pools, drawn, step).items():
        weights = A.new_zeros(_REPEATS, n, P).scatter_add_(2, drawn, A / size)  # on the pool's g
        weights = weights.transpose(0, 1).to(pools.products.dtype)
        mean = weights.mean(1, keepdim=True)
        found[name] = mean_square(weights - mean), mean_square(mean)
    return found


def _changes(moments: dict[str, tuple[Tensor, Tensor]]) -> dict[str, dict[str, list[float]]]:
    """From the first baseline, in percent. A baseline can also shrink the mean, so "relative" divides by its square."""
    first, *others = moments
    first_variance, first_square = moments[first]
    counts = resamples(len(first_variance))
    changes = {}
    for name in others:
        variance, square = moments[name]
        variance_ratio = (counts @ variance.double()) / (counts @ first_variance.double())
        square_ratio = (counts @ square.double()) / (counts @ first_square.double())
        changes[name] = {
            "variance": with_interval(100 * (variance_ratio - 1)),
            "relative": with_interval(100 * (variance_ratio / square_ratio - 1)),
        }
    return changes


def _measure(task: Task) -> tuple[_Pools, dict[str, float]]:
    model = task.load(old)
    settings = task.grpo()
    indices = list(task.open_problems(model, problems))
    graded = [task.draw(model, [task.prompt(i)], [(i, 0)], samples)[0] for i in tqdm(indices, "sampling")]
    if any(len(pool.rewarded) < samples for pool in graded):
        raise InputError("--reward gave None for some answers, and this measurement needs a reward for each")
    groups = update.prepare(graded, settings, task.chat, model, task.load(task.settings.model))
    answers = update.flatten(groups)
    update.score_old_policy(answers, settings, model)  # in half precision, the sampler's would differ by rounding

    model = task.load(new)
    logps = update.score(model, [(answer.prompt, answer.tokens) for answer in answers], settings)
    project = Projection(model)
    products = []
    for group in tqdm(groups, "gradients"):
        gradients = {}  # g = ∇ mean_t ρ, which GRPO multiplies by A, once for each distinct answer
        for answer in group:
            if tuple(answer.tokens) not in gradients:
                (logp,) = model([answer.prompt], [answer.tokens], settings.temperature)
                gradients[tuple(answer.tokens)] = project((logp - answer.old_logp).exp().mean())
        pool = torch.stack([gradients[tuple(answer.tokens)] for answer in group])
        products.append(pool @ pool.T)

    current = pad_sequence(logps, batch_first=True)
    mask = pad_sequence([answer.mask for answer in answers], batch_first=True)
    deltas = {}
    for name in ("ref", "old"):
        against = pad_sequence([getattr(answer, f"{name}_logp") for answer in answers], batch_first=True)
        for kind in ("mean", "sum"):
            deltas[f"{kind} δ against π_{name}"] = rcc.confidence(current, against, mask, kind).view(-1, samples).cpu()
    facts = {f"std of {name}": round(delta.std().item(), 4) for name, delta in deltas.items()}
    rewards = torch.tensor([[answer.reward for answer in group] for group in groups])
    return _Pools(rewards, torch.stack(products), deltas), facts


def markdown(result: dict[str, Any]) -> str:
    rows = []
    for name, change in result["baselines"].items():
        row = {"baseline": name}
        row["variance, % from the group's mean"] = shown(change["variance"], "+.1f")
        row["over the squared mean gradient"] = shown(change["relative"], "+.1f")
        rows.append(row)
    return table(rows)


def main(argv: Sequence[str] | None = None) -> None:
    with (
        configurator.short_errors(InputError, OSError, RewardError),
        configurator.applied(globals(), configurator.parse(globals(), argv)) as own,
    ):
        configurator.require(own, "old new", lambda x: x.strip(), "given")
        configurator.require(own, "problems samples", lambda x: x >= 4, "4 or more")
        settings = settings_from(shlex.split(common))
        folder = Path(out_dir)
        for name in (old, new):  # a mistyped name should not wait for the sampling
            find_origin(name)
        tune_allocator(settings.device)
        task = load_task(settings)
        claim(folder, task.described() | {"old": old, "new": new, "problems": problems, "samples": samples})
        pools, facts = _measure(task)
        step = max(1, settings.prompts_per_step // settings.minibatches)
        result = {"problems": problems, **facts, "baselines": _changes(_moments(pools, settings.group_size, step))}
        write_json(folder / "baselines.json", result)
        print(markdown(result))


if __name__ == "__main__":
    main()
