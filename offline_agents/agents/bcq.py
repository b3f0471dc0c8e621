"""Batch-constrained Q-learning (Fujimoto, Meger and Precup 2019, arXiv 1812.02900)."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.agents.base import CriticAgent, Networks, Noise, Params, compute_td_loss
from offline_agents.datasets.dataset import Dataset
from offline_agents.networks import MLP, apply_mlp, concat_inputs, get_output_size
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, static_field


class BCQ(CriticAgent):
    """Batch-constrained Q-learning for continuous actions.

    A VAE proposes actions that resemble the dataset's, the actor perturbs them, and the first
    critic selects one.

    VAE loss: mean (decoded − a)² + kl_weight·KL. Actor loss: −mean Q₁(s, perturbed proposal).
    Critic target: V′ = max over proposals of min_weight·min Q′ + (1 − min_weight)·max Q′.

    Attributes:
        vae_hidden: The widths of the VAE's hidden layers.
        target_samples: The number of proposals in the critic target.
        action_samples: The number of proposals from which the policy selects.
        kl_weight: The weight of the KL term in the VAE loss.
        max_nudge: The largest perturbation of a proposal (Φ in the paper), for actions in [-1, 1].
        min_weight: The weight of the minimum over critics in the target (λ in the paper).
    """

    POLICY_NETWORKS = ("vae", "actor", "critics")
    DEFAULT_STEPS = 20_000

    vae_hidden: tuple[int, ...] = static_field((128, 128))
    target_samples: int = static_field(3)
    action_samples: int = static_field(10)
    kl_weight: float = 0.5
    max_nudge: float = 0.05
    min_weight: float = 0.75

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        sizes = {"hidden": (400, 300), "vae_hidden": (750, 750)}
        samples = {"target_samples": 10, "action_samples": 100}
        return super().published().replace(learning_rate=1e-3, **sizes, **samples)

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        keys, action_size = jax.random.split(key, 4), len(transition.action)
        inputs = concat_inputs(transition.observation, transition.action)
        decoder_inputs = concat_inputs(transition.observation, jnp.zeros(2 * action_size))
        encoder = MLP(self.vae_hidden, 4 * action_size).init(keys[0], inputs)
        decoder = MLP(self.vae_hidden, action_size).init(keys[1], decoder_inputs)
        actor = self.init_mlp(keys[2], action_size, inputs)
        return {
            "vae": TrainState.create({"encoder": encoder, "decoder": decoder}),
            "actor": TrainState.create(actor, with_target=True),
            "critics": self.init_critics(keys[3], inputs),
        }

    def sample_noise(self, key: Array, batch: Dataset) -> Noise:
        batch_size, action_size = batch.action.shape
        latents = jax.random.normal(key, (2 + self.target_samples, batch_size, 2 * action_size))
        return {"encoder": latents[0], "actor": latents[1], "target": latents[2:]}

    def propose_action(self, vae: Params, actor: Params, state: Array, latent: Array) -> Array:
        action = jnp.tanh(apply_mlp(vae["decoder"], state, latent.clip(-0.5, 0.5)))
        perturbation = self.max_nudge * jnp.tanh(apply_mlp(actor, state, action))
        return (action + perturbation).clip(-1, 1)

    def compute_vae_loss(self, vae: Params, batch: Dataset, noise: Noise) -> Array:
        mean, log_std = jnp.split(apply_mlp(vae["encoder"], batch.observation, batch.action), 2, -1)
        log_std = log_std.clip(-4, 15)
        latent = mean + jnp.exp(log_std) * noise["encoder"]
        decoded = jnp.tanh(apply_mlp(vae["decoder"], batch.observation, latent))
        kl = (mean**2 + jnp.exp(2 * log_std) - 1) / 2 - log_std
        return jnp.mean((decoded - batch.action) ** 2) + self.kl_weight * kl.mean()

    def compute_critic_loss(
        self, critics: Params, networks: Networks, batch: Dataset, noise: Noise
    ) -> Array:
        vae, actor = networks["vae"].params, networks["actor"].target
        proposals = self.propose_action(vae, actor, batch.next_observation, noise["target"])
        next_q = self.compute_q(networks["critics"].target, batch.next_observation, proposals)
        mixed_q = self.min_weight * next_q.min(axis=0) + (1 - self.min_weight) * next_q.max(axis=0)
        values = self.compute_q(critics, batch.observation, batch.action)
        return compute_td_loss(values, self.compute_td_target(batch, mixed_q.max(axis=0)), batch)

    def compute_actor_loss(
        self, actor: Params, networks: Networks, batch: Dataset, noise: Noise
    ) -> Array:
        vae = networks["vae"].params
        action = self.propose_action(vae, actor, batch.observation, noise["actor"])
        return -self.compute_q(networks["critics"].params[:1], batch.observation, action).mean()

    def update_networks(
        self, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> tuple[Networks, Metrics]:
        vae, vae_loss = self.take_step(networks["vae"], self.compute_vae_loss, batch, noise)
        args = networks | {"vae": vae}, batch, noise
        critics, critic_loss = self.take_step(networks["critics"], self.compute_critic_loss, *args)
        args = networks | {"vae": vae, "critics": critics}, batch, noise
        actor, actor_loss = self.take_step(networks["actor"], self.compute_actor_loss, *args)
        actor, critics = (network.update_target(self.target_rate) for network in (actor, critics))
        losses = {"vae_loss": vae_loss, "critic_loss": critic_loss, "actor_loss": actor_loss}
        return {"vae": vae, "actor": actor, "critics": critics}, losses

    def select_action(self, key: Array, params: Params, observation: Array) -> Array:
        shape = self.action_samples, 2 * get_output_size(params["actor"])
        latents = jax.random.normal(key, shape)
        proposals = self.propose_action(params["vae"], params["actor"], observation, latents)
        return proposals[self.compute_q(params["critics"][:1], observation, proposals)[0].argmax()]
