"""Checkpoints: written whole or not at all, verified before they are read, and readable on any number of ranks.

checkpoints/step-000020/ holds a safetensors file from each rank, and manifest.json with the format and each file's
checksum. A rank stores the parameters whose Adam state it holds, as "<parameter>/weight", "/exp_avg" and so on.
state.json and state.safetensors hold run.state. No random state or data cursor is stored, because both are
functions of the seed and the step.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.optim import Optimizer

from configurator import InputError
from engine.ranks import Ranks
from harness.files import atomic, checksum, read_object, remove

FORMAT = 1  # of a checkpoint
_NUMBER = ".number"  # ends the key of a state that is no tensor, as in some optimizers that a fork may use
_OUR_FILES = re.compile(r"(manifest|state)\.json|(rank-\d+|state)\.safetensors")
_RESUMED = "resumed_from_checkpoint"  # an attribute of each weight that a resume has loaded
_AS_IN_JSON = {type(None), bool, int, float, str}

Weights = Mapping[str, Tensor]  # a model's named_parameters()


def _folders(root: Path) -> dict[int, Path]:
    """By step, oldest first."""
    folders = {}
    for path in root.glob("step-*"):
        number = path.name.removeprefix("step-")
        if number.isdecimal():
            folders[int(number)] = path
    return dict(sorted(folders.items()))


def newest_before(root: Path, step: int) -> Path | None:
    earlier = [folder for saved, folder in _folders(root).items() if saved < step]
    return earlier[-1] if earlier else None


def _own_parameters(weights: Weights, optimizer: Optimizer) -> tuple[Optimizer, dict[str, Tensor]]:
    """The optimizer that holds this rank's state, and its parameters.

    ZeroRedundancyOptimizer's own state_dict is not used: it gathers through GPU memory, can mix steps, and on
    loading overwrites the learning rate.
    """
    local = getattr(optimizer, "optim", optimizer)
    own = {p for group in local.param_groups for p in group["params"]}
    return local, {name: p for name, p in weights.items() if p in own}


def _own_tensors(weights: Weights, optimizer: Optimizer, rank: int) -> dict[str, Tensor]:
    """This rank's shard of a checkpoint."""
    local, parameters = _own_parameters(weights, optimizer)
    if rank == 0:  # a layer that was frozen on resuming must not fall back to the source's weights
        optimized = {p for group in optimizer.param_groups for p in group["params"]}
        for name, weight in weights.items():
            if hasattr(weight, _RESUMED) and weight not in optimized:
                parameters[name] = weight
    tensors = {}
    for name, p in parameters.items():
        tensors[f"{name}/weight"] = p.detach()
        for kind, value in local.state.get(p, {}).items():
            if torch.is_tensor(value):
                tensors[f"{name}/{kind}"] = value.detach()
            elif value is not None:
                dtype = torch.float64 if isinstance(value, float) else None
                tensors[f"{name}/{kind}{_NUMBER}"] = torch.as_tensor(value, dtype=dtype)
    return tensors


def require_finite(weights: Weights, step: int) -> None:
    trained = [p.detach() for p in weights.values() if p.requires_grad]
    if not nn.utils.get_total_norm(trained).isfinite():
        raise InputError(
            f"the weights have overflowed by step {step}, and are not saved; earlier checkpoints are kept. "
            "Go on with a lower --lr and --change_lr"
        )


def _holds_only_our_files(folder: Path) -> bool:
    return not folder.is_symlink() and all(_OUR_FILES.fullmatch(name) for name in os.listdir(folder))


def save(
    root: Path,
    step: int,
    weights: Weights,
    optimizer: Optimizer,
    state: dict[str, bytes],
    ranks: Ranks,
    keep: int,
    spare_before: int = 0,
) -> None:
    """All ranks call this. Older checkpoints go only after the new one is whole.

    The newest `keep` stay. So do the newest from before the step `spare_before`, and any in which a user has put files.
    """
    require_finite(weights, step)
    folder = root / f"step-{step:06d}"
    shards = root / ".shards"
    tensors = _own_tensors(weights, optimizer, ranks.rank)

    def clear_leftovers() -> None:
        for path in (shards, *root.glob(".step-*")):
            remove(path)

    def write_shard() -> tuple[str, int]:
        path = shards / f"rank-{ranks.rank}.safetensors"
        with atomic(path) as partial:
            safetensors.torch.save_file(tensors, partial)
        return path.name, checksum([path])

    def publish() -> None:
        with atomic(folder) as partial:
            shards.rename(partial)
            for name, contents in state.items():
                (partial / name).write_bytes(contents)
            manifest = {"format": FORMAT, "step": step, "crc32": checksums, "state_crc32": _checksums(state)}
            (partial / "manifest.json").write_text(json.dumps(manifest))
        so_far = [path for saved, path in _folders(root).items() if saved <= step]
        spared = newest_before(root, spare_before)
        for old in so_far[:-keep]:
            if old != spared and _holds_only_our_files(old):
                shutil.rmtree(old.rename(shards))  # renamed first, so that a kill leaves no half of one

    ranks.first(clear_leftovers)
    try:
        checksums = dict(ranks.each(write_shard))
    except OSError:
        ranks.first(clear_leftovers)  # on a full disk, give the space back
        raise
    ranks.first(publish)


