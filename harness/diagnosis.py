"""What a run says of its own health: warnings as it goes, and a summary at its end. Both read only its logs."""

import math
import re
from collections import Counter, deque
from statistics import fmean
from typing import Any

from configurator import Settings
from harness import checkpoint, exports
from harness.estimate import logged_seconds
from harness.files import read_log
from harness.responses import FIRST_EVAL
from harness.runfolder import GROUPS, RunFolder
from harness.settings import SCHEDULE
from rollout import MORE_ROOM

_MAX_DRIFT = 1.0  # in nats, however high the entropy
_HEALTHY_SHARE = 0.05  # of the bound on drift. The learning rate that is suggested aims at this.
_ROUNDING_DRIFT = 0.002  # in half precision, a step of any size can show this much
_WINDOW = 5  # steps, over which a figure is averaged before anything is said of it

_Row = dict[str, Any]  # a line of metrics.jsonl


# Steps that move too far


def _bound(row: _Row) -> float:
    """The drift above which a step has moved the policy too far. docs/training.md says how this was chosen."""
    return min(row.get("entropy") or _MAX_DRIFT, _MAX_DRIFT)


def _drift(row: _Row) -> float:
    return (row.get("drift") or 0) - _ROUNDING_DRIFT


def _rate_to_try(row: _Row) -> str:
    """Drift grows with the square of the learning rate."""
    return f"--lr={row['lr'] * math.sqrt(_HEALTHY_SHARE * _bound(row) / _drift(row)):.0e}"


def _too_far(row: _Row) -> str:
    return f"step {row['step']} had a drift of {row['drift']:.2g}, which should stay well below {_bound(row):.2g}"


def harmful_step(rows: list[_Row]) -> _Row | None:
    """The first step that moved the policy too far, and from which the run has not recovered."""
    too_far = [index for index, row in enumerate(rows) if _drift(row) > _bound(row)]
    if not too_far:
        return None
    scores: list[dict[str, float]] = [{}]  # scores[i] has each set's newest pass@1 before rows[i]
    for row in rows:
        scores.append(scores[-1] | {key: row[key] for key in row if key.endswith("/pass@1")})
    for index in too_far:
        if scores[index]:
            has_recovered = sum(scores[-1][key] - score for key, score in scores[index].items()) > 0
        else:  # the reward varies with the draw of problems, so it counts only where there was no evaluation
            has_recovered = index + _WINDOW < len(rows) and _reward(rows) > _reward(rows[: index + 1])
        if not has_recovered:
            return rows[index]
    return None


def _reward(rows: list[_Row]) -> float:
    return fmean(row.get("reward", 0) for row in rows[-_WINDOW:])


# Warnings


