"""Lower confidence limits for the mean of independent samples, with failure probability alpha."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri

from certify.numerics import compute_t_quantile

RESAMPLE_COUNT = 2000


def compute_student_limit(key: Array, samples: Array, alpha: Array, width: Array) -> Array:
    """Returns mean − t·s/√n."""
    count = len(samples)
    standard_error = samples.std(ddof=1) / count**0.5
    return samples.mean() - compute_t_quantile(2 * alpha, count - 1) * standard_error


def compute_bootstrap_limit(key: Array, samples: Array, alpha: Array, width: Array) -> Array:
    """Returns the BCa limit (Efron 1987): the quantile at Φ(z₀ + (z₀ + z)/(1 − a(z₀ + z)))."""
    count, centred = len(samples), samples - samples.mean()

    def resample_mean(key: Array) -> Array:
        return centred[jax.random.randint(key, (count,), 0, count)].mean()

    means = jax.lax.map(resample_mean, jax.random.split(key, RESAMPLE_COUNT), batch_size=20)
    bias = ndtri(jnp.mean((means < 0) + (means == 0) / 2))
    scaled = centred / jnp.maximum(jnp.linalg.norm(centred), 1e-30)
    acceleration, z = jnp.sum(scaled**3) / 6, bias + ndtri(alpha)
    level = ndtr(bias + z / jnp.maximum(1 - acceleration * z, 1e-6))
    return samples.mean() + jnp.quantile(means, level)


def compute_hoeffding_limit(key: Array, samples: Array, alpha: Array, width: Array) -> Array:
    """Returns mean − b·√(ln(1/α)/2n), for samples within a range of width b."""
    return samples.mean() - width * jnp.sqrt(jnp.log(1 / alpha) / (2 * len(samples)))


def compute_bernstein_limit(key: Array, samples: Array, alpha: Array, width: Array) -> Array:
    """Returns mean − s·√(2 ln(2/α)/n) − 7b·ln(2/α)/3(n − 1) (Maurer and Pontil 2009)."""
    count, log_term = len(samples), jnp.log(2 / alpha)
    variance_term = samples.std(ddof=1) * jnp.sqrt(2 * log_term / count)
    return samples.mean() - variance_term - 7 * width * log_term / (3 * (count - 1))


LOWER_BOUNDS = {
    "t": compute_student_limit,
    "bootstrap": compute_bootstrap_limit,
    "hoeffding": compute_hoeffding_limit,
    "bernstein": compute_bernstein_limit,
}
FINITE_SAMPLE_LIMITS = ("hoeffding", "bernstein")
