"""DualDICE, GenDICE, GradientDICE and BestDICE, as settings of one Lagrangian (Yang et al. 2020).

    L = (1 − γ)·E ν(s₀, π) + λ + E[ζ·(α_R·r + γ·ν(s′, π) − ν(s, a) − λ)] + α_Q·E ν²/2 − α_ζ·E ζ²/2

On whitened features, the minimum over ν and λ has a closed form. The remaining problem for ζ is
least squares on its flow equations, with a ridge of α_Q·α_ζ. A weight of 0 is replaced by a small
damping, so the settings differ only where the features over- or underdetermine those equations.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.density_ratios import build_damped_system
from certify.approximation.fitted_q import EXIT, SUPPORTED_VALUE, VALUE
from certify.dice.saddle import solve_without_support_penalty
from certify.dice.solution import BasisOutputs, NextOutputs, Solution, SolverConfig
from certify.problem import Problem
from offline_agents.linear_algebra import solve_linear


class Lagrangian(NamedTuple):
    value_penalty: float  # α_Q
    ratio_penalty: float  # α_ζ
    reward_weight: float  # α_R
    is_positive: bool  # ζ ≥ 0
    is_normalised: bool  # λ is used


LAGRANGIANS = {
    "dualdice": Lagrangian(0, 1, 0, is_positive=False, is_normalised=False),
    "gendice": Lagrangian(1, 0, 0, is_positive=True, is_normalised=True),
    "gradientdice": Lagrangian(1, 0, 0, is_positive=False, is_normalised=True),
    "bestdice": Lagrangian(0, 1, 1, is_positive=True, is_normalised=True),
}
MAX_NEWTON_STEPS = 24
FLIP_TOLERANCE = 2e-4  # converged once at most this fraction of the rows changes sign in a step
DAMPING = 0.1  # relative to CoinDICE's, which shrinks to a fitted Q while ζ shrinks to 0
NORMALISER_WEIGHT = 10.0  # λ has no penalty, so its equation outweighs the others

_Weights = tuple[Array, Array]  # of the rows, and of the start states


class _NewtonState(NamedTuple):
    beta: Array
    is_active: Array
    loss: Array
    damping: Array
    flip_rate: Array
    step_count: Array


class _Flow(struct.PyTreeNode):
    """The flow equations for z = ζ/(1 − γ), a row's discounted visits over its weight.

    Terminations and unsupported actions lead to absorbing states, whose visits count in ζ's mean.
    Without them, normalising would give every CartPole policy the value 1.
    """

    problem: Problem
    config: SolverConfig
    features: Array
    next_features: Array  # at the queried states, averaged over the supported actions
    unsupported_mass: Array  # at the queried states
    lagrangian: Lagrangian = struct.field(pytree_node=False)

    def normalise_weights(self, episode_weights: Array) -> _Weights:
        row_weights = self.config.row_weights * episode_weights[self.problem.dataset.episode]
        return row_weights / row_weights.sum(), episode_weights / episode_weights.sum()

    def build_equations(self, start_weights: Array) -> tuple[Array, Array]:
        """Returns D and b in Σ w·z·D = b."""
        row_count, features, next_features = len(self.features), self.features, self.next_features
        if self.lagrangian.is_normalised:  # λ is one more feature of ν: a constant
            features = jnp.c_[features, jnp.full(row_count, NORMALISER_WEIGHT)]
            next_features = jnp.c_[next_features, NORMALISER_WEIGHT * (1 - self.unsupported_mass)]
        differences = features - self.problem.continuation[:, None] * next_features[:row_count]
        return differences, start_weights @ next_features[row_count:]

    @property
    def penalties(self) -> tuple[Any, Array]:
        """The ridge on β and each row's linear term in z, both multiplied by α_Q."""
        problem, lagrangian = self.problem, self.lagrangian
        min_penalty = (DAMPING * self.config.damping) ** 2
        value_penalty = lagrangian.value_penalty or min_penalty
        reward = problem.dataset.reward / jnp.maximum(problem.reward_rms, 1e-30)
        slopes = lagrangian.reward_weight * value_penalty * reward / (1 - problem.discount)
        return value_penalty * (lagrangian.ratio_penalty or min_penalty), slopes

    def compute_newton_step(
        self, is_active: Array, weights: _Weights, anchor: Any = 0.0, damping: Any = 0.0
    ) -> Array:
        """Solves for β, with z = φᵀβ on the active rows and a penalty of damping·‖β − anchor‖²."""
        (ridge, slopes), (row_weights, start_weights) = self.penalties, weights
        differences, target = self.build_equations(start_weights)
        weighted = self.features * (row_weights * is_active)[:, None]
        root = jnp.sqrt(ridge + damping)
        rhs = jnp.append(target, -(slopes @ weighted + damping * anchor) / root)
        system = build_damped_system(weighted.T @ differences, root)
        return solve_linear(system, rhs)[len(target) :]

    def solve_ratios(self) -> tuple[Array, Array]:
        """Returns z, and a mask of the rows where it may differ from 0."""
        weights = self.normalise_weights(jnp.ones(self.problem.dataset.num_episodes))
        row_weights, start_weights = weights
        all_rows = jnp.ones(len(row_weights), bool)
        beta = self.compute_newton_step(all_rows, weights)
        if not self.lagrangian.is_positive:
            return self.features @ beta, all_rows
        ridge, slopes = self.penalties
        differences, target = self.build_equations(start_weights)

        def make_state(beta: Array, damping: Array, flip_rate: Array, count: Array) -> _NewtonState:
            ratios = (self.features @ beta).clip(min=0)
            residual = (row_weights * ratios) @ differences - target
            loss = residual @ residual + ridge * beta @ beta - 2 * (row_weights * ratios) @ slopes
            return _NewtonState(beta, ratios > 0, loss, damping, flip_rate, count)

        def step(old: _NewtonState) -> _NewtonState:  # Levenberg-Marquardt
            beta = self.compute_newton_step(old.is_active, weights, old.beta, old.damping)
            new = make_state(beta, old.damping / 10, old.flip_rate, old.step_count + 1)
            new = new._replace(flip_rate=row_weights @ (new.is_active != old.is_active))
            rejected = new._replace(damping=(30 * old.damping).clip(min=30 * ridge))
            rejected = rejected._replace(beta=old.beta, is_active=old.is_active, loss=old.loss)
            return jax.tree.map(lambda *x: jnp.where(new.loss <= old.loss, *x), new, rejected)

        def is_running(state: _NewtonState) -> Array:
            return (state.flip_rate > FLIP_TOLERANCE) & (state.step_count < MAX_NEWTON_STEPS)

        initial = make_state(beta, 100 * ridge, jnp.ones(()), jnp.zeros((), int))
        final = jax.lax.while_loop(is_running, step, initial)
        return (self.features @ final.beta).clip(min=0), final.is_active

    def compute_values(self, ratios: Array, row_weights: Array, start_weights: Array) -> Array:
        """Returns Σ ζ·r/Σ ζ over rows and absorbing states, for exits at floor and ceiling."""
        problem, visits = self.problem, row_weights * ratios
        next_mass, start_mass = jnp.split(self.unsupported_mass, [len(row_weights)])
        exit_mass = visits @ (problem.continuation * next_mass) + start_weights @ start_mass
        reward_term = (1 - problem.discount) * visits @ problem.dataset.reward
        total = visits @ (1 - problem.continuation) + exit_mass
        return (reward_term + exit_mass * jnp.array([problem.floor, problem.ceiling])) / total


