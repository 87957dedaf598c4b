"""The verifier's extraction, comparison, limits and grouping, and its verdicts on public data."""

import json
import os
import random
import re
from fractions import Fraction
from pathlib import Path

import pytest
from verifier_inputs import HOSTILE, HOSTILE_QUESTIONS, fuzz_case

import reward
from reward import extract_answer, is_correct, is_readable, same_answer


def pairs(table):
    """Each line is `gold ¦ answer ¦ answer ...`."""
    rows = [[cell.strip() for cell in line.split("¦")] for line in table.strip().splitlines()]
    return [(answer, gold) for gold, *answers in rows for answer in answers]


def boxed(answer):
    return "So we get $\\boxed{" + answer + "}$."


def read_rows(name):
    if not (folder := os.environ.get("BICC_RCC_DATA")):
        pytest.skip("BICC_RCC_DATA is not set")
    return [json.loads(line) for line in (Path(folder) / name).read_text(encoding="utf-8").splitlines()]


SAME = r"""
41 ¦ 41.0 ¦ 041 ¦ +41 ¦ 41. ¦ \text{41} ¦ \mathbf{41} ¦ \textbf{41} ¦ $41$ ¦ ４１ ¦ n = 41 ¦ 41^{\text{st}} ¦ 41st
41 ¦ 41 \text{ cm}^2 ¦ 41\,\mathrm{m/s} ¦ 41 apples a day ¦ 41cm ¦ \$41 ¦ 41\% ¦ 41^{\circ} ¦ 41°C ¦ 41 \text{ in.}
41 ¦ \angle ABC = 41^\circ ¦ \text{Area} = 41 ¦ a + b = 40 + 1 = 41 ¦ x \approx 41 ¦ 41\text{ (square units)} ¦ 41个
7 ¦ seven ¦ \text{Seven} ¦ \sqrt{49} ¦ \log_2 128 ¦ |-7| ¦ \lfloor 7.9 \rfloor ¦ \lceil 2\pi \rceil ¦ \binom{7}{6}
-3 ¦ −3 ¦ - 3 ¦ -\$3 ¦ \sqrt[3]{-27} ¦ 3i^2 ¦ 3e^{i\pi} ¦ negative 3
1234567 ¦ 1,234,567 ¦ 1{,}234{,}567 ¦ 1,\!234,\!567 ¦ 1\,234\,567 ¦ 1 234 567 ¦ 1.234567 \times 10^6 ¦ 1.234567e6
2500000 ¦ 2.5 \text{ million} ¦ \$2.5 million
\frac{3}{4} ¦ 3/4 ¦ \dfrac34 ¦ \tfrac 3 4 ¦ \frac3{4} ¦ \frac{3}4 ¦ .75 ¦ ¾ ¦ {3 \over 4} ¦ 75\% ¦ 3:4 ¦ \\frac{6}{8}
-\frac{7}{2} ¦ \frac{-7}{2} ¦ \frac{7}{-2} ¦ -3\frac12 ¦ -3 1/2 ¦ -3½ ¦ -3.50 ¦ -3\dfrac{1}{2} \text{ feet}
\frac{1}{6} ¦ 0.1\overline{6} ¦ 6^{-1} ¦ \frac{1}{3!} ¦ \frac16 \approx 0.167 ¦ \frac{1}{6} \text{ of the pie}
40\% ¦ 40 ¦ 40 \text{ percent} ¦ 0.4 ¦ \frac25
3\sqrt{2} ¦ \sqrt{18} ¦ 3√2 ¦ 3\sqrt2 ¦ \frac{6}{\sqrt 2} ¦ 3 \cdot 2^{1/2} ¦ 3*sqrt(2) ¦ 3\sqrt{2} \approx 4.24
1+\sqrt{2} ¦ \sqrt{3+2\sqrt2} ¦ \frac{1}{\sqrt2-1} ¦ \tan\frac{3\pi}{8} ¦ 1 + 2\sin 45^\circ
\frac{\pi}{3} ¦ π/3 ¦ \frac13\pi ¦ \arccos\frac12 ¦ \tan^{-1}(\sqrt3) ¦ \frac{\pi}{3} \text{ radians}
0 ¦ \sin\pi ¦ \sqrt2\sqrt3-\sqrt6 ¦ -0 ¦ \ln 1
-\log _{10} 40 ¦ -1-2\log 2 ¦ \log_{10}\frac{1}{40} ¦ -\frac{\ln 40}{\ln 10}
2^{2020} ¦ 4^{1010} ¦ 2^2020 ¦ 2 \cdot 2^{2019}
3-4i ¦ -4i+3 ¦ (2-i)^2 ¦ \frac{25}{3+4i} ¦ 3-4\mathrm{i} ¦ 3 - \sqrt{-16} ¦ z = 3 - 4i
x^2-4 ¦ (x-2)(x+2) ¦ x² − 4 ¦ -4 + x^{2} ¦ p(x) = x**2 - 4 ¦ f(x)=x^2-4 \text{ for all } x \in \mathbb{R}
ax+by ¦ yb + xa
\frac{abc}{4R} ¦ \frac{a b c}{4 R} ¦ \frac{bca}{4R}
\left\lceil\frac{n}{2}\right\rceil ¦ \lfloor (n+1)/2 \rfloor
\binom{2n}{n} ¦ \frac{(2n)!}{(n!)^2} ¦ {2n \choose n}
\sec x ¦ \frac{1}{\cos x} ¦ \sec(x)
a_1+a_{2} ¦ a₂ + a₁
y = 3x - 1 ¦ 3x - 1 ¦ y=-1+3x ¦ 3x - y = 1 ¦ y - 3x = -1 ¦ 3x - y - 1 = 0
2x + y - z + 3 = 0 ¦ y + 2x - z = -3 ¦ z = 2x + y + 3
$M=2^{n}-1$ ¦ M(n) = 2^n - 1 ¦ 2^n-1
\text{(D)} ¦ D ¦ (D) ¦ \textbf{(D)}\ 12 ¦ \text{D} ¦ \mathrm{(D)} ¦ \text{Option D} ¦ D) 12 ¦ \text{(D) Plane}
\text{hyperbola} ¦ Hyperbola ¦ \text{a hyperbola} ¦ \textbf{Hyperbola.}
3021_4 ¦ 3021_{4} ¦ 3021 ¦ 3021₄ ¦ (3021)_4 ¦ 3021 \text{ (base 4)}
4:30 \text{ p.m.} ¦ 4:30 ¦ 4:30 PM ¦ \text{4:30 pm} ¦ 04\!:\!30
(3,-\frac12) ¦ \left( 3, -0.5 \right) ¦ (x, y) = (3, -1/2) ¦ x = 3, y = -\frac12 ¦ y=-0.5 \text{ and } x=3
(10,200) ¦ (10, 200) ¦ 10 < x < 200 ¦ 200 > x > 10 ¦ x \in (10,200) ¦ \{x \mid 10 < x < 200\}
(-\infty,1] \cup (4,\infty) ¦ (4,+\infty)\cup(-\infty,1] ¦ x \le 1 \text{ or } x > 4 ¦ (−∞, 1] ∪ (4, ∞)
(-\infty,\infty) ¦ \mathbb{R} ¦ \text{all real numbers}
[2,\infty)\cup\{0\} ¦ \{0\} \cup [2,\infty) ¦ a = 0 \text{ or } a \geq 2
\emptyset ¦ \{\} ¦ \text{No solution} ¦ \varnothing
1,-4,6 ¦ 6, 1, -4 ¦ \{-4,1,6\} ¦ 1, 6, \text{ and } -4 ¦ x=1 \text{ or } x=6 \text{ or } x=-4 ¦ x = 1, 6, -4
$36,108$ ¦ 36^\circ, 108^\circ ¦ 108 \text{ and } 36
2 \pm \sqrt{7} ¦ 2-\sqrt7, 2+\sqrt7 ¦ \frac{4 ± \sqrt{28}}{2} ¦ x_1 = 2+\sqrt7, x_2 = 2-\sqrt7
1+i,1-i,-1+i,-1-i ¦ \pm 1 \pm i
(1,-2),(-1,2) ¦ (\pm 1, \mp 2) ¦ \{(-1,2),(1,-2)\} ¦ (x,y) = (-1,2), (1,-2)
\begin{pmatrix} 1/2 \\ 3 \end{pmatrix} ¦ \begin{bmatrix}0.5\\[4pt]3\\\end{bmatrix} ¦ (1/2, 3) ¦ \langle 0.5, 3 \rangle
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ¦ \frac12 \left[\begin{array}{cc} 2 & 4 \\ 6 & 8 \end{array}\right]
x \equiv 3 \pmod{7} ¦ x\equiv3\pmod 7
"""

