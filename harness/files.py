"""Files that survive a kill: atomic writes, checksums, and logs of one JSON object a line."""

import base64
import json
import math
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

_BLOCK_BYTES = 2**24

# A parquet row may hold values that JSON lacks. Each is written as an object whose one key names its type.
_TAGS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {  # the type, to JSON, and from JSON
    "$python.datetime": (datetime, datetime.isoformat, datetime.fromisoformat),  # before date, of which it is a kind
    "$python.date": (date, date.isoformat, date.fromisoformat),
    "$python.time": (time, time.isoformat, time.fromisoformat),
    "$python.timedelta": (timedelta, lambda x: x // timedelta.resolution, lambda x: x * timedelta.resolution),
    "$python.decimal": (Decimal, str, Decimal),
    "$python.uuid": (uuid.UUID, str, uuid.UUID),
    "$python.bytes": (bytes, lambda x: base64.b64encode(x).decode(), base64.b64decode),
}


def checksum(paths: Iterable[Path], crc: int = 0) -> int:
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                crc = zlib.crc32(block, crc)
    return crc


def value_checksum(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _usual_mode(unused: Path) -> int:
    """The mode that the umask, or the folder's ACL, gives a new file here."""
    unused.touch()
    mode = unused.stat().st_mode
    unused.unlink()
    return mode


def _copy_the_rest(old: Path, new: Path) -> None:
    """Copy into the new folder whatever the old one holds under other names."""
    replaced = os.listdir(new)

    def ignored(folder: str, names: list[str]) -> list[str]:
        return replaced if folder == str(old) else []

    shutil.copytree(old, new, symlinks=True, ignore=ignored, dirs_exist_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or a folder. It takes the name `path` only once it is whole and on disk.

    A link is followed, and what else a folder held stays in it.
    """
    if path.is_symlink():
        path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    old = path.with_name(f".{path.name}.old")
    if old.is_dir() and not path.exists():  # a kill came between the two renames below
        old.rename(path)
    remove(partial)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = _usual_mode(partial)
        yield partial
        for written in (partial, *partial.glob("*")):
            if written.is_file() and written.stat().st_mode != mode:  # safetensors lets only its owner read a file
                written.chmod(mode)
        if path.is_dir():
            _copy_the_rest(path, partial)
        for written in partial.glob("*"):
            if written.is_file():
                _sync(written)
        _sync(partial)
        remove(old)
        if path.is_dir():  # a rename replaces a file, but not a folder
            path.rename(old)
        partial.replace(path)
        _sync(path.parent)
        remove(old)
    except (OSError, SafetensorError) as error:
        raise OSError(f"could not write {path}: {error}") from error
    finally:
        remove(partial)


def write_json(path: Path, value: object) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2) + "\n")


def parse_object(text: bytes) -> dict[str, Any]:
    """Empty for anything but a JSON object, such as half a line of a log, or a user's file with one of our names."""
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def read_object(path: Path) -> dict[str, Any]:
    try:
        return parse_object(path.read_bytes())
    except OSError:
        return {}


def json_line(row: dict[str, Any], default: Callable[[Any], Any] = str) -> str:
    return json.dumps(plain(row), default=default) + "\n"


def tagged(value: Any) -> Any:
    """JSON's `default` for a row. As the `object_hook`, `untagged` gives the value back."""
    for tag, (kind, to_json, _) in _TAGS.items():
        if isinstance(value, kind):
            return {tag: to_json(value)}
    return value.tolist() if hasattr(value, "tolist") else str(value)


def untagged(entries: dict[str, Any]) -> Any:
    if len(entries) != 1 or entries.keys().isdisjoint(_TAGS):
        return entries
    [(tag, value)] = entries.items()
    _, _, from_json = _TAGS[tag]
    return from_json(value)


def plain(value: Any) -> Any:
    """As strict JSON holds it: numpy's and torch's values become Python's, and NaN and infinity become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def append_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    try:
        with path.open("a", encoding="utf-8") as file:
            file.writelines(json_line(row) for row in rows)
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of its logs
    except OSError as error:
        raise OSError(f"could not write {path}: {error}") from error


def truncate_from(path: Path, step: int) -> None:
    """Drop this step, all later ones, and an incomplete last line. A missing log is created."""
    with path.open("ab+") as file:
        file.seek(0)
        kept_bytes = 0
        for line in file:
            if not line.endswith(b"\n") or parse_object(line).get("step", -1) >= step:
                break
            kept_bytes += len(line)
        file.truncate(kept_bytes)


def read_log(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a log."""
    if not path.is_file():
        return []
    rows = map(parse_object, path.read_bytes().splitlines())
    return [row for row in rows if row]
