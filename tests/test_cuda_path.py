"""The CUDA branches and half precision, on the CPU."""

import itertools
import os
import sys
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from test_forks import MASK, forked
from tiny import CPU, END, flags, log, oracle, oracle_logp, relative_error, run, saved, weights, write_model

import train
from bench.pretend import Recording, pretend_cuda
from engine import attention, memory
from engine import memory as room
from engine import ranks as devices
from engine.chat import Chat, Problem
from engine.cuda_graphs import note
from pretrained import load_model
from pretrained import loading as speed
from rollout import Graded, Sampling, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch lists the CUDA kernels that it cannot use
PROMPTS, KEYS = [[5, 6, 7, 8], [5], list(range(40, 90))], [(0,), (1,), (2,)]
EAGER = Sampling(40, {END, *range(200, 210)}, 0.7, 0.9, cache_gb=2.5e-4)  # fewer slots than answers
GRAPHS = replace(EAGER, fixed_shapes=True)


@pytest.fixture
def cuda():
    note.cache_clear()
    with pretend_cuda():
        yield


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
        eager, graphs = (sample(model, PROMPTS, KEYS, 5, replace(s, top_p=1)) for s in (EAGER, GRAPHS))
    assert replay.call_count > 60 and "note" not in capsys.readouterr().out  # a wait for the host would give a note
    assert (flash.call_count > 60) == (dtype != "float32")
    assert [g.answers for g in graphs] == [g.answers for g in eager]
    assert len({len(answer) for g in graphs for answer in g.answers}) > 3
    theirs = oracle(tmp_path)
    expected = torch.cat([oracle_logp(theirs, g.prompt, answer, 0.7) for g in graphs for answer in g.answers])
    error = (torch.cat([logp for g in graphs for logp in g.logp]) - expected).abs().mean()
    assert error < {"float32": 1e-5, "float16": 0.01, "bfloat16": 0.05}[dtype]


@pytest.mark.parametrize("fault", ["waits for the host", "a replay differs"])
def test_a_step_that_cannot_be_replayed_falls_back_with_one_note(tiny, cuda, capsys, fault):
    model, answers = load_model(tiny, CPU), []
    for sampling in (EAGER, GRAPHS, GRAPHS):
        calls = itertools.count()

        def hook(module, inputs, y, calls=calls):
            return y * y.isfinite().all().item() if fault == "waits for the host" else y * (1 + next(calls) % 2)

        with model.head.register_forward_hook(hook):
            answers.append([g.answers for g in sample(model, PROMPTS, KEYS, 2, sampling)])
    assert capsys.readouterr().out.count(fault) == 1
    assert answers[0] == answers[1] or fault == "a replay differs"  # that hook counts the trial steps too


def test_a_replay_that_makes_nan_leaves_no_trace(tiny, cuda, capsys):
    model = load_model(tiny, CPU)

    def unrecorded(module, inputs, y):  # as a kernel that a graph cannot see
        return torch.full_like(y, torch.nan) if torch._C._len_torch_dispatch_stack() else y

    with model.blocks[0].qkv.register_forward_hook(unrecorded):
        eager, graphs = ([g.answers for g in sample(model, PROMPTS, KEYS, 2, s)] for s in (EAGER, GRAPHS))
    assert eager == graphs and "a replay differs" in capsys.readouterr().out


def test_flash_decoding_reads_the_cache_in_place_and_each_row_to_its_own_end(tiny, cuda):
    model, seen, decode = load_model(tiny, CPU, dtype="bfloat16"), [], attention._flash_decode

    def watched(q, k, v, q_pos, **options):
        assert k.transpose(1, 2).flatten(0, 1).data_ptr() == k.data_ptr()
        seen.append(int((q_pos + 1)[q_pos > 0].sum()))
        return decode(q, k, v, q_pos, **options)

    assert attention.has_flash(CPU, torch.bfloat16, 4, 2, 8)
    with patch.object(attention, "_flash_decode", watched):
        groups = sample(model, PROMPTS[::2], KEYS[::2], 4, EAGER)
    assert sum(seen) == 2 * sum(len(g.prompt) + t for g in groups for a in g.answers for t in range(len(a)))


@pytest.mark.parametrize("sampling", [EAGER, GRAPHS], ids=["eager", "graphs"])
def test_an_answer_is_trimmed_at_a_stop_string_that_a_burst_ran_past(tiny, cuda, sampling):
    def stop_at(answer):
        return next((i + 1 for i, token in enumerate(answer) if token % 5 == 0), 0)

    model = load_model(tiny, CPU)
    (whole,), (stopped,) = (
        sample(model, PROMPTS[:1], KEYS[:1], 8, replace(sampling, stop_at=x)) for x in (None, stop_at)
    )
    ends = [stop_at(answer) or len(answer) for answer in whole.answers]
    assert sum(end < min(16, len(answer)) for end, answer in zip(ends, whole.answers, strict=True)) > 3
    assert stopped.answers == [answer[:end] for end, answer in zip(ends, whole.answers, strict=True)]
    assert [len(x) for x in stopped.logp] == [len(x) for x in stopped.entropy] == ends and all(stopped.finished)


def test_a_wrong_flash_kernel_is_not_used(cuda):
    with patch.object(attention, "_flash_decode", lambda q, *_: torch.zeros_like(q)):
        assert not attention.has_flash(CPU, torch.bfloat16, 4, 2, 8)


