"""Building native.c for this CPU, and calling it. Callers first ask `takes`."""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from layers import rotate as rotate
from layers import swiglu


@cache
def _build(*flags: str) -> ctypes.CDLL | None:
    """That takes under a second, so nothing is kept on disk, where another kind of CPU might find it."""
    if sys.platform != "linux":  # elsewhere torch has another OpenMP, whose threads would compete with gcc's
        return None
    command = ["gcc", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), f"{folder}/native.so"
            subprocess.run([*command, *flags, source, "-o", library], check=True, capture_output=True)
            return ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", b"").decode(errors="replace").strip() or error
        print(f"note: the CPU is used less well, since gcc could not build native.c: {cause}", file=sys.stderr)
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


def linear(x: Tensor, weight: Tensor, gain: Tensor | None = None, eps: float = 0.0, gated: bool = False) -> Tensor:
    """x @ weight.T, for few rows. No row depends on the others. `gain` and `gated` put a norm or SwiGLU before it."""
    T, (N, C) = x.shape[0], weight.shape
    _require(x.shape == (T, C << gated) and (gain is None or (gain.shape == (C,) and not gated)), x, weight)
    x, y = swiglu(x) if gated else x if gain is None else _norm(x, gain, eps), x.new_empty(T, N)
    _call("linear", [x.contiguous(), weight.contiguous(), y, x.new_empty(T + 31, C)], [T, N, C])
    return y


def beats_blas() -> bool:
    """Whether `matmul` is the faster on this CPU. It goes by the make, since a timing could differ on resuming."""
    library = _build()
    return library is not None and bool(library.beats_blas())


def matmul(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """a @ b, added to `total` if there is one. A transposed matrix is read where it lies."""
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N) if total is None else total
    _require(b.shape == (K, N) and c.shape == (M, N) and c.is_contiguous(), a, b, c)
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    _call("matmul", [a, b, c], [*a.stride(), *b.stride(), M, N, K, total is not None])
    return c


def _norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    _require(x.shape[1:] == gain.shape, x, gain)
    y = x.new_empty(x.shape)
    _call("norm", [x.contiguous(), gain.contiguous(), y], [*x.shape, float(eps)])
    return y


def norm_backward(x: Tensor, gain: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x (T, C) and of the gain. It overwrites `grad` with the norm's output."""
    T, C = x.shape
    _require(grad.shape == (T, C) and grad.is_contiguous() and gain.shape == (C,), x, gain, grad)
    grad_x, grad_gain = x.new_empty(T, C), x.new_zeros(torch.get_num_threads(), C)
    _call("norm_backward", [x.contiguous(), gain.contiguous(), grad, grad_x, grad_gain], [T, C, float(eps)])
    return grad_x, grad_gain.sum(0)


# Released names, in plain torch. The trainer calls none of them.


def swiglu_backward(x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of x (T, 2C). It overwrites `grad` (T, C) with SwiGLU's output."""
    y, grad_x = torch.autograd.functional.vjp(swiglu, x, grad)
    grad.copy_(y)
    return grad_x


def softmax_(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """softmax(logits / temperature) in the place of the logits (T, V). Returns each row's logsumexp and entropy."""
    z = logits.detach().double() / temperature
    return z.logsumexp(1).float(), torch.special.entr(logits.detach().copy_(z.softmax(1))).sum(1)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal, with the queries (T, H, D) ending the sequence of keys (S, K, D)."""
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, runs: list[int], depths: list[int]
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v. Run r has the next runs[r] queries, which end the next depths[r] keys."""

    def forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat([*map(_attention, q.split(runs), k.split(depths), v.split(depths))])

    return torch.autograd.functional.vjp(forward, (q, k, v), grad)[1]


def decode_attention(cache: list[Tensor], of: Tensor, at: Tensor) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
    """Slot s of a cache (2, slots, K, L, D) stores token of[s]'s key and value at at[s], and it sees up to there."""

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        y = torch.empty_like(q)
        for slot, (token, end) in enumerate(zip(of.tolist(), at.tolist(), strict=True)):
            cache[layer][:, slot, :, end] = torch.stack([k[token], v[token]])
            y[token] = _attention(q[token, None], *cache[layer][:, slot, :, : end + 1].transpose(1, 2))[0]
        return y

    return attend
