"""The CUDA branches and half precision, on the CPU."""

import itertools
import json
import os
import sys
import weakref
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from edits import MASK
from forks import forked
from pretend import Recording, pretend_cuda
from quick_ranks import on_ranks
from tiny import CPU, END, flags, log, oracle, oracle_logp, relative_error, saved, settings, weights, write_model

import train
import update
from engine import attention, memory
from engine.chat import Chat, Problem
from engine.ranks import Ranks, use_gpu
from pretrained import load_model
from pretrained.loading import compile_blocks
from rollout import Group, Sampling, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch lists the CUDA kernels that it cannot use
PROMPTS = [[5, 6, 7, 8], [5], list(range(40, 90))]
EAGER = Sampling(40, {END, *range(200, 210)}, 0.7, 0.9, cache_gb=2.5e-4)  # fewer slots than answers
GRAPHS = replace(EAGER, fixed_shapes=True)


@pytest.fixture
def cuda():
    with pretend_cuda():
        yield


def drawn(model, prompts, count, sampling):
    groups = sample(model, prompts, [(i,) for i in range(len(prompts))], count, sampling)
    return [answer for group in groups for answer in group]


def tokens(answers):
    return [answer.tokens for answer in answers]


@pytest.mark.parametrize(
    "family, dtype",
    [("llama", "float32"), ("qwen2", "bfloat16"), ("qwen3", "float16"), ("phi3", "bfloat16")],
)
def test_replays_give_eagers_tokens_and_transformers_logprobs(tmp_path, cuda, capsys, family, dtype):
    model = load_model(write_model(tmp_path, family, head_dim=8), CPU, dtype=dtype)
    with (
        patch.object(Recording, "replay", autospec=True, side_effect=Recording.replay) as replay,
        patch.object(attention, "_flash_decode", wraps=attention._flash_decode) as flash,
    ):
        eager, graphs = (drawn(model, PROMPTS, 5, replace(s, top_p=1)) for s in (EAGER, GRAPHS))
    assert replay.call_count > 60 and "note" not in capsys.readouterr().out  # a wait for the host would give a note
    assert (flash.call_count > 60) == (dtype != "float32")
    assert tokens(graphs) == tokens(eager)
    assert len(set(map(len, tokens(graphs)))) > 3
    theirs = oracle(tmp_path)
    expected = torch.cat([oracle_logp(theirs, answer.prompt, answer.tokens, 0.7) for answer in graphs])
    error = (torch.cat([answer.sampler_logp for answer in graphs]) - expected).abs().mean()
    assert error < {"float32": 1e-5, "float16": 0.01, "bfloat16": 0.05}[dtype]


@pytest.mark.parametrize("fault", ["waits for the host", "a replay differs"])
def test_a_step_that_cannot_be_replayed_falls_back_with_one_note(tiny, cuda, capsys, fault):
    model, answers = load_model(tiny, CPU), []
    for sampling in (EAGER, GRAPHS, GRAPHS):
        calls = itertools.count()

        def hook(module, inputs, y, calls=calls):
            return y * y.isfinite().all().item() if fault == "waits for the host" else y * (1 + next(calls) % 2)

        with model.head.register_forward_hook(hook):
            answers.append(tokens(drawn(model, PROMPTS, 2, sampling)))
    assert capsys.readouterr().out.count(fault) == 1
    assert answers[0] == answers[1] or fault == "a replay differs"  # that hook counts the trial steps too


@pytest.mark.parametrize("fails", [False, True], ids=["recaptured", "fallback"])
def test_no_graph_keeps_its_memory_while_a_step_runs_eagerly(tiny, cuda, capsys, fails):
    """Twenty answers end one by one, so the batch shrinks and needs another graph."""
    model = load_model(tiny, CPU)
    alive = weakref.WeakSet()
    beside_eager_steps = {}  # for each number of rows, the most graphs that were alive

    def new_graph():
        graph = Recording()
        alive.add(graph)
        return graph

    def hook(module, inputs, y):
        if not torch._C._len_torch_dispatch_stack():  # no graph is being recorded
            beside_eager_steps[len(y)] = max(len(alive), beside_eager_steps.get(len(y), 0))
        elif fails and len(y) < 20:
            raise torch.OutOfMemoryError("out of memory")

    sampling = replace(GRAPHS, max_new_tokens=100, stop_ids=range(200, 208), cache_gb=None)
    with patch.object(torch.cuda, "CUDAGraph", new_graph), model.head.register_forward_hook(hook):
        answers = drawn(model, PROMPTS[:2], 10, sampling)
    assert len(beside_eager_steps) >= 2 and not any(beside_eager_steps.values()) and not alive
    assert ("without CUDA graphs" in capsys.readouterr().out) == fails
    assert tokens(answers) == tokens(drawn(model, PROMPTS[:2], 10, replace(sampling, fixed_shapes=False)))


