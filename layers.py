"""The cheap operations between a block's products: the norm, SwiGLU and rope.

Each is first written in torch. On the CPU, native.c does rope, and the other two in decoding and the backward pass.
To try another norm or activation, hand `project` a new function: it leaves all that it does not know to torch.
Do not change the maths of those here, since native.c would keep the old.
"""

from collections.abc import Callable
from typing import Any, TypeGuard, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import native
from matmul import Linear, product

_Module = TypeVar("_Module", bound=nn.Module)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not torch.is_grad_enabled():  # the same steps as torch's, in one buffer instead of three
            # With spare bytes, since glibc cannot reuse a freed block for an aligned one of the very same size.
            y = torch.square(x.float(), out=torch.empty(x.numel() + 64)[64:].view(x.shape))
            return torch.mul(x, y.mean(-1, keepdim=True).add_(self.eps).rsqrt_(), out=y).mul_(self.weight)
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.silu(gate) * up if torch.is_grad_enabled() else F.silu(gate).mul_(up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rope: the halves (a, b) of each head become (a·cos - b·sin, b·cos + a·sin). `sin` holds the signs."""
    if native.takes(x, cos, sin):
        return _NativeRotate.apply(x, cos, sin) if x.requires_grad else native.rotate(x, cos, sin)
    rotated = sin.shape[-1]
    if rotated < x.shape[-1]:
        return torch.cat([rotate(x[..., :rotated], cos, sin), x[..., rotated:]], dim=-1)
    return x * cos + x.roll(rotated // 2, -1) * sin


def lean(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Keep only the inputs for the backward pass, and recompute the rest there.

    Recomputation stops short of a closing matrix product, so for a norm or an activation before one it is nearly free.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def project(
    linear: nn.Module, before: Callable[[Tensor], Tensor] | None, x: Tensor, dtype: torch.dtype, in_place: bool
) -> Tensor:
    """linear(before(x)), of which only x waits for the backward pass."""
    norm = before if _is_plain(before, RMSNorm) else None
    if _is_plain(linear, Linear) and (norm or before is swiglu or before is None):
        gain, eps = (norm.weight.float(), norm.eps) if norm else (None, 0.0)
        if linear.decodes(x):
            return linear.decode(x, gain=gain, eps=eps, gated=before is swiglu)
        if x.requires_grad and dtype == torch.float32 and native.takes(x, linear.weight):
            return _NativeProject.apply(x, linear.weight, linear.bias, gain, linear, before, in_place)
    return lean(lambda x: linear(before(x).to(dtype)), x) if before else linear(x)


def _is_plain(module: Any, kind: type[_Module]) -> TypeGuard[_Module]:
    """Neither subclassed nor hooked, which native.c would overlook."""
    return type(module) is kind and not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


class _NativeProject(torch.autograd.Function):
    """The forward pass keeps torch's norm and activation, so that it rounds as transformers does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, gain: Any, linear: Linear, *rest: Any) -> Tensor:
        ctx.linear, (ctx.before, ctx.in_place) = linear, rest
        ctx.save_for_backward(x, weight, gain)
        return linear(ctx.before(x) if ctx.before else x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gain = ctx.saved_tensors
        h = product(grad, weight)  # the gradient of h = before(x), until a kernel puts h itself in its place
        grad_weight = grad_gain = None
        if gain is not None:
            grad_x, grad_gain = native.norm_backward(x, gain, ctx.before.eps, h)
        elif ctx.before:
            grad_x = native.swiglu_backward(x, h)
        else:
            grad_x, h = h, x
        total = ctx.linear.weight.grad  # under checkpointing, the saved weight is an alias that has none
        if ctx.in_place and ctx.needs_input_grad[1] and total is not None:
            product(grad.T, h, total)
        elif ctx.needs_input_grad[1]:
            grad_weight = product(grad.T, h)
        return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, grad_gain, None, None, None


class _NativeRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return native.rotate(x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return native.rotate(grad, cos, -sin), None, None