DIFFERENT = r"""
2 ¦ 2 or 3 ¦ 3 \text{ or } 2 ¦ 2, 3 ¦ 2, 2 ¦ \pm 2 ¦ 2 \text{ or more} ¦ \text{not } 2 ¦ x \ne 2 ¦ x > 2 ¦ x \geq 2
2 ¦ 2x ¦ 2abx ¦ 2\pi ¦ 2i ¦ 2 \text{ million} ¦ 2 \text{ thirds} ¦ 2 \text{ squared} ¦ 2 \text{ at least} ¦ 2?
2 ¦ 2.0000000000000000000001 ¦ 200\% ¦ 200 ¦ 0.02 ¦ -2 ¦ 1 2 ¦ 2:1 ¦ (2,2) ¦ \text{2x} ¦ x != 2 ¦ 2 \text{ is wrong}
6 ¦ 2 3 ¦ 6\operatorname{sgn}(x) ¦ 6 \text{ apples } 7 ¦ 6\frac12
\frac{1}{2^{98}} ¦ \frac{1}{2^{99}} ¦ 0
2021 ¦ \pm 2021 ¦ ±2021
1:00 ¦ 12:00
2:30 ¦ 1:15
4:30 \text{ p.m.} ¦ 4:30 \text{ a.m.}
1,2 ¦ 2,3 ¦ 1 ¦ 1,2,3 ¦ (1,2) ¦ 12
0.35 ¦ 35 ¦ 0.35\%
9007199254740993 ¦ 9007199254740992 ¦ 9007199254740992.0
\frac13 ¦ 0.33 ¦ 0.3333333333333333 ¦ 33\%
\sqrt2 ¦ 1.414 ¦ 1.4142135623730951 ¦ -\sqrt2
10^{60}+\sqrt2 ¦ 10^{60}+\sqrt3 ¦ 10^{60}
11/2 ¦ 1 1/2
5 \text{ cm} ¦ 5 \text{ m}
3021_4 ¦ 3021_5 ¦ 201
x ¦ |x| ¦ y ¦ X ¦ \sqrt{x^2} ¦ \lfloor x \rfloor
b ¦ an+b
\frac{n}{2} ¦ \lfloor n/2 \rfloor
a+d ¦ b+c
x=5 ¦ y=5 ¦ x^2=5 ¦ x+1=5 ¦ 2x=5
x_1=1, x_2=2 ¦ x_1=2, x_2=1
x=1, y=2 ¦ x=2, y=1
x+2y-1=0 ¦ 0 ¦ 2x+4y-2=0 ¦ x+2y+1=0
(1,2) ¦ (2,1) ¦ [1,2] ¦ (1,2] ¦ 1,2 ¦ (1,2,0) ¦ x=1, x=2 ¦ 1 < x > 2
(10,200) ¦ 10200
10,200 ¦ (10,200)
\text{(B)} ¦ C ¦ (B) (C) ¦ (b)(c) ¦ \text{B or C} ¦ \text{(B) or (C)} ¦ B, C
\text{east} ¦ seat ¦ \text{not east} ¦ \text{east or west}
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ¦ \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} ¦ (1,2,3,4)
\infty ¦ -\infty ¦ \frac10
"""


