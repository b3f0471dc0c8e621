"""NumPy archives: Stable-Baselines buffers, `imitation` rollouts and named arrays."""

import zipfile
from pathlib import Path

import numpy as np

from offline_agents.datasets.readers.columns import parse_columns
from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, check_memory
from offline_agents.datasets.readers.episodes import Episode, join_episodes
from offline_agents.datasets.readers.roles import infer_role
from offline_agents.errors import InputError, wrap_read_errors

Arrays = dict[str, np.ndarray]


def recognises(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


def read(context: ReaderContext) -> DatasetArgs:
    arrays = {}
    with wrap_read_errors("the npz archive"), zipfile.ZipFile(context.path) as archive:
        check_memory(sum(member.file_size for member in archive.infolist()))
        for name in (member.removesuffix(".npy") for member in archive.namelist()):
            with wrap_read_errors(f"the array {name!r}"), archive.open(f"{name}.npy") as member:
                try:
                    arrays[name] = np.lib.format.read_array(member, allow_pickle=False)
                except ValueError as error:
                    if "pickle" not in str(error):
                        raise
                    if infer_role(name):
                        raise InputError(
                            f"{name!r} is pickled, which is unsafe to open. "
                            "Save it as an array of numbers."
                        ) from None
    if {"obs", "acts", "rews", "indices", "terminal"} <= arrays.keys():
        return _parse_imitation(context, arrays)
    if "dones" in arrays and ("pos" in arrays or np.shape(arrays.get("actions", 0))[1:-1] == (1,)):
        return _parse_replay_buffer(context, arrays)
    rewards = (x for name, x in arrays.items() if x.ndim and infer_role(name) == "rewards")
    if any(x.size > len(x) for x in rewards):
        raise InputError(
            "The rewards have two axes, and either may be time. Add 'pos' and 'full' for a "
            "Stable-Baselines buffer, or else concatenate the episodes."
        )
    return parse_columns(context, arrays)


def _parse_imitation(context: ReaderContext, arrays: Arrays) -> DatasetArgs:
    boundaries, terminal = arrays["indices"], arrays["terminal"]
    if len(terminal) != len(boundaries) + 1:
        raise InputError(
            f"'indices' makes {len(boundaries) + 1} episodes, but 'terminal' has {len(terminal)}."
        )
    observations = np.split(arrays["obs"], boundaries + np.arange(1, len(boundaries) + 1))
    # Some versions of `imitation` also mark truncations as terminal.
    flags = [None] * len(terminal) if terminal.all() else terminal.tolist()
    actions, rewards = (np.split(arrays[name], boundaries) for name in ("acts", "rews"))
    parts = enumerate(zip(observations, actions, rewards, flags, strict=True))
    return join_episodes(context, (Episode(f"Episode {index}", *part) for index, part in parts))


def _parse_replay_buffer(context: ReaderContext, arrays: Arrays) -> DatasetArgs:
    """Parses a ring buffer of shape [capacity, environments, ...], written up to `pos`."""
    capacity, env_count = arrays["dones"].reshape(len(arrays["dones"]), -1).shape
    position = int(arrays.pop("pos", capacity))
    is_full = bool(arrays.pop("full", False))
    if not 0 <= position <= capacity:
        raise InputError(f"'pos' is {position}, outside the buffer's {capacity} rows.")
    order = np.roll(np.arange(capacity), -position) if is_full else np.arange(position)
    is_done = arrays["dones"].reshape(capacity, env_count)[order].T != 0
    # A buffer that has wrapped around has overwritten the start of its oldest episodes.
    is_kept = np.cumsum(is_done, axis=1) - is_done > 0 if is_full else np.ones_like(is_done)
    if dropped_count := capacity * env_count - is_kept.sum():
        reason = "unfilled, or of episodes whose start was overwritten"
        context.add_note(f"{dropped_count:,} rows were dropped: {reason}.")
    env_index, row = np.nonzero(is_kept)
    columns = {
        name: values.reshape(capacity, env_count, -1)[order[row], env_index]
        for name, values in arrays.items()
        if values.ndim and len(values) == capacity
    }
    if context.action_bounds is not None and columns["actions"].dtype.kind == "f":
        low, high = map(np.asarray, context.action_bounds)
        if np.abs(columns["actions"]).max() > 1 or low.size not in (1, columns["actions"].shape[1]):
            raise InputError(
                "The buffer's actions are not scaled to [-1, 1], or do not fit action_bounds."
            )
        columns["actions"] = (low + high + columns["actions"] * (high - low)) / 2
        context.add_note("Actions were rescaled from [-1, 1], as Stable-Baselines stores them.")
    columns["env_id"] = env_index
    return parse_columns(context, columns, lambda index: f"row {order[row[index]]}")
