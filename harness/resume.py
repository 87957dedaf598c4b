"""The start of a run, new or resumed: what it reads, whether it may go on in its folder, and from which step.

A dry run makes the same start. `stored` is the config.json of a run that has trained, and is empty for a new one.
"""

import json
import shlex
import uuid
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurator import InputError, Settings, built_in_task
from engine.chat import Chat
from engine.ranks import Ranks, Report
from harness import checkpoint, code, exports
from harness.custom_rewards import reward_terms
from harness.files import checksum
from harness.grading import Grader
from harness.origin import Origin
from harness.prompts import Prompts, make_prompts
from harness.runfolder import RunFolder
from harness.sets import Sets, load_sets
from harness.settings import EVALUATION, NO_EFFECT, SCHEDULE, at_recorded_commit
from pretrained.hub import snapshot_commit, split_revision
from pretrained.loading import SMALL_FILES, describe_config, weight_files

DESCRIPTION = "model's config or tokenizer_crc32"
_GO_ON = "raise --max_steps to go on, or choose another --out_dir"

_Config = dict[str, Any]


@dataclass(frozen=True)
class Start:
    """All that is known of a run before its model's weights are read."""

    grader: Grader
    origin: Origin
    prompts: Prompts
    code: code.Code
    step: int  # the last one that is done
    checkpoint: Path | None  # of that step
    config: _Config  # to be written to config.json

    @property
    def finished(self) -> bool:
        """A run with work left either begins at step 0, or goes on from a checkpoint."""
        return self.step > 0 and not self.checkpoint


def find_start(settings: Settings, folder: RunFolder, ranks: Ranks, report: Report) -> Start:
    """All ranks call this. The cheap checks come first, and nothing is written but the lock."""
    if settings.data == "arithmetic":
        report("the built-in task, with " + " ".join(_flag(name, getattr(settings, name)) for name in built_in_task()))

    # 1. The code, the reward and the data.
    program = code.program_code()
    stored = ranks.first(folder.read)
    sets = load_sets(settings, report, stored)
    source = code.with_reward(program, sets.grader.files)
    model = ranks.first(lambda: _claim(folder, settings, sets.grader, source))

    # 2. The prompts, which need only the model's config and tokenizer.
    origin = Origin(model, settings.transformers_layers)
    if origin.checkpoints:
        report(f"note: a resume will need {settings.model}, which its run may prune; eval.py --export makes a copy")
    prompts = make_prompts(sets.problems, sets.benchmarks, origin, settings, report)

    # 3. The step to start from.
    config = ranks.first(lambda: _config(folder, settings, sets, origin, prompts.chat, source))
    notes = ranks.first(lambda: _check_same_inputs(folder, config, sets, origin, prompts.chat))
    step, saved = ranks.first(lambda: _find_step(folder, settings, report))
    if saved:
        config["changes"] = _changes(stored, config, step, notes, code.edits_since(stored, source), report)
        origin.own_head = stored["own_head"]  # the checkpoint may have no head of its own to load
    return Start(sets.grader, origin, prompts, source, step, saved, config)


def _claim(folder: RunFolder, settings: Settings, grader: Grader, source: code.Code) -> str:
    """Take the folder, unless it holds a run of other settings or other code. Returns the model to load."""
    folder.require_writable()
    if not settings.dry_run:
        folder.claim()
    check_same_settings(folder, settings, grader)
    _check_same_code(folder, settings, source)
    return _at_one_commit(settings.model, folder.read())


def _config(
    folder: RunFolder, settings: Settings, sets: Sets, origin: Origin, chat: Chat, source: code.Code
) -> _Config:
    small_files = sorted(path for pattern in SMALL_FILES for path in origin.config_folder.glob(pattern))
    return {
        "format": checkpoint.FORMAT,
        "version": code.VERSION,
        "run_id": folder.config.get("run_id", uuid.uuid4().hex),
        "marks": True,
        "changes": [],
        **vars(settings),
        **sets.checksums,
        DESCRIPTION: _description(origin.config_folder, chat.tokenizer, chat.eos_ids),
        "reward_crc32": checksum(sets.grader.files),
        "text_completions": sets.grader.text_completions,
        "model_record": {"commit": origin.commit, "files_crc32": checksum(filter(Path.is_file, small_files))},
        "data_record": sets.record,
        "code": code.checksums(source),
        "code_copy": code.copy_name(source),
        "working_dir": str(Path.cwd()),
    }


