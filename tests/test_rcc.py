import numpy as np
import pytest
import torch

from rcc import centred_advantages, centred_and_std, corrected_advantages


def test_any_leading_shape_equals_numpy_per_group():
    torch.manual_seed(0)
    rewards, delta = torch.rand(3, 2, 8), torch.randn(3, 2, 8, requires_grad=True)
    ours = corrected_advantages(rewards, delta)
    assert not ours.requires_grad
    for r, d, a in zip(*(x.detach().view(-1, 8).numpy() for x in (rewards, delta, ours)), strict=True):
        assert np.allclose(a, r - r.mean() - 2 * np.cov(r, d, bias=True)[0, 1], atol=1e-6)


@pytest.mark.parametrize("size", [2, 3, 7, 8, 13])
@pytest.mark.parametrize("value", [0.0, 0.1, 0.2, 1.0, -123.456])
def test_a_constant_group_gives_exactly_zero(size, value):
    rewards = torch.full((size,), value)
    for advantages in (centred_advantages(rewards), torch.div(*centred_and_std(rewards))):
        assert not advantages.any()
    assert not corrected_advantages(rewards, torch.randn(size)).any()


@pytest.mark.parametrize("seed", range(5))
def test_the_baseline_approaches_the_exact_one_quadratically(seed):
    torch.manual_seed(seed)
    rewards, direction = torch.tensor([1, 1, 1, 0, 0, 0, 0, 0]).double(), torch.randn(8).double()
    errors, plain_errors = [], []
    for scale in (1e-1, 1e-2, 1e-3):
        v = (scale * direction).exp()
        exact = (rewards * v**2).mean() / (v**2).mean()
        errors.append(abs(rewards[0] - corrected_advantages(rewards, scale * direction)[0] - exact))
        plain_errors.append(abs(rewards.mean() - exact))
    assert errors[2] < errors[1] / 50 < errors[0] / 1000 and errors[2] < plain_errors[2] / 20


@pytest.mark.parametrize("right", [1, 4, 6])
@pytest.mark.parametrize("gap", [-3.0, 0.3, 3.0])
def test_closed_form_for_binary_rewards(right, gap):
    rewards, p = torch.arange(8) < right, right / 8
    advantages = corrected_advantages(rewards, gap * rewards - 0.7)
    assert advantages[0] == pytest.approx((1 - p) * (1 - 2 * p * gap), abs=1e-6)
    assert advantages[-1] == pytest.approx(-p * (1 + 2 * (1 - p) * gap), abs=1e-6)


def test_equal_rewards_are_not_divided_by_almost_zero():
    assert centred_and_std(torch.tensor([[1.0, 1.0], [0.0, 1.0]]))[1].flatten().tolist() == pytest.approx([1, 0.500001])


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="same shape"):
        corrected_advantages(torch.zeros(8), torch.zeros(8, 1))
