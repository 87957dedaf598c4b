"""What one row of a file says: its question, the messages before that, and which cell holds its gold."""

import functools
import json
import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from configurator import InputError
from data.files import MAX_CHARS, is_missing, layout_advice, parse_list
from data.golds import read_golds, same_gold
from engine.chat import CONTROL_TOKEN, Problem

# The usual columns, in order of preference. A dot reaches into a nested column, as in verl's schema. The last of each
# is for a row of two turns, with a column for each turn.
_QUESTION_COLUMNS = (
    *("problem", "question", "prompt", "messages", "query", "input", "conversations", "instruction"),
    "0.value",
)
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

_LAY_OUT_OPTIONS = "write the options as the answers mean them, as in --question_template='{question} 1) {choices.0}'"
_GO_WITHOUT = "delete the rows that have one, or pass --question_template='{question}' to go without it"

_INSTRUCTION = re.compile("instructions?", re.I)
_SYSTEM = re.compile(r"system|sys(tem)?.?(prompt|message|instruction)", re.I)
# What other trainers show to the model or hand to its chat template.
_UNUSABLE = re.compile(
    r"((decoded|question|problem|input).)?(image|img|picture|figure|diagram|video|audio)s?"
    r"(.?(\d+|url|path|file|name|byte|base64)s?)?"
    r"|tools|functions|documents|history|chat_template_kwargs|reasoning_effort|enable_thinking",
    re.I,
)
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
        self._read_as_index: set[bool] = set()  # how whole numbers beside options have been read
        self._fits_both: set[bool] = set()  # whether golds beside options could be an index and a value alike

    def _names(self, flag: str, usual: tuple[str, ...]) -> tuple[str, ...]:
        if not flag:
            return usual
        return (flag, *usual) if self.flags_may_miss else (flag,)

    def read(self, row: Row, source: str, notes: list[str]) -> Problem:
        """The problem has no instruction yet. `notes` gets what was done to the row, each worded to follow a count."""
        template = self.question_template
        if template and (absent := [name for name in _template_columns(template) if not find_cell(row, (name,))[0]]):
            if not self.flags_may_miss:
                raise InputError(f"--question_template names {absent[0]!r}, which is not among {_columns(row)}")
            notes.append(f"row(s) have no column {absent[0]!r}, so --question_template is not used")
            template = ""

        # 1. Find the question and the gold. A template without {question} needs no question column, and a custom
        # reward needs no answer column unless a flag names one.
        column, prompt = find_cell(row, self.question_names)
        if template and "{question}" not in template:
            prompt = template
        elif not column:
            raise _missing("question", self.question_names, row, source)
        question, history = _split_messages(prompt, source)
        column, cell = find_cell(row, self.answer_names)
        if not column and (self.need_answer or self.answer_names == (self.answer_column,)):
            raise _missing("answer", self.answer_names, row, source)
        answer, *alternatives = read_golds(column, cell, self.need_answer, notes)

        # 2. Add what other columns hold of the question, unless the template lays it out.
        parts = _part_columns(tuple(row), bool(_LETTER.fullmatch(answer)))
        joins = template != "{question}" and not _template_columns(template)
        if joins and parts:
            question = _join_parts(row, question, prompt, parts, notes)
        if joins and "<image>" in question:
            raise InputError(f"the model cannot be given this question's <image>; {_GO_WITHOUT}")
        if template and question.strip():
            question = _fill_template(template, row, question.strip())

        # 3. Beside options that the model sees with letters, a whole number may be an index into them.
        options = _read_options(row, parts["options"]) if "options" in parts and answer else None
        if options and isinstance(options, list) and (joins or _cell_text(options) in question):
            answer = self._letter_or_value(options, parts["options"], cell, answer, notes)

        # 4. The prompt may have been through a chat template already.
        frame = None
        cue = ""
        if self.raw_prompts:
            question, frame = _split_raw(question)
            ends = [field.end() for field in _FIELD.finditer(template) if field["name"]]
            cue = _fill_template(template[ends[-1] :], row, "") if ends else ""  # what follows the last field
        elif template:
            question = question.strip()
        else:
            question, earlier = _without_template(question, notes)
            history += earlier
        whole = question.join(frame) if frame else question
        for name in parts.get("system", ()):
            history = _with_system_turn(history, _story_text(row[name]), whole, notes)

        # 5. Check the whole prompt.
        text = whole + "".join([turn["content"] for turn in history])
        if len(text) > MAX_CHARS:
            raise InputError(f"a prompt of {len(text):,} characters is over the limit of {MAX_CHARS:,}")
        text.encode()  # half of a surrogate pair should fail here, with its line, and not in the tokenizer
        if question and self.need_answer and not answer:
            notes.append(f"row(s) have no answer in {column!r}; --answer_column can name another of {_columns(row)}")
        return Problem(question, answer, row, history, source, frame, tuple(alternatives), cue)

    def _letter_or_value(self, options: list[Any], columns: list[str], cell: Any, gold: str, notes: list[str]) -> str:
        """The letter of the option that a whole number stands for, as in MMLU. Any other gold stays as it is."""
        fits_index = gold.isdecimal() and float(gold) <= len(options)
        fits_value = fits_index and any(same_gold(gold, _OPTION_LABEL.sub("", _cell_text(x))) for x in options)
        self._fits_both.add(fits_value)
        if not gold.isdecimal():
            return gold
        is_index = fits_index and type(cell) is int and isinstance(options[0], str)
        self._read_as_index.add(is_index)
        if len(self._read_as_index) > 1:
            raise InputError(f"only some answers can be an index into {columns[0]!r}; {_LAY_OUT_OPTIONS}")
        if is_index and len(columns) == 1 and cell < min(len(options), len(ascii_uppercase)):
            notes.append(f"answer(s) read as an index from 0 into {columns[0]!r}, and made a letter")
            return ascii_uppercase[cell]
        if is_index or (fits_index and not fits_value):
            raise InputError(f"the answer {cell} may be an index into {columns[0]!r}; {_LAY_OUT_OPTIONS}")
        return gold

    def finish(self, spec: str) -> None:
        """Check what only all rows together can show."""
        if self._fits_both == {True}:
            raise InputError(f"{spec}: every answer is both an option and an index into them; {_LAY_OUT_OPTIONS}")


