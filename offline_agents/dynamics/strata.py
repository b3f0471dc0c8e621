"""Counts rows by stratum: a category (the discrete state dimensions) and a discrete action."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.chunks import map_rows
from offline_agents.datasets.dataset import Dataset
from offline_agents.dynamics.layout import (
    MAX_CATEGORY_COUNT,
    StateLayout,
    has_next_state,
    is_discrete,
    list_categories,
)


class Strata(struct.PyTreeNode):
    """A network interpolates between categories, so its predictions reveal no empty stratum."""

    is_compared: Array  # [D]; the dimension is categorical, or discrete and constant in an episode
    categories: Array  # [MAX_CATEGORY_COUNT, D]; unused rows are NaN
    row_counts: Array  # for each stratum, the effective number of rows; the last is 0
    action_count: int | None = struct.field(pytree_node=False)

    @classmethod
    def from_dataset(cls, layout: StateLayout, dataset: Dataset) -> "Strata":
        states = dataset.observation
        is_static = is_discrete(states) & layout.is_piecewise & (layout.jump_rate == 0)
        is_candidate = layout.is_categorical | is_static
        _, is_complete = list_categories(states * is_candidate, MAX_CATEGORY_COUNT)
        is_compared = layout.is_categorical | (is_static & is_complete)
        categories, _ = list_categories(states * is_compared, MAX_CATEGORY_COUNT)
        counts = jnp.zeros(MAX_CATEGORY_COUNT * (dataset.num_actions or 1) + 1)
        strata = cls(is_compared, categories, counts, dataset.num_actions)
        indices = map_rows(strata.find_index, states, dataset.action)
        total, usable, continuing, with_successor = (
            counts.at[indices].add(mask)
            for mask in (1, dataset.usable, ~dataset.terminated, has_next_state(dataset))
        )
        # Terminal rows show no next state, so the count is scaled by the fraction of known ones.
        scaled = total * with_successor.clip(min=1) / continuing.clip(min=1)
        return strata.replace(row_counts=jnp.minimum(usable, scaled).at[-1].set(0))

    def find_index(self, state: Array, action: Array | int) -> Array:
        """Returns the index in `row_counts`. An unknown category or action gets the last."""
        matches = jnp.all(self.categories == state * self.is_compared, axis=-1)
        index, is_known = matches.argmax(), matches.any()
        if self.action_count:
            index = index * self.action_count + action
            is_known &= (action >= 0) & (action < self.action_count)
        return jnp.where(is_known, index, len(self.row_counts) - 1)

    def contains(self, state: Array, action: Array) -> Array:
        return self.row_counts[self.find_index(state, action)] > 0
