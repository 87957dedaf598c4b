"""The Hugging Face hub: revisions, commits, and its failures as messages that name the cause."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from configurator import InputError


def split_revision(name: str) -> tuple[str, str | None]:
    """The two halves of "owner/name@revision". The revision is a branch, a tag or a commit, and may be absent."""
    repo, _, revision = name.partition("@")
    return repo, revision or None


def commit_of(path: Path) -> str:
    """The commit of a downloaded file or folder, which the cache keeps in KIND--OWNER--NAME/snapshots/COMMIT."""
    for folder in (path, *path.parents):
        if folder.parent.name == "snapshots" and "--" in folder.parent.parent.name:
            return folder.name
    raise ValueError(f"{path} is not in the hub's cache")


def snapshot_commit(folder: Path) -> str | None:
    """The hub's commit that a downloaded folder holds, or None for any other folder."""
    is_snapshot = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return folder.name if is_snapshot else None


def file_names(folder: Path) -> list[str]:
    """The files of a model's folder. For one from the hub, these include the files that were not downloaded."""
    from huggingface_hub import list_repo_files

    if commit := snapshot_commit(folder):
        repo = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
        with suppress(Exception):  # offline there is no list, and the HTTP client's errors share no base class
            return list_repo_files(repo, revision=commit)
    return [path.name for path in folder.iterdir()]


@contextmanager
def hub_errors(spec: str, repo: str, filename: str = "", missing: type = FileNotFoundError) -> Iterator[None]:
    """`spec` is what the user typed, `repo` describes the repository, and `missing` is raised if there is none."""
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{spec} is neither a folder nor a hub id (owner/name)") from None
    except errors.LocalEntryNotFoundError as error:
        raise OSError(f"{spec}: cannot reach the hub, and it is not cached; pass a local copy's path") from error
    except errors.EntryNotFoundError as error:
        raise FileNotFoundError(f"{spec}: the {repo} has no file {filename}") from error
    except errors.GatedRepoError as error:
        raise missing(
            f"{spec} is gated: ask for access on its page on the hub, then set HF_TOKEN to a token of that account"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise missing(f"{spec}: no {repo} on the hub; if it is private, set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise missing(f"{spec}: the hub has no such revision; give a branch, a tag or a commit") from error
    except Exception as error:  # the HTTP client's errors share no base class with OSError
        raise OSError(f"{spec}: the download failed: {first_line(error.__cause__ or error)}") from error


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
