# ruff: noqa: SIM905
"""The math verifier: find a response's final answer and compare it with the gold by value.

An answer is split into tokens, and a recursive parser evaluates them as it reads. Rationals stay exact, irrationals
carry 60 digits, and variables are replaced by fixed sample values. Whatever cannot be read is accepted only if it is
spelled like the gold, since training exploits a false accept. Limits bound all work, so no timeout is needed.

The file can be copied alone. After the functions to call come its parts: extraction, tokens, numbers, formulas, units
and names, equations and lists, comparison, the question, and the keys for grouping.
"""

import itertools
import math
import random
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal, DivisionByZero, InvalidOperation, Overflow, Underflow, localcontext
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

import regex


def is_correct(response: str, gold: str, strict: bool = True, question: str = "") -> bool:
    """Whether the final answer of `response` is `gold`. With `strict=False` the answer need not be marked.

    Given the `question`, a copy of its formula is wrong, and so is a list in another order than it asks for.
    """
    if len(question) > 2 * _MAX_QUESTION:
        question = question[:_MAX_QUESTION] + "\n" + question[-_MAX_QUESTION:]
    if gold.lstrip("$").startswith(("[", "(")):  # beside such a gold, a JSON array of numbers keeps its brackets
        response = _re(r"""(?i)(answer["'] ?: ?)(\[[-\d.,\s]*+\])""").sub(r'\1"\2"', response)
    if ";" in gold and "," not in gold and _last_word_on_order(question) == "any":  # then these are no blanks
        gold = _re(r"(?<!\\);").sub(", ", gold)
    answer = extract_answer(response, strict)
    if answer is None or not same_answer(answer, gold):
        return False
    if question and answer.strip() != gold.strip() and not _does_what_is_asked(answer, gold, question):
        return False
    # "7 * 8" has the value 56, but a model that repeats the question has not answered it.
    return strict or not _is_written_integer(gold) or _is_written_integer(answer)


def extract_answer(response: str, strict: bool = True) -> str | None:
    """The last box, else what follows the last answer marker, else (unless strict) the closing number or formula."""
    thought, text = "", response
    if end := _REASONING_END.search(response):
        thought, text = response[: end.start()], response[end.end() :]
    if _REASONING_START.search(text):
        return None
    text = _json_as_tags(text)
    if box := _LAST_BOX.search(text):
        return _boxed_answer(text, box)
    if (answer := _marked_answer(text)) is not None:
        return answer or None
    if not strict and (answer := _closing_answer(text)):
        return answer
    # A box in the finished reasoning stands only if the reply after it offers no number of its own.
    box = _LAST_BOX.search(thought)
    if box and not _re(r"\d").search(text):
        return _boxed_answer(thought, box)
    return None


def same_answer(answer: str, gold: str) -> bool:
    """Whether two extracted answers have the same value, or failing that the same spelling."""
    if max(len(answer), len(gold)) > _MAX_CHARS:
        return bool(gold.strip()) and answer.strip() == gold.strip()
    if answer.isdecimal() and gold.isdecimal():  # the commonest case needs no parser
        return int(answer) == int(gold)
    ours, theirs = _tokenize_both(answer, gold)
    if not ours or not theirs:
        return False

    # 1. Some answers are not formulas: words, hexadecimal digits, ranges, letters and options.
    is_word = any(len(tokens) == 1 and isinstance(tokens[0], _Word) and len(tokens[0]) > 1 for tokens in (ours, theirs))
    if (is_word or _HEX_OR_RANGE.fullmatch("".join(theirs).lower())) and _bare(ours) == _bare(theirs):
        return True
    if _letters(gold) and _letters(answer):
        return _letters(answer) == _letters(gold)
    our_choice, their_choice = _choice(ours), _choice(theirs)
    if our_choice and their_choice:
        our_letter, ours = our_choice
        their_letter, theirs = their_choice
        if our_letter != their_letter:
            return False
        if not ours or not theirs:  # the options' texts are compared only if both sides give one
            return True

    # 2. The rest agree by spelling or by value. A gold with many decimals may be a fraction that was rounded.
    if _spelling(ours) == _spelling(theirs) or _agree(ours, theirs):
        return True
    unrounded = [_unrounded(token) for token in theirs]
    return unrounded != theirs and _agree(ours, unrounded)


def is_readable(gold: str) -> bool:
    """Whether `gold` can be read as a value. If not, only an answer spelled like it is ever accepted."""
    if len(gold) > _MAX_CHARS:
        return False
    tokens = _tokenize(gold)
    return gold.isdecimal() or bool(_choice(tokens)) or _agree(tokens, tokens)


def group_answers(answers: list[str]) -> list[list[int]]:
    """The indices of the answers, in groups of one value. Each joins the first group whose first answer is the same."""
    groups: defaultdict[int, list[int]] = defaultdict(list)  # by their first index
    group_of: dict[str, int] = {}
    buckets: defaultdict[Hashable, list[int]] = defaultdict(list)  # the groups that have each key
    variables: dict[str, int] = {}
    for index, answer in enumerate(answers):
        if answer not in group_of:
            keys = _keys(answer, variables)
            candidates = sorted({first for key in keys for first in buckets[key][:_MAX_BUCKET]})
            group_of[answer] = next((first for first in candidates if same_answer(answer, answers[first])), index)
            if group_of[answer] == index:
                for key in keys:
                    buckets[key].append(index)
        groups[group_of[answer]].append(index)
    return list(groups.values())


# Extraction

_MAX_BOX = 10_000  # characters searched for the brace that closes a box
_MAX_PROSE = 1_000  # characters searched after a marker, or for a closing formula
_MAX_CHARS = 600  # of an answer that is parsed
_re = cache(regex.compile)  # regex's own cache takes longer than most matches here

# A value may stand beside any noun, as in "5 apples". Nouns cannot be listed, so these are the words that it may not
# stand beside: those that deny or hedge it, and those that make another number of it.
_NEGATION = r"""(?ix: n['’]t\b | \b(?: not|no|never|neither|nor|cannot(?![ ]be[ ]determined)|wrong\w*|incorrect\w*|false
    |untrue|invalid|impossible|unlikely|fail\w*|mistake\w*|reject\w*|nobody|nothing
    |none(?![ ]of[ ]the(?:se|[ ]above)\W*$)|doubt|maybe|perhaps|possibly )\b )"""
_DOUBT = rf"""(?ix: {_NEGATION} | \b(?: either|exclud\w+|eliminated|ruled|except|but|unless|if|suppose|assum\w+|guess
    |extraneous|bound|than|at[ ](?:least|most)|otherwise|else|alternatively|for[ ]all|twice
    |(?:double|triple|half)[ ]the|(?:half|square|cube)[ ]of )\b )"""
_VERB = r"(?:was|were|[cw]ould|should|must|can|does|has|seems|looks) "  # begins a remark, as in "B was my first guess"
_ARITHMETIC = r"""(?ix: \b(?: half|halve[sd]|quarter|quarters[ ]of|thrice|(?:doubl|tripl|quadrupl)ed?|factorial|power
    |root|reciprocal|inverse|inverted|reversed|negated|opposite|itself|mod(?:ulo)?|repeating|recurring|score|gross|grand
    |times[ ](?!an?\b|per|each|in\b)\w+|(?:two|three|four|five|sixe|seven|eight|nine|ten|dozen)s
    |eleven|twelve|(?:twen|thir|fou?r|fif|six|seven|eigh|nine)(?:teen|ty)|(?:hundred|thousand|lakh|crore)s?|[bm]n
    |\w+illi?on\w*|mili[ao]\w+|milliard\w*|mil(?:le|a)?|tausend|hundert|cien(?:tos)?|cento|[cq]uadra[dt]o?
    |(?:third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+(?:teen|tie|dred|sand|llion))th)(?:s|$|[ ]of) )\b )"""
# In Chinese and other scripts without case it is the other way round: a word is in doubt unless it is made of these.
_CHINESE_UNIT = """(?x: (?:平方|立方|每)? (?: 小时|分钟|星期|[厘分毫千]?米|[千毫]?克|毫?升|公[里斤顷]|美?元|单位
    | 学生|苹果|方法 | [个只本条张件辆棵支块名位人种次组对项道页份台头颗根间层场箱袋瓶盒把双朵片枚匹艘架户轮步节段题]
    | [册包杯桶排行列级号倍岁角度年月周天日分秒吨斤亩书球円개명원] ) )"""
_UNKNOWN_WORD = rf"(?<!\p{{Lo}})(?!{_CHINESE_UNIT}++(?!\p{{Lo}}))\p{{Lo}}"

# The tags of most models, of Mistral, of Gemma 4 and of gpt-oss, where all but the final channel is reasoning.
# "assistantfinal" is what decoding without special tokens leaves. With (?r), search and match start from the end.
_REASONING_START = _re(r"<think>|\[THINK\]|<\|channel>|<\|(?:channel|start)\|>")
_REASONING_END = _re(
    r"(?r)</think>|\[/THINK\]|<channel\|>|<\|channel\|>final\b(?: .{0,20})?<\|message\|>|assistantfinal"
)
_LAST_BOX = _re(r"(?r)\\(?:boxed|fbox)(?![a-zA-Z])")
_BOX_CONTENT = _re(  # balanced braces, or a bare number, since TeX also allows "\boxed 5"
    r"\{(?P<content>(?P<inner>(?:\\[\\{}]|[^{}]|\{(?&inner)\})*+))\}|(?P<content>-?\d+(?:\.\d+)?)(?=\.?(?:\$|\s*$))"
)
_MARKER = _re(
    r"""(?irx) <answer> | \banswer (?: \*{0,2}[ ]?[:：] | \}[ ]?[:=] | [ ](?:is|should[ ]be|must[ ]be)\b:? )
    | 答案[是为:：] | (?:答案[】\]]|answer】)[:：]? | final[ ]answer\*{0,2}\n
    | \#{4} (?=[ ]{0,4}[-$\\(.\d]) (?![ ]{0,4}\d{1,2}[.)][ ]\S)  # not a numbered heading"""
)
_JSON_STRING = r"""(?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')"""
_JSON_KEY = _re(r"""(?ir)[{,]\s{0,40}["'](?:final[ _]?)?answer["'] ?:""")
_JSON_REST = _re(  # the key's value, if that is a literal and no code, and all up to the brace that closes its object
    rf"""(?x) \s* (?P<value> {_JSON_STRING} | [-+.\d][-+./\deE]*+ | (?i:true|false|null|none)
    | \[ (?:[\s,]|(?&value))*+ \] ) (?=\s*[,}}]) (?P<rest> (?:{_JSON_STRING}|[^{{}}"']|\{{(?&rest))*+ \}} )"""
)
_MARKUP = _re(r"<\|?[\w ]{1,30}\|>|</?(?:answer|s)>|<<[^<>\n]{1,80}>>")  # special tokens, tags and GSM8K's calculator
# Two stars between operands are Python's power, unless they are the last on a line where Markdown's bold is open.
_BASE_END = r"[a-zA-Z\d\p{Greek})\]}|!]"
_EXPONENT_START = r"[-+]?\.?[a-zA-Z\d\p{Greek}({\\]"
_BOLD_WAS_OPEN = r"(?<=(?<!\S)\*\*[^\s*][^*\n]*\*\*)"
_LAST_ON_LINE = r"(?![^\n]*\*\*)"
_TIGHT_POWER = rf"(?<={_BASE_END})\*\*(?={_EXPONENT_START})(?!{_BOLD_WAS_OPEN}{_LAST_ON_LINE})"  # 3**n
_SPACED_POWER = rf"(?<={_BASE_END} )\*\*(?= {_EXPONENT_START})"  # 3 ** n
_STARS = _re(rf"(?P<power>{_TIGHT_POWER}|{_SPACED_POWER})|\*\*")
# A formula between dollars, \( \) or \[ \].
_MATH = r"\$\$(?:[^$\n]|\n(?!\n))++\$\$|(?<!\\)\$(?:\\\$|[^$\n])++\$(?!\d)|\\\([^\n]{1,300}?\\\)|\\\[(?s:.{1,400}?)\\\]"
# The text up to the end of a sentence or the start of a reason. A full stop inside a formula ends nothing.
_STATEMENT = _re(rf"(?:(?<!\.\$)(?:{_MATH}|(?!(?:(?<!\.)\.|\?)(?:\s|$)|,? (?:because|since|which)\b)[^\n。【]))++")
# The pieces of a formula in plain prose. "a", "A" and "I" are more often words than variables.
_TERM = r"""\d++(?:[.,:]\d++)*+ | \.\d++ | \\[a-zA-Z]++ | \\?[$%{}()\[\]] | [-+−*/×÷·^_=≈≠<>≤≥±√π∞°²³] | !=
    | (?<=[\d,][ ]?)(?:\.{3}|…)
    | (?<![\p{L}'’])(?:[b-zB-HJ-Z]|a(?![ ]\w)|sqrt|pi)(?![\p{L}'’])
    | (?<=\d[ ])(?:times|plus|minus|(?:multiplied|divided)[ ]by)(?=[ ][-\d(]) | \b(?:negative|minus)(?=[ ]\d)
    | (?<=\d[ ])(?:hundred|thousand|million|billion|squared|cubed)\b | (?<=\d)!(?=[ ]?[-+*/=])"""
