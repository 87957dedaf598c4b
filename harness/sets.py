"""The training and evaluation sets of a run: which problems are held out, which prompts fit, and who grades them."""

import hashlib
import heapq
import json
import os
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from bicc import context_budget
from configurator import InputError
from data.files import Sources
from data.problems import (
    INSTRUCTION,
    dataset_name,
    load_problems,
    pick,
    split_specs,
)
from data.rows import (
    FirstRelease,
    RowReader,
    SecondRelease,
    asks_format,
)
from engine.chat import CONTROL_TOKEN, Chat, Problem, Prompt
from engine.ranks import Report
from harness.custom_rewards import reward_terms
from harness.grading import Grader, has_text_prompts
from harness.origin import Origin
from reward import is_readable

_SOURCES_SHOWN = 3

_CHECKED_GOLDS = 20_000  # enough to show a fault in a set, and parsing all of a large one would delay the first step

_Settings = dict[str, Any]
_Sets = dict[str, list[Problem]]

_KEY_DIGITS = 12  # of the hash that names a held-out row

_MEASURED = 64  # prompts that are tokenised to find the longest, since all of a large set would take minutes

_USUAL_OPENINGS = ("solve the following math problem", "let's think", "please reason")  # before " step by step"
_SENTENCE_END = re.compile(r"\n|[.?]\$?\s")
_NOT_ALPHANUMERIC = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
# Punctuation that looks like maths: \( and \), a hyphen between words, and an exclamation mark.
_PROSE_SIGNS = re.compile(r"\\[()]|(?<=[a-z]{2})-(?=[a-z]{2})|(?<![\d)])!|!\s*\Z")
_NUMBER_WORD_OR_OPERATOR = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|[-+*/^=<>()|!%×÷\u2200-\u22ff]")

_SHOWN_CHARS = 60  # of a gold or a question in a report


def some_sources(problems: Sequence[Problem]) -> str:
    """Where the first few of these problems stand, for a message."""
    sources = [problem.source for problem in problems[:_SOURCES_SHOWN]]
    if len(problems) > _SOURCES_SHOWN:
        sources.append("...")
    return ", ".join(sources)


def hold_out(problems: list[Problem], count: int) -> tuple[list[Problem], dict[str, list[Problem]]]:
    """The problems to train on, and the set "validation". It is the same for every seed, so that runs compare."""
    if count >= len(problems):
        raise InputError(f"--validation={count} leaves none of the {len(problems)} problems to train on")
    return set_aside(problems, [problems[pick(len(problems), (), position)] for position in range(count)])


def set_aside(problems: list[Problem], held: list[Problem]) -> tuple[list[Problem], dict[str, list[Problem]]]:
    """The problems to train on, and `held` as the set "validation". No question is on both sides."""
    held_questions = {problem.question for problem in held}
    rest = [problem for problem in problems if problem.question not in held_questions]
    return rest, {"validation": held} if held else {}


def verified_sets(settings: dict[str, Any]) -> set[str]:
    """The evaluation sets that the verifier grades in place of the custom reward."""
    return {name.strip() for name in settings.get("verified", "").split(",")} - {""}


def with_special_tokens(problems: list[Problem], chat: Chat) -> list[tuple[Problem, str]]:
    """The problems that spell a control token, of this model or of another, which Chat will keep as text."""
    found = []
    for problem in problems:
        if problem.frame:
            continue
        text = " ".join([problem.question, *(turn["content"] for turn in problem.history)])
        if token := chat.control_tokens.search(text) or CONTROL_TOKEN.search(text):
            found.append((problem, token[0]))
    return found


def _report_tokens(problems: list[Problem], chat: Chat, report: Report) -> None:
    if found := with_special_tokens(problems, chat):
        _, token = found[0]
        where = some_sources([problem for problem, _ in found])
        report(
            f"{len(found)} prompts hold a special token such as {token}, which stays plain text; "
            f"--raw_prompts sends prompts as they are written ({where})"
        )


def benchmark_prompts(benchmarks: dict[str, list[Problem]], chat: Chat, report: Report) -> dict[str, list[Prompt]]:
    prompts = {}
    for name, problems in benchmarks.items():
        _report_tokens(problems, chat, report)
        prompts[name] = [chat.prompt(problem) for problem in problems]
    return prompts


