"""Any causal model of transformers, behind the two things that the trainer and the sampler need.

TransformersModel gives the log-probs of answers after prefixes, as model.py's Decoder does, and CachedBatch decodes.
Recurrent and convolution layers mix neighbouring tokens, so here each sequence has a padded row of its own.
Shapes: B rows, T tokens, C model width, V vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from engine.logprobs import PerToken, PrefixCache, by_answer, token_scores
from engine.memory import recomputed
from engine.precision import autocast, matrices_in


@dataclass(frozen=True)
class TransformersConfig:
    """The sizes are those of the text part. All but vocab_size and window serve only to estimate memory."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int  # the longest sequence that the model may see
    model_class: Any
    cache_name: str  # of the forward pass's argument, which differs by version and family
    whole: Any = field(compare=False)  # transformers' own config, which some families cannot compare
    whole_json: str  # so this stands for it
    reason: str = field(compare=False)  # why model.py does not run this model


class TransformersModel(nn.Module):
    def __init__(self, config: TransformersConfig, wrapped: Any) -> None:
        super().__init__()
        self.config = config
        self.wrapped = wrapped
        self.compute_dtype = torch.float32  # of matmuls and attention
        self.activation_checkpointing = False
        self.not_loaded: list[str] = []  # the source's tensors that transformers has no use for
        self._body_output: Any = None  # for one token; see `logits`
        embed = wrapped.get_input_embeddings()
        embed.padding_idx = None  # or else that token's vector would get no gradient, though it is often the EOS
        embed.register_forward_hook(lambda embed, tokens, vectors: vectors.float())  # the residual stream is fp32
        self.requires_grad_().eval()

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def head(self) -> Any:
        return self.wrapped.get_output_embeddings()

    @property
    def text_part(self) -> nn.Module:
        """All of a text model. Of one with a vision or audio tower, its decoder and head."""
        if self.config.whole.get_text_config() is self.config.whole:
            return self.wrapped
        return nn.ModuleList([self.wrapped.get_decoder(), self.head])

    @property
    def blocks(self) -> nn.ModuleList:
        from transformers.modeling_layers import GradientCheckpointingLayer  # their base class of a block

        return nn.ModuleList(m for m in self.text_part.modules() if isinstance(m, GradientCheckpointingLayer))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Only the text part ever trains."""
        super().requires_grad_(False)
        self.text_part.requires_grad_(requires_grad)
        return self

    def train(self, mode: bool = True) -> Self:
        """Dropout and a router's noise stay off, so that the trainer scores the policy that sampled."""
        return super().train(False)

    def forward(
        self,
        prefixes: Sequence[list[int]],
        answers: Sequence[list[int]],
        temperature: float = 1.0,
        prefix_cache: PrefixCache | None = None,
        extra: PerToken | None = None,
    ) -> Tensor:
        """log π(answers[i][t] | prefixes[i], answers[i][:t]), as Decoder.forward. There is no prefix cache."""
        assert prefix_cache is None
        # Padding on the right needs no mask, since no token of a causal model sees what follows it.
        texts = [torch.tensor(prefix + answer[:-1]) for prefix, answer in zip(prefixes, answers, strict=True)]
        tokens = pad_sequence(texts, batch_first=True)
        predicts = torch.zeros_like(tokens, dtype=torch.bool)
        for row, (prefix, text) in enumerate(zip(prefixes, texts, strict=True)):
            predicts[row, len(prefix) - 1 : len(text)] = True
        targets = torch.tensor([token for answer in answers for token in answer], device=self.device)

        with self._block_by_block():
            hidden, _ = self.hidden(tokens.to(self.device), use_cache=False)
        scores = token_scores(self, hidden[predicts], targets, temperature, extra)
        trained = [p for p in self.parameters() if p.requires_grad]
        return by_answer(_ReachesAllWeights.apply(scores, *trained), answers)

    def hidden(self, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """Tokens (B, T) -> the head's input (B, T, C), and the model's output with the last token's logits alone."""
        seen = []

        def keep_last(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, -1:]

        with self.head.register_forward_pre_hook(keep_last), self._lean_attention():
            output = self._run(tokens, **inputs)
        return seen[0], output

    def logits(self, hidden: Tensor) -> Tensor:
        """(T, C) -> (T, V), before the temperature.

        Many families scale or cap what their head returns, each in its own forward pass. So that pass runs, but the
        body only hands back its old output for one token, and the head gets `hidden` in that token's stead.
        """
        token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
        with (
            patch.object(self._body(), "forward", lambda *_, **__: self._body_output),
            self.head.register_forward_pre_hook(lambda head, arguments: hidden[None]),
        ):
            return self._run(token, use_cache=False).logits.squeeze(0).float()

    @torch.no_grad()
    def split_off_head(self) -> bool:
        """Get `logits` ready, once the weights are loaded. Returns whether it gives the model's own logits."""

        def keep_output(body: nn.Module, arguments: Any, output: Any) -> None:
            self._body_output = output

        tokens = torch.tensor([[0, 1, 2]], device=self.device)
        with self._block_by_block():
            with self._body().register_forward_hook(keep_output):
                self._run(tokens[:, :1], use_cache=False)
            hidden, output = self.hidden(tokens, use_cache=False)
        return torch.allclose(self.logits(hidden[0, -1:]), output.logits[0].float(), atol=1e-4, equal_nan=True)

    def _body(self) -> nn.Module:
        """The embedding, the blocks and the last norm: the innermost of the nested models that embed the tokens."""
        from transformers import PreTrainedModel

        embed = self.wrapped.get_input_embeddings()
        models = [module for module in self.wrapped.modules() if isinstance(module, PreTrainedModel)]
        return [model for model in models if embed in model.modules()][-1]

    def _run(self, tokens: Tensor, **inputs: Any) -> Any:
        with autocast(self.device, self.compute_dtype):
            return self.wrapped(input_ids=tokens, return_dict=True, **inputs)

    @contextmanager
    def _block_by_block(self) -> Iterator[None]:
        """Cast each matrix before its use, and recompute the blocks if that is asked for.

        Autocast alone misses embeddings, routers and stacked experts, which follow their weights' dtype. With every
        matrix cast, the policy runs the very operations that a frozen copy does. A block casts its own as it starts,
        so that no copy outlives a recomputed block. transformers' own checkpointing would turn dropout on.
        """

        def run(block: nn.Module, forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            with matrices_in(self.compute_dtype, block.modules()), self._lean_attention():
                return forward(*inputs, **options)

        with ExitStack() as undo:
            blocks = self.blocks
            for block in blocks:
                forward = partial(run, block, block.forward)
                if self.activation_checkpointing:
                    forward = partial(recomputed, forward)
                undo.enter_context(patch.object(block, "forward", forward))
            outside_blocks = set(self.text_part.modules()) - set(blocks.modules())
            undo.enter_context(matrices_in(self.compute_dtype, outside_blocks))
            yield

    def _lean_attention(self) -> AbstractContextManager[Any]:
        """On a GPU, only flash attention takes grouped queries. It needs half precision, and Ampere or newer."""
        if not self.head.weight.is_cuda:
            return nullcontext()
        has_flash = self.compute_dtype != torch.float32 and torch.cuda.is_bf16_supported(including_emulation=False)
        return nullcontext() if has_flash else _UngroupedQueries()


class _UngroupedQueries(TorchFunctionMode):
    """Repeats keys and values for each query head, or else torch would take the kernel whose memory is quadratic."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            q, k, v, *rest = args  # (B, heads, T, head width)
            group = q.shape[1] // k.shape[1]
            args = q, k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), *rest
        return function(*args, **kwargs)


class _ReachesAllWeights(torch.autograd.Function):
    """The same output, whose backward pass leaves at least zeros in each weight's gradient.

    Without this, DDP would wait for ever for an expert that got no token. And on one rank Adam and weight decay would
    skip that expert, which they do not on several.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # None adds nothing and costs nothing, and DDP still counts the weight as done.
        zeros = [p.new_zeros(()).expand_as(p) if p.grad is None else None for p in ctx.weights]
        return grad, *zeros


class CachedBatch:
    """Rows that are decoded together, in the model's own cache. `logits` (B, V) are those of each row's next token."""

    def __init__(self, model: TransformersModel, prompts: list[list[int]]) -> None:
        """Prefill each distinct prompt once, padded on the left, and copy it to all its rows."""
        self._model = model
        self._has_attention = hasattr(model.config.whole.get_text_config(), "num_attention_heads")
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        texts = [torch.tensor(prompt, device=model.device) for prompt in distinct]
        tokens = pad_sequence(texts, batch_first=True, padding_side="left")
        self._mask = pad_sequence([torch.ones_like(text) for text in texts], batch_first=True, padding_side="left")
        self.cache: Any = None
        self._feed(tokens)
        self._keep([distinct.index(tuple(prompt)) for prompt in prompts])

    def decode(self, rows: list[int], tokens: Tensor) -> None:
        """Go on with these rows alone, and add one token to each."""
        if len(rows) < len(self._mask):
            self._keep(rows)
        self._mask = torch.cat([self._mask, self._mask.new_ones(len(rows), 1)], dim=1)
        self._feed(tokens[:, None].to(self._model.device))

    def _feed(self, tokens: Tensor) -> None:
        new = slice(-tokens.shape[1], None)
        cache_name = self._model.config.cache_name
        inputs = {
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, new],
            "attention_mask": self._mask if self._has_attention else self._mask[:, new],  # Mamba masks only its input
            cache_name: self.cache,
        }
        _, output = self._model.hidden(tokens, use_cache=True, **inputs)
        self.cache = output[cache_name]
        self.logits = output.logits[:, -1].float()

    def _keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._model.device)
        self.cache.reorder_cache(index)
        self._mask = self._mask[index]
        self.logits = self.logits[index]


def cached_row_bytes(model: TransformersModel, length: int) -> int:
    """The cache of one row of `length` tokens. It is measured, since no config gives a recurrent state's size."""
    batch = CachedBatch(model, [[0, 1]])
    two_tokens = _bytes_in(batch.cache)
    batch.decode([0], torch.tensor([2]))
    each_token = _bytes_in(batch.cache) - two_tokens
    return two_tokens + (length - 2) * each_token


def _bytes_in(part: Any) -> int:
    """Of the tensors in a cache, or in any part of one. Scalars are its counters, which belong to no row."""
    if isinstance(part, Tensor):
        return part.nbytes if part.dim() else 0
    if isinstance(part, list | tuple):
        return sum(map(_bytes_in, part))
    if isinstance(part, dict):
        return _bytes_in(list(part.values()))
    return _bytes_in(vars(part)) if hasattr(part, "reorder_cache") else 0
