"""What --model names: a Hugging Face model, or a run's checkpoint."""

from functools import cached_property
from pathlib import Path

import torch

from configurator import InputError
from engine.lora import add_adapters, merge_adapters
from engine.transformers_model import TransformersConfig
from harness.checkpoint import find_damage, load
from harness.files import checksum, read_object
from harness.settings import MARK, at_recorded_commit, locate, run_settings
from model import Config, Model
from pretrained.decoder import has_transformers_names, is_fused, lora_layout
from pretrained.hub import snapshot_commit, split_revision
from pretrained.loading import find_config, find_model, load_model, read_config, weight_files


class Origin:
    """What --model names: a Hugging Face model, or a run's checkpoint, whose weights go on top of that run's model."""

    def __init__(self, name: str, transformers_layers: bool = False) -> None:
        self.checkpoints: list[Path] = []  # in the order in which they are loaded
        self.own_head = True
        self._lora_ranks: dict[Path, int] = {}
        self._base_crc32: int | None = None  # of the weights that the first checkpoint's adapters were trained on
        self._name = name
        while Path(self._name, "manifest.json").is_file() and not Path(self._name, "config.json").exists():
            self._name = self._add_checkpoint(Path(self._name))
        self.config_folder = find_config(self._name)  # with the tokenizer, and perhaps no weights
        self.commit = snapshot_commit(self.config_folder)
        repo, _ = split_revision(name)
        self.full_name = str(Path(name).resolve()) if Path(name).is_dir() else f"{repo}@{self.commit}"
        self.transformers_layers = transformers_layers or any(map(has_transformers_names, self.checkpoints))

    def _add_checkpoint(self, folder: Path) -> str:
        """Returns the name of the model under it, which may be another run's checkpoint."""
        if folder in self.checkpoints:
            raise InputError(f"the checkpoint {folder} names itself as its run's model")
        run = folder.resolve().parent.parent
        stored = run_settings(run)
        if not stored:
            raise InputError(f"the checkpoint {folder} must lie in its run's folder, whose config.json names the model")
        if damage := find_damage(folder):
            raise InputError(f"the checkpoint {folder} cannot be read: {damage}")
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
        on_our_layers = isinstance(self.config(length), Config)
        if self.checkpoints and not on_our_layers and not has_transformers_names(self.checkpoints[0]):
            raise InputError(
                "transformers' layers, which --transformers_layers or a sliding window asks for, cannot load "
                f"{self.checkpoints[-1]}, a checkpoint of model.py's; export it first, with eval.py --export"
            )
        merged_lora = "merged_lora" in read_object(self.source / MARK)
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
