"""The error that all members share, measured on held-out transitions.

By the simulation lemma, the true value minus the model's is, to first order, Σᵢ wᵢ·δᵢ. Here δ = r +
γV(s′) − E_model[r + γV(s′)], and w is the ratio of the policy's visitation to the dataset's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.reward_range import average_exit_weights
from certify.model_based.policy_iteration import Totals
from certify.model_based.simulator import AugmentedState, Scenario, Simulator
from certify.model_based.visitation import VisitSample
from certify.problem import Problem
from certify.robustness.distortion import distort_probability
from offline_agents.chunks import FoldBlocks, index_leaves
from offline_agents.compilation import jit_for_compile_time
from offline_agents.dynamics.learner import assign_folds
from offline_agents.precision import exact_products

TOP_ROW_EXPONENT = 3


class HeldOutErrors(struct.PyTreeNode):
    """Arrays start with [attackers or noise scales, start contexts]; see `objectives.Context`.

    An unseen outcome could occur in any group of rows: those with the highest w, or one stratum.
    """

    bias: Array  # the model's value minus the true one
    bias_error: Array  # its standard error, with episodes as the independent units
    matched_bias: Array  # the same two, with nearest-neighbour weights for the clean policy
    matched_bias_error: Array
    visits_per_row: Array  # [..., groups]; the policy's expected visits to one of a group's rows
    group_values: Array  # [..., groups]; Q at those rows
    exit_probability: Array  # E γ^τ for the dataset's own episodes


class HeldOutQuery(struct.PyTreeNode):
    """One attacker or noise scale. All but `params` start with an axis over start contexts."""

    params: Any
    scenarios: Scenario
    totals: Totals  # [start contexts, members, ...]
    visits: VisitSample


def _sum_by_stratum(values: Array, indices: Array, count: int) -> Array:
    """Sums [rows, ...] values to [..., strata]."""
    return jnp.moveaxis(jax.ops.segment_sum(values, indices, count), 0, -1)


def _average_top_rows(weights: Array, q_values: Array) -> Array:
    """Returns the [2, ..., 1] means of w and Q over the rows, weighted in proportion to w³.

    The single largest w is not used, as a least-squares ratio overshoots at its few largest rows.
    """
    weights = weights.clip(min=0)
    mass = (weights / jnp.maximum(weights.max(axis=0), 1e-20)) ** TOP_ROW_EXPONENT
    sums = jnp.sum(mass * jnp.stack([weights, q_values]), axis=1)
    return (sums / jnp.maximum(mass.sum(axis=0), 1))[..., None]


@jit_for_compile_time
@exact_products
def measure_held_out_errors(
    key: Array, simulator: Simulator, problem: Problem, queries: HeldOutQuery
) -> HeldOutErrors:
    """Predicts each row with the member that did not train on its episode, for stacked queries.

    wᵢ = ψᵢᵀ·E_π ψ, for whitened features ψ, is the least-squares estimate of the density ratio.
    """
    dataset = problem.dataset
    ensemble, objective, timesteps = simulator.ensemble, simulator.objective, dataset.timestep
    member_count = ensemble.member_count
    blocks = FoldBlocks.from_folds(assign_folds(dataset, member_count), member_count)
    # Where timeouts have no next state, that timestep's terminations would be over-represented.
    row_weights = jnp.where(dataset.terminated, 1 - problem.missing_fraction, dataset.usable)

    # Each member's features are averaged over all members' trajectories, as noise inflates w.
    mean_features = jnp.einsum(
        "qckf,kfg->kqcg", queries.totals.features.mean(axis=2), ensemble.members.whitening
    )

    def evaluate_row(row: Array, uniforms: Array, fold: Array) -> tuple[Array, ...]:
        member, logged = ensemble.get_member(fold), dataset.get_rows(row)
        context = objective.sample_context(uniforms[:2], timesteps[row])
        augmented = AugmentedState(logged.observation, timesteps[row], context, jnp.zeros((), int))

        def compute_residual(params: Any, scenario: Scenario) -> tuple[Array, Array]:
            current = augmented.replace(context=context.replace(cap=scenario.start_context.cap))
            reward_term, continuation, next_augmented = simulator.apply_outcome(
                current, logged.reward, logged.terminated, logged.next_observation
            )
            next_value = simulator.compute_value(params, scenario, next_augmented)
            sample = simulator.sample_transition(
                uniforms[2:], params, member, scenario, current, logged.action
            )
            residual = reward_term + continuation * next_value - sample.backup
            return residual / objective.compute_step_weight(context), sample.backup

        residuals, q_values = jax.vmap(jax.vmap(compute_residual, (None, 0)))(
            queries.params, queries.scenarios
        )
        inputs = ensemble.layout.encode_inputs(logged.observation, logged.action)
        is_supported, _ = simulator.check_support(member, augmented, logged.action)
        weights = mean_features[fold] @ member.compute_whitened_features(inputs)
        stratum = ensemble.strata.find_index(logged.observation, logged.action)
        return residuals, q_values, weights, is_supported, stratum

    def evaluate_block(rows: Array, fold: Array) -> Any:
        shape = len(rows), 2 + simulator.uniform_count
        uniforms = jax.random.uniform(jax.random.fold_in(key, rows[0]), shape)
        return jax.vmap(evaluate_row, (0, 0, None))(rows, uniforms, fold)

    residuals, q_values, weights, is_supported, row_strata = blocks.map_blocks(evaluate_block)
    # A member's whitening comes from the K − 1 folds that it was trained on.
    weights *= is_supported[:, None, None] * (member_count - 1) / member_count
    reward_weight = queries.totals.reward_weight.mean(-1)
    row_counts, is_counted = ensemble.strata.row_counts, dataset.usable & is_supported
    sum_by_stratum = functools.partial(_sum_by_stratum, indices=row_strata, count=len(row_counts))
    top_weights, top_values = _average_top_rows(weights * is_counted[:, None, None], q_values)

    # Smooth features cannot isolate a stratum, so w is shifted to match each stratum's visits.
    fractions = jax.vmap(jax.vmap(lambda x: x.compute_stratum_fractions(ensemble)))(queries.visits)
    row_weights = (row_weights * is_supported)[:, None, None]
    shortfall = reward_weight[..., None] * fractions - sum_by_stratum(row_weights * weights)
    shift = shortfall / sum_by_stratum(row_weights).clip(min=1e-6)
    weights = row_weights * (weights + jnp.moveaxis(shift, -1, 0)[row_strata])
    clean_visits = index_leaves(queries.visits, (0, 0))
    matches = clean_visits.match_rows(ensemble, dataset, jnp.where(is_counted, row_strata, -1))
    all_weights = jnp.stack([weights, matches[:, None, None] * reward_weight], axis=1)
    by_episode = dataset.sum_by_episode(all_weights * residuals[:, None])
    bias, matched_bias = -by_episode.sum(axis=0)
    bias_error, matched_bias_error = by_episode.std(axis=0, ddof=1) * dataset.num_episodes**0.5

    # The other groups are the strata, in which all rows have the same weight.
    is_counted = is_counted[:, None, None]
    stratum_q = sum_by_stratum(is_counted * q_values) / sum_by_stratum(1.0 * is_counted).clip(min=1)
    # The simulated attacker avoids a stratum that only appears to be good. A real one may steer
    # to it, so each stratum gets the Neyman-Pearson limit for an attack on the whole trajectory.
    action_key = jax.random.fold_in(key, dataset.num_transitions)
    clean_fractions = clean_visits.compute_expected_fractions(
        action_key, ensemble, simulator.policy
    )
    trajectory_mu = queries.scenarios.step_mu[..., -1:] / jnp.sqrt(1 - objective.effective_discount)
    attacked_fractions = distort_probability(clean_fractions, trajectory_mu)
    stratum_visits = reward_weight[..., None] * attacked_fractions * (row_counts > 0)
    stratum_weights = stratum_visits / row_counts.clip(min=1)
    horizon = queries.totals.step_weight.mean(-1) / jnp.maximum(reward_weight, 1e-20)
    exit_probability = average_exit_weights(
        dataset, is_supported | ~dataset.usable, objective.compute_remaining_weight(timesteps)
    )
    return HeldOutErrors(
        bias=bias,
        bias_error=bias_error,
        matched_bias=matched_bias,
        matched_bias_error=matched_bias_error,
        visits_per_row=jnp.concatenate([top_weights, stratum_weights], -1) * horizon[..., None],
        group_values=jnp.concatenate([top_values, stratum_q], -1),
        exit_probability=jnp.full(horizon.shape, exit_probability),
    )
