"""From graded groups to a gradient: contexts, advantages, and the passes in micro-batches.

A rank has B groups of G answers. Per-token tensors are (B·G, L), and a row is one answer.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence

import bicc
import rcc
from chat import Chat
from grading import Graded
from model import Decoder
from tree import count_tokens

Form = Literal["paper", "conditioned", "weight"]
Delta = Literal["mean", "sum", "conditioned", "zero"]


@dataclass(frozen=True)
class Method:
    """The settings that shape the gradient. train.py explains each."""

    algo: bicc.Algo
    bicc: bool
    rcc: bool
    bicc_form: Form
    rcc_delta: Delta
    context_share: float
    clip_low: float | None
    clip_high: float | None
    dual_clip: float
    kl_coef: float
    temperature: float
    max_new_tokens: int
    micro_batch_tokens: int
    unrelated_context: bool = False

    @property
    def clip(self) -> tuple[float, float]:
        low, high = bicc.CLIP_RANGES[self.algo]
        return low if self.clip_low is None else self.clip_low, high if self.clip_high is None else self.clip_high

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0 or (self.rcc and self.rcc_delta != "zero")


def micro_batches(
    rows: Sequence[int], prefixes: Sequence[list[int]], answers: Sequence[list[int]], budget: int
) -> Iterator[list[int]]:
    """Rows in batches of at most `budget` tokens, counting a shared beginning once. One row may exceed it alone."""

    def cost(part: list[int]) -> int:
        copies = sum(len(prefixes[row]) // 16 for row in part)  # attention holds a prefix's keys again for each answer
        return copies + count_tokens([prefixes[row] + answers[row] for row in part])

    def deal(family: list[int], count: int) -> list[list[int]]:
        parts = [[row] for row in family[:count]]
        for row in family[count:]:
            min(parts, key=lambda part: sum(len(answers[row]) for row in part)).append(row)
        return parts

    batch: list[int] = []
    for _, members in groupby(sorted(rows, key=prefixes.__getitem__), key=prefixes.__getitem__):
        # Each cut in a family repeats its prefix, so cut it into as few parts as fit. Even ones need the least memory.
        family = sorted(members, key=lambda row: -len(answers[row]))
        deals = (deal(family, count) for count in range(1, len(family) + 1))
        for part in next(parts for parts in deals if all(len(p) == 1 or cost(p) <= budget for p in parts)):
            if batch and cost(batch + part) > budget:
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch


@dataclass
class Passes:
    """What one update saw, for the logs. Rows that got no pass hold zeros."""

    logp: Tensor
    old_logp: Tensor
    clipped: Tensor
    kl: Tensor
    loss: float = 0.0


class Batch:
    """One rank's share of a rollout, with all that stays fixed over the updates that it serves."""

    def __init__(self, groups: list[Graded], method: Method, chat: Chat, model: Decoder, reference: Decoder | None):
        self.groups, self.method = groups, method
        self.size = size = len(groups[0].rewards)
        self.answers = [answer for g in groups for answer in g.group.answers]
        self.plain = [g.prompt.ids for g in groups for _ in range(size)]
        self.sampled = pad_sequence([x for g in groups for x in g.group.logp], batch_first=True).to(model.device)
        lengths = torch.tensor([len(answer) for answer in self.answers], device=model.device)
        self.mask = torch.arange(self.sampled.shape[1], device=model.device) < lengths[:, None]

        self.rewards = torch.tensor([g.rewards for g in groups], device=model.device)  # (B, G)
        if method.algo == "dapo":
            self.rewards += bicc.overlong_penalty(lengths, method.max_new_tokens).view(-1, size)
        # A group whose rewards are all equal has A = 0: it gets no pass, and still counts in the normaliser.
        varied = (self.rewards != self.rewards[:, :1]).any(1).tolist()
        self.rows = [row for row in range(len(self.answers)) if varied[row // size]]
        self.kl_rows = list(range(len(self.answers))) if method.kl_coef else []

        self.prefixes, self.context_tokens = list(self.plain), [0] * len(self.answers)
        if method.bicc:
            self._add_contexts(chat, model.config.window)
        self.ref_logp = self.sampled if reference is None else self.score(reference, self.plain, self.kl_rows)
        self.delta = self._delta(model)
        if method.rcc:
            self.advantages = rcc.corrected_advantages(self.rewards, self.delta)
        elif method.algo == "drgrpo":
            self.advantages = rcc.centred_advantages(self.rewards)
        else:
            self.advantages = rcc.normalised_advantages(self.rewards)
        self._first_logp: Tensor | None = None

    def _add_contexts(self, chat: Chat, window: int) -> None:
        m = self.method
        for b, g in enumerate(self.groups):
            prompt = g.prompt.ids
            # The control takes as many answers as the opposite side has, but from the group before this one.
            answers = (self.groups[b - 1] if m.unrelated_context else g).group.answers
            budget = bicc.context_budget(m.context_share, len(prompt), m.max_new_tokens)
            room = window - len(prompt) - m.max_new_tokens
            for side in (True, False):  # the partition follows the verdicts, never a shaped reward
                opposite = [chat.words_only(a) for a, right in zip(answers, g.right, strict=True) if right != side]
                context, used = bicc.pack_context(opposite, budget, room, chat.encode)
                prefix = bicc.conditioned_prompt(prompt, g.prompt.question_start, context)
                for row in (b * self.size + i for i, right in enumerate(g.right) if right == side):
                    self.prefixes[row], self.context_tokens[row] = prefix, used

    def _delta(self, model: Decoder) -> Tensor:
        """δ = log π_θ - log π_ref of each answer, (B, G). The sampler has already computed log π_θ(o | q)."""
        kind = self.method.rcc_delta
        if kind == "zero":
            return torch.zeros_like(self.rewards)
        logp = self.score(model, self.prefixes) if kind == "conditioned" else self.sampled
        per_token = logp - self.ref_logp
        delta = per_token.sum(1) if kind == "sum" else bicc.answer_mean(per_token, self.mask)
        return delta.view_as(self.rewards)

    def _logp(self, model: nn.Module, prefixes: list[list[int]], rows: list[int]) -> Tensor:
        logp = model(
            [prefixes[r] for r in rows], [self.answers[r] for r in rows], self.method.temperature, in_place=True
        )
        return F.pad(logp, (0, self.mask.shape[1] - logp.shape[1]))

    def _split(self, rows: list[int], prefixes: list[list[int]]) -> list[list[int]]:
        return list(micro_batches(rows, prefixes, self.answers, self.method.micro_batch_tokens))

    @torch.no_grad()
    def score(self, model: nn.Module, prefixes: list[list[int]], rows: list[int] | None = None) -> Tensor:
        """Log-probs without gradient, by default of the rows that have an advantage. Others keep the sampler's."""
        logp = self.sampled.clone()
        for part in self._split(rows or self.rows, prefixes):
            logp[part] = self._logp(model, prefixes, part)
        return logp

    def backward(self, policy: nn.Module, answers: int, tokens: int) -> Passes:
        """Add the loss's gradient to the policy's. `answers` and `tokens` are the step's counts over all ranks."""
        m = self.method
        weights = bicc.token_weights(m.algo, self.mask, answers, tokens, m.max_new_tokens)
        advantages = self.advantages.flatten()
        cap = m.dual_clip if m.bicc and m.dual_clip else math.inf
        zeros = torch.zeros_like(self.sampled)
        seen = Passes(logp=zeros.clone(), old_logp=zeros.clone(), clipped=zeros.bool(), kl=zeros)

        # The paper's gradient flows through the pass with context. The "weight" form takes only its value.
        as_weight = m.bicc and m.bicc_form == "weight"
        conditioned = self.score(getattr(policy, "module", policy), self.prefixes) if as_weight else None
        prefixes = self.plain if as_weight else self.prefixes
        # Each pass is (rows, their prefixes, whether it carries the objective, whether it carries the KL term).
        if prefixes == self.plain:
            plan = [(rows, prefixes, True, m.kl_coef > 0) for rows in self._split(self.kl_rows or self.rows, prefixes)]
        else:
            plan = [(rows, prefixes, True, False) for rows in self._split(self.rows, prefixes)]
            plan += [(rows, self.plain, False, True) for rows in self._split(self.kl_rows, self.plain)]
        if not plan:
            idle_backward(policy)

        def loss_of(rows: list[int], prefixes: list[list[int]], with_objective: bool, with_kl: bool) -> Tensor:
            logp, mask = self._logp(policy, prefixes, rows), self.mask[rows]
            terms = torch.zeros_like(logp)
            if with_kl:
                kl = bicc.kl_penalty(logp, self.ref_logp[rows], mask)
                terms, seen.kl[rows] = terms - m.kl_coef * kl, kl.detach()
            if with_objective:
                if conditioned is not None:
                    logp = conditioned[rows] + (logp - logp.detach())
                old_logp = self._old_logp(logp.detach(), rows)
                gain, seen.clipped[rows] = bicc.surrogate(m.algo, logp, old_logp, advantages[rows], mask, m.clip, cap)
                terms, seen.logp[rows], seen.old_logp[rows] = terms + gain, logp.detach(), old_logp
            return -(weights[rows] * terms).sum()

        ddp = policy if isinstance(policy, DistributedDataParallel) else None
        for i, one_pass in enumerate(plan):
            with ddp.no_sync() if ddp and i < len(plan) - 1 else nullcontext():
                loss = loss_of(*one_pass)
                (loss * (ddp.process_group.size() if ddp else 1)).backward()  # DDP averages, and we want the sum
            seen.loss += loss.item()
            del loss  # the spent graph's small nodes would cut the freed heap into pieces too small for the next pass
        if self._first_logp is None:
            self._first_logp = seen.logp
        return seen

    def _old_logp(self, logp: Tensor, rows: list[int]) -> Tensor:
        """The ratio's denominator."""
        if self.method.bicc and self.method.bicc_form != "conditioned":
            return self.sampled[rows]  # π_old(o | q), without context
        # The first update's own pass: rounding between the sampler and the trainer then cannot trip the clip.
        return logp if self._first_logp is None else self._first_logp[rows]


def idle_backward(policy: nn.Module) -> None:
    """A zero gradient from a one-token pass: a rank with nothing to learn must still join the all-reduce."""
    (policy([[0]], [[0]]).sum() * 0).backward()
