"""Episode values, in the unit that results report."""

import math
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from offline_agents import Dataset


def get_value_scale(config: ConfigDict) -> float:
    """Returns the factor from Σ γᵗ rₜ to a reported value: 1 − γ, or 1 if undiscounted."""
    return 1 - config.discount or 1.0


def compute_tail_weight(config: ConfigDict, steps: Any) -> Any:
    """Returns the reported value of a reward of 1 at every step from `steps` to the horizon."""
    discount, horizon = config.discount, config.horizon or math.inf
    return np.maximum(discount**steps - discount**horizon if discount < 1 else horizon - steps, 0)


def compute_episode_values(dataset: Dataset, config: ConfigDict) -> np.ndarray:
    """Returns each episode's value. A truncated one continues at its last quarter's mean reward."""
    discount, horizon = config.discount, config.horizon or math.inf
    reward = np.asarray(dataset.reward)
    step = np.asarray(dataset.timestep)
    lengths = dataset.episode_lengths()
    starts = np.asarray(dataset.episode_start)
    quarter_lengths = np.maximum(lengths // 4, 1)
    returns = np.add.reduceat(discount ** np.float64(step) * reward * (step < horizon), starts)
    is_last_quarter = step >= np.repeat(lengths - quarter_lengths, lengths)
    tail_reward = np.add.reduceat(reward * is_last_quarter, starts) / quarter_lengths
    is_truncated = np.asarray(dataset.is_episode_truncated)
    tail_value = is_truncated * tail_reward * compute_tail_weight(config, lengths)
    return get_value_scale(config) * returns + tail_value
