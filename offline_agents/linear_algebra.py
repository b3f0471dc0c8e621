"""Linear solves and whitening that are safe under vmap."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def _serialise_on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` sequentially under vmap on a CPU.

    jaxlib's batched LAPACK calls wait on their own thread pool, so two of them deadlock two cores.
    """
    sequential = jax.custom_batching.sequential_vmap(function)
    return lambda *arrays: jax.lax.platform_dependent(*arrays, cpu=sequential, default=function)


solve_linear = _serialise_on_cpu(lambda matrix, rhs: jnp.linalg.solve(matrix, rhs))
_eigh = _serialise_on_cpu(lambda matrix: jnp.linalg.eigh(matrix))


def whitener(gram: Array, ridge: Array | float | None = None) -> Array:
    """Returns a whitening matrix T with TTᵀ = (gram + ridge·I)⁻¹.

    Unlike a Cholesky factor, T cannot become NaN through rounding.

    Args:
        gram: A [D, D] symmetric positive semi-definite matrix.
        ridge: The regulariser. If None, directions outside the range of `gram` are dropped.

    Returns:
        T, of shape [D, D].
    """
    eigenvalues, eigenvectors = _eigh(gram)
    if ridge is not None:
        return eigenvectors * jax.lax.rsqrt(jnp.maximum(eigenvalues, 0) + ridge)
    is_spanned = eigenvalues > 1e-6 * eigenvalues.max()
    return eigenvectors * jax.lax.rsqrt(jnp.where(is_spanned, eigenvalues, jnp.inf))
