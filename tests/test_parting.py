"""examples/parting.py, against a naive loop on transformers' model."""

import torch
from tiny import CPU, END, ROOT, flags, log, oracle, oracle_logp, relative_error, saved, settings

import train
import update
from engine.chat import Chat, Problem
from engine.ranks import Ranks
from examples import parting
from harness.launch import train_all
from pretrained import load_model
from rollout import Graded, Group


def test_only_tokens_up_to_the_parting_have_a_gradient(tiny, monkeypatch):
    chat, model, theirs = Chat(tiny), load_model(tiny, CPU), oracle(tiny)
    prompt, answers = chat.prompt(Problem("1 + 1?", "")), [[10, 11, 12, 14], [10, 13, 15], [20, 21], [10, 11, 22, 23]]
    logp, rewards = [oracle_logp(theirs, prompt.ids, answer) for answer in answers], torch.tensor([1.0, 0, 0, 0])
    sampled = [x.detach() for x in logp]
    g = Graded(prompt, Group(prompt.ids, answers, sampled, sampled, [True] * 4), [], rewards.tolist())
    monkeypatch.setattr(update, "token_advantages", parting.token_advantages)
    grpo = settings(bicc=False, rcc=False)
    groups = update.prepare([g], grpo, chat, model, None)
    update.set_advantages(groups, grpo, model, Ranks())
    update.backward(model, groups, grpo, update.count(groups, Ranks()), moved=False)

    A = (rewards - rewards.mean()) / rewards.std(correction=0)
    loss = -sum(a * x[:kept].sum() / len(x) for a, x, kept in zip(A, logp, (3, 2, 1, 3), strict=True)) / 4
    (expected,) = torch.autograd.grad(loss, theirs.get_input_embeddings().weight)
    assert relative_error(model.head.weight.grad[:END], expected[:END]) < 1e-3  # transformers freezes the padding


def test_the_command_trains_on_grpos_samples_with_another_gradient(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    words = flags(tiny, tmp_path / "grpo", max_steps=1)
    train.main([*words, "--bicc=false", "--rcc=false"])
    (folder,) = train_all({tmp_path / "parting": ["-m", "examples.parting", *words]})
    assert log(folder, "samples") == log(tmp_path / "grpo", "samples")
    assert relative_error(saved(folder, "exp_avg"), saved(tmp_path / "grpo", "exp_avg")) > 0.5
