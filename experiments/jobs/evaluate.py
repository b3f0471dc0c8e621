"""Implements the command `experiments.evaluate`."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from scipy import special

import offline_agents
from certify import observation_std
from certify.result_file import RESULT_FILE
from certify.smoothing import build_agent
from denoiser import Denoiser, load_denoiser
from experiments.runtime import console, inputs, outputs
from offline_agents import Dataset, Environments, InputError, Policy, attacks, rollout
from offline_agents.environments.rollouts import check_policy_spaces
from offline_agents.progress import report_progress
from offline_agents.registry import ATTACKS

FORMAT_VERSION = 1
DATASET_SIZE, ACTION_NOISE = 50_000, (0.05, 0.1, 0.2, 0.4)
NOISE_DRAWS = 8  # of the smoothing noise, over which an attack averages its objective


def run(config: ConfigDict) -> dict[str, Any]:
    start_time = time.perf_counter()
    directory = outputs.choose_directory(config, "evaluate", RESULT_FILE)
    rollout_key, dataset_key, critic_key = jax.random.split(jax.random.key(config.seed), 3)
    policy = inputs.read_policy(config, config.policy)
    environment_count = min(config.environments, config.episodes)
    environments = Environments(config.env, environment_count, config.episode_steps)
    check_policy_spaces(policy, environments)
    if not environments.time_limit:
        raise InputError(f"{config.env} may never end an episode. Add --config.episode_steps=1000.")

    get_dataset = functools.cache(lambda: _load_dataset(dataset_key, config, policy, environments))
    size = environments.observation_size
    unit = observation_std(get_dataset()) if config.unit == "std" else np.ones(size)
    undefended = build_agent(policy, sigma=config.sigma or None, unit=unit)
    denoiser = load_denoiser(config.denoiser) if config.denoiser else None
    if denoiser:
        check_policy_spaces(denoiser.defend(policy, 0.0), environments)
    get_critic = functools.partial(_load_or_fit_critic, critic_key, config, undefended, get_dataset)
    attack = _build_attack(config, environments, unit, get_critic)
    noise_std = denoiser and _get_noise_std(config, denoiser, attack, unit)
    agent = build_agent(policy, denoiser, config.sigma or None, unit, (), attack, noise_std)

    title = f"Running {config.episodes:,} episodes of {config.env} on {console.describe_device()}"
    with report_progress(title, config.episodes * environments.time_limit) as progress:
        rollouts = rollout(
            rollout_key, agent, environments, episodes=config.episodes, progress=progress
        )

    result = _summarise_rollouts(config, rollouts) | {"unit": unit.tolist()}
    result = outputs.save_result(directory / RESULT_FILE, result, config, start_time)
    print(f"{_render_result(result)}\nWrote {directory / RESULT_FILE}.")
    return result


def _get_noise_std(config: ConfigDict, denoiser: Denoiser, attack: Any, unit: np.ndarray) -> Any:
    """Returns the noise level for `denoiser` without smoothing, or None to have it estimated."""
    if denoiser.ESTIMATES_NOISE and not config.tell_noise:
        return None
    return attack.noise_std(len(unit)) if attack else 0.0


def _load_dataset(
    key: Array, config: ConfigDict, policy: Policy, environments: Environments
) -> Dataset:
    """Reads or collects the dataset that gives standard deviations and trains a critic."""
    if config.dataset:
        dataset = inputs.read_dataset(config)
        if dataset.observation_size != environments.observation_size:
            raise InputError(f"dataset must be from {config.env}; got {config.dataset}.")
        return dataset
    behaviour = offline_agents.behaviour_mixture(policy, environments, action_noise=ACTION_NOISE)
    with report_progress("Collecting a dataset, as none is given", DATASET_SIZE) as progress:
        time_limit = min(250, environments.time_limit or 250)
        environments = Environments(config.env, time_limit=time_limit)
        return rollout(key, behaviour, environments, transitions=DATASET_SIZE, progress=progress)


def _load_or_fit_critic(
    key: Array, config: ConfigDict, policy: Policy, get_dataset: Callable[[], Dataset]
) -> attacks.QFunction:
    if (saved_critic := offline_agents.load_critic(config.policy)) is not None:
        return saved_critic
    dataset = get_dataset()
    with report_progress("Fitting a critic, as the policy has none"):
        critic = offline_agents.fit_critic(key, policy, dataset, discount=config.discount)
        return jax.block_until_ready(critic)


def _build_attack(
    config: ConfigDict, environments: Environments, unit: np.ndarray, get_critic: Callable[[], Any]
) -> attacks.Attack | None:
    if config.attack == "none":
        return None
    size = environments.observation_size
    if config.mask and max(config.mask) >= size:
        raise InputError(f"mask is {config.mask}, but the dimensions are 0 to {size - 1}.")

    search = attacks.RandomSearch(config.candidates, config.norm)
    if config.search == "pgd":
        search = attacks.PGD(config.candidates, config.norm, config.search_steps)
    attack_config = attacks.AttackConfig(
        scale=np.isin(range(size), config.mask) if config.mask else config.scale,
        unit=unit,
        search=search,
        draws=NOISE_DRAWS if config.sigma else 1,
        action_bounds=environments.action_bounds,
        get_critic=get_critic,
        mask_fill=np.nan if config.denoiser else 0.0,
    )
    return ATTACKS[config.attack].of(attack_config)


def _summarise_rollouts(config: ConfigDict, rollouts: Dataset) -> dict[str, Any]:
    returns = rollouts.episode_returns()
    mean, interval, score = returns.mean(), None, None
    if len(returns) > 1:
        standard_error = returns.std(ddof=1) / len(returns) ** 0.5
        half_width = special.stdtrit(len(returns) - 1, (1 + config.confidence) / 2) * standard_error
        interval = [mean - half_width, mean + half_width]
    references = offline_agents.reference_returns(config.env)
    if config.episode_steps is None and references:
        score = 100 * (mean - references[0]) / (references[1] - references[0])
    return {
        "format_version": FORMAT_VERSION,
        "mean_return": mean,
        "interval": interval,
        "normalised_score": score,
        "value_per_step": (1 - config.discount) * rollouts.episode_returns(config.discount).mean(),
        "returns": returns.tolist(),
        "lengths": rollouts.episode_lengths().tolist(),
    }


def _render_result(result: dict[str, Any]) -> str:
    text = f"Mean return {result['mean_return']:.5g} over {len(result['returns']):,} episodes"
    if interval := result["interval"]:
        level = 100 * result["config"]["confidence"]
        text += f" ({level:g}% interval {interval[0]:.5g} to {interval[1]:.5g})"
    if (score := result["normalised_score"]) is not None:
        text += f".\nScore {score:.1f} (a random policy is 0; the shipped expert, not D4RL's, 100)"
    return text + "."
