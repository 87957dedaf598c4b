"""Sequences that share beginnings, as one row of tokens, and the attention over that row.

Shapes: T tokens, H heads, D head width.
"""

from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

import native


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], but with a backward pass that adds repeated rows in a fixed order, as an exact resume needs."""
    return F.embedding(index, x.flatten(1)).unflatten(1, x.shape[1:])


def count_tokens(sequences: Sequence[list[int]]) -> int:
    """The length of these sequences' Tree."""
    return sum(len(b) - len(commonprefix([a, b])) for a, b in pairwise([[], *sorted(sequences)]))


class Tree:
    """Sequences as one row of tokens in which every shared beginning stands once.

    That covers a system prompt, a group's question, each side's context, and answers that open alike. In sorted
    order, a sequence shares the most with the one before it, and adds one run of new tokens.
    """

    def __init__(self, sequences: Sequence[list[int]], device: torch.device, given: int = 0) -> None:
        """The first `given` tokens, which all must share, are left out: attention gets their keys from elsewhere."""
        tokens: list[int] = []
        positions: list[int] = []
        keys: list[int] = []  # each run's whole sequence, which is what it attends to
        self.paths: list[list[int]] = [[] for _ in sequences]  # where each sequence's tokens stand in the row
        self._runs, self._depths = [], []  # the length of each run, and of its sequence
        before: list[int] = []
        path: list[int] = []
        for i, sequence in sorted(enumerate(sequences), key=lambda item: item[1]):
            shared = len(commonprefix([before, sequence]))
            run = sequence[shared:]
            before, path = sequence, [*path[:shared], *range(len(tokens), len(tokens) + len(run))]
            self.paths[i] = path
            if run:
                tokens += run
                positions += range(shared, len(sequence))
                keys += path
                self._runs.append(len(run))
                self._depths.append(len(sequence))
        self._runs[0] -= given
        self.tokens, self.positions = torch.tensor([tokens[given:], positions[given:]], device=device)
        self._keys = torch.tensor(keys, device=device)
        self._masks: list[Tensor] = []

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One attention call a run, so the cost grows with the group's size and not with its square."""
        if q.requires_grad and native.takes(q, k, v):
            return _NativeBackward.apply(self, q, k, v.contiguous())  # as a view, v would keep all of qkv alive
        return self._attend(q, k, v)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.is_cuda:  # with enable_gqa, a mask can send CUDA to the kernel whose memory is quadratic
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        q, k, v = (x[None].transpose(1, 2) for x in (q, take(k, self._keys), take(v, self._keys)))
        self._masks = self._masks or self._causal_masks(q)
        runs = zip(q.split(self._runs, 2), k.split(self._depths, 2), v.split(self._depths, 2), self._masks, strict=True)
        y = [F.scaled_dot_product_attention(*run, enable_gqa=q.is_cpu).transpose(1, 2) for run in runs]
        return torch.cat(y, dim=1).squeeze(0)

    def _causal_masks(self, q: Tensor) -> list[Tensor]:
        shapes = zip(self._runs, self._depths, strict=True)
        if q.is_cuda:  # these are never filled in: they select the flash kernel's own causal mode
            return [causal_lower_right(run, depth) for run, depth in shapes]
        causal = torch.full((max(self._depths),) * 2, -torch.inf, dtype=q.dtype).triu_(1)
        return [causal[depth - run : depth, :depth] for run, depth in shapes]


class _NativeBackward(torch.autograd.Function):
    """The same attention, with native.c's backward pass. No run keeps copies of its keys, values and output.

    The forward pass stays torch's, so that it rounds as transformers does.
    """

    @staticmethod
    def forward(ctx: Any, tree: Tree, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.tree = tree
        ctx.save_for_backward(q, k, v)
        return tree._attend(q, k, v)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        tree, (q, k, v) = ctx.tree, ctx.saved_tensors
        keys, values = take(k, tree._keys), take(v, tree._keys)
        grad_q, *copies = native.attention_backward(q, keys, values, grad, tree._runs, tree._depths)
        grad_k, grad_v = (torch.zeros_like(k).index_add_(0, tree._keys, x) for x in copies)
        return None, grad_q, grad_k, grad_v
