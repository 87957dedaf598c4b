"""The configs and weights of the models that run on transformers' layers.

transformers takes seconds to import, so each function imports it when it is called.
"""

import inspect
import re
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from configurator import InputError
from engine.lora import Layout
from engine.precision import rounded_at_random
from engine.transformers_model import TransformersConfig, TransformersModel

Tensors = dict[str, Tensor]  # by name

_NO_LIMIT = 2**30  # the window of a model that names none, and so has no table of positions
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
# These families have a cache, but one that cannot drop rows, or that goes wrong after padding on the left.
_CANNOT_BATCH = {"bert-generation", "minimax", "moshi", "recurrent_gemma", "rwkv", "trocr", "xlstm"}


# The config


def read_transformers_config(folder: Path, raw: dict[str, Any], length: int, reason: str) -> TransformersConfig:
    """The config of a model that must handle `length` tokens. A model that cannot work is refused by name."""
    import transformers

    family = raw["model_type"]
    if family not in transformers.CONFIG_MAPPING:
        if "auto_map" in raw:
            raise InputError(f"architecture {family!r} needs remote code, which is never run")
        raise InputError(f"architecture {family!r} is unknown to transformers {transformers.__version__}; upgrade that")
    try:
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # their checks raise classes that share no other base
        raise InputError(f"transformers cannot read {folder / 'config.json'}: {error}") from None
    model_class = _model_class(whole, raw)
    arguments = inspect.signature(model_class.forward).parameters
    cache_names = [name for name in _CACHE_NAMES if name in arguments]
    if not cache_names or family in _CANNOT_BATCH:
        raise InputError(f"architecture {family!r} has no cache that decodes prompts of unequal length together")

    _reset_run_options(whole)
    text = whole.get_text_config()
    width = getattr(text, "hidden_size", 0)
    heads = _size(text, "num_attention_heads", 1)
    window = _fix_window(text, length)
    return TransformersConfig(
        vocab_size=text.vocab_size,
        width=width,
        layers=_size(text, "num_hidden_layers", 1),
        heads=heads,
        kv_heads=_size(text, "num_key_value_heads", heads),
        head_dim=_size(text, "head_dim", width // heads),
        window=window,
        model_class=model_class,
        cache_name=cache_names[0],
        whole=whole,
        whole_json=whole.to_json_string(use_diff=False),
        reason=reason,
    )


def _model_class(config: Any, raw: dict[str, Any]) -> Any:
    """The class that the model was published under. With a vision tower, that is the class that has the tower."""
    import transformers

    mappings = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    classes = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    attends_both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    if not classes or is_encoder or config.is_encoder_decoder or attends_both_ways:
        raise InputError(f"architecture {raw['model_type']!r} is not a causal, decoder-only language model")
    if not raw.get("architectures"):
        return classes[0]

    published = raw["architectures"][0]
    for model_class in classes:
        if model_class.__name__ == published:
            return model_class
    if "auto_map" in raw and not hasattr(transformers, published):
        raise InputError(f"architecture {published!r} needs remote code, which is never run")
    if not published.endswith("ForCausalLM"):
        raise InputError(f"architecture {published!r} is not a causal language model, as {classes[-1].__name__} is")
    return classes[-1]


def _reset_run_options(whole: Any) -> None:
    """A config may keep options of the program that saved it. They are no part of the policy, and would crash here."""
    for config in (whole, whole.get_text_config()):
        config.return_dict = True
        config.output_attentions = False
        if getattr(config, "output_router_logits", False):  # its load-balancing loss fails beside a cache
            config.output_router_logits = False
    if whole._attn_implementation not in (None, "eager"):  # flash attention needs another package and half precision
        whole._attn_implementation = None


def _size(config: Any, name: str, default: int) -> int:
    """A family may lack the field, or have one value for each layer."""
    value = config.to_dict().get(config.attribute_map.get(name, name)) or default
    return max(value) if isinstance(value, list) else value


def _fix_window(text: Any, length: int) -> int:
    """The longest sequence that the model may see. With longrope, this also sets the config to one table."""
    window = _size(text, "max_position_embeddings", _NO_LIMIT)
    rope = getattr(text, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings", window)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        window = max(window, int(original * rope["factor"]))
    if rope.get("rope_type") == "longrope":  # as for model.py, the policy must not depend on a batch's length
        if length <= original:
            return original
        for name in ("factor", "mscale"):
            if f"long_{name}" in rope:
                rope[f"short_{name}"] = rope[f"long_{name}"]
    return window


# The weights


def load_transformers_model(
    folder: Path,
    stored: Tensors,
    config: TransformersConfig,
    device: torch.device,
    matrices: torch.dtype,
    merged_lora: bool,
) -> TransformersModel:
    """Matrices are held in the dtype `matrices`, and vectors and buffers in fp32."""
    wrapped, report = _from_pretrained(folder, config, torch.float32 if merged_lora else matrices)
    if lacking := sorted(report["missing_keys"]):
        raise InputError(f"the weights in {folder} lack {lacking[0]} ({len(lacking)} tensors in all)")
    if mismatched := sorted(report["mismatched_keys"]):
        name, shape, _ = mismatched[0]
        raise InputError(f"{folder}: {name} of shape {tuple(shape)} does not fit config.json")

    for weight in wrapped.parameters():
        dtype = matrices if weight.dim() > 1 else torch.float32
        value = rounded_at_random(weight.data.float(), dtype) if merged_lora else weight.data
        # A copy, because the loaded tensor may be a view of the file or of another tensor.
        weight.data = value.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    model = TransformersModel(config, wrapped.to(device))
    model.not_loaded = _not_loaded(wrapped, stored, report["unexpected_keys"])
    return model


def _from_pretrained(folder: Path, config: TransformersConfig, matrices: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """Asked for half precision, transformers would round vectors and buffers too, and the policy keeps those exact.

    So it is asked for fp32, and each matrix is declared in its own dtype, which the loader follows.
    """
    import transformers

    def declare(module: nn.Module, name: str, weight: Tensor) -> None:
        if weight.is_meta and weight.dim() > 1:
            weight.data = weight.data.to(matrices)

    transformers.logging.disable_progress_bar()
    try:
        with register_module_parameter_registration_hook(declare):
            return config.model_class.from_pretrained(
                folder,
                config=deepcopy(config.whole),
                generation_config=transformers.GenerationConfig(),  # the source's is unused, and may fail their checks
                dtype=torch.float32,
                use_safetensors=True,
                ignore_mismatched_sizes=True,  # the report names them
                output_loading_info=True,
            )
    except ImportError as error:
        raise InputError(f"transformers cannot load the weights in {folder}: {error}") from None


def _not_loaded(wrapped: Any, stored: Tensors, unexpected: set[str]) -> list[str]:
    """The stored tensors that the model has no use for. A family can keep some out of the report."""
    patterns = wrapped._keys_to_ignore_on_load_unexpected or ()
    found = [name for name in stored if name in unexpected or any(re.search(p, name) for p in patterns)]
    # A pattern can match a weight that did load, as GPT-2's "attn.bias" does "c_attn.bias".
    loaded = list(wrapped.state_dict())
    return [name for name in found if not any(own.endswith(name) for own in loaded)]


def transformers_lora_layout(model: TransformersModel) -> Layout:
    """The text part's linear layers but the head. Stacked experts are no such layers, and routers are left out."""
    from transformers.pytorch_utils import Conv1D

    text = set(model.text_part.modules()) - {model.head}
    layout = {}
    for name, module in model.wrapped.named_modules():
        if module not in text or not isinstance(module, nn.Linear | Conv1D):
            continue
        parent, _, layer = name.rpartition(".")
        is_router = layer == "gate" or "router" in name
        is_grouped = "Grouped" in type(module).__name__  # several matrices in one, as in DeepSeek V4
        # Mamba reads the matrices of these two without calling their layers, so it would skip an adapter.
        is_bypassed = layer in ("dt_proj", "out_proj") and hasattr(model.wrapped.get_submodule(parent), "conv1d")
        if not (is_router or is_grouped or is_bypassed):
            layout[f"wrapped.{name}"] = {name: module.nf if isinstance(module, Conv1D) else module.out_features}
    return layout


def save_transformers_weights(model: TransformersModel, state: Tensors, not_loaded: Tensors, target: Path) -> None:
    """Write both as target/model.safetensors, in fp32, under the names and in the layout of the source."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}  # tied weights must stay one tensor, to be stored once
    tensors = {}
    for name, tensor in state.items():
        identity = tensor.data_ptr(), tensor.shape
        if identity not in copies:
            copies[identity] = _in_fp32(tensor)
        tensors[name.removeprefix("wrapped.")] = copies[identity]
    model.wrapped.save_pretrained(target, state_dict=tensors, max_shard_size="100TB")
    (target / "generation_config.json").unlink(missing_ok=True)  # the export gets the source's own, if it has one
    if not_loaded:  # other loaders expect these, and save_pretrained could rename them
        tensors = {name: _in_fp32(tensor) for name, tensor in not_loaded.items()}
        tensors |= load_file(target / "model.safetensors")  # views of that file, so it cannot be written in place
        save_file(tensors, target / "model.tmp", metadata={"format": "pt"})
        (target / "model.tmp").replace(target / "model.safetensors")


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)
