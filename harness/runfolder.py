"""A run's out_dir: its lock, its config.json and its logs. Only rank 0 reads and writes here."""

import fcntl
import json
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from configurator import InputError
from harness.files import append_rows, atomic, json_line, parse_object, read_log, read_object, truncate_from, write_json
from harness.responses import FIRST_EVAL, LAST_EVAL
from harness.settings import RunConfig
from harness.trackers import Trackers
from harness.upgrade import read_config

GROUPS = "groups.jsonl"  # for each step, the counts of each group that it sampled
_EVAL_COUNTS = "eval_counts.jsonl"  # for each evaluation, the right answers to each problem
_LOGS = ("metrics.jsonl", "samples.jsonl", GROUPS, _EVAL_COUNTS)


class RunFolder(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.best = path / "best"
        self.best_adapter = path / "best_adapter"
        self.config: RunConfig = {}  # what config.json holds, or nothing in a new folder
        self._trackers: Trackers | None = None  # of a run that has begun to write

    def read(self) -> RunConfig:
        """The config that binds this command. A run that has not taken a step has none, and may become another."""
        self.config = read_config(self.path)
        if not self.config:
            for name in ("config.json", "summary.json", "checkpoints", "model", FIRST_EVAL, LAST_EVAL, *_LOGS):
                if (self.path / name).exists():
                    raise InputError(f"{self.path} holds a {name} that is not from a run; choose another --out_dir")
        has_trained = self.model.exists() or self.checkpoints.exists() or any(row["step"] for row in self.metrics())
        return self.config if has_trained else {}

    def require_writable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"--out_dir={self.path} cannot be written")

    def claim(self) -> None:
        """Lock the folder until this object closes or the process dies."""
        self.require_writable()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self.enter_context((self.path / ".lock").open("w"))
        in_use = InputError(f"another run is using {self.path}; choose another --out_dir")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use from None
        except OSError as error:  # as on some clusters' file systems
            print(f"warning: {self.path} cannot be locked ({error.strerror}), so see that no other run uses it")
        if json.dumps(read_config(self.path)) != json.dumps(self.config):  # one came and went while the data loaded
            raise in_use

    def begin(self, config: RunConfig, first_step: int) -> None:
        """Write config.json, and cut from the logs `first_step` and all later ones."""
        self.config = config
        write_json(self.path / "config.json", config)
        (self.path / "summary.json").unlink(missing_ok=True)
        if first_step == 0:
            (self.path / FIRST_EVAL).unlink(missing_ok=True)
            (self.path / LAST_EVAL).unlink(missing_ok=True)
        for name in _LOGS:
            truncate_from(self.path / name, first_step)
        self._trackers = self.enter_context(Trackers(self.path, config, first_step))

    def finished_at(self) -> int:
        """The step of the exported model, or 0 unless the run reached its end."""
        return read_object(self.path / "summary.json").get("step", 0)

    # The logs

    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.path / "metrics.jsonl")

    def log(self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]], groups: dict[str, Any]) -> None:
        samples = list(samples)
        append_rows(self.path / "metrics.jsonl", [metrics])
        append_rows(self.path / "samples.jsonl", samples)
        append_rows(self.path / GROUPS, [{"step": metrics["step"], **groups}])
        if self._trackers:
            self._trackers.log(metrics, samples)

    def scored_steps(self) -> list[int]:
        return [row["step"] for row in self.metrics() if any(key.startswith("eval/") for key in row)]

    def add_scores(self, scores: dict[str, Any], counts: dict[str, Any]) -> None:
        """Merge an evaluation into the line of its step, which is the last. Step 0 gets a line of its own."""
        truncate_from(self.path / _EVAL_COUNTS, scores["step"])  # a kill may have come between the two logs
        append_rows(self.path / _EVAL_COUNTS, [{"step": scores["step"], "sets": counts}])
        path = self.path / "metrics.jsonl"
        lines = path.read_bytes().splitlines(keepends=True)
        is_logged = lines and parse_object(lines[-1]).get("step") == scores["step"]
        row = parse_object(lines.pop()) if is_logged else {}
        with atomic(path) as partial:
            partial.write_bytes(b"".join(lines) + json_line(row | scores).encode())
        if self._trackers:
            self._trackers.log(scores, [])