_FORMULA = _re(rf"(?:{_MATH}|(?x:{_TERM}))(?: ?(?:{_MATH}|(?x:{_TERM})))*+")
# An ending that shows that the text was truncated: an operator, a bracket, a list's number or half a command.
_BROKEN_OFF = _re(r"(?r)[,:=+\-*/^_({\\]|\n\d+\.|\\(?!pi|infty|circ)[a-z]+")
_DENIAL = _re(  # the words before a value that is not the answer, as in "it must be below 8"
    rf"(?ir)(?:{_DOUBT}|{_ARITHMETIC}|\b(?:below|above|under|over|beyond|after|before|almost|nearly|close|far|multiple"
    r"|divisible|factor))(?: be| equal| to| of| by| from)* +"
)
_CLAUSE_END = _re(r"[,;:.!?]\s|\n|\b(?:and|but|so|because|since|when|while|if)\b")
_RETRACTION = _re(rf",?(?: \w+){{0,2}} (?:(?:is|was|would|can|does) ?(?:be )?{_NEGATION}|cannot be)")  # after a value
_PREAMBLE = _re(  # harmless words between a marker and its value
    r"^(?:, )?(?:(?:indeed|therefore|thus|then|just|still|also|about|(?!near|unlike|hard|possib)[a-z]+ly|equal to"
    r"|given by|as follows:|a total of|the (?:number|value|integer|fraction|point|pair|interval|set)"
    r"|(?i:so|hence|thus|therefore)(?=,)),? )+"
)
_LISTED = _re(  # all that may stand between the boxes of one list
    r"""(?x) (?: \\(?:text[a-z]*|q?quad)\b | \\[][()\\ ,;] | \n\d[.)] | [\s$*&{}] | \w+(?=[ }]+(?:and|or)\b)
    | (?P<joint>[-•,;]|\b(?:and|or|as[ ]well[ ]as)\b) | (?:it|could|might|be|is|also|maybe|perhaps|possibly)\b
    | (?<=and[ ]|or[ ]|,[ ])the[ ](?!answer|final|result|sum|total|product|correct)\w+(?:[ ]root|[ ]value)? )*+"""
)
_NAMED = _re(r"(?r)(?<=[$(\[,\n]\s*|[a-z]{2} |^)[a-zA-Z](?:_\{?\w+\}?)? *= *\n?")  # the "x =" before a box
_ASSERTION = _re(r"(?ir)(?:\b(?<!there )(?:is|are|be|equals|get|so)(?: indeed| equal to| exactly)?|:)\s*")
_PREMISE = _re(  # what leads up to a result: all before a "so", and an opening such as "After 3 days,"
    r"""(?isx) (?: .* [,;.][ ] (?:and[ ])? (?:so|thus|hence|therefore) \b,? )? \s*
    (?: (?:after|before|in|on|at|with|for|from|by|of|out|if|when|since|as|given|\w+ing)[ ] [^\n]*? ,[ ] )?"""
)
_ASIDE = _re(  # the start of a value that only describes something, as in "trays that are 7 inches wide" or "for n = 7"
    r"(?<=\pL (?:that|which|who|whose \w+) (?:is|are) )|(?<=\w (?:for|with|at|if|when|where) )[$\\( ]*\pL ?="
)
_QUALIFIER = _re(r"\b(?:(?:who|that|which) .*|(?:of|with|for|in) (?:(?! is ).)*) (?:is|are|equals) ")  # of a subject


def box_content(text: str, start: int) -> str | None:
    """What the box holds whose command ends at `start`, or None if it is empty or unclosed."""
    box = _BOX_CONTENT.match(text[start : start + _MAX_BOX].lstrip())
    return (box["content"].strip() or None) if box else None


def _boxed_answer(text: str, box: regex.Match) -> str | None:
    """The last box, with those that are listed with it: they are one answer, or else a hedge."""
    last = box_content(text, box.end())
    before = text[: box.start()][-_MAX_PROSE:]
    if not last or _re(r"(?r)(?:\bnot|n['’]t|不是|不等于)(?: be)?[ $\\(]*").match(before):
        return None

    # Walk backwards from box to box, for as long as only the words of a list stand between them.
    entries = [last]
    joints = [""]  # what follows each entry
    while True:
        if name := _NAMED.match(before):
            entries[0] = name[0] + entries[0]
            before = before[: name.start()]
        earlier = _LAST_BOX.search(before)
        if not earlier or not (content := box_content(before, earlier.end())):
            break
        gap = _LISTED.fullmatch(before, before.index(content, earlier.end()) + len(content))
        if not gap:
            break
        if "\n\n" in gap[0] and not gap["joint"] and "=" not in entries[0]:  # a new paragraph starts afresh
            break
        entries.insert(0, content)
        joints.insert(0, f" {gap['joint']} " if gap["joint"] in ("and", "or", ";") else ", ")
        before = before[: earlier.start()]

    only_repeated = len(set(entries)) == 1 or (len(entries) == 2 and same_answer(entries[0], entries[1]))
    if only_repeated:
        return last
    return "".join(entry + joint for entry, joint in zip(entries, joints, strict=True))


def _without_markup(text: str) -> str:
    return _STARS.sub(lambda stars: stars["power"] or "", _MARKUP.sub("", text))


def _json_as_tags(text: str) -> str:
    """The text from the last JSON object that has an "answer", with only that field left of it, in answer tags."""
    key = _JSON_KEY.search(text)
    found = key and _JSON_REST.match(text, key.end(), key.end() + _MAX_BOX)
    if not found:
        return text
    earlier = _JSON_KEY.search(text, endpos=key.start())
    if earlier and _re(r"""\}[\s,]*+(?:or\s*+)?\{\s*+["']""").search(text, earlier.end(), key.end()):
        return ""  # several such objects side by side are a hedge

    # An array is a list of its entries. A JSON parser would read the \f of a \frac that is not escaped as a form feed.
    value = _re(r"(?s)^\[(.*)\]$").sub(lambda array: " ".join(array[1].split()), found["value"])
    value = _re(_JSON_STRING).sub(lambda string: string[0][1:-1], value)
    escape = _re(r"""\\u([0-9a-fA-F]{4})|\\([\\/"])|\\[nrt](?![a-z])""")
    value = escape.sub(lambda m: chr(int(m[1], 16)) if m[1] else m[2] or " ", value)
    return f"<answer>{value}</answer>{text[found.end() :]}"


def _marked_answer(text: str) -> str | None:
    """The sentence after the last marker, such as "Answer:". It is empty if it leaves the answer in doubt."""
    marker = _MARKER.search(text)
    if not marker:
        return None
    rest = text[marker.end() : marker.end() + _MAX_PROSE].partition("</answer>")[0]
    rest = _without_markup(rest.removeprefix("**"))  # the stars of **Answer:**
    rest = _re(r"^((?:\\.|[^{}\n]|\{(?1)\})*+)\}").sub(r"\1", rest)  # the closing brace of \text{Answer: }
    statement = _STATEMENT.match(rest, len(rest) - len(rest.lstrip()))
    if not statement or statement.end() > _MAX_CHARS or rest.startswith("?", statement.end()):
        return None
    answer = _PREAMBLE.sub("", statement[0].strip())
    answer = answer.removesuffix("!")  # an exclamation is likelier than a factorial
    if _re(r"(?:correct|right|consistent|reasonable)\b").match(answer):  # "the answer is correct" gives no answer
        return None

    # A whole sentence may follow the marker, and state a value. But "the answer is half of 8" does not state 8.
    if marker[0].endswith(("is", "be")):
        starts_sentence = _re(r"(?:that|s?he|it|they|we|there|[A-Z][a-z]+) ").match(answer)
    else:
        starts_sentence = _re(r"\p{L}{2,} |\p{L}+['’]\p{L}+ |(?:[AI]|[A-Z][a-z]+,) [a-z]{2}").match(answer)
    if not starts_sentence:
        return answer or None
    prose = rest.strip() if marker[0].endswith(">") else answer  # all that the tags hold is offered as the answer
    if closing := _closing_answer(prose, marked=True):
        return closing
    if not _re(r"\d").search(answer):
        return answer
    # "All reals except 3" may be the gold's own words. But the parser would take what follows an "is" for the value.
    return "" if _re(r"\b(?:is|are|equals)\b|^[^=]*\d \pL[^=]*+=").search(prose) else prose


def _closing_answer(text: str, marked: bool = False) -> str | None:
    """The formula that the last sentence with a number in it states as its result.

    A `marked` text is all answer, so there the result must stand out from every other number in it.
    """
    shortened = len(text) > _MAX_PROSE
    text = _without_markup(text[-_MAX_PROSE:]).rstrip()
    if _BROKEN_OFF.match(text):
        return None
    spans = _formula_spans(text, last_sentence=not marked)
    if not spans:
        return None
    _, last_end = spans[-1]
    if _re(r"[^.!\n]*\?").match(text[last_end:]):  # a question states nothing
        return None
    if marked:
        premise = _PREMISE.match(text)
        spans = [(start, end) for start, end in spans if start >= premise.end()] or spans

    # Prefer "... is 56" and "... = 56", then "56 is the ...", to a number that merely comes last.
    stated = [
        (start, end)
        for start, end in spans
        if "=" in text[start:end] or _ASSERTION.match(text, endpos=start)
        if not _ASIDE.match(text, start)
    ]
    subjects = [(start, end) for start, end in spans if text.startswith(" is the ", end)]
    candidates = stated or subjects or spans
    start, end = candidates[-1]
    formula = text[start:end]

    must_stand_out = marked or _ASIDE.match(text, start)
    if _is_denied(text, start, end) or (must_stand_out and _has_rival(text, spans, candidates)):
        return None
    if shortened and start < 2:  # the formula may have begun before the part that was searched
        return None
    if _re(r"(?s)\$[a-zA-Z\\][^$]*$|\\[(\[](?!.*\\[)\]])").match(formula):  # its math mode is never closed
        return None
    return _re(r"^[-*] ").sub("", formula)  # a bullet is not a minus sign


def _is_denied(text: str, start: int, end: int) -> bool:
    """Whether the clause around the value from `start` to `end` denies or changes it."""
    clause = _CLAUSE_END.split(text[:start])[-1]
    clause = _QUALIFIER.sub("", clause)  # "the number of days with no rain is 8" denies nothing
    return bool(_re(_NEGATION).search(clause) or _DENIAL.match(text, endpos=start) or _RETRACTION.match(text, end))


def _has_rival(text: str, spans: list[tuple[int, int]], candidates: list[tuple[int, int]]) -> bool:
    """Whether another candidate, or another clause, gives a number that is no part of the last candidate."""
    chosen_start, chosen_end = candidates[-1]
    numerals = _re(r"\d+(?:[.,]\d+)*").findall
    for start, end in spans:
        in_other_clause = _CLAUSE_END.search(text[min(end, chosen_end) : max(start, chosen_start)])
        _, _, result = text[start:end].rpartition("=")
        is_new = not set(numerals(result)) <= set(numerals(text[chosen_start:chosen_end]))
        if is_new and (in_other_clause or (start, end) in candidates):
            return True
    return False


def _formula_spans(text: str, last_sentence: bool) -> list[tuple[int, int]]:
    """Where the formulas start and end: all of them, or those of the last sentence that has any."""
    spans: list[tuple[int, int]] = []
    for formula in _FORMULA.finditer(text):
        if not _re(r"\d|π|\\(?:pi|infty)|[=+].").search(formula[0]):
            continue
        start, end = formula.span()
        if spans:
            previous_start, previous_end = spans[-1]
            gap = text[previous_end:start]
            new_sentence = _re(r"[.!?]\s|\n").search(gap) or _re(r"\.\$*$").search(text[previous_start:previous_end])
            if _re(r"[,;]? ?(?:(?:and|or|to)(?: maybe| perhaps)? )?").fullmatch(gap):  # alternatives stay together
                spans.pop()
                start = previous_start
            elif new_sentence and last_sentence:
                spans.clear()
        spans.append((start, end))
    return spans


# Tokens


class _Word(str):
    """A token of prose, as opposed to a variable or a symbol."""


def _by_first_spelling(table: str) -> dict[str, str]:
    """Maps each spelling in "a b ¦ c d" to the first of its entry."""
    entries = [entry.split() for entry in table.split("¦")]
    return {spelling: entry[0] for entry in entries for spelling in entry}


def _plain(match: regex.Match) -> str:
    """Unicode's plain form: 23 for ²³ and ₂₃, and 1⁄2 for ½."""
    return unicodedata.normalize("NFKC", match[0])


def _remark(match: regex.Match) -> str:
    """The brackets of "17 (pull-ups)" hold prose, and those of "17 (x-y)" do not."""
    words = [word for word in _re(r"\w+").findall(match["text"]) if word not in _ALIASES]
    is_prose = match[0][1:-1] in _UNITS or match["text"] == "$" or any(map(_is_word, words))
    if not is_prose:
        return match[0]
    prose = "\\text{" + match["text"].replace(" and ", " ") + "}"
    return f"{prose}^{match['power']}" if match["power"] else prose


