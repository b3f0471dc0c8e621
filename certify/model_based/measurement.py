"""Simulates a policy in a dynamics ensemble, without an attack and at each radius."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from certify.approximation.function_classes import ModelBased
from certify.model_based import policy_iteration
from certify.model_based.policy_iteration import Schedule, Solution, solve_scenarios
from certify.model_based.residuals import HeldOutErrors, HeldOutQuery, measure_held_out_errors
from certify.model_based.simulator import AugmentedState, Scenario, Simulator, SupportLimits
from certify.problem import Problem
from certify.robustness.distortion import get_rank_weights
from certify.robustness.objectives import Objective
from offline_agents import Dataset
from offline_agents.compilation import is_traced, jit_for_compile_time
from offline_agents.dynamics.ensemble import DynamicsEnsemble
from offline_agents.dynamics.learner import compute_checksum, is_small_problem

DISAGREEMENT_FACTOR, LEVERAGE_FACTOR = 4.0, 16.0  # multiples of the logged pairs' 99.9% quantile
MIN_DISAGREEMENT_LIMIT = 1.0  # disagreement below the linear baseline's error is tolerated
LEVERAGE_LIMIT_RANGE = 0.05, 10.0  # 20 similar rows give 0.05, and an unlogged input about 100
NOISE_SCALES = (1.0, 0.5, 3**0.5)  # as fitted, reduced and inflated
CLEAN_ENVIRONMENT_FACTOR = 4  # a step without an attack needs only one draw


class ModelCritic(struct.PyTreeNode):
    """One member's clean Q, per step."""

    simulator: Simulator
    params: Any
    scenarios: Scenario

    def __call__(self, observation: Array, action: Array) -> Array:
        # After `device_get` the leaves are NumPy arrays, which a traced index cannot index.
        simulator, scenarios = jax.tree.map(jnp.asarray, (self.simulator, self.scenarios))
        zero, scenario = jnp.zeros((), int), jax.tree.map(lambda x: x[0], scenarios)
        augmented = AugmentedState(observation, zero, scenario.start_context, zero)
        member = simulator.ensemble.get_member(0)
        return simulator.compute_q_value(self.params, member, scenario, augmented, action)


class ScenarioValues(struct.PyTreeNode):
    """Arrays start with [attackers or noise scales, start contexts]."""

    value: Array  # with the floor from the first unsupported pair on
    unpenalised_value: Array
    member_variance: Array  # between the members' values, without their simulation error
    simulation_variance: Array  # of `value`
    decrease: Array  # in the last iteration
    exit_probability: Array
    exit_rate: Array  # for each step
    remaining_weight: Array
    excess_disagreement: Array  # (policy's² − dataset's²) of the disagreement, over held-out error²
    is_finite: Array


class Measurement(struct.PyTreeNode):
    """The simulated values and errors from which a bound follows, at any confidence."""

    objective: Objective
    mu: Array  # [radii], with the clean radius first
    attacked_indices: Array  # into `mu`
    clean: ScenarioValues  # for each of NOISE_SCALES
    attacked: ScenarioValues | None  # for each attacked radius, and last for a gradient attack
    held_out: HeldOutErrors  # for the first two noise scales, and then each attacked radius
    episode_count: Array  # logged or simulated without an attack, whichever is fewer
    is_dataset_valid: Array  # the ensemble was fitted on this dataset
    member_count: int = struct.field(pytree_node=False)


