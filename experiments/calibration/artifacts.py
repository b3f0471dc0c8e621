"""The datasets, policies and true values of the suite's cases, each computed once."""

import functools
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import offline_agents
from certify import Smoothed, observation_std
from experiments.calibration import problems, spring
from experiments.certification import simulated_values
from experiments.certification.online import compute_rollout_length
from experiments.configs import audit, calibration_grid
from experiments.configs.calibration_grid import RADIUS_FRACTION, TRAIN_FRACTION, Case, DatasetSpec
from experiments.runtime.artifact_cache import ArtifactCache
from offline_agents import Dataset, Environments, Policy, fit_critic, load_critic, rollout
from offline_agents.environments.vector import choose_environment_count

AGENT_STEPS = 20_000
GENERATED_TRANSITIONS = 100_000
ACTION_NOISE = {
    "acrobot-narrow": (0.05, 0.1),
    "acrobot-broad": (0.1, 0.3, 0.6),
    "spring-generated": (0.1, 0.3),
}


def make_key(*labels: Any) -> Array:
    """Returns a PRNG key seeded by the `repr` of `labels`."""
    return jax.random.key(zlib.crc32(repr(labels).encode()) % 2**31)


def _compute_acrobot_action(observation: Array) -> Array:
    """Applies torque along the second joint's velocity."""
    return 2 * (observation[5] > 0)


