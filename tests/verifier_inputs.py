# ruff: noqa: SIM905
"""Hostile and random inputs for the verifier. Its tests check the verdicts, and bench/verifier.py times them."""

import random
from collections.abc import Callable

HOSTILE: dict[str, Callable[[int], str]] = {
    "prose": lambda n: "so we go on " * (n // 12),
    "digits": lambda n: "9" * n,
    "open boxes": lambda n: "\\boxed{" * (n // 7),
    "listed boxes": lambda n: "\\boxed{1}, \\boxed{3} or " * (n // 24),
    "nested braces": lambda n: "\\boxed" + "{" * (n // 2) + "}" * (n // 2),
    "long sum in a box": lambda n: "\\boxed{" + "1+" * (n // 2) + "1}",
    "markers": lambda n: "Answer: " * (n // 8),
    "near markers": lambda n: "answer #### " * (n // 12),
    "open math": lambda n: "\\( \\[ $1 " * (n // 9),
    "backslashes": lambda n: "\\" * n,
    "spaces": lambda n: "Answer:" + " " * n,
    "stars": lambda n: "final answer" + "*" * n,
    "powers in bold": lambda n: "Answer: " + " **3**n" * (n // 7),
    "JSON keys": lambda n: '{"answer": ' * (n // 11),
    "nested JSON": lambda n: '{"answer": 1, ' + "{" * n,
    "nested arrays": lambda n: '{"answer": ' + "[1, " * (n // 4),
    "JSON objects": lambda n: '{"answer": [1, "3"]}, ' * (n // 22),
    "premises": lambda n: "<answer>After " + "1 of 3, so in " * (n // 14),
    "long word": lambda n: "illion" * (n // 6) + " 1",
    "sentence in tags": lambda n: "<answer>So " + "that 1 is not " * (n // 14),
    "think tags": lambda n: "<think></think>" * (n // 15),
    "channel tags": lambda n: "<|channel|>final <|message" * (n // 26),
}
HOSTILE_QUESTIONS: dict[str, Callable[[int], str]] = {
    "prose": HOSTILE["prose"],
    "digits": HOSTILE["digits"],
    "open math": HOSTILE["open math"],
    "many sums": lambda n: "".join(f"${k}+1$ to " for k in range(2, n))[:n],
    "many lists": lambda n: "".join(f"${k},1,3,4,5$ to " for k in range(n // 10))[:n],
    "long equations": lambda n: "".join(f"${'x=' * 99}{k + 3}$ to " for k in range(n // 200)),
    "costly formulas": lambda n: "".join(f"$3^{{2000}}/7^{{999}}+{k}$ to " for k in range(n // 20))[:n],
    "undefined formulas": lambda n: "".join(f"$\\ln(\\sin(x)-\\cos(x)-{k + 3})$ to " for k in range(n // 20))[:n],
    "many sentences": lambda n: "Order? " * (n // 7),
    "repeated factors": lambda n: "".join(f"${'x(x)' * 70}, {k}, 1, 3$ to " for k in range(n // 300)),
    "many signs": lambda n: "".join(f"$\\pm1\\pm1\\pm1\\pm1\\pm{k}$ to " for k in range(n // 20))[:n],
}

_ATOMS = r"0 1 2 7 12 999 2400 1,000 0.5 .3 1e9 1e3000 x y n i e \pi \infty 0.\overline{3} 9^{999} 3^{2000} ½".split()
_SHAPES = r"""@+@ @-@ @*@ @/@ @^{@} @@ (@) (@,@) [@,@) \{@,@\} @,@ @=@ @<x<@ @:@ -@ @! |@| @\pm@ @_{@} @^\circ @\%
    \frac{@}{@} \sqrt{@} \sqrt[@]{@} \binom{@}{@} \sin(@) \tan(@) \arccos(@) \log_{@}(@) \exp(@)
    \lfloor(@)\rfloor \text{@} @\text{cm} \begin{pmatrix}@&@\\@&@\end{pmatrix}
    @;@ @\ne@ x>@\text{and}x<@ x=@,y=@ @,\ldots,@ f(@) \ln(@) \{\{@\},@\} \$@ @}\text{or}\boxed{@""".split()
_SCRAPS = r"""\boxed{ \fbox { } ( ) [ ] \{ \} $ $$ \( \) \[ \] \ \\ , . ^ _ = ≈ < ≥ ± ∓ ! ? : ** & % ° √ ² ₂ ٣ ① ℝ 万
    ſ İ <think> </think> <answer> #### Answer: or and not is million base (A) \text{ \frac \over
    \end{pmatrix} ... ' ; ∪ ≠ np. sixths per (pull-ups) <channel|> <|channel|> 个 的 第 th -- AB 2021-03-04""".split()
_SCRAPS += [" ", "   ", "\n", "\x00", "\ud800", " the answer is ", *_ATOMS]


def _formula(rng: random.Random, depth: int) -> str:
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(_ATOMS)
    first, *rest = rng.choice(_SHAPES).split("@")
    return first + "".join(_formula(rng, depth - 1) + piece for piece in rest)


def _answer(rng: random.Random) -> str:
    text = _formula(rng, rng.randint(0, 6))
    kind = rng.choice(["damaged", "noise", "loop", "intact", "intact"])
    if kind == "damaged":
        at = rng.randint(0, len(text))
        return text[:at] + rng.choice(_SCRAPS) + text[at + rng.randint(0, 3) :]
    if kind == "noise":
        return "".join(rng.choices(_SCRAPS, k=rng.randint(0, 100)))
    if kind == "loop":  # up to about the longest answer that is parsed
        unit = rng.choice([_formula(rng, 2) + rng.choice("+*/,= "), "".join(rng.choices(_SCRAPS, k=rng.randint(1, 3)))])
        return unit * (rng.randint(1, 700) // len(unit)) + "1"
    return text


def fuzz_case(rng: random.Random) -> tuple[str, str]:
    """A response and a gold. Some golds equal the answer in another spelling, which forces a full comparison."""
    answer = _answer(rng)
    gold = rng.choice([_answer(rng), rng.choice(_ATOMS), "+" + answer, ",".join(reversed(answer.split(",")))])
    frame = rng.choice(["\\boxed{@}", "\\boxed{@}", "Answer: @", "So it is $@$.", "@"])
    return frame.replace("@", answer), gold
