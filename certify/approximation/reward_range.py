"""Detects when a reward range that was inferred from the dataset cannot support a certificate.

Unsupported pairs get the floor. An inferred floor is only an assumption about their rewards.
"""

import jax
import jax.numpy as jnp
from jax import Array

from certify.approximation.features import TableFeatures
from certify.results import Diagnostics
from offline_agents import Dataset
from offline_agents.chunks import map_rows

EXIT_TOLERANCE = 1e-3


def exceeds_held_out_exits(diagnostics: Diagnostics) -> Array:
    return diagnostics.exit_chance > diagnostics.held_out_exit_chance + EXIT_TOLERANCE


def average_exit_weights(dataset: Dataset, is_supported: Array, weights: Array) -> Array:
    """Averages `weights`, which decrease in time, at each episode's first unsupported row."""
    exit_weights = jnp.where(is_supported, 0, weights)
    return jax.ops.segment_max(exit_weights, dataset.episode, dataset.num_episodes).mean()


def is_in_other_episode(dataset: Dataset, features: TableFeatures) -> Array:
    """Returns, for each row, whether another episode also has its state-action pair."""
    pairs = map_rows(lambda *pair: features(*pair).argmax(), dataset.observation, dataset.action)
    pair_count = len(features.states) * features.num_actions
    first = jax.ops.segment_min(dataset.episode, pairs, pair_count)
    last = jax.ops.segment_max(dataset.episode, pairs, pair_count)
    return (first < last)[pairs]
