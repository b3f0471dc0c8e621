"""CoinDICE's saddle point on given features, solved in closed form (Dai et al. 2020).

With q = (1 − γ)Q, δ = (1 − γ)r + γ·q(s′, π) − q(s, a) and sample weights w, the Lagrangian is

    L(q, ζ, w) = E_w q(s₀, π) + E_w[ζ(s, a)·δ].

For q = q₀ + φᵀθ and ζ = φᵀβ it is bilinear, so its saddle point is a linear solve. The endpoints of
the interval are the minimum and maximum saddle value over a divergence ball of weights.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.density_ratios import build_damped_system
from certify.approximation.fitted_q import EXIT, SUPPORTED_VALUE, VALUE
from certify.dice.divergence_ball import compute_worst_case_weights
from certify.dice.solution import BasisOutputs, NextOutputs, Solution, SolverConfig
from certify.problem import Problem
from offline_agents.linear_algebra import solve_linear

FRANK_WOLFE_STEPS = 2


class _Equation(struct.PyTreeNode):
    """The Bellman equation for θ."""

    features: Array  # [N, D]
    differences: Array  # [N, D]; φ(s, a) − γ·φ(s′, π)
    start_features: Array  # [episodes, D]

    def compute_matrix(self, row_weights: Array) -> Array:
        return (self.features * row_weights[:, None]).T @ self.differences


class _InitialResiduals(struct.PyTreeNode):
    """The Bellman errors and start values of q₀, which θ corrects."""

    errors: Array  # [N]
    start_values: Array  # [episodes]


class _SaddlePoint(struct.PyTreeNode):
    value: Array
    ratios: Array  # [N]; ζ
    errors: Array  # [N]; δ
    start_values: Array  # [episodes]


def _solve_saddle(
    equation: _Equation,
    initial: _InitialResiduals,
    matrix: Array,
    row_weights: Array,
    start_weights: Array,
    damping: Array,
) -> _SaddlePoint:
    size = len(matrix)
    system, zeros = build_damped_system(matrix, damping), jnp.zeros(size)
    primal = jnp.append(zeros, (row_weights * initial.errors) @ equation.features)
    dual = jnp.append(start_weights @ equation.start_features, zeros)
    solution = solve_linear(system, jnp.stack([primal, dual], axis=1))
    theta, beta = solution[:size, 0], solution[size:, 1]
    start_values = initial.start_values + equation.start_features @ theta
    errors = initial.errors - equation.differences @ theta
    ratios = equation.features @ beta
    # This is 0 at the exact solution. Computed from the rows, it cancels the solve's rounding.
    refinement = (row_weights * ratios) @ errors + damping * beta @ solution[size:, 0]
    return _SaddlePoint(start_weights @ start_values + refinement, ratios, errors, start_values)


def _build_equation(problem: Problem, logged: BasisOutputs, queried: BasisOutputs) -> _Equation:
    next_features, start_features = jnp.split(queried.features, [len(logged.features)])
    differences = logged.features - problem.continuation[:, None] * next_features
    return _Equation(logged.features, differences, start_features)


def _compute_residuals(problem: Problem, values: Array, queried: Array) -> _InitialResiduals:
    rewards = (1 - problem.discount) * problem.dataset.reward
    next_values, start_values = jnp.split(queried, [len(values)])
    return _InitialResiduals(rewards + problem.continuation * next_values - values, start_values)


def solve_without_support_penalty(
    problem: Problem, config: SolverConfig, logged: BasisOutputs, queried: BasisOutputs
) -> _SaddlePoint:
    """Solves with uniform sample weights, and with every action treated as supported."""
    equation = _build_equation(problem, logged, queried)
    episode_count, row_weights = problem.dataset.num_episodes, config.row_weights
    initial = _compute_residuals(problem, logged.heads[:, VALUE], queried.heads[:, VALUE])
    start_weights = jnp.full(episode_count, 1 / episode_count)
    matrix = equation.compute_matrix(row_weights)
    return _solve_saddle(equation, initial, matrix, row_weights, start_weights, config.damping)


def solve_coindice(
    problem: Problem, config: SolverConfig, logged: BasisOutputs, next_outputs: NextOutputs
) -> Solution:
    dataset, damping, masked = problem.dataset, config.damping, next_outputs.masked
    row_count, episode_count = dataset.num_transitions, dataset.num_episodes
    episode, uniform = dataset.episode, jnp.full(episode_count, 1 / episode_count)
    start_fraction = 1 / dataset.lengths[episode]

    def compute_losses(saddle: _SaddlePoint) -> Array:
        """Returns each sample's term ℓ of the Lagrangian, the value's derivative in its weight."""
        corrections = config.row_weights * saddle.ratios * saddle.errors
        starts = (saddle.start_values - saddle.value) / episode_count
        if config.is_per_episode:
            return episode_count * (starts + dataset.sum_by_episode(corrections))
        return row_count * (starts[episode] * start_fraction + corrections)

    equation = _build_equation(problem, logged, masked)
    matrix = equation.compute_matrix(config.row_weights)

    def solve_weighted(initial: _InitialResiduals, weights: Array) -> _SaddlePoint:
        if config.is_per_episode:
            row_weights, starts = weights[episode], weights
        else:
            row_weights, starts = weights, dataset.sum_by_episode(weights * start_fraction)
        row_weights *= config.row_weights
        matrix = equation.compute_matrix(row_weights)
        return _solve_saddle(equation, initial, matrix, row_weights, starts / starts.sum(), damping)

    def solve_endpoint(case: tuple[Array, Array]) -> tuple[Array, ...]:
        """Minimises sign·value by Frank-Wolfe steps, with a bound from the duality gap."""
        sign, exit_value = case

        def add_exit_value(outputs: BasisOutputs) -> Array:
            return outputs.heads[:, SUPPORTED_VALUE] + exit_value * outputs.heads[:, EXIT]

        initial = _compute_residuals(problem, add_exit_value(logged), add_exit_value(masked))
        nominal = _solve_saddle(equation, initial, matrix, config.row_weights, uniform, damping)

        def find_worst_weights(slopes: Array) -> Array:
            return compute_worst_case_weights(slopes, config.radius, config.divergence)

        def step(weights: Array, _: None) -> tuple[Array, Array]:
            saddle = solve_weighted(initial, weights)
            slopes = sign * compute_losses(saddle)
            next_weights = find_worst_weights(slopes)
            gap = jnp.mean((next_weights - weights) * slopes)
            return next_weights, sign * saddle.value + jnp.minimum(gap, 0)

        weights = find_worst_weights(sign * compute_losses(nominal))
        _, bounds = jax.lax.scan(step, weights, length=FRANK_WOLFE_STEPS)
        endpoint = sign * jnp.minimum(bounds.min(), sign * nominal.value)
        return nominal.value, initial.start_values.mean(), endpoint, nominal.ratios

    cases = jnp.array([1.0, -1.0]), jnp.array([problem.floor, problem.ceiling])
    estimates, initial_estimates, endpoints, ratios = jax.lax.map(solve_endpoint, cases)
    unpenalised = solve_without_support_penalty(problem, config, logged, next_outputs.unmasked)
    stats = config.summarise_weights(problem, logged, ratios[0], unpenalised.errors)
    initial = next_outputs.unmasked.heads[row_count:, VALUE].mean()
    return Solution(
        unpenalised.value, initial, estimates, initial_estimates, endpoints, jnp.zeros(2), stats
    )
