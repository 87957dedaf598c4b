"""The CPU kernels of kernels.c, attached to a model from outside.

They stand in for torch's own layers and never for ours, so they cannot overlook an edit to model.py. C checks no
bounds, so a layer hands any input that is not a plain fp32 matrix of the right width back to torch.
Shapes: T rows, C inputs, N outputs.
"""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_GCC = ["gcc", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
_FEW_ROWS = 128  # of a decode step


def attach_kernels(*models: nn.Module | None) -> None:
    """Only nn.Linear and nn.RMSNorm themselves change class. Subclasses, hooks and patched methods stay in force."""
    with_kernels = {nn.Linear: _Linear, nn.RMSNorm: _RMSNorm}
    for model in filter(None, models):
        for layer in model.modules():
            if type(layer) in with_kernels:
                layer.__class__ = with_kernels[type(layer)]


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if not _suits(x, weight) or torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        if len(x) <= _FEW_ROWS and not torch.is_grad_enabled():
            y = _few_rows(x, weight)
        elif beats_blas():
            y = _PendingMatmul.apply(x, weight)
            _matmul(x.detach(), weight.detach().T, out=y.detach())
        else:
            return super().forward(x)
        return y if self.bias is None else y + self.bias


class _PendingMatmul(torch.autograd.Function):
    """An empty tensor that has the gradient of x @ weight.T, for the caller to fill.

    So the inputs are saved before the work, as in torch's own matmul, and a recomputation can stop short of it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_empty(len(x), len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = _matmul(grad, weight, out=x.new_empty(x.shape)) if ctx.needs_input_grad[0] else None
        grad_weight = _matmul(grad.T, x, out=x.new_empty(weight.shape)) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


def _few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. No row depends on the others."""
    T, C = x.shape
    N = len(weight)
    y = x.new_empty(T, N)
    scratch = x.new_empty(T + 31, C)  # kernels.c lays x out anew, in whole blocks of up to 32 rows
    _call("linear", [x.contiguous(), weight.contiguous(), y, scratch], [T, N, C])
    return y


def _matmul(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """out = a @ b. A transposed matrix is read where it lies."""
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    _call("matmul", [a, b, out], [*a.stride(), *b.stride(), *out.shape, len(b)])
    return out


def beats_blas() -> bool:
    """Whether _matmul is the faster on this CPU. It goes by the make, since a timing could differ on resuming."""
    return bool(_library().beats_blas())


class _RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight
        if self.eps is None or gain is None or gain.dim() > 1 or not _suits(x, gain):
            return super().forward(x)
        if torch.is_grad_enabled():
            return _Norm.apply(x, gain, self.eps)
        return _norm(x, gain, self.eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps = float(eps)
        ctx.save_for_backward(x, gain)
        return _norm(x, gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        grad_x = x.new_empty(x.shape)
        grad_gain = x.new_zeros(torch.get_num_threads(), len(gain))  # each thread sums into its own row
        tensors = x.contiguous(), gain.contiguous(), grad.contiguous(), grad_x, grad_gain
        _call("norm_backward", tensors, [*x.shape, ctx.eps])
        return grad_x, grad_gain.sum(0), None


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    y = x.new_empty(x.shape)
    _call("norm", [x.contiguous(), gain.contiguous(), y], [*x.shape, float(eps)])
    return y


def _suits(x: Tensor, weight: Tensor) -> bool:
    fits = x.dim() == 2 and x.shape[1] == weight.shape[-1]
    plain = all(tensor.is_cpu and tensor.dtype is torch.float32 and tensor.numel() for tensor in (x, weight))
    return fits and plain and _library() is not None


def _call(name: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
    """Each kernel takes its pointers, then its numbers, then the number of threads."""
    kernel = getattr(_library(), name)
    if kernel.argtypes is None:
        kinds = [ctypes.c_double if isinstance(x, float) else ctypes.c_long for x in numbers]
        kernel.argtypes = [ctypes.c_void_p] * len(tensors) + kinds + [ctypes.c_long]
    kernel(*[x.data_ptr() for x in tensors], *numbers, torch.get_num_threads())


@cache
def _library() -> Any:
    """kernels.c, or None. It builds in under a second, so nothing stays on disk for another kind of CPU to find."""
    if sys.platform != "linux":  # elsewhere torch has another OpenMP, whose threads would compete with gcc's
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = f"{folder}/kernels.so"
            subprocess.run([*_GCC, Path(__file__).with_suffix(".c"), "-o", built], check=True)
            return ctypes.CDLL(built)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"note: the CPU is used less well, since gcc could not build kernels.c: {error}", file=sys.stderr)
        return None
