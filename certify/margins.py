"""The margins that bounds subtract from their estimates, and the selection of a status.

Each docstring says whether its margin is proved, asymptotic, calibrated (on the development half of
`experiments.calibrate`) or a heuristic. docs/certificates.md gives the bounds that they enter.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from certify.numerics import compute_t_quantile
from certify.results import Status
from offline_agents import Dataset
from offline_agents.normalisation import fit_robust_normaliser

DRIFT_TOLERANCE = 0.02  # of the root mean square reward
RANGE_TOLERANCE = 0.02  # of the range
REJECTION_Z_SCORE = 3.0
ERROR_PER_DISAGREEMENT = 6.0
MAX_BIAS_FACTOR = 16.0
# Stating the reward range would not remedy an earlier fault.
STATUS_PRIORITY = (
    *(Status.INVALID_INPUT, Status.NOT_SMOOTHED, Status.NOT_FINITE, Status.UNSUPPORTED),
    *(Status.OUT_OF_RANGE, Status.UNSETTLED, Status.NEEDS_REWARD_RANGE, Status.ESTIMATE_ONLY),
    Status.VACUOUS,
)


def select_status(faults: dict[Status, Any]) -> Array:
    """Returns the first status in `STATUS_PRIORITY` whose fault is true, or OK, elementwise."""
    statuses = sorted(faults, key=STATUS_PRIORITY.index)
    return jnp.select(jnp.broadcast_arrays(*(faults[x] for x in statuses)), statuses, Status.OK)


def is_out_of_range(value: Array, floor: Array, ceiling: Array) -> Array:
    rounding = 1e-5 * jnp.maximum(jnp.abs(floor), jnp.abs(ceiling))
    slack = RANGE_TOLERANCE * (ceiling - floor) + rounding
    return (value < floor - slack) | (value > ceiling + slack)


# Shifts between an episode's last two quarters, in standard deviations. A timer shifts by 0.87.
MIN_SHIFT, MAX_SHIFT = 0.02, 0.2
SIGNIFICANCE_LEVEL = 0.01
Z_SCORE_CLIP = 10  # one extreme outlier would otherwise make any shift insignificant


def compute_max_shift(dataset: Dataset) -> Array:
    """Returns the largest significant shift in location or scale late in truncated episodes."""
    episode, lengths, is_truncated = dataset.episode, dataset.lengths, dataset.is_episode_truncated

    # The last quarter uses next states, so that an episode of one step still has two parts.
    later = dataset.next_observation
    normalise = fit_robust_normaliser(jnp.concatenate([dataset.observation, later]))
    quarter = jnp.maximum(lengths // 4, 1)[episode]
    steps_left = lengths[episode] - dataset.timestep
    late_weights = (steps_left <= quarter) / quarter
    earlier = dataset.observation[jnp.arange(dataset.num_transitions) - quarter + 1]
    z_late, z_early = (normalise(x).clip(-Z_SCORE_CLIP, Z_SCORE_CLIP) for x in (later, earlier))
    changes = jnp.c_[z_late - z_early, jnp.abs(z_late) - jnp.abs(z_early)]
    shifts = dataset.sum_by_episode(late_weights[:, None] * changes)

    count = jnp.maximum(is_truncated.sum(), 2)
    mean = is_truncated @ shifts / count
    standard_error = jnp.sqrt(is_truncated @ (shifts - mean) ** 2 / (count * (count - 1)))
    noise_margin = compute_t_quantile(SIGNIFICANCE_LEVEL, count - 1) * standard_error
    return jnp.max(jnp.abs(mean) - noise_margin)


def compute_truncated_mass(dataset: Dataset, remaining_weight: Array) -> Array:
    """Returns the mean `remaining_weight` of truncated rows, scaled by non-stationarity.

    A heuristic. For episodes that are truncated at T, it is γᵀ if their states still shift and 0
    if they are stationary. A shifting policy reaches states that no episode visited, in steps too
    small for the leverage test to detect.
    """
    severity = jnp.clip((compute_max_shift(dataset) - MIN_SHIFT) / (MAX_SHIFT - MIN_SHIFT), 0, 1)
    if dataset.custom_start_states is not None:  # they may come from any timestep
        remaining_weight = jnp.ones_like(remaining_weight)
    return dataset.truncated @ remaining_weight / jnp.maximum(dataset.truncated.sum(), 1) * severity


def compute_ensemble_half_width(values: Array, alpha: Array) -> Array:
    """Returns t·sd·√(1 + 1/K), a prediction interval's half-width from K fits. Calibrated."""
    count = len(values)
    if count == 1:
        return jnp.zeros(values.shape[1:])
    return compute_t_quantile(alpha, count - 1) * values.std(0, ddof=1) * (1 + 1 / count) ** 0.5


def compute_normal_half_width(variance: Array, alpha: Array) -> Array:
    """Returns z·√variance, for the two-sided normal quantile z. Asymptotic."""
    return -ndtri(alpha / 2) * jnp.sqrt(variance)


