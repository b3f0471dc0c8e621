"""Baseline denoisers: an exponential moving average and a linear Kalman filter."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from denoiser.base import Denoiser
from denoiser.recordings import clean_log
from denoiser.tracker import TrackingDenoiser, fit_linear_tracker
from offline_agents import Dataset, InputError
from offline_agents.normalisation import TransitionEncoder

CANDIDATE_RATES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.15, 0.1, 0.05)
TUNING_ROW_COUNT = 20_000


class MovingAverage(Denoiser):
    """ŝ ← ŝ + rate·(y − ŝ), from the first observation y. A missing value leaves ŝ unchanged."""

    ESTIMATES_NOISE = True  # the rates are already tuned to the noise

    rates: Array

    def initial_belief(self) -> tuple[Array, Array]:
        return self.encoder.states.mean, jnp.array(False)

    def recover(
        self, key: Array, belief: tuple[Array, Array], observation: Array, noise: Array | None
    ) -> tuple[Array, tuple[Array, Array]]:
        average, has_started = belief
        observation = jnp.where(jnp.isfinite(observation), observation, average)
        state = average + jnp.where(has_started, self.rates, 1) * (observation - average)
        return state, (state, jnp.array(True))


def tuned_average(key: Array, dataset: Dataset, noise: ArrayLike) -> MovingAverage:
    """Tunes an exponential moving average to Gaussian observation noise.

    Args:
        key: The PRNG key of the simulated noise.
        dataset: Noise-free episodes. The first 20,000 transitions are used.
        noise: The noise's standard deviation: a scalar, or shape [observation_size].

    Returns:
        A `Denoiser` whose rate in each dimension minimises the mean squared error on `dataset`.

    Raises:
        InputError: If `noise` has the wrong size.
    """
    encoder, noise = TransitionEncoder.fit(dataset, is_robust=False), jnp.asarray(noise)
    if noise.shape[-1:] not in ((), (1,), (dataset.observation_size,)):
        raise InputError(f"noise has {noise.size} values. Pass 1, or {dataset.observation_size}.")
    states, actions = dataset.observation[:TUNING_ROW_COUNT], dataset.action[:TUNING_ROW_COUNT]
    observations = states + noise * jax.random.normal(key, states.shape)

    def compute_errors(rate: Array) -> Array:
        model = MovingAverage(encoder, rate)
        estimates = clean_log(key, model, observations, actions, dataset.episode_start)
        return jnp.mean((estimates - states) ** 2, axis=0)

    rates = jnp.array(CANDIDATE_RATES)
    return MovingAverage(encoder, rates[jax.vmap(compute_errors)(rates).argmin(axis=0)])


@jax.jit
def kalman_filter(dataset: Dataset) -> TrackingDenoiser:
    """Fits a Kalman filter with least-squares linear dynamics.

    Args:
        dataset: Noise-free episodes.

    Returns:
        The `Denoiser` of `Tracker`, without its network.
    """
    return fit_linear_tracker(dataset)
