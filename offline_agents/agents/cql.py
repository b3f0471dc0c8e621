"""Conservative Q-learning (Kumar et al. 2020, arXiv 2006.04779)."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.agents.base import Networks, Noise, Params, compute_td_loss
from offline_agents.agents.sac import SoftActorCritic
from offline_agents.datasets.dataset import Dataset
from offline_agents.training import static_field


class CQL(SoftActorCritic):
    """Conservative Q-learning for continuous actions, built on soft actor-critic.

    Each critic's loss adds conservatism·mean [logsumexpⱼ (Q(s, aⱼ) − ln q(aⱼ)) − Q(s, a)], where q
    is the density from which aⱼ was sampled.

    Attributes:
        samples: The number of aⱼ from each of the uniform distribution, π(s) and π(s′).
        conservatism: The weight of the conservative penalty.
    """

    DEFAULT_STEPS = 20_000

    samples: int = static_field(1)
    conservatism: float = 1.0

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        fixed_temperature = {"initial_temperature": 0.2, "temperature_rate": 0.0}
        return super().published().replace(samples=10, conservatism=5.0, **fixed_temperature)

    def sample_noise(self, key: Array, batch: Dataset) -> Noise:
        normal_key, uniform_key = jax.random.split(key)
        shape = batch.action.shape
        normals = jax.random.normal(normal_key, (2 + 2 * self.samples, *shape))
        noise = dict(zip(("current", "next"), jnp.split(normals[2:], 2), strict=True))
        uniform = jax.random.uniform(uniform_key, (self.samples, *shape), minval=-1)
        return noise | {"target": normals[0], "actor": normals[1], "uniform": uniform}

    def compute_critic_loss(
        self, critics: Params, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> Array:
        actor, uniform = networks["actor"].params, noise["uniform"]
        samples = (
            (uniform, jnp.full(uniform.shape[:-1], -uniform.shape[-1] * jnp.log(2.0))),
            self.get_distribution(actor, batch.observation).sample(noise["current"]),
            self.get_distribution(actor, batch.next_observation).sample(noise["next"]),
        )
        actions, log_densities = map(jnp.concatenate, zip(*samples, strict=True))
        actions = jnp.vstack([batch.action[None], actions])
        values = self.compute_q(critics, batch.observation, actions)
        logged_q, sampled_q = values[:, 0], values[:, 1:]
        penalty = jax.nn.logsumexp(sampled_q - log_densities, axis=1) - logged_q
        td_loss = compute_td_loss(logged_q, self.compute_soft_target(networks, batch, noise), batch)
        return td_loss + self.conservatism * penalty.mean(axis=-1).sum()
