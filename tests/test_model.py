import random

import pytest
import torch
from tiny import CPU, oracle, oracle_logp, relative_error, write_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from engine import kernels as native
from engine.kernels import attach_kernels
from engine.logprobs import MAX_LOGITS
from pretrained import load_model
from pretrained.decoder import hub_tensors
from rollout import Sampling, sample


def random_rows(rng):
    """Prefixes that are equal, nested, overlapping or unrelated, and answers down to one token."""
    draw = lambda low, high: [rng.randrange(272) for _ in range(rng.randint(low, high))]  # noqa: E731
    shared = draw(0, 3)
    pool = [shared + draw(1, 6) for _ in range(rng.randint(1, 3))]
    pool.append(pool[0] + draw(0, 2))
    count = rng.randint(1, 7)
    return [rng.choice(pool) for _ in range(count)], [draw(1, 8) for _ in range(count)]


@pytest.mark.parametrize("seed", range(12))
def test_shared_prefixes_give_the_logprobs_and_gradient_of_separate_passes(tmp_path, seed):
    family = ["llama", "qwen2", "qwen3", "phi3"][seed % 4]
    write_model(tmp_path, family, seed, tie_word_embeddings=seed % 3 == 0, head_dim=8)
    ours, theirs = load_model(tmp_path, CPU), oracle(tmp_path)
    theirs.get_input_embeddings().padding_idx = None
    ours.activation_checkpointing = seed >= 6
    prefixes, answers = random_rows(random.Random(seed))
    logp = ours(prefixes, answers, 0.7)
    scale = torch.randn_like(logp)
    (logp * scale).sum().backward()
    for i, (prefix, answer) in enumerate(zip(prefixes, answers, strict=True)):
        expected = oracle_logp(theirs, prefix, answer, 0.7)
        assert torch.allclose(logp[i, : len(answer)], expected, atol=1e-4) and not logp[i, len(answer) :].any()
        (expected * scale[i, : len(answer)]).sum().backward()
    for p in ours.parameters():
        p.data = p.grad
    for name, gradient in hub_tensors(ours, tmp_path):
        assert torch.allclose(gradient, theirs.get_parameter(name).grad, atol=1e-4, rtol=1e-3), name


def test_layers_see_each_shared_token_once_and_no_padding(tiny):
    model, seen = load_model(tiny, CPU), []
    model.blocks[0].qkv.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    a, b = [1, 2, 3, 4, 5], [1, 2, 3, 9]
    model([a, b, a, b], [[7] * 10, [7] * 2, [8], [7, 8, 8, 8, 8]])
    assert seen == [3 + 2 + 1 + (9 + 1 + 0 + 3)]


def test_bf16_compute_keeps_fp32_weights_and_gradients(tiny):
    gradients = []
    for dtype in (torch.float32, torch.bfloat16):
        model = load_model(tiny, CPU)
        model.compute_dtype = dtype
        model([[1, 2, 3]] * 2, [[4, 5, 6], [7, 8]]).sum().backward()
        assert {(p.dtype, p.grad.dtype) for p in model.parameters()} == {(torch.float32, torch.float32)}
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert 0 < relative_error(gradients[1], gradients[0]) < 0.05


@pytest.mark.parametrize("kernels", [True, False])
def test_the_backward_pass_repeats_no_matmul(tiny, monkeypatch, kernels):
    monkeypatch.setattr(native, "beats_blas", lambda: True)
    monkeypatch.setattr(native, "_matmul", lambda a, b, out: out.copy_(a @ b))  # so that the counter sees it
    model = load_model(tiny, CPU)
    if kernels:
        attach_kernels(model)
    with FlopCounterMode(display=False) as counter:
        model([[1]], [[2] * 50]).sum().backward()
    body = sum(p.numel() for p in model.blocks.parameters() if p.dim() == 2)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 50 * (6 * body + 6 * model.head.weight.numel())


def test_neither_pass_makes_or_keeps_tokens_by_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setitem(MAX_LOGITS, "cpu", 2**20)
    made, kept, tokens, vocab = [], [], 1000, 40000
    model = load_model(write_model(tmp_path, vocab_size=vocab, num_hidden_layers=1), CPU)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            made.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        model([[1]], [torch.randint(vocab, (tokens,)).tolist()]).sum().backward()
    assert max(made) < tokens * vocab / 30 and 0 < sum(s.numel() for s in kept if s[-1] == vocab and s[0] != 32) < 2**21


def test_decoding_with_weights_that_are_not_fp32_leaves_the_c_code_alone(tiny):
    model, answers = load_model(tiny, CPU).bfloat16(), []
    attach_kernels(model)
    for _ in range(2):
        answers += sample(model, [[1, 2, 3]], [(0,)], 1, Sampling(1, (), temperature=0))[0]
        model.float()
    half, whole = answers
    assert half.tokens == whole.tokens and torch.allclose(half.sampler_logp, whole.sampler_logp, atol=0.05)
