"""Runs a certified agent, with its smoothing noise."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from certify.registry import ESTIMATORS
from certify.result_file import POLICY_DIRECTORY, locate_result, read_result
from certify.smoothing import Smoothed, build_agent
from offline_agents import InputError, Policy, load_policy
from offline_agents.checkpoints.migrations import list_format_1_leaves
from offline_agents.checkpoints.storage import SETTINGS_FILE, load_settings
from offline_agents.files import PathLike
from offline_agents.loading import list_policy_files
from offline_agents.onnx_policy import OnnxPolicy
from offline_agents.policy import Memory, is_markov
from offline_agents.precision import exact_products


def hash_leaves(model: Any, suffix: bytes = b"") -> str:
    digest = hashlib.blake2b(digest_size=8)
    for leaf in jax.tree.leaves(model):
        digest.update(np.asarray(leaf, np.float32).tobytes())
    digest.update(suffix)
    return digest.hexdigest()


def hash_denoiser(model: Any) -> str:
    sizes = {name: value for name, value in vars(model).items() if isinstance(value, int)}
    return hash_leaves(model, json.dumps(sizes, sort_keys=True).encode())


def hash_policy(policy: Policy, path: PathLike) -> str:
    """Hashes the stored files, so that no change to the policy's class can alter it."""
    network = getattr(policy, "network", policy)
    # An ONNX file may keep its weights in other files.
    weights = network.weights if isinstance(network, OnnxPolicy) else ()
    return hash_leaves(weights, b"".join(file.read_bytes() for file in list_policy_files(path)))


def _hash_format_1_policy(policy: Policy, path: PathLike) -> str:
    """Results of format 1 hash the policy's leaves, and its ONNX file or settings.json."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return hash_leaves(policy, path.read_bytes() if path.exists() else b"")
    leaves = list_format_1_leaves(policy, load_settings(path))
    return hash_leaves(leaves, (path / SETTINGS_FILE).read_bytes())


@jax.jit
@exact_products
def _act(seed: Any, policy: Policy, memory: Memory, observation: Any) -> tuple[jax.Array, Memory]:
    return policy.act(jax.random.wrap_key_data(seed, impl="threefry2x32"), memory, observation)


class DeployedAgent:
    """Maps an observation to an action. An agent with memory needs `reset()` for each episode."""

    def __init__(self, agent: Smoothed, action_bounds: Any):
        self._agent, self._bounds = jax.device_put(agent), action_bounds
        self._memory: Memory = () if is_markov(agent) else None

    def reset(self) -> None:
        self._memory = self._agent.initial_memory()

    def __call__(self, observation: ArrayLike) -> Any:
        flat = np.asarray(observation, np.float32).ravel()
        size = np.size(self._agent.sigma)
        if size not in (1, len(flat)):
            raise InputError(f"act takes one observation of {size} values.")
        if self._memory is None:
            raise InputError("This agent has memory. Call its reset() before each episode.")
        seed = np.frombuffer(os.urandom(8), np.uint32)
        output, self._memory = _act(seed, self._agent, self._memory, flat)
        action = np.array(output)
        if self._bounds:  # as in the simulation that certified it
            return action.clip(*np.asarray(self._bounds, np.float32))
        return action if action.ndim else int(action)


def deploy(
    source: PathLike | Smoothed,
    *,
    radius: float | None = None,
    policy: PathLike | None = None,
    denoiser: Any = None,
) -> DeployedAgent:
    """Returns a certified agent as a function, `act(observation) -> action`.

    Every call seeds its noise from the operating system, because an attacker who could predict the
    noise would invalidate the certificate.

    Args:
        source: The directory that `experiments.certify` wrote, or a smoothed policy.
        radius: Selects the σ that was certified for this radius, if several were tried. The default
            is the largest certified radius.
        policy: The policy's path, if it has moved since the certification.
        denoiser: The loaded denoiser, if one was certified with the policy.

    Returns:
        The agent, which takes one [observation size] array. If it has memory, call its `reset()`
        before each episode.

    Raises:
        InputError: If `source` is not a certification of a smoothed agent at `radius`, or the
            policy or the denoiser differs from the certified one.
    """
    if not isinstance(source, Smoothed):
        return _load_certified_agent(locate_result(source), radius, policy, denoiser)
    if denoiser is not None:
        raise InputError("Put the denoiser inside: Smoothed(Denoised(policy, model), sigma).")
    return DeployedAgent(source, None)


def _load_certified_agent(
    path: Path, radius: float | None, policy_path: PathLike | None, denoiser: Any
) -> DeployedAgent:
    result = read_result(path)
    if (name := result["method"]) in ESTIMATORS and ESTIMATORS[name].averages_scores:
        raise InputError(
            f"{name} certifies averaged scores, not a noisy agent. Use another method."
        )
    rows = [row for row in result["certificates"] if row["lower"] is not None]
    if not (rows := [row for row in rows if row["radius"] >= (radius or 0)]):
        raise InputError(f"{path} certifies nothing at radius {radius or 0:g} or above.")
    row = (max if radius is None else min)(rows, key=lambda row: row["radius"])
    policy_path = policy_path or result["policy"] or path.parent / POLICY_DIRECTORY
    policy = load_policy(policy_path, **result["policy_options"])
    compute_hash = _hash_format_1_policy if result["format_version"] == 1 else hash_policy
    if result["policy_hash"] not in (None, actual := compute_hash(policy, policy_path)):
        raise InputError(
            f"{policy_path} is not the policy that was certified: its hash is {actual}, but {path} "
            f"has {result['policy_hash']}. Certify it again."
        )
    if result["denoiser_hash"] != (denoiser and hash_denoiser(denoiser)):
        expected = result["denoiser"] and f"load_denoiser({result['denoiser']!r})"
        raise InputError(f"denoiser differs from the certified one. Pass denoiser={expected}.")
    agent = build_agent(policy, denoiser, np.asarray(row["noise_std"], np.float32))
    return DeployedAgent(agent, result["action_bounds"])
