"""Sets in the shapes that people publish give the right question and gold, or a stop that names the cause."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest
from sample_rows import jsonl, load, parquet  # noqa: F401 (load is a fixture)

from data import files as datafiles
from data import load_problems
from data.problems import INSTRUCTION, set_names

# ruff: noqa: F811
FILES = Path(__file__).parent / "data_files"
EXPECTED = json.loads((FILES / "expected.json").read_text())


def pairs(problems):
    return [(p.question, p.answer) for p in problems]


@pytest.mark.parametrize("name", EXPECTED)
def test_sample_files(name):
    """A file may stop the load, and then `options` is the way through."""
    expected = EXPECTED[name]
    if "stops_with" in expected:
        with pytest.raises(ValueError, match=expected["stops_with"]):
            load_problems(str(FILES / name))
    if "problems" in expected:
        problems = load_problems(str(FILES / name), instruction="", **expected.get("options", {}))
        assert pairs(problems) == list(map(tuple, expected["problems"]))


@pytest.mark.parametrize("content", [b"Why?,1", b"Why?,1\nOne, two?,3"])
def test_a_table_with_no_header_is_told_to_get_one(load, content):
    with pytest.raises(ValueError, match="needs a header that names its columns"):
        load(content, name="a.csv")


@pytest.mark.parametrize(
    "content",
    [
        {"data": [{"question": "a", "answer": 1}]},
        {"id7": {"question": "a", "answer": 1}},
        {"question": ["a", "b"], "answer": [1, 2]},
        {"question": {"0": "a"}, "answer": {"0": 1}},
        [],
    ],
)
def test_a_json_file_of_another_layout_is_told_the_right_one(load, content):
    with pytest.raises(ValueError, match="one list of rows with no object around it$"):
        load(json.dumps(content).encode(), name="a.json")


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    "columns, options, question",
    [
        ({"Instruction": "Simplify", "input": "2/4"}, {}, "Simplify\n\n2/4"),
        ({"instruction": "Add 2 to this.", "input": "2"}, {"question_column": "instruction"}, "Add 2 to this.\n\n2"),
        ({"instruction": "Why?", "input": None}, {}, "Why?"),
        ({"instruction": "Why?"}, {}, "Why?"),
        ({"instruction": [turn("user", "Why?")]}, {}, "Why?"),
        ({"instruction": "Be exact.", "question": "Why?"}, {}, "Be exact.\n\nWhy?"),
        ({"instruction": "Be exact.", "prompt": "Be exact. Why?"}, {}, "Be exact. Why?"),
        ({"instruction": None, "question": "Why?"}, {}, "Why?"),
        ({"instruction": "Be exact.", "input": "Why?"}, {"question_template": "{question}"}, "Why?"),
    ],
)
def test_an_instruction_column_opens_the_question(load, columns, options, question):
    assert pairs(load([columns | {"answer": 1}], instruction="", **options)) == [(question, "1")]


@pytest.mark.parametrize(
    "columns, options, system",
    [
        ({"system": "Be exact."}, {}, "Be exact."),
        ({"System Prompt": "Be exact."}, {"question_template": "{question}"}, "Be exact."),
        ({"system": "Be exact."}, {"question_template": "{system} {question}"}, None),
        ({"sys_prompt": [turn("system", "Be exact.")]}, {}, "Be exact."),
        ({"system": None}, {}, None),
        ({"system": "Be exact.", "prompt": [turn("system", "Be brief."), turn("user", "Why?")]}, {}, "Be brief."),
    ],
)
def test_a_system_column_is_the_system_turn(load, columns, options, system):
    [problem] = load([{"prompt": "Why?", "answer": 1} | columns], **options)
    assert problem.history == ((turn("system", system),) if system else ())
    assert bool(load.notes) == (system == "Be brief.")


@pytest.mark.parametrize(
    "column, cell",
    [
        ("tools", [{"type": "function", "function": {"name": "add"}}]),
        ("chat_template_kwargs", {"enable_thinking": False}),
        ("image", {"bytes": None, "path": "a.png"}),
        ("image_2", "a.png"),
        ("question_image", "a.png"),
        ("history", [["Hi.", "Hello."]]),
    ],
)
def test_a_column_that_cannot_reach_the_model_stops_unless_it_is_empty(load, column, cell):
    empty_cells = [None, "", [], {}, "[]", [None], {"bytes": None, "path": None}, float("nan")]
    rows = [{"question": f"q{n}", "answer": 1, column: value} for n, value in enumerate([*empty_cells, cell])]
    assert len(load(rows[:-1])) == 8
    with pytest.raises(ValueError, match=f"a.jsonl:9: .*'{column}'.*--question_template='{{question}}'"):
        load(rows)
    assert len(load(rows, question_template="{question}")) == 9


@pytest.mark.parametrize("reply", ["", " \n", None, [], [{"type": "text", "text": ""}]])
def test_text_parts_are_joined_and_an_empty_reply_is_dropped(load, reply):
    parts = [{"type": "text", "text": "Al has 9.", "image": None}, {"type": "text", "text": "Why?"}]
    turns = [turn("system", parts[:1]), turn("user", parts), turn("assistant", reply)]
    [problem] = load([{"prompt": turns, "answer": 1}], instruction="")
    assert (problem.question, problem.history) == ("Al has 9.\nWhy?", (turn("system", "Al has 9."),))


@pytest.mark.parametrize(
    "turns",
    [
        [turn("user", [{"type": "image", "text": None}, {"type": "text", "text": "Why?"}])],
        [turn("user", [{"type": "image", "text": ""}, {"type": "text", "text": "Why?"}])],
        [turn("user", "Why?") | {"images": ["a.png"]}],
        [{"role": "system", "text": "Work modulo 5."}, turn("user", "Why?")],
        [turn("user", "Why?"), turn("assistant", "") | {"tool_calls": [{"name": "add"}]}],
    ],
)
def test_a_message_with_more_than_text_stops(load, turns):
    with pytest.raises(ValueError, match="a.jsonl:1: .*no image or tool call"):
        load([{"prompt": turns, "answer": 1}])


def test_a_question_that_points_to_an_image_stops(load):
    with pytest.raises(ValueError, match="a.jsonl:1: .*<image>"):
        load([{"question": "<image> Find x.", "answer": 1}])


@pytest.mark.parametrize("gold, choices", [(1, ["1", "0"]), (1, ["A) $1$", "B) $0$"]), ("1", ["1", "0"]), (2, [2, 1])])
def test_golds_that_fit_as_index_and_as_value_stop_unless_another_row_decides(load, gold, choices):
    row = {"question": "a", "choices": choices, "answer": gold}
    with pytest.raises(ValueError, match="every answer is both an option and an index"):
        load([row])
    if gold == 1:
        assert [p.answer for p in load([row, {"question": "b", "choices": ["7", "8"], "answer": 0}])] == ["B", "A"]
    else:
        assert [p.answer for p in load([row, {"question": "b", "choices": [7, 8], "answer": 8}])] == [str(gold), "8"]


@pytest.mark.parametrize(
    "columns, gold, note",
    [
        ({"answer": ["0.375", r"\frac38", "", None]}, "0.375", ""),
        ({"answer": str([r"\frac{3}{8}", "3/8"])}, r"\frac{3}{8}", ""),
        ({"answer": [3500.0, "3,500"]}, "3500", ""),
        ({"reward_model": {"ground_truth": ["1.6", "1.57"]}}, "1.6", "each of which is accepted"),
        ({"answer": "['a', 'b']"}, "['a', 'b']", ""),
        ({"answer": [2, 2]}, "[2, 2]", "vectors"),
        ({"answer": [0.5, -1.0, 1e-7]}, "[0.5, -1, 0.0000001]", "vectors"),
        ({"answer": [[1, 2], [3, 4]]}, "[[1, 2], [3, 4]]", "vectors"),
        ({"answer": r"So \boxed{0.5}. That is, $\boxed{\frac12}$."}, r"\frac12", ""),
        ({"answer": r"First \boxed{7}, but that was a slip. It is \boxed{8.0}."}, "8", "boxes that differ"),
        ({"ground_truth": r"The roots are $\boxed{1}$ and $\boxed{6}$."}, "1 and 6", "boxes that differ"),
    ],
)
def test_golds_with_several_items_or_boxes(load, columns, gold, note):
    assert load([{"question": "q", **columns}])[0].answer == gold
    assert [note in text for text in load.notes] == ([True] if note else [])


def test_a_list_of_texts_that_differ_leaves_out_only_its_row(load):
    rows = [{"question": "a", "answer": ["x = 1", "y = 2"]}, {"question": "b", "answer": ["3"]}]
    assert pairs(load(rows, instruction="")) == [("b", "3")]
    assert "may be alternatives or parts" in load.notes[0]


def test_a_solution_whose_boxes_differ_is_reported(load):
    rows = [{"question": "a", "solution": r"The roots are $\boxed{1}$ and $\boxed{2}$."}]
    assert pairs(load(rows, instruction="")) == [("a", "2")]
    assert "last box alone" in load.notes[0]


@pytest.mark.parametrize("gold", [[["1/2", "0"], ["0", "1"]], [["x", 1], ["y", 2]], [[5]], [["5"]], [{"x": 1}, {}]])
def test_a_nested_list_that_is_no_vector_leaves_out_only_its_row(load, gold):
    rows = [{"question": "a", "answer": gold}, {"question": "b", "answer": 3}]
    assert pairs(load(rows, instruction="")) == [("b", "3")]
    assert "nested lists" in load.notes[0]


@pytest.mark.parametrize(
    "second, kept", [(r"\frac{31}{2}", True), (r"15\frac12", True), ("15.50", True), ("15", False)]
)
def test_duplicates_conflict_only_if_their_values_differ(load, second, kept):
    rows = [{"question": "a", "answer": 15.5}, {"question": "b", "answer": 1}, {"question": "a", "answer": second}]
    assert [p.answer for p in load(rows)] == (["15.5", "1"] if kept else ["1"])


def test_commas_mix_sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_bytes(jsonl([{"question": "a", "answer": 1}, {"question": "both", "answer": 2}]))
    Path("b.csv").write_text("task,answer\nboth,2\nb,3\n")
    notes = []
    problems = load_problems("a.jsonl, b.csv,arithmetic", question_column="task", instruction="!", report=notes.append)
    assert pairs(problems[:3]) == [("a\n\n!", "1"), ("both\n\n!", "2"), ("b\n\n!", "3")]
    assert problems[3:] == load_problems("arithmetic")
    assert notes == ["a.jsonl, b.csv,arithmetic: 1 duplicate row(s) merged (b.csv:2)"]
    with pytest.raises(ValueError, match="none of these sets has the column 'tsak'"):
        load_problems("a.jsonl,arithmetic", question_column="tsak")
    with pytest.raises(OSError, match="^c.jsonl: no such file"):
        load_problems("a.jsonl,c.jsonl")
    Path("a.jsonl").rename("x,y.jsonl")
    assert len(load_problems("x,y.jsonl")) == len(load_problems("x,*.jsonl")) == 2


@pytest.mark.parametrize(
    "columns, question, gold",
    [
        ({"body": "Al has 9.", "answer": 1}, "Al has 9. Which?", "1"),
        ({"Context": "Al has 9", "answer": 1}, "Al has 9 Which?", "1"),
        ({"passage": "Al has 9.", "options": ["(A)7", "(B)8"], "answer": "B"}, "Al has 9. Which?\n(A)7\n(B)8", "B"),
        ({"Choices": ["7", "8"], "answer": "B"}, "Which?\nA) 7\nB) 8", "B"),
        ({"choices": ["7", "0"], "answer": 1}, "Which?\nA) 7\nB) 0", "B"),
        ({"choices": [7, 8], "answer": 8}, "Which?\nA) 7\nB) 8", "8"),
        ({"choices": "['7' '8']", "answer": "B"}, "Which?\nA) 7\nB) 8", "B"),
        ({"options": {"A": 7, "B": 8, "C": None}, "answer": "B"}, "Which?\nA) 7\nB) 8", "B"),
        ({"choices": {"text": ["7", "8"], "label": ["1", "2"]}, "answer": "2"}, "Which?\n1) 7\n2) 8", "2"),
        ({"choices": [{"text": "7", "right": 0}, {"text": "8"}], "answer": "B"}, "Which?\nA) 7\nB) 8", "B"),
        ({"options": ["10", "12"], "answer": 12}, "Which?\nA) 10\nB) 12", "12"),
        ({"choices": {"text": ["7", "8"], "label": None}, "answer": "B"}, "Which?\nA) 7\nB) 8", "B"),
        ({"A": 7, "B": 8, "answer": "(B)"}, "Which?\nA) 7\nB) 8", "(B)"),
        ({"Body": "Al has 9. Which?", "answer": 1}, "Al has 9. Which?", "1"),
        ({"context": ["Al has 9.", "Bo has 2."], "answer": 1}, "Al has 9.\nBo has 2. Which?", "1"),
        ({"table": [["Al", 9], ["Bo", 2]], "answer": 1}, "Al | 9\nBo | 2 Which?", "1"),
        ({"B": 8, "A": 7, "answer": "B"}, "Which?\nA) 7\nB) 8", "B"),
        ({"option_a": "7", "option_b": "8", "answer": "b"}, "Which?\nA) 7\nB) 8", "b"),
        ({"Choice 1": "7", "Choice 2": "8", "answer": "8"}, "Which?\nA) 7\nB) 8", "8"),
    ],
)
def test_a_story_and_options_are_joined_and_reported(load, columns, question, gold):
    assert pairs(load([{"question": "Which?", **columns}], instruction="")) == [(question, gold)]
    assert "--question_template" in load.notes[0]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Al has 9. Which?", "Body": "Al has 9."},
        {"question": "Which? (A) 7 (B) 8", "options": ["7", "8"]},
        {"question": "Which?", "options": [], "context": None, "passage": ""},
        {"question": "Which?", "choices": 4, "context": "school"},
        {"question": "Which?", "options": {"temperature": 0.7, "seed": 1}},
        {"question": "What is 7 + 8?", "a": 7, "b": 8},
    ],
)
def test_columns_that_add_nothing_raise_no_alarm(load, row):
    assert pairs(load([row | {"answer": 15}], instruction="")) == [(row["question"], "15")]
    assert load.notes == []


@pytest.mark.parametrize("gold", [2, "1"])
def test_a_number_that_may_be_an_index_stops(load, gold):
    rows = [{"question": "Which?", "choices": ["7", "8"], "answer": gold}]
    with pytest.raises(ValueError, match="a.jsonl:1: .*'choices'.*--question_template"):
        load(rows)
    template = "{question} 1. {choices.0} 2. {choices.1}"
    assert pairs(load(rows, question_template=template, instruction="")) == [("Which? 1. 7 2. 8", str(gold))]


def test_options_are_told_from_the_questions_own_numbers(load):
    rows = [
        {"question": "Compute 13 - 4*3 + 2.", "choices": ["1", "2", "3", "4"], "answer": 2},
        {"question": "Which is prime? (A) 21 (B) 23", "choices": ["21", "23"], "answer": 1},
    ]
    expected = [("Compute 13 - 4*3 + 2.\nA) 1\nB) 2\nC) 3\nD) 4", "C"), (rows[1]["question"], "B")]
    assert pairs(load(rows, instruction="")) == expected
    assert pairs(load(rows, instruction="", question_template="Q: {question}")) == [("Q: " + q, a) for q, a in expected]
    with pytest.raises(ValueError, match="a.jsonl:3: only some answers"):
        load([*rows, {"question": "3*4?", "choices": ["10", "12"], "answer": 12}])


@pytest.mark.parametrize("other", ["mathTest.jsonl", "test/train_problems.jsonl", "test_no_train_overlap.jsonl"])
def test_a_test_file_stays_out_of_training(tmp_path, other):
    write(tmp_path, f"mathTrain.jsonl {other}")
    assert [p.question for p in load_problems(str(tmp_path), instruction="")] == ["mathTrain.jsonl"]


def test_the_template_reaches_columns_and_nothing_else(load):
    rows = [{"Tale": "{answer}", "problem": "Why?", "meta": {"n": 2}, "Body": "Al has 9.", "answer": 1}]
    latex = r" \frac{a}{b} \neq x_{n} \{1, 2\} \boxed{answer} \boxed{{answer}} {}"
    [problem] = load(rows, question_template=r"{tale}\n{question} {meta.n}" + latex)
    assert problem.question == "{answer}\nWhy? 2" + latex
    assert load(rows, question_template="{question}", instruction="")[0].question == "Why?"
    for name in ("Tail", "Tale.__class__"):
        with pytest.raises(ValueError, match=f"a.jsonl:1: --question_template names '{name}'"):
            load(rows, question_template="{" + name + "}")
    assert load(rows, "test", question_template="{Tail}", instruction="")[0].question == "Al has 9. Why?"
    assert "no column 'Tail'" in load.notes[0]


@pytest.mark.parametrize(
    "cell, gold",
    [
        ("['42']", "42"),
        (' [ "42" ] ', "42"),
        ("[42.0]", "42"),
        ("[1e-05]", "0.00001"),
        (str([r"\frac{3}{4}"]), r"\frac{3}{4}"),
        (r'["\frac{3}{4}"]', r"\frac{3}{4}"),
        (json.dumps(["2π"]), "2π"),
        (str(["f'(x)"]), "f'(x)"),
        (str(["[1, 2]"]), "[1, 2]"),
        (str([r"\boxed{7}"]), "7"),
        ("[1, 2]", "[1, 2]"),
        ("[x]", "[x]"),
    ],
)
def test_a_one_item_list_written_as_text(load, cell, gold):
    assert load([{"question": "q", "answer": cell}])[0].answer == gold
    assert load([{"question": "q", "answer": "['42']"}], need_answer=False)[0].answer == "['42']"


HUMAN, GOLD = {"value": "Is {1} odd?", "from": "human"}, {"from": "assistant", "ground_truth": {"value": "4"}}


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([[HUMAN, GOLD]], indent=1).encode(),
        jsonl([[HUMAN, GOLD]] * 2),
        jsonl([{"0": HUMAN, "1": GOLD}]),
        jsonl([{"conversations": [HUMAN], "answer": 4}]),
        jsonl([{"prompt": json.dumps([HUMAN]), "answer": 4}]),
    ],
)
def test_from_and_value_messages(load, content):
    assert pairs(load(content, instruction="")) == [("Is {1} odd?", "4")]


@pytest.mark.parametrize(
    "before, after, system",
    [
        ("<|im_start|>system\nHi.<|im_end|>\n<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", True),
        ("<｜begin▁of▁sentence｜>Hi.<｜User｜>", "<｜Assistant｜><think>\n", True),
        ("<|start_header_id|>user<|end_header_id|>\n\n", "<|eot_id|><|start_header_id|>assistant", False),
        ("<|user|>\n", "<|end|>\n<|assistant|>\n", False),
        ("<bos><start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n", False),
        ("<s>[INST] ", " [/INST]", False),
    ],
)
def test_a_templated_prompt_is_unwrapped_or_kept_raw(load, before, after, system):
    rows = [{"prompt": before + "Why?" + after, "answer": 1}]
    [problem] = load(rows)
    assert problem.question == f"Why?\n\n{INSTRUCTION}"
    assert problem.history == ({"role": "system", "content": "Hi."},) * system
    assert "--raw_prompts" in load.notes[0] and "(a.jsonl:1)" in load.notes[0]
    [raw] = load(rows, raw_prompts=True)
    assert (raw.question, raw.history, raw.frame, load.notes) == ("Why?", (), (before, after), [])


def test_a_question_that_only_mentions_tokens_keeps_every_word(load):
    text = "A turn opens with <|user|> or <|assistant|>. How many kinds are there?"
    assert load([{"question": text, "answer": 2}], instruction="")[0].question == text


def test_a_raw_prompt_knows_its_templates_cue(load):
    [problem] = load([{"question": "Why?", "answer": 1}], raw_prompts=True, question_template="Q: {question}\nA: ")
    assert (problem.question.join(problem.frame), problem.cue) == ("Q: Why?\nA: ", "\nA: ")


def test_lone_surrogates_are_named(load):
    turns = [{"role": "system", "content": "\ud83d"}, {"role": "user", "content": "Why?"}]
    with pytest.raises(ValueError, match="a.jsonl:1: .*surrogate"):
        load([{"prompt": turns, "answer": 1}])


def write(folder, names):
    """Each file holds one problem, whose question is the file's name."""
    for name in names.split():
        path, rows = folder / name, [{"question": name, "answer": 1}]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes({".parquet": parquet(rows), ".gz": gzip.compress(jsonl(rows))}.get(path.suffix, jsonl(rows)))
        if path.suffix == ".arrow":
            table = pa.Table.from_pylist(rows)
            with pa.ipc.new_stream(path, table.schema) as file:
                file.write_table(table)


