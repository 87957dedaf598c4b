import math
import random

import pytest
import torch

import bicc
import rcc


def encode(text):
    return [-ord(char) for char in text]  # negative, to tell the wording from the answers


def tensors(seed, noise=0.3):
    torch.manual_seed(seed)
    mask = torch.arange(9) < torch.randint(1, 10, (8, 1))
    old = -torch.rand(8, 9) * 3
    return (old + noise * torch.randn(8, 9)).requires_grad_(), old, mask


def loss(algo, logp, old, advantages, mask, cap=math.inf, beta=0.0, ref=None):
    terms = bicc.surrogate(algo, logp, old, advantages, mask, bicc.OBJECTIVES[algo].clip, cap)[0]
    terms = terms - beta * bicc.kl_penalty(logp, ref, mask) if beta else terms
    return -(bicc.token_shares(algo, mask, len(mask), int(mask.sum()), 12) * terms).sum()


@pytest.mark.parametrize("seed", range(200))
def test_packing_is_fair_keeps_starts_and_fits(seed):
    rng = random.Random(seed)
    answers = [[1000 * i + t for t in range(rng.randrange(30))] for i in range(rng.randrange(8))]
    budget, room = rng.randrange(120), rng.choice([10**6, rng.randrange(160)])
    context, used = bicc.pack_context(answers, budget, room, encode)
    kept = [[token for token in context if token >= 0 and token // 1000 == i] for i in range(len(answers))]
    assert len(context) <= room and used == sum(map(len, kept)) <= budget and bool(context) == bool(used)
    assert [token for token in context if token >= 0] == sorted(sum(kept, []))
    for part, answer in zip(kept, answers, strict=True):
        assert part == answer[: len(part)]
        assert part == answer or len(part) >= max(map(len, kept)) - 1
    if room == 10**6:
        assert used == min(budget, sum(map(len, answers)))


def test_the_context_is_forty_percent_and_stands_before_the_question():
    assert bicc.context_budget(0.4, 39, 24) == 42
    context, _ = bicc.pack_context([[1, 2], [3]], 9, 99, encode)
    assert context == [*encode(bicc.OPENING), 1, 2, *encode(bicc.SEPARATOR), 3, *encode(bicc.CLOSING)]
    prompts = bicc.conditioned_prompts([7, 8, 9], (1, 2), [[4], [1, 2], [3]], [True, False, False], encode, 0.4, 9, 999)
    assert prompts[0] == ([7, *context, 8, 9], 3)


@pytest.mark.parametrize("right", range(1, 8))
def test_the_contrastive_identity(right):
    logp, old, mask = tensors(right)
    is_right, p = torch.arange(8) < right, right / 8
    objective = -loss("grpo", logp, old, torch.div(*rcc.centred_and_std(is_right)), mask)
    margin = bicc.contrastive_margin(logp - old, is_right, mask, (0.2, 0.2))
    assert objective.item() == pytest.approx(math.sqrt(p * (1 - p)) * margin.item(), abs=1e-6)


@pytest.mark.parametrize("poison", [200.0, -200.0, -math.inf, math.inf, math.nan])
@pytest.mark.parametrize("algo", bicc.OBJECTIVES)
def test_padding_reaches_no_gradient(algo, poison):
    logp, old, mask = tensors(0)
    advantages = torch.randn(8)
    dirty, dirty_old = logp.detach().where(mask, poison).requires_grad_(), old.where(mask, -poison)
    clean = loss(algo, logp, old, advantages, mask, 3.0, 0.1, old)
    poisoned = loss(algo, dirty, dirty_old, advantages, mask, 3.0, 0.1, dirty_old)
    assert clean == poisoned and torch.equal(*torch.autograd.grad(clean, logp), *torch.autograd.grad(poisoned, dirty))


@pytest.mark.parametrize("algo", bicc.OBJECTIVES)
def test_a_huge_ratio_stays_finite_under_the_cap(algo):
    logp = torch.zeros(2, 1, requires_grad=True)
    args = (
        torch.full((2, 1), -500.0),
        torch.tensor([1.0, -1.0]),
        torch.ones(2, 1).bool(),
        bicc.OBJECTIVES[algo].clip,
        3.0,
    )
    terms, clipped = bicc.surrogate(algo, logp, *args)
    gradient = torch.autograd.grad(terms.sum(), logp)[0].flatten().tolist()
    own_bounds = {"aspo": ([0, -3], [True, False]), "cispo": ([5, -5], [False, False])}
    assert (gradient, clipped.flatten().tolist()) == own_bounds.get(algo, ([0, 0], [True, True]))


@pytest.mark.parametrize("algo", ["grpo", "gspo", "gmpo"])
def test_each_side_has_its_own_clip_range(algo):
    logp, mask = torch.tensor([[1.0], [-1.0]]), torch.ones(2, 1, dtype=torch.bool)
    terms, clipped = bicc.surrogate(algo, logp, torch.zeros(2, 1), torch.tensor([1.0, -1.0]), mask, (0.1, 0.3))
    expected = [math.exp(0.3), -math.exp(-0.1)] if algo == "gmpo" else [1.3, -0.9]
    assert terms.flatten().tolist() == pytest.approx(expected) and clipped.all()


def test_cispo_bounds_its_weight_on_both_sides_whatever_the_sign():
    logp = torch.tensor([[1.0, -1.0], [1.0, -1.0]], requires_grad=True)
    mask = torch.ones(2, 2, dtype=torch.bool)
    terms, _ = bicc.surrogate("cispo", logp, torch.zeros(2, 2), torch.tensor([1.0, -1.0]), mask, (0.1, 0.3))
    terms.sum().backward()
    assert logp.grad.flatten().tolist() == pytest.approx([1.3, 0.9, -1.3, -0.9])


def test_the_overlong_penalty_covers_the_last_fifth():
    assert bicc.overlong_penalty(torch.tensor([1, 80, 90, 100]), 100).tolist() == [0, 0, -0.5, -1]


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize(
    "algo, theirs", [("grpo", "grpo"), ("drgrpo", "dr_grpo"), ("dapo", "dapo"), ("gspo", "grpo"), ("cispo", "cispo")]
)
def test_loss_and_gradient_equal_trls(tiny, tmp_path, algo, theirs, beta):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    rewards = [1.0, 0, 0, 1, 0, 0, 0, 1]
    config = GRPOConfig(
        output_dir=tmp_path,
        use_cpu=True,
        bf16=False,
        report_to="none",
        loss_type=theirs,
        importance_sampling_level="sequence" if algo == "gspo" else "token",
        scale_rewards="none" if algo == "drgrpo" else "group",
        epsilon={"gspo": 3e-4}.get(algo, 0.2),
        epsilon_high={"gspo": 4e-4, "dapo": 0.28, "cispo": None}.get(algo, 0.2),  # None is TRL's own default
        beta=beta,
        use_bias_correction_kl=False,  # TRL's default multiplies its KL term by ρ
        max_completion_length=12,
        num_generations=8,
        per_device_train_batch_size=8,
    )
    rows = [{"prompt": "a"}] * 8
    trainer = GRPOTrainer(str(tiny), lambda **_: rewards, config, train_dataset=Dataset.from_list(rows))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    their_advantages = trainer._generate_and_score_completions(rows)["advantages"]
    rewards = torch.tensor(rewards)
    if algo == "drgrpo":
        advantages = rcc.centred_advantages(rewards)
    else:  # TRL's std has Bessel's correction and 1e-4 added
        std = rewards.std(correction=0)
        advantages = torch.div(*rcc.centred_and_std(rewards)) * std / (std * math.sqrt(8 / 7) + 1e-4)
    assert torch.allclose(advantages, their_advantages, atol=1e-5)

    for seed in range(5):
        logp, old, mask = tensors(seed, noise={"gspo": 1e-3, "cispo": 2.0}.get(algo, 0.3))
        ref = old - torch.rand(8, 9)
        trainer._get_per_token_logps_and_entropies = lambda *_, logp=logp, **__: (logp, torch.zeros(8, 9), None)
        inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long())
        inputs |= dict(advantages=their_advantages, old_per_token_logps=old, ref_per_token_logps=ref)
        expected = trainer._compute_loss(trainer.model, inputs | dict(num_items_in_batch=mask.sum()))
        actual = loss(algo, logp, old, advantages, mask, beta=beta, ref=ref)
        assert actual.item() == pytest.approx(expected.item(), abs=1e-5)
        assert torch.allclose(*torch.autograd.grad(actual, logp), *torch.autograd.grad(expected, logp), atol=1e-6)
