"""Forward and backward passes within a budget of tokens. Nothing here changes the gradient."""

import bisect
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.logprobs import PerToken, PrefixCache
from engine.ranks import Ranks, idle_backward
from engine.transformers_model import TransformersModel
from engine.tree import Tree, count_tokens

Text = tuple[list[int], list[int]]  # the tokens of a prompt, and those of an answer to it
Prefixes = list[list[int]]  # of each row of one pass
PassLoss = Callable[[int, PrefixCache | None], Tensor]  # a pass's number, and its prefix's cache if it has one -> loss

_COST_OF_A_SHARED_TOKEN = 1 / 16  # for each further answer, since attention holds its key and value again
_SCALE_TRIES = 5
_SCALE_BACKOFF = 16


class _SharesPrefixes(Protocol):
    """A model whose keys and values can be computed apart, as those of model.py's Decoder can."""

    @property
    def device(self) -> torch.device: ...

    def keys_and_values(self, tree: Tree) -> list[Tensor]: ...


@torch.no_grad()
def log_probs(model: nn.Module, texts: Sequence[Text], temperature: float, budget: int) -> list[Tensor]:
    """log π(answer | prompt) of each text, without gradient. Each tensor is (L,), the length of its answer."""
    found: dict[int, Tensor] = {}
    for rows in _split(model, texts, budget):
        scores = _forward(model, [texts[row] for row in rows], temperature)
        found.update(zip(rows, scores, strict=True))
    return [found[row] for row in range(len(texts))]


def accumulate_gradient(
    policy: nn.Module,
    texts: Sequence[Text],
    loss_of: Callable[[int, Tensor, Tensor], Tensor],
    temperature: float,
    budget: int,
    tokens: int,
    extra: PerToken | None = None,
) -> float:
    """Add the gradient of Σ_i loss_of(i, the log-probs of text i, its values of `extra`), summed over the ranks.

    `tokens` counts the optimizer step's tokens on all ranks. Returns this rank's part of the loss.
    """
    batches = _split(_unwrapped(policy), texts, budget)

    def batch_loss(number: int, cache: PrefixCache | None) -> Tensor:
        rows = batches[number]
        scores = _forward(policy, [texts[row] for row in rows], temperature, prefix_cache=cache, extra=extra)
        losses = []
        for row, score in zip(rows, scores, strict=True):
            if extra:
                losses.append(loss_of(row, score[:, 0], score[:, 1]))
            else:
                losses.append(loss_of(row, score, torch.zeros_like(score)))
        return torch.stack(losses).sum()

    prompts = [[texts[row][0] for row in rows] for rows in batches]
    return _run_scaled(policy, prompts, batch_loss, tokens)


def _split(model: nn.Module, texts: Sequence[Text], budget: int) -> list[list[int]]:
    if isinstance(model, TransformersModel):
        return _padded_micro_batches(texts, budget)
    prompts = [prompt for prompt, _ in texts]
    answers = [answer for _, answer in texts]
    return list(micro_batches(range(len(texts)), prompts, answers, budget))


def _forward(model: nn.Module, texts: Sequence[Text], temperature: float, **options: Any) -> list[Tensor]:
    """The model's output for each text, without its padding."""
    prompts = [prompt for prompt, _ in texts]
    answers = [answer for _, answer in texts]
    padded = model(prompts, answers, temperature, **options)
    return [row[: len(answer)] for row, answer in zip(padded, answers, strict=True)]


def micro_batches(
    rows: Sequence[int], prefixes: Sequence[list[int]], answers: Sequence[list[int]], budget: int
) -> Iterator[list[int]]:
    """Rows in batches of at most `budget` tokens, counting a shared beginning once. One row may exceed it alone."""

    def cost(part: list[int]) -> float:
        texts = [prefixes[row] + answers[row] for row in part]
        distinct = count_tokens(texts)
        repeated = sum(map(len, texts)) - distinct
        return distinct + repeated * _COST_OF_A_SHARED_TOKEN

    def fewest_parts(siblings: list[int]) -> list[list[int]]:
        """Each pass has a fixed cost, so one prefix's rows are split as little as the budget allows."""

        def fits(count: int) -> bool:
            return all(len(part) == 1 or cost(part) <= budget for part in _even_parts(siblings, answers, count))

        too_few = bisect.bisect_left(range(1, len(siblings)), True, key=fits)
        return _even_parts(siblings, answers, too_few + 1)

    batch: list[int] = []
    previous: list[int] = []
    spent = 0.0
    by_prefix = sorted(rows, key=lambda row: prefixes[row])
    for _, siblings in groupby(by_prefix, key=lambda row: prefixes[row]):
        for part in fewest_parts(list(siblings)):
            spent += cost(previous + part) - cost(previous)  # in sorted order, a part shares most with the one before
            if batch and spent > budget:
                yield batch
                batch = []
                spent = cost(part)
            batch = batch + part
            previous = part
    if batch:
        yield batch


def _even_parts(rows: list[int], answers: Sequence[list[int]], count: int) -> list[list[int]]:
    """Even parts need the least memory. So, longest first, each row joins the part with the fewest tokens so far."""
    rows = sorted(rows, key=lambda row: -len(answers[row]))
    parts = [[row] for row in rows[:count]]
    loads = sorted((len(answers[row]), number) for number, row in enumerate(rows[:count]))  # a heap
    for row in rows[count:]:
        tokens, lightest = loads[0]
        parts[lightest].append(row)
        heapq.heapreplace(loads, (tokens + len(answers[row]), lightest))
    return parts