def solve_lagrangian(
    lagrangian: Lagrangian,
    problem: Problem,
    config: SolverConfig,
    key: Array,
    logged: BasisOutputs,
    next_outputs: NextOutputs,
) -> Solution:
    """Computes the self-normalised estimate, and its variance under Exp(1) episode weights."""
    row_count, episode_count = problem.dataset.num_transitions, problem.dataset.num_episodes

    def build_flow(next_features: Array, unsupported_mass: Array) -> _Flow:
        return _Flow(problem, config, logged.features, next_features, unsupported_mass, lagrangian)

    def solve_flow(inputs: tuple[Array, Array]) -> tuple[Array, ...]:
        flow = build_flow(*inputs)
        ratios, is_active = flow.solve_ratios()
        weights = flow.normalise_weights(jnp.ones(episode_count))
        return flow.compute_values(ratios, *weights), ratios, is_active

    masked = next_outputs.masked.features, next_outputs.unsupported_mass
    unmasked = next_outputs.unmasked.features, 0 * next_outputs.unsupported_mass
    stacked = jax.tree.map(lambda *x: jnp.stack(x), masked, unmasked)
    values, ratios, is_active = jax.lax.map(solve_flow, stacked)

    def resample(key: Array) -> Array:
        flow = build_flow(*masked)
        weights = flow.normalise_weights(jax.random.exponential(key, (episode_count,)))
        beta = flow.compute_newton_step(is_active[0], weights)
        return flow.compute_values(is_active[0] * (logged.features @ beta), *weights)

    deviations = jax.lax.map(resample, jax.random.split(key, config.resample_count)) - values[0]
    start_heads = next_outputs.masked.heads[row_count:].mean(axis=0)
    limits = jnp.array([problem.floor, problem.ceiling])
    errors = solve_without_support_penalty(problem, config, logged, next_outputs.unmasked).errors
    return Solution(
        estimate=values[1, 0],
        initial_estimate=next_outputs.unmasked.heads[row_count:, VALUE].mean(),
        estimates=values[0],
        initial_estimates=start_heads[SUPPORTED_VALUE] + limits * start_heads[EXIT],
        endpoints=values[0],
        variances=jnp.mean(deviations**2, axis=0),
        statistics=config.summarise_weights(problem, logged, ratios[0], errors),
    )
