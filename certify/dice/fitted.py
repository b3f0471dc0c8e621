"""A DICE problem with fitted features. The fit dominates the cost, and all solvers can share it."""

import functools
from collections.abc import Callable
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from certify.approximation.fitted_q import EXIT, HEAD_COUNT
from certify.approximation.function_classes import Basis, Neural, to_model_free
from certify.approximation.sample_weights import WeightedStates
from certify.approximation.support import FullSupport, Support, SupportMask
from certify.dice.interval import compute_dataset_alpha, merge_solutions
from certify.dice.lagrangian import LAGRANGIANS, solve_lagrangian
from certify.dice.options import RESAMPLE_COUNT, SOLVE_OPTIONS, DiceKeywords, DiceOptions
from certify.dice.saddle import solve_coindice
from certify.dice.solution import BasisOutputs, NextOutputs, Solution, SolverConfig
from certify.model_based.measurement import Measurement, measure_policy
from certify.numerics import compute_t_quantile
from certify.options import build_problem
from certify.problem import Problem
from certify.results import Interval
from certify.robustness.objectives import MeanReturn
from certify.sharding import map_sharded, spread
from certify.validation import check_values
from offline_agents import Dataset, InputError, Policy
from offline_agents.chunks import map_rows, sum_over
from offline_agents.linear_algebra import whitener
from offline_agents.precision import exact_products

FEATURES_PER_CHUNK = 2**24  # summed over the draws that Algorithm 2 solves in one batch


class _Fit(struct.PyTreeNode):
    """A basis, with the quantities that do not depend on the noise draw."""

    basis: Basis
    whitening: Array
    logged: BasisOutputs

    @classmethod
    def from_basis(cls, basis: Basis, states: WeightedStates, actions: Array) -> Self:
        features, heads = map_rows(basis, states.logged, actions)
        whitening = whitener((features * states.row_weights[:, None]).T @ features)
        return cls(basis, whitening, BasisOutputs(features @ whitening, heads))

    def compute_next_outputs(self, states: Array, actions: Array, supported: Array) -> NextOutputs:
        def evaluate_pair(state: Array, action: Array, supported: Array) -> NextOutputs:
            features, heads = self.basis(state, action)
            features @= self.whitening
            masked_heads = jnp.where(supported, heads, jax.nn.one_hot(EXIT, HEAD_COUNT))
            masked = BasisOutputs(supported * features, masked_heads)
            return NextOutputs(BasisOutputs(features, heads), masked, jnp.float32(~supported))

        return map_rows(evaluate_pair, states, actions, supported)


