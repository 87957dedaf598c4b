"""The gold answer in a cell, which may hold a value, a worked solution or a list."""

import json
import re
from decimal import Decimal
from typing import Any

from configurator import InputError
from data.files import MAX_CHARS, TableCell, is_missing, parse_list
from reward import box_content, extract_answer, same_answer

_BOX = "\\boxed{"
_MAX_BARE_SOLUTION = 200  # characters of a `solution` that has no box and is taken as the answer itself
_GSM8K_ENDING = re.compile(r"(?<!\S)####([^#\n]+)\Z")
# What sets write where they have no answer, perhaps as LaTeX text. In lower case, n/a is a fraction.
_PLACEHOLDER = re.compile(r"\W*(text\w*\W*)?((?i:proof|not[ _]?found|see (the )?solution|nan|null)|N/A)\W*")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")
_FLOAT_TEXT = re.compile(r"-?\d+(\.0+|(\.\d+)?[eE][-+]\d+)")
_SHORT_EXPONENT = re.compile(r"-?[\d.]+([eE][-+]?\d{1,3})?")  # which bounds the length of the number written out

# JSON and Python read the \f of "\frac" as a form feed. These are the letters of such escapes, by character code.
_ESCAPE_LETTERS = {7: "a", 8: "b", 9: "t", 10: "n", 11: "v", 12: "f", 13: "r"}
# A tab or a line end may be meant, so it counts only before the rest of a known command. The others never are.
_EATEN_BACKSLASH = re.compile(
    r"""
    [\a\b\f\v] (?=[a-z])
    | \\ (?:x|u00) (?P<code>0[78bc]) (?=[a-z])  # the same, in a list that was written as text
    | \t (?= (?: imes | heta | au | o | op | ilde | frac | binom | herefore | riangle[a-z]* | anh | an(?![ ][a-z]{3})
               | ext (?:bf|it|rm|sf|tt|normal|style|degree|superscript|circled)? ) (?![a-zA-Z]) )
    | \r (?= (?: ight | ightarrow | ightleftharpoons | ho | angle | floor | ceil | brace | brack | [vV]ert | m )
             (?![a-zA-Z]) )
    | \n (?= (?: eq(?!\d*[ ]*=) | eg(?!\.) | ot | otin | abla | mid | leq | geq | subseteq | parallel | cong | exists
               | ewline ) (?![a-zA-Z]) )
    | \n (?= e (?: \d | [ ]-? (?: \d | [a-zA-Z]\b | \\(?!cdot|times) ) ) )  # \ne before a value, and not e = 2 or e - 1
    | \n (?= u (?! [a-zA-Z(] | .*= ) ) | \A \n (?= u (?![a-zA-Z]) )  # \nu, and not a further line such as u = 2
    """,
    re.VERBOSE,
)


def _restore_backslashes(cell: Any, notes: list[str]) -> Any:
    """The cell with each LaTeX command whole again, where an escape has made a control character of its start."""
    if isinstance(cell, list):
        return [_restore_backslashes(item, notes) for item in cell]
    if isinstance(cell, dict):
        return {key: _restore_backslashes(value, notes) for key, value in cell.items()}
    if not isinstance(cell, str):
        return cell
    text, count = _EATEN_BACKSLASH.subn(_command_start, cell.written if isinstance(cell, TableCell) else cell)
    if not count:
        return cell
    notes.append("answer(s) had lost a backslash to an escape, as where \\f ate that of \\frac; it is restored")
    return text


def _command_start(match: re.Match[str]) -> str:
    code = int(match["code"], 16) if match["code"] else ord(match[0])
    return "\\" + _ESCAPE_LETTERS[code]


def read_golds(column: str, cell: Any, for_verifier: bool, notes: list[str]) -> list[str]:
    """The right answers in a cell: mostly one, and "" if it has none. A custom reward gets a list or a dict as JSON."""
    if isinstance(cell, str) and cell.isdigit() and len(cell) <= MAX_CHARS:  # most golds, and no rule applies
        return [cell]
    cell = _restore_backslashes(cell, notes)
    if for_verifier:
        if isinstance(cell, dict):  # Open-Reasoner-Zero writes {"value": ...}
            cell = cell.get("value", cell)
        items = parse_list(cell)
        if isinstance(items, list) and len(items) == 1:
            cell = items[0]
        if golds := _from_list(column, cell, notes):
            return golds
    gold = _single_gold(column, cell, for_verifier)
    if not isinstance(cell, str) or cell.count(_BOX) < 2:
        return [gold]
    if column != "solution" and gold.count(_BOX) > 1:  # a worked solution is read like a response
        gold = _single_gold("", extract_answer(gold), for_verifier=True)
    first_box = box_content(cell, cell.index(_BOX) + len("\\boxed")) or ""
    if gold and _BOX not in gold and not same_gold(first_box, gold):
        boxes = "the last box alone" if column == "solution" else "the last box, with any that are listed beside it"
        notes.append(f"answer(s) with boxes that differ read as {boxes}")
    return [gold]


