"""Answers, and the batched KV-cache sampler that writes them. Training and evaluation both call `respond`.

The sampler prefills each prompt once, and then decodes and draws one token at a time. The cache has a fixed number of
slots, one answer each, and a finished answer gives its slot to a waiting one. Each answer has its own stream of random
numbers, so what is drawn does not depend on the slot, the batch or the rank.
Shapes: L tokens of an answer, B answers, K key/value heads, D head width, V vocabulary.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from bicc import Form
from configurator import Settings
from engine.attention import has_flash
from engine.chat import Chat, Prompt
from engine.cuda_graphs import Graphs, rounded_shape
from engine.precision import decoding
from engine.transformers_model import CachedBatch, TransformersConfig, TransformersModel, cached_row_bytes
from engine.tree import Tree
from model import Config, Decoder, Model

MORE_ROOM = "raise --max_new_tokens, or for a model that thinks pass --thinking=false"
USABLE = 0.9  # of a GPU, by the time the KV cache has taken what is free
_CPU_CACHE_GB = 1
_MAX_ROWS = {"cpu": 128, "cuda": 1024}  # more rows gain no speed, and each holds a vocabulary of logits
_DRAW_BYTES = 56  # for each logit: 12 for the draw's tensors, and up to 44 for top-p's sort, by torch's CUDA source
_PREFILL_TOKENS = 1024  # prompts are prefilled together up to this many tokens
_BATCH_PREFILL_TOKENS = 16384  # the same for transformers' layers, which prefill a whole batch at once
_BURST = 16  # CUDA steps between two looks at which answers have ended, since each look waits for the GPU

_Rows = Tensor | slice  # an index into the slots
_ALL = slice(None)
_NOT_SET: Any = None


# 1. Answers and turns


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_ids: Collection[int]
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    cache_gb: float | None = None  # default: 1 on the CPU, and on a GPU what is free
    fixed_shapes: bool = False  # on a GPU, round the step's shapes up, and replay it as a graph
    stop_at: Callable[[list[int]], int] | None = None  # a turn's length up to a stop string, or 0 if it has none

    def end_of(self, tokens: list[int]) -> int:
        """The length of a turn that has ended, with its stop token or stop string. It is 0 if the turn goes on."""
        if self.stop_at and (length := self.stop_at(tokens)):  # a GPU draws in bursts, which may run past the string
            return length
        return len(tokens) if tokens[-1] in self.stop_ids else 0


def sampling_from(chat: Chat, settings: Settings, top_p: float) -> Sampling:
    return Sampling(
        settings.max_new_tokens,
        chat.stop_ids,
        settings.temperature,
        top_p,
        settings.cache_gb,
        settings.cuda_graphs,
        stop_at=chat.stop_at if chat.stops else None,
    )


@dataclass(eq=False)
class Answer:
    """One answer o, from the sampler to the loss. Each tensor is (L,), and has no gradient."""

    # The sampler sets these.
    prompt: list[int]  # q
    key: tuple[int, ...] = ()  # the seed of its random numbers
    tokens: list[int] = field(default_factory=list)  # o, with its stop token or stop string
    sampled: Tensor = torch.empty(0, dtype=torch.bool)  # false for a token that the policy did not write
    sampler_logp: Tensor = torch.empty(0)  # at the sampling temperature (1 if greedy), and before top-p
    entropy: Tensor = torch.empty(0)  # of the distribution that each token was drawn from
    truncated: bool = False  # it reached max_new_tokens before it ended

    # train.py sets this.
    problem_index: int = 0  # in run.problems

    # The grader sets these.
    text: str = ""
    plain_text: str = ""  # without special tokens
    rewarded: bool = True  # false if no reward function applies, and then it takes no part in the update
    reward: float = 0.0
    right: bool = False
    parts: dict[str, Any] = field(default_factory=dict)  # of the reward, for the logs

    # update.prepare sets these.
    conditioned_prompt: list[int] = _NOT_SET  # (q, O∓), which is just q without BiCC or without an opposite side
    context_tokens: int = 0  # in O∓
    form: Form | None = None  # of BiCC's ratio, or None if this answer has no context
    old_logp: Tensor = _NOT_SET  # log π_old(o | q): the sampler's, until it is pinned
    pinned: bool = False  # update.score_old_policy has replaced old_logp with the trainer's own value
    ref_logp: Tensor = _NOT_SET  # log π_ref(o | q), where update.needs_reference and the loss can use it
    mask: Tensor = _NOT_SET  # a token that is false here leaves the loss and its normaliser
    weights: Tensor = _NOT_SET  # multiplies each token's term of the objective, and leaves the normaliser alone

    # update.set_advantages sets these.
    delta: float = _NOT_SET  # δ, unless another answer stands in for this one (update.stand_ins)
    advantage: float = 0.0  # A
    token_advantages: Tensor = _NOT_SET

    # Each update sets these, where it has such a pass.
    old_conditioned_logp: Tensor = _NOT_SET  # log π_old(o | q, O∓), for the form "conditioned"
    conditioned_logp: Tensor = _NOT_SET  # log π_θ(o | q, O∓)
    logp: Tensor = _NOT_SET  # log π_θ(o | q)
    log_ratio: Tensor = _NOT_SET  # log ρ
    clipped: Tensor = _NOT_SET  # true where clipping took the gradient
    extra_loss: Tensor = _NOT_SET  # the value of train.extra_loss, with its gradient, only while its pass lasts

    @property
    def length(self) -> int:
        """The number of tokens that the policy wrote."""
        return int(self.sampled.sum())

    @property
    def counted(self) -> Tensor:
        """The tokens of the loss. No mask can bring in one that the policy did not write."""
        return self.mask & self.sampled

    def add(self, tokens: list[int], logp: Tensor, entropy: Tensor, sampled: bool = True) -> None:
        self.tokens = self.tokens + tokens
        self.sampled = torch.cat([self.sampled, torch.full([len(tokens)], sampled)])
        self.sampler_logp = torch.cat([self.sampler_logp, logp])
        self.entropy = torch.cat([self.entropy, entropy])

    def keep_first(self, length: int) -> None:
        """Drop all tokens after these."""
        self.tokens = self.tokens[:length]
        self.sampled = self.sampled[:length]
        self.sampler_logp = self.sampler_logp[:length]
        self.entropy = self.entropy[:length]

    def insert(self, tokens: list[int], sampling: Sampling) -> None:
        """Add tokens that the policy did not write, such as a tool's result. They must fit in max_new_tokens too."""
        zeros = torch.zeros(len(tokens))
        self.add(tokens, zeros, zeros, sampled=False)
        self.keep_first(sampling.max_new_tokens)


