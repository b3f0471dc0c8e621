"""Fitted Q evaluation by a small network, as a Learner."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from certify.approximation.sample_weights import ActionResidualEncoder, WeightedStates
from certify.problem import Problem
from certify.sharding import map_in_parallel
from offline_agents.dynamics.learner import resample_rows
from offline_agents.networks import MLP, apply_mlp_with_features
from offline_agents.precision import exact_products
from offline_agents.train_state import TrainState
from offline_agents.training import fit

HEAD_COUNT = 3
VALUE, SUPPORTED_VALUE, EXIT = range(HEAD_COUNT)
TARGET_UPDATE_RATE = 0.2

Evaluate = Callable[[Array], tuple[Array, Array]]  # inputs -> the last hidden layer, and the heads


def compute_min_fit_steps(discount: Any) -> Any:
    """Returns the number of steps in which the target network's initial error decays by e⁻⁶."""
    return 6 / (TARGET_UPDATE_RATE * (1 - discount))


class Regression(struct.PyTreeNode):
    """The inputs and targets to which a network is fitted."""

    problem: Problem
    states: WeightedStates
    encoder: ActionResidualEncoder
    logged_inputs: Array  # each row's state-action pair, encoded before the training loop

    RANDOM_WORD_COUNT: ClassVar[int] = 1  # the number of random 32-bit words for each row

    def get_example_input(self) -> Array:
        return self.logged_inputs[0]

    def get_head_weights(self) -> Array:
        return jnp.ones(HEAD_COUNT)

    def build_batch(self, evaluate: Evaluate, rows: Array, bits: Array) -> tuple[Array, Array]:
        """Returns the inputs and targets of `rows`. `evaluate` applies the target network."""
        raise NotImplementedError


class CleanRegression(Regression):
    """Regression without an attack, on three per-step heads.

    VALUE is the value. SUPPORTED_VALUE is the part of it before the first unsupported pair, and
    EXIT is E γ^τ for that pair's timestep τ. If unsupported pairs have the value v, then
    Q = SUPPORTED_VALUE + v·EXIT.
    """

    reward_scale: Array
    actions: Array  # [draws, queried states, ...]; sampled before the training loop
    supported: Array  # [draws, queried states]

    def build_batch(self, evaluate: Evaluate, rows: Array, bits: Array) -> tuple[Array, Array]:
        discount, dataset = self.problem.discount, self.problem.dataset
        heads = jnp.arange(HEAD_COUNT)
        draw = bits[0] % len(self.actions)
        _, next_heads = evaluate(self.encoder(self.states.queried[rows], self.actions[draw, rows]))
        after_exit = next_heads * (heads == VALUE) + (heads == EXIT)
        next_heads = jnp.where(self.supported[draw, rows, None], next_heads, after_exit)
        reward_term = (1 - discount) * dataset.reward[rows] / self.reward_scale
        continuation = discount * ~dataset.terminated[rows]
        targets = jnp.outer(reward_term, heads != EXIT) + continuation[:, None] * next_heads
        return self.logged_inputs[rows], targets


class FittedQState(struct.PyTreeNode):
    train_state: TrainState
    step: Array
    episode_weights: Array
    sampling_table: Array  # row indices, each repeated in proportion to its weight


class FittedQ(struct.PyTreeNode):
    """Regresses Q(s, a) on its backup, with an Exp(1) weight on each episode."""

    network: MLP = struct.field(pytree_node=False)
    steps: int = struct.field(pytree_node=False)
    batch_size: int = struct.field(pytree_node=False)
    learning_rate: float

    def init(self, key: Array, regression: Regression) -> FittedQState:
        dataset = regression.problem.dataset
        network_key, weight_key = jax.random.split(key)
        params = self.network.init(network_key, regression.get_example_input())
        episode_weights = jax.random.exponential(weight_key, (dataset.num_episodes,))
        row_weights = regression.states.row_weights * episode_weights[dataset.episode]
        rows = resample_rows(row_weights, max(2 * dataset.num_transitions, 2**16))
        train_state = TrainState.create(params, with_target=True)
        return FittedQState(train_state, jnp.zeros((), jnp.int32), episode_weights, rows)

    def update(
        self, key: Array, state: FittedQState, regression: Regression
    ) -> tuple[FittedQState, dict[str, Array]]:
        bits = jax.random.bits(key, (1 + regression.RANDOM_WORD_COUNT, self.batch_size))
        rows = state.sampling_table[bits[0] % len(state.sampling_table)]
        evaluate_target = functools.partial(apply_mlp_with_features, state.train_state.target)
        inputs, targets = regression.build_batch(evaluate_target, rows, bits[1:])
        weights = regression.problem.dataset.usable[rows, None] * regression.get_head_weights()

        def compute_loss(params: Any) -> Array:
            return jnp.mean(weights * (apply_mlp_with_features(params, inputs)[1] - targets) ** 2)

        rate = optax.cosine_decay_schedule(self.learning_rate, self.steps)(state.step)
        train_state, _ = state.train_state.apply_gradient_step(compute_loss, learning_rate=rate)
        train_state = train_state.update_target(TARGET_UPDATE_RATE)
        return state.replace(train_state=train_state, step=state.step + 1), {}


class Networks(struct.PyTreeNode):
    params: Any  # stacked over the networks
    episode_weights: Array  # [networks, episodes]


def fit_networks(key: Array, learner: FittedQ, regression: Regression, count: int) -> Networks:
    return map_in_parallel(_fit_network, jax.random.split(key, count), learner, regression)


@jax.jit
@exact_products
def _fit_network(key: Array, learner: FittedQ, regression: Regression) -> Networks:
    state = fit(key, learner, regression, learner.steps)
    return Networks(state.train_state.params, state.episode_weights)
