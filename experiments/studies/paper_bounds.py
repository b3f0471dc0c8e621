"""Yao and Du's bounds as published. They serve only the figures: neither is a certificate."""

import numpy as np
from numpy.typing import ArrayLike

from certify.online import crop_percentile

LABEL = "as in the paper; not a certificate"


def apply_hoeffding_step(
    lowers: ArrayLike, uppers: ArrayLike, confidence: float, correction: float = 0.0
) -> tuple[float, float]:
    """Returns mean(lᵢ − κ) − √(Σ (uᵢ − lᵢ + 2κ)²·ln(1/α)/2m²) over m runs, and its upper analogue.

    The widths do not bound the variation between runs, and the formula ignores the attack.
    """
    low = np.asarray(lowers) - correction
    high = np.asarray(uppers) + correction
    margin = np.sqrt(np.sum((high - low) ** 2) * -np.log(1 - confidence) / 2) / len(low)
    return low.mean() - margin, high.mean() + margin


def compute_run_percentile(
    estimates: ArrayLike, mu: float, steps: int, confidence: float, level: float = 0.5
) -> float:
    """Applies CROP's order statistic to m estimates of the mean, in place of m returns."""
    options = {"steps": steps, "level": level, "confidence": confidence}
    return float(crop_percentile(np.asarray(estimates), mu, **options))  # type: ignore[arg-type]
