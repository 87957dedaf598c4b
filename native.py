"""Building native.c for this CPU, and calling it. Callers first ask `takes`, and use torch if it says no."""

import ctypes
import subprocess
import sys
import tempfile
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor


@cache
def _build(*flags: str) -> ctypes.CDLL | None:
    """That takes under a second, so nothing is kept on disk, where another kind of CPU might find it."""
    if sys.platform != "linux":  # elsewhere torch has another OpenMP, whose threads would compete with gcc's
        return None
    command = ["gcc", "-O3", "-march=native", "-fno-trapping-math", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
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
    return all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in tensors) and _build() is not None


def _call(name: str, tensors: list[Tensor], sizes: list[int]) -> None:
    pointers = [ctypes.c_void_p(x.data_ptr()) for x in tensors]
    getattr(_build(), name)(*pointers, *map(ctypes.c_long, sizes), ctypes.c_long(torch.get_num_threads()))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x (T, C) @ weight.T, without gradient. A row's result does not depend on the other rows."""
    (T, C), N = x.shape, weight.shape[0]
    if weight.shape != (N, C):
        raise ValueError(f"cannot multiply {tuple(x.shape)} by the transpose of {tuple(weight.shape)}")
    y = x.new_empty(T, N)
    _call("linear", [x.contiguous(), weight.contiguous(), y, x.new_empty(T + 31, C)], [T, N, C])
    return y


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, runs: list[int], depths: list[int]
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v. Run r has the next runs[r] queries, which end the next depths[r] keys."""
    (_, H, D), K, longest = q.shape, k.shape[1], max(depths)
    fits = q.shape == grad.shape == (sum(runs), H, D) and k.shape == v.shape == (sum(depths), K, D) and H % K == 0
    if not (fits and all(0 < run <= depth for run, depth in zip(runs, depths, strict=True))):
        raise ValueError(f"queries {tuple(q.shape)}, keys {tuple(k.shape)} and values {tuple(v.shape)} do not fit")
    q, k, v, grad = (F.pad(x, (0, -D % 32)).contiguous() if D % 32 else x.contiguous() for x in (q, k, v, grad))
    grads = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    scratch = q.new_empty(torch.get_num_threads(), 2, longest, 32)
    bounds = [torch.tensor([0, *accumulate(lengths)], device="cpu") for lengths in (runs, depths)]
    _call("attention_backward", [q, k, v, grad, *grads, scratch, *bounds], [len(runs), H, K, q.shape[2], D, longest])
    return tuple(x[..., :D] for x in grads)


def decode_attention(q: Tensor, cache: Tensor, slots: Tensor, at: Tensor) -> Tensor:
    """Query t of q (T, H, D) sees places 0 to at[t] of slots[t] in the cache (2, slots, K, L, D). 32 must divide D."""
    (T, H, D), (_, count, K, L, _) = q.shape, cache.shape
    fits = cache.shape == (2, count, K, L, D) and cache.is_contiguous() and H % K == D % 32 == 0
    inside = all(0 <= slot < count and 0 <= end < L for slot, end in zip(slots.tolist(), at.tolist(), strict=True))
    if not (fits and inside and len(at) == T):
        raise ValueError(f"queries {tuple(q.shape)} and their places do not fit the cache {tuple(cache.shape)}")
    y, scratch = q.new_empty(T, H, D), q.new_empty(torch.get_num_threads(), H // K, L)
    places = [x.long().contiguous() for x in (slots, at)]
    _call("decode_attention", [q.contiguous(), cache[0], cache[1], *places, y, scratch], [T, H, K, L, D])
    return y
