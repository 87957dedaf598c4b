"""Whether a command may go on with the run in its folder, from which step, and what it records there.

Only rank 0 calls these, since only it has read the folder.
"""

import json
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurator import InputError
from engine.chat import Chat
from engine.ranks import Report
from harness import checkpoint
from harness.custom_rewards import reward_terms
from harness.files import checksum
from harness.grading import Grader
from harness.origin import Origin
from harness.runfolder import RunFolder
from harness.sets import Prompts, Sets
from harness.settings import EVALUATION, NO_EFFECT, ROOT, SCHEDULE, at_recorded_commit
from pretrained.hub import snapshot_commit, split_revision
from pretrained.loading import SMALL_FILES, describe_config, weight_files

GO_ON = "raise --max_steps to go on, or choose another --out_dir"

# A run of an earlier release is told these once.
_REWARDS_SINCE_RELEASE = (
    "rewards see the white space after a prefilled <think>; those in TRL's signature see no special tokens, and get "
    "the training data's format of completions in evaluations too; an answer with no reward takes no part in the update"
)
_VERIFIER_SINCE_RELEASE = "the built-in verifier reads more forms of an answer, such as ** as a power outside a box"

DESCRIPTION = "model's config or tokenizer_crc32"
_RECORDED_PROMPTS = 64
_COMPARED_QUESTIONS = 20_000  # under the tokenizer of an earlier release
_RELEASED_DATE_FORMAT = "%d %b %Y"  # earlier releases gave every template the date in this format


def check_same_settings(folder: RunFolder, settings: dict[str, Any], grader: Grader) -> None:
    free = [*NO_EFFECT, *EVALUATION]
    free.remove("transformers_layers")  # a checkpoint names its weights after the layers that ran
    if settings["change_lr"]:
        free += SCHEDULE
    if _same_reward(folder, settings["reward"], grader):
        free.append("reward")
    folder.check(settings, free)


def _same_reward(folder: RunFolder, spec: str, grader: Grader) -> bool:
    """Whether --reward names the stored functions, in files that are only spelled otherwise or have moved."""
    same_contents = folder.stored("reward_crc32") == checkpoint.checksum(grader.files)

    def functions(spec: str) -> list[tuple[Any, ...]]:
        if same_contents:
            return [(name, weight) for _, name, weight in reward_terms(spec)]
        return [(Path(file).resolve(), name, weight) for file, name, weight in reward_terms(spec)]

    return functions(folder.stored("reward", "")) == functions(spec)


def check_same_inputs(
    folder: RunFolder, sets: Sets, prompts: Prompts, origin: Origin, report: Report
) -> tuple[dict[str, Any], dict[str, str]]:
    """Compare all but the weights with what the run last had.

    Returns the entries for config.json, and a sentence on each input that is unchanged but is now read differently.
    """
    model = ModelRecord(origin, prompts)
    checksums = {DESCRIPTION: model.description(), **sets.data.contents}
    reread = {}
    if stored := folder.trained_settings():
        reread = sets.data.reread(prompts.chat)
        if sentence := model.reread(stored, same_problems="data_crc32" not in folder.changed(checksums)):
            reread[DESCRIPTION] = sentence
        if "model_record" not in stored:
            reread["reward"] = _REWARDS_SINCE_RELEASE if sets.grader.is_custom else _VERIFIER_SINCE_RELEASE
    folder.check(checksums, [*EVALUATION, *reread])
    records = {
        "model_record": model.record(),
        "data_record": sets.data.record,
        "text_completions": sets.grader.text_completions,
    }
    return checksums | records | _check_code(folder, sets.grader, report), reread


def check_same_weights(folder: RunFolder, files: list[Path]) -> dict[str, Any]:
    checksums = {"model_crc32": checkpoint.checksum(files)}
    folder.check(checksums)
    return checksums


def _check_code(folder: RunFolder, grader: Grader, report: Report) -> dict[str, Any]:
    """Edited code only warns, since the edit may be the fix for a crash."""
    reward = {"reward_crc32": checkpoint.checksum(grader.files)}
    if folder.changed(reward):
        report(f"warning: {folder.path} was last run with other contents in the --reward file")
    files = [
        path
        for folder in (".", "data", "engine", "harness", "pretrained")
        for path in sorted((ROOT / folder).glob("[a-z]*.py"))
    ]
    source = {path.relative_to(ROOT).as_posix(): checkpoint.checksum([path]) for path in files}
    if edited := folder.edited(source):
        report(f"warning: {folder.path} was last run with other source code in {', '.join(edited)}")
    return reward | {"source_crc32": source}


def is_finished(folder: RunFolder, settings: dict[str, Any]) -> bool:
    """Whether nothing is left to do. An export that was deleted is written again, if the last checkpoint is there."""
    step = settings["max_steps"]
    if folder.finished_at() != step:
        return False
    exported = (folder.model / "model.safetensors").exists()
    if settings["lora_rank"]:
        exported = exported and (folder.adapter / "adapter_model.safetensors").exists()
    return exported or not (folder.checkpoints / f"step-{step:06d}").is_dir()


def check_exports(folder: RunFolder, settings: dict[str, Any]) -> None:
    """Refuse now, and not after training, if an export would replace a user's file."""
    folder.require_ours(folder.model)
    if settings["lora_rank"]:
        folder.require_ours(folder.adapter)
    if settings["validation"]:
        folder.require_ours(folder.best)
    if settings["validation"] and settings["lora_rank"]:
        folder.require_ours(folder.best_adapter)