@pytest.mark.parametrize(
    "train, test, others",
    [
        ("data/train-0.parquet data/train-1.parquet", "data/test-0.parquet", "README.md .cache/a.json data/dev.json"),
        ("train/a/2.json train/b/10.json", "test/a/1.json", "__MACOSX/train/a.json"),
        ("train/data-0.arrow", "validation/data-0.arrow", "dataset_dict.json train/state.json train/cache-1f.arrow"),
        ("gsm_Train.jsonl.gz", "gsm_testset.json.gz", "extra.jsonl"),
        ("contest.jsonl interval.jsonl", "held_out.jsonl", "eval.jsonl"),
        ("train_test/train.jsonl", "train_test/test500.jsonl", ""),
    ],
)
@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.*"])
def test_folders_and_globs_never_mix_splits(tmp_path, pattern, train, test, others):
    write(tmp_path / "test", f"{train} {test} {others}")  # the folder's own name says nothing
    for split, names in (("train", train), ("test", test)):
        notes = []
        problems = load_problems(f"{tmp_path}/test{pattern}", split, instruction="", report=notes.append)
        assert [p.question for p in problems] == names.split()
        assert problems[0].source.endswith(f"{problems[0].question}:1") and "of other splits" in notes[0]


def test_folders_with_nothing_to_train_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "a/test.jsonl b/README.md c.jsonl")
    for spec, message in (("a", "only files of a test"), ("b", "no data files"), ("a/*.csv", "no such file")):
        with pytest.raises((ValueError, OSError), match=message):
            load_problems(spec)
    assert len(load_problems("*.jsonl")) == 1


def test_bad_and_oversized_gzip(load, monkeypatch):
    packed = gzip.compress(b" " * 2_000_000)
    for content in (packed[:-20], b"{}", packed[:12] + b"\xff" * 20):
        with pytest.raises(ValueError, match="a.jsonl.gz: not a readable gzip file"):
            load(content, name="a.jsonl.gz")
    monkeypatch.setitem(datafiles._MAX_MB, ".jsonl", 1)
    with pytest.raises(ValueError, match="unpacked, it is over the limit of 1 MB"):
        load(packed, name="a.jsonl.gz")


def test_evaluation_files_of_one_name_are_told_apart():
    assert list(set_names("a/test.jsonl,b/test.jsonl,b/dev.jsonl.gz")) == ["a-test.jsonl", "b-test.jsonl", "dev"]