@dataclass
class Group:
    """One question, and its G answers."""

    prompt: Prompt
    answers: list[Answer]

    @property
    def rewarded(self) -> list[Answer]:
        return [answer for answer in self.answers if answer.rewarded]

    @property
    def mixed(self) -> bool:
        """Whether it has both right and wrong answers."""
        return len({answer.right for answer in self.rewarded}) > 1


def respond(
    model: Model,
    chat: Chat,
    prompts: Sequence[Prompt],
    keys: Sequence[tuple[int, ...]],
    samples: int,
    sampling: Sampling,
    on_answer: Callable[[], object] = lambda: None,
) -> list[Group]:
    """The answers of training and of evaluation. Each is one turn, and examples/calculator.py shows how to add more."""
    sampled = sample(model, [prompt.ids for prompt in prompts], keys, samples, sampling, on_answer)
    return [Group(prompt, answers) for prompt, answers in zip(prompts, sampled, strict=True)]


def sample(
    model: Model,
    prompts: Sequence[list[int]],
    keys: Sequence[tuple[int, ...]],
    samples: int,
    sampling: Sampling,
    on_answer: Callable[[], object] = lambda: None,
) -> list[list[Answer]]:
    """Draw `samples` answers to each prompt. Answer j of prompt i is a function of (*keys[i], j) and the weights."""
    groups = []
    for prompt, key in zip(prompts, keys, strict=True):
        groups.append([Answer(prompt, (*key, j)) for j in range(samples)])
    take_turn(model, [answer for group in groups for answer in group], sampling, on_answer)
    return groups


