import random
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from layers import RMSNorm, project, rotate, swiglu
from tiny import CPU, oracle, oracle_logp, relative_error, write_model

from engine import kernels as native
from engine.kernels import attach_kernels
from engine.tree import Tree
from pretrained import load_model
from rollout import Sampling, sample

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")


@pytest.fixture(params=[8, 16], ids=["avx2 width", "avx512 width"])
def lanes(request, monkeypatch):
    library = native._build(f"-DLANES={request.param}")
    assert library
    monkeypatch.setattr(native, "_build", lambda: library)
    monkeypatch.setattr(native, "beats_blas", lambda: request.param == 16)  # so both paths run on every CPU


def test_the_product_is_right_at_any_shape_and_the_same_in_any_batch(lanes):
    rng = random.Random(0)
    torch.manual_seed(0)
    for rows in range(1, 140):
        weight = torch.randn(rng.randint(1, 40), rng.randint(1, 70)) / 8
        x = torch.randn(weight.shape[1], rows).T
        y = native.linear(x, weight)
        assert torch.allclose(y.double(), x.double() @ weight.double().T, atol=1e-5)
        assert torch.equal(y[-1:], native.linear(x[-1:], weight))


@pytest.mark.parametrize("seed", range(30))
def test_matmul_is_right_at_any_shape_and_layout_and_the_same_on_any_threads(lanes, monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    M, K, N = (rng.choice([1, rng.randint(2, 40), 192, rng.randint(200, 700)]) for _ in range(3))

    def matrix(rows, columns):
        wide, tall = torch.randn(rows, 2 * columns), torch.randn(columns, rows + 3)
        return rng.choice([wide[:, :columns].clone(), wide[:, columns:], tall[:, 3:].T, wide[:, ::2]])

    a, b, start = matrix(M, K), matrix(K, N), torch.randn(M + 2, N)
    exact, results = a.double() @ b.double(), []
    for threads in (1, 2, 3, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        total = start.clone()
        native.matmul(a, b, total[1:-1])
        results.append(torch.cat([native.matmul(a, b), total]))
    assert all(torch.equal(results[0], other) for other in results)
    assert torch.allclose(
        results[0].double(), torch.cat([exact, start + F.pad(exact, (0, 0, 1, 1))]), atol=1e-5 * K**0.5
    )


def test_the_head_has_the_formulas_log_probs_and_gradients_in_fp64():
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 200).div(4).requires_grad_() for rows in (45, 700))
    targets, grad = torch.randint(700, (45,)), torch.randn(45)
    ours = head_logprobs(hidden, weight, targets, 0.7)
    exact = (hidden.double() @ weight.double().T / 0.7).log_softmax(1)[range(45), targets]
    pairs = zip(*([y, *torch.autograd.grad(y, [hidden, weight], grad)] for y in (ours, exact)), strict=True)
    assert all(relative_error(a, b) < 2e-6 for a, b in pairs)


def naive_attention(tree, q, k, v):
    sees = torch.zeros(len(q), len(q), dtype=torch.bool)
    for path in tree.paths:
        for i, token in enumerate(path):
            sees[token, path[: i + 1]] = True
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) / q.shape[2] ** 0.5
    return torch.einsum("hts,shd->thd", scores.masked_fill(~sees, -torch.inf).softmax(2), v)


