"""In a group with equal rewards, only the first answer gets the passes without gradient, for the logs.

The oracle is the same trainer with every answer scored. The two ranks run this file as a script.
"""

import sys
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import pytest
import torch
from edits import assert_naive
from forks import one_step
from quick_ranks import on_ranks
from tiny import CPU, ROOT, oracle, oracle_logp, relative_error, settings

import bicc
import configurator
import update
from engine.chat import Chat, Problem
from engine.ranks import Ranks, data_parallel, joined
from harness.metrics import StepReport
from pretrained import load_model
from rollout import Group, Sampling, sample

MIXED = [1, 0, 0, 1, 0, 0, 0, 1]
REWARDS = [MIXED, [0] * 8, [1] * 8, [0] * 8, [1] * 8, [0] * 8, [0.2] * 8, MIXED[::-1]]  # three quarters are equal
PAPER = configurator.read_preset("paper") | dict(max_new_tokens=5, micro_batch_tokens=2000)
CASES = [dict(algo=algo, bicc_form=form) for algo in bicc.OBJECTIVES for form in ("paper", "conditioned", "weight")]
CASES += [dict(bicc=False), dict(rcc=False), dict(kl_coef=0.1), dict(rcc_cov="step"), dict(rcc_against="old")]
CASES += [dict(rcc_delta="conditioned")]
CONSTANT = f"{ROOT}/tests/rewards.py:constant"


