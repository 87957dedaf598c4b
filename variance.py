"""Does RCC's baseline lower the gradient's variance? Both baselines are measured on the same rollout and weights.

Neither advantage is divided by the std: RCC drops that division, which alone would shrink the gradient.
"""

from dataclasses import replace

import torch
import torch.distributed as dist

import rcc
from model import Decoder
from ranks import Ranks
from update import Batch


def gradient_variance(model: Decoder, batch: Batch | None, groups: int, tokens: int, ranks: Ranks) -> dict[str, float]:
    """The variance (summed over parameters) of the per-group gradient g_b, over the step's `groups` groups.

    The step's gradient is the mean of the g_b. This costs two more updates and one more copy of the gradient.
    """
    parameters, result = [p for p in model.parameters() if p.requires_grad], {}
    total = [torch.empty_like(p) for p in parameters]
    for name in ("mean", "rcc"):
        torch._foreach_zero_(total)
        squares = 0.0
        for b in range(len(batch.groups) if batch else 0):
            assert batch
            one = batch.only([b])
            one.method, one.kl_rows = replace(batch.method, kl_coef=0.0, extra_loss=None), []
            one.advantages = (batch.advantages if name == "rcc" else rcc.centred_advantages(batch.rewards)) * groups
            if one.rows:
                model.zero_grad(set_to_none=False)
                one.backward(model, groups * batch.size, tokens)
                gradient = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
                squares += _square_norm(gradient)
                torch._foreach_add_(total, gradient)
        for tensor in total if ranks.size > 1 else []:
            dist.all_reduce(tensor)
        mean_square = _square_norm(total) / groups**2  # |mean of g_b|²
        variance = (sum(ranks.gather(squares)) - groups * mean_square) / (groups - 1)
        result[f"variance/{name}"] = variance
        if mean_square:
            result[f"variance/{name}_relative"] = variance / mean_square
    model.zero_grad(set_to_none=False)
    return result


def _square_norm(tensors: list[torch.Tensor]) -> float:
    return sum(tensor.square().sum().item() for tensor in tensors)