def training_problems(problems: list[Problem], chat: Chat, max_prompt_tokens: int, report: Report) -> list[Problem]:
    """The problems whose prompts fit. A prompt that is too long is left out, and never truncated."""
    _report_tokens(problems, chat, report)
    kept = []
    too_long = []
    for problem in problems:
        if chat.prompt_length(problem, at_least=max_prompt_tokens) > max_prompt_tokens:
            too_long.append(problem)
        else:
            kept.append(problem)
    if not kept:
        raise InputError(f"every prompt is longer than --max_prompt_tokens={max_prompt_tokens}")
    if too_long:
        where = some_sources(too_long)
        report(f"left out {len(too_long)} prompts over --max_prompt_tokens={max_prompt_tokens} ({where})")
    return kept


def reading_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide which problems a file gives."""
    return {
        "question_column": settings["question_column"],
        "answer_column": settings["answer_column"],
        "instruction": settings["instruction"],
        "question_template": settings.get("question_template", ""),
        "raw_prompts": settings.get("raw_prompts", False),
        "system_prompt": settings.get("system_prompt", ""),
        "need_answer": any(not file for file, _, _ in reward_terms(settings["reward"])),  # the verifier has no file
    }


def load_set(
    spec: str,
    split: Literal["train", "test"],
    settings: dict[str, Any],
    report: Report,
    sources: Sources | None = None,
    reader_class: type[RowReader] = RowReader,
) -> list[Problem]:
    """Load one set under the data settings that train.py and eval.py share. The rest is as for `load_problems`."""
    flags = reading_flags(settings)
    system_prompt = flags.pop("system_prompt")
    if re.search(r"[\ud800-\udfff]", system_prompt):
        raise InputError("--system_prompt holds half of a surrogate pair, so it is not valid text")
    problems = load_problems(spec, split, report=report, sources=sources, reader_class=reader_class, **flags)

    name = ",".join(map(dataset_name, split_specs(spec)))
    if problems[0].frame == ("", "") and not flags["question_template"]:
        report(f"{name}: under --raw_prompts, its bare questions get no chat template or instruction")
    if flags["need_answer"]:
        _report_unreadable_golds(name, problems, report)
    if system_prompt:
        problems = [_with_system_prompt(problem, system_prompt) for problem in problems]
    return problems


def _report_unreadable_golds(name: str, problems: list[Problem], report: Report) -> None:
    unreadable = [problem for problem in problems[:_CHECKED_GOLDS] if not is_readable(problem.answer)]
    if not unreadable:
        return
    golds = f"{len(unreadable)} gold answers"
    if len(problems) > _CHECKED_GOLDS:
        golds += f" among the first {_CHECKED_GOLDS:,}"
    report(
        f"{name}: the verifier cannot read {golds} as values, "
        f"so only the same text will match them ({some_sources(unreadable)})"
    )


def _with_system_prompt(problem: Problem, text: str) -> Problem:
    other_turns = [turn for turn in problem.history if turn["role"] != "system"]
    return replace(problem, history=({"role": "system", "content": text}, *other_turns))


def load_benchmarks(
    specs: str,
    limit: int,
    settings: dict[str, Any],
    report: Report,
    sources: Sources | None = None,
    reader_class: type[RowReader] = RowReader,
) -> dict[str, list[Problem]]:
    """Comma-separated sets by name, each with only its first `limit` problems. A limit of 0 keeps all."""
    benchmarks: dict[str, list[Problem]] = {}
    verified = verified_sets(settings)
    given = split_specs(specs)
    for spec in given:
        name = _name_among(spec, given)
        if name in benchmarks:
            raise InputError(f"two evaluation sets are both called {name!r}; give each set once")
        own_settings = settings | {"reward": ""} if name in verified else settings
        problems = load_set(spec, "test", own_settings, report, sources, reader_class)
        benchmarks[name] = problems[:limit] if limit else problems
    if unknown := verified - benchmarks.keys():
        raise InputError(f"--verified names {min(unknown)!r}, which is not among the sets {list(benchmarks)}")
    return benchmarks


def _name_among(spec: str, specs: list[str]) -> str:
    """A set's short name, or as much of its path as tells it from the other sets of that name."""
    name = dataset_name(spec)
    namesakes = {os.path.abspath(other) for other in specs if dataset_name(other) == name}
    if len(namesakes) == 1:
        return name
    path = os.path.relpath(spec, os.path.commonpath(namesakes))
    return path.replace(os.sep, "-")  # a slash separates the parts of a metric's name


