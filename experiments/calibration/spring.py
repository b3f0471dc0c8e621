"""Two coupled masses with position targets: the DMSD task of Char et al. (arXiv 2307.05891), with
the constants of NeoRL-2's public dataset."""

from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from jax import Array

from offline_agents import Policy, as_policy

ENV_ID = "CoupledSprings-v0"
EPISODE_LENGTH, TARGET_CHANGE_STEP = 100, 50
STIFFNESS = np.array([[-0.04, 0.02], [0.02, -0.04]])
DAMPING = np.array([[-0.08, 0.04], [0.04, -0.08]])


class CoupledSprings(gymnasium.Env):
    """An observation holds two positions, two velocities and two targets."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (6,), np.float64)
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._state = self.np_random.uniform(-1, 1, 6) * np.repeat([0.25, 0.1, 1.5], 2)
        self._step_count = 0
        return self._state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        position, velocity, target = self._state.reshape(3, 2)
        acceleration = STIFFNESS @ position + DAMPING @ velocity + 0.3 * action
        position, velocity = position + 0.2 * velocity, velocity + acceleration
        self._step_count += 1
        if self._step_count == TARGET_CHANGE_STEP:
            is_redrawn = self.np_random.random(2) < 0.5
            target = np.where(is_redrawn, self.np_random.uniform(-1.5, 1.5, 2), target)
        self._state = np.concatenate([position, velocity, target])
        return self._state, -np.log(np.abs(position - target) + 0.01).sum(), False, False, {}


def _compute_forces(gains: Array, observation: Array) -> Array:
    position, velocity, target = observation.reshape(3, 2)
    return jnp.tanh(-gains[0] * position - gains[1] * velocity + (gains[0] + 0.13) * target)


def make_pd_controller(proportional_gain: float, derivative_gain: float) -> Policy:
    return as_policy(_compute_forces, jnp.array([proportional_gain, derivative_gain], jnp.float32))


gymnasium.register(ENV_ID, f"{__name__}:CoupledSprings", max_episode_steps=EPISODE_LENGTH)
