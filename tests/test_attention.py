"""Attention over a tree and chunked logits, against the formulas in fp64."""

import random
from types import SimpleNamespace

import pytest
import torch
from tiny import CPU, relative_error

from engine.attention import sdpa
from engine.logprobs import MAX_LOGITS, token_scores
from engine.tree import Tree


def naive_attention(tree, q, k, v):
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    for path in tree.paths:
        for i, token in enumerate(path):
            sees[token, path[: i + 1]] = True
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hts,shd->thd", scores.masked_fill(~sees, -torch.inf).softmax(2), v)


@pytest.mark.parametrize("seed", range(20))
def test_attention_has_the_formulas_gradient(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shared = [0] * rng.randint(0, 50)
    tree = Tree([shared + rng.choices(range(3), k=rng.randint(1, 45)) for _ in range(rng.randint(1, 6))], CPU)
    kv_heads, group, width = rng.randint(1, 3), rng.randint(1, 7), rng.choice([2, 8, 40, 64, 96, 128])
    q, k, v, grad = (torch.randn(len(tree.tokens), kv_heads * n, width) for n in (group, 1, 1, group))
    q *= 30 if seed % 4 == 0 else 1  # scores far enough apart for exp to underflow
    inputs = [x.requires_grad_() for x in (q, k, v)]
    y = tree.attend(0, *inputs, lambda layer, *rest: sdpa(*rest, None))
    exact = naive_attention(tree, *(x.double() for x in inputs))
    ours, again, expected = (torch.autograd.grad(x, inputs, grad, retain_graph=True) for x in (y, y, exact))
    assert all(map(torch.equal, ours, again))
    assert all(relative_error(a, b) < (2e-5 if seed % 4 == 0 else 2e-6) for a, b in zip(ours, expected, strict=True))


@pytest.mark.parametrize("at_once", [1, 5000, 2**26])
def test_logits_in_chunks_have_the_formulas_log_probs_and_gradients(monkeypatch, at_once):
    monkeypatch.setitem(MAX_LOGITS, "cpu", at_once)
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 200).div(4).requires_grad_() for rows in (45, 700))
    targets, grad = torch.randint(700, (45,)), torch.randn(45)
    model = SimpleNamespace(logits=lambda x: x @ weight.T, config=SimpleNamespace(vocab_size=700))
    ours = token_scores(model, hidden, targets, 0.7, None).flatten()
    exact = (hidden.double() @ weight.double().T / 0.7).log_softmax(1)[range(45), targets]
    pairs = zip(*([y, *torch.autograd.grad(y, [hidden, weight], grad)] for y in (ours, exact)), strict=True)
    assert all(relative_error(a, b) < 2e-6 for a, b in pairs)
