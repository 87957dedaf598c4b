"""Sequences that share beginnings, as one row of tokens, and the attention over that row.

Shapes: T tokens, H heads, D head width.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from os.path import commonprefix

import torch
import torch.nn.functional as F
from torch import Tensor


def take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], but with a backward pass that adds repeated rows in a fixed order, as an exact resume needs."""
    return F.embedding(index, x.flatten(1)).unflatten(1, x.shape[1:])


def count_tokens(sequences: Sequence[list[int]]) -> int:
    """The length of these sequences' Tree."""
    neighbours = pairwise([[], *sorted(sequences)])
    return sum(len(sequence) - len(commonprefix([previous, sequence])) for previous, sequence in neighbours)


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
        self._run_lengths: list[int] = []
        self._key_lengths: list[int] = []
        previous: list[int] = []
        path: list[int] = []
        for i, sequence in sorted(enumerate(sequences), key=lambda item: item[1]):
            shared = len(commonprefix([previous, sequence]))
            run = sequence[shared:]
            path = [*path[:shared], *range(len(tokens), len(tokens) + len(run))]
            self.paths[i] = path
            previous = sequence
            if run:
                tokens += run
                positions += range(shared, len(sequence))
                keys += path
                self._run_lengths.append(len(run))
                self._key_lengths.append(len(sequence))
        self._run_lengths[0] -= given
        self.tokens, self.positions = torch.tensor([tokens[given:], positions[given:]], device=device)
        self._keys = torch.tensor(keys, device=device)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        """Call `attention`, a Decoder's, once for each run. So the cost grows with a group's size, not its square."""
        queries = _heads_first(q).split(self._run_lengths, dim=2)
        keys = _heads_first(take(k, self._keys)).split(self._key_lengths, dim=2)
        values = _heads_first(take(v, self._keys)).split(self._key_lengths, dim=2)
        q_pos = self.positions.view(1, 1, -1, 1).split(self._run_lengths, dim=2)
        k_pos = torch.arange(max(self._key_lengths), device=q.device)
        outputs = []
        for run, length in enumerate(self._key_lengths):
            outputs.append(attention(layer, queries[run], keys[run], values[run], q_pos[run], k_pos[:length]))
        return torch.cat(outputs, dim=2).squeeze(0).transpose(0, 1)


def _heads_first(x: Tensor) -> Tensor:
    """(T, H, D) -> (1, H, T, D)"""
    return x[None].transpose(1, 2)
