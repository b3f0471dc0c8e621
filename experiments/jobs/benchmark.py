"""Implements the command `experiments.benchmark`."""

from ml_collections import ConfigDict

from experiments.benchmarks import comparisons, features, loading, loops, stages
from experiments.runtime import console
from offline_agents import InputError

BENCHMARKS = {
    "updates": loops.time_updates,
    "stages": stages.run,
    "rollouts": loops.time_rollouts,
    "denoising": loops.time_denoising,
    "features": features.run,
    "loading": loading.run,
    "estimators": comparisons.time_estimators,
    "online": comparisons.time_online_methods,
    "start": comparisons.time_startup,
}


def run(config: ConfigDict) -> None:
    if config.features and not set(config.features.split(",")) <= features.FEATURES.keys():
        raise InputError(f"features must be a subset of {','.join(features.FEATURES)}.")
    console.print_status(f"Device: {console.describe_device()}. Repeats: {config.repeats}.")
    for name in BENCHMARKS if config.work == "all" else [config.work]:
        BENCHMARKS[name](config)
