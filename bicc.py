"""BiCC: each answer is scored given the answers of its group that got the opposite verdict.

    ρᶜ = π_θ(o | q, O∓) / π_old(o | q)

ρᶜ takes the place of ρ in any clipped objective. This file builds the prompt (q, O∓), then the ratio, then the loss.
It needs only torch, so any trainer can use it. From the paper: the ratio, the context's 40% share, and its place
after the question. Ours: the default place, the wording, and how a context is truncated. docs/method.md says why.
Per-token tensors are (N, L): N answers, padded to L tokens.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

# The context

# after_question is the paper's x = [q; O∓], inside the user's turn. after_prompt is in the assistant's.
Place = Literal["before_question", "after_question", "after_prompt"]

# The same words for both sides: they do not say whether the attempts were right.
OPENING = "Other attempts at the question below:\n"
SEPARATOR = "\n---\n"
CLOSING = "\n\n"
_LATER_WORDS = {  # the opening and the closing in the other places
    "after_question": ("\n\nOther attempts at the question above:\n", "\n\nNow give your own answer.\n"),
    "after_prompt": ("\nOther attempts at this question:\n", "\n\nMy own attempt:\n"),
}


def conditioned_prompts(
    prompt: list[int],
    question: tuple[int, int],
    answers: Sequence[list[int]],
    right: Sequence[bool],
    encode: Callable[[str], list[int]],
    share: float,
    max_new_tokens: int,
    window: int,
    place: Place = "before_question",
) -> list[tuple[list[int], int]]:
    """For each answer of one group: the prompt (q, O∓), and how many of its tokens are the opposite answers'.

    `question` is from question_span, `answers` hold no special tokens, and `window` is the model's longest sequence.
    """
    budget = context_budget(share, len(prompt), max_new_tokens)
    room = window - len(prompt) - max_new_tokens
    at = {"before_question": question[0], "after_question": question[1], "after_prompt": len(prompt)}[place]
    prompts = []
    for own in right:
        opposite = [answer for answer, other in zip(answers, right, strict=True) if other != own]  # O∓
        context, used = pack_context(opposite, budget, room, encode, place)
        conditioned = prompt[:at] + context + prompt[at:]  # the tokens around it stay those that the sampler saw
        prompts.append((conditioned, used))
    return prompts


def question_span(question: str, prompt_ids: Callable[[str], list[int]]) -> tuple[int, int]:
    """Where a question's tokens start and end in prompt_ids(question), whatever template that applies."""
    # With a private-use character on each side of the question, the ids change exactly where it starts and ends.
    mark = "\ue001" if "\ue000" in question else "\ue000"
    ids = prompt_ids(question)
    marked = prompt_ids(mark + question + mark)
    before = len(commonprefix([ids, marked]))
    after = len(commonprefix([ids[::-1], marked[::-1]]))
    return before, len(ids) - after


def context_budget(share: float, prompt_tokens: int, max_new_tokens: int) -> int:
    """The tokens that make the opposite answers `share` of context + prompt + longest answer."""
    return round(share / (1 - share) * (prompt_tokens + max_new_tokens))


