"""engine/kernels.c against the formulas in fp64, and against torch's own layers."""

import random
import shutil
import sys
from copy import deepcopy

import pytest
import torch
from tiny import CPU, oracle, oracle_logp, relative_error, write_model
from torch import nn

from engine import kernels
from engine.kernels import attach_kernels
from pretrained import load_model
from rollout import Sampling, sample

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")
build = kernels._library.__wrapped__


@pytest.fixture(scope="module", params=[8, 16], ids=["avx2 width", "avx512 width"])
def library(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_GCC", [*kernels._GCC, f"-DLANES={request.param}"])
        return build()


@pytest.fixture
def lanes(library, monkeypatch):
    assert library
    monkeypatch.setattr(kernels, "_library", lambda: library)
    monkeypatch.setattr(kernels, "beats_blas", lambda: True)  # so that this path runs on every CPU


def test_few_rows_are_right_at_any_shape_and_the_same_in_any_batch(lanes):
    rng = random.Random(0)
    torch.manual_seed(0)
    for rows in range(1, 140):
        weight = torch.randn(rng.randint(1, 40), rng.randint(1, 70)) / 8
        x = torch.randn(weight.shape[1], rows).T
        y = kernels._few_rows(x, weight)
        assert torch.allclose(y.double(), x.double() @ weight.double().T, atol=1e-5)
        assert torch.equal(y[-1:], kernels._few_rows(x[-1:], weight))


def test_matmul_is_right_at_any_shape_and_layout_and_the_same_on_any_threads(lanes, monkeypatch):
    rng = random.Random(0)
    torch.manual_seed(0)

    def matrix(rows, columns):
        wide, tall = torch.randn(rows, 2 * columns), torch.randn(columns, rows + 3)
        return rng.choice([wide[:, :columns].clone(), wide[:, columns:], tall[:, 3:].T, wide[:, ::2]])

    for _ in range(30):
        M, K, N = (rng.choice([1, rng.randint(2, 40), 192, rng.randint(200, 700)]) for _ in range(3))
        a, b, results = matrix(M, K), matrix(K, N), []
        for threads in (1, 2, 3, 7):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            padded = torch.full((M + 2, N), torch.nan)
            results.append(kernels._matmul(a, b, out=padded[1:-1]))
            assert padded[[0, -1]].isnan().all()
        assert all(torch.equal(results[0], other) for other in results)
        assert torch.allclose(results[0].double(), a.double() @ b.double(), atol=1e-5 * K**0.5)


def test_a_norm_and_a_linear_layer_have_the_formulas_gradients_in_fp64(lanes):
    rng = random.Random(0)
    torch.manual_seed(0)
    for bias in (False, True) * 6:
        rows, width = rng.randint(1, 70), rng.randint(2, 150)
        norm, linear = layers = nn.Sequential(nn.RMSNorm(width, 0.01), nn.Linear(width, rng.randint(1, 40), bias))
        attach_kernels(layers)
        nn.init.normal_(norm.weight)
        x = (torch.randn(width, rows).T * rng.choice([0.05, 1, 60])).requires_grad_()
        normed = x.double() / (x.double().square().mean(1, keepdim=True) + 0.01).sqrt() * norm.weight
        exact = normed @ linear.weight.double().T + (linear.bias if bias else 0)

        y = layers(x)
        with torch.no_grad():
            assert relative_error(layers(x), exact) < 2e-6 and relative_error(y, exact) < 2e-6
        inputs, grad = [x, *layers.parameters()], torch.randn_like(y)
        ours, again, expected = (torch.autograd.grad(z, inputs, grad, retain_graph=True) for z in (y, y, exact))
        assert all(map(torch.equal, ours, again))
        assert all(relative_error(a, b) < 2e-6 for a, b in zip(ours, expected, strict=True))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("plain", [nn.Linear(8, 8), nn.RMSNorm(8, 1e-5), nn.RMSNorm(8)], ids=str)
def test_a_layer_with_kernels_takes_and_refuses_what_torchs_does(lanes, plain, grad):
    attach_kernels(layer := deepcopy(plain))
    with torch.set_grad_enabled(grad):
        for x in (torch.randn(0, 8), torch.randn(8), torch.randn(2, 8, 8), torch.randn(8, 3).T, torch.randn(500, 8)):
            assert torch.allclose(layer(x), plain(x), atol=1e-5) and layer(x).requires_grad == grad
        with pytest.raises(RuntimeError):
            layer(torch.randn(2, 9))


def test_a_norm_over_two_axes_is_left_to_torch():
    x, plain = torch.randn(3, 8), nn.RMSNorm((3, 8), 1e-5)
    attach_kernels(layer := deepcopy(plain))
    assert torch.equal(layer(x), plain(x))


def test_the_sampler_matches_transformers_while_slots_are_reused(tmp_path):
    write_model(tmp_path, "qwen3", head_dim=32)
    attach_kernels(model := load_model(tmp_path, CPU))
    prompts, sampling = [[1, 2, 3], list(range(40, 70)), [5]], Sampling(30, range(200, 220), 0.5, cache_gb=3e-4)
    theirs = oracle(tmp_path)
    for group in sample(model, prompts, [(0,), (1,), (2,)], 6, sampling):
        for answer in group:
            assert torch.allclose(
                answer.sampler_logp, oracle_logp(theirs, answer.prompt, answer.tokens, 0.5), atol=1e-4
            )


def test_torch_alone_draws_the_same_answers_and_gives_the_same_gradient(tmp_path, monkeypatch):
    write_model(tmp_path, "llama", head_dim=32)

    def step():
        attach_kernels(model := load_model(tmp_path, CPU))
        (group,) = sample(model, [[1, 2, 3]], [(0,)], 6, Sampling(20, {200}))
        answers = [answer.tokens for answer in group]
        model([[1, 2, 3]] * 6, answers).sum().backward()
        return answers, torch.cat([p.grad.flatten() for p in model.parameters()])

    answers, gradient = step()
    monkeypatch.setattr(kernels, "_library", lambda: None)
    plain_answers, plain_gradient = step()
    assert answers == plain_answers and 0 < relative_error(gradient, plain_gradient) < 1e-5


def test_a_failed_build_says_why(monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(kernels, "_GCC", ["gcc", "-fno-such-thing"])
    assert build() is None and "unrecognized" in capfd.readouterr().err
    monkeypatch.setenv("PATH", str(tmp_path))
    assert build() is None and "'gcc'" in capfd.readouterr().err
