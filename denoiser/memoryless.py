"""A denoiser of single observations. It keeps a policy Markov, so offline certificates apply."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from denoiser.base import Belief, Denoiser
from denoiser.learner import DenoiserLearner
from offline_agents import Dataset
from offline_agents.networks import MLP, apply_mlp
from offline_agents.normalisation import TransitionEncoder

SIGMA_RANGE = 0.02, 2.0  # of the training noise, in standard deviations of the dataset
MISSING_PROBABILITY = 0.03  # of each value, in training


class MemorylessDenoiser(Denoiser):
    """E[z | y] = c·y + √(1 − c)·network, for the standardised state z and observation y.

    c = 1/(1 + σ²) is each dimension's signal fraction. It is 0 for a missing value.
    """

    params: Any

    def estimate_state(self, observation: Array, signal_fraction: Array) -> Array:
        posterior_std = jnp.sqrt(1 - signal_fraction)
        inputs = jnp.sqrt(signal_fraction) * observation, posterior_std
        correction = apply_mlp(self.params, *inputs, activation=jax.nn.silu)
        return signal_fraction * observation + posterior_std * correction

    def recover(
        self, key: Array, belief: Belief, observation: Array, noise: Array | None
    ) -> tuple[Array, Belief]:
        assert noise is not None
        normaliser, is_observed = self.encoder.states, jnp.isfinite(observation)
        standardised = normaliser(jnp.where(is_observed, observation, normaliser.mean))
        signal_fraction = is_observed / (1 + (noise / normaliser.scale) ** 2)
        return normaliser.denormalise(self.estimate_state(standardised, signal_fraction)), belief


class Memoryless(DenoiserLearner):
    """Trains a denoiser of single observations, which requires a known noise level.

    A policy stays Markov behind it, so offline certificates apply. The hyperparameters are those of
    `DenoiserLearner`.

    Loss: mean (E[z | y] − z)²/(1 − c), for the standardised state z, its observation y with noise
    σ, and c = 1/(1 + σ²). The training noise is isotropic in raw or in standardised units.
    """

    NAME = "memoryless"

    def init_denoiser(self, key: Array, dataset: Dataset) -> MemorylessDenoiser:
        size = dataset.observation_size
        params = MLP(self.hidden, size).init(key, jnp.zeros(2 * size))
        return MemorylessDenoiser(TransitionEncoder.fit(dataset, is_robust=False), params)

    def compute_loss(self, key: Array, model: MemorylessDenoiser, dataset: Dataset) -> Array:
        batch_key, noise_key, uniform_key = jax.random.split(key, 3)
        normaliser, (low, high) = model.encoder.states, SIGMA_RANGE
        states = normaliser(dataset.sample(batch_key, self.batch_size).observation)
        uniforms = jax.random.uniform(uniform_key, (self.batch_size, 2 + states.shape[1]))
        raw_unit = jnp.minimum(jnp.quantile(normaliser.scale, 0.25) / normaliser.scale, 10)
        noise_unit = jnp.where(uniforms[:, 1:2] < 0.5, raw_unit, 1)
        sigmas = low * (high / low) ** uniforms[:, :1] * noise_unit
        signal_fraction = (uniforms[:, 2:] > MISSING_PROBABILITY) / (1 + sigmas**2)
        observations = states + sigmas * jax.random.normal(noise_key, states.shape)
        errors = model.estimate_state(observations, signal_fraction) - states
        return jnp.mean(errors**2 / (1 - signal_fraction + 1e-6))