class FittedProblem(struct.PyTreeNode):
    """The result of `fit_problem`. Each public method solves it without fitting again.

    Attributes:
        problem: The policy, the dataset, the discount and the range of values.
        options: The options that were passed to `fit_problem`.
        support: The test of which state-action pairs the dataset supports.
        states: The states as inputs of the bases, and each row's weight.
        fits: The bases, stacked over the independent fits.
        query_weights: Each queried state's weight in the fraction of unsupported actions.
        draw_key: The PRNG key for the noise draws and the resampling.
        model_check: For `Neural`, the simulation in the dynamics ensemble that limits the interval.
    """

    problem: Problem
    options: DiceOptions
    support: Support
    states: WeightedStates
    fits: _Fit
    query_weights: Array
    draw_key: Array
    model_check: Measurement | None

    def mean_policy(self, **changes: Any) -> Interval:
        """Runs Algorithm 3, which evaluates the mixture of the noise draws.

        Args:
            **changes: New values for `confidence`, `correction`, `dice`, `draws`, `divergence`,
                `weights` or `draw_bound`.

        Returns:
            An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

        Raises:
            InputError: If `changes` holds another option, or an invalid value.
        """
        return _compute_mixture_interval(self._replace_options(changes))

    def each_draw(self, **changes: Any) -> tuple[Interval, Interval]:
        """Runs Algorithm 2, which evaluates each noise draw separately.

        Args:
            **changes: As in `mean_policy`.

        Returns:
            Algorithm 2's interval, and Algorithm 1's intervals with a leading [draws] axis.

        Raises:
            InputError: If `draws` is below 2, and in the same cases as `mean_policy`.
        """
        fitted = self._replace_options(changes)
        if (count := fitted.options.draws) < 2:
            raise InputError(f"draws must be at least 2 for Algorithm 2; got {count}.")
        return _compute_draw_intervals(fitted)

    def ratios(self, **changes: Any) -> Array:
        """Estimates ζ, the ratio of the policy's discounted visitation to the dataset's.

        Args:
            **changes: As in `mean_policy`.

        Returns:
            The [N] ratios at the dataset's state-action pairs.

        Raises:
            InputError: In the same cases as `mean_policy`.
        """
        return _compute_ratios(self._replace_options(changes))

    def _replace_options(self, changes: dict[str, Any]) -> Self:
        if fixed := changes.keys() - SOLVE_OPTIONS:
            raise InputError(f"{min(fixed)} cannot change after the fit. Pass it to fit_problem.")
        options = self.options.replace(**changes)
        options.check()
        numbers = {name: jnp.float32(vars(options)[name]) for name in ("confidence", "correction")}
        options, problem = options.replace(**numbers), self.problem
        is_valid = problem.is_valid & check_values(problem.policy, problem.dataset, options, True)
        return self.replace(options=options, problem=problem.replace(is_valid=is_valid))

    def compute_fractions(self, mask: SupportMask, weights: Array | float = 1.0) -> SupportMask:
        return jax.tree.map(lambda flags: self.query_weights @ (flags * weights), mask)

    def build_solver(self, draw_count: int) -> Callable[..., Solution]:
        """Returns `solve(key, logged, next_outputs)`, for `draw_count` separately solved draws."""
        problem, options, dataset = self.problem, self.options, self.problem.dataset
        is_per_episode = options.weights == "episode"
        count = dataset.num_episodes if is_per_episode else dataset.num_transitions
        alpha = compute_dataset_alpha(options, draw_count)
        config = SolverConfig(
            row_weights=self.states.row_weights,
            alpha=alpha,
            radius=compute_t_quantile(alpha, count - 1) ** 2 / (count - 1),
            damping=options.functions.damping * (1 - problem.discount),
            is_per_episode=is_per_episode,
            divergence=options.divergence,
            resample_count=-(-RESAMPLE_COUNT // (draw_count * len(self.fits.whitening))),
        )
        if lagrangian := LAGRANGIANS.get(options.dice):
            return functools.partial(solve_lagrangian, lagrangian, problem, config)
        return lambda key, *outputs: solve_coindice(problem, config, *outputs)

    def split_keys(self) -> tuple[Array, Array]:
        """Returns [draws] keys for sampling actions, and [draws, fits] keys for resampling."""
        draw_count, fit_count = self.options.draws, len(self.fits.whitening)
        keys = jax.random.split(self.draw_key, draw_count * (1 + fit_count))
        return keys[:draw_count], keys[draw_count:].reshape(draw_count, fit_count, *keys.shape[1:])


def fit_problem(
    key: Array, policy: Policy, dataset: Dataset, **options: Unpack[DiceKeywords]
) -> FittedProblem:
    """Fits the features that all DICE solvers share.

    Args:
        key: A PRNG key.
        policy: A Markov policy. Wrap it in `Smoothed` to certify a positive radius.
        dataset: At least 20 independent episodes that the policy was not trained on.
        **options: `discount`, `confidence`, `reward_range`, `can_terminate`, `check_support` and
            `functions`, as in `nested_certificate`, and the keywords below. `functions` is
            `Neural()` by default, and may also be `Linear`. A `ModelBased` becomes the `model` of a
            `Neural`.

    Keyword Args:
        dice: The solver: "coindice" (the default), "dualdice", "gendice", "gradientdice" or
            "bestdice".
        draws: The number of noise draws; 32 by default.
        divergence: CoinDICE's divergence between sample weights: "kl" (the default) or "chi2".
        weights: The samples that CoinDICE reweights: "episode" (the default), or "transition",
            which gives no certificate.
        correction: CoinDICE's finite-sample term κₙ, added to both margins; 0 by default.
        draw_bound: Algorithm 2's bound on the error of the draws: "student" (the default) or
            "hoeffding".

    Returns:
        A `FittedProblem`.

    Raises:
        InputError: If the policy has memory or does not match the dataset, the dataset has fewer
            than 20 episodes, or an option has an invalid name or size.
    """
    options["functions"] = to_model_free(options.get("functions") or Neural())
    problem, settings = build_problem(policy, dataset, DiceOptions(**options))
    support_key, fit_key, draw_key, model_key = jax.random.split(key, 4)
    functions, check_support = settings.functions, settings.check_support
    support = functions.fit_support(support_key, problem) if check_support else FullSupport()
    states, bases = functions.fit_bases(fit_key, problem, support)
    fits, query_weights = _whiten_bases(problem, states, bases)
    check = None
    if isinstance(functions, Neural) and check_support:
        objective, step_mu = MeanReturn.from_problem(problem, None), np.zeros((1, 1), np.float32)
        check, _ = measure_policy(model_key, problem, objective, step_mu, functions.model, 1, True)
    return FittedProblem(problem, settings, support, states, fits, query_weights, draw_key, check)


@jax.jit
@exact_products
def _whiten_bases(problem: Problem, states: WeightedStates, bases: Basis) -> tuple[_Fit, Array]:
    fits = jax.lax.map(lambda basis: _Fit.from_basis(basis, states, problem.dataset.action), bases)
    return fits, problem.compute_query_weights()


@jax.jit
@exact_products
def _compute_draw_intervals(fitted: FittedProblem) -> tuple[Interval, Interval]:
    problem, options, states = fitted.problem, fitted.options, fitted.states.queried
    solve = fitted.build_solver(options.draws)

    def solve_draw(keys: tuple[Array, Array]) -> tuple[Solution, SupportMask]:
        actions = problem.sample_actions(keys[0])
        mask = fitted.support.compute_support_mask(actions)

        def solve_fit(item: tuple[Array, _Fit]) -> Solution:
            key, fit = item
            return solve(key, fit.logged, fit.compute_next_outputs(states, actions, mask.supported))

        return jax.lax.map(solve_fit, (keys[1], fitted.fits)), fitted.compute_fractions(mask)

    def solve_in_chunks(keys: tuple[Array, Array]) -> tuple[Solution, SupportMask]:
        draw_count = len(keys[0])
        max_size = max(1, FEATURES_PER_CHUNK // (len(states) * fitted.fits.whitening.shape[-1]))
        chunk_size = max(n for n in range(1, min(max_size, draw_count) + 1) if draw_count % n == 0)
        return jax.lax.map(solve_draw, keys, batch_size=chunk_size)

    solutions, fractions = spread(solve_in_chunks, fitted.split_keys())
    # One draw has too few resamples for a variance of its own.
    pooled = jnp.broadcast_to(solutions.variances.mean(axis=0), solutions.variances.shape)
    separate = jax.tree.map(lambda values: values[:, None], solutions.replace(variances=pooled))
    to_interval = functools.partial(merge_solutions, problem, options, fitted.model_check)
    interval = to_interval(solutions, jax.tree.map(jnp.mean, fractions))
    return interval, jax.vmap(to_interval)(separate, fractions)


def _solve_mixture(fitted: FittedProblem) -> tuple[Solution, SupportMask]:
    problem, states = fitted.problem, fitted.states.queried
    keys, resampling_keys = fitted.split_keys()

    def evaluate(actions: Array, probabilities: Array) -> tuple[NextOutputs, SupportMask]:
        mask = fitted.support.compute_support_mask(actions)

        def evaluate_fit(fit: _Fit) -> NextOutputs:
            outputs = fit.compute_next_outputs(states, actions, mask.supported)
            return jax.vmap(lambda p, row: jax.tree.map(p.__mul__, row))(probabilities, outputs)

        return jax.lax.map(evaluate_fit, fitted.fits), fitted.compute_fractions(mask, probabilities)

    action_count = problem.dataset.num_actions
    if action_count is not None and action_count < len(keys):
        # Counting needs one pass per action, not per draw. The last index is for unknown actions.
        def sample_one_hot(key: Array) -> Array:
            actions = problem.sample_actions(key)
            indices = jnp.where(actions < 0, action_count, actions.clip(max=action_count))
            return jax.nn.one_hot(indices, action_count + 1)

        probabilities = sum_over(sample_one_hot, keys).T / len(keys)
        outputs, fractions = sum_over(
            lambda item: evaluate(jnp.full(len(states), item[0]), item[1]),
            (jnp.arange(action_count + 1), probabilities),
        )
    else:
        uniform = jnp.full(len(states), 1 / len(keys))
        outputs, fractions = sum_over(lambda k: evaluate(problem.sample_actions(k), uniform), keys)

    solve = fitted.build_solver(1)
    items = resampling_keys[0], fitted.fits.logged, outputs
    return map_sharded(lambda item: solve(*item), items), fractions


@jax.jit
@exact_products
def _compute_mixture_interval(fitted: FittedProblem) -> Interval:
    solutions, fractions = _solve_mixture(fitted)
    solutions = jax.tree.map(lambda values: values[None], solutions)
    return merge_solutions(fitted.problem, fitted.options, fitted.model_check, solutions, fractions)


@jax.jit
@exact_products
def _compute_ratios(fitted: FittedProblem) -> Array:
    return _solve_mixture(fitted)[0].statistics.ratios.mean(axis=0)
