"""Fixed features of a state-action pair."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents import Dataset
from offline_agents.normalisation import TransitionEncoder


class FourierFeatures(struct.PyTreeNode):
    """φ(x) = √(2/D)·cos(Wx + b), whose inner products approximate a Gaussian kernel.

    Source: Rahimi and Recht 2007. At `length_scale` 1, a change of one standard deviation in every
    dimension of the state, or of the action, is a distance of 1. Discrete actions are far apart.
    """

    encoder: TransitionEncoder
    frequencies: Array
    phases: Array  # in turns, as are the frequencies

    @classmethod
    def sample(cls, key: Array, dataset: Dataset, size: int, length_scale: float) -> Self:
        action_size = dataset.num_actions or dataset.action.shape[1]
        scales = jnp.append(
            jnp.full(dataset.observation_size, dataset.observation_size**-0.5 / length_scale),
            jnp.full(action_size, 3.0 if dataset.num_actions else action_size**-0.5 / length_scale),
        )
        frequency_key, phase_key = jax.random.split(key)
        frequencies = scales[:, None] * jax.random.normal(frequency_key, (len(scales), size))
        phases = jax.random.uniform(phase_key, (size,))
        return cls(TransitionEncoder.fit(dataset), frequencies / (2 * jnp.pi), phases)

    def __call__(self, state: Array, action: Array) -> Array:
        turns = self.encoder(state, action) @ self.frequencies + self.phases
        return (2 / len(self.phases)) ** 0.5 * _approximate_cosine(turns)


def _approximate_cosine(turns: Array) -> Array:
    """Returns cos(2π·turns) to 4e-6. XLA's cosine is not vectorised on CPUs, and is far slower."""
    angle = 2 * jnp.pi * (0.25 - jnp.abs(turns - jnp.floor(turns + 0.5)))
    square = angle * angle
    return angle * (1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72))))


class TableFeatures(struct.PyTreeNode):
    """One indicator for each pair of a known state and a discrete action; zero for any other."""

    states: Array
    num_actions: int = struct.field(pytree_node=False)

    def __call__(self, state: Array, action: Array) -> Array:
        matches = (self.states == state).all(axis=1)
        return jnp.outer(matches, jax.nn.one_hot(action, self.num_actions)).ravel()
