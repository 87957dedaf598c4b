"""BiCC: each answer is scored given the answers of its group that got the opposite verdict.

    ρᶜ = π_θ(o | q, O∓) / π_old(o | q)

ρᶜ takes the place of ρ in any of six clipped objectives. The first half of this file builds the prompt (q, O∓), and
the second half is the loss. From the paper: the ratio, and the context's 40% share. Ours: where the context stands,
its wording, how it is cut, and the cap on the ratio. docs/method.md has the reasons.
Per-token tensors are (N, L): N answers, padded to L tokens.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

# The same words for both sides: they do not say whether the attempts were right.
OPENING, SEPARATOR, CLOSING = "Other attempts at the question below:\n", "\n---\n", "\n\n"

Algo = Literal["grpo", "drgrpo", "dapo", "gspo", "gmpo", "aspo"]
CLIP_RANGES = {  # ε_lo, ε_hi
    "grpo": (0.2, 0.2),
    "drgrpo": (0.2, 0.2),
    "dapo": (0.2, 0.28),
    "gspo": (3e-4, 4e-4),
    "gmpo": (0.4, 0.4),
    "aspo": (0.2, 0.2),
}
_ASPO_CAP = 3.0


def context_budget(share: float, prompt_tokens: int, max_new_tokens: int) -> int:
    """The tokens that make the opposite answers `share` of context + prompt + longest answer."""
    return round(share / (1 - share) * (prompt_tokens + max_new_tokens))


def pack_context(
    opposite: Sequence[list[int]], budget: int, room: int, encode: Callable[[str], list[int]]
) -> tuple[list[int], int]:
    """The context made of one side's answers, and how many of its tokens are theirs.

    The answers get `budget` tokens. With the words around them, they take at most `room`.
    """
    opening, separator, closing = encode(OPENING), encode(SEPARATOR), encode(CLOSING)
    kept = [answer for answer in opposite if answer]
    left = max(0, min(budget, room - len(opening) - len(separator) * (len(kept) - 1) - len(closing)))
    # Equal shares, each answer keeping its start. Shortest first, so that what one leaves goes to the others.
    for served, i in enumerate(sorted(range(len(kept)), key=lambda i: len(kept[i]))):
        kept[i] = kept[i][: left // (len(kept) - served)]
        left -= len(kept[i])
    body = [token for answer in kept if answer for token in separator + answer][len(separator) :]
    return (opening + body + closing if body else []), sum(map(len, kept))


def conditioned_prompt(prompt: list[int], question_start: int, context: list[int]) -> list[int]:
    """The context goes before the question, so the answer still follows the tokens that it was sampled after."""
    return prompt[:question_start] + context + prompt[question_start:]


def answer_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over each answer's tokens, (N, L) -> (N, 1)."""
    return x.where(mask, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)


def surrogate(
    algo: Algo,
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: tuple[float, float],
    cap: float = math.inf,
) -> tuple[Tensor, Tensor]:
    """Each token's term of the objective, to be maximised, and whether clipping took its gradient.

    Under BiCC, `logp` is log π_θ(o | q, O∓) and `old_logp` is still log π_old(o | q). `cap` bounds the ratio
    where A < 0 (dual clip). Ratios are clipped as logarithms, before exp can overflow.
    """
    A = advantages[:, None]
    eps_lo, eps_hi = clip
    d = (logp - old_logp).where(mask, 0)  # log ρ; whatever lies in the padding stops here
    floor, ceiling = math.log(1 - eps_lo), math.log(1 + eps_hi)

    if algo == "aspo":  # u·A·log π_θ, with the ratio inverted where A > 0, and no gradient through u
        clipped = torch.where(A > 0, d > ceiling, d < floor)
        u = torch.where(A > 0, -d, d).detach().exp().clamp(max=_ASPO_CAP) * ~clipped
        return u * A * logp.where(mask, 0), clipped & mask

    if algo == "gmpo":  # A·exp(mean_t d̃), with each token clipped first
        d_tilde = torch.where(A > 0, d.clamp(max=eps_hi), d.clamp(min=-eps_lo))
        log_ratio = answer_mean(d_tilde, mask)
        bounded = torch.where(A > 0, log_ratio, log_ratio.clamp(max=math.log(cap)))
        return (A * bounded.exp()).where(mask, 0), ((d_tilde != d) | (bounded != log_ratio)) & mask

    # min(ρ·A, clip(ρ, 1-ε_lo, 1+ε_hi)·A) is A·min(ρ, 1+ε_hi) where A > 0, and A·max(ρ, 1-ε_lo) elsewhere
    log_ratio = answer_mean(d, mask) if algo == "gspo" else d
    bounded = torch.where(A > 0, log_ratio.clamp(max=ceiling), log_ratio.clamp(floor, math.log(cap)))
    return (A * bounded.exp()).where(mask, 0), (bounded != log_ratio) & mask


def token_weights(algo: Algo, mask: Tensor, answers: int, tokens: int, max_new_tokens: int) -> Tensor:
    """The normaliser: the objective is the sum of weight · term.

    `answers` and `tokens` count the whole optimizer step, over all ranks, so any split of it adds up to the same.
    """
    if algo == "drgrpo":
        return mask / (answers * max_new_tokens)
    if algo in ("dapo", "aspo"):
        return mask / tokens
    return mask / (answers * mask.sum(-1, keepdim=True))


def kl_penalty(logp: Tensor, ref_logp: Tensor, mask: Tensor) -> Tensor:
    """exp(x) - x - 1 with x = log π_ref - log π_θ, both without context."""
    x = (ref_logp - logp).where(mask, 0)
    return x.expm1() - x


def overlong_penalty(lengths: Tensor, max_new_tokens: int) -> Tensor:
    """DAPO's: from 0 to -1 over the last fifth of the token budget."""
    return ((0.8 * max_new_tokens - lengths) / (0.2 * max_new_tokens)).clamp(-1, 0)


def contrastive_margin(log_ratio: Tensor, right: Tensor, mask: Tensor, clip: tuple[float, float]) -> Tensor:
    """ρ̄⁺ - ρ̄⁻ of one mixed group. With binary rewards, its GRPO objective is √(p(1-p)) times this."""
    rho = log_ratio.exp()
    rho_plus = answer_mean(rho.clamp(max=1 + clip[1]), mask)[right].mean()
    rho_minus = answer_mean(rho.clamp(min=1 - clip[0]), mask)[~right].mean()
    return rho_plus - rho_minus
