"""Linear solves for the visitation ratios ζ, and statistics of the resulting row weights."""

import jax.numpy as jnp
from jax import Array


def build_damped_system(matrix: Array, damping: Array) -> Array:
    """Builds the system for argmin ‖Aθ − b‖² + λ²‖θ‖², and for Aᵀ, without squaring A.

    Off-policy, A can be singular. Adding λI would only move the singularity, while this damping
    leaves q at its initial value in the directions that the dataset does not determine.
    """
    rows, columns = (damping * jnp.eye(size) for size in matrix.shape)
    return jnp.block([[columns, matrix.T], [matrix, -rows]])


def compute_effective_size(weights: Array) -> Array:
    """Returns (Σw)²/Σw², the number of equally weighted samples that is as precise (Kish)."""
    scaled = weights / jnp.maximum(weights.max(), 1e-30)
    return scaled.sum() ** 2 / jnp.maximum(scaled @ scaled, 1)
