"""What surrounds each step of train.py's loop: logs, checkpoints, evaluations, and stopping. It holds no maths."""

import pickle
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.optim import Optimizer
from tqdm import tqdm

from configurator import InputError, short_errors
from engine.chat import Prompt
from engine.memory import room_to_sample
from engine.ranks import RankFailed
from harness import checkpoint, evaluation, exports
from harness.diagnosis import Advisor, harmful_step
from harness.estimate import Clock, duration, evaluation_steps
from harness.files import value_checksum, write_json
from harness.grading import warn_of_constants
from harness.metrics import StepReport
from harness.origin import find_origin
from harness.responses import FIRST_EVAL, LAST_EVAL, Record, Responses, by_problem, write_responses
from harness.run import Run
from harness.settings import DESCRIPTION, EVALUATION, READ_ONCE
from harness.signals import Stopped, interruptible, stop_requests
from model import Model

_VALIDATION = "eval/validation/pass@1"  # the score that chooses the best step
_FIRST_STEPS = 5  # after a start or a resume, in which the rewards and run.state are checked
_TIMED_STEPS = 3  # after which the run says how long it will take
_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}{postfix}]"  # tqdm's own estimate knows no evaluations or saves
_MAX_SKIPPED = 3  # steps in a row with a non-finite gradient


class _WholeStep(NamedTuple):
    """A checkpoint's contents, set aside as a step ends.

    By the time they are saved, the next step may have changed run.state, or an interrupted sampler may have left its
    own copy of a weight in the model.
    """

    step: int
    weights: checkpoint.Weights
    state: bytes  # run.state, pickled, which is far quicker than a checkpoint's form. It never leaves the process.