def measure_policy(
    key: Array,
    problem: Problem,
    objective: Objective,
    step_mu: Array | np.ndarray,
    functions: ModelBased,
    draw_count: int,
    check_support: bool,
) -> tuple[Measurement, ModelCritic]:
    """`step_mu` is [radii, budget levels], with the clean radius first."""
    dataset = problem.dataset
    ensemble_key, params_key, clean_key, attack_key, held_out_key = jax.random.split(key, 5)
    ensemble: Any = functions.fit(ensemble_key, dataset).ensemble
    scenarios, is_valid, constants = _prepare_inputs(problem, objective, ensemble, check_support)
    simulator = Simulator(
        ensemble=ensemble,
        policy=problem.policy,
        objective=objective,
        reward_range=(problem.floor, problem.ceiling),
        reward_function=functions.reward_function,
        termination_function=functions.termination_function,
        **constants,
    )
    context_count = len(scenarios.noise_scale) // len(NOISE_SCALES)

    # Several start contexts share the networks, so each needs fewer environments.
    environment_count = max(functions.environments // min(context_count, 2), 2)
    hidden, default_rounds = ((64, 64), 10) if is_small_problem(dataset) else ((128, 128), 20)
    rounds = default_rounds if functions.rounds is None else functions.rounds
    params = policy_iteration.init_params(params_key, simulator, dataset, scenarios, hidden)
    schedule = Schedule(CLEAN_ENVIRONMENT_FACTOR * environment_count, rounds)
    clean = solve_scenarios(clean_key, simulator, dataset, scenarios, params, schedule)
    critic = ModelCritic(simulator, clean.params, scenarios)
    runs = [(scenarios, clean)]

    indices = np.arange(1, len(step_mu))
    if not is_traced(step_mu):
        indices = np.flatnonzero(np.asarray(step_mu)[:, -1])
    if len(indices):
        scenarios = _list_attack_scenarios(objective, dataset, step_mu, indices, draw_count)
        schedule = Schedule(environment_count, rounds)
        run = solve_scenarios(attack_key, simulator, dataset, scenarios, clean.params, schedule)
        runs.append((scenarios, run))
    values, queries = _summarise_runs(runs, ensemble, context_count)
    return Measurement(
        objective=objective,
        mu=jnp.asarray(step_mu[:, -1]),
        attacked_indices=jnp.asarray(indices, int),
        clean=values[0],
        attacked=values[1] if len(indices) else None,
        held_out=measure_held_out_errors(held_out_key, simulator, problem, queries),
        member_count=ensemble.member_count,
        episode_count=jnp.minimum(clean.trajectory_count, dataset.num_episodes),
        is_dataset_valid=is_valid,
    ), critic


@jit_for_compile_time
def _prepare_inputs(
    problem: Problem, objective: Objective, ensemble: DynamicsEnsemble, check_support: Array | bool
) -> tuple[Scenario, Array, dict[str, Any]]:
    """Returns the clean scenarios, whether the ensemble matches the dataset, and constants."""
    limits = SupportLimits(
        jnp.maximum(DISAGREEMENT_FACTOR * ensemble.disagreement_quantile, MIN_DISAGREEMENT_LIMIT),
        jnp.clip(LEVERAGE_FACTOR * ensemble.leverage_quantile, *LEVERAGE_LIMIT_RANGE),
    )
    count = len(NOISE_SCALES)
    scenarios = Scenario(
        step_mu=jnp.zeros((count, 1)),
        cumulative_weights=jnp.tile(jnp.arange(2.0), (count, 1, 1)),
        start_context=None,  # type: ignore[arg-type]
        noise_scale=jnp.array(NOISE_SCALES),
        uses_gradient=jnp.zeros(count, bool),
    )
    is_dataset_valid = ensemble.checksum == compute_checksum(problem.dataset)
    constants = {
        "limits": jax.tree.map(lambda limit: jnp.where(check_support, limit, jnp.inf), limits),
        "value_offset": problem.dataset.reward.mean().clip(objective.floor, objective.ceiling),
    }
    return _repeat_for_contexts(scenarios, objective, problem.dataset), is_dataset_valid, constants


@functools.partial(jit_for_compile_time, static_argnames="draw_count")
def _list_attack_scenarios(
    objective: Objective, dataset: Dataset, step_mu: Any, indices: np.ndarray, draw_count: int
) -> Scenario:
    """Returns a scenario for each radius in `indices`, then a gradient attack at the largest."""
    step_mu = jnp.r_[step_mu[indices], step_mu.max(axis=0, keepdims=True)]
    scenarios = Scenario(
        step_mu=step_mu,
        cumulative_weights=get_rank_weights(step_mu, draw_count),
        start_context=None,  # type: ignore[arg-type]
        noise_scale=jnp.ones(len(step_mu)),
        uses_gradient=jnp.arange(len(step_mu)) == len(indices),
    )
    return _repeat_for_contexts(scenarios, objective, dataset)


def _repeat_for_contexts(scenarios: Scenario, objective: Objective, dataset: Dataset) -> Scenario:
    contexts = objective.get_start_contexts(dataset)
    repeated = jax.tree.map(lambda x: jnp.repeat(x, len(contexts.cap), axis=0), scenarios)
    tiled = jax.tree.map(lambda x: jnp.tile(x, len(scenarios.noise_scale)), contexts)
    return repeated.replace(start_context=tiled)


@functools.partial(jit_for_compile_time, static_argnames="context_count")
def _summarise_runs(
    runs: list[tuple[Scenario, Solution]], ensemble: DynamicsEnsemble, context_count: int
) -> tuple[list[ScenarioValues], HeldOutQuery]:
    def split_contexts(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(-1, context_count, *x.shape[1:]), tree)

    def list_queries(scenarios: Scenario, solution: Solution) -> HeldOutQuery:
        """The last scenario of each run, inflated noise or a gradient attack, needs none."""
        scenarios = scenarios.replace(step_mu=scenarios.step_mu[:, -1:], cumulative_weights=None)
        fields = split_contexts((scenarios, solution.last.totals, solution.visits))
        count = len(scenarios.noise_scale) // context_count - 1
        params = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), solution.params)
        return HeldOutQuery(params, *jax.tree.map(lambda x: x[:-1], fields))

    queries = jax.tree.map(lambda *x: jnp.concatenate(x), *(list_queries(*run) for run in runs))
    return [split_contexts(_summarise_run(solution, ensemble)) for _, solution in runs], queries


def _summarise_run(solution: Solution, ensemble: DynamicsEnsemble) -> ScenarioValues:
    previous, last = solution.previous, solution.last
    pooled = last if previous is None else policy_iteration.pool_evaluations(previous, last, 0.5)
    values, totals = pooled.totals.value, jax.tree.map(lambda x: x.mean(axis=1), pooled.totals)
    variance = pooled.value_variance.mean(axis=1)
    # An earlier attacker may be weaker, so its evaluation may only lower the value.
    shift = jnp.minimum(last.totals.value.mean(axis=1) - totals.value, 0)
    disagreement = totals.disagreement / jnp.maximum(totals.step_weight, 1e-20)
    return ScenarioValues(
        value=totals.value + shift,
        unpenalised_value=totals.unpenalised_value + shift,
        member_variance=jnp.maximum(values.var(axis=1, ddof=1) - variance, 0),
        simulation_variance=variance / values.shape[1],
        decrease=0 * shift
        if previous is None
        else policy_iteration.compute_decrease(previous, last),
        exit_probability=totals.exit_weight,
        exit_rate=totals.exit_weight / jnp.maximum(totals.exit_weight + totals.step_weight, 1e-20),
        remaining_weight=pooled.remaining_weight.mean(axis=1),
        is_finite=totals.non_finite_count == 0,
        excess_disagreement=(disagreement**2 - ensemble.mean_disagreement**2)
        / (ensemble.mean_error**2 + 1e-12),
    )
