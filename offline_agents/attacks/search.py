"""Optimisers that maximise an objective over the unit ball."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.errors import InputError
from offline_agents.training import static_field

Objective = Callable[[Array], Array]
NORMS = ("linf", "l2")


def sample_unit_ball(key: Array, shape: tuple[int, ...], norm: str) -> Array:
    if norm not in NORMS:
        raise InputError(f"norm is {norm!r}, but must be one of {', '.join(NORMS)}.")
    if norm == "linf":
        return jax.random.uniform(key, shape, minval=-1)
    # Dropping two coordinates of a point on a sphere leaves a uniform point in the ball.
    normals = jax.random.normal(key, (*shape[:-1], shape[-1] + 2))
    return normals[..., 2:] / jnp.linalg.norm(normals, axis=-1, keepdims=True)


class RandomSearch(struct.PyTreeNode):
    """Selects the best of several uniform samples from the unit ball, as in the DMBP paper.

    Attributes:
        candidates: The number of samples.
        norm: The norm of the ball: "linf" or "l2".
    """

    candidates: int = static_field(20)
    norm: str = static_field("linf")

    def __call__(self, key: Array, objective: Objective, size: int) -> Array:
        """Maximises an objective over the unit ball.

        Args:
            key: A PRNG key.
            objective: Maps a [size] offset to a scalar.
            size: The dimension of the ball.

        Returns:
            The best offset found, of shape [size].

        Raises:
            InputError: If `norm` is unknown.
        """
        offsets = sample_unit_ball(key, (self.candidates, size), self.norm)
        return offsets[jax.vmap(objective)(offsets).argmax()]


class PGD(RandomSearch):
    """Projected gradient ascent from the result of `RandomSearch`. It returns the best iterate.

    Attributes:
        steps: The number of gradient steps.
    """

    steps: int = static_field(10)

    def __call__(self, key: Array, objective: Objective, size: int) -> Array:
        def take_step(offset: Array, step_size: Array) -> tuple[Array, Any]:
            value, gradient = jax.value_and_grad(objective)(offset)
            return self._ascend(offset, jnp.nan_to_num(gradient), step_size), (offset, value)

        start = super().__call__(key, objective, size)
        # Large steps cross the ball and small ones converge. The last iteration only evaluates.
        step_sizes = jnp.geomspace(1, 0.05, self.steps + 1)
        offsets, values = jax.lax.scan(take_step, start, step_sizes)[1]
        return offsets[values.argmax()]

    def _ascend(self, offset: Array, gradient: Array, step_size: Array) -> Array:
        """Takes a steepest-ascent step in `norm`, and projects onto the unit ball."""
        if self.norm == "linf":
            return (offset + step_size * jnp.sign(gradient)).clip(-1, 1)
        moved = offset + step_size * gradient / jnp.maximum(jnp.linalg.norm(gradient), 1e-20)
        return moved / jnp.maximum(jnp.linalg.norm(moved), 1)
