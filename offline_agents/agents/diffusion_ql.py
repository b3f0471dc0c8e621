"""Diffusion Q-learning (Wang, Hunt and Zhou 2023, arXiv 2208.06193)."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.agents.base import CriticAgent, Networks, Noise, Params, compute_td_loss
from offline_agents.datasets.dataset import Dataset
from offline_agents.diffusion import NoiseSchedule, embed_timestep
from offline_agents.networks import MLP, apply_ensemble, apply_mlp, get_output_size, mish
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, static_field

EMBEDDING_SIZE = 16


class DiffusionQL(CriticAgent):
    """A diffusion policy that is trained to maximise Q through its whole sampling chain.

    Actor loss: mean (ε̂ − ε)² − value_weight·mean Q_A(s, â)/mean |Q_B(s, â)|, for random critics A
    and B. Critic target: V′ = the min over critics of the max over the target actor's samples.

    Attributes:
        diffusion_steps: The length of the sampling chain.
        target_samples: The number of actions in the critic target.
        action_samples: The number of candidates. The policy samples one with weights softmax(min
            Q).
        value_weight: The weight of the Q term in the actor loss.
        max_gradient_norm: The limit on the global gradient norm of each update.
        actor_target_every: The number of steps between updates of the target actor.
        actor_target_start: The first step at which the target actor is updated.
    """

    POLICY_NETWORKS = ("actor", "critics")
    DEFAULT_STEPS = 20_000

    diffusion_steps: int = static_field(3)
    target_samples: int = static_field(1)
    action_samples: int = static_field(10)
    value_weight: float = 1.0
    max_gradient_norm: float = 10.0
    actor_target_every: int = 1
    actor_target_start: int = 0

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        """Returns the agent of the DMBP paper, for a dataset such as "hopper-medium"."""
        sizes = {"hidden": (256, 256, 256), "diffusion_steps": 10, "action_samples": 50}
        targets = {"actor_target_every": 5, "actor_target_start": 1000}
        samples = 10 if dataset_name.lower().startswith("halfcheetah") else 1
        return super().published().replace(target_samples=samples, **sizes, **targets)

    @property
    def schedule(self) -> NoiseSchedule:
        return NoiseSchedule.variance_preserving(self.diffusion_steps)

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        keys, embedding = jax.random.split(key, 3), jnp.zeros(EMBEDDING_SIZE)
        inputs = transition.action, embedding, transition.observation
        actor = {
            "step": MLP((2 * EMBEDDING_SIZE,), EMBEDDING_SIZE).init(keys[0], embedding),
            "noise": self.init_mlp(keys[1], len(transition.action), *inputs),
        }
        return {
            "actor": TrainState.create(actor, with_target=True),
            "critics": self.init_critics(keys[2], transition.observation, transition.action),
        }

    def sample_noise(self, key: Array, batch: Dataset) -> Noise:
        normal_key, uniform_key = jax.random.split(key)
        shape = 1 + self.diffusion_steps, 1 + self.target_samples, *batch.action.shape
        normals = jax.random.normal(normal_key, shape)
        uniforms = jax.random.uniform(uniform_key, (1 + batch.num_transitions,))
        return {
            "actor": normals[:, 0],
            "target": normals[:, 1:],
            "cloning": normals[1, 0],  # unused by the chain, whose last step adds no noise
            "step": (uniforms[1:] * self.diffusion_steps).astype(jnp.int32),
            "first_critic": (uniforms[0] * self.critics).astype(jnp.int32),
        }

    def compute_q(self, critics: Params, observation: Array, action: Array) -> Array:
        return apply_ensemble(critics, observation, action, activation=mish)

    def predict_noise(self, actor: Params, observation: Array, noisy: Array, step: Array) -> Array:
        sinusoids = embed_timestep(jnp.arange(self.diffusion_steps), EMBEDDING_SIZE)
        embeddings = apply_mlp(actor["step"], sinusoids, activation=mish)
        return apply_mlp(actor["noise"], noisy, embeddings[step], observation, activation=mish)

    def sample_actions(self, actor: Params, observation: Array, normals: Array) -> Array:
        """Runs the reverse chain. `normals` holds its initial value, then each step's noise."""

        predict_noise = functools.partial(self.predict_noise, actor, observation)
        return self.schedule.denoise(predict_noise, normals[0], normals[1:], limit=1.0)

    def compute_critic_loss(
        self, critics: Params, networks: Networks, batch: Dataset, noise: Noise
    ) -> Array:
        actor = networks["actor"].target
        actions = self.sample_actions(actor, batch.next_observation, noise["target"])
        next_q = self.compute_q(networks["critics"].target, batch.next_observation, actions)
        values = self.compute_q(critics, batch.observation, batch.action)
        td_target = self.compute_td_target(batch, next_q.max(axis=1).min(axis=0))
        return compute_td_loss(values, td_target, batch)

    def compute_actor_loss(
        self, actor: Params, critics: Params, batch: Dataset, noise: Noise
    ) -> Array:
        noisy = self.schedule.add_noise(batch.action, noise["step"], noise["cloning"])
        predicted = self.predict_noise(actor, batch.observation, noisy, noise["step"])
        action = self.sample_actions(actor, batch.observation, noise["actor"])
        values = self.compute_q(critics, batch.observation, action)
        critic_index = noise["first_critic"]
        q_scale = jax.lax.stop_gradient(jnp.abs(values[critic_index - 1]).mean()) + 1e-8
        cloning_loss = jnp.mean((predicted - noise["cloning"]) ** 2)
        return cloning_loss - self.value_weight * values[critic_index].mean() / q_scale

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        options: Any = {"learning_rate": self.learning_rate, "max_norm": self.max_gradient_norm}
        critics, critic_loss = networks["critics"].apply_gradient_step(
            self.compute_critic_loss, networks, batch, noise, **options
        )
        actor, actor_loss = networks["actor"].apply_gradient_step(
            self.compute_actor_loss, critics.params, batch, noise, **options
        )
        is_target_step = (step >= self.actor_target_start) & (step % self.actor_target_every == 0)
        actor = actor.update_target(is_target_step * self.target_rate)
        networks = {"actor": actor, "critics": critics.update_target(self.target_rate)}
        return networks, {"critic_loss": critic_loss, "actor_loss": actor_loss}

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        chain_key, choice_key = jax.random.split(key)
        actor = params["actor"]
        shape = 1 + self.diffusion_steps, self.action_samples, get_output_size(actor["noise"])
        actions = self.sample_actions(actor, observation, jax.random.normal(chain_key, shape))
        values = self.compute_q(params["critics"], observation, actions).min(axis=0)
        return actions[jax.random.categorical(choice_key, values)]