def _missing(what: str, names: tuple[str, ...], row: Row, source: str) -> InputError:
    cause = f"no column {names[0]!r}" if len(names) == 1 else f"no {what} column"
    return InputError(f"{cause} among {_columns(row)}; name one with --{what}_column. {layout_advice(source)}")


# Columns


def find_cell(row: Row, names: tuple[str, ...]) -> tuple[str, Any]:
    """The first of `names` that the row has, in lower case, and its value. The name is "" if the row has none."""
    for name, column, keys in _paths(tuple(row), names):
        try:
            value = row[column]
            for key in keys:
                if value is not None:
                    value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            continue
        return name, value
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
        for top, *keys in ([name], name.split(".")):  # a dot is part of the column's name, or else reaches into it
            column = top if top in columns else by_folded_name.get(_folded(top))
            if column:
                paths.append((name.lower(), column, keys))
    return paths


def _folded(name: str) -> str:
    return re.sub(r"[ -]", "_", name.lower())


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


def _split_messages(value: Any, source: str) -> tuple[str, _Messages]:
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
    *history, last = [_message(turn, source) for turn in (value if isinstance(value, list) else [value])]
    if history and last["role"] == "assistant" and not last["content"].strip():  # it only marks where to answer
        last = history.pop()
    if last["role"] != "user":
        raise InputError(f"the last message must be the user's, but its role is {last['role']!r}")
    return last["content"], tuple(history)


