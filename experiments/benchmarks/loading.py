"""Times loading a million transitions with Hopper's dimensions from each format."""

import functools
import tempfile
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pandas as pd
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from ml_collections import ConfigDict

from experiments.benchmarks.timing import time_compile_and_run
from offline_agents import load_dataset, make_dataset, save_dataset
from offline_agents.files import write_json

EPISODE_COUNT, EPISODE_LENGTH = 1000, 1000


def _write_rlds(directory: Path, **columns: np.ndarray) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    columns["is_terminal"] = np.zeros((EPISODE_COUNT, EPISODE_LENGTH, 1))
    directory.mkdir()
    writer = ArrayRecordWriter(str(directory / "data-train.array_record-00000-of-00001"))
    for episode in range(EPISODE_COUNT):
        record = tf_example_pb2.Example()
        for name, values in columns.items():
            record.features.feature[f"steps/{name}"].float_list.value.extend(values[episode].flat)
        writer.write(record.SerializeToString())
    writer.close()
    tensors = {
        name: {"tensor": {"dtype": "float32", "shape": {"dimensions": values.shape[2:]}}}
        for name, values in columns.items()
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": tensors}}}}
    write_json(directory / "features.json", {"featuresDict": {"features": {"steps": steps}}})
    splits = [{"name": "train", "shardLengths": [EPISODE_COUNT]}]
    info = {"name": "data", "fileFormat": "array_record", "splits": splits}
    write_json(directory / "dataset_info.json", info)


def _write_datasets(directory: Path) -> None:
    rng = np.random.default_rng(0)
    is_last = np.arange(EPISODE_LENGTH) == EPISODE_LENGTH - 1
    episode = np.repeat(range(EPISODE_COUNT), EPISODE_LENGTH)
    states = rng.standard_normal((EPISODE_COUNT, EPISODE_LENGTH + 1, 11), np.float32)
    uniform_samples = rng.random((EPISODE_COUNT, EPISODE_LENGTH, 4), np.float32)
    actions, rewards = np.split(uniform_samples, [3], axis=2)
    columns = {"obs": states[:, :-1], "action": actions, "reward": rewards}
    columns["next_obs"] = states[:, 1:]
    flat = {name: values.reshape(len(episode), -1) for name, values in columns.items()}
    flags = {"terminals": np.zeros(len(episode), bool), "timeouts": np.tile(is_last, EPISODE_COUNT)}
    steps = flat["obs"], flat["action"], flat["reward"], *flags.values(), flat["next_obs"]
    save_dataset(directory / "d4rl.hdf5", make_dataset(*steps))
    _write_rlds(directory / "rlds", observation=states[:, :-1], action=actions, reward=rewards)
    np.savez(directory / "arrays.npz", **flat, **flags)  # type: ignore[arg-type]
    scalar_columns = {
        f"{name}_{i}" if x.shape[1] > 1 else name: x[:, i]
        for name, x in flat.items()
        for i in range(x.shape[1])
    }
    table = pd.DataFrame(scalar_columns | flags | {"episode": episode})
    table.to_parquet(directory / "table.parquet")
    table.to_csv(directory / "table.csv")
    with h5py.File(directory / "d3rlpy.h5", "w") as file:
        file["num_episodes"] = EPISODE_COUNT
        for i in range(EPISODE_COUNT):
            file[f"observations_{i}"], file[f"actions_{i}"] = states[i, :-1], actions[i]
            file[f"rewards_{i}"] = rewards[i]
            file[f"terminated_{i}"] = False
    spaces = gymnasium.spaces.Box(-np.inf, np.inf, (11,)), gymnasium.spaces.Box(0, 1, (3,))
    for backend in ("hdf5", "arrow", "parquet"):
        storage = MinariStorage.new(directory / f"minari-{backend}", *spaces, data_format=backend)
        end_flags = {"terminations": ~is_last & is_last, "truncations": is_last}
        storage.update_episodes(
            EpisodeBuffer(observations=x, actions=a, rewards=r[:, 0], **end_flags)
            for x, a, r in zip(states, actions, rewards, strict=True)
        )  # type: ignore[arg-type]


def run(config: ConfigDict) -> None:
    with tempfile.TemporaryDirectory() as directory:
        _write_datasets(Path(directory))
        for path in sorted(Path(directory).iterdir()):
            overhead, seconds = time_compile_and_run(
                functools.partial(load_dataset, path), config.repeats
            )
            first_call = seconds + overhead
            print(f"{path.name:<16}{seconds:5.2f} s; first call {first_call:5.2f} s", flush=True)
