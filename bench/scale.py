"""How time and memory grow on the CPU: with the prompts of a step, at the paper's lengths, and over many steps.

python -m bench.scale prompts|lengths|steps
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bench.measure import COIN, measure
from harness.files import read_log
from tests.tiny import write_model


def _prompts(_: Path) -> None:
    few, many = (measure("train.py", *COIN, "--lr=1e-6", "--max_steps=2", f"--prompts_per_step={n}") for n in (4, 40))
    a, b = few.median("time/step"), many.median("time/step")
    print(f"4 -> 40 prompts, BiCC + RCC: {a:.1f} -> {b:.1f} s a step ({b / a:.1f}-fold)", end=", ")
    print(f"{few.peak_gb:.2f} -> {many.peak_gb:.2f} GB ({many.peak_gb / few.peak_gb - 1:+.0%})")


def _lengths(folder: Path) -> None:
    sizes = {"vocab_size": 151936, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "head_dim": 32}
    model = write_model(folder / "model", "qwen3", stops=0, tie_word_embeddings=True, **sizes)
    # Random ids beyond the tokenizer would be kept out of the contexts, so it gets a word for each.
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    tokenizer["model"]["vocab"] |= {f"w{i}": i for i in range(260, 151936)}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    flags = [f"--model={model}", "--max_new_tokens=3072", "--prompts_per_step=1", "--max_steps=1"]
    run = measure("train.py", *COIN, *flags, "--micro_batch_tokens=16384")
    length, context, seconds = map(run.median, ("length", "context/tokens", "time/step"))
    print(f"8 answers of {length:.0f} tokens, contexts of {context:.0f}: {seconds:.0f} s a step, {run.peak_gb:.2f} GB")


def _steps(folder: Path) -> None:
    flags = [f"--model={write_model(folder / 'model', stops=0)}", f"--out_dir={folder}/out", "--max_new_tokens=8"]
    command = [sys.executable, "train.py", COIN[0], *flags, "--max_steps=2000", "--eval_every=100", "--eval_limit=8"]
    process, resident = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), {}
    while process.poll() is None:
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        resident[len(read_log(folder / "out/metrics.jsonl"))] = pages * 4096 / 1e6
        time.sleep(1)
    rows = read_log(folder / "out/metrics.jsonl")[1:]
    for start in range(0, 2000, 400):
        megabytes = median(value for step, value in resident.items() if start < step <= start + 400)
        ms = 1000 * median(row["time/step"] for row in rows[start : start + 400])
        print(f"steps {start + 1} to {start + 400}: {ms:.0f} ms a step, {megabytes:.0f} MB")


if __name__ == "__main__":
    parts = {"prompts": _prompts, "lengths": _lengths, "steps": _steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as scratch:
        parts[parser.parse_args().part](Path(scratch))
