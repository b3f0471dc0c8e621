"""A solver's result: bounds on an objective's Q at the start states, and its faults."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.margins import select_status
from certify.problem import Problem
from certify.results import Diagnostics, Interval, Status
from certify.smoothing import compute_min_sigma, get_trusted_dimensions


class Bound(struct.PyTreeNode):
    """Arrays are [radii, start contexts], with the clean radius first, or clean scalars."""

    estimate: Array  # without the support penalty, if the solver computes that
    lower: Array
    upper: Array
    diagnostics: Diagnostics
    faults: dict[Status, Array]  # for each status other than OK, whether its condition holds
    critic: Any = None  # the clean Q, per step

    @jax.jit
    def widen_to(self, model_bound: "Bound") -> "Bound":
        """Widens this bound to contain `model_bound`, and merges the faults of both."""
        lower = jnp.minimum(self.lower, model_bound.lower)
        statuses = self.faults.keys() | model_bound.faults.keys()
        upper = jnp.maximum(self.upper, model_bound.upper)
        diagnostics = self.diagnostics.add_model_check(model_bound.diagnostics, self.lower - lower)
        faults = {s: self.faults.get(s, False) | model_bound.faults.get(s, False) for s in statuses}
        return self.replace(lower=lower, upper=upper, diagnostics=diagnostics, faults=faults)

    def to_interval(
        self, problem: Problem, confidence: Array, can_certify: bool, effective_episodes: Array
    ) -> Interval:
        """Converts clean scalars to an interval within the possible values."""
        is_finite, faults = jnp.isfinite(self.upper - self.lower), dict(self.faults)
        faults[Status.INVALID_INPUT] = ~problem.is_valid | faults.get(Status.INVALID_INPUT, False)
        faults[Status.NOT_FINITE] = ~is_finite | faults.get(Status.NOT_FINITE, False)
        is_estimate = not can_certify or problem.dataset.relabelled
        status = select_status(faults | {Status.ESTIMATE_ONLY: is_estimate})
        values = jnp.array([self.estimate, self.lower, self.upper])
        interval = build_interval(problem, values, status, confidence, self.diagnostics)
        return interval.replace(effective_episodes=effective_episodes)


def build_interval(
    problem: Problem, values: Array, status: Array, confidence: Array, diagnostics: Diagnostics
) -> Interval:
    """Clips the estimate and both endpoints in `values`. A fault removes the endpoints."""
    estimate, lower, upper = values.clip(problem.floor, problem.ceiling)
    has_endpoints = (status == Status.OK) | (status == Status.ESTIMATE_ONLY)
    return Interval(
        estimate=estimate,
        lower=jnp.where(has_endpoints, lower, -jnp.inf),
        upper=jnp.where(has_endpoints, upper, jnp.inf),
        confidence=confidence,
        status=status,
        sigma=compute_min_sigma(problem.policy),
        discount=problem.discount,
        floor=problem.floor,
        ceiling=problem.ceiling,
        diagnostics=diagnostics,
        trusted=get_trusted_dimensions(problem.policy),
    )
