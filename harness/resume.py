"""Whether a command may go on with the run in its folder, from which step, and what it changes there.

`stored` is the config.json of a run that has trained. For a new run it is empty, and every check passes.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from configurator import InputError, Settings
from engine.chat import Chat
from engine.ranks import Report
from harness import checkpoint, exports
from harness.code import VERSION, Code, edits_since
from harness.custom_rewards import reward_terms
from harness.files import checksum
from harness.grading import Grader
from harness.origin import Origin
from harness.runfolder import RunFolder
from harness.settings import DESCRIPTION, EVALUATION, NO_EFFECT, SCHEDULE, RunConfig, as_flag
from pretrained.loading import SMALL_FILES, describe_config

_GO_ON = "raise --max_steps to go on, or choose another --out_dir"


# Whether it is the same run


def check_same_settings(folder: RunFolder, stored: RunConfig, settings: Settings, grader: Grader) -> None:
    free = [*NO_EFFECT, *EVALUATION]
    free.remove("transformers_layers")  # a checkpoint names its weights after the layers that ran
    if settings.change_lr:
        free += SCHEDULE
    if stored and _is_same_reward(stored, settings, grader):
        free.append("reward")
    changed = [name for name in _differing(stored, vars(settings)) if name not in free]
    if not changed:
        return
    differences = [f"--{name} was {stored[name]!r} and is now {getattr(settings, name)!r}" for name in changed]
    flags = " ".join(as_flag(name, stored[name]) for name in changed)
    if set(changed) <= set(SCHEDULE):
        flags += ", or with --change_lr=true"
    raise InputError(
        f"{folder.path} holds another run: {'; '.join(differences)}. "
        f"That run goes on with {flags}. For a new one, choose another --out_dir"
    )


def _differing(stored: RunConfig, values: RunConfig) -> list[str]:
    return [name for name, value in values.items() if stored.get(name, value) != value]


def _is_same_reward(stored: RunConfig, settings: Settings, grader: Grader) -> bool:
    """The same functions may be in files that have moved or been renamed. An edit is for the check of the code."""
    then = reward_terms(stored["reward"])
    now = reward_terms(settings.reward)
    same_names = [Path(term.source).name for term in then] == [Path(term.source).name for term in now]
    same_files = same_names or stored["reward_crc32"] == checksum(grader.files)
    return same_files and [(term.name, term.weight) for term in then] == [(term.name, term.weight) for term in now]


def check_same_code(folder: RunFolder, stored: RunConfig, settings: Settings, code: Code) -> None:
    edited = edits_since(stored["code"], stored["version"], code)
    if edited and not settings.change_code:
        raise InputError(
            f"{folder.path} holds a run of other code, which differs in {', '.join(edited)}. "
            "Choose another --out_dir, or pass --change_code=true to go on under this code and record the change"
        )


def describe_model(origin: Origin, chat: Chat) -> RunConfig:
    """Checksums of all but the weights that shapes the policy: of its files' bytes, and of what is read from them."""
    files = sorted(path for pattern in SMALL_FILES for path in origin.config_folder.glob(pattern) if path.is_file())
    vocabulary = sorted(chat.tokenizer.get_vocab().items())
    parts = [describe_config(origin.config_folder), chat.tokenizer.chat_template, vocabulary, sorted(chat.eos_ids)]
    return {
        "model_record": {"commit": origin.commit, "files_crc32": checksum(files)},
        DESCRIPTION: zlib.crc32(json.dumps(parts).encode()),
    }


def check_same_description(folder: RunFolder, stored: RunConfig, described: RunConfig) -> None:
    """Either checksum will do, since files can be saved again, and a release can read the same ones differently."""
    if DESCRIPTION not in _differing(stored, described):
        return
    if stored["model_record"]["files_crc32"] not in (None, described["model_record"]["files_crc32"]):
        raise _other_model(folder, "--model's config or tokenizer")


def check_same_weights(folder: RunFolder, stored: RunConfig, model_crc32: int) -> None:
    if stored and stored["model_crc32"] != model_crc32:
        raise _other_model(folder, "--model")


def _other_model(folder: RunFolder, what: str) -> InputError:
    return InputError(
        f"{folder.path} holds another run: {what} has other contents. "
        "Undo that, name the hub's old commit as name@revision, or choose another --out_dir"
    )


# Where it goes on, and what changes there


def find_step(folder: RunFolder, settings: Settings, report: Report) -> tuple[int, Path | None]:
    """The last step that is done, and its checkpoint if the run has work left."""
    max_steps = settings.max_steps
    finished = folder.finished_at()
    can_export_again = (folder.checkpoints / f"step-{max_steps:06d}").is_dir()  # if the export was deleted
    if finished == max_steps and (exports.is_exported(folder) or not can_export_again):
        earlier = "" if folder.config["version"] == VERSION else " under another version of the code"
        report(f"{folder.path} holds this run, finished{earlier}; {_GO_ON}")
        return max_steps, None

    exports.require_room_to_export(folder, settings)
    step, saved = checkpoint.find_newest(folder.checkpoints, report)
    if max(step, finished) > max_steps:
        raise InputError(f"{folder.path} is already at step {max(step, finished)}; {_GO_ON}")
    if step < finished:
        raise InputError(
            f"{folder.path} finished at step {finished}, and has no checkpoint of that step to go on from. "
            f"Start from --model={folder.model} in another --out_dir, "
            f"or delete its summary.json to drop all after step {step} and train that again"
        )
    return step, saved


def changes(stored: RunConfig, config: RunConfig, step: int, code: Code, report: Report) -> list[dict[str, Any]]:
    """The run's earlier changes, and those that this command makes."""
    # Steps after the checkpoint are trained again, under every change that has been made so far.
    found = [change | {"after_step": min(change["after_step"], step)} for change in stored["changes"]]

    def add(name: str, key: str, note: str, **more: Any) -> None:
        found.append({"after_step": step, "setting": name, "from": stored[key], "to": config[key], **more})
        report(f"note: after step {step}, {note}")

    if stored["version"] != VERSION:
        add("version", "version", f"the run goes on under version {VERSION}")
    if edited := edits_since(stored["code"], stored["version"], code):
        add("code", "code_copy", f"the code changes in {', '.join(edited)}", files=edited)
    for name in _differing(stored, config):
        if name == DESCRIPTION:
            why = "the model's config and tokenizer are now read differently"
            add(name, name, why, why=why)
        elif name in EVALUATION + SCHEDULE:
            add(name, name, f"--{name.removesuffix('_crc32')} changes")
    return found
