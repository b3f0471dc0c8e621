"""Combines the saddle points of several fits and draws into one interval, with a status."""

import jax
import jax.numpy as jnp
from jax import Array

from certify import margins
from certify.approximation import reward_range
from certify.approximation.function_classes import Tabular
from certify.approximation.support import SupportMask, is_support_insufficient
from certify.dice.options import RESAMPLE_COUNT, DiceOptions
from certify.dice.solution import Solution
from certify.model_based.bound import apply_margins
from certify.model_based.measurement import Measurement
from certify.numerics import compute_t_quantile
from certify.problem import Problem
from certify.results import Diagnostics, Interval, Status
from certify.robustness.solution import Bound

DRAW_ALPHA_FRACTION = 0.2


def compute_dataset_alpha(options: DiceOptions, draw_count: int) -> Array:
    """Returns the failure probability for the dataset, less the part for separate draws."""
    return (1 - options.confidence) * (1 - DRAW_ALPHA_FRACTION * (draw_count > 1))


def merge_solutions(
    problem: Problem,
    options: DiceOptions,
    model_check: Measurement | None,
    solutions: Solution,
    fractions: SupportMask,
) -> Interval:
    """`solutions` has leading axes [draws, fits]. docs/dice.md explains each margin."""
    dataset, functions = problem.dataset, options.functions
    floor, ceiling = problem.floor, problem.ceiling
    limits, signs, width = jnp.array([floor, ceiling]), jnp.array([-1, 1]), ceiling - floor
    draw_count, fit_count = solutions.estimate.shape
    alpha = compute_dataset_alpha(options, draw_count)
    per_fit = jax.tree.map(lambda values: values.mean(axis=0), solutions)
    mean = jax.tree.map(lambda values: values.mean(axis=0), per_fit)

    # Each margin is a distance from `mean.estimates`, for the lower and the upper endpoint.
    degrees_of_freedom = min(dataset.num_episodes - 1, RESAMPLE_COUNT)
    bootstrap_margin = compute_t_quantile(alpha, degrees_of_freedom) * jnp.sqrt(mean.variances)
    half_width = signs * (mean.endpoints - mean.estimates) + bootstrap_margin
    missing_mass = mean.statistics.missing_mass
    # Episode weights cancel within a pair that few episodes visit, which hides its variance.
    residual_error = margins.compute_normal_half_width(mean.statistics.row_variance, alpha)
    half_width = jnp.maximum(half_width, residual_error)
    sampling_error = jnp.hypot(half_width, missing_mass * (limits - mean.estimates))
    estimates = jnp.stack([per_fit.estimates, per_fit.initial_estimates], axis=1)
    ensemble_margins = margins.compute_ensemble_half_width(estimates, alpha)
    # The saddle point corrects only part of the networks' shared error, so its shift is added too.
    drift = jnp.abs(mean.estimate - mean.initial_estimate) * (fit_count > 1)
    fitting_error = ensemble_margins[0] + drift
    if fit_count > 1:  # never tighter than the networks' own interval, which does not use ζ
        initial_margin = signs * (mean.initial_estimates - mean.estimates) + ensemble_margins[1]
        fitting_error = jnp.maximum(fitting_error, initial_margin - sampling_error)
    draw_alpha = (1 - options.confidence) * DRAW_ALPHA_FRACTION
    draw_width = width if options.draw_bound == "hoeffding" else None
    draw_endpoints = solutions.endpoints.mean(axis=1)
    draw_error = margins.compute_draw_error(draw_endpoints, draw_alpha, draw_width)
    horizon_cost = jnp.zeros(())
    if options.check_support and not functions.is_exact:
        remaining_weight = problem.discount ** (dataset.timestep + 1)
        horizon_cost = width * margins.compute_truncated_mass(dataset, remaining_weight)
    distances = sampling_error + fitting_error + draw_error + horizon_cost + options.correction

    # The support penalty must not move an endpoint inwards through fitting noise.
    centres = signs * jnp.maximum(signs * mean.estimates, signs * mean.estimate)

    initial_half_width = margins.compute_ensemble_half_width(per_fit.initial_estimate, alpha)
    drift_limit = initial_half_width + margins.DRIFT_TOLERANCE * problem.reward_rms
    exit_probability = jnp.clip(jnp.diff(mean.estimates)[0] / jnp.where(width > 0, width, 1), 0, 1)
    is_unsupported = is_support_insufficient(fractions, exit_probability)
    faults = {
        Status.UNSUPPORTED: is_unsupported & (not functions.is_exact),
        Status.OUT_OF_RANGE: margins.is_out_of_range(mean.estimate, floor, ceiling),
        Status.UNSETTLED: (drift > drift_limit) | ~functions.has_enough_fit_steps(problem),
    }
    diagnostics = Diagnostics.create(
        unsupported_share=jnp.maximum(1 - fractions.supported, 0),
        unfamiliar_share=fractions.unfamiliar,
        exit_chance=exit_probability,
        support_cost=mean.estimate - centres[0],
        horizon_cost=horizon_cost,
        sampling_error=sampling_error[0],
        fitting_error=fitting_error[0],
        ensemble_error=ensemble_margins[0, 0],
        residual_error=residual_error,
        missing_mass_cost=missing_mass * (mean.estimates[0] - floor),
        draw_error=draw_error[0],
        drift=drift,
        hidden_share=missing_mass,
    )
    is_sound = functions.can_certify and options.check_support and options.weights == "episode"
    lower, upper = centres + signs * distances
    bound = Bound(mean.estimate, lower, upper, diagnostics, faults)
    if model_check is not None:
        model_bound = jax.tree.map(lambda x: x.ravel()[0], apply_margins(model_check, alpha))
        bound = bound.widen_to(model_bound)
    elif isinstance(functions, Tabular):
        is_supported = reward_range.is_in_other_episode(dataset, functions.features)
        discounts = problem.discount**dataset.timestep
        held_out = reward_range.average_exit_weights(dataset, is_supported, discounts)
        bound = bound.replace(diagnostics=diagnostics.replace(held_out_exit_chance=held_out))
    is_range_inferred = options.is_range_assumed & (is_sound and not dataset.relabelled)
    needs_range = is_range_inferred & reward_range.exceeds_held_out_exits(bound.diagnostics)
    bound = bound.replace(faults=bound.faults | {Status.NEEDS_REWARD_RANGE: needs_range})
    return bound.to_interval(
        problem, options.confidence, is_sound, mean.statistics.effective_episodes
    )
