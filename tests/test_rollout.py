import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from tiny import CPU, END, SMOL, oracle, oracle_logp, write_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopPLogitsWarper

import rollout
from engine.chat import Chat, Problem
from pretrained import find_model, load_model
from rollout import Sampling, Slots, sample, take_turn

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5], [5, 6, 30], list(range(40, 75)), [5, 6, 30]]
KEYS = [(0, 1, i) for i in range(len(PROMPTS))]
STOPS = {END, *range(200, 220)}


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny, CPU)


def tokens_of(groups):
    return [[answer.tokens for answer in group] for group in groups]


@pytest.mark.parametrize("cache_gb", [None, 1e-4, 1e-9])
def test_cached_logprobs_equal_a_full_pass_as_rows_come_and_go(tiny, model, cache_gb):
    answers = sum(sample(model, PROMPTS, KEYS, 3, Sampling(30, STOPS, 0.7, cache_gb=cache_gb)), [])
    theirs = oracle(tiny)
    assert len({len(a.tokens) for a in answers}) > 4 and {a.truncated for a in answers} == {True, False}
    trainer = model([a.prompt for a in answers], [a.tokens for a in answers], 0.7)
    for a, logp in zip(answers, trainer, strict=True):
        assert torch.allclose(a.sampler_logp, oracle_logp(theirs, a.prompt, a.tokens, 0.7), atol=1e-4)
        assert torch.allclose(a.sampler_logp, logp[: a.length], atol=1e-4)
        logits = theirs(torch.tensor([a.prompt + a.tokens])).logits[0, len(a.prompt) - 1 : -1] / 0.7
        assert torch.allclose(a.entropy, torch.distributions.Categorical(logits=logits).entropy(), atol=1e-4)
        assert not STOPS & set(a.tokens[:-1]) and a.truncated == (a.tokens[-1] not in STOPS)
        assert not a.truncated or a.length == 30


@pytest.mark.parametrize("cache_gb", [None, 1e-4])
@pytest.mark.parametrize("transformers_layers", [False, True])
def test_later_turns_go_on_after_inserted_tokens_as_a_full_pass_would(tiny, transformers_layers, cache_gb):
    model, theirs = load_model(tiny, CPU, transformers_layers=transformers_layers), oracle(tiny)
    chat = Chat(tiny, stop="||".join("abcdefghijklmnopqrstuvwxyz"))
    sampling = Sampling(24, {END}, 0.7, cache_gb=cache_gb, stop_at=chat.stop_at)
    answers = sum(sample(model, PROMPTS, KEYS, 3, sampling), [])
    turns = {answer: [answer.tokens] for answer in answers}  # the policy's and the tool's, in turn
    for _ in range(2):
        going_on = [answer for answer in answers if not answer.truncated]
        for number, answer in enumerate(going_on):
            start = len(answer.tokens)
            answer.insert(chat.encode("=a" * (number % 4)), sampling)  # a stop string in a result must end nothing
            turns[answer].append(answer.tokens[start:])
        starts = [len(answer.tokens) for answer in going_on]
        take_turn(model, going_on, sampling)
        for answer, start in zip(going_on, starts, strict=True):
            turns[answer].append(answer.tokens[start:])

    assert {len(parts) for parts in turns.values()} >= {3, 5} and len({len(a.tokens) for a in answers}) > 3
    assert any(not parts[-1] for parts in turns.values())  # a result used up the room
    for answer, parts in turns.items():
        assert answer.sampled.tolist() == [i % 2 == 0 for i, part in enumerate(parts) for _ in part]
        expected = oracle_logp(theirs, answer.prompt, answer.tokens, 0.7) * answer.sampled
        assert torch.allclose(answer.sampler_logp, expected, atol=1e-4)
        assert torch.equal(answer.entropy > 0, answer.sampled)
        assert len(answer.tokens) == 24 if answer.truncated else len(answer.tokens) <= 24
        for turn in parts[::2]:
            ends = [token == END or chat.decode([token]) in chat.stops for token in turn]
            was_cut = answer.truncated and turn is parts[-1]
            assert ends == [False] * len(turn) if was_cut else ends == [False] * (len(turn) - 1) + [True]


@pytest.mark.parametrize("transformers_layers", [False, True])
def test_turns_with_nothing_between_them_draw_what_one_turn_would(tiny, transformers_layers):
    model, sampling = load_model(tiny, CPU, transformers_layers=transformers_layers), Sampling(12, ())
    groups = sample(model, PROMPTS, KEYS, 2, replace(sampling, stop_ids=range(100)))
    assert len({answer.length for answer in sum(groups, [])}) > 2
    take_turn(model, sum(groups, []), sampling)
    assert tokens_of(groups) == tokens_of(sample(model, PROMPTS, KEYS, 2, sampling))


@pytest.mark.parametrize("cache_gb", [None, 1e-4])
def test_answers_that_share_a_row_and_then_part_equal_those_computed_apart(model, cache_gb):
    sampling = Sampling(30, STOPS, 0.2, 0.95, cache_gb)
    shared, apart = (sample(model, PROMPTS, KEYS, 6, x) for x in (sampling, replace(sampling, cache_gb=1e-9)))
    assert any(a[:2] == b[:2] and a != b for group in tokens_of(shared) for a in group for b in group)
    for a, b in zip(sum(shared, []), sum(apart, []), strict=True):
        assert a.tokens == b.tokens
        assert torch.allclose(torch.cat([a.sampler_logp, a.entropy]), torch.cat([b.sampler_logp, b.entropy]), atol=1e-4)


