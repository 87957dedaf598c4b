"""The CUDA branches on the CPU, with real values: for tests and bench/. It has no real kernels, and no NCCL.

torchrun --nproc_per_node=2 -m tests.pretend train.py --dtype=bfloat16 ...
"""

import runpy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.attention import has_flash
from engine.cuda_graphs import note

_FOLDERS = ("", "engine", "harness", "pretrained")  # of the trainer, below its root
_HOST_WORK = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "lift_fresh"}


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: the recorded operations run again on the same tensors, with no Python of ours."""

    def __init__(self) -> None:
        super().__init__()
        self._operations: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        kwargs = kwargs or {}
        if name in _HOST_WORK or (name.startswith("index") and torch.bool in map(_dtype, tree_leaves(args[1]))):
            raise RuntimeError(f"{name} waits for the host")
        result = args[0] if op._schema.is_mutable else op(*args, **kwargs)  # capturing runs nothing
        self._operations.append((op, args, kwargs, result))
        return result

    def pool(self) -> None:
        return None

    @torch.inference_mode()
    def replay(self) -> None:
        for op, args, kwargs, results in self._operations:
            for kept, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                if kept.data_ptr() != new.data_ptr():  # not a view
                    kept.copy_(new)


def _dtype(x: Any) -> Any:
    return getattr(x, "dtype", None)


def _flash(q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, *rest: Any, **options: Any) -> Any:
    """What torch documents for packed sequences with seqused_k, one at a time, and the kernel's own demands."""
    used = options["seqused_k"]
    if q.dtype == torch.float32 or q.shape[2] % 8:
        raise RuntimeError("flash attention takes half precision, and heads whose width is a multiple of 8")
    assert {x.dtype for x in (q_starts, k_starts, used)} == {torch.int32} and {x.stride(2) for x in (q, k, v)} == {1}
    assert (q_starts.diff() == rest[0]).all() and (used <= k_starts.diff()).all() and used.max() <= rest[1]
    rows = []
    for query, start, count in zip(q[:, :, None], k_starts.tolist(), used.tolist(), strict=False):
        keys, values = (x[start : start + count].transpose(0, 1) for x in (k, v))
        rows.append(F.scaled_dot_product_attention(query, keys, values, scale=options.get("scale"), enable_gqa=True))
    return torch.stack(rows)[:, :, 0], *(q.new_empty(0) for _ in range(4))


def _flash_takes(params: Any) -> bool:
    return params.attn_mask is None and params.query.dtype != torch.float32


def _efficient_takes(params: Any) -> bool:
    return not params.enable_gqa and params.query.shape[3] * params.query.itemsize % 16 == 0


@contextmanager
def pretend_cuda(root: Path = Path(__file__).parent.parent, gb: float = 80) -> Iterator[None]:
    """Tensors tell the source files in `root` that they are on a GPU. torch's own code hears the truth."""
    ours = {root.resolve() / folder for folder in _FOLDERS}

    @cache
    def is_ours(file: str) -> bool:
        return Path(file).is_file() and Path(file).resolve().parent in ours

    def asked_by_us() -> bool:
        return is_ours(sys._getframe(2).f_code.co_filename)

    answers = {"mem_get_info": (gb * 1e9, gb * 1e9), "memory_reserved": 0, "memory_allocated": 0}
    answers |= {"get_sync_debug_mode": 0, "set_sync_debug_mode": None}
    with ExitStack() as stack:
        stack.enter_context(patch.object(Tensor, "is_cuda", property(lambda _: asked_by_us())))
        stack.enter_context(
            patch.object(Tensor, "is_cpu", property(lambda x: x.device.type == "cpu" and not asked_by_us()))
        )
        stack.enter_context(patch.multiple(torch.cuda, CUDAGraph=Recording, graph=lambda graph, *_, **__: graph))
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, return_value=answer))
        kernels: dict[str, Any] = {
            "can_use_flash_attention": _flash_takes,
            "can_use_efficient_attention": _efficient_takes,
        }
        stack.enter_context(patch.multiple(torch.backends.cuda, **kernels))
        aten = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        aten.impl("_flash_attention_forward", _flash, "CPU")
        for remembered in (has_flash, note):
            remembered.cache_clear()
            stack.callback(remembered.cache_clear)
        yield


if __name__ == "__main__":
    sys.argv.pop(0)
    with pretend_cuda():
        runpy.run_path(sys.argv[0], run_name="__main__")