@torch.no_grad()
def take_turn(
    model: Model, answers: list[Answer], sampling: Sampling, on_answer: Callable[[], object] = lambda: None
) -> None:
    """The policy goes on with each answer from where it stands, up to a stop or to max_new_tokens in all."""
    for answer in answers:
        answer.truncated = True  # until this turn ends
    with_room = [answer for answer in answers if len(answer.tokens) < sampling.max_new_tokens]
    if not with_room:
        return
    if isinstance(model, TransformersModel):
        with decoding(model, model.text_part.modules()):
            _write_in_batches(model, with_room, sampling, on_answer)
    else:
        linears = [m for m in model.modules() if isinstance(m, nn.Linear) and not (model.fp32_head and m is model.head)]
        with decoding(model, linears):
            _write_in_slots(model, with_room, sampling, on_answer)


def _text(answer: Answer) -> list[int]:
    return answer.prompt + answer.tokens


def _uniform(answer: Answer, sampling: Sampling) -> Tensor:
    """A random number in (0, 1] for each token that the answer may still get."""
    rng = np.random.default_rng([len(answer.key), *answer.key])  # numpy alone would take (1, 0) for (1,)
    numbers = 1 - rng.random(sampling.max_new_tokens, dtype=np.float32)
    return torch.from_numpy(numbers[len(answer.tokens) :])


def _end_turn(answer: Answer, tokens: list[int], logp: Tensor, entropy: Tensor, sampling: Sampling) -> None:
    end = sampling.end_of(tokens)
    length = len(answer.tokens) + (end or len(tokens))
    answer.add(tokens, logp, entropy)
    answer.keep_first(length)
    answer.truncated = not end


# 2. Prefill, decode and draw


def _write_in_slots(model: Decoder, answers: list[Answer], sampling: Sampling, on_answer: Callable[[], object]) -> None:
    length = max(len(answer.prompt) for answer in answers) + sampling.max_new_tokens
    row_bytes = slot_bytes(model.config, length, model.compute_dtype.itemsize, False)
    count = min(len(answers), _rows_that_fit(model, row_bytes, sampling.cache_gb))
    waiting = _prefill(model, answers)
    busy: list[Answer] = []  # the answer in each slot
    with Slots(model, count, length, sampling.stop_ids, sampling.fixed_shapes) as slots:
        while True:
            # Waiting answers take the free slots.
            while len(busy) < slots.count and (job := next(waiting, None)):
                answer, kv = job
                slots.admit(len(busy), _text(answer), kv, _uniform(answer, sampling))
                busy.append(answer)
            if not busy:
                return

            # All slots decode.
            ended = slots.advance(partial(decode, model, slots, sampling), len(busy))

            # An answer that has ended leaves, and the last busy slot moves into its gap.
            may_have_ended = range(len(busy)) if sampling.stop_at else ended
            for slot in reversed(may_have_ended):
                answer = busy[slot]
                tokens, logp, entropy = slots.read(slot, len(answer.prompt) + len(answer.tokens))
                if slot in ended or sampling.end_of(tokens):
                    _end_turn(answer, tokens, logp, entropy, sampling)
                    slots.move(len(busy) - 1, slot)
                    busy[slot] = busy[-1]
                    busy.pop()
                    on_answer()


