"""A denoiser as a Gymnasium wrapper, for agents that are not written in JAX."""

from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium import spaces
from jax import Array
from jax.typing import ArrayLike

from denoiser.base import Belief, Denoiser, check_denoiser_shapes, validate_noise
from offline_agents import InputError


@jax.jit
def _filter_step(
    key: Array, model: Denoiser, belief: Belief, action: Any, observation: Array, noise: Any
) -> tuple:
    key, step_key = jax.random.split(key)
    belief = model.initial_belief() if action is None else model.advance(belief, action)
    return key, *model.recover(step_key, belief, observation, noise)


class DenoiseObservation(gymnasium.Wrapper):
    """Replaces each observation with a denoiser's state estimate.

    The original observation is stored in `info["observed"]`. NaN in it marks a missing value.

    Args:
        env: An environment with a `Box` observation space.
        model: The denoiser.
        noise: The standard deviation of the observation noise: a scalar, or shape
            [observation_size]. None requires a denoiser that estimates it.

    Attributes:
        observation_space: An unbounded float32 `Box` with the shape of the original one.

    Raises:
        InputError: If the observation space is not a `Box`, if `model` is not a `Denoiser`, or if
            `env` or `noise` is incompatible with it.
    """

    def __init__(self, env: gymnasium.Env, model: Denoiser, noise: ArrayLike | None = None):
        super().__init__(env)
        space, actions = env.observation_space, env.action_space
        if not isinstance(space, spaces.Box):
            raise InputError(f"env.observation_space is {space}. Wrap env in FlattenObservation.")
        self._action_offset = int(actions.start) if isinstance(actions, spaces.Discrete) else None
        action_shape = (spaces.flatdim(actions),) if self._action_offset is None else ()
        check_denoiser_shapes(model, spaces.flatdim(space), action_shape, "this environment")
        self.observation_space = spaces.Box(-np.inf, np.inf, space.shape, np.float32)
        self._model, self._noise = jax.device_put(model), validate_noise(model, noise)
        self._key, self._belief = jax.random.key(0), ()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Resets the environment and the belief. `seed` also seeds the denoiser."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._key = self._key if seed is None else jax.random.key(seed % 2**31)
        self._belief = ()
        return self._estimate_state(None, observation), info | {"observed": observation}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Steps the environment, and returns its results with the observation denoised."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._action_offset is None:
            action = np.asarray(action, np.float32).ravel()
        else:
            action = np.int32(action - self._action_offset)
        state = self._estimate_state(action, observation)
        return state, reward, terminated, truncated, info | {"observed": observation}

    def _estimate_state(self, action: Any, observation: Any) -> np.ndarray:
        observation = np.asarray(observation, np.float32)
        self._key, state, self._belief = _filter_step(
            self._key, self._model, self._belief, action, observation.ravel(), self._noise
        )
        return np.array(state).reshape(observation.shape)
