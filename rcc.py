"""Advantages: GRPO's, and RCC's correction of the baseline by the covariance of reward and confidence.

Every tensor is (..., G), with the G answers of one question on the last axis. This file needs only torch, so it
can be copied into any trainer. The paper gives A; the population covariance and the stopped gradient are ours.
"""

from torch import Tensor


def centred_advantages(rewards: Tensor) -> Tensor:
    """r - mean(r). Taking the first reward away beforehand makes a constant group exactly 0."""
    rewards = rewards if rewards.is_floating_point() else rewards.float()
    shifted = rewards - rewards[..., :1]
    return shifted - shifted.mean(-1, keepdim=True)


def normalised_advantages(rewards: Tensor) -> Tensor:
    """Z = (r - mean(r)) / (std(r) + 1e-6), with the population std."""
    centred = centred_advantages(rewards)
    return centred / (centred.square().mean(-1, keepdim=True).sqrt() + 1e-6)


def covariance(rewards: Tensor, delta: Tensor) -> Tensor:
    """Cov(r, δ) = mean((r - mean(r)) · (δ - mean(δ))), of shape (..., 1)."""
    if rewards.shape != delta.shape:
        raise ValueError(f"rewards {tuple(rewards.shape)} and delta {tuple(delta.shape)} must have the same shape")
    return (centred_advantages(rewards) * centred_advantages(delta.detach())).mean(-1, keepdim=True)


def corrected_advantages(rewards: Tensor, delta: Tensor) -> Tensor:
    """A = r - mean(r) - 2·Cov(r, δ), where δ = log π_θ - log π_ref of each answer.

    With importance weights v = exp(δ) ≈ 1 + δ, the baseline of least variance is
    E[R·v²] / E[v²] ≈ E[R] + 2·Cov(R, δ). Nothing is divided by the std.
    """
    return centred_advantages(rewards) - 2 * covariance(rewards, delta)
