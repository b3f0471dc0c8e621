"""Bounds from rollouts of the smoothed agent. They also hold for agents with memory.

All are computed on the host in float64, because μ√H reaches far into the normal tails. Here μ is
radius/σ, H is the number of steps, and α is 1 − confidence.
"""

import chex
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from offline_agents import Dataset


def reward_table(rollouts: Dataset, steps: int, floor: float) -> np.ndarray:
    """Arranges the rewards of `rollouts` by episode and timestep.

    Args:
        rollouts: Episodes of at most `steps` steps.
        steps: The horizon H.
        floor: The lowest possible reward.

    Returns:
        An [episodes, steps] array, padded with 0 after a termination and `floor` after a
        truncation.
    """
    rewards = np.outer(np.where(rollouts.is_episode_truncated, floor, 0.0), np.ones(steps))
    rewards[np.asarray(rollouts.episode), np.asarray(rollouts.timestep)] = rollouts.reward
    return rewards


def _compute_trajectory_mu(mu: ArrayLike, steps: ArrayLike, total: bool) -> np.ndarray:
    return np.multiply.outer(mu, np.sqrt(np.minimum(steps, 1) if total else steps))


def _bound_means(samples: np.ndarray, floor: float, mu: np.ndarray, alpha: float) -> np.ndarray:
    """Returns floor + ∫ Φ(Φ⁻¹(P(X > y) − ε) − μ) dy for each column X; ε is the DKW margin."""
    count = len(samples)
    margin = np.sqrt(np.log(1 / min(alpha, 0.5)) / (2 * count))
    survival = np.maximum(np.arange(count, 0, -1) / count - margin, 0)
    widths = np.diff(np.sort(samples, axis=0), axis=0, prepend=floor)
    return floor + np.sum(special.ndtr(special.ndtri(survival) - mu[..., None]) * widths.T, axis=-1)


def policy_smoothing(
    rewards: np.ndarray,
    mu: ArrayLike,
    *,
    floor: float,
    discount: float = 1.0,
    confidence: float = 0.95,
    total: bool = False,
) -> np.ndarray:
    """Bounds E Σ γᵗ rₜ under attack from below (Kumar et al., arXiv 2106.11420).

    With γ < 1 and a budget for each step, every step's reward is bounded separately at μ√(t + 1),
    with α split over the steps. Otherwise the whole return is bounded, at μ√H or the total budget.

    Args:
        rewards: [episodes, H] rewards, from `reward_table`.
        mu: radius/σ, of any shape R.
        floor: The lowest possible reward.
        discount: The discount factor γ.
        confidence: The probability 1 − α with which the bound holds.
        total: Whether `mu` is a budget for the whole episode rather than for each step.

    Returns:
        The [R] lower bounds.
    """
    chex.assert_rank(rewards, 2)
    steps, alpha = rewards.shape[1], 1 - confidence
    weights = discount ** np.arange(steps)
    if total or discount == 1:
        returns = (rewards @ weights)[:, None]
        trajectory_mu = _compute_trajectory_mu(mu, [steps], total)
        return _bound_means(returns, floor * weights.sum(), trajectory_mu, alpha)[..., 0]
    trajectory_mu = _compute_trajectory_mu(mu, np.arange(1, steps + 1), total)
    return _bound_means(rewards, floor, trajectory_mu, alpha / steps) @ weights


def crop_mean(
    returns: np.ndarray,
    mu: ArrayLike,
    *,
    steps: int,
    return_range: tuple[float, float],
    confidence: float = 0.95,
    total: bool = False,
) -> np.ndarray:
    """Bounds the mean return under attack from below, as CROP does (arXiv 2106.09292).

    The bound is mean − b·√(ln(1/α)/2m) − b·√(2/π)·μ√H, for m returns in a range of width b.

    Args:
        returns: [m] episode returns.
        mu: radius/σ, of any shape R.
        steps: The horizon H.
        return_range: The lowest and highest possible return.
        confidence: The probability 1 − α with which the bound holds.
        total: Whether `mu` is a budget for the whole episode rather than for each step.

    Returns:
        The [R] lower bounds.
    """
    chex.assert_size(returns, len(returns))
    floor, ceiling = return_range
    sampling_margin = np.sqrt(np.log(1 / (1 - confidence)) / (2 * len(returns)))
    attack_margin = np.sqrt(2 / np.pi) * _compute_trajectory_mu(mu, steps, total)
    return np.maximum(returns.mean() - (ceiling - floor) * (sampling_margin + attack_margin), floor)


def crop_percentile(
    returns: np.ndarray,
    mu: ArrayLike,
    *,
    steps: int,
    level: float = 0.5,
    confidence: float = 0.95,
    total: bool = False,
) -> np.ndarray:
    """Bounds a quantile of the return under attack by an order statistic, as CROP does.

    The bound is the k-th smallest return, for the largest k with BinomialCDF(k − 1; m, p′) ≤ α,
    where p′ = Φ(Φ⁻¹(level) − μ√H).

    Args:
        returns: [m] episode returns.
        mu: radius/σ, of any shape R.
        steps: The horizon H.
        level: The quantile's level, between 0 and 1.
        confidence: The probability 1 − α with which the bound holds.
        total: Whether `mu` is a budget for the whole episode rather than for each step.

    Returns:
        The [R] lower bounds; −∞ where no k satisfies the condition.
    """
    chex.assert_rank(np.asarray(returns), 1)
    shifted_level = special.ndtr(special.ndtri(level) - _compute_trajectory_mu(mu, steps, total))
    cdf = special.bdtr(np.arange(len(returns)), len(returns), shifted_level[..., None])
    return np.append(-np.inf, np.sort(returns))[np.sum(cdf <= 1 - confidence, axis=-1)]
