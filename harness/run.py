"""A run as train.py sees it before the loop: its ranks, problems, grader, state and models. It holds no maths."""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from configurator import InputError, Settings, short_errors
from engine.chat import Prompt
from engine.lora import add_adapters
from engine.memory import out_of_memory_advice, tune_allocator
from engine.ranks import Ranks, joined, sharded_optimizer
from harness import checkpoint, evaluation, exports, resume
from harness.custom_rewards import RewardError
from harness.dry_run import require_room
from harness.files import value_checksum
from harness.grading import Values, decode_answers
from harness.origin import Origin
from harness.responses import write_responses
from harness.runfolder import RunFolder
from harness.settings import EVALUATION, SCHEDULE, check_method
from harness.signals import Stopped, lasting_output, stop_requests
from model import Model
from pretrained.decoder import is_fused, lora_layout
from rollout import Group, sampling_from

LOADING = "loading the model", "use a smaller --model, or more ranks"
VALIDATION = "eval/validation/pass@1"  # the score that chooses the best step

_Row = dict[str, Any]  # a line of metrics.jsonl


@contextmanager
def open_run(settings: Settings) -> Iterator["Run"]:
    tune_allocator(settings.device)
    with (
        lasting_output(),
        joined(settings.timeout_minutes, settings.device) as ranks,
        RunFolder(Path(settings.out_dir)) as folder,
        Run(settings, ranks, folder) as run,
    ):
        yield run


class Run(ExitStack):
    """Making one runs every check of a start, and downloads the model. An OSError there is the user's to fix."""

    @short_errors(OSError)
    def __init__(self, settings: Settings, ranks: Ranks, folder: RunFolder) -> None:
        super().__init__()
        check_method(settings, ranks.size, ranks.say)
        start = resume.find_start(settings, folder, ranks, ranks.say)
        if not all(ranks.gather(folder.path.is_dir())):
            raise InputError(f"--out_dir={folder.path} must be on a file system that all nodes share")
        if not start.finished:
            ranks.each(lambda: require_room(settings, start.origin, ranks, start.prompts.longest))
        ranks.each(lambda: start.origin.source)

        self.settings = settings
        self.ranks = ranks
        self.folder = folder
        self.start = start
        self.model_crc32 = ranks.first(lambda: resume.check_same_weights(folder, start.origin))
        self.chat = start.prompts.chat
        self.problems = start.prompts.problems
        self.sampling = sampling_from(self.chat, settings, top_p=1.0)
        self.state = checkpoint.load_state(start.checkpoint, ranks.device)  # what a fork keeps from step to step
        self.grader = start.grader
        self.grader.state.global_step = start.step
        self.grader.state.max_steps = settings.max_steps
        self.reward_values: list[Values] = []  # of this rank's answers, until the loop has looked at them
        scoring = [start.config[name] for name in (*EVALUATION, resume.DESCRIPTION, "code_copy")]
        self.scored_with = value_checksum(scoring)  # of all that a score depends on, but for the weights
        if settings.validation and not start.finished:
            with stop_requests() as signals:
                self._review_best()
                if signals:
                    raise Stopped

    def load_models(self, with_reference: bool) -> tuple[Model, Model | None]:
        """The model to train and, if asked for, a frozen copy of it."""
        origin = self.start.origin
        lora_rank = self.settings.lora_rank
        decoder = self._load(origin, trainable=not lora_rank)
        reference = self._load(origin, trainable=False) if with_reference and not lora_rank else None
        seed_torch(self.settings.seed)
        if lora_rank:
            without_adapters = add_adapters(decoder, lora_layout(decoder, is_fused(origin.source)), lora_rank)
            if with_reference:
                reference = without_adapters
        decoder.activation_checkpointing = self.settings.activation_checkpointing
        return decoder, reference

    def _load(self, origin: Origin, trainable: bool) -> Model:
        with out_of_memory_advice(*LOADING):
            return origin.load(self.ranks.device, self.start.prompts.length, trainable, self.settings.dtype)

    def optimizer(self, kind: type[Optimizer], parameters: Iterable[Any], **options: Any) -> Optimizer:
        """kind(parameters, **options), with its state sharded over the ranks."""
        groups = Optimizer(parameters, defaults={}).param_groups  # one form for all that an optimizer takes
        for group in groups:
            for p in group["params"]:
                if p.requires_grad:  # under LoRA, a fork may train a base weight, whose half precision loses updates
                    p.data = p.data.float()
        return sharded_optimizer(kind, groups, self.ranks.size, **options)

    def grade(self, groups: list[Group]) -> None:
        """A failure on one rank reaches all, so that they can save together."""
        decode_answers(self.chat, groups)
        self.ranks.each(lambda: self.reward_values.extend(self.grader.grade(groups)), RewardError, Stopped)

    @short_errors(OSError)
    def score(self, step: int, model: Model, sets: dict[str, list[Prompt]], responses: Path | None = None) -> _Row:
        """The scores of these sets, as entries of metrics.jsonl. The answers go to the file `responses`."""
        settings = Settings(**evaluation.under_eval_names(vars(self.settings)))
        sampling = replace(self.sampling, temperature=settings.temperature, top_p=settings.top_p)
        about = {"model": self.settings.out_dir, "step": step, "text_completions": self.grader.text_completions}
        graded = {}
        row: _Row = {"step": step}
        for name, prompts in sets.items():
            records = evaluation.sample_set(model, self.chat, name, prompts, sampling, settings, self.ranks)
            evaluation.grade_set(name, records, self.grader, settings, self.ranks)
            graded[name] = [record | about for record in records]
            scores = evaluation.summarise(records)
            row |= {f"eval/{name}/{key}": value for key, value in scores.items()}
            figures = f"pass@1 {scores['pass@1']:.1%}, answers cut {scores['cut']:.1%}"
            self.ranks.say(f"step {step}, {name}: {figures} (graded by {scores['grader']})")
        if responses:
            self.ranks.first(lambda: write_responses(responses, graded))
        return row

    def _review_best(self) -> None:
        """Later steps must beat a score that was taken as theirs are, of a step that is still part of the run."""
        best = self.ranks.first(lambda: exports.best_step(self.folder))
        if not best:
            return
        if best["step"] > self.start.step or not self.start.checkpoint:
            score = None
        elif best.get("scored_with") != self.scored_with:
            self.ranks.say(f"scoring {self.folder.best} again, since the evaluation or the code has changed")
            model = self._load(Origin(str(self.folder.best), self.start.origin.transformers_layers), trainable=False)
            validation = {"validation": self.start.prompts.benchmarks["validation"]}
            score = self.score(best["step"], model, validation)[VALIDATION]
        else:
            return
        self.ranks.first(lambda: exports.set_best_score(self.folder, score, self.scored_with))

    def summarise(self) -> None:
        self.ranks.say(self.ranks.first(lambda: _summary(self.folder, self.settings)))


