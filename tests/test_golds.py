"""A gold whose backslash an escape ate is whole again, and every alternative of a list is paid."""

import csv
import io
import json
from pathlib import Path

import pytest
from sample_rows import jsonl, load, parquet  # noqa: F401 (load is a fixture)
from tiny import log

import eval as evaluation
import train

# ruff: noqa: F811
STORED_MODEL = Path(__file__).parent / "stored" / "inputs" / "model"  # it often answers \boxed{1} or \boxed{2}

COMMANDS = [
    *(r"\frac{3}{8}", r"4 \times 10^3", r"\binom{n}{2}", r"\left(1, 3\right)", r"\beta + \alpha", r"\vec{v}"),
    *(r"\theta", r"\text{yes}", r"\tan x", r"\tfrac12", r"x \to 0", r"\rho", r"\lfloor x \rfloor", r"\triangle ABC"),
    *(r"x \neq 1", r"x \ne -1", r"x\ne0", r"\nu", r"\nu = 2", r"\frac{c}{\nu}", r"\nabla f", r"2 \notin A"),
    r"\begin{pmatrix} \frac12 \\ \varphi \end{pmatrix}",
]
REAL_WHITE_SPACE = [
    *("x = 1\ny = 2", "d = 1\ne = 2", "v = 1\nu = 2", "v = 1\nu + v = 3", "1\ne^2", "2\ne - 1", "d) 4\ne) 5"),
    *("x\neq1 = 2", "a\nless b"),
    *("1\t2", "x\ty", "one\tan apple", "yes\nor no", "a\nequals b", "30\nangle B", "in\tout", "x\nother", "7\textra"),
]


def eaten(text):
    """As JSON or Python reads the text if its backslashes were not doubled."""
    for letter, control in zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True):
        text = text.replace("\\" + letter, control)
    return text


def table(rows, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


WRITERS = {"a.jsonl": jsonl, "a.parquet": parquet, "a.csv": table, "a.tsv": lambda rows: table(rows, "\t")}


@pytest.mark.parametrize("need_answer", [True, False])
@pytest.mark.parametrize("name", WRITERS)
def test_commands_are_restored_and_real_white_space_stays(load, name, need_answer):
    cells = [*map(eaten, COMMANDS), *REAL_WHITE_SPACE, "\n\t42\r\n"]
    rows = [{"question": f"q{n}", "answer": cell} for n, cell in enumerate(cells)]
    problems = load(WRITERS[name](rows), name=name, need_answer=need_answer)
    assert [p.answer for p in problems] == [*COMMANDS, *REAL_WHITE_SPACE, "42"]
    assert len(load.notes) == 1 and "had lost a backslash" in load.notes[0]


@pytest.mark.parametrize(
    "cell",
    [
        "**Final Answer:** 42",
        "The answer is **42**.",
        "The final answer is $42$. I hope it is correct.",
        "6 * 7 = 42\nThe answer is: 42\n\nHope this helps!",
        "<think>6 * 7</think><answer>It is 42.</answer>",
    ],
)
def test_a_gold_is_marked_as_a_response_is(load, cell):
    rows = [{"question": "a", "answer": cell}]
    assert load(rows)[0].answer.strip("$") == "42"
    assert load(rows, need_answer=False)[0].answer == cell


def test_the_end_of_a_proof_is_no_gold(load):
    proof = "Add the terms.\nSo the answer is independent of n, which completes the proof."
    assert len(load([{"question": "a", "solution": proof}, {"question": "b", "solution": "1"}])) == 1


@pytest.mark.parametrize(
    "gold", ["proof", "Proof.", "notfound", "Not found", "N/A", ["proof"], r"$\boxed{\text{proof}}$"]
)
def test_a_placeholder_is_no_gold(load, gold):
    rows = [{"question": "a", "answer": gold}, {"question": "b", "answer": "a proof"}]
    assert [p.answer for p in load(rows)] == ["a proof"]
    assert "left out (a.jsonl:1)" in load.notes[-1]
    assert len(load(rows, need_answer=False)) == 2


@pytest.mark.parametrize(
    "columns",
    [
        {"solution": "So\nit is $\boxed{\frac12}$."},
        {"answer": ["\frac12"]},
        {"answer": str(["\frac12"])},
        {"answer": '["\\u000crac12"]'},
        {"ground_truth": {"value": "\frac12"}},
    ],
)
def test_a_command_is_restored_wherever_the_gold_stands(load, columns):
    assert load([{"question": "q", **columns}])[0].answer == r"\frac12"


@pytest.mark.parametrize("cell", [["1.6", "1.57", "", "1.6", "\frac32"], str(["1.6", "1.57", r"\frac32"])])
def test_a_ground_truth_keeps_its_alternatives(load, cell):
    rows = [{"question": "q", "reward_model": {"ground_truth": gold}} for gold in (cell, ["1.57", "1.6"])]
    [problem] = load(rows)
    assert (problem.answer, problem.alternatives) == ("1.6", ("1.57", r"\frac32"))


def test_every_alternative_is_paid_in_training_in_evaluation_and_on_rescoring(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rewards = []
    for name, gold in (("plain", "1"), ("listed", ["77", "1"])):
        Path(name).mkdir()
        Path(name, "a.jsonl").write_bytes(
            jsonl([{"question": f"{n} - {n - 1}?", "ground_truth": gold} for n in (2, 3)])
        )
        shared = [f"--model={STORED_MODEL}", f"--data={name}/a.jsonl", "--max_new_tokens=6"]
        train.main([*shared, f"--out_dir={name}/out", "--max_steps=1", "--prompts_per_step=2"])
        evaluation.main([*shared, f"--out={name}/e.json", "--samples=8"])
        evaluation.main([f"--rescore={name}/e.responses.jsonl"])
        scores = [json.loads(Path(name, file).read_text())["a"]["pass@1"] for file in ("e.json", "e.rescored.json")]
        rewards.append([log(f"{name}/out")[-1]["reward"], *scores])
    assert rewards[0] == rewards[1] and min(rewards[0]) > 0
