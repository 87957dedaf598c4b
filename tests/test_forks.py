"""Edits as a researcher makes them, in a copy of the source, against transformers' model with the same edit."""

import sys

import pytest
import torch
import torch.nn.functional as F
from edits import LOADED, MASK, Adapter, after_loading, assert_naive, recipe
from forks import copy_source, forked, imported, one_step, watch_training
from quick_ranks import on_ranks
from safetensors.torch import load_file
from tiny import CPU, ROOT, flags, log, oracle, oracle_logp, relative_error, saved, weights, write_model
from torch import nn
from transformers import AttentionInterface

SDPA = "return sdpa(q, k, v, q_pos, k_pos, mask, scale=q.shape[3] ** -0.5)"


def each(model, suffix):
    return [module for name, module in model.named_modules() if name.endswith(suffix)]


def on_output(suffix, change):
    return lambda model: [m.register_forward_hook(lambda m, x, y: change(y)) for m in each(model, suffix)]


def on_scores(change):
    """Attention by its formula, with change(scores, query position - key position, layer) before the softmax."""

    def attention(module, q, k, v, *_, **__):
        k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
        back = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        scores = change(q @ k.mT / q.shape[3] ** 0.5, back, module.layer_idx).masked_fill(back < 0, -torch.inf)
        return (scores.softmax(3) @ v).transpose(1, 2), None

    def apply(model):
        AttentionInterface.register("edited", attention)
        model.config._attn_implementation = "edited"

    return apply


def gelu_and_cap(model):
    for mlp in each(model, "mlp"):
        mlp.act_fn = nn.GELU()
    on_output("lm_head", lambda y: 5 * (y / 5).tanh())(model)


def layer_norm(model):
    for norm in each(model, "norm"):
        norm.forward = lambda x, norm=norm: F.layer_norm(x, [32], norm.weight, None, 1e-5)


def slower_rope(model):
    model.model.rotary_emb.inv_freq /= 3


def rope_turned_back(model):
    model.model.rotary_emb.inv_freq *= -1


def freeze(model):
    model.lm_head.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)


EDITS = {
    "none": ([], lambda model: None),
    "gelu and soft cap": (recipe("Another activation, and a soft cap"), gelu_and_cap),
    "frozen layers": (recipe("Frozen layers"), freeze),
    "frozen in model.py": (
        [("model.py", "        self.rope_freqs: Tensor\n", "        self.norm.requires_grad_(False)\n")],
        lambda model: model.model.norm.requires_grad_(False),
    ),
    "layer norm": (
        [
            ("model.py", "attn_norm = nn.RMSNorm(c.width,", "attn_norm = nn.LayerNorm(c.width, bias=False, eps="),
            ("model.py", "mlp_norm = nn.RMSNorm(c.width,", "mlp_norm = nn.LayerNorm(c.width, bias=False, eps="),
            ("model.py", "nn.RMSNorm(config.width,", "nn.LayerNorm(config.width, bias=False, eps="),
        ],
        layer_norm,
    ),
    "sliding window": (
        [("model.py", MASK, "mask = (k_pos <= q_pos) & (k_pos > q_pos - 5 - layer)")],
        on_scores(lambda s, back, layer: s.masked_fill(back >= 5 + layer, -torch.inf)),
    ),
    "attention scale": ([("model.py", "** -0.5)", "** -0.5 / 3)")], on_scores(lambda s, *_: s / 3)),
    "a bias for each head": (
        [
            (
                "model.py",
                MASK,
                "mask = (torch.arange(4)[:, None, None] / 9 * (k_pos - q_pos)).where(k_pos <= q_pos, -1e9)",
            )
        ],
        on_scores(lambda s, back, _: s - torch.arange(4)[:, None, None] / 9 * back),
    ),
    "attention written out": (
        [
            ("model.py", SDPA, "k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)\n        " + SDPA),
            ("model.py", SDPA, "return (q @ k.mT / 8**0.5).tanh().masked_fill(k_pos > q_pos, -1e9).softmax(3) @ v"),
        ],
        on_scores(lambda s, *_: s.tanh()),
    ),
    "rope's angles": ([("model.py", "positions[:, None, None]", "positions[:, None, None] / 3")], slower_rope),
    "rope's turn": (
        [("model.py", "x * cos + x.roll", "x * cos - x.roll")],
        rope_turned_back,
    ),
    "banned tokens": (
        [("model.py", "        return logits\n", "        logits[:, :150] = -torch.inf\n        return logits\n")],
        on_output("lm_head", lambda y: y.masked_fill(torch.arange(272) < 150, -torch.inf)),
    ),
    "a patched forward": (
        after_loading("for b in decoder.blocks: b.down.forward = lambda x, f=b.down.forward: f(x).tanh()"),
        on_output("down_proj", torch.tanh),
    ),
    "a patched norm": (
        after_loading("for b in decoder.blocks: b.mlp_norm.forward = lambda x, f=b.mlp_norm.forward: f(x).tanh()"),
        on_output("post_attention_layernorm", torch.tanh),
    ),
    "a hook on the head": (
        after_loading("decoder.head.register_forward_hook(lambda m, x, y: y.sin())"),
        on_output("lm_head", torch.sin),
    ),
    "a hook on a gradient": (
        after_loading("decoder.blocks[0].out.weight.register_hook(lambda g: 2 * g)"),
        lambda model: model.model.layers[0].self_attn.o_proj.weight.register_hook(lambda g: 2 * g),
    ),
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("wide"), tie_word_embeddings=False)


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("tight", [False, True], ids=["defaults", "untied, cut and checkpointed"])
def test_an_edit_reaches_sampler_and_trainer(tiny, wide, tmp_path, capsys, monkeypatch, name, tight):
    monkeypatch.setattr("engine.kernels.beats_blas", lambda: tight)
    (edits, same_edit), source = EDITS[name], wide if tight else tiny
    changes = dict(micro_batch_tokens=1, activation_checkpointing=True) if tight else {}
    seen, theirs = one_step(tmp_path, source, edits, **changes), oracle(source)
    same_edit(theirs)
    assert_naive(seen, theirs)
    assert "sampler_gap" not in capsys.readouterr().out and log(tmp_path / "out")[0]["sampler_gap"] < 1e-5


