"""Tests the readers on other tools' sample files, and on the same episodes in every format."""

import json
import shutil
import struct
import types

import google_crc32c
import gymnasium
import h5py
import minari
import numpy as np
import pandas as pd
import psutil
import pytest
from minari.data_collector import EpisodeBuffer
from tensorflow_datasets.proto import tf_example_pb2

from offline_agents import InputError, load_dataset, make_dataset, save_dataset
from offline_agents.loading import read_dataset
from tests.fixtures import SHARED, assert_trees_equal, needs_shared

SAMPLES = SHARED / "samples/datasets"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}
LENGTHS, TERMINATED = [3, 5, 2, 5, 4, 1, 2, 3, 5, 2, 3, 4], np.arange(12) % 3 != 1


def make_episodes():
    rng = np.random.default_rng(0)
    return [
        {
            "observations": rng.integers(-999, 999, (steps + 1, 12)).astype("f") / 8,
            "actions": rng.integers(-9, 9, (steps, 2)).astype("f") / 16,
            "rewards": rng.integers(1, 9, steps).astype("f") / 4,
            "terminations": (np.arange(steps) == steps - 1) & terminated,
            "truncations": (np.arange(steps) == steps - 1) & ~terminated,
        }
        for steps, terminated in zip(LENGTHS, TERMINATED, strict=True)
    ]


def make_columns():
    rows = [
        x | {"observations": x["observations"][:-1], "next": x["observations"][1:]}
        for x in make_episodes()
    ]
    return [np.concatenate([x[name] for x in rows]) for name in rows[0]]


def make_reference(has_successors=True):
    return make_dataset(*make_columns()[: 5 + has_successors])


def make_frame(has_successors=True):
    observations, actions, rewards, terminals, timeouts, next_observations = make_columns()
    table = {
        "episode": np.repeat(range(12), LENGTHS),
        "step": np.concatenate([range(n) for n in LENGTHS]),
    }
    for name, values in {
        "obs": observations,
        "action": actions,
        "next_obs": next_observations[:, : 12 * has_successors],
    }.items():
        table |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
    table |= {"reward": rewards, "terminated": terminals, "truncated": timeouts}
    return pd.DataFrame(table).sort_index(axis=1)  # as text, obs_10 comes before obs_2


def write_rlds(directory, last_reward=0.0):
    def make_tensor_spec(dtype, *shape, encoding="none"):
        return {"tensor": {"dtype": dtype, "shape": {"dimensions": shape}, "encoding": encoding}}

    steps = {
        "observation": make_tensor_spec("float64", "12", encoding="bytes"),
        "action": make_tensor_spec("float32", "2"),
    }
    steps |= {"reward": make_tensor_spec("float32"), "is_terminal": make_tensor_spec("bool")}
    nested = {"steps": {"sequence": {"feature": {"featuresDict": {"features": steps}}}}}
    directory.mkdir(parents=True)
    (directory / "features.json").write_text(json.dumps({"featuresDict": {"features": nested}}))
    info = {"name": "walk", "splits": [{"name": "train", "shardLengths": ["12"]}]}
    (directory / "dataset_info.json").write_text(json.dumps(info))
    with (directory / "walk-train.tfrecord-00000-of-00001").open("wb") as file:
        for episode in make_episodes():
            example = tf_example_pb2.Example()
            stored = example.features.feature
            stored["steps/observation"].bytes_list.value.extend(
                map(bytes, np.float64(episode["observations"]))
            )
            stored["steps/action"].float_list.value.extend([*episode["actions"].flat, 0, 0])
            stored["steps/reward"].float_list.value.extend([*episode["rewards"], last_reward])
            stored["steps/is_terminal"].int64_list.value.extend(
                [0, *map(int, episode["terminations"])]
            )
            record = example.SerializeToString()
            for part in (struct.pack("<Q", len(record)), record):
                crc = google_crc32c.value(part)
                file.write(part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32))
    return directory


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    return tmp_path


