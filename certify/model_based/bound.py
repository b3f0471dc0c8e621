"""Converts simulated values to a bound, with one margin for each of the model's errors.

docs/certificates.md gives the formulas, and says which are proved and which are calibrated.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from certify import margins
from certify.approximation.support import MAX_EXIT_PROBABILITY
from certify.model_based.measurement import NOISE_SCALES, Measurement
from certify.model_based.policy_iteration import CONVERGENCE_Z_SCORE
from certify.numerics import compute_t_quantile
from certify.results import Diagnostics, Status
from certify.robustness.solution import Bound
from offline_agents.compilation import jit_for_compile_time


def _select_by_radius(measurement: Measurement, clean: Any, attacked: Any) -> Any:
    """Returns [radii, start contexts] values. Radius 0 gets the more precise clean ones."""
    mu, indices = measurement.mu, measurement.attacked_indices
    selected = jax.tree.map(lambda x: jnp.repeat(x[:1], len(mu), axis=0), clean)
    if not len(indices):
        return selected
    targets = jnp.where(mu[indices] > 0, indices, len(mu))
    return jax.tree.map(
        lambda x, y: x.at[targets].set(y[: len(indices)], mode="drop"), selected, attacked
    )


def _compute_gradient_decrease(measurement: Measurement) -> Array:
    """Returns a gradient attack's significant decrease below the reweighting attacker's value."""
    if (attacked := measurement.attacked) is None:
        return jnp.zeros(())
    largest = measurement.mu[measurement.attacked_indices].argmax()
    error = jnp.sqrt(attacked.simulation_variance[largest] + attacked.simulation_variance[-1])
    decrease = attacked.value[largest] - attacked.value[-1] - CONVERGENCE_Z_SCORE * error
    return decrease.clip(min=0) * (measurement.mu[:, None] > 0)


@jit_for_compile_time
def apply_margins(measurement: Measurement, alpha: Array) -> Bound:
    """Computes the two-sided interval at the failure probability `alpha`, without a critic."""
    objective, member_count = measurement.objective, measurement.member_count
    simulated = _select_by_radius(measurement, measurement.clean, measurement.attacked)
    attacked_errors = jax.tree.map(lambda x: x[2:], measurement.held_out)
    held_out = _select_by_radius(measurement, measurement.held_out, attacked_errors)
    value = simulated.value

    extrapolation = margins.compute_extrapolation(simulated.excess_disagreement, NOISE_SCALES[-1])
    noise_cost, noise_gain = margins.compute_noise_effects(measurement, extrapolation)
    bias_cost, bias_gain = margins.compute_model_bias(held_out, extrapolation, alpha)
    drift = simulated.decrease + _compute_gradient_decrease(measurement)
    missing_mass, unseen_loss, unseen_gain = margins.compute_unseen_outcome_risk(
        objective, held_out, value, measurement.episode_count, alpha
    )
    z_score, t_score = -ndtri(alpha / 2), compute_t_quantile(alpha, member_count - 1)

    # Independent random errors add in quadrature. Each is reported as its part of the total.
    squares = jnp.stack(
        [
            t_score**2 * simulated.member_variance * (1 + 1 / member_count),
            z_score**2 * simulated.simulation_variance,
            (z_score * held_out.bias_error) ** 2,
            unseen_loss**2,
        ]
    )
    random_error = jnp.sqrt(squares.sum(axis=0))
    member_error, simulation_error, bias_error, unseen_cost = squares / random_error.clip(min=1e-30)
    lower = value - random_error - bias_cost - noise_cost - drift

    upper_error = jnp.sqrt(squares[:-1].sum(axis=0) + unseen_gain**2)
    unknown_weight = simulated.exit_probability + simulated.remaining_weight
    upper = value + upper_error + bias_gain + noise_gain
    upper += unknown_weight * (objective.ceiling - objective.floor)
    estimate = jnp.maximum(simulated.unpenalised_value, value)
    diagnostics = Diagnostics.create(
        unsupported_share=simulated.exit_rate,
        exit_chance=simulated.exit_probability,
        held_out_exit_chance=held_out.exit_probability,
        support_cost=estimate - value,
        sampling_error=unseen_cost,
        fitting_error=member_error,
        ensemble_error=member_error,
        missing_mass_cost=unseen_cost,
        simulation_error=simulation_error,
        noise_cost=noise_cost,
        model_bias=bias_cost + bias_error,
        drift=drift,
        hidden_share=missing_mass,
    )
    faults = {
        Status.INVALID_INPUT: jnp.broadcast_to(~measurement.is_dataset_valid, lower.shape),
        Status.NOT_FINITE: ~simulated.is_finite,
        Status.UNSUPPORTED: simulated.exit_probability > MAX_EXIT_PROBABILITY,
        Status.UNSETTLED: drift > margins.DRIFT_TOLERANCE * objective.scale,
    }
    return Bound(estimate, lower, upper, diagnostics, faults)
