"""The paper's settings through train.py, each update against one answer at a time on transformers' model.

As a script under torchrun, this file records the same runs on several ranks.
"""

import json
import shutil
import sys
from pathlib import Path
from statistics import fmean, pstdev
from unittest.mock import patch

import pytest
import torch
from quick_ranks import on_ranks
from tiny import END, ROOT, flags, log, oracle, oracle_logp, relative_error, weights, write_tokenizer

import bicc
import configurator
import train
import update
from engine.chat import Chat, Problem
from engine.ranks import joined
from pretrained.decoder import hub_tensors
from study import plan

BASE = dict(max_steps=2, prompts_per_step=5, minibatches=2, context_share=0.7, lr=3e-3, micro_batch_tokens=250)
CASES = {
    "paper": configurator.read_preset("paper") | dict(context_share=0.7),
    "before, mean, ref, group": dict(kl_coef=0.1),
    "after the prompt, old, group": dict(context_place="after_prompt", rcc_against="old", rcc_delta="sum"),
    "old, pooled, twice": dict(bicc=False, rcc_against="old", rcc_cov="step", rcc_delta="sum", updates_per_rollout=2),
    "conditioned": dict(
        context_place="after_question", bicc_form="conditioned", rcc_delta="conditioned", rcc_cov="step"
    ),
    "conditioned, old, twice": dict(bicc_form="conditioned", rcc_against="old", updates_per_rollout=2),
    "plain, dual clip": dict(bicc=False, rcc=False, dual_clip=1.1, dual_clip_always=True, lr=0.02),
    "plain, one group each": dict(bicc=False, rcc=False, dual_clip=1.1, minibatches=5, algo="drgrpo"),
}
LAYOUTS = {  # of a user's turn and the opening of the assistant's, with the question and the other answers
    "before_question": "<|start|>user\nOther attempts at the question below:\n{o}\n\n{q}<|end|><|start|>assistant\n",
    "after_question": "<|start|>user\n{q}\n\nOther attempts at the question above:\n{o}\n\nNow give your own answer.\n"
    "<|end|><|start|>assistant\n",
    "after_prompt": "<|start|>user\n{q}<|end|><|start|>assistant\n"
    "\nOther attempts at this question:\n{o}\n\nMy own attempt:\n",
}


def record(model, root):
    """For each case and update: the weights, the rollout's groups by index, the loss and the gradient."""
    backward, prepare, rollouts = update.backward, update.prepare, []
    with joined(5) as ranks:
        for name, case in CASES.items():
            updates = []

            def noted(graded, *rest):
                own = [
                    (g.prompt.problem.question, [a.tokens for a in g.answers], [a.reward for a in g.answers])
                    for g in graded
                ]
                parts = ranks.gather(dict(zip(ranks.share(5), own, strict=True)))
                rollouts.append([group for _, group in sorted(pair for part in parts for pair in part.items())])
                return prepare(graded, *rest)

            def watched(policy, *rest, updates=updates):
                loss, decoder = backward(policy, *rest), getattr(policy, "module", policy)
                states = (
                    {n: (p.grad if grad else p).detach().clone() for n, p in decoder.named_parameters()}
                    for grad in (0, 1)
                )
                now, gradient = (dict(hub_tensors(decoder, Path(model), state)) for state in states)
                updates.append((now, rollouts[-1], sum(ranks.gather(loss)), gradient))
                return loss

            with patch.multiple(update, backward=watched, prepare=noted):
                train.main(flags(model, f"{root}/{name}", reward=f"{ROOT}/tests/rewards.py:rare", **BASE | case))
            if ranks.rank == 0:
                torch.save(updates, f"{root}/{name}.pt")
        train.main(
            flags(
                model,
                f"{root}/resumed",
                reward=f"{ROOT}/tests/rewards.py:rare",
                **BASE | CASES["paper"] | dict(max_steps=1),
            )
        )
        train.main(flags(model, f"{root}/resumed", reward=f"{ROOT}/tests/rewards.py:rare", **BASE | CASES["paper"]))


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("paper")
    record(tiny, root / "1")
    on_ranks(2, __file__, tiny, root / "2")
    return root