_OPENING_MARKER = r"(?i)(?<=^\W*(?:\\[a-z]+\{ *)?)(?:the |final |correct )*(?:answer\b|答案)(?:([ }]*)(?:is\b|[:=]))*"
_REMARK = r"(?<=\d[ $]+)\((?:\pL[-' ]|\d+-|\d+[snrt][tdh] )?(?P<text>[-a-zA-Z'’ /.$%]+)\^?(?P<power>[23]?)\)(?=[ $.]*$)"
_ORDINAL = r"""(?x) 第(?=\d) | (?: (?<=\d\}?)\^[ ]* | (?<=\d)(?:-(?=th)|[ ]*(?=\\))? )
    ( (?:st|nd|rd|th|ˢᵗ|ⁿᵈ|ʳᵈ|ᵗʰ)\b | \{[ ]*(?1)[ ]*\} | \\(?:text|math|mbox)[a-z]*[ ]*(?1) )"""
# Only a plain domain may follow "for all", since whatever is dropped could hide another answer.
_FOR_ALL = r"""(?x) (?:\\text\{[ ]*)? \bfor[ ]all\b (?: [ {}$.^_+∈ℝ] | \\(?:in|mathbb|text)\b | (?:[>≥]|\\geq?)[ ]*\d
    | \b(?:[a-zA-Z]|in|of|real|rational|positive|non-?negative|natural|integers?|numbers?|values)\b )*+ $"""
# Typography that is simpler to remove from the text than to give a grammar.
_REWRITES: list[tuple[str, Any]] = [
    (r"\\\\(?=(?:[dt]?frac|sqrt|text|cdot|times|pi|infty|circ|left|right)\b)", r"\\"),  # escaped twice
    (r"(?<=\d)(?:,\\! *|\{,\} *|\\,|\\ |[\u2009\u202f])(?=\d{3}(?!\d))", ""),  # thousands separators
    (r"(?<![\d./^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda m: m[0].replace(" ", "")),  # 2 500 000
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|q?quad|rm|bf)(?![a-zA-Z])|(?<!\\)\\[ ,;:!()\[\]]|~", " "),
    (r"\^ *(?:\\circ|\{ *\\circ *\})|\\(?:text)?degree\b|º", "°"),
    (r"° *(?|([CF])\b|\\(?:text|mathrm)\{ *([CF])\})", lambda m: "° celsius" if m[1] == "C" else "° fahrenheit"),
    (_REMARK, _remark),
    (_ORDINAL, ""),
    (r"\\[dtc]?(frac|binom) *(\d) *(\d)", r"\\\1{\2}{\3}"),  # \frac34 has two arguments
    (r"\{([^{}]*)\\(over|choose)\b([^{}]*)\}", lambda m: f"\\{m[2]}{{{m[1]}}}{{{m[3]}}}"),
    (r"[⁻⁰¹²³⁴-⁹ⁿ]+", lambda m: "^{" + _plain(m) + "}"),
    (r"[₀-₉]+", lambda m: "_{" + _plain(m) + "}"),
    (r"[¼-¾⅐-⅞]", lambda m: r"\frac{" + _plain(m).replace("⁄", "}{") + "}"),
    (r"[！-～]", _plain),  # full-width forms
    (r"(?i)\b([ap])\.m\b\.?", r"\1m"),  # a.m. and p.m.
    (_OPENING_MARKER, r"\1"),
    (r"(?<=[^\\^_])\{ *\}", ""),  # empty braces
    (r"n['’]t\b", " not"),
    (r"\.(?: ?\.)+|⋯|\\[lc]?dots[bc]?\b|\betc\b|\band so on\b", "…"),
    (r"(?<!(?:[-+*]|\\cdot|\\times) *)…", ",…,"),  # an ellipsis is an item of its list
    (r"\\not *(=|\\in\b)", lambda m: "≠" if m[1] == "=" else r"\notin"),
    (r"[∛∜]", lambda m: r"\sqrt[3]" if m[0] == "∛" else r"\sqrt[4]"),
    (r"(?<=\b(?:np|numpy|math|sp|sympy)\.)log(10|2|\b)", lambda m: f"log_{m[1]} " if m[1] else "ln"),
    (r"\b(?:np|numpy|math|sp|sympy)\.", ""),
    (r"(?<=\d)\.(?= ?[-+*/),]|e-?\d)", ""),  # 2./7
    (r"(?<=\\text\{ *)(?:[A-Z]-|o')(?=[a-z]{3})", ""),  # T-shirts, o'clock
    (r"\\mathbf\{ *(\([A-E]\)) *\}", r"\1"),
    (r"(?i)(?<=^|\{ ?)(?:the (?=\$?\d)|(?:the|an?) (?!and |or )(?=[a-z]{4}))", ""),  # an opening article
    (r"(?i)\b(?:no (?:real )?solutions?|empty set)\b", "∅"),
    (r"(?i)\ball real numbers\b", "ℝ"),
    (r"\\\{ *[a-z] *(?:\\in *\\mathbb\{R\} *)?(?:\\mid|[|:])([^|]*)\\\}", r"\1"),  # {x | x > 2}
    (_FOR_ALL, ""),
    (r"(?<=\\\\)\[[\d.]+(?:pt|mm|em|ex)\]", ""),  # space between matrix rows
    (r"\((-?[\d.]+)\)_", r"\1_"),  # (101)_2
    (r"(?<=\d)_\{ *\( *(\d+) *\) *\}", r"_{\1}"),  # 101_{(2)}
    (r"(?<=\d)(?:--|—|\\text\{--\})(?=\d)", "-"),  # the dash of a range
    (r"(?<=[\w)}!|] *)(?:(\+)(?!- ) *|- +)-", lambda m: "-" if m[1] else "+"),  # 5 + -2i, while 5 +- 2 is a ±
    (r"(?<=[\d)]\$?) (?:x|times) (?=\$?[-\d(])", "*"),
    (r"\b(multiplied|divided) by\b", r"\1"),
]
_TOKEN = _re(
    r"""(?x) \\(?:text(?:bf|it|rm|tt|normal)?|mbox|mathrm|operatorname) \s*\{ (?P<prose>(?:[^{}]|\{[^{}]*+\})*+) \}
    | (?P<grouped> (?<![\d.],?) [1-9]\d{0,2} (?:,\d{3})++ (?!,?\d) (?:\.\d++)? )
    | \d*+\.\d*+ \\(?:overline|bar|dot) (?:\{\d++\}|\d) | (?:\d*+\.\d++|\d++) (?:[eE][-+]?\d++)?
    | \\(?:begin|end) (?:\{array\}(?:\{[lcr]+\})? | \{(?:[pb]|small)?matrix\}) | \\mathbb\{R\}
    | \\[a-zA-Z]++ | \\\S | (?P<letters>[a-zA-Z]++|[万亿]|\p{Lo}++) | (?P<link>[-/'’](?=[a-z])) | [<>!]= | \*\* | \S"""
)
# Each entry, up to a ¦, is a token and then its other spellings.
_SPELLINGS = r"""- − – minus negative ¦ + plus ¦ * \cdot \times \ast × · ⋅ multiplied ¦ / \div ÷ ⁄ divided ¦ ^ **
    ¦ , 、 ¦ and 和 且 \land \wedge ¦ or 或 \lor \vee ¦ ∪ \cup ¦ = \in ∈ is are equals ¦ ≠ \ne \neq != ¦ ≈ \approx
    ¦ ≡ \equiv ¦ < \lt ¦ > \gt ¦ ≤ \le \leq \leqq \leqslant <= ⩽ ≦ ¦ ≥ \ge \geq \geqq \geqslant >= ⩾ ≧ ¦ ± \pm ¦ ∓ \mp
    ¦ % \% percent ¦ ° degree degrees ¦ π \pi pi ¦ ∞ \infty infty infinity inf ¦ ∅ \emptyset \varnothing ¦ ℝ \mathbb{R}
    ¦ \angle ∠ ¦ | \lvert \rvert \vert ¦ ( \langle ⟨ ¦ ) \rangle ⟩ ¦ \{ \lbrace ¦ \} \rbrace ¦ \sqrt √ sqrt ¦ \abs abs
    ¦ \lfloor ⌊ ¦ \rfloor ⌋ ¦ \lceil ⌈ ¦ \rceil ⌉ ¦ \frac \dfrac \tfrac \cfrac \over ¦ \binom \dbinom \tbinom \choose
    ¦ \arcsin asin ¦ \arccos acos ¦ \arctan atan ¦ \log \lg"""
_FUNCTIONS = {"\\" + name for name in "sin cos tan cot sec csc arcsin arccos arctan ln log exp abs".split()}
_ALIASES = _by_first_spelling(_SPELLINGS)
_ALIASES |= dict.fromkeys(r"$ \mathbf \boldsymbol \mathit \vec \text \textbf \mathrm \boxed".split(), "")
_ALIASES |= {name[1:]: name for name in _FUNCTIONS}
_ALIASES |= {word: str(n) for n, word in enumerate("zero one two three four five six seven eight nine ten".split())}
_SHORT_WORDS = set("no of to so sq the odd old ago all any are day yes toy boy egg age its off out not mph".split())
_ENGLISH = _re(  # what looks like a word: three letters around a vowel, or more that begin as a syllable does
    r"[b-df-hj-np-tvwy][aeiou][abdegilmnoprstuwxy]|(?=.{4})(?!.*(?:xy|yz|abc|uvw))"
    r"(?:[b-wyz]|[bcfgps]l|[bcdfgptw]r|[cgprstw]h|[dst]w|s[ckmnpqt][hlr]?|[cst]hr|kn)?[aeiouy].*"
)
_CHOICE = _re(  # a letter and the option's text; "(a)" is a factor, unless only a number or words follow
    r"(?:option |choice )?(?|([A-E])()|\( ([A-E]|[a-e](?= \)(?: [\d.]+)?(?:$| \p{L}{2}))) \)(.*)|([A-E]) [).:](.*))"
)
_NO_OPTION = _re(  # text that cannot be an option's: it continues a formula, remarks on the option, or names another
    rf"^ (?:[+*/^_=!,]|or |and |{_VERB}|\((?!.*(?:,|\w\w\w)))"
    rf"|\b[A-E]\b|\( [a-e] \)|\bor [a-e]$|{_DOUBT}|{_UNKNOWN_WORD}"
)
_JOINTS = {",", ";", "and", "or", "∪"}
_GREEK = {"\\" + name for name in "alpha beta gamma delta theta lambda mu rho sigma tau phi varphi omega".split()}
_OPENERS = {"(", "[", "{", r"\{", r"\begin"}
_CLOSERS = {")", "]", "}", r"\}", r"\end"}
_UNIT_LETTERS = "mgshJKLNVW"  # in prose, these letters are units and not variables


def _tokenize(text: str) -> list[str]:
    if text.isascii() and text.isdecimal() and len(text) <= _MAX_CHARS:  # most answers, and no rewrite applies
        return [text]
    for pattern, replacement in _REWRITES:
        text = _re(pattern).sub(replacement, text)
    if len(text) > _MAX_CHARS:  # the rewrites made it too long: one unknown token, which equals only itself
        return ["?" + text]
    tokens = list(_scan(text.strip(), prose=False))
    while tokens and tokens[-1] in (".", "。", ","):
        tokens.pop()
    return tokens


def _tokenize_as_list(text: str) -> list[str]:
    """A comma separates items here, unless a 0 follows it, as in 1,000."""
    return _tokenize(_re(r",(?=[1-9])").sub(", ", text))


def _tokenize_both(answer: str, gold: str) -> tuple[list[str], list[str]]:
    """Beside a list, 45,135 is a list too."""
    ours, theirs = _tokenize(answer), _tokenize(gold)
    if _JOINTS.isdisjoint(ours) == _JOINTS.isdisjoint(theirs):
        return ours, theirs
    return _tokenize_as_list(answer), _tokenize_as_list(gold)


def _scan(text: str, prose: bool) -> Iterator[str]:
    r"""The tokens of a text. `prose` says that it stands inside \text{}."""
    after_word = False  # whether the last token was a word, so that the next letters are prose too
    for match in _TOKEN.finditer(text):
        token = match[0]
        before = text[: match.start()]
        continues_prose = match["link"] or (match["letters"] and token.lower() not in _ALIASES)
        if not continues_prose:
            after_word = False
        alias = _ALIASES.get(token.lower() if match["letters"] else token)

        if match["prose"] is not None:
            yield from _scan(match["prose"], prose=True)
        elif match["link"] and after_word and not before.endswith(" "):
            if token == "/":  # km/h keeps its slash, and pull-ups loses its hyphen
                yield token
        elif match["grouped"]:  # 12,102 is one number, and (12,102) is a pair
            in_brackets = len(_re(r"[(\[]|\\\{").findall(before)) > len(_re(r"[)\]]|\\\}").findall(before))
            yield from _re("(,)").split(token) if in_brackets else [token.replace(",", "")]
        elif token.startswith((r"\begin{", r"\end{")):
            yield token.partition("{")[0]
        elif alias is not None:
            if alias:  # markup has the empty alias
                yield alias
        elif not match["letters"]:
            yield token
        elif len(token) == 1 and token.isascii():
            is_word = after_word or (prose and token in _UNIT_LETTERS)
            yield _Word(token) if is_word else token
        elif prose or after_word or _is_word(token, before):
            after_word = True
            yield _Word(token.lower())
        else:  # a product of variables
            yield from token


