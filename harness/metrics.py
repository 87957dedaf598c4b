"""What a step reports: its numbers, a line on each of its groups, and a few whole groups."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from statistics import fmean, pstdev
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import bicc
import rcc
import update
from engine.chat import Chat
from engine.ranks import Ranks
from model import Model
from rollout import Answer, Group
from update import Groups, Settings

# Drift keeps a whole distribution for each token that it looks at, so these two bound its memory and its time.
_DRIFT_ANSWERS = 4
_DRIFT_TOKENS = 32  # of each answer


class StepReport:
    """The figures of one step. docs/logs.md explains each, and a fork can log its own with add()."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._totals: dict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))
        self._grading_seconds = 0.0
        self._sampled: list[Group] = []  # on this rank, with those that a resampling objective has replaced
        self.log_w: dict[Answer, float] = {}  # the mean over each answer's tokens, from its first update
        self._watched: list[tuple[Answer, slice]] = []  # the stretches of answers on which drift is measured
        self._before: list[Tensor] = []  # their distributions before the step's updates

    def add(self, name: str, values: Tensor | Sequence[float] | float) -> None:
        values = torch.as_tensor(values, dtype=torch.float64)
        total, count = self._totals[name]
        self._totals[name] = total + values.sum().item(), count + values.numel()

    def result(self, ranks: Ranks) -> dict[str, float]:
        """Each name's mean over the values of all ranks. A name that had no values is left out."""
        parts = ranks.gather(dict(self._totals))
        means = {}
        for name in sorted({name for part in parts for name in part}):
            totals, counts = zip(*(part[name] for part in parts if name in part), strict=True)
            if sum(counts):
                means[name] = sum(totals) / sum(counts)
        return means | {"time/grade": max(ranks.gather(self._grading_seconds))}

    @contextmanager
    def grading(self, groups: list[Group]) -> Iterator[None]:
        """Note that these groups were sampled, and the time that grading them takes."""
        self._sampled += groups
        start = time.perf_counter()
        yield
        self._grading_seconds += time.perf_counter() - start

    def sampled_tokens(self, ranks: Ranks) -> int:
        return sum(ranks.gather(sum(answer.length for group in self._sampled for answer in group.answers)))

    def group_counts(self, ranks: Ranks) -> dict[str, list[int]]:
        """For each group that any rank sampled: its problem's id, and its rewarded, right and truncated answers."""
        own = []
        for group in self._sampled:
            right = sum(answer.right for answer in group.rewarded)
            truncated = sum(answer.truncated for answer in group.rewarded)
            own.append((group.answers[0].key, group.prompt.problem.id, len(group.rewarded), right, truncated))
        rows = [row[1:] for row in sorted(update.gather(ranks, own))]  # by key, which no number of ranks changes
        return {name: [row[i] for row in rows] for i, name in enumerate(("id", "answers", "right", "truncated"))}

    def add_rollout(self, groups: list[Group]) -> None:
        for group in groups:
            rewards = [float(answer.reward) for answer in group.rewarded]
            self.add("reward", rewards)
            self.add("right", [answer.right for answer in group.rewarded])
            self.add("mixed", group.mixed)
            self.add("varied", len(set(rewards)) > 1)
            if rewards:
                self.add("reward_std", pstdev(rewards))
            for answer in group.answers:
                self.add("length", answer.length)
                self.add("cut", answer.truncated)
                self.add("entropy", answer.entropy[answer.sampled])
                for name, value in answer.parts.items():
                    if isinstance(value, int | float):
                        self.add(f"reward/{name}", value)

    def add_sampler_gap(self, groups: Groups, model: Model) -> None:
        """Beyond rounding, a gap between the sampler and the trainer means two policies. `model` must be π_old."""
        answers = update.flatten(groups)
        scored = {answer: answer.old_logp for answer in answers if answer.pinned}
        scored |= {answer: answer.logp for answer in answers if answer.logp is not None}
        if answers and not scored:  # the longest answer gets a pass, only for this check
            longest = max(answers, key=lambda answer: len(answer.tokens))
            (scored[longest],) = update.score(model, [(longest.prompt, longest.tokens)], self._settings)
        if scored:
            gaps = [(logp - answer.sampler_logp).abs() for answer, logp in scored.items()]
            self.add("sampler_gap", _of_sampled_tokens(gaps, list(scored)))

    def start_drift(self, by_index: dict[int, Group], model: Model) -> None:
        """Record the policy on the first answer of the step's first few groups, whichever ranks they are on."""
        for index, group in by_index.items():
            if index < _DRIFT_ANSWERS:
                answer = group.answers[0]
                spare = max(0, len(answer.tokens) - _DRIFT_TOKENS)
                start = spare * index // (_DRIFT_ANSWERS - 1)  # long answers are covered from opening to end
                self._watched.append((answer, slice(start, start + _DRIFT_TOKENS)))
        self._before = _distributions(model, self._watched, self._settings)

    def add_drift(self, model: Model) -> None:
        """KL(π before ‖ π now) at each watched token. It sums over the vocabulary, so a few tokens are enough."""
        now = _distributions(model, self._watched, self._settings)
        for before, after in zip(self._before, now, strict=True):
            terms = before.exp() * (before - after)
            terms = terms.masked_fill(before.isneginf(), 0)  # a token that a fork forbids would give NaN
            self.add("drift", terms.sum(1))
        self._before = []  # this frees their memory for the evaluation

    def add_minibatch(self, groups: Groups, pooled_cov: Tensor, moved: bool) -> None:
        """Call this after update.backward. Until the model has `moved`, it is the policy that sampled."""
        settings = self._settings
        has_delta = update.needs_reference(settings) or update.delta_moves(settings)
        if update.needs_reference(settings):
            scored = groups if settings.kl_coef else [update.stand_ins(group, settings) for group in groups]
            self._add_kl(update.flatten(scored))
        if has_delta:
            self.add("rcc/cov_pooled", pooled_cov)
        for group in groups:
            mixed = len({answer.right for answer in group}) > 1
            if has_delta:
                self._add_rcc(update.stand_ins(group, settings), mixed)
            self._add_ratios(group, mixed, moved)
            if mixed and settings.bicc:
                used = torch.tensor([answer.context_tokens for answer in group])
                self.add("context/tokens", used)
                self.add("context/share", used / (used + len(group[0].prompt) + settings.max_new_tokens))

    def _add_kl(self, answers: list[Answer]) -> None:
        """With a KL term this is the term's own value. Without one, it is that of the policy that sampled."""
        values = []
        for answer in answers:
            logp = answer.logp if self._settings.kl_coef else answer.old_logp
            values.append(bicc.kl_penalty(logp, answer.ref_logp, answer.sampled))
        if values:
            self.add("kl", _of_sampled_tokens(values, answers))

    def _add_rcc(self, group: list[Answer], mixed: bool) -> None:
        right = [answer.delta for answer in group if answer.right]
        wrong = [answer.delta for answer in group if not answer.right]
        self.add("rcc/delta_right", right)
        self.add("rcc/delta_wrong", wrong)
        if mixed:
            rewards = update.rewards_of(group)
            deltas = torch.tensor([answer.delta for answer in group])
            advantages = torch.tensor([answer.advantage for answer in group])
            self.add("rcc/cov", rcc.covariance(rewards, deltas))
            self.add("rcc/gap", fmean(right) - fmean(wrong))
            self.add("rcc/flipped", _has_sign(advantages) & (advantages * rcc.centred_advantages(rewards) < 0))

    def _add_ratios(self, group: list[Answer], mixed: bool, moved: bool) -> None:
        """Of the answers that had a pass for the objective. Tensors are (N, L), and come to the host all at once."""
        settings = self._settings
        answers = [answer for answer in group if answer.log_ratio is not None]
        if not answers:
            return
        rows = []
        for answer in answers:
            log_w = answer.conditioned_logp - answer.old_logp if answer.form else torch.zeros_like(answer.old_logp)
            columns = answer.log_ratio, log_w, answer.token_advantages, answer.clipped, answer.counted
            rows.append(torch.stack(columns, dim=1))
        log_ratio, log_w, advantages, clipped, mask = pad_sequence(rows, batch_first=True).cpu().unbind(2)
        mask = mask.bool()

        right = torch.tensor([answer.right for answer in answers])
        clipped = clipped.bool() & _has_sign(advantages)
        for name, side in (("right", right), ("wrong", ~right)):
            self.add(f"clip/{name}", clipped[side][mask[side]])
            if settings.bicc and mixed and not moved:
                self.add(f"log_w/{name}", log_w[side][mask[side]])
        if right.any() and not right.all():
            self.add("margin", bicc.contrastive_margin(log_ratio, right, mask, update.clip_range(settings)))
        if settings.bicc:
            for answer, mean in zip(answers, bicc.answer_mean(log_w, mask).flatten().tolist(), strict=True):
                self.log_w.setdefault(answer, mean)

    def samples(self, step: int, groups: list[Group], chat: Chat) -> Iterator[dict[str, Any]]:
        """Whole groups, mixed ones first, with the exact text that each side was scored after."""
        mixed_first = sorted(groups, key=lambda group: not group.mixed)
        for group in mixed_first[: self._settings.sample_groups]:
            scored_after = {}
            for name, side in (("right", True), ("wrong", False)):
                prompts = [answer.conditioned_prompt for answer in group.rewarded if answer.right == side]
                if prompts:
                    scored_after[name] = chat.decode(prompts[0])
            with_parts = any(answer.parts for answer in group.answers)
            yield {
                "step": step,
                "source": group.prompt.problem.source,
                "gold": group.prompt.problem.answer,
                "prompt": chat.decode(group.prompt.ids),
                "scored_after": scored_after,
                "answers": [self._sample(answer, with_parts) for answer in group.answers],
            }

    def _sample(self, answer: Answer, with_parts: bool) -> dict[str, Any]:
        row: dict[str, Any] = {
            "text": answer.text,
            "reward": answer.reward,
            "right": answer.right,
            "finished": not answer.truncated,
            "length": answer.length,
            "advantage": answer.advantage,
            "delta": answer.delta,
            "log_w": self.log_w.get(answer),
        }
        if not answer.rewarded:
            row |= dict.fromkeys(["reward", "right", "advantage", "delta"])
        if with_parts:
            row["parts"] = answer.parts
        return row


