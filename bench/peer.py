"""TRL's side of bench/speed.py: one process that trains, and writes its timings as metrics.jsonl."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PreTrainedTokenizerFast, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from bench import coin
from bench.measure import end_turn
from data import load_problems
from data.problems import pick
from engine.chat import Chat
from engine.memory import tune_allocator
from pretrained import find_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "reward", "out_dir"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("max_new_tokens", "max_steps", "prompts_per_step", "micro_batch", "continuous", "keep_memory"):
        parser.add_argument(f"--{name}", type=int, required=True)
    args = parser.parse_args()
    reward = getattr(coin, args.reward.removeprefix("bench/coin.py:"))
    if args.keep_memory:
        tune_allocator()

    # The problems that train.py draws with seed 0, in its order.
    source = find_model(args.model)
    problems = load_problems(args.data)
    per_step = args.prompts_per_step
    chosen = [problems[pick(len(problems), (0, 0), i)] for i in range(args.max_steps * per_step)]
    chat = Chat(source)
    our_prompts = [chat.prompt(problem).ids for problem in chosen]
    rows: list[dict[str, float]] = []

    class Timed(GRPOTrainer):
        def _generate_and_score_completions(self, inputs: Any) -> Any:
            start = time.perf_counter()
            out = super()._generate_and_score_completions(inputs)
            rows[-1]["time/sample"] = time.perf_counter() - start
            rows[-1]["length"] = out["completion_mask"].sum(1).float().mean().item()
            prompts = {
                tuple(ids[mask > 0].tolist()) for ids, mask in zip(out["prompt_ids"], out["prompt_mask"], strict=True)
            }
            if prompts != set(map(tuple, our_prompts[(len(rows) - 1) * per_step : len(rows) * per_step])):
                raise SystemExit("TRL's prompt tokens differ from ours")
            return out

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            rows.append({"step": len(rows) + 1, "time/step": -time.perf_counter()})

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            rows[-1]["time/step"] += time.perf_counter()
            rows[-1]["time/update"] = rows[-1]["time/step"] - rows[-1]["time/sample"]
            end_turn()

    config = GRPOConfig(
        output_dir=args.out_dir,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        loss_type="grpo",
        beta=0.0,
        learning_rate=1e-6,
        warmup_steps=10,
        num_generations=8,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=8 * per_step // args.micro_batch,
        max_completion_length=args.max_new_tokens,
        use_transformers_continuous_batching=bool(args.continuous),
        max_steps=args.max_steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    Timed(
        model=str(source),
        args=config,
        processing_class=PreTrainedTokenizerFast.from_pretrained(source, padding_side="left"),  # as Chat reads it
        reward_funcs=lambda completions, **_: [reward("", None) for _ in completions],
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": p.question}]} for p in chosen]),
        callbacks=[Clock()],
    ).train()
    (Path(args.out_dir) / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
