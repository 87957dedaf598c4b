import json
import shutil

import pytest
import torch
from edits import after_loading
from forks import forked
from peft import PeftModel
from safetensors.torch import load_file
from tiny import CPU, flags, log, oracle, oracle_logp, our_logits, relative_error, weights, write_model
from torch.nn.utils import parameters_to_vector
from torch.utils.flop_counter import FlopCounterMode

import eval as evaluation
import train
from engine import lora
from harness.origin import find_origin
from pretrained import load_model
from pretrained.decoder import lora_layout
from pretrained.loading import export_adapter
from rollout import Sampling, sample

IDS = list(range(30, 50))


def adapted(folder, fused=False, std=0.02, dtype="auto"):
    model = load_model(folder, CPU, trainable=False, dtype=dtype)
    torch.manual_seed(0)
    base = lora.add_adapters(model, lora_layout(model, fused), 3)
    for layer in lora.adapted_layers(model).values():
        torch.nn.init.normal_(layer.B, std=std)
    return model, base


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3"])
def test_the_gradient_equals_pefts(tmp_path, family):
    write_model(tmp_path / "m", family)
    model, base = adapted(tmp_path / "m", family == "phi3")
    model.activation_checkpointing = family == "qwen3"
    export_adapter(model, str(tmp_path / "m"), tmp_path / "adapter")
    theirs = PeftModel.from_pretrained(oracle(tmp_path / "m"), tmp_path / "adapter", is_trainable=True)
    answers = [[7, 8, 9], [7, 10, 11, 12]]
    model([IDS] * 2, answers).sum().backward()
    sum(oracle_logp(theirs, IDS, answer).sum() for answer in answers).backward()
    for p in (p for p in model.parameters() if p.requires_grad):
        p.data = p.grad
    export_adapter(model, "", tmp_path / "gradient")
    ours = load_file(tmp_path / "gradient/adapter_model.safetensors")
    expected = {name.replace(".default", ""): p.grad for name, p in theirs.named_parameters() if p.requires_grad}
    assert ours.keys() == expected.keys() and len(ours) == 2 * 2 * (4 if family == "phi3" else 7)
    assert max(relative_error(ours[name], expected[name]) for name in ours) < 1e-4
    assert torch.allclose(base([IDS], answers[:1])[0], oracle_logp(oracle(tmp_path / "m"), IDS, answers[0]), atol=1e-4)
    assert set(base.parameters()) < set(model.parameters())


def test_sampling_costs_nothing_more_a_token_and_leaves_the_base_as_it_was(tiny):
    (model, base), flops = adapted(tiny), []
    before = [p.clone() for p in model.parameters()]
    for which in (base, model):
        for length in (4, 9):
            with FlopCounterMode(display=False) as counter:
                [[answer]] = sample(which, [IDS], [(0,)], 1, Sampling(length, ()))
            flops.append(counter.get_total_flops())
    assert flops[3] - flops[2] == flops[1] - flops[0] > 0
    assert torch.allclose(answer.sampler_logp, model([IDS], [answer.tokens])[0], atol=1e-4)
    assert all(map(torch.equal, before, model.parameters()))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_update_below_the_last_place_still_reaches_the_sampler(tiny, dtype):
    model, _ = adapted(tiny, std=torch.finfo(getattr(torch, dtype)).eps / 400, dtype=dtype)
    kept = {"random": 0, "nearest": 0, "whole": 0}
    for layer in lora.adapted_layers(model).values():
        W, change = layer.base.weight, layer.matrix() - layer.base.weight
        with layer.merged_for_decoding():
            found = {"random": layer.base.weight, "whole": W + change}
        found["nearest"] = layer.matrix().to(W.dtype)
        kept = {name: kept[name] + ((found[name].float() - W) * change).sum() for name in kept}
    assert 0.9 < kept["random"] / kept["whole"] < 1.1 and kept["nearest"] / kept["whole"] < 0.5


def test_an_update_below_the_last_bit_survives_the_final_merge(tiny):
    model, _ = adapted(tiny, std=torch.finfo(torch.bfloat16).eps / 400, dtype="bfloat16")
    layers = lora.adapted_layers(model)
    before = torch.cat([layer.base.weight.flatten().float() for layer in layers.values()])
    change = torch.cat([layer.matrix().flatten() for layer in layers.values()]) - before
    lora.merge_adapters(model)
    after = torch.cat([model.get_submodule(name).weight.flatten().float() for name in layers])
    assert not lora.adapted_layers(model) and 0.9 < (after - before) @ change / change.square().sum() < 1.1


