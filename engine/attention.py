"""Attention laid out for torch's fastest kernel, which on a GPU is flash attention.

Shapes: B sequences, T queries, S keys, H query heads, K key/value heads, D head width.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention.bias import causal_lower_right

from engine.cuda_graphs import note


def sdpa(q: Tensor, k: Tensor, v: Tensor, q_pos: Tensor, k_pos: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """F.scaled_dot_product_attention with grouped queries, laid out for torch's fastest kernel."""
    B, H, T, D = q.shape
    _, K, S, _ = k.shape
    if T > 1 and q.is_cuda:
        return _fused(q, k, v, mask, **options)
    if mask is None:
        if q.is_cuda and torch.is_inference_mode_enabled() and has_flash(q.device, q.dtype, H, K, D):
            return _flash_decode(q, k, v, q_pos, **options)
        mask = k_pos <= q_pos
    if T == 1:  # the queries of one key head stand on the query axis, so K and V are read once
        if mask.shape[1] > 1:
            mask = mask.expand(B, H, 1, S).reshape(B, K, -1, S)
        return F.scaled_dot_product_attention(q.reshape(B, K, H // K, -1), k, v, mask, **options).reshape(q.shape)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=K < H, **options)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Several queries on a GPU. If neither fused kernel takes them, torch silently holds all T × S scores."""
    H, K = q.shape[1], k.shape[1]
    dropout = options.get("dropout_p", 0.0)
    if not cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, mask, dropout, False, K < H)):
        # The other fused kernel takes no grouped queries.
        k = k.repeat_interleave(H // K, dim=1)
        v = v.repeat_interleave(H // K, dim=1)
        if not cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, mask, dropout, False, False)):
            note("no fused kernel takes this attention, so its memory is quadratic in the length, and not as estimated")
    if mask is None:  # several queries are always their sequence's last
        mask = _causal_mask(q.shape[2], k.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=k.shape[1] < H, **options)


def _causal_mask(T: int, S: int) -> Tensor:
    """causal_lower_right(T, S), without the 2 × T × S values that its constructor allocates and nothing reads."""
    mask = causal_lower_right(0, 0)
    mask.seq_len_q = T
    mask.seq_len_kv = S
    return mask


def _flash_decode(q: Tensor, k: Tensor, v: Tensor, q_pos: Tensor, dropout_p: float = 0, **options: Any) -> Tensor:
    """One query a sequence, which reads its keys up to q_pos and no further."""
    B, _, S, _ = k.shape
    used = q_pos.flatten().int() + 1
    rows = torch.arange(B + 1, dtype=torch.int32, device=q.device)
    packed = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]  # (tokens, heads, D)
    # Where each sequence's queries and keys start, the most of each, dropout, no causal mask and no debug mask.
    arguments = *packed, rows, rows * S, 1, S, dropout_p, False, False
    # This is the kernel under torch's varlen_attn, which passes seqused_k on only from torch 2.12.
    return torch.ops.aten._flash_attention_forward(*arguments, seqused_k=used, **options)[0][:, :, None]


@cache
def has_flash(device: torch.device, dtype: torch.dtype, H: int, K: int, D: int) -> bool:
    """Whether that kernel takes these heads, and is right. It needs half precision, and Ampere or newer."""
    if dtype == torch.float32:
        return False
    rng = torch.Generator().manual_seed(0)
    q_pos = torch.tensor([2, 600], device=device).view(2, 1, 1, 1)  # a short and a long row, in a cache of 700
    sizes = (2, 1, H, D), (2, 700, K, D), (2, 700, K, D)
    q, k, v = (torch.randn(size, generator=rng).to(device, dtype).transpose(1, 2) for size in sizes)
    expected = F.scaled_dot_product_attention(q, k, v, torch.arange(700, device=device) <= q_pos, enable_gqa=True)
    try:
        if not torch.allclose(_flash_decode(q, k, v, q_pos), expected, atol=0.05):
            raise RuntimeError("it differs from plain attention")
    except RuntimeError as error:
        note(f"sampling goes on without flash attention: {error}")
        return False
    return True
