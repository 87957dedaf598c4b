"""The matrix products, where most of the time and memory go. Nothing here changes the maths."""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CHUNK_LOGITS = {"cpu": 2**20, "cuda": 2**26}  # logits held at once: within the cache, or enough to fill a GPU
_FEW_ROWS = 128  # up to here matmul.c is faster than the BLAS


class Linear(nn.Linear):
    """nn.Linear on (T, C) that computes in its input's dtype."""

    prepared: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype) if self.prepared is None else self.prepared
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return (F.linear if self.prepared is None else _decode_linear)(x, weight, bias)


@contextmanager
def prepared_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """For decoding: convert each weight to the compute dtype once, and on the CPU multiply with matmul.c."""
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    try:
        for layer in layers:
            layer.prepared = layer.weight.detach().to(dtype)
        yield
    finally:
        for layer in layers:
            layer.prepared = None


def _decode_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear. The C code checks nothing, so all that it cannot take goes to torch."""
    plain = x.is_cpu and weight.is_cpu and x.dtype == weight.dtype == torch.float32 and not x.requires_grad
    if not (plain and x.shape[1:] == weight.shape[1:] and 0 < len(x) <= _FEW_ROWS and (kernel := _compile())):
        return F.linear(x, weight, bias)
    (T, C), N = x.shape, weight.shape[0]
    x, weight, y, scratch = x.contiguous(), weight.contiguous(), x.new_empty(T, N), x.new_empty(T + 31, C)
    kernel(x.data_ptr(), weight.data_ptr(), y.data_ptr(), scratch.data_ptr(), T, N, C, torch.get_num_threads())
    return y if bias is None else y.add_(bias)


@cache
def _compile(*flags: str) -> Callable[..., None] | None:
    """matmul.c, built for this very CPU. That takes a quarter of a second, so nothing is kept on disk."""
    if sys.platform != "linux":  # elsewhere torch has another OpenMP, whose threads would compete with gcc's
        return None
    command = ["gcc", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", *flags]
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/matmul.so"
            subprocess.run([*command, Path(__file__).with_suffix(".c"), "-o", library], check=True, capture_output=True)
            kernel = ctypes.CDLL(library).linear
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode(errors="replace").strip() or error
        print(f"note: sampling is slower, since gcc could not build matmul.c: {cause}", file=sys.stderr)
        return None
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 4 + [ctypes.c_long] * 4, None
    return kernel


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
