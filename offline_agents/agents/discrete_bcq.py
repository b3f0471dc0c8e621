"""Discrete batch-constrained Q-learning (Fujimoto et al. 2019, arXiv 1910.01708)."""

from typing import Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from offline_agents.agents import base
from offline_agents.agents.base import NetworkAgent, Networks, Noise, Params
from offline_agents.datasets.dataset import Dataset
from offline_agents.networks import apply_mlp
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, static_field


class DiscreteBCQ(NetworkAgent):
    """Double Q-learning over the actions that a cloned behaviour policy G makes likely.

    Q minimises Huber(Q(s, a) − r − γ·Q′(s′, π(s′))), and G minimises
    −ln G(a|s) + 0.01·mean(logits²).

    Attributes:
        discount: The discount factor γ.
        target_rate: The step size of the target network's Polyak averaging.
        threshold: An action is allowed if G(a|s)/max G ≥ threshold.
    """

    IS_DISCRETE = True
    POLICY_NETWORKS = ("q", "behaviour")

    hidden: tuple[int, ...] = static_field((256, 256))
    batch_size: int = static_field(64)
    learning_rate: float = 3e-4
    averaging_rate: float = 1.0
    discount: float = 0.99
    target_rate: float = 0.005
    threshold: float = 0.3

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        """Returns the authors' hyperparameters, which are the defaults for every dataset."""
        return cls()

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        action_count, keys = transition.num_actions or 0, jax.random.split(key)
        q, behaviour = (self.init_mlp(k, action_count, transition.observation) for k in keys)
        return {
            "q": TrainState.create(q, with_target=True),
            "behaviour": TrainState.create(behaviour),
        }

    def compute_q(self, q: Params, observation: Array, action: Array) -> Array:
        """Returns Q(observation, action), with a leading axis of size 1."""
        return base.take_action_values(apply_mlp(q, observation), action)[None]

    def compute_q_loss(self, q: Params, networks: Networks, batch: Dataset) -> Array:
        params = {name: network.params for name, network in networks.items()}
        next_action = self.select_action(None, params, batch.next_observation).argmax(axis=-1)
        next_value = self.compute_q(networks["q"].target, batch.next_observation, next_action)
        td_target = batch.reward + self.discount * ~batch.terminated * next_value
        errors = self.compute_q(q, batch.observation, batch.action) - td_target
        return jnp.mean(batch.usable * optax.huber_loss(errors))

    def compute_cloning_loss(self, behaviour: Params, batch: Dataset) -> Array:
        logits = apply_mlp(behaviour, batch.observation)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.action)
        return losses.mean() + 0.01 * jnp.mean(logits**2)

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        q, q_loss = self.take_step(networks["q"], self.compute_q_loss, networks, batch)
        behaviour, bc_loss = self.take_step(networks["behaviour"], self.compute_cloning_loss, batch)
        networks = {"q": q.update_target(self.target_rate), "behaviour": behaviour}
        return networks, {"loss": q_loss + bc_loss}

    def select_action(self, key: Array | None, params: Params, observation: Array) -> Array:
        """Returns Q, with the actions that the behaviour policy rarely takes ranked last."""
        q, logits = (apply_mlp(params[name], observation) for name in self.POLICY_NETWORKS)
        is_allowed = jnp.exp(logits - logits.max(axis=-1, keepdims=True)) >= self.threshold
        lowest = q.min(axis=-1, keepdims=True)
        return jnp.where(is_allowed, q, lowest - 1 - jnp.abs(lowest))

    def q_function(self, state: base.AgentState) -> base.AgentCritic:
        """Returns the pytree `q(observation, action)` of `state`."""
        return base.AgentCritic(self, state.normaliser, state.networks["q"].params)
