"""Which training problems are twins of a test problem: copies of it, perhaps reworded or under another instruction.

A twin has the other's numbers, and most of a long passage or else its very words and its gold. A passage is measured
in 4-grams, which are runs of four words. A 4-gram weighs less the more problems have it, so a template weighs next to
nothing.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from itertools import chain
from random import Random

from data.golds import same_gold
from data.problems import INSTRUCTION
from engine.chat import Problem

Twins = dict[int, list[int]]  # from the index of a test problem to those of its twins in the training set

_SAMPLE = 1000  # training problems that show what is common in their set
_COMMON = 2 / 3  # a sentence that a larger share of a set has is an instruction, and no part of a problem
_FEW = 8  # what more problems than this have in common does not identify a problem
_PASSAGE = 5  # rare 4-grams, which are too many to share by chance
_PHRASE = 2  # likewise, where the golds are the same too
_CLUE_LENGTHS = (8, 32, 128)  # in letters, since a problem may be a few symbols or be made of common sentences

_LAYOUT = re.compile(r"\\[][(),;!]|\\(?:left|right)\b|\\[dt](?=frac)")
_THOUSANDS = re.compile(r"(?<=\d)[ ,{}]+(?=\d{3}(?!\d))")
_SENTENCE_END = re.compile(r"[?:\n]|\.(?!\d)")
_AFTER_FORMULA = re.compile(r" (?=[A-Z][a-z])(?<=[\d$})\]] )")  # where a sentence ends with no full stop
_SIGNED_NUMBER = re.compile(r"(?:[-+] )?\d[\d.]*")
# A number, a word of an alphabet, or any other character. Chinese has no spaces, so each of its characters is a word.
_WORD = re.compile(r"""\d+(?:\.\d+)?|[a-zß-öø-\u07ff]+|[^\s,;$\\{}"'`‘’“”]""")

_ENDS_TO_NEWLINES = bytes.maketrans(b".?!:", b"\n\n\n\n")
_NO_LETTERS = b" \t\r,;$\\{}()[]\"'`"
_NO_DIGITS = bytes(set(range(256)) - set(b"0123456789"))


class _Wording:
    """A problem as it is compared. Each text has a space around each word, so that `in` finds only whole words."""

    def __init__(self, sentences: list[str], common: set[str]) -> None:
        own = [sentence for sentence in sentences if sentence not in common] or sentences
        self.text = f" {' . '.join(own)} . "
        self.numbers = " ".join(["", *_SIGNED_NUMBER.findall(self.text), ""]).replace("- ", "-").replace("+ ", "+")
        words = " ".join(own).split()
        self.grams: set[tuple[str, ...]] = set(zip(words, words[1:], words[2:], words[3:], strict=False))


def find_twins(train: list[Problem], tests: dict[str, list[Problem]], instruction: str = "") -> dict[str, Twins]:
    """For each test set, those of its problems that have twins in `train`. `instruction` is the one that was added."""
    if not tests:
        return {}
    sample = Random(0).sample(train, min(len(train), _SAMPLE))

    # 1. Find each set's common sentences, and count each 4-gram in the set where it is most common.
    sentences = [[_sentences(_text(one, instruction)) for one in problems] for problems in (sample, *tests.values())]
    common = set()
    for of_set in sentences:
        problems_with = Counter(chain.from_iterable(map(set, of_set)))
        common |= {sentence for sentence, count in problems_with.items() if count > max(1, _COMMON * len(of_set))}
    wordings = [[_Wording(each, common) for each in of_set] for of_set in sentences]
    counts: Counter[tuple[str, ...]] = Counter()
    for of_one_set in wordings:
        counts |= Counter(chain.from_iterable(wording.grams for wording in of_one_set))

    # 2. File each test problem under its rare clues, and under its whole text, so that no exact copy is missed.
    texts = {_text(problem, instruction) for problem in chain(sample, *tests.values())}
    clue_counts = Counter(chain.from_iterable(map(_clues, texts)))
    filed = defaultdict(list)
    for (name, problems), of_one_set in zip(tests.items(), wordings[1:], strict=True):
        for index, test in enumerate(of_one_set):
            text = _text(problems[index], instruction)
            for clue in [text, *(clue for clue in _clues(text) if clue_counts[clue] <= _FEW)]:
                filed[clue].append((name, index, test, _digits(problems[index].question)))

    # 3. Comparing all pairs would take hours, so compare only those that share a clue and have the digits.
    twins: dict[str, Twins] = {name: {} for name in tests}
    for train_index, problem in enumerate(train):
        text = _text(problem, instruction)
        digits = _digits(problem.question)
        wording = None
        shared_clues = filed.keys() & {text, *_clues(text)}
        for name, index, test, its_digits in {entry for clue in shared_clues for entry in filed[clue]}:
            if its_digits in digits or digits in its_digits:
                wording = wording or _Wording(_sentences(text), common)
                if _are_twins(problem, wording, tests[name][index], test, counts):
                    twins[name].setdefault(index, []).append(train_index)
    return {name: dict(sorted(found.items())) for name, found in twins.items()}


def _are_twins(one: Problem, a: _Wording, other: Problem, b: _Wording, counts: Counter[tuple[str, ...]]) -> bool:
    if (one.history, one.question) == (other.history, other.question):
        return True
    if a.numbers not in b.numbers and b.numbers not in a.numbers:
        return False
    shared = _weight(a.grams & b.grams, counts)
    is_most = shared >= _PHRASE and 2 * shared > min(_weight(a.grams, counts), _weight(b.grams, counts))
    if is_most and shared >= _PASSAGE:
        return True
    is_copy = a.text in b.text or b.text in a.text or (is_most and a.numbers == b.numbers)
    return is_copy and same_gold(one.answer, other.answer)


def _weight(grams: set[tuple[str, ...]], counts: Counter[tuple[str, ...]]) -> float:
    return math.fsum([counts.get(gram, 1) ** -2 for gram in grams])  # unlike sum, this ignores the set's order


def _text(problem: Problem, instruction: str) -> str:
    """All turns in lower case, without the instruction that we added, and with the usual signs as ASCII."""
    question = problem.question.removesuffix(instruction).removesuffix(INSTRUCTION)
    text = "\n".join([*(turn["content"] for turn in problem.history), question])
    text = _AFTER_FORMULA.sub("\n", text)
    return unicodedata.normalize("NFKD", text).replace("。", ".").replace("−", "-").lower()


def _sentences(text: str) -> list[str]:
    text = _THOUSANDS.sub("", _LAYOUT.sub(" ", text))
    return [" ".join(words) for words in map(_WORD.findall, _SENTENCE_END.split(text)) if words]


def _digits(text: str) -> bytes:
    return text.encode().translate(None, _NO_DIGITS)


def _clues(text: str) -> set[bytes]:
    """What a twin may well have too: the digits, and the letters before each sentence's end. Regexes are too slow."""
    letters = b""
    clues = {_digits(text)}
    for sentence in text.encode().translate(_ENDS_TO_NEWLINES, _NO_LETTERS).split():
        letters = letters[-max(_CLUE_LENGTHS) :] + sentence
        clues.update([letters[-length:] for length in _CLUE_LENGTHS])
    return clues
