"""A fork may change a setting between steps, as train.py's global or as settings.<name>."""

import json

import pytest
import torch
from edits import STEP_BEGINS, recipe
from forks import assert_gradient, one_step
from tiny import ROOT, log, oracle_logp, relative_error, weights

import reference
from harness.responses import LAST_EVAL

CONSTANT = f"{ROOT}/tests/rewards.py:constant"


def from_step_two(target, value):
    """Assign to a global of train.py, or to settings.<name>, as step 2 begins."""
    edits = [("train.py", STEP_BEGINS, f"{STEP_BEGINS}        if step == 2:\n            {target} = {value}\n")]
    if not target.startswith("settings."):
        edits.append(("train.py", "    ranks = run.ranks\n", f"    global {target}\n    ranks = run.ranks\n"))
    return edits


def model_at(tiny, update):
    model = reference.load(tiny)
    model.load_state_dict(update.weights, strict=False)
    return model


@pytest.mark.parametrize("target", ["kl_coef", "settings.kl_coef"])
def test_a_new_kl_coef_acts_from_then_on(tiny, tmp_path, target):
    """The rewards are all equal, so the KL term is the whole loss. Weight decay moves the policy."""
    changes = dict(kl_coef=0.1, max_steps=3, lr=0.01, weight_decay=5.0, reward=CONSTANT)
    seen = one_step(tmp_path, tiny, from_step_two(target, 0.7), **changes)
    start = reference.load(tiny)
    for update in seen.updates[1:]:
        model = model_at(tiny, update)
        for answer in update.answers:
            text = answer.prompt, answer.tokens
            x = oracle_logp(start, *text).detach() - oracle_logp(model, *text)
            (0.7 * (x.exp() - x - 1).mean() / 16).backward()
        assert_gradient(update, model)
    assert json.loads((tmp_path / "out/config.json").read_text())["kl_coef"] == 0.1


def test_a_kl_term_that_begins_in_the_loop_asks_for_the_reference(tiny, tmp_path):
    with pytest.raises(ValueError, match="start with a --kl_coef above 0"):
        one_step(tmp_path, tiny, from_step_two("kl_coef", 0.7), rcc=False, max_steps=2)


def test_a_new_lr_acts_from_then_on(tiny, tmp_path):
    sgd = [("train.py", "torch.optim.AdamW", "torch.optim.SGD")]
    updates = one_step(tmp_path, tiny, from_step_two("lr", 0.3) + sgd, lr=0.1, max_steps=4).updates
    name = "model.norm.weight"
    for before, after, lr in zip(updates, updates[1:], (0.1, 0.3, 0.3), strict=False):
        assert relative_error(before.weights[name] - after.weights[name], lr * before.gradient[name]) < 1e-3


def test_a_new_temperature_reaches_the_sampler_and_the_trainer(tiny, tmp_path):
    seen = one_step(tmp_path, tiny, from_step_two("temperature", 0.6), max_steps=3, bicc=False, rcc=False)
    for update, temperature in zip(seen.updates, (1.0, 0.6, 0.6), strict=True):
        model = model_at(tiny, update)
        for answer in update.answers:
            logp = oracle_logp(model, answer.prompt, answer.tokens, temperature)
            assert torch.allclose(answer.sampler_logp, logp, atol=1e-4)
            (-answer.advantage * logp.mean() / 16).backward()
        assert_gradient(update, model)


def test_a_setting_that_is_read_once_cannot_change(tiny, tmp_path):
    with pytest.raises(SystemExit, match="weight_decay was changed in the loop"):
        one_step(tmp_path, tiny, from_step_two("weight_decay", 0.5), max_steps=2)


def test_a_length_curriculum_leaves_evaluations_whole_and_resumes_bit_for_bit(tiny, tmp_path):
    edits = recipe("A length curriculum")
    changes = dict(growth_steps=6, eval_every=1, eval_limit=3, lr=1e-4)
    seen = one_step(tmp_path / "whole", tiny, edits, max_steps=3, **changes)
    assert [max(answer.length for answer in update.answers) for update in seen.updates] == [7, 8, 9]
    evaluated = (tmp_path / "whole/out" / LAST_EVAL).read_text().splitlines()
    assert max(json.loads(line)["tokens"] for line in evaluated) == 12
    for steps in (1, 3):
        one_step(tmp_path / "resumed", tiny, edits, max_steps=steps, **changes)
    assert weights(tmp_path / "resumed/out") == weights(tmp_path / "whole/out")
    assert log(tmp_path / "resumed/out") == log(tmp_path / "whole/out")