def test_draws_follow_the_key_and_not_the_batch(model):
    sampling = Sampling(300, {END, 200})
    together = tokens_of(sample(model, PROMPTS, KEYS, 4, sampling))
    assert together[2] != together[4] and all(len({answer[0] for answer in group}) > 1 for group in together)
    assert [together[3][:2]] == tokens_of(sample(model, PROMPTS[3:4], KEYS[3:4], 2, sampling))
    assert tokens_of(sample(model, PROMPTS[::-1], KEYS[::-1], 4, replace(sampling, cache_gb=5e-4))) == together[::-1]
    keys = [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1)]
    assert len({tuple(answer.tokens) for [answer] in sample(model, PROMPTS[:1] * 4, keys, 1, sampling)}) == 4


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi3"])
def test_greedy_equals_generate(tmp_path, family):
    write_model(tmp_path, family, stops=0)
    theirs = oracle(tmp_path)
    for [a] in sample(load_model(tmp_path, CPU), PROMPTS, KEYS, 1, Sampling(20, {END}, temperature=0)):
        expected = theirs.generate(torch.tensor([a.prompt]), do_sample=False, max_new_tokens=20)
        assert a.prompt + a.tokens == expected[0].tolist()


@pytest.mark.parametrize("temperature, top_p", [(1.0, 1.0), (0.7, 1.0), (0.7, 0.6)])
def test_frequencies_match_the_models_distribution(tiny, model, temperature, top_p):
    n = 6000
    group = sample(model, PROMPTS[:1], KEYS[:1], n, Sampling(1, STOPS, temperature, top_p))[0]
    logits = oracle(tiny)(torch.tensor(PROMPTS[:1])).logits[:, -1].detach() / temperature
    expected = n * TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0]
    counts = torch.tensor([answer.tokens[0] for answer in group]).bincount(minlength=272)
    assert not counts[expected == 0].any() and counts[expected > 12].all()
    common = expected > 5
    chi_square, cells = ((counts - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert cells > 5 and chi_square < cells + 4 * (2 * cells) ** 0.5


def test_the_ends_of_the_unit_interval_never_pick_an_impossible_token():
    logits = torch.tensor([[-1e4, 0.0, 0.0, -1e4]] * 2)
    assert rollout.draw(logits, torch.tensor([2**-24, 1.0]), Sampling(1, ()))[0].tolist() == [1, 2]


def test_one_prefill_a_prompt_and_one_row_for_each_distinct_beginning(model):
    rows = []
    with model.norm.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0]))):
        groups = sample(model, [[1, 2, 3], [4, 5]], KEYS[:2], 6, Sampling(30, STOPS, 0.2))
    beginnings = [(*a.prompt, *a.tokens[:n]) for a in sum(groups, []) for n in range(a.length)]
    assert rows[0] == 5 and sum(rows[1:]) == len(set(beginnings)) < len(beginnings) - 10


def test_the_cache_stays_within_its_bound(model):
    sizes, admit = set(), Slots.admit

    def watched(slots, *arguments):
        sizes.add(sum(layer.nbytes for layer in slots.cache))
        admit(slots, *arguments)

    with patch.object(Slots, "admit", watched):
        sample(model, [[1] * 45], KEYS[:1], 20, Sampling(5, STOPS, cache_gb=1e-4))
    assert 0.8e5 < min(sizes) == max(sizes) <= 1e5


def test_the_fixed_step_never_asks_the_device_for_a_value(model):
    """Such a call would break a CUDA graph's capture."""
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.__name__.split(".")[0])
            return func(*args, **(kwargs or {}))

    slots = Slots(model, 4, 16, STOPS, graphs=True)
    with torch.no_grad(), Watch():
        # Inference mode would hide such calls under other names.
        rollout.decode.__wrapped__(model, slots, Sampling(5, STOPS), 4, 16)
    assert "searchsorted" in called and not called & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"}


def test_generation_config_gives_stop_ids_and_nothing_else(tiny, model, tmp_path):
    path = shutil.copytree(tiny, tmp_path / "m") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(repetition_penalty=2.0, top_k=1, temperature=0.1)))
    changed = sample(load_model(path.parent, CPU), PROMPTS, KEYS, 2, Sampling(20, Chat(path.parent).stop_ids))
    assert tokens_of(changed) == tokens_of(sample(model, PROMPTS, KEYS, 2, Sampling(20, STOPS)))


@pytest.mark.real_model
def test_real_greedy_equals_generate():
    folder = find_model(SMOL)
    chat, theirs = Chat(folder), oracle(folder)
    prompts = [chat.prompt(Problem(q, "")).ids for q in ("What is 3 + 4?", "Name a prime number larger than ten.")]
    for [a] in sample(load_model(folder, CPU), prompts, KEYS[:2], 1, Sampling(16, chat.stop_ids, temperature=0)):
        expected = theirs.generate(torch.tensor([a.prompt]), do_sample=False, max_new_tokens=16)
        assert a.prompt + a.tokens == expected[0].tolist()
