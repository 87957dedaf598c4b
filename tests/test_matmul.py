import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
