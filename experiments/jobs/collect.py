"""Implements the command `experiments.collect`."""

import jax
from ml_collections import ConfigDict

from experiments.certification.collection import collect_dataset
from experiments.runtime import inputs, outputs
from offline_agents import Dataset, save_dataset


def run(config: ConfigDict) -> Dataset:
    path = outputs.choose_path(config, "log", ".hdf5")
    outputs.check_writable(path.parent, [path.name], config.overwrite)
    policy = inputs.read_policy(config, config.policy) if config.policy else None
    dataset = collect_dataset(jax.random.key(config.seed), config, policy, config.transitions)
    save_dataset(path, dataset, overwrite=config.overwrite)
    size = f"{dataset.num_transitions:,} transitions in {dataset.num_episodes:,} episodes"
    print(f"Wrote {path}: {size}, with a mean return of {dataset.episode_returns().mean():.4g}.")
    return dataset
