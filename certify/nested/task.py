"""A nested certification task: from the caller's options to a solver, and then to a certificate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from certify.approximation.function_classes import ModelBased, Neural, Tabular, choose_functions
from certify.approximation.reward_range import exceeds_held_out_exits
from certify.margins import select_status
from certify.model_based.bound import apply_margins
from certify.model_based.measurement import measure_policy
from certify.nested.neural import compute_neural_bound
from certify.nested.tabular import compute_tabular_bound
from certify.options import Keywords, Options, build_problem, require_choice
from certify.problem import Problem
from certify.results import Certificate, Diagnostics, Status, is_vacuous
from certify.robustness import threat_model
from certify.robustness.distortion import choose_draw_count, compute_effective_mu, get_rank_weights
from certify.robustness.objectives import CappedReturn, MeanReturn, Objective, Survival
from certify.robustness.solution import Bound
from certify.smoothing import compute_min_sigma, describe_trusted_dimensions, get_trusted_dimensions
from offline_agents import Dataset, InputError, Policy
from offline_agents.compilation import is_traced
from offline_agents.training import static_field

TABLE_DRAW_COUNT = 2**22  # over all states
DISCRETE_DRAW_COUNT = 1024  # 256 made the bound lower and far noisier at μ = 0.5
DISCRETE_DRAW_FACTOR = 2  # in a model, where only the distinct actions are scored
CLEAN_DRAW_COUNT = 128  # with no radius, any number is unbiased


class NestedKeywords(Keywords, total=False):
    horizon: int | None
    norm: str
    budget: str
    budget_levels: int


class NestedOptions(Options):
    horizon: int | None = static_field(None)
    norm: str = static_field("l2")
    budget: str = static_field("step")
    budget_levels: int = static_field(16)
    draws: int | None = static_field(None)

    def check(self) -> None:
        require_choice("norm", self.norm, ("l2", "linf"))
        require_choice("budget", self.budget, ("step", "total"))
        if not isinstance(self.functions, ModelBased | Neural | Tabular):
            raise InputError("functions must be ModelBased, Neural or Tabular for this method.")
        for name, minimum in {"horizon": 1, "budget_levels": 1, "draws": 2}.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise InputError(f"{name} must be at least {minimum}; got {value}.")


class Task(struct.PyTreeNode):
    problem: Problem
    options: NestedOptions
    radii: Array  # as given
    objective: Objective
    radii_with_zero: Array  # with the clean radius, 0, first
    mu: Array  # of each flat radius
    step_mu: Array  # [flat radii, budget levels]; see `discretise_budget`

    def compute_bound(self, key: Array, claim_count: int = 1) -> Bound:
        """Solves the task, with α split over `claim_count` claims that hold together."""
        options, check_support = self.options, self.options.check_support
        alpha = (1 - options.confidence) / claim_count
        functions, draw_count = options.functions, options.draws or 0
        args: Any = self.problem, self.objective, self.step_mu, functions, draw_count, alpha
        if isinstance(functions, ModelBased):
            return self._compute_model_bound(key, functions, draw_count, alpha)
        if not isinstance(functions, Neural):
            return compute_tabular_bound(key, *args)
        network_key, model_key = jax.random.split(key)
        bound = compute_neural_bound(network_key, *args, check_support)  # type: ignore[call-arg]
        if not check_support:
            return bound
        model_draws = min(draw_count, _choose_model_draws(self.problem, self.mu))
        return bound.widen_to(
            self._compute_model_bound(model_key, functions.model, model_draws, alpha)
        )

    def _compute_model_bound(
        self, key: Array, model: ModelBased, draw_count: int, alpha: Array
    ) -> Bound:
        args = self.problem, self.objective, self.step_mu, model, draw_count
        measurement, critic = measure_policy(key, *args, self.options.check_support)
        return apply_margins(measurement, alpha).replace(critic=critic)

    def get_reward_range_fault(self, diagnostics: Diagnostics) -> dict[Status, Array]:
        """Returns a fault that is true where the bound depends on an inferred lowest reward."""
        is_range_inferred = self.options.is_range_assumed & (
            not isinstance(self.objective, Survival)
        )
        return {Status.NEEDS_REWARD_RANGE: is_range_inferred & exceeds_held_out_exits(diagnostics)}

    def compute_statuses(self, lower: Array, faults: dict[Status, Array]) -> Array:
        """Returns [radii] statuses. `lower` and `faults` broadcast to [radii, claims]."""
        radii, sigma = self.radii_with_zero[:, None], compute_min_sigma(self.problem.policy)
        is_valid = self.problem.is_valid & (radii >= 0) & jnp.isfinite(radii)
        is_checked = self.options.check_support or self.options.functions.is_exact
        faults = faults | {
            Status.INVALID_INPUT: ~is_valid | faults.get(Status.INVALID_INPUT, False),
            Status.NOT_SMOOTHED: (radii > 0) & ~(sigma > 0),
            Status.NOT_FINITE: ~jnp.isfinite(lower) | faults.get(Status.NOT_FINITE, False),
            Status.ESTIMATE_ONLY: not is_checked or self.problem.dataset.relabelled,
        }
        by_radius = {s: jnp.broadcast_to(x, lower.shape).any(1) for s, x in faults.items()}
        status = select_status(by_radius)
        return jnp.where(status == Status.OK, status[0], status)  # a clean fault applies to all

    def build_certificate(self, lower: Array, status: Array, claim: str) -> Certificate:
        """Builds a certificate from [flat radii, ...] bounds in the unit of Q."""
        options, objective, radii = self.options, self.objective, self.radii_with_zero
        # The bounds are made monotone in the radius. Selecting the largest radius that passes a
        # threshold is then a fixed-sequence test, and costs no confidence.
        is_smaller_radius = (radii[:, None] >= radii) & (status == Status.OK)
        lower = jnp.where(is_smaller_radius, jnp.moveaxis(lower, 0, -1)[..., None, :], jnp.inf).min(
            axis=-1
        )
        is_floor = is_vacuous(lower, objective.floor, objective.ceiling)
        is_all_floor = is_floor.reshape(-1, len(radii)).all(axis=0)
        status = jnp.where((status == Status.OK) & is_all_floor, Status.VACUOUS, status)
        lower = lower.clip(objective.floor, objective.ceiling)
        lower = jnp.where(status == Status.OK, lower, -jnp.inf)
        lower = jnp.moveaxis(lower, -1, 0) * objective.reported_unit
        attack = "total budget" if options.budget == "total" else "attack at every step"
        horizon = f"horizon {options.horizon}" if options.horizon else "no horizon"
        attack += describe_trusted_dimensions(get_trusted_dimensions(self.problem.policy))
        return Certificate(
            lower=self.reshape_like_radii(lower),
            radius=self.radii,
            status=self.reshape_like_radii(status),
            sigma=compute_min_sigma(self.problem.policy),
            confidence=options.confidence,
            horizon=jnp.float32(objective.step_count),
            claim=f"{claim}; {options.norm} {attack}; {horizon}; {options.functions.claim_kind}",
            guarantee=options.functions.claim_kind,
        )

    def reshape_like_radii(self, values: Array) -> Array:
        """Drops the clean radius, and restores the shape of the caller's radii."""
        return values[1:].reshape(self.radii.shape + values.shape[1:])

    def estimate_draw_error(self, estimate: Array) -> Array:
        """Estimates the loss due to the finite number of draws, for a value linear in μ."""
        if self.options.functions.is_exact:
            return jnp.zeros_like(estimate)
        inflated_mu = compute_effective_mu(get_rank_weights(self.mu, self.options.draws or 0))
        fraction = jnp.clip(1 - self.mu / jnp.maximum(inflated_mu, 1e-6), 0, 1)
        return (estimate[0] - estimate) * fraction


