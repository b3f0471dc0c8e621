"""Gaussian beliefs. Updates process one dimension at a time, so they need no linear solve."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

DIFFERENCE_STEP = 3**0.5  # at which central differences match a Gaussian's fourth moment
RELATIVE_JITTER, MIN_VARIANCE = 1e-5, 1e-10  # to keep a float32 covariance positive definite


def _condition_covariance(
    covariance: Array, index: Array, noise_variance: Array
) -> tuple[Array, Array, Array]:
    """Returns the posterior covariance, gain and innovation variance for one observed dimension."""
    variances = jnp.maximum(jnp.diag(covariance), MIN_VARIANCE)
    # Rounding can make a correlation exceed 1, and the gains would then diverge.
    max_covariance = jnp.sqrt(variances * variances[index])
    column = covariance[index].clip(-max_covariance, max_covariance)
    variance = variances[index] + noise_variance
    return covariance - jnp.outer(column, column) / variance, column / variance, variance


def compute_cholesky(covariance: Array) -> Array:
    """Returns the upper Cholesky factor U, with UᵀU = `covariance`."""

    def compute_row(remainder: Array, index: Array) -> tuple[Array, Array]:
        remainder, gain, variance = _condition_covariance(remainder, index, jnp.zeros(()))
        return remainder, gain * jnp.sqrt(variance)

    jittered = covariance + jnp.diag(RELATIVE_JITTER * jnp.diag(covariance) + MIN_VARIANCE)
    return jnp.triu(jax.lax.scan(compute_row, jittered, jnp.arange(len(jittered)))[1])


class Gaussian(struct.PyTreeNode):
    mean: Array
    covariance: Array

    @classmethod
    def fit(cls, samples: Array, weights: Array) -> "Gaussian":
        """Returns the weighted moments of `samples`. The `weights` must sum to 1."""
        centred = samples - weights @ samples
        return cls(weights @ samples, (centred.T * weights) @ centred)

    def kalman_update(self, observation: Array, noise_variance: Array) -> tuple["Gaussian", Array]:
        """Returns the posterior, and the log-likelihood of `observation` up to a constant.

        A missing value has infinite `noise_variance`.
        """

        def update_dimension(belief: Gaussian, index: Array) -> tuple[Gaussian, tuple]:
            innovation, noise = observation[index] - belief.mean[index], noise_variance[index]
            covariance, gain, variance = _condition_covariance(belief.covariance, index, noise)
            return Gaussian(belief.mean + gain * innovation, covariance), (innovation, variance)

        jitter = RELATIVE_JITTER * jnp.diag(self.covariance)
        noise_variance, indices = jnp.maximum(noise_variance, jitter), jnp.arange(len(observation))
        belief, (innovations, variances) = jax.lax.scan(update_dimension, self, indices)
        is_missing = jnp.isinf(noise_variance)
        deviances = innovations**2 / variances + jnp.log(jnp.where(is_missing, 1, variances))
        return Gaussian(belief.mean, belief.covariance + jnp.diag(jitter)), -deviances.sum() / 2

    def propagate_moments(self, function: Callable[[Array], tuple]) -> tuple["Gaussian", Array]:
        """Estimates the moments of `function(x)[0]` by central differences (Nørgaard et al. 2000).

        Unlike linearisation at the mean, this captures a nearby nonlinearity such as a contact.
        `function` takes a batch whose first row is the mean. Its second output is returned as is.
        """
        offsets = DIFFERENCE_STEP * compute_cholesky(self.covariance)
        sigma_points = self.mean + jnp.concatenate([0 * offsets[:1], offsets, -offsets])
        values, auxiliary = function(sigma_points)
        forward, backward = jnp.split(values[1:] - values[0], 2)
        slopes = (forward - backward) / (2 * DIFFERENCE_STEP)
        curvatures = (forward + backward) / (2 * DIFFERENCE_STEP**2)
        covariance = slopes.T @ slopes + (DIFFERENCE_STEP**2 - 1) * curvatures.T @ curvatures
        return Gaussian(values[0] + curvatures.sum(axis=0), covariance), auxiliary


def collapse_mixture(components: Gaussian, weights: Array) -> Gaussian:
    """Returns the Gaussian with the mean and covariance of a mixture."""
    means = Gaussian.fit(components.mean, weights)
    return Gaussian(means.mean, means.covariance + jnp.tensordot(weights, components.covariance, 1))
