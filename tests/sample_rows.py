"""Rows in the usual formats, and a fixture that loads them from a file."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data import load_problems

DAPO = (
    "Solve the following math problem step by step. The last line of your response should be of the form Answer: "
    "$Answer (without quotes) where $Answer is the answer to the problem.\n\n{}\n\n"
    'Remember to put your answer on its own line after "Answer:".'
)


def verl_row(question, answer, index="0"):
    return {
        "prompt": [{"content": DAPO.format(question), "role": "user"}],
        "reward_model": {"ground_truth": answer, "style": "rule"},
        "extra_info": {"index": index},
    }


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, *args, name="a.jsonl", **options):
        (tmp_path / name).write_bytes(jsonl(content) if isinstance(content, list) else content)
        load.notes = []
        return load_problems(str(tmp_path / name), *args, report=load.notes.append, **options)

    return load
