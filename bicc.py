"""BiCC: each answer is scored given the answers of its group that got the opposite verdict.

    ρᶜ = π_θ(o | q, O∓) / π_old(o | q)

ρᶜ takes the place of ρ in any clipped objective. This file builds the prompt (q, O∓), then the ratio, then the loss.
It needs only torch, so any trainer can use it. From the paper: the ratio, the context's 40% share, and its place
after the question. Ours: the default place, the wording, and how a context is cut. docs/method.md has the reasons.
Per-token tensors are (N, L): N answers, padded to L tokens.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

# The context

# after_question is the paper's x = [q; O∓], inside the user's turn. after_prompt is in the assistant's.
Place = Literal["before_question", "after_question", "after_prompt"]

# The same words for both sides: they do not say whether the attempts were right.
OPENING, SEPARATOR, CLOSING = "Other attempts at the question below:\n", "\n---\n", "\n\n"
_LATER_WORDS = {  # the opening and closing in the other places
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
    budget, room = context_budget(share, len(prompt), max_new_tokens), window - len(prompt) - max_new_tokens
    at = {"before_question": question[0], "after_question": question[1], "after_prompt": len(prompt)}[place]
    prompts = []
    for own in right:
        opposite = [answer for answer, other in zip(answers, right, strict=True) if other != own]  # O∓
        context, used = pack_context(opposite, budget, room, encode, place)
        prompts.append((conditioned_prompt(prompt, at, context), used))
    return prompts


def question_span(question: str, prompt_ids: Callable[[str], list[int]]) -> tuple[int, int]:
    """Where a question's tokens start and end in prompt_ids(question), whatever template that applies."""
    mark = "\ue001" if "\ue000" in question else "\ue000"  # a private-use character: the ids part where it stands
    ids, marked = prompt_ids(question), prompt_ids(mark + question + mark)
    return len(commonprefix([ids, marked])), len(ids) - len(commonprefix([ids[::-1], marked[::-1]]))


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
    opening, closing, separator = map(encode, (*_LATER_WORDS.get(place, (OPENING, CLOSING)), SEPARATOR))
    kept = [answer for answer in opposite if answer]
    left = max(0, min(budget, room - len(opening) - len(separator) * (len(kept) - 1) - len(closing)))
    # Equal shares, each answer keeping its start. Shortest first, so that what one leaves goes to the others.
    for served, i in enumerate(sorted(range(len(kept)), key=lambda i: len(kept[i]))):
        kept[i] = kept[i][: left // (len(kept) - served)]
        left -= len(kept[i])
    body = [token for answer in kept if answer for token in separator + answer][len(separator) :]
    return (opening + body + closing if body else []), sum(map(len, kept))


def conditioned_prompt(prompt: list[int], question_start: int, context: list[int]) -> list[int]:
    """The prompt with the context put in at an index. The tokens around it stay those that the sampler saw."""
    return prompt[:question_start] + context + prompt[question_start:]


# The ratio

Form = Literal["paper", "conditioned", "weight"]


def gradient_sees_context(form: Form) -> bool:
    """Whether the pass with gradient runs on (q, O∓), or else on q."""
    return form != "weight"


def ratio(
    form: Form | None, logp: Tensor, old_logp: Tensor, sampled: Tensor, conditioned: Callable[[], Tensor]
) -> tuple[Tensor, Tensor]:
    """The logs of the ratio's numerator and denominator. The form None is no BiCC.

    `logp` is the pass with gradient, and `old_logp` the same pass under π_old. `sampled` is log π_old(o | q), from
    the sampler. conditioned() gives log π_θ(o | q, O∓) without gradient.
    """
    if form == "paper":  # π_θ(o | q, O∓) / π_old(o | q)
        return logp, sampled
    if form == "weight":  # the same value, with the gradient of π_θ(o | q)
        return conditioned() + (logp - logp.detach()), sampled
    return logp, old_logp  # one prompt above and below, and one pass, so that rounding cannot trip the clip


# The objectives. A term takes log π_θ, d = log ρ, A (N, 1), the mask, (ε_lo, ε_hi) and the dual clip. It returns
# each token's term, to be maximised, and whether clipping took its gradient. Ratios are clipped as logarithms,
# before exp can overflow.

_Clip = tuple[float, float]
_Terms = tuple[Tensor, Tensor]


def answer_mean(x: Tensor, mask: Tensor) -> Tensor:
    """The mean over each answer's tokens, (N, L) -> (N, 1)."""
    return x.where(mask, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)


def _ppo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: _Clip, cap: float) -> _Terms:
    """min(ρ·A, clip(ρ, 1-ε_lo, 1+ε_hi)·A) is A·min(ρ, 1+ε_hi) where A > 0, and A·max(ρ, 1-ε_lo) elsewhere."""
    bounded = torch.where(A > 0, d.clamp(max=math.log(1 + eps[1])), d.clamp(math.log(1 - eps[0]), math.log(cap)))
    return A * bounded.exp(), bounded != d