@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "_about"])
def test_load_dataset_on_samples_gives_the_expected_transitions(name):
    expected = EXPECTED[name]
    dataset = load_dataset(
        SAMPLES / name,
        time_limit=expected["time_limit"] if "old" in name or "public" in name else None,
    )
    assert dataset.summary() == pytest.approx(
        {key: expected[key] for key in dataset.summary()}, abs=0.01
    )
    if "public" not in name:
        assert dataset.episode_lengths().tolist() == expected["episode_lengths"]
        minari_dataset = load_dataset(SAMPLES / f"minari/{expected['env'][:-3].lower()}/hdf5-v0")
        for column in ("observation", "action", "reward"):
            np.testing.assert_allclose(
                *(np.sort(getattr(x, column), axis=0) for x in (dataset, minari_dataset)), 1e-6
            )


@needs_shared
@pytest.mark.parametrize(
    "name", ["imitation_cartpole_rollouts", "stable_baselines_expert_pendulum"]
)
def test_load_dataset_rejects_ambiguous_truncations(name):
    with pytest.raises(InputError, match="Set time_limit"):
        load_dataset(SAMPLES / f"public/{name}.npz")
    assert not load_dataset(SAMPLES / f"public/{name}.npz", endings="truncated").terminated.any()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_loads_by_id(working_directory, data_format):
    box = gymnasium.spaces.Box
    spaces = {"observation_space": box(-np.inf, np.inf, (12,)), "action_space": box(-1, 1, (2,))}
    minari.create_dataset_from_buffers(
        "my/walk-v0",
        [EpisodeBuffer(**x) for x in make_episodes()],
        data_format=data_format,
        **spaces,
    )
    assert_trees_equal(load_dataset("my/walk-v0"), make_reference())
    metadata = working_directory / "minari/my/walk-v0/data/metadata.json"
    metadata.write_text(
        json.dumps(
            {k: x for k, x in json.loads(metadata.read_text()).items() if k != "action_space"}
        )
    )
    with pytest.raises(InputError, match="lacks the spaces"):
        load_dataset("my/walk-v0")


def test_rlds_loads_by_name_and_locates_errors(working_directory):
    shard = next(write_rlds(working_directory / "tfds/walk/1.0.0").glob("*tfrecord*"))
    assert_trees_equal(load_dataset("tfds:walk"), make_reference())
    intact = shard.read_bytes()
    for corrupt in (intact[:-9], intact[:900] + b"?" + intact[901:]):
        shard.write_bytes(corrupt)
        with pytest.raises(InputError, match=f"Cannot read {shard.name}: .*at byte"):
            load_dataset("tfds:walk:1.0.0")
    with pytest.raises(InputError, match="reward on its terminal step"):
        load_dataset(write_rlds(working_directory / "rewarded", -5.0))


def test_d3rlpy_reads_tuple_observations_and_names_an_invalid_episode():
    with h5py.File("dataset.h5", "w") as file:
        file["num_episodes"] = 12
        for i, x in enumerate(make_episodes()):
            file[f"observations_{i}_0"], file[f"observations_{i}_1"] = np.hsplit(
                x["observations"][:-1], [5]
            )
            file[f"actions_{i}"], file[f"rewards_{i}"] = x["actions"], x["rewards"][:, None]
            file[f"terminated_{i}"] = TERMINATED[i]
    assert_trees_equal(load_dataset("dataset.h5"), make_reference(False))
    with h5py.File("dataset.h5", "a") as file:
        file["actions_7"] = file.pop("actions_7")[:, :1]
    with pytest.raises(InputError, match=r"dataset.h5: Episode 7 has .* \(3, 1\)"):
        load_dataset("dataset.h5")


def test_wrapped_buffer_drops_only_episodes_without_a_start():
    observations, actions, rewards, terminals, timeouts, next_observations = make_columns()
    arrays = {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "timeouts": timeouts,
    }
    arrays |= {"dones": terminals | timeouts, "next_observations": next_observations}
    ring = {name: np.roll(np.stack([x[1:]] * 2, axis=1), 7, axis=0) for name, x in arrays.items()}
    np.savez("buffer.npz", **ring, pos=7, full=True, infos=np.array([{}]))
    dataset, notes = read_dataset("buffer.npz", action_bounds=(-2, 2))
    assert_trees_equal(
        dataset.select(np.arange(22) >= 11),
        make_reference().replace(action=2 * actions).select(np.arange(12) > 0),
    )
    assert "4 rows were dropped" in notes[0]


