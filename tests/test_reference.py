"""reference.py has the gradient of train.py with the paper's preset."""

import json
from unittest.mock import patch

import pytest
import torch
from tiny import ROOT, flags, relative_error, write_model
from transformers import AutoTokenizer

import reference
import train
import update
from pretrained.decoder import hub_tensors


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """With one stop token, as reference.py expects."""
    return write_model(tmp_path_factory.mktemp("reference"), stops=0)


@pytest.mark.parametrize("use_rcc", [False, True])
@pytest.mark.parametrize("use_bicc", [False, True])
def test_the_gradients_agree_on_policy_and_after_an_update(source, tmp_path, monkeypatch, use_bicc, use_rcc):
    updates, backward = [], update.backward

    def watched(policy, groups, *rest):
        loss = backward(policy, groups, *rest)
        weights = {name: p.detach().clone() for name, p in policy.named_parameters()}
        gradient = {name: p.grad.clone() for name, p in policy.named_parameters()}
        updates.append(
            (groups, dict(hub_tensors(policy, source, weights)), dict(hub_tensors(policy, source, gradient)))
        )
        return loss

    changes = dict(bicc=use_bicc, rcc=use_rcc, minibatches=1, updates_per_rollout=2, lr=5e-3, context_share=0.2)
    reward = f"{ROOT}/tests/rewards.py:every_seventh"
    with patch.object(update, "backward", watched):
        train.main(["config/paper.py", *flags(source, tmp_path, reward=reward, **changes)])
    settings = json.loads((tmp_path / "config.json").read_text())
    assert (reference.dual_clip, reference.max_new_tokens) == (settings["dual_clip"], settings["max_new_tokens"])
    for name, value in dict(use_bicc=use_bicc, use_rcc=use_rcc, context_share=0.2).items():
        monkeypatch.setattr(reference, name, value)

    tokenizer, (policy, old, ref) = AutoTokenizer.from_pretrained(source), (reference.load(source) for _ in range(3))
    closing = reference.encode(tokenizer, "<|end|><|start|>assistant\n")
    assert len(updates) == 4  # two rollouts, so that in the second π_old has left π_ref
    for number, (records, weights, gradient) in enumerate(updates):
        groups = [
            reference.Group(g[0].prompt[: -len(closing)], closing, [a.tokens for a in g], [a.reward for a in g])
            for g in records
        ]
        assert [sum(group.rewards) for group in groups] == [1, 1, 0, 1]
        policy.load_state_dict(weights)
        if number % 2 == 0:
            old.load_state_dict(weights)
        policy.zero_grad()
        reference.backward(policy, old, tokenizer, groups, reference.advantages(groups, old, ref))
        expected = torch.cat([policy.get_parameter(name).grad.flatten() for name in gradient])
        assert relative_error(torch.cat([g.flatten() for g in gradient.values()]), expected) < 1e-4


def test_it_runs_and_learns(source, monkeypatch, capsys):
    """A tiny random model rarely stops, so the reward is for an answer's first token. Chance earns about a third."""
    sample_group = reference.sample_group

    def regraded(*arguments, **options):
        group = sample_group(*arguments, **options)
        group.rewards = [float(o[0] < 90) for o in group.answers]
        return group

    for name, value in dict(sample_group=regraded, max_new_tokens=1, lr=1e-2).items():
        monkeypatch.setattr(reference, name, value)
    reference.main(str(source))
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:-1]]
    assert len(rewards) == 20 and sum(rewards[-10:]) / 10 > 0.45
