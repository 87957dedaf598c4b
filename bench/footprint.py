"""The memory estimate at work: the table of what fits on a GPU, and a check against runs on this CPU.

python -m bench.footprint [--check]
"""

import argparse
import json
from dataclasses import replace
from typing import Any

from bench.measure import COIN, measure
from compare import launcher
from harness.estimate import Plan
from model import Config
from pretrained import find_model
from pretrained.decoder import parse_config


def _qwen3(width: int, mlp_width: int, layers: int, heads: int, tied: bool = True) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": tied,
    }


SHAPES = {
    "0.6B": _qwen3(width=1024, mlp_width=3072, layers=28, heads=16),
    "1.7B": _qwen3(width=2048, mlp_width=6144, layers=28, heads=16),
    "4B": _qwen3(width=2560, mlp_width=9728, layers=36, heads=32),
    "8B": _qwen3(width=4096, mlp_width=12288, layers=36, heads=32, tied=False),
}
_CARDS_GB = (16, 24, 40, 80)
_GROUP_TOKENS = 350  # about what a group of the built-in task takes of a micro-batch


def _paper_sized(config: Config) -> Plan:
    return Plan(
        config,
        cuda=True,
        ranks=1,
        prompt_tokens=320,
        reference=True,
        dtype="bfloat16",
        lora_rank=0,
        bicc=True,
        context_share=0.4,
        group_size=8,
        prompts_per_step=32,
        max_new_tokens=3072,
        micro_batch_tokens=4096,
        activation_checkpointing=True,
        cache_gb=None,
        memory_gb=80,
    )


def _print_row(cells: list[Any]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def _table() -> None:
    """How many answers a rank samples at once, where the run fits."""
    header = ["Qwen3", "trains", "GPUs"] + [f"{gb} GB" for gb in _CARDS_GB]
    _print_row(header)
    _print_row(["---"] * len(header))
    for name, shape in SHAPES.items():
        for lora_rank, ranks in ((16, 1), (0, 1), (0, 4)):
            cells: list[Any] = [name, "LoRA" if lora_rank else "all", ranks]
            for gb in _CARDS_GB:
                plan = replace(_paper_sized(parse_config(shape, 0)), lora_rank=lora_rank, ranks=ranks, memory_gb=gb)
                cells.append(plan.estimate().answers_at_once if plan.fits() else "no")
            _print_row(cells)


def _check(size: str, ranks: int, tokens: int, checkpointing: bool) -> None:
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    torchrun = launcher(ranks)[1:]
    compared = [f"--micro_batch_tokens={tokens}", f"--activation_checkpointing={checkpointing}"]
    sizes = ["--max_steps=2", f"--prompts_per_step={tokens // _GROUP_TOKENS * ranks}"]
    run = measure(*torchrun, "train.py", *COIN, f"--model={model}", *compared, *sizes)
    config = parse_config(json.loads((find_model(model) / "config.json").read_bytes()), 0)
    plan = replace(
        _paper_sized(config), cuda=False, dtype="float32", prompt_tokens=45, max_new_tokens=24, cache_gb=0.05
    )
    formula = replace(plan, ranks=ranks, micro_batch_tokens=tokens, activation_checkpointing=checkpointing).peak_gb()
    print(f"{size}, {ranks} ranks, {' '.join(compared)}: formula {formula:.2f} GB, measured {run.peak_gb:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    if parser.parse_args().check:
        _check("135M", ranks=1, tokens=700, checkpointing=False)
        _check("135M", ranks=2, tokens=350, checkpointing=False)
        _check("360M", ranks=1, tokens=350, checkpointing=True)
    else:
        _table()
