"""How much disk a study's run takes, and the removal of weights that a finished run no longer needs."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from configurator import Settings
from harness.estimate import ADAM, FP32, GB, Plan
from harness.files import checksum, read_object
from harness.settings import MARK
from harness.upgrade import read_mark

Keep = Literal["logs", "model", "all"]  # each keeps what the one before it does
_BYTES_PER_TOKEN = 4  # of text in samples.jsonl, roughly


def disk_gb(plan: Plan, settings: Settings, keep: Keep) -> tuple[float, float]:
    """The most that a run takes, and what stays once it has finished."""
    checkpoint = (FP32 + ADAM) * sum(plan.trained_sizes) if settings.save_every else 0
    checkpoints = settings.keep_checkpoints * checkpoint
    model = FP32 * plan.parameters
    answers = settings.max_steps * settings.sample_groups * settings.group_size
    always = answers * settings.max_new_tokens * _BYTES_PER_TOKEN
    if settings.validation:
        always += model  # best/

    most = always + checkpoints + max(checkpoint, model)  # a new checkpoint is whole before the oldest goes
    kept = {"logs": always, "model": always + model, "all": always + model + checkpoints}
    return most / GB, kept[keep] / GB


def remove_weights(run: Path, keep: Keep) -> None:
    """Only files that the run lists as its own are removed."""
    if keep != "all":
        for manifest in run.glob("checkpoints/step-*/manifest.json"):
            listed = read_object(manifest)
            _remove(manifest.parent, [manifest.name, *listed.get("crc32", {}), *listed.get("state_crc32", {})])
        _remove(run / "checkpoints", [])
    if keep == "logs" and (mark := read_mark(run / "model")):
        unedited = []
        for name, crc in mark.get("crc32", {}).items():
            path = run / "model" / name
            if path.is_file() and checksum([path]) == crc:
                unedited.append(name)
        _remove(run / "model", [*unedited, MARK])


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # a folder that holds anything else stays
        folder.rmdir()