def pack_context(
    opposite: Sequence[list[int]],
    budget: int,
    room: int,
    encode: Callable[[str], list[int]],
    place: Place = "before_question",
) -> tuple[list[int], int]:
    """The context made of one side's answers, and how many of its tokens are theirs.

    The answers get `budget` tokens. With the words around them, they take at most `room`.
    """
    opening, closing = map(encode, _LATER_WORDS.get(place, (OPENING, CLOSING)))
    separator = encode(SEPARATOR)
    kept = [answer for answer in opposite if answer]
    wording = len(opening) + len(separator) * (len(kept) - 1) + len(closing)
    left = max(0, min(budget, room - wording))

    # The answers get equal shares, and each keeps its start. What a short one does not use goes to the longer ones.
    shortest_first = sorted(range(len(kept)), key=lambda i: len(kept[i]))
    for served, i in enumerate(shortest_first):
        kept[i] = kept[i][: left // (len(kept) - served)]
        left -= len(kept[i])
    kept = [answer for answer in kept if answer]
    if not kept:
        return [], 0

    context = opening + kept[0]
    for answer in kept[1:]:
        context += separator + answer
    return context + closing, sum(map(len, kept))


# The ratio

Form = Literal["paper", "conditioned", "weight"]


def gradient_sees_context(form: Form) -> bool:
    """Whether the pass with gradient runs on (q, O∓), or else on q."""
    return form != "weight"


def ratio(
    form: Form | None, logp: Tensor, old_logp: Tensor, sampled: Tensor, conditioned: Tensor
) -> tuple[Tensor, Tensor]:
    """The logs of the ratio's numerator and denominator. The form None is no BiCC.

    logp         the pass with gradient: log π_θ(o | q, O∓) if gradient_sees_context(form), or else log π_θ(o | q)
    old_logp     log π_old(o) after the same prompt as `logp`
    sampled      log π_old(o | q), after the prompt that the answer was sampled from
    conditioned  log π_θ(o | q, O∓) without gradient, which only the form "weight" reads
    """
    if form == "paper":  # π_θ(o | q, O∓) / π_old(o | q)
        return logp, sampled
    if form == "weight":  # the same value, with the gradient of π_θ(o | q)
        return conditioned + (logp - logp.detach()), sampled
    return logp, old_logp  # π_θ(o | q) / π_old(o | q), or under "conditioned" with (q, O∓) above and below


# The objectives. Each has a term, which takes
#
#     logp  the log of the ratio's numerator, (N, L)
#     d     log ρ, (N, L)
#     A     the advantages, (N, L) for each token's or (N, 1) for each answer's
#     mask  true for the tokens that count, (N, L)
#     eps   (ε_lo, ε_hi)
#     cap   the dual clip, which bounds ρ where A < 0
#
# It returns each token's term, to be maximised, and whether clipping took its gradient. A term is 0 where A is 0.
# Ratios are clipped as logarithms, before exp can overflow.

Clip = tuple[float, float]
Terms = tuple[Tensor, Tensor]


def answer_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over each answer's tokens, (N, L) -> (N, 1)."""
    return x.where(mask, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


def sequence_log_ratio(d: Tensor, mask: Tensor) -> Tensor:
    """At every token, the value of mean_t d with the gradient of that token's own d, as in GSPO-token.

    Averaged over an answer with one advantage, that has the gradient of mean_t d. A token with an advantage or a
    weight of its own keeps it to itself.
    """
    return answer_mean(d, mask).detach() + (d - d.detach())


def ppo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: Clip, cap: float) -> Terms:
    """min(ρ·A, clip(ρ, 1-ε_lo, 1+ε_hi)·A) is A·min(ρ, 1+ε_hi) where A > 0, and A·max(ρ, 1-ε_lo) elsewhere."""
    eps_lo, eps_hi = eps
    bounded = torch.where(A > 0, d.clamp(max=math.log(1 + eps_hi)), d.clamp(math.log(1 - eps_lo), math.log(cap)))
    return A * bounded.exp(), bounded != d


def gspo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: Clip, cap: float) -> Terms:
    """The same, with one ratio for the whole answer: exp(mean_t d)."""
    return ppo(logp, sequence_log_ratio(d, mask), A, mask, eps, cap)


def gmpo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: Clip, cap: float) -> Terms:
    """A·exp(mean_t d̃), with each token clipped first."""
    eps_lo, eps_hi = eps
    d_tilde = torch.where(A > 0, d.clamp(max=eps_hi), d.clamp(min=-eps_lo))
    mean = sequence_log_ratio(d_tilde, mask)
    bounded = torch.where(A > 0, mean, mean.clamp(max=math.log(cap)))
    return A * bounded.exp(), (d_tilde != d) | (bounded != mean)


def aspo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: Clip, cap: float) -> Terms:
    """u·A·log π_θ, with the ratio inverted where A > 0, and no gradient through u. It has its own cap, of 3."""
    eps_lo, eps_hi = eps
    clipped = torch.where(A > 0, d > math.log(1 + eps_hi), d < math.log(1 - eps_lo))
    u = torch.where(A > 0, -d, d).detach().exp().clamp(max=3.0)
    return u.where(~clipped, 0) * A * logp, clipped


