"""Bisection and Student's t quantiles that support jit and vmap."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc
from jax.typing import ArrayLike


def bisect(
    predicate: Callable[[Array], Array], low: ArrayLike, high: ArrayLike, iteration_count: int = 32
) -> tuple[Array, Array]:
    """Narrows [low, high] around the point where `predicate` changes from true to false."""

    def halve(bracket: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        middle = (bracket[0] + bracket[1]) / 2
        is_low = predicate(middle)
        return (jnp.where(is_low, middle, bracket[0]), jnp.where(is_low, bracket[1], middle)), None

    bracket = jnp.asarray(low, jnp.float32), jnp.asarray(high, jnp.float32)
    return jax.lax.scan(halve, bracket, length=iteration_count)[0]


def compute_t_quantile(alpha: ArrayLike, degrees: ArrayLike) -> Array:
    """Returns the t for which P(|T| > t) = alpha under Student's distribution, elementwise.

    The degrees of freedom are capped where float32 loses accuracy, which only widens intervals.
    """
    tail, capped = jnp.broadcast_arrays(alpha, jnp.minimum(degrees, 300.0))

    def is_too_small(log_t: Array) -> Array:
        return betainc(capped / 2, 0.5, capped / (capped + jnp.exp(2 * log_t))) > tail

    return jnp.exp(bisect(is_too_small, jnp.full_like(tail, -10), jnp.full_like(tail, 20))[1])
