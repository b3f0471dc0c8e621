"""The DDPM (Ho et al. 2020, arXiv 2006.11239) of all packages. Steps are indexed from 0."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class NoiseSchedule(struct.PyTreeNode):
    """The noise variances βᵢ of a diffusion process."""

    betas: Array

    @classmethod
    def variance_preserving(cls, step_count: int) -> "NoiseSchedule":
        """Returns βᵢ = 1 − exp(−0.1/T − 4.95·(2i − 1)/T²), for i from 1 to T = `step_count`."""
        index = jnp.arange(1, step_count + 1)
        return cls(-jnp.expm1(-0.1 / step_count - 4.95 * (2 * index - 1) / step_count**2))

    @property
    def alpha_bars(self) -> Array:
        """ᾱᵢ = Π(1 − βⱼ): the fraction of the variance due to the clean value after step i."""
        return jnp.cumprod(1 - self.betas)

    def add_noise(self, clean: Array, step: Array, noise: Array) -> Array:
        """Returns the sample of q(x_i | x_0) for the standard normal `noise`."""
        alpha_bar = self.alpha_bars[step][..., None]
        return jnp.sqrt(alpha_bar) * clean + jnp.sqrt(1 - alpha_bar) * noise

    def remove_noise(self, noisy: Array, step: Array, noise: Array) -> Array:
        """Inverts `add_noise`, which estimates x_0 from a predicted `noise`."""
        alpha_bar = self.alpha_bars[step][..., None]
        return (noisy - jnp.sqrt(1 - alpha_bar) * noise) / jnp.sqrt(alpha_bar)

    def reverse_step(self, noisy: Array, clean: Array, step: Array, noise: Array) -> Array:
        """Samples the posterior q(x_{i−1} | x_i, x_0), which equals x_0 at step 0."""
        beta, alpha_bar = self.betas[step], self.alpha_bars[step]
        previous = jnp.append(1.0, self.alpha_bars)[step]
        mean = jnp.sqrt(previous) * beta * clean + jnp.sqrt(1 - beta) * (1 - previous) * noisy
        return mean / (1 - alpha_bar) + jnp.sqrt(beta * (1 - previous) / (1 - alpha_bar)) * noise

    def denoise(
        self,
        predict_noise: Callable[[Array, Array], Array],
        noisy: Array,
        noises: Array,
        limit: float = jnp.inf,
    ) -> Array:
        """Takes one reverse step for each of `noises`, clipping estimates of x_0 to ±`limit`."""

        def denoise_step(noisy: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
            step, noise = inputs
            clean = self.remove_noise(noisy, step, predict_noise(noisy, step))
            return self.reverse_step(noisy, clean.clip(-limit, limit), step, noise), None

        steps = jnp.arange(len(noises))
        return jax.lax.scan(denoise_step, noisy, (steps, noises), reverse=True, unroll=5)[0]


def embed_timestep(step: Array, size: int) -> Array:
    """Returns `size` sines and cosines of `step`, with periods from 2π to 20,000π."""
    angles = step[..., None] * jnp.geomspace(1, 1e-4, size // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
