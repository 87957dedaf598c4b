"""SDPO mixed with GRPO: the policy, shown a right answer of the same group, is its own teacher.

    python -m examples.sdpo config/equations.py --out_dir=out/sdpo

A token's advantage is 0.9·A + 0.1·(log π(token | q, a right sibling) - log π(token | q)). No gradient goes through the
pass with the hint. The hint's wording is ours. docs/results.md has what it scores.
"""

import sys
from weakref import WeakKeyDictionary

from torch import Tensor

import train
import update
from engine.chat import Chat
from model import Model
from rollout import Group
from update import Answer, Groups, Settings

TEACHER_SHARE = 0.1
OPENING = "\n\nA correct answer to the question above:\n"
CLOSING = "\n\nNow give your own answer.\n"

teacher_logp: WeakKeyDictionary[Answer, Tensor] = WeakKeyDictionary()
plain_prepare = update.prepare


def prepare(graded: list[Group], settings: Settings, chat: Chat, model: Model, reference: Model | None) -> Groups:
    """Also score each answer after the first right answer of its group other than itself, if the window has room."""
    groups = plain_prepare(graded, settings, chat, model, reference)
    texts = {}
    for group in graded:
        ids = group.prompt.ids
        at = group.prompt.question_end
        for answer in group.rewarded:
            siblings = [other for other in group.rewarded if other.right and other is not answer]
            if not siblings:
                continue
            hint = chat.encode(OPENING) + chat.words_only(siblings[0].tokens) + chat.encode(CLOSING)
            if len(ids) + len(hint) + len(answer.tokens) <= model.config.window:
                texts[answer] = (ids[:at] + hint + ids[at:], answer.tokens)
    teacher_logp.update(zip(texts, update.score(model, list(texts.values()), settings), strict=True))
    return groups


def token_advantages(answer: Answer, group: list[Answer], settings: Settings) -> Tensor:
    """Without a hint, the teacher is the policy itself."""
    gain = teacher_logp.get(answer, answer.old_logp) - answer.old_logp
    return (1 - TEACHER_SHARE) * answer.advantage + TEACHER_SHARE * gain


if __name__ == "__main__":
    update.prepare = prepare
    update.token_advantages = token_advantages
    train.main(["--bicc=false", "--rcc=false", *sys.argv[1:]])
