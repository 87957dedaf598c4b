"""The examples that change the method or the rollout, against a naive loop on transformers' model."""

from statistics import fmean, pstdev

import pytest
import torch
from scripts import run_script
from tiny import CPU, END, ROOT, figures, flags, graded, log, oracle, oracle_logp, relative_error, saved, settings

import eval as evaluation
import reference
import rollout
import train
import update
from compare import train_all
from engine.chat import Chat, Problem
from engine.ranks import Ranks
from examples import calculator, parting, sdpo
from pretrained import load_model
from pretrained.decoder import hub_tensors


def test_only_tokens_up_to_the_parting_have_a_gradient(tiny, monkeypatch):
    chat, model, theirs = Chat(tiny), load_model(tiny, CPU), oracle(tiny)
    prompt, answers = chat.prompt(Problem("1 + 1?", "")), [[10, 11, 12, 14], [10, 13, 15], [20, 21], [10, 11, 22, 23]]
    logp, rewards = [oracle_logp(theirs, prompt.ids, answer) for answer in answers], torch.tensor([1.0, 0, 0, 0])
    g = graded(prompt, answers, logp, rewards.tolist())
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


def updates_of(monkeypatch, source, argv):
    """Each update's groups, weights and gradient, by transformers' names."""
    seen, backward = [], update.backward

    def watched(policy, groups, *rest):
        loss = backward(policy, groups, *rest)
        states = (
            {n: (p.grad if grad else p).detach().clone() for n, p in policy.named_parameters()} for grad in (0, 1)
        )
        seen.append((groups, *(dict(hub_tensors(policy, source, state)) for state in states)))
        return loss

    monkeypatch.setattr(update, "backward", watched)
    train.main(argv)
    return seen


def assert_same(gradient, theirs):
    for name, ours in gradient.items():
        assert relative_error(ours, theirs.get_parameter(name).grad) < 1e-4, name


