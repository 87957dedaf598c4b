"""From graded answers to a gradient. train.py calls these in order:

    prepare            once a rollout: one record an answer, with BiCC's context and the log-probs under π_ref
    set_advantages     δ and A, from rcc.py
    set_token_weights  which tokens count, and how much
    pin_old_policy     the log-probs under π_old that later updates will need
    backward           once an optimizer step: the gradient of the loss, which is in token_losses

A group is a list of the answers to one question. Per-token tensors are (L,), the length of their answer.
"""

import math
from copy import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import bicc
import rcc
from engine.chat import Chat
from engine.passes import Text, accumulate_gradient, log_probs
from engine.ranks import Ranks
from model import Model
from rollout import Graded

Settings = SimpleNamespace  # the globals of train.py, as in settings.kl_coef. A new flag appears here by itself.
_NOT_SCORED: Any = None


@dataclass(eq=False)
class Answer:
    """One sampled answer o, and all that the update knows about it."""

    index: int  # among the G answers that were sampled for its question
    tokens: list[int]  # o
    prompt: list[int]  # q
    conditioned_prompt: list[int]  # (q, O∓), which is just q without BiCC or without an opposite side
    context_tokens: int  # in O∓
    form: bicc.Form | None  # of BiCC's ratio, or None if this answer has no context
    reward: float
    right: bool
    truncated: bool  # it reached max_new_tokens before it ended
    sampler_logp: Tensor  # log π_old(o | q) as the sampler computed it
    entropy: Tensor  # of the distribution that each token was drawn from

    mask: Tensor  # a token that is false here leaves the loss and its normaliser
    weights: Tensor  # multiplies each token's term of the objective, and leaves the normaliser alone
    token_advantages: Tensor
    advantage: float = 0.0  # A
    delta: float = 0.0  # δ

    # The trainer's own log-probs, all without gradient. A pass is costly, so each is None until one is needed.
    ref_logp: Tensor = _NOT_SCORED  # log π_ref(o | q), if needs_reference(settings)
    old_logp: Tensor = _NOT_SCORED  # log π_old(o | q); score_old_policy sets it
    old_conditioned_logp: Tensor = _NOT_SCORED  # log π_old(o | q, O∓), for the form "conditioned"
    logp: Tensor = _NOT_SCORED  # log π_θ(o | q) in the latest update
    conditioned_logp: Tensor = _NOT_SCORED  # log π_θ(o | q, O∓) in the latest update

    @property
    def objective_prompt(self) -> list[int]:
        """The prompt of the pass that the objective's gradient flows through."""
        if self.form and bicc.gradient_sees_context(self.form):
            return self.conditioned_prompt
        return self.prompt


Groups = list[list[Answer]]


def flatten(groups: Groups) -> list[Answer]:
    return [answer for group in groups for answer in group]


# 1. The records


def needs_reference(settings: Settings) -> bool:
    """Whether train.py loads π_ref, so that every answer gets its ref_logp."""
    rcc_needs_it = settings.rcc and settings.rcc_against == "ref" and settings.rcc_delta != "zero"
    return rcc_needs_it or settings.kl_coef > 0


def prepare(graded: list[Graded], settings: Settings, chat: Chat, model: Model, reference: Model | None) -> Groups:
    """A record for each answer that has a reward. `model` must still be π_old, the policy that sampled."""
    groups = []
    for number, group in enumerate(graded):
        # The control reads as many answers as the opposite side has, but those to another question.
        source = graded[number - 1] if settings.unrelated_context else group
        contexts = conditioned_prompts(group, source, settings, chat, model.config.window)
        groups.append(_records(group, contexts, settings, model.device))

    answers = flatten(groups)
    if reference is not None:
        texts = [(answer.prompt, answer.tokens) for answer in answers]
        for answer, logp in zip(answers, score(reference, texts, settings), strict=True):
            answer.ref_logp = logp

    # In half precision, the sampler's log-probs differ from the trainer's by rounding. That is enough to trip
    # GSPO's clip under BiCC, and it adds up in a summed δ, so in those cases the trainer scores the answers again.
    sensitive = settings.bicc or (settings.rcc and settings.rcc_delta == "sum")
    if sensitive and model.compute_dtype != torch.float32:
        score_old_policy(answers, settings, model)
    return groups


def conditioned_prompts(
    graded: Graded, source: Graded, settings: Settings, chat: Chat, window: int
) -> list[tuple[list[int], int]]:
    """For each rewarded answer, the prompt (q, O∓) with O∓ taken from `source`, and the number of tokens in O∓."""
    prompt = graded.prompt
    if not settings.bicc:
        return [(prompt.ids, 0) for _ in graded.rewarded]
    return bicc.conditioned_prompts(
        prompt=prompt.ids,
        question=(prompt.question_start, prompt.question_end or len(prompt.ids)),
        answers=[chat.words_only(source.group.answers[i]) for i in graded.rewarded],
        right=[graded.right[i] for i in graded.rewarded],
        encode=chat.encode,
        share=settings.context_share,
        max_new_tokens=settings.max_new_tokens,
        window=window,
        place=settings.context_place,
    )


