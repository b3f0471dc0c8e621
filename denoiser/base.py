"""The Denoiser base class, and a policy that acts on denoised observations."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from offline_agents import InputError, Policy
from offline_agents.normalisation import TransitionEncoder
from offline_agents.policy import Memory, check_action_count, check_policy_shapes, sample_scores

Belief = Any


class Denoiser(struct.PyTreeNode):
    """Estimates one state at a time, in the environment's units, without access to a true state.

    A subclass defines `recover`, and also `initial_belief` and `advance` if it has memory.

    Attributes:
        ESTIMATES_NOISE: Whether `recover` accepts `noise=None`.
        encoder: The statistics of the training dataset's states and actions.
    """

    ESTIMATES_NOISE: ClassVar[bool] = False

    encoder: TransitionEncoder

    def initial_belief(self) -> Belief:
        """Returns the prior of an episode's first state, or () if the denoiser is memoryless."""
        return ()

    def recover(
        self, key: Array, belief: Belief, observation: Array, noise: Array | None
    ) -> tuple[Array, Belief]:
        """Estimates the current state from an observation.

        Args:
            key: A PRNG key.
            belief: The prior, from `initial_belief` or `advance`.
            observation: Shape [observation_size]. NaN marks a missing value.
            noise: The noise's standard deviations, of shape [observation_size], or None if unknown.

        Returns:
            The state estimate, of shape [observation_size], and the posterior belief.
        """
        raise NotImplementedError

    def advance(self, belief: Belief, action: Array) -> Belief:
        """Predicts the next state.

        Args:
            belief: The posterior, from `recover`.
            action: The action taken: an integer scalar, or an array of shape [action_size].

        Returns:
            The prior of the next state.
        """
        return belief

    def defend(self, policy: Policy, noise: ArrayLike | None = None) -> "Denoised":
        """Wraps a policy so that it acts on this denoiser's state estimates.

        Args:
            policy: The policy to wrap.
            noise: The noise's standard deviation, as in `Denoised`.

        Returns:
            `Denoised(policy, self, noise)`.
        """
        return Denoised(policy, self, noise)


def require_denoiser(model: Any) -> None:
    if not isinstance(model, Denoiser):
        raise InputError(f"model is a {type(model).__name__}. Pass load_denoiser(DIRECTORY).")


def validate_noise(model: Denoiser, noise: ArrayLike | None) -> Array | None:
    """Returns `noise` with shape [observation_size], or None if `model` is to estimate it."""
    size = model.encoder.observation_size
    if noise is None and not model.ESTIMATES_NOISE:
        raise InputError("noise is None, but this denoiser cannot estimate it. Pass noise=STD.")
    if noise is not None and np.size(noise) not in (1, size):
        raise InputError(f"noise has {np.size(noise)} values. Pass 1, or {size}.")
    return None if noise is None else jnp.broadcast_to(jnp.asarray(noise, jnp.float32), (size,))


def check_denoiser_shapes(
    model: Denoiser, observation_size: int, action_shape: tuple[int, ...], source: str
) -> None:
    """Raises InputError unless `model` matches the observations and actions of `source`."""
    require_denoiser(model)
    expected_size, expected_shape = model.encoder.observation_size, model.encoder.actions.mean.shape
    if (observation_size, action_shape) != (expected_size, expected_shape):
        raise InputError(
            f"The denoiser is incompatible with {source}: it was trained on observations of "
            f"{expected_size} values and actions of shape {expected_shape}, not "
            f"{observation_size} and {action_shape}. Train a denoiser on a dataset of this task."
        )


class Denoised(struct.PyTreeNode):
    """A `Policy` that passes a denoiser's state estimate to another policy.

    NaN in an observation marks a missing value.

    Attributes:
        policy: The wrapped policy.
        model: The denoiser.
        noise: The standard deviation of the observation noise in the environment's units: a scalar,
            or shape [observation_size]. None requires a denoiser that estimates it.
    """

    policy: Policy
    model: Denoiser
    noise: ArrayLike | None = None

    def initial_memory(self) -> Memory:
        """Returns the initial belief and the policy's memory, or () if both are empty.

        Raises:
            InputError: If `model` is not a `Denoiser`.
        """
        require_denoiser(self.model)
        memory = self.model.initial_belief(), self.policy.initial_memory()
        return memory if jax.tree.leaves(memory) else ()

    def check(self) -> None:
        """Checks that `policy` is compatible with the denoiser's training dataset.

        Raises:
            InputError: If their observation sizes, action shapes or action counts differ.
        """
        require_denoiser(self.model)
        encoder, source = self.model.encoder, "the denoiser's dataset"
        size, action_count = encoder.observation_size, encoder.num_actions
        check_policy_shapes(self.policy, size, encoder.actions.mean.shape, action_count, source)
        check_action_count(self.policy, size, action_count, source)

    def recover(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Belief]:
        """Returns the state estimate that `act` uses with these arguments, and the posterior."""
        self.check()
        action_shape = self.model.encoder.actions.mean.shape
        check_denoiser_shapes(self.model, len(observation), action_shape, "this task")
        belief, noise = memory[0] if memory else (), validate_noise(self.model, self.noise)
        return self.model.recover(jax.random.split(key)[0], belief, observation, noise)

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        """Estimates the state, and selects the wrapped policy's action for it.

        Args:
            key: A PRNG key.
            memory: The result of `initial_memory` or of the previous call.
            observation: Shape [observation_size].

        Returns:
            The action and the next memory.

        Raises:
            InputError: If `policy`, `observation` or `noise` is incompatible with `model`.
        """
        state, belief = self.recover(key, memory, observation)
        policy_key = jax.random.split(key)[1]
        action, policy_memory = self.policy.act(policy_key, memory and memory[1], state)
        return action, memory and (self.model.advance(belief, action), policy_memory)

    def sample_scores(self, key: Array, memory: Memory, observation: Array) -> Array | None:
        """Returns the policy's action scores at the state estimate, or None if it has none."""
        state, _ = self.recover(key, memory, observation)
        return sample_scores(self.policy, jax.random.split(key)[1], memory and memory[1], state)
