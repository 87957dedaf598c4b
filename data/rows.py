"""What one row of a file says: its question, the messages before that, and which cell holds its gold."""

import functools
import json
import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from configurator import InputError
from data.files import HEADER_ADVICE, MAX_CHARS, is_missing, parse_list
from data.golds import read_golds, restore_backslashes, same_gold
from engine.chat import CONTROL_TOKEN, Problem

# The usual columns, in order of preference. A dot reaches into a nested column, as in verl's schema. The last of each
# is for a row of two turns, with a column for each turn.
_QUESTION_COLUMNS = ("problem", "question", "prompt", "messages", "query", "input", "conversations", "0.value")
_ANSWER_COLUMNS = (
    *("answer", "final_answer", "reward_model.ground_truth", "ground_truth", "target", "solution"),
    "1.ground_truth",
)

Row = dict[str, Any]
_Messages = tuple[dict[str, str], ...]

_LABELLED_LINES = re.compile(r"\(?A ?[).:].*\n\(?B ?[).:]", re.I | re.S)

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant"}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")
# What opens a turn in the usual chat templates.
_ROLE = re.compile(r"(?:<\|\w*start\w*\|>|<start_of_turn>|<[|｜])((?i:system|user|assistant|model))\b(?:[|｜]>)?")
# A request for an answer format. A box with content, such as \boxed{\phantom{0}}, is part of the problem.
_ASKS_FORMAT = re.compile(
    r"""\\boxed(?!\s*\{)|\\boxed\s*\{+[\s.<]*(\}|[\w ]{0,20}answer)|<answer>"""
    r"""|(["'“`]|\b(form|format|after|with):? )(####|(final )?answer:|the (final )?answer is)""",
    re.IGNORECASE,
)

_LAY_OUT_OPTIONS = "lay the options out with --question_template"

_STORY = re.compile(r"body|story|passage|paragraph|context|premise|scenario|background|table", re.I)
_OPTIONS = re.compile(r"(answer.?|mc.?|multiple.?choice.?)?(options|choices)|(option|choice).?[a-j\d]", re.I)
_VAGUE_OPTIONS = re.compile(r"(answer.?|opt?.?)?[a-j]|option|choice|opts|candidates|alternatives", re.I)
_LETTER = re.compile(r"\(?[A-Ja-j][).]?")
_OPTION_LABEL = re.compile(r"(?<!\S)\(?[A-Ja-j\d] ?[).:]")
_LABEL_IN_QUESTION = r"\b[A-Ja-j] ?[).:}][\s)}$\\]*"  # also within LaTeX, as in \textbf{(A)}
_SEVERAL_WORDS = re.compile(r"[\s,;|]|[^\x00-\x7f]")  # a cell of one word is a tag, and not a story or options
# In a template: a typed \n, LaTeX with its arguments, which stays, or {column}.
_FIELD = re.compile(r"(?P<newline>\\n(?![a-z]))|(?:\\[a-zA-Z]+|[_^])(?:\{+[^{}]*\}+)+|\{(?P<name>[^\W\d][\w .-]*)\}")


