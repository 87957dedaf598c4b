"""The CUDA path, checked and timed in at most 8 minutes, with random weights and no network.

    python -m bench.gpu [part ...]

Each part has a process of its own, so that its failure hides no other. With no GPU, the same code is rehearsed on the
CPU with a toy shape, and the figures mean nothing. The stand-in for a graph cannot record compiled kernels, so there
the part `compiled` falls back to eager steps.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import rollout
import train
from bench.footprint import SHAPES
from bench.rank import Rank, answer_lengths
from bench.sampling import seconds
from engine import cuda_graphs
from engine.attention import has_flash
from engine.lora import adapted_layers, add_adapters
from engine.memory import room_to_sample, tune_allocator
from engine.passes import accumulate_gradient
from engine.ranks import Ranks, idle_backward, joined
from harness import checkpoint
from harness.estimate import device_gb
from model import Model
from pretrained import load_model
from pretrained.decoder import hub_tensors, lora_layout, parse_config
from pretrained.loading import compute_dtype
from rollout import slot_bytes
from tests.pretend import pretend_cuda
from tests.tiny import SIZES, flags, log, oracle, relative_error, run, saved, write_model

_CUDA = torch.cuda.is_available()
_DEVICE = torch.device("cuda", 0) if _CUDA else torch.device("cpu")
_SECONDS = 470  # for all parts
_QWEN = parse_config(SHAPES["4B"] if _CUDA else SHAPES["4B"] | SIZES | {"head_dim": 8}, 0)
_LIMIT = 3072 if _CUDA else 6
_PROMPTS = [[5, 6, 7, 8], [5], list(range(40, 90))]


def _half() -> str:
    return "float16" if _CUDA and compute_dtype(_DEVICE) == torch.float32 else "bfloat16"


def _require(holds: object, figures: str) -> None:
    print(f"  {figures}" if holds else f"  {figures}  FAILED", flush=True)
    if not holds:
        raise SystemExit(1)


def _sampled(model: Model, prompts: list[list[int]], sampling: rollout.Sampling) -> list[rollout.Answer]:
    groups = rollout.sample(model, prompts, [(i,) for i in range(len(prompts))], 4, sampling)
    return [answer for group in groups for answer in group]


def _naive(folder: Path, rows: list[tuple[list[int], list[int]]], dtype: torch.dtype) -> tuple[Tensor, Any]:
    """transformers' log-probs, a row at a time, and its model with their gradient."""
    model = oracle(folder).to(_DEVICE)
    found = []
    model.get_input_embeddings().padding_idx = None
    for prompt, answer in rows:
        with torch.autocast(_DEVICE.type, dtype, enabled=dtype != torch.float32):
            logits = model(torch.tensor([prompt + answer], device=_DEVICE)).logits[0, len(prompt) - 1 : -1]
        found.append((logits.float() / 0.7).log_softmax(1)[range(len(answer)), answer])
    torch.cat(found).sum().backward()
    return torch.cat(found).detach(), model


def _parity(folder: Path) -> None:
    """Against transformers in fp32. Our errors may be at most 1.5 times those of its own pass in half precision."""
    for family in ("llama", "qwen2", "qwen3", "phi3"):
        source = write_model(folder / family, family, head_dim=8, tie_word_embeddings=True)
        ours: Any = load_model(source, _DEVICE, dtype=_half())
        ours.activation_checkpointing = family in ("qwen3", "phi3")
        sampling = rollout.Sampling(300 if _CUDA else 20, {200, 201}, 0.7, cache_gb=3e-4, fixed_shapes=True)
        answers = _sampled(ours, _PROMPTS, sampling)  # in fewer slots than answers
        rows = [(answer.prompt, answer.tokens) for answer in answers]
        logp = ours(*zip(*rows, strict=True), 0.7)
        scored = torch.cat([row[: len(answer)] for row, (_, answer) in zip(logp, rows, strict=True)])
        scored.sum().div(2).backward()  # the other half comes from one pass a row, with its prefix cached
        accumulate_gradient(ours, rows, lambda _, logp, extra: logp.sum() / 2, 0.7, budget=1, tokens=1)
        gradient = dict(hub_tensors(ours, source, {name: p.grad for name, p in ours.named_parameters()}))
        (exact, full), (rounded, half) = (_naive(source, rows, x) for x in (torch.float32, ours.compute_dtype))
        expected, theirs = (torch.cat([m.get_parameter(n).grad.flatten() for n in gradient]) for m in (full, half))
        sampled = torch.cat([answer.sampler_logp for answer in answers]).to(_DEVICE)
        sampler, trainer, naive = ((x - exact).abs().mean().item() for x in (sampled, scored, rounded))
        errors = [relative_error(x, expected) for x in (torch.cat([x.flatten() for x in gradient.values()]), theirs)]
        _require(
            max(sampler, trainer) < 1.5 * naive and errors[0] < 1.5 * errors[1],
            f"{family}: log-prob error {sampler:.4f} sampler, {trainer:.4f} trainer, {naive:.4f} naive; "
            f"gradient {errors[0]:.4f}, {errors[1]:.4f} naive",
        )


