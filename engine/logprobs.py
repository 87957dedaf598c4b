"""From a model's last hidden states to each answer's log-probs, with the logits made a chunk at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from engine.memory import recomputed

PrefixCache = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]  # layer, k, v -> both with a prefix's in front
PerToken = Callable[[Tensor, Tensor], Tensor]  # logits (T, V), the tokens that came next (T,) -> (T, ...)

MAX_LOGITS = {"cpu": 2**26, "cuda": 2**27}  # the most that are made at once


def token_scores(model: Any, hidden: Tensor, targets: Tensor, temperature: float, extra: PerToken | None) -> Tensor:
    """Each target's log-prob under model.logits(hidden), as (T, 1). The values of `extra` follow in further columns."""

    def score(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = model.logits(hidden)
        if temperature != 1:
            logits = logits / temperature
        logp = logits.log_softmax(1).gather(1, targets[:, None])
        return torch.column_stack([logp, extra(logits, targets)]) if extra else logp

    # Only the last chunk keeps its logits for the backward pass.
    size = max(1, MAX_LOGITS[hidden.device.type] // model.config.vocab_size)
    *chunks, last = zip(hidden.split(size), targets.split(size), strict=True)
    scores = [recomputed(score, *chunk) for chunk in chunks]
    return torch.cat([*scores, score(*last)])


def by_answer(scores: Tensor, answers: Sequence[list[int]]) -> Tensor:
    """The token_scores of all answers, one after another -> one row an answer, padded with zeros."""
    rows = scores.squeeze(1).split([len(answer) for answer in answers])
    return pad_sequence(list(rows), batch_first=True)
