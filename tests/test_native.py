import random
import shutil
import sys
from unittest.mock import Mock

import pytest
import torch
from tiny import CPU, oracle, oracle_logp, relative_error, write_model

import native
from pretrained import load_model
from rollout import Sampling, sample
from tree import Tree

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")


@pytest.fixture(params=[8, 16], ids=["avx2 width", "avx512 width"])
def lanes(request, monkeypatch):
    library = native._build(f"-DLANES={request.param}")
    assert library
    monkeypatch.setattr(native, "_build", lambda: library)


def test_the_product_is_right_at_any_shape_and_the_same_in_any_batch(lanes):
    rng = random.Random(0)
    torch.manual_seed(0)
    for rows in range(1, 140):
        weight = torch.randn(rng.randint(1, 40), rng.randint(1, 70)) / 8
        x = torch.randn(weight.shape[1], rows).T
        y = native.linear(x, weight)
        assert torch.allclose(y.double(), x.double() @ weight.double().T, atol=1e-5)
        assert torch.equal(y[-1:], native.linear(x[-1:], weight))


def naive_attention(tree, q, k, v):
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    for path in tree.paths:
        for i, token in enumerate(path):
            sees[token, path[: i + 1]] = True
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hts,shd->thd", scores.masked_fill(~sees, -torch.inf).softmax(2), v)


@pytest.mark.parametrize("seed", range(20))
def test_attention_has_the_gradient_of_the_formula_in_fp64(lanes, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shared = [0] * rng.randint(0, 50)
    tree = Tree([shared + rng.choices(range(3), k=rng.randint(1, 45)) for _ in range(rng.randint(1, 6))], CPU)
    kv_heads, group, width = rng.randint(1, 3), rng.randint(1, 7), rng.choice([2, 8, 40, 64, 96, 128])
    q, k, v, grad = (torch.randn(len(tree.tokens), kv_heads * n, width) for n in (group, 1, 1, group))
    q *= 30 if seed % 4 == 0 else 1  # scores far enough apart for exp to underflow
    inputs = [x.requires_grad_() for x in (q, k, v)]
    y, exact = tree.attend(0, *inputs), naive_attention(tree, *(x.double() for x in inputs))
    assert "Native" in y.grad_fn.name()
    ours, again, expected = (torch.autograd.grad(x, inputs, grad, retain_graph=True) for x in (y, y, exact))
    assert all(map(torch.equal, ours, again))
    assert all(relative_error(a, b) < (2e-5 if seed % 4 == 0 else 2e-6) for a, b in zip(ours, expected, strict=True))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_input_shows_in_the_gradient(value):
    q, k, v, grad = torch.ones(4, 5, 1, 32)
    k[2, 0, 0] = value
    assert not any(x.isfinite().all() for x in native.attention_backward(q, k, v, grad, [5], [5]))


@pytest.mark.parametrize("runs, depths", [([4], [5]), ([5], [6]), ([4, 1], [2, 3]), ([5, 0], [5, 0])])
def test_shapes_that_do_not_fit_never_reach_the_c_code(runs, depths):
    with pytest.raises(ValueError, match="do not fit"):
        native.attention_backward(*torch.ones(4, 5, 1, 32), runs, depths)


@pytest.mark.parametrize("seed", range(10))
def test_decode_attention_is_the_formula_and_reads_no_further_than_its_place(lanes, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group, width = rng.randint(1, 3), rng.randint(1, 8), rng.choice([32, 64, 96, 128])
    cache, q = torch.randn(2, 6, kv_heads, 70, width), torch.randn(4, kv_heads * group, width)
    slots, at = torch.randperm(6)[:4], torch.tensor([0, 69, *rng.sample(range(70), 2)])
    for slot, end in zip(slots, at, strict=True):
        cache[:, slot, :, end + 1 :] = torch.nan
    for y, query, slot, end in zip(native.decode_attention(q, cache, slots, at), q, slots, at, strict=True):
        k, v = cache[:, slot, :, : end + 1].double().repeat_interleave(group, dim=1)
        p = (torch.einsum("hd,hjd->hj", query.double(), k) / width**0.5).softmax(1)
        assert relative_error(y, torch.einsum("hj,hjd->hd", p, v)) < 1e-6
    for places in ((slots + 6, at), (slots, at + 1), (slots, at - 1), (slots[1:], at[1:])):
        with pytest.raises(ValueError, match="do not fit"):
            native.decode_attention(q, cache, *places)


def test_the_sampler_matches_transformers_while_slots_are_reused(tmp_path, monkeypatch):
    write_model(tmp_path, "qwen3", head_dim=32)
    monkeypatch.setattr(native, "decode_attention", Mock(wraps=native.decode_attention))
    prompts, sampling = [[1, 2, 3], list(range(40, 70)), [5]], Sampling(30, range(200, 220), 0.5, cache_gb=3e-4)
    groups, theirs = sample(load_model(tmp_path, CPU), prompts, [(0,), (1,), (2,)], 6, sampling), oracle(tmp_path)
    assert 1 < native.decode_attention.call_args.args[1].shape[1] < 18
    for group in groups:
        for answer, logp in zip(group.answers, group.logp, strict=True):
            assert torch.allclose(logp, oracle_logp(theirs, group.prompt, answer, 0.5), atol=1e-4)


def test_torch_alone_draws_the_same_answers_and_gives_the_same_gradient(tmp_path, monkeypatch):
    write_model(tmp_path, "llama", head_dim=32)

    def step():
        model = load_model(tmp_path, CPU)
        (group,) = sample(model, [[1, 2, 3]], [(0,)], 6, Sampling(20, {200}))
        model([group.prompt] * 6, group.answers).sum().backward()
        return group.answers, torch.cat([p.grad.flatten() for p in model.parameters()])

    answers, gradient = step()
    monkeypatch.setattr(native, "_build", lambda: None)
    plain_answers, plain_gradient = step()
    assert answers == plain_answers and 0 < relative_error(gradient, plain_gradient) < 1e-5


def test_a_failed_build_says_why(monkeypatch, capsys, tmp_path):
    assert native._build.__wrapped__("-fno-such-thing") is None and "-fno-such-thing" in capsys.readouterr().err
    monkeypatch.setenv("PATH", str(tmp_path))
    assert native._build.__wrapped__() is None and "'gcc'" in capsys.readouterr().err