def _records(
    graded: Graded, contexts: list[tuple[list[int], int]], settings: Settings, device: torch.device
) -> list[Answer]:
    sampled = graded.group
    lengths = [len(tokens) for tokens in sampled.answers]
    logps = torch.cat(sampled.logp).to(device).split(lengths)  # one copy to the device for the whole group
    entropies = torch.cat(sampled.entropy).to(device).split(lengths)
    rewards = graded.rewards
    if bicc.OBJECTIVES[settings.algo].overlong:
        penalties = bicc.overlong_penalty(torch.tensor(lengths), settings.max_new_tokens)
        rewards = (torch.tensor(rewards) + penalties).tolist()

    group = []
    for i, (conditioned_prompt, context_tokens) in zip(graded.rewarded, contexts, strict=True):
        answer = Answer(
            index=i,
            tokens=sampled.answers[i],
            prompt=graded.prompt.ids,
            conditioned_prompt=conditioned_prompt,
            context_tokens=context_tokens,
            form=None if conditioned_prompt == graded.prompt.ids else settings.bicc_form,
            reward=float(rewards[i]),
            right=graded.right[i],
            truncated=not sampled.finished[i],
            sampler_logp=logps[i],
            entropy=entropies[i],
            mask=torch.ones_like(logps[i], dtype=torch.bool),
            weights=torch.ones_like(logps[i]),
            token_advantages=torch.zeros_like(logps[i]),
        )
        group.append(answer)
    return group


# 2. Log-probs without gradient


def score(model: Model, texts: list[Text], settings: Settings) -> list[Tensor]:
    """log π(answer | prompt) for each (prompt, answer), at the sampling temperature."""
    return log_probs(model, texts, settings.temperature, settings.micro_batch_tokens)


def score_old_policy(answers: list[Answer], settings: Settings, model: Model) -> None:
    """Set old_logp where it is not yet set. Call this only before a rollout's first optimizer step."""
    waiting = [answer for answer in answers if answer.old_logp is None]
    texts = [(answer.prompt, answer.tokens) for answer in waiting]
    for answer, logp in zip(waiting, score(model, texts, settings), strict=True):
        answer.old_logp = logp


def old_logp_or_samplers(answer: Answer) -> Tensor:
    """log π_old(o | q) with no further pass: the trainer's if it has scored this answer, or else the sampler's."""
    return answer.sampler_logp if answer.old_logp is None else answer.old_logp


def pin_old_policy(minibatches: list[Groups], settings: Settings, model: Model) -> None:
    """Score the denominators that later updates will need, while `model` is still π_old."""
    learners = []
    for minibatch in minibatches[1:]:  # the first update scores its own answers under π_old as it goes
        learners += _with_objective(plan_passes(minibatch, settings))
    if delta_moves(settings) and settings.rcc_cov == "step":
        # The pooled covariance starts at 0, so a group with equal rewards gets its advantage only in a later update.
        in_first_update = set(_with_objective(plan_passes(minibatches[0], settings)))
        later = minibatches if settings.updates_per_rollout > 1 else minibatches[1:]
        learners = [answer for minibatch in later for answer in flatten(minibatch) if answer not in in_first_update]

    score_old_policy([answer for answer in learners if answer.form is None], settings, model)
    conditioned = [answer for answer in learners if answer.form == "conditioned"]
    texts = [(answer.conditioned_prompt, answer.tokens) for answer in conditioned]
    for answer, logp in zip(conditioned, score(model, texts, settings), strict=True):
        answer.old_conditioned_logp = logp


# 3. Advantages and weights


def delta_moves(settings: Settings) -> bool:
    """A δ against π_old changes with every update, so each update takes its advantages anew."""
    return settings.rcc and settings.rcc_against == "old"


