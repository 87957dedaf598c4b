"""The decoder of Llama, Qwen2, Qwen3 and Phi-3, and the log-probs of answers that share a prefix.

There is no batch axis and no padding: the layers see one row of T tokens, and only attention knows which
tokens belong together. The caller supplies it, so scoring and the sampler run the very same layers.
Shapes: T tokens, C model width, H query heads, K key/value heads, D head width, V vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from os.path import commonprefix

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from matmul import Linear, head_logprobs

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


class _RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


class _Block(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.config = c
        self.attn_norm = _RMSNorm(c.width, c.norm_eps)
        self.qkv = Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_dim, c.qkv_bias)
        self.q_norm = _RMSNorm(c.head_dim, c.norm_eps) if c.qk_norm else nn.Identity()
        self.k_norm = _RMSNorm(c.head_dim, c.norm_eps) if c.qk_norm else nn.Identity()
        self.out = Linear(c.heads * c.head_dim, c.width, c.out_bias)
        self.mlp_norm = _RMSNorm(c.width, c.norm_eps)
        self.gate_up = Linear(c.width, 2 * c.mlp_width, c.mlp_bias)
        self.down = Linear(c.mlp_width, c.width, c.mlp_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        c = self.config
        qkv = self.qkv(self.attn_norm(x).to(dtype)).unflatten(1, (-1, c.head_dim))
        q, k, v = qkv.split([c.heads, c.kv_heads, c.kv_heads], dim=1)
        q = _rotate(self.q_norm(q), cos, sin).to(dtype)
        k = _rotate(self.k_norm(k), cos, sin).to(dtype)
        x = x + self.out(attend(q, k, v).flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x).to(dtype)).chunk(2, dim=1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.compute_dtype = torch.float32  # of products and attention; norms and the residual stream stay fp32
        self.activation_checkpointing = False
        self.head = Linear(config.width, config.vocab_size, bias=False)
        self.embed = None if config.tied else nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.layers))
        self.norm = _RMSNorm(config.width, config.norm_eps)
        self.rope_freqs: Tensor
        self.register_buffer("rope_freqs", torch.tensor(config.rope_freqs, device="cpu"), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Tokens and positions (T,) -> the head's input (T, C)."""
        angles = positions[:, None, None] * self.rope_freqs  # (T, 1, pairs)
        cos, sin = angles.cos() * self.config.rope_scale, angles.sin() * self.config.rope_scale
        x = F.embedding(tokens, (self.embed or self.head).weight).float()
        recompute = self.activation_checkpointing and torch.is_grad_enabled()
        for layer, block in enumerate(self.blocks):
            inputs = (x, cos, sin, partial(attend, layer), self.compute_dtype)
            x = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
        return self.norm(x).to(self.compute_dtype)

    def forward(self, prefixes: Sequence[list[int]], answers: Sequence[list[int]], temperature: float = 1.0) -> Tensor:
        """log π(answers[i][t] | prefixes[i], answers[i][:t]) as (N, longest answer), padded with zeros."""
        tree = Tree(prefixes, self.device)
        predictors = []  # for each answer token, the token before it
        for node, answer in zip(tree.prefix_nodes, answers, strict=True):
            start = len(tree.tokens)
            tree.add(answer[:-1], node)  # the last token predicts nothing
            predictors += [tree.last_token[node], *range(start, len(tree.tokens))]
        hidden = self.hidden(*tree.inputs(), tree.attend)[torch.tensor(predictors, device=self.device)]
        targets = torch.tensor([token for answer in answers for token in answer], device=self.device)
        logp = head_logprobs(hidden, self.head.weight, targets, temperature)
        return pad_sequence(list(logp.split([len(answer) for answer in answers])), batch_first=True)


class Tree:
    """Runs of tokens, each continuing its parent, laid end to end so that what is shared is computed once.

    The root is what all prefixes begin with, such as a system prompt. Its children are the rest of each
    distinct prefix, and theirs are the answers.
    """

    def __init__(self, prefixes: Sequence[list[int]], device: torch.device) -> None:
        self.device = device
        self.tokens: list[int] = []
        self.last_token: list[int] = []  # per node, the index in `tokens` at which its sequence ends
        self._positions: list[int] = []
        self._parents: list[int | None] = []
        self._lengths: list[int] = []
        self._depths: list[int] = []  # a node's length with all its ancestors
        self._causal = torch.empty(0, 0)
        shared = list(commonprefix(prefixes))  # type: ignore[type-var]
        root = self.add(shared, None)
        nodes = {p: self.add(p[len(shared) :], root) for p in dict.fromkeys(map(tuple, prefixes))}
        self.prefix_nodes = [nodes[tuple(p)] for p in prefixes]

    def add(self, tokens: Sequence[int], parent: int | None) -> int:
        start = 0 if parent is None else self._depths[parent]
        self.tokens += tokens
        self.last_token.append(len(self.tokens) - 1 if tokens or parent is None else self.last_token[parent])
        self._positions += range(start, start + len(tokens))
        self._parents.append(parent)
        self._lengths.append(len(tokens))
        self._depths.append(start + len(tokens))
        return len(self._parents) - 1

    def inputs(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.tokens, device=self.device), torch.tensor(self._positions, device=self.device)

    def paths(self, x: Tensor) -> list[Tensor]:
        """(T, K, D) -> for each node its ancestors' rows and then its own, (depth, K, D)."""
        paths: list[Tensor] = []
        for own, parent in zip(x.split(self._lengths), self._parents, strict=True):
            paths.append(own if parent is None else torch.cat([paths[parent], own]))
        return paths

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One attention call a node, so the cost grows with the group's size and not with its square."""
        nodes = zip(q.split(self._lengths), self.paths(k), self.paths(v), strict=True)
        return torch.cat([self._attend_node(*node) for node in nodes if len(node[0])])

    def _attend_node(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        own, depth = len(q), len(k)
        q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        if q.is_cuda:  # with enable_gqa, a mask can send CUDA to the kernel whose memory is quadratic
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
            y = F.scaled_dot_product_attention(q, k, v, causal_lower_right(own, depth))
        else:  # the CPU kernel needs a real mask, so every node and layer gets a view of the same one
            if len(self._causal) < depth:
                self._causal = torch.full((max(self._depths),) * 2, -torch.inf, dtype=q.dtype).triu_(1)
            y = F.scaled_dot_product_attention(q, k, v, self._causal[depth - own : depth, :depth], enable_gqa=True)
        return y.transpose(1, 2).squeeze(0)
