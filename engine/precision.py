"""Half precision: computing in it, decoding in it, and rounding to it."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_FP32_MANTISSA_BITS = 23


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matmuls run in `dtype`. Cast weights are not cached, which would undo what activation checkpointing saves."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


@contextmanager
def matrices_in(dtype: torch.dtype, modules: Iterable[nn.Module]) -> Iterator[None]:
    """Meanwhile each matrix that one of the modules itself holds is a copy in `dtype`, which passes its gradient on."""
    copies: dict[Tensor, Tensor] = {}  # tied weights share one
    with ExitStack() as undo:
        for module in modules:
            weights: Any = module._parameters  # setattr would take only a leaf of the graph
            for name, weight in weights.items():
                if weight is not None and weight.dim() > 1 and weight.dtype != dtype:
                    if weight not in copies:
                        copies[weight] = weight.to(dtype)
                    undo.callback(weights.update, {name: weight})
                    weights[name] = copies[weight]
        yield


@contextmanager
def decoding(model: Any, cast_once: Iterable[nn.Module]) -> Iterator[None]:
    """No dropout, LoRA merged, and these modules' matrices cast once, where autocast would cast them for each token."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if hasattr(module, "merged_for_decoding"):
                undo.enter_context(module.merged_for_decoding())
        undo.enter_context(matrices_in(model.compute_dtype, cast_once))

        # torch picks a matmul's kernel by whether its weight trains, so the sampler always gets frozen ones.
        for module in model.modules():
            weights = module._parameters
            if isinstance(module, nn.Linear) and "weight" in weights:
                undo.callback(weights.update, weight=module.weight)
                weights["weight"] = nn.Parameter(module.weight, requires_grad=False)
        yield


def rounded_at_random(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 up or down, so that it is right on average. Rounded to the nearest, W + B·A could be just W."""
    if dtype == torch.float32:
        return x
    step = int(torch.finfo(dtype).eps * 2**_FP32_MANTISSA_BITS)  # the dtype's last bit, in units of fp32's
    generator = torch.Generator(x.device).manual_seed(0)
    noise = torch.empty_like(x, dtype=torch.int32).random_(step, generator=generator)
    bits = noise.add_(x.view(torch.int32)).bitwise_and_(-step)  # add less than one step, and round towards zero
    return bits.view(torch.float32).to(dtype)
