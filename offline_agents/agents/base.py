"""The normalisation, state and update skeleton that the agents share.

An agent's module defines only its networks, losses and action selection. It works in normalised
units, with continuous actions in [-1, 1]. Its losses take their random samples as an argument.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError
from offline_agents.networks import MLP, apply_ensemble, concat_inputs
from offline_agents.normalisation import ActionRange, Normaliser
from offline_agents.policy import MarkovPolicy, Memory
from offline_agents.train_state import TrainState, update_ema
from offline_agents.training import Metrics, static_field

Networks = dict[str, TrainState]
Params = Any
Noise = dict[str, Array]


class TransitionNormaliser(struct.PyTreeNode):
    """Converts transitions to the networks' units. The action range is the dataset's."""

    observation: Normaliser
    action: ActionRange | None
    reward_scale: Array

    def __call__(self, batch: Dataset) -> Dataset:
        return batch.replace(
            observation=self.observation(batch.observation),
            next_observation=self.observation(batch.next_observation),
            action=self.scale_action(batch.action),
            reward=batch.reward / self.reward_scale,
        )

    def scale_action(self, action: Array) -> Array:
        return action if self.action is None else self.action.to_unit(action)


class AgentState(struct.PyTreeNode):
    normaliser: TransitionNormaliser
    networks: Networks
    ema_params: dict[str, Params]  # the moving average of POLICY_NETWORKS
    step: Array


class NetworkAgent(struct.PyTreeNode):
    """The base class of agents.

    A subclass defines `init_networks`, `update_networks` and `select_action`.

    Attributes:
        hidden: The widths of each network's hidden layers.
        batch_size: The number of transitions in an update.
        standardise_observations: Whether to standardise observations with the dataset's statistics.
        learning_rate: Adam's learning rate.
        averaging_rate: The step size of the exponential moving average (EMA) of the policy's
            parameters. At 1 the policy uses the latest parameters.
    """

    IS_DISCRETE: ClassVar[bool] = False
    POLICY_NETWORKS: ClassVar[tuple[str, ...]] = ("actor",)
    DEFAULT_STEPS: ClassVar[int] = 30_000  # for the default hyperparameters
    PUBLISHED_STEPS: ClassVar[int] = 1_000_000

    hidden: tuple[int, ...] = static_field((128, 128))
    batch_size: int = static_field(256)
    standardise_observations: bool = static_field(True)
    learning_rate: float = 1e-3
    averaging_rate: float = 0.001

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        """Returns the agent with the hyperparameters of the method's authors.

        Args:
            dataset_name: A name such as "hopper-medium". Some hyperparameters depend on it.
        """
        agent = cls(hidden=(256, 256), learning_rate=3e-4, averaging_rate=1.0)
        return agent.replace(standardise_observations=False)

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        """Initialises the networks, by name, for the shapes of `transition`."""
        raise NotImplementedError

    def sample_noise(self, key: Array, batch: Dataset) -> Noise:
        """Samples the random arrays that the losses need for `batch`."""
        return {}

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        """Takes one training step on a normalised `batch`."""
        raise NotImplementedError

    def select_action(self, key: Array, params: dict[str, Params], observation: Array) -> Array:
        """Returns a continuous action in [-1, 1], or a score for each discrete action."""
        raise NotImplementedError

    def init_mlp(self, key: Array, output_size: int, *inputs: Array) -> Params:
        return MLP(self.hidden, output_size).init(key, concat_inputs(*inputs))

    def take_step(self, state: TrainState, loss: Callable, *args: Any) -> tuple[TrainState, Array]:
        """Takes one Adam step on `loss(state.params, *args)`, and returns the loss too."""
        return state.apply_gradient_step(loss, *args, learning_rate=self.learning_rate)

    def fit_normaliser(self, dataset: Dataset) -> TransitionNormaliser:
        observation = Normaliser.fit(dataset.observation)
        if not self.standardise_observations:
            observation = Normaliser(0 * observation.mean, jnp.ones_like(observation.scale))
        action_range = None if self.IS_DISCRETE else ActionRange(*dataset.action_range)
        return TransitionNormaliser(observation, action_range, jnp.ones(()))

    def init(self, key: Array, dataset: Dataset) -> AgentState:
        """Returns the initial state for training on `dataset`.

        Raises:
            InputError: If the dataset's action type, discrete or continuous, is not the agent's.
        """
        check_action_type(self, dataset)
        networks = self.init_networks(key, jax.tree.map(lambda column: column[0], dataset))
        ema_params = {name: networks[name].params for name in self.POLICY_NETWORKS}
        step = jnp.zeros((), jnp.int32)
        return AgentState(self.fit_normaliser(dataset), networks, ema_params, step)

    def update(self, key: Array, state: AgentState, dataset: Dataset) -> tuple[AgentState, Metrics]:
        """Trains on one batch from `dataset`, and returns the new state and the losses."""
        batch_key, noise_key = jax.random.split(key)
        batch = state.normaliser(dataset.sample(batch_key, self.batch_size))
        noise = self.sample_noise(noise_key, batch)
        networks, metrics = self.update_networks(state.networks, batch, noise, state.step)
        latest = {name: networks[name].params for name in self.POLICY_NETWORKS}
        ema_params = update_ema(state.ema_params, latest, state.step, self.averaging_rate)
        return AgentState(state.normaliser, networks, ema_params, state.step + 1), metrics

    def policy(self, state: AgentState) -> "AgentPolicy":
        """Returns the policy of `state`, which works in the environment's units."""
        policy_class = DiscreteAgentPolicy if self.IS_DISCRETE else AgentPolicy
        return policy_class(self, state.normaliser, state.ema_params)


