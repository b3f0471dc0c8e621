"""The lowest mean that an attacker can force in one step (Wang's distortion)."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike
from scipy import special

# μ is rounded up to one of these. The slack keeps 0.025/0.1 from exceeding 0.25.
_MU_GRID = np.r_[0:0.1:0.0025, 0.1:1:0.01, 1:3.01:0.05] * (1 + 1e-5)
MAX_UNROLL = 8
_RARE_Z_SCORE = -4.3  # events that are rarer than this get the floor


def distort_probability(probability: ArrayLike, mu: ArrayLike) -> Array:
    """Returns g(p) = Φ(Φ⁻¹(p) + μ), the largest p after a shift of μ (Neyman-Pearson)."""
    return ndtr(ndtri(jnp.clip(probability, 0, 1)) + mu)


def sum_first_axis(values: Array) -> Array:
    """Sums over the first axis. XLA fuses a few additions, but reduces a short axis slowly."""
    return functools.reduce(jnp.add, values) if len(values) <= MAX_UNROLL else values.sum(axis=0)


def compute_mass_below(values: Array, masses: Array) -> Array:
    """Returns, for each value on the first axis, the total mass that sorts before it.

    For a few dozen values, comparing all pairs is faster than XLA's sort on a CPU.
    """
    indices = jnp.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    masses = jnp.broadcast_to(masses, (len(values), *masses.shape[1:]))

    def accumulate(below: Array, other: tuple[Array, Array, Array]) -> tuple[Array, None]:
        value, mass, index = other
        is_below = jnp.where(index < indices, value <= values, (index > indices) & (value < values))
        return below + mass * is_below, None

    zeros = jnp.zeros(values.shape, masses.dtype)
    # Every comparison must be inside a loop of at least two iterations, whose operands are stored.
    # Outside one, XLA may compute a value twice with different rounding, and misrank it.
    divisors = (size for size in range(2, MAX_UNROLL + 1) if len(values) % size == 0)
    unroll = max((size for size in divisors if size < len(values)), default=1)
    return jax.lax.scan(accumulate, zeros, (values, masses, indices), unroll=unroll)[0]


def compute_distorted_mean(
    values: Array, probabilities: Array, mu: ArrayLike, widen: Callable[..., Array] = jnp.asarray
) -> Array:
    """Returns W = Σₖ (g(Pₖ) − g(Pₖ₋₁))·vₖ, for sorted values v ≥ 0 with cumulative mass Pₖ.

    Any missing probability mass has the value 0. `widen` maps an estimated probability to an upper
    bound on the true one.
    """
    below = 1 - probabilities.sum() + compute_mass_below(values, probabilities)
    distorted = distort_probability(widen(below + probabilities), mu)
    return (distorted - distort_probability(widen(below), mu)) @ values


@functools.cache
def build_weight_table(draw_count: int) -> np.ndarray:
    """Returns [μ, k] weights C with Σₖ Cₖ·Binomial(k; m, p) ≥ g(p) for all p and m draws.

    g(k/m) would be optimistic, because g is concave. Shifting k by μ/2 corrects the middle. For the
    tails, C₁ is raised to g's slope at a rare event and Cₘ₋₁ to 1. Any remaining deficit is
    assigned to the floor.
    """
    mu, k = _MU_GRID[:, None], np.arange(draw_count + 1)
    table = special.ndtr(special.ndtri(np.minimum((k + mu / 2) / draw_count, 1)) + mu)
    table = np.maximum(table, np.exp(-mu * _RARE_Z_SCORE - mu**2 / 2) / draw_count).clip(max=1)
    table[1:, -2:] = 1
    table[:, 0] = 0
    z = np.linspace(-8, 6, 1401)
    log_factorials = special.gammaln(k + 1)
    log_choose = log_factorials[-1] - log_factorials - log_factorials[::-1]
    log_p, log_q = special.log_ndtr(z), special.log_ndtr(-z)
    binomial = np.exp(log_choose + np.outer(log_p, k) + np.outer(log_q, k[::-1]))
    ratio = special.ndtr(-z - mu) / np.maximum((1 - table) @ binomial.T, 1e-300)
    deficit = (1 - ratio.min(axis=1, keepdims=True)).clip(min=0) * (mu > 0)
    table += 1.01 * deficit * (1 - table)  # the extra 1% covers the gaps in the grid of p
    return np.r_[table.clip(max=1), np.ones((1, draw_count + 1))]


def get_rank_weights(mu: Array, draw_count: int) -> Array:
    """Returns C₀..Cₘ, the weights of the k lowest of m draws. C₀ is the weight of the floor.

    For μ > 3, all the weight is on the floor.
    """
    row = jnp.sum(~(mu[..., None] <= _MU_GRID.astype(np.float32)), axis=-1)
    return jnp.asarray(build_weight_table(draw_count), jnp.float32)[row]


def compute_effective_mu(cumulative: Array) -> Array:
    """Returns how many standard deviations these weights subtract from normal values.

    It exceeds μ by the cost of the finite number of draws. The quantiles are Blom's scores.
    """
    draw_count = cumulative.shape[-1] - 1
    return -jnp.diff(cumulative) @ ndtri((jnp.arange(draw_count) + 0.625) / (draw_count + 0.25))


def choose_draw_count(mu: float) -> int:
    """Returns enough draws of a continuous action to inflate μ by only about a fifth."""
    return 32 if mu <= 0.501 else 128 if mu <= 1.001 else 256
