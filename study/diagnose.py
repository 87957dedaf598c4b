"""Where does BiCC's weight w fall, and which tokens lose their gradient?

A token is decisive if its answer parts there from an answer with the opposite verdict. The model is not trained:
these are the ratios of a rollout's first update. A token's gradient is the length of the gradient on its logits.
"""

from dataclasses import replace
from os.path import commonprefix
from pathlib import Path

import torch
from torch import Tensor

import bicc
from chat import Chat
from configurator import InputError
from data import load_problems
from grading import Graded, Grader
from model import Decoder
from pretrained import find_model, load_model
from rollout import Sampling, sample
from update import Batch, Method


def _decisive(g: Graded, width: int) -> Tensor:
    """(G, width), true where an answer first differs from some answer of the other side."""
    marks = torch.zeros(len(g.right), width, dtype=torch.bool)
    for i, (answer, side) in enumerate(zip(g.group.answers, g.right, strict=True)):
        for other in (a for a, right in zip(g.group.answers, g.right, strict=True) if right != side):
            marks[i, len(commonprefix([answer, other]))] = True
    return marks


def _tokens(batch: Batch, model: Decoder) -> dict[str, Tensor]:
    """Per token: log w, whether it is clipped, and its gradient with and without the context."""
    m, mask, advantages = batch.method, batch.mask, batch.advantages.flatten()
    logp = batch.score(model, batch.prefixes).requires_grad_()
    terms, clipped = bicc.surrogate(m.algo, logp, batch.sampled, advantages, mask, m.clip, m.dual_clip)
    (slope,) = torch.autograd.grad(terms.sum(), logp)
    # d log p(y) / d logits is onehot(y) - p, whose 1-norm is 2·(1 - p(y)).
    lengths = mask.sum(1, keepdim=True)
    with_context = slope.abs() * -logp.detach().expm1() / lengths
    plain = advantages.abs()[:, None] * -batch.sampled.expm1() / lengths
    return {"log_w": logp.detach() - batch.sampled, "clipped": clipped, "bicc": with_context, "grpo": plain}


def diagnose(model_name: str, data: Path, max_new_tokens: int) -> list[dict[str, str | float]]:
    """One row for each context, side and kind of token, over the mixed groups of the first 200 problems."""
    source, grader = find_model(model_name), Grader(strict=False)
    chat, model = Chat(source), load_model(source, torch.device("cpu"), trainable=False)
    prompts = [chat.prompt(problem) for problem in load_problems(str(data), instruction="")[:200]]
    keys = [(0, i) for i in range(len(prompts))]
    sampled = sample(model, [p.ids for p in prompts], keys, 8, Sampling(max_new_tokens, chat.stop_ids))
    groups = [g for p, group in zip(prompts, sampled, strict=True) if (g := grader.grade(chat, p, group)).mixed]
    if len(groups) < 2:
        raise InputError(f"{data}: fewer than two groups have both right and wrong answers")
    method = Method(
        algo="grpo",
        bicc=True,
        rcc=False,
        bicc_form="paper",
        rcc_delta="mean",
        context_share=0.4,
        clip_low=None,
        clip_high=None,
        dual_clip=3.0,
        kl_coef=0.0,
        temperature=1.0,
        max_new_tokens=max_new_tokens,
        micro_batch_tokens=1280,
    )
    rows: list[dict[str, str | float]] = []
    for context in ("opposite", "unrelated"):
        batch = Batch(groups, replace(method, unrelated_context=context == "unrelated"), chat, model, None)
        t = _tokens(batch, model)
        right = torch.tensor([side for g in groups for side in g.right])[:, None]
        decisive = torch.cat([_decisive(g, batch.mask.shape[1]) for g in groups])
        for side, on_side in (("right", right & batch.mask), ("wrong", ~right & batch.mask)):
            for kind, chosen in (("decisive", on_side & decisive), ("other", on_side & ~decisive)):
                figures = {
                    "median w": t["log_w"][chosen].median().exp(),
                    "w < 0.8": (t["log_w"][chosen].exp() < 0.8).float().mean(),
                    "clipped": t["clipped"][chosen].float().mean(),
                    "gradient / GRPO's": t["bicc"][chosen].sum() / t["grpo"][chosen].sum(),
                    "share under GRPO": t["grpo"][chosen].sum() / t["grpo"][on_side].sum(),
                    "share under BiCC": t["bicc"][chosen].sum() / t["bicc"][on_side].sum(),
                }
                labels = {"context": context, "answers": side, "tokens": kind, "count": int(chosen.sum())}
                rows.append(labels | {name: round(value.item(), 2) for name, value in figures.items()})
    return rows
