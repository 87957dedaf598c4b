"""The Hugging Face hub: revisions, downloads, and the commit that a download came from."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.utils import tqdm

from configurator import InputError


def split_revision(name: str) -> tuple[str, str | None]:
    """The two halves of "owner/name@revision". The revision is a branch, a tag or a commit, and may be absent."""
    repo, _, revision = name.partition("@")
    return repo, revision or None


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """The hub's own message says what failed, and `name` says what we were fetching."""
    try:
        yield
    except Exception as error:  # the errors of the hub and of its HTTP client share no other base class
        raise InputError(f"{name}: {error}") from error


def download_model(name: str, patterns: list[str]) -> Path:
    repo, revision = split_revision(name)
    with hub_errors(f"model {name!r} is no folder, and did not download from the hub"):
        return Path(snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=_LateBar))


class _LateBar(tqdm):
    """Stays hidden for a model that is already cached."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def snapshot_commit(folder: Path) -> str | None:
    """The hub's commit that a downloaded folder holds, or None for any other folder."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith(("models--", "datasets--"))
    return folder.name if is_snapshot else None


def file_names(folder: Path) -> list[str]:
    """The files of a model's folder. For one from the hub, these include the files that were not downloaded."""
    if commit := snapshot_commit(folder):
        repo = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
        with suppress(Exception):  # offline there is no list
            return list_repo_files(repo, revision=commit)
    return [path.name for path in folder.iterdir()]
