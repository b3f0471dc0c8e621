"""Gymnasium environments, stepped as a batch with flat observations."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from offline_agents.environments.cartpole import CartPoleBatch
from offline_agents.environments.locomotion import TASK_SPECS, LocomotionBatch
from offline_agents.errors import InputError

BATCH_CLASSES: dict[str, Any] = {"CartPole-v1": CartPoleBatch}
BATCH_CLASSES |= dict.fromkeys(TASK_SPECS, LocomotionBatch)


def choose_environment_count(name: str, episode_count: int) -> int:
    """Returns a batch size. Only CartPole's steps cost less than the loop's overhead."""
    return min(episode_count, 1024 if name == "CartPole-v1" else 64)


@contextlib.contextmanager
def redirect_mujoco_warnings() -> Iterator[None]:
    """Sends MuJoCo's warnings to `logging`, instead of the console and a MUJOCO_LOG.TXT file."""
    import mujoco  # imported lazily: offline certification needs no MuJoCo

    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(logging.getLogger(__name__).info)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)


class _SequentialBatch:
    """Steps arbitrary Gymnasium environments sequentially."""

    def __init__(self, environments: list[gymnasium.Env]):
        self._envs = environments
        self._observation_space = environments[0].observation_space
        self._action_space = environments[0].action_space

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        return self._flatten(self._envs[env_index].reset(seed=seed)[0])

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        if isinstance(self._action_space, spaces.Discrete):
            native = (actions + self._action_space.start).tolist()
        else:
            native = actions.reshape(-1, *self._action_space.shape or ())
        steps = [self._envs[i].step(a)[:4] for i, a in zip(env_indices, native, strict=True)]
        observations, *others = zip(*steps, strict=True)
        flat = np.array([self._flatten(x) for x in observations], np.float32)
        return flat, *map(np.array, others)

    def _flatten(self, observation: Any) -> Any:
        if isinstance(self._observation_space, spaces.Box):  # faster than spaces.flatten
            return np.ravel(observation)
        return spaces.flatten(self._observation_space, observation)


class Environments:
    """A batch of copies of one Gymnasium environment, each reset independently.

    Observations are flattened as by `gymnasium.spaces.flatten`, so a discrete one becomes one-hot.

    Attributes:
        name: The environment id.
        count: The number of copies.
        time_limit: The maximum episode length, or None.
        observation_size: The length of a flattened observation.
        num_actions: The number of discrete actions, or None for continuous actions.
        action_shape: () for discrete actions, and otherwise (action size,).
        action_bounds: `(low, high)`, each of shape [action size], or None for discrete actions.
    """

    def __init__(self, name: str, count: int = 32, time_limit: int | None = None, **options: Any):
        """Creates the environments.

        Args:
            name: A Gymnasium environment id, such as "CartPole-v1".
            count: The number of copies.
            time_limit: The maximum episode length. By default, the registered one.
            **options: Keywords for `gymnasium.make`. Any keyword disables the batched physics.

        Raises:
            InputError: If Gymnasium cannot make the environment, its observations have no fixed
                size, or its action space is neither Discrete nor a bounded Box.
        """
        batch_class = None if options else BATCH_CLASSES.get(name)
        try:
            with redirect_mujoco_warnings():
                envs = [
                    gymnasium.make(name, time_limit, disable_env_checker=True, **options)
                    for _ in range(1 if batch_class else count)
                ]
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Gymnasium cannot make the environment {name!r}: {error}") from None
        env = envs[0]
        self._batch = batch_class(env, count) if batch_class else _SequentialBatch(envs)
        self.name, self.count = name, count
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        observation_space, action_space = env.observation_space, env.action_space
        if not observation_space.is_np_flattenable:
            raise InputError(f"{name}'s observations have no fixed size. Wrap it to fix that.")
        self.observation_size = spaces.flatdim(observation_space)

        self.num_actions: int | None = None
        self.action_shape: tuple[int, ...] = ()
        self.action_bounds: tuple[np.ndarray, np.ndarray] | None = None
        if isinstance(action_space, spaces.Discrete):
            self.num_actions = int(action_space.n)
        elif isinstance(action_space, spaces.Box) and action_space.is_bounded():
            self.action_bounds = action_space.low.ravel(), action_space.high.ravel()
            self.action_shape = self.action_bounds[0].shape
        else:
            raise InputError(f"{name} needs Discrete or bounded Box actions; got {action_space}.")

    def reset(self, env_index: int, seed: int) -> np.ndarray:
        """Resets the copy `env_index` with `seed`, and returns its flattened observation."""
        return self._batch.reset(env_index, seed)

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Steps some of the copies.

        Args:
            env_indices: The [B] indices of the copies.
            actions: Their actions, of shape [B, *action_shape].

        Returns:
            Next observations [B, observation size], rewards [B], termination flags [B] and
            truncation flags [B].
        """
        return self._batch.step(env_indices, actions)
