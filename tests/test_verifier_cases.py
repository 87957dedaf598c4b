"""Kinds of answer that a verifier easily gets wrong, as listed cases and as a property."""

import itertools
import json
import random
from pathlib import Path

import pytest

from reward import is_correct

CASES = Path(__file__).parent / "verifier_cases"


def listed_cases(name):
    questions = [""]
    previous = ""
    for line in (CASES / name).read_text(encoding="utf-8").splitlines():
        if line.startswith("?"):
            if not previous.startswith("?"):
                questions = []
            questions.append(line[2:].replace("⏎", "\n"))
        elif line.startswith(("+", "-")):
            gold, *answers = (cell.strip() for cell in line[1:].split("¦"))
            for question, answer in itertools.product(questions, answers):
                response = answer[1:].replace("⏎", "\n") if answer[0] == "»" else f"So $\\boxed{{{answer}}}$."
                yield response, gold, question, line[0] == "+"
        previous = line


def whole_responses():
    rows = map(json.loads, (CASES / "responses.jsonl").read_text(encoding="utf-8").splitlines())
    return [(row["response"], row["gold"], row.get("question", ""), row["correct"]) for row in rows]


@pytest.mark.parametrize(
    "response, gold, question, correct",
    [*whole_responses(), *listed_cases("answers.txt"), *listed_cases("questions.txt")],
)
def test_cases(response, gold, question, correct):
    assert is_correct(response, gold, question=question) == correct
    assert correct or not is_correct(response, gold, strict=False, question=question)


# A form is a list of slots, a slot a list of meanings, and a meaning a list of its spellings.
SIGN = [["", "+"], ["-", "−"]]
PLUS = [["+", " + "], ["-", " − "]]
LESS = [["<", r" \lt "], [r" \le ", r" \leq ", "≤", "<="]]
LEFT = [["(", r"\left("], ["[", r"\left["]]
RIGHT = [[")", r"\right)"], ["]", r"\right]"]]
COMMA = [[", ", r",\ ", r" \text{ and } "]]
UNIT = [
    [r"\text{ cm}", " cm", r"\,\mathrm{cm}", r"\text{ centimeters}"],
    [r"\text{ cm}^2", r"\text{ square centimeters}", r"\mbox{ cm}^{2}"],
    [r"\text{ km/h}", r"\text{ kilometers per hour}"],
    [r"\text{ km/s}", r"\,\mathrm{km\,s^{-1}}"],
    [r"\text{ weeks}", " weeks"],
    [r"\text{ years}", r"\text{ yr}"],
]
WORD = [[rf"\text{{ {word}}}", f" {word}", rf"\textbf{{ {word.title()}}}"] for word in ("north", "south", "profit")]


def fixed(*spellings):
    return [list(spellings)]


def forms(rng):
    u, v, w = rng.sample("abcmnprtxyz", 3)
    name = [[letter, f" {letter} "] for letter in (u, v)]
    other = [[w], [w + "_1", w + "_{1}", w + "₁"]]
    a, b, c, d = (
        [[str(k), f"{k}.0", rf"\frac{{{2 * k}}}{{2}}", rf"\sqrt{{{k * k}}}"] for k in (n, n + 1)]
        for n in sorted(rng.sample(range(2, 99, 2), 4))
    )
    wrapped = [
        [rf" \cdot {u}", f"*{u}"],
        [f"|{u}|", rf"\left|-{u}\right|", rf"\sqrt{{{u}^2}}"],
        [rf"\lfloor {u} \rfloor", f"⌊{u}⌋"],
        [rf"\lceil {u} \rceil", f"⌈{u}⌉"],
        [rf"\ln {u}", rf"\ln({u})"],
        [rf"\sqrt[4]{{{u}}}", f"{u}^{{1/4}}"],
        [f"(-1)^{{{u}+{v}}}", f"(-1)^{u}(-1)^{v}"],
    ]
    nesting = [[r"\{1,2\},3", r"3,\{2,1\}"], [r"1,\{2,3\}", r"\{3,2\},1"], ["1,2,3", "3,2,1"], ["(1,2),3", "3,(1,2)"]]
    equals, inside = fixed("=", " = "), fixed(", ", r",\,")
    return [
        [SIGN, a, UNIT, WORD],
        [name, equals, SIGN, a, COMMA, other, equals, SIGN, b],
        [LEFT, SIGN, a, inside, b, RIGHT, fixed(r"\cup", "∪"), LEFT, c, inside, d, RIGHT],
        [SIGN, a, LESS, name, LESS, b],
        [name, [*LESS, [r" \ne ", r" \neq ", "≠"], [">", r" \gt "]], SIGN, a],
        [fixed(u), LESS, b, [[r"\text{ and }", " and "], [r"\text{ or }", " or "]], a, LESS, fixed(u)],
        [SIGN, a, wrapped, PLUS, other],
        [a, fixed("(", r"\left("), name, PLUS, b, [[f"){w}", rf") \cdot {w}"], [f"{w})", rf" \cdot {w})"]]],
        [fixed(r"\{", r"\left\{"), nesting, inside, SIGN, d, fixed(r"\}", r"\right\}")],
        [a, inside, b, inside, c, [["", "."], [r", \ldots", ", ...", r",\dots"]]],
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_new_spelling_is_paid_and_a_new_meaning_is_not(seed):
    rng = random.Random(seed)

    def spell(meanings):
        return "".join(rng.choice(spellings) for spellings in meanings)

    for form in forms(rng):
        meanings = [rng.choice(slot) for slot in form]
        gold, frame = spell(meanings), rng.choice([r"So $\boxed{@}$.", r"\[\boxed{\text{Answer: } @}\]"])
        assert is_correct(frame.replace("@", answer := spell(meanings)), gold), (answer, gold)
        for at, slot in enumerate(form):
            if others := [meaning for meaning in slot if meaning != meanings[at]]:
                answer = spell([*meanings[:at], rng.choice(others), *meanings[at + 1 :]])
                assert not is_correct(frame.replace("@", answer), gold), (answer, gold)
