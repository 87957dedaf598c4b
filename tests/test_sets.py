"""A run keeps its problems in its folder, and trains on none that it is scored on."""

import json
import math
import random
import shutil
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_hub import hub  # noqa: F401 (a fixture)
from tiny import contents, evaluated, log, settings, train_in_project, weights, write_rows

from data import load_problems
from data.rows import RowReader
from harness.sets import new_sets, read_sets, resumed_sets

# ruff: noqa: F811


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


# Which problems are trained on, and which are scored


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens a run's sets, anew or again. Problem n of a file is "What is n * 7?", which the evaluation files shout."""
    monkeypatch.chdir(tmp_path)
    files = {"train": range(10), "few": [20, 21, 2, 3], "other": [5, 22], "low": range(5), "high": range(5, 10)}
    for name, numbers in files.items():
        form = "What is {} * 7?" if name == "train" else "WHAT  IS {}*7"
        write_rows(f"{name}.jsonl", [{"question": form.format(n), "answer": n * 7} for n in numbers])

    def start(earlier=None, **changes):
        said = []
        chosen = settings(**{"data": "train.jsonl"} | changes)
        if earlier:
            sets = resumed_sets(read_sets(Path("out"), earlier.record()), chosen, said.append)
        else:
            sets = new_sets(chosen, said.append)
        sets.write(Path("out"))
        start.said = "\n".join(said)
        return sets

    return start