def test_the_kernels_can_be_deleted(tiny, tmp_path, monkeypatch):
    fast = one_step(tmp_path / "fast", tiny, [])
    for file in copy_source(tmp_path / "plain").glob("engine/kernels.*"):
        file.unlink()
    monkeypatch.delitem(sys.modules, "engine.kernels")
    with imported(tmp_path / "plain") as train:
        plain = watch_training(train, tiny, flags(tiny, tmp_path / "out", max_steps=1, kernels=False))
    assert type(plain.model.head) is nn.Linear and type(fast.model.head) is not nn.Linear
    assert [answer.tokens for answer in plain.answers] == [answer.tokens for answer in fast.answers]
    assert all(relative_error(plain.gradient[name], g) < 1e-5 for name, g in fast.gradient.items())
    assert_naive(plain, oracle(tiny))


def test_a_new_objective_with_flags(tiny, tmp_path):
    def sapo(new, old, A):
        tau = 0.5 if A > 0 else 1.05
        return (4 / tau * torch.sigmoid(tau * ((new - old).exp() - 1)) * A).mean() / 16

    assert_naive(one_step(tmp_path, tiny, recipe("A new objective"), algo="sapo", tau_pos=0.5), oracle(tiny), sapo)


def test_equal_rewards_get_a_pass_if_they_have_an_advantage(tiny, tmp_path):
    edits = [("bicc.py", '"grpo": Objective()', '"grpo": Objective(advantage=lambda r, centred, std: r)')]
    seen = one_step(tmp_path, tiny, edits, reward=f"{ROOT}/tests/rewards.py:constant")
    assert [answer.advantage for answer in seen.answers] == pytest.approx([0.2] * 16)
    assert_naive(seen, oracle(tiny))


@pytest.mark.parametrize(
    "edit",
    [
        ("bicc.py", "return A * bounded.exp(), bounded != d", "return A * bounded.exp() - d.square(), bounded != d"),
        ("update.py", "return -answer.weights * terms[0]", "return -answer.weights * terms[0] - 0.1 * logp"),
    ],
)
def test_a_term_in_the_objective_that_needs_no_advantage_is_refused(tiny, tmp_path, edit):
    with pytest.raises(ValueError, match="move that term to update.penalties"):
        one_step(tmp_path, tiny, [edit])


