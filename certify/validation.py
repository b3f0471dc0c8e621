"""The checks on an estimator's inputs."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from certify.smoothing import compute_min_sigma, is_noise_rounded_away, remove_smoothing
from offline_agents import Dataset, InputError, Policy
from offline_agents.compilation import is_traced, jit_for_compile_time
from offline_agents.onnx_policy.adapter import check_action_scale
from offline_agents.policy import check_action_count, check_policy_shapes, is_markov

MIN_EPISODES = 20
MIN_PREFIX_RATIO = 0.1  # random sampling gives more shared prefixes than this per duplicate


def check_inputs(policy: Policy, dataset: Dataset) -> None:
    """Raises InputError unless an offline estimator accepts `policy` and `dataset`."""
    if not is_markov(policy):
        raise InputError(
            "The policy has memory, and offline bounds hold only for Markov policies. "
            "Certify one that acts on the current observation alone."
        )
    size = dataset.observation_size
    check_policy_shapes(policy, size, dataset.action.shape[1:], dataset.num_actions, "the dataset")
    check_action_count(remove_smoothing(policy), size, dataset.num_actions, "the dataset", True)
    check_action_scale(policy, dataset)
    if dataset.num_episodes < MIN_EPISODES:
        raise InputError(
            f"The dataset has {dataset.num_episodes} episode(s), too few for an interval. "
            f"Collect at least {MIN_EPISODES}; a few hundred give a useful bound."
        )


@jit_for_compile_time
def _evaluate_conditions(policy: Policy, dataset: Dataset, options: Any, duplicates: Any) -> Any:
    """Maps each error message to whether its condition holds, and to the values that it names."""
    discount, confidence, sigma = options.discount, options.confidence, compute_min_sigma(policy)
    correction, horizon = getattr(options, "correction", 0), getattr(options, "horizon", None)
    lowest, highest = dataset.reward.min(), dataset.reward.max()
    low, high = (lowest, highest) if options.reward_range is None else options.reward_range
    is_in_range = jnp.isfinite(high - low) & (low <= lowest) & (highest <= high)
    is_rounded = is_noise_rounded_away(policy, dataset)
    conditions = {
        "discount must be at least 0 and below 1, or 1 with a horizon; got {:g}.": (
            (discount >= 0) & (discount <= 1 if horizon else discount < 1), discount
        ),
        "confidence must be between 0 and 1; got {:g}.": (abs(confidence - 0.5) < 0.5, confidence),
        "correction must be at least 0; got {:g}.": (correction >= 0, correction),
        "sigma must be finite and at least 0; got {:g}.": ((sigma >= 0) & (sigma < jnp.inf), sigma),
        "Observation dimension {} is so large that float32 would round its noise away. Raise "
        "sigma, or centre that dimension.": (~is_rounded.any(), is_rounded.argmax()),
        "The dataset's rewards span {:.7g} to {:.7g}, outside reward_range ({:g}, {:g}). Use a "
        "finite range that includes every reward.": (
            is_in_range, lowest, highest, low, high
        ),
        "can_terminate is False, but the dataset has {:,} terminations. Set it to True.": (
            options.can_terminate | ~dataset.terminated.any(), dataset.terminated.sum()
        ),
        "{:,} of the dataset's episodes are exact copies of others, which would make the bound "
        "overconfident. Remove the duplicates.": (duplicates == 0, duplicates),
    }  # fmt: skip
    return collections.OrderedDict(conditions)  # jit would sort a plain dict


def check_values(policy: Policy, dataset: Dataset, options: Any, allow_duplicates: bool) -> Any:
    """Raises InputError for an invalid concrete value. Returns whether traced ones are valid."""
    duplicates = 0 if allow_duplicates else count_duplicate_episodes(dataset)
    conditions = _evaluate_conditions(policy, dataset, options.replace(functions=None), duplicates)
    is_valid: Any = np.True_
    for message, (is_met, *values) in conditions.items():
        if is_traced(is_met):
            is_valid = is_met & is_valid
        elif not is_met:
            raise InputError(message.format(*jax.device_get(values)))
    return is_valid


def _hash_rows(values: Array) -> Array:
    """Returns [rows, 2] 32-bit hashes, so that collisions are rare among millions of rows."""
    bits = jax.lax.bitcast_convert_type(jnp.float32(values), jnp.uint32)[..., None]
    generator = np.random.default_rng(0)
    multipliers = generator.integers(2**32, size=(2, values.shape[1], 2), dtype=np.uint32) | 1
    mixed = ((bits ^ (bits >> 15)) * multipliers[0]).sum(axis=1)
    return (mixed ^ (mixed >> 16)) * multipliers[1, 0]


def _flag_repeats(hashes: Array) -> Array:
    """Returns, for each row, whether an earlier row is equal to it."""
    order = jnp.lexsort(hashes.T)
    is_equal = (jnp.diff(hashes[order], axis=0) == 0).all(axis=1)
    return jnp.zeros(len(order), bool).at[order[1:]].set(is_equal)


@jit_for_compile_time
def count_duplicate_episodes(dataset: Dataset) -> Array:
    """Counts repeated episodes, or returns 0 if random sampling explains them.

    Random sampling repeats whole episodes only if other episodes share a prefix and then diverge.
    """
    rows = jnp.c_[dataset.observation, dataset.action, dataset.reward, dataset.timestep]
    hashes = _hash_rows(rows)
    is_repeat = _flag_repeats(dataset.sum_by_episode(hashes))

    def is_suspect(prefixes: Array, length: int) -> Array:
        is_long = dataset.lengths > length
        repeats = jnp.sum(is_repeat & is_long)
        originals = jnp.minimum(repeats, jnp.sum(~is_repeat & is_long))
        return jnp.sum(_flag_repeats(prefixes) & is_long) - repeats < MIN_PREFIX_RATIO * originals

    start = dataset.episode_start
    second = dataset.episode_start + (dataset.lengths > 1)
    is_start_suspect = is_suspect(_hash_rows(dataset.observation[start]), 1)
    return (is_start_suspect | is_suspect(hashes[start] + hashes[second], 2)) * is_repeat.sum()