@pytest.mark.parametrize(
    "edit", [(MASK, "mask = (k_pos <= q_pos) & (k_pos > q_pos - 3)"), ("** -0.5)", "** -0.5 * 4)")]
)
def test_an_edit_to_attention_reaches_the_gpus_sampler(tiny, tmp_path, capsys, edit):
    prompt, sampling = PROMPTS[2], replace(GRAPHS, top_p=1)
    with forked(tmp_path, [("model.py", *edit)]):
        load, theirs = sys.modules["pretrained"].load_model, sys.modules["rollout"]
        with pretend_cuda(tmp_path):
            (group,) = theirs.sample(load(tiny, CPU, dtype="float16"), [prompt], KEYS[:1], 1, sampling)
        edited, plain = [model([prompt], group.answers, 0.7)[0] for model in (load(tiny, CPU), load_model(tiny, CPU))]
    assert not capsys.readouterr().out and (group.logp[0] - edited).abs().mean() < 0.01
    assert (group.logp[0] - plain).abs().mean() > 0.1


@pytest.mark.parametrize("dtype, lora_rank, rounding", [("bfloat16", 0, 0.02), ("float16", 2, 0.004)])
def test_half_precision_training_agrees_on_one_and_two_ranks(tiny, tmp_path, dtype, lora_rank, rounding):
    settings = dict(dtype=dtype, lora_rank=lora_rank, grad_clip=0, lr=0, max_new_tokens=8, eval_every=1, eval_limit=2)
    for count in (1, 2):
        done = run("-m", "bench.pretend", "train.py", *flags(tiny, tmp_path / str(count), **settings), ranks=count)
        assert "note" not in done.stdout
    assert [row["reward"] for row in log(tmp_path / "1")[1:]] == [row["reward"] for row in log(tmp_path / "2")[1:]]
    assert relative_error(saved(tmp_path / "2", "exp_avg"), saved(tmp_path / "1", "exp_avg")) < rounding


def batch_of(tiny, model, **changes):
    chat = Chat(tiny)
    prompts = [chat.prompt(Problem(f"{i} + {i}?", "")) for i in range(4)]
    groups = sample(
        load_model(tiny, CPU, dtype="bfloat16"), [p.ids for p in prompts], [(i,) for i in range(4)], 4, EAGER
    )
    graded = [Graded(p, g, [], [1, 0, 0, 1]) for p, g in zip(prompts, groups, strict=True)]
    method = Method("gspo", True, False, "paper", "mean", 0.0, None, None, 3.0, 0.0, 0.7, 40, 100)
    return Batch(graded, replace(method, **changes), chat, model, None)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@pytest.mark.parametrize("form", ["paper", "weight", "conditioned"])
def test_in_bf16_an_empty_context_clips_nothing(tiny, form):
    found = []
    for bicc in (True, False):
        model = load_model(tiny, CPU, dtype="bfloat16")
        batch = batch_of(tiny, model, bicc=bicc, bicc_form=form)
        for _ in range(2):  # the second pass is a later update's
            assert not batch.backward(model, 16, 400).clipped.any()
        found.append(gradient(model))
    assert relative_error(*found) < 1e-6


def test_in_bf16_the_papers_denominator_is_the_trainers_own(tiny):
    model = load_model(tiny, CPU, dtype="bfloat16")
    batch = batch_of(tiny, model, context_share=0.4)
    seen, own = batch.backward(model, 16, 400), batch.score(model, batch.plain)
    assert torch.equal(seen.old_logp, own) and not torch.equal(own, batch.sampled)


@pytest.mark.parametrize("answers, tokens", [(16 * 10**6, 400 * 10**6), (16, 2**24)], ids=["underflow", "overflow"])
def test_float16_scales_the_loss_and_keeps_an_earlier_gradient(tiny, answers, tokens):
    found = []
    for dtype in ("float16", "float32"):
        model = load_model(tiny, CPU, dtype=dtype)
        batch = batch_of(tiny, model, algo="grpo", bicc=False)
        losses = [batch.backward(model, answers, tokens).loss for _ in range(2)]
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
    with patch.object(room, "_move", Mock(wraps=room._move)) as moved, pytest.raises(KeyError):  # noqa: SIM117
        with room.room_to_sample(model, reference):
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
            speed.compile_blocks(model)
        (group,) = sample(model, PROMPTS[:1], KEYS[:1], 3, replace(EAGER, max_new_tokens=4))
        model([group.prompt] * 3, group.answers).sum().backward()
        found.append(torch.cat([*group.logp, gradient(model)]))
    assert relative_error(*found) < 1e-5 and torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 4
    assert not torch._dynamo.utils.counters["graph_break"]


def test_a_missing_gpu_is_named_before_anything_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="--device=cuda, but .* driver"):
        train.main(["--device=cuda", "--model=no/such", f"--out_dir={tmp_path}/out"])
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr("shutil.which", lambda name: "/usr/bin/" + name)
    assert not devices.use_gpu("cpu") and not capsys.readouterr().out
    assert not devices.use_gpu("auto") and "warning: this runs on the CPU" in capsys.readouterr().out


@pytest.mark.parametrize("given", [{}, {"PYTORCH_ALLOC_CONF": "x"}, {"PYTORCH_CUDA_ALLOC_CONF": "x"}])
def test_a_users_allocator_settings_are_left_alone(given):
    with patch.dict(os.environ, given, clear=True), patch.object(torch.cuda, "is_available", return_value=True):
        memory.tune_allocator()
        assert dict(os.environ) == (given or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def test_a_file_system_without_locks_only_warns(tiny, tmp_path, capsys):
    with patch("fcntl.flock", side_effect=OSError(38, "Function not implemented")):
        train.main(flags(tiny, tmp_path, max_steps=1))
    assert "cannot be locked (Function not implemented)" in capsys.readouterr().out and len(log(tmp_path)) == 1