def _gspo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: _Clip, cap: float) -> _Terms:
    """The same, with one ratio for the whole answer: exp(mean_t d)."""
    return _ppo(logp, answer_mean(d, mask), A, mask, eps, cap)


def _gmpo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: _Clip, cap: float) -> _Terms:
    """A·exp(mean_t d̃), with each token clipped first."""
    d_tilde = torch.where(A > 0, d.clamp(max=eps[1]), d.clamp(min=-eps[0]))
    mean = answer_mean(d_tilde, mask)
    bounded = torch.where(A > 0, mean, mean.clamp(max=math.log(cap)))
    return A * bounded.exp(), (d_tilde != d) | (bounded != mean)


def _aspo(logp: Tensor, d: Tensor, A: Tensor, mask: Tensor, eps: _Clip, cap: float) -> _Terms:
    """u·A·log π_θ, with the ratio inverted where A > 0, and no gradient through u. It has its own cap, of 3."""
    clipped = torch.where(A > 0, d > math.log(1 + eps[1]), d < math.log(1 - eps[0]))
    u = torch.where(A > 0, -d, d).detach().exp().clamp(max=3.0) * ~clipped
    return u * A * logp, clipped


@dataclass(frozen=True)
class Objective:
    """Σ term / normaliser, over all tokens of an optimizer step. The defaults are GRPO's.

    A term sees one micro-batch and an advantage one rank's groups, so neither should take statistics across groups.
    """

    term: Callable[[Tensor, Tensor, Tensor, Tensor, _Clip, float], _Terms] = _ppo
    clip: _Clip = (0.2, 0.2)
    # Of each answer's length (N, 1), the step's answers and tokens over all ranks, and the token limit.
    normaliser: Callable[[Tensor, int, int, int], Tensor | int] = lambda length, N, tokens, limit: N * length
    # Of the rewards (..., G), r - baseline, and their std. Under RCC the baseline is corrected, and the std is 1.
    advantage: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda r, centred, std: centred / std
    resample: bool = False  # replace groups that are all right or all wrong
    overlong: bool = False  # add overlong_penalty to the rewards


OBJECTIVES = {  # each is a value of --algo
    "grpo": Objective(),
    "drgrpo": Objective(normaliser=lambda length, N, tokens, limit: N * limit, advantage=lambda r, centred, _: centred),
    "dapo": Objective(_ppo, (0.2, 0.28), lambda length, N, tokens, limit: tokens, resample=True, overlong=True),
    "gspo": Objective(_gspo, (3e-4, 4e-4)),
    "gmpo": Objective(_gmpo, (0.4, 0.4)),
    "aspo": Objective(_aspo, (0.2, 0.2), lambda length, N, tokens, limit: tokens),
}
if TYPE_CHECKING:
    Algo = str
else:
    Algo = Literal[tuple(OBJECTIVES)]


def surrogate(
    algo: Algo,
    logp: Tensor,
    old_logp: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip: tuple[float, float],
    cap: float = math.inf,
) -> tuple[Tensor, Tensor]:
    """An objective's terms, and which were clipped. `cap` bounds the ratio where A < 0 (dual clip)."""
    logp, d = logp.where(mask, 0), (logp - old_logp).where(mask, 0)  # whatever lies in the padding stops here
    terms, clipped = OBJECTIVES[algo].term(logp, d, advantages[:, None], mask, clip, cap)
    return terms.where(mask, 0), clipped & mask


def token_weights(algo: Algo, mask: Tensor, answers: int, tokens: int, max_new_tokens: int) -> Tensor:
    """The objective is the sum of weight · term.

    `answers` and `tokens` count the whole optimizer step, over all ranks, so any split of it adds up to the same.
    """
    return mask / OBJECTIVES[algo].normaliser(mask.sum(-1, keepdim=True), answers, tokens, max_new_tokens)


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


CLIP_RANGES = {name: objective.clip for name, objective in OBJECTIVES.items()}  # as Method.clip reads them
