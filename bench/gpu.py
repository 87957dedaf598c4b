"""The CUDA path on one GPU, with random weights and no network: parity in bf16, then speed and memory.

    python -m bench.gpu

With no GPU it rehearses the same code on the CPU with a toy shape, and its figures mean nothing.
"""

import gc
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.footprint import SHAPES
from bench.sampling import sample_ours, sample_theirs, seconds
from chat import Chat, Prompt
from data import Problem
from grading import Graded
from memory import tune_allocator
from model import Decoder
from passes import run_passes
from pretrained import _hub_tensors, _parse_config, load_model
from ranks import joined
from rollout import Group, Sampling, sample
from tests.tiny import SIZES, oracle, oracle_logp, relative_error, write_model
from update import Batch, Method

_CUDA = torch.cuda.is_available()
_DEVICE = torch.device("cuda" if _CUDA else "cpu")


def _parity(folder: Path, family: str) -> None:
    """The sampler, with and without graphs, and the trainer, against transformers in fp32 on the CPU."""
    write_model(folder, family, head_dim=8, tie_word_embeddings=True)
    ours, theirs = load_model(folder, _DEVICE), oracle(folder)
    ours.compute_dtype, theirs.get_input_embeddings().padding_idx = torch.bfloat16, None
    ours.activation_checkpointing = family in ("qwen3", "phi3")
    prompts, errors = [[5, 6, 7, 8], [5], list(range(40, 90))], []
    for fixed_shapes in (False, True):
        sampling = Sampling(300, {200, 201}, 0.7, cache_gb=3e-4, fixed_shapes=fixed_shapes)  # fewer slots than answers
        groups = sample(ours, prompts, [(0,), (1,), (2,)], 4, sampling)
        prefixes, answers = [g.prompt for g in groups for _ in g.answers], [a for g in groups for a in g.answers]
        expected = torch.cat([oracle_logp(theirs, *row, 0.7) for row in zip(prefixes, answers, strict=True)])
        errors.append((torch.cat([logp for g in groups for logp in g.logp]) - expected).abs().mean().item())
    logp = ours(prefixes, answers, 0.7)
    scored = torch.cat([row[: len(answer)] for row, answer in zip(logp.cpu(), answers, strict=True)])
    errors.append((scored - expected).abs().mean().item())
    logp.sum().div(2).backward()  # the other half comes from one pass a row, with its prefix cached
    passes = [[prefix] for prefix in prefixes]
    run_passes(ours, passes, lambda i, cache: ours(passes[i], [answers[i]], 0.7, lend=cache).sum() / 2, 4096)
    expected.sum().backward()
    ours.load_state_dict({name: p.grad for name, p in ours.named_parameters()})
    pairs = [(g.cpu().flatten(), theirs.get_parameter(name).grad.flatten()) for name, g in _hub_tensors(ours, folder)]
    errors.append(relative_error(*(torch.cat(side) for side in zip(*pairs, strict=True))))
    print("{}: log-prob error {:.4f} sampler, {:.4f} graphs, {:.4f} trainer; gradient {:.4f}".format(family, *errors))
    if not all(error < 0.05 for error in errors):
        raise SystemExit("parity failed")


def _timed(label: str, action: Callable[[], object]) -> float:
    gc.collect()
    if _CUDA:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        elapsed = seconds(action)
    except torch.OutOfMemoryError:
        print(f"  {label:58} out of memory")
        return float("nan")
    print(f"  {label:58}{elapsed:7.2f} s{torch.cuda.max_memory_reserved() / 1e9 if _CUDA else 0:7.1f} GB", flush=True)
    return elapsed


def _rows(count: int, length: int) -> list[list[int]]:
    return torch.randint(200, (count, length)).tolist()