class CriticAgent(NetworkAgent):
    """An agent with an ensemble of critics, stored as the network "critics".

    Attributes:
        critics: The number of critics.
        layer_norm: Whether the critics use layer normalisation.
        scale_rewards: Whether to scale rewards to a mean absolute value of 1.
        discount: The discount factor γ.
        target_rate: The step size of the target networks' Polyak averaging.
    """

    critics: int = static_field(2)
    layer_norm: bool = static_field(True)
    scale_rewards: bool = static_field(True)
    discount: float = 0.99
    target_rate: float = 0.02

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        return super().published().replace(layer_norm=False, scale_rewards=False, target_rate=0.005)

    def fit_normaliser(self, dataset: Dataset) -> TransitionNormaliser:
        magnitude = jnp.abs(dataset.reward).mean()
        reward_scale = jnp.where(self.scale_rewards & (magnitude > 0), magnitude, 1.0)
        return super().fit_normaliser(dataset).replace(reward_scale=reward_scale)

    def init_critics(self, key: Array, *inputs: Array, output_size: int = 1) -> TrainState:
        keys = jax.random.split(key, self.critics)
        network = MLP(self.hidden, output_size, layer_norm=self.layer_norm)
        members = [network.init(k, concat_inputs(*inputs)) for k in keys]
        return TrainState.create(members, with_target=True)

    def compute_q(self, critics: Params, observation: Array, action: Array) -> Array:
        """Returns each critic's Q(observation, action), with shape [critics, ...]."""
        return apply_ensemble(critics, observation, action)

    def compute_td_target(self, batch: Dataset, next_value: Array) -> Array:
        """Returns r + γ·V′. V′ is 0 after a termination, but not after a truncation."""
        return jax.lax.stop_gradient(batch.reward + self.discount * ~batch.terminated * next_value)

    def q_function(self, state: AgentState) -> "AgentCritic":
        """Returns the pytree `q(observation, action)` of `state`, in the environment's units."""
        return AgentCritic(self, state.normaliser, state.networks["critics"].target)


def compute_td_loss(values: Array, td_target: Array, batch: Dataset) -> Array:
    """Sums the critics' mean squared TD errors. Rows with an unknown next state add 0."""
    return (batch.usable * (values - td_target) ** 2).mean(axis=-1).sum()


def take_action_values(values: Array, action: Array) -> Array:
    """Selects from `values`, of shape [..., actions], the value of each discrete `action`."""
    return (values * jax.nn.one_hot(action, values.shape[-1])).sum(axis=-1)


def check_action_type(agent: Any, dataset: Dataset) -> None:
    if (dataset.num_actions is not None) != agent.IS_DISCRETE:
        expected = "discrete" if agent.IS_DISCRETE else "continuous"
        raise InputError(
            f"{type(agent).__name__} needs {expected} actions, but the dataset's are not. "
            "BC, BCQ and CQL have both a discrete and a continuous variant."
        )


class AgentPolicy(MarkovPolicy):
    agent: NetworkAgent
    normaliser: TransitionNormaliser
    params: dict[str, Params]

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        scaled = self.normaliser.observation(observation)
        output = self.agent.select_action(key, self.params, scaled)
        action_range = self.normaliser.action
        return output.argmax() if action_range is None else action_range.from_unit(output), memory


class DiscreteAgentPolicy(AgentPolicy):
    def scores(self, observation: Array) -> Array:
        scaled = self.normaliser.observation(observation)
        return self.agent.select_action(jax.random.key(0), self.params, scaled)


class AgentCritic(struct.PyTreeNode):
    """The minimum over the target critics, in the environment's units."""

    agent: Any  # defines `compute_q`
    normaliser: TransitionNormaliser
    params: Params

    def __call__(self, observation: Array, action: Array) -> Array:
        scaled = self.normaliser.observation(observation), self.normaliser.scale_action(action)
        return self.normaliser.reward_scale * self.agent.compute_q(self.params, *scaled).min(axis=0)
