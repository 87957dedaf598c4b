"""A stored run goes on if its files are unchanged, however they are read now, and learns what differs."""

import re
from types import SimpleNamespace

import pytest
from mock_hub import hub  # noqa: F401 (a fixture)
from test_data import jsonl

from data.rows import RowReader
from harness.sets import load_run_sets, stored_validation

# ruff: noqa: F811
FIRST = {"question_column": "", "answer_column": "", "instruction": "", "reward": "", "eval_limit": 0, "validation": 0}
SECOND = FIRST | {"question_template": "", "raw_prompts": False, "system_prompt": "", "verified": "", "marks": True}
CHAT = SimpleNamespace(control_tokens=re.compile("<eos>"))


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
}
# What problems.fingerprint gave for each file at commit a220064.
FIRST_CHECKSUMS = {
    "plain": 1600309401,
    "options": 1885680500,
    "context": 1600309401,
    "listed": 1012746015,
    "templated": 3230697015,
    "token": 1923804337,
    "ambiguous": 800734111,
    "twice": 1600309401,
}
# The same at commit c63f66b under --validation=3: the problems to train on, then the held-out ones and the whole file.
SECOND_CHECKSUMS = {
    "boxes": (805631390, 4148492362),
    "spellings": (41103095, 2893521584),
    "twice": (4132755184, 3205592027),
}
HELD_OUT_OF_TWICE = ["5 * 7?", "4 * 7?", "6 * 7?"]


@pytest.fixture
def write(tmp_path):
    def write(content, name="a.jsonl"):
        (tmp_path / name).write_bytes(jsonl(content))
        return str(tmp_path / name)

    return write


def as_stored(settings, sets):
    return SECOND | settings | sets.contents | {"data_record": sets.record}


def first_run(path, name):
    settings = FIRST | {"data": path, "eval_data": path}
    return settings, settings | dict.fromkeys(("data_crc32", "eval_data_crc32"), FIRST_CHECKSUMS[name])


@pytest.mark.parametrize(
    "name, words",
    [
        ("options", r"8 prompt(s) differ, as where '' is now '\nA) 1\nB) 2' (a.jsonl:1, a.jsonl:2, a.jsonl:3, ...)"),
        ("context", "8 prompt(s) differ, as where '0 * 7?' is now 'Al has 9. 0 * 7?'"),
        ("listed", "8 gold(s) differ, as where '[5]' is now '5'"),
        ("templated", "is now '0 * 7?'"),
        ("token", "1 prompt(s) hold special tokens that now stay plain text"),
        ("twice", "1 problem(s) that were left out are kept (a.jsonl:1)"),
    ],
)
def test_a_run_of_the_first_release_hears_once_what_is_read_differently(write, name, words):
    settings, stored = first_run(write(FILES[name]), name)
    sets = load_run_sets(SECOND | settings, stored, print)
    sentences = sets.reread(CHAT)
    assert words in sentences["data_crc32"] and words in sentences["eval_data_crc32"]
    again = load_run_sets(SECOND | settings, as_stored(settings, sets), print)
    assert (again.contents, again.reread(CHAT)) == (sets.contents, {})


@pytest.mark.parametrize("name", ["plain", "options", "listed", "twice"])
def test_a_changed_file_is_not_excused(write, name):
    settings, stored = first_run(write(FILES[name][:-1]), name)
    sets = load_run_sets(SECOND | settings, stored, print)
    assert sets.contents["data_crc32"] != stored["data_crc32"] and sets.reread(CHAT) == {}


def test_a_file_that_is_now_refused_keeps_its_old_reading(write):
    settings, stored = first_run(write(FILES["ambiguous"]), "ambiguous")
    for _ in range(2):
        notes = []
        sets = load_run_sets(SECOND | settings, stored, notes.append)
        assert set(sets.contents.values()) == {FIRST_CHECKSUMS["ambiguous"]}
        assert "keeps reading --data as it began" in notes[0] and "may be an index" in notes[0]
        stored = as_stored(settings, sets)
    with pytest.raises(ValueError, match="may be an index"):
        load_run_sets(SECOND | settings, {}, print)


@pytest.mark.parametrize("name, words", [("boxes", "is now '3'"), ("spellings", "is now '3/8'"), ("twice", "are kept")])
def test_a_run_of_the_second_release_keeps_its_validation_rows(write, name, words):
    path = write(FILES[name])
    settings = SECOND | {"data": path, "eval_data": path, "validation": 3}
    stored = settings | dict(zip(("data_crc32", "eval_data_crc32"), SECOND_CHECKSUMS[name], strict=True))
    sets = load_run_sets(settings, stored, print)
    assert [words in sentence for sentence in sets.reread(CHAT).values()] == [True, True]
    if name == "twice":
        assert [problem.question for problem in sets.benchmarks["validation"]] == HELD_OUT_OF_TWICE
        assert load_run_sets(settings, {}, print).benchmarks["validation"] != sets.benchmarks["validation"]

    again = load_run_sets(settings, as_stored(settings, sets), print)
    assert (again.problems, again.benchmarks, again.reread(CHAT)) == (sets.problems, sets.benchmarks, {})
    for run in (stored, as_stored(settings, sets)):
        held_out = stored_validation(run, {"instruction": "Box it."}, print)["validation"]
        assert [p.question for p in held_out] == [p.question + "\n\nBox it." for p in sets.benchmarks["validation"]]


def test_a_new_run_tells_a_changed_reader_from_a_changed_file_or_flag(write, monkeypatch):
    settings = SECOND | {"data": write(rows()), "eval_data": write(rows()[:2], "b.jsonl"), "validation": 3}
    began = load_run_sets(settings, {}, print)
    stored = as_stored(settings, began)
    with monkeypatch.context() as patch:
        patch.setattr(RowReader, "gold", lambda self, column, cell, notes: str(cell) if cell else "")
        sets = load_run_sets(settings, stored, print)
    assert list(sets.reread(CHAT)) == ["data_crc32", "eval_data_crc32"]
    assert not {p.question for p in sets.benchmarks["validation"]} & {p.question for p in began.problems}

    for change in ({"question_template": "Q: {question}"}, {"data": write(rows(context="Al has 9."), "c.jsonl")}):
        sets = load_run_sets(settings | change, stored, print)
        assert sets.contents["data_crc32"] != stored["data_crc32"] and sets.reread(CHAT) == {}
        with pytest.raises(ValueError, match="has changed since the run"):
            stored_validation(stored | change, {}, print)


def test_another_built_in_task_is_other_data():
    settings = SECOND | {"data": "arithmetic", "eval_data": ""}
    stored = as_stored(settings, load_run_sets(settings, {}, print))
    assert load_run_sets(settings | {"data": "equations"}, stored, print).reread(CHAT) == {}


def test_a_run_resumes_from_the_commit_that_it_read(hub):
    first = hub.commit("math-ai/aime25", {"test.jsonl": jsonl(rows())}, "dataset")
    settings = SECOND | {"data": "hf://math-ai/aime25/test.jsonl", "eval_data": "aime25"}
    began = load_run_sets(settings, {}, print)
    assert began.record["commits"] == {"math-ai/aime25": first}
    hub.commit("math-ai/aime25", {"test.jsonl": jsonl(rows()[:5])}, "dataset")
    assert len(load_run_sets(settings, {}, print).problems) == 5
    assert load_run_sets(settings, as_stored(settings, began), print).contents == began.contents
    hub.go_offline()
    assert load_run_sets(settings, as_stored(settings, began), print).contents == began.contents
