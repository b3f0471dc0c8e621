"""Reads d3rlpy's and D4RL's HDF5 layouts, and writes D4RL's."""

import h5py
import numpy as np

from offline_agents.datasets.dataset import Dataset
from offline_agents.datasets.readers import d3rlpy
from offline_agents.datasets.readers.columns import parse_columns
from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, check_memory
from offline_agents.datasets.readers.roles import infer_role
from offline_agents.errors import InputError, wrap_read_errors
from offline_agents.files import PathLike, atomic_write

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "dataset_format_version"
# A file with the first four keys is in D4RL's layout, and its other keys are ignored.
D4RL_KEYS = (
    *("observations", "actions", "rewards", "terminals"),
    *("timeouts", "next_observations", "infos/action_log_probs"),
)


def read(context: ReaderContext) -> DatasetArgs:
    if not context.path.is_file():
        raise InputError("The directory is neither a Minari nor an RLDS dataset. Pass a file.")
    try:
        file = h5py.File(context.path, "r")
    except OSError as error:
        raise InputError(
            f"Cannot read the HDF5 file ({str(error).rpartition('(')[2][:90]}. Other formats must "
            "end in .npz, .csv or .parquet."
        ) from None
    with wrap_read_errors("the HDF5 file"), file:
        if "num_episodes" in file and "actions" not in file:
            check_memory(context.path.stat().st_size)
            return d3rlpy.read(context, file)
        metadata, names = _read_metadata(file), list[str]()
        file.visit(names.append)
        stored = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        is_d4rl = stored.keys() >= set(D4RL_KEYS[:4]) and not context.columns
        selected = {
            name: array
            for name, array in stored.items()
            if (name in D4RL_KEYS if is_d4rl else infer_role(name) or name in str(context.columns))
        }
        if is_d4rl and context.reset_rows is None:
            context.reset_rows = False
        check_memory(sum(4 * (x.size or 0) for x in selected.values()))
        columns = {}
        for name, array in selected.items():
            with wrap_read_errors(f"the column {name!r}"):
                columns[name] = array[()]
    return parse_columns(context, columns) | metadata


def _read_metadata(file: h5py.File) -> DatasetArgs:
    """Returns the arguments of `make_dataset` that `save_dataset` stored, if it wrote `file`."""
    if VERSION_ATTRIBUTE not in file.attrs:
        return {}
    if (version := file.attrs[VERSION_ATTRIBUTE]) != FORMAT_VERSION:
        raise InputError(f"The format version {version} is newer than this release. Upgrade.")
    num_actions = int(file.attrs["num_actions"]) or None
    metadata = {"discrete": bool(num_actions), "num_actions": num_actions}
    metadata["start_states"] = file["start_states"][()] if "start_states" in file else None
    return metadata | {"relabelled": bool(file.attrs.get("relabelled"))}


def save_dataset(path: PathLike, dataset: Dataset, *, overwrite: bool = False) -> None:
    """Writes a dataset atomically as HDF5, for `load_dataset` and D4RL's readers.

    Args:
        path: The output file.
        dataset: The dataset to write.
        overwrite: Whether to replace an existing file.

    Raises:
        InputError: If `path` exists and `overwrite` is False.
    """
    # D4RL's readers assume that every next observation is valid, so write all or none.
    has_successors = np.asarray(dataset.usable).all()
    columns = {
        "observations": dataset.observation,
        "actions": dataset.action,
        "rewards": dataset.reward,
        "terminals": dataset.terminated,
        "timeouts": dataset.truncated,
        "next_observations": dataset.next_observation if has_successors else None,
        "infos/action_log_probs": dataset.behaviour_log_probability,
        "start_states": dataset.custom_start_states,
    }
    with atomic_write(path, overwrite=overwrite) as temporary, h5py.File(temporary, "w") as file:
        file.attrs[VERSION_ATTRIBUTE] = FORMAT_VERSION
        file.attrs["num_actions"] = dataset.num_actions or 0
        file.attrs["relabelled"] = dataset.relabelled
        for name, column in columns.items():
            if column is not None:
                file[name] = np.asarray(column)
