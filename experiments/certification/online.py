"""Certifies one policy at one σ from rollouts, with the online baselines."""

import dataclasses
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from certify import Smoothed, Status, online
from certify.registry import ESTIMATORS
from certify.result_file import BoundRow, Run
from certify.robustness.threat_model import compute_mu
from experiments.certification import common, values
from offline_agents import Dataset, Environments, InputError, rollout
from offline_agents.environments.rollouts import check_policy_spaces
from offline_agents.environments.vector import choose_environment_count
from offline_agents.policy import GreedyPolicy

TAIL_FRACTION = 0.01  # of an infinite-horizon value, which falls after the simulated steps
TREE_STEPS, LOCAL_EPISODES = 10, 10  # for CROP's local methods, crop_tree and crop_action


def compute_rollout_length(config: ConfigDict) -> int:
    discount = max(config.discount, TAIL_FRACTION)
    return config.horizon or math.ceil(math.log(TAIL_FRACTION) / math.log(discount))


@dataclasses.dataclass
class OnlineCertifier:
    config: ConfigDict
    policy: Smoothed
    radii: tuple[float, ...]
    confidence: float
    method: str

    def __post_init__(self) -> None:
        config, self.entry = self.config, ESTIMATORS[self.method]
        self.step_count = compute_rollout_length(config)
        if self.entry.claim == "episode":
            self.step_count = config.horizon or TREE_STEPS
        self.episode_count = LOCAL_EPISODES if self.entry.averages_scores else config.episodes
        name = config.env or config.collect.env
        environment_count = choose_environment_count(name, self.episode_count)
        self.environments = Environments(name, environment_count, self.step_count)
        check_policy_spaces(self.policy, self.environments)
        if self.entry.averages_scores and not isinstance(self.policy.policy, GreedyPolicy):
            raise InputError(f"{self.method} needs a discrete policy with Q-values or scores.")
        size = self.environments.observation_size
        radii = jnp.asarray(self.radii, jnp.float32)
        self.mu = np.asarray(compute_mu(self.policy, radii, config.norm, size), np.float64)

    @property
    def description(self) -> str:
        return f"in {self.environments.name}"

    def run(self, key: Array) -> Run:
        config, method = self.config, self.method
        rollout_key, noise_key = jax.random.split(key)
        averages_scores = self.entry.averages_scores
        policy = self.policy.policy if averages_scores else self.policy
        rollouts = rollout(rollout_key, policy, self.environments, episodes=self.episode_count)
        if averages_scores:
            lower = self.compute_local_bound(noise_key, rollouts)
        else:
            lower = self.compute_bound(method, rollouts)
        status = np.where(np.isfinite(lower), Status.OK, Status.TOO_FEW_EPISODES)
        value_range = [self.compute_value(0.0, x, 0) for x in self.compute_reward_range(rollouts)]
        bound_range: Any = (0.0, 1.0) if self.entry.claim == "action" else value_range
        lower, status = common.withhold_vacuous(lower, status, *bound_range)
        bounds = self.environments.action_bounds
        estimate = (
            None if averages_scores else values.compute_episode_values(rollouts, config).mean()
        )
        clean: BoundRow = {"estimate": estimate, "lower": None, "upper": None}
        return {
            "kind": f"{method}; {config.norm}; {self.step_count} simulated steps; finite-sample",
            "guarantee": "finite-sample",
            "functions": None,
            "dataset": rollouts.summary(),
            "log_value": None,
            "clean": clean | common.describe_status(Status.OK),
            "certificates": common.build_rows(self.radii, lower, status),
            "others": {},
            "effective_episodes": None,
            "reward_model_error": None,
            "value_range": value_range,
            "diagnostics": {},
            "action_bounds": bounds and [end.tolist() for end in bounds],
        }

    def compute_reward_range(self, rollouts: Dataset) -> tuple[float, float]:
        common.check_dataset(self.config, self.policy, rollouts)
        observed_range = float(rollouts.reward.min()), float(rollouts.reward.max())
        extremes = list(self.config.reward_range or observed_range)
        extremes += [0.0] * self.config.can_terminate
        return min(extremes), max(extremes)

    def compute_value(self, partial_return: Any, tail_reward: float, steps: int) -> np.ndarray:
        """Returns the value of `partial_return` over `steps` steps, then `tail_reward` per step."""
        tail_value = tail_reward * values.compute_tail_weight(self.config, steps)
        return values.get_value_scale(self.config) * np.asarray(partial_return) + tail_value

    def compute_bound(self, method: str, rollouts: Dataset) -> np.ndarray:
        config, steps = self.config, self.step_count
        floor, ceiling = self.compute_reward_range(rollouts)
        rewards = online.reward_table(rollouts, steps, floor)
        weights = config.discount ** np.arange(steps)
        inputs = {"rewards": rewards, "returns": rewards @ weights, "mu": self.mu, "steps": steps}
        inputs |= {"floor": floor, "return_range": weights.sum() * np.array([floor, ceiling])}
        inputs |= {"discount": config.discount, "level": (config.quantiles or [0.5])[0]}
        inputs |= {"confidence": self.confidence, "total": config.budget == "total"}
        function = ESTIMATORS[method].load_function()  # it takes the inputs that it names
        lower = function(**{name: inputs[name] for name in inspect.signature(function).parameters})
        return self.compute_value(lower, floor, steps)

    def compute_local_bound(self, key: Array, rollouts: Dataset) -> np.ndarray:
        config, policy, states = self.config, self.policy, rollouts.observation
        scores = jax.vmap(policy.policy.scores)(states)  # type: ignore[attr-defined]
        function = self.entry.load_function()
        score_range = float(scores.min()), float(scores.max())
        if self.entry.claim == "action":
            state_confidence = 1 - (1 - self.confidence) / rollouts.num_transitions
            radius = function(key, policy, states, score_range, state_confidence)
            return np.mean(np.asarray(radius) > self.mu[:, None], axis=1)
        options = {"discount": config.discount, "confidence": self.confidence, "seed": config.seed}
        lower = function(
            key, policy, self.environments, self.mu, score_range, steps=self.step_count, **options
        )
        return self.compute_value(lower, self.compute_reward_range(rollouts)[0], self.step_count)
