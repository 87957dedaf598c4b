"""The models that run on transformers' layers, against those layers used naively: one unpadded text at a time."""

import json
import os
import shutil
import weakref
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch
from families import TEXT, TOWERS, own_class, write_family
from peft import PeftModel
from safetensors.torch import load_file
from test_pretrained import PHI, edit_config
from tiny import CPU, END, SMOL, flags, log, oracle, oracle_logp, relative_error, run, saved, weights, write_model
from torch import nn

import eval as evaluation
import train
from engine import memory as recompute
from engine.passes import accumulate_gradient, log_probs
from engine.transformers_model import TransformersModel
from model import Decoder
from pretrained import find_model, load_model
from pretrained.decoder import hub_tensors
from pretrained.loading import describe_config, export_model, parameter_sizes, read_config
from rollout import Sampling, sample

PROMPTS = [[5, 6, 7, 8, 9, END, 11], [5], list(range(40, 53))]
KEYS = [(0,), (1,), (2,)]
SAMPLING = Sampling(8, {END, *range(200, 240)}, 0.7)
IDS = torch.tensor([list(range(30, 50))])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda family: write_family(tmp_path_factory.mktemp(family), family))


def texts_of(groups):
    return [(group.prompt, answer) for group in groups for answer in group.answers]


def backward(model, texts, budget=60):
    """Text i's log-probs count i + 1 times."""
    return accumulate_gradient(model, texts, lambda i, logp, extra: (i + 1) * logp.sum(), 0.7, budget, 1)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("family", [*TEXT, *TOWERS])
def test_the_samplers_logprobs_and_the_trainers_gradient_equal_a_naive_loops(source, family, monkeypatch):
    monkeypatch.setitem(recompute.MAX_LOGITS, "cpu", 12 * 272)
    ours, theirs = load_model(source(family), CPU), own_class(source(family))
    ours.activation_checkpointing = True
    groups = sample(ours, PROMPTS, KEYS, 2, SAMPLING)
    texts = texts_of(groups)
    assert len({len(answer) for _, answer in texts}) > 1  # so rows were dropped
    naive = [oracle_logp(theirs, prompt, answer, 0.7) for prompt, answer in texts]
    assert torch.allclose(torch.cat([logp for g in groups for logp in g.logp]), torch.cat(naive), atol=1e-4)

    backward(ours, texts)
    sum((i + 1) * logp.sum() for i, logp in enumerate(naive)).backward()
    floor = 1e-6 * gradient(ours).norm()  # some gradients are 0 but for rounding, such as a key's bias
    for name, p in theirs.named_parameters():
        found = ours.wrapped.get_parameter(name).grad
        if p.grad is None:
            assert found is None, name
        else:
            assert (found - p.grad).norm() <= 1e-4 * p.grad.norm() + floor, name


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_text", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("trainable", [True, False])
def test_half_precision_is_near_fp32(source, family, trainable):
    half = load_model(source(family), CPU, trainable=trainable, dtype="bfloat16")
    assert half.head.weight.dtype == (torch.float32 if trainable else torch.bfloat16)
    groups = sample(half, PROMPTS, KEYS, 1, SAMPLING)
    exact = torch.cat(log_probs(load_model(source(family), CPU), texts_of(groups), 0.7, 60))
    for found in ([logp for g in groups for logp in g.logp], log_probs(half, texts_of(groups), 0.7, 60)):
        assert 0 < (torch.cat(found) - exact).abs().mean() < 0.1


def test_forced_onto_these_layers_a_model_draws_and_learns_as_on_model_py(tiny, capsys):
    native, forced = (load_model(tiny, CPU, transformers_layers=x) for x in (False, True))
    assert isinstance(native, Decoder) and isinstance(forced, TransformersModel)
    stop_at = lambda answer: next((i + 1 for i, token in enumerate(answer) if token % 9 == 0), 0)  # noqa: E731
    for sampling in (replace(SAMPLING, cache_gb=2e-5, top_p=0.9), replace(SAMPLING, stop_at=stop_at)):
        expected, found = (sample(model, PROMPTS, KEYS, 4, sampling) for model in (native, forced))
        for a, b in zip(expected, found, strict=True):
            assert (a.answers, a.finished) == (b.answers, b.finished)
            assert torch.allclose(torch.cat(a.logp + a.entropy), torch.cat(b.logp + b.entropy), atol=1e-4)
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
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 7), (1, 13)]
    decoded = [rows for rows, tokens in shapes if tokens == 1]
    assert max(decoded) <= 4 and sum(decoded) == sum(len(answer) - 1 for _, answer in texts_of(groups))


def test_a_pass_keeps_one_chunk_of_logits_and_stays_within_its_budget(source, monkeypatch):
    monkeypatch.setitem(recompute.MAX_LOGITS, "cpu", 10 * 272)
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


TRAINED = [(family, rank) for family in ("gemma3_text", "qwen3_5", "qwen3_moe") for rank in (0, 2)]


def settings(source, out, family, rank, steps):
    sizes = dict(max_new_tokens=4, prompts_per_step=2, group_size=5, instruction="", micro_batch_tokens=150)
    return flags(source(family), out / f"{family}-{rank}", lora_rank=rank, max_steps=steps, weight_decay=0.1, **sizes)


@pytest.fixture(scope="module")
def runs(source, tmp_path_factory):
    """Each model's two steps: whole on two ranks, resumed on two ranks, and on one rank."""
    out = tmp_path_factory.mktemp("runs")
    plan = ("whole", 2), ("resumed", 1), ("resumed", 2)
    commands = [["train", *settings(source, out / name, *case, steps)] for case in TRAINED for name, steps in plan]
    run("tests/drive.py", ranks=2, env=os.environ | {"COMMANDS": json.dumps(commands)})
    for case in TRAINED:
        train.main(settings(source, out / "one", *case, 2))
    return out


