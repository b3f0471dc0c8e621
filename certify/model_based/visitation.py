"""A sample of the simulated policy's state-action pairs, and the dataset's rows that match it."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents import Dataset, Policy
from offline_agents.dynamics.ensemble import DynamicsEnsemble
from offline_agents.dynamics.learner import resample_rows

SAMPLE_SIZE = 2048
ACTION_DRAW_COUNT = 64  # at each sampled state
MATCHING_BATCH_SIZE = 32


class VisitSample(struct.PyTreeNode):
    """A weighted reservoir sample: each pair is drawn in proportion to its weight in the value."""

    states: Array  # [SAMPLE_SIZE, D]
    actions: Array  # [SAMPLE_SIZE, ...]
    total_weight: Array

    @classmethod
    def create_empty(cls, dataset: Dataset) -> "VisitSample":
        rows = dataset.get_rows(jnp.zeros(SAMPLE_SIZE, int))
        return cls(rows.observation, rows.action, jnp.zeros(()))

    def add(self, key: Array, states: Array, actions: Array, weights: Array) -> "VisitSample":
        rows, total_weight = resample_rows(weights, SAMPLE_SIZE), self.total_weight + weights.sum()
        is_replaced = jax.random.uniform(key, (SAMPLE_SIZE,)) * total_weight < weights.sum()
        states = jax.vmap(jnp.where)(is_replaced, states[rows], self.states)
        actions = jax.vmap(jnp.where)(is_replaced, actions[rows], self.actions)
        return VisitSample(states, actions, total_weight)

    def compute_stratum_fractions(self, ensemble: DynamicsEnsemble) -> Array:
        """Returns the fraction of the visits that goes to each stratum (category and action)."""
        strata = ensemble.strata
        indices = jax.vmap(strata.find_index)(self.states, self.actions)
        return jnp.bincount(indices, length=len(strata.row_counts)) / SAMPLE_SIZE

    def compute_expected_fractions(
        self, key: Array, ensemble: DynamicsEnsemble, policy: Policy
    ) -> Array:
        """Returns those fractions from new action draws, which resolve rare actions better."""
        strata = ensemble.strata
        if not strata.action_count:
            return self.compute_stratum_fractions(ensemble)
        act = jax.vmap(jax.vmap(policy.act, (0, None, None)), (None, None, 0))
        keys = jax.random.split(key, (SAMPLE_SIZE // MATCHING_BATCH_SIZE, ACTION_DRAW_COUNT))
        states = self.states.reshape(len(keys), MATCHING_BATCH_SIZE, -1)
        actions = jax.lax.map(lambda batch: act(batch[0], (), batch[1])[0], (keys, states))
        counts = jax.nn.one_hot(actions.reshape(SAMPLE_SIZE, -1), strata.action_count).sum(axis=1)
        first_indices = jax.vmap(strata.find_index, (0, None))(self.states, jnp.array(0))
        indices = first_indices[:, None] + jnp.arange(strata.action_count)
        fractions = counts / (ACTION_DRAW_COUNT * SAMPLE_SIZE)
        return jax.ops.segment_sum(fractions.ravel(), indices.ravel(), len(strata.row_counts))

    def match_rows(self, ensemble: DynamicsEnsemble, dataset: Dataset, row_strata: Array) -> Array:
        """Returns, for each row, the fraction of the sample whose nearest neighbour it is.

        A sampled pair matches only rows for which `row_strata` holds the index of its stratum.
        This is the matching estimate of the density ratio (Abadie and Imbens 2011).
        """
        inputs = ensemble.layout.encode_inputs(dataset.observation, dataset.action)
        half_norms = jnp.sum(inputs**2, axis=1) / 2

        def find_nearest(pair: tuple[Array, Array]) -> Array:
            distances = half_norms - inputs @ ensemble.layout.encode_inputs(*pair)
            is_same_stratum = row_strata == ensemble.strata.find_index(*pair)
            return jnp.where(is_same_stratum, distances, jnp.inf).argmin()

        sample = self.states, self.actions
        rows = jax.lax.map(find_nearest, sample, batch_size=MATCHING_BATCH_SIZE)
        return jnp.bincount(rows, length=len(inputs)) / SAMPLE_SIZE