def set_advantages(groups: Groups, settings: Settings, model: Model, ranks: Ranks, moved: bool = False) -> Tensor:
    """Set each answer's δ and advantages, and return Cov(r, δ) over the answers of all ranks, which must all call this.

    It runs once on a whole rollout, when π_θ is π_old. If delta_moves, it runs again on each later mini-batch, when an
    optimizer step has `moved` the model.
    """
    answers = flatten(groups)
    _set_deltas(answers, settings, model, moved)
    all_rewards = gather(ranks, [answer.reward for answer in answers])
    all_deltas = gather(ranks, [answer.delta for answer in answers])
    pooled_cov = rcc.pooled_covariance(torch.tensor(all_rewards), torch.tensor(all_deltas))

    for group in groups:
        if not group:  # none of its answers has a reward
            continue
        rewards = torch.tensor([answer.reward for answer in group])
        deltas = torch.tensor([answer.delta for answer in group]) if settings.rcc else None
        cov = pooled_cov if settings.rcc_cov == "step" else None
        centred, std = rcc.centred_and_std(rewards, deltas, cov)
        advantages = bicc.OBJECTIVES[settings.algo].advantage(rewards, centred, std)
        for answer, advantage in zip(group, advantages.tolist(), strict=True):
            answer.advantage = advantage

    # The loss reads only the tokens' advantages, so a change to answer.advantage belongs above this line.
    for group in groups:
        for answer in group:
            answer.token_advantages = token_advantages(answer, group, settings)
    return pooled_cov


def _set_deltas(answers: list[Answer], settings: Settings, model: Model, moved: bool) -> None:
    """δ = log π_θ - log π_ref, or against π_old."""
    if settings.rcc_delta == "conditioned":
        current = score(model, [(answer.conditioned_prompt, answer.tokens) for answer in answers], settings)
    elif moved:
        current = score(model, [(answer.prompt, answer.tokens) for answer in answers], settings)
    else:
        current = [old_logp_or_samplers(answer) for answer in answers]

    deltas = []
    for answer, logp in zip(answers, current, strict=True):
        against = answer.ref_logp
        if settings.rcc_against == "old" or against is None:
            against = old_logp_or_samplers(answer)
        deltas.append(rcc.confidence(logp, against, torch.ones_like(answer.mask), settings.rcc_delta))
    for answer, delta in zip(answers, read(deltas), strict=True):
        answer.delta = delta


def token_advantages(answer: Answer, group: list[Answer], settings: Settings) -> Tensor:
    """Each token's advantage, whose sign picks the side on which that token is clipped. All get their answer's A."""
    return torch.full_like(answer.sampler_logp, answer.advantage)


def set_token_weights(groups: Groups, settings: Settings, model: Model, ranks: Ranks) -> None:
    """The place for a fork to set answer.mask and answer.weights. By default every token counts, with weight 1.

    All ranks call this once a rollout, when the advantages are set and `model` is still π_old.
    """


# 4. The loss and its gradient


def token_losses(answer: Answer, prompt: list[int], logp: Tensor, extra: Tensor, settings: Settings) -> Tensor:
    """Each token's loss in one pass, where logp = log π_θ(o | prompt) and `extra` is the value of train.extra_loss.

    Under BiCC the objective reads (q, O∓) and the penalties read q, so an answer can have two passes, each with its
    own call. Otherwise one pass has both.
    """
    loss = torch.zeros_like(logp)
    if prompt == answer.objective_prompt:
        terms, _ = clipped_objective(answer, logp, settings)
        loss = loss - answer.weights * terms
    if prompt == answer.prompt:
        loss = loss + extra
        if settings.kl_coef:
            loss = loss + settings.kl_coef * bicc.kl_penalty(logp, answer.ref_logp, answer.mask)
    return loss


