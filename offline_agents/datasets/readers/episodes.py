"""Concatenates the episodes of formats that store each episode separately."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from offline_agents.datasets.readers.columns import stack_columns
from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, get_leaves
from offline_agents.datasets.readers.roles import assign_roles
from offline_agents.errors import InputError


class Episode(NamedTuple):
    name: str
    observations: Any  # T or T + 1 observations, possibly nested
    actions: Any
    rewards: Any
    terminated: bool | None  # None if the file does not record it
    timed_out: bool = False  # an explicit flag, which may be set together with `terminated`


def join_episodes(context: ReaderContext, episodes: Iterable[Episode]) -> DatasetArgs:
    """Validates and concatenates `episodes` into the arguments of `make_dataset`."""
    parts, flags, first_widths = [], [], None
    for episode in episodes:
        observations = context.flatten_parts(episode.observations, context.observation_keys)
        actions = context.flatten_parts(episode.actions, name="Actions")
        rewards = np.asarray(episode.rewards)
        length, widths = len(rewards), (observations.shape[1], actions.shape[1])
        if not length:
            context.add_note("Episodes without a step were dropped.")
            continue
        first_widths = first_widths or widths
        has_valid_lengths = len(actions) == length and len(observations) - length in (0, 1)
        if not has_valid_lengths or widths != first_widths:
            raise InputError(
                f"{episode.name} has {length} rewards, actions of shape {actions.shape} and "
                f"observations of shape {observations.shape}. Expected {(length, first_widths[1])} "
                f"and {(length, first_widths[0])}, or one more observation."
            )
        arrays = observations, actions, rewards
        if any(x.dtype.kind not in "biuf" or not np.isfinite(x).all() for x in arrays):
            raise InputError(f"{episode.name} holds values that are not finite numbers. Remove it.")
        states, final = np.float32(observations[:length]), np.float32(observations[-1:])
        parts.append((states, actions, rewards.reshape(length, -1), final))
        flags.append((length, len(observations) > length, episode.terminated, episode.timed_out))
    if not parts:
        raise InputError("The dataset has no episodes. Provide at least one.")

    observations, actions, rewards, finals = map(np.concatenate, zip(*parts, strict=True))
    lengths, has_final, terminated, timed_out = zip(*flags, strict=True)
    ends = np.cumsum(lengths) - 1

    def mark_ends(values: Any, default: bool = False) -> np.ndarray:
        column = np.full(len(rewards), default)
        column[ends] = values
        return column

    successors = np.roll(observations, -1, axis=0)
    successors[ends] = finals
    columns = {"observations": observations, "actions": actions, "rewards": rewards}
    columns |= {"next_observations": successors, "known_successors": mark_ends(has_final, True)}
    if None in terminated:
        return columns | {"dones": mark_ends(True)}
    timeouts = mark_ends(np.logical_not(terminated) | np.array(timed_out))
    if any(timed_out):
        return columns | {"terminals": mark_ends(terminated), "timeouts": timeouts}
    return columns | {"dones": mark_ends(True), "timeouts": timeouts}


def parse_episode(context: ReaderContext, index: int, raw_columns: Mapping[str, Any]) -> Episode:
    """Converts a dict of named arrays to the episode with number `index`."""
    name = f"Episode {index}"
    arrays = {key: np.asarray(x) for key, x in get_leaves(raw_columns).items()}
    roles = assign_roles(context, arrays)
    parts = {role: {key: arrays[key] for key in keys} for role, keys in roles.items()}
    required = "observations", "actions", "rewards"
    if not all(x.ndim for role in required for x in parts[role].values()):
        raise InputError(f"{name} is one step. Pass a dict for each episode, or a data frame.")

    def get_column(role: str) -> np.ndarray:
        return stack_columns(context, role, parts[role], lambda i: f"step {i} of episode {index}")

    def get_flag(role: str) -> bool | None:
        return any(np.ravel(x)[-1:].any() for x in parts[role].values()) if role in parts else None

    observations, rewards = get_column("observations"), get_column("rewards")
    if "next_observations" in parts and len(observations) == len(rewards):
        observations = np.concatenate([observations, get_column("next_observations")[-1:]])
    terminated = get_flag("terminals")
    if terminated is None and "timeouts" in parts:
        terminated = not get_flag("timeouts") and get_flag("dones") is not False
    actions, timed_out = get_column("actions"), bool(get_flag("timeouts"))
    return Episode(name, observations, actions, rewards, terminated, timed_out)
