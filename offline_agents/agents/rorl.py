"""Robust offline RL by conservative smoothing (Yang et al. 2022, arXiv 2206.02829)."""

import re
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from offline_agents.agents.base import Networks, Noise, Params, compute_td_loss
from offline_agents.agents.sac import SoftActorCritic
from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError
from offline_agents.training import static_field

_PUBLISHED_FIELDS = (
    *("offsets", "policy_radius", "value_radius", "ood_radius", "policy_weight", "ood_weight"),
    *("penalty_start", "penalty_floor", "penalty_decay"),
)
# The first pattern that matches the dataset's name applies.
_PUBLISHED_VALUES = {
    "halfcheetah.expert": (10, 0.005, 0.005, 0.0, 0.1, 0.0, 0.0, 0.0, 0.0),
    "halfcheetah": (10, 0.001, 0.001, 0.0, 0.1, 0.0, 0.0, 0.0, 0.0),
    "walker2d.expert": (20, 0.005, 0.005, 0.01, 1.0, 0.5, 1.0, 0.5, 1e-6),
    "walker2d.medium.(replay|expert)": (20, 0.01, 0.01, 0.01, 1.0, 0.1, 0.1, 0.1, 0.0),
    "walker2d": (20, 0.01, 0.01, 0.01, 1.0, 0.1, 1.0, 0.1, 5e-7),
    "hopper.expert": (20, 0.005, 0.005, 0.01, 0.1, 0.5, 4.0, 1.0, 1e-6),
    "hopper.medium.expert": (20, 0.005, 0.005, 0.01, 0.1, 0.5, 3.0, 1.0, 1e-6),
    "hopper.medium.replay": (20, 0.005, 0.005, 0.01, 0.1, 0.5, 0.1, 0.0, 1e-6),
    "": (20, 0.005, 0.005, 0.01, 0.1, 0.5, 2.0, 0.1, 1e-6),  # hopper-medium's
}


class RORL(SoftActorCritic):
    """Soft actor-critic with many critics, and three regularisers at states ŝ near each logged s.

    Policy smoothing: the largest symmetric KL divergence between π(s) and π(ŝ).

    Value smoothing: the largest mean over critics of d²·(0.8 if d > 0 else 0.2), where
    d = Q(ŝ, a) − Q(s, a).

    Out-of-distribution (OOD) loss: (Q − [Q − λ·std over critics])² at (ŝ, â ~ π(ŝ)), with no
    gradient through the bracket.

    Radii are in ℓ∞, and in standard deviations if observations are standardised.

    Attributes:
        batch_size: The number of transitions in an update.
        critics: The number of critics, at least 2.
        offsets: The number of perturbed states ŝ for each regulariser.
        policy_radius: The perturbation radius of policy smoothing.
        value_radius: The perturbation radius of value smoothing.
        ood_radius: The perturbation radius of the OOD loss.
        policy_weight: The weight of policy smoothing.
        value_weight: The weight of value smoothing.
        ood_weight: The weight of the OOD loss.
        penalty_start: The initial λ.
        penalty_floor: The minimum λ.
        penalty_decay: The decrease of λ per step.
    """

    DEFAULT_STEPS = 20_000
    PUBLISHED_STEPS = 3_000_000

    batch_size: int = static_field(128)
    critics: int = static_field(4)
    offsets: int = static_field(2)
    policy_radius: float = 0.005
    value_radius: float = 0.005
    ood_radius: float = 0.01
    policy_weight: float = 0.1
    value_weight: float = 1e-4
    ood_weight: float = 0.5
    penalty_start: float = 0.5
    penalty_floor: float = 0.1
    penalty_decay: float = 2e-5

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        name = dataset_name.lower()
        values = next(x for pattern, x in _PUBLISHED_VALUES.items() if re.match(pattern, name))
        sizes = {"hidden": (256, 256, 256), "batch_size": 256, "critics": 10}
        temperature = {"initial_temperature": 1.0, "temperature_rate": 3e-4}
        agent = super().published().replace(standardise_observations=True, **sizes, **temperature)
        return agent.replace(**dict(zip(_PUBLISHED_FIELDS, values, strict=True)))

    def init_networks(self, key: Array, transition: Dataset) -> Networks:
        if self.critics < 2:
            raise InputError(f"RORL needs at least 2 critics for a variance; got {self.critics}.")
        return super().init_networks(key, transition)

    def sample_noise(self, key: Array, batch: Dataset) -> Noise:
        normal_key, uniform_key = jax.random.split(key)
        normals = jax.random.normal(normal_key, (2 + self.offsets, *batch.action.shape))
        shape = 3, self.offsets, 1, batch.observation.shape[1]  # the same for the whole batch
        offsets = jax.random.uniform(uniform_key, shape, minval=-1)
        noise_arrays = {"target": normals[0], "actor": normals[1], "ood_action": normals[2:]}
        return noise_arrays | dict(zip(("policy", "value", "ood"), offsets, strict=True))

    def compute_policy_smoothing(self, actor: Params, batch: Dataset, noise: Noise) -> Array:
        clean = self.get_distribution(actor, batch.observation)
        perturbed = batch.observation + self.policy_radius * noise["policy"]
        return _maximise_cost(
            lambda x: clean.compute_symmetric_kl(self.get_distribution(actor, x)), perturbed
        )

    def compute_value_smoothing(
        self, critics: Params, logged_q: Array, batch: Dataset, noise: Noise
    ) -> Array:
        def compute_cost(state: Array) -> Array:
            change = jnp.moveaxis(self.compute_q(critics, state, batch.action), 0, -2) - logged_q
            return (jnp.where(change > 0, 0.8, 0.2) * change**2).mean(axis=-2)

        return _maximise_cost(compute_cost, batch.observation + self.value_radius * noise["value"])

    def compute_ood_loss(
        self, critics: Params, actor: Params, batch: Dataset, noise: Noise, step: Array
    ) -> Array:
        perturbed = batch.observation + self.ood_radius * noise["ood"]
        action, _ = self.get_distribution(actor, perturbed).sample(noise["ood_action"])
        values = self.compute_q(critics, perturbed, action)
        penalty = jnp.maximum(self.penalty_start - self.penalty_decay * step, self.penalty_floor)
        detached = jax.lax.stop_gradient(values)
        return jnp.mean((values - (detached - penalty * detached.std(axis=0, ddof=1))) ** 2)

    def compute_critic_loss(
        self, critics: Params, networks: Networks, batch: Dataset, noise: Noise, step: Array
    ) -> Array:
        logged_q = self.compute_q(critics, batch.observation, batch.action)
        ood_loss = self.compute_ood_loss(critics, networks["actor"].params, batch, noise, step)
        td_loss = compute_td_loss(logged_q, self.compute_soft_target(networks, batch, noise), batch)
        smoothing = self.compute_value_smoothing(critics, logged_q, batch, noise)
        return td_loss + self.value_weight * smoothing + self.ood_weight * ood_loss

    def compute_actor_loss(
        self, actor: Params, networks: Networks, batch: Dataset, noise: Noise
    ) -> Array:
        smoothing = self.policy_weight * self.compute_policy_smoothing(actor, batch, noise)
        return super().compute_actor_loss(actor, networks, batch, noise) + smoothing


def _maximise_cost(compute_cost: Callable[[Array], Array], candidates: Array) -> Array:
    """Returns the mean over rows of the maximum cost. Only the argmax is differentiated."""
    argmax = jax.lax.stop_gradient(compute_cost(candidates)).argmax(axis=0)
    return compute_cost(candidates[argmax, jnp.arange(len(argmax))]).mean()