def build_task(
    objective_class: type[Objective],
    policy: Policy,
    dataset: Dataset,
    radii: ArrayLike,
    keywords: Any,
) -> Task:
    keywords = keywords | {"functions": keywords.get("functions") or choose_functions(dataset)}
    problem, options = build_problem(policy, dataset, NestedOptions(**keywords))
    radii = jnp.asarray(radii, jnp.float32)
    if options.draws is None:
        options = options.replace(draws=_choose_default_draws(problem, options, radii))
    if objective_class is CappedReturn and options.functions.is_exact:
        objective_class = MeanReturn
    return Task(problem, options, radii, *_derive_fields(problem, options, radii, objective_class))


def _choose_default_draws(problem: Problem, options: NestedOptions, radii: Array) -> int:
    """Any number of draws is sound, so a traced μ gets the number for a small μ."""
    if isinstance(options.functions, Tabular):
        return TABLE_DRAW_COUNT // max(4, len(options.functions.features.states))
    size = problem.dataset.observation_size
    if problem.dataset.num_actions and isinstance(options.functions, Neural):
        return DISCRETE_DRAW_COUNT if radii.size else CLEAN_DRAW_COUNT
    mu = threat_model.compute_mu(problem.policy, radii, options.norm, size)
    if isinstance(options.functions, Neural):
        return choose_draw_count(_get_max_mu(mu))
    return _choose_model_draws(problem, mu)


def _get_max_mu(mu: Array) -> float:
    values = np.zeros(1) if is_traced(mu) else np.asarray(mu)
    return values[np.isfinite(values)].max(initial=0)


def _choose_model_draws(problem: Problem, mu: Array) -> int:
    factor = DISCRETE_DRAW_FACTOR if problem.dataset.num_actions else 1
    return factor * choose_draw_count(_get_max_mu(mu))


@functools.partial(jax.jit, static_argnames="objective_class")
def _derive_fields(
    problem: Problem, options: NestedOptions, radii: Array, objective_class: type[Objective]
) -> tuple[Objective, Array, Array, Array]:
    radii_with_zero = jnp.append(0, radii)
    size = problem.dataset.observation_size
    mu = threat_model.compute_mu(problem.policy, radii_with_zero, options.norm, size)
    level_count = options.budget_levels if options.budget == "total" else 1
    step_mu = threat_model.discretise_budget(jnp.nan_to_num(mu).clip(0, 100), level_count)
    return objective_class.from_problem(problem, options.horizon), radii_with_zero, mu, step_mu
