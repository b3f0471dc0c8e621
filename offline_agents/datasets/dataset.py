"""A dataset of transitions, as a pytree."""

import hashlib
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from numpy.typing import ArrayLike

from offline_agents.errors import InputError


class Dataset(struct.PyTreeNode):
    """N transitions of E episodes, in episode order and in the environment's units.

    Build one with `make_dataset`, `load_dataset` or `rollout`.

    Attributes:
        observation: [N, observation size].
        action: [N] integers, or [N, action size] floats.
        reward: [N].
        next_observation: [N, observation size]. It repeats `observation` where it is unknown.
        terminated: [N] flags: the episode terminated, so all later rewards are 0.
        truncated: [N] flags: the recording stops here, but the episode would have continued.
        usable: [N] flags: the transition terminates, or its next observation is known.
        episode_start: [E] indices of each episode's first row.
        behaviour_log_probability: [N] log-probabilities of the logged actions, or None.
        num_actions: The number of discrete actions, or None for continuous actions.
        relabelled: Whether the rewards come from a reward model.
        custom_start_states: [E, observation size] states to evaluate from, or None for the logged
            ones.
    """

    observation: Array
    action: Array
    reward: Array
    next_observation: Array
    terminated: Array
    truncated: Array
    usable: Array
    episode_start: Array
    behaviour_log_probability: Array | None = None
    num_actions: int | None = struct.field(pytree_node=False, default=None)
    relabelled: bool = struct.field(pytree_node=False, default=False)
    custom_start_states: Array | None = None

    @property
    def num_transitions(self) -> int:
        """N, the number of transitions."""
        return self.reward.shape[0]

    @property
    def num_episodes(self) -> int:
        """E, the number of episodes."""
        return self.episode_start.shape[0]

    @property
    def observation_size(self) -> int:
        """The length of one observation."""
        return self.observation.shape[1]

    @property
    def action_range(self) -> tuple[Array, Array]:
        """The lowest and highest logged action, in each dimension."""
        return self.action.min(axis=0), self.action.max(axis=0)

    @property
    def episode(self) -> Array:
        """[N]: the episode index of each row."""
        is_end = self.terminated | self.truncated
        return jnp.cumsum(is_end) - is_end

    @property
    def timestep(self) -> Array:
        """[N]: the timestep of each row within its episode, from 0."""
        return jnp.arange(self.num_transitions) - self.episode_start[self.episode]

    @property
    def lengths(self) -> Array:
        """[E]: the episode lengths. Unlike `episode_lengths`, this can be traced."""
        return jnp.diff(self.episode_start, append=self.num_transitions)

    @property
    def is_episode_truncated(self) -> Array:
        """[E]: whether each episode was truncated rather than terminated."""
        return self.truncated[self.episode_start + self.lengths - 1]

    @property
    def start_states(self) -> Array:
        """[E, observation size]: the states from which a policy is evaluated."""
        if self.custom_start_states is None:
            return self.observation[self.episode_start]
        return self.custom_start_states

    def sum_by_episode(self, values: Array) -> Array:
        """Sums [N, ...] `values` within each episode, and returns [E, ...]."""
        return jax.ops.segment_sum(values, self.episode, self.num_episodes, indices_are_sorted=True)

    def summary(self) -> dict[str, Any]:
        """Summarises the dataset.

        Returns:
            A dict with the counts "episodes", "transitions", "usable_transitions", "terminations"
            and "truncations", and the float "reward_sum".
        """
        return {
            "episodes": self.num_episodes,
            "transitions": self.num_transitions,
            "usable_transitions": int(np.asarray(self.usable).sum()),
            "terminations": int(np.asarray(self.terminated).sum()),
            "truncations": int(np.asarray(self.truncated).sum()),
            "reward_sum": float(np.asarray(self.reward).sum(dtype=np.float64)),
        }

    def episode_lengths(self) -> np.ndarray:
        """Returns the [E] episode lengths as a NumPy array."""
        return np.diff(np.asarray(self.episode_start), append=self.num_transitions)

    def episode_returns(self, discount: float = 1.0) -> np.ndarray:
        """Computes Σₜ γᵗ rₜ over the logged steps of each episode.

        Args:
            discount: The discount factor γ.

        Returns:
            A NumPy array of shape [E].
        """
        starts = np.asarray(self.episode_start)
        timestep = np.arange(self.num_transitions) - np.repeat(starts, self.episode_lengths())
        return np.add.reduceat(float(discount) ** timestep * np.asarray(self.reward), starts)

    def episode_hashes(self) -> list[str]:
        """Returns a hash of each episode's observations, actions and rewards."""
        columns = [np.asarray(column) for column in (self.observation, self.action, self.reward)]
        starts, lengths = np.asarray(self.episode_start), self.episode_lengths()
        contents = (
            b"".join(column[start : start + length].tobytes() for column in columns)
            for start, length in zip(starts, lengths, strict=True)
        )
        return [hashlib.blake2b(x, digest_size=8).hexdigest() for x in contents]

    def select(self, keep: ArrayLike) -> "Dataset":
        """Selects whole episodes.

        Args:
            keep: A boolean mask of shape [E].

        Returns:
            The episodes for which `keep` is true.

        Raises:
            InputError: If `keep` selects no episode.
        """
        mask = np.asarray(keep, bool)
        if not mask.any():
            raise InputError("The selection contains no episode. Keep at least one.")
        chex.assert_shape(mask, (self.num_episodes,))
        lengths = self.episode_lengths()
        starts = (np.cumsum(lengths[mask]) - lengths[mask]).astype(np.int32)
        columns = jax.tree.map(np.asarray, self)
        selected = columns.get_rows(np.repeat(mask, lengths)).replace(episode_start=starts)
        if columns.custom_start_states is not None:
            selected = selected.replace(custom_start_states=columns.custom_start_states[mask])
        return jax.device_put(selected)

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Splits the episodes at random.

        Args:
            fraction: The fraction of the episodes in the first part.
            seed: The seed of the permutation.

        Returns:
            The first part and the remaining episodes.

        Raises:
            InputError: If either part would be empty.
        """
        order = np.random.default_rng(seed).permutation(self.num_episodes)
        is_first = order < round(fraction * self.num_episodes)
        return self.select(is_first), self.select(~is_first)

    def subsample(self, transition_count: int, seed: int = 0) -> "Dataset":
        """Selects random whole episodes, to limit the dataset's size.

        Args:
            transition_count: The expected number of transitions in the result.
            seed: The seed of the permutation.

        Returns:
            The selected episodes, or the whole dataset if it is within the limit.
        """
        fraction = transition_count / self.num_transitions
        if fraction >= 1:
            return self
        order = np.random.default_rng(seed).permutation(self.num_episodes)
        return self.select(order < fraction * self.num_episodes)

    def sample(self, key: Array, batch_size: int) -> "Dataset":
        """Samples rows uniformly with replacement. Mask their Bellman errors with `usable`.

        Args:
            key: A PRNG key.
            batch_size: The number of rows.

        Returns:
            The rows, as from `get_rows`.
        """
        return self.get_rows(jax.random.randint(key, (batch_size,), 0, self.num_transitions))

    def get_rows(self, indices: Any) -> "Dataset":
        """Indexes every column with `indices`. The result has no `episode_start`."""
        row_columns = self.replace(episode_start=None, custom_start_states=None)
        return jax.tree.map(lambda column: column[indices], row_columns)


def concatenate_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Concatenates the episodes of datasets that have the same columns."""
    offsets = np.cumsum([0, *(part.num_transitions for part in parts[:-1])])
    shifted = [
        part.replace(episode_start=part.episode_start + int(offset))
        for part, offset in zip(parts, offsets, strict=True)
    ]
    return jax.device_put(jax.tree.map(lambda *columns: np.concatenate(columns), *shifted))
