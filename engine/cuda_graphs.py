"""Decode steps on a GPU, replayed as CUDA graphs."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

_MIN_ROWS = 8
_LENGTH_STEP = 256


@cache
def note(text: str) -> None:
    """Say once that a fast path is not taken. Only the first line is shown, since CUDA's errors run on."""
    print(f"note: {text.splitlines()[0]}", flush=True)


def rounded_shape(rows: int, length: int) -> tuple[int, int]:
    """A graph serves one shape. So rows are rounded up to a power of two, and the length to a multiple of 256."""
    rows = max(_MIN_ROWS, 1 << (rows - 1).bit_length())
    return rows, length + -length % _LENGTH_STEP


class Graphs:
    """A graph repeats a step's kernels, but not its Python. So it is kept only if it does what eager steps do."""

    def __init__(self, enabled: bool, state: Sequence[Tensor], kv_cache: Sequence[Tensor]) -> None:
        """A step changes `state` and `kv_cache`, in place."""
        self.enabled = enabled
        self._state = state
        self._kv_cache = kv_cache
        self._graph: torch.cuda.CUDAGraph | None = None
        self._shape = (0, 0)  # of that graph

    def clear(self) -> None:
        self._graph = None

    def fastest(self, step: Callable[[], None], shape: tuple[int, int]) -> Callable[[], None]:
        """The replay of this step, or the step itself if it cannot be replayed."""
        if self.enabled and shape != self._shape:
            self.clear()  # a graph keeps a whole step's buffers, and the next one's trial steps need that memory
            self._shape = shape
            try:
                self._graph = self._capture(step)
            except RuntimeError as error:
                self.enabled = False
                for layer in self._kv_cache:  # a wrong replay may have left NaN past the rows' ends
                    layer.nan_to_num_()
                note(f"sampling goes on without CUDA graphs: {error}")
        return self._graph.replay if self._graph else step

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        expected = self._tried(step)  # this also warms the kernels up

        # During the capture, a wait for the GPU would do lasting harm. So a trial looks for one first.
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._tried(step)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
            step()
        close = partial(torch.allclose, rtol=0, atol=1e-3)
        if not all(map(close, self._tried(graph.replay), expected)):
            raise RuntimeError("a replay differs from eager steps")
        return graph

    def _tried(self, step: Callable[[], object]) -> list[Tensor]:
        """The state after two steps, which are then taken back. What they put in the cache will be written again."""
        before = [x.clone() for x in self._state]
        try:
            step()
            step()
            return [x.clone() for x in self._state]
        finally:
            for x, saved in zip(self._state, before, strict=True):
                x.copy_(saved)
