"""What a run will need: a rank's peak memory, the most tokens that it can sample, and the time that it will take."""

import heapq
import math
import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from bicc import OBJECTIVES, context_budget
from configurator import InputError, Settings
from engine.logprobs import MAX_LOGITS
from engine.ranks import Ranks
from engine.transformers_model import TransformersConfig
from harness.origin import Origin
from harness.run import Run
from model import Config
from pretrained.loading import compute_dtype, parameter_sizes
from rollout import USABLE, slot_bytes
from update import needs_reference

GB = 1e9
RUNTIME_BYTES = {"cpu": 0.6 * GB, "cuda": 2 * GB}  # beside our tensors: Python's, or CUDA's and NCCL's
FP32 = 4  # bytes
ADAM = 2 * FP32  # its two moments

_PREFILL_TOKENS = 1024  # of one pass over prompts
_PREFILL_COPIES = 3  # of that pass's keys and values
_LOGIT_COPIES = 3  # a logit, its log-softmax and its gradient
_USUAL_MLP_RATIO = 4  # of an MLP's width to the model's, where the layers are not ours
_SMALL_MICRO_BATCH = {"cpu": 256, "cuda": 2048}  # the least that the advice suggests
_LORA_RANK = 16  # likewise
_ASSUMED_GPU_GB = 80
_RECENT_STEPS = 20  # whose times count, since answers grow or shrink as a run goes on
_PROBE_BYTES = 2**26


class Estimate(NamedTuple):
    held: float  # GB at all times
    sampling: float  # GB at the peak
    updating: float  # GB at the peak
    answers_at_once: int  # in the sampler