def _message(turn: Any, source: str) -> dict[str, str]:
    """A message with `role` and `content`, which ShareGPT's files call `from` and `value`."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise InputError(f"the question must be text or chat messages, not {str(turn)[:60]}. {layout_advice(source)}")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, str) or _is_text_part(part) for part in content):
        content = "\n".join(part if isinstance(part, str) else part["text"] for part in content)
    if content is None and role == "assistant":
        content = ""
    if not isinstance(content, str) or not _is_empty([turn.get("tool_calls"), turn.get("images")]):
        raise InputError(f"a message's content must be text, with no image or tool call: {str(turn)[:80]}")
    return {"role": role if "role" in turn else _SPEAKERS.get(role.lower(), role.lower()), "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and "text" in str(part.get("type", "text"))


def _with_system_turn(history: _Messages, text: str, prompt: str, notes: list[str]) -> _Messages:
    """A system column opens the conversation, unless that has a system turn already or a template has placed it."""
    own = [turn["content"].strip() for turn in history if turn["role"] == "system"]
    if text and own and text not in own:
        notes.append("row(s) have a system turn, which is used in place of their system column")
    if own or text in prompt:
        return history
    return ({"role": "system", "content": text}, *history)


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
        {"role": _SPEAKERS.get(role.lower(), role.lower()), "content": CONTROL_TOKEN.sub("", content).strip()}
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


# Columns that hold a part of the prompt


@functools.lru_cache(maxsize=256)
def _part_columns(columns: tuple[str, ...], gold_is_letter: bool) -> dict[str, list[str]]:
    """Those columns by their kind, of which most sets have none. Options have one column in all, or one each."""
    kinds = {"story": _STORY, "instruction": _INSTRUCTION, "system": _SYSTEM, "unusable": _UNUSABLE}
    parts = {kind: list(filter(pattern.fullmatch, columns)) for kind, pattern in kinds.items()}
    options = sorted(filter(_OPTIONS.fullmatch, columns))
    if not options and (gold_is_letter or {"A", "B", "C", "D"} <= set(columns)):
        options = sorted(filter(_VAGUE_OPTIONS.fullmatch, columns))
    plurals = [name for name in options if name.lower().endswith("s")]
    parts["options"] = plurals[:1] or options
    return {kind: names for kind, names in parts.items() if names}


def _read_options(row: Row, columns: list[str]) -> Any:
    if len(columns) == 1:
        return parse_list(row[columns[0]])
    return [row[name] for name in columns]


def _join_parts(row: Row, question: str, prompt: Any, parts: dict[str, list[str]], notes: list[str]) -> str:
    """The instruction, the story, the question and the options. `prompt` is the cell that the question came from."""
    for name in parts.get("unusable", ()):
        if not _is_empty(row[name]):
            raise InputError(f"the model cannot be given what the column {name!r} holds; {_GO_WITHOUT}")

    # In Alpaca's format, the question is an instruction and then an input, which may be empty.
    for name in parts.get("instruction", ()):
        instruction = _story_text(row[name])
        if row[name] is prompt:
            given = _story_text(find_cell(row, ("input",))[1])
            question = f"{question}\n\n{given}".strip()
        elif instruction not in question + _story_text(prompt):  # an earlier message may have it
            question = f"{instruction}\n\n{question}".strip()

    if not question.strip() or isinstance(prompt, list):  # a list of messages has its story and options already
        return question

    stories = {name: _story_text(row[name]) for name in parts.get("story", ())}
    stories = {name: text for name, text in stories.items() if _SEVERAL_WORDS.search(text) and text not in question}
    used_columns = list(stories)
    if any(question.strip() in story for story in stories.values()):
        question = ""
    if stories:
        question = " ".join([*stories.values(), question.strip()])
    if options := _options_to_add(_read_options(row, parts.get("options", [])), question):
        question = question.strip() + "\n" + options
        used_columns += parts["options"]
    if used_columns:
        names = ", ".join(map(repr, used_columns))
        notes.append(f"question(s) joined with {names}; --question_template sets another way")
    return question


def _is_empty(cell: Any) -> bool:
    """Parquet fills an absent object with nulls, and a table writes it as text."""
    if isinstance(cell, dict | list):
        return all(map(_is_empty, cell.values() if isinstance(cell, dict) else cell))
    return is_missing(cell) or cell in ("", "[]", "{}", "null", "None")


def _story_text(value: Any) -> str:
    """Text, a message, a list of those, or a table's rows."""
    if isinstance(value, list):
        lines = [" | ".join(map(str, part)) if isinstance(part, list) else _story_text(part) for part in value]
        return "\n".join(lines)
    if isinstance(value, dict):
        value = value.get("content", value.get("text"))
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


# --question_template


@functools.lru_cache(maxsize=8)
def _template_columns(template: str) -> list[str]:
    """The columns that a template names, apart from the question's."""
    return [field["name"] for field in _FIELD.finditer(template) if field["name"] not in (None, "question")]


def _fill_template(template: str, row: Row, question: str) -> str:
    """This is not str.format, which would reach attributes and stumble over LaTeX's braces."""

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
