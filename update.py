"""From graded answers to a gradient. train.py calls these in order:

    prepare            once a rollout: each answer's context under BiCC, and its log-probs under π_ref
    set_advantages     δ and A, from rcc.py
    set_token_weights  which tokens count, and how much
    pin_old_policy     the log-probs under π_old that later updates will need
    backward           once an optimizer step: the gradient of the loss

    loss = Σ over answers and tokens of  mask / normaliser · (-weight · term(ρ, A) + Σ penalties)

The record of an answer is in rollout.py. Per-token tensors are (L,), the length of their answer.
"""

import math
from collections.abc import Callable
from copy import copy
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import bicc
import rcc
from configurator import Settings  # the globals of train.py, as in settings.kl_coef; a new flag appears by itself
from engine.chat import Chat
from engine.passes import Text, accumulate_gradient, log_probs
from engine.ranks import Ranks
from model import Model
from rollout import Answer, Group

Groups = list[list[Answer]]  # for each question, its answers that have a reward
Penalty = Callable[[Answer, Tensor, Settings], Tensor]  # an answer and log π_θ(o | q) -> each token's loss

_NO_PASS: Any = None


def flatten(groups: Groups) -> list[Answer]:
    return [answer for group in groups for answer in group]


# 1. Contexts, and log-probs without gradient


def needs_reference(settings: Settings) -> bool:
    """Whether train.py loads π_ref. For any reason but RCC's, every answer then gets its ref_logp."""
    rcc_needs_it = settings.rcc and settings.rcc_against == "ref" and settings.rcc_delta != "zero"
    return rcc_needs_it or settings.kl_coef > 0


def prepare(graded: list[Group], settings: Settings, chat: Chat, model: Model, reference: Model | None) -> Groups:
    """Add the overlong penalty, the contexts and ref_logp. `model` must still be π_old, the policy that sampled."""
    if needs_reference(settings) and reference is None:
        raise ValueError("the settings now need π_ref, which was not loaded; start with a --kl_coef above 0")
    for number, group in enumerate(graded):
        if bicc.OBJECTIVES[settings.algo].overlong:
            _add_overlong_penalty(group, settings)
        # The control reads as many answers as the opposite side has, but those to another question.
        source = graded[number - 1] if settings.unrelated_context else group
        contexts = conditioned_prompts(group, source, settings, chat, model.config.window)
        for answer, (conditioned_prompt, context_tokens) in zip(group.rewarded, contexts, strict=True):
            answer.conditioned_prompt = conditioned_prompt
            answer.context_tokens = context_tokens
            answer.form = None if conditioned_prompt == answer.prompt else settings.bicc_form

    groups = [group.rewarded for group in graded]
    answers = flatten(groups)
    for answer in answers:
        answer.sampled = answer.sampled.to(model.device, non_blocking=True)
        answer.sampler_logp = answer.sampler_logp.to(model.device, non_blocking=True)
        answer.entropy = answer.entropy.to(model.device, non_blocking=True)
        answer.old_logp = answer.sampler_logp
        answer.pinned = False
        answer.mask = answer.sampled.clone()
        answer.weights = torch.ones_like(answer.sampler_logp)

    scored = _worth_scoring(groups, settings)
    if reference is not None:
        only_for_rcc = settings.rcc and not needs_reference(Settings(**vars(settings) | {"rcc": False}))
        wanted = scored if only_for_rcc else answers
        texts = [(answer.prompt, answer.tokens) for answer in wanted]
        for answer, logp in zip(wanted, score(reference, texts, settings), strict=True):
            answer.ref_logp = logp

    # In half precision, the sampler's log-probs differ from the trainer's by rounding. That is enough to trip
    # GSPO's clip under BiCC, and it adds up in a summed δ, so in those cases the trainer scores the answers again.
    sensitive = settings.bicc or (settings.rcc and settings.rcc_delta == "sum")
    if sensitive and model.compute_dtype != torch.float32:
        score_old_policy(scored, settings, model)
    return groups


