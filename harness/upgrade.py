"""A run's folder from any release, as this release would have written it. No other file knows of an earlier one.

Format 1 was written by 0.1.0 and 0.2.0, and kept only checksums of its problems. The functions here upgrade it in
memory. Only `save` writes, and only train.py calls it, so evaluating or comparing a run never changes its folder.
"""

import hashlib
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from configurator import InputError, Settings
from data.files import Commits
from data.problems import Benchmarks, pick, set_names
from engine.chat import Problem
from engine.ranks import Report
from harness import sets
from harness.code import REWARD, SCRIPT, Code, file_checksum
from harness.files import checksum, read_log, read_object, write_json
from harness.grading import has_text_prompts
from harness.sets import Sets, Source, Split
from harness.settings import MARK, RunConfig, train_defaults
from pretrained.hub import snapshot_commit
from pretrained.loading import SMALL_FILES, find_config, weight_files

FORMAT = 2  # of a run's folder
_KEY_DIGITS = 12  # of the hash by which format 1 names a row or a question


def read_config(run: Path) -> RunConfig:
    """The config.json of the run in this folder, or nothing if it holds none."""
    stored = read_object(run / "config.json")
    if "run_id" not in stored or type(stored.get("format")) is not int:
        return {}
    if stored["format"] > FORMAT:
        raise InputError(f"{run} has format {stored['format']}, newer than {FORMAT}: upgrade bicc-rcc")
    config = train_defaults() | stored  # a run that is older than a setting ran as that setting's default does
    if stored["format"] == FORMAT:
        return config

    if "code" in stored:  # it did not record what its script changed, so that script may have sampled
        config["scoring_code"] = _of_users(stored["code"])
    unrecorded = {
        "version": None,
        "changes": [],
        "code": stored.get("source_crc32", {}) | {"--reward's file": stored.get("reward_crc32", 0)},
        "code_copy": None,
        "reward_crc32": 0,
        "scoring_code": None,
        "model_record": {"commit": None, "files_crc32": None},
        "own_head": False,  # it followed the config's tie_word_embeddings, whatever the weights held
        "text_completions": None,
        "working_dir": ".",
    }
    config.pop("source_crc32", None)
    config.pop("marks", None)
    return unrecorded | config


def _of_users(checksums: dict[str, int]) -> dict[str, int]:
    return {name: crc for name, crc in checksums.items() if name.startswith((SCRIPT, REWARD))}


def read_mark(export: Path) -> dict[str, Any]:
    """The run.json of an exported model. The first release wrote none, and its successor gave it only a run_id."""
    mark = read_object(export / MARK)
    if "crc32" in mark or export.name != "model" or not (export / "config.json").is_file():
        return mark
    stored = read_object(export.parent / "config.json")
    has_no_marks = stored.get("format") == 1 and "marks" not in stored
    if "run_id" not in stored or not (has_no_marks or mark.get("run_id") == stored["run_id"]):
        return mark
    files = [path for pattern in (*SMALL_FILES, "model.safetensors") for path in sorted(export.glob(pattern))]
    step = read_object(export.parent / "summary.json").get("step")
    return {"run_id": stored["run_id"], "step": step, **mark, "crc32": {path.name: checksum([path]) for path in files}}


def open_sets(run: Path, config: RunConfig, data: str, eval_data: str, report: Report) -> tuple[RunConfig, Sets]:
    """The run's sets, and its config with their record. A run that kept none reads them from these two sources."""
    if config["format"] == FORMAT:
        return config, sets.read_sets(run, config["sets"])
    settings = Settings(**config)
    record = config.get("data_record", {})
    commits = dict(record.get("commits", {}))

    # 1. The training and validation problems.
    problems, source = _read(data, "train", settings, commits)
    held_out = _held_out(problems, settings.validation, record)
    left_out = {*record.get("left_out", "").split(), *(_key(problem.question) for problem in held_out)}
    training = [problem for problem in problems if _key(problem.question) not in left_out]

    # 2. They must be the same problems, or else come from files that are not known to have changed.
    changes = list(config["changes"])
    data_crc32 = sets.fingerprint(training, with_rows=bool(settings.reward))
    if data_crc32 != config["data_crc32"]:
        files_crc32 = sets.files_checksum(data, "train", (sets.reading_flags(settings), settings.validation), commits)
        same_files = files_crc32 == record["data_crc32"] if record else data.endswith(config["data"])
        if not same_files:
            raise InputError(f"{run} holds another run: {data} has other contents than it began with")
        why = f"{data} is now read as other problems than the run began with, and it goes on with those"
        if held_out and not record:
            why += ". Its validation problems are drawn anew, so it may have trained on some"
        step = max((row["step"] for row in read_log(run / "metrics.jsonl")), default=0)
        change = {"after_step": step, "setting": "data_crc32", "from": config["data_crc32"], "to": data_crc32}
        changes.append(change | {"why": why})
        report(f"note: {why}")

    # 3. The evaluation sets. The run scored them whole, unless it had been given them on a resume.
    tests: Benchmarks = {}
    sources: dict[str, Source] = {}
    for name, spec in set_names(eval_data).items():
        tests[name], sources[name] = _read(spec, "test", sets.settings_of_set(name, settings), commits)
    scored = [*held_out, *(problem for test in tests.values() for problem in test[: settings.eval_limit or None])]
    unwritten: dict[str, bytes] = {}
    if tests and sets.fingerprint(scored, with_rows=bool(settings.reward)) != config["eval_data_crc32"]:
        report(f"note: {eval_data} may give other problems than those that the run was scored on")
        for name, test in tests.items():
            tests[name] = sets.without_trained(name, test, training, settings, report, unwritten)

    # 4. Their files.
    validation = {"validation": held_out} if held_out else {}
    evaluation = {}
    for name, test in sets.mark_trained_on(validation | tests, training, settings.instruction).items():
        evaluation[name] = sets.keep(f"eval-{name}", test, sources.get(name, {}), unwritten)
    kept = Sets(sets.keep("train", training, source, unwritten), evaluation, commits, unwritten)
    config = {name: value for name, value in config.items() if name != "data_record"}
    config |= {"eval_data": eval_data, "sets": kept.record(), "text_completions": has_text_prompts(training)}
    return config | {"changes": changes}, kept


