"""What --model names: a Hugging Face model, or a run's checkpoint."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from configurator import InputError
from engine.lora import add_adapters, merge_adapters
from engine.transformers_model import TransformersConfig
from harness.checkpoint import FORMAT, load, verified_format
from harness.files import checksum
from harness.settings import at_recorded_commit, locate, read_mark, run_settings
from model import Config, Model
from pretrained.decoder import has_transformers_names, is_fused, lora_layout
from pretrained.hub import snapshot_commit
from pretrained.loading import find_config, find_model, load_model, read_config, weight_files


class Origin:
    """What --model names: a Hugging Face model, or a run's checkpoint, whose weights go on top of that run's model."""

    def __init__(self, name: str, transformers_layers: bool = False) -> None:
        self.checkpoints: list[Path] = []  # in the order in which they are loaded
        self.own_head = True
        self._lora_ranks: dict[Path, int] = {}
        self._base_crc32: int | None = None  # of the weights that the first checkpoint's adapters were trained on
        while _is_checkpoint(Path(name)):
            name = self._add_checkpoint(Path(name))
        self._name = name
        self.config_folder = find_config(name)  # with the tokenizer, and perhaps no weights
        self.commit = snapshot_commit(self.config_folder)

        self.transformers_layers = transformers_layers
        if self.checkpoints:  # their weights' names fit one kind of layers only
            self.transformers_layers = has_transformers_names(self.checkpoints[0])
            if transformers_layers and not self.transformers_layers:
                raise InputError(
                    "--transformers_layers cannot load a checkpoint of model.py's layers; "
                    "export it first, with eval.py --export"
                )

    def _add_checkpoint(self, folder: Path) -> str:
        """Returns the name of the model under it, which may be another run's checkpoint."""
        if folder in self.checkpoints:
            raise InputError(f"the checkpoint {folder} names itself as its run's model")
        run = folder.resolve().parent.parent
        stored = _checked_settings(folder, run)
        self.checkpoints.insert(0, folder)
        self.own_head = stored["own_head"]
        self._lora_ranks[folder] = stored["lora_rank"]
        self._base_crc32 = stored["model_crc32"] if stored["lora_rank"] else None
        # The run's export has the config and tokenizer too, but adapters need the very weights they were trained on.
        if not stored["lora_rank"] and (run / "model/model.safetensors").is_file():
            return str(run / "model")
        return at_recorded_commit(locate(run, stored["model"]), stored)

    @cached_property
    def source(self) -> Path:
        """The Hugging Face folder. Asking downloads its weights."""
        folder = find_model(self._name)
        if self._base_crc32 is not None and checksum(weight_files(folder)) != self._base_crc32:
            raise InputError(f"{self.checkpoints[0]} holds adapters for {self._name}, whose weights have changed since")
        return folder

    def config(self, length: int = 0) -> Config | TransformersConfig:
        """The config with which `load` builds the model for sequences of this length."""
        return read_config(self.config_folder, length, self.transformers_layers)

    def files(self) -> list[Path]:
        """Those that tell these weights from others. A manifest holds its checkpoint's checksums."""
        if self.checkpoints:
            return [self.checkpoints[-1] / "manifest.json"]
        return weight_files(self.source)

    def load(self, device: torch.device, length: int = 0, trainable: bool = True, dtype: str = "auto") -> Model:
        if self.checkpoints and not self.transformers_layers and not isinstance(self.config(length), Config):
            raise InputError(
                f"{length} tokens outgrow the model's sliding window, and so need transformers' layers, which cannot "
                f"load {self.checkpoints[-1]}; export it first, with eval.py --export"
            )
        merged_lora = "merged_lora" in read_mark(self.source)
        model = load_model(
            self.source, device, length, trainable, self.own_head, dtype, merged_lora, self.transformers_layers
        )
        for folder in self.checkpoints:
            if self._lora_ranks[folder]:
                add_adapters(model, lora_layout(model, is_fused(self.source)), self._lora_ranks[folder])
            load(folder, model, None)
            merge_adapters(model)
            model.requires_grad_(trainable).train(trainable)
        return model


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and not (folder / "config.json").exists()


def _checked_settings(folder: Path, run: Path) -> dict[str, Any]:
    """The settings of the checkpoint's run, once the checkpoint is known to be whole."""
    stored = run_settings(run)
    if not stored:
        raise InputError(f"the checkpoint {folder} must lie in its run's folder, whose config.json names the model")
    try:
        if verified_format(folder) > FORMAT:
            raise ValueError("its format is newer: upgrade bicc-rcc")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the checkpoint {folder} cannot be read: {error}") from None
    return stored
