"""The lift, which converts a smoothed policy's clean lower bound to a bound under attack."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr
from jax.typing import ArrayLike

from certify.margins import STATUS_PRIORITY, select_status
from certify.numerics import bisect
from certify.results import Certificate, Interval, Status, is_vacuous
from certify.smoothing import describe_trusted_dimensions

# Early steps are separate. Later ones form blocks, which get their last step's attack budget.
_BLOCK_EDGES = np.append(np.arange(2048), np.geomspace(2048, 2**24, 1024).round())
# The lift is steepest near 1, so this is subtracted in case float32 rounded the value up.
_ROUNDING = 5e-7
CLAIM = "mean per-step value; l2 attack at every step{}; no horizon; asymptotic"


def lift_normalised_value(value: ArrayLike, mu: ArrayLike, discount: ArrayLike) -> Array:
    """Returns the lowest value under attack, for rewards in [0, 1] and a clean `value`.

    With wₜ = (1 − γ)γᵗ and μₜ = μ√(t + 1), it minimises Σ wₜ Φ(zₜ − μₜ) subject to Σ wₜ Φ(zₜ) =
    value, which zₜ = u/μₜ + μₜ/2 solves. The bound on each step is the adaptive Neyman-Pearson
    lemma of Kumar, Levine and Feizi (arXiv 2106.11420).
    """
    edges = jnp.asarray(_BLOCK_EDGES, jnp.float32)
    tail_mass = jnp.power(discount, edges)
    weights = tail_mass[:-1] * (1 - jnp.power(discount, jnp.diff(edges)))
    root_steps = jnp.sqrt(edges[1:])

    def compute_z(scaled_u: Array) -> Array:  # u = μ·sinh(scaled_u) spans every scale
        return jnp.sinh(scaled_u) / root_steps + mu * root_steps / 2

    target = value - tail_mass[-1] - _ROUNDING
    scaled_u, _ = bisect(lambda x: jnp.sum(weights * ndtr(compute_z(x))) <= target, -60, 60)
    attacked = jnp.sum(weights * ndtr(compute_z(scaled_u) - mu * root_steps))
    return jnp.where(mu == 0, value, jnp.where(target > 0, jnp.minimum(attacked, value), 0))


@jax.jit
def lift(interval: Interval, radii: ArrayLike) -> Certificate:
    """Certifies ℓ2 attacks at every step from an interval for the clean value.

    All radii share the interval, so their bounds hold together at its confidence.

    Args:
        interval: An interval for a smoothed policy's infinite-horizon value.
        radii: Attack radii of any shape R, in the unit of the policy's `sigma`.

    Returns:
        A `Certificate` with [R] bounds and statuses.
    """
    radius = jnp.asarray(radii, jnp.float32)
    range_width = interval.ceiling - interval.floor
    value = (interval.lower - interval.floor) / jnp.where(range_width > 0, range_width, 1)
    mu = radius / interval.sigma
    lifted = jnp.vectorize(lift_normalised_value)(value, mu, interval.discount)
    lower = jnp.minimum(interval.floor + range_width * lifted, interval.lower)
    lower = jnp.where(radius == 0, interval.lower, lower)

    faults = {status: interval.status == status for status in STATUS_PRIORITY}
    faults[Status.INVALID_INPUT] |= ~((radius >= 0) & jnp.isfinite(radius)) | bool(interval.horizon)
    faults[Status.NOT_SMOOTHED] |= (radius > 0) & ~(interval.sigma > 0)
    faults[Status.NOT_FINITE] |= ~jnp.isfinite(lower) & (interval.status == Status.OK)
    faults[Status.VACUOUS] |= is_vacuous(lower, interval.floor, interval.ceiling)
    status = select_status(faults)
    return Certificate(
        lower=jnp.where(status == Status.OK, lower, -jnp.inf),
        radius=radius,
        status=status,
        sigma=interval.sigma,
        confidence=interval.confidence,
        horizon=jnp.full_like(interval.sigma, jnp.inf),
        claim=CLAIM.format(describe_trusted_dimensions(interval.trusted)),
        guarantee="asymptotic",
    )