def needs_delta(group: list[Answer], settings: Settings) -> bool:
    """Whether δ can reach this group's loss. With equal rewards, its own Cov(r, δ) is 0 for any δ."""
    pooled = settings.rcc and settings.rcc_cov == "step"
    mixed = len({answer.right for answer in group}) > 1
    trial_delta = torch.linspace(-1, 2, len(group))  # a fork of rcc.py may read δ even where rewards are equal
    centred, _ = rcc.centred_and_std(rewards_of(group), trial_delta)
    return pooled or mixed or bool(centred.any())


def stand_ins(group: list[Answer], settings: Settings) -> list[Answer]:
    """For each answer, the one that is scored for it. Where only the logs need δ, the first stands for them all."""
    return group if needs_delta(group, settings) else group[:1] * len(group)


def _worth_scoring(groups: Groups, settings: Settings) -> list[Answer]:
    return [answer for group in groups for answer in dict.fromkeys(stand_ins(group, settings))]


def _add_overlong_penalty(group: Group, settings: Settings) -> None:
    lengths = torch.tensor([answer.length for answer in group.answers])
    penalties = bicc.overlong_penalty(lengths, settings.max_new_tokens)
    for answer, penalty in zip(group.answers, penalties.tolist(), strict=True):
        answer.reward += penalty
        answer.parts["overlong"] = penalty


def conditioned_prompts(
    group: Group, source: Group, settings: Settings, chat: Chat, window: int
) -> list[tuple[list[int], int]]:
    """For each rewarded answer, the prompt (q, O∓) with O∓ taken from `source`, and the number of tokens in O∓."""
    prompt = group.prompt
    if not settings.bicc:
        return [(prompt.ids, 0) for _ in group.rewarded]
    shown = [other for answer, other in zip(group.answers, source.answers, strict=True) if answer.rewarded]
    return bicc.conditioned_prompts(
        prompt=prompt.ids,
        question=(prompt.question_start, prompt.question_end or len(prompt.ids)),
        answers=[chat.words_only(answer.tokens) for answer in shown],
        right=[answer.right for answer in group.rewarded],
        encode=chat.encode,
        share=settings.context_share,
        max_new_tokens=settings.max_new_tokens,
        window=window,
        place=settings.context_place,
    )


def score(model: Model, texts: list[Text], settings: Settings) -> list[Tensor]:
    """log π(answer | prompt) for each (prompt, answer), at the sampling temperature."""
    return log_probs(model, texts, settings.temperature, settings.micro_batch_tokens)


def score_old_policy(answers: list[Answer], settings: Settings, model: Model) -> None:
    """Pin old_logp to the trainer's own value, in place of the sampler's. `model` must still be π_old."""
    waiting = [answer for answer in answers if not answer.pinned]
    texts = [(answer.prompt, answer.tokens) for answer in waiting]
    for answer, logp in zip(waiting, score(model, texts, settings), strict=True):
        answer.old_logp = logp
        answer.pinned = True


def pin_old_policy(minibatches: list[Groups], settings: Settings, model: Model) -> None:
    """Score the denominators of the updates after the first, while `model` is still π_old."""
    later = minibatches if settings.updates_per_rollout > 1 else minibatches[1:]
    groups = [group for minibatch in later for group in minibatch]
    answers = flatten(groups)
    learners = set(_with_advantage(answers))
    if delta_moves(settings):  # an answer may then get its advantage only in a later update
        learners.update(_worth_scoring(groups, settings))

    # Without a context, ρ is near 1, where the sampler's rounding could trip the clip.
    score_old_policy([answer for answer in answers if answer in learners and answer.form is None], settings, model)

    conditioned = [answer for answer in answers if answer.form == "conditioned"]
    for answer, logp in zip(conditioned, _score_with_context(model, conditioned, settings), strict=True):
        answer.old_conditioned_logp = logp