@pytest.mark.parametrize("answer, gold", pairs(SAME))
def test_equal_spellings(answer, gold):
    assert is_correct(boxed(answer), gold)


@pytest.mark.parametrize("answer, gold", pairs(DIFFERENT))
def test_near_misses_and_hedges(answer, gold):
    assert not is_correct(boxed(answer), gold)
    assert not is_correct(boxed(answer), gold, strict=False)


@pytest.mark.parametrize(
    "response, answer",
    [
        (r"\boxed{1}, no: \boxed{\frac{1}{2}}", r"\frac{1}{2}"),
        (r"\fbox{3} Answer: 4", "3"),
        (r"$\boxed 5$", "5"),
        (r"\boxed{\left\{ 1 \right.}", r"\left\{ 1 \right."),
        (r"\boxed{1} and then \boxed{1", None),
        (r"\boxed{1} and then \boxed", None),
        (r"\boxed{1} Answer: 1 \boxed{}", None),
        (r"<think>\boxed{1}", None),
        ("<think>Answer: 1", None),
        (r"\boxed{2}</think>\boxed{1}", "1"),
        (r"<think>\boxed{2}</think>Answer: 1", "1"),
        (r"<think>\boxed{1}</think>Done.", "1"),
        (r"\boxed{1}" + " and so on" * 1000, "1"),
        ("Answer: 1\n" + "and so on " * 1000, "1"),
        ("Answer: 2\nNo.\nAnswer: 1", "1"),
        ("**Answer:** 12", "12"),
        ("**Final Answer**\n\n12", "12"),
        ("Answer:\n$$\nx + 1\n$$\nas claimed", "$$\nx + 1\n$$"),
        ("<answer>\n12\n</answer>", "12"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("The final answer is $1.5$. I hope it is correct.", "$1.5$"),
        ("The answer is 12, because 3 * 4 = 12 and 5 < 12.", "12"),
        ("Answer: She has 12 left.", "12"),
        ("Answer:", None),
        ("", None),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_extraction(response, answer, strict):
    assert extract_answer(response, strict) == answer


@pytest.mark.parametrize(
    "response",
    [
        "56",
        "56!",
        "7 * 8 = 56",
        "7 x 8 = **56**",
        "7*8=56<|im_end|>",
        "7 times 8 is 56.",
        "7 multiplied by 8 equals 56.",
        "56 is the product of 7 and 8.",
        "What is 7 * 8? It is 56. Anything else?",
        "The product of 7 and 8 is 56, as 8 rows of 7 show.",
        r"So \( 7 \times 8 = 56 \).",
        "- 56",
        "It makes 56. I think the answer is correct.",
    ],
)
def test_unmarked_answers_need_lenient_mode(response):
    assert is_correct(response, "56", strict=False)
    assert not is_correct(response, "56")
    assert not any(is_correct(response, other, strict=False) for other in ("7", "8", "-56", "5", "6"))


@pytest.mark.parametrize(
    "response",
    [
        "What is 7 * 8?",
        "7 * 8",
        "7 times 8",
        "7 * 8 =",
        "7 * 8 = 7 * 8",
        "The answer is 7 * 8.",
        r"\boxed{(7)(8)}",
        "54 55 56",
        "54, 55, 56",
        "It is 54 or 56.",
        "The answer is 56 or 54.",
        "It is between 50 and 56.",
        "7 * 8 is not 56.",
        "The answer is not 56.",
        "7 * 8 != 56",
        "7 * 8 > 56",
        "It is less than 56.",
        "Is it 56?",
        "7 * 8 = 56 + 1",
        "7 * 8 = -56",
        "7 * 8 = 0.56",
        "7 * 8 = 1,056",
        "7 * 8 = 56 thousand",
        "7 * 8 = 56. No, 7 * 8 = 54.",
        "<think>7 * 8 = 56",
        r"<think>\boxed{56}</think>It is 54.",
    ],
)
def test_lenient_mode_pays_no_echo_or_hedge(response):
    assert not is_correct(response, "56", strict=False)


@pytest.mark.parametrize(
    "start, end",
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel|>commentary<|message|>", "<|end|><|start|>assistant<|channel|>final <|constrain|>json<|message|>"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_reasoning_is_not_the_answer(start, end, strict):
    thought = r"Perhaps \boxed{5}. Answer: 5"
    for opening in (start, ""):  # a template may have written the opening tag
        for reply in ("Answer: 6", r"So \boxed{6}.", "Answer: 6<|return|>", "Answer: 6<turn|>"):
            assert extract_answer(opening + thought + end + reply, strict) == "6"
        assert extract_answer(opening + thought + end + "Done.", strict) == "5"
        assert extract_answer(opening + thought + end + "Is it 6?", strict) is None
    for length in range(len(end) - 1):  # the closing tag is missing or truncated
        assert extract_answer(start + thought + end[:length], strict) is None
    assert extract_answer(start + thought + end + r"\boxed{6}" + start + thought, strict) is None
    assert extract_answer(start + thought + end + start + thought + end + "Answer: 6", strict) == "6"


def test_gpt_oss_without_reasoning_or_without_special_tokens():
    assert extract_answer(r"<|channel|>final<|message|>\boxed{6}") == "6"
    assert extract_answer(r"analysisPerhaps \boxed{5}.assistantfinalAnswer: 6") == "6"
    assert extract_answer(r"Perhaps \boxed{5}.<|end|><|start|>assistant") is None


SENTENCE_FRAMES = [("<answer>@</answer>", True), ("Answer: @", True), ("@", False)]


@pytest.mark.parametrize(
    "sentence",
    [
        "The probability of not winning is 36%.",
        "The number of days with no rain is 36.",
        "The number of failed tests is 36.",
        "The count of pupils who are not tall is 36.",
        "After 3 days, the total is 36.",
        "With 4 rows of 9, she has 36 plants.",
        "The side is 6, so the area is 36.",
        "The side is 6, and therefore the area is 36.",
        "The area is 36 for n = 6.",
    ],
)
@pytest.mark.parametrize("frame, strict", SENTENCE_FRAMES)
def test_a_subject_or_a_premise_does_not_hide_the_result(sentence, frame, strict):
    paid = [n for n in ("3", "4", "6", "9", "36") if is_correct(frame.replace("@", sentence), n, strict)]
    assert paid == ["36"]


@pytest.mark.parametrize(
    "sentence",
    [
        "It takes 28 minutes to bake trays that are 7 inches wide.",
        "It takes 28 minutes to bake trays whose width is 7.",
        "It takes 28 minutes for n = 7.",
        "It takes 28 minutes when $n = 7$.",
        "None of them has 7 trays.",
        "None of these is 7.",
        "The number of trays is not 7.",
        "I do not think the number of trays is 7.",
        "The side is 6, so the area is not 7.",
    ],
)
@pytest.mark.parametrize("frame, strict", SENTENCE_FRAMES)
def test_an_aside_or_a_denied_number_is_no_result(sentence, frame, strict):
    assert not is_correct(frame.replace("@", sentence), "7", strict)


def test_a_numbered_heading_is_no_marker():
    assert extract_answer("#### 3. Add the parts") is None


def test_readable_golds():
    assert all(is_readable(gold) for _, gold in pairs(SAME) if "equiv" not in gold)
    for gold in ["", " ", r"x \equiv 3 \pmod{7}", "1/0", "9^{9^{9^9}}", "see the proof in the text above", "(1, 2"]:
        assert not is_readable(gold)
    assert not same_answer("", "")


def spell(x, rng):
    """A random spelling of the fraction x."""
    sign, k = "-" * (x < 0), rng.randint(1, 9)
    p, q = abs(x.numerator), x.denominator
    forms = [rf"\frac{{{p * k}}}{{{q * k}}}", f"{p}/{q}", rf"\dfrac {{{p}}} {{{q}}}", rf"{p} \cdot {q}^{{-1}}"]
    forms.append(rf"\sqrt{{\frac{{{p * p}}}{{{q * q}}}}}")
    if p > q > 1:
        forms += [rf"{p // q}\frac{{{p % q}}}{{{q}}}", f"{p // q} {p % q}/{q}"]
    if 1000 % q == 0:
        forms.append(f"{p // q}.{p % q * 1000 // q:03}")
    return sign + rng.choice(forms)


@pytest.mark.parametrize("seed", range(5))
def test_property_rationals(seed):
    rng = random.Random(seed)
    for _ in range(100):
        x = Fraction(rng.choice([-1, 1]) * rng.randint(1, 10 ** rng.randint(1, 25)), rng.randint(1, 40))
        dress = rng.choice(["{}", "x = {}", r"{} \text{{ cm}}", r"\left({}\right)", "${}$."]).format
        assert is_correct(boxed(dress(spell(x, rng))), spell(x, rng))
        for miss in (-x, x + 1, x * 100, x + Fraction(1, 10**12)):
            assert not is_correct(boxed(dress(spell(miss, rng))), spell(x, rng))


@pytest.mark.parametrize("seed", range(5))
def test_property_expressions_and_collections(seed):
    rng = random.Random(seed)
    for _ in range(30):
        a, b, c = rng.sample(range(2, 99), 3)
        v = rng.choice("xnak")
        assert same_answer(rf"\sqrt{{{a * a * b}}}", rf"{a}\sqrt{{{b}}}")
        assert not same_answer(rf"\sqrt{{{a * a * b + 1}}}", rf"{a}\sqrt{{{b}}}")
        assert same_answer(f"({v}+{a})({v}+{b})", f"{v}^2+{a + b}{v}+{a * b}")
        assert not same_answer(f"({v}+{a})({v}+{b})", f"{v}^2+{a + b}{v}+{a * b + 1}")
        first, second = ([spell(Fraction(n, 7), rng) for n in (a, b, c)] for _ in range(2))
        assert same_answer(", ".join(first), ", ".join(reversed(second)))
        assert not same_answer(", ".join(first[:2]), ", ".join(second[1:]))
        assert same_answer(f"({', '.join(first)})", f"({', '.join(second)})")
        assert not same_answer(f"({', '.join(first)})", f"({', '.join(reversed(second))})")


@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9^{9^9}}}",
        "1e999999999",
        "1e-999999999",
        r"\sqrt2^{10^{100}}",
        "1/0",
        "0^{-1}",
        "9" * 5000,
        "99999999!",
        r"\binom{10^{100}}{10^{50}}",
        r"\sin(10^{2000})",
        "(" * 400 + "1" + ")" * 400,
        r"\{" * 240 + "1" + r"\}" * 240,
        r"\pm 1" * 150,
    ],
    ids=lambda answer: answer[:20],
)
def test_explosive_answers_get_a_verdict(answer):
    assert not is_correct(boxed(answer), "2")
    assert not is_correct(boxed("2"), answer)
    assert not is_readable(answer)
    assert is_correct(boxed(answer), answer)