def clipped_objective(answer: Answer, logp: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Each token's term of the objective, such as min(ρ·A, clip(ρ)·A), and whether clipping took its gradient."""
    numerator, denominator = ratio(answer, logp)
    terms, clipped = bicc.surrogate(  # it takes a batch, and this answer is a batch of one
        algo=settings.algo,
        logp=numerator[None],
        old_logp=denominator[None],
        advantages=answer.token_advantages[None],
        mask=answer.mask[None],
        clip=clip_range(settings),
        cap=dual_clip(settings),
    )
    return terms[0], clipped[0]


def ratio(answer: Answer, logp: Tensor) -> tuple[Tensor, Tensor]:
    """The logs of ρ's numerator and denominator, from logp = log π_θ(o | answer.objective_prompt).

    answer.form        the denominator       which comes from
    None               π_old(o | q)          the first update's own pass, or pin_old_policy for a later mini-batch
    "conditioned"      π_old(o | q, O∓)      the same
    "paper", "weight"  π_old(o | q)          the sampler in fp32, and a pass in prepare in half precision

    In the last row only the numerator has the context, so ρ differs from 1 even before the policy has moved.
    """
    old_without_context = old_logp_or_samplers(answer)
    old_logp = answer.old_conditioned_logp if answer.form == "conditioned" else old_without_context
    return bicc.ratio(answer.form, logp, old_logp, old_without_context, lambda: answer.conditioned_logp)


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


def backward(policy: nn.Module, groups: Groups, settings: Settings, counts: tuple[int, int], moved: bool) -> float:
    """Add the loss's gradient to the policy's, and return this rank's part of the loss. All ranks must call this.

    `counts` is from count(). Until an optimizer step has `moved` the policy, its passes also give π_old.
    """
    total_answers, total_tokens = counts
    passes = plan_passes(groups, settings)
    for answer in flatten(groups):
        answer.logp = answer.conditioned_logp = _NOT_SCORED

    # The form "weight" takes the ratio's value from a pass with context, and its gradient from the pass without.
    weighted = [answer for answer in _with_objective(passes) if answer.form == "weight"]
    model: Any = getattr(policy, "module", policy)  # the model inside DDP
    texts = [(answer.conditioned_prompt, answer.tokens) for answer in weighted]
    for answer, logp in zip(weighted, score(model, texts, settings), strict=True):
        answer.conditioned_logp = logp

    def loss_of(number: int, logp: Tensor, extra: Tensor) -> Tensor:
        answer, prompt = passes[number]
        _keep(answer, prompt, logp.detach(), moved)
        losses = token_losses(answer, prompt, logp, extra, settings)
        shares = bicc.token_shares(settings.algo, answer.mask, total_answers, total_tokens, settings.max_new_tokens)
        return (shares * losses).sum()  # a share is mask / normaliser, which under GRPO is 1 / (N·L)

    texts = [(prompt, answer.tokens) for answer, prompt in passes]
    return accumulate_gradient(
        policy, texts, loss_of, settings.temperature, settings.micro_batch_tokens, total_tokens, settings.extra_loss
    )


def _keep(answer: Answer, prompt: list[int], logp: Tensor, moved: bool) -> None:
    """Store a pass's log-probs in the answer's record."""
    # Before the first optimizer step, a ratio with one prompt above and below takes both from this pass. It is
    # then exactly 1, so rounding cannot trip the clip.
    if prompt == answer.prompt:
        answer.logp = logp
        if not moved and answer.form is None:
            answer.old_logp = logp
    else:
        answer.conditioned_logp = logp
        if not moved and answer.form == "conditioned":
            answer.old_conditioned_logp = logp


def latest_objective_logp(answer: Answer) -> Tensor | None:
    """The log-probs of the objective's pass in the latest update, or None if the answer had no such pass."""
    if answer.form is None:
        return answer.logp
    if answer.conditioned_logp is None or bicc.gradient_sees_context(answer.form):
        return answer.conditioned_logp
    return answer.logp


def count(groups: Groups, ranks: Ranks) -> tuple[int, int]:
    """The answers and the tokens that the normaliser counts, over all ranks. A wholly masked answer does not count."""
    lengths = gather(ranks, read([answer.mask.sum() for answer in flatten(groups)]))
    return sum(length > 0 for length in lengths), sum(lengths)


def plan_passes(groups: Groups, settings: Settings) -> list[tuple[Answer, list[int]]]:
    """The passes with gradient, as (answer, prompt). One whose loss is 0, as in a group of equal rewards, is left out.

    Its answer still counts in the normaliser, so leaving it out only saves time.
    """
    passes = []
    for answer in flatten(groups):
        passes.append((answer, answer.objective_prompt))
        if answer.objective_prompt != answer.prompt:
            passes.append((answer, answer.prompt))
    needed = read([_has_loss(answer, prompt, settings) for answer, prompt in passes])
    return [one for one, keep in zip(passes, needed, strict=True) if keep]


def _has_loss(answer: Answer, prompt: list[int], settings: Settings) -> Tensor:
    """Whether a token has an advantage in this pass, or a loss at trial log-probs, as a fork's own term would."""
    trial = copy(answer)
    trial.old_logp = trial.old_conditioned_logp = answer.sampler_logp
    extra = torch.full_like(answer.sampler_logp, 1.0 if settings.extra_loss else 0.0)
    has_loss = torch.zeros_like(answer.mask)
    for log_ratio in (-2.0, -0.1, 0.1, 2.0):  # near and far on both sides, since a term may act on one side only
        logp = answer.sampler_logp + log_ratio
        trial.logp = trial.conditioned_logp = logp
        has_loss |= token_losses(trial, prompt, logp, extra, settings) != 0
    if prompt == answer.objective_prompt:
        has_loss |= answer.weights * answer.token_advantages != 0
    return (has_loss & answer.mask).any()


def _with_objective(passes: list[tuple[Answer, list[int]]]) -> list[Answer]:
    return [answer for answer, prompt in passes if prompt == answer.objective_prompt]


def read(scalars: list[Tensor]) -> list[Any]:
    """Tensors of one number each, as Python numbers. They are read at once, since each read stalls a GPU."""
    return torch.stack(scalars).tolist() if scalars else []


def gather(ranks: Ranks, values: list[Any]) -> list[Any]:
    """The values of all ranks as one list. All ranks must call this."""
    return [value for part in ranks.gather(values) for value in part]
