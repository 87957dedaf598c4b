import json
import random
import re
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from tiny import CPU, flags, write_model, write_tokenizer
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the backend)

import train
from bench import counts
from bench.footprint import SHAPES
from engine.ranks import data_parallel, sharded_optimizer
from harness.estimate import RUNTIME_BYTES, Plan
from model import Decoder
from pretrained import load_model
from pretrained.decoder import parse_config
from pretrained.loading import read_config
from rollout import cache_bytes

QWEN = parse_config(SHAPES["4B"], 0)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["4B"]))
    write_tokenizer(tmp_path)
    return tmp_path


@contextmanager
def first_rank_of(ranks, backend="fake"):
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def test_a_dry_run_needs_no_weights_and_writes_nothing(config_alone, capsys, monkeypatch):
    before = set(config_alone.iterdir())
    words = [f"--model={config_alone}", f"--out_dir={config_alone}/out", "--dry_run=true", "--device=cuda"]
    words += ["--data=equations", "--eval_data=equations"]
    with monkeypatch.context() as torchrun:
        torchrun.setenv("WORLD_SIZE", "4")
        train.main(["qwen3_4b", "paper", *words])
    text = capsys.readouterr().out
    assert re.search(r"\n +1 .*too large\n", text) and re.search(r"\n +4 [ .\d]+\n", text)
    train.main(["qwen3_4b_lora", *words, "--memory_gb=24"])
    assert "too large" not in capsys.readouterr().out
    assert set(config_alone.iterdir()) == before


def test_on_transformers_layers_only_what_is_known_can_refuse_a_run(config_alone):
    config = read_config(config_alone, transformers_layers=True)
    plan = Plan(config, True, 1, 300, True, "bfloat16", 0, True, 0.4, 8, 32, 3072, 65536, False, None, 80)
    parameters = 4_022_468_096  # Qwen3-4B's
    assert plan.rough and plan.known_gb() == pytest.approx((4 + 4 + 8 + 2) * parameters / 1e9)
    assert plan.peak_gb() > 80 and plan.fits()
    assert not replace(plan, memory_gb=72).fits() and not replace(plan, config=QWEN).fits()


def test_a_run_that_cannot_fit_is_told_before_the_weights_are_looked_for(config_alone, tiny):
    with pytest.raises(SystemExit, match=r"needs about .* It would fit with .*--lora_rank=16.*--memory_gb overrules"):
        train.main(flags(config_alone, config_alone / "out", memory_gb=40))
    with pytest.raises(SystemExit, match="has no model.safetensors"):
        train.main(flags(config_alone, config_alone / "out", memory_gb=400))


@pytest.mark.parametrize("name", ["Phi-4-mini-instruct", "Qwen3-4B-2507", "SmolLM2-135M-Instruct"])
@pytest.mark.parametrize("ranks", [1, 3, 8, 16])
def test_adams_state_is_shared_out_as_zero_does(public_data, name, ranks):
    config = parse_config(json.loads((public_data / f"model-configs/{name}.json").read_text()), 0)
    with torch.device("meta"):
        parameters = list(Decoder(config).parameters())
    with first_rank_of(ranks):
        optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.AdamW)
    shards = [sum(p.numel() for p in groups[0]["params"]) for groups in optimizer._partition_parameters()]
    plan = Plan(config, True, ranks, 300, True, "bfloat16", 0, True, 0.4, 8, 32, 512, 896, False, None, 80)
    assert len(shards) == ranks and plan.adam_bytes() == 8 * max(shards)
    whole = replace(plan, ranks=1).estimate().held
    assert whole - plan.estimate().held == pytest.approx(8 * (sum(shards) - max(shards)) / 1e9)


