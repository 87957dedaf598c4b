"""Half precision: computing in it, decoding in it, and rounding to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

_FP32_MANTISSA_BITS = 23


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Matmuls run in `dtype`. Cast weights are not cached, which would undo what activation checkpointing saves."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def rounded_at_random(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round fp32 up or down, so that it is right on average. Rounded to the nearest, W + B·A could be just W."""
    if dtype == torch.float32:
        return x
    step = int(torch.finfo(dtype).eps * 2**_FP32_MANTISSA_BITS)  # the dtype's last bit, in units of fp32's
    generator = torch.Generator(x.device).manual_seed(0)
    noise = torch.empty_like(x, dtype=torch.int32).random_(step, generator=generator)
    bits = noise.add_(x.view(torch.int32)).bitwise_and_(-step)  # add less than one step, and round towards zero
    return bits.view(torch.float32).to(dtype)


@contextmanager
def decoding(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """No dropout, and each matrix cast to the compute dtype once, where autocast would cast it for every token."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if hasattr(module, "merged_for_decoding"):  # a layer with LoRA
                undo.enter_context(cast(Any, module).merged_for_decoding())
            stays_fp32 = model.fp32_head and module is model.head
            if isinstance(module, nn.Linear) and isinstance(module.weight, nn.Parameter) and not stays_fp32:
                undo.callback(setattr, module, "weight", module.weight)
                module.weight = nn.Parameter(module.weight.to(dtype), requires_grad=False)
        yield
