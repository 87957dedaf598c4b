"""TRL's GRPOTrainer and train.py in turn, on the same work, on the CPU.

    python -m bench.speed

Unless --micro_batch is given, TRL first gets one trial step with each of its settings, and runs with the fastest.
The trainers take turns step by step, so all are in memory at once: about 15 GB on long. With --transformers_layers
there are two: TRL, and our plain GRPO step on the same layers as TRL's.
Every group is mixed in the cases short and long. The case half_equal is long with equal rewards in half of the groups.
"""

import argparse
from functools import partial
from statistics import fmean

import torch

from bench.measure import COIN, measure, measure_in_turn
from bench.sampling import seconds
from data import load_problems
from data.problems import pick
from engine.chat import Chat
from engine.kernels import attach_kernels
from model import Config, Decoder
from pretrained import find_model
from pretrained.loading import read_config


def _floor(name: str, data: str, steps: int, length: float, mixed: float) -> float:
    """Seconds for a plain GRPO step's matmuls alone, at the best rate that this machine reaches now.

    A weight costs 2 FLOP a token in sampling and 6 in the update, which only the share `mixed` of the groups needs.
    Each group's prompt is counted once.
    """
    x = torch.randn(1536, 1536)
    plain, with_kernels = (torch.nn.Linear(1536, 1536, bias=False) for _ in range(2))
    attach_kernels(with_kernels)
    rate = 2 * 1536**3 / min(seconds(partial(layer, x)) for layer in (plain, with_kernels) * 20)
    source = find_model(name)
    problems = load_problems(data, report=lambda _: None)
    chat = Chat(source)
    prompt = fmean(len(chat.prompt(problems[pick(len(problems), (0, 0), i)]).ids) for i in range(4 * steps))
    config = read_config(source)
    assert isinstance(config, Config)
    with torch.device("meta"):
        model = Decoder(config)
    body = sum(p.numel() for p in model.blocks.parameters())
    return (2 + 6 * mixed) * (4 * prompt * body + 32 * length * (body + model.head.weight.numel())) / rate


def _best_trl(work: list[str], best: dict[str, int], changes: list[dict[str, int]]) -> dict[str, int]:
    """Try each change in turn, and keep it if the step gets faster."""
    fastest = 12 * 3600.0  # the first trial's limit, in seconds
    for change in changes:
        flags = [f"--{name}={value}" for name, value in (best | change).items()]
        run = measure("-m", "bench.peer", *work, *flags, "--max_steps=1", timeout=fastest + 25)
        step = run.median("time/step") if run.rows else float("inf")
        print(f"  TRL trial {' '.join(flags)}: {f'{step:.1f} s' if run.rows else 'slower'}, {run.peak_gb:.1f} GB")
        if step < fastest:
            best, fastest = best | change, step
    return best


def _compare(
    args: argparse.Namespace,
    data: str,
    new_tokens: int,
    best: dict[str, int],
    trials: list[dict[str, int]],
    steps: int,
    reward: str = "flip",
) -> dict[str, int]:
    """Print one table. Returns the settings that TRL ran with."""
    forced = args.transformers_layers
    print(f"{data}: 4 prompts x 8 answers, {new_tokens} new tokens, rewards from {reward}")
    work = [f"--model={args.model}", f"--data={data}", f"--max_new_tokens={new_tokens}", "--prompts_per_step=4"]
    work.append(f"--reward=bench/coin.py:{reward}")
    if args.micro_batch is None:
        best = _best_trl(work, best, trials)
    trl = [f"--{name}={value}" for name, value in best.items()]
    work.append(f"--max_steps={steps + 1}")
    ours = ["-m", "bench.ours", *COIN, *work, "--lr=1e-6", "--warmup_steps=10"]
    plain = "ours on transformers' layers, GRPO" if forced else "ours, GRPO"
    commands = {
        plain: [*ours, "--bicc=false", "--rcc=false", f"--transformers_layers={forced}"],
        "TRL, GRPO": ["-m", "bench.peer", *work, *trl],
    }
    if not forced:
        commands["ours, BiCC + RCC"] = ours
    runs = dict(zip(commands, measure_in_turn(list(commands.values())), strict=True))
    floor = _floor(args.model, data, steps + 1, runs[plain].median("length"), runs[plain].median("mixed"))
    print(f"  TRL ran with {' '.join(trl)}; the floor is {floor:.1f} s")
    print(f"  {'':38} step s  sample  update  length  peak GB  speed-up  x floor  steps")
    for label, run in runs.items():
        step, sample, update, length = map(run.median, ("time/step", "time/sample", "time/update", "length"))
        speed_up = runs["TRL, GRPO"].median("time/step") / step
        print(
            f"  {label:38}{step:7.1f}{sample:8.1f}{update:8.1f}{length:8.1f}{run.peak_gb:9.2f}{speed_up:10.2f}"
            f"{step / floor:9.1f}  {[round(row['time/step'], 1) for row in run.rows]}"
        )
    return best


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that model.py runs")
    parser.add_argument("--gsm8k", default="gsm8k", help="the long work's problems: a name or a file")
    parser.add_argument("--only", choices=["short", "long", "half_equal"])
    parser.add_argument("--steps", type=int, default=3, help="timed steps after a warm-up; short takes twice as many")
    parser.add_argument("--micro_batch", type=int, help="TRL's, if trials have found it already; skips them")
    parser.add_argument("--transformers_layers", action="store_true", help="time only that path, beside TRL")
    args = parser.parse_args()
    settings = {"micro_batch": args.micro_batch or 32, "keep_memory": 1, "continuous": 0}  # keep_memory: as train.py
    if args.only in (None, "short"):
        trials = [{}, {"micro_batch": 16}, {"micro_batch": 8}, {"keep_memory": 0}, {"continuous": 1}]
        settings = _compare(args, "arithmetic", 24, settings, trials, 2 * args.steps)
    if args.only != "short":
        trials = [
            {"micro_batch": 4},
            {"micro_batch": 8},
            {"micro_batch": 2},
            {"continuous": 1 - settings["continuous"]},
        ]
        if args.only != "half_equal":
            settings = _compare(args, args.gsm8k, 128, settings, trials, args.steps)
            trials = []  # TRL does the same work whatever the rewards, so its best settings stay
        if args.only != "long":
            _compare(args, args.gsm8k, 128, settings, trials, args.steps, reward="half_equal")