def record_start(folder: RunFolder, start: Start, model_crc32: int) -> None:
    """Rank 0's first write, once the checkpoint has loaded. It cuts the logs back to the step that is done."""
    code.keep_copy(start.code, folder.path)
    exports.mark_old_model(folder)
    config = start.config | {"model_crc32": model_crc32, "own_head": start.origin.own_head}
    first_step = start.step + 1 if start.step else 0  # without a checkpoint, the evaluation of step 0 is repeated too
    folder.begin(config, first_step)


# Whether it is the same run


def check_same_settings(folder: RunFolder, settings: Settings, grader: Grader) -> None:
    stored = folder.read()
    free = [*NO_EFFECT, *EVALUATION]
    free.remove("transformers_layers")  # a checkpoint names its weights after the layers that ran
    if settings.change_lr:
        free += SCHEDULE
    # The same functions may be in files that are only spelled otherwise, or have moved.
    same_files = stored.get("reward_crc32") == checksum(grader.files)
    if same_files and _functions(stored["reward"]) == _functions(settings.reward):
        free.append("reward")
    changed = [name for name in _differing(stored, vars(settings)) if name not in free]
    if not changed:
        return
    differences = [f"--{name} was {stored[name]!r} and is now {getattr(settings, name)!r}" for name in changed]
    flags = " ".join(_flag(name, stored[name]) for name in changed)
    if set(changed) <= set(SCHEDULE):
        flags += ", or with --change_lr=true"
    raise InputError(
        f"{folder.path} holds another run: {'; '.join(differences)}. "
        f"That run goes on with {flags}. For a new one, choose another --out_dir"
    )


def _differing(stored: _Config, values: _Config) -> list[str]:
    return [name for name, value in values.items() if stored.get(name, value) != value]


def _flag(name: str, value: Any) -> str:
    text = "auto" if value is None else str(value)
    return f"--{name}={text.lower() if isinstance(value, bool) else shlex.quote(text)}"


def _functions(reward: str) -> list[tuple[str, float]]:
    return [(term.name, term.weight) for term in reward_terms(reward)]


def _check_same_code(folder: RunFolder, settings: Settings, source: code.Code) -> None:
    stored = folder.read()
    edited = code.edits_since(stored, source)
    has_steps_left = folder.finished_at() < settings.max_steps  # or else the result would be the old code's
    if not edited or (settings.change_code and has_steps_left):
        return
    remedy = "pass --change_code=true" if has_steps_left else "raise --max_steps and pass --change_code=true"
    raise InputError(
        f"{folder.path} holds a run of other code, which differs in {', '.join(edited)}; "
        f"its copy is in {folder.path / stored['code_copy']}. "
        f"Choose another --out_dir, or {remedy} to go on under this code and record the change"
    )


def _check_same_inputs(folder: RunFolder, config: _Config, sets: Sets, origin: Origin, chat: Chat) -> dict[str, str]:
    """An input that is read as something else is refused, unless its bytes are the same. Returns a note on those."""
    stored = folder.read()
    notes = {"data_crc32": sets.note}
    if DESCRIPTION in _differing(stored, config):
        if "model_record" in stored:
            same_files = stored["model_record"]["files_crc32"] == config["model_record"]["files_crc32"]
        else:
            same_files = stored[DESCRIPTION] == _description_without_record(origin.config_folder, chat)
        if same_files:
            notes[DESCRIPTION] = "the model's config and tokenizer are unchanged, but are now read differently"
    _require_same_contents(folder, {name: config[name] for name in (DESCRIPTION, "data_crc32") if not notes.get(name)})
    return notes


def check_same_weights(folder: RunFolder, origin: Origin) -> int:
    """Returns their checksum."""
    crc32 = checksum(origin.files())
    _require_same_contents(folder, {"model_crc32": crc32})
    return crc32


