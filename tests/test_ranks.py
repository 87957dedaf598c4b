"""The number of ranks changes nothing beyond rounding. Three ranks give unequal shares; test_paper.py has two."""

import json
import socket
import subprocess
import sys

import pytest
from quick_ranks import on_ranks
from tiny import CPU, ROOT, figures, flags, log, relative_error, run, saved, weights, write_model

import eval as evaluation
import train
from harness.checkpoint import load_state

REWARDS = f"{ROOT}/tests/rewards.py"
ONE_STEP = dict(max_steps=1, grad_clip=0, prompts_per_step=5, sample_groups=5, micro_batch_tokens=200)
CASES = {
    "grpo": ONE_STEP | dict(variance_every=1, eval_every=1),
    "dapo": ONE_STEP | dict(algo="dapo", reward=f"{REWARDS}:rare", kl_coef=0.1),
    "aspo": ONE_STEP | dict(algo="aspo", bicc=False, updates_per_rollout=2, lr=1e-5),
    "all-cut": ONE_STEP | dict(micro_batch_tokens=1, updates_per_rollout=2, lr=1e-5),
    "cut-and-idle": ONE_STEP | dict(micro_batch_tokens=1, prompts_per_step=2, activation_checkpointing=True),
    "one-prompt": ONE_STEP | dict(prompts_per_step=1, group_size=8),
}
OTHERS = {
    "idle-rank": dict(reward=f"{REWARDS}:first_rank_only"),
    "no-mixed-group": dict(reward=f"{REWARDS}:constant"),
    "unbroken": dict(max_steps=3),
}


def eval_flags(tiny, folder, problems):
    return [f"--model={tiny}", f"--limit={problems}", f"--reward={REWARDS}:coin", f"--out={folder}/eval{problems}.json"]


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    for name, case in (CASES | OTHERS).items():
        train.main(flags(tiny, root / "1" / name, **case))
    for problems in (1, 5):
        evaluation.main(eval_flags(tiny, root / "1", problems))
    untied = write_model(root / "model", tie_word_embeddings=False)
    train.main(flags(untied, root / "1/untied", **ONE_STEP))

    folder = root / "3"
    train.main(flags(tiny, folder / "from-one", max_steps=1))
    commands = [["train", *flags(tiny, folder / name, **case)] for name, case in (CASES | OTHERS).items()]
    commands += [["train", *flags(tiny, folder / name, max_steps=1)] for name in ("resumed", "to-one")]
    commands += [["train", *flags(tiny, folder / name, max_steps=3)] for name in ("resumed", "from-one")]
    commands += [["eval", *eval_flags(tiny, folder, problems)] for problems in (1, 5)]
    commands.append(["train", *flags(untied, folder / "untied", **ONE_STEP)])
    on_ranks(3, "tests/drive.py", COMMANDS=json.dumps(commands))
    return root


def assert_same_run(actual, expected):
    for ours, theirs in zip(figures(actual), figures(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    texts = [[[a["text"] for a in row["answers"]] for row in log(out, "samples")] for out in (actual, expected)]
    assert texts[0] and all(group in texts[1] for group in texts[0])
    assert relative_error(saved(actual, "exp_avg"), saved(expected, "exp_avg")) < 1e-4


@pytest.mark.parametrize("name", CASES)
def test_same_samples_metrics_and_gradient(runs, name):
    assert_same_run(runs / "3" / name, runs / "1" / name)


def test_last_rewards_come_in_the_same_order_on_any_number_of_ranks(runs):
    one, three = (load_state(runs / ranks / "grpo/checkpoints/step-000001", CPU)["last_rewards"] for ranks in "13")
    logged = [[answer["reward"] for answer in group["answers"]] for group in log(runs / "1/grpo", "samples")]
    assert sorted(rewards for _, rewards in one) == sorted(logged)  # the log has the mixed groups first
    assert three == one


def test_dapo_replaced_groups(runs):
    row = log(runs / "3/dapo")[0]
    assert row["mixed"] < row["mixed_after_resampling"]


def test_ranks_with_nothing_to_learn_keep_up(runs):
    assert all(row["grad_norm"] > 0 and row["mixed"] <= 0.5 for row in log(runs / "3" / "idle-rank"))
    assert [row["grad_norm"] for row in log(runs / "3" / "no-mixed-group")] == [0, 0]


def test_a_resume_is_exact_and_crosses_rank_counts(runs, tiny):
    folder = runs / "3"
    assert weights(folder / "resumed") == weights(folder / "unbroken")
    assert log(folder / "resumed") == log(folder / "unbroken")
    train.main(flags(tiny, folder / "to-one", max_steps=3))
    for name in ("to-one", "from-one"):
        for kind in ("weight", "exp_avg", "exp_avg_sq", "step"):
            assert relative_error(saved(folder / name, kind), saved(runs / "1/unbroken", kind)) < 1e-4


@pytest.mark.parametrize("problems", [1, 5])
def test_evaluation_counts_each_problem_once(runs, problems):
    assert json.loads((runs / "3" / f"eval{problems}.json").read_text())["arithmetic"]["problems"] == problems
    assert log(runs / "3", f"eval{problems}.responses") == log(runs / "1", f"eval{problems}.responses")


def test_two_nodes_run_train_py(runs, tiny, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    script = [f"--master-port={port}", "train.py", *flags(tiny, tmp_path / "out", **CASES["dapo"])]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *script], cwd=ROOT) for node in (0, 1)]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert_same_run(tmp_path / "out", runs / "1/dapo")


def test_an_untied_head_is_summed_over_ranks(runs):
    assert_same_run(runs / "3/untied", runs / "1/untied")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_group_that_the_caller_made_ends_when_it_is_destroyed():
    """Threads of a group that lives on can abort the process as it exits, though rarely."""
    program = """
import gc
import torch
import torch.distributed as dist
from pathlib import Path
import engine.ranks

def group_is_running():
    return any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
engine.ranks.sharded_optimizer(torch.optim.AdamW, torch.nn.Linear(2, 2).parameters(), ranks=2)
gc.collect()
assert group_is_running()
dist.destroy_process_group()
assert not group_is_running(), "the group lives on"
"""
    run("-c", program)