@pytest.mark.parametrize("family, rank", TRAINED)
def test_two_ranks_train_as_one_does_and_resume_bit_for_bit(runs, family, rank):
    whole, resumed, one = (runs / name / f"{family}-{rank}" for name in ("whole", "resumed", "one"))
    assert weights(resumed) == weights(whole) and log(resumed) == log(whole)
    assert max(row["grad_norm"] for row in log(whole)) > 0 and max(row["sampler_gap"] for row in log(whole)) < 1e-4
    assert relative_error(saved(whole, "exp_avg"), saved(one, "exp_avg")) < 1e-3
    assert torch.equal(saved(whole, "step"), saved(one, "step"))


@pytest.mark.parametrize("family, rank", TRAINED)
def test_the_export_is_whole_and_is_the_trained_model(source, runs, tmp_path, family, rank):
    out = runs / "whole" / f"{family}-{rank}"
    before, after = (load_file(folder / "model.safetensors") for folder in (source(family), out / "model"))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed and not any("visual" in name for name in changed)
    assert rank or all(name in changed or "visual" in name for name in before)
    assert describe_config(out / "model") == describe_config(source(family))

    exported = own_class(out / "model")
    if rank:
        trained = PeftModel.from_pretrained(own_class(source(family)), out / "adapter")
    else:
        trained, shards = own_class(source(family)), (out / "checkpoints/step-000002").glob("*.safetensors")
        for key, tensor in (item for shard in shards for item in load_file(shard).items()):
            if key.endswith("/weight"):
                trained.get_parameter(key.removeprefix("wrapped.").removesuffix("/weight")).data = tensor
    assert relative_error(exported(IDS).logits, trained(IDS).logits) < 1e-5
    assert relative_error(exported(IDS).logits, own_class(source(family))(IDS).logits) > 1e-4

    evaluation.main([f"--model={out}/checkpoints/step-000002", f"--export={tmp_path}/again"])
    assert relative_error(own_class(tmp_path / "again")(IDS).logits, exported(IDS).logits) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "mamba"])
def test_peft_loads_the_adapters_of_unusual_layers(source, tmp_path, family):
    train.main(settings(source, tmp_path, family, 2, 1))
    out = tmp_path / f"{family}-2"
    adapted = PeftModel.from_pretrained(own_class(source(family)), out / "adapter")(IDS).logits
    assert relative_error(adapted, own_class(out / "model")(IDS).logits) < 1e-5
    assert relative_error(adapted, own_class(source(family))(IDS).logits) > 1e-4


def test_a_whole_run_with_the_flag_equals_model_pys_and_evaluates(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny, tmp_path / "source")
    changes = dict(kl_coef=0.1, minibatches=2, max_steps=1, max_new_tokens=6, validation=3, eval_every=1, eval_limit=2)
    for forced in (False, True):
        train.main(flags(folder, tmp_path / str(forced), transformers_layers=forced, **changes))
        assert capsys.readouterr().out.count("transformers' layers run this model") == forced
    for native, forced in zip(log(tmp_path / "False"), log(tmp_path / "True"), strict=True):
        assert forced == pytest.approx(native, rel=1e-2, abs=1e-4)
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


@pytest.mark.parametrize(
    "fields",
    [
        dict(output_router_logits=True),
        dict(attn_implementation="flash_attention_2"),
        dict(return_dict=False),
        dict(output_attentions=True),
    ],
    ids=str,
)
def test_options_of_the_program_that_saved_a_config_are_ignored(source, tmp_path, fields):
    folder = shutil.copytree(source("qwen3_moe"), tmp_path / "m")
    edit_config(folder, **fields)
    train.main(flags(folder, tmp_path / "out", max_steps=1, max_new_tokens=3, prompts_per_step=1))
    assert log(tmp_path / "out")[0]["sampler_gap"] < 1e-4


def test_sizes_are_counted_without_weights(source):
    theirs, config = own_class(source("qwen3_5")), read_config(source("qwen3_5"))
    whole, tower = (sum(p.numel() for p in part.parameters()) for part in (theirs, theirs.model.visual))
    trained, frozen = parameter_sizes(config)
    assert (sum(trained), frozen) == (whole - tower, tower) and parameter_sizes(config, 2)[1] == whole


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
        (dict(model_type="t5"), "'t5' is an encoder-decoder"),
        (dict(model_type="bart"), "'bart' is an encoder-decoder"),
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
    with patch("pretrained.snapshot_download", return_value=tmp_path) as download:  # noqa: SIM117
        with pytest.raises(ValueError, match=named):
            find_model("owner/name")
    assert download.call_count == 1 and "safetensors" not in str(download.call_args)


@pytest.mark.parametrize(
    "fields, named",
    [
        (dict(intermediate_size=64), "does not fit config.json"),
        (dict(num_hidden_layers=3), "lack model.layers.2"),
        (dict(max_position_embeddings=50), "max_position_embeddings"),
        ({}, "damaged"),
    ],
)
def test_weights_that_do_not_fit_are_named(source, tmp_path, fields, named):
    folder = shutil.copytree(source("mistral"), tmp_path / "m")
    edit_config(folder, **fields)
    if not fields:
        (folder / "model.safetensors").write_bytes(b"short")
    with pytest.raises(ValueError, match=named):
        load_model(folder, CPU, 100)
