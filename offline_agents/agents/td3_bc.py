"""TD3 with a behaviour cloning term (Fujimoto and Gu 2021, arXiv 2106.06860)."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.agents.base import CriticAgent, Networks, Noise, Params, compute_td_loss
from offline_agents.datasets.dataset import Dataset
from offline_agents.networks import apply_mlp
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, static_field


class TD3BC(CriticAgent):
    """TD3 with a behaviour cloning term, for continuous actions.

    Critic target: V′ = min Q′(s′, π′(s′) + clipped noise).
    Actor loss: −value_weight·mean Q₁(s, π(s))/mean |Q₁| + mean (π(s) − a)².

    Attributes:
        follow_spread: Whether to multiply `value_weight` by the square root of the cloning loss,
            which is not in the paper. One weight then clones an expert closely and still improves
            on a mixed dataset.
        value_weight: The weight of the Q term (α in the paper).
        target_noise: The standard deviation of the target policy's smoothing noise.
        target_noise_clip: The limit on the absolute value of that noise.
        actor_delay: The number of steps between updates of the actor and the targets.
    """

    DEFAULT_STEPS = 40_000

    follow_spread: bool = static_field(True)
    value_weight: float = 5.0
    target_noise: float = 0.2
    target_noise_clip: float = 0.5
    actor_delay: int = 2

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        agent = super().published()
        return agent.replace(standardise_observations=True, follow_spread=False, value_weight=2.5)

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        actor_key, critic_key = jax.random.split(key)
        actor = self.init_mlp(actor_key, len(transition.action), transition.observation)
        return {
            "actor": TrainState.create(actor, with_target=True),
            "critics": self.init_critics(critic_key, transition.observation, transition.action),
        }

    def sample_noise(self, key: Array, batch: Dataset) -> Noise:
        return {"target": jax.random.normal(key, batch.action.shape)}

    def compute_critic_loss(
        self, critics: Params, networks: Networks, batch: Dataset, noise: Noise
    ) -> Array:
        limit = self.target_noise_clip
        action_noise = (self.target_noise * noise["target"]).clip(-limit, limit)
        next_action = jnp.tanh(apply_mlp(networks["actor"].target, batch.next_observation))
        next_action = (next_action + action_noise).clip(-1, 1)
        next_q = self.compute_q(networks["critics"].target, batch.next_observation, next_action)
        values = self.compute_q(critics, batch.observation, batch.action)
        return compute_td_loss(values, self.compute_td_target(batch, next_q.min(axis=0)), batch)

    def compute_actor_loss(self, actor: Params, critics: Params, batch: Dataset) -> Array:
        action = jnp.tanh(apply_mlp(actor, batch.observation))
        value = self.compute_q(critics[:1], batch.observation, action)
        q_scale = jax.lax.stop_gradient(jnp.abs(value).mean()) + 1e-8
        cloning_loss = jnp.mean((action - batch.action) ** 2)
        rmse = jax.lax.stop_gradient(jnp.sqrt(cloning_loss)) if self.follow_spread else 1
        return cloning_loss - self.value_weight * rmse * value.mean() / q_scale

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        args = networks, batch, noise
        critics, critic_loss = self.take_step(networks["critics"], self.compute_critic_loss, *args)

        def update_actor(actor: TrainState, target: Params) -> tuple[TrainState, Params, Array]:
            actor, loss = self.take_step(actor, self.compute_actor_loss, critics.params, batch)
            target = critics.replace(target=target).update_target(self.target_rate).target
            # Skipped updates report 0, so this factor gives the mean over actual updates.
            return actor.update_target(self.target_rate), target, self.actor_delay * loss

        actor, target, actor_loss = jax.lax.cond(
            step % self.actor_delay == 0,
            update_actor,
            lambda actor, target: (actor, target, jnp.zeros(())),
            networks["actor"],
            critics.target,
        )
        losses = {"critic_loss": critic_loss, "actor_loss": actor_loss}
        return {"actor": actor, "critics": critics.replace(target=target)}, losses

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        return jnp.tanh(apply_mlp(params["actor"], observation))