def _is_word(letters: str, before: str = "") -> bool:
    """Tell words from products such as "xy" and "mgh". If "east" were a product, "seat" would equal it."""
    lower = letters.lower()
    if lower == "mg":  # milligrams after a numeral, and otherwise mass times gravity
        return letters == lower and bool(_re(r"\d $").search(before))
    if not letters.isascii() or lower in _SHORT_WORDS:
        return True
    if len(letters) > 1 and _stem(lower) in _UNITS:
        return True
    follows_coefficient = len(letters) == 3 and before[-1:].isdecimal()  # as in 2rat
    has_case_of_word = _re(r".[a-z]+|[A-Z]{4,}").fullmatch(letters)
    if follows_coefficient or not has_case_of_word:
        return bool(_re(r"[A-Z]{2,}s").fullmatch(letters))  # DVDs
    return bool(_ENGLISH.fullmatch(lower))


def _stem(word: str) -> str:
    """The same for a unit's singular and plural, and for "metre" and "meter"."""
    if len(word) <= 2:
        return word
    return word.replace("tre", "ter").removesuffix("s").removesuffix("e")


def _is_variable(token: str) -> bool:
    if token in _GREEK:
        return True
    return len(token) == 1 and token.isalpha() and token not in "πℝ" and not isinstance(token, _Word)


def _is_numeral(token: str) -> bool:
    return token[:1].isdecimal() or (token.startswith(".") and len(token) > 1)


def _spelling(tokens: list[str]) -> str:
    """The tokens without the braces that enclose just one of them."""
    return _re(r"\{ (\S+) \}").sub(r"\1", " ".join(tokens))


def _choice(tokens: list[str]) -> tuple[str, list[str]] | None:
    """The letter and the text of "C", "option C" or "(C) its text"."""
    text = _re(r" = (?:the )?(?:correct|right|answer)(?: answer| choice| option)?$").sub("", " ".join(tokens))
    found = _CHOICE.fullmatch(text)
    if not found or _NO_OPTION.search(found[2]):
        return None
    start = len(text[: found.start(2)].split())
    return found[1].upper(), tokens[start : start + len(found[2].split())]


def _split(tokens: list[str], separators: Collection[str]) -> tuple[list[list[str]], list[str]]:
    """The parts between the separators that stand outside all brackets, and those separators."""
    parts: list[list[str]] = [[]]
    found = []
    depth = 0
    for token in tokens:
        if token in _OPENERS:
            depth += 1
        elif token in _CLOSERS:
            depth -= 1
        if depth == 0 and token in separators:
            parts.append([])
            found.append(token)
        else:
            parts[-1].append(token)
    return parts, found


# Numbers

_MAX_BITS = 10_000  # of any number, given or computed
_DIGITS = Context(prec=60, Emax=3000, Emin=-3000, traps=[DivisionByZero, InvalidOperation, Overflow, Underflow])
_NOISE = Fraction(1, 10**45)  # a relative difference below this, between irrationals, is rounding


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
            raise ArithmeticError("not a real number")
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
        im = _sum(self.re * other.im, self.im * other.re, exact)
        return _Number(re, im, exact)

    def __truediv__(self, other: "_Number") -> "_Number":
        if not other.im:
            return self * _Number(1 / other.re, exact=other.exact)
        norm = other.re**2 + other.im**2
        return self * _Number(other.re / norm, -other.im / norm, other.exact)


_ONE = _Number(Fraction(1))
_I = _Number(Fraction(0), Fraction(1))
_PI = _Number(Fraction("3.14159265358979323846264338327950288419716939937510582097494"), exact=False)
_E = _Number(Fraction(_DIGITS.exp(1)), exact=False)


def _sum(a: Fraction, b: Fraction, exact: bool) -> Fraction:
    """a + b, where approximations that cancel give exactly 0."""
    if not a or not b:
        return a or b
    total = a + b
    return total if exact or abs(total) > _NOISE * abs(a) else Fraction(0)


def _decimal(x: _Number) -> Decimal:
    return _DIGITS.divide(*x.real().as_integer_ratio())


def _sin(x: Decimal, quarter_turns: int = 0) -> Decimal:
    """sin(x + quarter_turns π/2), by its Taylor series."""
    if abs(x) > 10**6:
        raise OverflowError("too few digits are left after reducing the angle")
    pi = _decimal(_PI)
    x = (x + quarter_turns * pi / 2).remainder_near(2 * pi)
    term = x
    total = x
    for k in range(1, 36):  # these give 60 digits for angles up to π
        term *= -x * x / (2 * k * (2 * k + 1))
        total += term
    return round(total, 52)  # so that sin(π) is 0


def _cos(x: Decimal) -> Decimal:
    return _sin(x, quarter_turns=1)


def _arctan(x: Decimal) -> Decimal:
    angle = Decimal(math.atan(x))
    for _ in range(2):  # each of Newton's steps triples the float's 16 digits
        sin, cos = _sin(angle), _cos(angle)
        angle -= (sin - x * cos) / (cos + x * sin)
    return angle


_REAL_FUNCTIONS: dict[str, Callable[[Decimal], Decimal]] = {
    r"\sin": _sin,
    r"\cos": _cos,
    r"\tan": lambda x: _sin(x) / _cos(x),
    r"\cot": lambda x: _cos(x) / _sin(x),
    r"\sec": lambda x: 1 / _cos(x),
    r"\csc": lambda x: 1 / _sin(x),
    r"\arcsin": lambda x: 2 * _arctan(x / (1 + (1 - x * x).sqrt())),
    r"\arccos": lambda x: 2 * _arctan(((1 - x) / (1 + x)).sqrt()),
    r"\arctan": _arctan,
    r"\ln": Decimal.ln,
    r"\log": Decimal.log10,
    r"\exp": Decimal.exp,
    r"\abs": abs,
}


def _numeral(token: str) -> _Number:
    if repeating := _re(r"(\d*\.(\d*))\\[a-z]+\{?(\d+)\}?").fullmatch(token):  # such as 0.1\overline{6}
        head, places, period = repeating.groups()
        tail = Fraction(int(period), 10 ** len(places) * (10 ** len(period) - 1))
        return _Number(Fraction(head + "0") + tail)
    _, _, exponent = token.lower().partition("e")
    if exponent and abs(int(exponent)) > _MAX_BITS // 3:  # a decimal digit takes more than 3 bits
        raise OverflowError("exponent too large")
    return _Number(Fraction(token))


# Each sample point is a size for the variables, and the signs of the first four, which repeat for the others. Any two
# of those four meet in every pair of signs.
_SMALL_WHOLE = 0  # this size stands for the whole numbers 2 to 9, which each variable takes in its own order
_POINTS: list[tuple[float, str]] = [
    (5, "++++"),
    (5, "----"),
    (0.3, "-+-+"),
    (0.3, "++++"),
    (0.01, "++++"),
    (2, "++++"),
    (9, "+-+-"),
    (9, "--++"),
    (40, "++--"),
    *[(_SMALL_WHOLE, "++++")] * 8,
    (300, "++++"),
    (10**8, "++++"),
    (10**5, "----"),
]
_POINTS_IF_RATIONAL = 3  # a rational function has no corners or steps that other points could reveal
_DENOMINATOR = 10_007  # of a sample value; a prime, so that the value is unlike any number in an answer
_LEAST_NUMERATOR = 2_000  # so a value lies between a fifth of its point's size and all of it


@lru_cache(maxsize=1024)
def _sample(variable: int, point: int, whole: bool) -> _Number:
    """The value at a sample point of the variable that was met first, second, and so on."""
    size, signs = _POINTS[point]
    if size == _SMALL_WHOLE:
        order = random.Random(f"whole {variable}").sample(range(2, 10), 8)
        return _Number(Fraction(order[point % len(order)]))
    numerator = size * random.Random(f"{variable} {point}").uniform(_LEAST_NUMERATOR, _DENOMINATOR)
    value = Fraction(round(numerator), _DENOMINATOR)
    if whole:  # never 1, at which unrelated formulas agree
        value = Fraction(math.ceil(value) + 1)
    negative = signs[variable % len(signs)] == "-"
    return _Number(-value if negative else value)


# A token or a small operation costs 1 unit of work. One answer may spend this much, and more at each further point.
_MAX_WORK = 1_200
_MAX_WORK_PER_POINT = 500
_FUNCTION_WORK = 20  # the cost of a function, of which a square root takes a fifth


@dataclass
class _Budget:
    """The work that several comparisons may still spend together."""

    left: int


@dataclass
class _Calculator:
    """Does the arithmetic for one answer, at one sample point after another, and stops it when it costs too much."""

    variables: dict[str, int]  # numbered as they are met, by both answers together
    counters: str  # the letters that are whole at every point
    identities: dict[str, bool] = field(default_factory=dict)  # settled at once: 2x = 8 may later hold by chance
    point: int = 0
    work: int = 0

    def spend(self, work: int) -> None:
        self.work += work
        if self.work > _MAX_WORK + self.point * _MAX_WORK_PER_POINT:
            raise ValueError("too much work")

    def paid(self, x: _Number) -> _Number:
        """Charge for the operation that gave x: reducing a fraction takes time quadratic in its length."""
        bits = x.bits()
        work = 1 + bits // 200 + (bits // 700) ** 2
        if x.im:  # a complex product is four real ones
            work *= 4
        self.spend(work)
        return x

    def call(self, function: Callable[..., Decimal], *arguments: _Number) -> _Number:
        self.spend(_FUNCTION_WORK // 5 if function is Decimal.sqrt else _FUNCTION_WORK)
        with localcontext(_DIGITS):
            result = function(*map(_decimal, arguments))
        return self.paid(_Number(Fraction(result), exact=False))

    def power(self, base: _Number, exponent: _Number, varies: bool) -> _Number:
        if exponent.im:  # b^(x + iy) = b^x (cos(y ln b) + i sin(y ln b))
            angle = _Number(exponent.im) * self.call(Decimal.ln, base)
            turn = self.call(_cos, angle) + _I * self.call(_sin, angle)
            return self.power(base, _Number(exponent.re), varies) * turn
        numerator, root = exponent.re.as_integer_ratio()
        if root == 1 and (base.exact or base.im):
            return self.whole_power(base, numerator)

        # The square root of a negative constant is imaginary, while that of a variable is outside its domain.
        is_imaginary = root == 2 and not varies
        is_odd_root = root % 2 == 1 and root < 100
        if base.real() < 0 and (is_imaginary or is_odd_root):
            root_of_minus_one = _I if is_imaginary else -_ONE
            return self.whole_power(root_of_minus_one, numerator % 4) * self.power(-base, exponent, varies)
        if exponent.re == Fraction(1, 2):
            return self.call(Decimal.sqrt, base)
        return self.call(pow, base, exponent)

    def whole_power(self, base: _Number, exponent: int) -> _Number:
        """By repeated squaring, which stops as soon as a number outgrows the limit."""
        if exponent.bit_length() > 64 or (base.bits() - 1) * abs(exponent) > _MAX_BITS:
            raise OverflowError("exponent too large")
        result = _ONE
        for bit in f"{abs(exponent):b}":
            result = result * result
            if bit == "1":
                result = result * base
            self.paid(result)
        return result if exponent >= 0 else _ONE / result


# Formulas


@dataclass(frozen=True, slots=True)
class _Group:
    """Several values as one.

    `kind` is the brackets of a tuple or an interval, "matrix" for rows, ":" for a ratio or a time, or a chain of
    relations such as "<≤". The items of the kinds "set" and "and" have no order.
    """

    kind: str
    items: tuple[Any, ...]


_Value = _Number | _Group | str  # a string is a phrase, "…", "∞" or "-∞"

_MAX_DEPTH = 24  # of nested brackets, arguments and exponents
_MAX_PHRASE = 3  # words of an answer such as "the east side"
_CONSTANTS: dict[str, _Value] = {"π": _PI, "e": _E, "i": _I, "∞": "∞", "…": "…", "∅": _Group("set", ())}
_CONSTANTS["ℝ"] = _Group("()", ("-∞", "∞"))
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "万": 10**4, "亿": 10**8}
_FENCES = {"|": "|", r"\lfloor": r"\rfloor", r"\lceil": r"\rceil"}
_STARTERS = {"(", "[", "{", "π", r"\frac", r"\binom", r"\sqrt", r"\lfloor", r"\lceil", r"\begin"}  # of a factor
_MIXED_NUMBER = _re(r"(\d+) (?|\\frac (?:\{ )?(\d+)(?: \})? (?|\{ (\d+) \}|(\d+))|(\d+) / (\d+))(?!\S)")


def _number(value: _Value) -> _Number:
    if not isinstance(value, _Number):
        raise ValueError("not a number")
    return value


def _count(value: _Value) -> int:
    x = _number(value).real()
    if x.denominator != 1 or not 0 <= x <= _MAX_BITS // 4:
        raise ArithmeticError("not a small natural number")
    return int(x)


