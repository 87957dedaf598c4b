"""Building native.c for this CPU, and calling it. Callers first ask `takes`, and use torch if it says no."""

import ctypes
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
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


def _call(name: str, tensors: list[Tensor | None], numbers: Sequence[float]) -> None:
    """Each kernel takes its pointers, then its numbers, then the number of threads."""
    kernel = getattr(_build(), name)
    if kernel.argtypes is None:
        kinds = [ctypes.c_double if isinstance(x, float) else ctypes.c_long for x in numbers]
        kernel.argtypes = [ctypes.c_void_p] * len(tensors) + kinds + [ctypes.c_long]
    kernel(*[None if x is None else x.data_ptr() for x in tensors], *numbers, torch.get_num_threads())


def _require(fits: bool, *tensors: Tensor) -> None:
    """C checks no bounds."""
    if not fits:
        raise ValueError(f"the shapes {', '.join(str(tuple(x.shape)) for x in tensors)} do not fit")


def _rows(x: Tensor) -> Tensor:
    """x (T, H, D) with each token's values side by side. A slice of the heads already has that."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()


def linear(x: Tensor, weight: Tensor, gain: Tensor | None = None, eps: float = 0.0, gated: bool = False) -> Tensor:
    """h @ weight.T, where h is x, or x's RMS norm with `gain`, or SwiGLU of x. No row depends on the others."""
    T, (N, C) = x.shape[0], weight.shape
    _require(x.shape == (T, C << gated) and (gain is None or (gain.shape == (C,) and not gated)), x, weight)
    y, gain = x.new_empty(T, N), None if gain is None else gain.contiguous()
    _call(
        "linear", [x.contiguous(), gain, weight.contiguous(), y, x.new_empty(T + 31, C)], [T, N, C, gated, float(eps)]
    )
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


def norm_backward(x: Tensor, gain: Tensor, eps: float, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x (T, C) and of the gain. It overwrites `grad` with the norm's output."""
    T, C = x.shape
    _require(grad.shape == (T, C) and grad.is_contiguous() and gain.shape == (C,), x, gain, grad)
    grad_x, grad_gain = x.new_empty(T, C), x.new_zeros(torch.get_num_threads(), C)
    _call("norm_backward", [x.contiguous(), gain.contiguous(), grad, grad_x, grad_gain], [T, C, float(eps)])
    return grad_x, grad_gain.sum(0)


def swiglu_backward(x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of x (T, 2C). It overwrites `grad` (T, C) with SwiGLU's output."""
    T, C = grad.shape
    _require(x.shape == (T, 2 * C) and grad.is_contiguous(), x, grad)
    grad_x = x.new_empty(T, 2 * C)
    _call("swiglu_backward", [x.contiguous(), grad, grad_x], [T, C])
    return grad_x


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rope on x (T, H, D), with cos and the signed sin (T, 1, R)."""
    (T, H, D), R, x = x.shape, cos.shape[-1], _rows(x)
    _require(cos.shape == sin.shape == (T, 1, R) and R <= D and R % 2 == 0, x, cos, sin)
    y = x.new_empty(T, H, D)
    _call("rotate", [x, cos.contiguous(), sin.contiguous(), y], [T, H, D, R, x.stride(0)])
    return y


def softmax_(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """softmax(logits / temperature) in the place of the logits (T, V). Returns each row's logsumexp and entropy."""
    (T, V), log_z, entropy = logits.shape, *logits.new_empty(2, len(logits))
    _require(logits.is_contiguous(), logits)
    _call("softmax_rows", [logits, log_z, entropy], [T, V, float(temperature)])
    return log_z, entropy


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor, runs: list[int], depths: list[int]
) -> tuple[Tensor, ...]:
    """The gradients of q, k and v. Run r has the next runs[r] queries, which end the next depths[r] keys."""
    (_, H, D), K, longest = q.shape, k.shape[1], max(depths)
    fits = q.shape == grad.shape == (sum(runs), H, D) and k.shape == v.shape == (sum(depths), K, D) and H % K == 0
    _require(fits and all(0 < run <= depth for run, depth in zip(runs, depths, strict=True)), q, k, v, grad)
    q, k, v, grad = (F.pad(x, (0, -D % 32)).contiguous() if D % 32 else x.contiguous() for x in (q, k, v, grad))
    grads = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    scratch = q.new_empty(torch.get_num_threads(), 2, longest, 32)
    bounds = [torch.tensor([0, *accumulate(lengths)], device="cpu") for lengths in (runs, depths)]
    _call("attention_backward", [q, k, v, grad, *grads, scratch, *bounds], [len(runs), H, K, q.shape[2], D, longest])
    return tuple(x[..., :D] for x in grads)


def decode_attention(cache: list[Tensor], of: Tensor, at: Tensor) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
    """The attention of one decode step, over a cache of (2, slots, K, L, D) a layer. 32 must divide D.

    Slot s stores the key and value of the step's token of[s] at place at[s], and that token sees places 0 to at[s].
    """
    shape, tokens, of, at = cache[0].shape, set(of.tolist()), of.long().contiguous(), at.long().contiguous()
    (_, slots, K, L, D), T, busy = shape, len(tokens), len(at)
    fits = shape[0] == 2 and D % 32 == 0 and all(layer.shape == shape and layer.is_contiguous() for layer in cache)
    inside = len(of) == busy <= slots and tokens == set(range(T)) and all(0 <= place < L for place in at.tolist())
    _require(fits and inside, cache[0], of, at)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        H, q, k, v = q.shape[1], _rows(q), _rows(k), _rows(v)
        _require(q.shape == (T, H, D) and k.shape == v.shape == (T, K, D) and H % K == 0, q, k, v, cache[layer])
        y, scratch = q.new_empty(T, H, D), q.new_empty(torch.get_num_threads(), H, L)
        sizes = [q.stride(0), k.stride(0), v.stride(0), T, H, K, L, D, busy, slots]
        _call("decode_attention", [q, k, v, cache[layer], of, at, y, scratch], sizes)
        return y

    return attend