def _prefill(model: Decoder, answers: list[Answer]) -> Iterator[tuple[Answer, Tensor]]:
    """Each answer with the keys and values (layers, 2, K, length, D) of its text so far, computed when first needed."""
    alike = [list(same_text) for _, same_text in groupby(answers, key=_text)]
    texts = [_text(same_text[0]) for same_text in alike]
    together = max(1, _PREFILL_TOKENS // max(map(len, texts)))
    for start in range(0, len(texts), together):
        tree = Tree(texts[start : start + together], model.device)
        row = torch.stack(model.keys_and_values(tree), dim=1)  # (T, layers, 2, K, D)
        for same_text, path in zip(alike[start : start + together], tree.paths, strict=True):
            kv = row[path].movedim(0, 3)
            for answer in same_text:
                yield answer, kv


@torch.inference_mode()  # its many small operations are cheaper than under no_grad
def decode(
    model: Decoder, slots: "Slots", sampling: Sampling, rows: int, length: int, distinct: _Rows = _ALL, of: _Rows = _ALL
) -> None:
    """Add one token to each of the first `rows` slots, which hold at most `length` tokens.

    Slots with the same text so far go through the layers once: `distinct` names one slot for each text, and `of` gives
    each slot's index among those. A slot that has ended stays where it is, and writes only past its own end.
    """
    position = slots.position[:rows]
    live = slots.live[:rows]
    row = torch.arange(rows, device=position.device)
    at = position.clamp(max=length - 1)  # an idle slot may have been left further on
    q_pos = (at * live).view(-1, 1, 1, 1)  # a slot that has ended needs to read nothing
    k_pos = torch.arange(length, device=at.device)

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache = slots.cache[layer][:, :rows, :, :length]  # (2, B, K, length, D)
        cache[:, row, :, at] = torch.stack([k, v], dim=1)[of]
        y = model.attention(layer, q[of].unsqueeze(2), cache[0], cache[1], q_pos, k_pos)
        return y.squeeze(2)[distinct]

    newest = slots.tokens[row[distinct], at[distinct]]
    logits = model.logits(model.hidden(newest, at[distinct], attend))
    new = row, position + 1
    token, logp, entropy = draw(logits, slots.uniform[new], sampling, of)
    slots.logp[new] = logp
    slots.entropy[new] = entropy
    slots.tokens[new] = token
    position += live
    live &= ~slots.stops[token] & (position < slots.limit[:rows])


def draw(logits: Tensor, uniform: Tensor, sampling: Sampling, of: _Rows = _ALL) -> tuple[Tensor, Tensor, Tensor]:
    """A token, its log-prob and the entropy for each number in (0, 1]. `of` names each number's row of logits.

    The trainer does not run this. To change the policy itself, as by banning tokens, edit Decoder.logits.
    """
    logp = (logits / (sampling.temperature or 1.0)).log_softmax(1)
    p = logp.exp()
    entropy = -torch.linalg.vecdot(p, logp.clamp_(min=-1e4))  # a masked token would give 0 · inf
    if sampling.temperature == 0:
        token = p.argmax(1, keepdim=True)[of]
    else:
        if sampling.top_p < 1:  # drop the least likely tokens whose mass together is at most 1 - top_p
            rising = torch.from_numpy(np.sort(p.numpy())) if p.is_cpu else p.sort().values  # numpy's is far faster
            dropped = (rising.cumsum(1)[:, :-1] <= 1 - sampling.top_p).sum(1, keepdim=True)
            kept = p >= rising.gather(1, dropped)
            p *= kept
        cdf = p.cumsum(1)[of]
        token = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:])
        token = token.clamp(max=p.shape[1] - 1)  # if the logits hold NaN, the search ends past the last token
    rows = torch.arange(len(p), device=p.device)[of]
    chosen = p[rows, token[:, 0]].clamp(min=1e-37)  # rounding in a GPU's cumsum can pick a token with p = 0
    return token[:, 0], chosen.log(), entropy[of]


# 3. The KV cache. All its state is on the device, so that a decode step never waits for the host.