def _single_gold(column: str, value: Any, for_verifier: bool) -> str:
    """The final answer in a cell that holds one value or one worked solution."""
    if for_verifier and isinstance(value, TableCell) and value.doubt:
        raise InputError(f"the answer {value!r} {value.doubt}")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""

    text = "" if is_missing(value) else str(value).strip()
    if len(text) > MAX_CHARS:
        raise InputError(f"an answer of {len(text):,} characters is over the limit of {MAX_CHARS:,}")
    is_solution = column == "solution"
    if text.isdigit() or (is_solution and not for_verifier):
        return text
    text = _final_answer(text, is_solution, for_verifier)
    if for_verifier and _PLACEHOLDER.fullmatch(text):
        return ""

    # A number gets one spelling from any file format. Other text stays: a custom reward may care that 007 is not 7.
    is_number = isinstance(value, float | Decimal) or _FLOAT_TEXT.fullmatch(text)
    if is_number and _SHORT_EXPONENT.fullmatch(text):
        text = format(Decimal(text), "f")
        if "." in text:
            text = text.rstrip("0").rstrip(".")
    return text


def same_gold(first: str, second: str) -> bool:
    """Whether the verifier takes one for the other, as it does 15.5 and 31/2."""
    return first == second or same_answer(first, second) or same_answer(second, first)


def _final_answer(text: str, is_solution: bool, for_verifier: bool) -> str:
    """What the text marks as its answer. For the verifier, any mark counts that it would accept in a response."""
    boxes = text.count(_BOX)
    if ending := _GSM8K_ENDING.search(text):
        answer = _final_answer(ending[1].strip(), False, for_verifier)
        return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer
    marked = extract_answer(text) if for_verifier and not boxes else None
    if marked and (re.search(r"\d", marked) or not is_solution):  # a proof may say "the answer is unique"
        return marked
    if boxes == 1 or (boxes and is_solution):
        return box_content(text, text.rindex(_BOX) + len("\\boxed")) or ""
    if is_solution and (len(text) > _MAX_BARE_SOLUTION or "\n" in text):
        return ""
    return text


def _from_list(column: str, cell: Any, notes: list[str]) -> list[str]:
    """The golds of a list or an object, or none if the cell is to be read as one text."""
    items = parse_list(cell)
    written_as_text = isinstance(cell, str)
    if not items or not isinstance(items, list | dict | bytes):
        return []
    if written_as_text and (len(items) == 1 or not re.search("[\"']", cell)):  # such as the interval [1, 2]
        return []
    if len(items) > 1 and (vector := _as_vector(items)):
        notes.append("answer(s) that are lists of numbers read as vectors, such as [5, 7]")
        return [vector]
    if not isinstance(items, list) or len(items) == 1 or any(isinstance(item, list | dict) for item in items):
        notes.append("answer(s) are objects, or nested lists that are no vector; write each as one text")
        return [""]

    texts = [_single_gold("", item, for_verifier=True) for item in items]
    golds = list(dict.fromkeys(text for text in texts if text)) or [""]
    if all(same_gold(golds[0], other) for other in golds[1:]):
        return golds
    # In verl's column, a list means that any item is right. Elsewhere, its items may be the parts of one answer.
    if column.endswith("ground_truth"):
        notes.append("answer(s) list alternatives that differ in value, each of which is accepted")
        return golds
    if written_as_text:
        return []
    notes.append("answer(s) list texts that differ, which may be alternatives or parts; write each as one text")
    return [""]


def _as_vector(value: Any) -> str:
    """A number, or nested lists of numbers, as text. It is "" for anything else."""
    if isinstance(value, list):
        parts = [_as_vector(item) for item in value]
        return "[" + ", ".join(parts) + "]" if all(parts) else ""
    return _single_gold("", value, for_verifier=True) if isinstance(value, int | float | Decimal) else ""
