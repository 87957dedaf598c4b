"""A run's exports: the last step in model/, the best in best/, and under LoRA an adapter beside each.

Each holds a mark, run.json, with the run's id and the checksums of the files that the run wrote. So a run replaces
no file of a user's. Only rank 0 calls these functions.
"""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from configurator import InputError, Settings
from engine.lora import adapted_layers
from harness.checkpoint import require_finite
from harness.files import atomic, checksum, read_object, write_json
from harness.origin import Origin
from harness.runfolder import RunFolder
from harness.settings import MARK
from harness.upgrade import read_mark
from model import Model
from pretrained.loading import SMALL_FILES, export_adapter, export_model

_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def export(run: RunFolder, model: Model, origin: Origin, mark: dict[str, Any], is_best: bool) -> None:
    """`mark` has the step, and for the best step its score too."""
    require_finite(dict(model.named_parameters()), mark["step"])
    # The adapter goes first. The model's mark says that the step is kept, so a kill between the two repeats both.
    if run.config["lora_rank"]:
        # peft cannot load a checkpoint, and the folder under it has other weights.
        base = None if origin.checkpoints else origin.full_name
        _write(run, run.best_adapter if is_best else run.adapter, mark, lambda to: export_adapter(model, base, to))
    if adapted_layers(model):
        mark = mark | {"merged_lora": True}

    def load_exact() -> Model:
        """The source in fp32, for adapters that were trained on its rounded weights."""
        return origin.load(torch.device("cpu"))

    _write(run, run.best if is_best else run.model, mark, lambda to: export_model(model, origin.source, to, load_exact))


def _write(run: RunFolder, folder: Path, mark: dict[str, Any], write: Callable[[Path], None]) -> None:
    _require_ours(run, folder)
    earlier = _own_mark(run, folder)
    with atomic(folder) as partial:
        write(partial)
        if earlier:  # this export may have a file that the last one lacked
            _refuse_to_replace(_files_like(folder, sorted(set(os.listdir(partial)) - earlier["crc32"].keys())))
        write_mark(partial, {"run_id": run.config["run_id"], **mark})


def write_mark(folder: Path, mark: dict[str, Any]) -> None:
    crc32 = {path.name: checksum([path]) for path in sorted(folder.iterdir())}
    (folder / MARK).write_text(json.dumps(mark | {"crc32": crc32}))


def best_step(run: RunFolder) -> dict[str, Any]:
    """The mark of best/, with its "step" and its "pass@1". It is empty while there is no score to beat."""
    mark = _own_mark(run, run.best)
    return mark if mark.get("pass@1") is not None and (run.best / "model.safetensors").exists() else {}


def set_best_score(run: RunFolder, score: float | None, scored_with: int) -> None:
    write_json(run.best / MARK, read_object(run.best / MARK) | {"pass@1": score, "scored_with": scored_with})


def is_exported(run: RunFolder) -> bool:
    has_adapter = (run.adapter / "adapter_model.safetensors").exists()
    return (run.model / "model.safetensors").exists() and (has_adapter or not run.config["lora_rank"])


# Whose files these are


def require_room_to_export(run: RunFolder, settings: Settings) -> None:
    """Refuse now, and not after training, if an export would replace a user's file."""
    _require_ours(run, run.model)
    if settings.lora_rank:
        _require_ours(run, run.adapter)
    if settings.validation:
        _require_ours(run, run.best)
    if settings.validation and settings.lora_rank:
        _require_ours(run, run.best_adapter)


def _own_mark(run: RunFolder, folder: Path) -> dict[str, Any]:
    mark = read_mark(folder)
    return mark if run.config and mark.get("run_id") == run.config["run_id"] else {}


def _require_ours(run: RunFolder, folder: Path) -> None:
    mark = _own_mark(run, folder)
    if folder.is_file():
        foreign = [folder]
    elif mark:
        written = mark["crc32"]
        foreign = [path for path in _files_like(folder, written) if checksum([path]) != written[path.name]]
    else:
        names = _ADAPTER_FILES if folder in (run.adapter, run.best_adapter) else (*SMALL_FILES, "model.safetensors")
        foreign = _files_like(folder, [*names, MARK])
    _refuse_to_replace(foreign)


def _files_like(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _refuse_to_replace(paths: list[Path]) -> None:
    if paths:
        raise InputError(f"{paths[0]} is not from this run, or was edited, and would be replaced; move it away")
