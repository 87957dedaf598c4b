"""GRPO with no advantage after the token at which an answer has parted from every answer of the other side.

    python -m examples.parting config/equations.py --out_dir=out/parting

This form is ours, and not the paper's. From RLCSD (arXiv 2606.11709) it takes the idea of letting a group's two sides
reshape each token's advantage, and leaving the ratio alone. docs/results.md has what it scores.
A run folder does not record the recipe, so resume with this command and not with train.py.
"""

import sys
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

import train
from update import Batch


def _credit(batch: Batch) -> Tensor:
    """Each token's multiple of its answer's advantage, (N, L). Past the parting token, the group compares nothing."""
    credit = torch.ones_like(batch.sampled)
    for row, answer in enumerate(batch.answers):
        g, own = batch.groups[row // batch.size], row % batch.size
        opposite = [other for other, side in zip(g.group.answers, g.right, strict=True) if side != g.right[own]]
        if opposite:
            credit[row, 1 + max(len(commonprefix([answer, other])) for other in opposite) :] = 0
    return credit


class _Parting(Batch):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._credit = _credit(self)


if __name__ == "__main__":
    train.Batch = _Parting  # type: ignore[assignment, misc]
    train.main(["--bicc=false", "--rcc=false", *sys.argv[1:]])
