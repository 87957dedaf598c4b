# ruff: noqa: SIM905
"""The math verifier: find a response's final answer and compare it with the gold by value.

An answer is split into tokens, and a recursive parser evaluates them as it reads. Rationals stay exact, irrationals
carry 60 digits, and variables are replaced by fixed sample values. Whatever cannot be read is accepted only if it is
spelled like the gold, since training exploits a false accept. The limits below bound all work, so no timeout is needed.
"""

import itertools
import math
import random
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Context, Decimal, DivisionByZero, InvalidOperation, Overflow, Underflow, localcontext
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

import regex

_MAX_BOX = 10_000  # characters searched for the brace that closes a box
_MAX_PROSE = 1_000  # characters searched after a marker, or for a closing formula
_MAX_CHARS = 600  # of an answer that is parsed
_MAX_DEPTH = 24  # of nested brackets, arguments and exponents
_MAX_ITEMS = 32  # of a list, since matching two of them is quadratic
_MAX_BITS = 10_000  # of any number, given or computed
_MAX_WORK = 1_200  # for all readings of one answer; a token or an operation on small numbers costs 1
_POINTS = 6  # at which expressions in variables are compared
_DIGITS = Context(prec=60, Emax=3000, Emin=-3000, traps=[DivisionByZero, InvalidOperation, Overflow, Underflow])
_NOISE = Fraction(1, 10**45)  # a relative difference below this, between irrationals, is rounding
_UNREADABLE = (ValueError, ArithmeticError)
_re = cache(regex.compile)  # regex's own cache takes longer than most matches here


def is_correct(response: str, gold: str, strict: bool = True) -> bool:
    """Whether the final answer of `response` is `gold`. With `strict=False` the answer need not be marked."""
    answer = extract_answer(response, strict)
    if answer is None or not same_answer(answer, gold):
        return False
    # "7 * 8" has the value 56, but a model that repeats the question has not answered it.
    return strict or not _is_written_integer(gold) or _is_written_integer(answer)


def extract_answer(response: str, strict: bool = True) -> str | None:
    """The last box, else what follows the last answer marker, else (unless strict) the closing number or formula."""
    thought, _, text = response.rpartition("</think>")
    if "<think>" in text:
        return None
    if box := _LAST_BOX.search(text):
        return _box_content(text, box.end())
    if answer := _marked_answer(text):
        return answer
    if not strict and (answer := _closing_answer(text)):
        return answer
    # A box in the finished reasoning stands only if the reply after it offers no number of its own.
    box = _LAST_BOX.search(thought)
    return _box_content(thought, box.end()) if box and not _re(r"\d").search(text) else None


def same_answer(answer: str, gold: str) -> bool:
    """Whether two extracted answers have the same value, or failing that the same spelling."""
    if max(len(answer), len(gold)) > _MAX_CHARS:
        return answer.strip() == gold.strip() != ""
    ours, theirs = _tokenize(answer), _tokenize(gold)
    if not ours or not theirs:
        return False
    if _spelling(ours) == _spelling(theirs):
        return True
    if _choice(theirs):
        return _choice(ours) == _choice(theirs)
    if ("," in ours) != ("," in theirs):  # beside a list, 45,135 is a list too
        ours, theirs = (_tokenize(_re(r",(?=[1-9])").sub(", ", text)) for text in (answer, gold))
    points = _points(ours + theirs)
    try:
        readings = zip(_readings(ours, points), _readings(theirs, points), strict=True)
        return all(_same_list(a, b) for a, b in readings)
    except _UNREADABLE:
        return False


def is_readable(gold: str) -> bool:
    """Whether `gold` can be read as a value. If not, only an answer spelled like it is ever accepted."""
    if len(gold) > _MAX_CHARS:
        return False
    tokens = _tokenize(gold)
    try:
        return bool(_choice(tokens) or list(_readings(tokens, _points(tokens))))
    except _UNREADABLE:
        return False


# Extraction

_LAST_BOX = _re(r"(?r)\\(?:boxed|fbox)(?![a-zA-Z])")  # (?r) searches from the end
_BRACE = _re(r"\\[\\{}]|[{}]")
_MARKER = _re(
    r"""(?irx) <answer> | \banswer (?: \*{0,2}[ ]?[:：] | [ ](?:is|should[ ]be|must[ ]be)\b:? ) | 答案[是为:：]
    | final[ ]answer\*{0,2}\n | \#{4} (?=[ ]{0,4}[-$\\(.\d]) (?![ ]{0,4}\d{1,2}[.)][ ]\S)  # not a numbered heading"""
)
_NOT_TEXT = _re(r"<\|[\w ]{1,30}\|>|</?(?:answer|s)>|<<[^<>\n]{1,80}>>|(?<![\d)])\*\*|\*\*(?![\d(])")
_MATH = r"\$\$(?:[^$\n]|\n(?!\n))++\$\$|(?<!\\)\$(?:\\\$|[^$\n])++\$(?!\d)|\\\([^\n]{1,300}?\\\)|\\\[(?s:.{1,400}?)\\\]"
_STATEMENT = _re(rf"(?:(?<!\.\$)(?:{_MATH}|(?![.?](?:\s|$)|,? (?:because|since|which)\b)[^\n。]))++")
# The pieces of a formula in plain prose. "a", "A" and "I" are more often words than variables.
_TERM = r"""\d++(?:[.,:]\d++)*+ | \.\d++ | \\[a-zA-Z]++ | \\?[$%{}()\[\]] | [-+−*/×÷·^_=≈≠<>≤≥±√π∞°²³] | !=
    | (?<![\p{L}'’])(?:[b-zB-HJ-Z]|a(?![ ]\w)|sqrt|pi)(?![\p{L}'’])
    | (?<=\d[ ])(?:times|plus|minus|(?:multiplied|divided)[ ]by)(?=[ ][-\d(]) | \b(?:negative|minus)(?=[ ]\d)
    | (?<=\d[ ])(?:hundred|thousand|million|billion|squared|cubed)\b | (?<=\d)!(?=[ ]?[-+*/=])"""
