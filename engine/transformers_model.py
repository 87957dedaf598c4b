"""Any causal model of transformers, behind the two things that the trainer and the sampler need.

TransformersModel gives the log-probs of answers after prefixes, as model.py's Decoder does, and CachedBatch decodes.
pretrained.py takes this path for a config that model.py does not implement. Recurrent and convolution layers mix
neighbouring tokens, so here each sequence has a padded row of its own, and nothing is shared between rows.
Shapes: B rows, T tokens, C model width, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from engine.logprobs import PerToken, PrefixCache, by_answer, in_chunks, token_scores
from engine.memory import recomputed
from engine.precision import autocast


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
    whole: Any = field(hash=False)  # transformers' own config
    reason: str = field(compare=False)  # why model.py does not run this model


class TransformersModel(nn.Module):
    def __init__(self, config: TransformersConfig, wrapped: Any) -> None:
        super().__init__()
        self.config = config
        self.wrapped = wrapped
        self.compute_dtype = torch.float32  # of matmuls and attention
        self.fp32_head = False  # only model.py's Decoder can keep its head apart
        self.activation_checkpointing = False
        embed = wrapped.get_input_embeddings()
        embed.padding_idx = None  # or else that token's vector would get no gradient, though it is often the EOS
        embed.register_forward_hook(_to_fp32)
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

    def run(self, tokens: Tensor, **inputs: Any) -> Any:
        """The model's own forward pass on tokens (B, T)."""
        with autocast(self.device, self.compute_dtype):
            return self.wrapped(input_ids=tokens, return_dict=True, **inputs)

    def hidden(self, tokens: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """Tokens (B, T) -> the head's input (B, T, C), and the model's output with the last token's logits alone."""
        seen = []

        def keep_last(head: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, -1:]

        with self.head.register_forward_pre_hook(keep_last):
            output = self.run(tokens, **inputs)
        return seen[0], output

    def logits(self, hidden: Tensor) -> Tensor:
        """(T, C) -> (T, V), before the temperature.

        Some families scale or cap what their head returns. So the model's own forward pass runs, on one token that
        is thrown away, and the head gets `hidden` in that token's stead.
        """
        token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
        with self.head.register_forward_pre_hook(lambda head, arguments: hidden[None]):
            return self.run(token, use_cache=False).logits.squeeze(0).float()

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

        def score(hidden: Tensor, targets: Tensor) -> Tensor:
            return token_scores(self.logits(hidden), targets, temperature, extra)

        with self._checkpointing():
            hidden, _ = self.hidden(tokens.to(self.device), use_cache=False)
        scores = in_chunks(score, hidden[predicts], targets, self.config.vocab_size)
        return by_answer(depending_on_all(self, scores), answers)

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """transformers' own activation checkpointing works only in training mode, which would turn dropout on."""
        with ExitStack() as undo:
            if self.activation_checkpointing:
                for block in self.blocks:
                    undo.callback(setattr, block, "forward", block.forward)
                    block.forward = partial(recomputed, block.forward)
            yield


def _to_fp32(embed: nn.Module, tokens: Any, vectors: Tensor) -> Tensor:
    """The residual stream is fp32, also where a frozen model holds its embedding in half precision."""
    return vectors.float()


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
        self._cache: Any = None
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
            cache_name: self._cache,
        }
        _, output = self._model.hidden(tokens, use_cache=True, **inputs)
        self._cache = output[cache_name]
        self.logits = output.logits[:, -1].float()

    def _keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows, device=self._model.device)
        self._cache.reorder_cache(index)
        self._mask = self._mask[index]
        self.logits = self.logits[index]


def depending_on_all(model: nn.Module, output: Tensor) -> Tensor:
    """The same output, whose backward pass reaches every trained weight and leaves at least zeros in its gradient.

    Without this, DDP would wait for ever for an unused weight. And on one rank Adam and weight decay would skip that
    weight, which they do not on several.
    """
    return _AllWeights.apply(output, *(p for p in model.parameters() if p.requires_grad))


class _AllWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # None adds nothing and costs nothing, and DDP still counts the weight as done.
        zeros = [p.new_zeros(()).expand_as(p) if p.grad is None else None for p in ctx.weights]
        return grad, *zeros