def _require_same_contents(folder: RunFolder, checksums: dict[str, int]) -> None:
    stored = folder.read()
    differences = [f"--{name.removesuffix('_crc32')} has other contents" for name in _differing(stored, checksums)]
    if not differences:
        return
    message = f"{folder.path} holds another run: {'; '.join(differences)}. Undo that, or choose another --out_dir"
    if "model_record" not in stored:
        message += ". This run recorded no commits: if the change is on the hub, pass the old one as name@revision"
    raise InputError(message)


# Where it goes on, and what changes there


def _find_step(folder: RunFolder, settings: Settings, report: Report) -> tuple[int, Path | None]:
    """The last step that is done, and its checkpoint if the run has work left."""
    max_steps = settings.max_steps
    finished = folder.finished_at()
    can_export_again = (folder.checkpoints / f"step-{max_steps:06d}").is_dir()  # if the export was deleted
    if finished == max_steps and (exports.is_exported(folder) or not can_export_again):
        earlier = "" if folder.config.get("version") == code.VERSION else " under another version of the code"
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


def _changes(
    stored: _Config, config: _Config, step: int, notes: dict[str, str], edited: list[str], report: Report
) -> list[dict[str, Any]]:
    """The run's earlier changes, and those that this command makes."""
    # Steps after the checkpoint are trained again, under every change that has been made so far.
    changes = [change | {"after_step": min(change["after_step"], step)} for change in stored.get("changes", [])]

    def add(name: str, then: Any, now: Any, note: str, **more: Any) -> None:
        changes.append({"after_step": step, "setting": name, "from": then, "to": now, **more})
        report(f"note: after step {step}, {note}")

    if stored.get("version") != code.VERSION:
        add("version", stored.get("version"), code.VERSION, f"the run goes on under version {code.VERSION}")
    if edited:
        add("code", stored["code_copy"], config["code_copy"], f"the code changes in {', '.join(edited)}", files=edited)
    for name in _differing(stored, config):
        if notes.get(name):
            add(name, stored[name], config[name], notes[name], why=notes[name])
        elif name in EVALUATION + SCHEDULE or (name == "reward_crc32" and "code" not in stored):
            add(name, stored[name], config[name], f"--{name.removesuffix('_crc32')} changes")
    return changes


# Which model it is


def _at_one_commit(name: str, stored: _Config) -> str:
    """A hub's model at one commit, which for a stored run is the one that it began with. A folder stays as it is."""
    name = at_recorded_commit(name, stored)
    if Path(name).is_dir():
        return name
    origin = Origin(name)
    repo, revision = split_revision(name)
    is_unknown = stored and "model_record" not in stored and not revision
    if is_unknown and (commit := _cached_commit(origin.config_folder.parent, stored)):
        return f"{repo}@{commit}"
    return origin.full_name


def _cached_commit(snapshots: Path, stored: _Config) -> str | None:
    """A run that recorded no commit has usually left its own in the hub's cache, where its checksums find it."""
    for folder in sorted(snapshots.iterdir(), key=lambda folder: folder.stat().st_mtime):
        with suppress(InputError, OSError):  # a snapshot may hold only some of its files
            if DESCRIPTION in stored and stored[DESCRIPTION] != _description_without_record(folder, Chat(folder)):
                continue
            if checksum(weight_files(folder)) == stored["model_crc32"]:
                return snapshot_commit(folder)
    return None


def _description(folder: Path, tokenizer: Any, eos_ids: Collection[int]) -> int:
    """A checksum of all but the weights that shapes the policy, leaving out what an export rewrites."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    parts = [describe_config(folder), tokenizer.chat_template, vocabulary, sorted(eos_ids)]
    return zlib.crc32(json.dumps(parts).encode())


def _description_without_record(folder: Path, chat: Chat) -> int:
    """A run whose config.json lacks "model_record" described the tokenizer as AutoTokenizer reads it."""
    from transformers import AutoTokenizer  # slow to import

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return _description(folder, tokenizer, (chat.eos_ids | {tokenizer.eos_token_id}) - {None})
