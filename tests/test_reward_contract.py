"""What a reward function is given and may return, against TRL's own trainer, and how it is imported."""

import json
import math
import signal
import sys
from unittest.mock import Mock

import pytest
from tiny import BOS, END, START, flags, grader_for, run, write_model

from configurator import InputError
from data import load_problems
from engine.chat import Chat, Problem, Prompt
from harness import custom_rewards as reward_calls
from harness.custom_rewards import RewardError
from harness.grading import decode_answers, has_text_prompts
from rollout import Answer, Group

RECORDED = """
import asyncio, copy, zlib
import numpy as np, torch

calls = []
def text(completion): return completion if isinstance(completion, str) else completion[0]["content"]
def coin(completion): return zlib.crc32(text(completion).encode()) % 3

def record(trainer_state, log_metric, log_extra, **arguments):
    calls.append(copy.deepcopy(arguments) | {"progress": (trainer_state.global_step, trainer_state.max_steps)})
    for completion in arguments["completions"]:
        log_metric("characters", len(text(completion)))
        log_extra("coin", np.array([coin(completion)]))
    return (len(text(c)) if coin(c) else None for c in arguments["completions"])
def level(completions, level, **kwargs):
    return torch.tensor([n if coin(c) == 1 else torch.nan for c, n in zip(completions, level)])
async def tokens(completions, completion_ids, **kwargs):
    await asyncio.sleep(0)
    return np.array([len(ids) if coin(c) else np.nan for c, ids in zip(completions, completion_ids)])
"""


def graded(grader, *texts, row=None):
    answers = [Answer([], text=text, plain_text=text) for text in texts]
    grader.grade([Group(Mock(Prompt, problem=Problem("q?", "7", row or {})), answers)])
    return answers


def rewards(grader, *texts, row=None):
    return [answer.reward for answer in graded(grader, *texts, row=row)]


@pytest.fixture
def grader_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(source, *names, file="mine.py", scored_by=""):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(source)
        return grader_for(",".join(f"{tmp_path / file}:{name}" for name in names or ["f"]), scored_by=scored_by)

    return make


