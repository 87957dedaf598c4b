"""The models that run on transformers' layers, against those layers used naively: one unpadded text at a time."""

import json
import pickle
import re
import shutil
import sys
import weakref
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
from families import NATIVE, PHI, TEXT, TOWERS, edit_config, own_class, write_family
from peft import PeftModel
from quick_ranks import on_ranks
from safetensors.torch import load_file, save_file
from tiny import CPU, END, ROOT, SMOL, flags, log, oracle, oracle_logp, relative_error, saved, weights, write_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import eval as evaluation
import train
from engine import transformers_model
from engine.logprobs import MAX_LOGITS
from engine.passes import accumulate_gradient, log_probs
from engine.transformers_model import CachedBatch, TransformersModel
from harness.origin import find_origin
from model import Decoder
from pretrained import find_model, load_model
from pretrained.decoder import hub_tensors
from pretrained.loading import describe_config, export_model, parameter_sizes, read_config
from rollout import Sampling, sample

PROMPTS = [[5, 6, 7, 8, 9, END, 11], [5], list(range(40, 53))]
KEYS = [(0,), (1,), (2,)]
SAMPLING = Sampling(8, {END, *range(200, 240)}, 0.7)
IDS = torch.tensor([list(range(30, 50))])
LISTED = [*NATIVE, *TOWERS, *(family for family in TEXT if not family.endswith("_text"))]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


def texts_of(groups):
    return [(answer.prompt, answer.tokens) for group in groups for answer in group]


def samplers(groups, field="sampler_logp"):
    return torch.cat([getattr(answer, field) for group in groups for answer in group])


class Operations(TorchDispatchMode):
    """The tensors that went into each operation whose name has this part."""

    def __init__(self, part):
        super().__init__()
        self.part, self.inputs = part, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.part in op.__name__:
            self.inputs.append([x for x in args if isinstance(x, torch.Tensor)])
        return op(*args, **kwargs or {})


def backward(model, texts, budget=60):
    """Text i's log-probs count i + 1 times."""
    return accumulate_gradient(model, texts, lambda i, logp, extra: (i + 1) * logp.sum(), 0.7, budget, 1)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("family", [*TEXT, *TOWERS])
def test_the_samplers_logprobs_and_the_trainers_gradient_equal_a_naive_loops(source, family, monkeypatch):
    monkeypatch.setitem(MAX_LOGITS, "cpu", 12 * 272)
    ours, theirs = load_model(source(family), CPU), own_class(source(family))
    ours.activation_checkpointing = True
    groups = sample(ours, PROMPTS, KEYS, 2, SAMPLING)
    texts = texts_of(groups)
    assert len({len(answer) for _, answer in texts}) > 1  # so rows were dropped
    naive = [oracle_logp(theirs, prompt, answer, 0.7) for prompt, answer in texts]
    assert torch.allclose(samplers(groups), torch.cat(naive), atol=1e-4)

    backward(ours, texts)
    sum((i + 1) * logp.sum() for i, logp in enumerate(naive)).backward()
    floor = 1e-6 * gradient(ours).norm()  # some gradients are 0 but for rounding, such as a key's bias
    for name, p in theirs.named_parameters():
        found = ours.wrapped.get_parameter(name).grad
        if p.grad is None:
            assert found is None, name
        else:
            assert (found - p.grad).norm() <= 1e-4 * p.grad.norm() + floor, name


