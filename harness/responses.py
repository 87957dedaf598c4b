"""An evaluation's files: the scores in eval.json, and beside them a record of each response."""

import itertools
import json
import os
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from configurator import BOOLEANS, InputError
from engine.chat import Problem
from harness.files import atomic, json_line, parse_object, tagged, untagged, write_json
from rollout import Answer

Record = dict[str, Any]  # one response with its problem, and with its verdict once it is graded
Responses = dict[str, list[Record]]  # by the set's name

# In a run's folder.
FIRST_EVAL = "first_eval.responses.jsonl"
LAST_EVAL = "last_eval.responses.jsonl"

_REQUIRED = ("data", "problem", "question", "gold", "response", "tokens", "finished")
_READ_LIMIT = 2**24  # bytes that are read to recognise a file, since --out may name a huge one by mistake


def to_record(name: str, index: int, sample: int, problem: Problem, answer: Answer) -> Record:
    record = {
        "data": name,
        "problem": index,
        "id": problem.id,
        "question": problem.question,
        "gold": problem.answer,
        "response": answer.text,
        "tokens": answer.length,
        "finished": not answer.truncated,
        "sample": sample,
        "source": problem.source,
        "row": problem.row,
        "history": problem.history,
        "ids": answer.tokens,
    }
    if problem.alternatives:
        record["alternatives"] = problem.alternatives
    if problem.trained_on:
        record["trained_on"] = True
    if problem.frame:
        record["frame"] = problem.frame
    if answer.plain_text != answer.text:
        record["completion"] = answer.plain_text
    return record


def problem_of(record: Record) -> Problem:
    return Problem(
        question=record["question"],
        answer=str(record["gold"]),
        row=record.get("row", {}),
        history=tuple(record.get("history", ())),
        source=record["source"],
        id=record.get("id", 0),
        frame=tuple(record["frame"]) if record.get("frame") else None,
        alternatives=tuple(map(str, record.get("alternatives", ()))),
    )


def answer_of(record: Record) -> Answer:
    """With all that a grader reads."""
    return Answer(
        prompt=[],
        tokens=record.get("ids", []),
        truncated=not record["finished"],
        text=record["response"],
        plain_text=str(record.get("completion", record["response"])),
    )


def by_problem(records: list[Record]) -> list[list[Record]]:
    problems = defaultdict(list)
    for record in records:
        problems[record["problem"]].append(record)
    return [problems[index] for index in sorted(problems)]


def responses_path(scores: str | Path) -> Path:
    return Path(str(scores).removesuffix(".json") + ".responses.jsonl")


def write_responses(path: Path, responses: Responses) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for records in responses.values():
            file.writelines(json_line(record, tagged) for record in records)


def read_responses(path: Path) -> Responses:
    responses = defaultdict(list)
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            record = _parse(line)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}:{number} is not a saved response with {_REQUIRED}: {error}") from None
        responses[record["data"]].append({"source": f"{path}:{number}"} | record)
    if not responses:
        raise InputError(f"{path} holds no responses")
    return dict(responses)


def _parse(line: bytes) -> Record:
    record = json.loads(line, object_hook=untagged)
    for field in _REQUIRED:
        if field not in record:
            raise KeyError(field)
    # A file that went through a spreadsheet may hold "false" as text.
    record["finished"] = BOOLEANS.get(str(record["finished"]).lower())
    if not isinstance(record["response"], str) or not isinstance(record["tokens"], int) or record["finished"] is None:
        raise TypeError("response must be text, tokens a whole number, and finished true or false")
    return record


class Output:
    """eval.py's --out. An earlier evaluation of that name is kept, as eval.1.json and so on."""

    def __init__(self, out: str) -> None:
        """Refuse a name that cannot be written, or that another program's file has."""
        self.scores = Path(out)
        self.scores.parent.mkdir(parents=True, exist_ok=True)
        if (self.scores.exists() and not self.scores.is_file()) or not os.access(self.scores.parent, os.W_OK):
            raise InputError(f"--out={out} must be a file that can be written")
        self.responses = responses_path(out)
        self._written: list[int] = []  # when this last wrote each file
        for path in self._existing():
            if not self._is_ours(path):
                raise InputError(f"--out={out} would overwrite {path}, which eval.py did not write; choose another")

    def write(self, scores: dict[str, Any], responses: Responses) -> None:
        # This looks each time, since another eval.py may be running in the same folder.
        if self._existing() and self._modified() != self._written:
            self._keep_earlier()
        write_responses(self.responses, responses)
        write_json(self.scores, scores)
        self._written = self._modified()

    def _existing(self) -> list[Path]:
        return [path for path in (self.scores, self.responses) if path.exists() and path.stat().st_size]

    def _modified(self) -> list[int]:
        return [path.stat().st_mtime_ns for path in self._existing()]

    def _is_ours(self, path: Path) -> bool:
        with path.open("rb") as file:
            if path == self.responses:
                return parse_object(file.readline(_READ_LIMIT)).keys() >= set(_REQUIRED)
            text = file.read(_READ_LIMIT)
        sets = parse_object(text).values()
        if not sets:  # a reward may have failed before any set had scores
            return text.strip() == b"{}"
        return all(isinstance(scores, dict) and "pass@1" in scores for scores in sets)

    def _keep_earlier(self) -> None:
        for number in itertools.count(1):
            kept = self.scores.with_name(f"{self.scores.stem}.{number}{self.scores.suffix or '.json'}")
            if not kept.exists() and not responses_path(kept).exists():
                break
        for path in self._existing():
            shutil.move(path.resolve(), kept if path == self.scores else responses_path(kept))
        print(f"the earlier {self.scores} and its responses are kept as {kept}", flush=True)
