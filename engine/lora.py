"""LoRA: the model stays frozen, and each matrix W of its blocks learns W + (α / r)·B·A, of rank r.

The layout, the scale and the initial values are peft's, so a fused layer has one A and B for each of its projections.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from engine.memory import on_host
from engine.precision import rounded_at_random

ALPHA = 32  # with a fixed α, one learning rate serves all ranks: about ten times that of full training

Layout = dict[str, dict[str, int]]  # our layer -> its projections' names in a Hugging Face model -> their rows
_Model = TypeVar("_Model", bound=nn.Module)


class Adapted(nn.Module):
    """A linear layer with LoRA. `base` is an nn.Linear, or GPT-2's Conv1D, which stores W transposed."""

    def __init__(self, base: Any, rows: dict[str, int], rank: int) -> None:
        super().__init__()
        self.base = base
        self.rows = rows
        self.rank = rank
        self.scale = ALPHA / rank
        self.transposed = not isinstance(base, nn.Linear)
        self.is_merged = False
        self.in_features = base.weight.shape[0 if self.transposed else 1]
        self.out_features = sum(rows.values())
        bound = self.in_features**-0.5
        A = torch.empty(len(rows) * rank, self.in_features).uniform_(-bound, bound)
        self.A = nn.Parameter(A.to(base.weight.device))
        self.B = nn.Parameter(torch.zeros(self.out_features, rank, device=base.weight.device))

    @property
    def weight(self) -> Tensor:
        """Some of transformers' layers read this and the bias, so peft's adapters have them too."""
        return self.base.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def _up(self) -> Tensor:
        """(α / r)·B, laid out so that each projection reads its own rows of A."""
        return self.scale * torch.block_diag(*self.B.split(list(self.rows.values())))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_merged:
            return self.base(x)
        return F.linear(F.linear(x, self.A), self._up()) + self.base(x)  # W is last, so a recomputation can skip it

    @torch.no_grad()
    def matrix(self, W: Tensor | None = None) -> Tensor:
        """W + (α / r)·B·A, in fp32. By default W is the layer's own."""
        W = self.base.weight if W is None else W
        W = W.to(self.A.device, torch.float32)
        if self.transposed:
            return torch.addmm(W, self.A.T, self._up().T)
        return torch.addmm(W, self._up(), self.A)

    @contextmanager
    def merged_for_decoding(self) -> Iterator[None]:
        """One matmul a token, for the sampler. W waits on the host, since subtracting would not bring it back."""
        weight = self.base.weight
        merged = nn.Parameter(rounded_at_random(self.matrix(), weight.dtype), requires_grad=False)
        with on_host([weight]):
            self.base.weight = merged
            self.is_merged = True
            try:
                yield
            finally:
                self.base.weight = weight
                self.is_merged = False
                del merged  # before W comes back


def add_adapters(model: _Model, layout: Layout, rank: int) -> _Model:
    """Freeze the model and adapt it. Returns it as it was, which shares all its weights and so costs no memory."""
    model.requires_grad_(False)
    not_copied = {id(p): p for p in model.parameters()}
    base = deepcopy(model, not_copied).eval()
    for name, rows in layout.items():
        model.set_submodule(name, Adapted(model.get_submodule(name), rows, rank))
    model.train()
    return base


def adapted_layers(model: nn.Module) -> dict[str, Adapted]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapted)}


def merge_adapters(model: nn.Module) -> None:
    """Add each adapter to its matrix for good, and remove it."""
    for name, layer in adapted_layers(model).items():
        layer.base.weight.data = rounded_at_random(layer.matrix(), layer.base.weight.dtype)
        model.set_submodule(name, layer.base)


def merged_state(model: nn.Module, exact: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state dict that the model would have with its adapters merged in fp32. The model stays as it is.

    Where `exact` has a tensor that the model holds in half precision, that is taken instead.
    """
    state = model.state_dict()
    layers = adapted_layers(model)
    for name, layer in layers.items():
        del state[f"{name}.A"], state[f"{name}.B"]
        for kind in layer.base.state_dict():
            state[f"{name}.{kind}"] = state.pop(f"{name}.base.{kind}")
    for name in state.keys() & exact.keys():
        if state[name].dtype != torch.float32:
            state[name] = exact.pop(name)
    for name, layer in layers.items():
        state[f"{name}.weight"] = layer.matrix(state[f"{name}.weight"]).cpu()  # a GPU may have no room for them all
    return state