class Loop(ExitStack):
    """Where its methods touch files, an OSError is the user's to fix."""

    def __init__(
        self,
        run: Run,
        policy: nn.Module,
        decoder: Model,
        reference: Model | None,
        optimizer: Optimizer,
        rows: list[dict[str, Any]],
    ) -> None:
        """`rows` are the lines of metrics.jsonl so far."""
        super().__init__()
        self.run = run
        self.policy = policy  # the decoder, inside DDP on several ranks
        self.decoder = decoder
        self.reference = reference
        self.optimizer = optimizer
        self._step = run.step  # the last one that has begun
        self._saved = run.step  # the step of the newest checkpoint
        self._unsaved: _WholeStep | None = None  # a later step that could be saved
        self._skipped = 0  # steps in a row whose update was skipped
        self._is_stepping = False  # inside optimizer.step()
        self._rows = rows
        self._as_started = vars(run.settings)
        rounding = 1e-3 if decoder.compute_dtype == torch.float32 else 0.1  # of a log-prob, at temperature 1
        self._advisor = Advisor(rounding / min(1, run.settings.temperature), run.settings, rows)
        trained = sum(p.numel() for p in decoder.parameters() if p.requires_grad)
        self._clock = Clock(run, rows, 12 * trained, export_bytes=4 * sum(p.numel() for p in decoder.parameters()))

    def __enter__(self) -> Self:
        run = self.run
        is_hidden = run.ranks.rank > 0
        bar = tqdm(initial=run.step, total=run.settings.max_steps, desc="train", bar_format=_BAR, disable=is_hidden)
        self._bar = self.enter_context(bar)
        self._signals = self.enter_context(stop_requests())
        self.enter_context(self.optimizer.register_step_pre_hook(self._before_update))
        self.enter_context(self.optimizer.register_step_post_hook(self._after_update))
        self.push(self._save_after_failure)  # last, so that it runs while signals are still caught
        return self

    def steps(self) -> Iterator[int]:
        """Those that are left. The evaluation before them comes first, unless the log has it."""
        run = self.run
        self.evaluate(run.step)
        while self._step < run.settings.max_steps:
            self._step += 1
            run.seed_torch(self._step, run.ranks.rank)
            yield self._step
        self._bar.close()

    def _check_settings(self) -> None:
        """A fork's loop may change a setting. Where that cannot take effect, it must not pass in silence."""
        settings = self.run.settings
        for name in READ_ONCE:
            if getattr(settings, name) != self._as_started[name]:
                raise InputError(f"{name} was changed in the loop, but a run reads it only as it starts")
        window = self.decoder.config.window
        if self.run.prompts.longest + settings.max_new_tokens > window:
            raise InputError(f"max_new_tokens was raised in the loop past this run's window of {window} tokens")

    @contextmanager
    def room_to_sample(self) -> Iterator[None]:
        """Sampling and grading change no weight, so a signal to stop ends them at once, even in a tool that hangs."""
        self._check_settings()
        with room_to_sample(self.decoder, self.reference), interruptible():
            yield

    @short_errors(OSError)
    def log_step(
        self,
        metrics: dict[str, Any],
        samples: Iterable[dict[str, Any]],
        report: StepReport,
        start: float,
        sampled_at: float,
    ) -> None:
        """The step began at `start`, and its update at `sampled_at`."""
        run = self.run
        step = metrics["step"]
        end = time.perf_counter()
        metrics |= {"time/step": end - start, "time/sample": sampled_at - start, "time/update": end - sampled_at}
        metrics["time/tokens_per_second"] = report.sampled_tokens(run.ranks) / (end - start)
        groups = report.group_counts(run.ranks)
        run.ranks.first(lambda: run.folder.log(metrics, samples, groups))
        self._rows.append(metrics)
        run.grader.state.global_step = step

        run.ranks.first(lambda: self._show_progress(metrics))
        is_last = step == run.settings.max_steps
        last_watched = min(run.step + _FIRST_STEPS, run.settings.max_steps)
        if step == last_watched:
            warn_of_constants(run.grader, run.reward_values, "of the first steps", run.ranks)
        if step >= last_watched:
            run.reward_values.clear()
        for warning in self._advisor.warnings(is_last):
            run.ranks.say(f"warning at step {step}: {warning}")
        self._skipped = self._skipped + 1 if metrics["skipped"] else 0
        if self._skipped == _MAX_SKIPPED:
            raise InputError(
                f"{_MAX_SKIPPED} steps in a row had a non-finite gradient; the last good checkpoint is kept. "
                "Start a new run with a lower --lr, or check --dual_clip and the reward's scale"
            )

    def _show_progress(self, metrics: dict[str, Any]) -> None:
        self._clock.add_step(metrics)
        shown = [f"{name}={metrics[name]:.2f}" for name in ("reward", "mixed", "cut") if name in metrics]
        left = f"{duration(sum(self._clock.seconds_left()))} left"
        self._bar.set_postfix_str(", ".join([left, *shown]), refresh=False)
        self._bar.update()
        if metrics["step"] == self.run.step + _TIMED_STEPS:
            self.run.ranks.say(self._clock.forecast())

    def save(self, step: int) -> None:
        """Save if that is due. After a signal to stop, save and exit."""
        run = self.run
        is_last = step == run.settings.max_steps
        if step <= run.step + _FIRST_STEPS:  # a state that no checkpoint can hold should not wait for the first one
            checkpoint.freeze_state(run.state, run.ranks)
        whole = _WholeStep(step, dict(self.decoder.named_parameters()), pickle.dumps(run.state))
        run.ranks.meet()  # a step is whole on all ranks, or on none
        self._unsaved = whole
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
        start = time.perf_counter()
        step, weights, pickled = self._unsaved
        self._unsaved = None  # a write that fails is not tried again
        state = checkpoint.freeze_state(pickle.loads(pickled), run.ranks)
        harmful = harmful_step(self._rows)
        spare_before = harmful["step"] if harmful else 0
        keep = run.settings.keep_checkpoints
        checkpoint.save(run.folder.checkpoints, step, weights, self.optimizer, state, run.ranks, keep, spare_before)
        self._saved = step
        self._clock.checkpoint_seconds = time.perf_counter() - start

    @short_errors(OSError)
    def evaluate(self, step: int) -> None:
        """Add the scores to the step's line of the log, if they are due and not yet there."""
        run = self.run
        settings = run.settings
        sets = run.prompts.benchmarks
        if not sets or step not in evaluation_steps(settings):
            return
        scored, best = run.ranks.first(lambda: (run.folder.scored_steps(), exports.best_step(run.folder)))
        lacks_best = settings.validation and not best  # as when a resume has dropped that step
        if step in scored and not lacks_best:
            return
        start = time.perf_counter()
        with self.room_to_sample():
            scores, responses = _score(run, step, self.decoder, sets)
        scores["time/eval"] = self._clock.evaluation_seconds = time.perf_counter() - start
        if not self._rows or self._rows[-1]["step"] != step:
            self._rows.append({})
        self._rows[-1] |= scores

        # Among equal scores, the earliest step stays.
        is_best = settings.validation > 0 and (not best or scores[_VALIDATION] > best["pass@1"])
        if is_best and settings.save_every:
            self._write_checkpoint()  # or a resume could drop the step, after it has replaced the best one before it
        run.ranks.first(lambda: self._record_scores(scores, responses, min(scored, default=step) == step, is_best))
        self._stop_if_asked()

    def _record_scores(self, scores: dict[str, Any], responses: Responses, is_first: bool, is_best: bool) -> None:
        """The log comes last, so that a kill in between repeats the evaluation."""
        run = self.run
        if is_first:
            write_responses(run.folder.path / FIRST_EVAL, responses)
        write_responses(run.folder.path / LAST_EVAL, responses)
        if is_best:
            mark = {"step": scores["step"], "pass@1": scores[_VALIDATION], "scored_with": _scored_with(run)}
            exports.export(run.folder, self.decoder, run.origin, mark, is_best=True)
        run.folder.add_scores(scores, {name: _counts(records) for name, records in responses.items()})

    @short_errors(OSError)
    def export(self) -> None:
        self.run.ranks.first(self._finish)

    def _finish(self) -> None:
        run = self.run
        settings = run.settings
        exports.export(run.folder, self.decoder, run.origin, {"step": self._step}, is_best=False)
        if settings.lora_rank and run.origin.checkpoints:
            run.ranks.say(f"adapter/ needs its base: python eval.py --model={settings.model} --export=FOLDER")
        summary = {"step": self._step}
        if settings.validation and (best := exports.best_step(run.folder)):
            summary["best_step"] = best["step"]
        write_json(run.folder.path / "summary.json", summary)

    def _stop_if_asked(self) -> None:
        if any(self.run.ranks.gather(self._signals)):
            raise Stopped

    # Whatever fails, the last whole step is saved. The weights are that step's until the optimizer next changes them.

    def _before_update(self, *_: Any) -> None:
        self.run.ranks.meet()  # no rank may change its weights after another has failed
        self._unsaved = None
        self._is_stepping = True

    def _after_update(self, *_: Any) -> None:
        self._is_stepping = False

    def _save_after_failure(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        ranks = self.run.ranks
        if error is None or isinstance(error, KeyboardInterrupt):  # a second Ctrl-C stops at once
            return
        if not self._is_stepping:  # or else the other ranks are waiting in the optimizer, where nothing can reach them
            if not isinstance(error, RankFailed):
                ranks.tell_of(error)
            self._write_checkpoint()
        if self._saved < self._step - 1:
            ranks.say(f"steps {self._saved + 1} to {self._step - 1} could not be saved, and will be repeated")
        if self._saved:
            ranks.say(f"step {self._saved} is saved; repeat the command to resume")
        if isinstance(error, RankFailed) and self._signals:
            raise Stopped


# Evaluations


def _score(run: Run, step: int, model: Model, sets: dict[str, list[Prompt]]) -> tuple[dict[str, Any], Responses]:
    """The scores of these sets, as entries of metrics.jsonl, and the graded answers."""
    settings = run.eval_settings
    about = {"model": run.settings.out_dir, "step": step, "code": run.config["scoring_code"]}
    about["text_completions"] = run.grader.text_completions
    graded = {}
    row: dict[str, Any] = {"step": step}
    for name, prompts in sets.items():
        records = evaluation.sample_set(model, run.chat, name, prompts, run.eval_sampling, settings, run.ranks)
        evaluation.grade_set(name, records, run.grader, settings, run.ranks)
        graded[name] = [record | about for record in records]
        scores = evaluation.summarise(records)
        figures = f"pass@1 {scores['pass@1']:.1%}, answers cut {scores['cut']:.1%} (graded by {scores['grader']})"
        for part, its_scores in evaluation.scores_apart(records).items():
            scores[part] = its_scores["pass@1"]
            figures += f"; {its_scores['pass@1']:.1%} on the {its_scores['problems']} {part.replace('_', ' ')}"
        row |= {f"eval/{name}/{key}": value for key, value in scores.items()}
        run.ranks.say(f"step {step}, {name}: {figures}")
    return row, graded


def _counts(records: list[Record]) -> dict[str, Any]:
    problems = by_problem(records)
    right = [sum(record["correct"] for record in problem) for problem in problems]
    return {"samples": len(problems[0]), "id": [problem[0]["id"] for problem in problems], "right": right}


def _scored_with(run: Run) -> int:
    """A checksum of all that a score depends on, but for the weights."""
    return value_checksum([run.config[name] for name in (*EVALUATION, DESCRIPTION, "scoring_code")])


def review_best(run: Run) -> None:
    """Later steps must beat a score that was taken as theirs are, of a step that is still part of the run."""
    best = run.ranks.first(lambda: exports.best_step(run.folder))
    if not best:
        return
    if best["step"] > run.step or not run.checkpoint:
        score = None
    elif best.get("scored_with") != _scored_with(run):
        run.ranks.say(f"scoring {run.folder.best} again, since the evaluation or the code has changed")
        model = run.load(find_origin(str(run.folder.best), run.origin.transformers_layers), trainable=False)
        with stop_requests() as signals:
            scores, _ = _score(run, best["step"], model, {"validation": run.prompts.benchmarks["validation"]})
            if any(run.ranks.gather(signals)):
                raise Stopped
        score = scores[_VALIDATION]
    else:
        return
    run.ranks.first(lambda: exports.set_best_score(run.folder, score, _scored_with(run)))
