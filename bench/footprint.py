"""A formula for one rank's peak memory: the table for GPUs, and a check against runs on this CPU.

python -m bench.footprint [--check]
"""

import argparse
from typing import Any

import torch

from bench.measure import COIN, measure
from launch import launcher
from model import _MAX_LOGITS, Config, Decoder
from pretrained import _parse_config, find_model, read_config

_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-6}
_QWEN3 |= {"max_position_embeddings": 40960, "rope_theta": 1e6, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "0.6B": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "4B": _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
}


def peak_gb(c: Config, ranks: int, tokens: int, checkpointing: bool, cache_gb: float, cuda: bool) -> tuple[float, ...]:
    """With RCC on: what is always held, and the peaks while sampling and while updating."""
    with torch.device("meta"):
        P = sum(p.numel() for p in Decoder(c).parameters())
    b = 2 if cuda else 4  # bytes of the compute dtype
    held = 4 * P + 8 * P / ranks + b * P + (2e9 if cuda else 0.6e9)  # weights, Adam, reference, the runtime
    frees = ranks == 1  # its gradients between updates
    sampling = held + 4 * P * (not frees) + b * P * cuda + cache_gb * 1e9
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    # A token's inputs to the two norms, gate and up, attention's q and output, and k and v, which each answer copies.
    attention = 7 * q + kv if cuda else 3 * q + 5 * kv
    layer = 8 * c.width + b * (2 * c.mlp_width + attention) + 8 * (q + kv) * c.qk_norm
    activations = tokens * (4 * c.width * c.layers + 2 * layer if checkpointing else layer * c.layers)
    logits = min(tokens * c.vocab_size, _MAX_LOGITS["cuda" if cuda else "cpu"])
    head = 12 * logits + (4 + b * cuda) * c.vocab_size * c.width  # the log-softmax, two gradients, and the matrix's
    cached = (8 + 2 * b) * 2 * kv * c.layers * tokens / 4  # a prefix of a quarter of the pass, and its gradient
    updating = held + 4 * P + activations + head + cached
    return held / 1e9, sampling / 1e9, updating / 1e9


def _check() -> None:
    for size, ranks, tokens, checkpointing in (
        ("135M", 1, 700, False),
        ("135M", 2, 350, False),
        ("360M", 1, 350, True),
    ):
        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        torchrun = launcher(ranks)[1:]
        flags = [f"--model={model}", f"--micro_batch_tokens={tokens}", f"--activation_checkpointing={checkpointing}"]
        run = measure(
            *torchrun, "train.py", *COIN, *flags, "--max_steps=2", f"--prompts_per_step={tokens // 350 * ranks}"
        )
        formula = max(peak_gb(read_config(find_model(model)), ranks, tokens, checkpointing, 0.05, cuda=False))
        print(f"{size}, {ranks} ranks, {flags[1]} {flags[2]}: formula {formula:.2f} GB, measured {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    for name, raw in SHAPES.items():
        for gpus in (1, 4, 8):
            figures = peak_gb(_parse_config(raw, 0), gpus, 16384, True, 16, cuda=True)
            print("{} on {} GPUs: held {:.0f} GB, sampling {:.0f} GB, updating {:.0f} GB".format(name, gpus, *figures))
    if parser.parse_args().check:
        _check()
