"""Converts observations and actions between the environment's units and the networks'."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offline_agents.datasets.dataset import Dataset


class Normaliser(struct.PyTreeNode):
    """Standardises each dimension. A constant dimension is only centred."""

    mean: Array
    scale: Array

    @classmethod
    def fit(cls, values: Array) -> "Normaliser":
        # Rounding gives a constant column a tiny nonzero std, so constancy is tested exactly.
        is_varying = values.max(axis=0) > values.min(axis=0)
        mean = jnp.where(is_varying, values.mean(axis=0), values[0])
        return cls(mean, jnp.where(is_varying, values.std(axis=0), 1.0))

    def __call__(self, values: Array) -> Array:
        return (values - self.mean) / self.scale

    def denormalise(self, values: Array) -> Array:
        return values * self.scale + self.mean


class ActionRange(struct.PyTreeNode):
    """Maps continuous actions between [low, high] and the networks' range, [-1, 1]."""

    low: Array
    high: Array

    def to_unit(self, action: Array) -> Array:
        """Maps [low, high] to [-1, 1]."""
        width = jnp.where(self.high > self.low, self.high - self.low, 1.0)
        return (2 * action - self.low - self.high) / width

    def from_unit(self, action: Array) -> Array:
        """Maps [-1, 1] to [low, high], and clips the result."""
        scaled = (self.low + self.high + action * (self.high - self.low)) / 2
        return scaled.clip(self.low, self.high)


def fit_robust_normaliser(values: Array) -> Normaliser:
    """Fits a Normaliser to winsorised `values`, as one outlier would inflate the scale."""
    # A golden-ratio sequence, as a fixed stride could select the same timestep of every episode.
    indices = (np.arange(8192) * 0.6180339887 % 1 * len(values)).astype(int)
    sample = values[indices] if len(values) > len(indices) else values
    low, high = jnp.quantile(sample, jnp.array([0.001, 0.999]), axis=0)
    return Normaliser.fit(jnp.where(low < high, jnp.clip(values, low, high), values))


class TransitionEncoder(struct.PyTreeNode):
    """Concatenates a standardised state and a standardised or one-hot action."""

    states: Normaliser
    actions: Normaliser
    action_range: tuple[Array, Array] | None  # continuous actions are clipped to it
    num_actions: int | None = struct.field(pytree_node=False)

    @classmethod
    def fit(cls, dataset: Dataset, *, is_robust: bool = True) -> "TransitionEncoder":
        """Fits robust statistics or, without `is_robust`, plain ones and the actions' range."""
        action = jnp.float32(dataset.action)
        fit = fit_robust_normaliser if is_robust else Normaliser.fit
        action_range = None if is_robust else (action.min(axis=0), action.max(axis=0))
        return cls(fit(dataset.observation), fit(action), action_range, dataset.num_actions)

    @property
    def observation_size(self) -> int:
        return self.states.mean.shape[-1]

    def encode_action(self, action: Array) -> Array:
        if self.num_actions:
            return jax.nn.one_hot(action, self.num_actions)
        return self.actions(jnp.clip(action, *self.action_range or ()))

    def __call__(self, state: Array, action: Array) -> Array:
        return jnp.concatenate([self.states(state), self.encode_action(action)], axis=-1)
