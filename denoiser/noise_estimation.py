"""Estimates each dimension's observation noise from recent innovations (prediction errors).

It averages three hypotheses by their posterior probabilities: one noise level in raw units, one in
standardised units, and an independent level for each dimension. All values here are standardised.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

NOISE_LEVELS = np.geomspace(1e-4, 8, 28, dtype=np.float32)
# Half the prior is on the first level, which means no noise. The rest is mostly on 0.2 to 1.5.
_NOISY_WEIGHTS = np.minimum(NOISE_LEVELS[1:] / 0.2, 1.5 / NOISE_LEVELS[1:]).clip(max=1)
_LOG_PRIOR = np.log(np.r_[0.5, 0.5 * _NOISY_WEIGHTS / _NOISY_WEIGHTS.sum()])
FORGETTING_FACTOR = 0.98  # per step
# In nats per dimension. Without it, model error in one dimension would be attributed to noise.
INDEPENDENCE_PENALTY = 4.0
# With these, sampling error seldom puts `max_variance` below the true variance.
MIN_DIFFERENCE_COUNT, VARIANCE_SAFETY_FACTOR = 10, 4.0


class SecondDifferenceStats(struct.PyTreeNode):
    """The observations' second differences. White noise of variance v adds 6v to their mean square.

    This bounds the noise without a model, so model error cannot be mistaken for large noise.
    """

    previous: Array  # [2, dimensions]; the last two observations, with NaN for missing values
    square_sum: Array  # exponentially weighted, like `count`
    count: Array

    @classmethod
    def create(cls, size: int) -> "SecondDifferenceStats":
        return cls(jnp.full((2, size), jnp.nan), jnp.zeros(size), jnp.zeros(size))

    def update(self, observation: Array) -> "SecondDifferenceStats":
        difference = observation - 2 * self.previous[1] + self.previous[0]
        return SecondDifferenceStats(
            jnp.stack([self.previous[1], observation]),
            FORGETTING_FACTOR * self.square_sum + jnp.nan_to_num(difference) ** 2,
            FORGETTING_FACTOR * self.count + ~jnp.isnan(difference),
        )

    @property
    def max_variance(self) -> Array:
        bound = VARIANCE_SAFETY_FACTOR * self.square_sum / (6 * jnp.maximum(self.count, 1))
        return jnp.where(self.count >= MIN_DIFFERENCE_COUNT, bound, jnp.inf)


def init_log_likelihoods(size: int) -> Array:
    """Returns zeros of shape [2, dimensions, levels]. Axis 0 is the unit: raw or standardised."""
    return jnp.zeros((2, size, len(NOISE_LEVELS)))


def _standardise_levels(state_std: Array) -> Array:
    raw_unit = jnp.exp(jnp.log(state_std).mean()) / state_std
    return jnp.stack([raw_unit, jnp.ones_like(raw_unit)])[..., None] * NOISE_LEVELS


def update_log_likelihoods(
    log_likelihoods: Array, innovations: Array, variances: Array, weights: Array, state_std: Array
) -> Array:
    """Adds one step's log-likelihood of each noise level. NaN marks a missing innovation.

    The prediction is a mixture with these `weights` and `variances`, [components, dimensions].
    """
    noise_variances = _standardise_levels(state_std) ** 2
    density = jnp.full_like(noise_variances, 1e-30)
    for weight, variance in zip(weights, variances, strict=True):
        precision = 1 / (variance[:, None] + noise_variances)
        exponent = -(jnp.nan_to_num(innovations)[:, None] ** 2) * precision / 2
        density += weight * jnp.sqrt(precision) * jnp.exp(exponent)
    is_missing = jnp.isnan(innovations)[:, None]
    return FORGETTING_FACTOR * log_likelihoods + jnp.where(is_missing, 0, jnp.log(density))


def estimate_noise(log_likelihoods: Array, state_std: Array) -> tuple[Array, Array]:
    """Returns each dimension's posterior mean noise variance, and its probability of no noise."""
    shared_logits = log_likelihoods.sum(axis=1) + _LOG_PRIOR
    independent_logits = log_likelihoods[1] + _LOG_PRIOR
    log_evidence = jnp.sum(jax.nn.logsumexp(independent_logits, axis=-1) - INDEPENDENCE_PENALTY)
    weights = jax.nn.softmax(jnp.append(jax.nn.logsumexp(shared_logits, axis=-1), log_evidence))
    posterior = weights[:2, None] * jax.nn.softmax(shared_logits)
    posterior = jnp.broadcast_to(posterior[:, None], log_likelihoods.shape)
    posterior = posterior.at[1].add(weights[2] * jax.nn.softmax(independent_logits))
    variance = jnp.sum(posterior * _standardise_levels(state_std) ** 2, axis=(0, 2))
    return variance, posterior[..., 0].sum(axis=0)
