"""Tiny random models of the families that docs/models.md lists."""

import json

import torch
import transformers
from tiny import BOS, END, write_model, write_tokenizer

NATIVE = ["llama", "qwen2", "qwen3", "phi3"]
PHI = dict(
    model_type="phi3",
    hidden_size=64,
    partial_rotary_factor=0.75,
    tie_word_embeddings=True,
    original_max_position_embeddings=64,
    rope_scaling=dict(type="longrope", short_factor=[1, 1.1, 1.2, 1.3, 1.4, 1.5], long_factor=[1, 2, 4, 8, 16, 32]),
    sliding_window=262144,
)
# Each family takes those of these fields that its config has. The sliding window is shorter than the tests' texts.
SMALL = dict(
    vocab_size=272,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    sliding_window=5,
    bos_token_id=BOS,
    eos_token_id=END,
    pad_token_id=END,
    num_experts=8,
    num_local_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    attention_dropout=0.3,
)
SLIDING = dict(layer_types=["sliding_attention", "full_attention"])
MROPE = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.75, mrope_section=[1, 1, 1])
TEXT = {
    "qwen3_5_text": dict(layer_types=["linear_attention", "full_attention"], rope_parameters=MROPE),
    "qwen3_moe": {},
    "gemma3_text": SLIDING | dict(final_logit_softcapping=2.0, query_pre_attn_scalar=8),
    "gemma4_text": dict(
        num_hidden_layers=4,
        layer_types=SLIDING["layer_types"] * 2,
        num_kv_shared_layers=2,
        global_head_dim=16,
        final_logit_softcapping=3.0,
        vocab_size_per_layer_input=272,
        hidden_size_per_layer_input=8,
    ),
    "smollm3": SLIDING | dict(no_rope_layers=[1, 0], use_sliding_window=True),
    "olmo3": SLIDING,
    "mistral": {},
    "granite": dict(logits_scaling=3.0, embedding_multiplier=2.0, residual_multiplier=0.5),
    "gpt_oss": SLIDING,
    "lfm2": dict(layer_types=["conv", "full_attention"], block_multiple_of=8),
    "gpt2": {},
    "mamba": dict(state_size=4),
    "falcon_h1": dict(
        mamba_d_ssm=32,
        mamba_n_heads=4,
        mamba_d_head=8,
        mamba_d_state=4,
        mamba_chunk_size=16,
        ssm_multipliers=[0.35, 0.25, 0.18, 0.5, 0.35],
        embedding_multiplier=5.66,
        lm_head_multiplier=0.7,
    ),
}
VISION = dict(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2)
TOWERS = {  # family -> its text part, and its vision tower's config
    "qwen3_5": ("qwen3_5_text", dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)),
    "gemma3": ("gemma3_text", VISION),
    "gemma4": ("gemma4_text", VISION | dict(num_key_value_heads=2, head_dim=8, position_embedding_size=16)),
    "mistral3": ("mistral", VISION | dict(head_dim=8)),
}


def small_fields(family):
    default = transformers.AutoConfig.for_model(family)
    known = default.to_dict().keys() | default.attribute_map.keys()
    return {name: value for name, value in SMALL.items() if name in known} | TEXT.get(family, {})


def write_family(folder, family, dtype=torch.float32, **fields):
    if family in NATIVE:
        return write_model(folder, family)
    if family in TOWERS:
        text, vision = TOWERS[family]
        config = transformers.AutoConfig.for_model(family, text_config=small_fields(text), vision_config=vision)
        auto = transformers.AutoModelForImageTextToText
    else:
        config = transformers.AutoConfig.for_model(family, **small_fields(family) | fields)
        auto = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # biases and norm weights start at 0 or 1, which would hide their misuse
        for p in model.parameters():
            p.add_(torch.randn_like(p), alpha=0.15)
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, *range(200, 220)]}))
    write_tokenizer(folder)
    return folder


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def own_class(folder):
    """The model in fp32, under the class that its config names."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    model.get_input_embeddings().padding_idx = None
    return model
