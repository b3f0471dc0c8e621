"""Loads the datasets, policies and denoisers that a config names."""

import ast
import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from denoiser import Denoiser, load_denoiser
from experiments.configs.certify import check_config, is_online_only, list_methods, to_list
from experiments.runtime import console
from offline_agents import Dataset, InputError, Policy, load_policy, loading, unseen_episodes
from offline_agents.errors import wrap_read_errors


def _get_action_bounds(config: ConfigDict) -> tuple[Any, Any] | None:
    if (config.action_low is None) != (config.action_high is None):
        raise InputError("Only one of action_low and action_high is set. Set both, or neither.")
    return config.action_low and (config.action_low, config.action_high)


def get_policy_options(config: ConfigDict) -> dict[str, Any]:
    names = "rescale_actions", "observation_mean", "observation_std", "observation_clip"
    return {name: config[name] for name in names} | {"action_bounds": _get_action_bounds(config)}


def read_policy(config: ConfigDict, name: str) -> Policy:
    return load_policy(name, check=config.check_pairs, **get_policy_options(config))


def read_dataset_with_notes(config: ConfigDict) -> tuple[Dataset, list[str]]:
    names = "time_limit", "at_time_limit", "endings", "discrete", "split", "last_step", "reset_rows"
    options = {name: config[name] for name in names} | {"action_bounds": _get_action_bounds(config)}
    for name in ("observation_keys", "timeout_reasons"):
        options[name] = config[name] and [part.strip() for part in config[name].split(",")]
    try:
        options["columns"] = config.columns and dict(ast.literal_eval(config.columns))
    except (ValueError, SyntaxError, TypeError):
        raise InputError("""columns must be a dict, such as "{'rewards': 'gain'}".""") from None
    if config.start_states:
        with wrap_read_errors(f"{config.start_states} as a .npy array"):
            options["start_states"] = np.asarray(np.load(Path(config.start_states).expanduser()))
    dataset, notes = loading.read_dataset(config.dataset, **options)
    if loading.is_named_dataset(config.dataset):
        notes.append(f"{config.dataset} is a built-in dataset, not D4RL's. Their scores differ.")
    return dataset, notes


def read_dataset(config: ConfigDict) -> Dataset:
    dataset, notes = read_dataset_with_notes(config)
    console.print_status(*notes)
    return dataset


def resolve_denoiser(config: ConfigDict) -> tuple[ConfigDict, Denoiser | None]:
    """Loads the denoiser. One with memory switches the method to `policy_smoothing`."""
    denoiser = load_denoiser(config.denoiser) if config.denoiser else None
    if denoiser is None or denoiser.initial_belief() == () or is_online_only(config):
        return config, denoiser
    if config.dataset or list_methods(config) != ["nested"]:
        raise InputError(
            f"The denoiser {config.denoiser} has memory, so a dataset cannot certify it. Add "
            "--config.env=NAME and --config.method=policy_smoothing, or train one with "
            "--config=memoryless --config.train_share=0.3."
        )
    console.print_status("The denoiser has memory, so policy_smoothing certifies it from rollouts.")
    config = copy.deepcopy(config)
    config.method = "policy_smoothing"
    check_config(config)
    return config, denoiser


def select_held_out(dataset: Dataset, config: ConfigDict, policy: str) -> Dataset:
    """Removes the episodes on which `policy` or the config's denoiser was trained."""
    for name in filter(None, (policy, config.denoiser)):
        held_out = unseen_episodes(dataset, name)
        if excluded_count := dataset.num_episodes - held_out.num_episodes:
            console.print_status(
                f"Excluding the {excluded_count:,} episodes that {name} was trained on."
            )
        dataset = held_out
    return dataset


def parse_paths(paths: str | Sequence[str] | None) -> list[str]:
    """Returns a list of paths. A string is split at commas, unless it is an existing path."""
    if isinstance(paths, str | os.PathLike) and not Path(paths).expanduser().exists():
        return [part.strip() for part in str(paths).split(",")]
    return [str(name) for name in to_list(paths)] if paths else []


def resolve_path(name: str) -> str:
    """Returns an absolute path. A name that is not a path, such as a shipped policy's, is kept."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name
