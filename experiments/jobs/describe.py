"""Implements the command `experiments.describe`."""

from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from certify import Smoothed, observation_std
from certify.approximation import support
from certify.approximation.support import MAX_UNSUPPORTED_FRACTION
from certify.validation import MIN_EPISODES, check_inputs
from experiments.configs.describe import MAX_TRANSITIONS
from experiments.reporting.text import format_columns, format_number
from experiments.runtime import inputs
from offline_agents import Dataset, Policy


def run(config: ConfigDict) -> dict[str, Any]:
    policy = inputs.read_policy(config, config.policy) if config.policy else None
    dataset, notes = inputs.read_dataset_with_notes(config)
    result: dict[str, Any] = dataset.summary() | {"notes": notes, "coverage": None}
    for name, value in dataset.summary().items():
        print(f"{name.replace('_', ' '):<20}{value:>14,.10g}")
    kind = f"{dataset.num_actions} discrete" if dataset.num_actions else "continuous"
    preposition = "with" if dataset.behaviour_log_probability is not None else "without"
    print(f"Actions: {kind}, {preposition} behaviour probabilities.", *notes, sep="\n")
    print(f"\n{format_columns(_tabulate_ranges(dataset))}")
    if dataset.num_episodes < MIN_EPISODES:
        print(f"\nA certificate, or a measure of coverage, needs {MIN_EPISODES} episodes.")
    elif policy is not None:
        result["coverage"] = _measure_coverage(config, policy, dataset)
    return result


def _measure_coverage(config: ConfigDict, policy: Policy, dataset: Dataset) -> dict[str, float]:
    unit = observation_std(dataset) if config.sigma_unit == "std" else 1.0
    smoothed = Smoothed(policy, config.sigma, unit)
    dataset = dataset.subsample(MAX_TRANSITIONS)
    check_inputs(smoothed, dataset)
    key = jax.random.key(0)
    fractions = support.compute_unsupported_fractions(key, smoothed, dataset, config.discount)
    unsupported, unfamiliar = fractions.tolist()
    print(
        f"\nAt sigma {config.sigma:g} the dataset lacks {unsupported:.2%} of the policy's "
        f"actions, and {unfamiliar:.2%} are far rarer than the logged one."
    )
    if max(unsupported, unfamiliar) > MAX_UNSUPPORTED_FRACTION:
        print(
            f"Nothing can be certified with neural functions: each fraction may be at most "
            f"{MAX_UNSUPPORTED_FRACTION:.0%}. The model-based certificate has its own check."
        )
    else:
        exit_probability = unsupported / (1 - config.discount * (1 - unsupported))
        print(
            f"Both are within the neural functions' limit of {MAX_UNSUPPORTED_FRACTION:.0%}.\n"
            "A certificate also needs the discounted probability of reaching an unsupported action "
            f"to be under {support.MAX_EXIT_PROBABILITY:.0%}.\nIf such actions were spread "
            f"uniformly and episodes never ended, it would be {exit_probability:.0%}."
        )
    return {"unsupported_share": unsupported, "unfamiliar_share": unfamiliar}


def _tabulate_ranges(dataset: Dataset) -> dict[str, list[str]]:
    series = {"episode length": dataset.episode_lengths()}
    series |= {"episode return": dataset.episode_returns(), "reward": np.asarray(dataset.reward)}
    for name, values in (("observation", dataset.observation), ("action", dataset.action)):
        by_dimension = np.asarray(values).reshape(dataset.num_transitions, -1).T
        series |= {f"{name} {index}": column for index, column in enumerate(by_dimension)}
    table = {"": ["lowest", "mean", "std", "highest"]}
    for name, x in series.items():
        statistics = x.min(), x.mean(dtype=float), x.std(dtype=float), x.max()
        table[name] = [format_number(float(value)) for value in statistics]
    return table