def test_an_adapter_adds_32_over_its_rank_times_its_product(tiny, tmp_path):
    model, _ = adapted(tiny)
    layer, x = model.blocks[0].down, torch.randn(5, 48)
    assert torch.allclose(layer(x) - layer.base(x), 32 / 3 * x @ layer.A.T @ layer.B.T, atol=1e-5)
    export_adapter(model, "owner/name@v1", tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert [config[key] for key in ("lora_alpha", "base_model_name_or_path", "revision")] == [32, "owner/name", "v1"]


@pytest.mark.parametrize("forced", [False, True], ids=["model.py", "transformers"])
def test_in_bfloat16_adapters_are_merged_into_the_sources_own_weights(tiny, tmp_path, forced):
    changes = dict(lora_rank=2, max_steps=1, dtype="bfloat16", transformers_layers=forced, max_new_tokens=4)
    train.main(flags(tiny, tmp_path, validation=2, eval_every=1, eval_limit=1, eval_at_start=False, **changes))
    evaluation.main([f"--model={tmp_path}/checkpoints/step-000001", f"--export={tmp_path}/again"])
    expected = PeftModel.from_pretrained(oracle(tiny), tmp_path / "adapter").merge_and_unload().state_dict()
    for folder in ("model", "best", "again"):
        found = oracle(tmp_path / folder).state_dict()
        assert all(torch.allclose(found[name], expected[name], atol=1e-6) for name in expected), folder


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora")
    train.main(flags(tiny, out, lora_rank=2, max_steps=3, save_every=1, kl_coef=0.1))
    return out


def test_a_run_resumes_bit_for_bit_from_what_trains_alone(tiny, trained, tmp_path):
    for steps in (1, 3):
        train.main(flags(tiny, tmp_path, lora_rank=2, max_steps=steps, save_every=1, kl_coef=0.1))
    assert weights(tmp_path) == weights(trained) and log(tmp_path) == log(trained)
    assert log(trained)[0]["kl"] < 1e-9 < log(trained)[2]["kl"]  # the reference stays the base
    names = load_file(trained / "checkpoints/step-000003/rank-0.safetensors")
    assert {name.split("/")[0][-2:] for name in names} == {".A", ".B"}
    with pytest.raises(SystemExit, match="--lora_rank was 2 and is now 0"):
        train.main(flags(tiny, tmp_path, max_steps=4, kl_coef=0.1))


def test_the_merged_model_the_adapter_and_the_checkpoint_are_one_model(tiny, trained, tmp_path):
    ids = torch.tensor([IDS])
    merged = oracle(trained / "model")(ids).logits[0]
    assert json.loads((trained / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(tiny)
    assert relative_error(PeftModel.from_pretrained(oracle(tiny), trained / "adapter")(ids).logits[0], merged) < 1e-5
    checkpoint = find_origin(f"{trained}/checkpoints/step-000003").load(CPU)
    assert relative_error(our_logits(checkpoint, IDS), merged) < 1e-5
    assert relative_error(oracle(tiny)(ids).logits[0], merged) > 1e-2
    train.main(flags(trained / "checkpoints/step-000002", tmp_path, max_steps=1))  # in full, from there
    assert len(load_file(tmp_path / "checkpoints/step-000001/rank-0.safetensors")) == 4 * 14


def test_a_small_merged_update_survives_loading_in_half_precision(tiny, tmp_path):
    train.main(flags(tiny, tmp_path, lora_rank=2, max_steps=1, dtype="bfloat16", lr=1e-5))
    start, whole, loaded = (
        parameters_to_vector(find_origin(str(folder)).load(CPU, 0, False, dtype).blocks.parameters()).float()
        for folder, dtype in ((tiny, "bfloat16"), (tmp_path / "model", "float32"), (tmp_path / "model", "bfloat16"))
    )
    assert 0.85 < (loaded - start) @ (whole - start) / (whole - start).square().sum() < 1.15


def test_adapters_on_a_checkpoint_save_no_base_and_name_no_wrong_one(tiny, tmp_path, capsys):
    train.main(flags(tiny, tmp_path / "full", save_every=1))
    train.main(flags(tmp_path / "full/checkpoints/step-000001", tmp_path / "out", lora_rank=2, max_steps=1))
    names = load_file(tmp_path / "out/checkpoints/step-000001/rank-0.safetensors")
    assert {name.split("/")[0][-2:] for name in names} == {".A", ".B"}
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["base_model_name_or_path"] is None
    assert "--export" in capsys.readouterr().out
    evaluation.main([f"--model={tmp_path}/full/checkpoints/step-000001", f"--export={tmp_path}/base"])
    theirs, ids = PeftModel.from_pretrained(oracle(tmp_path / "base"), tmp_path / "out/adapter"), torch.tensor([IDS])
    assert relative_error(theirs(ids).logits, oracle(tmp_path / "out/model")(ids).logits) < 1e-5


def test_adapters_are_not_put_on_a_base_that_has_changed(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    train.main(flags(base, tmp_path / "out", lora_rank=2, max_steps=1))
    write_model(base, seed=1, tie_word_embeddings=True)
    with pytest.raises(SystemExit, match="whose weights have changed"):
        evaluation.main([f"--model={tmp_path}/out/checkpoints/step-000001", f"--export={tmp_path}/new"])


def test_an_adapter_folder_is_named_and_a_foreign_one_is_kept(tiny, trained, tmp_path):
    with pytest.raises(SystemExit, match="peft adapter. Merge it first"):
        train.main(flags(trained / "adapter", tmp_path / "a"))
    shutil.copytree(trained / "adapter", tmp_path / "b/adapter")
    with pytest.raises(SystemExit, match="adapter_config.json is not from this run"):
        train.main(flags(tiny, tmp_path / "b", lora_rank=2))


def test_a_fork_that_also_trains_the_head_keeps_its_reference_and_fp32(tiny, tmp_path):
    edit = after_loading("decoder.head.requires_grad_()", "globals()['seen'] = decoder, reference")
    with forked(tmp_path / "fork", edit) as fork:
        fork.main(flags(tiny, tmp_path / "out", lora_rank=2, dtype="bfloat16"))
        decoder, reference = fork.seen
    start = load_model(tiny, CPU, trainable=False, dtype="bfloat16").head.weight
    assert torch.equal(reference.head.weight, start) and not torch.equal(decoder.head.weight, start.float())
    assert decoder.head.weight.dtype == torch.float32
