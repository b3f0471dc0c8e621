"""Selects, saves and loads the policies at several stages of one online training run."""

import bisect
import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import serialization
from jax import Array

from offline_agents.behaviour.policy import BehaviourPolicy
from offline_agents.environments.rollouts import rollout
from offline_agents.environments.vector import Environments
from offline_agents.errors import InputError
from offline_agents.files import atomic_write
from offline_agents.normalisation import ActionRange, Normaliser

FORMAT_VERSION = 1
SUFFIX, SUMMARY_FILE = ".msgpack", "stages.json"
# Each stage's return, as a fraction of the way from the first iteration's to the last's.
RETURN_FRACTIONS = {"stage0": 0, "stage1": 0.1, "stage2": 0.2, "stage3": 0.3}
RETURN_FRACTIONS |= {"medium": 0.4, "stage5": 0.7}
STAGES = (*RETURN_FRACTIONS, "expert")


def choose_stages(
    key: Array, policies: Sequence[BehaviourPolicy], environments: Environments
) -> dict[str, int]:
    """Bisects for the index at which the return reaches each of `RETURN_FRACTIONS`.

    The expert is the last policy.
    """

    @functools.cache
    def estimate_return(index: int) -> float:
        return rollout(key, policies[index], environments, episodes=16).episode_returns().mean()

    last, index, indices = len(policies) - 1, 0, {}
    for name, fraction in RETURN_FRACTIONS.items():
        initial_return = estimate_return(0)
        target = initial_return + fraction * (estimate_return(last) - initial_return)
        if fraction:
            index = bisect.bisect_left(range(last), target, lo=index, key=estimate_return)
        indices[name] = index
    return indices | {"expert": last}


def save_stage(path: Path, policy: BehaviourPolicy, overwrite: bool) -> None:
    contents = {"format_version": FORMAT_VERSION, "policy": policy}
    with atomic_write(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_bytes(serialization.to_bytes(contents))


def load_stage(path: Path) -> BehaviourPolicy:
    try:
        contents = serialization.msgpack_restore(path.read_bytes())
        version = contents["format_version"]
        saved = jax.tree.map(jnp.asarray, contents["policy"])
        bounds = saved["action_range"] and ActionRange(**saved["action_range"])
        policy = BehaviourPolicy(saved["params"], Normaliser(**saved["normaliser"]), bounds)
    except (ValueError, LookupError, TypeError):
        raise InputError(
            f"{path} is not a behaviour policy. For a trained agent, pass the checkpoint directory."
        ) from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path} was written by a later release. Upgrade to open it.")
    return policy
