"""The nested bound of a finite problem by dynamic programming, valid at every sample size.

Values are measured from the floor, so anything that the dataset does not cover has the value 0.
Value iteration increases from 0, so stopping early also keeps the bound valid.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.features import TableFeatures
from certify.approximation.function_classes import Tabular
from certify.approximation.reward_range import average_exit_weights, is_in_other_episode
from certify.nested import confidence_sets
from certify.nested.confidence_sets import compute_empirical_mean, compute_robust_mean
from certify.problem import Problem
from certify.results import Diagnostics
from certify.robustness.action_samples import count_sampled_actions
from certify.robustness.distortion import compute_distorted_mean
from certify.robustness.objectives import Context, Objective, sum_discounts
from certify.robustness.solution import Bound
from certify.robustness.threat_model import minimise_over_budget
from offline_agents.precision import exact_products

DRAW_ALPHA_FRACTION = 0.1
TAIL_TOLERANCE = 1e-6  # the fraction of an infinite-horizon value that is left at the floor
THRESHOLD_COUNT = 256


class EmpiricalMDP(struct.PyTreeNode):
    """The dataset's outcomes and the policy's sampled actions, with or without margins."""

    outcomes: confidence_sets.Outcomes
    probabilities: Array  # [states, actions]; any missing mass is on actions unknown to the dataset
    margin: Array  # ln(1/α)/draws, for the probability of each set of actions; 0 if empirical
    compute_mean: Callable[..., Array] = struct.field(pytree_node=False)

    @classmethod
    def build_pair(
        cls, key: Array, problem: Problem, table: Tabular, draw_count: int, alpha: Array
    ) -> tuple[Self, Self]:
        """Returns the pessimistic MDP and the empirical one."""
        states, action_count = table.features.states, table.features.num_actions
        counts = count_sampled_actions(key, problem.policy, states, action_count, draw_count)
        probabilities = counts / draw_count
        log_set_count = jnp.log(len(states)) + action_count * jnp.log(2.0)
        margin = (log_set_count - jnp.log(DRAW_ALPHA_FRACTION * alpha)) / draw_count
        # α is halved, because the dataset determines whether rewards are binned.
        outcome_alpha = (1 - DRAW_ALPHA_FRACTION) * alpha / 2
        outcomes = confidence_sets.count_outcomes(problem, table, outcome_alpha)
        pessimistic = cls(outcomes, probabilities, margin, compute_robust_mean)
        return pessimistic, cls(outcomes, probabilities, 0 * margin, compute_empirical_mean)

    @property
    def is_terminal(self) -> Array:
        return self.outcomes.successor == len(self.probabilities)

    def average_outcomes(self, values: Array) -> Array:
        """Maps [..., pairs, outcomes] values to their [..., pairs] means."""
        mean = jnp.vectorize(self.compute_mean, signature="(o),(o),()->()")
        return mean(values, self.outcomes.counts, self.outcomes.kl_radius)

    def average_actions(self, q: Array, step_mu: Array) -> Array:
        """Maps [levels, ..., pairs] to [levels, ..., states], under the worst use of the budget."""

        def distort_state(q: Array, probabilities: Array) -> Array:
            def widen(probability: Array) -> Array:  # Bernstein's upper bound
                probability = probability.clip(0, 1)
                return probability + jnp.sqrt(2 * self.margin * probability) + 2 * self.margin

            return compute_distorted_mean(q, probabilities, step_mu[:, None], widen)

        q = q[..., :-1].reshape(*q.shape[:-1], *self.probabilities.shape)
        values = jnp.vectorize(distort_state, signature="(a),(a)->(k)")(q, self.probabilities)
        return minimise_over_budget(jnp.moveaxis(values, -1, 1))

    def solve(
        self, objective: Objective, step_mu: Array, backup: Callable[..., Array], *shape: int
    ) -> tuple[Array, Array]:
        """Runs backward induction, where `backup(next_values, steps_left)` values each outcome.

        Returns the start's value and each pair's Q, with the whole budget available.
        """
        pair_count, state_count = len(self.outcomes.counts), len(self.probabilities)

        def gather_next(values: Array) -> Array:
            padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 2)])
            return padded[..., self.outcomes.successor]

        def sweep(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            steps_left = jnp.float32(index + 1 if objective.horizon else jnp.inf)
            q = self.average_outcomes(backup(gather_next(carry[0]), steps_left))
            return self.average_actions(q, step_mu), q

        discount = objective.discount.clip(TAIL_TOLERANCE, 1 - TAIL_TOLERANCE)
        tail_steps = jnp.int32(jnp.ceil(jnp.log(TAIL_TOLERANCE) / jnp.log(discount)))
        sweep_count = objective.horizon or tail_steps * (objective.discount < 1)
        zeros = tuple(jnp.zeros((len(step_mu), *shape, size)) for size in (state_count, pair_count))
        values, q = jax.lax.fori_loop(0, sweep_count, sweep, zeros)
        return self.average_outcomes(gather_next(values[-1]))[..., -1], q[-1, ..., :-1]

    def compute_value(
        self, objective: Objective, step_mu: Array, mirror: bool = False
    ) -> tuple[Array, Array]:
        """Returns the value above the floor or, with `mirror`, the least gap to the ceiling."""
        reward, terminated = self.outcomes.reward, self.is_terminal

        def backup(next_values: Array, steps_left: Array) -> Array:
            context = Context(steps_left, objective.ceiling)
            reward_term, continuation, _ = objective.get_backup_terms(reward, terminated, context)
            limit, sign = (objective.ceiling, -1) if mirror else (objective.floor, 1)
            excess = sign * (reward_term - (1 - continuation) * limit)
            return jnp.maximum(excess + continuation * next_values, 0)

        return self.solve(objective, step_mu, backup)

    def compute_exit_probability(self, objective: Objective, step_mu: Array) -> Array:
        """Returns the largest E γ^τ under attack, where τ is the first unlogged pair's timestep."""
        reward, terminated = self.outcomes.reward, self.is_terminal

        def compute_known_weight(next_weights: Array, steps_left: Array) -> Array:
            context = Context(steps_left, objective.ceiling)
            _, continuation, _ = objective.get_backup_terms(reward, terminated, context)
            return 1 - continuation + continuation * next_weights

        return jnp.clip(1 - self.solve(objective, step_mu, compute_known_weight)[0], 0, 1)

    def compute_tails(self, objective: Objective, step_mu: Array, thresholds: Array) -> Array:
        """Returns P(return ≥ y) for evenly spaced y. Each step rounds the required return up."""
        spacing = thresholds[1] - thresholds[0]
        required = thresholds[:, None, None] - self.outcomes.reward
        remainder = required / jnp.maximum(objective.discount, 1e-30)
        # Dividing by a power of two is exact, so not even the smallest cost is rounded away.
        index = (jnp.ceil(remainder / spacing) - thresholds[0] / spacing).clip(0, len(thresholds))

        def backup(next_values: Array, steps_left: Array) -> Array:
            padded = jnp.pad(next_values, [(0, 0), (0, 1), (0, 0), (0, 0)])
            next_probability = jnp.take_along_axis(padded, jnp.int32(index)[None], axis=1)
            is_last = self.is_terminal | (steps_left <= 1)
            weight = sum_discounts(objective.discount, steps_left - 1)
            guaranteed = jnp.where(is_last, 0, objective.discount * objective.floor * weight)
            return jnp.where(required <= guaranteed, 1.0, next_probability * ~is_last)

        return self.solve(objective, step_mu, backup, len(thresholds))[0]


