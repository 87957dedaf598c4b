import itertools
import json
import shutil
import signal
from statistics import fmean

import pytest
from tiny import ROOT, contents, log, write_rows

import eval as evaluation
import reward
from harness.evaluation import pass_at_k, summarise, wilson_interval
from harness.responses import Output


@pytest.mark.parametrize("n", range(1, 7))
def test_pass_at_k_equals_counting_subsets(n):
    for right, k in itertools.product(range(n + 1), range(1, n + 1)):
        expected = fmean(min(subset) < right for subset in itertools.combinations(range(n), k))
        assert pass_at_k(n, right, k) == pytest.approx(expected)


def test_wilson_interval_meets_its_defining_equation():
    for bound in wilson_interval(0.3, 40):
        assert abs(bound - 0.3) == pytest.approx(1.96 * (bound * (1 - bound) / 40) ** 0.5, abs=1e-4)
    assert wilson_interval(0, 30) == pytest.approx((0, 0.1135), abs=1e-4)


def test_rescoring_needs_no_model_and_votes_by_value(tmp_path):
    problems = [
        ("1/2", [r"\boxed{0.5}", r"\boxed{\frac12}", r"\boxed{3}", "so it is 0.5"]),
        ("7", [r"\boxed{7}", r"\boxed{8}", r"\boxed{7} and on", "no idea"]),
    ]
    rows = [
        dict(data="mine", problem=i, question="q", gold=gold, response=text, tokens=10, finished="and on" not in text)
        for i, (gold, texts) in enumerate(problems)
        for text in texts
    ]
    (tmp_path / "in.jsonl").write_text("\ufeff" + "".join(json.dumps(row) + "\r\n" for row in rows) + "\n")
    argv = ["--model=absent", f"--rescore={tmp_path}/in.jsonl", f"--out={tmp_path}/s.json"]
    evaluation.main(argv)
    scores = json.loads((tmp_path / "s.json").read_text())["mine"]
    expected = {"problems": 2, "pass@1": 3 / 8, "pass@4": 1, "majority": 0.75, "cut": 1 / 8, "right_if_finished": 3 / 7}
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    evaluation.main([*argv, "--strict=false"])
    assert [row["correct"] for row in log(tmp_path, "s.responses")[:4]] == [True, True, False, True]


def test_several_sets_in_one_call_and_their_responses_rescore_alike(tiny, tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("Question,Answer\n1+1?,2\n2+2?,4\n")
    reward = f"--reward={ROOT}/tests/rewards.py:coin"
    sets = f"--data=arithmetic, {tmp_path}/mine.csv"
    evaluation.main([f"--model={tiny}", sets, "--limit=3", "--max_new_tokens=9", reward, f"--out={tmp_path}/a.json"])
    scores, rows = json.loads((tmp_path / "a.json").read_text()), log(tmp_path, "a.responses")
    assert {name: s["problems"] for name, s in scores.items()} == {"arithmetic": 3, "mine": 2} and len(rows) == 20
    assert 0 < scores["mine"]["pass@1"] == fmean(row["correct"] for row in rows[12:]) < 1
    assert "95% interval" in capsys.readouterr().out
    evaluation.main([f"--rescore={tmp_path}/a.responses.jsonl", reward])
    assert json.loads((tmp_path / "a.rescored.json").read_text()) == scores
    evaluation.main([f"--rescore={tmp_path}/a.responses.jsonl", f"--out={tmp_path}/a.json"])
    assert log(tmp_path, "a.1.responses") == rows
    with pytest.raises(SystemExit, match="would overwrite"):
        evaluation.main([sets, f"--out={tmp_path}/mine.csv"])


@pytest.mark.parametrize(
    "word, message",
    [
        ("--samples=0", "--samples must be above 0"),
        ("--samples=1000000000", "--samples must be at most"),
        ("--top_p=2", "--top_p"),
        ("--scored_by=absent", "--scored_by must be a function of --reward"),
        ("--data=math50", "math500"),
        ("--data=arithmetic,arithmetic", "both called"),
        ("--out=.", "--out"),
        ("--rescore=absent.jsonl", "absent.jsonl"),
        (f"--rescore={ROOT}/requirements.txt", "requirements.txt:1"),
    ],
)
def test_bad_input_is_named(tiny, tmp_path, word, message):
    with pytest.raises(SystemExit, match=message):
        evaluation.main([f"--model={tiny}", f"--out={tmp_path}/s.json", word])


ENDS_WITH_E = """
def ends_with_e(response, problem):
    return response.endswith("e")
"""


def scored(tmp_path, *argv):
    evaluation.main([*argv, f"--out={tmp_path}/e.json"])
    return log(tmp_path, "e.responses")


def test_a_signal_while_a_set_is_graded_saves_it_and_starts_no_other(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reward, "extract_answer", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        scored(
            tmp_path, f"--model={tiny}", "--data=arithmetic,arithmetic-validation", "--limit=1", "--max_new_tokens=2"
        )
    assert list(json.loads((tmp_path / "e.json").read_text())) == ["arithmetic"]


def test_keep_stop_shows_a_reward_the_stop_string(tiny, tmp_path):
    (tmp_path / "r.py").write_text(ENDS_WITH_E)
    argv = [f"--model={tiny}", "--limit=8", "--stop=e", "--temperature=5", "--max_new_tokens=60"]
    argv.append(f"--reward={tmp_path}/r.py:ends_with_e")
    hidden = scored(tmp_path, *argv)
    kept = scored(tmp_path, *argv, "--keep_stop")
    assert not any(row["correct"] for row in hidden) and any(row["correct"] for row in kept)
    assert [row["response"].removesuffix("e") for row in kept] == [row["response"] for row in hidden]


def test_a_nan_in_a_column_is_written_as_null(tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"question": "1 + 1?", "answer": 2, "level": [float("nan")]}])
    rows = scored(tmp_path, f"--model={tiny}", f"--data={path}", "--max_new_tokens=2")
    assert rows[0]["row"]["level"] == [None]


