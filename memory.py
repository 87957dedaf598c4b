"""How the process treats memory: keeping what it has freed, and saying what to change when it runs out."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system, and the next tensor then pays a page fault per 4 KB."""
    if platform.libc_ver()[0] == "glibc" and not torch.cuda.is_available():
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_trim_threshold, -1)
        libc.mallopt(m_mmap_max, 0)


@contextmanager
def out_of_memory_advice(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise MemoryError(f"out of memory while {doing}: {remedy}") from error
        raise
