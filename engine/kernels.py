"""The CPU kernels, attached to a model from outside. They stand in for torch's own layers, never for ours."""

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

_FEW_ROWS = 128  # of a decode step


def attach_kernels(*models: nn.Module | None) -> None:
    """Only nn.Linear and nn.RMSNorm themselves change class. Subclasses, hooks and patched methods stay in force."""
    native_classes = {nn.Linear: _NativeLinear, nn.RMSNorm: _NativeNorm}
    for model in filter(None, models):
        for layer in model.modules():
            if type(layer) in native_classes:
                layer.__class__ = native_classes[type(layer)]


class _NativeLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        decoding = x.shape[0] <= _FEW_ROWS and not torch.is_grad_enabled()
        suits = x.dim() == 2 and takes(x, weight) and not torch.is_autocast_enabled("cpu")
        if suits and decoding:
            y = linear(x, weight)
        elif suits and beats_blas():
            y = _Zeros.apply(x, weight)
            matmul(x.detach(), weight.detach().T, y.detach())
        else:
            return super().forward(x)
        return y if self.bias is None else y + self.bias


class _Zeros(torch.autograd.Function):
    """Zeros that have the gradient of x @ weight.T, for the caller to add that matmul to.

    So the inputs are saved before the work, as in torch's own matmul, and a recomputation can stop short of it.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_zeros(len(x), len(weight))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = matmul(grad, weight) if ctx.needs_input_grad[0] else None
        grad_weight = matmul(grad.T, x) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


class _NativeNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2 or self.eps is None or self.weight is None or not takes(x, self.weight):
            return super().forward(x)
        if torch.is_grad_enabled():
            return _Norm.apply(x, self.weight, self.eps)
        return norm(x, self.weight, self.eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain)
        return norm(x, gain, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        grad_x, grad_gain = norm_backward(x, gain, ctx.eps, grad.contiguous().clone())
        return grad_x, grad_gain, None


@cache
def _build(*flags: str) -> ctypes.CDLL | None:
    """That takes under a second, so nothing is kept on disk, where another kind of CPU might find it."""
    if sys.platform != "linux":  # elsewhere torch has another OpenMP, whose threads would compete with gcc's
        return None
    command = ["gcc", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(__file__).with_suffix(".c")
            library = f"{folder}/native.so"
            subprocess.run([*command, *flags, source, "-o", library], check=True, capture_output=True)
            return ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode(errors="replace").strip() or error
        print(f"note: the CPU is used less well, since gcc could not build kernels.c: {cause}", file=sys.stderr)
        return None


def takes(*tensors: Tensor) -> bool:
    return all([x.is_cpu and x.dtype is torch.float32 and x.numel() for x in tensors]) and _build() is not None


def _call(name: str, tensors: Sequence[Tensor], numbers: Sequence[float]) -> None:
    """Each kernel takes its pointers, then its numbers, then the number of threads."""
    kernel = getattr(_build(), name)
    if kernel.argtypes is None:
        kinds = [ctypes.c_double if isinstance(x, float) else ctypes.c_long for x in numbers]
        kernel.argtypes = [ctypes.c_void_p] * len(tensors) + kinds + [ctypes.c_long]
    kernel(*[x.data_ptr() for x in tensors], *numbers, torch.get_num_threads())


def _require(fits: bool, *tensors: Tensor) -> None:
    """C checks no bounds."""
    if not fits:
        raise ValueError(f"the shapes {', '.join(str(tuple(x.shape)) for x in tensors)} do not fit")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for few rows. No row depends on the others."""
    N, C = weight.shape
    T = x.shape[0]
    _require(x.shape == (T, C), x, weight)
    y = x.new_empty(T, N)
    scratch = x.new_empty(T + 31, C)  # kernels.c lays x out anew, in whole blocks of up to 32 rows
    _call("linear", [x.contiguous(), weight.contiguous(), y, scratch], [T, N, C])
    return y


def beats_blas() -> bool:
    """Whether `matmul` is the faster on this CPU. It goes by the make, since a timing could differ on resuming."""
    library = _build()
    return library is not None and bool(library.beats_blas())


def matmul(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """a @ b, added to `total` if there is one. A transposed matrix is read where it lies."""
    M, K = a.shape
    N = b.shape[1]
    c = a.new_empty(M, N) if total is None else total
    _require(b.shape == (K, N) and c.shape == (M, N) and c.is_contiguous(), a, b, c)
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    _call("matmul", [a, b, c], [*a.stride(), *b.stride(), M, N, K, total is not None])
    return c


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    _require(x.shape[1:] == gain.shape, x, gain)
    y = x.new_empty(x.shape)
    _call("norm", [x.contiguous(), gain.contiguous(), y], [*x.shape, float(eps)])
    return y


def norm_backward(x: Tensor, gain: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x (T, C) and of the gain. It overwrites `grad` with the norm's output."""
    T, C = x.shape
    _require(grad.shape == (T, C) and grad.is_contiguous() and gain.shape == (C,), x, gain, grad)
    grad_x = x.new_empty(T, C)
    grad_gain = x.new_zeros(torch.get_num_threads(), C)  # each thread sums into its own row
    _call("norm_backward", [x.contiguous(), gain.contiguous(), grad, grad_x, grad_gain], [T, C, float(eps)])
    return grad_x, grad_gain.sum(0)
