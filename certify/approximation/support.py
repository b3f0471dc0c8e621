"""Tests whether a dataset supports a state-action pair.

A pair's leverage is h = φᵀ(ΦᵀΦ + λI)⁻¹φ in random Fourier features, where Φ excludes the pair's
episode. 1/h is roughly the number of similar logged transitions. See docs/certificates.md.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from certify.approximation.features import FourierFeatures, TableFeatures
from certify.problem import Problem
from offline_agents import Dataset, Policy
from offline_agents.chunks import FoldBlocks, map_rows
from offline_agents.linear_algebra import whitener
from offline_agents.precision import exact_products

FEATURE_COUNT = 512
LENGTH_SCALE = 1.0
RIDGE = 0.1
FOLD_COUNT = 4
SKETCH_SIZE = 128
LOGGED_QUANTILE = 0.999
SIMILAR_RATIO, UNFAMILIAR_RATIO = 2.0, 10.0  # multiples of the logged action's leverage
MAX_SIMILAR_LEVERAGE = 0.2
MIN_THRESHOLD, MAX_THRESHOLD = 0.01, 1.0  # on the leverage of a supported pair
# Beyond these limits, an approximate function class gives no certificate.
MAX_UNSUPPORTED_FRACTION = 0.05  # of unsupported, or of unfamiliar, actions
MAX_EXIT_PROBABILITY = 0.5  # the discounted probability of reaching an unsupported pair


class SupportMask(struct.PyTreeNode):
    """Flags for one action at each queried state or, once averaged, their fractions."""

    supported: Array
    unfamiliar: Array  # a continuous action that is far rarer than the one logged in that state


def is_support_insufficient(fractions: SupportMask, exit_probability: Array) -> Array:
    fraction = jnp.maximum(fractions.unfamiliar, 1 - fractions.supported)
    return (fraction > MAX_UNSUPPORTED_FRACTION) | (exit_probability > MAX_EXIT_PROBABILITY)


class Support(Protocol):
    def compute_support_mask(self, actions: Array) -> SupportMask: ...


class FullSupport(struct.PyTreeNode):
    """Treats every pair as supported, for `check_support=False`."""

    def compute_support_mask(self, actions: Array) -> SupportMask:
        return SupportMask(jnp.ones(len(actions), bool), jnp.zeros(len(actions), bool))


class DiscreteSupport(struct.PyTreeNode):
    supported: Array  # [queried states, actions]

    def compute_support_mask(self, actions: Array) -> SupportMask:
        one_hot = actions[:, None] == jnp.arange(self.supported.shape[1])
        return SupportMask((one_hot & self.supported).any(axis=1), jnp.zeros(len(actions), bool))


@jax.jit
@exact_products
def fit_table_support(problem: Problem, features: TableFeatures) -> DiscreteSupport:
    """In a finite problem, a pair is supported if and only if the dataset has an outcome for it."""
    dataset, actions = problem.dataset, jnp.arange(features.num_actions)
    is_counted = problem.compute_row_weights(favour_early_steps=False) > 0
    is_visited = is_counted @ map_rows(features, dataset.observation, dataset.action) > 0

    def find_supported(state: Array) -> Array:
        return jax.vmap(features, (None, 0))(state, actions) @ is_visited > 0

    return DiscreteSupport(map_rows(find_supported, problem.queried_states))


class _Leverage(struct.PyTreeNode):
    features: FourierFeatures
    whiteners: Array  # [folds, D, D]; each from all the other folds

    def __call__(self, blocks: FoldBlocks, states: Array, actions: Array) -> Array:
        def compute_block(rows: Array, fold: Array) -> Array:
            whitened = self.features(states[rows], actions[rows]) @ self.whiteners[fold]
            return jnp.sum(whitened**2, axis=1)

        return blocks.map_blocks(compute_block)


class LeverageSupport(struct.PyTreeNode):
    leverage: _Leverage
    blocks: FoldBlocks
    states: Array
    unfamiliar_threshold: Array
    support_threshold: Array
    action_range: tuple[Array, Array]

    def compute_support_mask(self, actions: Array) -> SupportMask:
        leverage = self.leverage(self.blocks, self.states, actions)
        low, high = self.action_range
        is_in_range = ((low <= actions) & (actions <= high)).reshape(len(actions), -1).all(axis=1)
        supported = is_in_range & (leverage <= self.support_threshold)  # false for NaN
        return SupportMask(supported, leverage > self.unfamiliar_threshold)


@jax.jit
@exact_products
def fit_leverage_support(key: Array, problem: Problem) -> Support:
    dataset = problem.dataset
    features = FourierFeatures.sample(key, dataset, FEATURE_COUNT, LENGTH_SCALE)
    has_weight = problem.compute_row_weights(favour_early_steps=False) > 0
    blocks = FoldBlocks.from_folds(dataset.episode % FOLD_COUNT, FOLD_COUNT)

    def add_block(grams: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        rows, fold = block
        is_counted = (rows >= 0) & has_weight[rows]
        phi = features(dataset.observation[rows], dataset.action[rows]) * is_counted[:, None]
        return grams.at[fold].add(phi.T @ phi), None

    grams = jnp.zeros((FOLD_COUNT, FEATURE_COUNT, FEATURE_COUNT))
    grams, _ = jax.lax.scan(add_block, grams, (blocks.rows, blocks.fold))
    other_folds = jnp.tensordot(1 - jnp.eye(FOLD_COUNT), grams, 1)
    whiteners = jax.lax.map(lambda gram: whitener(gram, RIDGE), other_folds)
    if dataset.num_actions is None:  # a sketch gives each leverage to 12%, at a third of the cost
        signs = np.random.default_rng(0).choice([-1, 1], (FEATURE_COUNT, SKETCH_SIZE))
        whiteners @= signs / SKETCH_SIZE**0.5
    leverage = _Leverage(features, whiteners)

    logged = leverage(blocks, dataset.observation, dataset.action)
    # At an episode's end, its last pair substitutes for the next one, which was not logged.
    at_next_states = jnp.where(dataset.terminated | dataset.truncated, logged, jnp.roll(logged, -1))
    at_starts = logged[dataset.episode_start]
    if dataset.custom_start_states is not None:  # no action was logged there
        at_starts = jnp.full_like(at_starts, jnp.median(at_starts))
    reference = jnp.append(at_next_states, at_starts)
    unfamiliar_threshold = UNFAMILIAR_RATIO * reference
    # The quantile alone would flag the dataset's rarest transitions, however large it is.
    similar = jnp.minimum(SIMILAR_RATIO * reference, MAX_SIMILAR_LEVERAGE)
    typical = jnp.maximum(jnp.quantile(logged, LOGGED_QUANTILE), similar)
    threshold = jnp.minimum(typical, unfamiliar_threshold).clip(MIN_THRESHOLD, MAX_THRESHOLD)
    low, high = dataset.action_range
    rounding = 1e-4 * jnp.maximum(jnp.abs(low), jnp.abs(high))
    states, limits = problem.queried_states, (low - rounding, high + rounding)
    query_folds = jnp.append(dataset.episode, jnp.arange(dataset.num_episodes)) % FOLD_COUNT
    blocks = FoldBlocks.from_folds(query_folds, FOLD_COUNT)
    support = LeverageSupport(leverage, blocks, states, unfamiliar_threshold, threshold, limits)
    if dataset.num_actions is None:
        return support

    def check_action(action: Array) -> Array:
        return support.compute_support_mask(jnp.full(len(states), action)).supported

    return DiscreteSupport(jax.lax.map(check_action, jnp.arange(dataset.num_actions)).T)


@jax.jit
@exact_products
def compute_unsupported_fractions(
    key: Array, policy: Policy, dataset: Dataset, discount: Array
) -> Array:
    """Returns the fractions of the policy's actions that are unsupported and unfamiliar."""
    support_key, draw_key = jax.random.split(key)
    problem = Problem(policy, dataset, discount, dataset.reward.min(), dataset.reward.max())
    support = fit_leverage_support(support_key, problem)
    mask = support.compute_support_mask(problem.sample_actions(draw_key))
    return jnp.stack([~mask.supported, mask.unfamiliar]) @ problem.compute_query_weights()