def cispo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: Clip, cap: float) -> Terms:
    """clip(ρ, 1-ε_lo, 1+ε_hi)·A·log π_θ, with no gradient through ρ. No token loses its gradient, and no cap acts."""
    eps_lo, eps_hi = eps
    u = d.detach().exp().clamp(1 - eps_lo, 1 + eps_hi)
    return u * A * logp, torch.zeros_like(mask)


# A normaliser takes each answer's length (N, 1), the optimizer step's answers and tokens over all ranks, and
# max_new_tokens. Masked tokens count in none of these.


def mean_of_answers(length: Tensor, answers: int, tokens: int, limit: int) -> Tensor | int:
    """A mean over each answer's tokens, and then over the answers."""
    return answers * length


def mean_of_tokens(length: Tensor, answers: int, tokens: int, limit: int) -> Tensor | int:
    return tokens


def constant_length(length: Tensor, answers: int, tokens: int, limit: int) -> Tensor | int:
    return answers * limit


# An advantage takes one group's rewards (G,), r - baseline, and their std. Under RCC the baseline is the corrected
# one, and the std is 1.


def divided_by_std(rewards: Tensor, centred: Tensor, std: Tensor) -> Tensor:
    return centred / std


def only_centred(rewards: Tensor, centred: Tensor, std: Tensor) -> Tensor:
    return centred


@dataclass(frozen=True)
class Objective:
    """Σ term / normaliser, over all tokens of an optimizer step. The defaults are GRPO's.

    train.py gives a term one answer and an advantage one group. A statistic of the whole step belongs in update.py.
    """

    term: Callable[..., Terms] = ppo
    clip: Clip = (0.2, 0.2)
    normaliser: Callable[[Tensor, int, int, int], Tensor | int] = mean_of_answers
    advantage: Callable[[Tensor, Tensor, Tensor], Tensor] = divided_by_std
    resample: bool = False  # replace groups that are all right or all wrong
    overlong: bool = False  # add overlong_penalty to the rewards
    flags: tuple[str, ...] = ()  # flags of train.py that the term gets as keyword arguments
    min_group_size: int = 2  # 1 is for a baseline that does not come from the group


OBJECTIVES = {  # each is a value of --algo
    "grpo": Objective(),
    "drgrpo": Objective(normaliser=constant_length, advantage=only_centred),
    "dapo": Objective(clip=(0.2, 0.28), normaliser=mean_of_tokens, resample=True, overlong=True),
    "gspo": Objective(term=gspo, clip=(3e-4, 4e-4)),
    "gmpo": Objective(term=gmpo, clip=(0.4, 0.4)),
    "aspo": Objective(term=aspo, normaliser=mean_of_tokens),
    "cispo": Objective(term=cispo, clip=(1.0, 4.0), normaliser=mean_of_tokens),
}
if TYPE_CHECKING:
    Algo = str
else:
    Algo = Literal[tuple(OBJECTIVES)]  # the choices of --algo, which a type checker cannot follow


def surrogate(
    algo: Algo,
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: tuple[float, float],
    cap: float = math.inf,
    **flags: Any,
) -> tuple[Tensor, Tensor]:
    """An objective's terms, and which were clipped. `advantages` are each answer's (N,) or each token's (N, L).

    `cap` bounds the ratio where A < 0 (dual clip), and `flags` are those that the objective names.
    """
    A = advantages[:, None] if advantages.dim() == 1 else advantages
    d = (logp - old_logp).where(mask, 0)  # so that an inf or NaN at a masked token reaches no gradient
    terms, clipped = OBJECTIVES[algo].term(logp.where(mask, 0), d, A, mask, clip, cap, **flags)
    return terms.where(mask, 0), clipped & mask


def token_shares(algo: Algo, mask: Tensor, answers: int, tokens: int, max_new_tokens: int) -> Tensor:
    """Each token's share of the objective, mask / normaliser. The objective is the sum of share · term.

    `answers` and `tokens` count the whole optimizer step, over all ranks, so any split of it adds up to the same.
    """
    length = mask.sum(-1, keepdim=True).clamp(min=1)
    return mask / OBJECTIVES[algo].normaliser(length, answers, tokens, max_new_tokens)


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
