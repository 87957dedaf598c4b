import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import matmul
from matmul import Linear, head_logprobs, prepared_weights


@pytest.mark.parametrize("keep", [0, 2**21, 2**26])
@pytest.mark.parametrize("tokens, vocab", [(1, 5), (300, 9001), (4500, 700)])
def test_chunked_head_equals_log_softmax(monkeypatch, tokens, vocab, keep):
    monkeypatch.setattr(matmul, "_KEEP_LOGITS", keep)
    torch.manual_seed(tokens)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(vocab, 8, requires_grad=True)
    targets, scale = torch.randint(vocab, (tokens,)), torch.randn(tokens)
    targets[0] = vocab - 1
    ours = head_logprobs(hidden, weight, targets, 0.7)
    plain = (hidden @ weight.T / 0.7).log_softmax(1)[range(tokens), targets]
    assert torch.allclose(ours, plain, atol=1e-4)
    for a, b in zip(*(torch.autograd.grad(x @ scale, (hidden, weight)) for x in (ours, plain)), strict=True):
        assert torch.allclose(a, b, atol=1e-4, rtol=1e-3)


def test_neither_pass_makes_or_keeps_tokens_by_vocabulary(monkeypatch):
    monkeypatch.setattr(matmul, "_KEEP_LOGITS", 2**21)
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
    assert max(made) < tokens * vocab / 30 and 2**20 < sum(kept) < 2**21 + 5 * (tokens + vocab) + 2 * tokens


def test_prepared_weights_give_the_same_product_and_never_go_stale():
    layer, x = Linear(24, 40), torch.randn(3, 24)
    for _ in range(2):
        with torch.no_grad(), prepared_weights(layer, torch.float32):
            assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)
        layer.weight.data += 1
        assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)


def test_decoding_takes_any_input_that_a_linear_layer_takes():
    layer = Linear(8, 8, bias=False)
    with prepared_weights(layer, torch.float32):
        for x in (torch.randn(0, 8), torch.randn(8), torch.randn(2, 8, 8), torch.randn(8, 3).T, torch.randn(500, 8)):
            assert torch.allclose(layer(x), x @ layer.weight.T, atol=1e-5)
        assert layer(torch.randn(2, 8, requires_grad=True)).requires_grad
        for x in (torch.randn(2, 9), torch.randn(2, 8).double()):
            with pytest.raises((ValueError, RuntimeError)):
                layer(x)
