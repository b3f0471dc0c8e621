"""Confidence sets on the outcomes of each state-action pair of a finite problem.

After n visits with counts nₒ, the set is {p: Πₒ pₒ^(nₒ − 1) ≥ α·Πₒ (nₒ − 1)!/n!}. The right side is
α times the probability of this pattern of repeats under a Chinese restaurant process. The ratio of
the two is bounded by a martingale, so by Ville's inequality the set contains the true distribution
for all n simultaneously, with probability 1 − α, however many outcomes are unseen.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.special import gammaln, xlogy

from certify.approximation.function_classes import Tabular
from certify.numerics import bisect
from certify.problem import Problem
from offline_agents.chunks import map_rows


class Outcomes(struct.PyTreeNode):
    """Arrays are [pairs, outcomes]. The last pair stands for the start of an episode."""

    counts: Array
    reward: Array
    successor: Array  # a state's index; for S states, S is a termination and S + 1 is unknown
    kl_radius: Array  # [pairs]; the set is KL(the repeats' weights ‖ p) ≤ kl_radius


def count_outcomes(problem: Problem, table: Tabular, alpha: Array) -> Outcomes:
    dataset = problem.dataset
    states, action_count = table.features.states, table.features.num_actions
    pair_count, terminal, unknown = len(states) * action_count, len(states), len(states) + 1

    def find_index(observation: Array) -> Array:
        matches = (states == observation).all(axis=1)
        return jnp.where(matches.any(), matches.argmax(), unknown)

    state = map_rows(find_index, dataset.observation)
    next_state = map_rows(find_index, dataset.next_observation)
    next_state = jnp.where(dataset.usable, next_state, unknown)
    next_state = jnp.where(dataset.terminated, terminal, next_state)
    rewards = jnp.append(problem.floor, table.reward_levels)
    level = jnp.sum(dataset.reward[:, None] >= table.reward_levels, axis=1)  # rounded down
    # Timesteps with many missing next states are dropped. A few missing ones count as unknown.
    is_counted = (problem.missing_fraction <= problem.MAX_MISSING_FRACTION) & (state != unknown)
    counts = jnp.zeros((pair_count + 1, unknown + 1, len(rewards)))
    pair = state * action_count + dataset.action
    counts = counts.at[pair, next_state, level].add(is_counted, mode="drop")
    counts = counts.at[pair_count, map_rows(find_index, dataset.start_states), 0].add(1)
    counts = counts.reshape(pair_count + 1, -1)

    # The j-th pair to be visited gets α/(j(j + 1)), so that unvisited states need not be counted.
    visits = counts.sum(axis=1)
    visited_count = jnp.sum(visits > 0)
    log_threshold = jnp.log(visited_count * (visited_count + 1.0) / alpha)
    top_counts, outcome = jax.lax.top_k(counts, min(table.outcome_count, counts.shape[1]))
    repeats = jnp.maximum(top_counts - 1, 0)
    total = repeats.sum(axis=1)
    # ln n! − Σ ln (nₒ − 1)! + Σ rₒ ln(rₒ/r), arranged to avoid cancellation in float32.
    regret = _compute_stirling_gap(total) - _compute_stirling_gap(repeats).sum(axis=1)
    regret += (visits - total) * jnp.log((visits + total + 1) / 2)  # at least ln(n!/r!)
    kl_radius = (regret + log_threshold) / total
    successor, level = jnp.divmod(outcome, len(rewards))
    return Outcomes(top_counts, jnp.maximum(rewards[level], problem.floor), successor, kl_radius)


def _compute_stirling_gap(n: Array) -> Array:
    """Returns ln n! − (n ln n − n)."""
    series = jnp.log(2 * jnp.pi * n) / 2 + 1 / (12 * n)
    return jnp.where(n < 20, gammaln(n + 1) - xlogy(n, n) + n, series)


def compute_empirical_mean(values: Array, counts: Array, kl_radius: Array) -> Array:
    return values @ counts / jnp.maximum(counts.sum(), 1)


def compute_robust_mean(values: Array, counts: Array, kl_radius: Array) -> Array:
    """Returns the lowest mean of `values` ≥ 0 in one pair's set. An unseen outcome has value 0.

    By duality it is the maximum over d ≥ 0 of d·(exp(Σ p̂ₒ ln(1 + valueₒ/d) − kl_radius) − 1), so
    any d gives a valid lower bound.
    """
    repeats = jnp.maximum(counts - 1, 0)
    weights = repeats / jnp.maximum(repeats.sum(), 1)
    scale = values.max() + 1e-30

    def compute_exponent(log_d: Array) -> tuple[Array, Array]:
        relative = values / scale * jnp.exp(-log_d)
        return weights @ jnp.log1p(relative) - kl_radius, weights @ (relative / (1 + relative))

    def is_increasing(log_d: Array) -> Array:
        exponent, slope = compute_exponent(log_d)
        return exponent + jnp.log1p(-slope) > 0

    log_d, _ = bisect(is_increasing, -14, 10, iteration_count=12)
    return jnp.maximum(scale * jnp.exp(log_d) * jnp.expm1(compute_exponent(log_d)[0]), 0)
