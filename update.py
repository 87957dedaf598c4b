"""From graded groups to a gradient: contexts, advantages, and the passes in micro-batches.

A rank has B groups of G answers. Per-token tensors are (B·G, L), and a row is one answer.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import bicc
import rcc
from chat import Chat
from grading import Graded
from model import Decoder, Lend
from passes import micro_batches, run_passes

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

    def _logp(self, model: nn.Module, prefixes: list[list[int]], rows: list[int], lend: Lend | None = None) -> Tensor:
        texts = [prefixes[r] for r in rows], [self.answers[r] for r in rows]
        logp = model(*texts, self.method.temperature, in_place=True, lend=lend)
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

        def loss_of(i: int, lend: Lend | None) -> Tensor:
            rows, prefixes, with_objective, with_kl = plan[i]
            logp, mask = self._logp(policy, prefixes, rows, lend), self.mask[rows]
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

        passes = [[prefixes[row] for row in rows] for rows, prefixes, _, _ in plan]
        seen.loss = run_passes(policy, passes, loss_of, m.micro_batch_tokens)
        if self._first_logp is None:
            self._first_logp = seen.logp
        return seen

    def _old_logp(self, logp: Tensor, rows: list[int]) -> Tensor:
        """The ratio's denominator."""
        if self.method.bicc and self.method.bicc_form != "conditioned":
            return self.sampled[rows]  # π_old(o | q), without context
        # The first update's own pass: rounding between the sampler and the trainer then cannot trip the clip.
        return logp if self._first_logp is None else self._first_logp[rows]
