"""Importance sampling, for datasets with discrete actions and behaviour probabilities.

Wₜ is the product of π/β up to step t, and each estimator averages one value X for each episode.
Rewards after a truncation are unknown. They are imputed as the floor for the lower endpoint, the
ceiling for the upper one, and the weighted mean of the logged rewards for the estimate.
"""

import functools
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.density_ratios import compute_effective_size
from certify.approximation.reward_range import EXIT_TOLERANCE
from certify.importance.concentration import FINITE_SAMPLE_LIMITS, LOWER_BOUNDS
from certify.nested.certificates import nested_certificate
from certify.options import Keywords, Options, build_problem, require_choice
from certify.problem import Problem
from certify.results import Diagnostics, Interval, Status
from certify.robustness.action_samples import count_sampled_actions
from certify.robustness.solution import Bound
from offline_agents import Dataset, InputError, Policy
from offline_agents.chunks import map_rows
from offline_agents.precision import exact_products
from offline_agents.training import static_field

MAX_LOG_WEIGHT = 30.0  # so that sums of squares stay within float32
CLIP_THRESHOLDS = tuple(2.0**power for power in range(-8, 8))  # on X, in units of the value's range
MIN_EFFECTIVE_EPISODES = 5


class ImportanceKeywords(Keywords, total=False):
    interval: str


class ImportanceOptions(Options):
    interval: str = static_field("t")
    draws: int = static_field(1024)

    def check(self) -> None:
        require_choice("interval", self.interval, tuple(LOWER_BOUNDS))
        if self.draws < 1:
            raise InputError(f"draws must be at least 1; got {self.draws}.")


def per_decision_is(
    key: Array, policy: Policy, dataset: Dataset, **options: Unpack[ImportanceKeywords]
) -> Interval:
    """Per-decision importance sampling: X = (1 − γ)·Σ γᵗ Wₜ rₜ (Precup, Sutton and Singh 2000).

    With Hoeffding's or Bernstein's bound the interval holds at every sample size, and so certifies.
    Rewards are then measured from the floor, so that X ≥ 0, and X is capped, which can only lower
    its mean (Thomas et al. 2015). α is split over the caps. The upper endpoint is symmetric.

    Args:
        key: A PRNG key.
        policy: A Markov policy. Wrap it in `Smoothed` to certify a positive radius.
        dataset: At least 20 episodes with discrete actions and behaviour probabilities.
        **options: `discount`, `confidence`, `reward_range`, `can_terminate`, `check_support` and
            `functions`, as in `nested_certificate`. `interval` is "t" (the default), "bootstrap",
            "hoeffding" or "bernstein". `draws` (1024) is the number of sampled actions from which
            the policy's probabilities are estimated at each row.

    Returns:
        An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

    Raises:
        InputError: If the dataset has continuous actions, custom start states or no behaviour
            probabilities, and in the same cases as `nested_certificate`.
    """
    return _compute_interval(key, *_build_problem(policy, dataset, options), None, normalise=False)


def weighted_is(
    key: Array, policy: Policy, dataset: Dataset, **options: Unpack[ImportanceKeywords]
) -> Interval:
    """Weighted importance sampling: Wₜ is divided by its mean over all episodes.

    That mean includes the episodes that have ended. The result is an estimate, never a certificate.

    Args:
        key: A PRNG key.
        policy: A Markov policy.
        dataset: At least 20 episodes with discrete actions and behaviour probabilities.
        **options: As in `per_decision_is`.

    Returns:
        An `Interval` for the policy's per-step value without an attack.

    Raises:
        InputError: In the same cases as `per_decision_is`.
    """
    return _compute_interval(key, *_build_problem(policy, dataset, options), None, normalise=True)


def doubly_robust(
    key: Array,
    policy: Policy,
    dataset: Dataset,
    *,
    critic: Any = None,
    **options: Unpack[ImportanceKeywords],
) -> Interval:
    """Doubly robust estimation (Jiang and Li 2016). It gives an estimate, never a certificate.

    It adds the zero-mean control variate Σ γᵗ·(Wₜ₋₁·V(sₜ) − Wₜ·Q(sₜ, aₜ)) to the per-decision X.

    Args:
        key: A PRNG key.
        policy: A Markov policy.
        dataset: At least 20 episodes with discrete actions and behaviour probabilities.
        critic: A pytree that maps one (observation, action) to the per-step Q-value. By default it
            is fitted on `dataset`.
        **options: As in `per_decision_is`.

    Returns:
        An `Interval` for the policy's per-step value without an attack.

    Raises:
        InputError: In the same cases as `per_decision_is`.
    """
    problem, settings = _build_problem(policy, dataset, options)
    fit_key, estimate_key = jax.random.split(key)
    if critic is None:
        shared: Any = {name: x for name, x in options.items() if name not in ("interval", "draws")}
        critic = nested_certificate(fit_key, policy, dataset, jnp.zeros(0), **shared).critic
    return _compute_interval(estimate_key, problem, settings, critic, normalise=False)


