"""The metric `drift`: how far a whole step moves the policy."""

import pytest
import torch
from quick_ranks import on_ranks
from tiny import flags, log, oracle, weights, write_model
from torch import nn

import model
import rollout
import train
from harness.metrics import StepReport

SOME_REWARDS = """
import zlib

def reward(completions, **kwargs):
    return [zlib.crc32(str(text).encode()) % 2 if index % 4 else None for index, text in enumerate(completions)]
"""
BOTH_RUNS = """
import sys

sys.path.insert(0, ".")
import train
from engine.ranks import joined

with joined(5):
    for argv in {commands}:
        train.main(argv)
"""


def drifts(out_dir):
    return [row["drift"] for row in log(out_dir)]


def naive_drift(before, after, answers, temperature):
    """Each answer takes a whole pass through transformers' model, and its stretch is cut out afterwards."""
    values = []
    for number, answer in enumerate(answers):
        ids = torch.tensor([answer.prompt + answer.tokens])
        p, q = (torch.softmax(policy(ids).logits[0].double() / temperature, 1) for policy in (before, after))
        kl = (p * (p / q).log()).sum(1)[len(answer.prompt) - 1 : -1].tolist()
        start = max(0, len(kl) - 32) * number // 3
        values += [value for t, value in enumerate(kl) if start <= t < start + 32 and answer.sampled[t]]
    return sum(values) / len(values)


@pytest.mark.parametrize(
    "changes",
    [
        dict(bicc=False, rcc=False, micro_batch_tokens=1),
        dict(minibatches=2, updates_per_rollout=2, temperature=0.7),
        dict(transformers_layers=True),
        dict(lora_rank=2),
    ],
    ids=str,
)
def test_it_is_the_kl_of_transformers_model_without_inserted_tokens(tmp_path, monkeypatch, changes):
    start = write_model(tmp_path / "start", stops=4)
    plain_respond = rollout.respond
    firsts = []

    def respond(*arguments):
        groups = plain_respond(*arguments)
        for group in groups:
            group.answers[0].sampled[2:5] = False
            firsts.append(group.answers[0])
        return groups

    monkeypatch.setattr(rollout, "respond", respond)
    train.main(flags(start, tmp_path / "out", max_steps=1, prompts_per_step=6, max_new_tokens=60, **changes))

    lengths = [len(answer.tokens) for answer in firsts[:4]]
    assert min(lengths) < 40 < max(lengths[1:])
    expected = naive_drift(oracle(start), oracle(tmp_path / "out/model"), firsts[:4], changes.get("temperature", 1))
    assert expected > 1e-4
    assert drifts(tmp_path / "out") == pytest.approx([expected], rel=1e-3)


@pytest.fixture
def dropout(monkeypatch):
    """A fork with dropout in every block."""
    plain_init = model.Block.__init__
    plain_mlp_out = model.Block._mlp_out

    def init(block, config):
        plain_init(block, config)
        block.dropout = nn.Dropout(0.5)

    monkeypatch.setattr(model.Block, "__init__", init)
    monkeypatch.setattr(model.Block, "_mlp_out", lambda block, x: block.dropout(plain_mlp_out(block, x)))


@pytest.mark.parametrize("changes", [{}, dict(lora_rank=2), dict(transformers_layers=True)], ids=str)
def test_neither_rounding_nor_dropout_counts(tmp_path, dropout, changes):
    start = write_model(tmp_path / "start", attention_dropout=0.5 if "transformers_layers" in changes else 0.0)
    train.main(flags(start, tmp_path / "out", lr=0, dtype="bfloat16", bicc=False, rcc=False, **changes))
    assert "transformers_layers" in changes or log(tmp_path / "out")[0]["sampler_gap"] > 0
    assert drifts(tmp_path / "out") == [0, 0]


def test_a_token_that_a_fork_forbids_adds_nothing(tiny, tmp_path, monkeypatch):
    plain_logits = model.Decoder.logits

    def logits(decoder, hidden):
        return plain_logits(decoder, hidden).index_fill(1, torch.tensor([270]), -torch.inf)

    monkeypatch.setattr(model.Decoder, "logits", logits)
    train.main(flags(tiny, tmp_path, max_steps=1))
    assert drifts(tmp_path)[0] > 0


def test_it_changes_no_weight_or_draw(tiny, tmp_path, monkeypatch, dropout):
    train.main(flags(tiny, tmp_path / "with"))
    monkeypatch.setattr(StepReport, "start_drift", lambda *_: None)
    train.main(flags(tiny, tmp_path / "without"))

    assert weights(tmp_path / "with") == weights(tmp_path / "without")
    assert log(tmp_path / "with", "samples") == log(tmp_path / "without", "samples")
    for measured, plain in zip(log(tmp_path / "with"), log(tmp_path / "without"), strict=True):
        assert measured.pop("drift") > 0
        assert measured == plain


def test_two_ranks_give_the_same(tiny, tmp_path):
    (tmp_path / "some.py").write_text(SOME_REWARDS)
    cases = {
        "no-reward-for-the-watched": dict(prompts_per_step=7, minibatches=2, reward=f"{tmp_path}/some.py:reward"),
        "a-rank-with-none": dict(prompts_per_step=1, group_size=8),
    }
    commands = [flags(tiny, tmp_path / "2" / name, **case) for name, case in cases.items()]
    (tmp_path / "both.py").write_text(BOTH_RUNS.format(commands=commands))
    on_ranks(2, tmp_path / "both.py")

    for name, case in cases.items():
        train.main(flags(tiny, tmp_path / "1" / name, **case))
        expected = drifts(tmp_path / "1" / name)
        assert min(expected) > 1e-4
        assert drifts(tmp_path / "2" / name) == pytest.approx(expected, rel=1e-3)