@dataclass
class RowReader:
    """Reads the rows of one set, under the flags of the same names."""

    question_column: str = ""
    answer_column: str = ""
    question_template: str = ""
    raw_prompts: bool = False
    need_answer: bool = True
    flags_may_miss: bool = False  # the flags may describe another file, so this one falls back on the usual columns

    def __post_init__(self) -> None:
        self.question_names = self._names(self.question_column, _QUESTION_COLUMNS)
        self.answer_names = self._names(self.answer_column, _ANSWER_COLUMNS)
        self._golds_are_indices: bool | None = None  # unknown until a whole number stands beside options

    def _names(self, flag: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        if not flag:
            return usual
        return (flag, *usual) if self.flags_may_miss else (flag,)

    def read(self, row: Row, source: str, notes: list[str]) -> Problem:
        """The problem has no instruction yet. `notes` gets what was done to the row, each worded to follow a count."""
        template = self._template_for(row, notes)

        # 1. Find the question and the gold. A template without {question} needs no question column.
        prompt = template if template and "{question}" not in template else self._question_cell(row)
        question, history = _split_messages(prompt)
        column, cell = self._answer_cell(row)
        answer, *alternatives = read_golds(column, restore_backslashes(cell, notes), self.need_answer, notes)

        # 2. Add the story and the options, unless the template lays them out. A list of messages is complete.
        story_columns, option_columns = _part_columns(tuple(row), bool(_LETTER.fullmatch(answer)))
        joins = template != "{question}" and not _template_columns(template)
        if joins and (story_columns or option_columns) and question.strip() and not isinstance(prompt, list):
            question = _join_parts(row, question, story_columns, option_columns, notes)
        if template and question.strip():
            question = _fill_template(template, row, question.strip())

        # 3. Beside options that the model sees with letters, a whole number may be an index into them.
        options = _read_options(row, option_columns) if option_columns and answer.isdecimal() else None
        if options and isinstance(options, list) and (joins or _cell_text(options) in question):
            letter = _option_letter(options, option_columns, cell, answer, notes)
            self._require_one_kind(bool(letter), option_columns[0])
            answer = letter or answer

        # 4. The prompt may have been through a chat template already.
        _check_prompt(question, history)
        frame = None
        cue = ""
        if self.raw_prompts:
            question, frame = _split_raw(question)
            cue = _fill_template(_after_last_field(template), row, "")
        elif template:
            question = question.strip()
        else:
            question, earlier = _without_template(question, notes)
            history += earlier
        if question and self.need_answer and not answer:
            notes.append(f"row(s) have no answer in {column!r}; --answer_column can name another of {_columns(row)}")
        return Problem(question, answer, row, history, source, frame, tuple(alternatives), cue)

    def _question_cell(self, row: Row) -> Any:
        name, value = find_cell(row, self.question_names)
        if not name:
            raise _missing("question", self.question_names, row)
        return value

    def _answer_cell(self, row: Row) -> tuple[str, Any]:
        """The column's name and its value. A custom reward needs no such column, unless a flag names one."""
        name, value = find_cell(row, self.answer_names)
        if not name and (self.need_answer or self.answer_names == (self.answer_column,)):
            raise _missing("answer", self.answer_names, row)
        return name, value

    def agree(self, first: Problem, second: Problem) -> bool:
        """Whether the golds of two rows with one question are the same answer."""
        if first.answer in second.alternatives or second.answer in first.alternatives:
            return True
        return same_gold(first.answer, second.answer)

    def _template_for(self, row: Row, notes: list[str]) -> str:
        if self.flags_may_miss and (absent := _absent_column(self.question_template, row)):
            notes.append(f"row(s) have no column {absent!r}, so --question_template is not used")
            return ""
        return self.question_template

    def _require_one_kind(self, is_index: bool, column: str) -> None:
        if self._golds_are_indices not in (None, is_index):
            raise InputError(f"only some answers can be an index into {column!r}; {_LAY_OUT_OPTIONS}")
        self._golds_are_indices = is_index


def _missing(what: str, names: tuple[str, ...], row: Row) -> InputError:
    cause = f"no column {names[0]!r}" if len(names) == 1 else f"no {what} column"
    return InputError(f"{cause} among {_columns(row)}; name one with --{what}_column. {HEADER_ADVICE}")


# Columns


def find_cell(row: Row, names: tuple[str, ...]) -> tuple[str, Any]:
    """The first of `names` that the row has, in lower case, and its value. The name is "" if the row has none."""
    for name, column, keys in _paths(tuple(row), names):
        try:
            return name, _nested(row[column], keys)
        except (LookupError, TypeError, ValueError):
            continue
    return "", None


def _columns(row: Row) -> str:
    """The row's columns, for a message."""
    return str(list(row))[:200]


@functools.lru_cache(maxsize=256)
def _paths(columns: tuple[str, ...], names: tuple[str, ...]) -> list[tuple[str, str, list[str]]]:
    """For each name that these columns may hold: the name, its column, and the keys below that column."""
    by_folded_name = {_folded(column.strip()): column for column in reversed(columns)}
    paths = []
    for name in names:
        readings = [[name]]
        if "." in name:  # a dot is either part of the column's name, or reaches into the column
            readings.append(name.split("."))
        for top, *keys in readings:
            column = top if top in columns else by_folded_name.get(_folded(top))
            if column:
                paths.append((name.lower(), column, keys))
    return paths


def _folded(name: str) -> str:
    return re.sub(r"[ -]", "_", name.lower())


def _nested(value: Any, keys: list[str]) -> Any:
    for key in keys:
        if value is None:
            return None
        value = value[int(key)] if isinstance(value, list) else value[key]
    return value


def _cell_text(value: Any) -> str:
    """A cell as text. A list or a dict holds options, which get a line and a label each."""
    if isinstance(value, list):
        lines = "\n".join(map(_cell_text, value))
        if _LABELLED_LINES.match(lines):
            return lines
        return _cell_text(dict(zip(ascii_uppercase, value, strict=False)))
    if isinstance(value, dict):
        if "text" not in value:
            texts = {label: _cell_text(option) for label, option in value.items()}
            return "\n".join(f"{label}) {text}" for label, text in texts.items() if text)
        if isinstance(value["text"], list):  # ARC has one list of labels and one of texts
            labels = value.get("label") or ascii_uppercase
            return _cell_text(dict(zip(labels, value["text"], strict=False)))
        value = value["text"]
    return "" if is_missing(value) else str(value).strip()


# Chat messages, chat templates and instructions


def _split_messages(value: Any) -> tuple[str, _Messages]:
    """Split plain text or a list of chat messages into the question and the messages before it."""
    if isinstance(value, str):
        if not _MESSAGES_AS_TEXT.match(value):
            return value, ()
        try:  # messages in a CSV cell
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise InputError("the chat messages in this cell are not valid JSON") from None
    if is_missing(value) or value == []:
        return "", ()
    turns = value if isinstance(value, list) else [value]
    *history, last = [_message(turn, value) for turn in turns]
    if last["role"] != "user":
        raise InputError(f"the last message must be the user's, but its role is {last['role']!r}")
    return last["content"], tuple(history)


def _message(turn: Any, cell: Any) -> dict[str, str]:
    """A message with `role` and `content`, which ShareGPT's files call `from` and `value`."""
    if isinstance(turn, dict):
        role = turn.get("role", turn.get("from"))
        content = turn.get("content", turn.get("value"))
        if isinstance(role, str) and isinstance(content, str):
            return {"role": role if "role" in turn else _usual_role(role), "content": content}
    raise InputError(f"the question must be text, or messages with a role and text content: {str(cell)[:60]}")


def _usual_role(speaker: str) -> str:
    return _SPEAKERS.get(speaker.lower(), speaker.lower())


def _check_prompt(question: str, history: _Messages) -> None:
    text = question
    for turn in history:
        text += turn["content"]
    if len(text) > MAX_CHARS:
        raise InputError(f"a prompt of {len(text):,} characters is over the limit of {MAX_CHARS:,}")
    text.encode()  # half of a surrogate pair should fail here, with its line, and not in the tokenizer


def _without_template(text: str, notes: list[str]) -> tuple[str, _Messages]:
    """The question and the earlier messages of a prompt that has been through a chat template. Others stay whole."""
    if turns := _templated_turns(text):
        *earlier, question, reply = turns
        if not re.sub(r"</?think>|\s", "", reply["content"]):  # words in the assistant's turn would be lost
            token = CONTROL_TOKEN.findall(text)[0]
            notes.append(f"prompt(s) taken out of a chat template with {token}; --raw_prompts keeps it")
            return question["content"], tuple(turn for turn in earlier if turn["content"])
    return text.strip(), ()


def _split_raw(text: str) -> tuple[str, tuple[str, str] | None]:
    """The question in a prompt that is sent as written, and the text before and after it."""
    turns = _templated_turns(text)
    question = turns[-2]["content"] if turns else text.strip()
    if not question:
        return "", None
    before, _, after = text.rpartition(question)
    return question, (before, after)


def _templated_turns(text: str) -> list[dict[str, str]]:
    """The turns in a chat template's output, if the last two are the user's and the assistant's. Otherwise none."""
    if not CONTROL_TOKEN.search(text):
        return []
    marked = text.replace("[INST]", "<|user|>").replace("[/INST]", "<|assistant|>")
    parts = ["system", *_ROLE.split(marked)]  # a role, its text, the next role, and so on
    turns = [
        {"role": _usual_role(role), "content": CONTROL_TOKEN.sub("", content).strip()}
        for role, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    last_roles = [turn["role"] for turn in turns[-2:]]
    if last_roles == ["user", "assistant"] and turns[-2]["content"] in text:
        return turns
    return []


def asks_format(text: str) -> bool:
    """Whether the text says how to mark the final answer."""
    lower = text.lower()
    # The pattern is slow, so the search starts just before the first word that it needs.
    if "\\boxed" not in lower and "answer" not in lower and "####" not in lower:
        return False
    start = min(lower.index(word) for word in ("\\boxed", "answer", "####") if word in lower)
    return bool(_ASKS_FORMAT.search(lower, max(0, start - len("format: the final "))))


def with_instruction(problem: Problem, instruction: str) -> Problem:
    """The instruction follows the question, unless the prompt already asks for a format."""
    if not instruction or problem.frame or not problem.row:  # a raw prompt and the built-in task get none
        return problem
    texts = [problem.question, *(message["content"] for message in problem.history)]
    if any(instruction in text or asks_format(text) for text in texts):
        return problem
    fields: dict[str, Any] = vars(problem) | {"question": problem.question + "\n\n" + instruction}
    return Problem(**fields)  # quicker than replace


# Stories and options


@functools.lru_cache(maxsize=256)
def _part_columns(columns: tuple[str, ...], gold_is_letter: bool) -> tuple[list[str], list[str]]:
    """The columns that hold a story, and those that hold options: one for all of them, or one for each."""
    stories = [name for name in columns if _STORY.fullmatch(name)]
    options = sorted(name for name in columns if _OPTIONS.fullmatch(name))
    if not options and (gold_is_letter or {"A", "B", "C", "D"} <= set(columns)):
        options = sorted(name for name in columns if _VAGUE_OPTIONS.fullmatch(name))
    plurals = [name for name in options if name.lower().endswith("s")]
    return stories, plurals[:1] or options


def _read_options(row: Row, columns: list[str]) -> Any:
    if len(columns) == 1:
        return parse_list(row[columns[0]])
    return [row[name] for name in columns]


def _join_parts(row: Row, question: str, story_columns: list[str], option_columns: list[str], notes: list[str]) -> str:
    """The story, the question and the options, without what the question already holds."""
    stories = {name: _story_text(row[name]) for name in story_columns}
    stories = {name: text for name, text in stories.items() if _SEVERAL_WORDS.search(text) and text not in question}
    parts = list(stories.values())
    if not any(question.strip() in story for story in parts):
        parts.append(question.strip())
    joined = " ".join(parts)

    used_columns = list(stories)
    if options := _options_to_add(_read_options(row, option_columns), joined):
        joined += "\n" + options
        used_columns += option_columns
    if not used_columns:
        return question
    names = ", ".join(map(repr, used_columns))
    notes.append(f"question(s) joined with {names}; --question_template sets another way")
    return joined


def _story_text(value: Any) -> str:
    """Text, a list of sentences, or a table's rows."""
    if isinstance(value, list):
        lines = [" | ".join(map(str, part)) if isinstance(part, list) else _cell_text(part) for part in value]
        return "\n".join(lines)
    return value.strip() if isinstance(value, str) else ""


def _options_to_add(options: Any, question: str) -> str:
    """The options as labelled lines, or "" if the question has them already or they are not options at all."""
    text = _cell_text(options)
    if text in question or not _SEVERAL_WORDS.search(text):
        return ""
    pieces = [piece.strip() for piece in _OPTION_LABEL.split(text)]
    labels = len(pieces) - 1
    if isinstance(options, dict) and labels < 2:  # such as {"temperature": 0.7}
        return ""
    if all(re.search(_LABEL_IN_QUESTION + re.escape(piece), question) for piece in pieces if piece):
        return ""
    return text


def _option_letter(options: list[Any], columns: list[str], cell: Any, gold: str, notes: list[str]) -> str:
    """The letter of the option that a whole number stands for, as in MMLU. It is "" if the number is the answer."""
    if float(gold) > len(options):
        return ""
    if type(cell) is int and isinstance(options[0], str):
        if len(columns) == 1 and cell < min(len(options), len(ascii_uppercase)):
            notes.append(f"answer(s) read as an index from 0 into {columns[0]!r}, and made a letter")
            return ascii_uppercase[cell]
    elif _cell_text(cell) in map(_cell_text, options):
        return ""
    raise InputError(f"the answer {cell} may be an index into {columns[0]!r}; {_LAY_OUT_OPTIONS}")


# --question_template


@functools.lru_cache(maxsize=8)
def _template_columns(template: str) -> list[str]:
    """The columns that a template names, apart from the question's."""
    names = [field["name"] for field in _FIELD.finditer(template)]
    return [name for name in names if name and name != "question"]


def _after_last_field(template: str) -> str:
    ends = [field.end() for field in _FIELD.finditer(template) if field["name"]]
    return template[ends[-1] :] if ends else ""


def _absent_column(template: str, row: Row) -> str:
    """The first column that the template names and the row lacks, or ""."""
    for name in _template_columns(template):
        found, _ = find_cell(row, (name,))
        if not found:
            return name
    return ""


def _fill_template(template: str, row: Row, question: str) -> str:
    """This is not str.format, which would reach attributes and stumble over LaTeX's braces."""
    if absent := _absent_column(template, row):
        raise InputError(f"--question_template names {absent!r}, which is not among {_columns(row)}")

    def fill(field: re.Match[str]) -> str:
        if field["newline"]:
            return "\n"
        if not field["name"]:
            return field[0]
        if field["name"] == "question":
            return question
        _, value = find_cell(row, (field["name"],))
        return _cell_text(parse_list(value))

    return _FIELD.sub(fill, template)