def test_another_context(tiny, tmp_path):
    seen = one_step(tmp_path, tiny, recipe("Another context"))
    for group in seen.groups:
        for answer in group:
            opposite = [other.tokens for other in group if other.right != answer.right]
            assert answer.context_tokens == min(
                (sum(t < 200 or 220 <= t < 256 for t in a) for a in opposite), default=0
            )
    assert any(answer.context_tokens for answer in seen.answers)
    assert_naive(seen, oracle(tiny))


@pytest.mark.parametrize("reward, on", [("coin", True), ("coin", False), ("constant", True)])
def test_an_entropy_bonus(tiny, tmp_path, reward, on):
    edits = [*recipe("An entropy bonus"), ("engine/logprobs.py", '"cpu": 2**26', '"cpu": 2000')]
    seen = one_step(tmp_path, tiny, edits, reward=f"{ROOT}/tests/rewards.py:{reward}", bicc=on)
    assert_naive(seen, oracle(tiny), extra=lambda logits: 0.01 * (logits.softmax(1) * logits.log_softmax(1)).sum(1))


def test_another_optimizer_warms_up_every_group_and_resumes_on_two_ranks(tiny, tmp_path):
    seen = one_step(tmp_path, tiny, recipe("Another optimizer"), warmup_steps=4, lr=0.4)
    before, after = load_file(tiny / "model.safetensors"), load_file(tmp_path / "out/model/model.safetensors")
    for name, gradient in seen.gradient.items():
        assert relative_error(before[name] - after[name], gradient * (0.1 if gradient.dim() == 2 else 1)) < 1e-3
    settings = dict(max_steps=2, grad_clip=0, warmup_steps=4, lr=0.4)
    buffer = "self.register_buffer('one', torch.ones(1), False)\n        self.attn_norm ="  # DDP must leave it be
    more = [("model.py", "self.attn_norm =", buffer), ("model.py", "x + self.out(", "x + self.one * self.out(")]
    copy_source(tmp_path / "fork", recipe("Another optimizer") + more)
    settings |= dict(micro_batch_tokens=1, change_code=True)
    on_ranks(2, tmp_path / "fork/train.py", *flags(tiny, tmp_path / "out", **settings))
    one_step(tmp_path / "unbroken", tiny, recipe("Another optimizer"), **settings)
    assert (
        relative_error(*(saved(out, "momentum_buffer") for out in (tmp_path / "out", tmp_path / "unbroken/out"))) < 1e-4
    )


def adapters(between="None"):
    return after_loading(
        "from edits import Adapter",
        f"decoder.head = Adapter(decoder.head, {between})",
        f"for b in decoder.blocks: b.qkv, b.down = Adapter(b.qkv, {between}), Adapter(b.down, {between})",
    )


@pytest.mark.parametrize("family, tied", [("llama", True), ("qwen2", False), ("phi3", True)])
def test_adapters_train_measure_variance_and_are_merged_on_export(tmp_path, capsys, family, tied):
    source = write_model(tmp_path / "m", family, tie_word_embeddings=tied)
    seen = one_step(tmp_path, source, adapters(), variance_every=1, lr=0.01)
    assert log(tmp_path / "out")[0]["variance/rcc"] > 0 and "only this fork" not in capsys.readouterr().out
    exported = oracle_logp(oracle(tmp_path / "out/model"), [1, 2], [3, 4, 5])
    assert torch.allclose(exported, seen.model([[1, 2]], [[3, 4, 5]])[0], atol=1e-4)


def test_an_adapter_on_the_head_gets_the_naive_gradient(tiny, tmp_path):
    seen = one_step(
        tmp_path, tiny, after_loading("from edits import Adapter", "decoder.head = Adapter(decoder.head)"), lr=0
    )
    theirs = oracle(tiny)
    theirs.lm_head = theirs.head = Adapter(theirs.lm_head)
    theirs.head.load_state_dict(seen.model.head.state_dict())
    assert "head.a.weight" in seen.gradient
    assert_naive(seen, theirs)


def test_an_adapter_that_cannot_be_merged_is_exported_with_a_warning(tiny, tmp_path, capsys):
    seen = one_step(tmp_path, tiny, adapters("nn.Tanh()"))
    assert "only this fork's code can use" in capsys.readouterr().out
    assert torch.equal(load_file(tmp_path / "out/model/model.safetensors")["head.a.weight"], seen.model.head.a.weight)