def _graphs(folder: Path) -> None:
    """With eight rows throughout, graphs and eager steps run the same kernels."""
    write_model(folder, "qwen3", head_dim=8)
    for dtype in (_half(), "float32"):
        model = load_model(folder, _DEVICE, dtype=dtype)
        eager = rollout.Sampling(300 if _CUDA else 20, (), 0.7, 0.9)
        with patch.object(cuda_graphs, "note", wraps=cuda_graphs.note) as note:
            a, b = (_sampled(model, _PROMPTS[:2], replace(eager, fixed_shapes=x)) for x in (False, True))
        same = sum(x.tokens == y.tokens for x, y in zip(a, b, strict=True))
        _require(same >= 7 and not note.called, f"{dtype}: {same} of 8 answers equal eager's")  # a sum's order may vary
    flash = has_flash(_DEVICE, getattr(torch, _half()), _QWEN.heads, _QWEN.kv_heads, _QWEN.head_dim)
    _require(flash or _half() == "float16", f"flash decoding at Qwen3-4B's heads: {flash}")


def _ddp(folder: Path) -> None:
    """DDP and ZeRO over NCCL, around sampling and through a checkpoint, against the bare model."""
    source = write_model(folder / "model", head_dim=8, tie_word_embeddings=True)
    moments = []
    dist.init_process_group("cpu:gloo,cuda:nccl" if _CUDA else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for wrapped in (False, True):
            model, reference = (load_model(source, _DEVICE, trainable=x, dtype=_half()) for x in (True, False))
            policy = DistributedDataParallel(model, gradient_as_bucket_view=True) if wrapped else model
            make: Any = (
                partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW) if wrapped else torch.optim.AdamW
            )
            adam = make(model.parameters(), lr=0, fused=True)
            for step in (1, 2, 3):
                with room_to_sample(model, reference):
                    _sampled(model, _PROMPTS, rollout.Sampling(4, (), fixed_shapes=True))
                (policy(_PROMPTS, _PROMPTS) - reference(_PROMPTS, _PROMPTS) + step).square().sum().backward()
                idle_backward(policy)
                adam.step()
                model.zero_grad(set_to_none=False)
                weights = dict(model.named_parameters())
                checkpoint.save(folder / f"{wrapped}/checkpoints", step, weights, adam, {}, Ranks(), 1)
                checkpoint.load(folder / f"{wrapped}/checkpoints/step-{step:06d}", model, adam)
            moments.append(saved(folder / str(wrapped), "exp_avg"))
    finally:
        dist.destroy_process_group()
    _require((error := relative_error(*moments)) < 0.01, f"one rank: Adam's first moment differs by {error:.5f}")
    if torch.cuda.device_count() > 1:
        for ranks in (1, 2):
            run("train.py", *flags(source, folder / str(ranks), lr=0, dtype="float32"), ranks=ranks)
        error = relative_error(saved(folder / "2", "exp_avg"), saved(folder / "1", "exp_avg"))
        _require(error < 0.01, f"train.py on two GPUs: it differs by {error:.5f} from one")


def _lora(folder: Path) -> None:
    """The gradient against fp32 on the CPU, and then train.py with a resume, also in float16."""
    source = write_model(folder / "model", "qwen3", head_dim=8)
    gradients = []
    for device, dtype in ((_DEVICE, _half()), (torch.device("cpu"), "float32")):
        model = load_model(source, device, trainable=False, dtype=dtype)
        torch.manual_seed(0)
        add_adapters(model, lora_layout(model, fused=False), 4)
        for layer in adapted_layers(model).values():
            layer.B.detach().copy_(torch.randn(layer.B.shape) / 50)
        model(_PROMPTS, _PROMPTS).sum().backward()
        gradients.append(torch.cat([p.grad.flatten().cpu() for p in model.parameters() if p.grad is not None]))
    _require((error := relative_error(*gradients)) < 0.1, f"the gradient's error is {error:.4f}")
    for dtype, rank in ((_half(), 4), ("float16", 0)):
        for steps in (1, 2):
            train.main(flags(source, folder / str(rank), dtype=dtype, lora_rank=rank, max_steps=steps, kernels=False))
        gap, skipped = (max(row[key] for row in log(folder / str(rank))) for key in ("sampler_gap", "skipped"))
        _require(gap < 0.1 and not skipped, f"train.py in {dtype} with --lora_rank={rank}: sampler_gap {gap:.4f}")