def test_following_the_advice_makes_a_run_fit():
    rng, followed = random.Random(0), 0
    for _ in range(25):
        dtype, ranks, gb = rng.choice(["float32", "bfloat16"]), rng.choice([1, 4]), rng.choice([16, 24, 40, 80])
        more = (
            rng.choice([512, 3072, 16000]),
            rng.choice([896, 65536]),
            False,
            rng.choice([None, 30]),
        )
        plan = Plan(QWEN, True, ranks, 300, True, dtype, 0, True, 0.4, 8, 32, *more, gb)
        if not plan.fits() and "fit" in (advice := plan.advice("float16")):
            words = {"auto": None, "true": True, "float16": "float16"}
            changes = re.findall(r"--(\w+)=(\w+)", advice)
            assert replace(plan, **{name: words[x] if x in words else int(x) for name, x in changes}).fits(), advice
            assert all(replace(plan, ranks=int(n)).fits() for n in re.findall(r"on (\d+) GPUs", advice))
            followed += 1
    assert followed > 15


@pytest.mark.parametrize("presets, ranks", [("qwen3_4b paper", 4), ("qwen3_4b_lora", 1)])
def test_the_estimate_is_near_a_count_of_the_real_tensors(presets, ranks):
    found = counts.peaks(replace(QWEN, layers=2), f"{presets} --micro_batch_tokens=2048", ranks, 25, limit=256)
    (*counted, rows), (_, *estimated, expected_rows) = found["counted"], found["plan"].estimate()
    assert rows == expected_rows == 64
    assert all(0.97 < guess / count < 1.25 for guess, count in zip(estimated, counted, strict=True)), (
        estimated,
        counted,
    )


def test_the_estimate_bounds_the_allocators_peak_from_the_start_of_a_run(tmp_path):
    """On eight ranks Adam's share is small, so a second copy of the gradients would be the peak."""
    write_model(tmp_path, hidden_size=256, intermediate_size=512, num_hidden_layers=16)
    with torch.profiler.profile(profile_memory=True) as profile:
        model = load_model(tmp_path, CPU)
        with first_rank_of(8):
            own_share = sharded_optimizer(torch.optim.AdamW, model.parameters(), 8, fused=True).optim
        with first_rank_of(1, "gloo"):  # DDP needs a real group, and holds the same on any number of ranks
            policy = data_parallel(model, 8)
            for _ in range(2):
                policy([[1, 2]], [[3, 4]]).sum().backward()
                own_share.step()
                model.zero_grad(set_to_none=False)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    measured = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    plan = Plan(model.config, False, 8, 2, False, "float32", 0, False, 0.4, 1, 1, 2, 4, False, None, 80)
    assert measured == pytest.approx(1e9 * plan.peak_gb() - RUNTIME_BYTES["cpu"], rel=0.05)


def test_the_hosts_memory_by_hand():
    plan = Plan(QWEN, True, 4, 300, True, "bfloat16", 0, True, 0.4, 8, 32, 3072, 16384, True, None, 80)
    pinned = (36 * (32 + 32 + 128 + 64) + 1024) * 2**20 / 1e9  # each matrix in MiB, rounded up to a power of two
    checkpoint = 12 * 4.022
    assert plan.host_gb() == pytest.approx(4 * (2 + pinned) + checkpoint, abs=0.1)
    assert replace(plan, reference=False).host_gb() == pytest.approx(4 * 2 + checkpoint, abs=0.1)
    assert replace(plan, ranks=1, lora_rank=16).host_gb() == pytest.approx(2 + pinned + 4 * 4.022, abs=0.1)


def test_a_rollout_reads_little_more_cache_than_it_needs():
    assert 1 <= counts.cache_read(QWEN, "qwen3_4b paper", 4, limit=400) < 1.1


@pytest.mark.parametrize("cache_gb, expected", [(None, 7.6), (2, 2), (16, 7.6)])
def test_on_a_gpu_the_cache_takes_no_more_than_is_free(monkeypatch, cache_gb, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (9e9, 24e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 13e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 12e9)
    assert cache_bytes(cache_gb, torch.device("cuda")) == pytest.approx(1e9 * expected)