def _theirs(raw: dict[str, Any], prompts: list[list[int]], new: int) -> tuple[float, float]:
    with _DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**raw), dtype=torch.bfloat16).eval()
    sample_theirs(model, prompts, [2] * 64)
    sampling = _timed("generate", lambda: sample_theirs(model, prompts, [new] * 64))
    model.float()

    def padded() -> None:
        for prompt in prompts:
            ids = torch.tensor([prompt + answer for answer in _rows(8, new)], device=_DEVICE)
            with torch.autocast(_DEVICE.type, torch.bfloat16):
                logits = model(ids[:, :-1], logits_to_keep=new, use_cache=False).logits
            logits.float().log_softmax(-1).gather(2, ids[:, -new:, None]).mean().backward()

    _timed("padded forward and backward, warming up", padded)
    return sampling, _timed("padded forward and backward", padded)


def _ours(raw: dict[str, Any], chat: Chat, prompts: list[list[int]], new: int) -> tuple[float, float]:
    with _DEVICE:
        model = Decoder(_parse_config(raw, 0)).to(_DEVICE)
    model.compute_dtype = torch.bfloat16

    def update(answer_tokens: int, reference: Decoder | None, budget: int) -> None:
        groups, rewards = [], [0.0] + [1.0] * 7  # at full length, the larger side is cut
        for ids in prompts[: 1 if reference else None]:
            logp = [torch.full((answer_tokens,), -12.0)] * 8
            group = Group(ids, _rows(8, answer_tokens), logp, logp, [True] * 8)
            groups.append(Graded(Prompt(Problem("", ""), ids, 1, False), group, [], rewards))
        on = reference is not None
        method = Method("grpo", on, on, "paper", "mean", 0.4, None, None, 3.0, 0.0, 1.0, answer_tokens, budget)
        Batch(groups, method, chat, model, reference).backward(model, 8 * len(groups), 1)

    sample_ours(model, prompts, [2] * 64)
    eager = _timed("our sampler", lambda: sample_ours(model, prompts, [new] * 64))
    graphs = _timed("our sampler, --cuda_graphs", lambda: sample_ours(model, prompts, [new] * 64, fixed_shapes=True))
    _timed("our GRPO update, warming up", lambda: update(new, None, 4096))
    updating = _timed("our GRPO update", lambda: update(new, None, 4096))

    # One rank of four under config/qwen3_4b.py: all weights and gradients, about a quarter of Adam, and the reference.
    with _DEVICE:
        reference = Decoder(model.config).to(_DEVICE).requires_grad_(False)
    for p in reference.parameters():
        p.data = p.data.bfloat16()
    reference.compute_dtype, model.activation_checkpointing = torch.bfloat16, True
    adam = torch.optim.AdamW(
        [*model.head.parameters(), *model.blocks[: len(model.blocks) // 6].parameters()], fused=True
    )
    long = Sampling(2, (), cache_gb=16 if _CUDA else 1e-3)

    def two_steps() -> None:
        for _ in range(2):  # the second meets Adam's state, and whatever holes the first has left
            sample(model, _rows(1, 20 * new), [(0,)], 64, long)
            update(12 * new, reference, 16384)
            adam.step()
            model.zero_grad(set_to_none=False)

    if math.isnan(_timed("one rank of four: two BiCC + RCC steps at full length", two_steps)):
        raise SystemExit("config/qwen3_4b.py does not fit this GPU")
    return min(eager, graphs), updating


def main() -> None:
    print(torch.cuda.get_device_name() if _CUDA else "no GPU: rehearsing on the CPU", "with torch", torch.__version__)
    shapes, new = (SHAPES, 256) if _CUDA else ({"toy": SHAPES["0.6B"] | SIZES | {"head_dim": 8}}, 8)
    with tempfile.TemporaryDirectory() as scratch:
        for family in ("llama", "qwen2", "qwen3", "phi3"):
            _parity(Path(scratch, family), family)
        chat = Chat(Path(scratch, "llama"))
    for name, raw in shapes.items():
        prompts = _rows(8, new // 2)
        print(f"{name}: 8 prompts of {new // 2} tokens x 8 answers of {new}")
        theirs, ours = _theirs(raw, prompts, new), _ours(raw, chat, prompts, new)
        print(f"  sampling is {theirs[0] / ours[0]:.1f} times as fast, and the update {theirs[1] / ours[1]:.1f} times")


if __name__ == "__main__":
    tune_allocator()
    with joined(1):  # the same CUDA settings as train.py
        main()