class Slots(ExitStack):
    """A fixed number of slots, each with one answer that is being written. The busy slots always come first."""

    def __init__(self, model: Decoder, count: int, length: int, stop_ids: Collection[int], graphs: bool) -> None:
        """`count` slots, each for a prompt and its answer of up to `length` tokens together."""
        super().__init__()
        c = model.config
        dtype = model.compute_dtype
        self.count = count
        self._length = length
        self._cuda = model.rope_freqs.is_cuda
        self._flash = self._cuda and has_flash(model.device, dtype, c.heads, c.kv_heads, c.head_dim)
        with model.device:
            # The cache starts as zeros, because a NaN in an unused position would pass the mask. Each layer has its
            # own tensor (2, slots, K, length, D), because pieces fit into the memory that the update has freed.
            self.cache: list[Tensor] = []
            for _ in range(c.layers):
                if self._flash:  # that kernel wants a position's heads side by side
                    layer = torch.zeros(2, count, length, c.kv_heads, c.head_dim, dtype=dtype).transpose(2, 3)
                else:
                    layer = torch.zeros(2, count, c.kv_heads, length, c.head_dim, dtype=dtype)
                self.cache.append(layer)
            self.tokens = torch.zeros(count, length + 1, dtype=torch.long)  # the prompt, and then the answer
            self.uniform, self.logp, self.entropy = torch.zeros(3, count, length + 1)  # aligned with the tokens
            self.position, self.limit = torch.zeros(2, count, dtype=torch.long)  # of the newest and the last token
            self.live = torch.zeros(count, dtype=torch.bool)
            self.stops = torch.isin(torch.arange(c.vocab_size), torch.tensor(list(stop_ids), dtype=torch.long))
        self._state = self.tokens, self.uniform, self.logp, self.entropy, self.position, self.limit, self.live
        self._graphs = Graphs(self._cuda and graphs, self._state, self.cache)
        self.callback(self.cache.clear)  # before the weights that made room for it come back
        self.callback(self._graphs.clear)

    def admit(self, slot: int, prompt: list[int], kv: Tensor, uniform: Tensor) -> None:
        """Start an answer, which has one random number in `uniform` for each token that it may have.

        The first step feeds the prompt's last token again, so the first draw is like any other.
        """
        start = len(prompt)
        for layer, prefilled in zip(self.cache, kv, strict=True):
            layer[:, slot, :, :start] = prefilled
        self.tokens[slot, :start] = torch.tensor(prompt)
        self.uniform[slot, start : start + len(uniform)] = uniform
        self.position[slot] = start - 1
        self.limit[slot] = start - 1 + len(uniform)
        self.live[slot] = True

    def read(self, slot: int, start: int) -> tuple[list[int], Tensor, Tensor]:
        """The slot's tokens from `start` on, with their log-probs and entropies."""
        span = slot, slice(start, int(self.position[slot]) + 1)
        return self.tokens[span].tolist(), self.logp[span].to("cpu", copy=True), self.entropy[span].to("cpu", copy=True)

    def move(self, source: int, target: int) -> None:
        """Overwrite one slot with another, which becomes free."""
        if source != target:
            used = int(self.position[source])
            for layer in self.cache:
                layer[:, target, :, :used] = layer[:, source, :, :used]
            for state in self._state:
                state[target] = state[source]
        self.live[source] = False

    def advance(self, decode: Callable[..., None], busy: int) -> list[int]:
        """Extend the first `busy` slots by `decode`, once or in a burst. Returns those that have ended."""
        if self._cuda:
            self._burst(decode, busy)
        else:
            length = int(self.position[:busy].max()) + 1
            decode(busy, length, *self._distinct(busy))
        return [slot for slot, live in enumerate(self.live[:busy].tolist()) if not live]

    def _burst(self, decode: Callable[..., None], busy: int) -> None:
        rows = busy
        length = self._length if self._flash else int(self.position[:busy].max()) + _BURST
        if self._graphs.enabled:
            rows, length = rounded_shape(rows, length)
        shape = min(rows, self.count), min(length, self._length)
        step = self._graphs.fastest(partial(decode, *shape), shape)
        for _ in range(_BURST):
            step()

    def _distinct(self, busy: int) -> tuple[_Rows, _Rows]:
        """One slot for each distinct text so far, and for every slot the index of its text among those."""
        tokens = self.tokens.numpy()
        texts = [tokens[slot, : end + 1].tobytes() for slot, end in enumerate(self.position[:busy].tolist())]
        slot_of = {text: slot for slot, text in enumerate(texts)}
        if len(slot_of) == busy:
            return _ALL, _ALL
        index_of = {text: index for index, text in enumerate(slot_of)}
        return torch.tensor(list(slot_of.values())), torch.tensor([index_of[text] for text in texts])


