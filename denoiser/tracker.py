"""The default denoiser: a Kalman filter with learned nonlinear dynamics.

For a Gaussian prior, the mean of all reverse diffusion chains has a closed form: the Kalman update.
One step therefore handles any noise in each dimension, and a missing value has infinite noise.
The network is trained only on true transitions. Given noisy states and logged actions, it would
infer the state from the behaviour policy's action, which carries no information in deployment.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from denoiser import dynamics, noise_estimation
from denoiser.base import Denoiser
from denoiser.gaussians import MIN_VARIANCE, Gaussian, collapse_mixture
from denoiser.learner import DenoiserLearner
from denoiser.noise_estimation import SecondDifferenceStats, estimate_noise
from offline_agents import Dataset
from offline_agents.normalisation import TransitionEncoder
from offline_agents.precision import exact_products
from offline_agents.training import static_field

# The prior's components: a calibrated prediction, an outlier transition, and a diverged filter.
# Each has a weight, a factor on the propagated covariance, and a factor on the process covariance.
COVARIANCE_MIXTURE = (0.98, 1.0, 1.0), (0.02, 1.0, 10.0), (1e-4, 30.0, 300.0)
CLEAN_PROBABILITY_THRESHOLD = 0.3
RANGE_MARGIN = 0.1  # the fraction of the dataset's range by which a prediction may exceed it
OBSERVATION_EMA_RATE = 0.2
MAX_CORRECTION_STD = 3.0  # of an observation, in standard deviations of the largest plausible noise
MAX_VARIANCE_RATIO = 4.0  # of a belief's variance to the dataset's, in each dimension


class TrackerBelief(struct.PyTreeNode):
    state: Gaussian
    process_covariance: Array  # of the last transition; `state` excludes it
    noise_log_likelihoods: Array
    differences: SecondDifferenceStats
    observation_ema: Array


class TrackingDenoiser(Denoiser):
    ESTIMATES_NOISE = True

    params: Any
    linear: dynamics.LinearDynamics
    start_distribution: Gaussian
    state_range: tuple[Array, Array]

    def initial_belief(self) -> TrackerBelief:
        prior, size = self.start_distribution, self.encoder.observation_size
        log_likelihoods = noise_estimation.init_log_likelihoods(size)
        differences = SecondDifferenceStats.create(size)
        return TrackerBelief(prior, 0 * prior.covariance, log_likelihoods, differences, prior.mean)

    @exact_products
    def recover(
        self, key: Array, belief: TrackerBelief, observation: Array, noise: Array | None
    ) -> tuple[Array, TrackerBelief]:
        normaliser, is_observed = self.encoder.states, jnp.isfinite(observation)
        standardised = normaliser(jnp.where(is_observed, observation, normaliser.mean))
        prior, (weights, *factors) = belief.state, jnp.array(COVARIANCE_MIXTURE).T
        base_covariances = jnp.stack([prior.covariance, belief.process_covariance])
        covariances = jnp.tensordot(jnp.stack(factors, axis=1), base_covariances, 1)
        if noise is None:
            masked = jnp.where(is_observed, jax.lax.stop_gradient(standardised), jnp.nan)
            innovations = jnp.where(is_observed, masked - prior.mean, jnp.nan)
            variances = jnp.diagonal(covariances, axis1=1, axis2=2)
            log_likelihoods = noise_estimation.update_log_likelihoods(
                belief.noise_log_likelihoods, innovations, variances, weights, normaliser.scale
            )
            noise_variance, clean_probability = estimate_noise(log_likelihoods, normaliser.scale)
            differences = belief.differences.update(masked)
            noise_variance = jnp.minimum(noise_variance, differences.max_variance)
        else:
            log_likelihoods, differences = belief.noise_log_likelihoods, belief.differences
            noise_variance, clean_probability = (noise / normaliser.scale) ** 2, noise == 0

        def update_component(covariance: Array) -> tuple[Gaussian, Array]:
            variance = jnp.where(is_observed, noise_variance, jnp.inf)
            return Gaussian(prior.mean, covariance).kalman_update(standardised, variance)

        components, log_evidences = jax.vmap(update_component)(covariances)
        posterior = collapse_mixture(components, jax.nn.softmax(log_evidences + jnp.log(weights)))
        max_noise_std = jnp.sqrt(differences.max_variance + MIN_VARIANCE)
        max_correction = jnp.where(is_observed, MAX_CORRECTION_STD * max_noise_std, jnp.inf)
        mean = posterior.mean.clip(standardised - max_correction, standardised + max_correction)
        # A plausibly noise-free value is returned unchanged, although the belief allows for noise.
        is_clean = is_observed & (clean_probability > CLEAN_PROBABILITY_THRESHOLD)
        state = jnp.where(is_clean, observation, normaliser.denormalise(mean))
        ema = belief.observation_ema
        ema = ema + OBSERVATION_EMA_RATE * is_observed * (standardised - ema)
        return state, TrackerBelief(
            posterior.replace(mean=mean), 0 * prior.covariance, log_likelihoods, differences, ema
        )

    @exact_products
    def advance(self, belief: TrackerBelief, action: Array) -> TrackerBelief:
        action, (low, high) = self.encoder.encode_action(action), self.state_range
        prior, process = dynamics.predict_next_state(self.params, self.linear, belief.state, action)
        margin, ema = RANGE_MARGIN * (high - low), belief.observation_ema
        # Observations that stay outside the dataset's range extend the limits.
        mean = prior.mean.clip(jnp.minimum(low, ema) - margin, jnp.maximum(high, ema) + margin)
        variance = jnp.diag(prior.covariance + process)
        scale = jax.lax.rsqrt(jnp.maximum(variance / MAX_VARIANCE_RATIO, 1))
        covariance, process = (x * jnp.outer(scale, scale) for x in (prior.covariance, process))
        next_belief = belief.replace(state=Gaussian(mean, covariance), process_covariance=process)
        # The network can overflow far from the dataset. The belief then resets to a diffuse prior.
        diffuse_prior = Gaussian(jnp.zeros(len(mean)), MAX_VARIANCE_RATIO * jnp.eye(len(mean)))
        reset_belief = self.initial_belief().replace(state=diffuse_prior)
        is_finite = jnp.isfinite(mean.sum() + covariance.sum() + process.sum())
        return jax.tree.map(lambda *x: jnp.where(is_finite, *x), next_belief, reset_belief)


def _encode_transitions(encoder: TransitionEncoder, batch: Dataset) -> tuple[Array, ...]:
    """Returns states, actions, next states, and weights that are 0 if the next state is unknown."""
    is_last = batch.terminated | batch.truncated
    is_known = batch.usable & ~(is_last & (batch.next_observation == batch.observation).all(-1))
    states, next_states = encoder.states(batch.observation), encoder.states(batch.next_observation)
    weights = is_known / is_known.sum().clip(min=1)
    return states, encoder.encode_action(batch.action), next_states, weights


@exact_products
def fit_linear_tracker(dataset: Dataset) -> TrackingDenoiser:
    """Fits the tracker without its network: a Kalman filter with least-squares linear dynamics."""
    encoder = TransitionEncoder.fit(dataset, is_robust=False)
    states, actions, next_states, weights = _encode_transitions(encoder, dataset)
    episode_weights = jnp.full(dataset.num_episodes, 1 / dataset.num_episodes)
    prior = Gaussian.fit(states[dataset.episode_start], episode_weights)
    # The sample covariance of a few start states can be singular.
    ridge = jnp.diag(1e-6 + 0.1 * jnp.diag(prior.covariance))
    prior = prior.replace(covariance=prior.covariance + ridge)
    linear = dynamics.LinearDynamics.fit(states, actions, next_states, weights)
    return TrackingDenoiser(encoder, None, linear, prior, (states.min(axis=0), states.max(axis=0)))


class Tracker(DenoiserLearner):
    """Trains the default denoiser: a Kalman filter with learned nonlinear dynamics.

    The denoiser keeps a Gaussian belief over the state, and estimates the noise level unless it is
    given. The loss is a weighted negative log-likelihood of the dataset's transitions. The
    hyperparameters are those of `DenoiserLearner`.

    Attributes:
        hidden: The widths of the dynamics network's hidden layers.
        steps: The number of updates over which the learning rate decays.
    """

    NAME = "denoiser"

    hidden: tuple[int, ...] = static_field((128, 128, 128, 128))
    steps: int = static_field(20_000)

    @property
    def window_length(self) -> int:
        return 2

    def init_denoiser(self, key: Array, dataset: Dataset) -> TrackingDenoiser:
        model = fit_linear_tracker(dataset)
        example = dataset.observation[0], model.encoder.encode_action(dataset.action[0])
        return model.replace(params=dynamics.init_params(key, self.hidden, *example))

    @exact_products
    def compute_loss(self, key: Array, model: TrackingDenoiser, dataset: Dataset) -> Array:
        *batch, weights = _encode_transitions(model.encoder, dataset.sample(key, self.batch_size))
        return weights @ dynamics.compute_losses(model.params, model.linear, *batch)
