"""The pre- and post-processing that exporters omit from a graph, and checks of an import."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from offline_agents.compilation import is_traced
from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError, wrap_read_errors
from offline_agents.files import PathLike
from offline_agents.normalisation import ActionRange, Normaliser
from offline_agents.onnx_policy import OnnxPolicy
from offline_agents.policy import GreedyPolicy, MarkovPolicy, Memory, Policy
from offline_agents.precision import exact_products

TOLERANCE = 1e-4
PROBE_ROW_COUNT = 256


class AdaptedPolicy(MarkovPolicy):
    """Normalises and clips the observation, and rescales or clips the action to its bounds."""

    network: OnnxPolicy
    normaliser: Normaliser
    observation_clip: Array
    action_range: ActionRange | None
    rescale: bool = struct.field(pytree_node=False)

    def preprocess(self, observation: Array) -> Array:
        return self.normaliser(observation).clip(-self.observation_clip, self.observation_clip)

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        action, memory = self.network.act(key, memory, self.preprocess(observation))
        if (bounds := self.action_range) is None:
            return action, memory
        if self.rescale:
            return bounds.from_unit(action), memory
        return action.clip(bounds.low, bounds.high), memory


class DiscreteAdaptedPolicy(AdaptedPolicy):
    def scores(self, observation: Array) -> Array:
        return self.network.scores(self.preprocess(observation))  # type: ignore[attr-defined]


def _to_vector(name: str, values: Any, size: int) -> Array:
    vector = np.asarray(values, np.float32).ravel()
    if vector.size not in (1, size) or np.isnan(vector).any():
        raise InputError(f"{name} needs 1 or {size} values, none NaN; got {vector.size}.")
    return jnp.broadcast_to(vector, (size,))


def adapt_policy(
    network: OnnxPolicy,
    action_bounds: Any = None,
    rescale_actions: bool | None = None,
    observation_mean: Any = None,
    observation_std: Any = None,
    observation_clip: float = np.inf,
) -> AdaptedPolicy:
    """Wraps `network` with the options that `load_policy` documents."""
    size, bounds = network.graph.observation_size, None
    if (observation_mean is None) != (observation_std is None):
        raise InputError("Pass both observation_mean and observation_std, or neither.")
    if observation_mean is None:
        observation_mean, observation_std = 0, 1
    mean = _to_vector("observation_mean", observation_mean, size)
    std = _to_vector("observation_std", observation_std, size)
    if not (std > 0).all() or not observation_clip > 0:
        raise InputError("observation_std and observation_clip must be above 0.")
    if action_bounds is not None:
        action, _ = jax.eval_shape(network.act, jax.random.key(0), (), mean)
        if not action.ndim or len(action_bounds) != 2:
            raise InputError("action_bounds must be (low, high), and needs continuous actions.")
        bounds = ActionRange(*(_to_vector("action_bounds", x, action.size) for x in action_bounds))
        if not (bounds.low < bounds.high).all():
            raise InputError("Each lower bound in action_bounds must be below its upper bound.")
    elif rescale_actions:
        raise InputError("rescale_actions needs action_bounds. Pass both.")
    rescale = network.graph.is_squashed if rescale_actions is None else rescale_actions
    policy_class = DiscreteAdaptedPolicy if isinstance(network, GreedyPolicy) else AdaptedPolicy
    normaliser = Normaliser(mean, std)
    return policy_class(network, normaliser, jnp.float32(observation_clip), bounds, rescale)


@jax.jit
@exact_products
def _compute_actions(policy: Policy, observations: Array) -> Array:
    return jax.vmap(lambda x: policy.act(jax.random.key(0), (), x)[0])(observations)


def check_pairs(policy: Policy, pairs: PathLike | tuple[Any, Any]) -> None:
    """Raises InputError unless `policy` reproduces `pairs`: (observations, actions) or an npz."""
    if not isinstance(pairs, tuple | list):
        description = f"{pairs} as an npz of 'observations' and 'actions'"
        with wrap_read_errors(description), np.load(pairs) as file:
            pairs = file["observations"], file["actions"]
    observations, expected = (np.reshape(x, (len(x), -1)).astype(np.float32) for x in pairs)
    try:
        actual = np.reshape(_compute_actions(policy, observations), (len(observations), -1))
    except (TypeError, ValueError):
        actual = np.zeros(0)
    if actual.shape != expected.shape:
        raise InputError(
            f"The policy does not map {observations.shape} observations to {expected.shape} "
            "actions. Check the expected pairs."
        )
    if (is_wrong := ~np.isclose(actual, expected, TOLERANCE, TOLERANCE).all(axis=1)).any():
        index = is_wrong.argmax()
        raise InputError(
            f"The policy fails {is_wrong.sum()} of {len(actual)} pairs: for pair {index} it "
            f"returns {actual[index, :4]}, not {expected[index, :4]}. Pass its action bounds and "
            "observation statistics, or export it again."
        )


def check_action_scale(policy: Any, dataset: Dataset) -> None:
    """Raises InputError if an ONNX policy without action bounds mismatches the dataset's scale."""
    while hasattr(policy, "policy"):
        policy = policy.policy
    network = getattr(policy, "network", policy)
    has_bounds = getattr(policy, "action_range", None)
    if not isinstance(network, OnnxPolicy) or dataset.num_actions or has_bounds:
        return
    if is_traced(policy, dataset):
        return
    logged = np.asarray(dataset.action)
    indices = np.linspace(0, dataset.num_transitions - 1, PROBE_ROW_COUNT, dtype=int)
    with jax.ensure_compile_time_eval():
        actions = np.asarray(_compute_actions(policy, np.asarray(dataset.observation)[indices]))
    low, high = logged.min(axis=0), logged.max(axis=0)
    is_outside = (np.maximum(low - actions, actions - high) > 0.25 * (high - low)).any(axis=1)
    if is_outside.mean() > 0.05 or (network.graph.is_squashed and np.abs(logged).max() > 1.05):
        raise InputError(
            f"The policy's actions, {actions.min():.3g} to {actions.max():.3g}, are on a different "
            f"scale from the dataset's, {low.min():.3g} to {high.max():.3g}. Pass the task's "
            "action bounds, which an exported graph omits."
        )
