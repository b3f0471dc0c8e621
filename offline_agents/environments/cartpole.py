"""Gymnasium's vectorised CartPole, with a separate reset for each environment."""

from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv


class CartPoleBatch:
    def __init__(self, environment: Any, count: int):
        self._single = environment.unwrapped
        self._batch: Any = CartPoleVectorEnv(count, environment.spec.max_episode_steps)
        self._batch.reset(seed=0)

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        observation, _ = self._single.reset(seed=seed)
        self._batch.state[:, env_index], self._batch.steps[env_index] = self._single.state, 0
        self._batch.prev_done[env_index] = False
        return observation

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Steps all environments. Those outside `env_indices` are reset before their next use."""
        all_actions = np.zeros(self._batch.num_envs, np.int64)
        all_actions[env_indices] = actions
        return tuple(column[env_indices] for column in self._batch.step(all_actions)[:4])
