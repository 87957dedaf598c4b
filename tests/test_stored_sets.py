"""A stored run keeps the reading that gives its checksum, or else goes on with a note if its files are the same."""

import pytest
from mock_hub import hub  # noqa: F401 (a fixture)
from test_data import jsonl
from tiny import settings

from data.rows import RowReader
from harness.sets import load_sets, stored_benchmarks, stored_problems, trained_on

# ruff: noqa: F811


def rows(**columns):
    return [{"question": f"{n} * 7?", "answer": n * 7} | columns for n in range(8)]


TEMPLATED = "<|im_start|>user\n{} * 7?<|im_end|>\n<|im_start|>assistant\n"
FILES = {
    "plain": rows(),
    "options": rows(options=["A) 1", "B) 2"], answer="A"),
    "context": rows(context="Al has 9."),
    "listed": rows(answer="[5]"),
    "templated": [{"question": TEMPLATED.format(n), "answer": 1} for n in range(8)],
    "token": [{"question": "What is <eos>?", "answer": 1}],
    "ambiguous": rows(choices=["7", "8"], answer=2),
    "boxes": rows(answer=r"So \boxed{3}. Again, \boxed{3}."),
    "spellings": rows(answer="['3/8', '0.375']"),
    "twice": [{"question": "Half of 31?", "answer": gold} for gold in (15.5, r"\frac{31}{2}")] + rows(),
    "eaten": rows(answer="\frac{1}{2}"),
    "alternatives": [{"question": f"{n} * 7?", "ground_truth": ["1", "2"]} for n in range(8)],
    "cased": rows() + [{"question": f"{n}*7", "answer": n * 7} for n in range(8)],
}
# What the released code stored for a file as both --data and --eval_data: data_crc32, then eval_data_crc32.
A220064 = {
    "plain": (1600309401, 1600309401),
    "options": (1885680500, 1885680500),
    "context": (1600309401, 1600309401),
    "listed": (1012746015, 1012746015),
    "templated": (3230697015, 3230697015),
    "token": (1923804337, 1923804337),
    "ambiguous": (800734111, 800734111),
    "twice": (1600309401, 1600309401),
}
# These two had --validation=3. The last also stored a checksum of the file, and the held-out rows.
C63F66B = {"boxes": (805631390, 4148492362), "spellings": (41103095, 2893521584), "twice": (4132755184, 3205592027)}
C3AE915 = {
    "eaten": (3591037765, 1151945626, 1691758325, "2f2b1f19948e 193f38703baa 984af28ae495"),
    "alternatives": (3437532677, 1961107246, 1857264542, "c2ed0f4c3e48 430205bf2802 44c3b9fb2bac"),
    "cased": (245633302, 3149908453, 4057087140, "d6ab3628b9d7 ef6ff6b01981 f79387364fb4"),
}
RELEASED = [
    *((name, 0, stored) for name, stored in A220064.items()),
    *((name, 3, stored) for name, stored in [*C63F66B.items(), *C3AE915.items()]),
]


@pytest.fixture
def write(tmp_path):
    def write(content, name="a.jsonl"):
        (tmp_path / name).write_bytes(jsonl(content))
        return str(tmp_path / name)

    return write


def as_stored(chosen, sets):
    return vars(chosen) | sets.checksums | {"data_record": sets.record}


def released_run(path, validation, stored):
    chosen = settings(data=path, eval_data=path, validation=validation, instruction="")
    run = vars(chosen) | {"data_crc32": stored[0], "eval_data_crc32": stored[1]}
    if stored[2:]:
        run["data_record"] = {"data_crc32": stored[2], "commits": {}, "held_out": stored[3]}
    return chosen, run


@pytest.mark.parametrize("name, validation, stored", RELEASED)
def test_a_released_run_keeps_its_problems(write, name, validation, stored):
    chosen, run = released_run(write(FILES[name]), validation, stored)
    for _ in range(2):
        said = []
        sets = load_sets(chosen, said.append, run)
        assert (*sets.checksums.values(), sets.note) == (*stored[:2], "")
        assert any("keeps reading --data as it began" in line for line in said) != (name in ("plain", "token", "cased"))
        assert (stored_problems(run), stored_benchmarks(run, {}, print)) == (sets.problems, sets.benchmarks)
        assert len(trained_on(run, sets.benchmarks)["a"]) >= len(sets.problems)
        run = as_stored(chosen, sets)
    if validation:
        assert load_sets(chosen, print).checksums != sets.checksums
        reworded = stored_benchmarks(run, {"instruction": "Box it."}, print)["validation"]
        assert [p.question for p in reworded] == [p.question + "\n\nBox it." for p in sets.benchmarks["validation"]]


@pytest.mark.parametrize("name, validation, stored", [case for case in RELEASED if case[0] in ("options", "eaten")])
def test_a_changed_file_is_not_excused(write, name, validation, stored):
    chosen, run = released_run(write(FILES[name][:-1]), validation, stored)
    sets = load_sets(chosen, print, run)
    assert sets.checksums["data_crc32"] != run["data_crc32"] and not sets.note


def test_a_set_that_is_added_to_a_released_run_gets_todays_reading(write):
    chosen, run = released_run(write(FILES["eaten"]), 3, C3AE915["eaten"])
    chosen.eval_data = write([{"question": "Half?", "answer": "\frac12"}], "b.jsonl")
    sets = load_sets(chosen, print, run)
    assert (sets.problems[0].answer, sets.benchmarks["b"][0].answer) == ("rac{1}{2}", r"\frac12")


def test_a_changed_reader_is_told_from_a_changed_file_or_flag(write, monkeypatch):
    flags = {"data": write(rows()), "eval_data": write(rows()[1:2], "b.jsonl"), "validation": 3}
    chosen = settings(**flags)
    began = load_sets(chosen, print)
    run = as_stored(chosen, began)
    with monkeypatch.context() as patch:
        patch.setattr(RowReader, "golds", lambda self, column, cell, notes: [str(cell) if cell else ""])
        sets = load_sets(chosen, print, run)
        again = load_sets(chosen, print, as_stored(chosen, sets))
    assert "unchanged" in sets.note and sets.problems != began.problems
    assert sets.benchmarks == began.benchmarks
    assert (again.checksums, again.note) == (sets.checksums, "")

    with_story = write(rows(context="Al has 9."), "c.jsonl")  # the first reader would not see this column
    for change in ({"question_template": "Q: {question}"}, {"data": with_story}, {"data": "arithmetic"}):
        sets = load_sets(settings(**flags | change), print, run)
        assert sets.checksums["data_crc32"] != run["data_crc32"] and not sets.note
        with pytest.raises(ValueError, match="has changed since the run"):
            stored_benchmarks(run | change, {}, print)


def test_another_built_in_task_is_other_data():
    run = as_stored(settings(), load_sets(settings(), print))
    assert not load_sets(settings(data="equations"), print, run).note


def test_a_run_resumes_from_the_commit_that_it_read(hub):
    first = hub.commit("math-ai/aime25", {"test.jsonl": jsonl(rows())}, "dataset")
    chosen = settings(data="hf://math-ai/aime25/test.jsonl", eval_data="aime25")
    began = load_sets(chosen, print)
    assert began.record["commits"] == {"math-ai/aime25": first}
    hub.commit("math-ai/aime25", {"test.jsonl": jsonl(rows()[:5])}, "dataset")
    assert len(load_sets(chosen, print).problems) == 5
    assert load_sets(chosen, print, as_stored(chosen, began)).checksums == began.checksums
    hub.go_offline()
    assert load_sets(chosen, print, as_stored(chosen, began)).checksums == began.checksums