class _Formula:
    r"""Evaluates one side of an equation while reading it, by this grammar, where {x} repeats and [x] is optional:

        formula   = one to three words | sum {":" sum}
        sum       = product {("+" | "-") product}
        product   = signed {["*" | "/"] signed | "million" ...}      `at_factor` says where no sign is needed
        signed    = ["+" | "-"] (mixed number | postfix)
        postfix   = atom ["!"] ["^" ["-"] atom] ["°"]
        atom      = numeral | constant | variable | bracket sum {"," sum} bracket | fence sum fence | matrix
                  | ("\frac" | "\binom") atom atom | "\sqrt" ["[" sum "]"] atom | function
        variable  = letter ["_" atom] {"'"} [arguments]
        function  = ("\sin" | "\log" ["_" atom] ...) ["^" atom] ("(" sum ")" | postfix {postfix})

    A ValueError means that the text is not understood, an ArithmeticError that it has no value at this point.
    """

    def __init__(self, tokens: list[str], calculator: _Calculator) -> None:
        self.calculator = calculator
        self.source = tokens
        self.tokens = tokens[::-1]  # those still to read, the next one last
        self.depth = 0
        self.in_bars = False  # whether a "|" is open
        self.varies = False  # whether a variable has been read

    def value(self) -> _Value:
        self.calculator.spend(1)
        if 0 < len(self.source) <= _MAX_PHRASE and all(isinstance(token, _Word) for token in self.source):
            return " ".join(self.source)
        parts = self.separated(":")
        if self.tokens:
            raise ValueError("tokens left over")
        return parts[0] if len(parts) == 1 else _Group(":", parts)

    def peek(self) -> str:
        return self.tokens[-1] if self.tokens else ""

    def ahead(self, count: int) -> str:
        return " ".join(reversed(self.tokens[-count:]))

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
            left = _number(value)
            right = _number(self.product())  # the product takes the sign
            total = self.calculator.paid(left + right)
            if not total.exact and left and right and (_equal(total, left) or _equal(total, right)):
                raise ArithmeticError("a term is lost in the rounding of the other")
            if self.varies and not total.exact and 0 < abs(total.re) * 10**6 < abs(left.re):
                raise ArithmeticError("too many digits cancel")
            value = total
        return value

    def product(self) -> _Value:
        value = self.signed()
        while True:
            if self.take("/"):
                value = self.calculator.paid(_number(value) / _number(self.signed()))
            elif self.take("*") or self.peek() in _FUNCTIONS or self.at_factor():
                value = self.scaled(_number(value), self.signed())
            elif self.peek() in _SCALES:
                value = self.scaled(_Number(Fraction(_SCALES[self.tokens.pop()])), value)
            else:
                return value

    def at_factor(self) -> bool:
        """Whether a product goes on without a sign, as in "n 2^n" and "(n-2)3". But "2 3" is not 6, nor "x2" 2x."""
        token = self.peek()
        if not _is_numeral(token):
            return token in _STARTERS or _is_variable(token) or (token == "|" and not self.in_bars)
        read = self.source[: -len(self.tokens)]
        last = read[-1]
        last_is_exponent = read[-2:-1] == ["^"]
        if _is_numeral(last) and not last_is_exponent:
            return False
        has_exponent = self.ahead(2) == f"{token} ^"
        return has_exponent or (self.varies and last in (")", "}", "!"))

    def at_arguments(self) -> bool:
        """Whether brackets follow that no product would need, as in y(0) or u(x, t)."""
        return bool(_re(r"\( (?:(?:- )?\S+(?: [/_] \S+)?|[^()]*,[^()]*) \)(?! [!^])").match(self.ahead(12)))

    def scaled(self, factor: _Number, value: _Value) -> _Value:
        if isinstance(value, _Group) and value.kind in ("()", "matrix"):
            return _Group(value.kind, tuple(self.scaled(factor, item) for item in value.items))
        return self.calculator.paid(factor * _number(value))

    def signed(self) -> _Value:
        negative = self.take("+", "-") == "-"
        value = self.mixed_number() or self.postfix()
        if not negative:
            return value
        return "-∞" if value == "∞" else self.scaled(-_ONE, value)

    def mixed_number(self) -> _Number | None:
        r"""Reads "3 1/2" or "3\frac{1}{2}", if that is next."""
        match = _MIXED_NUMBER.match(self.ahead(8))
        if not match:
            return None
        units, numerator, denominator = map(int, match.groups())
        if numerator >= denominator:
            return None
        del self.tokens[-len(match[0].split()) :]
        return _Number(units + Fraction(numerator, denominator))

    def postfix(self) -> _Value:
        is_letter = _is_variable(self.peek()) and self.peek() not in _CONSTANTS
        value = self.atom()
        if self.take("!"):
            value = self.calculator.paid(_Number(Fraction(math.factorial(_count(value)))))
        if self.take("^"):
            negative = self.take("-")
            exponent = _number(self.atom(call=False))
            if is_letter and self.at_arguments():
                raise ValueError("an inverse or a power of a function")
            value = self.calculator.power(_number(value), -exponent if negative else exponent, self.varies)
        if self.take("°") and _FUNCTIONS.intersection(self.source):  # elsewhere, degrees are only a unit
            value = _number(value) * _PI / _Number(Fraction(180))
        return value

    def atom(self, call: bool = True) -> _Value:
        """`call` says whether a letter may be a function here. In x^n(1 + x), the n is not."""
        self.calculator.spend(1)
        self.depth += 1
        if not self.tokens or self.depth > _MAX_DEPTH:
            raise ValueError("cut short or nested too deeply")
        value = self.begun_by(self.tokens.pop(), call)
        self.depth -= 1
        return value

    def begun_by(self, token: str, call: bool) -> _Value:
        if _is_numeral(token):
            return self.calculator.paid(_numeral(token))
        if token in _CONSTANTS and self.peek() != "_":
            return _CONSTANTS[token]
        if _is_variable(token):
            return self.variable(token, call)
        if token in ("(", "[", "{"):
            return self.bracketed(token)
        if token == r"\frac":
            return self.calculator.paid(_number(self.atom()) / _number(self.atom()))
        if token == r"\binom":
            self.calculator.spend(_FUNCTION_WORK)
            ways = math.comb(_count(self.atom()), _count(self.atom()))
            return self.calculator.paid(_Number(Fraction(ways)))
        if token == r"\sqrt":
            index = _number(self.atom()) if self.peek() == "[" else _Number(Fraction(2))
            return self.calculator.power(_number(self.atom()), _ONE / index, self.varies)
        if token in _FENCES:
            return self.fenced(token)
        if token in _FUNCTIONS:
            return self.function(token)
        if token == r"\begin":
            return self.matrix()
        raise ValueError(f"unknown token {token}")

    def variable(self, letter: str, call: bool) -> _Number:
        name = letter
        if self.take("_"):
            name += repr(self.atom(call=False))
        while self.take("'"):
            name += "'"
        is_function = letter == "f" or name.endswith("'") or (letter in "gh" and "x" in self.tokens[-3:])
        if call and self.peek() == "(" and (is_function or self.at_arguments()):
            name += repr(self.atom())  # an unknown function has an unrelated value for each argument
        self.varies = True
        index = self.calculator.variables.setdefault(name, len(self.calculator.variables))
        return _sample(index, self.calculator.point, name in self.calculator.counters)

    def bracketed(self, opener: str) -> _Value:
        items = self.separated(",")
        closer = self.expect("}") if opener == "{" else self.expect(")", "]")
        kind = opener + closer
        if len(items) == 1 and kind in ("()", "[]", "{}"):
            return items[0]
        if kind == "[]" and len(items) > 2:  # too long for an interval, so it is a tuple
            kind = "()"
        return _Group(kind, items)

    def fenced(self, opener: str) -> _Number:
        """An absolute value, a floor or a ceiling."""
        was_in_bars = self.in_bars
        self.in_bars = opener == "|"
        x = _number(self.sum())
        self.in_bars = was_in_bars
        self.expect(_FENCES[opener])
        if opener == "|":
            return _Number(abs(x.real()), exact=x.exact)
        nearest = _Number(Fraction(round(x.real())))
        if _equal(x, nearest):  # an approximation of a whole number may lie on either side of it
            return nearest
        rounding = math.floor if opener == r"\lfloor" else math.ceil
        return _Number(Fraction(rounding(x.re)))

    def function(self, name: str) -> _Number:
        base = _number(self.atom(call=False)) if name == r"\log" and self.take("_") else None
        exponent = _number(self.atom(call=False)) if self.take("^") else _ONE
        if exponent == -_ONE and name in (r"\sin", r"\cos", r"\tan"):
            name = r"\arc" + name[1:]
            exponent = _ONE
        if self.peek() == "(":
            argument = _number(self.atom())
        else:  # \sin 2x is sin(2x)
            argument = _number(self.postfix())
            while self.at_factor() and self.peek() not in ("(", "|"):
                argument = self.calculator.paid(argument * _number(self.postfix()))
        value = self.calculator.call(_REAL_FUNCTIONS[name], argument)
        if base is not None:
            value /= self.calculator.call(Decimal.log10, base)
        return value if exponent == _ONE else self.calculator.power(value, exponent, self.varies)

    def matrix(self) -> _Value:
        rows = [self.separated("&")]
        while self.take("\\\\") and self.peek() != r"\end":
            rows.append(self.separated("&"))
        self.expect(r"\end")
        if len(rows) == 1 or all(len(row) == 1 for row in rows):  # a vector is as good as a tuple
            return _Group("()", tuple(itertools.chain.from_iterable(rows)))
        return _Group("matrix", tuple(_Group("()", row) for row in rows))


# Units and names


class _Unit(NamedTuple):
    money: str = ""
    measure: str = ""  # the known units, such as "km h^-1"
    words: str = ""  # any others, such as "apples"


_UNIT_NAMES = r"""\$ dollar usd ¦ ¢ cent ¦ € euro ¦ £ ¦ ¥ yen yuan ¦ % ¦ ° deg ¦ rad radian ¦ am ¦ pm ¦ unit
    ¦ mm millimeter ¦ cm centimeter ¦ m meter ¦ km kilometer ¦ in inch ¦ ft foot feet ¦ yd yard
    ¦ mi mile ¦ mg milligram ¦ g gram ¦ kg kilogram ¦ lb pound ¦ oz ounce ¦ ml mL milliliter ¦ L liter ¦ gal gallon
    ¦ qt quart ¦ s sec second ¦ min minute ¦ h hr hour ¦ day ¦ week ¦ month ¦ yr year
    ¦ N newton ¦ J joule ¦ W watt ¦ V volt ¦ K kelvin"""
_UNITS = {_stem(name): first for name, first in _by_first_spelling(_UNIT_NAMES).items()}
_MONEY = {r"\$", "¢", "€", "£", "¥"}
_FILLERS = set("the a an of to so thus hence therefore each total altogether due value answer result it".split())
_UNIT = _re(  # one word of a unit, with its "per" and its power, or what may stand between two
    r"""(?x) in[ ](?=\p{L}) | [ .()*] | (?P<per>(?:/|per|an?|each)[ ])? (?:(?P<power>sq|square|cubic)[ ](?:\.[ ])?)?
    (?P<word>\p{L}++|[%°]) (?:[ ](?P<power>squared|cubed|\^[ ][23]\b)|[ ]\^[ ]\{[ ](?P<per>-)[ ](?P<power>\d)[ ]\})?"""
)
_POWERS = {"sq": "2", "square": "2", "squared": "2", "cubic": "3", "cubed": "3"}
# What a left side calls its value is a name such as "x", or else one of these.
_EQUATION = "="  # the left side is a formula, as in 2x = 6
_ZERO_EQUATION = "=0"  # the same, with a right side of 0
_LABEL = '"'  # begins a name that is made of words


def _strip_unit(tokens: list[str]) -> tuple[list[str], _Unit]:
    """Split "$15 profit", "15 cm^2", "25%" or "204_5" into quantity and unit, unless its words change the value."""
    money = "".join(sorted(_MONEY.intersection(tokens)))
    tokens = [token for token in tokens if token not in _MONEY]
    if base := _re(r"((?:- )?[\d.]+) (?:_|\(? ?base) \(? ?(\d+)(?: \))?").fullmatch(_spelling(tokens)):
        return base[1].split(), _Unit(measure="base " + base[2])

    # The unit starts at the first word, or at the signs just before it. In sin 30°, the degrees are the argument's.
    words_at = [index for index, token in enumerate(tokens) if isinstance(token, _Word) and token not in _SCALES]
    start = words_at[0] if words_at else len(tokens)
    while start > 1 and tokens[start - 1] in ("%", "°", "(") and not _FUNCTIONS.intersection(tokens):
        start -= 1
    tail = _spelling(tokens[start:]).replace("mph", "mi / h").replace("kph", "km / h")
    parts = list(_UNIT.finditer(tail))

    is_all_unit = "".join(part[0] for part in parts) == tail and not any(map(_is_variable, tokens[start:]))
    changes_value = _re(rf"{_DOUBT}|{_ARITHMETIC}|{_UNKNOWN_WORD}|^(?:squared|cubed|{_VERB})|π").search(tail)
    if start == 0 or changes_value or not is_all_unit:
        return tokens, _Unit(money)
    return tokens[:start], _read_unit(parts, money)


def _read_unit(parts: list[regex.Match], money: str) -> _Unit:
    measures = []
    words = []
    for part in parts:
        if not part["word"] or part["word"] in _FILLERS:
            continue
        power = _POWERS.get(part["power"], part["power"] or "1")[-1]
        sign = "-" if part["per"] else ""
        exponent = f"^{sign}{power}".removesuffix("^1")
        stem = _stem(part["word"])
        known = _UNITS.get(stem)
        if not known:
            words.append(stem + exponent)
        elif known not in _MONEY:
            measures.append(known + exponent)
        elif known != money:
            money += known
    return _Unit(money, " ".join(measures), " ".join(words))


