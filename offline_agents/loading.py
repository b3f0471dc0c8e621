"""Loads datasets, policies and critics by path or by name, and datasets from memory."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offline_agents.attacks.perturbations import QFunction
from offline_agents.behaviour import catalogue, stages
from offline_agents.checkpoints.storage import SETTINGS_FILE, STATE_FILE, load_checkpoint
from offline_agents.datasets.construction import make_dataset
from offline_agents.datasets.dataset import Dataset
from offline_agents.datasets.readers import episodes, hdf5, minari, rlds, tables
from offline_agents.datasets.readers.columns import parse_columns
from offline_agents.datasets.readers.context import DatasetArgs, ReaderContext, get_leaves
from offline_agents.errors import InputError, suggest_name
from offline_agents.files import PathLike
from offline_agents.onnx_policy import OnnxPolicy, load_onnx_policy
from offline_agents.onnx_policy.adapter import adapt_policy, check_pairs
from offline_agents.policy import Policy
from offline_agents.registry import READERS
from offline_agents.training import HasCritic


def is_named_dataset(path: PathLike) -> bool:
    """Returns whether `path` names a built-in dataset. An existing file takes precedence."""
    return str(path) in catalogue.DATASET_NAMES and not Path(path).is_file()


def locate_dataset(name: PathLike) -> Path:
    """Resolves a path, a built-in name, a TFDS name or a Minari id to an existing path."""
    text = str(name)
    if is_named_dataset(name):
        return catalogue.get_cached_dataset(text)
    if text.startswith("tfds:"):
        if (path := rlds.get_dataset_path(text.removeprefix("tfds:"))).exists():
            return path
        raise InputError(
            f"There is no dataset at {path}. Run `tfds build {text[5:]}`, or set TFDS_DATA_DIR."
        )
    for path in (Path(name).expanduser(), minari.get_dataset_path(text.removeprefix("minari:"))):
        if path.exists():
            return path
    hint = suggest_name(text, catalogue.DATASET_NAMES)
    remedy = f"{hint} That dataset is our own, not D4RL's." if hint else " Check the path."
    if text.rpartition("-v")[2].isdecimal() and "/" in text:
        remedy = f" If it is a Minari id, run `minari download {text.removeprefix('minari:')}`."
    raise InputError(f"There is no dataset file at {name}.{remedy}")


def read_dataset(source: Any, **options: Any) -> tuple[Dataset, list[str]]:
    """Like `load_dataset`, but also returns notes on what was inferred or dropped."""
    options = {name: value for name, value in options.items() if value is not None}
    reader_names = {field.name for field in dataclasses.fields(ReaderContext)} & options.keys()
    is_path = isinstance(source, str | os.PathLike)
    path = locate_dataset(source) if is_path else Path()
    context = ReaderContext(path, **{name: options.pop(name) for name in reader_names})
    if not is_path:
        return make_dataset(**_read_from_memory(context, source) | options), context.notes
    reader = next((reader for reader in READERS.values() if reader.recognises(context.path)), hdf5)
    try:
        return make_dataset(**reader.read(context) | options), context.notes
    except InputError as error:
        raise InputError(f"{context.path}: {error}") from None


def load_dataset(source: Any, **options: Any) -> Dataset:
    """Reads and validates a dataset. docs/data.md describes the formats.

    Args:
        source: The path of an HDF5, npz, CSV or Parquet file or of a Minari or RLDS directory; a
            built-in name such as "hopper-medium"; a Minari id; "tfds:NAME/CONFIG:VERSION"; a data
            frame; a dict of arrays; or a list with one such dict for each episode.
        **options: The keywords below. None selects the default. Any other keyword of `make_dataset`
            overrides the value that was read.

    Keyword Args:
        columns: Maps roles to column names, as in `{"rewards": "gain"}`. None ignores a role.
        observation_keys: The parts of a nested observation to use, in order. By default all, sorted
            by name.
        timeout_reasons: The values of the end-reason column that denote truncation.
        action_bounds: `(low, high)`, to which a Stable-Baselines3 buffer's actions are rescaled.
        split: The RLDS split. By default the only one, or "train".
        last_step: "step" if the last step of an RLDS episode is a real transition, or
            "final_observation" if it holds only an observation.
        reset_rows: Whether to drop the row after each episode end, in which a Gymnasium vector
            environment only resets.
        time_limit: The episode length at which episodes were truncated, or 0 for no limit.
        at_time_limit: "terminated" or "truncated", for terminal flags at the time limit.
        endings: "terminated" or "truncated", for every episode end that the file leaves ambiguous.
        discrete: Whether actions are discrete. By default this is inferred from their values.
        num_actions: The number of discrete actions. By default the largest action plus 1.
        start_states: [count, observation size] states to evaluate from, in place of the logged
            ones.

    Returns:
        The dataset.

    Raises:
        InputError: If the source is missing, unreadable, ambiguous, invalid or too large for
            memory.
    """
    return read_dataset(source, **options)[0]


def _read_from_memory(context: ReaderContext, source: Any) -> DatasetArgs:
    """Parses a data frame, a dict of arrays, or a list with such a dict for each episode."""
    if hasattr(source, "columns"):
        return tables.read_frame(context, source)
    if isinstance(source, Mapping):
        return parse_columns(context, get_leaves(source))
    if not isinstance(source, list | tuple) or not all(isinstance(x, Mapping) for x in source):
        raise InputError(
            f"Cannot read a dataset from this {type(source).__name__}. Pass a path, a data frame, "
            "a dict of arrays or a list of such dicts."
        )
    parsed = (episodes.parse_episode(context, *item) for item in enumerate(source))
    return episodes.join_episodes(context, parsed)


def load_policy(path: PathLike, *, check: Any = None, **options: Any) -> Policy:
    """Loads an ONNX policy, a trained agent or a behaviour policy.

    Args:
        path: An ONNX file, a checkpoint directory that `train` wrote, a behaviour policy's msgpack
            file, or a built-in name such as "hopper-expert".
        check: Expected outputs, which the policy must reproduce to 1e-4: a pair of [N, ...] arrays
            `(observations, actions)`, or the path of an npz file with those keys.
        **options: The keywords below, for processing that an ONNX graph omits. None selects the
            default.

    Keyword Args:
        action_bounds: `(low, high)`, each a scalar or [action size]. Other policy formats ignore
            it.
        rescale_actions: True rescales actions from [-1, 1] to the bounds, and False clips them. By
            default they are rescaled if the graph ends in tanh.
        observation_mean: A scalar or [observation size], subtracted from each observation.
        observation_std: A scalar or [observation size], by which the result is divided.
        observation_clip: The limit on the absolute value of a standardised observation.

    Returns:
        The policy.

    Raises:
        InputError: If the policy is missing or unreadable, an option is invalid, or `check` fails.
    """
    policy = _read_policy(path)
    if options := {name: value for name, value in options.items() if value is not None}:
        if isinstance(policy, OnnxPolicy):
            policy = adapt_policy(policy, **options)
        elif invalid := options.keys() - {"action_bounds"}:  # these may be for a dataset
            raise InputError(f"{min(invalid)} applies only to ONNX files, not to {path}. Omit it.")
    if check is not None:
        check_pairs(policy, check)
    return policy


def list_policy_files(path: PathLike) -> list[Path]:
    """Returns a checkpoint's settings and state files, or any other policy's single file."""
    path = Path(path).expanduser()
    if path.is_dir():
        return [path / SETTINGS_FILE, path / STATE_FILE]
    if not path.is_file() and str(path) not in catalogue.POLICY_PATHS:
        raise InputError(
            f"There is no policy at {path}. Pass an ONNX file, a checkpoint directory or a "
            f"behaviour policy's name.{suggest_name(str(path), catalogue.POLICY_PATHS)}"
        )
    return [path if path.is_file() else catalogue.POLICY_PATHS[str(path)]]


def _read_policy(path: PathLike) -> Policy:
    file, *other_files = list_policy_files(path)
    if other_files:
        checkpoint = load_checkpoint(file.parent)
        return checkpoint.agent.policy(checkpoint.state)
    return stages.load_stage(file) if file.suffix == stages.SUFFIX else load_onnx_policy(file)


def load_critic(path: PathLike) -> QFunction | None:
    """Loads the critic that was trained with a policy.

    Args:
        path: A policy's path or name, as for `load_policy`.

    Returns:
        A pytree `q(observation, action) -> scalar` in the environment's units, or None if `path` is
        not a checkpoint directory or its agent has no critic.

    Raises:
        InputError: If `path` is a directory that holds no readable checkpoint of an agent.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        return None
    run = load_checkpoint(path)
    return run.agent.q_function(run.state) if isinstance(run.agent, HasCritic) else None
