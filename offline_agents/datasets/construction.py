"""Validates raw columns and builds a Dataset from them."""

import zlib
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from offline_agents.datasets.dataset import Dataset
from offline_agents.datasets.episode_boundaries import EpisodeEndRules
from offline_agents.errors import InputError

MAX_ACTIONS = 1024


def make_dataset(
    observations: ArrayLike,
    actions: ArrayLike,
    rewards: ArrayLike,
    terminals: ArrayLike | None = None,
    timeouts: ArrayLike | None = None,
    next_observations: ArrayLike | None = None,
    *,
    dones: ArrayLike | None = None,
    last_rows: ArrayLike | None = None,
    stops: ArrayLike | None = None,
    known_successors: ArrayLike | None = None,
    behaviour_log_probabilities: ArrayLike | None = None,
    start_states: ArrayLike | None = None,
    time_limit: int | None = None,
    at_time_limit: str | None = None,
    endings: str | None = None,
    discrete: bool | None = None,
    num_actions: int | None = None,
    relabelled: bool = False,
) -> Dataset:
    """Builds a validated dataset from N rows, one for each step, with episodes in sequence.

    At least one of `terminals`, `timeouts`, `dones` and `last_rows` must mark the episode ends.
    docs/data.md describes how terminations are distinguished from truncations.

    Args:
        observations: [N, ...] observations, which are flattened to float32.
        actions: [N] action indices, or [N, ...] continuous actions.
        rewards: [N] rewards.
        terminals: [N] flags: the episode terminated.
        timeouts: [N] flags: the episode was truncated.
        next_observations: [N, ...] next observations. By default, those of the following rows.
        dones: [N] flags: the episode terminated or was truncated.
        last_rows: [N] flags: the last recorded row of an episode.
        stops: [N] flags: the recording of one environment stopped, possibly within an episode.
        known_successors: [N] flags: the row of `next_observations` is valid. By default, all are.
        behaviour_log_probabilities: [N] log-probabilities of the actions under the behaviour
            policy.
        start_states: [count, observation size] states to evaluate from, in place of the logged
            ones.
        time_limit: The episode length at which episodes were truncated, or 0 for no limit.
        at_time_limit: "terminated" or "truncated", for terminal flags at the time limit.
        endings: "terminated" or "truncated", for every episode end that the flags leave ambiguous.
        discrete: Whether actions are discrete. By default, one column of non-negative integers is.
        num_actions: The number of discrete actions. By default the largest action plus 1.
        relabelled: Whether the rewards come from a reward model.

    Returns:
        The dataset, on the default device.

    Raises:
        InputError: If a column has the wrong shape or invalid values, or episode ends are
            ambiguous.
    """
    observation = _to_matrix("observations", observations)
    row_count = len(observation)
    action, num_actions = _parse_actions(actions, row_count, discrete, num_actions)
    reward = _to_vector("rewards", rewards, row_count)
    names = "terminals", "timeouts", "dones", "last_rows", "stops"
    flags = zip(names, (terminals, timeouts, dones, last_rows, stops), strict=True)
    terminated, truncated = EpisodeEndRules(time_limit, at_time_limit, endings).classify_ends(
        *(None if x is None else _to_flags(name, x, row_count) for name, x in flags)
    )
    is_known: Any = True
    if known_successors is not None:
        is_known = _to_flags("known_successors", known_successors, row_count)
    next_observation, usable = _resolve_successors(
        observation, next_observations, is_known, terminated, truncated
    )
    ends = np.flatnonzero(terminated | truncated)
    log_probs = behaviour_log_probabilities
    if log_probs is not None:
        log_probs = _to_vector("behaviour log-probabilities", log_probs, row_count)
    starts = np.append(0, ends[:-1] + 1).astype(np.int32)
    columns = (observation, action, reward, next_observation, terminated, truncated, usable, starts)
    if start_states is not None:
        start_states = _sample_start_states(start_states, observation, len(ends))
    return jax.device_put(Dataset(*columns, log_probs, num_actions, relabelled, start_states))  # type: ignore[arg-type]


