"""Gymnasium's Hopper, Walker2d and HalfCheetah, with batched physics on all CPU cores.

Gymnasium builds the model and samples the initial states. This module reimplements its
observations, rewards and terminations for batches. The tests check that both are bit-identical.
"""

import dataclasses
from typing import Any

import numpy as np

UNBOUNDED = (-np.inf, np.inf)


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    control_cost: float
    survival_reward: float = 0.0
    velocity_clip: float = np.inf  # velocities are clipped to this in observations
    healthy_ranges: tuple[tuple[float, float], ...] = ()  # open; of height, angle and the rest


TASK_SPECS = {
    "Hopper-v5": TaskSpec(1e-3, 1.0, 10.0, ((0.7, np.inf), (-0.2, 0.2), (-100.0, 100.0))),
    "Walker2d-v5": TaskSpec(1e-3, 1.0, 10.0, ((0.8, 2.0), (-1.0, 1.0), UNBOUNDED)),
    "HalfCheetah-v5": TaskSpec(0.1),
}


class LocomotionBatch:
    def __init__(self, environment: Any, count: int):
        from mujoco.batch import Batch  # imported lazily: offline certification needs no MuJoCo

        self._spec = TASK_SPECS[environment.spec.id]
        self._time_limit = environment.spec.max_episode_steps or np.inf
        self._environment = environment.unwrapped
        self._batch = Batch(self._environment.model, count)
        self._positions, self._velocities = self._batch.qpos, self._batch.qvel
        self._controls = self._batch.ctrl
        self._step_counts = np.zeros(count, int)

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        import mujoco

        observation, _ = self._environment.reset(seed=seed)
        model, data = self._environment.model, self._environment.data
        state_spec = mujoco.mjtState.mjSTATE_INTEGRATION
        mujoco.mj_getState(model, data, self._batch.state[env_index], state_spec)
        self._step_counts[env_index] = 0
        return observation

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        spec, previous_x = self._spec, self._positions[env_indices, 0]
        self._controls[env_indices] = actions
        self._batch.step(env_indices, self._environment.frame_skip)
        self._step_counts[env_indices] += 1
        positions, velocities = self._positions[env_indices], self._velocities[env_indices]

        is_healthy = np.ones(len(env_indices), bool)
        parts = positions[:, 1:2], positions[:, 2:3], np.hstack([positions[:, 2:], velocities])
        for values, (low, high) in zip(parts, spec.healthy_ranges, strict=False):
            is_healthy &= ((low < values) & (values < high)).all(axis=1)
        speed = (positions[:, 0] - previous_x) / self._environment.dt
        control_cost = spec.control_cost * np.square(actions).sum(axis=1)
        rewards = speed + spec.survival_reward * is_healthy - control_cost
        clipped_velocities = velocities.clip(-spec.velocity_clip, spec.velocity_clip)
        observations = np.hstack([positions[:, 1:], clipped_velocities], dtype=np.float32)
        truncated = self._step_counts[env_indices] >= self._time_limit
        return observations, rewards, ~is_healthy, truncated
