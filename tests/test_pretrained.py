import json
import shutil

import pytest
import torch
from families import PHI, edit_config
from mock_hub import hub  # noqa: F401
from safetensors.torch import load_file, save_file
from tiny import BOS, CPU, END, SIZES, SMOL, oracle, our_logits, write_model
from transformers import AutoModelForCausalLM

from engine.chat import Chat, Problem
from pretrained import find_model, load_model
from pretrained.hub import snapshot_commit
from pretrained.loading import export_model, read_config

LLAMA3 = dict(rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
FAMILIES = {
    "smollm2": dict(rope_theta=100000, tie_word_embeddings=True),
    "llama3": dict(rope_theta=500.0, head_dim=16, rope_scaling=LLAMA3 | dict(original_max_position_embeddings=64)),
    "llama-biases": dict(attention_bias=True, mlp_bias=True, rope_scaling=dict(rope_type="linear", factor=2.0)),
    "qwen2": dict(model_type="qwen2", rope_theta=1e6, sliding_window=8, use_sliding_window=False),
    "qwen3": dict(model_type="qwen3", head_dim=16, rope_theta=5e6, tie_word_embeddings=True),
    "qwen3-biases": dict(model_type="qwen3", head_dim=16, attention_bias=True),
    "phi3": dict(model_type="phi3", num_key_value_heads=4, sliding_window=2047),
    "phi4-mini": PHI,
}


def ids(count):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(count)).tolist()


@torch.no_grad()
def gap(folder, tokens, theirs=None):
    ours = our_logits(load_model(folder, CPU, len(tokens)), tokens)
    return (ours - (theirs or oracle(folder))(torch.tensor([tokens])).logits[0]).abs().max()


@pytest.mark.parametrize("spelling", [4, 5])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family, spelling):
    write_model(tmp_path, spelling=spelling, **FAMILIES[family])
    assert ("rope_parameters" in (tmp_path / "config.json").read_text()) == (spelling == 5)
    assert gap(tmp_path, ids(40)) < 1e-4
    assert gap(tmp_path, ids(150)) < 1e-4  # past longrope's switch


@pytest.mark.parametrize("spelling", [4, 5])
def test_published_configs_at_a_small_width(tmp_path, public_data, spelling):
    paths = sorted((public_data / "model-configs").glob("*.json"))
    assert len(paths) == 7
    for path in paths:
        raw = json.loads(path.read_text())
        head_dim = raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
        small = SIZES | dict(hidden_size=4 * head_dim, max_position_embeddings=raw["max_position_embeddings"])
        raw.pop("auto_map", None)
        folder = write_model(tmp_path / path.stem, spelling=spelling, **raw | small)
        tensors = load_file(folder / "model.safetensors")  # at this width, weights of 0.2 would saturate attention
        save_file({k: v / 4 if v.dim() == 2 else v for k, v in tensors.items()}, folder / "model.safetensors")
        assert gap(folder, ids(70)) < 1e-4, path.name
    phi = read_config(tmp_path / "Phi-4-mini-instruct", 4096)
    assert (phi.window, len(phi.rope_freqs), round(phi.rope_scale, 6)) == (4096, 48, 1.190238)


def test_longrope_keeps_one_table_for_a_run(tmp_path):
    write_model(tmp_path, **PHI)
    short, long = read_config(tmp_path, 64), read_config(tmp_path, 65)
    assert (short.window, long.window) == (64, 8192)
    assert short.rope_scale == long.rope_scale > 1
    with torch.no_grad():
        whole = oracle(tmp_path)(torch.tensor([ids(100)])).logits[0]
        assert (our_logits(load_model(tmp_path, CPU, 100), ids(100)[:10]) - whole[:10]).abs().max() < 1e-4


def test_shards_and_a_tied_head_that_is_stored(tmp_path):
    sharded = write_model(tmp_path / "sharded", shard="20KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2 and gap(sharded, ids(9)) < 1e-4
    tied = write_model(tmp_path / "tied", tie_word_embeddings=True)
    theirs, tensors = oracle(tied), load_file(tied / "model.safetensors")
    (tied / "model.safetensors").unlink()  # older safetensors would overwrite the oracle's mapped weights
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}, tied / "model.safetensors")
    assert gap(tied, ids(9), theirs) < 1e-4


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_a_head_that_differs_is_used_and_exported_though_the_config_says_tied(tmp_path, shard):
    source = write_model(tmp_path / "source", shard=shard)
    theirs = oracle(source)
    edit_config(source, tie_word_embeddings=True)
    assert gap(source, ids(9), theirs) < 1e-4
    export_model(load_model(source, CPU), source, tmp_path / "out")
    assert not read_config(tmp_path / "out").tied
    assert gap(tmp_path / "out", ids(9), theirs) < 1e-4 and gap(tmp_path / "out", ids(9)) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_export_keeps_small_updates_and_the_sources_spelling(tmp_path, family):
    source = write_model(tmp_path / "source", shard="40KB", **FAMILIES[family])
    edit_config(source, torch_dtype="bfloat16", auto_map={"AutoConfig": "absent.Config"})
    model = load_model(source, CPU)
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p), alpha=1e-3)
        export_model(model, source, tmp_path / "out")
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        assert (our_logits(model, ids(30)) - theirs(torch.tensor([ids(30)])).logits[0]).abs().max() < 1e-4
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["torch_dtype"] == "float32" and not {"auto_map", "rope_parameters"} & set(config)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert (tmp_path / "out/generation_config.json").read_bytes() == (source / "generation_config.json").read_bytes()


