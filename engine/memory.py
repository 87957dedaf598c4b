"""How a rank stays within its memory, in the order of a run: the allocator, then sampling, then the update.

harness/estimate.py predicts what it will need.
"""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# The numbers of mallopt's options, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def tune_allocator(device: str = "auto") -> None:
    """Call this before the first tensor is made."""
    if device != "cpu" and torch.cuda.is_available():
        # The KV cache is made and freed at every step, which would fragment segments of a fixed size.
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # the older variable below would override the user's
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    elif platform.libc_ver()[0] == "glibc":
        # By default each large block goes back to the system, and the next tensor pays a page fault per 4 KB.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never shrink the heap
        libc.mallopt(_M_MMAP_MAX, 0)  # take large blocks from the heap too
        # transformers loads weights in threads. In heaps of their own, a model's worth of freed memory would lie idle.
        libc.mallopt(_M_ARENA_MAX, 1)


@contextmanager
def room_to_sample(model: nn.Module, reference: nn.Module | None) -> Iterator[None]:
    """The KV cache gets the memory of the reference model, and of the gradients, which are zeros between steps."""
    # Gradients are views of DDP's buckets, which must stay the same tensors. So only their storage goes.
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    sizes = {x.untyped_storage(): x.untyped_storage().nbytes() for x in gradients}
    shared = set(model.parameters())  # with LoRA, the reference is the policy's own base
    idle = [p for p in reference.parameters() if p not in shared] if reference else []
    with on_host(idle):
        for storage in sizes:
            storage.resize_(0)
        try:
            yield
        finally:
            for storage, size in sizes.items():
                storage.resize_(size)
            for x in gradients:
                x.zero_()


@contextmanager
def on_host(weights: Iterable[Tensor]) -> Iterator[None]:
    """These weights leave the GPU meanwhile."""
    homes = {weight: weight.device for weight in weights if weight.is_cuda}
    try:
        for weight in homes:
            _move(weight, "cpu")
        yield
    finally:
        for weight, device in homes.items():
            _move(weight, device)


def _move(weight: Tensor, device: torch.device | str) -> None:
    weight.data = weight.data.to(device, non_blocking=True)  # pinned, and in order with the GPU's other work


def recomputed(function: Callable[..., Tensor], *inputs: Any, **options: Any) -> Tensor:
    """Call the function, and keep only its inputs for the backward pass.

    That pass runs it again with the same random numbers, but skips a closing matmul, whose result it does not need.
    So recomputing an activation before a matmul is nearly free.
    """
    function = partial(function, **options)
    return checkpoint(function, *inputs, use_reentrant=False) if torch.is_grad_enabled() else function(*inputs)


@contextmanager
def out_of_memory_advice(doing: str, remedy: str) -> Iterator[None]:
    """If memory runs out all the same, name the flags that help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(f"out of memory while {doing}: {remedy}") from error
        raise