_FORMULA = _re(rf"(?:{_MATH}|(?x:{_TERM}))(?: ?(?:{_MATH}|(?x:{_TERM})))*+")
_BROKEN_OFF = _re(r"(?:[,:=+\-*/^_({\\]|\n\d+\.|\\(?!pi|infty|circ)[a-z]+)$")
_DENIAL = _re(r"(?i)(?:\bnot|n['’]t|\bnever|\bthan|\bat least|\bat most)(?: be| equal| to)* $")
_ASSERTION = _re(r"(?i)(?:\b(?:is|are|be|equals|get)(?: indeed| equal to| exactly)?|:)\s*$")


def _box_content(text: str, start: int) -> str | None:
    text = text[start : start + _MAX_BOX].lstrip()
    if not text.startswith("{"):  # TeX also allows "\boxed 5"
        bare = _re(r"-?\d+(?:\.\d+)?(?=\.?(?:\$|\s*$))").match(text)
        return bare[0] if bare else None
    depth = 0
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()].strip() or None
    return None


def _marked_answer(text: str) -> str | None:
    marker = _MARKER.search(text)
    if not marker:
        return None
    rest = _NOT_TEXT.sub("", text[marker.end() : marker.end() + _MAX_PROSE].partition("</answer>")[0])
    statement = _STATEMENT.match(rest, len(rest) - len(rest.lstrip()))
    if not statement or statement.end() > _MAX_CHARS or rest.startswith("?", statement.end()):
        return None
    answer = _re(r"^(?:indeed|definitely|therefore|simply|just) ").sub("", statement[0].strip())
    answer = answer.removesuffix("!")  # an exclamation is likelier than a factorial
    if _re(r"(?:correct|right|consistent|reasonable)\b").match(answer):  # a remark, not an answer
        return None
    if _re(r"\p{L}{2,} ").match(answer):  # a sentence, which may still state a value
        return _closing_answer(answer) or answer
    return answer or None


def _closing_answer(text: str) -> str | None:
    """The formula that the last sentence with a number in it states as its result."""
    cut = len(text) > _MAX_PROSE
    text = _NOT_TEXT.sub("", text[-_MAX_PROSE:]).rstrip()
    if _BROKEN_OFF.search(text[-20:]):
        return None
    spans: list[tuple[int, int]] = []  # the formulas of one sentence
    for formula in _FORMULA.finditer(text):
        if not _re(r"\d|π|\\(?:pi|infty)|[=+].").search(formula[0]):
            continue
        start, end = formula.span()
        gap = text[spans[-1][1] : start] if spans else "\n"
        if _re(r"[,;]? ?(?:(?:and|or|to)(?: maybe| perhaps)? )?").fullmatch(gap):  # alternatives stay together
            start = spans.pop()[0]
        elif _re(r"[.!?]\s|\n").search(gap) or spans and _re(r"\.\$*$").search(text[slice(*spans[-1])]):
            spans.clear()
        spans.append((start, end))
    if not spans or _re(r"[^.!\n]*\?").match(text[spans[-1][1] :]):  # a question states nothing
        return None
    # Prefer "... is 56" and "... = 56", then "56 is the ...", to a number that merely comes last.
    stated = [s for s in spans if "=" in text[slice(*s)] or _ASSERTION.search(text[max(s[0] - 20, 0) : s[0]])]
    subjects = [s for s in spans if text.startswith(" is the ", s[1])]
    start, end = (stated or subjects or spans)[-1]
    if _DENIAL.search(text[max(start - 30, 0) : start]) or cut and start < 2:
        return None
    if _re(r"(?s)\$[a-zA-Z\\][^$]*$|\\[(\[](?!.*\\[)\]])").match(text[start:end]):  # math left open
        return None
    return _re(r"^[-*] ").sub("", text[start:end])  # a bullet is no sign


# Tokens


class _Word(str):
    """A token of prose, as opposed to a variable or a symbol."""


