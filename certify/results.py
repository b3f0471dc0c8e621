"""The estimators' result types. A failure is a status, so that it survives jit and vmap."""

import dataclasses
import enum
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array


class Status(enum.IntEnum):
    """The outcome of a certification. Only `OK` comes with a certificate.

    Attributes:
        OK: The bound holds under the stated assumptions.
        ESTIMATE_ONLY: The method or its options give an estimate without a guarantee.
        NOT_SMOOTHED: The radius is positive, but an untrusted dimension has no smoothing noise.
        UNSETTLED: The fit has not converged.
        OUT_OF_RANGE: The estimate lies outside the range of possible values.
        UNSUPPORTED: The dataset does not cover enough of the policy's state-action pairs.
        NOT_FINITE: The policy or the fit gave NaN or infinite values.
        INVALID_INPUT: An option's value or the dataset is invalid.
        TOO_FEW_EPISODES: No order statistic bounds the quantile at this radius.
        VACUOUS: The bound equals the lowest possible value.
        NEEDS_REWARD_RANGE: The bound depends on a reward range that was not specified.
    """

    OK = 0
    ESTIMATE_ONLY = 1
    NOT_SMOOTHED = 2
    UNSETTLED = 3
    OUT_OF_RANGE = 4
    UNSUPPORTED = 5
    NOT_FINITE = 6
    INVALID_INPUT = 7
    TOO_FEW_EPISODES = 8
    VACUOUS = 9
    NEEDS_REWARD_RANGE = 10

    @property
    def explanation(self) -> str:
        """The cause of this status and its remedy, as a clause in lower case."""
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Status.OK: "the bound holds under the stated assumptions",
    Status.ESTIMATE_ONLY: (
        "linear functions, relabelled rewards, per-transition weights, most importance sampling "
        "and runs without the support check give an estimate, which may be too high; use the "
        "defaults for a certificate"
    ),
    Status.NOT_SMOOTHED: (
        "a policy without smoothing noise has no guarantee under attack; use a positive sigma, "
        "and a method other than coindice"
    ),
    Status.UNSETTLED: (
        "the fitted value has not converged; raise fit_steps (with functions=model, rounds), or "
        "collect more episodes"
    ),
    Status.OUT_OF_RANGE: (
        "the estimate lies outside the possible range of values, so the fit cannot be trusted; "
        "collect more episodes"
    ),
    Status.UNSUPPORTED: (
        "the dataset does not cover enough of the policy's actions; collect more episodes of this "
        "policy with observation noise of at least sigma"
    ),
    Status.TOO_FEW_EPISODES: "no order statistic is low enough at this radius; run more episodes",
    Status.VACUOUS: (
        "the bound is the lowest possible value, which every policy attains; use a smaller "
        "radius, or reduce the largest deduction"
    ),
    Status.NEEDS_REWARD_RANGE: (
        "the policy leaves the dataset's support more often than held-out episodes do, and "
        "rewards there may be lower than any logged one; specify reward_range"
    ),
    Status.NOT_FINITE: "the policy or the fit gave NaN or infinite values; check the policy",
    Status.INVALID_INPUT: (
        "a radius, a quantile level or a traced input is out of range, the behaviour "
        "probabilities are incorrect, or the ensemble was fitted on another dataset; call the "
        "estimator outside jit to see which input"
    ),
}


def is_vacuous(lower: Any, floor: Any, ceiling: Any) -> Any:
    """Returns whether `lower` equals `floor`, up to float32 rounding."""
    return lower - floor <= 1e-6 * (ceiling - floor) + 2e-7 * abs(floor)


