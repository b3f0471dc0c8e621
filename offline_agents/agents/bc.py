"""Behaviour cloning."""

import jax.numpy as jnp
import optax
from jax import Array

from offline_agents.agents.base import NetworkAgent, Networks, Noise, Params
from offline_agents.datasets.dataset import Dataset
from offline_agents.networks import apply_mlp
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics


class BC(NetworkAgent):
    """Behaviour cloning for continuous actions, which minimises mean (π(s) − a)².

    Its hyperparameters are those of `NetworkAgent`.
    """

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        output_size = transition.num_actions or len(transition.action)
        return {"actor": TrainState.create(self.init_mlp(key, output_size, transition.observation))}

    def compute_loss(self, actor: Params, batch: Dataset) -> Array:
        return jnp.mean((jnp.tanh(apply_mlp(actor, batch.observation)) - batch.action) ** 2)

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        actor, loss = self.take_step(networks["actor"], self.compute_loss, batch)
        return {"actor": actor}, {"loss": loss}

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        return jnp.tanh(apply_mlp(params["actor"], observation))


class DiscreteBC(BC):
    """Behaviour cloning for discrete actions, which minimises mean −ln π(a|s).

    The policy selects the most probable action. The hyperparameters are those of `NetworkAgent`.
    """

    IS_DISCRETE = True

    def compute_loss(self, actor: Params, batch: Dataset) -> Array:
        logits = apply_mlp(actor, batch.observation)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.action).mean()

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        return apply_mlp(params["actor"], observation)