def report_overlap(train: list[Problem], benchmarks: dict[str, list[Problem]], report: Report) -> None:
    shared_by_set = overlaps(train, list(benchmarks.values()))
    for (name, problems), shared in zip(benchmarks.items(), shared_by_set, strict=True):
        if shared:
            where = some_sources(shared)
            report(f"warning: {len(shared)} of {name}'s {len(problems)} problems are also in --data ({where})")


def fingerprint(problems: list[Problem], with_rows: bool) -> int:
    """A checksum of all that a run reads from the problems. Only a custom reward reads their rows."""
    parts = []
    for problem in problems:
        row = problem.row if with_rows else None
        frame = problem.frame or ()
        parts.append([problem.history, problem.question, problem.answer, row, *frame])
    return zlib.crc32(json.dumps(parts, default=str).encode())


@dataclass
class _Loaded:
    """What one flag, --data or --eval_data, gave."""

    problems: list[Problem]  # those to train on, or all those to evaluate
    sets: _Sets  # to evaluate; from --data, only the held-out one
    everything: list[Problem] = field(default_factory=list)  # from --data, before any are held out
    source_checksum: int = 0
    differences: list[str] | None = None  # from the stored run's problems; None unless the files are the same


_Read = Callable[[type[RowReader], Sources, Report], _Loaded]


@dataclass
class RunSets:
    problems: list[Problem]  # to train on
    benchmarks: _Sets  # with the held-out problems as "validation"
    contents: dict[str, int]  # checksums of the problems, which a resumed run compares
    record: dict[str, Any]  # to be stored as "data_record", and never compared
    by_flag: dict[str, _Loaded]
    from_first_release: bool

    def reread(self, chat: Chat) -> dict[str, str]:
        """For each name in `contents` whose files are unchanged but are now read differently, a sentence on how."""
        sentences = {}
        for flag, loaded in self.by_flag.items():
            if loaded.differences is None:
                continue
            differences = list(loaded.differences)
            if self.from_first_release and (found := with_special_tokens(loaded.problems, chat)):
                where = some_sources([problem for problem, _ in found])
                differences.append(f"{len(found):,} prompt(s) hold special tokens that now stay plain text ({where})")
            if differences:
                what = "the training data" if flag == "data" else "the evaluation data"
                sentences[f"{flag}_crc32"] = (
                    f"{what} is unchanged, but is now read differently: {'; '.join(differences)}"
                )
        return sentences


def load_run_sets(settings: _Settings, stored: _Settings, report: Report) -> RunSets:
    """`stored` is the run's config.json, which is empty for a new run."""
    loader = _Loader(settings, stored, report)
    training = loader.training()
    evaluation = loader.evaluation(training)
    given_sets = {name: problems for name, problems in evaluation.sets.items() if name not in training.sets}
    report_overlap(training.problems, given_sets, report)
    record = {
        "data_crc32": training.source_checksum,
        "eval_data_crc32": evaluation.source_checksum,
        "commits": loader.commits,
        "held_out": " ".join(_row_keys(training.sets)),
    }
    return RunSets(
        problems=training.problems,
        benchmarks=evaluation.sets,
        contents={"data_crc32": loader.checksum(training), "eval_data_crc32": loader.checksum(evaluation)},
        record=record,
        by_flag={"data": training, "eval_data": evaluation},
        from_first_release=loader.release is FirstRelease,
    )


def stored_validation(run: _Settings, wording: _Settings, report: Report) -> _Sets:
    """The set that a stored run held out, with the instruction and the system prompt in `wording`."""
    loader = _Loader(run, run, report)
    training = loader.training()
    if training.differences is None:
        raise InputError(f"{run['data']} has changed since the run, and so would its validation set")
    if training.differences:
        report(f"{run['data']} is now read differently, but its validation set has the rows that the run held out")
    if run | wording == run:
        return training.sets
    problems = load_set(run["data"], "train", run | wording, _say_nothing, Sources(loader.commits))
    return _hold_out_rows(problems, _row_keys(training.sets)).sets


