"""The options that all offline estimators share."""

import math
from typing import Any, TypedDict, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from certify.approximation.fitted_q import compute_min_fit_steps
from certify.approximation.function_classes import SMALL_FIT, FunctionClass, Neural
from certify.problem import Problem
from certify.smoothing import Smoothed
from certify.validation import check_inputs, check_values
from offline_agents import Dataset, InputError, Policy
from offline_agents.compilation import is_traced
from offline_agents.training import static_field


class Keywords(TypedDict, total=False):
    """The keywords of every offline estimator. `nested_certificate` describes them."""

    discount: ArrayLike
    confidence: ArrayLike
    reward_range: Any
    functions: FunctionClass
    can_terminate: bool
    check_support: bool
    draws: int


class Options(struct.PyTreeNode):
    """Numeric options are traced, so a sweep compiles once. See `nested_certificate`."""

    discount: Any = 0.99
    confidence: Any = 0.95
    reward_range: Any = None
    functions: FunctionClass = Neural()
    can_terminate: bool = static_field(True)
    check_support: bool = static_field(True)
    is_range_assumed: Any = False  # `reward_range` was inferred from a dataset, not specified

    def check(self) -> None:
        """Raises InputError for an invalid name or size."""


OptionsT = TypeVar("OptionsT", bound=Options)


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Choose from {choices}.")


def _to_float32(value: Any) -> Array:
    return jnp.asarray(value, jnp.float32)


def build_problem(policy: Policy, dataset: Dataset, options: OptionsT) -> tuple[Problem, OptionsT]:
    """Validates the inputs, and casts numbers to float32 so that their types cause no retrace."""
    options.check()
    if isinstance(policy, Smoothed):
        policy = policy.replace(sigma=_to_float32(policy.sigma), unit=_to_float32(policy.unit))
    check_inputs(policy, dataset)
    neural, steps = options.functions, _count_fit_steps(options)
    # A static field causes a retrace, so it is set only where a default may be too short.
    if isinstance(neural, Neural) and steps > max(neural.steps or neural.min_steps, SMALL_FIT[1]):
        options = options.replace(functions=neural.replace(min_steps=steps))
    extremes = dataset.reward.min(), dataset.reward.max()
    options = options.replace(
        discount=_to_float32(options.discount),
        confidence=_to_float32(options.confidence),
        is_range_assumed=jnp.asarray(options.reward_range is None or options.is_range_assumed),
        reward_range=_to_float32(
            extremes if options.reward_range is None else options.reward_range
        ),
    )
    floor, ceiling = options.reward_range
    if options.can_terminate:  # every reward after a termination is 0
        floor, ceiling = jnp.minimum(floor, 0), jnp.maximum(ceiling, 0)
    is_valid = check_values(policy, dataset, options, allow_duplicates=options.functions.is_exact)
    return Problem(policy, dataset, options.discount, floor, ceiling, is_valid), options


def _count_fit_steps(options: Options) -> int:
    """Returns twice the steps that fitted Q needs for the horizon, or 0 if that is unknown."""
    if is_traced(options.discount):
        return 0
    horizon = getattr(options, "horizon", None) or math.inf
    discount = min(np.asarray(options.discount).item(), 1 - 1 / horizon)
    return math.ceil(2 * compute_min_fit_steps(discount) - 0.1) if 0 <= discount < 1 else 0