def test_sdpo_mixes_in_what_a_right_sibling_does_to_each_token(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(update, "prepare", sdpo.prepare)
    monkeypatch.setattr(update, "token_advantages", sdpo.token_advantages)
    ((groups, _, gradient),) = updates_of(monkeypatch, tiny, flags(tiny, tmp_path, max_steps=1, bicc=False, rcc=False))
    chat, theirs = Chat(tiny), reference.load(tiny)
    closing = chat.encode("<|end|><|start|>assistant\n")
    for group in groups:
        rewards = [answer.reward for answer in group]
        for answer in group:
            logp, gain = oracle_logp(theirs, answer.prompt, answer.tokens), 0
            for sibling in [other for other in group if other.reward and other is not answer][:1]:
                words = [t for t in sibling.tokens if t < 200 or 220 <= t < 256]
                hint = chat.encode(sdpo.OPENING) + words + chat.encode(sdpo.CLOSING)
                gain = oracle_logp(theirs, answer.prompt[: -len(closing)] + hint + closing, answer.tokens) - logp
            A = 0.9 * (answer.reward - fmean(rewards)) / (pstdev(rewards) + 1e-6) + 0.1 * gain
            (-(torch.as_tensor(A).detach() * logp).mean() / 16).backward()
    assert_same(gradient, theirs)


@pytest.mark.parametrize(
    "turn, result",
    [
        ("so <<347 * 29>>", " = 10063\n"),
        ("<<-3--4>>", " = 1\n"),
        ("<<6 / 4>>.", " = 3/2\n"),
        *((turn, " error\n") for turn in ("<<1 / 0>>", "<<9 ** 9>>", "<<print(1)>>", ">>", f"<<{'9' * 31} * 2>>")),
    ],
)
def test_the_calculator_reads_two_numbers_and_a_sign(turn, result):
    assert calculator.calculate(turn) == result


@pytest.mark.parametrize("on, layers", [(True, False), (False, False), (True, True)])
def test_a_tools_results_count_in_nothing(tiny, tmp_path, monkeypatch, on, layers):
    """A random model writes no call, so here any of 26 letters ends one, and the tool answers with an error."""
    monkeypatch.setattr(calculator, "CALL_ENDS", list("abcdefghijklmnopqrstuvwxyz"))
    monkeypatch.setattr(rollout, "respond", calculator.respond)
    changes = dict(bicc=on, rcc=on, rcc_delta="sum", kl_coef=0.1, max_new_tokens=30, lr=3e-3, eval_every=2)
    argv = flags(tiny, tmp_path / "out", **changes)
    if layers:  # it samples the same answers, so its logs are the same
        train.main([*argv, "--transformers_layers=true"])
        train.main([*argv, f"--out_dir={tmp_path}/ours"])
        for row, expected in zip(figures(tmp_path / "out"), figures(tmp_path / "ours"), strict=True):
            assert row == pytest.approx(expected, rel=1e-3, abs=1e-4)
        return

    groups, weights, gradient = updates_of(monkeypatch, tiny, argv)[1]
    chat, theirs, ref = Chat(tiny), reference.load(tiny), oracle(tiny)
    theirs.load_state_dict(weights, strict=False)
    result, lengths, entropies, calls = chat.encode(" error\n"), [], [], []
    for group in groups:
        own, deltas, rewards = {}, [], [answer.reward for answer in group]
        for answer in group:
            own[answer] = []
            while len(own[answer]) < len(answer.tokens):
                text = chat.decode([answer.tokens[len(own[answer])]])
                ends_call = any(end in text for end in calculator.CALL_ENDS)
                own[answer] += [True] + [False] * len(result) * ends_call
            own[answer] = torch.tensor(own[answer][: len(answer.tokens)])
            inserted = torch.tensor(answer.tokens)[~own[answer]].tolist()
            assert inserted == (result * 30)[: len(inserted)] and len(answer.tokens) <= 30
            calls.append(len(inserted) / len(result))
            d = oracle_logp(theirs, answer.prompt, answer.tokens) - oracle_logp(ref, answer.prompt, answer.tokens)
            deltas.append(d[own[answer]].sum().item())
        cov = fmean(r * d for r, d in zip(rewards, deltas, strict=True)) - fmean(rewards) * fmean(deltas)
        for answer in group:
            A = answer.reward - fmean(rewards)
            A = A - 2 * cov if on else A / (pstdev(rewards) + 1e-6)
            plain, mask = oracle_logp(theirs, answer.prompt, answer.tokens), own[answer]
            rho = (oracle_logp(theirs, answer.conditioned_prompt, answer.tokens) - plain.detach()).exp()
            term = torch.minimum(rho * A, rho.clamp(0.8, 1.2) * A)
            term = term.clamp(min=3 * A) if A < 0 else term
            x = oracle_logp(ref, answer.prompt, answer.tokens).detach() - plain
            (-(term - 0.1 * (x.exp() - x - 1))[mask].mean() / 16).backward()
            logits = theirs(torch.tensor([answer.prompt + answer.tokens])).logits[0, len(answer.prompt) - 1 : -1]
            entropies += torch.distributions.Categorical(logits=logits[mask]).entropy().tolist()
            lengths.append(int(mask.sum()))
    assert max(calls) >= 2 and any(answer.context_tokens for group in groups for answer in group) == on
    assert_same(gradient, theirs)
    logged = log(tmp_path / "out")[-1]
    assert (logged["length"], logged["entropy"]) == pytest.approx((fmean(lengths), fmean(entropies)), rel=1e-4)
    assert logged["sampler_gap"] < 1e-5


def test_evaluation_takes_its_turns_through_the_same_function(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(calculator, "CALL_ENDS", list("abcdefghijklmnopqrstuvwxyz"))
    monkeypatch.setattr(rollout, "respond", calculator.respond)
    evaluation.main([f"--model={tiny}", "--limit=3", f"--out={tmp_path}/eval.json"])
    with_results = [row for row in log(tmp_path, "eval.responses") if " error\n" in row["response"]]
    assert with_results and all(row["tokens"] <= len(row["ids"]) - 7 for row in with_results)


def test_the_calculators_run_is_scored_again_under_its_own_script_and_not_without(tiny, tmp_path, monkeypatch):
    """A random model writes no call, so in this copy of the script any of 26 letters ends one."""
    monkeypatch.chdir(tmp_path)
    source = (ROOT / "examples/calculator.py").read_text()
    script = tmp_path / "calculator.py"
    script.write_text(source.replace('CALL_ENDS = [">>"]', 'CALL_ENDS = list("abcdefghijklmnopqrstuvwxyz")'))
    run_script(script, *flags(tiny, "run", max_steps=1, max_new_tokens=30, eval_every=1, eval_at_start=False))
    with pytest.raises(SystemExit, match="differs in rollout.respond, script/calculator.py"):
        evaluation.main(["--model=run/model", "--as_trained"])

    run_script(script, "eval", "--model=run/model", "--as_trained")
    again = [(row["response"], row["correct"]) for row in log(".", "eval.responses")]
    assert again == [(row["response"], row["correct"]) for row in log("run", "last_eval.responses")]
    assert any(" error\n" in response for response, _ in again)