def _to_matrix(name: str, values: ArrayLike, row_count: int | None = None) -> np.ndarray:
    """Returns `values` as a finite float32 array of shape [row count, width]."""
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"'{name}' holds {array.dtype} values. Store it as numbers.")
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"'{name}' has no rows. Provide one row for each step.")
    if row_count is not None and len(array) != row_count:
        raise InputError(
            f"'{name}' has {len(array)} rows but 'observations' has {row_count}. "
            "Every column needs one row for each step."
        )
    with np.errstate(over="ignore"):
        array = array.reshape(len(array), -1).astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        invalid_rows = np.flatnonzero(~np.isfinite(array).all(axis=1))
        raise InputError(
            f"'{name}' has NaN or infinite values in {len(invalid_rows)} row(s), first in row "
            f"{invalid_rows[0]}. Fix them, or remove their episodes."
        )
    return array


def _to_vector(name: str, values: ArrayLike, row_count: int) -> np.ndarray:
    array = _to_matrix(name, values, row_count)
    if array.shape[1] != 1:
        raise InputError(f"'{name}' has {array.shape[1]} values in each row, but must have one.")
    return array[:, 0]


def _to_flags(name: str, values: ArrayLike, row_count: int) -> np.ndarray:
    array = _to_vector(name, values, row_count)
    if (rows := np.flatnonzero((array != 0) & (array != 1))).size:
        raise InputError(f"'{name}' is {array[rows[0]]:g} in row {rows[0]}. Flags must be 0 or 1.")
    return array.astype(bool)


def _parse_actions(
    values: ArrayLike, row_count: int, discrete: bool | None, num_actions: int | None
) -> tuple[np.ndarray, int | None]:
    action = _to_matrix("actions", values, row_count)
    is_integral = action.shape[1] == 1 and bool(((action >= 0) & (action % 1 == 0)).all())
    if discrete is None:
        discrete = is_integral or num_actions is not None
    if not discrete:
        return action, None
    if not is_integral:
        raise InputError("Discrete 'actions' must be one non-negative integer in each row.")
    max_action = int(action.max())
    action_count = num_actions or max_action + 1
    if max_action >= action_count:
        raise InputError(f"'actions' reaches {max_action}, but num_actions is only {action_count}.")
    if action_count > MAX_ACTIONS:
        raise InputError(
            f"There are {action_count} discrete actions and the limit is {MAX_ACTIONS}. "
            "If the actions are continuous, set discrete=False."
        )
    return action[:, 0].astype(np.int32), action_count


def _sample_start_states(values: ArrayLike, observation: np.ndarray, count: int) -> np.ndarray:
    """Samples one start state for each episode, so the estimators' sampling error still applies."""
    size = observation.shape[1]
    rng = np.random.default_rng(zlib.crc32(observation[:1000].tobytes()))
    states = _to_matrix("start_states", np.atleast_2d(values) if size > 1 else values)
    if states.shape[1] != size:
        raise InputError(f"'start_states' has {states.shape[1]} columns, but must have {size}.")
    return rng.choice(states, count, replace=len(states) < count)


def _resolve_successors(
    observation: np.ndarray,
    next_observations: ArrayLike | None,
    is_known: Any,
    terminated: np.ndarray,
    truncated: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's next observation, never from another episode, and the usable flags."""
    is_end = terminated | truncated
    shifted = np.roll(observation, -1, axis=0)
    within_episode = np.where(is_end[:, None], observation, shifted)
    if next_observations is None:
        return within_episode, ~truncated

    successor = _to_matrix("next_observations", next_observations, len(observation))
    if successor.shape != observation.shape:
        raise InputError(
            f"'next_observations' has {successor.shape[1]} values in each row but 'observations' "
            f"has {observation.shape[1]}. The widths must match."
        )
    is_chained = (successor == shifted).all(axis=1)
    inexact = np.flatnonzero(~is_chained & ~is_end)
    is_close = np.isclose(successor[inexact], shifted[inexact], rtol=1e-3, atol=1e-5)
    if (mismatches := inexact[~is_close.all(axis=1)]).size:
        raise InputError(
            f"Row {mismatches[0]} does not end an episode, but its next observation differs from "
            f"row {mismatches[0] + 1}'s. Store steps in order, and flag every episode's last row."
        )
    # A logger that resets before it writes stores the next episode's start after a truncation.
    truncations = np.flatnonzero((truncated & is_known)[:-1])
    if is_chained[truncations].all() and (successor[truncations] != observation[truncations]).any():
        return within_episode, ~truncated
    if np.all(is_known):
        return successor, np.ones_like(is_end)
    return np.where(is_known[:, None], successor, within_episode), is_known | ~truncated
