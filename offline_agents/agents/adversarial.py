"""Adversarial training of any agent with PGD (Madry et al. 2017, arXiv 1706.06083)."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from offline_agents.attacks.perturbations import MAD, PGD, QFunction
from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError
from offline_agents.policy import Policy
from offline_agents.training import Agent, HasCritic, Metrics, State, static_field


class _PerturbedSampler(struct.PyTreeNode):
    """Samples perturbed batches. It is not a Dataset, so that no estimator can accept it."""

    dataset: Dataset
    policy: Policy
    attack: MAD
    fraction: float = struct.field(pytree_node=False)

    def sample(self, key: Array, batch_size: int) -> Dataset:
        batch_key, attack_key = jax.random.split(key)
        batch = self.dataset.sample(batch_key, batch_size)
        count = math.ceil(self.fraction * batch_size)
        args = jax.random.split(attack_key, count), self.policy, (), batch.observation[:count]
        perturbed = jax.vmap(self.attack, (0, None, None, 0))(*args)
        return batch.replace(observation=batch.observation.at[:count].set(perturbed))


class AdversarialState(struct.PyTreeNode):
    agent: State
    unit: Array  # [observation size]; the dataset's standard deviations


class Adversarial(struct.PyTreeNode):
    """Trains an agent on observations that are perturbed to change its action most.

    Actions, rewards and next observations are not perturbed.

    Attributes:
        agent: The agent to train.
        share: The fraction of each batch that is perturbed, in (0, 1].
        radius: The attack radius, in standard deviations of the dataset's observations.
        norm: The norm of the radius: "linf" or "l2".
        steps: The number of PGD steps.
    """

    agent: Agent
    share: float = static_field(0.25)
    radius: float = 0.1
    norm: str = static_field("linf")
    steps: int = static_field(10)

    def init(self, key: Array, dataset: Dataset) -> AdversarialState:
        """Returns the initial state for training on `dataset`.

        Raises:
            InputError: If `share` is outside (0, 1], or if `agent` rejects `dataset`.
        """
        if not 0 < self.share <= 1:
            raise InputError(f"share must be above 0 and at most 1; got {self.share}.")
        return AdversarialState(self.agent.init(key, dataset), jnp.std(dataset.observation, axis=0))

    def make_sampler(self, state: AdversarialState, dataset: Dataset) -> _PerturbedSampler:
        attack = MAD(self.radius, state.unit, PGD(1, self.norm, self.steps))
        return _PerturbedSampler(dataset, self.policy(state), attack, self.share)

    def update(
        self, key: Array, state: AdversarialState, dataset: Dataset
    ) -> tuple[AdversarialState, Metrics]:
        """Trains on one perturbed batch, and returns the new state and the losses."""
        sampler = self.make_sampler(state, dataset)
        agent_state, metrics = self.agent.update(key, state.agent, sampler)
        return state.replace(agent=agent_state), metrics

    def policy(self, state: AdversarialState) -> Policy:
        """Returns the policy of the wrapped agent."""
        return self.agent.policy(state.agent)

    def q_function(self, state: AdversarialState) -> QFunction | None:
        """Returns the critic of the wrapped agent, or None if it has none."""
        return self.agent.q_function(state.agent) if isinstance(self.agent, HasCritic) else None