def naive(s, chat, now, old, ref, groups, chosen):
    """The loss of the groups `chosen`, and the figures of RCC."""

    def prefixes(question, answers, rewards, own):
        plain = chat.encode(f"<|start|>user\n{question}<|end|><|start|>assistant\n")
        others = [
            [t for t in a if t < 200 or 220 <= t < 256] for a, r in zip(answers, rewards, strict=True) if r != own
        ]
        if not s["bicc"] or not any(others):
            return plain, plain
        before, after = (
            chat.encode(part.replace("{q}", question)) for part in LAYOUTS[s["context_place"]].split("{o}")
        )
        return plain, before + sum((chat.encode("\n---\n") + a for a in others if a), [])[5:] + after

    def cov(pairs):
        return fmean(r * d for r, d in pairs) - fmean(r for r, _ in pairs) * fmean(d for _, d in pairs)

    rows = [[(*prefixes(*g, r), o, r) for o, r in zip(*g[1:], strict=True)] for g in groups]
    above, below = (old, ref) if s["rcc_against"] == "ref" else (now, old)
    pairs = []
    with torch.no_grad():
        for group in rows:
            conditioned = s["rcc_delta"] == "conditioned"
            d = [oracle_logp(above, c if conditioned else q, o) - oracle_logp(below, q, o) for q, c, o, _ in group]
            pairs.append(
                [
                    (row[3], (x.sum() if s["rcc_delta"] == "sum" else x.mean()).item())
                    for row, x in zip(group, d, strict=True)
                ]
            )
    if s["rcc_cov"] == "group":  # in the logs, the first answer stands for a group with equal rewards
        pairs = [group if len({r for r, _ in group}) > 1 else group[:1] * len(group) for group in pairs]
    pooled = cov(sum(pairs if s["rcc_against"] == "ref" else [pairs[b] for b in chosen], []))
    loss, cap = 0, s["dual_clip"] if s["bicc"] or s["dual_clip_always"] else 1e30
    for b in chosen:
        rewards = groups[b][2]
        for q, c, o, r in rows[b]:
            A = r - fmean(rewards)
            if s["rcc"]:
                A -= 2 * (pooled if s["rcc_cov"] == "step" else cov(pairs[b]))
            elif s["algo"] == "grpo":
                A /= pstdev(rewards) + 1e-6
            rho = (
                oracle_logp(now, c, o) - oracle_logp(old, c if s["bicc_form"] == "conditioned" else q, o).detach()
            ).exp()
            term = torch.minimum(rho * A, rho.clamp(0.8, 1.2) * A)
            term = term.clamp(min=cap * A) if A < 0 else term
            if s["kl_coef"]:
                x = oracle_logp(ref, q, o).detach() - oracle_logp(now, q, o)
                term = term - s["kl_coef"] * (x.exp() - x - 1)
            loss -= term.sum() / (4 * len(chosen) * (12 if s["algo"] == "drgrpo" else len(o)))
    sides = {side: [d for r, d in sum(pairs, []) if r == value] for side, value in (("right", 1), ("wrong", 0))}
    figures = {f"rcc/delta_{side}": fmean(values) for side, values in sides.items()} | {"rcc/cov_pooled": pooled}
    return loss, figures | {"rcc/cov": fmean(cov(group) for group in pairs if len({r for r, _ in group}) > 1)}


