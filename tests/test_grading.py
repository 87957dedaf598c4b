"""Rewards as researchers write them: verdicts, sums of functions, and failures."""

import json
import os
import signal

import pytest
from tiny import ROOT, flags, log, run, weights

import eval as evaluation
import train
from engine.chat import Chat, Problem
from harness import custom_rewards as reward_calls
from harness.custom_rewards import RewardError
from harness.grading import Grader
from rollout import Group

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


def graded(tiny, spec, rows, texts):
    chat = Chat(tiny)
    prompts = [chat.prompt(Problem("q?", "7", row)) for row in rows]
    groups = [Group(p.ids, [chat.encode(t) for t in texts], [], [], [True] * len(texts)) for p in prompts]
    return Grader(spec).grade_all(chat, prompts, groups)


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


def test_the_verifier_as_one_function_gives_the_verdict(tiny, file):
    (g,) = graded(tiny, f"{file}:length*0.1,verifier*2", [{}], [r"\boxed{7}", r"\boxed{88}"])
    assert g.rewards == pytest.approx([2.9, 1.0]) and g.right == [True, False]


def test_text_prompts_and_answers_that_nothing_applies_to(tiny, file, capsys):
    assert graded(tiny, f"{file}:awaits", [{}], ["a", "bb"])[0].rewards == [1, 2]
    (g,) = graded(tiny, f"{file}:odd", [{}], ["a", "bb", "c", "dddd"])
    assert (g.missing, g.rewarded, g.rewards[1::2], g.right) == ({0, 2}, [1, 3], [2, 4], [False, True] * 2)
    assert not g.mixed and "not trained on" in capsys.readouterr().out
    assert graded(tiny, f"{file}:plain", [{"prompt": "q?"}], ["a", "bb"])[0].rewards == [3, 4]
    assert graded(tiny, f"{file}:sometimes", [{"level": 1}], ["a", "bb"])[0].rewarded == []
    for name, message in (("short", "1 values for 2 completions"), ("forgot", "returned None")):
        with pytest.raises(RewardError, match=message):
            graded(tiny, f"{file}:{name}", [{}], ["a", "bb"])


def test_a_set_can_keep_the_verifier_and_each_score_names_its_grader(tiny, tmp_path, file, capsys):
    (tmp_path / "mine.csv").write_text("question,answer\n1+1?,2\n")
    sets = dict(eval_data=f"arithmetic,{tmp_path}/mine.csv", verified="mine")
    train.main(flags(tiny, tmp_path / "out", reward=f"{file}:shaped", eval_every=2, **sets))
    last, output = log(tmp_path / "out")[-1], capsys.readouterr().out
    assert (last["eval/arithmetic/pass@1"], last["eval/mine/pass@1"]) == (1, 0)
    assert "(graded by the verifier)" in output and f"(graded by {file}:shaped)" in output
    evaluation.main([f"--model={tmp_path}/out/model", "--as_trained", f"--out={tmp_path}/e.json"])
    assert {(r["data"], r["grader"]) for r in log(tmp_path, "e.responses")} == {
        ("arithmetic", f"{file}:shaped"),
        ("mine", "verifier"),
    }
    with pytest.raises(SystemExit, match="--verified names 'other'"):
        train.main(flags(tiny, tmp_path / "x", verified="other"))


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
        patch.setattr(reward_calls, "_REPEAT_SECONDS", 0.1)
        train.main(argv)
    output = capsys.readouterr()
    if line := {"raise": "a line of mine", "exit": "sys.exit(0)"}.get(fault):
        assert f'File "{file}"' in exit.value.code and line in exit.value.code and "grading.py" not in exit.value.code
    else:
        assert exit.value.code == 143 and "a signal stopped" in output.out
        assert fault == "swallow" or ":fragile has been running" in output.err
    assert [path.name for path in (out / "checkpoints").glob("step-*")] == ["step-000002"]
    train.main(argv)
    assert weights(out) == weights(unbroken) and log(out) == log(unbroken)


def test_no_reward_starts_once_the_run_must_stop(file):
    grader = Grader(f"{file}:forgot")
    grader.interrupt()
    grader._functions[0] = grader._functions[0]._replace(call=lambda *_: pytest.fail("the reward was called"))
    with pytest.raises(RewardError, match="a signal stopped"):
        grader.reward("a", True, Problem("q?", "7"))


def test_ctrl_c_outside_training_gets_through_a_bare_except(file):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            Grader(f"{file}:deaf").reward("a", True, Problem("q?", "7"))
    finally:
        signal.signal(signal.SIGINT, before)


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
        ]
    )
    assert {"reward/correct", "reward/tidy", "eval/validation/pass@1"} <= log(tmp_path / "out")[-1].keys()
    spec = json.loads((tmp_path / "out/config.json").read_text())["reward"]
    texts = ["6 * 3 = 18", "It is 3*6.", "6 + 3 = 18", "9 * 2 = 18", "6 * 3 + 1", "18"]
    (g,) = graded(tiny, spec, [{"numbers": [6, 3], "target": 18}], texts)
    assert g.rewards == [1.2, 1, 0.2, 0.2, 0, 0] and g.right == [True] * 2 + [False] * 4
