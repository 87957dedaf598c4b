"""What surrounds each step of train.py's loop: logs, checkpoints, evaluations, and stopping. It holds no maths."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from configurator import InputError, short_errors
from engine.memory import out_of_memory_advice, room_to_sample
from engine.ranks import data_parallel
from harness import checkpoint, exports, resume
from harness.custom_rewards import RewardError
from harness.files import write_json
from harness.grading import warn_of_constants
from harness.metrics import Advisor
from harness.responses import LAST_EVAL
from harness.run import LOADING, VALIDATION, Run, seed_torch
from harness.signals import Stopped, stop_requests
from model import Model

_FIRST_STEPS = 5  # in which a constant reward is looked for, after a start or a resume
_MAX_SKIPPED = 3  # steps in a row with a non-finite gradient


class _WholeStep(NamedTuple):
    """A checkpoint's contents, set aside as a step ends.

    By the time they are saved, the next step may have changed run.state, or an interrupted sampler may have left its
    own copy of a weight in the model.
    """

    step: int
    weights: checkpoint.Weights
    state: dict[str, bytes]


class Loop:
    """Making one loads the newest checkpoint. Where its methods touch files, an OSError is the user's to fix."""

    @short_errors(OSError)
    def __init__(self, run: Run, decoder: Model, reference: Model | None, optimizer: Optimizer) -> None:
        settings = run.settings
        ranks = run.ranks
        _keep_apart(reference)
        with out_of_memory_advice(*LOADING):
            self.policy = data_parallel(decoder, ranks.size)
            if run.start.checkpoint:
                checkpoint.load(run.start.checkpoint, decoder, optimizer)
        ranks.first(lambda: resume.record_start(run.folder, run.start, run.model_crc32))
        _announce(run)

        self.run = run
        self.decoder = decoder
        self.reference = reference
        self.optimizer = optimizer
        self._saved = run.start.step  # the step of the newest checkpoint
        self._unsaved: _WholeStep | None = None  # a later step that could be saved
        self._skipped = 0  # steps in a row whose update was skipped
        rounding = 1e-3 if decoder.compute_dtype == torch.float32 else 0.1  # of a log-prob, at temperature 1
        self._advisor = Advisor(rounding / min(1, settings.temperature), settings.rcc_delta)
        bar = tqdm(initial=run.start.step, total=settings.max_steps, desc="train", unit="step", disable=ranks.rank > 0)
        self._bar = run.enter_context(bar)
        self._signals = run.enter_context(stop_requests())
        run.push(self._save_if_stopped)  # last, so that it runs while signals are still caught

    def steps(self) -> Iterator[int]:
        """Those that are left. The evaluation before them comes first, unless the log has it."""
        run = self.run
        self.evaluate(run.start.step)
        self._bar.unpause()  # its rate is that of the steps
        for step in range(run.start.step + 1, run.settings.max_steps + 1):
            seed_torch(run.settings.seed, step, run.ranks.rank)
            yield step
        self._bar.close()

    def room_to_sample(self) -> AbstractContextManager[None]:
        return room_to_sample(self.decoder, self.reference)

    @short_errors(OSError)
    def log_step(
        self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]], drawn: int, start: float, sampled_at: float
    ) -> None:
        """`drawn` counts this rank's sampled tokens. The step began at `start`, and its update at `sampled_at`."""
        run = self.run
        step = metrics["step"]
        end = time.perf_counter()
        metrics |= {"time/step": end - start, "time/sample": sampled_at - start, "time/update": end - sampled_at}
        metrics["time/tokens_per_second"] = sum(run.ranks.gather(drawn)) / (end - start)
        run.ranks.first(lambda: run.folder.log(metrics, samples))
        run.grader.state.global_step = step

        shown = {name: f"{metrics[name]:.2f}" for name in ("reward", "mixed", "cut") if name in metrics}
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update()
        is_last = step == run.settings.max_steps
        last_watched = min(run.start.step + _FIRST_STEPS, run.settings.max_steps)
        if step == last_watched:
            warn_of_constants(run.grader, run.reward_values, "of the first steps", run.ranks)
        if step >= last_watched:
            run.reward_values.clear()
        for warning in self._advisor.warnings(metrics, is_last):
            run.ranks.say(f"warning at step {step}: {warning}")
        self._skipped = self._skipped + 1 if metrics["skipped"] else 0
        if self._skipped == _MAX_SKIPPED:
            raise InputError(
                f"{_MAX_SKIPPED} steps in a row had a non-finite gradient; the last good checkpoint is kept. "
                "Start a new run with a lower --lr, or check --dual_clip and the reward's scale"
            )

    def save(self, step: int) -> None:
        """Save if that is due. After a signal to stop, save and exit."""
        run = self.run
        is_last = step == run.settings.max_steps
        state = checkpoint.freeze_state(run.state, run.ranks)
        self._unsaved = _WholeStep(step, dict(self.decoder.named_parameters()), state)
        if self._skipped and not is_last:  # its weights are suspect, and must not push a good checkpoint out
            self._unsaved = None
        every = run.settings.save_every
        if every and (is_last or step // every > self._saved // every):  # also late, after a skipped step
            self._write_checkpoint()
        self._stop_if_asked()

    @short_errors(OSError)
    def _write_checkpoint(self) -> None:
        if not self._unsaved:
            return
        run = self.run
        step, weights, state = self._unsaved
        keep = run.settings.keep_checkpoints
        checkpoint.save(run.folder.checkpoints, step, weights, self.optimizer, state, run.ranks, keep)
        self._saved = step
        self._unsaved = None

    @short_errors(OSError)
    def evaluate(self, step: int) -> None:
        """Add the scores to the step's line of the log, if they are due and not yet there."""
        run = self.run
        settings = run.settings
        sets = run.start.prompts.benchmarks
        if not sets or not settings.eval_every:
            return
        is_last = step == settings.max_steps
        is_due = settings.eval_at_start if step == 0 else is_last or step % settings.eval_every == 0
        if not is_due:
            return
        is_logged, best = run.ranks.first(lambda: (run.folder.has_scores(step), exports.best_step(run.folder)))
        lacks_best = settings.validation and not best  # as when a resume has dropped that step
        if is_logged and not lacks_best:
            return
        with self.room_to_sample():
            scores = run.score(step, self.decoder, sets, run.folder.path / LAST_EVAL)
        # Among equal scores, the earliest step stays.
        is_best = settings.validation > 0 and (not best or scores[VALIDATION] > best["pass@1"])
        if is_best and settings.save_every:
            self._write_checkpoint()  # or a resume could drop the step, after it has replaced the best one before it
        run.ranks.first(lambda: self._record_scores(scores, is_best))
        self._stop_if_asked()

    def _record_scores(self, scores: dict[str, Any], is_best: bool) -> None:
        """The log comes last, so that a kill in between repeats the evaluation."""
        run = self.run
        if is_best:
            mark = {"step": scores["step"], "pass@1": scores[VALIDATION], "scored_with": run.scored_with}
            exports.export(run.folder, self.decoder, run.start.origin, mark, is_best=True)
        run.folder.add_scores(scores)

    @short_errors(OSError)
    def export(self) -> None:
        self.run.ranks.first(self._finish)

    def _finish(self) -> None:
        run = self.run
        settings = run.settings
        exports.export(run.folder, self.decoder, run.start.origin, {"step": settings.max_steps}, is_best=False)
        if settings.lora_rank and run.start.origin.checkpoints:
            run.ranks.say(f"adapter/ needs its base: python eval.py --model={settings.model} --export=FOLDER")
        summary = {"step": settings.max_steps}
        if settings.validation and (best := exports.best_step(run.folder)):
            summary["best_step"] = best["step"]
        write_json(run.folder.path / "summary.json", summary)

    def _stop_if_asked(self) -> None:
        if any(self.run.ranks.gather(self._signals)):
            raise Stopped

    def _save_if_stopped(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        """Both errors reach all ranks, and come while the weights are those of the last whole step."""
        if not isinstance(error, Stopped | RewardError):
            return
        self._write_checkpoint()
        if self._saved:
            self.run.ranks.say(f"step {self._saved} is saved; repeat the command to resume")


def _keep_apart(reference: Model | None) -> None:
    """Under LoRA the reference shares the base's weights, so it needs its own copy of any that a fork trains."""
    for module in reference.modules() if reference else ():
        for name, p in list(module.named_parameters(recurse=False)):
            if p.requires_grad:
                setattr(module, name, nn.Parameter(p.detach().clone(), requires_grad=False))


def _announce(run: Run) -> None:
    settings = run.settings
    ranks = run.ranks
    method = settings.algo
    if settings.bicc:
        method += " + BiCC"
    if settings.rcc:
        method += " + RCC"
    ranks.say(f"{settings.model}: {method} on {len(run.problems)} problems, {ranks.size} x {ranks.device.type}")
    if run.start.checkpoint:
        ranks.say(f"resuming from {run.start.checkpoint}")
    if settings.eval_every and not run.start.prompts.benchmarks:
        ranks.say("no --eval_data was given, so nothing is evaluated")