def numbers(problems):
    return [int(problem.answer) // 7 for problem in problems]


def marked(sets, name):
    return numbers(problem for problem in sets.evaluation[name].problems if problem.trained_on)


@pytest.mark.parametrize("limit", [0, 2])
def test_a_whole_evaluation_set_is_left_out_whatever_its_limit(start, limit):
    sets = start(eval_data="few.jsonl", eval_limit=limit)
    assert numbers(sets.training.problems) == [0, 1, 4, 5, 6, 7, 8, 9]
    assert numbers(sets.benchmarks(limit)["few"]) == [20, 21, 2, 3][: limit or 4]
    assert "2 of few's 4 problems are also in --data (few.jsonl:3, few.jsonl:4" in start.said
    assert "2 problem(s) are left out of training" in start.said and marked(sets, "few") == []


def test_a_file_shows_each_pair_of_twins(start):
    start(eval_data="few.jsonl")
    [file] = Path("out").glob("problems/twins-few-*.txt")
    assert file.relative_to("out").as_posix() in start.said
    for pair, n in zip(file.read_text().split("-" * 80), (2, 3), strict=True):
        assert f"few.jsonl:{n + 1}, with the answer {n * 7}:\nWHAT  IS {n}*7" in pair
        assert f"train.jsonl:{n + 1}, with the answer {n * 7}:\nWhat is {n} * 7?" in pair


def test_a_user_may_train_on_the_test(start):
    sets = start(eval_data="few.jsonl", train_on_test=True)
    assert len(sets.training.problems) == 10 and "are trained on, and are also scored apart" in start.said
    assert marked(sets, "few") == [2, 3]


@pytest.mark.parametrize(
    "changes, left",
    [
        ({"eval_data": "train.jsonl"}, 10),
        ({"eval_data": "train.jsonl", "eval_limit": 3}, 10),
        ({"eval_data": "train.jsonl,few.jsonl"}, 8),
        ({"eval_data": "train.jsonl", "validation": 3}, 7),
        ({"eval_data": "low.jsonl,high.jsonl"}, 10),
    ],
)
def test_an_evaluation_set_that_is_the_training_data_stays_in_it_with_a_warning(start, changes, left):
    sets = start(**changes)
    assert len(sets.training.problems) == left and "warning: " in start.said
    assert ("is the training data itself" in start.said) == (left == 10)
    trained_on = {n for name in sets.evaluation for n in marked(sets, name)}
    assert trained_on == set(numbers(sets.training.problems))
    assert start(sets, **changes).evaluation == sets.evaluation


@pytest.mark.parametrize("train_on_test", [False, True])
def test_validation_has_no_twin_in_training(start, train_on_test):
    sets = start(data="train.jsonl,low.jsonl,high.jsonl", validation=4, train_on_test=train_on_test)
    held_out = set(numbers(sets.benchmarks(limit=1)["validation"]))
    assert sorted(numbers(sets.training.problems)) == sorted(2 * list(set(range(10)) - held_out))
    with pytest.raises(ValueError, match="leaves no problem to train on"):
        start(data="train.jsonl,low.jsonl,high.jsonl", validation=19)


def test_a_resume_keeps_its_problems_and_scores_an_added_set_without_them(start):
    sets = began = start(eval_data="few.jsonl")
    for eval_data in ("", "other.jsonl"):
        sets = start(sets, eval_data=eval_data)
        assert sets.training == began.training and len(sets.evaluation) == bool(eval_data)
    assert "1 of other's 2 problems are also in --data (other.jsonl:1" in start.said
    assert "the run began with them" in start.said

    for _ in range(2):
        sets = start(sets, eval_data="few.jsonl,other.jsonl")
        assert numbers(sets.evaluation["few"].problems) == [20, 21, 2, 3]
        assert numbers(sets.evaluation["other"].problems) == [22]
    whole = start(began, eval_data="other.jsonl", train_on_test=True)
    assert numbers(whole.evaluation["other"].problems) == [5, 22] and marked(whole, "other") == [5]


def test_a_changed_reader_changes_no_problem_of_a_run(start, monkeypatch):
    options = dict(eval_data="few.jsonl", validation=3)
    began = start(**options)
    monkeypatch.setattr(RowReader, "read", lambda *_: pytest.fail("a row was read again"))
    resumed = start(began, **options)
    assert (resumed.training, resumed.evaluation) == (began.training, began.evaluation)


def test_another_built_in_task_is_other_data(start):
    began = start(data="arithmetic")
    with pytest.raises(ValueError, match="--data has other contents"):
        start(began, data="equations")


def test_a_run_keeps_the_commit_that_it_read(start, hub):
    first = hub.commit("math-ai/aime25", {"test.jsonl": Path("train.jsonl").read_bytes()}, "dataset")
    options = dict(data="hf://math-ai/aime25/test.jsonl", eval_data="aime25")
    began = start(**options)
    assert began.record()["commits"] == {"math-ai/aime25": first}
    hub.commit("math-ai/aime25", {"test.jsonl": Path("low.jsonl").read_bytes()}, "dataset")
    assert len(start(**options).training.problems) == 5
    assert start(began, **options).record() == began.record()
    hub.go_offline()
    assert start(began, **options).record() == began.record()


def test_a_run_on_dapo_leaves_out_just_the_planted_problems(public_data, start):
    data = public_data / "benchmarks" / "dapo_math_17k_sample.parquet"
    problems = load_problems(str(data))
    wordings = [
        lambda text: text,
        str.upper,
        lambda text: "  " + text.replace(" ", "  ").lower(),
        lambda text: text + "\nPlease reason step by step, and put your final answer within \\boxed{}.",
        lambda text: f"Give the result in <answer> tags.\n{' '.join(text.split())}",
    ]
    planted = random.Random(0).sample(problems, 40)
    rows = []
    for n, problem in enumerate(planted):
        _, *paragraphs, _ = problem.question.split("\n\n")  # DAPO's instructions come first and last
        reword = wordings[n % len(wordings)]
        rows.append({"problem": reword("\n\n".join(paragraphs)), "answer": problem.answer})

    sets = start(data=str(data), eval_data=write_rows("planted.jsonl", rows))
    expected = [problem.source for problem in problems if problem not in planted]
    assert [problem.source for problem in sets.training.problems] == expected


# The files in the run's folder, and a resume

ALL_SETS = dict(eval_data="seen.jsonl", validation=2, eval_every=1, eval_samples=2, instruction="")


def test_the_first_start_writes_each_set_as_a_readable_file_with_ids(project):
    record = train_in_project(**ALL_SETS)["sets"]
    training = rows_of(f"out/{record['training']['file']}")
    validation = rows_of(f"out/{record['evaluation']['validation']['file']}")
    seen = rows_of(f"out/{record['evaluation']['seen']['file']}")
    for lines, source in ((training + validation, rows_of("plain.jsonl")), (seen, rows_of("seen.jsonl"))):
        assert [line["question"] for line in lines] == [source[line["id"]]["question"] for line in lines]
        assert [line["answer"] for line in lines] == [str(source[line["id"]]["answer"]) for line in lines]
    assert len(validation) == 2 and [line["id"] for line in seen] == [0, 1, 2]
    assert [line["id"] for line in training] == sorted(set(range(3, 10)) - {line["id"] for line in validation})


def gone():
    Path("plain.jsonl").unlink()
    Path("seen.jsonl").unlink()
    return {}


def moved():
    Path("elsewhere").mkdir()
    shutil.move("plain.jsonl", "elsewhere/renamed.jsonl")
    shutil.move("seen.jsonl", "elsewhere")
    return dict(data="elsewhere/renamed.jsonl", eval_data="elsewhere/seen.jsonl")


def reformatted():
    lines = [f"{row['question']},{row['answer']}\n" for row in rows_of("plain.jsonl")]
    Path("plain.csv").write_text("problem,answer\n" + "".join(lines))
    Path("seen.jsonl").write_text(Path("seen.jsonl").read_text().replace(": ", ":"))
    return dict(data="plain.csv")


@pytest.mark.parametrize("change_sources", [gone, moved, reformatted])
def test_a_resume_is_exact_when_its_sources_are(project, capsys, change_sources):
    train_in_project(**ALL_SETS, max_steps=2, out_dir="unbroken")
    train_in_project(**ALL_SETS)
    kept = contents("out/problems")
    config = train_in_project(**ALL_SETS | change_sources(), max_steps=2)
    assert ("the run uses its own copy" in capsys.readouterr().out) == (change_sources is gone)
    assert weights("out") == weights("unbroken") and log("out") == log("unbroken")
    assert log("out", "samples") == log("unbroken", "samples")
    assert config["changes"] == [] and contents("out/problems") == kept


def test_a_mistyped_source_is_not_taken_for_one_that_is_gone(project):
    train_in_project()
    with pytest.raises(SystemExit, match="plane.jsonl"):
        train_in_project(max_steps=2, data="plane.jsonl")


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda rows: rows[:-1], id="a row less"),
        pytest.param(lambda rows: [*rows, {"question": "2 - 0?", "answer": 2}], id="a row more"),
        pytest.param(lambda rows: rows[::-1], id="another order"),
        pytest.param(lambda rows: [*rows[:-1], rows[-1] | {"answer": 3}], id="another gold"),
        pytest.param(lambda rows: [*rows[:-1], rows[-1] | {"level": 3}], id="a column that the reward may read"),
    ],
)
def test_data_that_gives_other_problems_is_refused(project, edit):
    options = dict(reward="sums.py:accuracy", validation=2, eval_every=1)
    train_in_project(**options)
    write_rows("plain.jsonl", edit(rows_of("plain.jsonl")))
    before = contents("out")
    with pytest.raises(SystemExit, match="--data has other contents"):
        train_in_project(**options, max_steps=2)
    assert contents("out") == before