class _Loader:
    def __init__(self, settings: _Settings, stored: _Settings, report: Report) -> None:
        self._settings = settings
        self._stored = stored
        self._record = stored.get("data_record", {})
        self._report = report
        self.commits: dict[str, str] = dict(self._record.get("commits", {}))
        self.release: type[RowReader] | None = None  # the reader of a stored run that has no record
        if stored and not self._record:
            self.release = SecondRelease if "marks" in stored else FirstRelease  # the first did not store that

    def checksum(self, loaded: _Loaded) -> int:
        return fingerprint(loaded.problems, with_rows=bool(self._settings["reward"]))

    def training(self) -> _Loaded:
        now = self._load("data", self._read_training, flags=self._settings["validation"])
        if self._is_as_stored("data", now):
            return replace(now, differences=[])
        if self._has_recorded_files("data", now):
            then = None
            held_out = self._record["held_out"].split()
        elif then := self._as_released("data", self._read_training, self.release):
            held_out = _row_keys(then.sets)
        else:
            return now
        # One problem more or fewer would draw another validation set, out of problems that the run has trained on.
        kept = replace(_hold_out_rows(now.everything, held_out), source_checksum=now.source_checksum)
        return self._compared("data", then, kept)

    def evaluation(self, training: _Loaded) -> _Loaded:
        settings = self._settings

        def read(reader_class: type[RowReader], sources: Sources, report: Report) -> _Loaded:
            held_out = training.sets
            if held_out and reader_class is not RowReader:
                held_out = self._read_training(reader_class, Sources(self.commits), report).sets
            given = load_benchmarks(
                settings["eval_data"], settings["eval_limit"], settings, report, sources, reader_class
            )
            if held_out.keys() & given.keys():
                raise InputError(
                    "--validation makes a set called 'validation', and --eval_data has one too; rename that"
                )
            sets = held_out | given
            return _Loaded(_flat(sets), sets)

        held_out_source = training.source_checksum if training.sets else None
        now = self._load("eval_data", read, flags=(settings["eval_limit"], settings.get("verified"), held_out_source))
        if self._is_as_stored("eval_data", now):
            return replace(now, differences=[])
        if self._has_recorded_files("eval_data", now):
            return self._compared("eval_data", None, now)
        if then := self._as_released("eval_data", read, self.release):
            return self._compared("eval_data", then, now)
        return now

    def _read_training(self, reader_class: type[RowReader], sources: Sources, report: Report) -> _Loaded:
        everything = load_set(self._settings["data"], "train", self._settings, report, sources, reader_class)
        problems, held_out = hold_out(everything, self._settings["validation"])
        return _Loaded(problems, held_out, everything)

    def _load(self, flag: str, read: _Read, flags: object) -> _Loaded:
        """Today's reading. Only the first release took files that this refuses, and its runs keep their reading."""
        sources = Sources(self.commits)
        try:
            loaded = read(RowReader, sources, self._report)
        except InputError as refusal:
            then = self._as_released(flag, read, FirstRelease) if self._stored else None
            if not then:
                raise
            self._report(f"warning: this run keeps reading --{flag} as it began; a new run would stop with: {refusal}")
            return then
        return replace(loaded, source_checksum=sources.checksum((reading_flags(self._settings), flags)))

    def _is_as_stored(self, flag: str, loaded: _Loaded) -> bool:
        return bool(self._stored) and self._stored.get(f"{flag}_crc32") == self.checksum(loaded)

    def _has_recorded_files(self, flag: str, loaded: _Loaded) -> bool:
        return self._record.get(f"{flag}_crc32") == loaded.source_checksum

    def _as_released(self, flag: str, read: _Read, release: type[RowReader] | None) -> _Loaded | None:
        """The stored run's own problems, if that release's reader still makes them of these files."""
        if not release:
            return None
        try:
            then = read(release, Sources(self.commits), _say_nothing)
        except InputError:
            return None
        return then if self._is_as_stored(flag, then) else None

    def _compared(self, flag: str, then: _Loaded | None, now: _Loaded) -> _Loaded:
        """`now`, with how it differs from what the stored run made of the same files. That is `then`, if known."""
        if self._is_as_stored(flag, now):
            return replace(now, differences=[])
        differences = differences_between(then.problems, now.problems) if then else []
        return replace(now, differences=differences or ["the code that reads it has changed, and gives other problems"])


def _hold_out_rows(problems: list[Problem], keys: list[str]) -> _Loaded:
    """Hold out the rows with these keys, in that order, as far as they still give problems."""
    by_key = {_row_key(problem): problem for problem in problems} if keys else {}
    return _Loaded(*set_aside(problems, [by_key[key] for key in keys if key in by_key]))


