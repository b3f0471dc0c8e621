"""Collects datasets in a simulator, as a config specifies."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from ml_collections import ConfigDict

from certify import observation_std
from denoiser import Denoiser
from experiments.certification import common
from experiments.configs.certify import get_methods, list_trusted_dimensions, to_list
from offline_agents import Dataset, Environments, InputError, Policy, behaviour_mixture, rollout
from offline_agents.datasets.dataset import concatenate_datasets
from offline_agents.policy import MarkovPolicy, Memory
from offline_agents.progress import report_progress

PROBABILITY_DRAWS = 1024
PILOT_TRANSITIONS = 10_000


class _LinearController(MarkovPolicy):
    """Takes action 1 if weights·observation is positive, so that a preset needs no policy file."""

    weights: Array

    def scores(self, observation: Array) -> Array:
        return jnp.array([0, self.weights @ observation])

    def act(self, key: Array, memory: Memory, observation: Array) -> tuple[Array, Memory]:
        return self.scores(observation).argmax(), memory


def _select_policy(config: ConfigDict, policy: Policy | None) -> Policy | None:
    if policy is None and config.controller:
        return _LinearController(jnp.array(config.controller, jnp.float32))
    return policy


def measure_observation_std(
    key: Array, config: ConfigDict, policy: Policy | None, trusted: tuple[int, ...] = ()
) -> Any:
    """Returns each observation dimension's standard deviation in noiseless rollouts."""
    environments = Environments(config.env, config.environments, config.time_limit)
    behaviour = behaviour_mixture(_select_policy(config, policy), environments, action_noise=[0])
    rollouts = rollout(key, behaviour, environments, transitions=PILOT_TRANSITIONS)
    return observation_std(rollouts, trusted)


def collect_dataset(
    key: Array, config: ConfigDict, policy: Policy | None, size: int, unit: Any = None
) -> Dataset:
    """Collects `size` transitions. `unit` scales the noise, and overrides `noise_unit`."""
    if unit is None:
        unit = measure_observation_std(key, config, policy) if config.noise_unit == "std" else 1.0
    policy = _select_policy(config, policy)
    environments = Environments(config.env, config.environments, config.time_limit)
    if environments.num_actions and max(config.action_noise) > 1:
        raise InputError("action_noise must be at most 1 for discrete actions, as a probability.")
    behaviour = behaviour_mixture(
        policy,
        environments,
        action_noise=config.action_noise,
        observation_noise=config.observation_noise,
        random_share=config.random_share,
        unit=unit,
        probability_draws=config.probability_draws,
    )
    description = "random actions, as no policy is given" if policy is None else "a noisy policy"
    title = f"Collecting {size:,} steps of {config.env} with {description}"
    with report_progress(title, size) as progress:
        return rollout(key, behaviour, environments, transitions=size, progress=progress)


def collect_for_policies(
    key: Array, config: ConfigDict, policies: list[Any], denoiser: Denoiser | None
) -> Dataset:
    """Collects an equal number of transitions for each policy and each σ."""
    settings = ConfigDict(config.collect.to_dict())
    if any(method.needs == "probabilities" for method in get_methods(config)):
        settings.probability_draws = settings.probability_draws or PROBABILITY_DRAWS
    factors = common.get_noise_factors(config, Environments(settings.env, 1).observation_size)
    is_sigma_unit = settings.noise_unit == "sigma"
    is_std_unit = (is_sigma_unit or denoiser) and config.sigma_unit == "std"
    collectors, sigmas = policies or [None], to_list(config.sigma)
    part_size = -(-settings.transitions // (len(collectors) * len(sigmas)))
    parts: list[Dataset] = []
    trusted = list_trusted_dimensions(config)
    for policy in collectors:
        std = measure_observation_std(key, settings, policy, trusted) if is_std_unit else 1.0
        for noise in (sigma * factors * std for sigma in sigmas):
            defended = denoiser.defend(policy, noise) if denoiser else policy
            unit = noise if is_sigma_unit else None
            part_key = jax.random.fold_in(key, len(parts))
            parts.append(collect_dataset(part_key, settings, defended, part_size, unit))
    return concatenate_datasets(parts)