@pytest.mark.parametrize("data", ["parts", "parts/*.jsonl"])
def test_a_file_that_is_added_to_a_folder_of_data_is_refused(project, data):
    Path("parts").mkdir()
    shutil.copy("plain.jsonl", "parts/train-0.jsonl")
    train_in_project(data=data)
    write_rows("parts/train-1.jsonl", [{"question": "2 - 0?", "answer": 2}])
    with pytest.raises(SystemExit, match="--data has other contents"):
        train_in_project(data=data, max_steps=2)


def test_evaluation_sets_may_change_on_a_resume_which_is_recorded(project):
    train_in_project(eval_data="seen.jsonl", eval_every=1)
    write_rows("seen.jsonl", [{"question": "20 - 18?", "answer": 2}])
    write_rows("new.jsonl", [{"question": f"{n + 1} - {n}?", "answer": 1} for n in (30, 40)])
    train_in_project(eval_data="seen.jsonl,new.jsonl", eval_every=1, max_steps=2)
    config = train_in_project(eval_data="new.jsonl", eval_every=1, max_steps=3)
    sizes = [(row.get("eval/seen/problems"), row.get("eval/new/problems")) for row in log("out")]
    assert sizes == [(3, None), (3, None), (1, 2), (None, 2)]
    recorded = [(change["after_step"], change["setting"]) for change in config["changes"]]
    assert recorded == [(1, "eval_data_crc32"), (2, "eval_data_crc32")]

    trained_on = {group["source"] for group in log("out", "samples")}
    assert trained_on == {f"plain.jsonl:{line}" for line in range(4, 11)}  # the first set's twins stay out


