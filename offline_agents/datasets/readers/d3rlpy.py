"""d3rlpy's HDF5: `observations_N`, `actions_N`, `rewards_N` and `terminated_N` for each episode."""

import itertools
from collections.abc import Iterator

import h5py

from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext
from offline_agents.datasets.readers.episodes import Episode, join_episodes
from offline_agents.errors import wrap_read_errors


def read(context: ReaderContext, file: h5py.File) -> DatasetArgs:
    def read_episodes() -> Iterator[Episode]:
        for index in range(int(file["num_episodes"][()])):
            with wrap_read_errors(f"episode {index}"):
                prefix = f"observations_{index}"
                names = (f"{prefix}_{i}" for i in itertools.count())
                parts = (file[x][()] for x in itertools.takewhile(file.__contains__, names))
                observations = file[prefix][()] if prefix in file else tuple(parts)
                actions, rewards, terminated = (
                    file[f"{x}_{index}"][()] for x in ("actions", "rewards", "terminated")
                )
                yield Episode(f"Episode {index}", observations, actions, rewards, bool(terminated))

    return join_episodes(context, read_episodes())
