"""Rewards as researchers write them: verdicts, sums of functions, and failures."""

import json
import os
import signal

import pytest
from mock_hub import hub  # noqa: F401
from tiny import ROOT, flags, log, run, weights

import eval as evaluation
import train
from engine.chat import Problem, Prompt
from harness import custom_rewards as reward_calls
from harness import signals
from harness.custom_rewards import RewardError
from harness.grading import Grader
from rollout import Answer, Group

REWARDS = """
import asyncio, concurrent.futures, os, signal, sys, threading, time, zlib

hung = threading.Event()
def terminate_soon(): threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()

def coin(text): return zlib.crc32(text.encode()) % 2
def shaped(response, problem): return 2 * coin(response) + 0.5
def verdict(response, problem): return {"reward": shaped(response, problem), "right": coin(response), "style": 0.25}
async def awaits(response, problem): return len(response)
def odd(completions, **kwargs): return [len(c[0]["content"]) if i % 2 else None for i, c in enumerate(completions)]
def forgot(response, problem): pass
def deaf(response, problem):
    try: signal.raise_signal(signal.SIGINT)
    except: return 0

def length(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]
def sometimes(prompts, completions, level, **kwargs):
    rows = zip(prompts, completions, level)
    return [None if n == 1 else n + coin(c[0]["content"]) + len(p[-1]["content"]) for p, c, n in rows]
def plain(prompts, completions, **kwargs): return [len(p + c) for p, c in zip(prompts, completions)]
def boxed(response, problem): return "boxed" in response
def tagged(completions, **kwargs): return [1.0 for _ in completions]
class Tidy:
    def __call__(self, response, _): return 1
tidy = Tidy()
def mentions(response, problem): return problem.answer in response
def by_column(completions, answer, **_): return [a in c[0]["content"] for c, a in zip(completions, answer)]
def by_keyword(completions, **kwargs): return by_column(completions, **kwargs)
def skips(completions, answer, **_): return [None for _ in answer]
def explicit(response, problem): return {"reward": 0, "right": mentions(response, problem)}
def short(completions, **kwargs): return [1]

def fragile(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 2 and os.environ.get("RANK", "1") == "1":
        fault = os.environ.get("FAULT")
        if fault == "raise": {}["a line of mine"]
        if fault == "exit": sys.exit(0)
        if fault == "pool":
            try:
                with concurrent.futures.ThreadPoolExecutor() as pool:
                    terminate_soon()
                    job = pool.submit(hung.wait, 60)
                    job.result()
            finally:
                assert not job.done()
                hung.set()
        if fault == "hang":
            terminate_soon()
            while True:
                try: time.sleep(0.01)
                except Exception: pass
        if fault == "swallow":
            try: os.kill(os.getpid(), signal.SIGTERM), time.sleep(60)
            except: return [0] * len(completions)
        if fault == "await":
            terminate_soon()
            return asyncio.sleep(60)
    return [coin(c[0]["content"]) for c in completions]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    return tmp_path / "r.py"


def graded(grader, texts, **row):
    """Each text's reward, or None, and its verdict in training."""
    answers = [Answer([], tokens=list(text.encode()), text=text, plain_text=text) for text in texts]
    grader = Grader(grader) if isinstance(grader, str) else grader
    grader.grade([Group(Prompt(Problem("q?", "7", row), [], 0, 0), answers)])
    return [answer.reward if answer.rewarded else None for answer in answers], [answer.right for answer in answers]


def test_the_verdict_sets_the_sides_and_the_score(tiny, tmp_path, file, capsys):
    for name, spec in dict(coin=f"{ROOT}/tests/rewards.py:coin", verdict=f"{file}:verdict").items():
        train.main(flags(tiny, tmp_path / name, reward=spec, max_steps=1, eval_every=1))
    plain, ours = log(tmp_path / "coin"), log(tmp_path / "verdict")
    assert 0 < ours[0]["eval/arithmetic/pass@1"] == plain[0]["eval/arithmetic/pass@1"] < 1
    assert all(ours[1][key] == plain[1][key] for key in ("right", "mixed", "context/tokens"))
    assert ours[1]["reward"] == 2 * plain[1]["reward"] + 0.5 and ours[1]["reward/style"] == 0.25
    assert "rewards vary" not in capsys.readouterr().out
    train.main(flags(tiny, tmp_path / "shaped", reward=f"{file}:shaped"))
    assert "rewards vary, but no group is mixed" in capsys.readouterr().out


def test_in_training_the_verifier_gives_the_verdict_and_else_the_first_function(file):
    texts = [r"\boxed{7}", r"\boxed{88}"]
    assert graded(f"{file}:length*0.1,verifier*2", texts) == (pytest.approx([2.9, 1.0]), [True, False])
    assert graded(f"{file}:boxed,{file}:mentions", texts) == ([2, 1], [True, True])