@pytest.mark.parametrize("family", LISTED)
def test_in_bfloat16_the_policy_equals_its_reference_exactly_and_is_near_fp32(source, tmp_path, family):
    folder = shutil.copytree(source(family), tmp_path / "m")
    edit_config(folder, dtype="bfloat16")  # as published, and then transformers would round vectors and buffers too
    policy, reference = (load_model(folder, CPU, trainable=x, dtype="bfloat16") for x in (True, False))
    assert {p.dtype for p in reference.parameters() if p.dim() > 1} == {torch.bfloat16}
    groups = sample(policy, PROMPTS, KEYS, 1, SAMPLING)
    texts = texts_of(groups)
    ours, frozen = (torch.cat(log_probs(model, texts, 0.7, 60)) for model in (policy, reference))
    assert torch.equal(ours, frozen)

    exact = torch.cat(log_probs(load_model(folder, CPU), texts, 0.7, 60))
    assert 0 < (ours - exact).abs().mean() < 0.1 and (samplers(groups) - exact).abs().mean() < 0.1
    policy.activation_checkpointing = True
    for model in (policy, reference.requires_grad_()):  # the latter is transformers' own bfloat16, with no casts
        backward(model, texts, budget=999)
    assert {p.dtype for p in policy.parameters()} == {torch.float32}
    assert relative_error(gradient(policy), gradient(reference)) < 0.01


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_stacked_experts_compute_in_the_dtype(source, dtype):
    model = load_model(source("qwen3_moe"), CPU, dtype=dtype)
    with Operations("grouped_mm") as seen:
        backward(model, texts_of(sample(model, PROMPTS[:1], KEYS[:1], 1, SAMPLING)))
    assert {x.dtype for inputs in seen.inputs for x in inputs[:2]} == {getattr(torch, dtype)}


def test_a_trainable_model_samples_with_the_bits_of_a_frozen_one(tiny):
    models = [load_model(tiny, CPU, trainable=x, transformers_layers=True) for x in (True, False)]
    assert torch.equal(*(samplers(sample(model, PROMPTS, KEYS, 2, SAMPLING)) for model in models))


def test_a_frozen_model_is_never_held_in_fp32_while_it_loads(source):
    from pretrained.other_families import _from_pretrained

    wrapped, _ = _from_pretrained(source("gemma3"), read_config(source("gemma3")), torch.bfloat16)
    assert {(p.dim() > 1, p.dtype) for p in wrapped.parameters()} == {(True, torch.bfloat16), (False, torch.float32)}


@pytest.mark.parametrize("family", ["granite", "gemma4"])
def test_each_token_goes_through_the_body_once(source, family, monkeypatch):
    monkeypatch.setitem(MAX_LOGITS, "cpu", 5 * 272)
    model, tokens = load_model(source(family), CPU), []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[:2].numel()))
    backward(model, [([1, 2], list(range(25)))] * 2)
    assert tokens == [2 * 26]


def test_logits_that_need_more_than_the_heads_input_are_refused_by_name(source, monkeypatch):
    model_class = read_config(source("mistral")).model_class
    plain = model_class.forward

    def forward(self, input_ids, past_key_values=None, **inputs):
        output = plain(self, input_ids=input_ids, **inputs)
        output.logits += input_ids[:, -1:, None]
        return output

    monkeypatch.setattr(model_class, "forward", forward)
    with pytest.raises(ValueError, match="the logits of MistralForCausalLM"):
        load_model(source("mistral"), CPU)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_gpu_without_flash_attention_gets_no_grouped_queries(source, monkeypatch, checkpointing):
    """With them, torch would run the kernel that keeps a T × T matrix for each head."""
    model, texts = load_model(source("granite"), CPU), [([1, 2], [3, 4, 5])]
    model.activation_checkpointing = checkpointing
    found = []
    for on_gpu in (False, True):
        is_cuda = property(lambda _: on_gpu and sys._getframe(1).f_globals is vars(transformers_model))  # noqa: B023
        monkeypatch.setattr(torch.Tensor, "is_cuda", is_cuda)
        model.zero_grad()
        with Operations("attention_for_cpu.") as seen:
            backward(model, texts)
            sample(model, PROMPTS[:1], KEYS[:1], 1, Sampling(1, ()))
        assert {k.shape[1] for q, k, v in seen.inputs if q.shape[2] > 1} == {4 if on_gpu else 2}
        found.append(gradient(model))
    assert relative_error(*found) < 1e-5