def test_transformers_layers_give_the_same_answers(tiny, tmp_path, monkeypatch):
    used = []
    monkeypatch.setattr(evaluation, "speed_up", lambda decoder, **_: used.append(type(decoder).__module__))
    argv = [f"--model={tiny}", "--limit=2", "--max_new_tokens=6"]
    assert scored(tmp_path, *argv) == scored(tmp_path, *argv, "--transformers_layers")
    assert used == ["model", "engine.transformers_model"]


@pytest.mark.parametrize("samples", [256, 1024])
def test_the_vote_compares_each_answer_with_few_others(monkeypatch, samples):
    calls = []
    same_answer = reward.same_answer
    monkeypatch.setattr(reward, "same_answer", lambda *pair: calls.append(pair) or same_answer(*pair))
    answers = [rf"\frac{{{n}}}{{7}}" for n in range(2, samples)] + ["0.5", "1/2"]
    shared = dict(problem=0, finished=True, tokens=1, grader="verifier")
    records = [shared | dict(extracted=answer, correct=answer in ("0.5", "1/2")) for answer in answers]
    assert summarise(records)["majority"] == 1 and 0 < len(calls) <= samples


def test_an_earlier_evaluation_is_kept_and_each_says_what_it_scored(tiny, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    data = write_rows(tmp_path / "a.jsonl", [{"question": "1 + 1?", "answer": 2}])
    argv = [f"--data={data},arithmetic", "--limit=1", "--max_new_tokens=3"]
    scored(tmp_path, f"--model={tiny}", *argv)
    first = [(tmp_path / name).read_bytes() for name in ("e.json", "e.responses.jsonl")]
    with pytest.raises(SystemExit, match="absent"):
        scored(tmp_path, f"--model={tiny}", "--data=absent.jsonl")
    assert not (tmp_path / "e.1.json").exists()
    scored(tmp_path, f"--model={other}", *argv, "--temperature=0.3", "--system_prompt=Be brief.")
    write_rows(data, [{"question": "1 + 1?", "answer": 3}])
    scored(tmp_path, f"--model={tiny}", *argv)

    assert [(tmp_path / name).read_bytes() for name in ("e.1.json", "e.1.responses.jsonl")] == first
    one, two, three = (json.loads((tmp_path / name).read_text()) for name in ("e.1.json", "e.2.json", "e.json"))
    assert list(two) == ["a", "arithmetic"] and not (tmp_path / "e.3.json").exists()
    assert (two["a"]["model"], two["a"]["step"], two["a"]["grader"]) == (str(other), None, "verifier")
    expected = dict(temperature=0.3, top_p=0.95, max_new_tokens=3, system_prompt="Be brief.", seed=0, strict=True)
    assert two["a"]["settings"].items() >= expected.items()
    assert {row["model"] for row in log(tmp_path, "e.2.responses")} == {str(other)}
    assert [one[name]["data_crc32"] == three[name]["data_crc32"] for name in one] == [False, True]


def test_two_evaluations_at_once_lose_nothing(tmp_path):
    outputs = [Output(f"{tmp_path}/e.json") for _ in range(2)]
    for i, output in enumerate(outputs):
        output.write({"set": {"pass@1": i}}, {"set": [{"model": i}]})
    assert (log(tmp_path, "e.1.responses"), log(tmp_path, "e.responses")) == ([{"model": 0}], [{"model": 1}])


def test_rescoring_keeps_strict_and_each_out_has_its_own_responses(tmp_path, capsys):
    record = dict(data="d", problem=0, question="?", gold="4", response="2 + 2 = 4", tokens=5, finished=True)
    (tmp_path / "r.jsonl").write_text(json.dumps(record | {"settings": {"strict": False, "reward": "a.py:f"}}))
    evaluation.main([f"--rescore={tmp_path}/r.jsonl", f"--out={tmp_path}/lr0.1"])
    evaluation.main([f"--rescore={tmp_path}/r.jsonl", f"--out={tmp_path}/lr0.2", "--strict=true"])
    assert [log(tmp_path, f"lr0.{n}.responses")[0]["correct"] for n in (1, 2)] == [True, False]
    assert "--reward='a.py:f'" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "metrics.jsonl", "config.json", "summary.json", "r.py", "x.json"]
)
def test_eval_replaces_only_its_own_files(tiny, out, name):
    (out / "r.py").write_text("def f(a, b): return 1")
    (out / "x.responses.jsonl").write_text('{"mine": 1}\n')
    before = contents(out)
    with pytest.raises(SystemExit, match="did not write"):
        evaluation.main([f"--model={tiny}", "--limit=1", f"--out={out / name}"])
    assert contents(out) == before


def test_rescoring_reads_false_as_text(tmp_path):
    row = dict(data="d", problem=0, question="q", gold="1", response=r"\boxed{1}", tokens=3)
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(row | {"finished": x}) + "\n" for x in ("false", "True", 0)))
    evaluation.main([f"--rescore={tmp_path}/r.jsonl"])
    assert [row["correct"] for row in log(tmp_path, "r.rescored.responses")] == [False, True, False]
