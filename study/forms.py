"""Candidates for a better use of a group's two sides. None is the paper's, and none changes the ratio.

Each gives the tokens of one answer their own advantages, (L,), which never have the opposite sign of GRPO's.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import bicc
import update
from engine.chat import Chat, Prompt
from examples import parting
from model import Model
from update import Answer, Settings

_WRONG_HINTS = 2


def contrast(group: list[Answer], prompt: Prompt, settings: Settings, chat: Chat, model: Model) -> list[Tensor]:
    """For each answer, e = log π(token | q, a right sibling) - log mean π(token | q, a wrong one), or 0 without both.

    Both hints stand in the same words, so their effect on style cancels. An answer is never its own hint.
    """
    room = model.config.window - len(prompt.ids) - settings.max_new_tokens

    def hinted(hint: Answer) -> list[int]:
        words = chat.words_only(hint.tokens)
        context, _ = bicc.pack_context([words], len(words), room, chat.encode, "after_question")
        return bicc.conditioned_prompt(prompt.ids, prompt.question_end or len(prompt.ids), context)

    hints = {}
    for answer in group:
        right = [other for other in group if other is not answer and other.right]
        wrong = [other for other in group if other is not answer and not other.right]
        hints[answer] = right[:1] + wrong[:_WRONG_HINTS] if right and wrong else []
    texts = [(hinted(hint), answer.tokens) for answer in group for hint in hints[answer]]
    scores = iter(update.score(model, texts, settings))

    contrasts = []
    for answer in group:
        e = torch.zeros_like(answer.sampler_logp)
        if hints[answer]:
            logp = torch.stack([next(scores) for _ in hints[answer]])
            e = logp[0] - logp[1:].logsumexp(0) + math.log(len(logp) - 1)
        contrasts.append(e)
    return contrasts


def _rlcsd(answer: Answer, group: list[Answer], e: Tensor) -> Tensor:
    """After RLCSD (arXiv 2606.11709): A + 0.5·tanh(e / 0.02), with A's sign kept."""
    shifted = answer.advantage + 0.5 * (e / 0.02).tanh()
    return shifted.where(shifted * answer.advantage > 0, 0)


def _agreement(answer: Answer, group: list[Answer], e: Tensor) -> Tensor:
    """Up to twice the advantage for a token that a hint from its own side favours, and down to none for the others."""
    return 2 * answer.advantage * (e * math.copysign(1, answer.advantage)).sigmoid()


def _parting(answer: Answer, group: list[Answer], e: Tensor) -> Tensor:
    return parting.token_advantages(answer, group, Settings())


def _likelihood(answer: Answer, group: list[Answer], e: Tensor) -> Tensor:
    """Each side keeps its total weight, and shares it among its distinct answers by their probability, not count."""
    side = [other for other in group if other.right == answer.right]
    logp = torch.stack([other.sampler_logp.sum() for other in side])
    copies = logp.new_tensor([sum(twin.tokens == other.tokens for twin in side) for other in side])
    shares = (logp - copies.log()).softmax(0)
    return (answer.advantage * len(side) * shares[side.index(answer)]).expand_as(e)


FORMS: dict[str, Callable[[Answer, list[Answer], Tensor], Tensor]] = {
    "rlcsd": _rlcsd,
    "agreement": _agreement,
    "parting": _parting,
    "likelihood": _likelihood,
}
HINTED = {"rlcsd", "agreement"}  # these read e
