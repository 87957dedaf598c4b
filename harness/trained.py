"""What eval.py knows of the run that its model is from, and what --as_trained takes from that run."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from configurator import InputError, Settings
from data.files import Sources
from data.problems import Benchmarks, set_names
from engine.ranks import Report
from harness.evaluation import ANSWERING, GRADING, READING, under_eval_names
from harness.grading import Grader, has_text_prompts
from harness.origin import Origin
from harness.sets import (
    load_benchmarks,
    recorded_commits,
    stored_benchmarks,
    stored_problems,
    trained_on,
    verified_sets,
)
from harness.settings import read_mark, run_settings
from pretrained.hub import split_revision

_NOTED = (*GRADING, *ANSWERING, "instruction", "system_prompt", "raw_prompts")  # where they differ from the run's


class Trained:
    """A run's model/, best/ or checkpoint. For any other model, `run` is empty."""

    def __init__(self, model: str, chosen: dict[str, Any]) -> None:
        """`chosen` holds the flags that eval.py was given."""
        self._chosen = chosen
        self._as_trained = chosen.get("as_trained", False)
        self.own_sets = self._as_trained and "data" not in chosen
        self.run: dict[str, Any] = {}
        self.step: int | None = None
        folder = Path(os.path.abspath(model))
        if folder.is_dir():
            is_checkpoint = folder.parent.name == "checkpoints"
            self.run = run_settings(folder.parent.parent if is_checkpoint else folder.parent)
            last_step = self.run.get("max_steps") if folder.name == "model" else None  # for an export without a mark
            self.step = read_mark(folder).get("step", last_step)
            with suppress(OSError, ValueError, KeyError, TypeError):  # loading names a damaged checkpoint's fault
                self.step = json.loads((folder / "manifest.json").read_bytes())["step"]

    def flags(self) -> dict[str, Any]:
        """What --as_trained sets."""
        run = self.run
        if not self._as_trained:
            return {}
        if not run or (self.own_sets and not (run["eval_data"] or run["validation"])):
            raise InputError("--as_trained needs a --model in a run's folder, and --data if that run had no evaluation")
        flags = under_eval_names(run)
        if "reward" in self._chosen:
            del flags["scored_by"]  # it names a function of the run's reward
        if self.own_sets:
            return flags | {"data": run["eval_data"], "limit": run["eval_limit"]}
        return flags | {"verified": ",".join(self._verified_among(self._chosen["data"]))}

    def _verified_among(self, specs: str) -> list[str]:
        """Those that the run gave to the verifier. A file's name depends on the other sets, so its path counts too."""
        names = verified_sets(Settings(**self.run))
        paths = {os.path.abspath(spec) for name, spec in set_names(self.run["eval_data"]).items() if name in names}
        return [name for name, spec in set_names(specs).items() if name in names or os.path.abspath(spec) in paths]

    def report_differences(self, settings: Settings, report: Report) -> None:
        different = [name for name in _NOTED if self.run and self.run[name] != getattr(settings, name)]
        if different:
            flags = " ".join(f"--{name}={self.run[name]!r}" for name in different)
            report(f"note: this model was trained with {flags}; --as_trained takes its run's settings")

    def prepare_reward(self, grader: Grader) -> None:
        """A reward is told how far training had come, and gets completions in the format that it got then."""
        if not self.run:
            return
        grader.state.global_step = self.run["max_steps"] if self.step is None else self.step
        grader.state.max_steps = self.run["max_steps"]
        if not self.run["reward"]:
            return
        grader.text_completions = self.run.get("text_completions")
        if grader.text_completions is None and self._as_trained:  # it follows from the training data
            with suppress(InputError, OSError):
                grader.text_completions = has_text_prompts(stored_problems(self.run))

    def benchmarks(self, settings: Settings, report: Report) -> Benchmarks:
        """The run's own sets, or else those of --data. A set on the hub is read at the commit that the run read."""
        if not self.own_sets:
            return load_benchmarks(settings.data, settings.limit, settings, report, Sources(recorded_commits(self.run)))
        changes = {name: getattr(settings, name) for name in (*READING, "reward", "verified")}
        return stored_benchmarks(self.run, changes | {"eval_limit": settings.limit}, report)

    def trained_on(self, benchmarks: Benchmarks, report: Report) -> dict[str, set[int]]:
        """For each set, the indices of its problems that are in the run's training data."""
        try:
            return trained_on(self.run, benchmarks)
        except (InputError, OSError) as error:
            report(
                f"warning: the scores may include problems that the run trained on; its data would tell, but {error}"
            )
            return {}


def describe_model(model: str, origin: Origin, step: int | None) -> dict[str, Any]:
    """A folder by its whole path, and a model on the hub with its commit."""
    if Path(model).is_dir():
        return {"model": os.path.abspath(model), "step": step}
    repo, _ = split_revision(model)
    return {"model": f"{repo}@{origin.commit}", "step": step}
