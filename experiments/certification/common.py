"""Result rows, smoothing noise and input checks that offline and online certifiers share."""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

from certify import Smoothed, Status
from certify.options import Options
from certify.result_file import BoundRow
from certify.results import is_vacuous
from certify.smoothing import build_agent
from certify.validation import check_values
from denoiser import Denoiser
from experiments.configs.certify import list_trusted_dimensions
from offline_agents import Dataset, InputError, Policy


def encode_float(value: Any) -> float | None:
    """Returns a float for JSON, or None if `value` is not finite."""
    return float(value) if np.isfinite(value) else None


def encode_floats(record: Any, index: Any = ()) -> dict[str, float | None]:
    """Encodes element `index` of each field of the dataclass `record`."""
    return {name: encode_float(np.asarray(x)[index]) for name, x in vars(record).items()}


def describe_status(code: Any) -> BoundRow:
    status = Status(int(code))
    return {"status": status.name.lower(), "reason": status.explanation}


def withhold_vacuous(lower: Any, status: Any, floor: float, ceiling: float) -> tuple[Any, Any]:
    """Replaces a bound at `floor`, which certifies nothing, by −∞ and `Status.VACUOUS`."""
    is_withheld = (status == Status.OK) & is_vacuous(lower, floor, ceiling)
    return np.where(is_withheld, -np.inf, lower), np.where(is_withheld, Status.VACUOUS, status)


def build_rows(radii: Any, lower: Any, status: Any) -> list[BoundRow]:
    return [
        {"radius": float(radius), "lower": encode_float(bound), **describe_status(code)}
        for radius, bound, code in zip(radii, lower, status, strict=True)
    ]


def get_noise_factors(config: ConfigDict, size: int) -> np.ndarray:
    factors = np.asarray(config.sigma_per_dimension or 1.0, np.float32)
    if factors.size not in (1, size):
        raise InputError(f"sigma_per_dimension has {factors.size} values; expected {size}.")
    return factors


def smooth_policy(
    config: ConfigDict,
    policy: Policy,
    denoiser: Denoiser | None,
    sigma: float,
    unit: Any,
    size: int,
) -> Smoothed:
    """Composes smoothing noise, the denoiser and `policy`. `size` is the observation size."""
    noise = np.float32(sigma) * get_noise_factors(config, size)
    return build_agent(policy, denoiser, noise, unit, list_trusted_dimensions(config))


def check_dataset(
    config: ConfigDict, policy: Smoothed, dataset: Dataset, allow_duplicates: bool = True
) -> None:
    options = Options(reward_range=config.reward_range, can_terminate=config.can_terminate)
    check_values(policy, dataset, options, allow_duplicates)