@pytest.mark.parametrize("chat_data", [False, True])
def test_trls_trainer_and_ours_give_the_same_arguments_and_rewards(tmp_path, grader_of, chat_data):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = write_model(tmp_path / "model", stops=0)
    rows = [{"prompt": f"What is {n} + 1?", "answer": str(n + 1), "level": n} for n in (2, 5)]
    if chat_data:
        for row in rows:
            row["prompt"] = [{"role": "system", "content": "Add."}, {"role": "user", "content": row["prompt"]}]
    grader = grader_of(RECORDED, "record*0.5", "level*-2", "tokens", scored_by="record")
    module = sys.modules[grader._functions[0].call.__module__]

    sizes = dict(num_generations=8, per_device_train_batch_size=16, max_completion_length=40, max_steps=1)
    quiet = dict(use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    config = GRPOConfig(tmp_path / "trl", reward_weights=[0.5, -2, 1], logging_steps=1, seed=0, **sizes, **quiet)
    trainer = GRPOTrainer(str(model), [module.record, module.level, module.tokens], config, Dataset.from_list(rows))
    trainer.train()
    (theirs,) = module.calls
    assert {BOS, START} & {token for ids in theirs["completion_ids"] for token in ids}

    # Our side reads the same rows from a file, and grades the tokens that TRL sampled.
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    problems = load_problems(str(tmp_path / "rows.jsonl"), instruction="")
    chat = Chat(model)
    groups = []
    for first in (0, 8):
        (prompt,) = [chat.prompt(p) for p in problems if p.row["level"] == theirs["level"][first]]
        sampled = theirs["completion_ids"][first : first + 8]
        groups.append(Group(prompt, [Answer(prompt.ids, tokens=ids, truncated=ids[-1] != END) for ids in sampled]))
    grader.text_completions = has_text_prompts(problems)
    grader.state.global_step = 0
    decode_answers(chat, groups)
    said = grader.grade(groups)
    assert module.calls[1] == theirs

    answers = [answer for group in groups for answer in group.answers]
    for name in ("record", "level", "tokens"):
        values = [None if math.isnan(value) else value for value in trainer._logs["rewards"][name]]
        assert [of_answer[name] for of_answer in said] == values
    logged = trainer.state.log_history[0]
    paid = [answer.reward for answer in answers if answer.rewarded]
    assert len(paid) < 16 and sum(paid) / len(paid) == pytest.approx(logged["reward"])
    assert answers[0].parts["characters"] == pytest.approx(logged["characters"])
    assert [answer.parts["coin"] for answer in answers] == list(trainer._logs["extra"]["coin"])


def test_the_first_answers_choose_the_format_for_good(grader_of):
    grader = grader_of("def f(completions, **_): return [isinstance(c, str) for c in completions]")
    assert rewards(grader, "a", row={"prompt": "q?"}) == rewards(grader, "a", row={"problem": "q?"}) == [1]


def test_logged_values_are_plain_json(grader_of):
    source = """
import numpy as np, torch
def f(completions, log_extra, log_metric, **_):
    log_extra("torch", torch.tensor([1.5, torch.nan]))
    log_extra("numpy", [{"n": np.int64(2)}, np.array([np.inf, 1])])
    log_metric("nan", np.nan)
    return map(len, completions)
"""
    parts = [answer.parts for answer in graded(grader_of(source), "a", "b")]
    assert json.loads(json.dumps(parts, allow_nan=False)) == [
        {"torch": 1.5, "numpy": {"n": 2}, "nan": None},
        {"torch": None, "numpy": [None, 1], "nan": None},
    ]


def test_async_calls_of_all_functions_overlap_up_to_a_bound(grader_of, monkeypatch):
    source = """
import asyncio
running = most = 0
async def f(response, problem):
    global running, most
    running += 1
    most = max(most, running)
    for _ in range(5 + int(response)): await asyncio.sleep(0)
    running -= 1
    return {"reward": int(response), "most": most}
async def g(completions, **_): return [await f("0", None)] * len(completions)
async def fails(response, problem): return 1 / int(response) + await asyncio.sleep(60)
"""
    assert graded(grader_of(source, "f", "g", scored_by="f"), *"321")[0].parts["most"] == 4
    monkeypatch.setattr(reward_calls, "_CONCURRENT_CALLS", 3)
    scores = graded(grader_of(source), *"9182736")
    assert [s.reward for s in scores] == [9, 1, 8, 2, 7, 3, 6] and max(s.parts["most"] for s in scores) == 3
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        graded(grader_of(source, "fails"), *"101111")


def test_to_thread_gives_results_and_errors_from_a_bounded_number_of_threads(grader_of, monkeypatch):
    source = """
import asyncio, threading
pair, running = threading.Barrier(2, timeout=60), []
def work(n):
    running.append(n)
    pair.wait()
    most = len(running)
    pair.wait()
    running.remove(n)
    return {"reward": 6 / n, "most": most}
async def f(response, problem): return await asyncio.to_thread(work, n=int(response))
"""
    monkeypatch.setattr(reward_calls, "_THREADS", 2)
    answers = graded(grader_of(source), *"1236")
    assert [(answer.reward, answer.parts["most"]) for answer in answers] == [(6, 2), (3, 2), (2, 2), (1, 2)]
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        graded(grader_of(source), *"01")


def test_a_reward_that_is_stuck_in_to_thread_lets_the_process_exit(tiny, tmp_path):
    source = """
import asyncio, os, signal, threading
first = threading.Lock()
def stuck():
    if first.acquire(blocking=False): os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait()
async def f(response, problem): return await asyncio.to_thread(stuck)
"""
    (tmp_path / "stuck.py").write_text(source)
    done = run("train.py", *flags(tiny, tmp_path / "out", reward=f"{tmp_path}/stuck.py:f"), check=False)
    assert done.returncode == 128 + signal.SIGTERM and "saving and stopping" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "def f(completions, problem): return len(completions)",
        "def f(solution_str, problem, scale=1): return len(solution_str)",
        "def f(*args, **kwargs): return len(args[0])",
        "import torch\nclass J(torch.nn.Module):\n  def forward(self, text, problem): return len(text)\nf = J()",
        "import torch\nclass J(torch.nn.Module):\n  def forward(self, completions, **_): return [3]\nf = J()",
        "def f(completions, problem=None, **_): return [len(completions[0][0]['content'])]",
        "def f(prompts, completions): return [len(completions[0][0]['content'])]",
        "def f(**kwargs): return [len(kwargs['completions'][0][0]['content'])]",
    ],
)
def test_each_signature_is_called_as_it_means(grader_of, source):
    assert rewards(grader_of(source), "abc") == [3]


