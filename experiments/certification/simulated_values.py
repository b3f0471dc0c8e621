"""Simulates a smoothed policy's value, without an attack and under each of the audit's attacks."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from ml_collections import ConfigDict
from scipy import stats

from certify import Smoothed
from experiments.certification.values import compute_episode_values
from experiments.configs.certify import choose_radii
from offline_agents import Dataset, Environments, Policy, attacks, behaviour_mixture, rollout
from offline_agents.attacks.learned import train_attacker
from offline_agents.policy import Memory
from offline_agents.progress import report_progress

NOISE_DRAWS, SEARCH_STEPS = 6, 3
ValueEstimate = dict[str, float]  # "value", and its standard "error"


class _TotalBudgetAttacked(struct.PyTreeNode):
    """Spends a total attack budget evenly over the first `steps` steps of an episode."""

    attacked: attacks.Attacked
    steps: int

    def initial_memory(self) -> Memory:
        return jnp.zeros((), jnp.int32), self.attacked.initial_memory()

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        attack: Any = self.attacked.attack
        step, policy_memory = memory
        scale = attack.scale * (step < self.steps) / jnp.sqrt(self.steps)
        attacked = self.attacked.replace(attack=attack.replace(scale=scale))
        action, policy_memory = attacked.act(key, policy_memory, observation)
        return action, (step + 1, policy_memory)


def compute_mean_value(rollouts: Dataset, config: ConfigDict) -> ValueEstimate:
    values = compute_episode_values(rollouts, config)
    return {"value": values.mean(), "error": stats.sem(values)}


def simulate_random_policy(
    key: Array, config: ConfigDict, environments: Environments
) -> ValueEstimate:
    policy = behaviour_mixture(None, environments, action_noise=[0])
    rollouts = rollout(key, policy, environments, episodes=config.attack_episodes)
    return compute_mean_value(rollouts, config)


def simulate_attacks(
    key: Array,
    config: ConfigDict,
    policy: Smoothed,
    environments: Environments,
    critic: Any,
    clean: ValueEstimate,
) -> dict[str, list[ValueEstimate]]:
    """Returns the value under each attack, at each radius."""
    train_key, rollout_key = jax.random.split(key)
    radii = choose_radii(config)
    search = attacks.PGD(candidates=1, norm=config.norm, steps=SEARCH_STEPS)
    unit = policy.mask_trusted(policy.unit, environments.observation_size)
    attack_arguments = 0.0, unit, search, NOISE_DRAWS, environments.action_bounds
    attack_by_name: dict[str, Any] = {
        "random": attacks.Uniform(0.0, unit, config.norm),
        "pgd_action": attacks.MAD(*attack_arguments),
        "pgd_q": attacks.MinQ(*attack_arguments, q_function=critic),
    }
    if "learned" in config.attacks:
        options = {"norm": config.norm, "steps": config.attacker_steps, "discount": config.discount}
        with report_progress(f"Training an attacker for {config.attacker_steps:,} steps"):
            attack_by_name["learned"] = train_attacker(
                train_key, policy, environments, max(radii), unit, **options
            )

    def simulate_attack(name: str, radius: float) -> ValueEstimate:
        attack = attack_by_name[name].replace(scale=float(radius))
        attacked: Policy = attacks.Attacked(policy, attack)
        if config.budget == "total":
            attacked = _TotalBudgetAttacked(attacked, config.budget_levels)  # type: ignore[arg-type]
        rollouts = rollout(rollout_key, attacked, environments, episodes=config.attack_episodes)
        return compute_mean_value(rollouts, config)

    values = {}
    for name in config.attacks.split(","):
        with report_progress(f"Attacking with {name}"):
            values[name] = [simulate_attack(name, radius) if radius else clean for radius in radii]
    return values
