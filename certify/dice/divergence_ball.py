"""Worst-case sample weights within a divergence ball (Dai et al. 2020, CoinDICE)."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from certify.numerics import bisect


def _solve_kl(losses: Array, radius: ArrayLike) -> Array:
    def compute_weights(log_slope: Array) -> Array:
        return len(losses) * jax.nn.softmax(-jnp.exp(log_slope) * losses)

    def is_inside(log_slope: Array) -> Array:
        weights = compute_weights(log_slope)
        return 2 * jnp.mean(xlogy(weights, weights) - (weights - 1)) <= radius

    return compute_weights(bisect(is_inside, -15, 15)[1])


def _solve_chi2(losses: Array, radius: ArrayLike) -> Array:
    def compute_weights(log_level: Array) -> Array:
        gaps = jnp.maximum(jnp.exp(log_level) - (losses - losses.min()), 0)
        return gaps / gaps.mean()

    def is_outside(log_level: Array) -> Array:
        return jnp.mean((compute_weights(log_level) - 1) ** 2) > radius

    return compute_weights(bisect(is_outside, -15, 15)[0])


DIVERGENCES: dict[str, Callable[[Array, ArrayLike], Array]] = {"kl": _solve_kl, "chi2": _solve_chi2}


def compute_worst_case_weights(losses: Array, radius: ArrayLike, divergence: str = "kl") -> Array:
    """Returns the weights w ≥ 0 with mean 1 and D(w) ≤ radius that minimise mean(w·ℓ).

    For "kl", D = 2·mean(w ln w − w + 1), and w ∝ exp(−ℓ/η).
    For "chi2", D = mean((w − 1)²), and w ∝ max(η − ℓ, 0).
    """
    chex.assert_rank(losses, 1)
    centred = losses - losses.mean()
    scale = jnp.abs(centred).max()
    return DIVERGENCES[divergence](centred / jnp.where(scale > 0, scale, 1), radius)
