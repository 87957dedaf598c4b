"""Counts for Qwen3-4B at the paper's size, with no GPU: the sampler's waves, the cache that it reads, and peak memory.

    python -m bench.counts

The trainer's own code runs on tensors that have shapes and no values (fake tensors), so these are not timings.
"""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import rollout
from bench.footprint import SHAPES
from bench.rank import Rank, answer_lengths
from engine import attention, memory
from engine.logprobs import MAX_LOGITS
from harness.estimate import RUNTIME_BYTES
from model import Config
from pretrained.decoder import parse_config
from tests import pretend

_LARGE = 2**20  # elements


class _Ledger(TorchDispatchMode):
    """Counts the bytes of live tensors. Large ones have no values, and whole numbers made from those are zeros."""

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        name = op.overloadpacket.__name__
        fake = any(isinstance(x, FakeTensor) for x in tensors)
        if name == "_flash_attention_forward":
            return (args[0].clone(),) * 5
        if fake and name in ("item", "_local_scalar_dense"):
            return 0
        if fake and op._schema.is_mutable and not isinstance(tree_leaves(args[0])[0], FakeTensor):
            return args[0]
        sizes = ()
        if name in ("empty", "zeros", "ones"):
            sizes = args[0]
        elif name in ("new_empty", "new_zeros", "new_ones"):
            sizes = args[1]
        large = torch.Size(sizes).numel() >= _LARGE
        with self.fake if fake or large else ExitStack():
            result = op(*args, **kwargs)
        if fake and not op._schema.is_mutable:
            result = tree_map_only(Tensor, _zeros_if_whole, result)
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and not x.is_sparse and x.device.type != "meta":
                self._note(x.untyped_storage())
        return result

    def _note(self, storage: Any) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.live += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)

    def resize(self, storage: Any, size: int) -> None:
        torch._C.StorageBase.resize_(storage, size)  # type: ignore[attr-defined]
        self._note(storage)

    def move(self, weight: Tensor, device: torch.device | str) -> None:
        """On the host, a weight has no bytes that count."""
        weight.data = weight.new_empty(()).expand(weight.shape) if device == "cpu" else weight.data.contiguous()

    def peak_gb(self) -> float:
        """Since the last call, with the allowance for what is not a tensor."""
        peak, self.peak = self.peak, self.live
        return (peak + RUNTIME_BYTES["cuda"]) / 1e9


def _zeros_if_whole(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.numel() >= _LARGE else torch.zeros(x.shape, dtype=x.dtype)


@contextmanager
def _with_flash(gb: float) -> Iterator[None]:
    with pretend.pretend_cuda(gb=gb), patch.object(attention, "has_flash"), patch.object(rollout, "has_flash"):
        yield


def peaks(config: Config, presets: str, ranks: int, gb: float, limit: int = 3072) -> dict[str, Any]:
    """The cache is made whole at once, so short answers show its peak. The update has a group at the limit."""
    ledger = _Ledger()
    with (
        _with_flash(gb),
        patch.object(torch.cuda, "mem_get_info", lambda _: (1e9 * gb - ledger.live - RUNTIME_BYTES["cuda"], 1e9 * gb)),
        patch.object(torch.UntypedStorage, "resize_", lambda storage, size: ledger.resize(storage, size)),
        patch.object(memory, "_move", ledger.move),
        patch.dict(MAX_LOGITS, cpu=MAX_LOGITS["cuda"]),
        patch.object(attention, "_causal_mask", return_value=None),  # flash attention makes no mask
        patch.object(rollout, "_BURST", 1),
        ledger,
    ):
        rank = Rank(config, f"{presets} --max_new_tokens={limit}", ranks, torch.device("cpu"))
        ledger.peak_gb()
        rows = rank.sample([1] * rank.answers, graphs=False)
        sampling = ledger.peak_gb()
        rank.update(limit)
    return {"answers": rank.answers, "counted": (sampling, ledger.peak_gb(), rows), "plan": rank.plan(gb)}


def cache_read(config: Config, presets: str, ranks: int, limit: int = 3072) -> float:
    """As a multiple of the need. That is the same at any width and depth, so a thin model runs, graphs and all."""
    thin = replace(config, vocab_size=200, width=8, mlp_width=8, layers=1, heads=1, kv_heads=1)
    read = []

    def flash(q: Tensor, *rest: Any, seqused_k: Tensor, **options: Any) -> tuple[Tensor, ...]:
        read.append(int(seqused_k.sum()))
        return tuple(torch.zeros_like(q) for _ in range(5))

    with patch.object(pretend, "_flash", flash), _with_flash(80):
        rank = Rank(thin, f"{presets} --max_new_tokens={limit}", ranks, torch.device("cpu"))
        lengths = answer_lengths(rank.answers, limit)
        rank.sample(lengths)
    return sum(read) / rank.needed_positions(lengths)


def main() -> None:
    warnings.simplefilter("ignore", UserWarning)  # torch lists the CUDA kernels that it cannot use
    config = parse_config(SHAPES["4B"], 0)
    line = "  {:9} {:.1f} GB sampling, {:.1f} updating; {} at once"
    for presets, ranks, gb in (("qwen3_4b paper", 4, 80), ("qwen3_4b_lora", 1, 24)):
        found = peaks(config, presets, ranks, gb)
        print(f"{presets}, on {ranks} x {gb} GB, with {found['answers']} answers a rank")
        print(
            line.format("counted", *found["counted"]), line.format("estimated", *found["plan"].estimate()[1:]), sep="\n"
        )
    print(f"the paper's rollout reads {cache_read(config, 'qwen3_4b paper', 4):.3f} times the cache that it needs")


if __name__ == "__main__":
    main()
