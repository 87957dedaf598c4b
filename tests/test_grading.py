"""Rewards as researchers write them: sums of functions, and failures. test_verdict.py has who says what is right."""

import json
import signal

import pytest
from mock_hub import hub  # noqa: F401
from quick_ranks import on_ranks
from tiny import ROOT, flags, grader_for, log, run, weights

import eval as evaluation
import train
from engine.chat import Chat, Problem, Prompt
from harness import custom_rewards as reward_calls
from harness import signals
from harness.custom_rewards import RewardError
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
def mentions(response, problem): return problem.answer in response
def is_text(completions, **_): return [isinstance(c, str) and "<|" not in c for c in completions]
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
    grader = grader_for(grader) if isinstance(grader, str) else grader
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


def test_text_prompts_and_answers_that_nothing_applies_to(file, capsys):
    assert graded(f"{file}:awaits", ["a", "bb"])[0] == [1, 2]
    assert graded(f"{file}:odd", ["a", "bb", "c", "dddd"]) == ([None, 2, None, 4], [False, True] * 2)
    assert "not trained on" in capsys.readouterr().out
    assert graded(f"{file}:plain", ["a", "bb"], prompt="q?")[0] == [3, 4]
    assert graded(f"{file}:sometimes", ["a", "bb"], level=1)[0] == [None, None]
    for name, message in (("short", "1 values for 2 completions"), ("forgot", "returned None")):
        with pytest.raises(RewardError, match=message):
            graded(f"{file}:{name}", ["a", "bb"])


def test_the_reward_is_the_weighted_sum(file):
    texts = [r"\boxed{7}", r"\boxed{88}"]
    assert graded(f"{file}:length*0.1,verifier*2", texts) == (pytest.approx([2.9, 1.0]), [True, False])
    assert graded(grader_for(f"{file}:boxed,{file}:mentions", scored_by="boxed"), texts) == ([2, 1], [True, True])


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
        (["--scored_by=shaped"], ["verifier", "verifier", shaped]),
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
    grader = grader_for(f"{file}:forgot")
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
    assert "a line of mine" in on_ranks(2, "train.py", *argv, fails=True, FAULT="raise")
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
    config = json.loads((tmp_path / "out/config.json").read_text())
    grader = grader_for(config["reward"], scored_by=config["scored_by"])
    texts = ["6 * 3 = 18", "It is 3*6.", "6 + 3 = 18", "9 * 2 = 18", "6 * 3 + 1", "18"]
    assert graded(grader, texts, numbers=[6, 3], target=18) == ([1.2, 1, 0.2, 0.2, 0, 0], [True] * 2 + [False] * 4)


def test_every_set_gets_the_training_datas_format_and_no_special_token(tiny, tmp_path, file, monkeypatch):
    (tmp_path / "text.csv").write_text("prompt,answer\n1+1?,2\n2+2?,4\n")
    decode = Chat.decode  # every answer gets a special token
    monkeypatch.setattr(Chat, "decode", lambda chat, ids, *rest: decode(chat, chat.encode("<|bos|>") + ids, *rest))
    sets = dict(data=tmp_path / "text.csv", eval_data="arithmetic", eval_every=1, max_steps=1)
    train.main(flags(tiny, tmp_path / "out", reward=f"{file}:is_text", **sets))
    first, last = log(tmp_path / "out")
    assert first["eval/arithmetic/pass@1"] == last["eval/arithmetic/pass@1"] == last["reward"] == 1

    evaluation.main([f"--model={tmp_path}/out/model", "--as_trained", f"--out={tmp_path}/e.json"])
    evaluation.main([f"--rescore={tmp_path}/e.responses.jsonl", f"--reward={file}:is_text"])
    for name in ("e.responses", "e.rescored.responses"):
        assert {(record["reward"], record["response"][:7]) for record in log(tmp_path, name)} == {(1, "<|bos|>")}