def test_a_replay_that_makes_nan_leaves_no_trace(tiny, cuda, capsys):
    model = load_model(tiny, CPU)

    def unrecorded(module, inputs, y):  # as a kernel that a graph cannot see
        return torch.full_like(y, torch.nan) if torch._C._len_torch_dispatch_stack() else y

    with model.blocks[0].qkv.register_forward_hook(unrecorded):
        eager, graphs = (tokens(drawn(model, PROMPTS, 2, s)) for s in (EAGER, GRAPHS))
    assert eager == graphs and "a replay differs" in capsys.readouterr().out


def test_flash_decoding_reads_the_cache_in_place_and_each_row_to_its_own_end(tiny, cuda):
    model, seen, decode = load_model(tiny, CPU, dtype="bfloat16"), [], attention._flash_decode

    def watched(q, k, v, q_pos, **options):
        assert k.transpose(1, 2).flatten(0, 1).data_ptr() == k.data_ptr()
        seen.append(int((q_pos + 1)[q_pos > 0].sum()))
        return decode(q, k, v, q_pos, **options)

    assert attention.has_flash(CPU, torch.bfloat16, 4, 2, 8)
    with patch.object(attention, "_flash_decode", watched):
        answers = drawn(model, PROMPTS[::2], 4, EAGER)
    assert sum(seen) == 2 * sum(len(answer.prompt) + t for answer in answers for t in range(answer.length))


@pytest.mark.parametrize("sampling", [EAGER, GRAPHS], ids=["eager", "graphs"])
def test_an_answer_is_trimmed_at_a_stop_string_that_a_burst_ran_past(tiny, cuda, sampling):
    def stop_at(answer):
        return next((i + 1 for i, token in enumerate(answer) if token % 5 == 0), 0)

    model = load_model(tiny, CPU)
    whole, stopped = (drawn(model, PROMPTS[:1], 8, replace(sampling, stop_at=x)) for x in (None, stop_at))
    ends = [stop_at(answer.tokens) or answer.length for answer in whole]
    assert sum(end < min(16, answer.length) for end, answer in zip(ends, whole, strict=True)) > 3
    for end, full, answer in zip(ends, whole, stopped, strict=True):
        assert answer.tokens == full.tokens[:end] and not answer.truncated
        assert len(answer.sampler_logp) == len(answer.entropy) == end


@pytest.mark.parametrize(
    "kernel, reason",
    [
        (lambda q, *_: torch.zeros_like(q), "it differs"),
        (Mock(side_effect=RuntimeError("too old\nand more")), "too old\n"),
    ],
)
def test_a_flash_kernel_that_fails_its_probe_is_named_and_not_used(tiny, cuda, capsys, kernel, reason):
    model = load_model(tiny, CPU, dtype="bfloat16")
    with patch.object(attention, "_flash_decode", kernel):
        (answer,) = drawn(model, PROMPTS[:1], 1, EAGER)
    out = capsys.readouterr().out
    assert out.count("note") == 1 and f"without flash attention: {reason}" in out
    assert (answer.sampler_logp - oracle_logp(oracle(tiny), answer.prompt, answer.tokens, 0.7)).abs().mean() < 0.05


def attend(T, S, dtype=torch.bfloat16, width=8):
    """The last T of S tokens attend, with four heads that share two key heads."""
    q, k, v = (torch.randn(1, heads, length, width).to(dtype) for heads, length in ((4, T), (2, S), (2, S)))
    positions = torch.arange(S)
    return attention.sdpa(q, k, v, positions[-T:].view(1, 1, T, 1), positions, None)


def test_the_causal_mask_holds_no_values(cuda):
    with patch.object(attention.F, "scaled_dot_product_attention") as kernel:
        attend(300, 500)
    mask = kernel.call_args.args[3]
    assert mask.untyped_storage().nbytes() == 0
    assert torch.equal(mask._materialize(), torch.ones(300, 500, dtype=torch.bool).tril(200))


@pytest.mark.parametrize("flash, width, key_heads, notes", [(True, 8, 2, 0), (False, 8, 4, 0), (False, 6, 4, 1)])
def test_attention_is_fused_or_says_that_it_is_quadratic(cuda, capsys, flash, width, key_heads, notes):
    """torch may refuse flash attention for a pass although the decoding probe has passed."""
    assert attention.has_flash(CPU, torch.bfloat16, 4, 2, 8)
    with (
        patch.object(torch.backends.cuda, "can_use_flash_attention", return_value=flash),
        patch.object(attention.F, "scaled_dot_product_attention") as kernel,
    ):
        attend(3, 5, width=width)
        attend(4, 6, width=width)
    assert kernel.call_args.args[1].shape[1] == key_heads and capsys.readouterr().out.count("quadratic") == notes


