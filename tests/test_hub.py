"""Downloads from a stand-in for the hub: revisions, commits, and failures."""

import pytest
from mock_hub import hub  # noqa: F401 (a fixture)
from sample_rows import jsonl, parquet, verl_row

from data import load_problems
from data.problems import dataset_name
from pretrained.hub import download_model, snapshot_commit

# ruff: noqa: F811


def download(name):
    return download_model(name, ["*"])


def test_a_model_has_commits_and_may_be_gated(hub):
    first = hub.commit("me/model", {"config.json": b"1"}, tag="v1")
    second = hub.commit("me/model", {"config.json": b"2"})
    for name, commit, content in [("", second, "2"), ("@v1", first, "1"), (f"@{first}", first, "1")]:
        folder = download("me/model" + name)
        assert (snapshot_commit(folder), (folder / "config.json").read_text()) == (commit, content)
    with pytest.raises(ValueError, match="(?s)me/model@v2.*Revision Not Found"):
        download("me/model@v2")
    hub.commit("me/closed", {"config.json": b"3"})
    hub.gated.add("me/closed")
    with pytest.raises(ValueError, match="(?s)me/closed.*gated"):
        download("me/closed")


NAMED = {
    "BytedTsinghua-SIA/DAPO-Math-17k": {"data/dapo-math-17k.parquet": parquet([verl_row("a", "1", i) for i in "xy"])},
    "HuggingFaceH4/MATH-500": {"test.jsonl": jsonl([{"problem": "a", "solution": r"\boxed{0}", "answer": "2"}])},
    "math-ai/amc23": {"test-00000-of-00001.parquet": parquet([{"question": "a", "answer": 3.0}])},
    "Maxwell-Jia/AIME_2024": {"aime_2024_problems.parquet": parquet([{"Problem": "a", "Solution": "s", "Answer": 4}])},
    "math-ai/aime25": {"test.jsonl": jsonl([{"problem": "a", "answer": 5}])},
    "openai/gsm8k": {
        "main/train-00000-of-00001.parquet": parquet([{"question": "a", "answer": "So.\n#### 6"}]),
        "main/test-00000-of-00001.parquet": parquet([{"question": "a", "answer": "So.\n#### 7"}]),
    },
}


def gold(spec, split="train"):
    [problem] = load_problems(spec, split, question_column="task", answer_column="gold")
    return problem.answer


def test_named_sets_load_and_are_cached(hub, monkeypatch):
    for repo, contents in NAMED.items():
        hub.commit(repo, contents, "dataset")
    assert [gold(name) for name in ("dapo", "math500", "amc23", "aime24", "aime25", "gsm8k")] == list("123456")
    assert gold("gsm8k", "test") == "7"
    hub.go_offline()
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's retries
    assert gold("math500") == "2"
    with pytest.raises(ValueError, match="hf://me/mine/c.csv: .*cannot find the requested files"):
        gold("hf://me/mine/c.csv")


@pytest.mark.parametrize("tag", ["v1.0", "refs/pr/3", "refs/convert/parquet"])
def test_a_data_set_is_read_at_its_revision(hub, tag):
    first = hub.commit(
        "math-ai/aime25", {"test.jsonl": jsonl([{"task": "a", "problem": "a", "gold": 1, "answer": 1}])}, "dataset", tag
    )
    hub.commit(
        "math-ai/aime25", {"test.jsonl": jsonl([{"task": "a", "problem": "a", "gold": 2, "answer": 2}])}, "dataset"
    )
    for revision, expected in (("", "2"), (f"@{tag}", "1"), (f"@{first}", "1")):
        assert gold(f"aime25{revision}") == expected
        assert gold(f"hf://math-ai/aime25{revision}/test.jsonl") == expected
        assert gold(f"hf://datasets/math-ai/aime25{revision}/test.jsonl") == expected
        assert dataset_name(f"aime25{revision}") == "aime25"


@pytest.mark.parametrize(
    "spec, message",
    [
        ("hf://me/mine/b.csv", "Entry Not Found"),
        ("hf://me/other/a.csv", "Repository Not Found"),
        ("hf://me/mine@v9/in/a.csv", "Revision Not Found"),
        ("hf://me/mine/huge.csv", "1,000 MB is over the limit of 500 MB"),
        ("hf://me/closed/a.csv", "gated"),
        ("hf://me/a.csv", "write a hub file as hf://owner/repo/"),
    ],
)
def test_a_failed_download_names_the_cause(hub, spec, message):
    hub.commit("me/mine", {"in/a.csv": b"task,gold\na,8\n", "huge.csv": b""}, "dataset")
    hub.commit("me/closed", {"a.csv": b""}, "dataset")
    hub.gated.add("me/closed")
    hub.sizes["huge.csv"] = 10**9
    assert gold("hf://me/mine/in/a.csv") == "8"
    with pytest.raises((ValueError, OSError), match=f"(?s)^{spec}.*{message}"):
        gold(spec)