class TableCritic(struct.PyTreeNode):
    features: TableFeatures
    q_values: Array  # above the floor
    floor: Array

    def __call__(self, observation: Array, action: Array) -> Array:
        return self.floor + self.features(observation, action) @ self.q_values


def _measure_exits(
    mdp: EmpiricalMDP, problem: Problem, objective: Objective, step_mu: Array, table: Tabular
) -> Diagnostics:
    dataset = problem.dataset
    is_supported = is_in_other_episode(dataset, table.features)
    exits = jax.vmap(lambda step_mu: mdp.compute_exit_probability(objective, step_mu))(step_mu)
    remaining_weight = objective.compute_remaining_weight(dataset.timestep)
    held_out = average_exit_weights(dataset, is_supported, remaining_weight)
    return Diagnostics.create(exit_chance=exits[:, None], held_out_exit_chance=held_out)


@functools.partial(jax.jit, static_argnames="draw_count")
@exact_products
def compute_tabular_bound(
    key: Array,
    problem: Problem,
    objective: Objective,
    step_mu: Array,
    table: Tabular,
    draw_count: int,
    alpha: Array,
) -> Bound:
    pessimistic, empirical = EmpiricalMDP.build_pair(key, problem, table, draw_count, alpha)
    lower, _ = jax.vmap(lambda step_mu: pessimistic.compute_value(objective, step_mu))(step_mu)
    estimate, q = jax.vmap(lambda step_mu: empirical.compute_value(objective, step_mu))(step_mu)
    upper = objective.ceiling - pessimistic.compute_value(objective, step_mu[0, :1], mirror=True)[0]
    estimate, lower = estimate[:, None], lower[:, None]
    counts, probabilities = empirical.outcomes.counts[:-1], empirical.probabilities
    is_visited = (counts.sum(axis=1) > 0).reshape(probabilities.shape)
    visits = counts.reshape(len(is_visited), -1).sum(axis=1)
    unsupported = jnp.average(1 - (is_visited * probabilities).sum(axis=1), weights=visits)
    exits = _measure_exits(empirical, problem, objective, step_mu, table)
    # Rewards that were rounded down give no upper bound.
    is_unrounded = jnp.isin(problem.dataset.reward, table.reward_levels).all()
    return Bound(
        estimate=objective.floor + estimate,
        lower=objective.floor + lower,
        upper=jnp.full_like(lower, jnp.where(is_unrounded, upper, objective.ceiling)),
        diagnostics=exits.replace(
            unsupported_share=unsupported.clip(min=0),
            support_cost=exits.exit_chance * (objective.ceiling - objective.floor),
            sampling_error=estimate - lower,
        ),
        faults={},
        critic=TableCritic(table.features, q[0], objective.floor),
    )