def test_arrays_frames_and_tables_give_the_same_dataset():
    observations, actions, rewards, terminals, timeouts, next_observations = make_columns()
    named = {
        "obs": np.concatenate([x["observations"] for x in make_episodes()]),
        "a": actions,
        "r": rewards,
    }
    parts = [
        x | {"observations": dict(zip("ba", np.hsplit(x["observations"], [5]), strict=True))}
        for x in make_episodes()
    ]
    vectors = (
        make_frame()
        .filter(regex="^(?!.*obs)")
        .assign(obs=list(observations), next_obs=list(next_observations))
    )
    vectors.to_parquet("dataset.parquet")
    vectors.to_csv("vectors.csv")
    np.savez("dataset.npz", **named, dones=terminals | timeouts, timeouts=timeouts)
    interleaved = make_frame().sort_values(["step", "episode"])
    for source in (
        make_episodes(),
        make_frame(),
        interleaved,
        "dataset.parquet",
        "vectors.csv",
        "dataset.npz",
    ):
        assert_trees_equal(load_dataset(source), make_reference())
    assert_trees_equal(load_dataset(parts, observation_keys=["b", "a"]), make_reference())
    assert_trees_equal(
        load_dataset(make_frame(False).drop(columns="episode").assign(eps=0.1)),
        make_reference(False),
    )
    by_episode = [part.to_dict("list") for _, part in make_frame().groupby("episode")]
    assert_trees_equal(load_dataset(by_episode), make_reference())
    custom_named = make_frame(False).rename(
        columns={f"obs_{i}": chr(110 - i) * 3 for i in range(12)}
    )
    sensors = [chr(110 - i) * 3 for i in range(12)]
    custom_named = custom_named[[*sensors, *custom_named.columns.difference(sensors)]]
    assert_trees_equal(load_dataset(custom_named.assign(comment="run 7")), make_reference(False))
    renamed = make_frame().rename(columns={"reward": "gain"})
    assert_trees_equal(load_dataset(renamed, columns={"rewards": "gain"}), make_reference())


def test_observation_only_row_becomes_the_last_successor():
    finals = make_frame().groupby("episode").tail(1).filter(regex="next|episode|step")
    finals = finals.rename(columns=lambda name: name.removeprefix("next_")).assign(
        step=finals.step + 1
    )
    assert_trees_equal(load_dataset(pd.concat([make_frame(False), finals])), make_reference())


@pytest.mark.parametrize(
    "serialise",
    [
        lambda x: x.to_csv(),
        lambda x: "\ufeff" + x.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n"),
        lambda x: x.to_csv(index=False, decimal=","),
        lambda x: "Run 7, Monday\n\n" + x.rename(columns=str.upper).to_csv(index=False, sep="\t"),
        lambda x: x.to_csv(index=False).replace("\n", "\n\n,,,\n").replace("True", "TRUE"),
        lambda x: x.to_csv(index=False).replace(",", ", ").replace("False", ""),
    ],
)
def test_csv_dialects_give_the_same_dataset(working_directory, serialise):
    (working_directory / "dataset.csv").write_bytes(serialise(make_frame()).encode())
    assert_trees_equal(load_dataset("dataset.csv"), make_reference())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(index=4), "Step 2, in line 6, follows step 0"),
        (lambda x: x.assign(reward=x.reward.where(x.index != 5)), "'rewards' has NaN.*line 7"),
        (
            lambda x: x.assign(obs_3=x.obs_3.astype(str).where(x.index != 2, "?")),
            "'obs_3' is '.' in line 4",
        ),
        (lambda x: x.assign(obs_3=np.nan), "'observations' has NaN.*line 2"),
        (lambda x: x.assign(episode=x.episode + 0.5), "does not hold a label"),
        (lambda x: x.assign(end_reason="fell"), "ends in line 2, but its id continues"),
        (
            lambda x: x.assign(env_id=x.pop("episode") // 6).drop(columns=["truncated", "step"]),
            "time_limit",
        ),
        (lambda x: x[:0], "no rows"),
        (lambda x: x.assign(r=1), "could be the rewards"),
        (lambda x: x.assign(done=x.pop("terminated") | x.pop("truncated")), "Set time_limit"),
        (
            lambda x: x.assign(end_reason=np.where(x.truncated, "stopped", "")),
            "'stopped', in line 9",
        ),
    ],
)
def test_invalid_csv_error_names_the_cause_and_line(change, message):
    change(make_frame(False)).to_csv("dataset.csv", index=False)
    with pytest.raises(InputError, match=f"dataset.csv: .*{message}"):
        load_dataset("dataset.csv")