def find_damage(folder: Path) -> str:
    """What is wrong with a checkpoint, or nothing if it is whole."""
    manifest = read_object(folder / "manifest.json")
    if manifest.get("format", FORMAT) > FORMAT:
        raise InputError(f"{folder} has format {manifest['format']} and this version reads {FORMAT}: upgrade bicc-rcc")
    if "crc32" not in manifest:
        return "manifest.json cannot be read"
    for name, crc in (manifest["crc32"] | manifest.get("state_crc32", {})).items():
        if not (folder / name).is_file() or checksum([folder / name]) != crc:
            return f"{name} fails its checksum"
    return ""


def find_newest(root: Path, warn: Callable[[str], None]) -> tuple[int, Path | None]:
    """The step and folder of the newest checkpoint that is whole, or (0, None) if there are none at all."""
    folders = _folders(root)
    for step, folder in reversed(folders.items()):
        damage = find_damage(folder)
        if not damage:
            return step, folder
        warn(f"warning: checkpoint {folder} is damaged ({damage}), so the one before it is tried")
    if folders:
        raise InputError(f"no checkpoint in {root} is whole; move that folder away to start again from step 0")
    return 0, None


def _stored_tensors(folder: Path) -> Iterator[tuple[safe_open, str]]:
    """Each key of the checkpoint with its open file, so that a rank reads only the tensors that it needs."""
    for shard in read_object(folder / "manifest.json")["crc32"]:
        with safe_open(folder / shard, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                yield file, key


@torch.no_grad()
def load(folder: Path, model: nn.Module, optimizer: Optimizer | None) -> None:
    """With no optimizer, the weights alone."""
    parameters = dict(model.named_parameters())
    local, own = _own_parameters(parameters, optimizer) if optimizer else (None, {})
    for file, key in _stored_tensors(folder):
        name, kind = key.split("/")
        if name not in parameters:
            raise InputError(f"{folder} holds {name}, which this model lacks; it is from another fork")
        p = parameters[name]
        if kind == "weight":
            p.copy_(file.get_tensor(key))
            if optimizer:  # a resume, and not a --model, which is loaded again each time
                setattr(p, _RESUMED, True)
        elif local and name in own:
            value = file.get_tensor(key).to(p.device, copy=True)  # fused AdamW wants even its step count there
            local.state[p][kind.removesuffix(_NUMBER)] = value.item() if kind.endswith(_NUMBER) else value


# run.state. In state.json, a value that JSON would change is an object whose one key names its type.


def freeze_state(state: dict[str, Any], ranks: Ranks) -> dict[str, bytes]:
    """The files that hold the state as it is now, by name. All ranks call this."""
    files: dict[str, bytes] = {}

    def encode() -> dict[str, int]:
        tensors: dict[str, Tensor] = {}
        files["state.json"] = json.dumps(_encode(state, "run.state", tensors)).encode()
        files["state.safetensors"] = safetensors.torch.save(tensors)
        return _checksums(files)

    first, *others = ranks.each(encode)
    if any(other != first for other in others):
        raise InputError("run.state differs between the ranks; build it from what run.ranks.gather gives them all")
    return files


def _checksums(files: dict[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(contents) for name, contents in files.items()}


def _encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Types must match exactly, since a defaultdict or a numpy number would come back as something else."""
    kind = type(value)
    if kind in _AS_IN_JSON or (kind is list and _AS_IN_JSON.issuperset(map(type, value))):
        return value
    if kind is list:
        return [_encode(item, f"{name}[{index}]", tensors) for index, item in enumerate(value)]
    if kind is tuple:
        return {"tuple": _encode(list(value), name, tensors)}
    if kind is dict:
        keys = [_encode(key, f"a key of {name}", tensors) for key in value]
        items = [_encode(item, f"{name}[{key!r}]", tensors) for key, item in value.items()]
        return {"dict": list(zip(keys, items, strict=True))}
    if kind is Tensor and not value.requires_grad:
        tensors[name] = value.to("cpu", copy=True).contiguous()
        return {"tensor" if value.is_cpu else "gpu_tensor": name}
    raise InputError(
        f"{name} is of type {kind.__name__}, which a checkpoint cannot hold. It takes None, bool, int, float, str, "
        "list, tuple, dict, and tensors that need no gradient"
    )


def load_state(folder: Path | None, device: torch.device) -> dict[str, Any]:
    """Empty for a new run, and for a checkpoint that holds no state."""
    if folder is None or not (folder / "state.json").exists():
        return {}
    tensors = safetensors.torch.load_file(folder / "state.safetensors")

    def decode(tagged: dict[str, Any]) -> Any:
        [(kind, value)] = tagged.items()
        if kind == "tuple":
            return tuple(value)
        if kind == "dict":
            return dict(value)
        return tensors[value].to("cpu" if kind == "tensor" else device, copy=True)

    return json.loads((folder / "state.json").read_bytes(), object_hook=decode)
