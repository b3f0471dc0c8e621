"""The nested bound from an ensemble of fitted Q networks."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify import margins
from certify.approximation.fitted_q import FittedQ, Networks, compute_min_fit_steps, fit_networks
from certify.approximation.function_classes import Neural
from certify.approximation.sample_weights import ActionResidualEncoder, compute_sample_weights
from certify.approximation.support import FullSupport, SupportMask, is_support_insufficient
from certify.nested.backup import SUPPORT_PENALISED, UNPENALISED, NestedRegression
from certify.nested.residuals import NetworkEvaluation, evaluate_network
from certify.problem import Problem
from certify.results import Diagnostics, Status
from certify.robustness.action_samples import ActionSamples, sample_policy_actions
from certify.robustness.distortion import get_rank_weights
from certify.robustness.objectives import Objective
from certify.robustness.solution import Bound
from certify.sharding import map_sharded
from certify.smoothing import remove_smoothing
from offline_agents import Policy
from offline_agents.chunks import index_leaves
from offline_agents.networks import apply_mlp_with_features
from offline_agents.precision import exact_products

LARGE_FIT = (128, 64), 12_000  # hidden layers, steps; its targets are less noisy than DICE's


class NestedCritic(struct.PyTreeNode):
    """One network's clean Q, per step."""

    params: Any
    encoder: ActionResidualEncoder
    policy: Policy
    context: Array
    scale: Array

    def __call__(self, observation: Array, action: Array) -> Array:
        policy_action, _ = self.policy.act(jax.random.key(0), (), observation)
        state = jnp.append(observation, self.encoder.pair_encoder.encode_action(policy_action))
        inputs = jnp.append(self.encoder(state, action), self.context)
        return self.scale * apply_mlp_with_features(self.params, inputs)[1][0]


def compute_neural_bound(
    key: Array,
    problem: Problem,
    objective: Objective,
    step_mu: Array,
    functions: Neural,
    draw_count: int,
    alpha: Array,
    check_support: bool,
) -> Bound:
    """Computes mean − t·sd·√(1 + 1/K) over K networks, less the other margins.

    Each network has its own initialisation and Exp(1) episode weights. docs/certificates.md
    explains the margins. Each stage is a separate program, so that it runs while the next one
    compiles.
    """
    keys = jax.random.split(key, 5)
    problem = problem.replace(discount=objective.effective_discount)  # now used only to weight rows
    support = functions.fit_support(keys[0], problem) if check_support else FullSupport()
    samples, fractions = sample_policy_actions(keys[1], problem, support, draw_count)
    regression = build_regression(keys[2], problem, objective, samples, step_mu, draw_count)
    learner = functions.build_learner(problem.dataset, math.prod(regression.head_shape), LARGE_FIT)
    networks = fit_networks(keys[3], learner, regression, functions.networks)
    return _apply_margins(keys[4], regression, learner, networks, fractions, alpha, check_support)


def build_regression(
    key: Array,
    problem: Problem,
    objective: Objective,
    samples: ActionSamples,
    step_mu: Array,
    draw_count: int,
) -> NestedRegression:
    fields = _derive_fields(key, problem, step_mu, draw_count)
    return NestedRegression(problem, objective=objective, samples=samples, **fields)


@functools.partial(jax.jit, static_argnames="draw_count")
@exact_products
def _derive_fields(key: Array, problem: Problem, step_mu: Array, draw_count: int) -> dict[str, Any]:
    weight_key, draw_key = jax.random.split(key)
    actions = problem.sample_actions(draw_key)
    weighted_states, encoder, policy_actions = compute_sample_weights(weight_key, problem, actions)
    return {
        "states": weighted_states,
        "encoder": encoder,
        "logged_inputs": encoder(weighted_states.logged, problem.dataset.action),
        "policy_actions": policy_actions,
        "timesteps": problem.dataset.timestep,
        "cumulative_weights": get_rank_weights(step_mu, draw_count),
    }