def test_forced_onto_these_layers_a_model_draws_and_learns_as_on_model_py(tiny, capsys):
    native, forced = (load_model(tiny, CPU, transformers_layers=x) for x in (False, True))
    assert isinstance(native, Decoder) and isinstance(forced, TransformersModel)
    stop_at = lambda answer: next((i + 1 for i, token in enumerate(answer) if token % 9 == 0), 0)  # noqa: E731
    for sampling in (replace(SAMPLING, cache_gb=2e-5, top_p=0.9), replace(SAMPLING, stop_at=stop_at)):
        expected, found = (sample(model, PROMPTS, KEYS, 4, sampling) for model in (native, forced))
        assert texts_of(expected) == texts_of(found)
        assert [a.truncated for a in sum(expected, [])] == [a.truncated for a in sum(found, [])]
        for field in ("sampler_logp", "entropy"):
            assert torch.allclose(samplers(expected, field), samplers(found, field), atol=1e-4)
    for model in (native, forced):
        backward(model, texts_of(found))
    for name, expected in hub_tensors(native, tiny, {name: p.grad for name, p in native.named_parameters()}):
        assert relative_error(forced.wrapped.get_parameter(name).grad, expected) < 1e-4, name


@pytest.mark.real_model
def test_real_weights_give_model_pys_gradient():
    texts = [([1, 4093, 198, 1780, 314, 2, 198], [504, 2988, 314, 2]), ([1, 520], [9531, 198, 35])]
    native, forced = (load_model(find_model(SMOL), CPU, transformers_layers=x) for x in (False, True))
    assert backward(forced, texts) == pytest.approx(backward(native, texts), rel=1e-5)
    for name, expected in hub_tensors(native, find_model(SMOL), {n: p.grad for n, p in native.named_parameters()}):
        assert relative_error(forced.wrapped.get_parameter(name).grad, expected) < 1e-3, name


def test_prompts_are_prefilled_once_in_batches_that_fit_and_finished_rows_are_dropped(source):
    model, shapes = load_model(source("mistral"), CPU), []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    row_bytes = 2 * 2 * 2 * 8 * 4 * (13 + 8)
    groups = sample(model, PROMPTS[::2], KEYS[::2], 4, replace(SAMPLING, cache_gb=4.5e-9 * row_bytes))
    del shapes[:2]  # these measure the cache
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 7), (1, 13)]
    decoded = [rows for rows, tokens in shapes if tokens == 1]
    assert max(decoded) <= 4 and sum(decoded) == sum(len(answer) - 1 for _, answer in texts_of(groups))


@pytest.mark.parametrize("family, state", [("qwen3_5_text", "linear_key_head_dim"), ("mamba", "state_size")])
def test_cache_gb_bounds_a_recurrent_state_too(tmp_path, monkeypatch, family, state):
    model = load_model(write_family(tmp_path, family, **{state: 128}), CPU)
    sizes, decode = [], CachedBatch.decode

    def watched(batch, *arguments):
        decode(batch, *arguments)
        sizes.append(len(pickle.dumps(batch.cache)))

    monkeypatch.setattr(CachedBatch, "decode", watched)
    sample(model, PROMPTS[:1], KEYS[:1], 30, Sampling(3, (), cache_gb=5e-4))
    assert 0.8 * 5e5 < max(sizes) < 5e5 + 1e4  # a pickle has a few KB of its own


def test_a_pass_keeps_one_chunk_of_logits_and_stays_within_its_budget(source, monkeypatch):
    monkeypatch.setitem(MAX_LOGITS, "cpu", 10 * 272)
    model, kept, shapes = load_model(source("granite"), CPU), [], []

    def pack(x):
        kept.append(weakref.ref(x))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        scores = model([[1, 2]] * 4, [list(range(25))] * 4)
    logits = [x() for x in kept if x() is not None and x().shape[-1:] == (272,) and len(x()) != 32]
    assert scores.shape == (4, 25) and 0 < max(x.numel() for x in logits) <= 10 * 272 and len(logits) <= 2

    model.blocks[0].register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2].numel()))
    backward(model, [([1] * 20, [2] * n) for n in range(1, 9)], budget=60)
    assert 50 < max(shapes) <= 60


def test_activation_checkpointing_runs_each_block_again(source):
    model, calls = load_model(source("lfm2"), CPU), []
    model.blocks[0].operator_norm.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
    for checkpointing in (False, True, False):
        model.activation_checkpointing = checkpointing
        backward(model, [([1, 2], [3, 4])])
    assert calls.count(3) == 1 + 2 + 1


