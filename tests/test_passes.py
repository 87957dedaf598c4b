import random

import pytest
import torch
from tiny import CPU, oracle, oracle_logp, relative_error, write_model

from engine.kernels import attach_kernels
from engine.passes import _padded_micro_batches, micro_batches, run_passes
from engine.tree import count_tokens
from pretrained import load_model
from pretrained.decoder import hub_tensors


@pytest.mark.parametrize("seed", range(50))
def test_micro_batches_cover_each_row_once_within_the_budget(seed):
    rng = random.Random(seed)
    prefixes = [[n] * n for n in rng.choices([3, 9, 20], k=14)]
    answers, budget = [rng.choices(range(3), k=rng.randint(1, 20)) for _ in prefixes], rng.randint(1, 150)
    batches = list(micro_batches(range(14), prefixes, answers, budget))
    assert sorted(sum(batches, [])) == list(range(14))
    for rows in batches:
        texts = [prefixes[r] + answers[r] for r in rows]
        beginnings = {tuple(text[: i + 1]) for text in texts for i in range(len(text))}
        assert count_tokens(texts) == len(beginnings) and (len(rows) == 1 or len(beginnings) <= budget)


def test_groups_fill_a_micro_batch_with_their_shared_opening_counted_once():
    prefixes = [[1] * 32 + [row] for row in range(8)]  # a further row costs 1 + 7 tokens, and 32 / 16
    assert [len(rows) for rows in micro_batches(range(8), prefixes, [[0] * 7] * 8, 40 + 2 * 10)] == [3, 3, 2]


def test_answers_that_open_alike_share_a_micro_batch():
    answers = [[7] * 50 + [row] for row in range(8)]
    assert len(list(micro_batches(range(8), [[1, 2]] * 8, answers, 90))) == 1


@pytest.mark.parametrize(
    "prefix, lengths, budget, sizes",
    [(10, [90, 10, 80, 20, 70, 30, 60, 40], 350, [200, 200]), (500, [40] * 7 + [740], 1280, [280, 740])],
)
def test_a_group_over_the_budget_is_cut_once_and_evenly(prefix, lengths, budget, sizes):
    batches = micro_batches(range(8), [[1] * prefix] * 8, [[row] * n for row, n in enumerate(lengths)], budget)
    assert sorted(sum(lengths[row] for row in rows) for rows in batches) == sizes


@pytest.mark.parametrize("seed", range(10))
def test_a_padded_batch_fits_the_budget_at_its_longest_row(seed):
    rng = random.Random(seed)
    texts = [([1] * rng.randint(1, 20), [2] * rng.randint(1, 60)) for _ in range(20)]
    batches = _padded_micro_batches(texts, 200)
    assert sorted(sum(batches, [])) == list(range(20)) and len(batches) < 15
    assert all(len(rows) * max(len(sum(texts[row], [])) for row in rows) <= 200 for rows in batches)


def test_splitting_a_group_reads_each_answer_a_few_times_whatever_its_size():
    class Counted(list):
        reads = 0

        def __getitem__(self, row):
            self.reads += 1
            return super().__getitem__(row)

    for size in (128, 1024):
        answers = Counted([row] * (30 + row % 20) for row in range(size))
        assert len(list(micro_batches(range(size), [[1] * 20] * size, answers, 120))) > size / 3
        assert answers.reads < 50 * size


def backward(model, prefixes, answers, budget):
    """Row r's log-probs count r + 1 times."""
    plan = list(micro_batches(range(len(answers)), prefixes, answers, budget))
    passes = [[prefixes[r] for r in rows] for rows in plan]

    def loss_of(i, cache):
        logp = model(passes[i], [answers[r] for r in plan[i]], 0.7, prefix_cache=cache)
        return logp.sum(1) @ (torch.tensor(plan[i]) + 1.0)

    return run_passes(model, passes, loss_of)


def groups(rng):
    """Prefixes that overlap, nest or are one token long, each with up to five answers."""
    draw = lambda low, high: rng.choices(range(4), k=rng.randint(low, high))  # noqa: E731
    pool = [draw(1, 1), draw(2, 2), *([9, 8] + draw(0, 12) for _ in range(3))]
    prefixes = [prefix for prefix in [*pool, pool[-1] + draw(1, 3)] for _ in range(rng.randint(2, 5))]
    return prefixes, [draw(1, 12) for _ in prefixes]


@pytest.mark.parametrize("seed", range(24))
def test_cached_prefixes_give_the_gradient_of_separate_passes(tmp_path, seed):
    rng = random.Random(seed)
    write_model(tmp_path, ["llama", "qwen2", "qwen3", "phi3"][seed % 4], seed, tie_word_embeddings=seed % 3 == 0)
    ours, theirs = load_model(tmp_path, CPU), oracle(tmp_path)
    theirs.get_input_embeddings().padding_idx = None
    ours.activation_checkpointing = seed % 8 >= 4
    if seed < 16:
        attach_kernels(ours)
    prefixes, answers = groups(rng)
    loss = backward(ours, prefixes, answers, rng.randint(1, 30))
    rows = enumerate(zip(prefixes, answers, strict=True))
    expected = sum((r + 1) * oracle_logp(theirs, prefix, answer, 0.7).sum() for r, (prefix, answer) in rows)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for p in ours.parameters():
        p.data = p.grad
    for name, gradient in hub_tensors(ours, tmp_path):
        assert relative_error(gradient, theirs.get_parameter(name).grad) < 1e-4, name


def test_a_cached_prefix_meets_the_layers_once_however_many_parts_it_has(tiny):
    model, seen = load_model(tiny, CPU), []
    model.blocks[0].qkv.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    backward(model, [[1] * 31] * 5, [[row] * 10 for row in range(5)], 45)
    assert seen == [30, *[10] * 5]


@pytest.mark.parametrize("trained", ["", "blocks.1", "head", "blocks.0.attn_norm"])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_cutting_works_with_frozen_layers_and_in_bf16(tmp_path, trained, dtype, tolerance):
    gradients, source = [], write_model(tmp_path, tie_word_embeddings=trained != "head")
    for budget in (1, 9999):
        model = load_model(source, CPU)
        model.compute_dtype = dtype
        for name, p in model.named_parameters():
            p.requires_grad_(name.startswith(trained))
        backward(model, *groups(random.Random(0)), budget)
        assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert relative_error(*gradients) < tolerance
