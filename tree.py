"""Sequences that share beginnings, as one row of tokens, and the attention over that row.

Shapes: T tokens, H heads, D head width.
"""

from collections.abc import Callable, Sequence
from functools import partial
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

    def attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, attention: Callable[..., Tensor] | None = None
    ) -> Tensor:
        """One call of a Decoder's `attention` a run, so the cost grows with the group's size and not its square."""
        if attention is None:  # the released call, which names no model
            from model import Decoder

            attention = partial(Decoder.attention, None)  # type: ignore[arg-type]
        q, k, v = (x[None].transpose(1, 2) for x in (q, take(k, self._keys), take(v, self._keys)))  # (1, H, T, D)
        q_pos, k_pos = self.positions.view(1, 1, -1, 1), torch.arange(max(self._depths), device=q.device)
        parts = q.split(self._runs, 2), k.split(self._depths, 2), v.split(self._depths, 2), q_pos.split(self._runs, 2)
        y = [attention(layer, *run, k_pos[:depth]) for *run, depth in zip(*parts, self._depths, strict=True)]
        return torch.cat(y, dim=2).squeeze(0).transpose(0, 1)
