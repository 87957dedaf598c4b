"""All that surrounds train.py's loop: checks, loading, resuming, logs, evaluations and saving. It holds no maths."""

import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from configurator import InputError, Settings, short_errors
from engine.lora import add_adapters
from engine.memory import out_of_memory_advice, room_to_sample, tune_allocator
from engine.ranks import data_parallel, joined, sharded_optimizer
from harness import checkpoint, evaluation, resume
from harness.custom_rewards import RewardError
from harness.dry_run import require_room
from harness.evaluation import graded_by
from harness.exports import Exporter, require_finite
from harness.grading import ConstantRewards, decode_answers
from harness.metrics import Advisor
from harness.origin import Origin
from harness.resume import model_to_load
from harness.runfolder import RunFolder
from harness.sets import load_sets, make_prompts
from harness.settings import EVALUATION, check_method, check_settings
from harness.signals import outlive_readers, stop_requests
from model import Model
from pretrained.decoder import is_fused, lora_layout
from rollout import Group, sampling_from

_MAX_SKIPPED = 3  # steps in a row with a non-finite gradient
_LOADING = "loading the model", "use a smaller --model, or more ranks"

_Row = dict[str, Any]  # a line of metrics.jsonl


class Run(ExitStack):
    """One run of train.py. Where its methods touch files, an OSError is the user's to fix."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.state: dict[str, Any] = {}
        check_settings(settings)
        tune_allocator(settings["device"])
        outlive_readers()
        self.ranks = self.enter_context(joined(settings["timeout_minutes"], settings["device"]))
        self._folder = self.enter_context(RunFolder(Path(settings["out_dir"])))
        self._done = 0  # the last whole step
        self._last_saved = 0
        self._skipped = 0  # steps in a row whose update was skipped
        self._signals: list[int] = []

    # Before the first step

    @short_errors(OSError)
    def prepare(self, task: dict[str, Any]) -> bool:
        """All but the weights, with the cheap checks first. Returns whether there is anything left to train."""
        settings = self.settings
        ranks = self.ranks
        folder = self._folder
        if task:
            ranks.say("the built-in task sets " + " ".join(f"--{name}={value}" for name, value in task.items()))
        check_method(settings, ranks.size, ranks.say)

        # 1. The reward, the data and the run's folder.
        ranks.first(folder.read)
        stored = ranks.first(folder.trained_settings)
        sets = load_sets(settings, ranks.say, stored)
        self.grader = sets.grader
        ranks.first(folder.claim)
        if not all(ranks.gather(folder.path.is_dir())):
            raise InputError(f"--out_dir={folder.path} must be on a file system that all nodes share")
        ranks.first(lambda: resume.check_same_settings(folder, settings, self.grader))

        # 2. The prompts, which need only the model's config and tokenizer.
        model = ranks.first(lambda: model_to_load(settings["model"], stored))
        self._origin = origin = Origin(model, settings["transformers_layers"])
        if origin.checkpoints:
            ranks.say(
                f"note: a resume will need {settings['model']}, which its run may prune; eval.py --export makes a copy"
            )
        self._prompts = make_prompts(sets, origin, settings, ranks.say)
        self.chat = self._prompts.chat
        self.problems = self._prompts.problems
        self.sampling = sampling_from(self.chat, settings, top_p=1.0)
        self._records, self._reread = ranks.first(
            lambda: resume.check_same_inputs(folder, sets, self._prompts, origin, ranks.say)
        )
        if ranks.first(folder.finished_at) != settings["max_steps"]:
            ranks.each(lambda: require_room(settings, origin, ranks, self._prompts.longest))

        # 3. The weights' files, which may have to be downloaded, and the step to start from.
        ranks.each(lambda: origin.source)
        self._records |= ranks.first(lambda: resume.check_same_weights(folder, origin.files()))
        if ranks.first(lambda: resume.is_finished(folder, settings)):
            ranks.say(f"{folder.path} holds this run, finished; {resume.GO_ON}")
            return False
        ranks.first(lambda: resume.check_exports(folder, settings))
        self._done, self._resume_from = ranks.first(lambda: resume.find_start(folder, settings["max_steps"], ranks.say))
        self._last_saved = self._done
        self.state = checkpoint.load_state(self._resume_from, ranks.device)
        if self._resume_from and not ranks.first(lambda: folder.stored("own_head", True)):
            origin.own_head = False  # the checkpoint has no head of its own to load
        self._records["own_head"] = origin.own_head
        return True

    def load_models(self, with_reference: bool) -> tuple[Model, Model | None]:
        """The model to train and, if asked for, a frozen copy of it."""
        with out_of_memory_advice(*_LOADING):
            self._decoder, self._reference = load_models(
                self._origin, self.settings, self.ranks.device, self._prompts.length, with_reference
            )
        return self._decoder, self._reference

    def optimizer(self, kind: type[Optimizer], parameters: Iterable[Any], **options: Any) -> Optimizer:
        """kind(parameters, **options), with its state sharded over the ranks."""
        prepare_weights(self._decoder, self._reference)
        return sharded_optimizer(kind, parameters, self.ranks.size, **options)

    def begin(self, decoder: Model, optimizer: Optimizer) -> nn.Module:
        """Resume if there is a checkpoint, and evaluate if that is due. Returns the module for passes with gradient."""
        settings = self.settings
        ranks = self.ranks
        self._decoder = decoder
        self._optimizer = optimizer
        self._exporter = Exporter(self._folder, decoder, self._origin, settings)
        with out_of_memory_advice(*_LOADING):
            policy = data_parallel(decoder, ranks.size)
            if self._resume_from:
                checkpoint.load(self._resume_from, decoder, optimizer)
        with short_errors(OSError):
            config = settings | self._records
            ranks.first(lambda: resume.record_start(self._folder, config, self._reread, self._done, ranks.say))
        self.grader.state.global_step = self._done
        self.grader.state.max_steps = settings["max_steps"]
        self._announce()
        self.evaluate(self._done)

        rounding = 1e-3 if decoder.compute_dtype == torch.float32 else 0.1  # of a log-prob, at temperature 1
        self._advisor = Advisor(rounding / min(1, settings["temperature"]), settings["rcc_delta"])
        self._constant_rewards = ConstantRewards(self.grader, ranks)
        bar = tqdm(initial=self._done, total=settings["max_steps"], desc="train", unit="step", disable=ranks.rank > 0)
        self._bar = self.enter_context(bar)
        self._signals = self.enter_context(stop_requests(then=self.grader.interrupt))
        self.push(self._save_if_the_reward_failed)  # last, so that it runs while signals are still caught
        return policy

    def _announce(self) -> None:
        settings = self.settings
        ranks = self.ranks
        method = settings["algo"]
        if settings["bicc"]:
            method += " + BiCC"
        if settings["rcc"]:
            method += " + RCC"
        ranks.say(f"{settings['model']}: {method} on {len(self.problems)} problems, {ranks.size} x {ranks.device.type}")
        if self._resume_from:
            ranks.say(f"resuming from {self._resume_from}")
        if settings["eval_every"] and not self._prompts.benchmarks:
            ranks.say("no --eval_data was given, so nothing is evaluated")

    # In each step

    def steps(self) -> Iterator[int]:
        for step in range(self._done + 1, self.settings["max_steps"] + 1):
            seed_torch(self.settings["seed"], step, self.ranks.rank)
            yield step
        self._bar.close()

    def room_to_sample(self) -> AbstractContextManager[None]:
        return room_to_sample(self._decoder, self._reference)

    def grade(self, groups: list[Group]) -> None:
        """A failure on one rank reaches all, so that they can save together."""
        decode_answers(self.chat, groups)
        self.ranks.each(lambda: self._constant_rewards.add(self.grader.grade(groups)), RewardError)

    @short_errors(OSError)
    def log_step(
        self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]], drawn: int, start: float, sampled_at: float
    ) -> None:
        """`drawn` counts this rank's sampled tokens. The step began at `start`, and its update at `sampled_at`."""
        step = metrics["step"]
        end = time.perf_counter()
        metrics |= {"time/step": end - start, "time/sample": sampled_at - start, "time/update": end - sampled_at}
        metrics["time/tokens_per_second"] = sum(self.ranks.gather(drawn)) / (end - start)
        self.ranks.first(lambda: self._folder.log(metrics, samples))
        self._done = step
        self.grader.state.global_step = step

        shown = {name: f"{metrics[name]:.2f}" for name in ("reward", "mixed", "cut") if name in metrics}
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()
        is_last = step == self.settings["max_steps"]
        self._constant_rewards.after_step(is_last)
        for warning in self._advisor.warnings(metrics, is_last):
            self.ranks.say(f"warning at step {step}: {warning}")
        self._skipped = self._skipped + 1 if metrics["skipped"] else 0
        if self._skipped == _MAX_SKIPPED:
            raise InputError(
                f"{_MAX_SKIPPED} steps in a row had a non-finite gradient; the last good checkpoint is kept. "
                "Start a new run with a lower --lr, or check --dual_clip and the reward's scale"
            )

    def save(self, step: int) -> None:
        """Save if that is due. After a signal to stop, save and exit."""
        self._frozen_state = checkpoint.freeze_state(self.state, self.ranks)  # the next step may fail after changing it
        every = self.settings["save_every"]
        is_last = step == self.settings["max_steps"]
        stop = self._stop_signal()
        is_due = every > 0 and (is_last or step % every == 0)
        # The weights of a step with a non-finite gradient are suspect, and must not push a good checkpoint out.
        if (is_due or stop) and (is_last or not self._skipped):
            self._save_checkpoint(step)
        if stop:
            self.ranks.say(f"stopped after step {step}; repeat the command to resume")
            raise SystemExit(128 + stop)

    def evaluate(self, step: int) -> None:
        """Add the scores to the step's line of the log, if they are due and not yet there."""
        settings = self.settings
        ranks = self.ranks
        if not self._prompts.benchmarks or not evaluation.is_due(settings, step):
            return
        if ranks.first(lambda: self._folder.has_scores(step)):
            return
        with self.room_to_sample():
            scores = evaluation.score_sets(
                step, self._decoder, self._prompts, self.grader, self.sampling, settings, ranks
            )
        with short_errors(OSError):
            if settings["validation"]:  # before the scores are logged, so that a kill between the two repeats both
                ranks.first(lambda: self._exporter.keep_if_best(step, scores["eval/validation/pass@1"]))
            ranks.first(lambda: self._folder.add_scores(scores))

    @short_errors(OSError)
    def _save_checkpoint(self, step: int) -> None:
        require_finite(self._decoder, step)
        keep = self.settings["keep_checkpoints"]
        root = self._folder.checkpoints
        checkpoint.save(root, step, self._decoder, self._optimizer, self._frozen_state, self.ranks, keep)
        self._last_saved = step

    def _stop_signal(self) -> int:
        """The number of a signal that any rank has received, or 0."""
        return max(self.ranks.gather(max(self._signals, default=0)))

    # At the end

    def _save_if_the_reward_failed(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Rewards come before a step's updates, so the weights are still those of the last whole step."""
        if not isinstance(error, RewardError):
            return
        if self._done > self._last_saved:
            self._save_checkpoint(self._done)
        if self._done:
            self.ranks.say(f"step {self._done} is saved; repeat the command to resume")
        if stop := self._stop_signal():
            self.ranks.say(str(error))
            raise SystemExit(128 + stop)

    @short_errors(OSError)
    def export(self) -> None:
        self.ranks.first(lambda: self._exporter.finish(self.ranks.say))

    def summarise(self) -> None:
        self.ranks.say(self.ranks.first(lambda: summary(self._folder, self.settings)))


def seed_torch(*key: int) -> None:
    """Our draws need no global seed, but a fork's new weights and dropout should repeat, and resume, too."""
    torch.manual_seed(zlib.crc32(repr(key).encode()))


def load_models(
    origin: Origin, settings: dict[str, Any], device: torch.device, length: int, with_reference: bool
) -> tuple[Model, Model | None]:
    lora_rank = settings["lora_rank"]
    decoder = origin.load(device, length, trainable=not lora_rank, dtype=settings["dtype"])
    reference = None
    if with_reference and not lora_rank:
        reference = origin.load(device, length, trainable=False, dtype=settings["dtype"])
    seed_torch(settings["seed"])
    if lora_rank:
        without_adapters = add_adapters(decoder, lora_layout(decoder, is_fused(origin.source)), lora_rank)
        if with_reference:
            reference = without_adapters
    decoder.activation_checkpointing = settings["activation_checkpointing"]
    return decoder, reference


def prepare_weights(decoder: Model, reference: Model | None) -> None:
    """Under LoRA, a fork may train base weights too. Those need fp32, and the reference needs its own copy of them."""
    if reference is not None:
        for module in reference.modules():
            for name, p in list(module.named_parameters(recurse=False)):
                if p.requires_grad:
                    setattr(module, name, nn.Parameter(p.detach().clone(), requires_grad=False))
    for p in decoder.parameters():
        if p.requires_grad:
            p.data = p.data.float()  # half precision would round its updates away


def summary(folder: RunFolder, settings: dict[str, Any]) -> str:
    rows = folder.metrics()
    minutes = sum(row.get("time/step", 0) for row in rows) / 60
    lines = [f"trained {settings['max_steps']} steps, which took {minutes:.1f} minutes"]
    if rows:
        lines += _score_lines(folder, rows, settings)
    if settings["validation"]:
        lines += _best_lines(folder, rows)
    if folder.model.exists():
        lines.append(f"model: {folder.model}")
    else:
        lines.append(f"model: {folder.model} is gone, with no checkpoint to export it from")
    if settings["lora_rank"] and folder.adapter.exists():
        lines.append(f"adapter, for peft: {folder.adapter}")
    lines.append(f"logs: {folder.path / 'metrics.jsonl'}, samples.jsonl")
    return "\n".join(lines)


def _score_lines(folder: RunFolder, rows: list[_Row], settings: dict[str, Any]) -> list[str]:
    """Each set's last scores, beside the first ones that were taken in the same way."""
    changes = [change["after_step"] for change in folder.stored("changes", []) if change["setting"] in EVALUATION]
    last_change = max(changes, default=-1)
    last = rows[-1]
    lines = []
    for key in last:
        if not (key.startswith("eval/") and key.endswith("/pass@1")):
            continue
        name = key.removeprefix("eval/").removesuffix("/pass@1")
        earlier = [row for row in rows[:-1] if key in row and row["step"] > last_change]
        shown = [*earlier[:1], last]
        title = name
        if earlier and earlier[0]["step"] > 0:
            title += f" (since step {earlier[0]['step']})"
        lines.append(
            f"{title}: pass@1 {_change(shown, key)}, answers cut {_change(shown, f'eval/{name}/cut')}, "
            f"right when finished {_change(shown, f'eval/{name}/right_if_finished')}{graded_by(settings, name)}"
        )
    return lines


def _change(rows: list[_Row], key: str) -> str:
    return " -> ".join("none finished" if row[key] is None else f"{row[key]:.1%}" for row in rows)


def _best_lines(folder: RunFolder, rows: list[_Row]) -> list[str]:
    best = folder.exported(folder.best)
    if not best:
        return []
    lines = [f"best on validation: step {best['step']}, with pass@1 {best['pass@1']:.1%}, in {folder.best}"]
    if folder.exported(folder.best_adapter).get("step") == best["step"]:
        lines.append(f"its adapter, for peft: {folder.best_adapter}")
    if any(row.get("eval/validation/pass@1", 0) > best["pass@1"] for row in rows):
        lines.append("the logs hold a higher score, whose model is gone")
    return lines
