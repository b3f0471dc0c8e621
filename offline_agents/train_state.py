"""A network's parameters, optimiser state and target parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.typing import ArrayLike


def _scale_by_muon(gradient: Array, momentum: Array, step_count: Array) -> Array:
    """Returns Muon's direction for one matrix (Jordan et al. 2024).

    Its momentum is Adam's first moment, so checkpoints do not depend on optax's state classes.
    """
    muon = optax.contrib.scale_by_muon(beta=0.9)
    state = muon.init(gradient)._replace(count=step_count, mu=momentum)
    return muon.update(gradient, state)[0] * max(1, gradient.shape[1] / gradient.shape[0]) ** 0.5


def update_ema(average: Any, params: Any, step: Array, min_step_size: ArrayLike) -> Any:
    """Updates an exponential moving average that at first spans only a tenth of the steps.

    A short run would otherwise keep much of its initialisation.
    """
    return optax.incremental_update(params, average, jnp.maximum(min_step_size, 10 / (10 + step)))


class TrainState(struct.PyTreeNode):
    """Parameters, their Adam moments, and optionally target parameters (a Polyak average)."""

    params: Any
    moments: Any
    target: Any = None

    @classmethod
    def create(cls, params: Any, *, with_target: bool = False) -> "TrainState":
        return cls(params, optax.scale_by_adam().init(params), params if with_target else None)

    def apply_gradient_step(
        self,
        loss_function: Callable[..., Array],
        *args: Any,
        learning_rate: ArrayLike,
        max_norm: ArrayLike | None = None,
        muon: bool = False,
    ) -> tuple["TrainState", Array]:
        """Takes one optimiser step on `loss_function(params, *args)`, and returns the loss too."""
        loss, gradients = jax.value_and_grad(loss_function)(self.params, *args)
        return self.apply_gradients(gradients, learning_rate, max_norm, muon), loss

    def apply_gradients(
        self, gradients: Any, learning_rate: ArrayLike, max_norm: ArrayLike | None, muon: bool
    ) -> "TrainState":
        """Takes one Adam step or, with `muon`, a Muon step for matrices.

        `max_norm` limits the global norm of the gradients.
        """
        if max_norm is not None:
            gradients, _ = optax.clip_by_global_norm(max_norm).update(gradients, ())
        direction, moments = optax.scale_by_adam().update(gradients, self.moments)
        if muon:
            count = self.moments.count
            direction = jax.tree.map(
                lambda g, mu, adam: _scale_by_muon(g, mu, count) if g.ndim == 2 else adam,
                gradients,
                self.moments.mu,
                direction,
            )
        params = optax.tree.add_scale(self.params, -jnp.asarray(learning_rate), direction)
        return self.replace(params=params, moments=moments)

    def update_target(self, step_size: ArrayLike) -> "TrainState":
        """Sets target ← step_size·params + (1 − step_size)·target."""
        return self.replace(target=optax.incremental_update(self.params, self.target, step_size))