class Artifacts:
    """Builds and caches the suite's inputs. `config` is that of `experiments.calibrate`."""

    def __init__(self, config: ConfigDict, cache: ArtifactCache):
        self.config, self.cache = config, cache
        self._get_agent_directory = functools.cache(self._train_agent)

    def make_settings(self, spec: DatasetSpec, sigma: float) -> ConfigDict:
        """Returns the `experiments.audit` config of one case."""
        settings = audit.get_config()
        settings.update(sigma=sigma, radii=(RADIUS_FRACTION * sigma,))
        for name in ("episodes", "attack_episodes", "attacks", "attacker_steps"):
            settings[name] = self.config[name]
        if spec.is_exact:
            reward_range = problems.PROBLEMS[spec.task].reward_range
            settings.update(discount=problems.DISCOUNT, reward_range=reward_range)
        else:
            settings.update({"sigma_unit": "std"} | calibration_grid.TASKS[spec.task])
        return settings

    def load_source(self, source: str) -> Dataset:
        if source == "spring-public":
            return offline_agents.load_dataset(self.config.spring_dataset)
        if source not in ACTION_NOISE:
            return offline_agents.load_dataset(source)
        task = source.partition("-")[0]

        def collect_dataset() -> Dataset:
            environments = Environments(calibration_grid.TASKS[task]["env"])
            policy: Policy = offline_agents.as_policy(_compute_acrobot_action)
            if task == "spring":
                policy = spring.make_pd_controller(1, 1.5)
            key, noise = make_key(source), ACTION_NOISE[source]
            behaviour = offline_agents.behaviour_mixture(policy, environments, action_noise=noise)
            return rollout(key, behaviour, environments, transitions=GENERATED_TRANSITIONS)

        return self.cache.load_or_collect(source, ACTION_NOISE[source], collect_dataset)

    def load_certification_dataset(self, spec: DatasetSpec) -> Dataset:
        if spec.is_exact:
            seed = int(spec.source.rpartition("seed")[2])
            return problems.PROBLEMS[spec.task].collect_dataset(spec.episode_count or 0, seed)
        dataset = self.load_source(spec.source)
        if spec.task != "spring":
            _, dataset = dataset.split(TRAIN_FRACTION)
        if spec.episode_count:
            dataset, _ = dataset.split(spec.episode_count / dataset.num_episodes)
        return dataset

    def _train_agent(self, source: str) -> Path:
        """Returns the checkpoint directory."""
        name, cache_key = f"agent {source}", [TRAIN_FRACTION, AGENT_STEPS]
        dataset, _ = self.load_source(source).split(TRAIN_FRACTION)
        agent: Any = offline_agents.TD3BC()
        if dataset.num_actions:
            agent = offline_agents.DiscreteBCQ(hidden=(64, 64))
        self.cache.load_or_train(name, agent, dataset, AGENT_STEPS, seed=0, cache_key=cache_key)
        return self.cache.get_path(name, cache_key)

    def _measure_std(self, spec: DatasetSpec) -> list[float]:
        return observation_std(self.load_source(spec.source)).tolist()

    def load_smoothed_policy(self, spec: DatasetSpec, case: Case) -> Smoothed:
        kind, _, name = case.policy.partition(":")
        policy: Policy
        if kind == "linear":
            policy = problems.make_linear_policy(float(name))
        elif kind == "pd":
            policy = spring.make_pd_controller(*map(float, name.split(",")))
        else:
            path = self._get_agent_directory(name) if kind == "agent" else name
            policy = offline_agents.load_policy(path)
        unit = 1.0
        if self.make_settings(spec, case.sigma).sigma_unit == "std":
            measure = functools.partial(self._measure_std, spec)
            unit = self.cache.load_or_measure(f"unit {spec.source}", [], measure)
        return Smoothed(policy, np.float32(case.sigma), np.asarray(unit, np.float32))

    def compute_truth(self, spec: DatasetSpec, case: Case) -> dict[str, Any]:
        """Returns a random policy's value, and the case's values at radius 0 and under attack."""
        if spec.is_exact:
            measure = functools.partial(_solve_case, problems.PROBLEMS[spec.task], case)
            return self.cache.load_or_measure(f"truth {spec.task}", case, measure)
        settings = self.make_settings(spec, case.sigma)
        counts = [settings.episodes, settings.attack_episodes]
        cache_key = [case, *counts, settings.attacks, settings.attacker_steps]
        measure = functools.partial(self._simulate_case, spec, case, settings)
        return self.cache.load_or_measure(f"truth {spec.source}", cache_key, measure)

    def _simulate_case(self, spec: DatasetSpec, case: Case, settings: ConfigDict) -> dict[str, Any]:
        clean_key, attack_key, critic_key = jax.random.split(make_key(spec.source, case), 3)
        env_count = choose_environment_count(settings.env, settings.attack_episodes)
        environments = Environments(settings.env, env_count, compute_rollout_length(settings))
        policy = self.load_smoothed_policy(spec, case)
        rollouts = rollout(clean_key, policy, environments, episodes=settings.episodes)
        clean = simulated_values.compute_mean_value(rollouts, settings)
        kind, _, name = case.policy.partition(":")
        attacked = {}
        if kind != "stage":  # behaviour stages are used only for the ranking
            critic = load_critic(self._get_agent_directory(name)) if kind == "agent" else None
            critic = critic or fit_critic(critic_key, policy, self.load_source(spec.source))
            attacked = simulated_values.simulate_attacks(
                attack_key, settings, policy, environments, critic, clean
            )
        key = make_key(spec.task)
        measure = functools.partial(
            simulated_values.simulate_random_policy, key, settings, environments
        )
        random_value = self.cache.load_or_measure(
            f"random play {spec.task}", settings.attack_episodes, measure
        )
        attacks = {attack: values[0] for attack, values in attacked.items()}
        return {"random_play": random_value["value"], "clean": clean, "attacks": attacks}


def _solve_case(problem: problems.ExactProblem, case: Case) -> dict[str, Any]:
    gain = float(case.policy.partition(":")[2])
    clean, attacked = (
        {"value": problem.compute_value(gain, case.sigma, radius), "error": 0.0}
        for radius in (0, RADIUS_FRACTION * case.sigma)
    )
    random_value = problem.compute_value(None)
    return {"random_play": random_value, "clean": clean, "attacks": {"optimal": attacked}}