def _score_with_context(model: Model, answers: list[Answer], settings: Settings) -> list[Tensor]:
    return score(model, [(answer.conditioned_prompt, answer.tokens) for answer in answers], settings)


# 2. Advantages and weights


def delta_moves(settings: Settings) -> bool:
    """A δ against π_old changes with every update, so each update takes its advantages anew."""
    return settings.rcc and settings.rcc_against == "old"


def set_advantages(groups: Groups, settings: Settings, model: Model, ranks: Ranks, moved: bool = False) -> Tensor:
    """Set each answer's δ and advantages, and return Cov(r, δ) over the answers of all ranks, which must all call this.

    It runs once on a whole rollout, when π_θ is π_old. If delta_moves, it runs again on each later mini-batch, when an
    optimizer step has `moved` the model.
    """
    answers = flatten(groups)
    _set_deltas(_worth_scoring(groups, settings), settings, model, moved)
    scored = flatten([stand_ins(group, settings) for group in groups])
    all_rewards = torch.cat(ranks.gather(rewards_of(answers)))
    all_deltas = torch.tensor(gather(ranks, [answer.delta for answer in scored]))
    pooled_cov = rcc.pooled_covariance(all_rewards, all_deltas)

    for group in groups:
        if not group:  # none of its answers has a reward
            continue
        rewards = rewards_of(group)
        deltas = None
        cov = pooled_cov if settings.rcc_cov == "step" else None
        if settings.rcc and needs_delta(group, settings):
            deltas = torch.tensor([answer.delta for answer in group])
        elif settings.rcc:  # δ was not computed, and NaN shows whether a fork reads it all the same
            deltas = torch.full((len(group),), torch.nan)
            cov = torch.zeros(1)
        centred, std = rcc.centred_and_std(rewards, deltas, cov)
        advantages = bicc.OBJECTIVES[settings.algo].advantage(rewards, centred, std)
        if advantages.isnan().any() and not needs_delta(group, settings):
            raise ValueError("the advantage is NaN where rewards are equal; if it reads δ, change update.needs_delta")
        for answer, advantage in zip(group, advantages.tolist(), strict=True):
            answer.advantage = advantage

    # The loss reads only the tokens' advantages, so a change to answer.advantage belongs above this line.
    for group in groups:
        for answer in group:
            answer.token_advantages = token_advantages(answer, group, settings)
    return pooled_cov


def rewards_of(answers: list[Answer]) -> Tensor:
    """In fp64, where large rewards that differ by little stay apart."""
    return torch.tensor([answer.reward for answer in answers], dtype=torch.float64)


def _set_deltas(answers: list[Answer], settings: Settings, model: Model, moved: bool) -> None:
    """δ = log π_θ - log π_ref, or against π_old. It covers all that the policy wrote, whatever the mask."""
    if settings.rcc and settings.rcc_delta == "conditioned":
        current = _score_with_context(model, answers, settings)
    elif moved:
        current = score(model, [(answer.prompt, answer.tokens) for answer in answers], settings)
    else:
        current = [answer.old_logp for answer in answers]

    against_ref = needs_reference(settings) and settings.rcc_against == "ref"
    deltas = []
    for answer, logp in zip(answers, current, strict=True):
        against = answer.ref_logp if against_ref else answer.old_logp
        deltas.append(rcc.confidence(logp, against, answer.sampled, settings.rcc_delta))
    for answer, delta in zip(answers, read(deltas), strict=True):
        answer.delta = delta


def token_advantages(answer: Answer, group: list[Answer], settings: Settings) -> Tensor:
    """Each token's advantage, whose sign picks the side on which that token is clipped. All get their answer's A."""
    return torch.full_like(answer.sampler_logp, answer.advantage)


def set_token_weights(groups: Groups, settings: Settings, model: Model, ranks: Ranks) -> None:
    """The place for a fork to set answer.mask and answer.weights. By default every token counts, with weight 1.

    All ranks call this once a rollout, when the advantages are set and `model` is still π_old.
    """


