"""Converts checkpoints of earlier releases to the current format."""

from typing import Any

import jax
import numpy as np

# Maps (parent key, key) in a format 1 state to the current key. Adversarial nests under "agent".
RENAMED_KEYS: dict[tuple[str, str], str] = {
    **{(parent, "units"): "normaliser" for parent in ("state", "agent")},
    **{(parent, "acting"): "ema_params" for parent in ("state", "agent")},
    ("units", "reward"): "reward_scale",
    ("model", "coding"): "encoder",
    ("model", "blank"): "initial_history",
    ("model", "start"): "start_distribution",
    ("coding", "state"): "states",
    ("coding", "action"): "actions",
    ("linear", "root"): "cholesky",
}


def migrate_state(contents: dict[str, Any]) -> dict[str, Any]:
    """Converts the contents of a state.msgpack of any released format to the current one."""
    return contents if "format_version" in contents else _rename_keys(contents, "")


def _rename_keys(node: Any, parent_key: str) -> Any:
    if not isinstance(node, dict):
        return node
    if "target_params" in node:
        return _migrate_discrete_bcq(**node)
    return {RENAMED_KEYS.get((parent_key, k), k): _rename_keys(x, k) for k, x in node.items()}


def _migrate_discrete_bcq(
    params: Any, target_params: Any, optimiser_state: Any, normaliser: Any
) -> dict[str, Any]:
    """In format 1, DiscreteBCQ had a state of its own, with one optimiser for both networks."""
    count, mu, nu = (optimiser_state["0"][name] for name in ("count", "mu", "nu"))
    networks = {
        name: {
            "params": params[name],
            "moments": {"count": count, "mu": mu[name], "nu": nu[name]},
            "target": target,
        }
        for name, target in (("q", target_params), ("behaviour", None))
    }
    normaliser = {"observation": normaliser, "action": None, "reward_scale": np.float32(1)}
    return {"normaliser": normaliser, "networks": networks, "ema_params": params, "step": count}


def list_format_1_leaves(policy: Any, settings: dict[str, Any]) -> list[Any]:
    """Returns the leaves that a checkpoint's policy had when `settings` were written."""
    if settings["agent"] == "discrete_bcq":
        parts = policy.params, policy.normaliser.observation, policy.agent.threshold
        return jax.tree.leaves(parts)
    leaves = {path[0].name: leaf for path, leaf in jax.tree.leaves_with_path(policy.agent)}
    hyperparameters = [leaves[name] for name in settings["hyperparameters"] if name in leaves]
    return jax.tree.leaves([hyperparameters, policy.normaliser, policy.params])