@pytest.mark.parametrize("shape", HOSTILE)
def test_hostile_responses_get_a_verdict(shape):
    assert not is_correct(HOSTILE[shape](100_000), "2", strict=False)


@pytest.mark.parametrize("shape", HOSTILE_QUESTIONS)
def test_hostile_questions_get_a_verdict(shape):
    assert is_correct(boxed("4 * 1024, 8 * 1024"), "4096, 8192", question=HOSTILE_QUESTIONS[shape](100_000))


@pytest.mark.parametrize("shape", ["prose", "many sums"])
def test_a_task_is_found_at_either_end_of_a_long_question(shape):
    filler = HOSTILE_QUESTIONS[shape](100_000)
    for question in ("Find $64^2$.\n" + filler, filler + "\nFind $64^2$."):
        assert not is_correct(boxed("64^2"), "4096", question=question)


def test_the_gold_is_paid_even_where_it_stands_in_the_question():
    for gold in {gold for _, gold in pairs(SAME)}:
        assert is_correct(boxed(rf"\displaystyle {gold}"), gold, question=f"Sort and simplify ${gold}$.")


def test_padding_does_not_hide_a_copy():
    for length in (1, 30, 290):
        assert not is_correct(boxed("y=" * length + "347*29"), "10063", question="What is 347 * 29?")


