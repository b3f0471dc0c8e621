"""The rollout loop that all packages use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offline_agents.datasets.construction import make_dataset
from offline_agents.datasets.dataset import Dataset
from offline_agents.environments.vector import Environments
from offline_agents.errors import InputError
from offline_agents.policy import Memory, Policy, check_action_count, check_policy_shapes
from offline_agents.precision import exact_products


@jax.jit
@exact_products  # otherwise a GPU or TPU would run a slightly different policy
def act_batch(
    key: Array, step_index: Array, policy: Policy, memory: Memory, is_reset: Array, states: Array
) -> tuple[Array, Memory]:
    """Selects an action in each environment. Memory restarts where `is_reset` is true."""

    def act(key: Array, memory: Memory, is_reset: Array, observation: Array) -> tuple:
        memory = jax.tree.map(lambda *x: jnp.where(is_reset, *x), policy.initial_memory(), memory)
        return policy.act(key, memory, observation)

    keys = jax.random.split(jax.random.fold_in(key, step_index), len(is_reset))
    return jax.vmap(act)(keys, memory, is_reset, states)


def init_batch_memory(policy: Policy, count: int) -> Memory:
    return jax.tree.map(lambda x: np.stack([x] * count), policy.initial_memory())


def check_policy_spaces(policy: Policy, environments: Environments) -> None:
    """Raises InputError unless `policy` matches the spaces of `environments`."""
    name, size = environments.name, environments.observation_size
    num_actions = environments.num_actions
    check_policy_shapes(policy, size, environments.action_shape, num_actions, name)
    check_action_count(policy, size, num_actions, name)


class TransitionBatch(NamedTuple):
    """One transition from each active environment, along the leading axis of every field."""

    observation: Any
    action: Any
    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Any
    memory: Memory  # the policy's memory after the action


class RolloutWorker:
    """Runs one episode at a time in each environment. `policy` may be replaced between steps."""

    def __init__(self, key: Array, policy: Policy, environments: Environments):
        check_policy_spaces(policy, environments)
        reset_key, self._key = jax.random.split(key)
        self._seed_generator = np.random.default_rng(np.asarray(jax.random.key_data(reset_key)))
        self.policy = jax.device_put(policy)
        self._environments, count = environments, environments.count
        self._memory = init_batch_memory(policy, count)
        self._states = np.zeros((count, environments.observation_size), np.float32)
        self.is_active, self._is_reset = np.zeros(count, bool), np.zeros(count, bool)
        self._step_index = 0

    def list_idle_indices(self) -> list[int]:
        return np.flatnonzero(~self.is_active).tolist()

    def start_episode(self, env_index: int) -> None:
        seed = int(self._seed_generator.integers(2**62))
        self._states[env_index] = self._environments.reset(env_index, seed)
        self.is_active[env_index] = self._is_reset[env_index] = True

    def step(self) -> TransitionBatch:
        """Steps the active environments. Those whose episodes end become idle."""
        env_indices = np.flatnonzero(self.is_active)
        all_actions, self._memory = act_batch(
            self._key, self._step_index, self.policy, self._memory, self._is_reset, self._states
        )
        actions = validate_actions(np.asarray(all_actions)[env_indices], self._environments)
        next_states, rewards, terminals, timeouts = self._environments.step(env_indices, actions)
        memory = jax.tree.map(lambda x: np.asarray(x)[env_indices], self._memory)
        states = self._states[env_indices]
        self._states[env_indices] = next_states
        self.is_active[env_indices] = ~(terminals | timeouts)
        self._is_reset[:] = False
        self._step_index += 1
        return TransitionBatch(states, actions, rewards, terminals, timeouts, next_states, memory)


def rollout(
    key: Array,
    policy: Policy,
    environments: Environments,
    *,
    episodes: int | None = None,
    transitions: int | None = None,
    progress: Callable[[int], None] = lambda step_count: None,
    on_step: Callable[[np.ndarray, TransitionBatch], None] = lambda episodes, batch: None,
) -> Dataset:
    """Runs a policy and records its transitions.

    Episodes are stored in the order in which they started, so that short ones are not
    over-represented, and only the last is truncated to meet `transitions`. Continuous actions are
    clipped to the environment's bounds, and stored clipped.

    Args:
        key: The PRNG key for the policy and the initial states.
        policy: The policy to run.
        environments: The environments to run it in.
        episodes: The exact number of episodes. Pass either this or `transitions`.
        transitions: The exact number of transitions.
        progress: Called after each batched step with the number of transitions so far.
        on_step: Called after each batched step with the [active count] episode indices and the
            `TransitionBatch` of the active environments.

    Returns:
        The recorded dataset.

    Raises:
        InputError: If not exactly one positive count is passed, `episodes` is passed for
            environments without a time limit, or `policy` is incompatible or returns an invalid
            action.
    """
    if (episodes is None) == (transitions is None) or (episodes or transitions or 0) < 1:
        raise InputError(
            f"Set exactly one of episodes and transitions to a positive number; got {episodes=}, "
            f"{transitions=}."
        )
    if episodes and not environments.time_limit:
        raise InputError(f"{environments.name} may never end an episode. Set its time_limit.")
    worker = RolloutWorker(key, policy, environments)
    episode_index = np.zeros(environments.count, int)
    lengths = np.zeros(episodes or (transitions or 0) + environments.count, int)
    records: list[tuple[np.ndarray, ...]] = []
    started_count = step_count = 0
    while True:
        for env_index in worker.list_idle_indices():
            if started_count < episodes if episodes else step_count < (transitions or 0):
                worker.start_episode(env_index)
                episode_index[env_index] = started_count
                started_count += 1
        if transitions and step_count >= transitions:  # stop environments beyond the row limit
            worker.is_active &= np.cumsum(lengths[:started_count])[episode_index] < transitions
        if not (active_episodes := episode_index[worker.is_active]).size:
            break
        *columns, memory = batch = worker.step()
        on_step(active_episodes, batch)
        if (log_probability := getattr(memory, "log_probability", None)) is not None:
            columns.append(log_probability)
        records.append((active_episodes, *columns))
        lengths[active_episodes] += 1
        step_count += len(active_episodes)
        progress(step_count)
    return _build_dataset(records, transitions, environments.num_actions)


def validate_actions(actions: np.ndarray, environments: Environments) -> np.ndarray:
    """Clips continuous actions to their bounds. Raises InputError for an invalid action."""
    if environments.action_bounds is not None:
        is_valid = np.isfinite(actions)
        actions = np.clip(actions, *environments.action_bounds)
    else:
        is_valid = (actions >= 0) & (actions < environments.num_actions)
    if not is_valid.all():
        raise InputError(
            f"The policy returned the action {actions[~is_valid][0]}, which is outside the action "
            f"space of {environments.name}. Check the policy."
        )
    return actions


def _build_dataset(
    records: list[tuple[np.ndarray, ...]], row_limit: int | None, num_actions: int | None
) -> Dataset:
    episode, *columns = map(np.concatenate, zip(*records, strict=True))
    order = np.argsort(episode, kind="stable")[:row_limit]
    columns = [column[order] for column in columns]
    return make_dataset(
        *columns[:6],
        behaviour_log_probabilities=columns[6] if columns[6:] else None,
        at_time_limit="terminated",
        discrete=num_actions is not None,
        num_actions=num_actions,
    )