class Diagnostics(struct.PyTreeNode):
    """The terms that make up a bound. A term that an estimator does not have is 0.

    A `_share` is a fraction and a `_chance` is a probability. The other fields are distances, in
    the unit of the bound. docs/certificates.md and docs/dice.md give the formulas.

    Attributes:
        unsupported_share: The fraction of the policy's actions that the dataset does not support.
        unfamiliar_share: The fraction of its actions that are far rarer than the logged action in
            the same state.
        exit_chance: E γ^τ, where τ is the timestep of the first unsupported action.
        support_cost: The loss from giving unsupported actions the lowest possible value.
        horizon_cost: The margin for episodes that were truncated before their states were
            stationary.
        sampling_error: The margin for the finite dataset, including the cost of `hidden_share`. For
            CoinDICE it is the lower half-width.
        fitting_error: The margin from the variance between networks.
        draw_error: The error from the finite number of noise draws.
        drift: The fitted value's remaining distance from the solution of its Bellman equation.
        hidden_share: The missing mass: the fraction of the value that may depend on outcomes which
            are absent from the dataset.
        held_out_exit_chance: `exit_chance` for the dataset's held-out episodes.
        simulation_error: The margin for the finite number of simulated trajectories.
        noise_cost: The loss at the least favourable scale of the model's noise.
        model_bias: The bias that all ensemble members share, measured on held-out transitions.
        model_check_cost: The loss from lowering a model-free bound to the model-based one.
        ensemble_error: The part of `fitting_error` that the variance between networks gives.
        residual_error: The half-width from the rows' Bellman errors. It is a lower limit on
            `ensemble_error` in the nested bound, and on `sampling_error` for the DICE methods.
        smoothing_bias: The part of `fitting_error` for fitted Q's bias with continuous actions.
        missing_mass_cost: The part of `sampling_error` that `hidden_share` causes.
    """

    unsupported_share: Array
    unfamiliar_share: Array
    exit_chance: Array
    support_cost: Array
    horizon_cost: Array
    sampling_error: Array
    fitting_error: Array
    draw_error: Array
    drift: Array
    hidden_share: Array
    held_out_exit_chance: Array
    simulation_error: Array
    noise_cost: Array
    model_bias: Array
    model_check_cost: Array
    ensemble_error: Array
    residual_error: Array
    smoothing_bias: Array
    missing_mass_cost: Array

    @classmethod
    def create(cls, **values: Array) -> "Diagnostics":
        """Builds diagnostics from `values`, with 0 for every other field."""
        return cls(**{field.name: jnp.zeros(()) for field in dataclasses.fields(cls)} | values)

    def add_model_check(self, model: "Diagnostics", cost: Array) -> "Diagnostics":
        """Records `cost` and the model's exit probabilities, which have a held-out baseline."""
        return self.replace(
            exit_chance=model.exit_chance,
            held_out_exit_chance=model.held_out_exit_chance,
            model_check_cost=cost,
        )

    def rescale(self, unit: Array) -> "Diagnostics":
        """Multiplies the distances by `unit`, and leaves the fractions and probabilities."""
        distances = [name for name in vars(self) if not name.endswith(("share", "chance"))]
        return self.replace(**{name: unit * getattr(self, name) for name in distances})


class Interval(struct.PyTreeNode):
    """A two-sided confidence interval for the per-step value (1 − γ)·E Σ γᵗ rₜ, without attack.

    Attributes:
        estimate: The point estimate. It is a scalar, as are the other arrays.
        lower: The lower endpoint, or −∞ unless the status is OK or ESTIMATE_ONLY.
        upper: The upper endpoint, or +∞ unless the status is OK or ESTIMATE_ONLY.
        confidence: The confidence level. Most estimators attain it only asymptotically.
        status: A `Status` code.
        sigma: The smallest σ of any untrusted dimension, in the radii's unit; 0 without smoothing.
        discount: The discount factor γ.
        floor: The lowest possible value.
        ceiling: The highest possible value.
        diagnostics: The terms that make up the interval's width.
        effective_episodes: Kish's effective sample size, or None unless the estimator weights
            episodes.
        trusted: The trusted dimensions, as in `Smoothed`.
        horizon: The number of steps that the value covers, or None if it continues past timeouts.
    """

    estimate: Array
    lower: Array
    upper: Array
    confidence: Array
    status: Array
    sigma: Array
    discount: Array
    floor: Array
    ceiling: Array
    diagnostics: Diagnostics
    effective_episodes: Array | None = None
    trusted: tuple[int, ...] = struct.field(pytree_node=False, default=())
    horizon: int | None = struct.field(pytree_node=False, default=None)


class Certificate(struct.PyTreeNode):
    """Lower bounds on a policy's value under attack, for radii of shape R.

    Attributes:
        lower: [R] bounds on the per-step value; −∞ where the status is not OK.
        radius: [R] attack radii.
        status: [R] `Status` codes.
        sigma: The smallest σ of any untrusted dimension, in the radii's unit.
        confidence: The confidence level of each bound.
        horizon: The number of steps that the value covers. If infinite, it continues past timeouts.
        claim: A description of the objective, the attack, the horizon and the kind of guarantee.
        guarantee: "finite-sample", "asymptotic" or "calibrated".
    """

    lower: Array
    radius: Array
    status: Array
    sigma: Array
    confidence: Array
    horizon: Array
    claim: str = struct.field(pytree_node=False)
    guarantee: str = struct.field(pytree_node=False)