def test_a_weight_that_no_token_reaches_gets_zeros(source):
    model = load_model(source("qwen3_moe"), CPU)
    model.blocks[0].idle_expert = nn.Linear(2, 2)
    backward(model, [([1], [2])])
    assert torch.equal(model.blocks[0].idle_expert.weight.grad, torch.zeros(2, 2))


def sized(source, out, family, steps, rank=0):
    sizes = dict(max_new_tokens=3, prompts_per_step=2, group_size=4, instruction="", micro_batch_tokens=150)
    return flags(source(family), out, lora_rank=rank, max_steps=steps, weight_decay=0.1, **sizes)


def test_the_manual_lists_the_families_that_are_tested():
    listed = re.search(
        r"tiny random model of each of these.*?\n\n(.*?)\n\n", (ROOT / "docs/models.md").read_text(), re.S
    )
    assert sorted(re.findall(r"`(\w+)`", listed[1])) == sorted(LISTED)


@pytest.mark.parametrize("family", LISTED)
def test_each_listed_family_dry_runs_trains_resumes_exports_and_evaluates(source, tmp_path, capsys, family):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train.main([*sized(source, whole, family, 2), "--dry_run"])
    assert "All checks passed" in capsys.readouterr().out
    for out, steps in ((whole, 2), (resumed, 1), (resumed, 2)):
        train.main(sized(source, out, family, steps))
    assert weights(resumed) == weights(whole) and log(resumed) == log(whole)
    assert max(row["grad_norm"] for row in log(whole)) > 0 and max(row["sampler_gap"] for row in log(whole)) < 1e-4

    before, after = (load_file(folder / "model.safetensors") for folder in (source(family), whole / "model"))
    frozen = {name for name in before if re.search("visual|vision|multi_modal", name)}
    unchanged = {name for name in before if torch.equal(before[name], after[name]) and "layer_scalar" not in name}
    assert before.keys() == after.keys() and unchanged == frozen
    assert describe_config(whole / "model") == describe_config(source(family))
    trained = find_origin(f"{whole}/checkpoints/step-000002").load(CPU)(PROMPTS[2:], PROMPTS[:1])[0]
    assert torch.allclose(oracle_logp(own_class(whole / "model"), *PROMPTS[::-2]), trained, atol=1e-4)

    scores = tmp_path / "scores"
    evaluation.main(
        [f"--model={whole}/model", "--limit=2", "--samples=1", "--max_new_tokens=2", f"--out={scores}.json"]
    )
    assert "pass@1" in capsys.readouterr().out and "pass@1" in scores.with_suffix(".json").read_text()


def test_two_ranks_train_as_one_does_and_resume_bit_for_bit(source, tmp_path):
    """Some of these experts get no token."""
    plan = [("whole", 2), ("resumed", 1), ("resumed", 2)]
    commands = [["train", *sized(source, tmp_path / name, "qwen3_moe", steps)] for name, steps in plan]
    commands.append(["train", *sized(source, tmp_path / "lora", "qwen3_5", 1, rank=2)])  # beside a frozen tower
    on_ranks(2, "tests/drive.py", COMMANDS=json.dumps(commands))
    assert weights(tmp_path / "resumed") == weights(tmp_path / "whole")
    assert log(tmp_path / "resumed") == log(tmp_path / "whole")
    for name, *case in [("whole", "qwen3_moe", 2), ("lora", "qwen3_5", 1, 2)]:
        two, one = tmp_path / name, tmp_path / f"{name} on one"
        train.main(sized(source, one, *case))
        assert relative_error(saved(two, "exp_avg"), saved(one, "exp_avg")) < 1e-3
        assert torch.equal(saved(two, "step"), saved(one, "step"))


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "qwen3_moe", "gpt2", "mamba"])
def test_peft_makes_the_export_of_the_source_and_the_adapter(source, tmp_path, family):
    train.main(sized(source, tmp_path, family, 1, rank=2))
    evaluation.main([f"--model={tmp_path}/checkpoints/step-000001", f"--export={tmp_path}/again"])
    adapted = PeftModel.from_pretrained(own_class(source(family)), tmp_path / "adapter")(IDS).logits
    assert all(relative_error(own_class(tmp_path / name)(IDS).logits, adapted) < 1e-5 for name in ("model", "again"))
    assert relative_error(adapted, own_class(source(family))(IDS).logits) > 1e-4


