"""What a run will cost: the most tokens that it can sample, and the time that it will take."""

import os
import tempfile
import time
from collections import deque
from pathlib import Path
from statistics import fmean
from typing import Any

from bicc import OBJECTIVES
from configurator import Settings
from harness.run import Run

_RECENT_STEPS = 20  # whose times count, since answers grow or shrink as a run goes on
_PROBE_BYTES = 2**26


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


class Clock:
    """A run's own measured times, and what they say of the rest."""

    def __init__(self, run: Run, earlier_rows: list[dict[str, Any]], checkpoint_bytes: int, export_bytes: int) -> None:
        """`earlier_rows` are the lines that metrics.jsonl had at this start."""
        self._run = run
        self._checkpoint_bytes = checkpoint_bytes
        self._export_bytes = export_bytes
        self._earlier_seconds = sum(row.get("time/step", 0) + row.get("time/eval", 0) for row in earlier_rows)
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
        in_steps = (settings.max_steps - step) * fmean(row["time/step"] for row in self._steps)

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
    with tempfile.TemporaryFile(dir=folder) as file:
        start = time.perf_counter()
        file.write(probe)
        file.flush()
        os.fsync(file.fileno())
        return (time.perf_counter() - start) * size / len(probe)


def duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"
