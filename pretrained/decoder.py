"""model.py's Decoder as a Hugging Face model: its config, its weights' names, and reading and writing them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from configurator import InputError
from engine.lora import Layout
from engine.precision import rounded_at_random
from engine.transformers_model import TransformersModel
from model import Config, Decoder, Model
from pretrained.other_families import Tensors, transformers_lora_layout

_FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "phi3": "Phi3"}
_ONLY_VALUE = {  # config fields of which the decoder implements one value
    "hidden_act": "silu",
    "attention_dropout": 0,
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "lm_head_bias": False,
}

_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "qkv": "self_attn.qkv_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate_up": "mlp.gate_up_proj",
    "down": "mlp.down_proj",
}


# The config


class NotInModelPy(Exception):
    """model.py lacks the feature that the message names, so the model needs transformers' layers."""


def parse_config(raw: dict[str, Any], length: int) -> Config:
    """The config of a model that must handle `length` tokens."""
    _require_implemented(raw)
    family = raw["model_type"]
    heads = raw["num_attention_heads"]
    default_head_dim = 128 if family == "qwen3" else raw["hidden_size"] // heads
    head_dim = raw.get("head_dim") or default_head_dim
    freqs, scale, window = _rope(raw, head_dim, length)
    if family == "phi3" and raw.get("sliding_window"):  # within its first sliding window, attention is plain
        if length > raw["sliding_window"]:
            raise NotInModelPy(f"sliding_window={raw['sliding_window']}")
        window = min(window, raw["sliding_window"])

    attention_bias = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    return Config(
        vocab_size=raw["vocab_size"],
        width=raw["hidden_size"],
        mlp_width=raw["intermediate_size"],
        layers=raw["num_hidden_layers"],
        heads=heads,
        kv_heads=raw.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        norm_eps=raw["rms_norm_eps"],
        window=min(window, raw["max_position_embeddings"]),
        rope_freqs=tuple(freqs.tolist()),
        rope_scale=scale,
        tied=bool(raw.get("tie_word_embeddings")),
        qk_norm=family == "qwen3",
        qkv_bias=attention_bias or family == "qwen2",  # Qwen2 has them although no field says so
        out_bias=attention_bias,
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
    )


def _require_implemented(raw: dict[str, Any]) -> None:
    family = raw["model_type"]
    if family not in _FAMILIES:
        raise NotInModelPy(f"the architecture {family}")
    for architecture in raw.get("architectures") or []:
        if architecture != f"{_FAMILIES[family]}ForCausalLM":
            raise NotInModelPy(f"the architecture {architecture}")
    for field, value in _ONLY_VALUE.items():
        if raw.get(field) not in (value, None):
            raise NotInModelPy(f"{field}={raw[field]!r}")
    for layer_type in raw.get("layer_types") or []:
        if layer_type != "full_attention":
            raise NotInModelPy(f"layers of the type {layer_type}")


def _rope(raw: dict[str, Any], head_dim: int, length: int) -> tuple[Tensor, float, int]:
    """Rope's frequencies, the factor on cos and sin, and the longest sequence for which they hold."""
    nested = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    rope = {key: value for key, value in [*raw.items(), *nested.items()] if value is not None}
    kind = nested.get("rope_type") or nested.get("type") or "default"
    window = raw["max_position_embeddings"]
    rotated = int(head_dim * rope.get("partial_rotary_factor", 1))
    if rotated != head_dim and raw["model_type"] != "phi3":
        raise NotInModelPy(f"partial_rotary_factor for {raw['model_type']}")
    wavelengths = rope.get("rope_theta", 10000.0) ** (torch.arange(0, rotated, 2) / rotated)  # in units of 2π
    if kind == "default":
        return 1 / wavelengths, 1.0, window
    if kind == "linear":
        return 1 / wavelengths / rope["factor"], 1.0, window
    if kind == "llama3":  # slow pairs are stretched by the factor, fast ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] / (2 * math.pi * wavelengths)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return (kept + (1 - kept) / rope["factor"]) / wavelengths, 1.0, window
    if kind == "longrope":
        # transformers changes table once a batch passes the original window, so the policy would depend on the
        # batch. Here `length` picks one table for the whole run, and the short one ends at that window.
        original = raw.get("original_max_position_embeddings") or rope["original_max_position_embeddings"]
        stretch = max(1, rope.get("factor", window / original))
        scale = rope.get("attention_factor", math.sqrt(1 + math.log(stretch) / math.log(original)))
        if length <= original:
            return 1 / (torch.tensor(rope["short_factor"]) * wavelengths), scale, original
        return 1 / (torch.tensor(rope["long_factor"]) * wavelengths), scale, window
    raise NotInModelPy(f"the rope type {kind}")