@pytest.mark.parametrize("generation", [None, {"eos_token_id": BOS, "_from_model_config": True}, {"max_length": 99}])
def test_generate_stops_an_export_where_training_did(tmp_path, generation):
    source = write_model(tmp_path / "source", eos_token_id=BOS)  # as in a base model, only the template knows END
    tokenizer_config = source / "tokenizer_config.json"
    tokenizer_config.write_text(json.dumps(json.loads(tokenizer_config.read_text()) | {"eos_token": "<|bos|>"}))
    (source / "generation_config.json").unlink()
    if generation:
        (source / "generation_config.json").write_text(json.dumps(generation))
    export_model(load_model(source, CPU), source, tmp_path / "out")

    def answer(folder):
        return oracle(folder).generate(torch.tensor([[1, 2]]), max_new_tokens=3, sequence_bias=[[[END], 99.0]])[0, 2:]

    assert (answer(source).tolist(), answer(tmp_path / "out").tolist()) == ([END] * 3, [END])
    written = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert written == (generation or {"bos_token_id": BOS, "pad_token_id": END}) | {"eos_token_id": [BOS, END]}
    assert Chat(tmp_path / "out").stop_ids == Chat(source).stop_ids


@pytest.mark.parametrize(
    "fields, named",
    [
        (dict(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (dict(quantization_config=dict(bits=4)), "quantization_config"),
        (dict(max_position_embeddings=50), "max_position_embeddings"),
        (dict(intermediate_size=64), "does not fit config.json"),
        (dict(num_hidden_layers=3), "lack model.layers.2"),
    ],
)
def test_what_cannot_be_loaded_is_refused_by_name(tiny, tmp_path, fields, named):
    edit_config(shutil.copytree(tiny, tmp_path / "m"), **fields)
    with pytest.raises(ValueError, match=named):
        load_model(tmp_path / "m", CPU, 100)


@pytest.mark.parametrize(
    "fields, named",
    [
        (dict(model_type="mistral", architectures=None), "architecture mistral"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(attention_dropout=0.1), "attention_dropout"),
        (dict(use_sliding_window=True), "use_sliding_window"),
        (dict(layer_types=["sliding_attention", "full_attention"]), "sliding_attention"),
        (dict(rope_scaling=dict(type="yarn", factor=4.0)), "yarn"),
        (dict(rope_interleaved=True), "rope_interleaved"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(model_type="phi3", architectures=None, sliding_window=50), "sliding_window"),
    ],
)
def test_what_model_py_lacks_is_named_and_left_to_transformers(tiny, tmp_path, fields, named):
    edit_config(shutil.copytree(tiny, tmp_path / "m"), **fields)
    assert named in read_config(tmp_path / "m", 100).reason


def test_a_hub_model_is_found_at_a_tag_or_a_commit(tiny, tmp_path, hub):  # noqa: F811
    first = hub.commit("owner/name", tiny, tag="v1")
    second = hub.commit("owner/name", write_model(tmp_path / "with@sign", seed=1))
    found = [find_model("owner/name" + revision) for revision in ("", "@v1", f"@{first}")]
    assert [snapshot_commit(folder) for folder in found] == [second, first, first]
    assert (found[1] / "model.safetensors").read_bytes() == (tiny / "model.safetensors").read_bytes()
    assert snapshot_commit(find_model(str(tmp_path / "with@sign"))) is None
    with pytest.raises(ValueError, match="Revision Not Found"):
        find_model("owner/name@absent")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_damaged_json_file_is_named(tmp_path, name):
    (write_model(tmp_path, shard="20KB") / name).write_text('{"model_type": ')
    with pytest.raises(ValueError, match=f"{name} is not valid JSON"):
        load_model(tmp_path, CPU)


def test_damaged_or_pickled_weights(tiny, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        load_model(path.parent, CPU)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(ValueError, match="pickled"):
        load_model(path.parent, CPU)


@pytest.mark.real_model
def test_real_weights_match_transformers():
    folder = find_model(SMOL)
    chat = Chat(folder)
    tokens = chat.prompt(Problem("What is 17 * 6?", "102")).ids + chat.encode("17 * 6 = 102, so the answer is 102.")
    assert gap(folder, tokens) < 1e-4
