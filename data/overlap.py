"""Which problems two sets share, ignoring case, spacing, punctuation and answer instructions."""

import functools
import re
from collections import defaultdict

from data.problems import INSTRUCTION
from data.rows import asks_format
from engine.chat import Problem

Twins = dict[int, list[int]]  # from the index of a test problem to those of the same problem in the training set

_USUAL_OPENING = re.compile("(solve the following math problem|let's think|please reason) step by step")
_SENTENCE_END = re.compile(r"[.?]\$?\s")
_MAX_WORDINGS = 4  # of one problem in a training set, which may be a mix of sets with an instruction each

_NOT_ALPHANUMERIC = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())
# Punctuation that looks like maths: \( and \), a hyphen between words, and an exclamation mark.
_PROSE_SIGNS = re.compile(r"\\[()]|(?<=[a-z]{2})-(?=[a-z]{2})|(?<![\d)])!|!\s*\Z")
_NUMBER_WORD_OR_OPERATOR = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|[-+*/^=<>()|!%×÷\u2200-\u22ff]")


def find_twins(train: list[Problem], tests: dict[str, list[Problem]], instruction: str = "") -> dict[str, Twins]:
    """For each test set, those of its problems that are also in `train`. `instruction` is the one that was added."""
    if not tests:
        return {}
    instructions = {INSTRUCTION.lower(), *instruction.lower().split("\n")}
    for problems in (train, *tests.values()):
        instructions |= _shared_lines(problems)
    bare_tests = {name: [_bare(problem, instructions) for problem in problems] for name, problems in tests.items()}

    # Normalising is slow, and two texts can agree only if they have the same ASCII letters and digits.
    wanted = {_letters_and_digits(text) for texts in bare_tests.values() for text in texts}
    by_text: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))  # and then by the whole wording
    for index, problem in enumerate(train):
        text = _bare(problem, instructions)
        if _letters_and_digits(text) in wanted:
            by_text[_normalised(text)][_normalised(problem.question.lower())].append(index)

    twins: dict[str, Twins] = {name: {} for name in tests}
    for name, problems in tests.items():
        for index, (problem, text) in enumerate(zip(problems, bare_tests[name], strict=True)):
            wordings = by_text[_normalised(text)]
            if len(wordings) > _MAX_WORDINGS:  # these are many problems, told apart by what we took for an instruction
                found = wordings.get(_normalised(problem.question.lower()), [])
            else:
                found = [twin for indices in wordings.values() for twin in indices]
            if found:
                twins[name][index] = found
    return twins


def _shared_lines(problems: list[Problem]) -> set[str]:
    """A line that all problems of a set have is an instruction, whatever its words."""
    if len(problems) < 2:
        return set()
    lines = set(problems[0].question.split("\n")) & set(problems[-1].question.split("\n"))
    return {line.lower() for line in lines if all(line in problem.question for problem in problems)}


def _bare(problem: Problem, instructions: set[str]) -> str:
    """The question in lower case, without these lines or any sentence that asks for a format."""
    whole = problem.question.lower()
    lines = [_bare_line(line) for line in whole.split("\n") if line and line not in instructions]
    return " ".join(lines).strip() or whole


@functools.lru_cache(maxsize=64)  # an instruction comes again and again
def _bare_line(line: str) -> str:
    if " step by step" in line:
        line = _USUAL_OPENING.sub(". ", line)
    if not asks_format(line):
        return line
    return " ".join(sentence for sentence in _SENTENCE_END.split(line) if not asks_format(sentence))


def _letters_and_digits(text: str) -> bytes:
    return text.encode().translate(None, _NOT_ALPHANUMERIC)


def _normalised(text: str) -> str:
    parts = _NUMBER_WORD_OR_OPERATOR.findall(_PROSE_SIGNS.sub("", text))
    # Numbers stay apart, so that \frac{1}{23} is not \frac{12}{3}.
    return "".join(part + " " if part[0].isdigit() else part for part in parts) or text