@pytest.mark.parametrize("name", ["train", "eval-validation", "eval-seen"])
def test_a_file_of_problems_that_is_edited_or_gone_is_named(project, name):
    train_in_project(**ALL_SETS)
    [file] = Path("out").glob(f"problems/{name}-*.jsonl")
    text = file.read_text()
    file.write_text(text.replace("?", "!", 1))
    with pytest.raises(SystemExit, match=f"{file.name}.*gone or was edited"):
        train_in_project(**ALL_SETS, max_steps=2)
    with pytest.raises(SystemExit, match=f"{file.name}.*gone or was edited"):
        evaluated("--model=out/model", "--as_trained")
    file.unlink()
    with pytest.raises(SystemExit, match=f"{file.name}.*gone or was edited"):
        train_in_project(**ALL_SETS, max_steps=2)
    file.write_text(text)
    assert train_in_project(**ALL_SETS, max_steps=2)["changes"] == []


# The row that a reward gets

NOTES_THE_ROW = """
def f(response, problem):
    with open("rows.txt", "a") as file:
        file.write(ascii(problem.row) + "\\n")
    return len(response) % 2
"""
COLUMNS = {
    "date": pa.array([date(2024, 2, 29)]),
    "timestamp": pa.array([datetime(2024, 2, 29, 1, 2, 3, 4)]),
    "time": pa.array([time(1, 2, 3)]),
    "duration": pa.array([timedelta(days=1, microseconds=1)]),
    "decimal": pa.array([Decimal("1.10")]),
    "bytes": pa.array([b"\xff\x00"]),
    "numbers": pa.array([[math.nan, -math.inf, 1.0, None]]),
    "nested": pa.array([{"when": [date(2024, 1, 1)], "large": 2**62 + 1, "text": "é\n\u2028"}]),
}


def rows_that_the_reward_gets(columns):
    """In the first step, in a step after a resume without the source, and in an evaluation of the run's model."""
    pq.write_table(pa.table({"question": ["1 - 0?"], "answer": [1], **columns}), "one.parquet")
    Path("r.py").write_text(NOTES_THE_ROW)
    options = dict(data="one.parquet", eval_data="one.parquet", reward="r.py:f")
    train_in_project(**options)
    Path("one.parquet").unlink()
    train_in_project(**options, max_steps=2)
    evaluated("--model=out/model", "--as_trained")
    lines = Path("rows.txt").read_text().splitlines()
    assert len(lines) == 16 + 16 + 4
    return set(lines)


def test_a_reward_gets_parquets_own_values_before_and_after_a_resume(project):
    row = {"question": "1 - 0?", "answer": 1} | {name: column[0].as_py() for name, column in COLUMNS.items()}
    assert rows_that_the_reward_gets(COLUMNS) == {ascii(row)}


def test_a_map_and_a_time_zone_are_the_same_before_and_after_a_resume(project):
    columns = {
        "map": pa.array([[(1, "a"), (2, "b")]], pa.map_(pa.int64(), pa.string())),
        "zoned": pa.array([datetime(2024, 2, 29, tzinfo=UTC)]),
    }
    [row] = rows_that_the_reward_gets(columns)
    assert "'map': [[1, 'a'], [2, 'b']]" in row and ascii(datetime(2024, 2, 29, tzinfo=UTC)) in row


@pytest.mark.parametrize("cell", [{"$date": "2024-02-29T00:00:00Z"}, {"$date": 1709164800000}, {"$decimal": "1.5"}])
def test_a_cell_that_looks_like_a_stored_date_or_number_stays_as_it_is(start, cell):
    """MongoDB's exports hold such cells."""
    row = {"question": "1 - 0?", "answer": 1, "created": cell}
    began = start(data=write_rows("exported.jsonl", [row]))
    assert began.training.problems[0].row == row
    assert start(began, data="exported.jsonl").training.problems[0].row == row
