"""train.py's settings: those that it refuses, and those that may change on a resume or in the loop."""

import ast
import shlex
from contextlib import suppress
from functools import cache, partial
from typing import Any

import configurator
from bicc import OBJECTIVES
from configurator import InputError, Settings
from engine.ranks import Report
from harness.code import ROOT
from harness.plots import require_extra

MAX_EVAL_SAMPLES = 65_536
_MAX_ANSWERS = 2**20  # in one step

MARK = "run.json"  # in an exported model: whose it is, and of which step
DESCRIPTION = "model's config or tokenizer_crc32"  # an entry of config.json

RunConfig = dict[str, Any]  # a run's config.json: its settings, and its records

# These change only speed or memory, and the results by rounding at most.
SPEED_ONLY = (
    "device",
    "dtype",
    "transformers_layers",
    "micro_batch_tokens",
    "activation_checkpointing",
    "cache_gb",
    "cuda_graphs",
    "compile",
    "kernels",
    "memory_gb",
    "dry_run",
    "timeout_minutes",
)
# These decide what is written, and when and where.
LOGGING = (
    "out_dir",
    "eval_every",
    "eval_at_start",
    "save_every",
    "keep_checkpoints",
    "sample_groups",
    "variance_every",
    "tensorboard",
    "wandb_project",
)
# What these name or build is compared by its checksum, so their own spelling may change.
BY_CONTENT = ("model", "data", "eval_data")
NO_EFFECT = (*SPEED_ONLY, *LOGGING, *BY_CONTENT, "max_steps", "change_lr", "change_code")

# These may change on a resume, the schedule only with --change_lr. The change is recorded.
EVALUATION = (
    "eval_data_crc32",
    "eval_limit",
    "eval_samples",
    "eval_temperature",
    "eval_top_p",
    "verified",
    "scored_by",
)
SCHEDULE = ("lr", "warmup_steps", "decay_steps")

# The start has built something from these, or evaluations rest on them, so a fork's loop cannot change them.
READ_ONCE = (
    *("model", "lora_rank", "weight_decay", "out_dir", "tensorboard", "wandb_project", "reward", "scored_by"),
    *("data", "eval_data", "validation", "train_on_test", "verified", "eval_limit", "max_prompt_tokens"),
    *("question_column", "answer_column", "question_template", "raw_prompts", "instruction", "system_prompt"),
    *("stop", "keep_stop", "thinking", "strict", "eval_samples", "eval_temperature", "eval_top_p"),
    *("device", "dtype", "transformers_layers", "activation_checkpointing", "compile", "kernels", "timeout_minutes"),
)


def check_settings(settings: Settings) -> None:
    require = partial(configurator.require, settings)
    require("model data out_dir", lambda x: x.strip(), "given")
    least = OBJECTIVES[settings.algo].min_group_size
    require("group_size", lambda x: x >= least, f"{least} or more, the min_group_size of {settings.algo} in bicc.py")
    require("temperature", lambda x: x > 0, "above 0, or all answers of a group would be the same")
    for names in (
        "prompts_per_step max_new_tokens max_prompt_tokens max_steps minibatches updates_per_rollout",
        "eval_samples keep_checkpoints micro_batch_tokens cache_gb memory_gb timeout_minutes",
    ):
        require(names, lambda x: x > 0, "above 0")
    for names in (
        "lr warmup_steps decay_steps weight_decay grad_clip seed kl_coef dapo_rounds clip_high lora_rank",
        "validation eval_every eval_limit eval_temperature save_every sample_groups variance_every",
    ):
        require(names, lambda x: x >= 0, "0 or more")
    require("context_share clip_low", lambda x: 0 <= x < 1, "at least 0 and below 1")
    require("eval_top_p", lambda x: 0 < x <= 1, "above 0 and at most 1")
    require("dual_clip", lambda x: x == 0 or x > 1, "above 1, or 0 for none")

    require("group_size updates_per_rollout dapo_rounds", lambda x: x <= 1024, "at most 1,024")
    require("eval_samples", lambda x: x <= MAX_EVAL_SAMPLES, f"at most {MAX_EVAL_SAMPLES:,}")
    most_prompts = _MAX_ANSWERS // settings.group_size
    require("prompts_per_step", lambda x: x <= most_prompts, "small enough for a million answers a step")

    if settings.validation and not settings.eval_every:
        raise InputError("--eval_every must be above 0, for --validation to find the best step")
    if settings.minibatches > settings.prompts_per_step:
        raise InputError(
            f"--minibatches={settings.minibatches} needs as many --prompts_per_step, since groups stay whole"
        )
    if settings.rcc_delta == "conditioned" and not settings.bicc:
        raise InputError("--rcc_delta=conditioned needs the context of --bicc=true")
    if settings.unrelated_context and not settings.bicc:
        raise InputError("--unrelated_context needs --bicc=true")
    if settings.variance_every and not (settings.rcc and settings.prompts_per_step > 1):
        raise InputError("--variance_every needs --rcc=true, and --prompts_per_step of 2 or more")
    if settings.variance_every and settings.rcc_against == "old":
        raise InputError("--variance_every measures before a rollout's first update, so it needs --rcc_against=ref")

    if settings.tensorboard:
        require_extra("tensorboard.summary", "--tensorboard")
    if settings.wandb_project:
        require_extra("wandb.sdk", "--wandb_project")


def check_method(settings: Settings, ranks: int, report: Report) -> None:
    """Refuse a method that this many ranks cannot run, and warn of one that does nothing."""
    if settings.unrelated_context and settings.prompts_per_step < 2 * ranks:
        raise InputError("--unrelated_context needs a --prompts_per_step that gives each rank 2 or more")
    one_update = settings.minibatches == 1 and settings.updates_per_rollout == 1
    against_old = settings.rcc and settings.rcc_against == "old"
    if one_update and against_old and settings.rcc_delta != "conditioned":
        report("warning: with one update a rollout, π_θ is π_old, so RCC corrects nothing; see --minibatches")


@cache
def train_defaults() -> dict[str, Any]:
    """The settings of train.py whose default is a literal. The file is parsed, since a run sets its globals."""
    defaults = {}
    for name, node in configurator.flag_nodes(ast.parse((ROOT / "train.py").read_bytes())).items():
        with suppress(ValueError):
            defaults[name] = ast.literal_eval(node.value or ast.Constant(None))
    return defaults


def as_flag(name: str, value: Any) -> str:
    text = "auto" if value is None else str(value)
    return f"--{name}={text.lower() if isinstance(value, bool) else shlex.quote(text)}"
