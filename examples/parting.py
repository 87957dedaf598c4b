"""GRPO with no advantage after the token at which an answer has parted from every answer of the other side.

    python -m examples.parting config/equations.py --out_dir=out/parting

This form is ours, and not the paper's. From RLCSD (arXiv 2606.11709) it takes the idea of letting a group's two sides
reshape each token's advantage, and leaving the ratio alone. docs/results.md has what it scores.
"""

import sys
from os.path import commonprefix

import torch
from torch import Tensor

import train
import update
from update import Answer, Settings


def token_advantages(answer: Answer, group: list[Answer], settings: Settings) -> Tensor:
    """A up to the parting token, and 0 after it, where the group compares nothing."""
    advantages = torch.full_like(answer.sampler_logp, answer.advantage)
    shared = [len(commonprefix([answer.tokens, other.tokens])) for other in group if other.right != answer.right]
    if shared:
        advantages[max(shared) + 1 :] = 0
    return advantages


if __name__ == "__main__":
    update.token_advantages = token_advantages
    train.main(["--bicc=false", "--rcc=false", *sys.argv[1:]])
