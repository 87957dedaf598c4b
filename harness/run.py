"""A run as train.py sees it: its ranks, problems, grader, state and models. harness/start.py makes one."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from configurator import Settings
from engine.chat import Chat, Problem
from engine.lora import add_adapters
from engine.memory import out_of_memory_advice
from engine.ranks import Ranks, sharded_optimizer
from harness.code import Code
from harness.evaluation import under_eval_names
from harness.files import value_checksum
from harness.grading import Grader, Values, decode_answers
from harness.origin import Origin
from harness.prompts import Prompts
from harness.runfolder import RunFolder
from harness.sets import Sets
from harness.settings import RunConfig
from model import Model
from pretrained.decoder import is_fused, lora_layout
from rollout import Group, Sampling, sampling_from

LOADING = "loading the model", "use a smaller --model, or more ranks"


@dataclass
class Run:
    settings: Settings  # train.py's globals, as they are now
    ranks: Ranks
    folder: RunFolder
    stored: RunConfig  # config.json as this start found it, or nothing for a new run
    config: RunConfig  # config.json as this start writes it, with the settings of the command
    code: Code
    grader: Grader
    sets: Sets
    origin: Origin
    prompts: Prompts
    step: int  # the last one that was done before this start
    checkpoint: Path | None  # of that step
    state: dict[str, Any] = field(default_factory=dict)  # what a fork keeps from step to step
    reward_values: list[Values] = field(default_factory=list)  # of this rank's answers, until the loop has seen them
    started_at: float = field(default_factory=time.monotonic)

    @property
    def finished(self) -> bool:
        """A run with work left either begins at step 0, or goes on from a checkpoint."""
        return self.step > 0 and not self.checkpoint

    @property
    def chat(self) -> Chat:
        return self.prompts.chat

    @property
    def problems(self) -> list[Problem]:
        return self.prompts.problems

    @property
    def sampling(self) -> Sampling:
        return sampling_from(self.chat, self.settings, top_p=1.0)

    @property
    def eval_settings(self) -> Settings:
        """Evaluations keep the command's settings, whatever the loop changes, so that all their scores compare."""
        return Settings(**{**self.config, **under_eval_names(self.config)})

    @property
    def eval_sampling(self) -> Sampling:
        return sampling_from(self.chat, self.eval_settings, self.eval_settings.top_p)

    def load_models(self, with_reference: bool) -> tuple[Model, Model | None]:
        """The model to train and, if asked for, a frozen copy of it."""
        lora_rank = self.settings.lora_rank
        decoder = self.load(self.origin, trainable=not lora_rank)
        reference = self.load(self.origin, trainable=False) if with_reference and not lora_rank else None
        self.seed_torch()
        if lora_rank:
            without_adapters = add_adapters(decoder, lora_layout(decoder, is_fused(self.origin.source)), lora_rank)
            if with_reference:
                reference = without_adapters
        decoder.activation_checkpointing = self.settings.activation_checkpointing
        return decoder, reference

    def load(self, origin: Origin, trainable: bool) -> Model:
        with out_of_memory_advice(*LOADING):
            return origin.load(self.ranks.device, self.prompts.length, trainable, self.settings.dtype)

    def optimizer(self, kind: type[Optimizer], parameters: Iterable[Any], **options: Any) -> Optimizer:
        """kind(parameters, **options), with its state sharded over the ranks."""
        groups = Optimizer(parameters, defaults={}).param_groups  # one form for all that an optimizer takes
        for group in groups:
            for p in group["params"]:
                if p.requires_grad:  # under LoRA, a fork may train a base weight, whose half precision loses updates
                    p.data = p.data.float()
        return sharded_optimizer(kind, groups, self.ranks.size, **options)

    def grade(self, groups: list[Group]) -> None:
        decode_answers(self.chat, groups)
        self.reward_values += self.grader.grade(groups)

    def seed_torch(self, *key: int) -> None:
        """Our draws need no global seed, but a fork's new weights and dropout should repeat, and resume, too."""
        torch.manual_seed(value_checksum((self.settings.seed, *key)))


def keep_apart(reference: Model | None) -> None:
    """Under LoRA the reference shares the base's weights, so it needs its own copy of any that a fork trains."""
    for module in reference.modules() if reference else ():
        for name, p in list(module.named_parameters(recurse=False)):
            if p.requires_grad:
                setattr(module, name, nn.Parameter(p.detach().clone(), requires_grad=False))