def check_probabilities(dataset: Dataset) -> None:
    if dataset.custom_start_states is not None:
        raise InputError("Importance sampling needs the logged start states. Omit start_states.")
    if dataset.num_actions is None or dataset.behaviour_log_probability is None:
        raise InputError(
            "Importance sampling needs discrete actions, and the behaviour's probability of each "
            "in the dataset. Use fqe or a DICE method, which need neither."
        )


def _build_problem(policy: Policy, dataset: Dataset, options: Any) -> tuple[Problem, Any]:
    check_probabilities(dataset)
    return build_problem(policy, dataset, ImportanceOptions(**options))


class _ImportanceWeights(struct.PyTreeNode):
    problem: Problem
    weights: Array  # [rows]; Wₜ

    @classmethod
    def create(cls, problem: Problem, probabilities: Array) -> Self:
        dataset = problem.dataset
        log_ratios = jnp.log(probabilities) - jnp.asarray(dataset.behaviour_log_probability)

        def add_within_episode(left: Any, right: Any) -> tuple[Array, Array]:
            return jnp.where(right[1], right[0], left[0] + right[0]), left[1] | right[1]

        sums, _ = jax.lax.associative_scan(add_within_episode, (log_ratios, dataset.timestep == 0))
        return cls(problem, jnp.exp(sums.clip(max=MAX_LOG_WEIGHT)))

    @property
    def row_mass(self) -> Array:
        """[N]: each row's weight in the value, (1 − γ)·γᵗ·Wₜ."""
        discount = self.problem.discount
        return (1 - discount) * discount**self.problem.dataset.timestep * self.weights

    @property
    def final_weights(self) -> Array:
        dataset = self.problem.dataset
        return self.weights[dataset.episode_start + dataset.lengths - 1]

    @property
    def tail_mass(self) -> Array:
        """[episodes]: the weight in the value of all the steps after each episode's end."""
        return self.problem.discount**self.problem.dataset.lengths * self.final_weights

    def compute_values(self, imputed: Array, baseline: Array | float = 0.0) -> Array:
        """Returns each episode's X, with the reward `imputed` after a truncation."""
        dataset = self.problem.dataset
        tail = self.tail_mass * (dataset.is_episode_truncated * imputed - baseline)
        return baseline + dataset.sum_by_episode(self.row_mass * (dataset.reward - baseline)) + tail

    def compute_normalised_values(self, imputed: Array) -> Array:
        """Returns, for each episode, the self-normalised estimate plus its influence on it."""
        dataset, discount = self.problem.dataset, self.problem.discount
        steps = jnp.arange(dataset.num_transitions + 1)
        tail_reward = dataset.is_episode_truncated * imputed

        def average(row_values: Array, final_values: Array) -> Array:
            running = jax.ops.segment_sum(row_values, dataset.timestep, len(steps))
            finished = jnp.cumsum(jax.ops.segment_sum(final_values, dataset.lengths, len(steps)))
            return (running + finished) / dataset.num_episodes

        mean_weight = average(self.weights, self.final_weights)
        inverse = jnp.where(mean_weight > 1e-20, 1 / mean_weight, 0)
        weighted_reward = average(self.weights * dataset.reward, self.final_weights * tail_reward)
        reward = jnp.where(inverse > 0, weighted_reward * inverse, imputed)
        discounts = discount**steps * jnp.where(steps == steps[-1], 1, 1 - discount)
        tail_weight, tail_value = (
            jax.lax.cumsum(discounts * inverse * x, reverse=True)[dataset.lengths]
            for x in (1, reward)
        )
        timestep = dataset.timestep
        residuals = self.row_mass * inverse[timestep] * (dataset.reward - reward[timestep])
        tail = self.final_weights * (tail_reward * tail_weight - tail_value)
        return discounts @ reward + dataset.sum_by_episode(residuals) + tail

    def compute_control_variate(self, critic: Any, probabilities: Array) -> Array:
        dataset, actions = self.problem.dataset, jnp.arange(probabilities.shape[1])
        q = map_rows(lambda state: jax.vmap(critic, (None, 0))(state, actions), dataset.observation)
        previous = jnp.where(dataset.timestep == 0, 1, jnp.roll(self.weights, 1))
        values = jnp.sum(probabilities * q, axis=1)
        increments = previous * values - self.weights * _take_logged(q, dataset)
        return dataset.sum_by_episode(self.problem.discount**dataset.timestep * increments)