def _rows_that_fit(model: Model, row_bytes: int, cache_gb: float | None) -> int:
    """How many answers to sample at once, if each takes `row_bytes` of the cache. That is at least one."""
    if next(model.parameters()).is_cuda:
        fit = cache_bytes(cache_gb, model.device) // (row_bytes + _DRAW_BYTES * model.config.vocab_size)
        return max(1, min(int(fit), _MAX_ROWS["cuda"]))
    fit = cache_bytes(cache_gb, None) // row_bytes
    return max(1, min(int(fit), _MAX_ROWS["cpu"]))


def cache_bytes(cache_gb: float | None, gpu: torch.device | None) -> float:
    """How much the KV cache may take now."""
    if not gpu:
        return (cache_gb or _CPU_CACHE_GB) * 1e9
    free, total = torch.cuda.mem_get_info(gpu)
    free += torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return min(free - (1 - USABLE) * total, 1e9 * cache_gb if cache_gb else free)


def slot_bytes(c: Config | TransformersConfig, length: int, itemsize: int, cuda: bool) -> int:
    """One answer's keys and values. With a GPU's many rows, the draw's buffers count too."""
    size = c.layers * 2 * c.kv_heads * length * c.head_dim * itemsize
    if cuda:
        size += _DRAW_BYTES * c.vocab_size
    return size


# 4. The sampler on transformers' layers


def _write_in_batches(
    model: TransformersModel, answers: list[Answer], sampling: Sampling, on_answer: Callable[[], object]
) -> None:
    """transformers' caches can drop a row but cannot take a new one, so each batch runs to its end."""
    length = max(len(answer.prompt) for answer in answers) + sampling.max_new_tokens
    as_estimated = slot_bytes(model.config, length, torch.float32.itemsize, False)  # their keys can stay fp32
    count = _rows_that_fit(model, max(as_estimated, cached_row_bytes(model, length)), sampling.cache_gb)
    texts = [text for text, _ in groupby(answers, key=_text)]
    texts_at_once = max(1, _BATCH_PREFILL_TOKENS // max(map(len, texts)))
    count = min(count, texts_at_once * (len(answers) // len(texts)))
    waiting = sorted(answers, key=lambda answer: len(_text(answer)))  # so that a batch has little padding

    for start in range(0, len(waiting), count):
        batch = waiting[start : start + count]
        cache = CachedBatch(model, [_text(answer) for answer in batch])
        uniform = pad_sequence([_uniform(answer, sampling) for answer in batch], batch_first=True)  # (B, most tokens)
        logp, entropy = torch.zeros(2, *uniform.shape)
        turns: list[list[int]] = [[] for _ in batch]
        busy = list(range(len(batch)))  # the answer in each row of the cache
        for t in range(uniform.shape[1]):
            drawn = draw(cache.logits, uniform[busy, t].to(model.device), sampling)
            tokens, logp[busy, t], entropy[busy, t] = (x.cpu() for x in drawn)

            going_on = []
            for row, (i, token) in enumerate(zip(busy, tokens.tolist(), strict=True)):
                turns[i].append(token)
                is_full = len(batch[i].tokens) + len(turns[i]) == sampling.max_new_tokens
                if is_full or sampling.end_of(turns[i]):
                    _end_turn(batch[i], turns[i], logp[i, : t + 1], entropy[i, : t + 1], sampling)
                    on_answer()
                else:
                    going_on.append(row)
            if not going_on:
                break
            cache.decode(going_on, tokens[going_on])
            busy = [busy[row] for row in going_on]
