"""Advantages: GRPO's, and RCC's correction of the baseline by the covariance of reward and confidence.

Rewards and δ are (..., G), with the G answers of one question on the last axis. This file needs only torch, so any
trainer can use it. The paper gives δ and A; the mean over tokens and the stopped gradient are ours.
"""

from typing import Literal

import torch
from torch import Tensor

Delta = Literal["mean", "sum", "conditioned", "zero"]
Against = Literal["ref", "old"]
Pool = Literal["group", "step"]


def confidence(logp: Tensor, ref_logp: Tensor, mask: Tensor, kind: Delta = "mean") -> Tensor:
    """δ = log π_θ - log π_ref of each answer, from its tokens' log-probs: (N, L) -> (N,).

    "sum" is the paper's. For "conditioned", `logp` is taken with BiCC's context. "zero" is a control that leaves
    A = r - mean(r). π_old can stand in for π_ref.
    """
    delta = (logp - ref_logp).detach().where(mask, 0).sum(-1)
    if kind == "zero":
        return torch.zeros_like(delta)
    if kind == "sum":
        return delta
    return delta / mask.sum(-1).clamp(min=1)


def centred_advantages(rewards: Tensor) -> Tensor:
    """r - mean(r), in fp32.

    The first reward is taken away beforehand, in fp64. So a constant group gives exactly 0, and rewards that are
    large and close stay apart.
    """
    rewards = rewards.double()
    shifted = (rewards - rewards[..., :1]).float()
    return shifted - shifted.mean(-1, keepdim=True)


def covariance(rewards: Tensor, delta: Tensor) -> Tensor:
    """Cov(r, δ) = mean((r - mean(r)) · (δ - mean(δ))), of shape (..., 1)."""
    if rewards.shape != delta.shape:
        raise ValueError(f"rewards {tuple(rewards.shape)} and delta {tuple(delta.shape)} must have the same shape")
    return (centred_advantages(rewards) * centred_advantages(delta.detach())).mean(-1, keepdim=True)


def pooled_covariance(rewards: Tensor, delta: Tensor) -> Tensor:
    """One Cov(r, δ) for all the answers of all groups, around their common means."""
    return covariance(rewards.flatten(), delta.flatten())


def corrected_advantages(rewards: Tensor, delta: Tensor, cov: Tensor | None = None) -> Tensor:
    """A = r - mean(r) - 2·Cov(r, δ), where δ = log π_θ - log π_ref of each answer.

    With importance weights v = exp(δ) ≈ 1 + δ, the baseline of least variance is
    E[R·v²] / E[v²] ≈ E[R] + 2·Cov(R, δ). Nothing is divided by the std. Cov is each group's, unless `cov` gives one.
    """
    if cov is None:
        cov = covariance(rewards, delta)
    return centred_advantages(rewards) - 2 * cov


def centred_and_std(rewards: Tensor, delta: Tensor | None = None, cov: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """r - baseline, and what to divide it by. GRPO divides by the population std. Giving δ turns RCC on, with 1."""
    if delta is not None:
        return corrected_advantages(rewards, delta, cov), torch.ones_like(delta)
    centred = centred_advantages(rewards)
    std = centred.square().mean(-1, keepdim=True).sqrt()
    return centred, torch.where(std > 0, std + 1e-6, 1)  # under another baseline, equal rewards still have an advantage
