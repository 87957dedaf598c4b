"""A run's out_dir: its lock, its settings, its logs and its exports. Only rank 0 writes here."""

import fcntl
import json
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from configurator import InputError
from engine.lora import adapted_layers
from harness.checkpoint import FORMAT
from harness.files import append_rows, atomic, checksum, json_line, parse_line, read_log, truncate_from, write_json
from harness.settings import MARK, SCHEDULE, read_mark, run_settings
from harness.trackers import Monitor, WandbLog
from model import Model
from pretrained.loading import SMALL_FILES, export_adapter, export_model

_LOGS = ("metrics.jsonl", "samples.jsonl")


class RunFolder(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.best = path / "best"
        self.best_adapter = path / "best_adapter"
        self._stored: dict[str, Any] = {}
        self._mirrors: list[Monitor | WandbLog] = []  # these get all that the logs get

    # The settings

    def read(self) -> None:
        """Read the stored settings, and refuse a folder that holds something else. This writes nothing."""
        self._stored = run_settings(self.path)
        if not self._stored:
            for name in ("config.json", "summary.json", "checkpoints", "model", *_LOGS):
                if (self.path / name).exists():
                    raise InputError(f"{self.path} holds a {name} that is not from a run; choose another --out_dir")
        elif self._stored["format"] > FORMAT:
            raise InputError(f"{self.path} has format {self._stored['format']}, newer than {FORMAT}: upgrade bicc-rcc")

    def claim(self) -> None:
        """Read the folder, and lock it until this object closes or the process dies."""
        self.read()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self.enter_context((self.path / ".lock").open("w"))
        except OSError as error:
            raise OSError(f"--out_dir={self.path} cannot be written: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is using {self.path}; choose another --out_dir") from None
        except OSError as error:  # as on some clusters' file systems
            print(f"warning: {self.path} cannot be locked ({error.strerror}), so see that no other run uses it")

    def stored(self, name: str, default: Any = None) -> Any:
        return self._stored.get(name, default)

    def changed(self, settings: dict[str, Any]) -> list[str]:
        """The names whose stored values differ. In a new folder, nothing has changed."""
        return [name for name, value in settings.items() if self._stored.get(name, value) != value]

    def edited(self, source: dict[str, int]) -> list[str]:
        """The source files whose checksums differ from those that the run last had."""
        return [name for name, crc in self._stored.get("source_crc32", {}).items() if source.get(name, crc) != crc]

    def has_trained(self) -> bool:
        return self.model.exists() or self.checkpoints.exists() or any(row["step"] for row in self.metrics())

    def trained_settings(self) -> dict[str, Any]:
        """All of config.json, or nothing for a run that has not taken a step and so may still become another."""
        return self._stored if self.has_trained() else {}

    def check(self, settings: dict[str, Any], free: Collection[str] = ()) -> None:
        """Refuse to continue a run under other settings, unless it has not yet taken a step."""
        changed = [name for name in self.changed(settings) if name not in free]
        if not changed or not self.has_trained():
            return
        differences = []
        for name in changed:
            if name.endswith("_crc32"):
                differences.append(f"--{name.removesuffix('_crc32')} has other contents")
            else:
                differences.append(f"--{name} was {self._stored[name]!r} and is now {settings[name]!r}")
        remedy = "Undo that, pass --change_lr" if set(changed) <= set(SCHEDULE) else "Undo that"
        message = f"{self.path} holds another run: {'; '.join(differences)}. {remedy}, or choose another --out_dir"
        if "model_record" not in self._stored and any(name.endswith("_crc32") for name in changed):
            message += ". This run recorded no commits: if the change is on the hub, pass the old one as name@revision"
        raise InputError(message)

    def begin(self, settings: dict[str, Any], first_step: int) -> None:
        """Store the settings, and cut from the logs `first_step` and all later ones."""
        run_id = self._stored.get("run_id", uuid.uuid4().hex)
        if self._has_unmarked_model():
            write_json(self.model / MARK, {"run_id": run_id})
        self._stored = {"format": FORMAT, "run_id": run_id, "marks": True, **settings}
        write_json(self.path / "config.json", self._stored)
        (self.path / "summary.json").unlink(missing_ok=True)
        for name in _LOGS:
            truncate_from(self.path / name, first_step)
        monitor = Monitor(self.path, first_step, self.metrics, settings.get("tensorboard", False))
        self._mirrors.append(self.enter_context(monitor))
        if settings["wandb_project"]:
            self._mirrors.append(self.enter_context(WandbLog(self.path, run_id, settings)))

    def finish(self, step: int, best: dict[str, Any] | None = None) -> None:
        summary = {"step": step}
        if best:
            summary["best_step"] = best["step"]
        write_json(self.path / "summary.json", summary)

    def finished_at(self) -> int | None:
        """The step of the exported model, if the run reached its end."""
        summary = self.path / "summary.json"
        return json.loads(summary.read_bytes())["step"] if summary.is_file() else None

    # The logs

    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.path / "metrics.jsonl")

    def log(self, metrics: dict[str, Any], samples: Iterable[dict[str, Any]]) -> None:
        samples = list(samples)
        append_rows(self.path / "metrics.jsonl", [metrics])
        append_rows(self.path / "samples.jsonl", samples)
        for mirror in self._mirrors:
            mirror.log(metrics, samples)

    def has_scores(self, step: int | None = None) -> bool:
        _, last = self._split_metrics(step)
        return any(key.startswith("eval/") for key in last)

    def add_scores(self, scores: dict[str, float]) -> None:
        """Merge an evaluation into the line of its step, which is the last. Step 0 gets a line of its own."""
        earlier, last = self._split_metrics(scores["step"])
        with atomic(self.path / "metrics.jsonl") as partial:
            partial.write_bytes(b"".join(earlier) + json_line(last | scores).encode())
        for mirror in self._mirrors:
            mirror.log(scores, [])

    def _split_metrics(self, step: float | None) -> tuple[list[bytes], dict[str, Any]]:
        """The earlier lines as they are, and the last one parsed, if it is this step's."""
        lines = (self.path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
        last = parse_line(lines[-1]) if lines else {}
        if last and (step is None or step == last.get("step")):
            return lines[:-1], last
        return lines, {}

    # The exports. Each holds a mark, run.json, with the run's id and the checksums of the files that the run wrote.

    def exported(self, folder: Path) -> dict[str, Any]:
        """What this run noted on the model or adapter in the folder, if it wrote one there."""
        weights = "adapter_model.safetensors" if self._holds_adapter(folder) else "model.safetensors"
        return self._own_mark(folder) if (folder / weights).exists() else {}

    def require_ours(self, folder: Path) -> None:
        """Refuse a folder in which an export would replace what this run did not write."""
        mark = self._own_mark(folder)
        if folder.is_file():
            foreign = [folder]
        elif mark:
            foreign = _edited_files(folder, mark)
        elif folder == self.model and self._has_unmarked_model():
            foreign = _files_like(folder, [MARK])
        elif self._holds_adapter(folder):
            foreign = _files_like(folder, ["adapter_config.json", "adapter_model.safetensors", MARK])
        else:
            foreign = _files_like(folder, [*SMALL_FILES, "model.safetensors", MARK])
        _refuse_to_replace(foreign)

    def export(
        self,
        model: Model,
        source: Path,
        folder: Path,
        mark: dict[str, Any],
        load_exact: Callable[[], Model] | None = None,
    ) -> None:
        """`load_exact` gives the source in fp32, for adapters that were trained on its rounded weights."""
        if adapted_layers(model):
            mark = mark | {"merged_lora": True}
        self._write(folder, mark, lambda partial: export_model(model, source, partial, load_exact))

    def export_adapter(
        self, model: Model, base_name: str | None, mark: dict[str, Any], folder: Path | None = None
    ) -> None:
        self._write(folder or self.adapter, mark, lambda partial: export_adapter(model, base_name, partial))

    def _write(self, folder: Path, mark: dict[str, Any], write: Callable[[Path], None]) -> None:
        self.require_ours(folder)
        written_before = self._own_mark(folder).get("crc32")
        with atomic(folder) as partial:
            write(partial)
            crc32 = {path.name: checksum([path]) for path in sorted(partial.iterdir())}
            if written_before is not None:  # this export may have a file that the last one lacked
                _refuse_to_replace(_files_like(folder, sorted(crc32.keys() - written_before.keys())))
            (partial / MARK).write_text(json.dumps({"run_id": self.stored("run_id"), **mark, "crc32": crc32}))

    def _own_mark(self, folder: Path) -> dict[str, Any]:
        mark = read_mark(folder)
        return mark if self._stored and mark.get("run_id") == self._stored["run_id"] else {}

    def _holds_adapter(self, folder: Path) -> bool:
        return folder in (self.adapter, self.best_adapter)

    def _has_unmarked_model(self) -> bool:
        """A run whose config.json lacks "marks" exported model/ without one."""
        return bool(self._stored) and "marks" not in self._stored and (self.model / "config.json").is_file()


def _files_like(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _edited_files(folder: Path, mark: dict[str, Any]) -> list[Path]:
    edited = []
    for name, crc in mark.get("crc32", {}).items():
        path = folder / name
        if path.is_file() and checksum([path]) != crc:
            edited.append(path)
    return edited


def _refuse_to_replace(paths: list[Path]) -> None:
    if paths:
        raise InputError(f"{paths[0]} is not from this run, or was edited, and would be replaced; move it away")
