"""A model, its task, and a cheap view of its gradients: what gradient.py and baselines.py measure with."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import rollout
import update
from configurator import InputError, Settings
from data.problems import pick
from engine.chat import Chat, Problem, Prompt
from engine.kernels import attach_kernels
from engine.lora import adapted_layers, add_adapters
from engine.passes import micro_batches
from engine.ranks import Ranks, use_gpu
from harness.files import checksum, write_json
from harness.grading import Grader, decode_answers, load_grader
from harness.origin import Origin, find_origin
from harness.prompts import training_problems
from harness.sets import fingerprint, load_set
from harness.settings import NO_EFFECT
from model import Model
from pretrained.decoder import lora_layout
from rollout import Answer, Group, sampling_from

_RANK = 8  # of the first random projection
WIDTH = 2**15  # of the second
_PILOT = 16  # answers that decide whether a problem is kept. They are used for nothing else.


def claim(folder: Path, settings: dict[str, Any]) -> None:
    """The folder must be new, or hold this very measurement."""
    path = folder / "measurement.json"
    others = [file for file in folder.glob("*") if file != path]
    stored = json.loads(path.read_bytes()) if path.is_file() else {}
    if (others or path.exists()) and "problems' text" not in stored:
        raise InputError(f"{folder} holds other files; choose another --out_dir")
    if others and (changed := [name for name, value in settings.items() if stored.get(name, value) != value]):
        raise InputError(f"{folder} was measured with another {', '.join(changed)}; choose another --out_dir")
    folder.mkdir(parents=True, exist_ok=True)
    write_json(path, settings)


class Projection:
    """The gradient on all matrices of the blocks, as a short vector. Inner products are kept, on average.

    An adapter with B = 0 changes nothing, and its gradient on B is the matrix's gradient times a random Aᵀ. Those
    numbers are then folded, with random signs, into `WIDTH` sums.
    """

    def __init__(self, model: Model) -> None:
        add_adapters(model, lora_layout(model, fused=True), _RANK)
        rng = torch.Generator().manual_seed(0)
        layers = adapted_layers(model.eval()).values()
        for layer in layers:
            layer.A.requires_grad_(False).copy_(torch.randn(layer.A.shape, generator=rng))
            layer.scale = _RANK**-0.5
        self._weights = [layer.B for layer in layers]
        size = sum(B.numel() for B in self._weights)
        self._signs = (2 * torch.randint(2, [size], generator=rng) - 1).to(model.device)

    def __call__(self, value: Tensor) -> Tensor:
        """The gradient of a number. Its graph stays, so that one forward pass serves many."""
        parts = torch.autograd.grad(value, self._weights, retain_graph=True)
        flat = torch.cat([part.flatten() for part in parts]) * self._signs
        return F.pad(flat, (0, -len(flat) % WIDTH)).view(-1, WIDTH).sum(0).cpu()


@dataclass(frozen=True)
class Task:
    """The problems, sampling and rewards of a training run, without the run."""

    settings: Settings
    device: torch.device
    grader: Grader
    origin: Origin
    chat: Chat
    problems: list[Problem]  # those whose prompts fit
    data_crc32: int

    def grpo(self, **changes: Any) -> Settings:
        """The run's settings for the plain objective, with these changes."""
        plain = {"bicc": False, "rcc": False, "rcc_delta": "zero", "kl_coef": 0.0, "unrelated_context": False}
        return Settings(**vars(self.settings) | plain | changes, extra_loss=None)

    def records(self, graded: Group, model: Model, reference: Model | None = None) -> list[Answer]:
        """One group's records, with GRPO's advantages."""
        groups = update.prepare([graded], self.grpo(), self.chat, model, reference)
        update.set_advantages(groups, self.grpo(), model, Ranks())
        return groups[0]

    def passes(
        self, model: Model, prompts: list[list[int]], answers: list[Answer]
    ) -> Iterator[list[tuple[Answer, Tensor]]]:
        """Each micro-batch's answers, with their log-probs after these prompts, which have a gradient."""
        tokens = [answer.tokens for answer in answers]
        for rows in micro_batches(range(len(answers)), prompts, tokens, self.settings.micro_batch_tokens):
            padded = model([prompts[i] for i in rows], [tokens[i] for i in rows], self.settings.temperature)
            yield [(answers[i], logp[: len(tokens[i])]) for i, logp in zip(rows, padded, strict=True)]

    def described(self) -> dict[str, Any]:
        """What a stored measurement must share with this task."""
        fixed = {name: value for name, value in vars(self.settings).items() if name not in NO_EFFECT or name == "dtype"}
        fixed["model"] = checksum(self.origin.files())
        return fixed | {"problems' text": self.data_crc32, "reward's code": checksum(self.grader.files)}

    def load(self, name: str) -> Model:
        s = self.settings
        length = max(self.chat.prompt_length(problem) for problem in self.problems) + s.max_new_tokens
        model = find_origin(name).load(self.device, length, trainable=False, dtype=s.dtype)
        model.activation_checkpointing = s.activation_checkpointing
        attach_kernels(model if s.kernels and self.device.type == "cpu" else None)
        return model

    def draw(self, model: Model, prompts: list[Prompt], keys: list[tuple[int, ...]], size: int) -> list[Group]:
        sampling = sampling_from(self.chat, self.settings, top_p=1.0)
        seeded = [(self.settings.seed, *key) for key in keys]
        groups = rollout.respond(model, self.chat, prompts, seeded, size, sampling)
        decode_answers(self.chat, groups)
        self.grader.grade(groups)
        return groups

    def prompt(self, index: int) -> Prompt:
        """In an order that follows from the seed."""
        return self.chat.prompt(self.problems[pick(len(self.problems), (self.settings.seed,), index)])

    def open_problems(self, model: Model, count: int) -> Iterator[int]:
        """The indices of the first problems that have two right and two wrong answers among a pilot's."""
        found = 0
        most = min(len(self.problems), 20 * count)
        for first in range(0, most, 8):
            indices = range(first, min(first + 8, most))
            pilots = self.draw(model, [self.prompt(i) for i in indices], [(i,) for i in indices], _PILOT)
            for index, pilot in zip(indices, pilots, strict=True):
                if 2 <= sum(answer.right for answer in pilot.rewarded) <= len(pilot.rewarded) - 2:
                    yield index
                    found += 1
                    if found == count:
                        return
        raise InputError(
            f"only {found} of {most} problems get both right and wrong answers; lower --problems, or use other --data"
        )


def load_task(settings: Settings) -> Task:
    """This imports the reward, and downloads the data and the model."""
    device = torch.device("cuda" if use_gpu(settings.device) else "cpu")
    grader = load_grader(settings)
    problems = load_set(settings.data, "train", settings, print)
    data_crc32 = fingerprint(problems, with_rows=bool(settings.reward))
    origin = find_origin(settings.model)
    chat = Chat(origin.source, settings.thinking, settings.stop, settings.keep_stop, settings.raw_prompts)
    problems = training_problems(problems, chat, settings.max_prompt_tokens, print)
    return Task(settings, device, grader, origin, chat, problems, data_crc32)
