"""A run's out_dir: its lock, its settings and its logs. Only rank 0 writes here."""

import fcntl
import importlib.util
import json
import math
import os
import uuid
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from checkpoint import FORMAT, atomic, write_json
from configurator import InputError
from pretrained import read_json

_LOGS = ("metrics.jsonl", "samples.jsonl")
# How a run went whose config.json lacks a setting.
_IF_ABSENT: dict[str, Any] = {"context_place": "before_question", "rcc_against": "ref", "rcc_cov": "group"}
_IF_ABSENT |= {"dual_clip_always": False, "minibatches": 1, "own_head": False}


def read_log(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log. A run that was killed, or is still going, can have half a line at the end."""
    lines = path.read_bytes().splitlines(keepends=True) if path.is_file() else []
    return [json.loads(line) for line in lines if line.endswith(b"\n")]


class RunFolder(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.checkpoints, self.model = path, path / "checkpoints", path / "model"
        self._stored: dict[str, Any] = {}
        self._wandb: Any = None

    def claim(self) -> None:
        """Lock the folder until this object closes or the process dies."""
        if (self.path / "config.json").is_file():
            self._stored = _IF_ABSENT | read_json(self.path / "config.json")
        ours = ("config.json", "summary.json", "checkpoints", "model", *_LOGS)
        if "format" not in self._stored and (taken := [name for name in ours if (self.path / name).exists()]):
            raise InputError(f"{self.path} holds a {taken[0]} that is not from a run; choose another --out_dir")
        if self._stored.get("format", FORMAT) > FORMAT:
            raise InputError(f"{self.path} has format {self._stored['format']}, newer than {FORMAT}: upgrade bicc-rcc")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.enter_context((self.path / ".lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {self.path}; choose another --out_dir") from None
        except OSError as error:
            raise OSError(f"--out_dir={self.path} cannot be written and locked: {error.strerror}") from None

    def changed(self, settings: dict[str, Any]) -> list[str]:
        """In a new folder, nothing has changed."""
        return [name for name, value in settings.items() if self._stored.get(name, value) != value]

    def edited(self, source: dict[str, int]) -> list[str]:
        """The source files whose checksums differ from those that the run last had."""
        return [name for name, crc in self._stored.get("source_crc32", {}).items() if source.get(name, crc) != crc]

    def check(self, settings: dict[str, Any], free: Collection[str] = ()) -> None:
        """Refuse to continue a run under other settings, unless it has not yet taken a step."""
        changed = [name for name in self.changed(settings) if name not in free]
        if changed and (any(row["step"] for row in self.metrics()) or self.model.exists() or self.checkpoints.exists()):
            differences = "; ".join(
                f"--{name.removesuffix('_crc32')} has other contents"
                if name.endswith("_crc32")
                else f"--{name} was {self._stored[name]!r} and is now {settings[name]!r}"
                for name in changed
            )
            raise InputError(f"{self.path} holds another run: {differences}. Undo that, or choose another --out_dir")

    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.path / "metrics.jsonl")

    def finished_at(self) -> int | None:
        """The step of the exported model, if the run reached its end."""
        return read_json(self.path / "summary.json")["step"] if (self.path / "summary.json").is_file() else None

    def begin(self, settings: dict[str, Any], first_step: int) -> None:
        """Store the settings, and cut from the logs `first_step` and all later ones."""
        run_id = self._stored.get("run_id", uuid.uuid4().hex)
        write_json(self.path / "config.json", {"format": FORMAT, "run_id": run_id, **settings})
        (self.path / "summary.json").unlink(missing_ok=True)
        for name in _LOGS:
            with (self.path / name).open("ab+") as file:
                file.seek(0)
                file.truncate(
                    sum(len(row) for row in file if row[-1:] == b"\n" and json.loads(row)["step"] < first_step)
                )
        if project := settings["wandb_project"]:
            import wandb

            try:
                self._wandb = wandb.init(
                    project=project, name=self.path.name, id=run_id, resume="allow", dir=self.path, config=settings
                )
            except wandb.Error as error:
                raise InputError(f"--wandb_project: {error}") from None
            self.callback(self._wandb.finish)

    def log(self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        for name, rows in zip(_LOGS, ([finite], samples), strict=True):
            try:
                with (self.path / name).open("a", encoding="utf-8") as file:
                    file.writelines(json.dumps(row) + "\n" for row in rows)
                    file.flush()
                    os.fsync(file.fileno())  # a checkpoint must never be ahead of its logs
            except OSError as error:
                raise OSError(f"could not write {self.path / name}: {error}") from error
        if self._wandb:
            self._wandb.log(metrics, step=metrics["step"])

    def _last_metrics(self) -> tuple[list[bytes], dict[str, Any]]:
        """The earlier lines as they are, and the last one parsed."""
        lines = (self.path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
        return lines[:-1], json.loads(lines[-1]) if lines else {}

    def has_scores(self) -> bool:
        return any(key.startswith("eval/") for key in self._last_metrics()[1])

    def add_scores(self, scores: dict[str, float]) -> None:
        """Merge an evaluation into the line of its step, which is the last. Step 0 gets a line of its own."""
        earlier, last = self._last_metrics()
        with atomic(self.path / "metrics.jsonl") as partial:
            partial.write_bytes(b"".join([*earlier, json.dumps(last | scores).encode(), b"\n"]))
        if self._wandb:
            self._wandb.log(scores, step=scores["step"])

    def finish(self, step: int) -> None:
        write_json(self.path / "summary.json", {"step": step})


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a folder named wandb/ imports too, as an empty package
        raise InputError("--wandb_project needs a package that is missing: pip install wandb")
