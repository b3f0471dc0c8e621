"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905), which CQL and RORL extend."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.agents.base import CriticAgent, Networks, Noise, Params
from offline_agents.datasets.dataset import Dataset
from offline_agents.networks import TanhGaussian, apply_mlp
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, static_field


class SoftActorCritic(CriticAgent):
    """Soft actor-critic with a behaviour cloning term. Subclasses define the critic loss.

    Actor loss: mean [T·ln π(â|s) − min Q(s, â)] + cloning_weight·mean |Q|·mean (π(s) − a)².

    The cloning term comes from TD3+BC, and is in neither the CQL nor the RORL paper. It lets a
    short run learn the dataset's behaviour.

    Attributes:
        entropy_in_target: Whether the critic target includes the entropy bonus.
        initial_temperature: The initial temperature T.
        temperature_rate: The learning rate of ln T. The target entropy is −1 per action dimension.
        cloning_weight: The weight of the cloning term.
    """

    entropy_in_target: bool = static_field(False)
    initial_temperature: float = 0.01
    temperature_rate: float = 1e-3
    cloning_weight: float = 0.1

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        return super().published().replace(entropy_in_target=True, cloning_weight=0.0)

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        actor_key, critic_key = jax.random.split(key)
        actor = self.init_mlp(actor_key, 2 * len(transition.action), transition.observation)
        return {
            "actor": TrainState.create(actor),
            "critics": self.init_critics(critic_key, transition.observation, transition.action),
            "log_temperature": TrainState.create(jnp.log(jnp.float32(self.initial_temperature))),
        }

    def get_distribution(self, actor: Params, observation: Array) -> TanhGaussian:
        return TanhGaussian.from_output(apply_mlp(actor, observation))

    def compute_soft_target(self, networks: Networks, batch: Dataset, noise: Noise) -> Array:
        next_policy = self.get_distribution(networks["actor"].params, batch.next_observation)
        action, log_density = next_policy.sample(noise["target"])
        critics = networks["critics"].target
        value = self.compute_q(critics, batch.next_observation, action).min(axis=0)
        if self.entropy_in_target:
            value -= jnp.exp(networks["log_temperature"].params) * log_density
        return self.compute_td_target(batch, value)

    def compute_critic_loss(
        self, critics: Params, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> Array:
        raise NotImplementedError

    def compute_actor_loss(
        self, actor: Params, networks: Networks, batch: Dataset, noise: Noise
    ) -> Array:
        policy = self.get_distribution(actor, batch.observation)
        action, log_density = policy.sample(noise["actor"])
        value = self.compute_q(networks["critics"].params, batch.observation, action).min(axis=0)
        sac_loss = jnp.mean(jnp.exp(networks["log_temperature"].params) * log_density - value)
        cloning_loss = jnp.mean((jnp.tanh(policy.mean) - batch.action) ** 2)
        q_scale = jax.lax.stop_gradient(jnp.abs(value).mean())
        return sac_loss + self.cloning_weight * q_scale * cloning_loss

    def compute_temperature_loss(
        self, log_temperature: Array, actor: Params, batch: Dataset, noise: Noise
    ) -> Array:
        _, log_density = self.get_distribution(actor, batch.observation).sample(noise["actor"])
        return log_temperature * (batch.action.shape[1] - log_density.mean())

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        args: tuple = networks, batch, noise, step
        critics, critic_loss = self.take_step(networks["critics"], self.compute_critic_loss, *args)
        networks = networks | {"critics": critics.update_target(self.target_rate)}
        args = networks, batch, noise
        actor, actor_loss = self.take_step(networks["actor"], self.compute_actor_loss, *args)
        args = networks["actor"].params, batch, noise
        log_temperature, _ = networks["log_temperature"].apply_gradient_step(
            self.compute_temperature_loss, *args, learning_rate=self.temperature_rate
        )
        metrics = {"critic_loss": critic_loss, "actor_loss": actor_loss}
        metrics["temperature"] = jnp.exp(log_temperature.params)
        return networks | {"actor": actor, "log_temperature": log_temperature}, metrics

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        return jnp.tanh(self.get_distribution(params["actor"], observation).mean)
