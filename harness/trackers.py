"""Views of a run while it trains: curves.png, TensorBoard, and Weights & Biases. The JSON logs remain the record."""

import importlib.util
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from configurator import InputError
from harness.files import atomic
from harness.plots import PANELS, draw_curves, drawn_by_us

_DRAWING_SHARE = 0.02  # of a run's time, at most
_FIRST_DRAWING_SECONDS = 1.0  # assumed until a drawing has been timed

_SHORTEST_FENCE = 3

_COLUMNS = ["step", "prompt", "gold", "text", "reward", "right", "advantage", "delta", "log_w", "length"]


def _installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None  # a folder of that name imports too, as an empty package


def require_tensorboard() -> None:
    if not _installed("tensorboard"):
        raise InputError("--tensorboard needs a package that is missing: pip install tensorboard")


class Monitor(ExitStack):
    """Made on rank 0, once the logs have been cut back to the steps before `first_step`."""

    def __init__(
        self, folder: Path, first_step: int, read_metrics: Callable[[], list[dict[str, Any]]], tensorboard: bool
    ) -> None:
        super().__init__()
        self._picture = folder / "curves.png"
        self._read_metrics = read_metrics
        self._drawing = os.environ.get("BICC_RCC_CURVES") != "0" and _installed("matplotlib")
        self._postpone_drawing(_FIRST_DRAWING_SECONDS)
        self.callback(self._draw)

        self._board = None
        if tensorboard:
            self._board = Board(folder / "tensorboard", first_step, read_metrics())
            self.callback(self._board.close)

    def log(self, metrics: dict[str, Any], samples: Sequence[dict[str, Any]] = ()) -> None:
        """Call this after metrics.jsonl has received a step's metrics, or an evaluation's scores."""
        if self._board:
            self._board.log(metrics, samples)
        if time.monotonic() >= self._next_drawing:
            start = time.monotonic()
            self._draw()
            self._postpone_drawing(time.monotonic() - start)

    def _postpone_drawing(self, seconds_spent: float) -> None:
        self._next_drawing = time.monotonic() + seconds_spent / _DRAWING_SHARE

    def _draw(self) -> None:
        if not self._drawing:
            return
        try:
            if self._picture.exists() and not drawn_by_us(self._picture):
                raise FileExistsError("a file that is not ours has that name")
            if rows := self._read_metrics():
                with atomic(self._picture) as partial:
                    draw_curves(rows, partial)
        except Exception as error:  # no picture is worth stopping a run for
            print(f"warning: {self._picture} will not be drawn: {error}", flush=True)
            self._drawing = False


class Board:
    def __init__(self, folder: Path, first_step: int, earlier_metrics: Sequence[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter  # an extra

        is_new = not any(folder.glob("events.*"))
        # purge_step hides what an earlier start logged after its last checkpoint, since those steps are repeated.
        self._writer = SummaryWriter(str(folder), purge_step=first_step)
        self._add_overview()
        if is_new:  # the run may have begun without --tensorboard
            for metrics in earlier_metrics:
                self._add_scalars(metrics)

    def log(self, metrics: dict[str, Any], samples: Sequence[dict[str, Any]]) -> None:
        self._add_scalars(metrics)
        for index, group in enumerate(samples):
            self._writer.add_text(f"samples/group{index}", group_markdown(group), metrics["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add_overview(self) -> None:
        """The panels of curves.png on one page, since the usual pages give almost every metric a section of its own."""
        charts = {title: ["Multiline", [f"^({pattern})$"]] for title, pattern in PANELS.items()}
        self._writer.add_custom_scalars({"Overview": charts})

    def _add_scalars(self, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if name != "step" and value is not None and math.isfinite(value):
                self._writer.add_scalar(name, value, metrics["step"])


def group_markdown(group: dict[str, Any]) -> str:
    """One line of samples.jsonl, for TensorBoard's text page."""
    paragraphs = ["**Prompt**", _verbatim(group["prompt"]), "**Gold**", _verbatim(str(group["gold"]))]
    for number, answer in enumerate(group["answers"], start=1):
        if answer["reward"] is None:
            facts = ["no reward"]
        else:
            facts = ["right" if answer["right"] else "wrong"]
            facts += [f"{name} {answer[name]:.3g}" for name in ("reward", "advantage") if answer[name] is not None]
        facts.append(f"{answer['length']} tokens")
        if not answer["finished"]:
            facts.append("truncated")
        paragraphs.append(f"**Answer {number}**: {', '.join(facts)}")
        paragraphs.append(_verbatim(answer["text"]))
    return "\n\n".join(paragraphs)


def _verbatim(text: str) -> str:
    """A code block, in which neither Markdown nor HTML is rendered. Its fence is longer than any in the text."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest + 1)
    return f"{fence}\n{text}\n{fence}"


class WandbLog:
    def __init__(self, folder: Path, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        project = settings["wandb_project"]
        try:
            self._run = wandb.init(
                project=project, name=folder.name, id=run_id, resume="allow", dir=folder, config=settings
            )
        except wandb.Error as error:
            raise InputError(f"--wandb_project: {error}") from None
        self._run.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as a resume does

    def log(self, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        import wandb

        table = []
        for group in samples:
            for answer in group["answers"]:
                row = group | answer
                table.append([row.get(name) for name in _COLUMNS])
        if table:
            metrics = metrics | {"samples": wandb.Table(columns=_COLUMNS, data=table)}
        self._run.log(metrics)

    def __enter__(self) -> "WandbLog":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._run.finish(exit_code=_exit_code(error))


def _exit_code(error: BaseException | None) -> int:
    """The code with which this error ends Python."""
    if error is None:
        return 0
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 1


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder named wandb/ imports too, as an empty package
        raise InputError("--wandb_project needs a package that is missing: pip install wandb")