# 3. The loss


def objective_losses(answer: Answer, logp: Tensor, settings: Settings, moved: bool) -> Tensor:
    """-weight · term for each token, where the term is such as min(ρ·A, clip(ρ)·A). `logp` is as for `ratio`.

    This must be 0 where A is 0, since an answer with no advantage gets no such pass. Any other term is a penalty.
    """
    numerator, denominator = ratio(answer, logp, moved)
    terms, clipped = bicc.surrogate(  # it takes a batch, and this answer is a batch of one
        algo=settings.algo,
        logp=numerator[None],
        old_logp=denominator[None],
        advantages=answer.token_advantages[None],
        mask=answer.counted[None],
        clip=clip_range(settings),
        cap=dual_clip(settings),
        **{name: getattr(settings, name) for name in bicc.OBJECTIVES[settings.algo].flags},
    )
    answer.log_ratio = (numerator - denominator).detach()
    answer.clipped = clipped[0]
    return -answer.weights * terms[0]


def ratio(answer: Answer, logp: Tensor, moved: bool = True) -> tuple[Tensor, Tensor]:
    """The logs of ρ's numerator and denominator, from the log-probs of the objective's pass.

    Under BiCC's forms "paper" and "weight" only the numerator has the context, so ρ differs from 1 even on-policy.
    """
    if not moved:  # π_θ is still π_old. A ratio with one prompt above and below is then exactly 1.
        old_logp = logp.detach()
    elif answer.form == "conditioned":
        old_logp = answer.old_conditioned_logp
    else:
        old_logp = answer.old_logp
    return bicc.ratio(answer.form, logp, old_logp, answer.old_logp, answer.conditioned_logp)


def clip_range(settings: Settings) -> tuple[float, float]:
    """(ε_lo, ε_hi): the objective's own, unless a flag replaces one."""
    low, high = bicc.OBJECTIVES[settings.algo].clip
    if settings.clip_low is not None:
        low = settings.clip_low
    if settings.clip_high is not None:
        high = settings.clip_high
    return low, high


def dual_clip(settings: Settings) -> float:
    """The cap on the ratio where A < 0."""
    if settings.dual_clip and (settings.bicc or settings.dual_clip_always):
        return settings.dual_clip
    return math.inf


def penalties(settings: Settings) -> list[Penalty]:
    """The terms of the loss that need no advantage. If there is any, every answer gets a pass without context."""
    chosen: list[Penalty] = []
    if settings.extra_loss:
        chosen.append(_extra_loss)
    if settings.kl_coef:
        chosen.append(_kl_loss)
    return chosen


def _extra_loss(answer: Answer, logp: Tensor, settings: Settings) -> Tensor:
    return answer.extra_loss  # the pass has computed it, since only that sees the logits


def _kl_loss(answer: Answer, logp: Tensor, settings: Settings) -> Tensor:
    return settings.kl_coef * bicc.kl_penalty(logp, answer.ref_logp, answer.counted)


# 4. The gradient


class Pass(NamedTuple):
    """One answer's pass with gradient. Penalties never see a context, so under BiCC an answer can have two."""

    answer: Answer
    role: Literal["objective", "penalties", "both"]
    with_context: bool = False


def plan_passes(groups: Groups, settings: Settings, with_penalties: bool = True) -> list[Pass]:
    """An answer with an advantage gets the objective's pass. One with none still counts in the normaliser."""
    answers = flatten(groups)
    learners = set(_with_advantage(answers))
    has_penalties = with_penalties and bool(penalties(settings))
    passes = []
    for answer in answers:
        with_context = answer.form is not None and bicc.gradient_sees_context(answer.form)
        if answer in learners and has_penalties and not with_context:
            passes.append(Pass(answer, "both"))
            continue
        if answer in learners:
            passes.append(Pass(answer, "objective", with_context))
        if has_penalties:
            passes.append(Pass(answer, "penalties"))
    return passes


