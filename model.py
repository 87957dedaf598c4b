"""The decoder of Llama, Qwen2, Qwen3 and Phi-3, and the log-probs of answers that share a prefix.

There is no batch axis and no padding: the layers see one row of T tokens, and only attention knows which
tokens belong together. The caller supplies it, so scoring and the sampler run the very same layers.
Shapes: T tokens, C model width, H query heads, K key/value heads, D head width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from layers import RMSNorm, lean, project, rotate, swiglu
from matmul import Linear, head_logprobs
from tree import Tree, take

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # layer, q (T, H, D), k and v (T, K, D) -> (T, H, D)
Lend = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]  # layer, k, v -> k and v with a prefix's in front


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


class _Block(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.config = c
        self.attn_norm = RMSNorm(c.width, c.norm_eps)
        self.qkv = Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_dim, c.qkv_bias)
        if c.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(c.head_dim, c.norm_eps), RMSNorm(c.head_dim, c.norm_eps)
        self.out = Linear(c.heads * c.head_dim, c.width, c.out_bias)
        self.mlp_norm = RMSNorm(c.width, c.norm_eps)
        self.gate_up = Linear(c.width, 2 * c.mlp_width, c.mlp_bias)
        self.down = Linear(c.mlp_width, c.width, c.mlp_bias)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor], dtype: torch.dtype, in_place: bool
    ) -> Tensor:
        c, apply = self.config, partial(project, dtype=dtype, in_place=in_place)
        qkv = apply(self.qkv, self.attn_norm, x).view(x.shape[0], -1, c.head_dim)
        qk, v = qkv.split_with_sizes([c.heads + c.kv_heads, c.kv_heads], dim=1)
        if c.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, : c.heads]), self.k_norm(qk[:, c.heads :])], dim=1)
        q, k = rotate(qk, cos, sin).to(dtype).split_with_sizes([c.heads, c.kv_heads], dim=1)
        x = apply(self.out, None, attend(q, k, v).flatten(1)).float().add_(x)
        return apply(self.down, swiglu, apply(self.gate_up, self.mlp_norm, x)).float().add_(x)


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = torch.float32  # of products and attention; norms and the residual stream stay fp32
        self.activation_checkpointing = False
        self.head = Linear(config.width, config.vocab_size, bias=False)
        self.embed = None if config.tied else nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.rope_freqs: Tensor
        self.register_buffer("rope_freqs", torch.tensor(config.rope_freqs, device="cpu"), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend, in_place: bool = False) -> Tensor:
        """Tokens and positions (T,) -> the head's input (T, C)."""
        angles = positions[:, None, None] * torch.cat([-self.rope_freqs, self.rope_freqs])  # (T, 1, rotated)
        cos, sin = angles.cos() * self.config.rope_scale, angles.sin() * self.config.rope_scale
        table = (self.embed or self.head).weight
        x = F.embedding(tokens, table, sparse=in_place and table.grad is not None).to(self.compute_dtype).float()
        for layer, block in enumerate(self.blocks):
            inputs = (x, cos, sin, partial(attend, layer), self.compute_dtype, in_place)
            x = lean(block, *inputs) if self.activation_checkpointing else block(*inputs)
        return self.norm(x).to(self.compute_dtype)

    def keys_and_values(self, tree: Tree, in_place: bool = False) -> list[Tensor]:
        """Of the tree's tokens, (T, 2, K, D) for each layer."""
        layers: list[Tensor] = []

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer == len(layers):  # activation checkpointing calls again
                layers.append(torch.stack([k, v], dim=1))  # a copy, since the views would keep q alive too
            return tree.attend(layer, q, k, v)

        self.hidden(tree.tokens, tree.positions, attend, in_place)
        return layers

    def forward(
        self,
        prefixes: Sequence[list[int]],
        answers: Sequence[list[int]],
        temperature: float = 1.0,
        in_place: bool = False,
        lend: Lend | None = None,
    ) -> Tensor:
        """log π(answers[i][t] | prefixes[i], answers[i][:t]) as (N, longest answer), padded with zeros.

        `in_place` lets the head, the embedding and native.c's layers add straight into an existing .grad, which spares
        large temporaries. It suits .backward(), and not torch.autograd.grad.
        With `lend`, all rows have one prefix, whose keys and values come from passes.py.
        """
        # An answer's last token predicts nothing, and its first is predicted by the prefix's last.
        given = len(prefixes[0]) - 1 if lend else 0
        tree = Tree([p + answer[:-1] for p, answer in zip(prefixes, answers, strict=True)], self.device, given)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return tree.attend(layer, q, *(lend(layer, k, v) if lend else (k, v)))

        places: dict[tuple[int, int], int] = {}  # (predicting token, target), once for all answers that open alike
        index = [
            places.setdefault(pair, len(places))
            for path, prefix, answer in zip(tree.paths, prefixes, answers, strict=True)
            for pair in zip(path[len(prefix) - 1 :], answer, strict=True)
        ]
        predictors, targets = torch.tensor(list(places), device=self.device).unbind(1)
        hidden = take(self.hidden(tree.tokens, tree.positions, attend, in_place), predictors - given)
        logp = head_logprobs(hidden, self.head.weight, targets, temperature, in_place)
        logp = take(logp[:, None], torch.tensor(index, device=self.device))[:, 0]
        return pad_sequence(list(logp.split([len(answer) for answer in answers])), batch_first=True)