def _read(spec: str, split: Split, settings: Settings, commits: Commits) -> tuple[list[Problem], Source]:
    """Where today's reading stops at a doubtful column, the question's column alone is taken, as it was at first."""
    try:
        return sets.read_source(spec, split, settings, lambda text: None, commits)
    except InputError:
        if settings.question_template:
            raise
    plain = Settings(**vars(settings) | {"question_template": "{question}"})
    problems, source = sets.read_source(spec, split, plain, lambda text: None, commits)
    return problems, source | {"files_crc32": sets.files_checksum(spec, split, sets.reading_flags(settings), commits)}


def _held_out(problems: list[Problem], count: int, record: dict[str, Any]) -> list[Problem]:
    """Another reading of the same rows may draw other problems, so the recorded rows come first."""
    drawn = [problems[pick(len(problems), (), position)] for position in range(count)]
    keys = record.get("held_out", "").split()
    if keys == list(map(_row_key, drawn)):
        return drawn
    by_key = {_row_key(problem): problem for problem in problems}
    return [by_key[key] for key in keys if key in by_key] or drawn


def _row_key(problem: Problem) -> str:
    return _key(json.dumps(problem.row or problem.source, default=str))  # the built-in task has no rows


def _key(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_KEY_DIGITS]


def with_code_and_commit(config: RunConfig, code: Code, reward_crc32: int) -> RunConfig:
    """What else a resume compares, and format 1 may lack."""
    if config["format"] == FORMAT:
        return config
    recorded = dict(config["code"])
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if config["version"] is None:  # of the user's files, it kept only the checksum of the reward's bytes
        same_reward = config["reward_crc32"] == reward_crc32
        recorded |= {name: crc for name, crc in _of_users(code.checksums).items() if same_reward or SCRIPT in name}
    elif script.is_file() and file_checksum(script) in recorded.values():  # it counted a script that only launches
        for name in recorded.keys() - code.checksums.keys():
            if name.startswith(SCRIPT):
                del recorded[name]

    model_record = dict(config["model_record"])
    if model_record["files_crc32"] is None and "@" not in config["model"] and not Path(config["model"]).is_dir():
        model_record["commit"] = _cached_commit(config["model"], config["model_crc32"])
    return config | {"code": recorded, "model_record": model_record}


def _cached_commit(model: str, weights_crc32: int) -> str | None:
    """A run that recorded no commit has usually left its own in the hub's cache, where its checksum finds it."""
    with suppress(InputError):  # the name may be that of a folder that has moved
        for folder in sorted(find_config(model).parent.iterdir(), key=lambda folder: folder.stat().st_mtime):
            with suppress(InputError, OSError):  # a snapshot may hold only some of its files
                if checksum(weight_files(folder)) == weights_crc32:
                    return snapshot_commit(folder)
    return None


def save(run: Path, config: RunConfig, kept: Sets) -> None:
    """Only config.json is replaced, in one rename that comes last. After a kill, the folder is still of format 1."""
    if config["format"] == FORMAT:
        return
    if mark := read_mark(run / "model"):
        write_json(run / "model" / MARK, mark)
    stored = read_config(run)
    # Other problems than the run had may be a slip in the command. They are kept only once the run trains on.
    if (config["changes"], config["eval_data"]) == (stored["changes"], stored["eval_data"]):
        kept.write(run)
        write_json(run / "config.json", config | {"format": FORMAT})
