"""Files as people, Windows and spreadsheets save them give the same rows, or a message with file, line and cause."""

import csv
import io
import json
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data import files as datafiles
from data.files import read_rows

ROWS = [{"question": 'Café, "1; 2"\nand ×?', "answer": "3"}, {"question": "Half?", "answer": r"\frac{1}{2}"}]


def read(path, content=None, notes=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(str(path), {"question", "answer"}, ([] if notes is None else notes).append, {}))


def as_text(rows, suffix, delimiter=","):
    if suffix == "json":
        return json.dumps(rows, indent=1, ensure_ascii=False)
    if suffix == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter="\t" if suffix == "tsv" else delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("suffix, lines", [("jsonl", [1, 2]), ("json", [2, 6]), ("csv", [2, 4]), ("tsv", [2, 4])])
def test_encodings_and_line_ends(tmp_path, suffix, lines, encoding, newline):
    content = as_text(ROWS, suffix).replace("\n", newline).encode(encoding)
    assert read(tmp_path / f"a.{suffix}", content) == list(zip(lines, ROWS, strict=True))


def test_random_cells_survive_every_text_format(tmp_path):
    rng = random.Random(0)

    def cell():
        return "x" + "".join(rng.choices(",;\t|\"'\n \\{}[]é中\u2028\x85😀1", k=rng.randrange(12))) + "y"

    for _ in range(200):
        rows = [{"question": cell(), "answer": cell(), "note": cell()} for _ in range(rng.randint(1, 5))]
        suffix = rng.choice(["jsonl", "json", "csv", "tsv"])
        text = as_text(rows, suffix, rng.choice(",;\t|"))
        assert [row for _, row in read(tmp_path / f"a.{suffix}", text)] == rows


def test_title_blank_rows_and_a_repeated_header(tmp_path):
    notes = []
    text = "Question\nWeek 1, set A;;\n\n Question ;Answer;\n;;\nOne, two?; 3;\n\nQuestion;Answer;\nShort\n"
    assert read(tmp_path / "a.CSV", text, notes) == [
        (6, {"Question": "One, two?", "Answer": "3"}),
        (9, {"Question": "Short", "Answer": ""}),
    ]
    assert "header is on line 4" in notes[0] and "a.CSV:8: skipped a repeat" in notes[1]


def test_one_column(tmp_path):
    assert read(tmp_path / "a.csv", "question\na; b\n") == [(2, {"question": "a; b"})]


def test_joined_json_files(tmp_path):
    assert read(tmp_path / "a.json", '{"a": 1}\n\n\ufeff{"a": 2}') == [(1, {"a": 1}), (3, {"a": 2})]


def test_json_floats_are_floats_that_keep_their_digits(tmp_path):
    [(_, row)] = read(tmp_path / "a.jsonl", '{"a": 0.12345678901234567890123}')
    assert row["a"] == 0.12345678901234567890123 and str(row["a"]) == "0.12345678901234567890123"


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "question,answer\na,1\ncafé,2\n".encode("cp1252"), r"a.csv:3: not valid UTF-8 \(Windows-1252"),
        ("a.csv", "question,answer\na,1\nb, c,2\n", "a.csv:3: more cells than the header"),
        ("a.csv", 'question,answer\n"a,1\nb,2\n', "a.csv:2: bad quoting"),
        ("a.csv", "question,answer,answer\na,1,2\n", "a.csv:1: two columns are named 'answer'"),
        ("a.csv", "", "a.csv: the file is empty"),
        ("a.jsonl", "\ufeff \n", "a.jsonl: the file is empty"),
        ("a.jsonl", '{"a": 1}\n{"a": "\\sqrt"}\n', r"a.jsonl:2: not valid JSON: Invalid \\escape"),
        ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "a.jsonl:2: not valid JSON"),
        ("a.jsonl", '{"a": 1}\n7\n', "a.jsonl:2: expected an object"),
        ("a.jsonl", '{"a": ' + "9" * 5000 + "}", "a.jsonl:1: a number is too long"),
        ("a.jsonl", '{"a": ' + "[" * 100_000, "a.jsonl:1: .*nesting too deep"),
        ("a.json", '[\n{"a": 1},\n{"a": 2}', "a.json:3: the list is not closed"),
        ("a.parquet", "version https://git-lfs", "a.parquet: not a readable parquet file"),
        ("a.parquet", "", "a.parquet: not a readable parquet file"),
        ("a.xlsx", "PK", "a.xlsx: expected a path .* that ends in one of .jsonl"),
        ("absent.csv", None, "absent.csv: no such file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises((ValueError, OSError), match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    "text, doubtful",
    [
        ("question;answer\na;0,5", True),
        ("question\tanswer\na\t0,5", True),
        ("question\tanswer\na\t-2,1\nb\t0.5", False),
        ("question\tanswer\r\na\t-2,1\r\nb\t0.5\r\n", False),
        ('question,answer\na,"0,5"', False),
        ("question,answer\na,1.23457E+11", True),
        ("question,answer\na,1E-07", False),
        ("question,answer\na,02-Jan", True),
        ("question,answer\na,#NAME?", True),
    ],
)
def test_spreadsheet_damage_is_marked(tmp_path, text, doubtful):
    assert bool(getattr(read(tmp_path / "a.csv", text)[0][1]["answer"], "doubt", "")) == doubtful


def test_parquet_rows_count_on_across_row_groups(tmp_path):
    rows = [{"n": n, "nested": {"list": [n]}} for n in range(1, 601)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=250)
    assert read(tmp_path / "a.parquet") == list(enumerate(rows, 1))


def test_parquet_float32_gains_no_digits(tmp_path):
    pq.write_table(pa.table({"a": pa.array([0.1, None], pa.float32()), "b": ["x", "y"]}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [(1, {"a": 0.1, "b": "x"}), (2, {"a": None, "b": "y"})]


def test_missing_pyarrow_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match="pip install pyarrow"):
        read(tmp_path / "a.parquet", "PAR1")


def test_size_limits(tmp_path, monkeypatch):
    with open(tmp_path / "a.jsonl", "wb") as file:
        file.truncate(501_000_000)  # sparse
    with pytest.raises(ValueError, match="501 MB is over the limit of 500 MB"):
        read(tmp_path / "a.jsonl")
    monkeypatch.setattr(datafiles, "_MAX_PARQUET_ROWS", 2)
    pq.write_table(pa.table({"a": [1, 2, 3]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="3 rows are over the limit of 2"):
        read(tmp_path / "a.parquet")
