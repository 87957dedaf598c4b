"""What a run prints at its end."""

import re
from typing import Any

from configurator import Settings
from harness import exports
from harness.runfolder import RunFolder
from harness.settings import SCHEDULE

_Row = dict[str, Any]  # a line of metrics.jsonl


def summary(folder: RunFolder, settings: Settings) -> str:
    rows = folder.metrics()
    minutes = sum(row.get("time/step", 0) for row in rows) / 60
    lines = [f"trained {folder.finished_at()} steps, which took {minutes:.1f} minutes"]

    # A set's last scores stand beside the first that were taken in the same way.
    changes = [change for change in folder.config["changes"] if change["setting"] not in SCHEDULE]
    since = max((change["after_step"] for change in changes), default=-1)
    last = rows[-1] if rows else {}
    for key in last:
        if found := re.fullmatch("eval/([^/]+)/pass@1", key):
            first = next((row for row in rows if row["step"] > since and key in row), last)
            lines.append(_score_line(found[1], [last] if first is last else [first, last]))

    if settings.validation and (best := exports.best_step(folder)):
        score = f"pass@1 {best['pass@1']:.1%}{_graded_by(last, 'validation')}"
        lines.append(f"best on validation: step {best['step']}, with {score}, in {folder.best}")
        if settings.lora_rank and folder.best_adapter.exists():
            lines.append(f"its adapter, for peft: {folder.best_adapter}")
    gone = "" if folder.model.exists() else " is gone, with no checkpoint to export it from"
    lines.append(f"model: {folder.model}{gone}")
    if settings.lora_rank and folder.adapter.exists():
        lines.append(f"adapter, for peft: {folder.adapter}")
    lines.append(f"logs: {folder.path / 'metrics.jsonl'}, samples.jsonl")
    return "\n".join(lines)


def _score_line(name: str, rows: list[_Row]) -> str:
    title = f"{name} (since step {rows[0]['step']})" if len(rows) > 1 and rows[0]["step"] else name

    def change(metric: str) -> str:
        values = [row[f"eval/{name}/{metric}"] for row in rows]
        return " -> ".join("none finished" if value is None else f"{value:.1%}" for value in values)

    line = (
        f"{title}: pass@1 {change('pass@1')}, answers cut {change('cut')}, "
        f"right when finished {change('right_if_finished')}{_graded_by(rows[-1], name)}"
    )
    if all(f"eval/{name}/not_trained_on" in row for row in rows):
        line += f"; on the problems that it does not train on, pass@1 {change('not_trained_on')}"
    return line


def _graded_by(row: _Row, name: str) -> str:
    grader = row.get(f"eval/{name}/grader")
    return f" (graded by {grader})" if grader else ""