def test_text_prompts_and_answers_that_nothing_applies_to(file, capsys):
    assert graded(f"{file}:awaits", ["a", "bb"])[0] == [1, 2]
    assert graded(f"{file}:odd", ["a", "bb", "c", "dddd"]) == ([None, 2, None, 4], [False, True] * 2)
    assert "not trained on" in capsys.readouterr().out
    assert graded(f"{file}:plain", ["a", "bb"], prompt="q?")[0] == [3, 4]
    assert graded(f"{file}:sometimes", ["a", "bb"], level=1)[0] == [None, None]
    for name, message in (("short", "1 values for 2 completions"), ("forgot", "returned None")):
        with pytest.raises(RewardError, match=message):
            graded(f"{file}:{name}", ["a", "bb"])


# Right; wrong but boxed; truncated after the right box; and the gold with no mark.
RESPONSES = [(r"\boxed{7}", True), (r"\boxed{8}", True), (r"\boxed{7} or", False), ("7 maybe", True)]
VERDICTS = {"verifier": [1, 0, 0, 0], "boxed": [1, 1, 1, 0], "skips": [0, 0, 0, 0]}
MENTIONS = [1, 0, 1, 1]


@pytest.mark.parametrize(
    "name, gold, functions, scored_by, expected",
    [
        *[
            (name, "7", "boxed", "", "verifier")
            for name in ("math500", "amc23", "aime24", "aime25@v2", "gsm8k", "dapo")
        ],
        ("math500", "7", "boxed mentions", "", "verifier"),
        ("math500", "7", "skips", "", "verifier"),
        ("math500", "7", "boxed explicit", "", "explicit"),
        ("math500", "7", "boxed mentions", "mentions", "mentions"),
        ("math500", "7", "verifier boxed", "boxed", "boxed"),
        ("mine", "7", "boxed verifier", "", "verifier"),
        ("mine", "7", "boxed mentions", "", "mentions"),
        ("mine", "7", "mentions boxed", "", "mentions"),
        ("mine", "7", "tagged tidy by_column", "", "by_column"),
        ("mine", "7", "tagged by_keyword", "", "by_keyword"),
        ("mine", "7", "skips boxed", "", "skips"),
        ("mine", "7", "skips boxed mentions", "", "mentions"),
        ("mine", "7", "boxed length", "", "verifier"),
        ("mine", "7", "boxed", "", "boxed"),
        ("mine", "", "boxed length", "", "boxed"),
    ],
)
def test_whose_verdict_a_score_counts(tmp_path, file, capsys, name, gold, functions, scored_by, expected):
    def spelled(function):
        return function if function == "verifier" else f"{file}:{function}"

    problem = dict(data=name, problem=0, question="q?", gold=gold, tokens=3)
    rows = [problem | dict(response=text, finished=finished) for text, finished in RESPONSES]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    choice = [f"--scored_by={scored_by}"] if scored_by else []
    evaluation.main([f"--rescore={tmp_path}/a.jsonl", f"--reward={','.join(map(spelled, functions.split()))}", *choice])
    records = log(tmp_path, "a.rescored.responses")
    assert [record["correct"] for record in records] == VERDICTS.get(expected, MENTIONS)
    scores = json.loads((tmp_path / "a.rescored.json").read_text())[name]
    assert {record["grader"] for record in records} == {scores["grader"]} == {spelled(expected)}
    output = capsys.readouterr().out
    assert f"  {spelled(expected)}\n" in output and ("count as wrong" in output) == (expected == "skips")


def test_training_and_eval_give_each_set_its_grader(tiny, tmp_path, file, capsys, hub):  # noqa: F811
    commit = hub.commit("math-ai/aime25", {"test.jsonl": b'{"problem": "3+4?", "answer": 7}\n'}, "dataset")
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.csv").write_text("question,answer\n1+1?,2\n")
    shaped = f"{file}:shaped"  # which pays every answer
    sets = dict(eval_data=f"aime25@{commit},{tmp_path}/a/mine.csv,{tmp_path}/b/mine.csv", verified="a-mine.csv")
    train.main(flags(tiny, tmp_path / "out", reward=shaped, max_steps=1, eval_every=1, **sets))
    last, output = log(tmp_path / "out")[-1], capsys.readouterr().out
    for name, expected in {"aime25": (0, "verifier"), "a-mine.csv": (0, "verifier"), "b-mine.csv": (1, shaped)}.items():
        assert (last[f"eval/{name}/pass@1"], last[f"eval/{name}/grader"]) == expected
        (summary,) = (line for line in output.splitlines() if line.startswith(f"{name}: pass@1"))
        assert summary.endswith(f"(graded by {expected[1]})")

    for words, expected in (
        ([], ["verifier", "verifier", shaped]),
        ([f"--data={tmp_path}/a/mine.csv,arithmetic"], ["verifier", shaped]),
        ([f"--data={tmp_path}/b/mine.csv,aime25"], [shaped, "verifier"]),
        (["--scored_by=shaped"], [shaped, "verifier", shaped]),
    ):
        evaluation.main(
            [f"--model={tmp_path}/out/model", "--as_trained", "--limit=1", f"--out={tmp_path}/e.json", *words]
        )
        assert [scores["grader"] for scores in json.loads((tmp_path / "e.json").read_text()).values()] == expected
    for flag, message in (("verified", "--verified names 'other'"), ("scored_by", "--scored_by must be")):
        with pytest.raises(SystemExit, match=message):
            train.main(flags(tiny, tmp_path / "x", **{flag: "other"}))


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "r.py").write_text(REWARDS)
    train.main(flags(tiny, folder / "out", reward=f"{folder}/r.py:fragile", max_steps=3))
    return folder / "out"