@pytest.mark.parametrize(
    "family, extra",
    [
        ("gemma4", "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("qwen3_5", "mtp.layers.0.mlp.down_proj.weight"),
        ("mistral", "value_head.weight"),
    ],
)
def test_an_export_keeps_the_tensors_that_transformers_does_not_load(source, tmp_path, family, extra):
    folder = shutil.copytree(source(family), tmp_path / "m")
    stored = load_file(source(family) / "model.safetensors") | {extra: torch.randn(4, 4).bfloat16()}
    save_file(stored, folder / "model.safetensors")
    export_model(load_model(folder, CPU), folder, tmp_path / "out")
    exported = load_file(tmp_path / "out/model.safetensors")
    assert exported.keys() == stored.keys() and all(torch.equal(exported[k], stored[k].float()) for k in stored)


def test_an_export_holds_no_untrained_twin_of_a_weight(source, tmp_path):
    """GPT-2 is published without its prefix, and a source may store its tied head."""
    folder = shutil.copytree(source("gpt2"), tmp_path / "m")
    usual = load_file(source("gpt2") / "model.safetensors")
    stored = {name.removeprefix("transformer."): tensor for name, tensor in usual.items()}
    save_file(stored | {"lm_head.weight": stored["wte.weight"].clone()}, folder / "model.safetensors")
    export_model(load_model(folder, CPU), folder, tmp_path / "out")
    assert len(load_file(tmp_path / "out/model.safetensors")) == len(usual)


def test_a_whole_run_with_the_flag_equals_model_pys_and_evaluates(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny, tmp_path / "source")
    changes = dict(kl_coef=0.1, minibatches=2, max_steps=1, max_new_tokens=6, validation=3, eval_every=1, eval_limit=2)
    for forced in (False, True):
        train.main(flags(folder, tmp_path / str(forced), transformers_layers=forced, **changes))
        assert capsys.readouterr().out.count("transformers' layers run this model") == forced
    for native, forced in zip(log(tmp_path / "False"), log(tmp_path / "True"), strict=True):
        assert forced.keys() == native.keys()
        for name, value in native.items():
            assert forced[name] == (value if isinstance(value, str) else pytest.approx(value, rel=1e-2, abs=1e-4))
    assert relative_error(*(oracle(tmp_path / f"{x}/best")(IDS).logits for x in (False, True))) < 1e-3
    with pytest.raises(SystemExit, match="--transformers_layers"):
        train.main(flags(folder, tmp_path / "True", **changes | dict(max_steps=2)))


def test_a_checkpoint_of_model_py_cannot_outgrow_its_sliding_window(tmp_path):
    folder = write_model(tmp_path / "m", model_type="phi3", sliding_window=100)
    train.main(flags(folder, tmp_path / "out", max_steps=1, instruction=""))
    with pytest.raises(SystemExit, match="sliding window.*eval.py --export"):
        evaluation.main([f"--model={tmp_path}/out/checkpoints/step-000001", "--limit=1", "--max_new_tokens=100"])


def test_a_bfloat16_source_is_exported_in_fp32_with_its_towers_files(tmp_path):
    folder = write_family(tmp_path / "source", "gemma3", torch.bfloat16)
    (folder / "preprocessor_config.json").write_text("{}")
    export_model(load_model(folder, CPU), folder, tmp_path / "out")
    assert "bfloat16" not in (tmp_path / "out/config.json").read_text()
    assert (tmp_path / "out/preprocessor_config.json").exists()
    before, after = (load_file(x / "model.safetensors") for x in (folder, tmp_path / "out"))
    assert before.keys() == after.keys() and all(torch.equal(after[name], before[name].float()) for name in before)


@pytest.mark.parametrize("fields", [dict(attn_implementation="flash_attention_2"), dict(output_attentions=True)])
def test_options_of_the_program_that_saved_a_config_are_ignored(source, tmp_path, fields):
    folder = shutil.copytree(source("qwen3_moe"), tmp_path / "m")
    edit_config(folder, output_router_logits=True, return_dict=False, **fields)
    train.main(flags(folder, tmp_path / "out", max_steps=1, max_new_tokens=3, prompts_per_step=1))
    assert log(tmp_path / "out")[0]["sampler_gap"] < 1e-4


def test_sizes_are_counted_without_weights(source):
    theirs, config = own_class(source("qwen3_5")), read_config(source("qwen3_5"))
    whole, tower = (sum(p.numel() for p in part.parameters()) for part in (theirs, theirs.model.visual))
    trained, frozen = parameter_sizes(config)
    assert (sum(trained), frozen) == (whole - tower, tower) and parameter_sizes(config, 2)[1] == whole


def test_configs_compare_by_all_that_they_hold(source, tmp_path):
    folder = shutil.copytree(source("gemma4_text"), tmp_path / "m")
    before = read_config(folder)
    assert read_config(folder) == before
    edit_config(folder, intermediate_size=64)
    assert read_config(folder) != before


@pytest.mark.parametrize("length", [64, 100])
def test_longrope_keeps_one_table_here_too(tmp_path, length):
    native, forced = (
        load_model(write_model(tmp_path, **PHI), CPU, length, transformers_layers=x) for x in (False, True)
    )
    assert native.config.window == forced.config.window
    assert torch.allclose(native(PROMPTS, PROMPTS), forced(PROMPTS, PROMPTS), atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        dict(hidden_act="gelu"),
        dict(attention_dropout=0.1),
        dict(rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=2048)),
        dict(model_type="qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1),
        dict(model_type="phi3", sliding_window=4),
    ],
    ids=str,
)
def test_a_feature_that_model_py_lacks_is_never_ignored(tmp_path, capsys, fields):
    model = load_model(write_model(tmp_path, **fields), CPU, 20)
    assert "model.py does not implement" in capsys.readouterr().out
    assert torch.allclose(model(PROMPTS[2:], PROMPTS[:1])[0], oracle_logp(oracle(tmp_path), *PROMPTS[::-2]), atol=1e-4)