def find_start(folder: RunFolder, max_steps: int, report: Report) -> tuple[int, Path | None]:
    """The last step that is done, and its checkpoint. A new run has 0 and None."""
    step, saved = checkpoint.find_newest(folder.checkpoints, report)
    finished = folder.finished_at() or 0
    if (reached := max(step, finished)) > max_steps:
        raise InputError(f"{folder.path} is already at step {reached}; {GO_ON}")
    if finished and not saved:
        raise InputError(f"{folder.path} is finished and has no checkpoint to go on from; choose another --out_dir")
    return step, saved


def record_start(folder: RunFolder, config: dict[str, Any], reread: dict[str, str], done: int, report: Report) -> None:
    """Write config.json, with what changes after step `done`, and cut the logs back to that step."""
    changes = list(folder.stored("changes", []))
    if done:
        changed = [name for name in folder.changed(config) if name in EVALUATION + SCHEDULE and name not in reread]
        for name in [*changed, *reread]:
            change = {"after_step": done, "setting": name, "from": folder.stored(name), "to": config[name]}
            if name in reread:
                change["why"] = reread[name]
                report(f"note: after step {done}, {reread[name]}")
            else:
                report(f"--{name.removesuffix('_crc32')} changes after step {done}")
            changes.append(change)
    first_step = done + 1 if done else 0  # without a checkpoint, the evaluation of step 0 is repeated too
    folder.begin(config | {"working_dir": str(Path.cwd()), "changes": changes}, first_step)


def model_to_load(name: str, stored: dict[str, Any]) -> str:
    """--model at one commit, which for a stored run is the one it began with. A folder's name stays as it is."""
    name = at_recorded_commit(name, stored)
    origin = Origin(name)
    if Path(name).is_dir():
        return name
    repo, revision = split_revision(name)
    commit = origin.commit
    if stored and "model_record" not in stored and not revision:
        commit = _cached_commit(origin.config_folder.parent, stored) or commit
    return f"{repo}@{commit}"


def _cached_commit(snapshots: Path, stored: dict[str, Any]) -> str | None:
    """A run that recorded no commit has usually left its own in the hub's cache, where its checksums find it."""
    folders = sorted(snapshots.iterdir(), key=lambda folder: folder.stat().st_mtime)
    if len(folders) == 1:
        return None
    for folder in folders:
        with suppress(InputError, OSError):  # a snapshot may hold only some of its files
            if DESCRIPTION in stored and stored[DESCRIPTION] != _released_description(folder, Chat(folder)):
                continue
            if checksum(weight_files(folder)) == stored.get("model_crc32"):
                return snapshot_commit(folder)
    return None


@dataclass(frozen=True)
class ModelRecord:
    origin: Origin
    prompts: Prompts

    def description(self) -> int:
        chat = self.prompts.chat
        return _description(self.origin.config_folder, chat.tokenizer, chat.stop_ids)

    def record(self) -> dict[str, Any]:
        folder = self.origin.config_folder
        files = sorted(path for pattern in SMALL_FILES for path in folder.glob(pattern) if path.is_file())
        ids = [self.prompts.chat.prompt(problem).ids for problem in self.prompts.problems[:_RECORDED_PROMPTS]]
        return {"commit": self.origin.commit, "files_crc32": checksum(files), "prompts_crc32": _checksum_of(ids)}

    def reread(self, stored: dict[str, Any], same_problems: bool) -> str:
        """A sentence on what the stored run will read differently. Empty if nothing is, or if this is another model."""
        if "model_record" not in stored:
            return self._since_release(stored)
        then, now = stored["model_record"], self.record()
        same_files = then["files_crc32"] == now["files_crc32"]
        if stored[DESCRIPTION] != self.description():
            return "the model's config and tokenizer are unchanged, but are now read differently" if same_files else ""
        if same_problems and then["prompts_crc32"] != now["prompts_crc32"]:
            cause = "the code that makes them has" if same_files else "the tokenizer's files have"
            return f"the same prompts get other token ids, since {cause} changed"
        return ""

    def _since_release(self, stored: dict[str, Any]) -> str:
        folder, chat = self.origin.config_folder, self.prompts.chat
        released = _released_description(folder, chat)
        if stored.get(DESCRIPTION, released) != released:
            return ""
        differences = []
        if released != self.description():
            differences.append("tokenizer.json is now read as it is, with no token added to it")

        questions = [problem.question for problem in self.prompts.problems[:_COMPARED_QUESTIONS]]
        then = _released_tokenizer(folder)(questions, add_special_tokens=False, verbose=False)["input_ids"]
        now = chat.tokenizer(questions, add_special_tokens=False, verbose=False)["input_ids"]
        if count := sum(old != new for old, new in zip(then, now, strict=True)):
            differences.append(
                f"tokenizer.json is now read as it is, so {count:,} of {len(questions):,} questions get other token ids"
            )

        date_formats = set(re.findall(r"""strftime_now\(["'](.*?)["']\)""", str(chat.tokenizer.chat_template)))
        if date_formats - {_RELEASED_DATE_FORMAT}:
            differences.append("the chat template now gets its fixed date in the format that it asks for")
        return "; ".join(differences)


def _description(folder: Path, tokenizer: Any, stop_ids: Collection[int]) -> int:
    """A checksum of all but the weights that shapes the policy, leaving out what an export rewrites."""
    vocabulary = sorted(tokenizer.get_vocab().items())
    return _checksum_of([describe_config(folder), tokenizer.chat_template, vocabulary, sorted(stop_ids)])


def _released_description(folder: Path, chat: Chat) -> int:
    tokenizer = _released_tokenizer(folder)
    return _description(folder, tokenizer, (chat.stop_ids | {tokenizer.eos_token_id}) - {None})


def _released_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer  # slow to import

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _checksum_of(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())
