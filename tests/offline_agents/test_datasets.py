import json

import h5py
import numpy as np
import pytest

from offline_agents import InputError, load_dataset, make_dataset, save_dataset
from tests.fixtures import SHARED, assert_trees_equal, needs_shared


def make_columns(lengths=(3, 4, 2), endings="terminal timeout terminal"):
    """Returns columns in which each observation is its (episode, timestep)."""
    observations = np.array([(e, t) for e, n in enumerate(lengths) for t in range(n)], float)
    flags = {name: np.zeros(len(observations), bool) for name in ("terminal", "timeout", "open")}
    for last, ending in zip(np.cumsum(lengths) - 1, endings.split(), strict=True):
        for name in ending.split("+"):
            flags[name][last] = True
    return {
        "observations": observations,
        "actions": observations[:, 1:] / 7,
        "rewards": np.arange(len(observations), dtype=float),
        "terminals": flags["terminal"],
        "timeouts": flags["timeout"],
        "next_observations": observations + (0, 1),
    }


def write_hdf5(path, columns):
    with h5py.File(path, "w") as file:
        for name, values in columns.items():
            if values is not None:
                file[name] = values
    return path


@needs_shared
@pytest.mark.parametrize("name", ["hopper_v2", "hopper_timeouts_only", "hopper_old"])
def test_load_dataset_on_d4rl_samples_gives_the_expected_counts(name):
    directory = SHARED / "samples/datasets"
    expected = json.loads((directory / "expected.json").read_text())[f"d4rl/{name}.hdf5"]
    dataset = load_dataset(
        directory / f"d4rl/{name}.hdf5", time_limit=40 if "old" in name else None
    )
    summary = dataset.summary()
    assert summary == pytest.approx({key: expected[key] for key in summary}, abs=0.01)
    assert dataset.episode_lengths().tolist() == expected["episode_lengths"]


def test_summary_counts_an_episode_with_both_flags_as_terminated():
    columns = make_columns((3, 4, 4, 2), "terminal timeout terminal+timeout open")
    assert make_dataset(**columns | {"next_observations": None}).summary() == {
        "episodes": 4,
        "transitions": 13,
        "usable_transitions": 11,
        "terminations": 2,
        "truncations": 2,
        "reward_sum": 78.0,
    }


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("successors", ["given", "absent", "shifted"])
def test_make_dataset_never_pairs_rows_across_episodes(seed, successors):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 6, 8)
    columns = make_columns(lengths, " ".join(["timeout", *rng.choice(["terminal", "timeout"], 7)]))
    if successors != "given":
        shifted = np.roll(columns["observations"], -1, axis=0)
        columns["next_observations"] = shifted if successors == "shifted" else None
    dataset = make_dataset(**columns)
    is_continuing = dataset.usable & ~dataset.terminated
    np.testing.assert_array_equal(
        (dataset.next_observation - dataset.observation)[is_continuing, 0], 0
    )
    np.testing.assert_array_equal(dataset.usable, ~dataset.truncated | (successors == "given"))
    np.testing.assert_array_equal(np.c_[dataset.episode, dataset.timestep], columns["observations"])


def test_time_limit_truncates_episodes_without_a_flag():
    columns = make_columns((4, 4, 2, 4), "open open terminal open") | {"timeouts": None}
    assert make_dataset(**columns, time_limit=4).episode_lengths().tolist() == [4, 4, 2, 4]
    with pytest.raises(InputError, match="time_limit"):
        make_dataset(**columns)
    with pytest.raises(InputError, match="Row 3 does not end an episode"):
        make_dataset(**columns, time_limit=0)


def test_make_dataset_with_ambiguous_terminals_requires_at_time_limit():
    columns = make_columns([4] * 6, "terminal+timeout " * 6)
    with pytest.raises(InputError, match="at_time_limit"):
        make_dataset(**columns)
    assert make_dataset(**columns, at_time_limit="truncated").summary()["terminations"] == 0
    assert make_dataset(**columns, at_time_limit="terminated").summary()["terminations"] == 6


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"next_observations": None},
        {"actions": np.arange(9) % 2, "num_actions": 3},
        {"actions": np.ones(9), "discrete": False},
        {"behaviour_log_probabilities": -np.arange(9.0)},
    ],
)
def test_save_dataset_round_trips(tmp_path, changes):
    dataset = make_dataset(**make_columns() | changes)
    save_dataset(tmp_path / "dataset.hdf5", dataset)
    assert_trees_equal(load_dataset(tmp_path / "dataset.hdf5"), dataset)


def test_save_dataset_does_not_overwrite_by_default(tmp_path):
    (tmp_path / "dataset").write_text("earlier")
    with pytest.raises(InputError, match="already exists"):
        save_dataset(tmp_path / "dataset", make_dataset(**make_columns()))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_load_dataset_converts_dtypes_and_column_shapes(tmp_path):
    columns = make_columns() | {"actions": np.arange(9) % 2}
    stored_columns = {name: np.reshape(x, (9, -1)).astype(">f8") for name, x in columns.items()}
    assert_trees_equal(
        load_dataset(write_hdf5(tmp_path / "dataset", stored_columns)), make_dataset(**columns)
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.r_[np.zeros(8), np.nan]}, "'rewards' has NaN.*row 8"),
        ({"observations": np.full((9, 2), 1e300)}, "'observations' has NaN or infinite"),
        ({"actions": np.zeros(8)}, "8 rows"),
        ({"rewards": None}, "no 'rewards' column"),
        ({"rewards": np.zeros((9, 2))}, "2 values in each row"),
        ({"terminals": np.full(9, 0.5)}, "0 or 1"),
        ({"terminals": [b"maybe"] * 9}, "as numbers"),
        ({"next_observations": np.zeros((9, 3))}, "must match"),
        ({"observations": np.zeros((0, 2))}, "has 0 rows"),
    ],
)
def test_load_dataset_with_an_invalid_column_names_it_and_the_file(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"bad.hdf5: .*{message}"):
        load_dataset(write_hdf5(tmp_path / "bad.hdf5", make_columns() | changes))


def test_load_dataset_rejects_a_truncated_or_newer_file(tmp_path):
    path = write_hdf5(tmp_path / "dataset", make_columns())
    with h5py.File(path, "a") as file:
        file.attrs["dataset_format_version"] = 2
    with pytest.raises(InputError, match="newer"):
        load_dataset(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="Cannot read the HDF5 file"):
        load_dataset(path)


def test_split_keeps_episodes_intact():
    dataset = make_dataset(**make_columns(range(1, 11), "terminal timeout " * 5))
    first, rest = dataset.split(0.3)
    assert (first.num_episodes, rest.num_episodes) == (3, 7)
    assert sorted(first.episode_hashes() + rest.episode_hashes()) == sorted(
        dataset.episode_hashes()
    )
    np.testing.assert_array_equal(rest.timestep, rest.observation[:, 1])