# The weights' names


def hub_tensors(model: Decoder, folder: Path, state: dict[str, Tensor] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor's name in the folder's family, with the view of ours that holds it. A fork's own keep their names."""
    c = model.config
    state = dict(state or model.state_dict())
    projections = _projections(c, is_fused(folder))
    has_bias = {"qkv": c.qkv_bias, "out": c.out_bias, "gate_up": c.mlp_bias, "down": c.mlp_bias}
    tied = c.tied and "embed.weight" not in state
    names = {"head": "model.embed_tokens" if tied else "lm_head", "embed": "model.embed_tokens", "norm": "model.norm"}
    for block in range(c.layers):
        names |= {f"blocks.{block}.{ours}": f"model.layers.{block}.{theirs}" for ours, theirs in _BLOCK_NAMES.items()}

    for ours, theirs in names.items():
        inside = [name for name in state if name.startswith(ours + ".")]
        if not inside:
            continue
        # A fork may have wrapped the layer in an adapter. The layer's own matrix is then the largest tensor inside.
        weight = max(inside, key=lambda name: state[name].numel())
        layer = ours.rpartition(".")[2]
        tensors = {"weight": state.pop(weight)}
        if has_bias.get(layer):
            tensors["bias"] = state.pop(weight.rpartition(".")[0] + ".bias")
        for kind, tensor in tensors.items():
            parts = projections.get(layer, {layer: len(tensor)})
            for part, view in zip(parts, tensor.split(list(parts.values())), strict=True):
                yield f"{theirs.replace(layer, part)}.{kind}", view
    yield from state.items()


def lora_layout(model: Model, fused: bool) -> Layout:
    """Every linear layer of the blocks. One that a fork has added keeps its own name."""
    if isinstance(model, TransformersModel):
        return transformers_lora_layout(model)
    projections = _projections(model.config, fused)
    layout = {}
    for name, module in model.blocks.named_modules():
        if isinstance(module, nn.Linear):
            block, _, layer = name.partition(".")
            theirs = _BLOCK_NAMES.get(layer, layer)
            parts = projections.get(layer, {layer: module.out_features})
            layout[f"blocks.{name}"] = {
                f"model.layers.{block}.{theirs.replace(layer, part)}": rows for part, rows in parts.items()
            }
    return layout


def _projections(c: Config, fused: bool) -> dict[str, dict[str, int]]:
    """The rows of each projection in our fused layers, unless the family fuses them too."""
    if fused:
        return {}
    kv = c.kv_heads * c.head_dim
    return {"qkv": {"q": c.heads * c.head_dim, "k": kv, "v": kv}, "gate_up": {"gate": c.mlp_width, "up": c.mlp_width}}


def is_fused(folder: Path) -> bool:
    return json.loads((folder / "config.json").read_bytes())["model_type"] == "phi3"


def has_transformers_names(checkpoint: Path) -> bool:
    """Whether a run's checkpoint holds the weights of a TransformersModel."""
    with safe_open(checkpoint / "rank-0.safetensors", "pt") as file:
        return any(name.startswith("wrapped.") for name in file.keys())  # noqa: SIM118 (not a dict)


# Reading and writing the weights


def load_decoder(
    folder: Path, stored: Tensors, config: Config, device: torch.device, matrices: torch.dtype, merged_lora: bool
) -> Decoder:
    """Matrices are held in the dtype `matrices`, and vectors in fp32."""
    with torch.device("meta"):
        model = Decoder(config)
    # Weights or buffers that a fork has added to model.py are in no file, so they need their own initial values.
    added = dict(hub_tensors(model, folder)).keys() & model.state_dict().keys()
    if added or any(buffer.is_meta for buffer in model.buffers()):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # the same on all ranks, and in the reference
            model = Decoder(config)
    else:
        empty = {}
        for name, p in model.named_parameters():
            stays_fp32 = p.dim() == 1 or (model.fp32_head and name == "head.weight")
            empty[name] = torch.empty(p.shape, dtype=p.dtype if stays_fp32 else matrices, device=device)
        model.load_state_dict(empty, assign=True)

    missing = dict(hub_tensors(model, folder))
    for name, tensor in stored.items():
        if name.endswith("rotary_emb.inv_freq") or (config.tied and name == "lm_head.weight"):
            continue
        if name not in missing or missing[name].shape != tensor.shape:
            raise InputError(f"{folder}: {name} of shape {tuple(tensor.shape)} does not fit config.json, or model.py")
        weight = missing.pop(name)
        weight.copy_(rounded_at_random(tensor.float(), weight.dtype) if merged_lora else tensor)
    if lacking := [name for name in missing if name not in added]:
        raise InputError(f"the weights in {folder} lack {lacking[0]} ({len(lacking)} tensors in all)")
    return model.to(device)


def save_decoder_weights(model: Decoder, state: dict[str, Tensor], source: Path, target: Path) -> bool:
    """Write `state` as target/model.safetensors, in fp32. Returns whether the head is tied to the embedding there."""
    _merge_a_forks_adapters(model, state)
    tensors = {name: tensor.to("cpu", torch.float32) for name, tensor in hub_tensors(model, source, state)}
    if own := sorted(tensors.keys() & state.keys()):
        print(f"warning: the model holds {len(own)} tensors, such as {own[0]}, that only this fork's code can use")
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    return "lm_head.weight" not in tensors


@torch.no_grad()
def _merge_a_forks_adapters(model: Decoder, state: dict[str, Tensor]) -> None:
    """Where a fork has wrapped a loaded layer in a module that is still linear, `state` gets one matrix for that."""
    with torch.device("meta"):
        loaded = {name: layer for name, layer in Decoder(model.config).named_modules() if isinstance(layer, nn.Linear)}
    for name, plain in loaded.items():
        inside = [key for key in state if key.startswith(name + ".")]
        if len(inside) <= len(plain.state_dict()):
            continue
        merged = _as_linear(model.get_submodule(name).eval(), plain, model.device)
        if merged is None:
            continue
        original = max([state.pop(key) for key in inside], key=Tensor.numel)
        state |= {f"{name}.{kind}": tensor for kind, tensor in merged.items()}
        if name == "head" and model.config.tied:  # the adapter changed the head, and not the embedding
            state["embed.weight"] = original


def _as_linear(layer: nn.Module, plain: nn.Linear, device: torch.device) -> dict[str, Any] | None:
    """The weight and bias with which `plain` would compute what `layer` does, or None if there are none."""
    identity = torch.eye(plain.in_features, device=device)
    bias = layer(torch.zeros_like(identity[:1]))[0]
    merged = {"weight": (layer(identity) - bias).T.contiguous()}
    if plain.bias is not None:
        merged["bias"] = bias
    x = torch.randn_like(identity[:8])
    is_linear = (F.linear(x, **merged) - layer(x)).norm() < 1e-5 * layer(x).norm()
    return merged if is_linear else None
