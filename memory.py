"""How the process treats memory: keeping what it has freed, and saying what to change when it runs out."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def tune_allocator(device: str = "auto") -> None:
    """Call this before the first tensor is made."""
    if device != "cpu" and torch.cuda.is_available():  # the KV cache comes and goes, and must not leave holes
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # the older name would win over the user's
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    elif platform.libc_ver()[0] == "glibc":
        # By default each large block goes back to the system, and the next tensor pays a page fault per 4 KB.
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)


def _to_host(x: Tensor) -> Tensor:
    return x.to("cpu", non_blocking=True)  # pinned, and in order with the GPU's other work


@contextmanager
def _on_host(weights: Iterable[Tensor]) -> Iterator[None]:
    """Weights that idle leave the GPU meanwhile."""
    moved = [(weight, weight.device) for weight in weights if weight.is_cuda]
    try:
        for weight, _ in moved:
            weight.data = _to_host(weight.data)
        yield
    finally:
        for weight, device in moved:
            weight.data = weight.data.to(device, non_blocking=True)


@contextmanager
def _room_to_sample(model: nn.Module, reference: nn.Module | None) -> Iterator[None]:
    """The KV cache gets the memory of the reference model, and of the gradients, which are zeros between steps."""
    # Gradients are views of DDP's buckets, which must stay the same tensors. So only their storage goes.
    gradients, own = [p.grad for p in model.parameters() if p.grad is not None], set(model.parameters())
    sizes = {x.untyped_storage(): x.untyped_storage().nbytes() for x in gradients}
    with _on_host(p for p in (reference.parameters() if reference else ()) if p not in own):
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
def out_of_memory_advice(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(f"out of memory while {doing}: {remedy}") from error
        raise
