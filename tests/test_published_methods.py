"""Recipes for published methods, each under the command that docs/forking.md gives for it.

Each is compared with a naive loop on transformers' model, and resumed on two ranks, which run this file as a script.
"""

import re
import sys
from pathlib import Path
from statistics import fmean, pstdev

import pytest
import torch
from edits import recipe
from forks import assert_gradient, copy_source, imported, one_step
from quick_ranks import on_ranks
from tiny import ROOT, flags, log, oracle_logp, weights, write_model

import reference
import train
from engine.ranks import joined

# With these flags, each method's own rule acts on a tiny model.
RECIPES = {
    "MaxRL": {},
    "DPPO": dict(clip_low=0.001, clip_high=0.002, lr=0.01),
    "KL-Cov": dict(cov_share=0.2, lr=0.01),
    "One answer a question": dict(prompts_per_step=16),
    "Muon": dict(weight_decay=0.1, warmup_steps=4, lr=0.01),
}
BUILT_IN = {"CISPO": dict(algo="cispo", minibatches=2), "CISPO alone": dict(algo="cispo", bicc=False, rcc=False)}


def command(title):
    """The flags in a recipe's command, and those above."""
    section = (ROOT / "docs/forking.md").read_text().split(f"### {title}\n")[1]
    words = re.search(r"`python train.py (.*?)`", section)[1].split()
    return dict(word.removeprefix("--").split("=") for word in words) | RECIPES[title]


def follow(title, model_folder, tmp_path, **changes):
    return one_step(tmp_path, model_folder, recipe(title), **command(title) | changes)


def model_at(model_folder, update):
    model = reference.load(model_folder)
    model.load_state_dict(update.weights, strict=False)
    return model


def logp(model, answer):
    return oracle_logp(model, answer.prompt, answer.tokens)


def test_maxrl(tiny, tmp_path):
    seen = follow("MaxRL", tiny, tmp_path, reward=f"{ROOT}/tests/rewards.py:every_seventh")
    model = reference.load(tiny)
    tokens = sum(len(answer.tokens) for answer in seen.answers)
    for group in seen.groups:
        right = sum(answer.reward for answer in group)
        for answer in group:
            A = answer.reward * len(group) / right - 1 if right else 0
            (-A * logp(model, answer).sum() / tokens).backward()
    assert_gradient(seen, model)


def test_dppo(tiny, tmp_path):
    old = reference.load(tiny)
    seen = follow("DPPO", tiny, tmp_path, minibatches=2)
    model = model_at(tiny, seen)
    outcomes = set()
    for group in seen.groups:
        for answer in group:
            A = answer.reward - fmean(other.reward for other in group)
            for p, p_old in zip(logp(model, answer).exp(), logp(old, answer).exp().tolist(), strict=True):
                dropped = bool((A > 0 and p - p_old > 0.002) or (A < 0 and p_old - p > 0.001))
                outcomes.add((A > 0, dropped))
                if not dropped:
                    weight = min(p.item() / p_old, 20)
                    (-A * weight * p.log() / (8 * 12)).backward(retain_graph=True)
    assert len(outcomes) == 4
    assert_gradient(seen, model)


def test_kl_cov(tiny, tmp_path):
    """In the first update the policy has not moved, so the penalty is |0|, which has no gradient."""
    old = reference.load(tiny)
    for update in follow("KL-Cov", tiny, tmp_path, minibatches=2).updates:
        model = model_at(tiny, update)
        advantages = []
        for group in update.groups:
            rewards = [answer.reward for answer in group]
            for answer in group:
                advantages += [(answer.reward - fmean(rewards)) / (pstdev(rewards) + 1e-6)] * len(answer.tokens)
        A = torch.tensor(advantages)
        new = torch.cat([logp(model, answer) for answer in update.answers])
        d = new - torch.cat([logp(old, answer) for answer in update.answers]).detach()
        chosen = ((A - A.mean()) * (new - new.mean())).argsort(descending=True)[: len(A) // 5]
        ((d[chosen].abs().sum() - (A * d.exp()).sum()) / len(A)).backward()
        assert_gradient(update, model)


def test_kl_cov_penalises_no_token_where_there_is_no_advantage(tiny, tmp_path):
    seen = follow("KL-Cov", tiny, tmp_path, minibatches=2, reward=f"{ROOT}/tests/rewards.py:constant")
    assert not any(answer.penalised.any() for answer in seen.answers)


def test_one_answer_a_question(tiny, tmp_path, capsys):
    seen = follow("One answer a question", tiny, tmp_path)
    model = reference.load(tiny)
    baseline = fmean(answer.reward for answer in seen.answers)
    for (answer,) in seen.groups:
        (-(answer.reward - baseline) * logp(model, answer).mean() / 16).backward()
    assert_gradient(seen, model)
    assert "no group is mixed" not in capsys.readouterr().out


@pytest.mark.parametrize("algo", train.OBJECTIVES)
def test_a_built_in_advantage_refuses_one_answer_a_question(algo):
    with pytest.raises(ValueError, match="--group_size must be 2 or more"):
        train.settings_from([f"--algo={algo}", "--group_size=1"])


@pytest.mark.parametrize("family", ["qwen2", "phi3"])
def test_muon_gives_the_weights_of_muon_on_each_matrix_of_transformers_model(tmp_path, family):
    """Both sides get the trainer's gradient, since Muon rounds it to bfloat16 and would magnify any difference."""
    source = write_model(tmp_path / "model", family)
    seen = follow("Muon", source, tmp_path, max_steps=3)
    model = reference.load(source)
    matrices = {p for p in model.model.layers.parameters() if p.dim() == 2}
    muon = torch.optim.Muon(list(matrices), weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([p for p in model.parameters() if p not in matrices], weight_decay=0.1)
    for step, update in enumerate(seen.updates, start=1):
        for name, p in model.named_parameters():
            p.grad = update.gradient[name]
        for optimizer in (muon, adamw):
            optimizer.param_groups[0]["lr"] = 0.01 * step / 4
            optimizer.step()
    trained = reference.load(tmp_path / "out/model")
    for name, p in model.named_parameters():
        assert torch.allclose(trained.get_parameter(name), p, rtol=0, atol=1e-6), name


def flags_of(title):
    return BUILT_IN[title] if title in BUILT_IN else command(title)


@pytest.fixture(scope="module")
def on_two_ranks(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("methods")
    for title in RECIPES | BUILT_IN:
        copy_source(root / title / "fork", recipe(title) if title in RECIPES else [])
    on_ranks(2, __file__, tiny, root)
    return root


@pytest.mark.parametrize("title", RECIPES | BUILT_IN)
def test_two_ranks_resume_bit_for_bit_and_agree_with_one(on_two_ranks, tiny, title):
    folder = on_two_ranks / title
    assert weights(folder / "resumed") == weights(folder / "whole")
    assert log(folder / "resumed") == log(folder / "whole")
    with imported(folder / "fork") as fork:
        fork.main(flags(tiny, folder / "one", max_steps=1, **flags_of(title)))
    assert log(folder / "one")[0]["grad_norm"] == pytest.approx(log(folder / "whole")[0]["grad_norm"], rel=1e-4)


if __name__ == "__main__":
    with joined(5):
        for title in RECIPES | BUILT_IN:
            folder = Path(sys.argv[2]) / title
            with imported(folder / "fork") as fork:
                for name, steps in (("resumed", 1), ("resumed", 2), ("whole", 2)):
                    fork.main(flags(sys.argv[1], folder / name, max_steps=steps, **flags_of(title)))
