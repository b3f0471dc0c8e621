"""The Learner protocol, and the training loop that all learners use."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.compilation import jit_for_compile_time
from offline_agents.policy import Policy

State = Any
Metrics = dict[str, Array]


def static_field(default: Any) -> Any:
    """Declares a dataclass field that is static under jit, as it changes a shape or a branch."""
    return struct.field(pytree_node=False, default=default)


class Learner(Protocol):
    """A training algorithm: a pytree whose fields are its hyperparameters.

    If it defines `preprocess(state, data)`, `update` receives that result in place of `data`.
    """

    def init(self, key: Array, data: Any) -> State: ...

    def update(self, key: Array, state: State, data: Any) -> tuple[State, Metrics]:
        """Takes one training step, on a batch that it samples from `data`."""


class Agent(Learner, Protocol):
    def policy(self, state: State) -> Policy: ...


@runtime_checkable
class HasCritic(Protocol):
    def q_function(self, state: State) -> Callable[[Array, Array], Array] | None:
        """Returns the pytree `q(observation, action)` of `state`, in the environment's units."""


@jit_for_compile_time
def init_state(key: Array, learner: Learner, data: Any) -> State:
    """Returns the state before step 0 of the run that is seeded by `key`."""
    return learner.init(jax.random.split(key)[0], data)


@functools.partial(jax.jit, static_argnames="num_steps")
def run_steps(
    key: Array, learner: Learner, state: State, data: Any, first_step: Array | int, num_steps: int
) -> tuple[State, Metrics]:
    """Runs `num_steps` updates and averages their metrics. Consecutive calls equal one `fit`."""
    update_key = jax.random.split(key)[1]
    if hasattr(learner, "preprocess"):
        data = learner.preprocess(state, data)

    def run_step(state: State, index: Array) -> tuple[State, Metrics]:
        return learner.update(jax.random.fold_in(update_key, index), state, data)

    state, metrics = jax.lax.scan(run_step, state, first_step + jnp.arange(num_steps))
    return state, jax.tree.map(lambda values: values.mean(axis=0), metrics)


def fit(key: Array, learner: Learner, data: Any, num_steps: int) -> State:
    """Trains a learner from its initial state. It is pure, so it supports jit and vmap.

    Args:
        key: The PRNG key that determines the run.
        learner: An agent, a denoiser's learner, or any other `Learner`.
        data: The training data, usually a `Dataset`.
        num_steps: The number of updates. It is static under jit.

    Returns:
        The final state. `agent.policy(state)` returns an agent's policy.

    Raises:
        InputError: If `learner` rejects `data` or one of its own hyperparameters.
    """
    return run_steps(key, learner, init_state(key, learner, data), data, 0, num_steps)[0]