class Advisor:
    """Warns of a run that cannot be learning, once for each cause."""

    def __init__(self, rounding: float, settings: Settings, rows: list[_Row]) -> None:
        """`rounding` is the largest sampler_gap that the compute dtype explains. `rows` is the run's log so far."""
        self._rounding = rounding
        self._settings = settings
        self._rows = rows
        self._recent: deque[_Row] = deque(maxlen=_WINDOW)
        self._said: set[str] = set()
        self._foresaw_harm = False

    def warnings(self, last: bool) -> list[str]:
        """Call this when the log has gained a step."""
        metrics = self._rows[-1]
        self._recent.append(metrics)
        harmful = harmful_step(self._rows)
        found = []
        if harmful:
            found.append(
                f"the learning rate is too high: {_too_far(harmful)}. Such a run often collapses. "
                f"It goes on, but consider a new one with {_rate_to_try(harmful)}"
            )
        elif not self._foresaw_harm and (warning := self._foreseen_harm(metrics)):
            self._foresaw_harm = True
            found.append(warning)
        # After such a step, long or wrong answers are the learning rate's doing, and not the data's.
        enough = not harmful and not self._foresaw_harm and (last or len(self._recent) == _WINDOW)
        if not metrics.get("sampler_gap", 0) <= self._rounding:  # written so that NaN warns too
            found.append(
                f"the sampler's and the trainer's log-probs differ by more than rounding (sampler_gap is over "
                f"{self._rounding:.2g}), so answers do not come from the policy that is trained; see docs/forking.md"
            )
        if self._mean("rcc/flipped") > 0.05:
            remedy = "A lower --lr" if self._settings.rcc_delta == "mean" else "--rcc_delta=mean or a lower --lr"
            found.append(
                "RCC turns the sign of over 5% of the advantages (rcc/flipped), so right answers are pushed down or "
                f"wrong ones up: δ has outgrown its approximation. {remedy} keeps it small"
            )
        if enough and self._mean("cut") > 0.5:
            found.append("most answers are truncated at the token limit; if that lasts, " + MORE_ROOM)
        has_advantages = any(name.startswith("clip/") for row in self._recent for name in row)
        if enough and self._mean("mixed") == 0 and (self._mean("varied") > 0 or not has_advantages):
            found.append(self._no_contrast())

        found = [warning for warning in found if warning not in self._said]
        self._said.update(found)
        if metrics["skipped"]:
            found.append("the gradient is not finite, so the update was skipped")
        return found

    def _foreseen_harm(self, row: _Row) -> str:
        """A step of the warm-up shows what one at the peak learning rate will do."""
        lr = self._settings.lr
        if row["step"] >= self._settings.warmup_steps or not row["lr"]:
            return ""
        at_peak = _drift(row) * (lr / row["lr"]) ** 2
        if at_peak <= _bound(row):
            return ""
        return (
            f"the learning rate is too high: at the full --lr={lr:g}, this step's drift would have been {at_peak:.2g}, "
            f"and it should stay well below {_bound(row):.2g}. Such a run often collapses after its warm-up. "
            f"It goes on, but consider a new one with {_rate_to_try(row)}"
        )

    def _mean(self, name: str) -> float:
        return fmean(row.get(name, 0) for row in self._recent)

    def _no_contrast(self) -> str:
        if self._mean("varied") > 0:
            return (
                "rewards vary, but no group is mixed: all its answers get one verdict, so BiCC has no context. "
                'A reward of 0.5 or more counts as right; if that is not so, return {"reward": ..., "right": ...}'
            )
        if self._mean("right") > 0.5:
            remedy = "the problems are too easy: use harder --data, or raise --temperature or --group_size"
        elif self._mean("cut") > 0.5:
            remedy = "a truncated answer is wrong, so raise --max_new_tokens first"
        elif self._settings.strict and not self._settings.reward:
            remedy = (
                "read samples.jsonl. If answers there are right but not boxed or otherwise marked, pass "
                "--strict=false. If they are wrong, use easier --data or raise --group_size"
            )
        else:
            remedy = "if the answers in samples.jsonl are really wrong, use easier --data or raise --group_size"
        return f"no group is mixed (has both right and wrong answers), so there is no contrast; {remedy}"


# The summary


def summary(folder: RunFolder, settings: Settings) -> str:
    rows = folder.metrics()
    minutes = logged_seconds(rows) / 60
    lines = [f"trained {folder.finished_at()} steps in {minutes:.1f} minutes, with evaluations but without saves"]

    # A set's last scores stand beside the first that were taken in the same way.
    changes = [change for change in folder.config["changes"] if change["setting"] not in SCHEDULE]
    since = max((change["after_step"] for change in changes), default=-1)
    last = rows[-1] if rows else {}
    for key in last:
        if found := re.fullmatch("eval/([^/]+)/pass@1", key):
            first = next((row for row in rows if row["step"] > since and key in row), last)
            lines.append(_score_line(found[1], [last] if first is last else [first, last]))

    lines += _signal_lines(folder)
    if harmful := harmful_step(rows):
        lines.append(_harm_line(folder, harmful))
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
    same_problems = all(change["setting"] != "eval_data_crc32" for change in changes)
    if (folder.path / FIRST_EVAL).exists() and same_problems and len(folder.scored_steps()) > 1:
        lines.append(f"problems gained and lost: python compare.py --evals={folder.path}")
    return "\n".join(lines)


def _signal_lines(folder: RunFolder) -> list[str]:
    """A group whose answers all have one verdict tells no better answer from a worse one."""
    kinds: Counter[str] = Counter()
    for row in read_log(folder.path / GROUPS):
        for answers, right, truncated in zip(row["answers"], row["right"], row["truncated"], strict=True):
            if 0 < right < answers:
                kinds["mixed"] += 1
            elif right:
                kinds["right"] += 1
            else:
                kinds["truncated" if 2 * truncated > answers else "wrong"] += 1
    total = kinds.total()
    if not total:
        return []
    return [
        f"of {total} groups, {1 - kinds['mixed'] / total:.0%} were not mixed, and so gave no contrast: "
        f"{kinds['right'] / total:.0%} were all right, {kinds['truncated'] / total:.0%} mostly truncated, "
        f"and {kinds['wrong'] / total:.0%} all wrong for another reason"
    ]


def _harm_line(folder: RunFolder, harmful: _Row) -> str:
    remedy = f"No checkpoint is from before that step, so start again in another --out_dir with {_rate_to_try(harmful)}"
    if earlier := checkpoint.newest_before(folder.checkpoints, harmful["step"]):
        remedy = f"To go on from before that step, use another --out_dir with --model={earlier} {_rate_to_try(harmful)}"
    return (
        f"warning: the learning rate was too high: {_too_far(harmful)}. "
        f"The run has not recovered, so its model may be broken. {remedy}"
    )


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
