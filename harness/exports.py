"""A run's exports: the last step in model/, the best in best/, and under LoRA an adapter beside each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from configurator import InputError
from engine.ranks import Report
from harness.origin import Origin
from harness.runfolder import RunFolder
from model import Model
from pretrained.hub import split_revision


def require_finite(model: nn.Module, step: int) -> None:
    trained = [p.detach() for p in model.parameters() if p.requires_grad]
    if not nn.utils.get_total_norm(trained).isfinite():
        raise InputError(
            f"the weights have overflowed by step {step}, and are not saved; earlier checkpoints are kept. "
            "Go on with a lower --lr and --change_lr"
        )


@dataclass(frozen=True)
class Exporter:
    """Only rank 0 calls its methods."""

    folder: RunFolder
    model: Model
    origin: Origin
    settings: dict[str, Any]

    def keep_if_best(self, step: int, score: float) -> None:
        """Among equal scores, the earliest step stays."""
        best = self.folder.exported(self.folder.best)
        # Step 0 replaces an earlier step 0, since the settings may change until a first step is taken.
        if not best or score > best["pass@1"] or step == best["step"] == 0:
            self._write(self.folder.best, self.folder.best_adapter, {"step": step, "pass@1": score})

    def finish(self, report: Report) -> None:
        step = self.settings["max_steps"]
        self._write(self.folder.model, self.folder.adapter, {"step": step})
        if self.settings["lora_rank"] and self.origin.checkpoints:
            report(f"adapter/ needs its base: python eval.py --model={self.settings['model']} --export=FOLDER")
        best = self.folder.exported(self.folder.best) if self.settings["validation"] else None
        self.folder.finish(step, best)

    def _write(self, model_folder: Path, adapter_folder: Path, mark: dict[str, Any]) -> None:
        require_finite(self.model, mark["step"])
        # The adapter goes first. The model's mark says that the step is kept, so a kill between the two repeats both.
        if self.settings["lora_rank"]:
            self.folder.export_adapter(self.model, self._base_name(), mark, adapter_folder)
        self.folder.export(self.model, self.origin.source, model_folder, mark, self._load_exact)

    def _load_exact(self) -> Model:
        return self.origin.load(torch.device("cpu"))

    def _base_name(self) -> str | None:
        """The model that peft puts the adapter on."""
        if self.origin.checkpoints:  # peft cannot load a checkpoint, and the folder under it has other weights
            return None
        if Path(self.settings["model"]).is_dir():
            return str(self.origin.source.resolve())
        repo, _ = split_revision(self.settings["model"])
        return f"{repo}@{self.origin.commit}"
