"""The ways in which a reward could score 0 with no message, and the warning that catches the rest."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from tiny import flags, grader_for, log

import eval as evaluation
import train
from engine.chat import Problem, Prompt
from harness.grading import warn_of_constants
from rollout import Answer, Group

REWARDS = """
def size(response, problem): return {"reward": len(response), "tagged": "</answer>" in response}
def upper(completions, **_): return [c[0]["content"].isupper() for c in completions]
def never(completions, **_): return [None] * len(completions)

def at_3(completions, trainer_state, **_): return [trainer_state.global_step == 2] * len(completions)
def at_6(completions, trainer_state, **_): return [trainer_state.global_step == 5] * len(completions)
def stopped(response, problem): return response.endswith(tuple("aeiouAEIOU0123456789"))
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    return tmp_path / "r.py"


def said_by_ranks(spec, texts_of_ranks, scored_by=""):
    """What each rank says, with a thread for each."""
    barrier, slots = threading.Barrier(len(texts_of_ranks), timeout=30), [None] * len(texts_of_ranks)
    graders = [grader_for(spec, scored_by=scored_by) for _ in texts_of_ranks]

    def one_rank(rank):
        def gather(value):
            slots[rank] = value
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            return gathered

        said = []
        answers = [Answer([], [], truncated=False, text=text, plain_text=text) for text in texts_of_ranks[rank]]
        scores = graders[rank].grade([Group(Prompt(Problem("q?", "7"), [], 0, 0), answers)])
        warn_of_constants(graders[rank], scores, "to amc", SimpleNamespace(gather=gather, say=said.append))
        return said

    with ThreadPoolExecutor(len(texts_of_ranks)) as pool:
        first, *others = pool.map(one_rank, range(len(texts_of_ranks)))
    assert all(said == first for said in others)
    return first


def test_a_function_or_part_is_constant_only_if_it_is_so_over_all_ranks(file):
    said = said_by_ranks(f"{file}:size,{file}:upper,{file}:never", [["A", "B"], [], ["CC"]], scored_by="size")
    assert [warning.removeprefix("warning: --reward: ").partition(". ")[0] for warning in said] == [
        "never was constant, None for all 3 answers to amc",
        "size['tagged'] was constant, 0 for all 3 answers to amc",
        "upper was constant, 1 for all 3 answers to amc",
    ]
    assert said_by_ranks("", [["A"], ["B"]]) == []


def test_training_warns_once_after_its_first_five_steps(tiny, tmp_path, file, capsys):
    rewards = dict(reward=f"{file}:at_3,{file}:at_6", scored_by="at_3")
    train.main(flags(tiny, tmp_path / "out", **rewards, max_steps=6, max_new_tokens=2))
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "was constant" in line)
    assert "at_6 was constant, 0 for all 80 answers of the first steps" in warning


def test_the_stop_string_is_hidden_with_a_warning_or_kept(tiny, tmp_path, file, capsys):
    changes = dict(reward=f"{file}:stopped", stop="||".join("aeiouAEIOU0123456789"), max_steps=1, eval_every=1)
    train.main(flags(tiny, tmp_path / "hidden", **changes))
    constant = [line for line in capsys.readouterr().out.splitlines() if "stopped was constant, 0" in line]
    assert len(constant) == 2 and all("--keep_stop" in line for line in constant)  # in training, and in evaluation
    train.main(flags(tiny, tmp_path / "kept", keep_stop=True, **changes))
    evaluation.main([f"--model={tmp_path}/kept/model", "--as_trained", f"--out={tmp_path}/e.json"])
    assert "was constant" not in capsys.readouterr().out
    last, again = log(tmp_path / "kept")[-1], json.loads((tmp_path / "e.json").read_text())
    assert last["reward"] > 0 and again["arithmetic"]["pass@1"] == last["eval/arithmetic/pass@1"] > 0


def test_answers_that_an_evaluation_cannot_reward_are_counted(tmp_path, file, capsys):
    record = dict(data="mine", question="q?", gold="", response="A", tokens=1, finished=True)
    (tmp_path / "r.jsonl").write_text("".join(json.dumps(record | {"problem": n}) + "\n" for n in range(3)))
    evaluation.main([f"--rescore={tmp_path}/r.jsonl", f"--reward={file}:never"])
    assert "3 of 3 answers to mine got no reward" in capsys.readouterr().out