@torch.no_grad()
def _distributions(model: Model, stretches: list[tuple[Answer, slice]], settings: Settings) -> list[Tensor]:
    """For each stretch of an answer, the log-probs (L, V) of the whole vocabulary wherever the policy wrote a token."""
    if not stretches:
        return []
    prefixes = [answer.prompt + answer.tokens[: part.start] for answer, part in stretches]
    tokens = [answer.tokens[part] for answer, part in stretches]
    longest = max(len(prefix) for prefix in prefixes) + _DRIFT_TOKENS
    per_pass = max(1, settings.micro_batch_tokens // longest)
    scores: list[Tensor] = []
    with ExitStack() as undo:
        for module in model.modules():  # dropout would count as drift, and would use up random numbers
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for first in range(0, len(stretches), per_pass):
            rows = slice(first, first + per_pass)
            padded = model(prefixes[rows], tokens[rows], settings.temperature, extra=lambda x, _: x.log_softmax(1))
            scores.extend(padded)

    distributions = []
    for row, (answer, part) in zip(scores, stretches, strict=True):
        sampled = answer.sampled[part]
        logp = row[: len(sampled), 1:]  # without the padding, and without the column of the token's own log-prob
        distributions.append(logp[sampled])
    return distributions


def _of_sampled_tokens(values: list[Tensor], answers: list[Answer]) -> Tensor:
    """Each answer's values (L,) as one vector, without the tokens that the policy did not write."""
    return torch.cat(values)[torch.cat([answer.sampled for answer in answers])]


def _has_sign(advantages: Tensor) -> Tensor:
    """False for an answer at its group's mean, where rounding alone picks the sign."""
    return advantages.abs() >= 1e-5 * advantages.abs().max()


# Does RCC's baseline lower the gradient's variance? Both baselines are measured on the same rollout and weights.
# Neither advantage is divided by the std: RCC drops that division, which alone would shrink the gradient.


def baseline_variances(
    model: Model, groups: Groups, settings: Settings, counts: tuple[int, int], ranks: Ranks
) -> dict[str, float]:
    """The variance, summed over parameters, of the gradient g_b of one group, over the B groups of all ranks.

    The step's gradient is the mean of the g_b. Its passes run again, so that no second copy of the gradient is held.
    That makes four more updates in all. `counts` is from update.count.
    """
    B = sum(ranks.gather(len(groups)))
    parameters = [p for p in model.parameters() if p.requires_grad]

    def gradient_of(chosen: Groups) -> list[Tensor]:
        """Σ g_b / B over these groups, in the parameters' own gradients."""
        model.zero_grad(set_to_none=False)
        update.backward(model, chosen, settings, counts, moved=False, with_penalties=False)
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]

    with_mean = [_with_mean_baseline(group, settings) for group in groups]
    result = {}
    for baseline, own in (("mean", with_mean), ("rcc", groups)):
        learning = [group for group in own if update.plan_passes([group], settings, with_penalties=False)]
        squares = sum(B**2 * _square_norm(gradient_of([group])) for group in learning)  # Σ |g_b|²
        mean = gradient_of(learning)
        if ranks.size > 1:
            ranks.meet()
            for tensor in mean:
                dist.all_reduce(tensor)
        mean_square = _square_norm(mean)
        variance = (sum(ranks.gather(squares)) - B * mean_square) / (B - 1)
        result[f"variance/{baseline}"] = variance
        if mean_square:
            result[f"variance/{baseline}_relative"] = variance / mean_square
    model.zero_grad(set_to_none=False)
    return result


def _with_mean_baseline(group: list[Answer], settings: Settings) -> list[Answer]:
    """Copies of the answers, with A = r - mean(r)."""
    copies = [copy(answer) for answer in group]
    advantages = rcc.centred_advantages(update.rewards_of(group))
    for answer, advantage in zip(copies, advantages.tolist(), strict=True):
        answer.advantage = advantage
    for answer in copies:
        answer.token_advantages = update.token_advantages(answer, copies, settings)
    return copies


def _square_norm(tensors: list[Tensor]) -> float:
    return sum(update.read([tensor.square().sum() for tensor in tensors]))
