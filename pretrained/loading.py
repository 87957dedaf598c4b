"""Hugging Face models in and out: finding one, choosing the layers that run it, loading it and exporting it.

model.py runs the configs that it implements, and engine/transformers_model.py runs all others.
"""

import json
import os
import shutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from configurator import InputError
from engine.chat import Chat
from engine.lora import ALPHA, adapted_layers, add_adapters, merged_state
from engine.transformers_model import TransformersConfig, TransformersModel
from model import Config, Decoder, Model
from pretrained.decoder import NotInModelPy, load_decoder, lora_layout, parse_config, save_decoder_weights
from pretrained.hub import download_model, split_revision
from pretrained.other_families import load_transformers_model, read_transformers_config, save_transformers_weights

SMALL_FILES = [  # patterns of all that is downloaded and exported beside the weights
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",  # of a vision tower
]


# Finding a model


def find_model(name: str) -> Path:
    """The folder of a local model, or of a hub's "id" or "id@revision"."""
    folder = find_config(name)  # this refuses a model that cannot work, before its weights are downloaded
    if Path(name).is_dir():
        return folder
    return download_model(name, [*SMALL_FILES, "model*.safetensors", "model.safetensors.index.json"])


def find_config(name: str) -> Path:
    """A folder with the model's checked config.json and its tokenizer, and perhaps no weights."""
    folder = Path(name) if Path(name).is_dir() else download_model(name, [*SMALL_FILES, "adapter_config.json"])
    read_config(folder)
    return folder


def weight_files(folder: Path) -> list[Path]:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        _refuse_an_adapter(folder)
        raise InputError(f"{folder} has no model.safetensors or index of shards (pickled .bin weights are not read)")
    return [folder / name for name in sorted(set(_read_json(index)["weight_map"].values()))]


def _stored_tensors(folder: Path) -> dict[str, Tensor]:
    """The folder's tensors by name. They are views of its files, so none is read until it is used."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(folder):
        try:
            tensors |= load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return tensors


def _refuse_an_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").is_file():
        raise InputError(
            f"{folder} is a peft adapter. Merge it first, with peft's merge_and_unload() and save_pretrained(); "
            "a run of train.py has the merged model in model/"
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


# Its config


def read_config(folder: Path, length: int = 0, transformers_layers: bool = False) -> Config | TransformersConfig:
    """The config of a model that must handle `length` tokens. Its class says which layers will run it."""
    path = folder / "config.json"
    if not path.is_file():
        _refuse_an_adapter(folder)
        raise InputError(f"{folder} has no config.json, so it is not a Hugging Face model folder")
    raw = _read_json(path)
    if any(part.get("quantization_config") for part in _with_nested(raw)):
        raise InputError(f"{path} has a quantization_config, and quantised weights cannot train; use a bfloat16 copy")
    config: Config | TransformersConfig
    try:
        if transformers_layers:
            config = read_transformers_config(folder, raw, length, "--transformers_layers is set")
        else:
            config = parse_config(raw, length)
    except NotInModelPy as feature:
        config = read_transformers_config(folder, raw, length, f"model.py does not implement {feature}")
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}") from None
    if length > config.window:
        raise InputError(
            f"the longest prompt plus --max_new_tokens is {length} tokens, "
            f"past the model's max_position_embeddings of {config.window}"
        )
    return config


def _with_nested(raw: dict[str, Any]) -> list[dict[str, Any]]:
    """A config, and those inside it, such as text_config and vision_config."""
    return [raw, *(value for key, value in raw.items() if key.endswith("_config") and isinstance(value, dict))]


def describe_config(folder: Path) -> dict[str, Any]:
    """What the config says of the policy, for a run to checksum. It leaves out all that an export rewrites."""
    config = read_config(folder)
    if isinstance(config, Config):
        freqs = [f"{x:.3g}" for x in config.rope_freqs]  # their last bits vary with the CPU
        return asdict(config) | {"tied": None, "rope_freqs": freqs}
    raw = _read_json(folder / "config.json")
    for part in _with_nested(raw):
        for key in ("dtype", "torch_dtype", "auto_map", "transformers_version"):
            part.pop(key, None)
    return json.loads(json.dumps(raw, sort_keys=True))


@cache
def parameter_sizes(config: Config | TransformersConfig, lora_rank: int = 0) -> tuple[list[int], int]:
    """The size of each trained tensor, and the number of frozen weights. No weights are read."""
    with torch.device("meta"):
        if isinstance(config, Config):
            model: Model = Decoder(config)
        else:
            model = TransformersModel(config, config.model_class(deepcopy(config.whole)))
        if lora_rank:
            add_adapters(model, lora_layout(model, fused=False), lora_rank)
    trained = [p.numel() for p in model.parameters() if p.requires_grad]
    return trained, sum(p.numel() for p in model.parameters() if not p.requires_grad)


# Loading it


def load_model(
    folder: Path,
    device: torch.device,
    length: int = 0,
    trainable: bool = True,
    own_head: bool = True,
    dtype: str = "auto",
    merged_lora: bool = False,
    transformers_layers: bool = False,
) -> Model:
    """A trainable model has fp32 master weights; a frozen one has its matrices in the compute dtype.

    Without `own_head`, a config's "tied" holds even beside a stored head that differs. With `merged_lora`, fp32
    weights are rounded to half precision at random, as that run's sampler did, which keeps their small updates.
    """
    config = read_config(folder, length, transformers_layers)
    stored = _stored_tensors(folder)
    matrices = torch.float32 if trainable else compute_dtype(device, dtype)
    model: Model
    if isinstance(config, Config):
        # A merge can leave a head that differs from the embedding, though the config still says that they are tied.
        pair = [stored[name] for name in ("lm_head.weight", "model.embed_tokens.weight") if name in stored]
        if config.tied and own_head and len(pair) == 2 and not torch.equal(*pair):
            config = replace(config, tied=False)
        model = load_decoder(folder, stored, config, device, matrices, merged_lora)
    else:
        _note_slower_layers(folder, config.reason)
        model = load_transformers_model(folder, stored, config, device, matrices, merged_lora)
    model.compute_dtype = compute_dtype(device, dtype)
    if isinstance(model, TransformersModel) and not model.split_off_head():
        raise InputError(f"the logits of {type(model.wrapped).__name__} cannot be computed apart from its layers")
    if not trainable:
        model.requires_grad_(False).eval()
    return model


@cache  # once, though the reference is loaded too
def _note_slower_layers(folder: Path, reason: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"note: {reason}, so transformers' layers run this model, which is slower", flush=True)


def compute_dtype(device: torch.device, name: str = "auto") -> torch.dtype:
    """`name` is a value of --dtype."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "auto":
        return torch.bfloat16 if has_bf16 else torch.float32
    if name == "bfloat16" and device.type == "cuda" and not has_bf16:
        raise InputError("--dtype=bfloat16 needs an Ampere GPU or a newer one; use --dtype=float16")
    return getattr(torch, name)


