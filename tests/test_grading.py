"""Rewards as researchers write them: verdicts, TRL's signature, and failures."""

import json
import os
import signal
import threading

import pytest
from tiny import ROOT, flags, log, run, weights

import eval as evaluation
import grading
import train
from chat import Chat
from data import Problem
from grading import Grader, RewardError
from rollout import Group

REWARDS = """
import asyncio, concurrent.futures, os, sys, time, zlib

def coin(text): return zlib.crc32(text.encode()) % 2
def shaped(response, problem): return 2 * coin(response) + 0.5
def verdict(response, problem): return {"reward": shaped(response, problem), "right": coin(response), "style": 0.25}
async def awaits(response, problem): return len(response)
def odd(completions, **kwargs): return [len(c[0]["content"]) if i % 2 else None for i, c in enumerate(completions)]
def forgot(response, problem): pass

def length(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]
def sometimes(prompts, completions, level, **kwargs):
    rows = zip(prompts, completions, level)
    return [None if n == 1 else n + coin(c[0]["content"]) + len(p[-1]["content"]) for p, c, n in rows]
async def judge(completions, trainer_state, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0)
    log_metric("calls", trainer_state.global_step)
    log_extra("note", ["fine"] * len(completions))
    return [coin(c[0]["content"]) for c in completions]
def plain(prompts, completions, **kwargs): return [len(p + c) for p, c in zip(prompts, completions)]
def short(completions, **kwargs): return [1]

def fragile(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 2 and os.environ.get("RANK", "1") == "1":
        fault = os.environ.get("FAULT")
        if fault == "raise": {}["a line of mine"]
        if fault == "exit": sys.exit(0)
        if fault == "pool":
            with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(time.sleep, 6).result()
        while fault == "hang":
            try: time.sleep(0.01)
            except Exception: pass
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


def test_weights_none_and_async_give_trls_own_rewards(tiny, tmp_path, file):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    spec = f"{file}:length*0.5, {file}:sometimes*-2,{file}:judge"
    texts, chat, module = ["a", "bb", "cde", "f"], Chat(tiny), grading._load(str(file))
    ours = graded(tiny, spec, [{"level": 1}, {"level": 3}], texts)
    rows = [{"prompt": [{"role": "user", "content": "q?"}], "level": n} for n in (1, 3) for _ in texts]
    config = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", reward_weights=[0.5, -2, 1])
    trainer = GRPOTrainer(str(tiny), [module.length, module.sometimes, module.judge], config, Dataset.from_list(rows))
    completions = [[{"role": "assistant", "content": text}] for text in texts * 2]
    theirs = trainer._calculate_rewards(rows, [r["prompt"] for r in rows], completions, [*map(chat.encode, texts * 2)])
    assert ours[0].rewards + ours[1].rewards == (theirs * trainer.reward_weights).nansum(1).tolist()
    assert ours[0].parts[1] == {"length": 2, "judge": module.coin("bb"), "calls": 1, "note": "fine"}


def test_the_verifier_as_one_function_gives_the_verdict(tiny, file):
    (g,) = graded(tiny, f"{file}:length*0.1,verifier*2", [{}], [r"\boxed{7}", r"\boxed{88}"])
    assert g.rewards == pytest.approx([2.9, 1.0]) and g.right == [True, False]


def test_text_prompts_and_answers_that_nothing_applies_to(tiny, file, capsys):
    assert graded(tiny, f"{file}:awaits", [{}], ["a", "bb"])[0].rewards == [1, 2]
    (g,) = graded(tiny, f"{file}:odd", [{}], ["a", "bb", "c", "dddd"])
    assert (g.rewards, g.right) == ([3, 2, 3, 4], [False, True] * 2) and "count as wrong" in capsys.readouterr().out
    assert graded(tiny, f"{file}:plain", [{"prompt": "q?"}], ["a", "bb"])[0].rewards == [3, 4]
    assert graded(tiny, f"{file}:sometimes", [{"level": 1}], ["a", "bb"])[0].rewards == [0, 0]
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


@pytest.mark.parametrize("fault", ["raise", "exit", "hang", "pool"])
def test_a_failing_reward_is_named_and_loses_no_step(tiny, tmp_path, file, monkeypatch, capsys, fault):
    argv = [flags(tiny, tmp_path / name, reward=f"{file}:fragile", max_steps=4, save_every=50) for name in "ab"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit:
        patch.setenv("FAULT", fault)
        if fault in ("hang", "pool"):  # the signal follows the warning
            patch.setattr(grading, "_SLOW_SECONDS", 1.0)
            patch.setattr(
                threading.Timer,
                "run",
                lambda t: (
                    t.finished.wait(t.interval)
                    or (t.function(), t.interval == 1 and os.kill(os.getpid(), signal.SIGTERM))
                ),
            )
        train.main(argv[0])
    output = capsys.readouterr()
    if fault in ("hang", "pool"):
        assert exit.value.code == 143 and ":fragile has been running" in output.err and "a signal stopped" in output.out
    else:
        assert (
            f'File "{file}"' in exit.value.code
            and {"raise": "a line of mine", "exit": "sys.exit(0)"}[fault] in exit.value.code
        )
    assert (tmp_path / "a/checkpoints/step-000002").is_dir()
    for words in argv:
        train.main(words)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") and log(tmp_path / "a") == log(tmp_path / "b")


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