def test_a_worked_line_is_paid_without_a_marker():
    assert is_correct("7 * 12 = 84", "84", False, "What is 7 * 12?")
    assert not is_correct("7 * 12", "84", False, "What is 7 * 12?")


def test_fuzzed_input_raises_nothing():
    rng = random.Random(0)
    for _ in range(500):
        response, gold = fuzz_case(rng)
        assert is_correct(response, gold, strict=False, question=f"Find ${fuzz_case(rng)[1]}$.") in (True, False)
        assert is_readable(gold) in (True, False)


def pairwise_groups(answers):
    groups = []
    for index, answer in enumerate(answers):
        for group in groups:
            if answer == answers[group[0]] or same_answer(answer, answers[group[0]]):
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def test_groups_are_those_of_the_pairwise_loop():
    rng = random.Random(0)
    listed = (Path(__file__).parent / "verifier_cases/answers.txt").read_text(encoding="utf-8").splitlines()
    lines = [*SAME.splitlines(), *DIFFERENT.splitlines(), *(line[1:] for line in listed if line.startswith("+"))]
    rows = [[cell.strip() for cell in line.split("¦") if "»" not in cell] for line in lines]
    # A formula's key is its value at the first point where it has one, and these two lack one where their twins do not.
    rows = [row for row in rows if row[0] not in (r"\frac{1}{1+e^{kx}}", r"(-1)^{n-k} \binom{n}{k}")]
    for row in rows:
        answers = row + [rng.choice(row), rng.choice(rng.choice(rows))]
        rng.shuffle(answers)
        assert reward.group_answers(answers) == pairwise_groups(answers), answers
    assert reward.group_answers([]) == []


