"""The matrix products, where most of the time and memory go. Nothing here changes the maths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**26}  # logits held at once: within the cache, or enough to fill a GPU


class Linear(nn.Linear):
    """nn.Linear on (T, C) that computes in its input's dtype."""

    prepared: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype) if self.prepared is None else self.prepared
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if weight.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return F.linear(x, weight, bias)


@contextmanager
def prepared_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For decoding, convert each weight once: to the compute dtype, and on the CPU to oneDNN's own layout."""
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    try:
        for layer in layers:
            weight = layer.weight.detach().to(dtype)
            onednn = weight.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available()
            layer.prepared = torch.ops.mkldnn._reorder_linear_weight(weight, 32) if onednn else weight
        yield
    finally:
        for layer in layers:
            layer.prepared = None


def _logit_chunks(hidden: Tensor, weight: Tensor, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    """Slices of the vocabulary, each with its fp32 logits (T, slice)."""
    size = max(256, _CHUNK_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
    for start in range(0, len(weight), size):
        ids = slice(start, start + size)
        yield ids, F.linear(hidden, weight[ids].to(hidden.dtype)).float().div_(temperature)


def _find_targets(targets: Tensor, ids: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in this chunk, and whether it is really there; both (T, 1)."""
    column = targets[:, None] - ids.start
    clamped = column.clamp(0, logits.shape[1] - 1)
    return clamped, clamped == column


class _HeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        chosen = torch.zeros(len(hidden), 1, device=hidden.device)
        log_z = torch.full_like(chosen, -torch.inf)
        for ids, logits in _logit_chunks(hidden, weight, temperature):
            column, here = _find_targets(targets, ids, logits)
            chosen = torch.where(here, logits.gather(1, column), chosen)
            log_z = torch.logaddexp(log_z, logits.logsumexp(1, keepdim=True))
        ctx.save_for_backward(hidden, weight, targets, log_z)
        ctx.temperature = temperature
        return (chosen - log_z).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, targets, log_z = ctx.saved_tensors
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        for ids, logits in _logit_chunks(hidden, weight, ctx.temperature):
            # d log p(y) / d logits = (onehot(y) - p) / temperature
            column, here = _find_targets(targets, ids, logits)
            p_minus_onehot = logits.sub_(log_z).exp_().scatter_add_(1, column, -here.float())
            grad_logits = p_minus_onehot.mul_(-grad[:, None] / ctx.temperature).to(hidden.dtype)
            grad_hidden += grad_logits @ weight[ids].to(hidden.dtype)
            grad_weight[ids] = grad_logits.T @ hidden
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


def head_logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """log_softmax(hidden @ weight.T / temperature) at the targets, (T,). Neither pass holds T x V logits."""
    return _HeadLogprobs.apply(hidden, weight, targets, temperature)