# Typography that is simpler to remove from the text than to give a grammar.
_REWRITES: list[tuple[regex.Pattern, Any]] = [
    (_re(pattern), replacement)
    for pattern, replacement in [
        (r"\\\\(?=(?:[dt]?frac|sqrt|text|cdot|times|pi|infty|circ|left|right)\b)", r"\\"),  # escaped twice
        (r"(?<=\d)(?:,\\! *|\{,\} *|\\,|\\ |[\u2009\u202f])(?=\d{3}(?!\d))", ""),  # thousands separators
        (r"(?<![\d./^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda m: m[0].replace(" ", "")),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad|rm|bf)(?![a-zA-Z])|(?<!\\)\\[ ,;:!()\[\]]|~", " "),
        (r"\^ *(?:\\circ|\{ *\\circ *\})|\\(?:text)?degree\b|º", "°"),
        (r"° *(?:[CF]\b|\\(?:text|mathrm)\{ *[CF]\})", "°"),
        (r"(?<=\d)\^?\{?(?:\\text\{)?(?:st|nd|rd|th)\b\}*", ""),  # ordinals
        (r"\\[dtc]?(frac|binom) *(\d) *(\d)", r"\\\1{\2}{\3}"),  # \frac34 has two arguments
        (r"\{([^{}]*)\\(over|choose)\b([^{}]*)\}", lambda m: f"\\{m[2]}{{{m[1]}}}{{{m[3]}}}"),
        (r"[⁻⁰¹²³⁴-⁹ⁿ]+", lambda m: "^{" + m[0].translate(str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ", "-0123456789n")) + "}"),
        (r"[₀-₉]+", lambda m: "_{" + m[0].translate(str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")) + "}"),
        (r"[¼-¾⅐-⅞]", lambda m: "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", m[0]).split("⁄"))),
        (r"[！-～]", lambda m: unicodedata.normalize("NFKC", m[0])),  # full-width forms
        (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
        (r"(?i)(?<=^|\{ ?)(?:the|an?) (?!and |or )(?=[a-z]{4})", ""),  # an opening article
        (r"(?i)\b(?:no (?:real )?solutions?|empty set)\b", "∅"),
        (r"(?i)\ball real numbers\b", "ℝ"),
        (r"\\\{ *[a-z] *(?:\\in *\\mathbb\{R\} *)?(?:\\mid|[|:])([^|]*)\\\}", r"\1"),  # {x | x > 2}
        (r"(?:\\text\{ *)?\bfor all\b(?! odd| even)[^,=]*$", ""),
        (r"(?<=\\\\)\[[\d.]+(?:pt|mm|em|ex)\]", ""),  # space between matrix rows
        (r"\((\d+)\)_", r"\1_"),  # (101)_2
        (r"(?<=\d) x (?=\d)", "*"),
        (r"\b(multiplied|divided) by\b", r"\1"),
    ]
]
_TOKEN = _re(
    r"""(?x) \\(?:text(?:bf|it|rm|normal)?|mbox|mathrm|operatorname) \s*\{ (?P<prose>[^{}]*+) \}
    | (?P<grouped> (?<![\d.],?) [1-9]\d{0,2} (?:,\d{3})++ (?!,?\d) (?:\.\d++)? )
    | \d*+\.\d*+ \\(?:overline|bar|dot) (?:\{\d++\}|\d) | (?:\d*+\.\d++|\d++) (?:[eE][-+]?\d++)?
    | \\(?:begin|end) (?:\{array\}(?:\{[lcr]+\})? | \{(?:[pb]|small)?matrix\}) | \\mathbb\{R\}
    | \\[a-zA-Z]++ | \\\S | (?P<letters>[a-zA-Z]++|\p{Lo}++) | [<>!]= | \*\* | \S"""
)
_SPELLINGS = {
    "": r"$ \$ € £ ¥ ¢ \mathbf \boldsymbol \mathit \vec \text \textbf \mathrm \boxed",
    "-": "− – minus negative",
    "+": "plus",
    "*": r"\cdot \times \ast × · ⋅ multiplied",
    "/": r"\div ÷ ⁄ divided",
    "^": "**",
    ",": r"; 、 \cup ∪ and or 或 和",
    "=": r"\in ∈ is are equals",
    "≈": r"\approx",
    "<": r"\lt",
    ">": r"\gt",
    "≤": r"\le \leq \leqslant <= ⩽",
    "≥": r"\ge \geq \geqslant >= ⩾",
    "±": r"\pm",
    "∓": r"\mp",
    "%": r"\% percent",
    "°": "degree degrees",
    "π": r"\pi pi",
    "∞": r"\infty infty infinity inf",
    r"\angle": "∠",
    "∅": r"\emptyset \varnothing",
    "ℝ": r"\mathbb{R}",
    "|": r"\lvert \rvert \vert",
    "(": r"\langle ⟨",
    ")": r"\rangle ⟩",
    r"\{": r"\lbrace",
    r"\}": r"\rbrace",
    r"\lfloor": "⌊",
    r"\rfloor": "⌋",
    r"\lceil": "⌈",
    r"\rceil": "⌉",
    r"\frac": r"\dfrac \tfrac \cfrac \over",
    r"\binom": r"\dbinom \tbinom \choose",
    r"\sqrt": "√ sqrt",
}
_FUNCTIONS = {"\\" + name for name in "sin cos tan cot sec csc arcsin arccos arctan ln log exp".split()}
_ALIASES = {alias: token for token, aliases in _SPELLINGS.items() for alias in aliases.split()}
_ALIASES |= {name[1:]: name for name in _FUNCTIONS}
_ALIASES |= {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}
_SHORT_WORDS = set("cm mm km kg mg ml ft in yd mi oz lb hr sq am pm no of to".split())
_GREEK = {"\\" + name for name in "alpha beta gamma delta theta lambda mu rho sigma tau phi varphi omega".split()}
_OPENERS, _CLOSERS = {"(", "[", "{", r"\{", r"\begin"}, {")", "]", "}", r"\}", r"\end"}


def _tokenize(text: str) -> list[str]:
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    if len(text) > _MAX_CHARS:  # the rewrites made it too long: one unknown token, which equals only itself
        return ["?" + text]
    tokens = list(_scan(text.strip(), prose=False))
    while tokens and tokens[-1] in (".", "。", ","):
        tokens.pop()
    return tokens


def _scan(text: str, prose: bool) -> Iterator[str]:
    depth, after_word = 0, False
    for match in _TOKEN.finditer(text):
        token = match[0]
        after_word = after_word and bool(match["letters"]) and token.lower() not in _ALIASES
        depth += (token in ("(", "[", r"\{")) - (token in (")", "]", r"\}"))
        if match["prose"] is not None:
            yield from _scan(match["prose"], prose=True)
        elif match["grouped"]:  # 12,102 is one number, but (12,102) is a pair
            yield from _re("(,)").split(token) if depth else [token.replace(",", "")]
        elif token.startswith((r"\begin{", r"\end{")):
            yield token.partition("{")[0]
        elif (alias := _ALIASES.get(token.lower() if match["letters"] else token)) is not None:
            yield from alias.split()
        elif not match["letters"]:
            yield token
        elif len(token) == 1 and token.isascii():  # a letter in prose is a variable, unless it may be a unit
            yield _Word(token) if after_word or prose and token in "mgshLN" else token
        elif prose or after_word or not _is_product(token, text[: match.start()][-1:].isdecimal()):
            after_word = True
            yield _Word(token.lower())
        else:
            yield from token


def _is_product(letters: str, after_digit: bool) -> bool:
    """Tell "xy" and "abc" from words. Were "east" a product, "seat" would equal it."""
    if not letters.isascii() or letters.lower() in _SHORT_WORDS or letters in _UNITS:
        return False
    return len(letters) <= 2 + after_digit or "".join(sorted(letters.lower())) in "abcde mnpqr pqrs wxyz"


def _is_variable(token: str) -> bool:
    return token in _GREEK or len(token) == 1 and token.isalpha() and token not in "πℝ" and not isinstance(token, _Word)


def _is_numeral(token: str) -> bool:
    return token[:1].isdecimal() or token[:1] == "." and len(token) > 1


def _spelling(tokens: list[str]) -> str:
    """The tokens without the braces that enclose just one of them."""
    return _re(r"\{ (\S+) \}").sub(r"\1", " ".join(tokens))


def _choice(tokens: list[str]) -> str | None:
    """The letter of "C", "(C)", "option C" or "(C) its text", unless a second option is named."""
    text = " ".join(tokens)
    match = _re(r"(?:option |choice )?(?|([A-E])|\( ([A-Ea-e]) \)(.*)|([A-E]) [).:](.*))").fullmatch(text)
    if not match or _re(r"^ ,|\b[A-E]\b|\( [a-e] \)").search(match[2] or ""):
        return None
    return match[1].upper()


def _split(tokens: list[str], separators: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """The parts between the separators that stand outside all brackets, and those separators."""
    parts: list[list[str]] = [[]]
    found, depth = [], 0
    for token in tokens:
        depth += (token in _OPENERS) - (token in _CLOSERS)
        if depth == 0 and token in separators:
            parts.append([])
            found.append(token)
        else:
            parts[-1].append(token)
    return parts, found


# Numbers


@dataclass(frozen=True, slots=True)
class _Number:
    """A complex number with rational parts, which only approximate it if it is not `exact`."""

    re: Fraction
    im: Fraction = Fraction(0)
    exact: bool = True

    def __post_init__(self) -> None:
        if self.bits() > _MAX_BITS:
            raise OverflowError("number too large")

    def bits(self) -> int:
        return max(map(int.bit_length, self.re.as_integer_ratio() + self.im.as_integer_ratio()))

    def real(self) -> Fraction:
        if self.im:
            raise ValueError("not a real number")
        return self.re

    def __bool__(self) -> bool:
        return bool(self.re or self.im)

    def __neg__(self) -> "_Number":
        return _Number(-self.re, -self.im, self.exact)

    def __add__(self, other: "_Number") -> "_Number":
        exact = self.exact and other.exact
        return _Number(_sum(self.re, other.re, exact), _sum(self.im, other.im, exact), exact)

    def __sub__(self, other: "_Number") -> "_Number":
        return self + -other

    def __mul__(self, other: "_Number") -> "_Number":
        exact = self.exact and other.exact
        if not self.im and not other.im:
            return _Number(self.re * other.re, exact=exact)
        re = _sum(self.re * other.re, -self.im * other.im, exact)
        return _Number(re, _sum(self.re * other.im, self.im * other.re, exact), exact)

    def __truediv__(self, other: "_Number") -> "_Number":
        if not other.im:
            return self * _Number(1 / other.re, exact=other.exact)
        norm = other.re**2 + other.im**2
        return self * _Number(other.re / norm, -other.im / norm, other.exact)


_ONE, _I = _Number(Fraction(1)), _Number(Fraction(0), Fraction(1))
_PI = _Number(Fraction("3.14159265358979323846264338327950288419716939937510582097494"), exact=False)
_E = _Number(Fraction(_DIGITS.exp(1)), exact=False)


def _sum(a: Fraction, b: Fraction, exact: bool) -> Fraction:
    """a + b, where approximations that cancel give exactly 0."""
    if not a or not b:
        return a or b
    total = a + b
    return total if exact or abs(total) > _NOISE * abs(a) else Fraction(0)


def _approximate(function: Callable[..., Decimal], *arguments: _Number) -> _Number:
    with localcontext(_DIGITS):
        result = function(*(Decimal(x.real().numerator) / x.re.denominator for x in arguments))
    return _Number(Fraction(result), exact=False)


def _sin(x: Decimal, quarter_turns: int = 0) -> Decimal:
    if abs(x) > 10**6:
        raise OverflowError("too few digits are left after reducing the angle")
    pi = Decimal(_PI.re.numerator) / _PI.re.denominator
    total = term = x = (x + quarter_turns * pi / 2).remainder_near(2 * pi)
    for n in range(2, 72, 2):
        term *= -x * x / (n * (n + 1))
        total += term
    return round(total, 52)  # so that sin(π) is 0


def _arctan(x: Decimal) -> Decimal:
    angle = Decimal(math.atan(x))
    for _ in range(2):  # each of Newton's steps triples the float's 16 digits
        sin, cos = _sin(angle), _sin(angle, 1)
        angle -= (sin - x * cos) / (cos + x * sin)
    return angle


_REAL_FUNCTIONS: dict[str, Callable[[Decimal], Decimal]] = {
    r"\sin": _sin,
    r"\cos": lambda x: _sin(x, 1),
    r"\tan": lambda x: _sin(x) / _sin(x, 1),
    r"\cot": lambda x: _sin(x, 1) / _sin(x),
    r"\sec": lambda x: 1 / _sin(x, 1),
    r"\csc": lambda x: 1 / _sin(x),
    r"\arcsin": lambda x: 2 * _arctan(x / (1 + (1 - x * x).sqrt())),
    r"\arccos": lambda x: 2 * _arctan(((1 - x) / (1 + x)).sqrt()),
    r"\arctan": _arctan,
    r"\ln": Decimal.ln,
    r"\log": Decimal.log10,
    r"\exp": Decimal.exp,
}


def _numeral(token: str) -> _Number:
    if repeating := _re(r"(\d*\.(\d*))\\[a-z]+\{?(\d+)\}?").fullmatch(token):
        head, places, period = repeating.groups()
        return _Number(Fraction(head + "0") + Fraction(int(period), 10 ** len(places) * (10 ** len(period) - 1)))
    if abs(int(token.lower().partition("e")[2] or 0)) > _MAX_BITS // 3:
        raise OverflowError("exponent too large")
    return _Number(Fraction(token))


def _count(x: _Number) -> int:
    if x.real().denominator != 1 or not 0 <= x.re <= _MAX_BITS // 4:
        raise ValueError("not a small natural number")
    return int(x.re)


@lru_cache(maxsize=1024)
def _sample(name: str, point: int) -> _Number:
    """A variable's value at one of the sample points."""
    draw = random.Random(f"{name} {point}")
    if name[0] in "xyzt" or name in _GREEK:  # one negative x tells |x| from x
        return _Number(Fraction(draw.randrange(1000, 9000), -1009 if (name, point) == ("x", 1) else 1009))
    # Other letters often count something, as in n! or ⌊n/3⌋: they are whole and meet every remainder modulo 6.
    return _Number(Fraction(6 * draw.randrange(1, 12) + (point + ord(name[0])) % 6))


# Parser


@dataclass(frozen=True, slots=True)
class _Group:
    """Values in order. `kind` is the two brackets of a tuple or interval, "matrix" (of rows), or ":" (ratio, time)."""

    kind: str
    items: tuple["_Value", ...]


_Value = _Number | _Group | str  # a string is a phrase, "∅", "∞" or "-∞"


@dataclass(frozen=True, slots=True)
class _Item:
    """One entry of an answer, which is an unordered list of them."""

    value: _Value
    name: str = ""  # what stands before "=", as `_name` gives it
    difference: _Number | None = None  # left side minus right side
    unit: str = ""  # a known unit, "%" or a number base: optional, but never another one


_UNIT_NAMES = """% | am | pm | cent cents | dollar dollars | mm | cm centimeter centimeters | m meter meters
    | km kilometer kilometers | in inch inches | ft foot feet | yd yard yards | mi mile miles | g gram grams
    | kg kilogram kilograms | s second seconds | min minute minutes | h hr hour hours | day days | ° | radians"""
_UNITS = {name: names.split()[0] for names in _UNIT_NAMES.split("|") for name in names.split()}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "万": 10**4, "亿": 10**8}
_NOT_UNIT = _re(
    r"^(?:squared|cubed|factorial|half|halves|thirds?|quarter|fourths?|fifths?|tenths?)\b"
    r"|\b(?:not|no|least|most|maybe|wrong|incorrect|hundred(?:th)?s?|thousand(?:th)?s?|[mbtr]+illions?)\b"
)
_CONSTANTS: dict[str, _Value] = {"π": _PI, "e": _E, "i": _I, "∞": "∞", "∅": "∅", "ℝ": _Group("()", ("-∞", "∞"))}
_NAME = _re(r"\( [^-+]* \)|(?:\\angle )?(?:[A-Z ]+|\\?\p{L}+)(?: _ (?:\S+|\{.*\}))?(?: \([^()]*\))?")
_FENCES = {"|": "|", r"\lfloor": r"\rfloor", r"\lceil": r"\rceil"}
_STARTERS = {"(", "[", "{", "π", r"\frac", r"\binom", r"\sqrt", "∛", r"\lfloor", r"\lceil", r"\begin"}


def _points(tokens: list[str]) -> int:
    return _POINTS if any(_is_variable(token) and token not in _CONSTANTS for token in tokens) else 1


def _readings(tokens: list[str], points: int) -> Iterator[list[_Item]]:
    """The answer's items at each sample point."""
    parser = _Parser()
    for parser.point in range(points):
        yield parser.items(tokens)


def _number(value: _Value) -> _Number:
    if not isinstance(value, _Number):
        raise ValueError("not a number")
    return value


def _strip_unit(tokens: list[str]) -> tuple[list[str], str]:
    """Split "15 cm^2", "25%" or "204_5" into the quantity and its unit, which is "" unless it is a known one."""
    if base := _re(r"(\d+) (?:_|\(? ?base) \(? ?(\d+)(?: \))?").fullmatch(_spelling(tokens)):
        return [base[1]], "base " + base[2]
    words = (i for i, token in enumerate(tokens) if isinstance(token, _Word) and token not in _SCALES)
    start = next(words, len(tokens))
    if start > 1 and tokens[start - 1] in ("%", "°", "(") and not _FUNCTIONS.intersection(tokens):
        start -= 1
    tail = _spelling(tokens[start:])
    if start == 0 or _NOT_UNIT.search(tail) or not _re(r"(?: ?(?:\p{L}++|[%°/.'()]|\^ [23]\b))*+").fullmatch(tail):
        return tokens, ""
    if any(_is_variable(token) or token == "π" for token in tokens[start:]):
        return tokens, ""
    return tokens[:start], next((_UNITS[token] for token in tokens[start:] if token in _UNITS), "")


def _name(left: list[str]) -> str:
    """The name that a left side gives the answer, such as x or a_n: "" for a label in words, "=" for a formula."""
    if not left or isinstance(left[0], _Word):
        return ""
    text = _spelling(left)
    return _re(r"(?<=.) \( \D* \)$").sub("", text) if _NAME.fullmatch(text) else "="  # M(n) is M


class _Parser:
    """Evaluates tokens while reading them. Raises one of `_UNREADABLE` on all that it does not understand."""

    def __init__(self) -> None:
        self.point = 0
        self.work = 0
        self.depth = 0
        self.tokens: list[str] = []  # still to read, the next one last
        self.angles = 0  # functions now open; only inside one does a degree sign change the value

    def items(self, tokens: list[str]) -> list[_Item]:
        """Lists, sets and unions all become one flat list, with each ± written out."""
        items = []
        for part in filter(None, _split(tokens, ",")[0]):
            self.spend(len(part) // 4 + 4)
            last = _split(part, "=")[0][-1]
            if last[:1] in (["{"], [r"\{"]) and _split(last, ("}", r"\}"))[0] == [last[:-1], []]:
                self.spend(_MAX_WORK // 100)  # which bounds the nesting
                items += self.items(last[1:-1] or ["∅"])
                continue
            for signs in itertools.product("+-", repeat=part.count("±")):
                self.spend(len(part) // 4)
                items.append(self.item(_with_signs(part, signs)))
        if not 0 < len(items) <= _MAX_ITEMS:
            raise ValueError("no items, or too many")
        return items

    def item(self, tokens: list[str]) -> _Item:
        sides, relations = _split(tokens, ("=", "≈", "<", "≤", ">", "≥"))
        if set(relations) - {"=", "≈"}:
            return _Item(self.interval(sides, relations))
        if relations[-1:] == ["≈"] and (len(sides) > 2 or any(_is_numeral(t) or t == "π" for t in sides[0])):
            sides.pop()  # in "1/3 ≈ 0.33" the answer is 1/3
        quantity, unit = _strip_unit(sides[-1])
        item = _Item(self.whole(quantity), unit=unit)
        if len(sides) == 1:
            return item
        try:
            difference = _number(self.whole(sides[0])) - _number(item.value)
        except _UNREADABLE:  # the left side may be any label, such as "∠ABC"
            difference = None
        return replace(item, name=_name(sides[0]), difference=difference)

    def interval(self, sides: list[list[str]], relations: list[str]) -> _Group:
        if set(relations) <= {">", "≥"}:
            sides, relations = sides[::-1], [{">": "<", "≥": "≤"}[r] for r in reversed(relations)]
        unknown = [len(side) == 1 and _is_variable(side[0]) for side in sides]
        if unknown == [True, False]:
            sides, relations = [["-", "∞"], *sides], ["<", *relations]
        elif unknown == [False, True]:
            sides, relations = [*sides, ["∞"]], [*relations, "<"]
        elif unknown != [False, True, False]:
            raise ValueError("not an interval")
        if not set(relations) <= {"<", "≤"}:
            raise ValueError("not an interval")
        kind = ("(" if relations[0] == "<" else "[") + (")" if relations[1] == "<" else "]")
        return _Group(kind, (self.whole(sides[0]), self.whole(sides[2])))

    def whole(self, tokens: list[str]) -> _Value:
        self.spend(1)
        if 0 < len(tokens) <= 3 and all(isinstance(token, _Word) for token in tokens):
            return " ".join(tokens)
        self.tokens, self.depth, self.angles = tokens[::-1], 0, 0
        parts = self.separated(":")
        if self.tokens:
            raise ValueError("tokens left over")
        return parts[0] if len(parts) == 1 else _Group(":", parts)

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > _MAX_WORK:
            raise OverflowError("too much work")

    def paid(self, x: _Number) -> _Number:
        """Charge for the operation that gave x: reducing a fraction takes time quadratic in its length."""
        bits = x.bits()
        self.spend((1 + bits // 200 + (bits // 700) ** 2) * (4 if x.im else 1))
        return x

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def take(self, *wanted: str) -> str:
        return self.tokens.pop() if self.peek() in wanted else ""

    def expect(self, *wanted: str) -> str:
        if not (token := self.take(*wanted)):
            raise ValueError(f"expected one of {wanted}")
        return token

    def separated(self, separator: str) -> tuple[_Value, ...]:
        values = [self.sum()]
        while self.take(separator):
            values.append(self.sum())
        return tuple(values)

    def sum(self) -> _Value:
        value = self.product()
        while self.peek() in ("+", "-"):
            left, right = _number(value), _number(self.product())
            total = self.paid(left + right)
            if not total.exact and left and right and (_equal(total, left) or _equal(total, right)):
                raise ValueError("a term is lost in the rounding of the other")
            value = total
        return value

    def product(self) -> _Value:
        value = self.signed()
        while True:
            if self.take("/"):
                value = self.paid(_number(value) / _number(self.signed()))
            elif self.take("*") or self.peek() in _FUNCTIONS or self.at_factor():
                value = self.scaled(_number(value), self.signed())
            elif self.peek() in _SCALES:
                value = self.scaled(_Number(Fraction(_SCALES[self.tokens.pop()])), value)
            else:
                return value

    def at_factor(self) -> bool:
        """Whether a product goes on without a sign. A numeral never does: "2 3" is not 6."""
        return self.peek() in _STARTERS or _is_variable(self.peek())

    def scaled(self, factor: _Number, value: _Value) -> _Value:
        if isinstance(value, _Group) and value.kind in ("()", "matrix"):
            return _Group(value.kind, tuple(self.scaled(factor, item) for item in value.items))
        return self.paid(factor * _number(value))

    def signed(self) -> _Value:
        negative = self.take("+", "-") == "-"
        value = self.mixed_number() or self.postfix()
        if not negative:
            return value
        return "-∞" if value == "∞" else self.scaled(-_ONE, value)

    def mixed_number(self) -> _Number | None:
        if not self.peek().isdecimal() or not {r"\frac", "/"}.intersection(self.tokens[-3:]):
            return None
        ahead = " ".join(self.tokens[:-9:-1])
        match = _re(r"(\d+) (?|\\frac (?:\{ )?(\d+)(?: \})? (?|\{ (\d+) \}|(\d+))|(\d+) / (\d+))(?!\S)").match(ahead)
        if not match or int(match[2]) >= int(match[3]):
            return None
        del self.tokens[-len(match[0].split()) :]
        return _Number(int(match[1]) + Fraction(int(match[2]), int(match[3])))

    def postfix(self) -> _Value:
        value = self.atom()
        if self.take("!"):
            value = self.paid(_Number(Fraction(math.factorial(_count(_number(value))))))
        if self.take("^"):
            negative = self.take("-")
            exponent = _number(self.atom())
            value = self.power(_number(value), -exponent if negative else exponent)
        if self.take("°") and self.angles:
            value = _number(value) * _PI / _Number(Fraction(180))
        return value

    def power(self, base: _Number, exponent: _Number) -> _Number:
        if exponent.im:  # Euler's formula
            angle = _Number(exponent.im) * self.call(Decimal.ln, base)
            turn = self.call(_REAL_FUNCTIONS[r"\cos"], angle) + _I * self.call(_sin, angle)
            return self.power(base, _Number(exponent.re)) * turn
        p, q = exponent.re.as_integer_ratio()
        if q == 1 and (base.exact or base.im):
            if p.bit_length() > 64:
                raise OverflowError("exponent too large")
            result = _ONE
            for bit in f"{abs(p):b}":  # a number that outgrows the limit stops this at once
                result = self.paid(result * result * base if bit == "1" else result * result)
            return result if p >= 0 else _ONE / result
        if base.real() < 0 and (q == 2 or q % 2):  # the square root is imaginary, odd roots are real
            return self.power(_I if q == 2 else -_ONE, _Number(Fraction(p % 4))) * self.power(-base, exponent)
        return self.call(Decimal.sqrt, base) if (p, q) == (1, 2) else self.call(pow, base, exponent)

    def call(self, function: Callable[..., Decimal], *arguments: _Number) -> _Number:
        self.spend(4 if function is Decimal.sqrt else 20)
        return self.paid(_approximate(function, *arguments))

    def atom(self) -> _Value:
        self.spend(1)
        self.depth += 1
        if not self.tokens or self.depth > _MAX_DEPTH:
            raise ValueError("cut short or nested too deeply")
        value = self.begun_by(self.tokens.pop())
        self.depth -= 1
        return value

    def begun_by(self, token: str) -> _Value:
        if _is_numeral(token):
            return self.paid(_numeral(token))
        if token in _CONSTANTS and self.peek() != "_":
            return _CONSTANTS[token]
        if _is_variable(token):
            return _sample(token + (repr(self.atom()) if self.take("_") else ""), self.point)
        if token in ("(", "[", "{"):
            items = self.separated(",")
            kind = token + (self.expect("}") if token == "{" else self.expect(")", "]"))
            if len(items) == 1 and kind in ("()", "[]", "{}"):
                return items[0]
            return _Group("()" if kind == "[]" and len(items) > 2 else kind, items)
        if token == r"\frac":
            return self.paid(_number(self.atom()) / _number(self.atom()))
        if token == r"\binom":
            self.spend(20)
            return self.paid(_Number(Fraction(math.comb(_count(_number(self.atom())), _count(_number(self.atom()))))))
        if token in (r"\sqrt", "∛"):
            index = _number(self.atom()) if self.peek() == "[" else _Number(Fraction(3 if token == "∛" else 2))
            return self.power(_number(self.atom()), _ONE / index)
        if token in _FENCES:
            x = _number(self.sum())
            self.expect(_FENCES[token])
            if token == "|":
                return _Number(abs(x.real()), exact=x.exact)
            nearest = _Number(Fraction(round(x.real())))
            rounding = math.floor if token == r"\lfloor" else math.ceil
            return nearest if _equal(x, nearest) else _Number(Fraction(rounding(x.re)))
        if token in _FUNCTIONS:
            return self.function(token)
        if token == r"\begin":
            return self.matrix()
        raise ValueError(f"unknown token {token}")

    def function(self, name: str) -> _Number:
        base = _number(self.atom()) if name == r"\log" and self.take("_") else None
        exponent = _number(self.atom()) if self.take("^") else _ONE
        if exponent == -_ONE and name in (r"\sin", r"\cos", r"\tan"):
            name, exponent = r"\arc" + name[1:], _ONE
        self.angles += 1
        if self.peek() == "(":
            argument = _number(self.atom())
        else:  # \sin 2x is sin(2x)
            argument = _number(self.postfix())
            while self.at_factor() and self.peek() != "(":
                argument = self.paid(argument * _number(self.postfix()))
        self.angles -= 1
        value = self.call(_REAL_FUNCTIONS[name], argument)
        if base is not None:
            value /= self.call(Decimal.log10, base)
        return value if exponent == _ONE else self.power(value, exponent)

    def matrix(self) -> _Value:
        rows = [self.separated("&")]
        while self.take("\\\\") and self.peek() != r"\end":
            rows.append(self.separated("&"))
        self.expect(r"\end")
        if len(rows) == 1 or all(len(row) == 1 for row in rows):  # a vector is as good as a tuple
            return _Group("()", tuple(entry for row in rows for entry in row))
        return _Group("matrix", tuple(_Group("()", row) for row in rows))


def _with_signs(tokens: list[str], signs: Sequence[str]) -> list[str]:
    """Put the signs in place of each ±, and the opposite of the first in place of ∓."""
    if not signs:
        return tokens
    remaining, opposite = iter(signs), "-" if signs[0] == "+" else "+"
    return [next(remaining) if token == "±" else opposite if token == "∓" else token for token in tokens]


# Comparison


def _equal(a: _Value, b: _Value) -> bool:
    if isinstance(a, _Number) and isinstance(b, _Number):
        if a.exact and b.exact:
            return a == b
        return _close(a.re, b.re) and _close(a.im, b.im)
    if isinstance(a, _Group) and isinstance(b, _Group):
        return a.kind == b.kind and len(a.items) == len(b.items) and all(map(_equal, a.items, b.items))
    return a == b


def _close(a: Fraction, b: Fraction) -> bool:
    """Compares cross products, which is far quicker than reducing the difference."""
    x, y = a.numerator * b.denominator, b.numerator * a.denominator
    return abs(x - y) * _NOISE.denominator <= abs(x)


def _same_item(answer: _Item, gold: _Item) -> bool:
    if answer.unit and gold.unit and answer.unit != gold.unit:
        return False
    if answer.unit == "%" != gold.unit and isinstance(gold.value, _Number) and 0 < gold.value.re < 1:
        return _same_fraction(answer, gold)  # a bare 0.35 is 35%, not 0.35%
    if gold.name == "=" or gold.name and answer.name not in ("", gold.name):
        # Equations are the same if terms were only moved. A multiple is not: problems ask for one normal form.
        if answer.difference is None or gold.difference is None:
            return False
        turned = bool(answer.value or gold.value) and _equal(answer.difference, -gold.difference)
        return turned or _equal(answer.difference, gold.difference)
    return _equal(answer.value, gold.value) or _same_fraction(answer, gold) or _same_fraction(gold, answer)


def _same_fraction(item: _Item, other: _Item) -> bool:
    """25% and 1:4 are also 1/4. Whole numbers are left out, or 500% would pass for both 500 and 5."""
    value, fraction = item.value, other.value
    if other.unit or not isinstance(fraction, _Number) or fraction.re.denominator == 1:
        return False
    if item.unit == "%":
        return _equal(value, fraction * _Number(Fraction(100)))
    if isinstance(value, _Group) and value.kind == ":" and len(value.items) == 2 and value.items[1]:
        return _equal(value.items[0], fraction * _number(value.items[1]))
    return False


def _same_list(answer: list[_Item], gold: list[_Item]) -> bool:
    if len(answer) != len(gold):
        named, single = (answer, gold) if len(gold) == 1 else (gold, answer)
        if len(single) > 1 or len({item.name for item in named} - {""}) != len(named):
            return False
        ordered = sorted(named, key=lambda item: item.name)  # "y = 2, x = 3" is (3, 2)
        return _equal(_Group("()", tuple(item.value for item in ordered)), single[0].value)
    unmatched = list(answer)
    for item in gold:
        match = next((i for i, candidate in enumerate(unmatched) if _same_item(candidate, item)), None)
        if match is None:
            return False
        del unmatched[match]
    return True


def _is_written_integer(answer: str) -> bool:
    """Whether the answer ends in an integer that is written out, rather than in a calculation."""
    last = _split(_tokenize(answer[-_MAX_CHARS:]), ("=", "≈"))[0][-1]
    quantity = [token for token in _strip_unit(last)[0] if token not in _OPENERS | _CLOSERS and token not in _SCALES]
    return bool(_re(r"(?:[-+] )?\d+(?:\.0*)?").fullmatch(" ".join(quantity)))