@pytest.mark.parametrize(
    "parameters, message",
    [
        ("data_source, solution_str, ground_truth, extra_info=None, **kwargs", "verl's"),
        ("solution_str, ground_truth, method='strict'", "verl's"),
        ("queries, prompts, labels, **kwargs", "OpenRLHF's"),
        ("input_ids=None, attention_mask=None, **kwargs", "a model"),
        ("text", "cannot be called"),
    ],
)
def test_another_signature_is_told_ours_at_the_start(grader_of, parameters, message):
    with pytest.raises(InputError, match=message + r".*f\(response, problem\).*as in TRL"):
        grader_of(f"def f({parameters}): return 0")


@pytest.mark.parametrize("package, is_marked", [("my_rewards", True), ("data", True), ("loose", False)])
def test_a_reward_imports_from_its_package(grader_of, tmp_path, package, is_marked):
    (tmp_path / package / "math").mkdir(parents=True)
    (tmp_path / package / "math/utils.py").write_text("SCALE = 2")
    source = "from .utils import SCALE\ndef f(response, problem): return SCALE"
    if is_marked:
        (tmp_path / package / "__init__.py").write_text("TOP = 1")
        (tmp_path / package / "math/__init__.py").touch()
        source = "from .. import TOP\n" + source
    grader = grader_of(source, file=f"{package}/math/rewards.py")
    assert rewards(grader, "") == [2]
    if package == "my_rewards":
        by_name = grader_for("my_rewards.math.rewards:f")
        assert by_name._functions[0].call is grader._functions[0].call and by_name.files == grader.files


def test_a_reward_from_an_installed_package():
    assert rewards(grader_for("trl.rewards:think_format_reward"), "<think>\na\n</think>b", "b") == [1, 0]


@pytest.mark.parametrize("source, message", [("absent.rewards", "No module named 'absent'"), ("a.py", "No such file")])
def test_a_reward_that_is_not_there_is_named_in_one_line(grader_of, source, message):
    with pytest.raises(InputError, match=f"^--reward: importing {source} failed: .*{message}.*$"):
        grader_for(f"{source}:f")


def test_in_a_checkout_a_reward_gets_the_files_beside_it(grader_of, tmp_path):
    names = ["metrics", "grading", "plots", "run", "chat"]
    for name in [*names, "data", "reward"]:
        (tmp_path / f"{name}.py").write_text("ONE = 1")
    source = f"""
import {", ".join(names)}
from . import data
from .reward import ONE
def f(response, problem): return ONE + sum(module.ONE for module in (data, {", ".join(names)}))
"""
    try:
        assert rewards(grader_of(source), "") == [7]
    finally:
        for name in names:
            sys.modules.pop(name, None)


def test_a_reward_can_use_a_spawned_pool_even_if_its_file_has_one_of_our_names(grader_of):
    source = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
def size(completion): return len(completion[0]["content"])
def f(completions, **_):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(size, completions))
"""
    assert rewards(grader_of(source, file="reward.py"), "a", "bc") == [1, 2]
