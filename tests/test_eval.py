import itertools
import json
import shutil
import signal
from statistics import fmean

import pytest
from mock_hub import hub  # noqa: F401
from tiny import ROOT, flags, log

import eval as evaluation
import reward
import train
from data import load_problems
from harness.evaluation import pass_at_k, summarise
from harness.intervals import wilson_interval
from harness.responses import Output
from harness.sets import fingerprint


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


SPY = """
def spy(completions, **_):
    return [float(isinstance(completion, str)) for completion in completions]

def ends_with_e(response, problem):
    return response.endswith("e")
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def scored(tmp_path, *argv):
    evaluation.main([*argv, f"--out={tmp_path}/e.json"])
    return log(tmp_path, "e.responses")


def stored_run(tmp_path, **changes):
    """A copy of a run of the first release, with these changes to its config.json."""
    run = shutil.copytree(ROOT / "tests/format1/run", tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | changes))
    return [f"--model={run}/model", "--as_trained"]


@pytest.mark.parametrize("stored", [{}, {"text_completions": True}])
def test_a_reward_gets_the_format_of_its_run_and_a_constant_one_is_named(tmp_path, capsys, stored):
    (tmp_path / "r.py").write_text(SPY)
    reward = f"{tmp_path}/r.py:spy"
    as_text = write_rows(tmp_path / "text.jsonl", [{"prompt": "1 + 1?", "answer": 2}])
    as_messages = write_rows(tmp_path / "other.jsonl", [{"question": "1 + 1?", "answer": 2}])
    trained_on = "absent.jsonl" if stored else str(as_text)
    checksum = fingerprint(load_problems(str(as_text), instruction="", need_answer=False), with_rows=True)
    run = stored_run(tmp_path, data=trained_on, data_crc32=checksum, instruction="", reward=reward, **stored)
    assert [row["reward"] for row in scored(tmp_path, *run, f"--data={as_messages}")] == [1] * 4
    output = capsys.readouterr().out
    assert "spy was constant, 1 for all 4 answers to other" in output
    assert ("may include problems that the run trained on" in output) == bool(stored)
    evaluation.main([f"--rescore={tmp_path}/e.responses.jsonl", f"--reward={reward}"])
    assert log(tmp_path, "e.rescored.responses") == log(tmp_path, "e.responses")


def test_an_older_run_is_scored_on_a_file_that_is_now_refused(tmp_path):
    rows = [{"question": f"{n} * 7?", "answer": 2, "choices": ["7", "8"]} for n in range(8)]
    path = str(write_rows(tmp_path / "a.jsonl", rows))
    checksums = dict.fromkeys(["data_crc32", "eval_data_crc32"], 800734111)  # as the first release computed it
    run = stored_run(tmp_path, data=path, eval_data=path, reward="", eval_samples=1, **checksums)
    assert [row["gold"] for row in scored(tmp_path, *run)] == ["2"] * 8
    with pytest.raises(SystemExit, match="may be an index"):
        scored(tmp_path, *run, f"--data={path}")


def test_a_run_is_scored_on_the_commit_that_it_read(tmp_path, hub):  # noqa: F811
    first = hub.commit("me/sums", {"a.csv": b"question,answer\nHow many?,1\n"}, "dataset")
    hub.commit("me/sums", {"a.csv": b"question,answer\nHow many?,2\n"}, "dataset")
    record = {"commits": {"me/sums": first}}
    model, as_trained = stored_run(tmp_path, eval_data="hf://me/sums/a.csv", reward="", data_record=record)
    assert scored(tmp_path, model, as_trained)[0]["gold"] == "1"
    assert scored(tmp_path, model, "--data=hf://me/sums/a.csv", "--max_new_tokens=2")[0]["gold"] == "2"


def test_a_forks_sampler_can_read_a_flag_of_train_py(tiny, tmp_path, monkeypatch):
    seen = []
    plain, defaults = evaluation.sampling_from, evaluation.train_defaults()
    monkeypatch.setattr(evaluation, "train_defaults", lambda: defaults | {"waits": 1})
    monkeypatch.setattr(evaluation, "sampling_from", lambda *args: seen.append(args[1]) or plain(*args))
    argv = ["--data=arithmetic", "--limit=1", "--max_new_tokens=2", "--reward="]
    scored(tmp_path, f"--model={tiny}", *argv)
    scored(tmp_path, *stored_run(tmp_path, waits=3), *argv)
    assert [(settings.waits, settings.max_new_tokens) for settings in seen] == [(1, 2), (3, 2)]


def test_a_signal_while_a_set_is_graded_saves_it_and_starts_no_other(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reward, "extract_answer", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        scored(
            tmp_path, f"--model={tiny}", "--data=arithmetic,arithmetic-validation", "--limit=1", "--max_new_tokens=2"
        )
    assert list(json.loads((tmp_path / "e.json").read_text())) == ["arithmetic"]


def test_keep_stop_shows_a_reward_the_stop_string(tiny, tmp_path):
    (tmp_path / "r.py").write_text(SPY)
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


def test_as_trained_gives_trainings_scores_and_those_of_the_trained_problems_apart(tiny, tmp_path, capsys):
    rows = [{"question": f"What is {n} squared?", "answer": n * n} for n in range(9)]
    data = write_rows(tmp_path / "train.jsonl", rows[:4])
    own = write_rows(tmp_path / "own.jsonl", rows[7:])
    twins = [row | {"question": row["question"].upper()} for row in rows[2:7]]
    later = write_rows(tmp_path / "later.jsonl", twins)
    out = tmp_path / "out"
    train.main(flags(tiny, out, data=data, eval_data=own, eval_every=2, eval_at_start=False, save_every=1))

    records = scored(tmp_path, f"--model={out}/model", "--as_trained")
    scores = json.loads((tmp_path / "e.json").read_text())["own"]
    logged = {key.removeprefix("eval/own/"): value for key, value in log(out)[-1].items() if key.startswith("eval/")}
    assert scores.items() >= logged.items() and "grader" in logged and "trained_on" not in scores
    assert [row["response"] for row in log(out, "last_eval.responses")] == [row["response"] for row in records]

    records = scored(tmp_path, f"--model={out}/checkpoints/step-000001", "--as_trained", f"--data={later}")
    scores = json.loads((tmp_path / "e.json").read_text())["later"]
    assert (scores["step"], scores["problems"]) == (1, 5) and "  not trained on " in capsys.readouterr().out
    for part, own_records in (("trained_on", records[:8]), ("not_trained_on", records[8:])):
        assert scores[part]["problems"] == len(own_records) / 4
        assert scores[part]["pass@1"] == pytest.approx(fmean(row["correct"] for row in own_records))
    evaluation.main([f"--rescore={tmp_path}/e.responses.jsonl", f"--reward={ROOT}/tests/rewards.py:coin"])
    assert json.loads((tmp_path / "e.rescored.json").read_text())["later"] == scores


def test_rescoring_keeps_strict_and_each_out_has_its_own_responses(tmp_path, capsys):
    record = dict(data="d", problem=0, question="?", gold="4", response="2 + 2 = 4", tokens=5, finished=True)
    (tmp_path / "r.jsonl").write_text(json.dumps(record | {"settings": {"strict": False, "reward": "a.py:f"}}))
    evaluation.main([f"--rescore={tmp_path}/r.jsonl", f"--out={tmp_path}/lr0.1"])
    evaluation.main([f"--rescore={tmp_path}/r.jsonl", f"--out={tmp_path}/lr0.2", "--strict=true"])
    assert [log(tmp_path, f"lr0.{n}.responses")[0]["correct"] for n in (1, 2)] == [True, False]
    assert "--reward='a.py:f'" in capsys.readouterr().out
