"""The matrix products, where most of the time and memory go. Nothing here changes the maths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import native

_CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**26}  # logits held at once: within the cache, or enough to fill a GPU
_KEEP_LOGITS = 2**26  # at most this many wait for the backward pass, which recomputes the others
_FEW_ROWS = 128  # of a decode step, which native.c multiplies


def product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """a @ b, added to `total` if there is one. Not for autograd to follow."""
    if native.takes(a, b) and native.beats_blas() and (total is None or native.takes(total) and total.is_contiguous()):
        return native.matmul(a, b, total)
    if total is None:
        return a @ b
    return total.addmm_(a, b) if total.dtype == a.dtype else total.add_(a @ b)


class Linear(nn.Linear):
    """nn.Linear on (T, C) that computes in its input's dtype."""

    prepared: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.decodes(x):
            return self.decode(x)
        weight = self.weight.to(x.dtype) if self.prepared is None else self.prepared
        if not torch.is_grad_enabled() and x.dim() == 2 and native.takes(x, weight) and native.beats_blas():
            return product(x, weight.T, None if self.bias is None else self.bias.repeat(len(x), 1))
        return F.linear(x, weight, None if self.bias is None else self.bias.to(x.dtype))

    def decodes(self, x: Tensor) -> bool:
        if self.prepared is None or x.requires_grad or x.dim() != 2:
            return False
        return x.shape[0] <= _FEW_ROWS and native.takes(x, self.prepared, self.weight)

    def decode(self, x: Tensor, **before: Any) -> Tensor:
        y = native.linear(x, self.weight, **before)
        return y if self.bias is None else y.add_(self.bias)


@contextmanager
def prepared_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For decoding: convert each weight to the compute dtype once, and on the CPU multiply with native.c."""
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    try:
        for layer in layers:
            layer.prepared = layer.weight.detach().to(dtype)
        yield
    finally:
        for layer in layers:
            layer.prepared = None


def _slices(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(256, _CHUNK_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def _logits(hidden: Tensor, weight: Tensor) -> Tensor:
    return product(hidden, weight.to(hidden.dtype).T).float()


def _exp_(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """exp(logits / temperature - shift) in the logits' place, each row's shift, and its logsumexp; both (T, 1)."""
    if native.takes(logits):
        log_z = native.softmax_(logits, temperature)[0][:, None]
        return logits, log_z, log_z
    top = logits.div_(temperature).amax(1, keepdim=True)
    return logits.sub_(top).exp_(), top, top + logits.sum(1, keepdim=True).log()


def _find_targets(targets: Tensor, ids: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's column in this chunk, and whether it is really there; both (T, 1)."""
    column = targets[:, None] - ids.start
    clamped = column.clamp(0, logits.shape[1] - 1)
    return clamped, clamped == column


class _HeadLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, in_place: bool, keep: int
    ) -> Tensor:
        chosen = torch.zeros(len(hidden), 1, device=hidden.device)
        log_z = torch.full_like(chosen, -torch.inf)
        kept: list[Tensor] = []
        for ids in _slices(hidden, weight):
            logits = _logits(hidden, weight[ids])
            column, here = _find_targets(targets, ids, logits)
            chosen = torch.where(here, logits.gather(1, column) / temperature, chosen)
            exp, shift, part = _exp_(logits, temperature)
            log_z = torch.logaddexp(log_z, part)
            if len(hidden) * ids.stop <= keep:
                kept += exp, shift
        ctx.save_for_backward(hidden, weight, targets, log_z, *kept)
        ctx.temperature, ctx.in_place = temperature, in_place
        return (chosen - log_z).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, log_z, *kept = ctx.saved_tensors
        in_place = ctx.in_place and weight.grad is not None
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = weight.grad if in_place else torch.zeros_like(weight)
        scale = grad[:, None] / ctx.temperature
        for i, ids in enumerate(_slices(hidden, weight)):
            exp, shift = kept[2 * i : 2 * i + 2] or _exp_(_logits(hidden, weight[ids]), ctx.temperature)[:2]
            # d log p(y) / d logits = (onehot(y) - p) / temperature
            column, here = _find_targets(targets, ids, exp)
            grad_logits = (exp * (-scale * (shift - log_z).exp())).scatter_add_(1, column, scale * here)
            grad_logits = grad_logits.to(hidden.dtype)
            product(grad_logits, weight[ids].to(hidden.dtype), grad_hidden)
            product(grad_logits.T, hidden, grad_weight[ids])
        return grad_hidden.to(hidden.dtype), None if in_place else grad_weight, None, None, None, None


def head_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, in_place: bool = False
) -> Tensor:
    """log_softmax(hidden @ weight.T / temperature) at the targets, (T,), a slice of the vocabulary at a time.

    With `in_place`, the backward pass adds straight into an existing weight.grad, and hands autograd nothing.
    """
    keep = _KEEP_LOGITS if torch.is_grad_enabled() else 0
    return _HeadLogprobs.apply(hidden, weight, targets, temperature, in_place, keep)
