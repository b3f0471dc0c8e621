"""Minari datasets in HDF5, Arrow or Parquet. The reader never creates an environment."""

import os
from collections.abc import Iterator
from pathlib import Path

from gymnasium import spaces

from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, check_memory
from offline_agents.datasets.readers.episodes import Episode, join_episodes
from offline_agents.errors import InputError, wrap_read_errors


def get_dataset_path(name: str) -> Path:
    root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")
    return Path(root).expanduser() / name


def _find_data_directory(path: Path) -> Path | None:
    if path.name in ("main_data.hdf5", "metadata.json"):
        path = path.parent
    return next((x for x in (path / "data", path) if (x / "metadata.json").is_file()), None)


def recognises(path: Path) -> bool:
    return _find_data_directory(path) is not None


def read(context: ReaderContext) -> DatasetArgs:
    from minari.dataset.minari_storage import MinariStorage

    with wrap_read_errors("metadata.json"):
        directory = _find_data_directory(context.path)
        # If the spaces are missing, Minari imports and runs code that the file names.
        metadata = MinariStorage.read_raw_metadata(directory)
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InputError("metadata.json lacks the spaces. Save the dataset again with Minari.")
        storage = MinariStorage.read(directory)
        episode_count, action_space = storage.total_episodes, storage.action_space
        check_memory(4 * storage.total_steps * (spaces.flatdim(storage.observation_space) + 2))
    if not isinstance(action_space, spaces.Discrete | spaces.Box):
        raise InputError(f"Actions must be Discrete or Box; got {type(action_space).__name__}.")

    def read_episodes() -> Iterator[Episode]:
        with wrap_read_errors("the episode data"):
            stored = iter(storage.get_episodes(range(episode_count)))
        for index in range(episode_count):
            with wrap_read_errors(f"episode {index}"):
                episode = next(stored)
                actions = episode["actions"] - getattr(action_space, "start", 0)
                flags = (bool(episode[x][-1:].any()) for x in ("terminations", "truncations"))
                arrays = episode["observations"], actions, episode["rewards"]
                yield Episode(f"Episode {index}", *arrays, *flags)

    action_count = int(action_space.n) if isinstance(action_space, spaces.Discrete) else None
    action_type = {"discrete": bool(action_count), "num_actions": action_count}
    return join_episodes(context, read_episodes()) | action_type