@functools.partial(jax.jit, static_argnames="check_support")
@exact_products
def _apply_margins(
    key: Array,
    regression: NestedRegression,
    learner: FittedQ,
    networks: Networks,
    fractions: SupportMask,
    alpha: Array,
    check_support: bool,
) -> Bound:
    objective, dataset = regression.objective, regression.problem.dataset
    floor, ceiling = objective.floor, objective.ceiling

    def evaluate_member(network: tuple[Array, Any, Array]) -> NetworkEvaluation:
        key, params, weights = network
        evaluate = functools.partial(apply_mlp_with_features, params)
        return evaluate_network(key, regression, evaluate, weights)

    keys = jax.random.split(key, len(networks.episode_weights))
    evaluations = map_sharded(evaluate_member, (keys, networks.params, networks.episode_weights))

    mean = jax.tree.map(lambda values: values.mean(axis=0), evaluations)

    def compute_missing_mass(visits: Array) -> Array:
        return margins.compute_missing_mass(visits, mean.leverage**2, dataset.num_episodes, alpha)

    # The ensemble's variance reflects a row's variance, unless all networks interpolate that row.
    visits = jnp.median(evaluations.visits, axis=0).clip(min=0)  # true ratios are never negative
    missing_mass = jnp.vectorize(compute_missing_mass, signature="(n)->()")(visits)
    # Episode weights cancel within a pair that few episodes visit, which hides its variance.
    row_variance = jnp.median(evaluations.row_variance, axis=0).clip(min=0)
    residual_half_width = margins.compute_normal_half_width(row_variance, alpha)
    ensemble_half_width = margins.compute_ensemble_half_width(evaluations.values, alpha)
    is_continuous = not dataset.num_actions
    smoothing_bias = margins.compute_smoothing_bias(evaluations.value_loss) * is_continuous
    fitting_margin = jnp.maximum(ensemble_half_width, residual_half_width) + smoothing_bias
    drift = mean.corrected - mean.values
    # Neither fitting noise nor the correction may raise the bound.
    unpenalised = jnp.minimum(mean.values, mean.corrected)[UNPENALISED]
    estimate = jnp.minimum(mean.values, mean.corrected).min(axis=0)
    remaining_weight = objective.compute_remaining_weight(dataset.timestep + 1)
    width = ceiling - floor
    truncated_mass = margins.compute_truncated_mass(dataset, remaining_weight)
    truncation_margin = width * truncated_mass * check_support
    missing_mass_margin = missing_mass * (estimate - floor)
    lower = estimate - fitting_margin[SUPPORT_PENALISED] - missing_mass_margin - truncation_margin

    max_cost = jnp.maximum(unpenalised - floor, 1e-3 * width + 1e-30)
    exit_probability = jnp.clip((unpenalised - estimate) / max_cost, 0, 1)
    upper_estimate = jnp.maximum(mean.values, mean.corrected)[UNPENALISED]
    unknown_gain = (exit_probability + missing_mass) * (ceiling - upper_estimate)
    upper = upper_estimate + unknown_gain + fitting_margin[UNPENALISED] + truncation_margin
    has_drift = jnp.abs(drift) > ensemble_half_width + margins.DRIFT_TOLERANCE * objective.scale
    is_too_short = learner.steps < compute_min_fit_steps(objective.effective_discount)

    diagnostics = Diagnostics.create(
        unsupported_share=jnp.maximum(1 - fractions.supported, 0),
        unfamiliar_share=fractions.unfamiliar,
        exit_chance=exit_probability,
        support_cost=unpenalised - estimate,
        horizon_cost=truncation_margin,
        sampling_error=missing_mass_margin,
        fitting_error=fitting_margin[SUPPORT_PENALISED],
        ensemble_error=ensemble_half_width[SUPPORT_PENALISED],
        residual_error=residual_half_width,
        smoothing_bias=smoothing_bias,
        missing_mass_cost=missing_mass_margin,
        drift=drift[SUPPORT_PENALISED],
        hidden_share=missing_mass,
    )
    faults = {
        Status.UNSUPPORTED: is_support_insufficient(fractions, exit_probability),
        Status.OUT_OF_RANGE: margins.is_out_of_range(mean.values[UNPENALISED], floor, ceiling),
        Status.UNSETTLED: has_drift[UNPENALISED] | is_too_short,
    }
    params = index_leaves(networks.params, 0)
    policy = remove_smoothing(regression.problem.policy)
    context = objective.encode(index_leaves(objective.get_start_contexts(dataset), 0))
    critic = NestedCritic(params, regression.encoder, policy, context, objective.scale)
    return Bound(mean.corrected[UNPENALISED], lower, upper, diagnostics, faults, critic)
