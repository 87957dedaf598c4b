"""What a run says of its own health: warnings as it goes, and a summary at its end. Both read only its logs."""

import math
import re
from collections import Counter, deque
from statistics import fmean
from typing import Any, NamedTuple

from configurator import Settings
from harness import checkpoint, exports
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


class Harm(NamedTuple):
    """A step that moved the policy too far. docs/training.md says how the bound was chosen."""

    step: int
    drift: float  # during the warm-up, as it would be at the peak learning rate
    bound: float
    lr: float  # that gives this drift

    def __str__(self) -> str:
        return (
            f"the learning rate is too high: at lr {self.lr:g}, step {self.step} has a drift of {self.drift:.2g}, "
            f"and should stay well below {self.bound:.2g}"
        )

    @property
    def remedy(self) -> str:
        return f"--lr={self.lr * math.sqrt(_HEALTHY_SHARE * self.bound / self.drift):.0e}"


def find_harm(rows: list[_Row], settings: Settings) -> Harm | None:
    """The first step that moved the policy too far, and from which the run has not recovered."""
    for index, row in enumerate(rows):
        if not (row.get("drift") and row.get("entropy") and row["lr"]):
            continue
        # Drift grows with the square of the learning rate, so a step of the warm-up shows what is to come.
        lr = settings.lr if row["step"] < settings.warmup_steps else row["lr"]
        drift = (row["drift"] - _ROUNDING_DRIFT) * (lr / row["lr"]) ** 2
        bound = min(row["entropy"], _MAX_DRIFT)
        if drift > bound and not _has_recovered(rows, index):
            return Harm(row["step"], drift, bound, lr)
    return None


def _has_recovered(rows: list[_Row], index: int) -> bool:
    """Whether the run is now above where it was before rows[index]. The reward is noisy, so evaluations come first."""
    if scores_before := _mean_scores(rows[:index]):
        return _mean_scores(rows)[-1] > scores_before[-1]
    before = [row["reward"] for row in rows[: index + 1] if "reward" in row]  # a step samples before it moves
    after = [row["reward"] for row in rows[index + 1 :] if "reward" in row]
    return len(after) >= _WINDOW and fmean(after[-_WINDOW:]) > fmean(before[-_WINDOW:] or [0])


def _mean_scores(rows: list[_Row]) -> list[float]:
    """Each evaluation's pass@1, averaged over its sets."""
    by_row = [[row[key] for key in row if key.endswith("/pass@1")] for row in rows]
    return [fmean(scores) for scores in by_row if scores]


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

    def warnings(self, last: bool) -> list[str]:
        """Call this when the log has gained a step."""
        metrics = self._rows[-1]
        self._recent.append(metrics)
        harm = find_harm(self._rows, self._settings)
        # After such a step, long or wrong answers are the learning rate's doing, and not the data's.
        enough = not harm and (last or len(self._recent) == _WINDOW)
        found = []
        if harm:
            found.append(f"{harm}. Such a run often collapses. It goes on, but consider a new one with {harm.remedy}")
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
        else:
            remedy = (
                "raise --max_new_tokens or --group_size, use easier --data, or pass --strict=false if the "
                "answers in samples.jsonl are right but unmarked"
            )
        return f"no group is mixed (has both right and wrong answers), so there is no contrast; {remedy}"


# The summary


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

    lines += _signal_lines(folder)
    if harm := find_harm(rows, settings):
        lines.append(_harm_line(folder, harm))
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
    if (folder.path / FIRST_EVAL).exists():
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
        f"of {total} groups, {1 - kinds['mixed'] / total:.0%} had only one verdict, which gives no signal: "
        f"{kinds['right'] / total:.0%} were all right, {kinds['wrong'] / total:.0%} all wrong, "
        f"and {kinds['truncated'] / total:.0%} all wrong and mostly truncated"
    ]


def _harm_line(folder: RunFolder, harm: Harm) -> str:
    remedy = f"No checkpoint is from before that step, so start again in another --out_dir with {harm.remedy}"
    if earlier := checkpoint.newest_before(folder.checkpoints, harm.step):
        remedy = (
            f"To go on from before that step, start a run in another --out_dir with --model={earlier} {harm.remedy}"
        )
    return f"warning: {harm}. The run has not recovered, so its model may be broken. {remedy}"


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