def _row_keys(sets: _Sets) -> list[str]:
    return [_row_key(problem) for problem in _flat(sets)]


def _row_key(problem: Problem) -> str:
    """Names a problem by its row, so that neither the reader nor the file's name matters."""
    content = problem.row or problem.source  # the built-in task has no rows
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:_KEY_DIGITS]


def _flat(sets: _Sets) -> list[Problem]:
    return [problem for problems in sets.values() for problem in problems]


def _say_nothing(text: str) -> None:
    """The report for a file that has been reported on already."""


@dataclass(frozen=True)
class Sets:
    """The problems as they were read, and their grader. No model is involved yet."""

    data: RunSets
    grader: Grader


@dataclass(frozen=True)
class Prompts:
    """The same sets, ready for one model."""

    chat: Chat
    problems: list[Problem]  # those whose prompts fit; each is tokenised when a step needs it
    benchmarks: dict[str, list[Prompt]]
    longest: int  # tokens in the longest training prompt, among those with the most text
    length: int  # tokens that the model is loaded for


def load_sets(settings: dict[str, Any], report: Report, stored: dict[str, Any] | None = None) -> Sets:
    """`stored` is the config.json of a run that goes on, whose hub commits and held-out rows are kept."""
    grader = Grader.from_settings(settings, report)
    data = load_run_sets(settings, stored or {}, report)
    grader.text_completions = has_text_prompts(data.problems)
    return Sets(data, grader)


def make_prompts(sets: Sets, origin: Origin, settings: dict[str, Any], report: Report) -> Prompts:
    chat = Chat(origin.config_folder, settings["thinking"], settings["stop"], settings["keep_stop"])
    problems = training_problems(sets.data.problems, chat, settings["max_prompt_tokens"], report)
    benchmarks = benchmark_prompts(sets.data.benchmarks, chat, report)
    length = _model_length(origin, chat, problems, benchmarks, settings["max_new_tokens"])
    longest = max(chat.prompt_length(problem) for problem in heapq.nlargest(_MEASURED, problems, key=_text_bytes))
    if settings["bicc"]:
        shortest = chat.prompt_length(min(problems, key=_text_bytes))
        _report_capped_context(settings, origin.config(length).window, shortest, longest, report)
    return Prompts(chat, problems, benchmarks, longest, length)


def _text_bytes(problem: Problem) -> int:
    texts = [problem.question, *(turn["content"] for turn in problem.history)]
    return sum(len(text.encode()) for text in texts)


def _model_length(
    origin: Origin, chat: Chat, problems: list[Problem], benchmarks: dict[str, list[Prompt]], max_new_tokens: int
) -> int:
    """A length that covers every prompt with its answer. It chooses the rope table of a model that has two."""
    # All prompts up to this length give the same model, so they need not be tokenised.
    harmless = origin.config().window - max_new_tokens
    in_training = max(chat.prompt_length(problem, harmless) for problem in problems)
    longest = in_training
    for prompts in benchmarks.values():
        longest = max(longest, *(len(prompt.ids) for prompt in prompts))
    if origin.config(longest + max_new_tokens) != origin.config(in_training + max_new_tokens):
        raise InputError(
            f"a prompt of {longest} tokens in --eval_data would switch all of training to the model's long "
            "rope table, or to its sliding window; score that set with eval.py, or lower --max_new_tokens"
        )
    return longest + max_new_tokens


def _report_capped_context(settings: dict[str, Any], window: int, shortest: int, longest: int, report: Report) -> None:
    """A context gets only the part of the window that the prompt and the longest answer leave."""
    share = settings["context_share"]
    max_new_tokens = settings["max_new_tokens"]
    if longest + max_new_tokens + context_budget(share, longest, max_new_tokens) <= window:
        return
    least = (window - longest - max_new_tokens) / window
    most = min(share, (window - shortest - max_new_tokens) / window)
    report(
        f"warning: the model's window of {window} tokens caps --context_share={share}: contexts get at most "
        f"{most:.0%} with the shortest prompt, and {least:.0%} with the longest. A lower --max_new_tokens leaves more"
    )


