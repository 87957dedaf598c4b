"""Views of a run while it trains: curves.png, TensorBoard, and Weights & Biases. The JSON logs remain the record."""

import importlib.util
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from configurator import InputError
from engine.ranks import Ranks
from harness.files import atomic, read_log
from harness.plots import PANELS, draw_curves, drawn_by_us

_DRAWING_SHARE = 0.02  # of a run's time, at most
_FIRST_DRAWING_SECONDS = 1.0  # assumed until a drawing has been timed
_SHORTEST_FENCE = 3  # of a code block in Markdown
_WANDB_COLUMNS = ["step", "prompt", "gold", "text", "reward", "right", "advantage", "delta", "log_w", "length"]

_Row = dict[str, Any]  # a line of metrics.jsonl or of samples.jsonl


class Trackers(AbstractContextManager["Trackers"]):
    """Made on rank 0 from the run's config.json, once the logs have been cut back to the steps before `first_step`."""

    def __init__(self, folder: Path, config: dict[str, Any], first_step: int) -> None:
        self._folder = folder
        self._next_drawing = time.monotonic() + _FIRST_DRAWING_SECONDS / _DRAWING_SHARE
        self._views = set()  # those that are on, and have not failed
        if os.environ.get("BICC_RCC_CURVES") != "0" and importlib.util.find_spec("matplotlib"):
            self._views.add("curves.png")
        if config["tensorboard"]:
            self._views.add("TensorBoard")
            self._update("TensorBoard", lambda: self._open_board(first_step))
        if config["wandb_project"]:
            self._views.add("wandb")
            self._wandb = _start_wandb(folder, config)

    def log(self, metrics: _Row, samples: Sequence[_Row] = ()) -> None:
        """Call this after metrics.jsonl has received a step's metrics, or an evaluation's scores."""
        self._update("TensorBoard", lambda: self._board.log(metrics, samples))
        self._update("wandb", lambda: self._wandb.log(_numbers(metrics) | _wandb_table(samples)))
        start = time.monotonic()
        if start >= self._next_drawing:
            self._update("curves.png", self._draw)
            end = time.monotonic()
            self._next_drawing = end + (end - start) / _DRAWING_SHARE

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._update("wandb", lambda: self._wandb.finish(exit_code=0 if error is None else 1))
        self._update("curves.png", self._draw)

    def _update(self, view: str, action: Callable[[], object]) -> None:
        """No view is worth stopping a run for, so one that fails is dropped."""
        if view not in self._views:
            return
        try:
            action()
        except Exception as error:
            print(f"warning: {view} gets no more steps, and the run goes on: {error!r}", flush=True)
            self._views.remove(view)

    def _open_board(self, first_step: int) -> None:
        self._board = _Board(self._folder, first_step)

    def _draw(self) -> None:
        picture = self._folder / "curves.png"
        if picture.exists() and not drawn_by_us(picture):
            raise FileExistsError(f"{picture} is not ours")
        if rows := read_log(self._folder / "metrics.jsonl"):
            with atomic(picture) as partial:
                draw_curves(rows, partial)


def progress_bar(name: str, answers: int, ranks: Ranks) -> tqdm:
    """That of an evaluation."""
    hidden = None if ranks.rank == 0 else True  # with None, tqdm draws only on a terminal
    return tqdm(total=answers, desc=name, unit="answer", leave=False, disable=hidden)


def _numbers(metrics: _Row) -> dict[str, float]:
    """What a chart can show: no text, such as a grader's name, and nothing that is not finite."""
    return {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}


# TensorBoard


class _Board:
    """One file of events. SummaryWriter would write it from a thread, whose errors cannot be caught."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from torch.utils.tensorboard.summary import custom_scalars

        is_new = not any(folder.glob("tensorboard/events.*"))
        self._file = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._write(first_step, file_version="brain.Event:2")
        # This hides what an earlier start logged after its last checkpoint, since those steps are repeated.
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))
        # The panels of curves.png on one page, since the usual pages give almost every metric a section of its own.
        charts = {title: ["Multiline", [f"^({pattern})$"]] for title, pattern in PANELS.items()}
        self._write(0, summary=custom_scalars({"Overview": charts}))
        if is_new:  # the run may have begun without --tensorboard
            for metrics in read_log(folder / "metrics.jsonl"):
                self.log(metrics, [])

    def log(self, metrics: _Row, samples: Sequence[_Row]) -> None:
        from torch.utils.tensorboard.summary import Summary, text

        values = [Summary.Value(tag=name, simple_value=x) for name, x in _numbers(metrics).items() if name != "step"]
        for index, group in enumerate(samples):
            values += text(f"samples/group{index}", _group_markdown(group)).value
        self._write(metrics["step"], summary=Summary(value=values))

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._file.parent.mkdir(exist_ok=True)
        with self._file.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _group_markdown(group: _Row) -> str:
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


# Weights & Biases


def _start_wandb(folder: Path, config: dict[str, Any]) -> Any:
    import wandb

    project = config["wandb_project"]
    try:
        run = wandb.init(
            project=project, name=folder.name, id=config["run_id"], resume="allow", dir=folder, config=config
        )
    except wandb.Error as error:
        raise InputError(f"--wandb_project: {error}") from None
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as a resume does
    return run


def _wandb_table(samples: Sequence[_Row]) -> dict[str, Any]:
    import wandb

    answers = [group | answer for group in samples for answer in group["answers"]]
    table = [[answer.get(name) for name in _WANDB_COLUMNS] for answer in answers]
    return {"samples": wandb.Table(columns=_WANDB_COLUMNS, data=table)} if table else {}