def compute_smoothing_bias(value_losses: Array) -> Array:
    """Returns the networks' median loss of value from the smoothing noise. A heuristic.

    All networks smooth over how a continuous action's loss depends on its direction, so that loss
    is subtracted a second time.
    """
    return jnp.median(value_losses, axis=0).clip(min=0)


def compute_draw_error(endpoints: Array, alpha: Array, width: Array | None) -> Array:
    """Bounds the distance of the mean of [draws, 2] `endpoints` from its expectation.

    With the `width` of their range it is Hoeffding's bound, which is proved. Otherwise it is
    Student's, which is asymptotic.
    """
    draw_count = len(endpoints)
    if draw_count == 1:
        return jnp.zeros(2)
    if width is not None:
        return jnp.full(2, width * jnp.sqrt(jnp.log(2 / alpha) / (2 * draw_count)))
    return compute_t_quantile(alpha, draw_count - 1) * endpoints.std(0, ddof=1) / draw_count**0.5


def compute_missing_mass(visits: Array, leverage: Array, episode_count: int, alpha: Array) -> Array:
    """Returns the fraction of the value that may depend on outcomes absent from the dataset.

    A heuristic, as reweighting covers only observed outcomes. With probability α/2, an outcome is
    absent although ln(2/α) rows are expected to show it, and those may have the largest weights.
    A row that the fit interpolates also hides its variance. `visits` is each row's weight times ζ,
    and `leverage` is the hidden fraction of its variance.
    """
    expected_count = jnp.log(2 / alpha)
    visits = jnp.abs(visits)
    largest, _ = jax.lax.top_k(visits, min(32, len(visits)))
    unseen_outcome = largest @ jnp.clip(expected_count - jnp.arange(len(largest)), 0, 1)
    unseen_start = -jnp.expm1(-expected_count / episode_count)
    unseen_variance = -ndtri(alpha / 2) * jnp.sqrt(visits**2 @ leverage)
    return jnp.minimum(jnp.array([unseen_outcome, unseen_start, unseen_variance]).max(), 1)


def compute_unseen_outcome_risk(
    objective: Any, held_out: Any, value: Array, episode_count: Array, alpha: Array
) -> tuple[Array, Array, Array]:
    """Returns the probability of an unseen outcome, and the loss and the gain it could cause.

    Calibrated. With probability α/2, an outcome is absent although ln(2/α) rows or episodes should
    show it. `held_out` is a model's `HeldOutErrors`.
    """
    value, visits = value[..., None], jnp.maximum(held_out.visits_per_row, 1 / episode_count)
    probability = 1 - (alpha / 2) ** visits
    # A stratum without rows or visits keeps the start value, so that its Q has no effect.
    q_values = value + held_out.visits_per_row / visits * (held_out.group_values - value)
    q_values = q_values.clip(objective.floor, objective.ceiling)
    loss = probability * (jnp.maximum(q_values, value) - objective.floor)
    gain = probability * (objective.ceiling - jnp.minimum(q_values, value))
    return probability.max(axis=-1), loss.max(axis=-1), gain.max(axis=-1)


def compute_extrapolation(excess_disagreement: Array, inflated_scale: float) -> Array:
    """Returns how far the policy is beyond the dataset, from 0 to 1. Calibrated.

    It is 1 where the model's presumed error equals its noise times `inflated_scale`.
    """
    return jnp.clip(ERROR_PER_DISAGREEMENT**2 * excess_disagreement / (inflated_scale**2 - 1), 0, 1)


def compute_model_bias(held_out: Any, extrapolation: Array, alpha: Array) -> tuple[Array, Array]:
    """Returns how far all members may overestimate, and underestimate, the value. Calibrated."""
    bias = held_out.bias * (1 + (MAX_BIAS_FACTOR - 1) * extrapolation)
    # The noisier matched estimate counts only where it shows that the smooth ratio missed an error.
    excess, error = held_out.matched_bias - held_out.bias, held_out.matched_bias_error
    matched = held_out.matched_bias + jnp.sign(excess) * compute_normal_half_width(error**2, alpha)
    matched *= jnp.abs(excess) > REJECTION_Z_SCORE * error
    return jnp.maximum(bias, matched).clip(min=0), -jnp.minimum(bias, matched).clip(max=0)


def compute_noise_effects(measurement: Any, extrapolation: Array) -> tuple[Array, Array]:
    """Returns the value's largest decrease and increase over the plausible noise scales.

    Calibrated. Held-out transitions may reject the reduced noise. The inflated noise counts in
    proportion to `extrapolation`, as they cannot show the error beyond the dataset.
    """
    clean, held_out = measurement.clean, measurement.held_out
    is_plausible = jnp.abs(held_out.bias[1]) < REJECTION_Z_SCORE * held_out.bias_error[1]
    error = jnp.sqrt(clean.simulation_variance[0] + clean.simulation_variance[1])
    _, reduced, inflated = clean.value - clean.value[0]
    reduced = is_plausible * jnp.sign(reduced) * jnp.maximum(jnp.abs(reduced) - error, 0)
    inflated = extrapolation * inflated
    return -jnp.minimum(reduced, inflated).clip(max=0), jnp.maximum(reduced, inflated).clip(min=0)