@pytest.mark.parametrize("name", ["dataset.hdf5", "dataset.npz", "dataset.parquet", "dataset.csv"])
def test_load_dataset_rejects_truncated_or_oversized_files(working_directory, monkeypatch, name):
    save_dataset("dataset.hdf5", make_reference())
    np.savez("dataset.npz", **make_frame())
    make_frame().to_parquet("dataset.parquet")
    make_frame().to_csv("dataset.csv")
    assert_trees_equal(load_dataset(name), make_reference())
    shutil.copy(name, f"intact-{name}")
    (working_directory / name).write_bytes((working_directory / name).read_bytes()[:-70])
    with pytest.raises(InputError, match=f"{name}: .*(Cannot read|line 40)"):
        load_dataset(name)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=100))
    with pytest.raises(InputError, match="needs about .* GB"):
        load_dataset(f"intact-{name}")


@pytest.mark.parametrize("flags", [{"terminals": True}, {"terminals": True, "timeouts": True}])
def test_terminations_at_one_length_require_time_limit(flags):
    source = [{"obs": np.arange(4.0), "action": np.ones(4), "reward": np.ones(4), **flags}] * 6
    with pytest.raises(InputError, match="time_limit"):
        load_dataset(source)
    assert not load_dataset(source, time_limit=4, at_time_limit="truncated").terminated.any()


def test_reset_rows_are_not_start_states():
    environments, rows = gymnasium.make_vec("CartPole-v1", 2), []
    observations, _ = environments.reset(seed=0)
    for _ in range(100):
        step = environments.step(np.ones(2, int))
        rows.append((np.arange(2), observations, np.ones(2, int), *step[:4]))
        observations = step[0]
    names = "env_id", "obs", "action", "next_obs", "reward", "terminated", "truncated"
    source = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
    with pytest.raises(InputError, match="reset_rows"):
        load_dataset(source)
    assert np.abs(load_dataset(source, reset_rows=True).start_states).max() <= 0.05


def test_load_dataset_rejects_ambiguous_layouts():
    np.savez(
        "dataset.npz", **dict.fromkeys(("obs", "actions", "rewards", "dones"), np.ones((3, 4)))
    )
    with pytest.raises(InputError, match="either may be time"):
        load_dataset("dataset.npz")
    with pytest.raises(InputError, match="is one step"):
        load_dataset(make_frame().to_dict("records"))


def test_d4rl_reader_ignores_other_keys():
    save_dataset("dataset.hdf5", make_reference())
    with h5py.File("dataset.hdf5", "a") as file:
        file.update({"states": np.ones(39), "episode": np.arange(12), "num_episodes": 12})
    assert_trees_equal(load_dataset("dataset.hdf5"), make_reference())


def test_custom_start_states_are_shuffled_and_saved():
    increasing_states = np.arange(12.0)[:, None] * np.ones(12)
    assert (
        np.diff(load_dataset(make_frame(), start_states=increasing_states).start_states[:, 0]) < 0
    ).any()
    dataset = load_dataset(make_frame(), start_states=np.ones(12))
    save_dataset("dataset.hdf5", dataset.split(0.5)[0])
    np.testing.assert_array_equal(load_dataset("dataset.hdf5").start_states, np.ones((6, 12)))