@functools.partial(jax.jit, static_argnames="draw_count")
@exact_products
def compute_tabular_tails(
    key: Array,
    problem: Problem,
    objective: Objective,
    step_mu: Array,
    table: Tabular,
    draw_count: int,
    alpha: Array,
) -> tuple[Array, Array, Diagnostics]:
    """Returns thresholds y in Q's unit, joint [radii, y] bounds on P(G ≥ y), and diagnostics."""
    pessimistic, empirical = EmpiricalMDP.build_pair(key, problem, table, draw_count, alpha)
    weight = sum_discounts(objective.discount, objective.step_count)
    # The required return can approach 0, whatever the floor and the ceiling are.
    low = weight * jnp.minimum(objective.floor, 0)
    high = weight * jnp.maximum(objective.ceiling, 0)
    # A power of two represents integer returns exactly.
    spacing = 2 ** jnp.ceil(jnp.log2((high - low + 1e-30) / (THRESHOLD_COUNT - 2)))
    thresholds = spacing * (jnp.floor(low / spacing) + jnp.arange(THRESHOLD_COUNT))
    tails = jax.lax.map(lambda mu: pessimistic.compute_tails(objective, mu, thresholds), step_mu)
    diagnostics = _measure_exits(empirical, problem, objective, step_mu, table)
    return thresholds / weight, tails, diagnostics
