"""Conservative Q-learning for discrete actions (Kumar et al. 2020, arXiv 2006.04779)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from offline_agents.agents.base import CriticAgent, Networks, Noise, Params, take_action_values
from offline_agents.datasets.dataset import Dataset
from offline_agents.networks import apply_mlp
from offline_agents.training import Metrics, static_field


class DiscreteCQL(CriticAgent):
    """Conservative Q-learning for discrete actions. Q is the mean of the critics.

    Loss: Huber(Q(s, a) − r − γ·Q′(s′, argmax Q(s′))) + conservatism·(logsumexp Q(s) − Q(s, a)).

    `published` returns discrete BCQ's hyperparameters, as the CQL paper's are sized for Atari.

    Attributes:
        batch_size: The number of transitions in an update.
        critics: The number of critics.
        conservatism: The weight of the conservative penalty.
    """

    IS_DISCRETE = True
    POLICY_NETWORKS = ("critics",)

    batch_size: int = static_field(64)
    critics: int = static_field(1)
    conservatism: float = 1.0

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        action_count = transition.num_actions or 0
        return {"critics": self.init_critics(key, transition.observation, output_size=action_count)}

    def compute_action_values(self, critics: Params, observation: Array) -> Array:
        return jnp.stack([apply_mlp(member, observation) for member in critics]).mean(axis=0)

    def compute_q(self, critics: Params, observation: Array, action: Array) -> Array:
        return take_action_values(self.compute_action_values(critics, observation), action)[None]

    def compute_loss(self, critics: Params, networks: Networks, batch: Dataset) -> Array:
        online, target = networks["critics"].params, networks["critics"].target
        next_action = self.compute_action_values(online, batch.next_observation).argmax(axis=-1)
        next_value = self.compute_q(target, batch.next_observation, next_action)[0]
        td_target = self.compute_td_target(batch, next_value)
        all_q = self.compute_action_values(critics, batch.observation)
        logged_q = take_action_values(all_q, batch.action)
        penalty = jax.nn.logsumexp(all_q, axis=-1) - logged_q
        td_loss = batch.usable * optax.huber_loss(logged_q - td_target)
        return jnp.mean(td_loss + self.conservatism * penalty)

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        critics, loss = self.take_step(networks["critics"], self.compute_loss, networks, batch)
        return {"critics": critics.update_target(self.target_rate)}, {"loss": loss}

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        return self.compute_action_values(params["critics"], observation)
