"""A rank's memory: the allocator, room for the KV cache, the estimate of a run's peak, and advice."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from bicc import context_budget
from model import _MAX_LOGITS, Config, Decoder

_RUNTIME = {False: 0.6e9, True: 2e9}  # bytes beside our tensors: Python's, or a GPU's context, NCCL's and workspaces
_USABLE = 0.9  # of a GPU, by the time the KV cache has taken what is free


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


def _cache_bytes(cache_gb: float | None, gpu: torch.device | None) -> float:
    if not gpu:
        return (cache_gb or 1) * 1e9
    free, total = torch.cuda.mem_get_info(gpu)
    free += torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return min(free - (1 - _USABLE) * total, 1e9 * cache_gb if cache_gb else free)


def _slot_bytes(c: Config, length: int, itemsize: int, cuda: bool) -> int:
    """One answer's keys and values. With a GPU's many rows, the draw's buffers count too."""
    return c.layers * 2 * c.kv_heads * length * c.head_dim * itemsize + 40 * c.vocab_size * cuda


def _move(weight: Tensor, device: torch.device | None) -> None:
    weight.data = weight.data.to(device or "cpu", non_blocking=True)  # pinned, and in order with the GPU's other work


@contextmanager
def _on_host(weights: Iterable[Tensor]) -> Iterator[None]:
    """Weights that idle leave the GPU meanwhile."""
    moved = [(weight, weight.device) for weight in weights if weight.is_cuda]
    try:
        for weight, _ in moved:
            _move(weight, None)
        yield
    finally:
        for weight, device in moved:
            _move(weight, device)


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


@dataclass(frozen=True)
class _Plan:
    """What decides a rank's memory. The fields from `dtype` on are train.py's settings."""

    config: Config
    cuda: bool
    ranks: int
    prompt_tokens: int
    reference: bool
    dtype: str
    lora_rank: int
    bicc: bool
    context_share: float
    group_size: int
    prompts_per_step: int
    max_new_tokens: int
    variance_every: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    cache_gb: float | None
    memory_gb: float

    def estimate(self) -> tuple[float, float, float, int]:
        """GB always held, the peaks while sampling and updating, and how many answers are sampled at once.

        Every answer is taken to reach max_new_tokens. `python -m bench.counts` checks this against the code.
        """
        c, b, cuda = self.config, 4 if self.dtype == "float32" else 2, self.cuda
        q, kv, table = c.heads * c.head_dim, c.kv_heads * c.head_dim, c.vocab_size * c.width
        with torch.device("meta"):
            one = Decoder(replace(c, layers=1))
        blocks = c.layers * sum(p.numel() for p in one.blocks.parameters())
        P = blocks + sum(p.numel() for name, p in one.named_parameters() if not name.startswith("blocks."))
        if self.lora_rank:
            trained = self.lora_rank * c.layers * (7 * c.width + 2 * q + 2 * kv + 3 * c.mlp_width)
            frozen, reference, copies = b * P, 0, 0 if cuda else b * blocks
        else:
            trained, frozen, reference, copies = P, 0, b * P * self.reference, b * P * (b == 2)
        held = _RUNTIME[cuda] + frozen + reference + (4 + 8 / self.ranks) * trained  # with fp32 weights and Adam

        answers = -(-self.prompts_per_step // self.ranks) * self.group_size
        length = self.prompt_tokens + self.max_new_tokens
        slot = _slot_bytes(c, length, b, cuda)
        prefill = 3 * _slot_bytes(c, min(max(1024, self.prompt_tokens), answers * self.prompt_tokens), b, False)
        sampling = held - reference * cuda + copies
        free = min(_USABLE * 1e9 * self.memory_gb, 1e9 * self.memory_gb - prefill) - sampling
        bound = min(free, 1e9 * (self.cache_gb or self.memory_gb)) if cuda else 1e9 * (self.cache_gb or 1)
        rows = max(1, min(answers, int(bound // slot)))
        sampling = max(sampling + rows * slot + prefill, held + 4 * trained * (self.ranks > 1))  # or DDP's buckets

        prefix = self.prompt_tokens + self.bicc * context_budget(self.context_share, length, 0)
        row = min(c.window, prefix + self.max_new_tokens)  # one is never split
        tokens = max(row, min(self.micro_batch_tokens, answers * row))
        # A token's inputs to the two norms, gate and up, attention's q and output, and k and v, which answers copy.
        attention = 3 * q + 5 * kv if b == 2 or not cuda else 7 * q + kv
        layer = 8 * c.width + b * (2 * c.mlp_width + attention) + 8 * (q + kv) * c.qk_norm
        if self.activation_checkpointing:
            activations = tokens * (4 * c.width * c.layers + 2 * layer)
        else:  # with each matrix's cast copy
            activations = tokens * layer * c.layers + copies * (not self.lora_rank)
        logits = min(tokens * c.vocab_size, _MAX_LOGITS["cuda" if cuda else "cpu"])
        head = 12 * logits + (4 + b * (b == 2)) * table * (not self.lora_rank)  # log-softmax, and the gradients
        cached = (8 + b) * 2 * kv * c.layers * min(prefix, row)  # a prefix's keys and values, their copy and gradient
        updating = held + 4 * trained * (2 if self.variance_every else 1) + activations + head + cached
        return held / 1e9, sampling / 1e9, updating / 1e9, rows

    def fits(self) -> bool:
        return max(self.estimate()[1:3]) <= self.memory_gb

    def advice(self, half: str) -> str:
        """The mildest change of settings that fits, and the fewest ranks that do. `half` is the GPU's 16-bit dtype."""
        harmless: dict[str, Any] = {"activation_checkpointing": True, "cache_gb": None, "variance_every": 0}
        harmless["micro_batch_tokens"] = min(self.micro_batch_tokens, 2048 if self.cuda else 256)
        harmless |= {"dtype": half} if self.cuda and self.dtype == "float32" else {}
        harmless = {name: value for name, value in harmless.items() if getattr(self, name) != value}
        subsets = [dict(some) for n in range(len(harmless) + 1) for some in combinations(harmless.items(), n)]
        lora: dict[str, Any] = {"lora_rank": min(self.lora_rank or 16, 16)}
        shorter = [lora | {"max_new_tokens": self.max_new_tokens >> n} for n in (1, 2, 3) if self.max_new_tokens >> n]
        tried = (some | more for more in ({}, lora, *shorter) for some in subsets)
        found = next((changes for changes in tried if replace(self, **changes).fits()), {})
        flags = " ".join(
            f"--{name}={'auto' if value is None else str(value).lower()}"
            for name, value in found.items()
            if getattr(self, name) != value
        )
        ways = [f"with {flags}" + " and ten times the --lr" * ("lora_rank" in found and not self.lora_rank)] * bool(
            flags
        )
        more = (n for n in (2, 4, 8, 16) if self.cuda and n > self.ranks and replace(self, ranks=n).fits())
        ways += [f"on {n} GPUs" for n in [*more][:1]]
        return "It would fit " + ", or ".join(ways) if ways else "Use a smaller --model"


def _device_gb(device: torch.device) -> float:
    """What one rank has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / 1e9
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / 1e9