@pytest.mark.parametrize(
    "config, named",
    [
        (dict(model_type="t5"), "'t5' is not a causal, decoder-only"),
        (dict(model_type="bart"), "'bart' is not a causal, decoder-only"),
        (dict(model_type="bert"), "'bert' is not a causal"),
        (dict(model_type="rwkv"), "'rwkv' has no cache"),
        (dict(model_type="paligemma"), "'paligemma' is not a causal"),
        (dict(model_type="vit"), "'vit' is not a causal"),
        (dict(model_type="mistral", architectures=["MistralModel"]), "'MistralModel' is not a causal"),
        (dict(model_type="gpt_oss", quantization_config=dict(quant_method="mxfp4")), "quantised"),
        (dict(model_type="gemma3", text_config=dict(quantization_config=dict(bits=4))), "quantised"),
        (dict(model_type="mine", auto_map=dict(AutoConfig="mine.Config")), "'mine' needs remote code"),
        (dict(model_type="llama", architectures=["MyForCausalLM"], auto_map={}), "'MyForCausalLM' needs remote code"),
        (dict(model_type="mine"), "'mine' is unknown to transformers"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_the_weights_download(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with patch("pretrained.hub.snapshot_download", return_value=tmp_path) as download:  # noqa: SIM117
        with pytest.raises(ValueError, match=named):
            find_model("owner/name")
    assert download.call_count == 1 and "safetensors" not in str(download.call_args)


@pytest.mark.parametrize(
    "fields, named",
    [
        (dict(intermediate_size=64), "does not fit config.json"),
        (dict(num_hidden_layers=3), "lack model.layers.2"),
        (dict(max_position_embeddings=50), "max_position_embeddings"),
        ({}, "model.safetensors is damaged"),
    ],
)
def test_weights_that_do_not_fit_are_named(source, tmp_path, fields, named):
    folder = shutil.copytree(source("mistral"), tmp_path / "m")
    edit_config(folder, **fields)
    if not fields:
        (folder / "model.safetensors").write_bytes(b"short")
    with pytest.raises(ValueError, match=named):
        load_model(folder, CPU, 100)