def speed_up(*models: Model | None, compile: bool, kernels: bool) -> None:
    """Do what --compile and --kernels ask for."""
    if compile:
        compile_blocks(*models)
    elif kernels and all(model.device.type == "cpu" for model in models if model):
        from engine.kernels import attach_kernels

        attach_kernels(*models)


def compile_blocks(*models: Model | None) -> None:
    """Fuse each block's work around attention, whose shapes keep changing. All blocks share the compiled code."""
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or else one block's hook would be overlooked
    torch._dynamo.config.recompile_limit = 64  # for sampler, trainer and reference, each with its own dtypes
    for model in models:
        if isinstance(model, Decoder):  # transformers' layers are left as they are
            for block in model.blocks:
                for name in ("before_attention", "after_attention"):
                    setattr(block, name, torch.compile(getattr(block, name), dynamic=True))


# Exporting it


def export_model(model: Model, source: Path, target: Path, load_exact: Callable[[], Model] | None = None) -> None:
    """Write fp32 weights beside the source's own config and tokenizer files, whose spelling its readers know.

    In half precision, LoRA's frozen weights are rounded. `load_exact` loads them in fp32, for the adapters to be
    merged into. That gives the model that peft makes of the source and the exported adapter.
    """
    exact = {}
    if load_exact and adapted_layers(model) and model.compute_dtype != torch.float32:
        exact = load_exact().state_dict()
    state = merged_state(model, exact)

    target.mkdir(parents=True, exist_ok=True)
    config = _read_json(source / "config.json")
    if isinstance(model, TransformersModel):
        stored = _stored_tensors(source) if model.not_loaded else {}  # a run may outlive its source's weights
        save_transformers_weights(model, state, {name: stored[name] for name in model.not_loaded}, target)
    else:
        config["tie_word_embeddings"] = save_decoder_weights(model, state, source, target)

    for pattern in SMALL_FILES:
        for path in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(path, target / path.name)
    for part in _with_nested(config):
        part.pop("auto_map", None)  # it names code files that the export lacks
        for key in part.keys() & {"dtype", "torch_dtype"}:
            part[key] = "float32"  # left at bfloat16, transformers would round small updates away on loading
    (target / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    _add_stop_ids(target, config)


def _add_stop_ids(export: Path, config: dict[str, Any]) -> None:
    """transformers' generate stops only at the ids in the generation config, so that gets all that end an answer."""
    stop_ids = Chat(export).stop_ids
    path = export / "generation_config.json"
    if path.is_file():
        generation = _read_json(path)
    else:  # generate has so far taken these from the config
        generation = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    named = generation.get("eos_token_id")
    named = named if isinstance(named, list) else [named]
    if stop_ids.issubset(named):
        return
    # The first id keeps its position, since transformers pads with it where there is no pad token.
    generation["eos_token_id"] = [i for i in named if i is not None] + sorted(stop_ids.difference(named))
    path.write_text(json.dumps(generation, indent=2) + "\n")


def export_adapter(model: nn.Module, base_name: str | None, folder: Path) -> None:
    """Write a folder that peft loads onto the model `base_name`."""
    layers = list(adapted_layers(model).values())
    tensors: dict[str, Tensor] = {}
    targets = set()
    for layer in layers:
        each_A = layer.A.split(layer.rank)
        each_B = layer.B.split(list(layer.rows.values()))
        for name, A, B in zip(layer.rows, each_A, each_B, strict=True):
            tensors[f"base_model.model.{name}.lora_A.weight"] = A.detach().to("cpu", copy=True)
            tensors[f"base_model.model.{name}.lora_B.weight"] = B.detach().to("cpu", copy=True)
            # In other families, a name's last part could also match a layer without LoRA, as in a vision tower.
            targets.add(name.rpartition(".")[2] if isinstance(model, Decoder) else name)
    revision = None
    if base_name and not Path(base_name).is_dir():
        base_name, revision = split_revision(base_name)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": layers[0].rank,
        "lora_alpha": ALPHA,
        "target_modules": sorted(targets),
        "fan_in_fan_out": layers[0].transposed,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / "adapter_model.safetensors")