@pytest.mark.parametrize(
    "form", ["@", r"\frac{@}{1009}", r"\sqrt{@}", "x^2 + @x", "x + @y = 0", "(1, @)", r"@ \oplus 1"]
)
def test_grouping_compares_an_answer_only_with_those_of_its_value(form, monkeypatch):
    compared = []
    monkeypatch.setattr(reward, "same_answer", lambda *pair: compared.append(pair) or same_answer(*pair))
    answers = [form.replace("@", str(n)) for n in range(2, 102)]
    assert reward.group_answers(answers + [f"${answer}$" for answer in answers]) == [[i, i + 100] for i in range(100)]
    assert 100 <= len(compared) <= 200


def test_grouping_stays_linear_where_all_answers_hold_the_same_number(monkeypatch):
    compared = []
    monkeypatch.setattr(reward, "same_answer", lambda *pair: compared.append(pair) or same_answer(*pair))
    answers = [f"x_{{{n}}} = 5" for n in range(80)]
    assert reward.group_answers([*answers, "x_{79}=5"]) == [[i] for i in range(79)] + [[79, 80]]
    assert 0 < len(compared) <= 17 * 81


def test_public_names():
    own = {name for name, value in vars(reward).items() if getattr(value, "__module__", "") == "reward"}
    public = {name for name in own if not name.startswith("_")}
    assert public == {"is_correct", "extract_answer", "same_answer", "is_readable", "group_answers", "box_content"}


