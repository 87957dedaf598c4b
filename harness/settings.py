"""train.py's settings: those that it refuses, those that shape a run's results, and those that a run has stored."""

import ast
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import configurator
from configurator import InputError, Settings
from engine.ranks import Report
from harness.code import ROOT
from harness.files import read_object
from harness.plots import require_extra
from pretrained.hub import split_revision

MAX_EVAL_SAMPLES = 65_536
_MAX_ANSWERS = 2**20  # in one step

MARK = "run.json"  # in an exported model: whose it is, and of which step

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
BY_CONTENT = ("model", "data", "eval_data", "question_template", "raw_prompts", "train_on_test")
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


def check_settings(settings: Settings) -> None:
    require = partial(configurator.require, settings)
    require("model data out_dir", lambda x: x.strip(), "given")
    require("group_size", lambda x: x >= 2, "2 or more, since answers are compared within a group")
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


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A run that is older than a setting ran as that setting's default does."""
    # A run that does not say otherwise followed the config's tie_word_embeddings, whatever the weights held.
    return train_defaults() | {"own_head": False} | stored


def run_settings(path: Path) -> dict[str, Any]:
    """The stored settings if this is a run's folder, or else nothing."""
    stored = read_object(path / "config.json")
    if "run_id" in stored and type(stored.get("format")) is int:
        return with_defaults(stored)
    return {}


def locate(run: Path, name: str) -> str:
    """A path from the settings of the run in this folder, made usable from any folder. Other names stay as they are."""
    stored = run_settings(run)
    started_in = []
    if "working_dir" in stored:
        started_in.append(Path(stored["working_dir"]))
    # A relative out_dir shows where the run started too, even after the whole tree has moved.
    out_dir = Path(stored["out_dir"]).parts
    here = run.resolve().parts
    if here[-len(out_dir) :] == out_dir:
        started_in.append(Path(*here[: -len(out_dir)]))
    for folder in started_in:
        if (folder / name).exists():
            return str(folder / name)
    return name


def at_recorded_commit(model: str, stored: dict[str, Any]) -> str:
    """The hub's model at the commit that the stored run had, unless `model` asks for something else."""
    commit = stored.get("model_record", {}).get("commit")
    if not commit or Path(model).is_dir():
        return model
    repo, _ = split_revision(stored["model"])
    return f"{repo}@{commit}" if model in (stored["model"], repo) else model
