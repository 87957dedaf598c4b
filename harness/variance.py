"""Does RCC's baseline lower the gradient's variance? Both baselines are measured on the same rollout and weights.

Neither advantage is divided by the std: RCC drops that division, which alone would shrink the gradient.
"""

from copy import copy

import torch
import torch.distributed as dist
from torch import Tensor

import rcc
import update
from engine.ranks import Ranks
from model import Model
from update import Answer, Groups, Settings


def baseline_variances(
    model: Model, groups: Groups, settings: Settings, counts: tuple[int, int], ranks: Ranks
) -> dict[str, float]:
    """The variance, summed over parameters, of the gradient g_b of one group, over the B groups of all ranks.

    The step's gradient is the mean of the g_b. Its passes run again, so that no second copy of the gradient is held.
    That makes four more updates in all. `counts` is from update.count.
    """
    B = sum(ranks.gather(len(groups)))
    parameters = [p for p in model.parameters() if p.requires_grad]

    def gradient_of(chosen: Groups) -> list[Tensor]:
        """Σ g_b / B over these groups, in the parameters' own gradients."""
        model.zero_grad(set_to_none=False)
        update.backward(model, chosen, settings, counts, moved=False, with_penalties=False)
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]

    with_mean = [_with_mean_baseline(group, settings) for group in groups]
    result = {}
    for baseline, own in (("mean", with_mean), ("rcc", groups)):
        learning = [group for group in own if update.plan_passes([group], settings, with_penalties=False)]
        squares = sum(B**2 * _square_norm(gradient_of([group])) for group in learning)  # Σ |g_b|²
        mean = gradient_of(learning)
        if ranks.size > 1:
            ranks.meet()
            for tensor in mean:
                dist.all_reduce(tensor)
        mean_square = _square_norm(mean)
        variance = (sum(ranks.gather(squares)) - B * mean_square) / (B - 1)
        result[f"variance/{baseline}"] = variance
        if mean_square:
            result[f"variance/{baseline}_relative"] = variance / mean_square
    model.zero_grad(set_to_none=False)
    return result


def _with_mean_baseline(group: list[Answer], settings: Settings) -> list[Answer]:
    """Copies of the answers, with A = r - mean(r)."""
    copies = [copy(answer) for answer in group]
    advantages = rcc.centred_advantages(update.rewards_of(group))
    for answer, advantage in zip(copies, advantages.tolist(), strict=True):
        answer.advantage = advantage
    for answer in copies:
        answer.token_advantages = update.token_advantages(answer, copies, settings)
    return copies


def _square_norm(tensors: list[Tensor]) -> float:
    return sum(update.read([tensor.square().sum() for tensor in tensors]))