def shared_questions(train: list[str], tests: list[list[str]], instruction: str) -> list[list[int]]:
    """For each list in `tests`, the indices of its questions that are also in `train`."""
    if not any(tests):
        return [[] for _ in tests]
    endings = [ending for questions in (train, *tests) if (ending := _common_ending(questions))]

    def bare(questions: list[str]) -> list[str]:
        return [_without_instructions(question, endings, instruction) for question in questions]

    bare_tests = [bare(questions) for questions in tests]
    # Normalising is slow, and two texts can agree only if they have the same ASCII letters and digits.
    wanted = {_letters_and_digits(text) for texts in bare_tests for text in texts}
    seen = {_normalised(text) for text in bare(train) if _letters_and_digits(text) in wanted}
    seen.discard("")

    shared = []
    for texts in bare_tests:
        shared.append([index for index, text in enumerate(texts) if _normalised(text) in seen])
    return shared


def _common_ending(questions: list[str]) -> str:
    """The closing paragraph that a whole set shares, which is an instruction whatever its words, or else ""."""
    paragraphs = {question.rpartition("\n\n")[2] for question in questions}
    if len(questions) > 1 and len(paragraphs) == 1:
        return "\n\n" + paragraphs.pop()
    return ""


def _without_instructions(question: str, endings: list[str], instruction: str) -> str:
    for ending in endings:
        question = question.removesuffix(ending)
    text = question.replace(instruction, "").lower()
    for opening in _USUAL_OPENINGS:
        text = text.replace(opening + " step by step", "\n")
    if not asks_format(text):
        return text
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if not asks_format(sentence)]
    return " ".join(sentences).strip() or text


def _letters_and_digits(text: str) -> bytes:
    return text.encode().translate(None, _NOT_ALPHANUMERIC)


def _normalised(text: str) -> str:
    parts = _NUMBER_WORD_OR_OPERATOR.findall(_PROSE_SIGNS.sub("", text))
    # Numbers stay apart, so that \frac{1}{23} is not \frac{12}{3}.
    return "".join(part + " " if part[0].isdigit() else part for part in parts)


def differences_between(then: list[Problem], now: list[Problem]) -> list[str]:
    """In words, how two readings of the same files differ."""
    old_by_row = {_identity(problem): problem for problem in then}
    new_by_row = {_identity(problem): problem for problem in now}
    added = [problem for key, problem in new_by_row.items() if key not in old_by_row]
    dropped = [problem for key, problem in old_by_row.items() if key not in new_by_row]
    pairs = [(old_by_row[key], problem) for key, problem in new_by_row.items() if key in old_by_row]

    differences = []
    if changed := [(old, new) for old, new in pairs if _prompt_text(old) != _prompt_text(new)]:
        old_text, new_text = map(_prompt_text, changed[0])
        start = len(os.path.commonprefix([old_text, new_text]))
        example = _example(old_text[start:], new_text[start:])
        differences.append(_counted([new for _, new in changed], f"prompt(s) differ, {example}"))
    if changed := [(old, new) for old, new in pairs if old.answer != new.answer]:
        old, new = changed[0]
        differences.append(_counted([new for _, new in changed], f"gold(s) differ, {_example(old.answer, new.answer)}"))
    if added:
        differences.append(_counted(added, "problem(s) that were left out are kept"))
    if dropped:
        differences.append(_counted(dropped, "problem(s) are now merged or left out"))
    return differences


def _identity(problem: Problem) -> tuple[str, str]:
    """Two files of one name have the same sources, so the row counts too."""
    return problem.source, repr(problem.row)


def _prompt_text(problem: Problem) -> str:
    return "".join(turn["content"] + "\n" for turn in problem.history) + problem.question


def _example(old: str, new: str) -> str:
    return f"as where {old[:_SHOWN_CHARS]!r} is now {new[:_SHOWN_CHARS]!r}"


def _counted(problems: list[Problem], what: str) -> str:
    return f"{len(problems):,} {what} ({some_sources(problems)})"


def overlap(train: list[Problem], test: list[Problem]) -> list[Problem]:
    """The test problems that are also in `train`, ignoring case, spacing, punctuation and answer instructions."""
    return overlaps(train, [test])[0]


def overlaps(train: list[Problem], tests: list[list[Problem]]) -> list[list[Problem]]:
    """`overlap` for several test sets, with one pass over `train`."""
    shared = shared_questions(_questions(train), [_questions(test) for test in tests], INSTRUCTION)
    return [[test[index] for index in indices] for test, indices in zip(tests, shared, strict=True)]


def _questions(problems: list[Problem]) -> list[str]:
    return [problem.question for problem in problems]