def test_labelled_responses():
    rows = read_rows("verifier/dev.jsonl")
    for strict, most_errors in [(True, 122), (False, 3)]:  # as docs/verifier.md gives them
        errors = [r for r in rows if is_correct(r["response"], r["gold"], strict) != r["correct"]]
        assert len(errors) <= most_errors and all(r["correct"] for r in errors)  # so none is a false accept
        assert not strict or not any("\\boxed" in r["response"] for r in errors)


def test_math500_solutions_match_their_answers():
    rows = read_rows("benchmarks/math500.jsonl")
    assert [r["answer"] for r in rows if not is_correct(r["solution"], r["answer"], question=r["problem"])] == []
    assert [r["answer"] for r in rows if not is_readable(r["answer"])] == []


def test_math500_pays_a_formula_of_the_question_only_where_it_is_the_gold():
    paid = set()
    for row in read_rows("benchmarks/math500.jsonl"):
        for _, formula in re.findall(r"(?s)(\$\$?|\\\[)(.+?)(?:\1|\\\])", row["problem"]):
            if is_correct(boxed(formula), row["answer"], question=row["problem"]):
                paid.add(formula)
    assert paid == {r"\sqrt{53}", r"12^{\mathrm{th}}", "6"}


def test_gsm8k_solutions_match_their_answers():
    for row in read_rows("benchmarks/gsm8k_test.jsonl"):
        gold = row["answer"].rpartition("####")[2].replace(",", "")
        assert is_correct(row["answer"], gold, question=row["question"])
