"""The attack's size in units of the noise, and the allocation of a total budget over time."""

import jax.numpy as jnp
from jax import Array

from certify.smoothing import Smoothed, compute_min_sigma
from offline_agents import Policy


def compute_mu(policy: Policy, radii: Array, norm: str, size: int) -> Array:
    """Returns μ, the largest ‖δ/σ‖₂ in each ball: ε/min σ for ℓ2, and ε·‖1/σ‖₂ for ℓ∞."""
    sigma = compute_min_sigma(policy)
    if norm == "linf" and isinstance(policy, Smoothed):
        sigma = (sigma > 0) / jnp.linalg.norm(1 / policy.mask_trusted(policy.sigma, size, jnp.inf))
    return jnp.where(radii == 0, 0, radii / sigma)


def discretise_budget(mu: Array, level_count: int) -> Array:
    """Returns [..., k]: the μ of a step that spends k to k + 1 parts of the squared budget.

    The step distorts as k + 1 parts and costs k, or spending less than one part would have no
    effect. A single level is therefore the same as a budget for every step.
    """
    return mu[..., None] * jnp.sqrt(jnp.arange(1, level_count + 1) / level_count)


def minimise_over_budget(values: Array) -> Array:
    """Maps [level left, level spent, ...] values to the minimum for each available level."""
    level = jnp.arange(len(values))
    # Spending more than is available repeats the case of spending all of it.
    spent = jnp.minimum(level, level[:, None])
    return values[level[:, None] - spent, spent].min(axis=1) if len(level) > 1 else values[0]