@pytest.mark.parametrize("ranks", ["1", "2"])
@pytest.mark.parametrize("name", CASES)
def test_each_update_equals_the_naive_loop(runs, tiny, name, ranks):
    s, updates = json.loads((runs / ranks / name / "config.json").read_text()), torch.load(runs / ranks / f"{name}.pt")
    deal = ([[0, 1, 2], [3, 4]] if s["minibatches"] == 2 else [[b] for b in range(5)]) * s["updates_per_rollout"]
    chat, (now, old, ref) = Chat(tiny), (oracle(tiny) for _ in range(3))
    now.get_input_embeddings().padding_idx = None
    assert len(updates) == 2 * len(deal) and {len(set(g[2])) for one in updates for g in one[1]} == {1, 2}
    for i, (state, groups, loss, gradient) in enumerate(updates):
        for model in (now,) if i % len(deal) else (now, old):
            model.load_state_dict(state, strict=False)
        expected, figures = naive(s, chat, now, old, ref, groups, deal[i % len(deal)])
        assert loss == pytest.approx(expected.item(), abs=1e-5)
        theirs = torch.autograd.grad(expected, [now.get_parameter(key) for key in gradient])
        ours, theirs = (torch.cat([g.flatten() for g in side]) for side in (gradient.values(), theirs))
        assert relative_error(ours, theirs) < 1e-4 if theirs.norm() > 1e-4 else ours.norm() < 2e-4
    if s["rcc"] and s["rcc_against"] == "ref":
        logged = log(runs / ranks / name)[-1]
        assert {key: logged[key] for key in figures} == pytest.approx(figures, abs=1e-4)


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_minibatches_resume_bit_for_bit(runs, ranks):
    assert weights(runs / ranks / "resumed") == weights(runs / ranks / "paper")
    assert log(runs / ranks / "resumed") == log(runs / ranks / "paper")


def test_the_clip_acts_without_bicc(runs):
    assert any(row.get("clip/wrong") for row in log(runs / "1/plain, dual clip"))


def test_flipped_signs_warn(tiny, tmp_path, capsys):
    train.main(["config/paper.py", *flags(tiny, tmp_path, lr=0.03, max_steps=5)])
    assert capsys.readouterr().out.count("RCC turns the sign") == 1


@pytest.mark.parametrize("delta", ["mean", "conditioned"])
def test_flipped_signs_advise_only_a_delta_that_is_not_set(tiny, tmp_path, capsys, delta):
    train.main(flags(tiny, tmp_path, lr=0.03, max_steps=5, rcc_delta=delta))
    (warning,) = [line for line in capsys.readouterr().out.splitlines() if "RCC turns the sign" in line]
    assert ("--rcc_delta=mean" in warning) == (delta != "mean")


def test_the_papers_tables_stack_its_method_and_steps():
    method = configurator.read_preset("paper")
    assert not method.keys() & {"model", "data", "lr", "max_steps", "prompts_per_step", "out_dir"}
    for preset in ("config/qwen3_4b.py", "phi4_mini"):
        chosen = vars(train.settings_from(plan.paper(preset).flags("both", 0, None)))
        assert method.items() <= chosen.items() and chosen["max_steps"] == 3000


@pytest.mark.parametrize("place", LAYOUTS)
@pytest.mark.parametrize(
    "template, thinking, turn_end",
    [
        ("qwen3", None, "<|im_end|>"),
        ("qwen3", False, "<|im_end|>"),
        ("qwen3_instruct_2507", None, "<|im_end|>"),
        ("qwen3_thinking_2507", None, "<|im_end|>"),
        ("phi4_mini", None, "<|end|>"),
        ("llama3_2", None, "<|eot_id|>"),
        (None, None, "\n\nSolution:"),
    ],
)
def test_each_place_in_real_templates(tiny, tmp_path, template, thinking, turn_end, place):
    """TRL ships the models' own templates."""
    import trl

    text = template and (Path(trl.__file__).parent / f"chat_templates/{template}.jinja").read_text()
    shutil.copy(tiny / "config.json", tmp_path)
    write_tokenizer(tmp_path, text)
    chat, question = Chat(tmp_path, thinking), "user 2 + 2?"
    prompt = chat.prompt(Problem(question, "", history=({"role": "system", "content": question},)))
    span, answers = (
        (prompt.question_start, prompt.question_end),
        [chat.words_only([*chat.encode(x), END]) for x in "45"],
    )
    (ids, _), _ = bicc.conditioned_prompts(prompt.ids, span, answers, [True, False], chat.encode, 0.4, 9, 999, place)
    head, _, tail = chat.decode(prompt.ids).rpartition(question)
    layout = LAYOUTS[place].removeprefix("<|start|>user\n").replace("<|end|><|start|>assistant\n", tail)
    assert tail.startswith(turn_end) and chat.decode(ids) == head + layout.format(q=question, o="5")


if __name__ == "__main__":
    record(*sys.argv[1:])