def _name(left: list[str], right: list[str], readable: bool) -> str:
    """What a left side calls the value: a name such as x or AB/CD, a `_LABEL` in words, or an `_EQUATION`.

    `readable` says that the left side has a value of its own.
    """
    text = _spelling(left)
    if _re(f"{_DOUBT}|{_UNKNOWN_WORD}").search(text):
        raise ValueError("the value is denied")
    if not left or isinstance(left[0], _Word):
        return _label(left, right)

    shape = _shape(text)
    is_name = _re(r"(\\?\p{L}+)(?: [:/] (?1))*|\\frac (?1) (?1)|\( (?1)(?: , (?1))+ \)").fullmatch(shape)
    _, signs = _split(left, ("+", "-"))
    is_notation = not readable and not signs and _re(r"[\p{L}%]").search(shape)  # such as a limit
    # Problems ask for m + n or tan θ, but an x, a coefficient or a right side of 0 marks what is still to be solved.
    unsolved = right == ["0"] or any(map(_is_variable, right)) or _re(r"^-|[\d|!^]|\b[xyzt]\b|sqrt|l[no]").search(shape)
    if is_name or is_notation or "…" in left or not unsolved:
        return _re(r"(?<=^\p{L}) \( [a-z](?: , [a-z])* \)$").sub("", text)  # M(n) is M
    return _ZERO_EQUATION if right == ["0"] else _EQUATION


def _label(left: list[str], right: list[str]) -> str:
    """The name that a left side in words gives, such as "the maximum of f"."""
    words = [token.removesuffix("imum") for token in left if isinstance(token, _Word) and token not in _FILLERS]
    symbols = [token for token in left if not isinstance(token, _Word)]
    name = _name(symbols, right, readable=any(map(_is_variable, symbols))) if symbols else ""
    if not words or name.startswith(_EQUATION):
        return name
    return _LABEL + " ".join([*words, name])


def _shape(text: str) -> str:
    """A left side with each name in it reduced to one letter."""
    # Subscripts and primes belong to a name, and so does the 2 of AB^2 or of sin 2θ.
    text = _re(r" _ (?:(\{(?:[^{}]|(?1))*+\})|\S+)| '|(?<=[A-Z|]) \^ 2|(?<=sin|cos|tan) 2").sub("", text)
    # So do a function's arguments. Braces only group.
    text = _re(r"(?<=\b[fghA-Z]) (\((?:[^()]|(?1))*+\))|(?<=(?<!\\)\b\p{L}) \([^-+()]*\)| [{}]|^\{ ").sub("", text)
    # |AB|, ABC and dx are one name each.
    return _re(r"\| [A-Z ]+\||\b[A-Z](?: [A-Z])*\b|\bd [a-z]\b").sub("A", text)


# Equations and lists


@dataclass(frozen=True, slots=True)
class _Item:
    """One entry of an answer, which is a list of them."""

    value: _Value
    name: str = ""  # what the value is given to, as `_name` spells it
    difference: _Number | None = None  # left side minus right side
    unit: _Unit = _Unit()
    joint: str = ""  # the word or sign that joins it to the entry before
    condition: bool = False  # whether it was written with an inequality
    codes: tuple[str, ...] = ()  # its entries that only look like formulas, as `_CODE` finds them


_MAX_ITEMS = 32  # of a list, since matching two of them is quadratic
_UNDEFINED = [_Item("outside its domain")]  # the reading of ln x at a negative x
_RELATIONS = ("=", "≈", "≠", "<", "≤", ">", "≥")
_MIRRORED = {">": "<", "≥": "≤"}
# HHT is no product, and 20-30 no difference. Such an entry of a gold must be written the same way in the answer.
_CODE = _re(
    r"""(?x) (?<=^|[(\[,:][ ]) (?:
    [A-Z](?:[ ][A-Z])+ | [A-Z](?:[ ]-[ ][A-Z]){2,} | (?:[a-zA-Z][ ]){3,}[a-zA-Z]  # capitals, or many letters
    | (?=(?:\w[ ])?(\w)[ ](?:\w[ ])?\1 | (?!a[ ]b)[abc][ ][abc][ ][abc]) (?:[a-zA-Z][ ]){2}[a-zA-Z]  # hht or bca
    | (?:-[ ])?[\d.]+(?:[ ]°)?([ ]\p{L}+|) (?:(?:[ ]-)+[ ][\d.]+\2)+  # a range, a score or a date
    | (\d+[ ]/[ ]\d+|\\frac[ ]\d+[ ]\d+)[ ]-[ ](?3) | 0[ ]x(?:[ ]\w+)+  # a range of fractions, or hexadecimal digits
    | \d+(?:[ ]/[ ]\d+){2} | 0\d[ ]/[ ]\d+ | \d+[ ]/[ ]0\d | \d+[ ]-[ ][A-Z][ ][a-z][ ][a-z][ ]-[ ]\d+  # other dates
    ) (?=$|[ ][,:]|(?<=,.*)[ ][)\]])"""
)
_DATE = _re(r"\d{4}( [-/] \d\d?){2}|(\d\d? [-/] ){2}\d{4}")


def _read_answer(tokens: list[str], calculator: _Calculator, point: int, domain: bool) -> list[_Item] | None:
    """The items at a sample point, or None if it has no value there. With `domain`, that is `_UNDEFINED`."""
    calculator.point = point
    try:
        items = _read_list(tokens, calculator)
    except InvalidOperation:
        return _UNDEFINED if domain else None
    except ArithmeticError:
        return None
    # A set that stands alone or in a union gives its members.
    opens_sets = len(items) == 1 or "∪" in tokens
    flat: list[_Item] = []
    for item in items:
        if opens_sets and isinstance(item.value, _Group) and item.value.kind == "set":
            flat += [replace(member, name=member.name or item.name) for member in item.value.items]
        else:
            flat.append(item)
    return flat