def test_new_weights_in_model_py_start_from_their_init_and_load_again(tiny, tmp_path):
    gate = "self.gate = nn.Parameter(torch.full((1,), 0.5))\n        self.attn_norm ="
    edits = [("model.py", "self.attn_norm =", gate), ("model.py", "x + self.out(", "x + self.gate * self.out(")]
    seen, theirs = one_step(tmp_path, tiny, edits), oracle(tiny)
    on_output("o_proj", lambda y: y / 2)(theirs)
    assert all(seen.gradient.pop(f"blocks.{layer}.gate").abs() > 0 for layer in (0, 1))
    assert_naive(seen, theirs)
    with forked(tmp_path / "fork", edits):
        again = sys.modules["pretrained"].load_model(tmp_path / "out/model", CPU)
    assert again.blocks[1].gate == seen.model.blocks[1].gate != 0.5


@pytest.mark.parametrize("tight", [False, True])
def test_dropout_has_the_gradient_of_a_model_that_recomputes_nothing_and_resumes(tiny, tmp_path, tight):
    edits, changes = (
        adapters("nn.Dropout(0.5)"),
        dict(micro_batch_tokens=1, activation_checkpointing=True) if tight else {},
    )
    kept = [("engine/memory.py", "if torch.is_grad_enabled() else function", "if False else function")]
    ours, naive = (one_step(tmp_path / str(i), tiny, e, **changes) for i, e in enumerate((edits, edits + kept)))
    assert all(torch.allclose(g, naive.gradient[name], atol=1e-7, equal_nan=True) for name, g in ours.gradient.items())
    for folder in ("0", "unbroken"):
        one_step(tmp_path / folder, tiny, edits, max_steps=2, **changes)
    assert weights(tmp_path / "0/out") == weights(tmp_path / "unbroken/out")


@pytest.mark.parametrize(
    "changes",
    [{}, dict(bicc=False), dict(bicc_form="weight"), dict(reward=f"{ROOT}/tests/rewards.py:constant")],
    ids=str,
)
def test_tokens_banned_in_the_sampler_alone_are_not_drawn_and_the_gap_warns(tiny, tmp_path, capsys, changes):
    line = "    logp = (logits / "
    seen = one_step(tmp_path, tiny, [("rollout.py", line, "    logits[:, :50] = -torch.inf\n" + line)], **changes)
    assert min(min(answer.tokens) for answer in seen.answers) >= 50 and log(tmp_path / "out")[0]["entropy"] > 0
    assert "sampler_gap is over 0.001" in capsys.readouterr().out


def test_a_layer_frozen_on_resuming_keeps_its_training(tiny, tmp_path):
    models = [
        one_step(tmp_path, tiny, recipe("Frozen layers") * (n > 1), max_steps=n, change_code=True).model
        for n in (1, 2, 3)
    ]
    assert torch.equal(models[0].head.weight, models[2].head.weight)


def test_an_optimizer_that_counts_in_plain_numbers_resumes(tiny, tmp_path):
    edits = [
        ("train.py", "import configurator\n", "import configurator\nfrom transformers import Adafactor\n"),
        ("train.py", "torch.optim.AdamW, trained, lr=lr", "Adafactor, trained, lr=lr"),
        ("train.py", "fused=True", "relative_step=False"),
    ]
    for folder, steps in (("resumed", 1), ("resumed", 2), ("unbroken", 2)):
        one_step(tmp_path / folder, tiny, edits, max_steps=steps)
    assert weights(tmp_path / "resumed/out") == weights(tmp_path / "unbroken/out")


def test_resuming_under_edited_source_is_refused(tiny, tmp_path):
    one_step(tmp_path, tiny, [])
    with pytest.raises(SystemExit, match="bicc.py"):
        one_step(tmp_path, tiny, recipe("Another context"), max_steps=2)


@pytest.mark.parametrize(
    "edit, kind",
    [
        (("bicc.py", "d.clamp(math.log(1 - eps_lo)", "d.clamp(math.log(-eps_lo)"), ValueError),
        (("model.py", "        self.config = config\n", "        int('x')\n"), ValueError),
        (("train.py", LOADED, "    open('absent')\n"), FileNotFoundError),
    ],
)
def test_a_mistake_in_a_fork_keeps_its_traceback(tiny, tmp_path, edit, kind):
    with pytest.raises(kind) as error:
        one_step(tmp_path, tiny, [edit])
    assert error.traceback[-1].path.name == edit[0]