def _with_advantage(answers: list[Answer]) -> list[Answer]:
    has_one = read([((answer.token_advantages != 0) & answer.counted).any() for answer in answers])
    return [answer for answer, has in zip(answers, has_one, strict=True) if has]


def backward(
    policy: nn.Module,
    groups: Groups,
    settings: Settings,
    counts: tuple[int, int],
    moved: bool,
    with_penalties: bool = True,
) -> float:
    """Add the loss's gradient to the policy's, and return this rank's part of the loss. All ranks must call this.

    `counts` is from count(), and `moved` says whether an optimizer step has changed the policy since it sampled.
    """
    total_answers, total_tokens = counts
    passes = plan_passes(groups, settings, with_penalties)
    penalty_terms = penalties(settings)
    for answer in flatten(groups):
        answer.logp = answer.conditioned_logp = answer.log_ratio = answer.clipped = _NO_PASS

    # The form "weight" takes the ratio's value from a pass with context, and its gradient from the pass without.
    weighted = [answer for answer, role, _ in passes if role != "penalties" and answer.form == "weight"]
    model: Any = getattr(policy, "module", policy)  # the model inside DDP
    for answer, logp in zip(weighted, _score_with_context(model, weighted, settings), strict=True):
        answer.conditioned_logp = logp

    def loss_of(number: int, logp: Tensor, extra_loss: Tensor) -> Tensor:
        answer, role, with_context = passes[number]
        if with_context:
            answer.conditioned_logp = logp.detach()
        else:
            answer.logp = logp.detach()

        losses = torch.zeros_like(logp)
        if role in ("objective", "both"):
            losses = losses + objective_losses(answer, logp, settings, moved)
        if role in ("penalties", "both"):
            answer.extra_loss = extra_loss
            for penalty in penalty_terms:
                losses = losses + penalty(answer, logp, settings)
            answer.extra_loss = _NO_PASS  # it holds the pass's graph
        shares = bicc.token_shares(settings.algo, answer.counted, total_answers, total_tokens, settings.max_new_tokens)
        return (shares * losses).sum()  # a share is mask / normaliser, which under GRPO is 1 / (N·L)

    texts = []
    for answer, _, with_context in passes:
        texts.append((answer.conditioned_prompt if with_context else answer.prompt, answer.tokens))
    loss = accumulate_gradient(
        policy, texts, loss_of, settings.temperature, settings.micro_batch_tokens, total_tokens, settings.extra_loss
    )
    _require_zero_without_advantage(passes, settings, moved)
    return loss


def _require_zero_without_advantage(passes: list[Pass], settings: Settings, moved: bool) -> None:
    """A term that a fork puts in the objective, and that needs no advantage, would miss the answers that have none."""
    has_loss = []
    for answer, role, with_context in passes:
        if role != "penalties":
            neutral = copy(answer)
            neutral.token_advantages = torch.zeros_like(answer.token_advantages)
            logp = answer.conditioned_logp if with_context else answer.logp
            has_loss.append((objective_losses(neutral, logp, settings, moved).abs() > 0).any())
    if any(read(has_loss)):
        raise ValueError("the objective has a term that is not 0 where A is 0; move that term to update.penalties")


def count(groups: Groups, ranks: Ranks) -> tuple[int, int]:
    """The answers and the tokens that the normaliser counts, over all ranks. A wholly masked answer does not count."""
    lengths = gather(ranks, read([answer.counted.sum() for answer in flatten(groups)]))
    return sum(length > 0 for length in lengths), sum(lengths)


def read(scalars: list[Tensor]) -> list[Any]:
    """Tensors of one number each, as Python numbers. They are read at once, since each read stalls a GPU."""
    return torch.stack(scalars).tolist() if scalars else []


def gather(ranks: Ranks, values: list[Any]) -> list[Any]:
    """The values of all ranks as one list. All ranks must call this."""
    return [value for part in ranks.gather(values) for value in part]
