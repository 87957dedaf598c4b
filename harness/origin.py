"""What --model names: a Hugging Face model or a run's checkpoint, and the run that it is from."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from configurator import InputError
from engine.lora import add_adapters, merge_adapters
from engine.transformers_model import TransformersConfig
from harness import upgrade
from harness.checkpoint import find_damage, load
from harness.files import checksum, read_object
from harness.settings import MARK, RunConfig
from model import Config, Model
from pretrained.decoder import has_transformers_names, is_fused, lora_layout
from pretrained.hub import snapshot_commit, split_revision
from pretrained.loading import find_config, find_model, load_model, read_config, weight_files


@dataclass
class Origin:
    """A Hugging Face model, with any checkpoints whose weights go on top of it."""

    base: str  # a folder, or a name on the hub
    config_folder: Path  # the base's, with its tokenizer and perhaps no weights
    checkpoints: list[Path]  # in the order in which they are loaded
    runs: list[RunConfig]  # the run of each
    full_name: str  # an absolute path, or id@commit
    transformers_layers: bool
    own_head: bool

    @property
    def commit(self) -> str | None:
        return snapshot_commit(self.config_folder)

    @cached_property
    def source(self) -> Path:
        """The Hugging Face folder. Asking downloads its weights."""
        folder = find_model(self.base)
        if self.runs and self.runs[0]["lora_rank"] and checksum(weight_files(folder)) != self.runs[0]["model_crc32"]:
            raise InputError(f"{self.checkpoints[0]} holds adapters for {self.base}, whose weights have changed since")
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
        for folder, run in zip(self.checkpoints, self.runs, strict=True):
            if run["lora_rank"]:
                add_adapters(model, lora_layout(model, is_fused(self.source)), run["lora_rank"])
            load(folder, model, None)
            merge_adapters(model)
            model.requires_grad_(trainable).train(trainable)
        return model


def find_origin(name: str, transformers_layers: bool = False) -> Origin:
    """This downloads a hub model's config and tokenizer, and no weights."""
    checkpoints: list[Path] = []
    runs: list[RunConfig] = []
    base = name
    while _is_checkpoint(Path(base)):  # the model under a checkpoint may be another run's checkpoint
        folder = Path(base)
        if folder in checkpoints:
            raise InputError(f"the checkpoint {folder} names itself as its run's model")
        run = folder.resolve().parent.parent
        stored = upgrade.read_config(run)
        if not stored:
            raise InputError(f"the checkpoint {folder} must lie in its run's folder, whose config.json names the model")
        if damage := find_damage(folder):
            raise InputError(f"the checkpoint {folder} cannot be read: {damage}")
        checkpoints.insert(0, folder)
        runs.insert(0, stored)
        # The run's export has the config and tokenizer too, but adapters need the very weights they were trained on.
        if not stored["lora_rank"] and (run / "model/model.safetensors").is_file():
            base = str(run / "model")
        else:
            base = _at_recorded_commit(locate(run, stored, stored["model"]), stored)

    config_folder = find_config(base)
    repo, _ = split_revision(name)
    full_name = str(Path(name).resolve()) if Path(name).is_dir() else f"{repo}@{snapshot_commit(config_folder)}"
    transformers_layers = transformers_layers or any(map(has_transformers_names, checkpoints))
    own_head = runs[0]["own_head"] if runs else True
    return Origin(base, config_folder, checkpoints, runs, full_name, transformers_layers, own_head)


def _is_checkpoint(folder: Path) -> bool:
    return (folder / "manifest.json").is_file() and not (folder / "config.json").exists()


def at_one_commit(name: str, stored: RunConfig) -> str:
    """A hub's model at one commit, which for a stored run is the one that it began with. A folder stays as it is."""
    if Path(name).is_dir():
        return name
    return find_origin(_at_recorded_commit(name, stored)).full_name


def _at_recorded_commit(model: str, stored: RunConfig) -> str:
    """The hub's model at the commit that the stored run had, unless `model` asks for something else."""
    if not stored or not stored["model_record"]["commit"] or Path(model).is_dir():
        return model
    repo, _ = split_revision(stored["model"])
    return f"{repo}@{stored['model_record']['commit']}" if model in (stored["model"], repo) else model


# The run that a model is from


class ModelsRun(NamedTuple):
    folder: Path
    config: RunConfig
    step: int | None  # of the model


def find_run(model: str) -> ModelsRun | None:
    """A checkpoint is of the run that holds it. An export's run.json names its run, which is a folder above it."""
    folder = Path(os.path.abspath(model))
    if _is_checkpoint(folder):
        run = folder.resolve().parent.parent
        config = upgrade.read_config(run)
        return ModelsRun(run, config, read_object(folder / "manifest.json").get("step")) if config else None
    mark = upgrade.read_mark(folder)
    if "run_id" not in mark:
        return None
    for run in (*folder.parents, *folder.resolve().parents):  # either the export or the way to it may be a link
        if read_object(run / "config.json").get("run_id") == mark["run_id"]:
            return ModelsRun(run, upgrade.read_config(run), mark["step"])
    return None


def locate(run: Path, config: RunConfig, name: str) -> str:
    """A path from the settings of the run in this folder, made usable from any folder. Other names stay as they are."""
    for folder in working_dirs(run, config):
        if (folder / name).exists():
            return str(folder / name)
    return name


def working_dirs(run: Path, config: RunConfig) -> list[Path]:
    """Where the run was started. A relative --out_dir leads there even after the whole tree has moved."""
    folders = [Path(config["working_dir"])]
    out_dir = Path(config["out_dir"]).parts
    here = run.resolve().parts
    if here[-len(out_dir) :] == out_dir:
        folders.insert(0, Path(*here[: -len(out_dir)]))
    return folders
