"""Candidates for a better use of a group's two sides. None is the paper's, and none changes the ratio.

Each gives every token a multiple of its answer's GRPO advantage, (N, L), which is never negative.
"""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

import bicc
from chat import Chat
from examples import parting
from model import Decoder
from passes import micro_batches
from update import Batch

_WRONG_HINTS = 2


def _contrast(batch: Batch, chat: Chat, model: Decoder) -> Tensor:
    """e = log π(token | q, a right sibling) - log mean π(token | q, a wrong sibling), or 0 without both.

    Both hints stand in the same words, so their effect on style cancels. An answer is never its own hint.
    """
    m, rows, prefixes, counts = batch.method, [], [], {}
    for row in batch.rows:
        g, own = batch.groups[row // batch.size], row % batch.size
        right, wrong = ([i for i in range(batch.size) if i != own and g.right[i] == side] for side in (True, False))
        for i in right[:1] + wrong[:_WRONG_HINTS] if right and wrong else []:
            room = model.config.window - len(g.prompt.ids) - m.max_new_tokens
            words = chat.words_only(g.group.answers[i])
            hint, _ = bicc.pack_context([words], len(words), room, chat.encode, "after_question")
            prefixes.append(bicc.conditioned_prompt(g.prompt.ids, g.prompt.question_end or len(g.prompt.ids), hint))
            rows.append(row)
            counts[row] = 1 + len(wrong[:_WRONG_HINTS])
    answers, e = [batch.answers[row] for row in rows], torch.zeros_like(batch.sampled)
    logp = e[rows]
    with torch.no_grad():
        for part in micro_batches(range(len(rows)), prefixes, answers, m.micro_batch_tokens):
            scores = model([prefixes[i] for i in part], [answers[i] for i in part], m.temperature)
            logp[part, : scores.shape[1]] = scores
    for row, hinted in zip(counts, logp.split([*counts.values()]) if counts else [], strict=True):
        e[row] = hinted[0] - hinted[1:].logsumexp(0) + math.log(len(hinted) - 1)
    return e


def _rlcsd(batch: Batch, e: Tensor) -> Tensor:
    """After RLCSD (arXiv 2606.11709): A + 0.5·tanh(e / 0.02), with A's sign kept."""
    A = batch.advantages.view(-1, 1)
    return (1 + 0.5 * (e / 0.02).tanh() / A).clamp(min=0).where(A != 0, 1)


def _agreement(batch: Batch, e: Tensor) -> Tensor:
    """Up to twice the advantage for a token that a hint from its own side favours, and down to none for the others."""
    return 2 * (e * batch.advantages.view(-1, 1).sign()).sigmoid()


def _likelihood(batch: Batch, e: Tensor) -> Tensor:
    """Each side keeps its total weight, and shares it among its distinct answers by their probability, not count."""
    credit, logp = torch.ones_like(e), batch.sampled.sum(1)
    for b, g in enumerate(batch.groups):
        for side in set(g.right):
            rows = [b * batch.size + i for i in range(batch.size) if g.right[i] == side]
            copies = Counter(tuple(batch.answers[row]) for row in rows)
            shares = logp[rows] - logp.new_tensor([copies[tuple(batch.answers[row])] for row in rows]).log()
            credit[rows] = len(rows) * shares.softmax(0)[:, None]
    return credit


_FORMS: dict[str, Callable[[Batch, Tensor], Tensor]] = {
    "rlcsd": _rlcsd,
    "agreement": _agreement,
    "parting": lambda batch, e: parting._credit(batch),
    "likelihood": _likelihood,
}
_HINTED = {"rlcsd", "agreement"}  # these read e