@pytest.mark.parametrize(
    "edit", [(MASK, "mask = (k_pos <= q_pos) & (k_pos > q_pos - 3)"), ("** -0.5)", "** -0.5 * 4)")]
)
def test_an_edit_to_attention_reaches_the_gpus_sampler(tiny, tmp_path, capsys, edit):
    prompt, sampling = PROMPTS[2], replace(GRAPHS, top_p=1)
    with forked(tmp_path, [("model.py", *edit)]):
        load, theirs = sys.modules["pretrained"].load_model, sys.modules["rollout"]
        with pretend_cuda(tmp_path):
            ((answer,),) = theirs.sample(load(tiny, CPU, dtype="float16"), [prompt], [(0,)], 1, sampling)
        edited, plain = [model([prompt], [answer.tokens], 0.7)[0] for model in (load(tiny, CPU), load_model(tiny, CPU))]
    assert not capsys.readouterr().out and (answer.sampler_logp - edited).abs().mean() < 0.01
    assert (answer.sampler_logp - plain).abs().mean() > 0.1


def test_half_precision_training_agrees_on_one_and_two_ranks(tiny, tmp_path, cuda):
    cases = {"bfloat16": (0, 0.02), "float16": (2, 0.004)}  # each with its LoRA rank, and the rounding that it allows

    def words(dtype, folder):
        sizes = dict(grad_clip=0, lr=0, max_new_tokens=8, eval_every=1, eval_limit=2)
        return flags(tiny, tmp_path / dtype / folder, dtype=dtype, lora_rank=cases[dtype][0], **sizes)

    commands = json.dumps([["train", *words(dtype, "2")] for dtype in cases])
    printed = on_ranks(2, "tests/pretend.py", "tests/drive.py", COMMANDS=commands)
    assert "note" not in printed
    for dtype, (_, rounding) in cases.items():
        train.main(words(dtype, "1"))
        one, two = tmp_path / dtype / "1", tmp_path / dtype / "2"
        assert [row["reward"] for row in log(one)[1:]] == [row["reward"] for row in log(two)[1:]]
        assert relative_error(saved(two, "exp_avg"), saved(one, "exp_avg")) < rounding


def prepared(tiny, model, **changes):
    """Four groups that a sampler in bfloat16 drew, with their advantages, and the settings for them."""
    plain = dict(algo="gspo", rcc=False, context_share=0.0, temperature=0.7, max_new_tokens=40, micro_batch_tokens=100)
    chosen, chat = settings(**plain | changes), Chat(tiny)
    sampler, graded = load_model(tiny, CPU, dtype="bfloat16"), []
    for i in range(4):
        prompt = chat.prompt(Problem(f"{i} + {i}?", ""))
        graded.append(Group(prompt, drawn(sampler, [prompt.ids], 4, replace(EAGER, max_new_tokens=12))))
        for answer in graded[-1].answers[::3]:
            answer.reward, answer.right = 1.0, True
    groups = update.prepare(graded, chosen, chat, model, None)
    update.set_advantages(groups, chosen, model, Ranks())
    return groups, chosen


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("form", ["paper", "weight", "conditioned"])
def test_in_bf16_an_empty_context_clips_nothing(tiny, form):
    found = []
    for bicc in (True, False):
        model = load_model(tiny, CPU, dtype="bfloat16")
        groups, chosen = prepared(tiny, model, bicc=bicc, bicc_form=form, updates_per_rollout=2)
        update.pin_old_policy([groups], chosen, model)
        for moved in (False, True):
            update.backward(model, groups, chosen, (16, 400), moved)
            assert not any(answer.clipped.any() for answer in update.flatten(groups))
        found.append(gradient(model))
    assert relative_error(*found) < 1e-6


def test_in_bf16_the_papers_denominator_is_the_trainers_own(tiny):
    model = load_model(tiny, CPU, dtype="bfloat16")
    groups, chosen = prepared(tiny, model, context_share=0.4)
    answers = update.flatten(groups)
    own = torch.cat(update.score(model, [(answer.prompt, answer.tokens) for answer in answers], chosen))
    assert torch.equal(own, torch.cat([answer.old_logp for answer in answers]))
    assert not torch.equal(own, torch.cat([answer.sampler_logp for answer in answers]))


