"""Forward and backward passes within a budget of tokens. Nothing here changes the gradient.

A family is the rows that have one prefix: a group, or under BiCC one side of it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from model import Decoder, Lend
from tree import Tree, count_tokens, take


def micro_batches(
    rows: Sequence[int], prefixes: Sequence[list[int]], answers: Sequence[list[int]], budget: int
) -> Iterator[list[int]]:
    """Rows in batches of at most `budget` tokens, counting a shared beginning once. One row may exceed it alone."""

    def cost(part: list[int]) -> float:
        texts = [prefixes[row] + answers[row] for row in part]
        tokens = count_tokens(texts)
        return tokens + (sum(map(len, texts)) - tokens) / 16  # attention holds shared keys again for each answer

    def deal(family: list[int], count: int) -> list[list[int]]:
        parts = [[row] for row in family[:count]]
        for row in family[count:]:
            min(parts, key=lambda part: sum(len(answers[row]) for row in part)).append(row)
        return parts

    batch: list[int] = []
    last: list[int] = []
    spent = 0.0
    for _, members in groupby(sorted(rows, key=prefixes.__getitem__), key=prefixes.__getitem__):
        # Each pass has a fixed cost, so cut a family into as few parts as fit. Even ones need the least memory.
        family = sorted(members, key=lambda row: -len(answers[row]))
        deals = (deal(family, count) for count in range(1, len(family) + 1))
        for part in next(parts for parts in deals if all(len(p) == 1 or cost(p) <= budget for p in parts)):
            spent += cost(last + part) - cost(last)  # in sorted order, a part shares the most with the last
            if batch and spent > budget:
                yield batch
                batch, spent = [], cost(part)
            batch, last = batch + part, part
    if batch:
        yield batch


def run_passes(
    policy: nn.Module, passes: list[list[list[int]]], loss_of: Callable[[int, Lend | None], Tensor], budget: int
) -> float:
    """Add the gradient of loss_of(i) for each pass i, whose rows have the prefixes passes[i]. Returns the loss.

    The gradient is summed over the ranks, which wait for each other once.
    """
    ddp = policy if isinstance(policy, DistributedDataParallel) else None
    model, total = cast(Decoder, ddp.module if ddp else policy), 0.0

    def run(i: int, lend: Lend | None, sync: bool) -> None:
        # The graph ends with this call. Its small nodes would cut the freed heap into pieces too small for the next.
        nonlocal total
        with ddp.no_sync() if ddp and not sync else nullcontext():
            loss = loss_of(i, lend)
            (loss * (ddp.process_group.size() if ddp else 1)).backward()  # DDP averages
        total += loss.item()

    alone: dict[tuple[int, ...], list[int]] = {}  # for each prefix, the passes that have no other
    for i, (prefix, *others) in enumerate(passes):
        if len(prefix) > 1 and all(other == prefix for other in others):
            alone.setdefault(tuple(prefix), []).append(i)
    cut = [list(prefix) for prefix, parts in alone.items() if len(parts) > 1]
    room = budget // 8 if model.activation_checkpointing else budget  # a relay should weigh little beside a pass
    for together in micro_batches(range(len(cut)), cut, [[]] * len(cut), room):
        relay = _Relay(model, [cut[family] for family in together])
        for place, family in enumerate(together):
            for i in alone[tuple(cut[family])]:
                run(i, relay.lend(place), sync=False)
        relay.backward()
        del relay
    rest = sorted(set(range(len(passes))) - {i for prefix in cut for i in alone[tuple(prefix)]})
    for i in rest:
        run(i, None, sync=i == rest[-1])
    if not rest and (ddp or not passes):
        idle_backward(policy)
    return total


def idle_backward(policy: nn.Module) -> None:
    """A zero gradient from a one-token pass: a rank with nothing to learn must still join the all-reduce."""
    (policy([[0]], [[0]]).sum() * 0).backward()


class _Relay:
    """Prefixes whose answers fill several passes, and that need not go through the layers in each.

    Answers depend on their prefix only through its keys and values. So the passes borrow those, their gradients add
    up, and one last pass takes the sums back through the prefix. By the chain rule the total is the same.
    """

    def __init__(self, model: Decoder, prefixes: Sequence[list[int]]) -> None:
        self._model = model
        self._tree = Tree([prefix[:-1] for prefix in prefixes], model.device)  # the last token predicts, so it stays
        with torch.no_grad():
            self._kv = [kv.float().requires_grad_() for kv in model.keys_and_values(self._tree)]
        for kv in self._kv:  # made during a pass, these would leave holes in the heap
            kv.grad = torch.zeros_like(kv)

    def lend(self, index: int) -> Lend:
        """For Decoder.forward, on answers that all have prefixes[index]."""
        path = torch.tensor(self._tree.paths[index], device=self._model.device)

        def extend(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            lent = take(self._kv[layer], path).to(k.dtype)
            return torch.cat([lent[:, 0], k]), torch.cat([lent[:, 1], v])

        return extend

    def backward(self) -> None:
        """Call this after the borrowers' backward passes."""
        pairs = zip(self._model.keys_and_values(self._tree, in_place=True), self._kv, strict=True)
        total = torch.stack([(kv * cast(Tensor, lent.grad)).sum() for kv, lent in pairs]).sum()
        if total.requires_grad:  # not if only the head is trained
            total.backward()