class Rollout:
    """One rank's share of eight groups, and the policy before and after an update, with its reference."""

    def __init__(self, folder, dtype, ranks):
        self.chat = Chat(folder)
        self.ranks = ranks
        self.reference, self.old, self.new = (load_model(folder, CPU, dtype=dtype) for _ in range(3))
        torch.manual_seed(0)
        for old, new in zip(self.old.parameters(), self.new.parameters(), strict=True):
            old.data += 0.03 * torch.randn_like(old)
            new.data = old.data + 0.01 * torch.randn_like(old)
        self.policies = [data_parallel(model, ranks.size) for model in (self.old, self.new)]
        self.own = ranks.share(len(REWARDS))
        self.prompts = [self.chat.prompt(Problem(f"{i}?", "")) for i in self.own]
        keys = [(i,) for i in self.own]
        self.drawn = sample(self.old, [p.ids for p in self.prompts], keys, 8, Sampling(5, self.chat.stop_ids))

    def graded(self):
        groups = []
        for i, prompt, answers in zip(self.own, self.prompts, deepcopy(self.drawn), strict=True):
            for answer, reward in zip(answers, REWARDS[i], strict=True):
                answer.reward = float(reward)
                answer.right = reward >= 0.5
            groups.append(Group(prompt, answers))
        return groups

    def update(self, changes):
        """The gradients of two mini-batches in a row, and the passes without gradient that all ranks made."""
        chosen = settings(**PAPER | changes)
        reference = self.reference if update.needs_reference(chosen) else None
        gradients = []
        with patch.object(update, "log_probs", wraps=update.log_probs) as scoring:
            groups = update.prepare(self.graded(), chosen, self.chat, self.old, reference)
            update.set_advantages(groups, chosen, self.old, self.ranks)
            parts = [groups[: len(groups) // 2], groups[len(groups) // 2 :]]
            update.pin_old_policy(parts, chosen, self.old)
            for moved, part, policy in zip((False, True), parts, self.policies, strict=True):
                if moved and update.delta_moves(chosen):
                    update.set_advantages(part, chosen, self.new, self.ranks, moved)
                policy.zero_grad()
                update.backward(policy, part, chosen, update.count(part, self.ranks), moved)
                gradients += [p.grad.flatten() for p in policy.parameters()]
        passes = sum(len(call.args[1]) for call in scoring.call_args_list)
        return torch.cat(gradients), sum(self.ranks.gather(passes))

    def compare(self, changes):
        """The passes without gradient, now and with every answer scored. The gradients must be the same."""
        gradient, passes = self.update(changes)
        with patch.object(update, "stand_ins", lambda group, settings: group):
            expected, all_passes = self.update(changes)
        assert relative_error(gradient, expected) < 1e-5, changes
        return passes, all_passes


def check_every_case(folder, ranks):
    in_fp32 = Rollout(folder, "float32", ranks)
    for changes in CASES:
        in_fp32.compare(changes)
    in_bf16 = Rollout(folder, "bfloat16", ranks)
    assert in_fp32.compare({}) == (2 * 8 + 6, 64)  # π_ref
    assert in_bf16.compare({}) == (2 * (2 * 8 + 6), 2 * 64)  # π_ref and π_old
    assert in_bf16.compare(dict(rcc_cov="step")) == (2 * 64, 2 * 64)


def test_gradients_stay_and_most_passes_go(tiny):
    check_every_case(tiny, Ranks())


def test_the_same_on_two_ranks(tiny):
    on_ranks(2, __file__, tiny)


@pytest.mark.parametrize("pool", ["group", "step"])
def test_the_first_answer_stands_for_its_group_in_the_logs_unless_the_loss_pools(tiny, pool):
    rollout = Rollout(tiny, "float32", Ranks())
    chosen = settings(**PAPER | dict(rcc_cov=pool))
    groups = update.prepare(rollout.graded(), chosen, rollout.chat, rollout.old, rollout.reference)
    report = StepReport(chosen)
    report.add_minibatch(groups, update.set_advantages(groups, chosen, rollout.old, Ranks()), moved=False)
    logged = report.result(Ranks())

    theirs = oracle(tiny)
    pairs = []
    for group, rewards in zip(groups, REWARDS, strict=True):
        for answer in group if pool == "step" or len(set(rewards)) > 1 else [group[0]] * 8:
            delta = answer.sampler_logp.sum() - oracle_logp(theirs, answer.prompt, answer.tokens).sum()
            pairs.append((answer.reward, delta.item()))
    assert logged["rcc/cov_pooled"] == pytest.approx(torch.tensor(pairs).T.cov(correction=0)[0, 1].item(), abs=1e-4)
    assert logged["rcc/delta_right"] == pytest.approx(fmean(delta for r, delta in pairs if r >= 0.5), abs=1e-4)


ADVANTAGE = "    return torch.full_like(answer.sampler_logp, answer.advantage)\n"
READS_REFERENCE = ("update.py", ADVANTAGE, "    return 1 + answer.ref_logp - answer.old_logp\n")
PREPARED = "            pooled_cov = update.set_advantages(groups, settings, decoder, ranks)\n"


@pytest.mark.parametrize(
    "edit",
    [
        READS_REFERENCE,
        ("update.py", ADVANTAGE, "    return answer.delta * torch.ones_like(answer.sampler_logp)\n"),
        ("train.py", PREPARED, "            groups[0][0].reward += 0.1\n" + PREPARED),
    ],
    ids=["reads ref_logp", "reads δ", "changes a reward late"],
)
def test_a_fork_that_needs_a_pass_which_was_left_out_fails(tiny, tmp_path, edit):
    with pytest.raises(TypeError, match="NoneType"):
        one_step(tmp_path, tiny, [edit], reward=CONSTANT)


def test_a_forks_advantage_that_reads_delta_fails_until_it_asks_for_it(tiny, tmp_path):
    line = "        centred, std = rcc.centred_and_std(rewards, deltas, cov)\n"
    reads = ("update.py", line, line + "        centred = centred - 0.1 * (deltas - deltas.mean())\n")
    asks = ("update.py", "return pooled or mixed", "return True or mixed")
    run = dict(reward=CONSTANT, max_steps=2, lr=0.01, weight_decay=5.0)
    with pytest.raises(ValueError, match="change update.needs_delta"):
        one_step(tmp_path / "fails", tiny, [reads], **run)
    assert all(answer.advantage for answer in one_step(tmp_path / "asks", tiny, [reads, asks], **run).answers)


def test_a_forks_flag_in_needs_reference_gives_every_answer_its_ref_logp(tiny, tmp_path):
    flag = ("train.py", "# The method\n", "# The method\nmine: bool = True\n")
    asks = ("update.py", "or settings.kl_coef > 0", "or settings.kl_coef > 0 or settings.mine")
    seen = one_step(tmp_path, tiny, [flag, asks, READS_REFERENCE], reward=CONSTANT)
    assert_naive(seen, oracle(tiny), term=lambda new, old, A: new.mean() / 16)


def test_a_forks_baseline_that_reads_delta_has_it_where_rewards_are_equal(tiny, tmp_path):
    edit = ("rcc.py", "centred_advantages(rewards) - 2 * cov", "centred_advantages(rewards) - delta")
    seen = one_step(tmp_path, tiny, [edit], reward=CONSTANT, max_steps=2, lr=0.01, weight_decay=5.0)
    start = oracle(tiny)
    for answer in seen.answers:
        delta = (answer.sampler_logp - oracle_logp(start, answer.prompt, answer.tokens)).mean().item()
        assert abs(delta) > 1e-4 and answer.advantage == pytest.approx(-delta, abs=1e-5)


def test_an_answer_that_a_fork_gives_an_advantage_has_the_trainers_old_policy(tiny, tmp_path):
    edit = ("bicc.py", '"grpo": Objective()', '"grpo": Objective(advantage=lambda rewards, centred, std: rewards)')
    seen = one_step(tmp_path, tiny, [edit], reward=CONSTANT, dtype="bfloat16", minibatches=2)
    assert all(answer.pinned and answer.log_ratio is not None for answer in seen.answers)


if __name__ == "__main__":
    with joined(5) as both:
        check_every_case(Path(sys.argv[1]), both)
