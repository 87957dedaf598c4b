"""The decoder of Llama, Qwen2, Qwen3 and Phi-3 in plain torch. The sampler and the trainer both run all of it.

There is no batch axis and no padding: the layers see one row of T tokens, and only attention knows which of them
belong together. So tokens may meet in `Decoder.attention`, and nowhere else.
Shapes: T tokens, S keys, C model width, H query heads, K key/value heads, D head width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.attention import sdpa
from engine.logprobs import PerToken, PrefixCache, by_answer, token_scores
from engine.memory import recomputed
from engine.precision import autocast
from engine.transformers_model import TransformersModel
from engine.tree import Tree, take

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q (T, H, D), k and v (T, K, D) -> (T, H, D)


@dataclass(frozen=True)
class Config:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    window: int  # the longest sequence that the model may see
    rope_freqs: tuple[float, ...]  # one per rotated pair; fewer than head_dim / 2 is partial rotary
    rope_scale: float = 1.0  # multiplies cos and sin
    tied: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The halves (a, b) of each head in x (T, heads, D) become (a·cos - b·sin, b·cos + a·sin). `sin` has the signs."""
    rotated = sin.shape[2]
    if rotated < x.shape[2]:  # partial rotary
        return torch.cat([rope(x[:, :, :rotated], cos, sin), x[:, :, rotated:]], dim=2)
    return x * cos + x.roll(rotated // 2, dims=2) * sin


class Block(nn.Module):
    """Attention and then a gated MLP, each with a norm before it and a residual connection around it."""

    def __init__(self, c: Config) -> None:
        super().__init__()
        self.config = c
        self.attn_norm = nn.RMSNorm(c.width, c.norm_eps)
        self.qkv = nn.Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_dim, c.qkv_bias)
        if c.qk_norm:
            self.q_norm = nn.RMSNorm(c.head_dim, c.norm_eps)
            self.k_norm = nn.RMSNorm(c.head_dim, c.norm_eps)
        self.out = nn.Linear(c.heads * c.head_dim, c.width, c.out_bias)
        self.mlp_norm = nn.RMSNorm(c.width, c.norm_eps)
        self.gate_up = nn.Linear(c.width, 2 * c.mlp_width, c.mlp_bias)
        self.down = nn.Linear(c.mlp_width, c.width, c.mlp_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """`attend` finds each token's keys and values, and calls Decoder.attention on them."""
        q, k, v = self.before_attention(x, cos, sin)
        return self.after_attention(x, attend(q, k, v))

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        c = self.config
        qkv = self.qkv(self.attn_norm(x)).view(x.shape[0], -1, c.head_dim)  # (T, H + 2K, D)
        qk, v = qkv.split_with_sizes([c.heads + c.kv_heads, c.kv_heads], dim=1)
        if c.qk_norm:
            q = self.q_norm(qk[:, : c.heads].float())
            k = self.k_norm(qk[:, c.heads :].float())
            qk = torch.cat([q, k], dim=1)
        qk = rope(qk, cos, sin).to(v.dtype)
        q, k = qk.split_with_sizes([c.heads, c.kv_heads], dim=1)
        return q, k, v

    def after_attention(self, x: Tensor, y: Tensor) -> Tensor:
        x = x + self.out(y.flatten(1))
        return x + recomputed(self._mlp_out, self.gate_up(self.mlp_norm(x)))

    def _mlp_out(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = torch.float32  # of matmuls and attention; norms and the residual stream stay fp32
        self.fp32_head = False  # True keeps the head's matrix and its matmul in fp32, whatever the compute dtype
        self.activation_checkpointing = False
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        self.embed = None if config.tied else nn.Embedding(config.vocab_size, config.width)  # see `embedding`
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.norm_eps)
        self.rope_freqs: Tensor
        self.register_buffer("rope_freqs", torch.tensor(config.rope_freqs, device="cpu"), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.rope_freqs.device

    @property
    def embedding(self) -> Tensor:
        """The tokens' vectors (V, C). In a tied model they are the head's matrix, also once an adapter wraps that."""
        layer = self.head if self.embed is None else self.embed
        shape = (self.config.vocab_size, self.config.width)
        return next(weight for weight in layer.parameters() if weight.shape == shape)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Tokens and positions (T,) -> the head's input (T, C)."""
        angles = positions[:, None, None] * torch.cat([-self.rope_freqs, self.rope_freqs])  # (T, 1, rotated)
        cos = angles.cos() * self.config.rope_scale
        sin = angles.sin() * self.config.rope_scale
        # A tied embedding's gradient is sparse, so that it is added to the head's without a second (V, C) tensor.
        x = self.embed(tokens) if self.embed else F.embedding(tokens, self.embedding, sparse=True)
        x = x.to(self.compute_dtype).float()  # rounded as in a frozen copy, so that the two agree
        with autocast(self.device, self.compute_dtype):
            for layer, block in enumerate(self.blocks):
                inputs = x, cos, sin, partial(attend, layer)
                x = recomputed(block, *inputs) if self.activation_checkpointing else block(*inputs)
            return self.norm(x)

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
        """Attention over B sequences: q (B, H, T, D) at q_pos (B, 1, T, 1), k and v (B, K, S, D) at k_pos (S,)."""
        mask = None  # This means k_pos <= q_pos, (B, 1, T, S). Any other mask or bias works, without flash attention.
        return sdpa(q, k, v, q_pos, k_pos, mask, scale=q.shape[3] ** -0.5)

    def logits(self, hidden: Tensor) -> Tensor:
        """(T, C) -> (T, V), before the temperature."""
        with autocast(self.device, torch.float32 if self.fp32_head else self.compute_dtype):
            logits = self.head(hidden).float()
        return logits

    def keys_and_values(self, tree: Tree) -> list[Tensor]:
        """The keys and values of the tree's tokens, as one (T, 2, K, D) tensor for each layer."""
        layers: dict[int, Tensor] = {}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            layers.setdefault(layer, torch.stack([k, v], dim=1))  # activation checkpointing calls this twice
            return tree.attend(layer, q, k, v, self.attention)

        self.hidden(tree.tokens, tree.positions, attend)
        return list(layers.values())

    def forward(
        self,
        prefixes: Sequence[list[int]],
        answers: Sequence[list[int]],
        temperature: float = 1.0,
        prefix_cache: PrefixCache | None = None,
        extra: PerToken | None = None,
    ) -> Tensor:
        """log π(answers[i][t] | prefixes[i], answers[i][:t]) as (N, longest answer), padded with zeros.

        `prefix_cache` holds the keys and values of the one prefix that all rows have, from engine/passes.py.
        With `extra`, a last axis holds the log-prob and then extra(logits, token).
        """
        # An answer's last token predicts nothing, and its first is predicted by the prefix's last.
        cached = len(prefixes[0]) - 1 if prefix_cache else 0
        texts = [prefix + answer[:-1] for prefix, answer in zip(prefixes, answers, strict=True)]
        tree = Tree(texts, self.device, cached)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if prefix_cache:
                k, v = prefix_cache(layer, k, v)
            return tree.attend(layer, q, k, v, self.attention)

        # A prediction is a pair (the predicting token's index in the row, the target). Answers that open alike share
        # their first predictions, so each distinct one is numbered and scored once.
        predictions: dict[tuple[int, int], int] = {}
        numbers = []  # the prediction of each token of each answer
        for path, prefix, answer in zip(tree.paths, prefixes, answers, strict=True):
            for pair in zip(path[len(prefix) - 1 :], answer, strict=True):
                numbers.append(predictions.setdefault(pair, len(predictions)))
        predictors, targets = torch.tensor(list(predictions), device=self.device).unbind(1)

        hidden = self.hidden(tree.tokens, tree.positions, attend)
        scores = token_scores(self, take(hidden, predictors - cached), targets, temperature, extra)
        return by_answer(take(scores, predictors.new_tensor(numbers)), answers)


Model = Decoder | TransformersModel  # the method's files take either, and never ask which
