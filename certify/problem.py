"""An off-policy evaluation problem: a policy, a dataset, and the states at which it is queried."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents import Dataset, Policy
from offline_agents.policy import sample_actions


class Problem(struct.PyTreeNode):
    MAX_MISSING_FRACTION = 0.05  # of next states, beyond which a timestep is dropped

    policy: Policy
    dataset: Dataset
    discount: Array
    floor: Array  # the lowest and highest possible per-step value
    ceiling: Array
    is_valid: Any = True  # false if a traced input failed its check

    @property
    def queried_states(self) -> Array:
        """[N + episodes, D]: every row's next state, followed by every episode's start state."""
        return jnp.concatenate([self.dataset.next_observation, self.dataset.start_states])

    @property
    def continuation(self) -> Array:
        """[N]: the weight of the next state's value, which is γ, or 0 after a termination."""
        return self.discount * ~self.dataset.terminated

    @property
    def reward_rms(self) -> Array:
        return jnp.sqrt(jnp.mean(self.dataset.reward**2))

    @property
    def reward_scale(self) -> Array:
        """The unit of the networks' outputs."""
        return jnp.where(self.reward_rms > 0, self.reward_rms, 1)

    def sample_actions(self, key: Array) -> Array:
        """Samples one action of the policy at each queried state."""
        return sample_actions(key, self.policy, self.queried_states)

    @property
    def missing_fraction(self) -> Array:
        """[N]: the fraction of next states that are missing at each row's timestep."""
        dataset, timestep = self.dataset, self.dataset.timestep

        def count_rows(mask: Array) -> Array:
            return jax.ops.segment_sum(mask.astype(jnp.int32), timestep, len(timestep))[timestep]

        return count_rows(~dataset.usable) / jnp.maximum(count_rows(~dataset.terminated), 1)

    def compute_row_weights(self, *, favour_early_steps: bool) -> Array:
        """Returns the [N] weights of the rows' Bellman errors, which sum to 1.

        At a timestep where timeouts have no next state, terminations would be over-represented
        among the usable rows. That timestep is dropped or, if few next states are missing, its
        terminations are down-weighted equally. With `favour_early_steps`, half of the weight
        follows γᵗ, because most steps of a long episode barely affect the value.
        """
        dataset, timestep, missing = self.dataset, self.dataset.timestep, self.missing_fraction
        is_counted = missing <= self.MAX_MISSING_FRACTION
        weights = jnp.where(dataset.terminated, 1 - missing, dataset.usable) * is_counted
        if favour_early_steps:
            discounts = self.discount**timestep
            weights *= 1 + discounts / discounts.mean()
        return weights / weights.sum()

    def compute_query_weights(self) -> Array:
        """Returns the weight of each queried state in the fraction of unsupported actions."""
        start_count = self.dataset.num_episodes
        next_weights = self.continuation * self.compute_row_weights(favour_early_steps=True)
        weights = jnp.append(next_weights, jnp.full(start_count, (1 - self.discount) / start_count))
        return weights / weights.sum()