def _has_unlogged_actions(dataset: Dataset, probabilities: Array) -> Array:
    """Returns whether the policy takes actions that the behaviour does not, so that E π/β < 1."""
    is_logged = jnp.zeros(probabilities.shape[1], bool).at[dataset.action].set(True)
    log_behaviour = jnp.asarray(dataset.behaviour_log_probability)
    ratios = _take_logged(probabilities, dataset) * jnp.exp(-log_behaviour)
    max_mean = ratios.mean() + 4 * ratios.std() / len(ratios) ** 0.5
    return jnp.minimum(max_mean, jnp.mean(probabilities @ is_logged)) < 1 - EXIT_TOLERANCE


def _take_logged(table: Array, dataset: Dataset) -> Array:
    return jnp.take_along_axis(table, dataset.action[:, None], axis=1)[:, 0]


@functools.partial(jax.jit, static_argnames="normalise")
@exact_products
def _compute_interval(
    key: Array, problem: Problem, options: ImportanceOptions, critic: Any, normalise: bool
) -> Interval:
    dataset, floor, ceiling = problem.dataset, problem.floor, problem.ceiling
    draw_key, limit_key = jax.random.split(key)
    # With independent draws for each row, the frequencies and their products are unbiased for π.
    states, action_count = dataset.observation, dataset.num_actions or 0
    counts = count_sampled_actions(draw_key, problem.policy, states, action_count, options.draws, 1)
    probabilities = counts / options.draws
    weights = _ImportanceWeights.create(problem, _take_logged(probabilities, dataset))
    control = 0 if critic is None else weights.compute_control_variate(critic, probabilities)
    mean_reward = weights.row_mass @ dataset.reward / jnp.maximum(weights.row_mass.sum(), 1e-30)
    imputed = jnp.array([mean_reward, floor, ceiling])
    compute_values = weights.compute_normalised_values if normalise else weights.compute_values
    values = jax.vmap(compute_values)(imputed) + control

    limit = LOWER_BOUNDS[options.interval]
    alpha, width = (1 - options.confidence) / 2, ceiling - floor
    can_certify = options.interval in FINITE_SAMPLE_LIMITS and critic is None and not normalise

    def compute_endpoint(sign: Array, reward_bound: Array, samples: Array) -> Array:
        if not can_certify:
            return sign * limit(limit_key, sign * samples, alpha, jnp.ptp(samples).clip(min=width))
        excess = sign * (weights.compute_values(reward_bound, reward_bound) - reward_bound)
        capped = jax.vmap(
            lambda cap: limit(key, excess.clip(0, cap), alpha / len(CLIP_THRESHOLDS), cap)
        )
        return reward_bound + sign * capped(width * jnp.array(CLIP_THRESHOLDS)).max()

    endpoints = jax.vmap(compute_endpoint)(jnp.array([1, -1]), imputed[1:], values[1:])
    episode_mass = dataset.sum_by_episode(weights.row_mass) + weights.tail_mass
    sample_size = compute_effective_size(episode_mass)
    means = values.mean(axis=1)
    is_valid = (jnp.asarray(dataset.behaviour_log_probability) <= 1e-5).all()
    # Finite-sample endpoints can cross only if the weights are too large on average.
    is_valid &= (endpoints[0] <= endpoints[1] + 1e-5 * width) | (not can_certify)
    is_range_inferred = can_certify & options.is_range_assumed
    faults = {
        Status.INVALID_INPUT: ~is_valid,
        Status.UNSUPPORTED: (sample_size < MIN_EFFECTIVE_EPISODES) & (not can_certify),
        Status.NEEDS_REWARD_RANGE: is_range_inferred
        & _has_unlogged_actions(dataset, probabilities),
    }
    horizon_cost, sampling_error = means[0] - means[1], means[1] - endpoints[0]
    diagnostics = Diagnostics.create(horizon_cost=horizon_cost, sampling_error=sampling_error)
    bound = Bound(means[0], endpoints[0], endpoints[1], diagnostics, faults)
    return bound.to_interval(problem, options.confidence, can_certify, sample_size)