@pytest.mark.parametrize("counts", [(16 * 10**6, 400 * 10**6), (16, 2**24)], ids=["underflow", "overflow"])
def test_float16_scales_the_loss_and_keeps_an_earlier_gradient(tiny, counts):
    found = []
    for dtype in ("float16", "float32"):
        model = load_model(tiny, CPU, dtype=dtype)
        groups, chosen = prepared(tiny, model, algo="grpo", bicc=False)
        losses = [update.backward(model, groups, chosen, counts, moved=False) for _ in range(2)]
        found.append(gradient(model))
    assert relative_error(*found) < 0.01 and abs(losses[0]) < 1e-5


def test_float16_resumes_bit_for_bit(tiny, tmp_path):
    for name, steps in (("whole", 3), ("parts", 1), ("parts", 3)):
        train.main(flags(tiny, tmp_path / name, dtype="float16", max_steps=steps))
    assert weights(tmp_path / "whole") == weights(tmp_path / "parts")


def test_sampling_frees_the_gradients_and_moves_the_reference(tiny, cuda):
    model, reference = load_model(tiny, CPU), load_model(tiny, CPU, trainable=False)
    model([[1]], [[2]]).sum().backward()
    grad, before = model.head.weight.grad, reference.head.weight.clone()
    with patch.object(memory, "_move", Mock(wraps=memory._move)) as moved, pytest.raises(KeyError):  # noqa: SIM117
        with memory.room_to_sample(model, reference):
            assert grad.untyped_storage().nbytes() == 0 and moved.call_count == len([*reference.parameters()])
            raise KeyError
    assert model.head.weight.grad is grad and not grad.any() and torch.equal(reference.head.weight, before)


def test_compiled_blocks_keep_one_blocks_hook(tiny, monkeypatch):
    compile, found = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend="aot_eager", **options))
    for compiled in (False, True):
        model = load_model(tiny, CPU)
        model.activation_checkpointing = True
        model.blocks[1].down.register_forward_hook(lambda module, x, y: 3 * y)
        if compiled:
            compile_blocks(model)
        answers = drawn(model, PROMPTS[:1], 3, replace(EAGER, max_new_tokens=4))
        model(PROMPTS[:1] * 3, tokens(answers)).sum().backward()
        found.append(torch.cat([*(answer.sampler_logp for answer in answers), gradient(model)]))
    assert relative_error(*found) < 1e-5 and torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 4
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.fixture
def old_driver(monkeypatch):
    """A machine that has nvidia-smi, and a torch that can use no GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: "/usr/bin/" + name)
    for name in ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "given",
    [
        "--device=cuda",
        "CUDA_VISIBLE_DEVICES=0",
        "CUDA_VISIBLE_DEVICES=MIG-1f",
        "SLURM_JOB_GPUS=2,3",
        "SLURM_STEP_GPUS=0",
        "NVIDIA_VISIBLE_DEVICES=GPU-1f",
    ],
)
def test_a_job_with_gpus_that_torch_cannot_use_stops_before_anything_loads(old_driver, tmp_path, monkeypatch, given):
    name, value = given.split("=")
    words = [given] if name == "--device" else []
    monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match=f"{name}.* driver, or pass --device=cpu"):
        train.main([*words, "--model=no/such", f"--out_dir={tmp_path}/out"])
    assert not any(tmp_path.iterdir()) and not use_gpu("cpu")


@pytest.mark.parametrize(
    "variables, warns",
    [
        ({}, True),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, True),  # CUDA's images set this with or without a GPU
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, True),  # Slurm's word for none
        ({"CUDA_VISIBLE_DEVICES": "", "SLURM_JOB_GPUS": "0"}, False),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, False),
    ],
)
def test_a_laptop_with_an_old_driver_still_runs(old_driver, capsys, variables, warns):
    with patch.dict(os.environ, variables):
        assert not use_gpu("cpu") and not capsys.readouterr().out
        assert not use_gpu("auto") and ("warning: this runs on the CPU" in capsys.readouterr().out) == warns


@pytest.mark.parametrize("given", [{}, {"PYTORCH_ALLOC_CONF": "x"}, {"PYTORCH_CUDA_ALLOC_CONF": "x"}])
def test_a_users_allocator_settings_are_left_alone(given):
    with patch.dict(os.environ, given, clear=True), patch.object(torch.cuda, "is_available", return_value=True):
        memory.tune_allocator()
        assert dict(os.environ) == (given or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def test_a_file_system_without_locks_only_warns(tiny, tmp_path, capsys):
    with patch("fcntl.flock", side_effect=OSError(38, "Function not implemented")):
        train.main(flags(tiny, tmp_path, max_steps=1))
    assert "cannot be locked (Function not implemented)" in capsys.readouterr().out and len(log(tmp_path)) == 1
