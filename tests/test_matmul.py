import random
import shutil
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import matmul
from matmul import Linear, head_logprobs, prepared_weights


@pytest.mark.parametrize("tokens, vocab", [(1, 5), (300, 9001), (4500, 700)])
def test_chunked_head_equals_log_softmax(tokens, vocab):
    torch.manual_seed(tokens)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(vocab, 8, requires_grad=True)
    targets, scale = torch.randint(vocab, (tokens,)), torch.randn(tokens)
    targets[0] = vocab - 1
    ours = head_logprobs(hidden, weight, targets, 0.7)
    plain = (hidden @ weight.T / 0.7).log_softmax(1)[range(tokens), targets]
    assert torch.allclose(ours, plain, atol=1e-4)
    for a, b in zip(*(torch.autograd.grad(x @ scale, (hidden, weight)) for x in (ours, plain)), strict=True):
        assert torch.allclose(a, b, atol=1e-4, rtol=1e-3)


def test_neither_pass_makes_or_keeps_tokens_by_vocabulary():
    made, kept = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            made.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    tokens, vocab = 1000, 40000
    hidden, weight = torch.randn(tokens, 4, requires_grad=True), torch.randn(vocab, 4, requires_grad=True)
    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        head_logprobs(hidden, weight, torch.randint(vocab, (tokens,)), 1.0).sum().backward()
    assert max(made) < tokens * vocab / 30 and sum(kept) < 5 * (tokens + vocab) + 2 * tokens


def test_prepared_weights_give_the_same_product_and_never_go_stale():
    layer, x = Linear(24, 40), torch.randn(3, 24)
    for _ in range(2):
        with torch.no_grad(), prepared_weights(layer, torch.float32):
            assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)
        layer.weight.data += 1
        assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)


needs_gcc = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="matmul.c needs Linux and gcc"
)


@needs_gcc
@pytest.mark.parametrize("lanes", [8, 16])
def test_the_c_product_is_right_at_any_shape_and_the_same_in_any_batch(monkeypatch, lanes):
    kernel, rng = matmul._compile(f"-DLANES={lanes}"), random.Random(lanes)
    assert kernel
    monkeypatch.setattr(matmul, "_compile", lambda: kernel)
    monkeypatch.setattr(matmul.F, "linear", None)
    torch.manual_seed(lanes)
    for rows in range(1, 129):
        layer = Linear(rng.randint(1, 70), rng.randint(1, 40), bias=rows % 2)
        x = torch.randn(layer.in_features, rows).T
        with torch.no_grad(), prepared_weights(layer, torch.float32):
            y, last = layer(x), layer(x[-1:])
        exact = x.double() @ layer.weight.double().T + (layer.bias if rows % 2 else 0)
        assert torch.allclose(y.double(), exact, atol=1e-5) and torch.equal(y[-1:], last)


def test_what_the_c_product_cannot_take_goes_to_torch():
    layer = Linear(8, 8, bias=False)
    with prepared_weights(layer, torch.float32):
        for x in (torch.randn(0, 8), torch.randn(8), torch.randn(2, 8, 8), torch.randn(500, 8)):
            assert torch.allclose(layer(x), x @ layer.weight.T, atol=1e-5)
        assert layer(torch.randn(2, 8, requires_grad=True)).requires_grad
        for x in (torch.randn(2, 9), torch.randn(2, 8).double()):
            with pytest.raises(RuntimeError):
                layer(x)


@needs_gcc
@pytest.mark.parametrize("fault, cause", [("path", "gcc"), ("flag", "-fno-such-thing")])
def test_without_a_working_compiler_sampling_goes_on_and_says_why(monkeypatch, capsys, tmp_path, fault, cause):
    if fault == "path":
        monkeypatch.setenv("PATH", str(tmp_path))
    build = matmul._compile.__wrapped__
    monkeypatch.setattr(matmul, "_compile", lambda: build("-fno-such-thing"))
    layer, x = Linear(8, 8), torch.randn(2, 8)
    with torch.no_grad(), prepared_weights(layer, torch.float32):
        assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)
    assert cause in capsys.readouterr().err.partition("could not build matmul.c")[2]