def _peak_gb(action: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and the most that the process had of the GPU."""
    if not _CUDA:
        return seconds(action), 0.0
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    elapsed = seconds(action)
    free, total = torch.cuda.mem_get_info()
    return elapsed, (torch.cuda.max_memory_allocated() + total - free - torch.cuda.memory_reserved()) / 1e9


def _bandwidth() -> float:
    """Bytes a second that a large copy reads and writes."""
    a, b = (torch.zeros(2**28 if _CUDA else 2**10, device=_DEVICE) for _ in range(2))
    return 20 * 2 * a.nbytes / min(seconds(lambda: [b.copy_(a) for _ in range(20)]) for _ in range(3))


def _rank_of(presets: str, ranks: int, whole: bool, folder: Path) -> None:
    """One rank at Qwen3-4B's shape: its speed, and its peaks beside the estimate. `whole` uses real lengths."""
    rate = _bandwidth()
    rank = Rank(_QWEN, f"{presets} --max_new_tokens={_LIMIT}", ranks, _DEVICE)
    _, *estimated, _ = rank.plan(device_gb(_DEVICE)).estimate()
    short = [min(64, _LIMIT)] * rank.answers
    rank.sample(short)  # warms up, and compiles
    eager, replayed = (seconds(partial(rank.sample, short, graphs=x)) for x in (False, True))
    print(f"  {len(short)} answers of {short[0]} tokens: {eager:.2f} s eager, {replayed:.2f} s with checked graphs")
    lengths = answer_lengths(rank.answers, _LIMIT) if whole else short
    elapsed, sampling = _peak_gb(lambda: rank.sample(lengths))
    if whole:
        weights = 2 * sum(p.numel() for p in rank.model.parameters()) * max(lengths)
        bound = (weights + rank.needed_positions(lengths) * slot_bytes(_QWEN, 1, 2, False)) / rate
        print(f"  a rollout: {elapsed:.1f} s, {bound / elapsed:.0%} of the bound at {rate / 1e9:.0f} GB/s")
    rank.update(_LIMIT)
    elapsed, updating = _peak_gb(lambda: rank.update(_LIMIT))
    print(f"  the update of one group at full length, with BiCC and RCC: {elapsed:.1f} s")
    for name, real, guess in zip(("sampling", "updating"), (sampling, updating), estimated, strict=True):
        _require(real < 1.05 * guess, f"peak while {name}: {real:.1f} GB, estimated {guess:.1f}")


_PARTS: dict[str, tuple[Callable[[Path], None], int]] = {  # each with its seconds; what one leaves goes to the next
    "parity": (_parity, 45),
    "graphs": (_graphs, 30),
    "ddp": (_ddp, 55),
    "lora": (_lora, 35),
    "paper": (partial(_rank_of, "qwen3_4b paper", 4, True), 100),
    "lora-4b": (partial(_rank_of, "qwen3_4b_lora", 1, False), 55),
    "compiled": (partial(_rank_of, "qwen3_4b paper --compile", 4, True), 150),
}


def _run_part(name: str) -> None:
    tune_allocator()
    with tempfile.TemporaryDirectory() as folder, joined(1), nullcontext() if _CUDA else pretend_cuda():
        _PARTS[name][0](Path(folder))


def main(names: Sequence[str] = ()) -> None:
    if unknown := set(names) - set(_PARTS):
        raise SystemExit(f"error: there is no part {unknown.pop()!r}, only {', '.join(_PARTS)}")
    print(torch.cuda.get_device_name() if _CUDA else "no GPU: rehearsing on the CPU", "with torch", torch.__version__)
    waiting = list(names or _PARTS)
    end = time.monotonic() + _SECONDS
    failed = []
    while waiting:
        name = waiting.pop(0)
        print(name, flush=True)
        limit = end - time.monotonic() - sum(_PARTS[later][1] for later in waiting)
        command = [sys.executable, "-u", "-c", f"from bench.gpu import _run_part; _run_part({name!r})"]
        try:
            subprocess.run(command, check=True, timeout=limit if _CUDA else None, cwd=Path(__file__).parent.parent)
        except subprocess.TimeoutExpired:
            failed.append(f"{name} (out of time)")
        except subprocess.SubprocessError:
            failed.append(name)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")
    print("all passed")


if __name__ == "__main__":
    main(sys.argv[1:])
