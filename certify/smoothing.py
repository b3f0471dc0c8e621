"""Randomised smoothing. Certificates hold for the smoothed policy, not for the original."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from offline_agents import Dataset, InputError, Policy
from offline_agents.attacks import Attacked
from offline_agents.policy import Memory, sample_scores
from offline_agents.training import static_field


class Smoothed(struct.PyTreeNode):
    """A policy that adds independent N(0, (sigma·unit)²) noise to each observation.

    Attributes:
        policy: The policy that acts on the noisy observation.
        sigma: The noise's standard deviation, in multiples of `unit`: a scalar or [observation
            size].
        unit: A scalar or [observation size] scale. Radii bound ‖δ/unit‖₂ for a perturbation δ.
        trusted: The indices of dimensions that get no noise. Certificates assume that δ is 0 there.
    """

    policy: Policy
    sigma: ArrayLike
    unit: ArrayLike = 1.0
    trusted: tuple[int, ...] = static_field(())

    def mask_trusted(self, values: ArrayLike, size: int, fill: float = 0.0) -> Array:
        """Broadcasts `values` to [size], and writes `fill` to the trusted dimensions."""
        if not all(0 <= index < size for index in self.trusted):
            raise InputError(f"trusted must hold indices in [0, {size}); got {self.trusted}.")
        is_trusted = np.isin(np.arange(size), self.trusted)
        return jnp.where(is_trusted, fill, jnp.broadcast_to(jnp.asarray(values), size))

    def compute_noise_std(self, size: int) -> Array:
        """Returns the [size] standard deviations of the noise, in the environment's units."""
        return self.mask_trusted(jnp.asarray(self.sigma) * jnp.asarray(self.unit), size)

    def initial_memory(self) -> Memory:
        """Returns the initial memory of the wrapped policy."""
        return self.policy.initial_memory()

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        """Selects an action from a noisy copy of the observation.

        Args:
            key: A PRNG key.
            memory: The wrapped policy's memory.
            observation: An array of shape [observation size].

        Returns:
            The wrapped policy's action and next memory.

        Raises:
            InputError: If an index in `trusted` is out of range.
        """
        policy_key, noisy_observation = self._add_noise(key, observation)
        return self.policy.act(policy_key, memory, noisy_observation)

    def sample_scores(self, key: Array, memory: Memory, observation: Array) -> Array | None:
        """Returns the wrapped policy's scores under the noise that `act` samples with `key`."""
        policy_key, noisy_observation = self._add_noise(key, observation)
        return sample_scores(self.policy, policy_key, memory, noisy_observation)

    def _add_noise(self, key: Array, observation: Array) -> tuple[Array, Array]:
        noise_key, policy_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, observation.shape)
        return policy_key, observation + self.compute_noise_std(observation.shape[-1]) * noise


def remove_smoothing(policy: Policy) -> Policy:
    return policy.policy if isinstance(policy, Smoothed) else policy


def get_trusted_dimensions(policy: Policy) -> tuple[int, ...]:
    return policy.trusted if isinstance(policy, Smoothed) else ()


def describe_trusted_dimensions(trusted: tuple[int, ...]) -> str:
    """Returns the clause that follows the attack's description in a claim."""
    return f", except in dimensions {', '.join(map(str, trusted))}" if trusted else ""


def compute_min_sigma(policy: Policy) -> Array:
    """Returns the σ in μ = radius/σ. It is 0 unless every untrusted dimension gets noise."""
    if not isinstance(policy, Smoothed):
        return jnp.zeros(())
    sigma = jnp.asarray(policy.sigma, jnp.float32) * (jnp.asarray(policy.unit) != 0)
    return jnp.min(policy.mask_trusted(sigma, sigma.size, jnp.inf) if sigma.size > 1 else sigma)


def is_noise_rounded_away(policy: Policy, dataset: Dataset) -> Array:
    """Returns, for each dimension, whether the noise is too small to stay Gaussian in float32."""
    std = policy.compute_noise_std(dataset.observation_size) if isinstance(policy, Smoothed) else 0
    return (std != 0) & (jnp.abs(std) < 1e-5 * jnp.abs(dataset.observation).max(axis=0))


def observation_std(dataset: Dataset, trusted: tuple[int, ...] = ()) -> np.ndarray:
    """Computes the standard deviation of each observation dimension, for `Smoothed.unit`.

    Args:
        dataset: The dataset.
        trusted: The indices of the dimensions that may be constant.

    Returns:
        A float32 array of shape [observation size].

    Raises:
        InputError: If a dimension that is not in `trusted` is constant.
    """
    observation = np.asarray(dataset.observation)
    if (constant := np.setdiff1d(np.flatnonzero(np.ptp(observation, axis=0) == 0), trusted)).size:
        raise InputError(
            f"Observation dimension {constant[0]} is constant in the dataset, so it has no "
            "standard deviation to scale sigma by. Give sigma in raw units."
        )
    return observation.std(axis=0, dtype=np.float64).astype(np.float32)


def build_agent(
    policy: Policy,
    denoiser: Any = None,
    sigma: Any = None,
    unit: Any = 1.0,
    trusted: tuple[int, ...] = (),
    attack: Any = None,
    noise_std: Any = None,
) -> Any:
    """Composes the stages that are not None: `attack`, noise of `sigma`, `denoiser` and `policy`.

    The denoiser is given the size of the smoothing noise or, without smoothing, `noise_std`.
    """
    if denoiser is not None:
        policy = denoiser.defend(policy, noise_std if sigma is None else sigma * unit)
    if sigma is not None:
        policy = Smoothed(policy, sigma, unit, trusted)
    return policy if attack is None else Attacked(policy, attack)
