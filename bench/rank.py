"""One rank of a run, with random weights and made-up answers of chosen lengths: what counts.py and gpu.py measure."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

import rollout
import update
from configurator import Settings
from engine.chat import Problem, Prompt
from engine.lora import add_adapters
from engine.memory import room_to_sample
from engine.ranks import Ranks
from harness.estimate import Plan
from model import Config, Decoder
from pretrained.decoder import lora_layout
from pretrained.loading import compile_blocks
from rollout import Answer, Group, Slots
from train import settings_from

_PROMPTS = (250, 180, 320, 215, 285, 240, 200, 310)  # tokens, about as DAPO's


def answer_lengths(count: int, limit: int) -> list[int]:
    """Three quarters of the limit on average, and a third of them truncated."""
    rng = random.Random(0)
    return [min(limit, 1 + int(limit * rng.uniform(0.2, 1.4))) for _ in range(count)]


@contextmanager
def ending_at(lengths: list[int]) -> Iterator[set[int]]:
    """The sampler ends its answers at these lengths. Yields the slots that it has used."""
    admit = Slots.admit
    remaining = iter(lengths)
    used = set()

    def admit_with_length(slots: Slots, slot: int, prompt: list[int], *rest: Any) -> None:
        admit(slots, slot, prompt, *rest)
        slots.limit[slot] = len(prompt) - 1 + next(remaining)
        used.add(slot)

    with patch.object(Slots, "admit", admit_with_length):
        yield used


def _random_model(config: Config, device: torch.device, matrices: torch.dtype) -> Decoder:
    with torch.device("meta"):
        model = Decoder(config)
    state = {}
    for name, p in model.named_parameters():
        if p.dim() == 2:
            state[name] = torch.empty(p.shape, dtype=matrices, device=device).normal_(std=0.02)
        else:
            state[name] = torch.ones(p.shape, device=device)
    model.load_state_dict(state, assign=True)
    model.compute_dtype = torch.bfloat16
    model.rope_freqs = model.rope_freqs.to(device)
    return model


class Rank:
    """It holds what one of `ranks` would under these presets and flags: DDP's buckets, and a share of Adam's state."""

    def __init__(self, config: Config, flags: str, ranks: int, device: torch.device) -> None:
        s = self._settings = settings_from(flags.split())
        self._ranks = ranks
        self.answers = s.prompts_per_step // ranks * s.group_size
        self.model = model = _random_model(config, device, torch.bfloat16 if s.lora_rank else torch.float32)
        if s.lora_rank:
            self._reference = add_adapters(model, lora_layout(model, fused=False), s.lora_rank)
        else:
            self._reference = _random_model(config, device, torch.bfloat16).requires_grad_(False)
        model.activation_checkpointing = s.activation_checkpointing
        if s.compile:
            compile_blocks(model, self._reference)
        trained = [p for p in model.parameters() if p.requires_grad]
        self._adam = torch.zeros(2 * sum(p.numel() for p in trained) // ranks, device=device)
        if ranks > 1:
            for p in trained:
                p.grad = torch.zeros_like(p)
        rng = random.Random(0)
        count = self.answers // s.group_size
        self.prompts = [rng.choices(range(200), k=_PROMPTS[i % len(_PROMPTS)]) for i in range(count)]

    def plan(self, gb: float) -> Plan:
        settings = vars(self._settings) | {"dtype": "bfloat16", "memory_gb": gb}
        given: dict[str, Any] = {field.name: settings[field.name] for field in fields(Plan) if field.name in settings}
        return Plan(self.model.config, True, self._ranks, max(_PROMPTS), True, **given)

    def sample(self, lengths: list[int], graphs: bool = True) -> int:
        """Answers of these lengths, in a cache made for the limit. Returns how many were sampled at once."""
        s = self._settings
        sampling = rollout.Sampling(s.max_new_tokens, (), cache_gb=s.cache_gb, fixed_shapes=graphs)
        keys = [(i,) for i in range(len(self.prompts))]
        with ending_at(lengths) as slots, room_to_sample(self.model, self._reference):
            groups = rollout.sample(self.model, self.prompts, keys, s.group_size, sampling)
        assert [len(answer.tokens) for group in groups for answer in group] == lengths
        return len(slots)

    def needed_positions(self, lengths: list[int]) -> int:
        """How many positions of the cache these answers' tokens attend to."""
        size = self._settings.group_size
        return sum(n * len(self.prompts[i // size]) + n * (n - 1) // 2 for i, n in enumerate(lengths))

    def update(self, length: int) -> None:
        """Update on one group, with answers of this length. One wrong answer gives both sides a full context."""
        settings = Settings(**vars(self._settings) | {"extra_loss": None})
        rng = random.Random(0)
        ids = self.prompts[0]
        answers = [Answer(ids, right=i > 0, reward=float(i > 0)) for i in range(settings.group_size)]
        for answer in answers:
            answer.add(rng.choices(range(200), k=length), torch.full([length], -12.0), torch.zeros(length))
        group = Group(Prompt(Problem("", ""), ids, 1, False), answers)
        chat: Any = SimpleNamespace(words_only=list, encode=lambda text: [0] * (len(text) // 4))
        groups = update.prepare([group], settings, chat, self.model, self._reference)
        update.set_advantages(groups, settings, self.model, Ranks())
        update.backward(self.model, groups, settings, update.count(groups, Ranks()), moved=False)
        self.model.zero_grad(set_to_none=self._ranks == 1)