@dataclass(frozen=True)
class Plan:
    """What decides a rank's memory. The fields from `dtype` on are train.py's settings."""

    config: Config | TransformersConfig
    cuda: bool
    ranks: int
    prompt_tokens: int
    reference: bool
    dtype: str
    lora_rank: int
    bicc: bool
    context_share: float
    group_size: int
    prompts_per_step: int
    max_new_tokens: int
    micro_batch_tokens: int
    activation_checkpointing: bool
    cache_gb: float | None
    memory_gb: float

    def estimate(self) -> Estimate:
        """Every answer is taken to reach max_new_tokens. `python -m bench.counts` checks this against the code."""
        sampling, answers_at_once = self._sampling_bytes()
        updating = self._held_bytes() + self._gradient_bytes() + self._pass_bytes()
        return Estimate(self._held_bytes() / GB, sampling / GB, updating / GB, answers_at_once)

    def peak_gb(self) -> float:
        estimate = self.estimate()
        return max(estimate.sampling, estimate.updating)

    def host_gb(self) -> float:
        """The RAM of all the ranks together, which is what a job on one node must ask for."""
        if not self.cuda:
            return self.ranks * self.peak_gb()
        always = RUNTIME_BYTES["cuda"]
        if self.reference or self.lora_rank:  # the reference, or LoRA's base, waits there during sampling
            sizes, _ = parameter_sizes(self.config, 0)
            always += sum(_pinned_bytes(self._itemsize * size) for size in sizes)

        # Each of these passes through the host, and never two at once.
        model = FP32 * self.parameters
        loading = self.ranks * model if self.rough else 0  # model.py's layers are read straight onto the GPU
        checkpoint = (FP32 + ADAM) * sum(self.trained_sizes)
        return (self.ranks * always + max(loading, checkpoint, model)) / GB

    @property
    def rough(self) -> bool:
        """On transformers' layers, the activations and the cache are guessed as if the model were a plain Llama."""
        return not isinstance(self.config, Config)

    def known_gb(self) -> float:
        """The weights, their gradients, Adam's state and the reference model."""
        return (self._held_bytes() - RUNTIME_BYTES[self.device] + self._gradient_bytes()) / GB

    def needed_gb(self) -> float:
        """What the device must have. No run is refused on a guess."""
        return self.known_gb() if self.rough else self.peak_gb()

    def fits(self) -> bool:
        return self.needed_gb() <= self.memory_gb

    def advice(self, half: str) -> str:
        """The first remedies that together fit, and the fewest ranks that do. `half` is the GPU's 16-bit dtype."""
        ways = []
        changes = {}
        for name, value in self._remedies(half):
            if value != getattr(self, name):
                changes[name] = value
            if replace(self, **changes).fits():
                flags = [f"--{flag}={'auto' if x is None else str(x).lower()}" for flag, x in changes.items()]
                if "lora_rank" in changes and not self.lora_rank:
                    flags.append("and ten times the --lr")
                ways.append("with " + " ".join(flags))
                break
        for ranks in (2, 4, 8, 16):
            if self.cuda and ranks > self.ranks and replace(self, ranks=ranks).fits():
                ways.append(f"on {ranks} GPUs")
                break
        if not ways:
            return "Use a smaller --model"
        verb = "might" if self.rough else "would"
        return f"It {verb} fit " + ", or ".join(ways)

    def _remedies(self, half: str) -> list[tuple[str, Any]]:
        """First the settings that leave the results alone, then LoRA, and then shorter answers."""
        return [
            ("cache_gb", None),
            ("activation_checkpointing", True),
            ("micro_batch_tokens", min(self.micro_batch_tokens, _SMALL_MICRO_BATCH[self.device])),
            ("dtype", half if self.cuda and self.dtype == "float32" else self.dtype),
            ("lora_rank", min(self.lora_rank or _LORA_RANK, _LORA_RANK)),
            *[("max_new_tokens", math.ceil(self.max_new_tokens / divisor)) for divisor in (2, 4, 8)],
        ]

    @property
    def device(self) -> str:
        return "cuda" if self.cuda else "cpu"

    @property
    def parameters(self) -> int:
        trained, frozen = parameter_sizes(self.config, 0)
        return sum(trained) + frozen

    @property
    def trained_sizes(self) -> Sequence[int]:
        """The elements of each tensor that the optimizer gets."""
        trained, _ = parameter_sizes(self.config, self.lora_rank)
        return trained

    def adam_bytes(self) -> int:
        """On the rank that holds the most."""
        return ADAM * _largest_shard(self.trained_sizes, self.ranks)

    @property
    def _itemsize(self) -> int:
        """Bytes of a number in the compute dtype."""
        return FP32 if self.dtype == "float32" else 2

    @property
    def _answers(self) -> int:
        return math.ceil(self.prompts_per_step / self.ranks) * self.group_size

    def _reference_bytes(self) -> int:
        """Under LoRA the reference is the base model, and costs nothing."""
        return self._itemsize * self.parameters if self.reference and not self.lora_rank else 0

    def _held_bytes(self) -> float:
        trained, frozen = parameter_sizes(self.config, self.lora_rank)
        weights = FP32 * sum(trained) + self._itemsize * frozen
        return RUNTIME_BYTES[self.device] + weights + self.adam_bytes() + self._reference_bytes()

    def _gradient_bytes(self) -> int:
        return FP32 * sum(self.trained_sizes)

    def _cast_bytes(self) -> int:
        """Trained weights are fp32, so computing in half precision takes a copy of them."""
        return 0 if self.lora_rank or self._itemsize == FP32 else self._itemsize * self.parameters

    def _sampling_bytes(self) -> tuple[float, int]:
        """The peak, and how many answers the KV cache holds."""
        beside_cache = self._held_bytes() + self._cast_bytes()
        if self.cuda:  # the reference waits on the host
            beside_cache -= self._reference_bytes()
        elif self.lora_rank:  # the merged blocks, which on a GPU take the place of the base's
            embedding = self.config.vocab_size * self.config.width
            beside_cache += self._itemsize * (self.parameters - embedding)

        prefill_tokens = min(max(_PREFILL_TOKENS, self.prompt_tokens), self._answers * self.prompt_tokens)
        prefill = _PREFILL_COPIES * slot_bytes(self.config, prefill_tokens, self._itemsize, False)
        if self.cuda:
            memory = self.memory_gb * GB
            free = min(USABLE * memory, memory - prefill) - beside_cache
            cache_bound = min(free, (self.cache_gb or math.inf) * GB)
        else:
            cache_bound = (self.cache_gb or 1) * GB
        cache_itemsize = FP32 if self.rough else self._itemsize
        slot = slot_bytes(self.config, self.prompt_tokens + self.max_new_tokens, cache_itemsize, self.cuda)
        answers_at_once = max(1, min(self._answers, int(cache_bound // slot)))

        afterwards = self._held_bytes()
        if self.ranks > 1:  # DDP's buckets of gradients come back when sampling ends
            afterwards += self._gradient_bytes()
        return max(beside_cache + answers_at_once * slot + prefill, afterwards), answers_at_once

    def _pass_bytes(self) -> int:
        """What the forward and backward pass of one micro-batch keep."""
        config = self.config
        prefix = self.prompt_tokens
        if self.bicc:
            prefix += context_budget(self.context_share, self.prompt_tokens, self.max_new_tokens)
        sequence = min(config.window, prefix + self.max_new_tokens)
        tokens = max(sequence, min(self.micro_batch_tokens, self._answers * sequence))  # a sequence is never split

        if self.activation_checkpointing:  # each layer's input, and one layer's activations with their gradients
            activations = tokens * (FP32 * config.width * config.layers + 2 * self._layer_bytes_per_token())
        else:
            activations = tokens * config.layers * self._layer_bytes_per_token() + self._cast_bytes()

        head = _LOGIT_COPIES * FP32 * min(tokens * config.vocab_size, MAX_LOGITS[self.device])
        if not self.lora_rank:  # one more gradient of the head's matrix, and its cast copy
            head += FP32 * config.vocab_size * config.width
            if self._itemsize != FP32:
                head += self._itemsize * config.vocab_size * config.width
        if self.rough:  # transformers' layers share no prefix
            return activations + head

        # The shared prefix's keys and values are kept in fp32 with their gradient, and once more in the compute dtype.
        prefix_numbers = 2 * config.kv_heads * config.head_dim * config.layers * min(prefix, sequence)
        return activations + head + (2 * FP32 + self._itemsize) * prefix_numbers

    def _layer_bytes_per_token(self) -> int:
        """What autograd keeps of one block."""
        config = self.config
        q_width = config.heads * config.head_dim
        kv_width = config.kv_heads * config.head_dim
        attention = 3 * q_width + 5 * kv_width  # q and the output, and k and v, which the answers copy
        if self.cuda and self.dtype != "bfloat16":  # flash attention may be missing, and then each head gets k and v
            attention += 4 * (q_width - kv_width)
        mlp_width = config.mlp_width if isinstance(config, Config) else _USUAL_MLP_RATIO * config.width
        gate_and_up = 2 * mlp_width
        norm_inputs = 2 * config.width
        if isinstance(config, Config) and config.qk_norm:
            norm_inputs += 2 * (q_width + kv_width)
        return FP32 * norm_inputs + self._itemsize * (attention + gate_and_up)


def plan_for(settings: Settings, origin: Origin, ranks: Ranks, prompt_tokens: int) -> Plan:
    """Of a GPU that is not at hand, bfloat16 and 80 GB are assumed."""
    device = ranks.device
    given = {field.name: getattr(settings, field.name) for field in fields(Plan) if field.name in vars(settings)}
    if device.type == "cuda" and not torch.cuda.is_available():
        given["dtype"] = settings.dtype.replace("auto", "bfloat16")
        given["memory_gb"] = settings.memory_gb or _ASSUMED_GPU_GB
    else:
        given["dtype"] = str(compute_dtype(device, settings.dtype)).removeprefix("torch.")
        given["memory_gb"] = settings.memory_gb or device_gb(device)
    config = origin.config()
    with suppress(InputError):  # a length that the model cannot take is reported elsewhere, and still gets an estimate
        config = origin.config(prompt_tokens + settings.max_new_tokens)  # this chooses the rope table and the window
    return Plan(config, device.type == "cuda", ranks.size, prompt_tokens, needs_reference(settings), **given)


def require_room(plan: Plan) -> None:
    if plan.fits():
        return
    lacks_bfloat16 = torch.cuda.is_available() and compute_dtype(torch.device("cuda")) == torch.float32
    raise InputError(
        f"this run needs about {plan.needed_gb():.1f} GB a rank, and has {plan.memory_gb:.1f}. "
        f"{plan.advice('float16' if lacks_bfloat16 else 'bfloat16')}. A larger --memory_gb overrules this estimate"
    )


def _pinned_bytes(size: int) -> int:
    """torch rounds a block of pinned memory up to a power of two, and keeps it."""
    return 1 << (size - 1).bit_length()


def _largest_shard(sizes: Sequence[int], ranks: int) -> int:
    """ZeroRedundancyOptimizer gives out whole tensors, largest first, each to the rank that has least so far."""
    shards = [0] * ranks
    for size in sorted(sizes, reverse=True):
        heapq.heapreplace(shards, shards[0] + size)
    return max(shards)


def device_gb(device: torch.device) -> float:
    """What one rank has. On the CPU, the ranks of a node share its memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory / GB
    node_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return node_bytes / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / GB


# Tokens and time


def evaluation_steps(settings: Settings) -> list[int]:
    """The steps after which a run with evaluation sets is scored. Step 0 stands for the untrained model."""
    if not settings.eval_every:
        return []
    first = 0 if settings.eval_at_start else settings.eval_every
    return [*range(first, settings.max_steps, settings.eval_every), settings.max_steps]


def _answers_per_evaluation(run: Run) -> int:
    return run.settings.eval_samples * sum(map(len, run.prompts.benchmarks.values()))


def most_tokens(run: Run) -> tuple[int, int]:
    """What training and evaluation sample over the whole run, if every answer reaches max_new_tokens."""
    settings = run.settings
    attempts = 1 + settings.dapo_rounds if OBJECTIVES[settings.algo].resample else 1
    in_training = settings.max_steps * attempts * settings.prompts_per_step * settings.group_size
    in_evaluation = len(evaluation_steps(settings)) * _answers_per_evaluation(run)
    return in_training * settings.max_new_tokens, in_evaluation * settings.max_new_tokens


def logged_seconds(rows: list[dict[str, Any]]) -> float:
    """The time of the steps and evaluations in these lines of metrics.jsonl. Saves are not logged."""
    return sum(row.get("time/step", 0) + row.get("time/eval", 0) for row in rows)


class Clock:
    """A run's own measured times, and what they say of the rest."""

    def __init__(self, run: Run, earlier_rows: list[dict[str, Any]], checkpoint_bytes: int, export_bytes: int) -> None:
        """`earlier_rows` are the lines that metrics.jsonl had at this start."""
        self._run = run
        self._checkpoint_bytes = checkpoint_bytes
        self._export_bytes = export_bytes
        self._earlier_seconds = logged_seconds(earlier_rows)
        self._steps: deque[dict[str, Any]] = deque(maxlen=_RECENT_STEPS)
        evaluations = [row["time/eval"] for row in earlier_rows if "time/eval" in row]
        self.evaluation_seconds = evaluations[-1] if evaluations else None  # of the newest
        self.checkpoint_seconds: float | None = None  # likewise

    def add_step(self, metrics: dict[str, Any]) -> None:
        self._steps.append(metrics)

    def seconds_left(self) -> tuple[float, float, float]:
        """For the steps, the evaluations and the saves that follow the newest step."""
        settings = self._run.settings
        step = self._steps[-1]["step"]
        per_step = median(row["time/step"] for row in self._steps)  # a first step may have compiled the model
        in_steps = (settings.max_steps - step) * per_step

        # Until an evaluation has been timed, its answers are taken to cost what those of training do.
        per_answer = fmean(row["time/sample"] for row in self._steps) / settings.prompts_per_step / settings.group_size
        per_evaluation = self.evaluation_seconds or per_answer * _answers_per_evaluation(self._run)
        in_evaluations = per_evaluation * sum(later >= step for later in evaluation_steps(settings))

        if self.checkpoint_seconds is None:
            self.checkpoint_seconds = _time_to_write(self._checkpoint_bytes, self._run.folder.path)
        saves = len(range(step - 1, settings.max_steps, settings.save_every)) if settings.save_every else 0
        in_saves = self.checkpoint_seconds * (saves + self._export_bytes / self._checkpoint_bytes)
        return in_steps, in_evaluations, in_saves

    def forecast(self) -> str:
        ranks = self._run.ranks
        steps, evaluations, saves = self.seconds_left()
        spent = self._earlier_seconds + time.monotonic() - self._run.started_at
        whole = spent + steps + evaluations + saves
        gpu_hours = f", or {ranks.size * whole / 3600:.3g} GPU-hours" if ranks.device.type == "cuda" else ""
        return (
            f"at this speed the whole run takes {duration(whole)}{gpu_hours}: {duration(spent)} so far, then "
            f"{duration(steps)} of steps, {duration(evaluations)} of evaluations and {duration(saves)} of saving"
        )


def _time_to_write(size: int, folder: Path) -> float:
    """Until a checkpoint has been timed, a smaller file in the same folder stands in for it."""
    probe = os.urandom(min(size, _PROBE_BYTES))
    start = time.perf_counter()
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:  # a full disk is for the save to report
        file.write(probe)
        file.flush()
        os.fsync(file.fileno())
    return (time.perf_counter() - start) * size / len(probe)


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"