def _padded_micro_batches(texts: Sequence[Text], budget: int) -> list[list[int]]:
    """The same for transformers' layers, where each row costs as much as its batch's longest and nothing is shared."""
    lengths = [len(prompt) + len(answer) for prompt, answer in texts]
    waiting = sorted(range(len(texts)), key=lambda row: -lengths[row])
    batches = []
    while waiting:
        most = max(1, budget // lengths[waiting[0]])
        passes_left = math.ceil(len(waiting) / most)
        count = math.ceil(len(waiting) / passes_left)  # even batches need less memory, and no more passes
        batches.append(waiting[:count])
        waiting = waiting[count:]
    return batches


def run_passes(policy: nn.Module, passes: list[Prefixes], loss_of: PassLoss) -> float:
    """Add the gradient of loss_of(i) for each pass i, whose rows have the prefixes passes[i]. Returns the loss.

    The gradient is summed over the ranks, which wait for each other once, when all their passes have succeeded.
    """
    ddp = cast(DistributedDataParallel, policy) if hasattr(policy, "no_sync") else None  # also inside torch.compile
    ranks = ddp.process_group.size() if ddp else 1
    model = _unwrapped(policy)

    def run(i: int, cache: PrefixCache | None) -> float:
        # The graph must end with this call. Its small nodes would leave the freed heap in pieces too small to reuse.
        with ddp.no_sync() if ddp else nullcontext():
            loss = loss_of(i, cache)
            (loss * ranks).backward()  # DDP averages over the ranks, and we want their sum
        return loss.item()

    if ddp:  # a broadcast of the buffers would write into a cached prefix's graph
        ddp.require_forward_param_sync = False
    total = 0.0
    waiting = set(range(len(passes)))
    if not isinstance(model, TransformersModel):
        for prefix, numbers in _worth_caching(passes).items():
            with _cached_prefix(model, list(prefix)) as cache:
                total += sum(run(i, cache) for i in numbers)
            waiting -= set(numbers)
    total += sum(run(i, None) for i in sorted(waiting))
    if ddp or not passes:
        Ranks(size=ranks).meet()
        idle_backward(policy)
    return total


def _unwrapped(policy: nn.Module) -> Any:
    """The model inside DDP, or the model itself."""
    return getattr(policy, "module", policy)


def _worth_caching(passes: list[Prefixes]) -> dict[tuple[int, ...], list[int]]:
    """Each prefix that has several passes to itself, with the numbers of those passes."""
    numbers_of: dict[tuple[int, ...], list[int]] = {}
    for number, (prefix, *others) in enumerate(passes):
        if len(prefix) > 1 and all(other == prefix for other in others):
            numbers_of.setdefault(tuple(prefix), []).append(number)
    return {prefix: numbers for prefix, numbers in numbers_of.items() if len(numbers) > 1}


def _run_scaled(policy: nn.Module, passes: list[Prefixes], loss_of: PassLoss, tokens: int) -> float:
    """run_passes, with loss scaling in float16, where the gradient of a mean over the step's `tokens` would underflow.

    The scale starts at a weight of about 1 a token, and after an overflow the passes run again with less. So no rollout
    is lost, and there is no state to resume.
    """
    if _unwrapped(policy).compute_dtype != torch.float16:
        return run_passes(policy, passes, loss_of)
    earlier = {p: p.grad.clone() for p in policy.parameters() if p.grad is not None and p.grad.any()}
    scale = 2.0 ** tokens.bit_length()

    def scaled_loss(number: int, cache: PrefixCache | None) -> Tensor:
        return loss_of(number, cache) * scale

    for _ in range(_SCALE_TRIES):
        policy.zero_grad(set_to_none=False)
        loss = run_passes(policy, passes, scaled_loss) / scale
        gradients = [p.grad.div_(scale) for p in policy.parameters() if p.grad is not None]
        if nn.utils.get_total_norm(gradients).isfinite():  # they are already summed, so all ranks decide alike
            break
        scale /= _SCALE_BACKOFF
    for p, gradient in earlier.items():
        cast(Tensor, p.grad).add_(gradient)
    return loss


@contextmanager
def _cached_prefix(model: _SharesPrefixes, prefix: list[int]) -> Iterator[PrefixCache]:
    """Take a prefix through the layers once, though its answers fill several passes.

    Answers depend on their prefix only through its keys and values. So the passes read a detached copy of those,
    and the gradient that adds up there goes back through the prefix at the end. By the chain rule that is the same.
    """
    tree = Tree([prefix[:-1]], model.device)  # the last token predicts, so the passes keep it
    computed = model.keys_and_values(tree)
    copies = [kv.detach().float().requires_grad_(kv.requires_grad) for kv in computed]

    def in_front(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = copies[layer].to(k.dtype).unbind(1)
        return torch.cat([keys, k]), torch.cat([values, v])

    yield in_front
    learning = [layer for layer, kv in enumerate(copies) if kv.grad is not None]  # not the frozen first layers
    torch.autograd.backward([computed[i] for i in learning], [cast(Tensor, copies[i].grad) for i in learning])