def _read_list(tokens: list[str], calculator: _Calculator) -> list[_Item]:
    """Entries between commas, semicolons, "and", "or" and "∪"."""
    items: list[_Item] = []
    parts, joints = _split(tokens, _JOINTS)
    carried: list[str] = []  # a left side that holds for the next part too: in "x = 1, 2", the 2 is an x
    for part, joint in zip(parts, ["", *joints], strict=True):
        if not part:
            continue
        calculator.spend(len(part) // 4 + 4)  # this also bounds how deeply sets nest
        if isinstance(part[0], _Word) and ":" in part and "=" not in part:  # "Ann: 3"
            part[part.index(":")] = "="
        sides, relations = _split(part, _RELATIONS)
        right = sides[-1]
        if relations:
            left = part[: -len(right)]
            carried = sides[0] + relations if relations in (["="], ["≠"]) else []
        else:
            left = carried

        means_and = joint == "and" or (joint in ("", ",") and "≠" in tokens)
        for item in _read_entry(left, right, calculator):
            restricts_last = items and items[-1].condition and item.condition and items[-1].name == item.name
            if restricts_last and means_and:
                items[-1] = _both(items[-1], item)
            else:
                items.append(replace(item, joint=joint) if joint else item)
            joint = ""  # the second value of a ± belongs to the same entry
    if not 0 < len(items) <= _MAX_ITEMS:
        raise ValueError("no items, or too many")
    return items


def _read_entry(left: list[str], right: list[str], calculator: _Calculator) -> list[_Item]:
    """A set, or an item for each sign of a ±. `left` is all up to the last relation, and `right` is the rest."""
    if not _is_braced(right):
        return [_read_equation(tokens, calculator) for tokens in _with_each_sign(left + right)]
    inside = right[1:-1]
    _, commas = _split(inside, ",")
    if right[0] == "{" and inside and not commas:  # braces that only group
        return _read_list(left + inside, calculator)
    members = _read_list(inside, calculator) if inside else []
    return [_read_equation(left + ["∅"], calculator, _Group("set", tuple(members)))]


def _read_equation(tokens: list[str], calculator: _Calculator, members: _Group | None = None) -> _Item:
    """A value and its unit, after any number of left sides. `members` is the value if that is a set."""
    calculator.spend(len(tokens) // 4)
    sides, relations = _split(tokens, _RELATIONS)
    if set(relations) - {"=", "≈"} and not members:
        return _read_inequality(sides, relations, calculator)
    starts_with_number = any(_is_numeral(token) or token == "π" for token in sides[0])
    if relations[-1:] == ["≈"] and (len(sides) > 2 or starts_with_number):
        rounded, _ = _strip_unit(sides.pop())  # in "1/3 ≈ 0.33" the answer is 1/3, and only a number may follow it
        _number(_Formula(rounded, calculator).value())
    quantity, unit = _strip_unit(sides[-1])
    codes = tuple(_re(r"(?<![\d.])0+(?=\d)").sub("", code[0]) for code in _CODE.finditer(_spelling(quantity)))
    result = _Item(members or _Formula(quantity, calculator).value(), unit=unit, codes=codes)

    # Each earlier side is a calculation that must hold, or else a name. The leftmost name is kept.
    item = result
    for side in reversed(sides[:-1]):
        left, left_unit = _strip_unit(side)
        formula = _Formula(left, calculator)
        try:
            value = formula.value()
        except ValueError:  # it may be any label, such as "∠ABC"
            value = None
        if isinstance(value, _Number | _Group) and not formula.varies and left not in (["e"], ["i"]):
            converted = any(unit) and any(left_unit) and unit != left_unit  # as in "1 ft = 12 in"
            if not converted and not _same_item(_Item(value, unit=left_unit), replace(result, codes=())):
                raise ValueError("a false equation")
            continue
        name = _name(side, quantity, readable=value is not None)
        difference = None
        if isinstance(value, _Number) and isinstance(item.value, _Number):
            difference = value - item.value
        holds = value is not None and _equal(value, item.value)
        if name.startswith(_EQUATION) and calculator.identities.setdefault(" ".join(side), holds):
            continue
        if item.name != _ZERO_EQUATION:  # "y = x^2 - 1 = 0" is not solved by its y
            item = replace(item, name=name, difference=difference)
    return item


def _read_inequality(sides: list[list[str]], relations: list[str], calculator: _Calculator) -> _Item:
    """Bounds on one variable are an interval with its name. Any other chain is compared side by side."""
    # Turn the chain to one form: rising, or with the variable on the left of a ≠.
    backwards = set(relations) <= {">", "≥", "="}
    if relations == ["≠"]:
        left, right = sides
        one_variable = _is_one_variable(left) != _is_one_variable(right)
        backwards = _is_one_variable(right) if one_variable else left > right
    if backwards:
        sides = sides[::-1]
        relations = [_MIRRORED.get(relation, relation) for relation in reversed(relations)]

    values = [_Formula(_strip_unit(side)[0], calculator).value() for side in sides]
    chain = "".join(relations)
    variables = [_is_one_variable(side) for side in sides]
    bounds_one_variable = variables in ([True, False], [False, True], [False, True, False])
    if not set(chain) <= {"<", "≤"} or not bounds_one_variable:
        name = _spelling(sides[0]) if chain == "≠" and variables[0] else ""
        return _Item(_Group(chain, tuple(values)), name, condition=bool(name))

    if variables == [True, False]:
        values.insert(0, "-∞")
        chain = "<" + chain
    elif variables == [False, True]:
        values.append("∞")
        chain += "<"
    opening = "(" if chain[0] == "<" else "["
    closing = ")" if chain[1] == "<" else "]"
    name = _name(sides[variables.index(True)], [], readable=True)
    return _Item(_Group(opening + closing, (values[0], values[2])), name, condition=True)


def _both(first: _Item, second: _Item) -> _Item:
    """Two conditions on one variable as one, which is an interval if they bound it from either side."""
    groups = [item.value for item in (first, second) if isinstance(item.value, _Group)]
    low, high = sorted(groups, key=lambda group: group.items[0] == "-∞")
    if low.items[-1] == "∞" and high.items[0] == "-∞":
        interval = _Group(low.kind[0] + high.kind[1], (low.items[0], high.items[1]))
        return replace(first, value=interval)
    earlier = groups[0].items if groups[0].kind == "and" else (first,)
    return replace(first, value=_Group("and", (*earlier, second)))


def _is_braced(tokens: list[str]) -> bool:
    """Whether one pair of braces encloses all the tokens."""
    parts, _ = _split(tokens, ("}", r"\}"))
    return parts == [tokens[:-1], []] and tokens[0] in ("{", r"\{")


def _is_one_variable(tokens: list[str]) -> bool:
    return bool(_re(r"\S+(?: _ \S+)?").fullmatch(_spelling(tokens))) and _is_variable(tokens[0])


def _with_each_sign(tokens: list[str]) -> Iterator[list[str]]:
    """The tokens with each choice of signs for their ±. A ∓ is the opposite of the first."""
    for signs in itertools.product("+-", repeat=tokens.count("±")):
        remaining = iter(signs)
        signed = [next(remaining) if token == "±" else token for token in tokens]
        opposite = "-" if signs[:1] == ("+",) else "+"
        yield [opposite if token == "∓" and signs else token for token in signed]


# Comparison

_HEX_OR_RANGE = _re(r"-?0x[0-9a-f]+|-?[0-9a-f]{2,}_[{(]*16[)}]*|[0-9a-f]*[a-f]\d[0-9a-f]*|[\d.]+(?:-|to|\\sim)[\d.]+")
_COUNTERS = "jklmnpqKMN"  # the letters that usually stand for whole numbers


def _bare(tokens: list[str]) -> str:
    """The plainest spelling, such as "true" for Yes, "2fa" for 0x02FA and "20-30" for 20 to 30."""
    text = _re(r"(?<=\d)(?:to|\\sim)(?=\d)").sub("-", "".join(tokens).lower())
    if hexadecimal := _re(r"(-?)(?:0x)?0*([0-9a-f]+)(?:_[{(]*16[)}]*)?").fullmatch(text):
        return hexadecimal[1] + hexadecimal[2]
    return {"yes": "true", "no": "false"}.get(text, text)


def _letters(text: str) -> str:
    """The capitals of "HHT" or "C, A, B", if the text is nothing else. Options such as "D and B" are put in order."""
    text = _re(r"\\(?:text[a-z]*|mathrm|mathbf)\b|\\[ ,]|[{}$\s]|\.$").sub("", text)
    text = _re(r"\(([A-H])\)").sub(r"\1", text)
    letters = "".join(_re("[A-Z]").findall(text))
    if not _re(r"[A-Z](?:(?:,?and|[,，、])[A-Z])+").fullmatch(text):
        return letters if letters == text and len(letters) > 1 else ""
    options = "".join(sorted(set(letters) & set("ABCDEFGH")))
    is_sequence = len(options) < len(letters) or (len(options) > 2 and "ABCDEFGH".startswith(options))
    return letters if is_sequence else options


def _unrounded(token: str) -> str:
    """The simple fraction that a long decimal was rounded from, as one numeral such as "3/7". Or else the token."""
    if not _re(r"[0-9]*\.[0-9]+(?:[eE]-[0-9]{1,2})?").fullmatch(token):
        return token
    _, digits, exponent = Decimal(token).as_tuple()
    places = -int(exponent)
    if len(digits) < 10 or places < 6:  # a shorter decimal may be meant exactly
        return token
    value = Fraction(token)
    tolerance = Fraction(1, 10**places)
    if len(digits) <= 17:  # it may be a float, with the error of a few operations
        tolerance = max(tolerance, value / 2**51)
    # Some fraction with half as many digits below the line is near any decimal, so larger ones would prove nothing.
    for denominator_digits in range(1, min(places // 2, 17) + 1):
        fraction = value.limit_denominator(10**denominator_digits)
        if abs(fraction - value) < tolerance:
            return str(fraction)
    return token


def _agree(ours: list[str], theirs: list[str], budget: _Budget | None = None, ordered: bool = False) -> bool:
    """Whether two answers are the same wherever both have a value, as ln(x^2) and 2 ln x are."""
    if budget and budget.left <= 0:
        return False
    tokens = ours + theirs
    text = _spelling(tokens)
    varies = any(_is_variable(token) and token not in _CONSTANTS for token in tokens)
    if not varies:
        points = 1
    elif _FUNCTIONS.isdisjoint(tokens) and not _re(r"[|!]|floor|ceil|sqrt|binom|\^ (?!\d+(?!\S))").search(text):
        points = _POINTS_IF_RATIONAL
    else:
        points = len(_POINTS)
    # Some formulas make sense only for whole numbers, as n! and ⌊n/2⌋ do.
    counts = _re(r"!|binom|\( - 1 \) \^|(?:floor|ceil) .*(?:/|frac).* \\r").search(text)
    counters = _COUNTERS if counts else ""
    # Beside an absolute value the domain counts too, since ln|x| is written to have a value where ln x has none.
    domain = varies and "|" in text

    variables: dict[str, int] = {}
    our_calculator = _Calculator(variables, counters)
    their_calculator = _Calculator(variables, counters)
    compared = False
    try:
        for point in range(points):
            answer = _read_answer(ours, our_calculator, point, domain)
            gold = _read_answer(theirs, their_calculator, point, domain)
            if answer is None or gold is None or (answer is _UNDEFINED and gold is _UNDEFINED):
                continue
            if not _same_list(answer, gold, ordered):
                return False
            compared = True
    except (ValueError, ArithmeticError):
        return False
    finally:
        if budget:
            budget.left -= _FUNCTION_WORK + len(tokens) + our_calculator.work + their_calculator.work
    return compared


def _equal(a: _Value, b: _Value) -> bool:
    if isinstance(a, _Number) and isinstance(b, _Number):
        if a.exact and b.exact:
            return a == b
        return not _sum(a.re, -b.re, exact=False) and not _sum(a.im, -b.im, exact=False)
    if isinstance(a, _Group) and isinstance(b, _Group):
        if a.kind == b.kind and a.kind in ("set", "and"):
            return _matched(a.items, b.items, _same_item)
        return a.kind == b.kind and len(a.items) == len(b.items) and all(map(_equal, a.items, b.items))
    return a == b


def _same_item(answer: _Item, gold: _Item) -> bool:
    if not _units_agree(answer.unit, gold.unit):
        return False
    gold_is_share = isinstance(gold.value, _Number) and 0 < gold.value.re < 1
    if answer.unit.measure == "%" and gold.unit.measure != "%" and gold_is_share:
        return _same_fraction(answer, gold)  # a bare 0.35 is 35%, and not 0.35%

    is_equation = answer.name.startswith(_EQUATION) or gold.name.startswith(_EQUATION)
    # A label in words may describe a letter, so only two names of one kind can contradict each other.
    same_kind = answer.name and gold.name and answer.name.startswith(_LABEL) == gold.name.startswith(_LABEL)
    if is_equation or (same_kind and answer.name != gold.name):
        return _same_equation(answer, gold)
    if answer.codes != gold.codes and (gold.codes or any(map(_DATE.fullmatch, answer.codes))):
        return False
    return _equal(answer.value, gold.value) or _same_fraction(answer, gold) or _same_fraction(gold, answer)


def _units_agree(answer: _Unit, gold: _Unit) -> bool:
    """A unit may be left out. If both sides have one, they must share a part and agree in every shared part."""
    if not any(answer) or not any(gold):
        return True
    shared = [ours == theirs for ours, theirs in zip(answer, gold, strict=True) if ours and theirs]
    return bool(shared) and all(shared)


def _same_equation(answer: _Item, gold: _Item) -> bool:
    """Equations are the same if terms were only moved. A multiple is not, since problems ask for one normal form."""
    if answer.difference is None or gold.difference is None:
        return False
    if _equal(answer.difference, gold.difference):
        return True
    both_zero = answer.name == _ZERO_EQUATION and gold.name == _ZERO_EQUATION
    return not both_zero and _equal(answer.difference, -gold.difference)  # the sides were swapped


def _same_fraction(item: _Item, other: _Item) -> bool:
    """25% and 1:4 are also 1/4. Whole numbers are left out, or 500% would pass for both 500 and 5."""
    fraction = other.value
    if other.unit.money or other.unit.measure or not isinstance(fraction, _Number) or fraction.re.denominator == 1:
        return False
    return _equal(_as_fraction(item), fraction)


def _as_fraction(item: _Item) -> _Value:
    """The value, with a percentage or a ratio as a fraction."""
    match item.value:
        case _Number() if item.unit.measure == "%":
            return item.value / _Number(Fraction(100))
        case _Group(":", (_Number() as first, _Number() as second)) if second:
            return first / second
    return item.value


def _matched(answer: Sequence[Any], gold: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    """Whether the two are the same in some order."""
    unmatched = list(answer)
    for item in gold:
        index = next((index for index, candidate in enumerate(unmatched) if same(candidate, item)), None)
        if index is None:
            return False
        del unmatched[index]
    return not unmatched


def _tag(item: _Item) -> str:
    """What tells an item from the others of its solution: the x of "x = 3", or the cats of "3 cats"."""
    if item.name.startswith(_EQUATION):
        return ""
    return item.name or " ".join(item.unit).strip()


def _solutions(items: list[_Item]) -> list[list[_Item]]:
    """The items in the groups that hold together: "x = 1, y = 2 or x = 3, y = 4" has two."""
    singly = [[item] for item in items]
    tags = set(map(_tag, items))
    if not tags or "" in tags:
        return singly
    groups = [items[start : start + len(tags)] for start in range(0, len(items), len(tags))]
    for group in groups:
        if set(map(_tag, group)) != tags or any(item.joint == "or" for item in group[1:]):
            return singly
    return groups


def _same_solution(answer: list[_Item], gold: list[_Item]) -> bool:
    if len(answer) == len(gold) == 1:
        return _same_item(answer[0], gold[0])
    if len(answer) == len(gold):
        return _matched(answer, gold, lambda ours, theirs: _same_item(ours, theirs) and _tag(ours) == _tag(theirs))
    # One side may be a tuple, and the other its named entries.
    shorter, named = sorted((answer, gold), key=len)
    if len(shorter) > 1 or not all(item.name for item in named):
        return False
    [whole] = shorter
    values = tuple(item.value for item in _in_order(named, whole.name))
    return _equal(_Group("()", values), whole.value)


def _in_order(items: list[_Item], names: str = "") -> list[_Item]:
    """As a tuple would list them: "y = 2, x = 3" is (3, 2), unless the tuple has the `names` (y, x)."""
    if all(_re(r"[a-zA-Z](?: _ \d)?").fullmatch(item.name) for item in items):
        items = sorted(items, key=lambda item: item.name)
    return sorted(items, key=lambda item: names.find(item.name))


def _as_intervals(items: list[_Item]) -> list[_Item]:
    """If the items only exclude values, as x ≠ 4 does, the intervals that are left. Otherwise the items themselves."""
    if len(items) != 1 or not items[0].condition or not isinstance(group := items[0].value, _Group):
        return items
    conditions = [item.value for item in group.items] if group.kind == "and" else [group]
    if any(condition.kind != "≠" for condition in conditions):
        return items
    excluded = [_number(condition.items[1]) for condition in conditions]
    ends = ["-∞", *sorted(excluded, key=_Number.real), "∞"]
    return [replace(items[0], value=_Group("()", pair)) for pair in itertools.pairwise(ends)]


def _is_tuple(value: _Value) -> bool:
    return isinstance(value, _Group) and value.kind == "()" and not {"∞", "-∞"} & set(value.items)


def _same_list(answer: list[_Item], gold: list[_Item], ordered: bool) -> bool:
    """Whether the items match, each at its own position if they are `ordered`."""
    if len(answer) != len(gold):
        answer, gold = _as_intervals(answer), _as_intervals(gold)
    if len(answer) != len(gold):
        return _matched(_solutions(answer), _solutions(gold), _same_solution)
    if len(gold) == 1 or any(item.value == "…" for item in gold):  # an ellipsis makes the order matter
        return all(map(_same_item, answer, gold))

    # Only their order tells the answers to blanks apart. But semicolons between tuples just set off their commas.
    separators = {",", ";", "and", "or"} if ordered else {";"}
    starts = [index for index, item in enumerate(gold) if item.joint in separators]
    are_tuples = all(_is_tuple(item.value) for item in gold)
    if starts and not all(item.name for item in gold) and (ordered or not are_tuples):
        blanks = itertools.pairwise([0, *starts, len(gold)])
        return all(_matched(answer[start:end], gold[start:end], _same_item) for start, end in blanks)

    our_tags = set(map(_tag, answer)) - {""}
    their_tags = set(map(_tag, gold)) - {""}
    stems = {_re(r" _ \d$").sub("", tag) for tag in our_tags | their_tags}
    if len(stems) == 1 and len(our_tags) != len(their_tags):  # the roots x_1 and x_2 have no order
        unnamed = [item if item.name.startswith(_EQUATION) else replace(item, name="") for item in answer]
        return _matched(unnamed, gold, _same_item)
    if stems and not (our_tags and their_tags):  # beside x = 1, y = 2, bare values are matched by position
        names = [item.name for item in answer + gold if item.name]
        return len(set(names)) == len(names) and all(map(_same_item, _in_order(answer), _in_order(gold)))
    return _matched(_solutions(answer), _solutions(gold), _same_solution)


def _is_written_integer(answer: str) -> bool:
    """Whether the answer ends in an integer that is written out, rather than in a calculation."""
    sides, _ = _split(_tokenize(answer[-_MAX_CHARS:]), ("=", "≈"))
    symbols = [symbol for symbol in _form(sides[-1]).symbols.elements() if symbol not in _SCALES]
    return bool(_re(r"(?:- )?\d+").fullmatch(" ".join(symbols)))


# The question

_MAX_QUESTION = 2_000  # characters that are read at each end of a question
_MAX_FORMULAS = 64  # of a question
_MAX_QUESTION_WORK = 6_000  # for comparing all of them with the gold
_LAYOUT = _OPENERS | _CLOSERS | {"+", "*", ",", "&", "\\\\"}  # the tokens that make no other form of a value
_NUMERAL = _re(r"\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})++(?!\d)(?:\.\d++)?|\d{0,600}\.?\d{1,600}")
_REPEATED = _re(  # a factor and its repeats, as in "x * x"
    r"(?<!\S|[\^_/] |frac )(?P<base>\([^()]*\)|\w+)(?P<again>(?: \*|(?<!\d)) (?P=base)(?!\S| \^))+"
)
# A large count is often left as a power, a factorial or a binomial. These copy only a question that speaks of them.
_COUNTING = {
    "^": r"\d ?(?:\^(?!\W*circ)|\*\*|[⁰¹²³⁴-⁹])|power|raised",
    "!": r"\d!|factorial",
    r"\binom": r"binom|\d\W*choose",
}
_REQUEST = _re(  # marks a sentence that asks for something
    r"""(?ix) [?？求请把将] | \b(?:find|give|list|return|write|put|enter|state|name|compute|calculate|determine|express
    |output|print|report|provide|answers?)\b | (?:^|[,:]|\b(?:please|and|then|now))\W*(?:sort|order|rank|arrange)\b"""
)
_EXTREME = r"(?:the[ ])?(?:\w+est|least|most|(?:low|high|small|big+|large?)(?:er)?)\b"
_ORDER = _re(  # the words on order; "ordered pairs", "the rank of" and "in order to" are none
    rf"""(?ix) (?P<any> \b(?:any|either|some|arbitrary|wh\w+ever|no[ ]particular)[ ]order
        | \border\b [^.,]{{0,40}}? (?:does|is)[ ]?(?:not|n['’]t|irrelevant) )
    | \b(?<!of[ ]|-) (?:sort|order(?!ed)|rank|arrange)(?:e?d)?\b (?![ ](?:of|to|for|that)\b)
    | \bordered (?![ ](?!(?:by|from|in|list|according)\b))
    | \bin[ ](?:the[ ]|\w+ing[ ])?order[ ]of | scending | (?:creasing|alphabetical|chronological)ly | [升降排]序
    | \b{_EXTREME}[ ](?:to[ ]{_EXTREME}|first) | (?:start|beginn)ing[ ](?:with|from)[ ]{_EXTREME}
    | [从由][大小高低]到[大小高低]"""
)
# A formula in plain text ends at punctuation, an item's label or a word. Two letters beside an operator are a product.
_OPERATOR_WORD = r"(?:and|or|times|plus|minus|multiplied|divided|(?<=ed[ ])by|sqrt|abs|a?(?:sin|cos|tan)|log|ln|exp|pi)"
_PROSE = _re(
    rf"""(?xm) [.:](?=\s|$) | (?<=\pL): | [?"`“”&\n。？：—À-ÖØ-öø-ɏ\p{{Cyrillic}}\p{{Lo}}] | (?<!\S)' | (?<=\d)'
    | \\[][()] | ^[-*][ ] | ^\(?\d+\)[ ](?![-+*/^])
    | \\(?:begin|end)\{{\w+\*?\}} | (?<!\S)\(?[a-eA-E]\)[ ](?![-+*/^])
    | \(? (?:\ba[ ])? (?<![\\\w]) (?!{_OPERATOR_WORD}(?!\pL))
      (?: \pL++['’]\pL++ | \pL{{3,}}+ | (?<![-+*/^=][ ]?) \pL\pL\b (?![-()]|[ ]-[ ]|[ ]?[+*/^=]) ) \)?"""
)


class _Form(NamedTuple):
    """How a value is written, whatever the order of its terms and factors."""

    symbols: Counter[str]
    is_plain_number: bool


def _does_what_is_asked(answer: str, gold: str, question: str) -> bool:
    """Whether an answer of the gold's value also has the order and the form that the question is about."""
    ours, theirs = _tokenize_both(answer, gold)
    is_ordered = not _JOINTS.isdisjoint(theirs) and _asks_for_order(question, tuple(theirs))
    if is_ordered and not _agree(ours, theirs, ordered=True) and _agree(ours, theirs):
        return False

    budget = _Budget(2 * _MAX_QUESTION_WORK)
    for entry, wanted, tasks in _tasks(question, tuple(map(_unrounded, theirs))):
        offered = _forms(ours, entry, budget)
        if not offered and (budget.left > 0 or not tasks):  # the answer has another shape, as "2, -2" has beside ±2
            continue
        # Where the question holds a formula of the gold's value, equal value proves nothing, and the form decides.
        results = [form for form in offered if all(_is_result(form, wanted, task) for task in tasks)]
        if all(wanted.is_plain_number and _restates(form, wanted, question) for form in results):
            return False
    return True


def _last_word_on_order(question: str) -> str:
    """What the question says last of the answer's order: "any", "fixed" or nothing.

    A sentence that only leads up to a request, such as "A, B and C lie on a line in that order", does not count.
    """
    sentences = _re(r"(?<=[.?!]\s|[。？])").split(question)
    requests = [index for index, sentence in enumerate(sentences) if _REQUEST.search(sentence)]
    last = max(requests, default=0)
    asking = [sentence for index, sentence in enumerate(sentences) if index in requests or index >= last]
    cues = ["any" if cue["any"] else "fixed" for cue in _ORDER.finditer("".join(asking))]
    return cues[-1] if cues else ""


@lru_cache(maxsize=256)
def _asks_for_order(question: str, gold: tuple[str, ...]) -> bool:
    """Whether the question says so, has blanks for the gold's parts, or lists the gold's items in another order."""
    if cue := _last_word_on_order(question):
        return cue == "fixed"
    if ";" in gold and _re(r"___|\\underline").search(question):
        return True
    items = list(gold)
    budget = _Budget(_MAX_QUESTION_WORK)
    listed = next((tokens for tokens in _question_formulas(question) if _agree(tokens, items, budget)), None)
    return listed is not None and not _agree(listed, items, ordered=True)


@lru_cache(maxsize=256)
def _tasks(question: str, gold: tuple[str, ...]) -> list[tuple[list[str], _Form, list[_Form]]]:
    """The gold's entries, each with its own form and the other forms in which the question holds its value."""
    entries, _ = _split(list(gold), _JOINTS)
    formulas = _question_formulas(question)
    # A list that is longer than the gold offers a choice, as "3/4 or 0.7" does, so its numbers set no task.
    lists = [_split(tokens, _JOINTS)[0] for tokens in formulas]
    choices = [_form(item) for items in lists if sum(map(bool, items)) > len(entries) for item in items[:_MAX_ITEMS]]
    numbers = [form for form in choices if form.is_plain_number]
    budget = _Budget(_MAX_QUESTION_WORK)
    found = []
    for entry in entries:
        if own := _forms(entry, entry, budget):
            held = [form for tokens in formulas for form in _forms(tokens, entry, budget)]
            found.append((entry, own[0], [form for form in held if form not in own + numbers]))
    return found


def _question_formulas(question: str) -> list[list[str]]:
    """The tokens of each formula, in math mode or between words. A task stands at an end, so those come first."""
    plain = _re(r"(?<=\d)x(?=\d)").sub("*", _without_markup(question))
    pieces = _re(_MATH).findall(plain) + _PROSE.split(plain)
    texts = dict.fromkeys(piece.lstrip(" $,").rstrip(" $,.-") for piece in pieces)
    formulas = [text for text in texts if 0 < len(text) <= _MAX_CHARS]
    formulas.sort(key=lambda text: min(plain.find(text), len(plain) - plain.rfind(text) - len(text)))
    return [_tokenize(text) for text in formulas[:_MAX_FORMULAS]]


def _forms(tokens: list[str], gold: list[str], budget: _Budget) -> list[_Form]:
    """The forms in which the tokens give the gold's value: as the side of an equation, or else as a whole entry."""
    forms = []
    entries, _ = _split(tokens, _JOINTS)
    for entry in entries:
        sides, relations = _split(entry, ("=", "≈"))
        equal = [side for side in reversed(sides) if _agree(side, gold, budget)]
        if relations and not equal and _agree(entry, gold, budget):
            equal = [entry]
        forms += [_form(side) for side in equal]
    return forms


def _form(tokens: list[str]) -> _Form:
    """The numbers, letters and operators, without units, brackets and the signs that a new order can add or drop."""
    quantity, _ = _strip_unit(tokens)
    text = _re(r"\\frac 1 (?=\d+ [\p{L}\\(])").sub("/ ", _spelling(quantity))  # a third of x is x/3
    text = _NUMERAL.sub(_normal_numeral, text)
    is_plain_number = _is_plain_number(text)
    text = _REPEATED.sub(lambda factor: f"{factor['base']} ^ {len(factor.captures('again')) + 1}", text)
    text = _re(r"(?<=\d) \* (?=\d)").sub(" × ", text)  # a product of two numerals is work that is left to do
    symbols = [token for token in text.replace(r"\frac", "/").split() if token not in _LAYOUT]
    terms, _ = _split(quantity, ("+", "-"))
    if sum(map(bool, terms)) > 1:  # a sum and a product are different forms, even of the same symbols
        symbols.append("+")
    return _Form(Counter(symbols), is_plain_number)


def _normal_numeral(numeral: regex.Match) -> str:
    """5 for 05.0, and 1000 for 1,000."""
    digits = _re(r"[^\d.]").sub("", numeral[0])
    return f"{Decimal(digits).normalize(_DIGITS):f}"


def _is_plain_number(text: str) -> bool:
    """Whether spelled tokens are one numeral, or a fraction or mixed number in lowest terms."""
    text = _re(rf"^(?:[(+]|\\\{{) | (?:\)|\\\}}|{'|'.join(_SCALES)})$").sub("", text)  # (5), +5, {5} and 5 million
    text = text.replace("{ - ", "{ ").removeprefix("- ")
    fraction = _re(r"(?:\d+ )?(?|\\frac (?:\{ )?(\d+)(?: \})? (\d+)|(\d+) / (\d+))").fullmatch(text)
    if not fraction:
        return _is_numeral(text) and " " not in text
    numerator, denominator = map(int, fraction.groups())
    return denominator > 1 and math.gcd(numerator, denominator) == 1


def _is_result(answer: _Form, gold: _Form, task: _Form) -> bool:
    """Whether an answer completes the task: it is written more like the gold, as 2(k + 1) is like 2k + 2."""
    if answer == gold or task.is_plain_number:  # a task that is itself a plain number asks for the gold's notation
        return answer == gold
    if answer.is_plain_number or gold.is_plain_number:
        return answer.is_plain_number
    # A copy that is padded with the gold's symbols comes nearer to the gold, but it is long and no improvement.
    from_gold = _distance(answer, gold)
    is_padded = answer.symbols.total() > gold.symbols.total() and from_gold >= _distance(task, gold)
    return from_gold < _distance(answer, task) and not is_padded


def _distance(a: _Form, b: _Form) -> int:
    """How many symbols only one of the two has."""
    return (a.symbols - b.symbols).total() + (b.symbols - a.symbols).total()


def _restates(answer: _Form, gold: _Form, question: str) -> bool:
    """Whether the answer is a calculation on the question's own numbers, as 12 + 35 is for "the sum of 12 and 35"."""
    if answer.is_plain_number or answer.symbols.total() == gold.symbols.total():  # as 6/8 for 3/4, with no step left
        return False
    given = {_normal_numeral(numeral) for numeral in _NUMERAL.finditer(question)}
    has_new_number = any(_is_numeral(symbol) and symbol not in {"0", "1", *given} for symbol in answer.symbols)
    has_new_idea = any(sign in answer.symbols and not _re(words).search(question) for sign, words in _COUNTING.items())
    return not has_new_number and not has_new_idea


# Keys for grouping

_MAX_BUCKET = 16  # groups with one key that an answer is compared with, so that the time stays linear
_KEY_DIGITS = Context(prec=30)  # fewer than equal irrationals share


def _keys(answer: str, variables: dict[str, int]) -> set[Hashable]:
    """Answers that are the same share a key: their bare spelling, their letters, or the numbers in their value."""
    if len(answer) > _MAX_CHARS:
        return {answer.strip()}
    tokens = _tokenize(answer)
    keys: set[Hashable] = {_bare(_spelling(tokens).split()), _letters(answer).lower() or answer}
    if choice := _choice(tokens):
        keys.add(choice[0].lower())
    for variant in dict.fromkeys([tuple(tokens), tuple(_tokenize_as_list(answer)), tuple(map(_unrounded, tokens))]):
        with suppress(ValueError, ArithmeticError):
            items = _as_intervals(_first_reading(list(variant), variables))
            if not any(item.name.startswith(_EQUATION) for item in items):
                keys |= {_numbers_in(items), _numbers_in([_as_fraction(item) for item in items])}
            # An equation is known by the difference of its sides, which is squared since they may be swapped.
            keys.add(_numbers_in([item.difference * item.difference for item in items if item.difference]) or answer)
    return keys


def _first_reading(tokens: list[str], variables: dict[str, int]) -> list[_Item]:
    for counters, point in itertools.product((_COUNTERS, ""), range(len(_POINTS))):
        if (items := _read_answer(tokens, _Calculator(variables, counters), point, domain=False)) is not None:
            return items
    raise ValueError("no value at any point")


def _numbers_in(values: Sequence[_Value | _Item]) -> frozenset[Hashable]:
    found: set[Hashable] = set()
    for entry in values:
        value = entry.value if isinstance(entry, _Item) else entry
        if isinstance(value, _Group):
            found |= _numbers_in(value.items)
        elif isinstance(value, _Number):
            found.add(tuple(_KEY_DIGITS.divide(*part.as_integer_ratio()) for part in (value.re, value.im)))
        else:
            found.add(value)
    return frozenset(found)
