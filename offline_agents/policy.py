"""The Policy protocol, an adapter for plain functions, and compatibility checks."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.chunks import map_rows
from offline_agents.errors import InputError

Memory = Any


class Policy(Protocol):
    """A pytree that maps one observation, in the environment's units, to an action."""

    def initial_memory(self) -> Memory:
        """Returns the memory at the start of an episode: a pytree, or () for a Markov policy.

        The method receives no observation, so that none can bypass smoothing.
        """

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        """Selects an action.

        Args:
            key: A PRNG key.
            memory: The result of `initial_memory`, or the memory from the previous step.
            observation: An array of shape [observation size].

        Returns:
            The action, an integer scalar or an [action size] float vector, and the next memory.
        """


@runtime_checkable
class GreedyPolicy(Policy, Protocol):
    def scores(self, observation: Array) -> Array:
        """Returns a differentiable score for each discrete action. `act` takes the argmax."""


@runtime_checkable
class SampledScoresPolicy(Policy, Protocol):
    def sample_scores(self, key: Array, memory: Memory, observation: Array) -> Array | None:
        """Returns the scores that `act` maximises with `key`, if there are any."""


@runtime_checkable
class RecoveringPolicy(Policy, Protocol):
    def recover(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Any]:
        """Returns the state estimate on which `act` acts with `key`, and the updated belief."""


class MarkovPolicy(struct.PyTreeNode):
    """The base class of policies without memory."""

    def initial_memory(self) -> Memory:
        return ()


class FunctionPolicy(MarkovPolicy):
    """A policy that calls a user's function. Build it with `as_policy`."""

    params: Any
    function: Callable[..., Array] = struct.field(pytree_node=False)
    stochastic: bool = struct.field(pytree_node=False)

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        params = () if self.params is None else (self.params,)
        keys = (key,) if self.stochastic else ()
        action = jnp.asarray(self.function(*params, *keys, observation))
        if jnp.issubdtype(action.dtype, jnp.floating):
            return action.reshape(-1), memory
        return action.squeeze().astype(jnp.int32), memory


def as_policy(
    function: Callable[..., Array], params: Any = None, *, stochastic: bool = False
) -> FunctionPolicy:
    """Wraps a JAX function as a policy without memory.

    Args:
        function: `function([params,] [key,] observation) -> action`, for one observation. A float
            result is a continuous action; an integer or boolean result is a discrete one.
        params: A pytree that is passed as the first argument, unless it is None.
        stochastic: Whether `function` takes a PRNG key.

    Returns:
        The policy.
    """
    return FunctionPolicy(params, function, stochastic)


def sample_scores(policy: Policy, key: Array, memory: Memory, observation: Array) -> Array | None:
    """Returns differentiable scores whose argmax is the action that `act` selects with `key`.

    The result is None for a policy without scores.
    """
    if isinstance(policy, SampledScoresPolicy):
        return policy.sample_scores(key, memory, observation)
    return policy.scores(observation) if isinstance(policy, GreedyPolicy) else None


def is_markov(policy: Policy) -> bool:
    return not jax.tree.leaves(policy.initial_memory())


def sample_actions(key: Array, policy: Policy, states: Array) -> Array:
    """Samples one action of a Markov policy for each of `states`, with independent keys."""

    def act(index: Array, state: Array) -> Array:
        return policy.act(jax.random.fold_in(key, index), policy.initial_memory(), state)[0]

    return map_rows(act, jnp.arange(len(states)), states)


def check_policy_shapes(
    policy: Policy,
    observation_size: int,
    action_shape: tuple[int, ...],
    num_actions: int | None,
    source: str,
) -> None:
    """Raises InputError unless `policy` matches the observations and actions of `source`."""
    observation = jax.ShapeDtypeStruct((observation_size,), jnp.float32)
    try:
        action, _ = jax.eval_shape(
            lambda x: policy.act(jax.random.key(0), policy.initial_memory(), x), observation
        )
    except (TypeError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(
            f"The policy is incompatible with {source}, whose observations have {observation_size} "
            f"values: {cause}. Use a policy for this task."
        ) from error
    is_discrete = jnp.issubdtype(action.dtype, jnp.integer)
    if action.shape != action_shape or is_discrete != (num_actions is not None):
        expected = "1 discrete" if num_actions else f"{action_shape[0]} continuous"
        raise InputError(
            f"The policy is incompatible with {source}: it returns {action.size} "
            f"{'discrete' if is_discrete else 'continuous'} action value(s), not {expected}. Use a "
            "policy for this task; a discrete one must end in an argmax."
        )


def check_action_count(
    policy: Policy, size: int, num_actions: int | None, source: str, allow_more: bool = False
) -> None:
    """Raises InputError unless a greedy `policy` has the `num_actions` actions of `source`.

    `size` is the observation size. With `allow_more`, it may have actions that `source` lacks.
    """
    if isinstance(policy, GreedyPolicy):
        [count] = jax.eval_shape(policy.scores, jnp.zeros(size)).shape
        if count != num_actions and not (allow_more and count > (num_actions or 0)):
            raise InputError(
                f"The policy is incompatible with {source}: it has {count} actions, not "
                f"{num_actions}. Use a policy and a dataset for the same task."
            )