@pytest.mark.parametrize("seed", range(20))
def test_attention_has_the_gradient_of_the_formula_in_fp64(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shared = [0] * rng.randint(0, 50)
    tree = Tree([shared + rng.choices(range(3), k=rng.randint(1, 45)) for _ in range(rng.randint(1, 6))], CPU)
    kv_heads, group, width = rng.randint(1, 3), rng.randint(1, 7), rng.choice([2, 8, 40, 64, 96, 128])
    q, k, v, grad = (torch.randn(len(tree.tokens), kv_heads * n, width) for n in (group, 1, 1, group))
    q *= 30 if seed % 4 == 0 else 1  # scores far enough apart for exp to underflow
    inputs = [x.requires_grad_() for x in (q, k, v)]
    y, exact = tree.attend(0, *inputs), naive_attention(tree, *(x.double() for x in inputs))
    ours, again, expected = (torch.autograd.grad(x, inputs, grad, retain_graph=True) for x in (y, y, exact))
    assert all(map(torch.equal, ours, again))
    released = native.attention_backward(q, k[tree._keys], v[tree._keys], grad, tree._run_lengths, tree._key_lengths)
    assert relative_error(released[0], ours[0]) < 2e-5
    assert all(relative_error(a, b) < (2e-5 if seed % 4 == 0 else 2e-6) for a, b in zip(ours, expected, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_decode_attention_stores_its_keys_and_reads_no_further_than_its_place(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group, width = rng.randint(1, 3), rng.randint(1, 8), rng.choice([32, 64, 96, 128])
    cache, of = torch.randn(2, 6, kv_heads, 70, width), torch.tensor([2, 0, 3, 0, 1])
    q, k, v = torch.randn(4, kv_heads * (group + 2), width).split([kv_heads * group, kv_heads, kv_heads], dim=1)
    at = torch.tensor([rng.randrange(70), 0, 69, rng.randrange(70)])[of]
    cache[:, 3] = cache[:, 1]  # the same text
    for slot, end in enumerate(at):
        cache[:, slot, :, end:] = torch.nan
    expected = cache.clone()
    y = native.decode_attention([cache], of, at)(0, q, k, v)
    for slot, (token, end) in enumerate(zip(of, at, strict=True)):
        expected[:, slot, :, end] = torch.stack([k[token], v[token]])
        keys, values = expected[:, slot, :, : end + 1].double().repeat_interleave(group, dim=1)
        p = (torch.einsum("hd,hjd->hj", q[token].double(), keys) / width**0.5).softmax(1)
        assert relative_error(y[token], torch.einsum("hj,hjd->hd", p, values)) < 1e-6
    assert torch.equal(cache.nan_to_num(), expected.nan_to_num())


@pytest.mark.parametrize("vocab, temperature", [(1, 1), (7, 0.05), (513, 0.7), (152000, 1.0)])
def test_softmax_is_the_formula_in_fp64(vocab, temperature):
    torch.manual_seed(vocab)
    logits = torch.randn(5, vocab) * torch.tensor([0, 1, 5, 0.1, 1])[:, None]
    logits[3, 0] = 17  # each other term is below fp32's precision, and together they are not
    logits[4, -1] = torch.nan
    z = logits.double() / temperature
    log_z, entropy = native.softmax_(logits, temperature)
    assert torch.allclose(logits.double(), z.softmax(1), rtol=2e-5, atol=1e-30, equal_nan=True)
    assert torch.allclose(log_z.double(), z.logsumexp(1), atol=1e-6, rtol=1e-6, equal_nan=True)
    assert torch.allclose(entropy.double(), torch.special.entr(z.softmax(1)).sum(1), atol=1e-5, equal_nan=True)


def test_a_certain_token_has_no_positive_log_prob():
    torch.manual_seed(0)
    hidden, weight = torch.randn(500, 16) * 30, torch.randn(40, 16)
    assert -1e-6 < head_logprobs(hidden, weight, (hidden @ weight.T).argmax(1), 0.7).max() <= 0


def llama_norm(x, gain, eps):
    return x / (x.square().mean(1, keepdim=True) + eps).sqrt() * gain


@pytest.mark.parametrize("kind", ["norm", "swiglu", "none"])
@pytest.mark.parametrize("seed", range(8))
def test_a_projection_and_its_gradients_are_the_formula_in_fp64(lanes, kind, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rows, width = rng.randint(1, 70), rng.randint(2, 150)
    linear, norm = torch.nn.Linear(width, rng.randint(1, 40), bias=seed % 2), torch.nn.RMSNorm(width, 0.01)
    attach_kernels(linear, norm)
    torch.nn.init.normal_(norm.weight)
    before = {"norm": norm, "swiglu": swiglu, "none": None}[kind]
    x = (torch.randn(width * (1 + (kind == "swiglu")), rows).T * rng.choice([0.05, 1, 60])).requires_grad_()
    h = llama_norm(x.double(), norm.weight, 0.01) if kind == "norm" else x.double()
    if kind == "swiglu":
        h = h[:, :width] * h[:, :width].sigmoid() * h[:, width:]
    exact = h @ linear.weight.double().T + (linear.bias if seed % 2 else 0)

    y = project(linear, before, x, torch.float32, in_place=False)
    with torch.no_grad(), prepared_weights(linear, torch.float32):
        decoded = project(linear, before, x.detach(), torch.float32, in_place=False)
    assert max(relative_error(z, exact) for z in (y, decoded)) < 2e-6
    inputs, grad = [x, *linear.parameters(), *[norm.weight] * (kind == "norm")], torch.randn_like(y)
    ours, again, expected = (torch.autograd.grad(z, inputs, grad, retain_graph=True) for z in (y, y, exact))
    assert all(map(torch.equal, ours, again))
    assert all(relative_error(a, b) < 2e-6 for a, b in zip(ours, expected, strict=True))


def test_the_other_released_wrappers_are_their_formulas():
    torch.manual_seed(0)
    x, grad, gain = torch.randn(5, 8, requires_grad=True), torch.randn(5, 4), torch.randn(8)
    layer, h = Linear(8, 3), grad.clone()
    assert torch.allclose(native.swiglu_backward(x, h), *torch.autograd.grad(F.silu(x[:, :4]) * x[:, 4:], x, grad))
    assert torch.allclose(h, swiglu(x)) and torch.allclose(RMSNorm(8, 0.1)(x), llama_norm(x, 1, 0.1))
    assert layer.decodes(x.detach()) and not layer.decodes(x) and layer(x.bfloat16()).dtype == torch.bfloat16
    assert torch.allclose(layer.decode(x.detach(), gain=gain, eps=0.1), layer(llama_norm(x, gain, 0.1)), atol=1e-5)
    assert torch.allclose(product(grad, grad.T, torch.ones(5, 5)), 1 + grad @ grad.T, atol=1e-5)
    quarter = torch.tensor([[[-1.0, 1.0]]]) * torch.pi / 2
    turned = rotate(torch.tensor([[[1.0, 2, 3]]]), quarter.cos(), quarter.sin())
    assert turned.flatten().tolist() == pytest.approx([-2, 1, 3])


def test_the_small_kernels_refuse_shapes_that_do_not_fit():
    x, gain = torch.ones(4, 6), torch.ones(6)
    for kernel, *args in (
        (native.linear, x, x, gain[1:]),
        (native.matmul, x, x),
        (native.matmul, x, x.T, x),
        (native.matmul, x, x.T, torch.ones(4, 4).T),
        (native.linear, x, x, None, 0.0, True),
        (native.norm_backward, x, gain[1:], 0.1, x),
        (native.norm_backward, x, gain, 0.1, x[1:]),
        (native.norm, x, gain[1:], 0.1),
    ):
        with pytest.raises(ValueError, match="do not fit"):
            kernel(*args)


def test_the_sampler_matches_transformers_while_slots_are_reused(tmp_path):
    write_model(tmp_path, "qwen3", head_dim=32)
    attach_kernels(model := load_model(tmp_path, CPU))
    prompts, sampling = [[1, 2, 3], list(range(40, 70)), [5]], Sampling(30, range(200, 220), 0.5, cache_gb=3e-4)
    groups, theirs = sample(model, prompts, [(0,), (1,), (2,)], 6, sampling), oracle(tmp_path)
    for group in groups:
        for answer, logp in zip(group.answers, group.logp, strict=True):
            assert torch.allclose(logp, oracle_logp(theirs, group.prompt, answer, 0.5), atol=1e-4)


def test_torch_alone_draws_the_same_answers_and_gives_the_same_gradient(tmp_path, monkeypatch):
    write_model(tmp_path, "llama", head_dim=32)

    def step():
        attach_kernels(model := load_model(tmp_path, CPU))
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
