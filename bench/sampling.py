"""The sampler beside transformers' generate, on the same prompts and the same answer lengths.

python -m bench.sampling
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import rollout
from bench.rank import ending_at
from data import load_problems
from engine.chat import Chat
from engine.kernels import attach_kernels
from engine.memory import tune_allocator
from model import Model
from pretrained import find_model, load_model
from rollout import Sampling


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _sample_ours(model: Model, prompts: list[list[int]], lengths: list[int]) -> None:
    """Eight answers a prompt. They end at the given lengths and at no stop token, so both sides do the same work."""
    with ending_at(lengths):
        groups = rollout.sample(model, prompts, [(i,) for i in range(len(prompts))], 8, Sampling(max(lengths), ()))
    assert [len(answer.tokens) for group in groups for answer in group] == lengths


def _sample_theirs(model: Any, prompts: list[list[int]], lengths: list[int]) -> None:
    width = max(map(len, prompts))
    ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    ends = width + torch.tensor(lengths, device=model.device)
    out = model.generate(
        ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        do_sample=True,
        top_k=0,
        num_return_sequences=8,
        max_new_tokens=max(lengths),
        eos_token_id=[],
        pad_token_id=0,
        stopping_criteria=[lambda ids, scores, **_: ids.shape[1] >= ends],
    )
    assert out.shape == (len(lengths), width + max(lengths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that model.py runs")
    parser.add_argument("--gsm8k", default="gsm8k", help="the long work's problems: a name or a file")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tune_allocator()
    source = find_model(args.model)
    chat = Chat(source)
    ours = load_model(source, torch.device("cpu"))
    attach_kernels(ours)
    theirs = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    short = [chat.prompt(problem).ids for problem in load_problems("arithmetic")[:4]]
    long = [chat.prompt(problem).ids for problem in load_problems(args.gsm8k)[:4]]
    tenfold = torch.linspace(12, 128, 32).round().long().view(8, 4).T.flatten().tolist()
    _sample_ours(ours, long, [2] * 32)
    _sample_theirs(theirs, long, [2] * 32)

    def compare(name: str, prompts: list[list[int]], lengths: list[int]) -> None:
        their_times, our_times = [], []
        for _ in range(args.repeats):
            their_times.append(seconds(lambda: _sample_theirs(theirs, prompts, lengths)))
            our_times.append(seconds(lambda: _sample_ours(ours, prompts, lengths)))
        a, b = median(their_times), median(our_times)
        print(f"{name:28} generate {a:5.1f} s   ours {b:5.1f} s   {a / b:.2f} times as fast")

    compare("short, 24 tokens", short, [24] * 32)
    compare("long, 128 tokens", long, [128] * 32)
    compare("long, evenly from 12 to 128", long, tenfold)


if __name__ == "__main__":
    main()
