import pytest
import torch
from torch import nn

from engine.kernels import attach_kernels
from engine.logprobs import MAX_LOGITS


@pytest.mark.parametrize("at_once", [2**16, 2**21, 2**26])
@pytest.mark.parametrize("tokens, vocab", [(1, 5), (300, 9001), (4500, 700)])
def test_chunked_head_equals_log_softmax(monkeypatch, tokens, vocab, at_once):
    monkeypatch.setitem(MAX_LOGITS, "cpu", at_once)
    torch.manual_seed(tokens)
    hidden, weight = torch.randn(tokens, 8, requires_grad=True), torch.randn(vocab, 8, requires_grad=True)
    targets, scale = torch.randint(vocab, (tokens,)), torch.randn(tokens)
    targets[0] = vocab - 1
    ours = head_logprobs(hidden, weight, targets, 0.7)
    plain = (hidden @ weight.T / 0.7).log_softmax(1)[range(tokens), targets]
    assert torch.allclose(ours, plain, atol=1e-4)
    for a, b in zip(*(torch.autograd.grad(x @ scale, (hidden, weight)) for x in (ours, plain)), strict=True):
        assert torch.allclose(a, b, atol=1e-4, rtol=1e-3)


def test_prepared_weights_give_the_same_product_and_never_go_stale():
    layer, x = Linear(24, 40), torch.randn(3, 24)
    for _ in range(2):
        with torch.no_grad(), prepared_weights(layer, torch.float32):
            assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)
        layer.weight.data += 1
        assert torch.allclose(layer(x), x @ layer.weight.T + layer.bias, atol=1e-5)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 8), lambda: nn.RMSNorm(8, 1e-5), lambda: nn.RMSNorm(8)])
def test_a_layer_with_kernels_takes_any_input_that_torchs_takes(make, grad, monkeypatch):
    monkeypatch.setattr("native.beats_blas", lambda: True)
    plain, layer = make(), make()
    layer.load_state_dict(plain.state_dict())
    attach_kernels(layer)
    with torch.set_grad_enabled(grad):
        for x in (torch.randn(0, 8), torch.randn(8), torch.randn(2, 8, 8), torch.randn(8, 3).T, torch.randn(500, 8)):
            assert torch.allclose(layer(x), plain(x), atol=1e-5) and layer(x).requires_grad == grad
        with pytest.raises((ValueError, RuntimeError)):
            layer(torch.randn(2, 9))