def seed_torch(*key: int) -> None:
    """Our draws need no global seed, but a fork's new weights and dropout should repeat, and resume, too."""
    torch.manual_seed(value_checksum(key))


def _summary(folder: RunFolder, settings: Settings) -> str:
    rows = folder.metrics()
    minutes = sum(row.get("time/step", 0) for row in rows) / 60
    lines = [f"trained {settings.max_steps} steps, which took {minutes:.1f} minutes"]

    # A set's last scores stand beside the first that were taken in the same way.
    changes = [change for change in folder.config.get("changes", []) if change["setting"] not in SCHEDULE]
    since = max((change["after_step"] for change in changes), default=-1)
    last = rows[-1] if rows else {}
    for key in last:
        if found := re.fullmatch("eval/(.+)/pass@1", key):
            first = next((row for row in rows if row["step"] > since and key in row), last)
            lines.append(_score_line(found[1], [last] if first is last else [first, last], settings))

    if settings.validation and (best := exports.best_step(folder)):
        score = f"pass@1 {best['pass@1']:.1%} (graded by {evaluation.grader_of(last, 'validation', settings)})"
        lines.append(f"best on validation: step {best['step']}, with {score}, in {folder.best}")
        if settings.lora_rank and folder.best_adapter.exists():
            lines.append(f"its adapter, for peft: {folder.best_adapter}")
    gone = "" if folder.model.exists() else " is gone, with no checkpoint to export it from"
    lines.append(f"model: {folder.model}{gone}")
    if settings.lora_rank and folder.adapter.exists():
        lines.append(f"adapter, for peft: {folder.adapter}")
    lines.append(f"logs: {folder.path / 'metrics.jsonl'}, samples.jsonl")
    return "\n".join(lines)


def _score_line(name: str, rows: list[_Row], settings: Settings) -> str:
    grader = evaluation.grader_of(rows[-1], name, settings)
    title = f"{name} (since step {rows[0]['step']})" if len(rows) > 1 and rows[0]["step"] else name

    def change(metric: str) -> str:
        values = [row[f"eval/{name}/{metric}"] for row in rows]
        return " -> ".join("none finished" if value is None else f"{value:.1%}" for value in values)

    return (
        f"{title}: pass@1 {change('pass@1')}, answers cut {change('cut')}, "
        f"right when finished {change('right_if_finished')} (graded by {grader})"
    )
