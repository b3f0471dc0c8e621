"""The nested certificates of a mean, of survival, and of the return's lower tail."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from certify.approximation.function_classes import Neural, to_model_free
from certify.nested.tabular import compute_tabular_tails
from certify.nested.task import NestedKeywords, Task, build_task
from certify.results import Certificate, Diagnostics, Interval, Status
from certify.robustness.objectives import CAP_QUANTILES, CappedReturn, MeanReturn, Survival
from certify.robustness.solution import Bound, build_interval
from offline_agents import Dataset, Policy
from offline_agents.compilation import jit_for_compile_time
from offline_agents.precision import exact_products


class NestedCertificate(Certificate):
    """A `Certificate` from the nested backup, with its estimates and diagnostics.

    Attributes:
        estimate: [R] point estimates of the nested value. They are not bounds.
        diagnostics: [R] terms of each bound.
        clean: The interval for the value without an attack.
        critic: A pytree that maps one (observation, action) to the clean per-step Q-value.
    """

    estimate: Array
    diagnostics: Diagnostics
    clean: Interval
    critic: Any


class TailCertificates(struct.PyTreeNode):
    """Bounds on the return's lower tail. Each `lower` is [R, levels], in the unit of the mean.

    Attributes:
        quantile: The certificate for the quantile at each level.
        cvar: The certificate for the conditional value at risk at each level.
    """

    quantile: Certificate
    cvar: Certificate


def nested_certificate(
    key: Array,
    policy: Policy,
    dataset: Dataset,
    radii: ArrayLike,
    **options: Unpack[NestedKeywords],
) -> NestedCertificate:
    """Certifies a lower bound on the mean value under observation attacks, at each radius.

    The bound is (1 − γ)·E V(s₀), where Q(s, a) = r + γ·E V(s′) and V(s) = W[Q(s, π(s + Δ))]. W is
    the lowest mean that an attacker can force in one step; see `robustness.distortion`. It is
    monotone and commutes with constants, so by induction V lies below the value under any attack.

    Args:
        key: A PRNG key.
        policy: A Markov policy. Wrap it in `Smoothed` to certify a positive radius.
        dataset: At least 20 independent episodes that the policy was not trained on.
        radii: Attack radii of any shape R, in the unit of the policy's `sigma`.
        **options: The keywords below. All offline estimators accept the first six.

    Keyword Args:
        discount: γ, in [0, 1); 0.99 by default. With a `horizon` it may be 1, and the value is then
            the episode's return.
        confidence: The confidence level, in (0, 1); 0.95 by default.
        reward_range: The lowest and highest possible reward. By default it is inferred from the
            dataset, and a bound that depends on it gets the status NEEDS_REWARD_RANGE.
        can_terminate: Whether episodes can terminate, which extends the reward range to include 0;
            True by default.
        check_support: Whether state-action pairs outside the dataset's support get the lowest
            possible value; True by default. Without the check, only `Tabular` certifies here.
        functions: The function class: `ModelBased`, `Neural` or `Tabular`. The default is
            `choose_functions(dataset)`.
        horizon: The number of steps that the value covers, or None (the default) for all.
        norm: The norm that a radius bounds: "l2" (the default) or "linf".
        budget: "step" (the default) if a radius bounds every step's perturbation, or "total" if it
            bounds the root of the sum of their squared norms.
        budget_levels: The number of parts into which a total budget is discretised; 16 by default.
        draws: The number of noise samples at each state. The default depends on `functions`, the
            actions and the largest radius.

    Returns:
        A `NestedCertificate` with [R] bounds. An invalid value that is traced cannot raise, and
        gives the status INVALID_INPUT.

    Raises:
        InputError: If the policy has memory or does not match the dataset, the dataset has fewer
            than 20 episodes or has duplicates, or an option is invalid.
    """
    task = build_task(MeanReturn, policy, dataset, radii, options)
    return _build_certificate(task, task.compute_bound(key))


def fqe(
    key: Array, policy: Policy, dataset: Dataset, **options: Unpack[NestedKeywords]
) -> Interval:
    """Fitted Q evaluation, Q(s, a) = r + γ·E Q(s′, π) (Le et al. 2019): the backup at μ = 0.

    Args:
        key: A PRNG key.
        policy: A Markov policy. Wrap it in `Smoothed` to certify a positive radius.
        dataset: At least 20 independent episodes that the policy was not trained on.
        **options: `discount`, `confidence`, `reward_range`, `can_terminate`, `check_support` and
            `functions`, `horizon` and `draws`, as in `nested_certificate`. `functions` is
            `Neural()` by default, and a `ModelBased` becomes the `model` of a `Neural`.

    Returns:
        An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

    Raises:
        InputError: In the same cases as `nested_certificate`.
    """
    options["functions"] = to_model_free(options.get("functions") or Neural())
    return nested_certificate(key, policy, dataset, np.zeros(0), **options).clean


def survival_certificate(
    key: Array,
    policy: Policy,
    dataset: Dataset,
    radii: ArrayLike,
    *,
    steps: int,
    **options: Unpack[NestedKeywords],
) -> NestedCertificate:
    """Certifies the probability of taking `steps` steps under attack without a termination.

    Args:
        key: A PRNG key.
        policy: A Markov policy. Wrap it in `Smoothed` to certify a positive radius.
        dataset: At least 20 independent episodes that the policy was not trained on.
        radii: Attack radii of any shape R, in the unit of the policy's `sigma`.
        steps: The number of steps to survive.
        **options: As in `nested_certificate`, except that `steps` replaces `horizon`.

    Returns:
        A `NestedCertificate` with [R] lower bounds on the probability.

    Raises:
        InputError: In the same cases as `nested_certificate`.
    """
    keywords = options | {"horizon": steps, "discount": 1.0}
    task = build_task(Survival, policy, dataset, radii, keywords)
    return _build_certificate(task, task.compute_bound(key))


def tail_certificates(
    key: Array,
    policy: Policy,
    dataset: Dataset,
    radii: ArrayLike,
    *,
    levels: ArrayLike,
    **options: Unpack[NestedKeywords],
) -> TailCertificates:
    """Certifies quantiles and conditional values at risk (CVaR) of the return G under attack.

    The CVaR at level p is the mean of the lowest fraction p of returns. `Tabular` bounds P(G ≥ y)
    for all y. The other function classes bound E min(G, y) for a few y, with α split over them,
    which gives quantile ≥ CVaR ≥ y − (y − E min(G, y))/p (Rockafellar and Uryasev 2000).

    Args:
        key: A PRNG key.
        policy: A Markov policy. Wrap it in `Smoothed` to certify a positive radius.
        dataset: At least 20 independent episodes that the policy was not trained on.
        radii: Attack radii of any shape R, in the unit of the policy's `sigma`.
        levels: A scalar or a vector of levels p, in (0, 1].
        **options: As in `nested_certificate`.

    Returns:
        `TailCertificates` with [R, levels] bounds.

    Raises:
        InputError: In the same cases as `nested_certificate`.
    """
    task = build_task(CappedReturn, policy, dataset, radii, options)
    levels = jnp.atleast_1d(jnp.asarray(levels, jnp.float32))
    if task.options.functions.is_exact:
        return _certify_tabular_tails(key, task, levels)
    return _certify_capped_returns(task, task.compute_bound(key, len(CAP_QUANTILES)), levels)


@jit_for_compile_time
@exact_products
def _build_certificate(task: Task, bound: Bound) -> NestedCertificate:
    objective, options, unit = task.objective, task.options, task.objective.reported_unit
    faults = bound.faults | task.get_reward_range_fault(bound.diagnostics)
    status, shape = task.compute_statuses(bound.lower, faults), bound.lower.shape
    estimate = bound.estimate[:, 0].clip(objective.floor, objective.ceiling)
    diagnostics = jax.tree.map(lambda x: jnp.broadcast_to(x, shape)[:, 0], bound.diagnostics)
    diagnostics = diagnostics.replace(draw_error=task.estimate_draw_error(estimate)).rescale(unit)
    claim = "survival probability" if isinstance(objective, Survival) else "mean value"
    certificate = task.build_certificate(bound.lower[:, 0], status, claim)
    problem = task.problem.replace(floor=unit * objective.floor, ceiling=unit * objective.ceiling)
    values = unit * jnp.array([bound.estimate[0, 0], bound.lower[0, 0], bound.upper[0, 0]])
    clean_diagnostics = jax.tree.map(lambda x: x[0], diagnostics)
    clean = build_interval(problem, values, status[0], options.confidence, clean_diagnostics)
    return NestedCertificate(
        **vars(certificate),
        estimate=task.reshape_like_radii(unit * estimate),
        diagnostics=jax.tree.map(task.reshape_like_radii, diagnostics),
        clean=clean.replace(horizon=options.horizon),
        critic=bound.critic,
    )


@jit_for_compile_time
@exact_products
def _certify_tabular_tails(key: Array, task: Task, levels: Array) -> TailCertificates:
    objective, options, alpha = task.objective, task.options, 1 - task.options.confidence
    thresholds, probabilities, diagnostics = compute_tabular_tails(
        key, task.problem, objective, task.step_mu, options.functions, options.draws, alpha
    )
    is_reached = 1 - probabilities[..., None] < levels
    quantile = jnp.where(is_reached, thresholds[:, None], objective.floor).max(axis=1)
    # CVaR is the mean of the quantiles below p.
    tail_fraction = jnp.clip(1 - (1 - probabilities[:, 1:, None]) / levels, 0, 1)
    cvar = thresholds[0] + (thresholds[1] - thresholds[0]) * tail_fraction.sum(axis=1)
    return _build_tails(task, levels, quantile, cvar, task.get_reward_range_fault(diagnostics))


@jit_for_compile_time
def _certify_capped_returns(task: Task, bound: Bound, levels: Array) -> TailCertificates:
    caps = task.objective.get_start_contexts(task.problem.dataset).cap[:, None]
    shortfall = jnp.maximum(caps - bound.lower[..., None], 0)
    cvar = (caps - shortfall / levels).max(axis=1)
    faults = {
        status: jnp.broadcast_to(has_fault, bound.lower.shape).any(axis=1, keepdims=True)
        for status, has_fault in (
            bound.faults | task.get_reward_range_fault(bound.diagnostics)
        ).items()
    }
    return _build_tails(task, levels, cvar, cvar, faults)


def _build_tails(
    task: Task, levels: Array, quantile: Array, cvar: Array, faults: dict[Status, Array]
) -> TailCertificates:
    faults = faults | {Status.INVALID_INPUT: ~((levels > 0) & (levels <= 1)).all()}
    status = task.compute_statuses(cvar, faults)
    return TailCertificates(
        task.build_certificate(quantile, status, "quantile"),
        task.build_certificate(cvar, status, "CVaR"),
    )