@pytest.mark.parametrize("fault", ["raise", "exit", "hang", "pool", "swallow", "await"])
def test_a_failing_reward_is_named_and_loses_no_step(tiny, tmp_path, file, monkeypatch, capsys, unbroken, fault):
    out = tmp_path / "out"
    argv = flags(tiny, out, reward=f"{file}:fragile", max_steps=3, save_every=50)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setenv("FAULT", fault)
        patch.setattr(reward_calls, "SLOW_SECONDS", 0.05)
        patch.setattr(signals, "_REPEAT_SECONDS", 0.1)
        train.main(argv)
    output = capsys.readouterr()
    if line := {"raise": "a line of mine", "exit": "sys.exit(0)"}.get(fault):
        assert f'File "{file}"' in exit.value.code and line in exit.value.code and "grading.py" not in exit.value.code
    else:
        assert exit.value.code == 143 and "step 2 is saved" in output.out
        assert fault == "swallow" or ":fragile has been running" in output.err
    assert [path.name for path in (out / "checkpoints").glob("step-*")] == ["step-000002"]
    train.main(argv)
    assert weights(out) == weights(unbroken) and log(out) == log(unbroken)


def test_no_reward_starts_once_the_run_must_stop(file):
    grader = Grader(f"{file}:forgot")
    grader._functions[0] = grader._functions[0]._replace(call=lambda *_: pytest.fail("the reward was called"))
    with pytest.raises(SystemExit, match="143"), signals.stop_requests():
        signal.raise_signal(signal.SIGTERM)
        graded(grader, ["a"])


def test_ctrl_c_in_eval_gets_through_a_bare_except(tmp_path, file):
    row = dict(data="d", problem=0, question="q?", gold="7", response="7", tokens=1, finished=True)
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    with pytest.raises(SystemExit, match="130"):
        evaluation.main([f"--rescore={tmp_path}/a.jsonl", f"--reward={file}:deaf"])
    assert not (tmp_path / "a.rescored.json").exists()


def test_a_failure_in_an_evaluation_saves_its_step(tiny, tmp_path, file, monkeypatch):
    monkeypatch.setenv("FAULT", "exit")
    with pytest.raises(SystemExit, match="SystemExit"):
        train.main(flags(tiny, tmp_path / "a", reward=f"{file}:fragile", max_steps=4, save_every=50, eval_every=2))
    assert (tmp_path / "a/checkpoints/step-000002").is_dir() and "eval/arithmetic/cut" not in log(tmp_path / "a")[-1]


def test_a_failure_on_one_rank_saves_on_all(tiny, tmp_path, file):
    argv = flags(tiny, tmp_path / "out", reward=f"{file}:fragile", max_steps=4, save_every=50)
    done = run("train.py", *argv, ranks=2, check=False, env=os.environ | {"FAULT": "raise"})
    assert done.returncode and "a line of mine" in done.stderr
    assert len(json.loads((tmp_path / "out/checkpoints/step-000002/manifest.json").read_text())["crc32"]) == 2


def test_eval_keeps_the_responses_that_its_reward_failed_on(tiny, tmp_path, file):
    argv = [f"--model={tiny}", "--limit=2", f"--out={tmp_path}/a.json"]
    with pytest.raises(SystemExit, match="returned None"):
        evaluation.main([*argv, f"--reward={file}:forgot"])
    evaluation.main([f"--rescore={tmp_path}/a.responses.jsonl", f"--reward={file}:length", "--strict=false"])
    evaluation.main([*argv, f"--reward={file}:length"])
    assert log(tmp_path, "a.rescored.responses") == log(tmp_path, "a.responses") != []


def test_the_countdown_example(tiny, tmp_path, monkeypatch):
    (tmp_path / "c.jsonl").write_text(run("examples/countdown.py").stdout)
    monkeypatch.chdir(ROOT)
    train.main(
        [
            "examples/countdown_settings.py",
            f"--model={tiny}",
            f"--data={tmp_path}/c.jsonl",
            f"--out_dir={tmp_path}/out",
            "--max_steps=1",
            "--validation=4",
        ]
    )
    assert {"reward/correct", "reward/tidy", "eval/validation/pass@1"} <= log(tmp_path / "out")[-1].keys()
    assert log(tmp_path / "out")[-1]["eval/validation/grader"] == "examples/countdown.py:correct"
    spec = json.loads((tmp_path / "out/config.json").read_text())["reward"]
    texts = ["6 * 3 = 18", "It is 3*6.", "6 + 3 = 18", "9 * 2 = 18", "6 * 3 + 1", "18"]
    assert graded(spec, texts, numbers=[6, 3], target=18) == ([1.2, 1, 0.2, 0.2, 0, 0], [True] * 2 + [False] * 4)
