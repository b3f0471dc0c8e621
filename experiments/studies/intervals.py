"""Each method's confidence interval for a learned policy, compared with its simulated value."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from scipy import stats

import certify
import offline_agents
from certify import Interval, Smoothed, Status, online
from certify.approximation.linear_rewards import LinearRewards
from certify.dice.fitted import FittedProblem
from experiments.certification.collection import collect_dataset
from experiments.certification.common import encode_float
from experiments.certification.online import compute_rollout_length
from experiments.certification.values import compute_episode_values
from experiments.configs.certify import get_config
from experiments.runtime.artifact_cache import ArtifactCache, Row
from experiments.studies.paper_bounds import LABEL, apply_hoeffding_step, compute_run_percentile
from offline_agents import BCQ, CQL, Adversarial, Dataset, DiscreteBCQ, DiscreteCQL, Environments

ATTACK_MU = 0.25  # ε/σ of the attack under which each row's `bound` holds
SEED_COUNT = 3
TIMED_DRAWS, NESTED_DRAWS = 32, 16
HIDDEN_SIZES = (64, 64)
TRAINING_DATASETS = {
    "cartpole": "cartpole-full-replay",
    "reacher": "reacher-full-replay",
    "halfcheetah": "halfcheetah-medium-expert",  # on full-replay, BCQ learns to stand still
}


@dataclasses.dataclass(frozen=True, order=True)
class Scenario:
    task: str
    size: int
    target: str = "bcq"  # or "cql" or "bcq+pgd"
    rewards: str = "logged"  # or "linear"


def _make_agent(target: str, is_discrete: bool) -> Any:
    agent: Any = BCQ(hidden=HIDDEN_SIZES, vae_hidden=HIDDEN_SIZES)
    if target == "cql":
        agent = (DiscreteCQL if is_discrete else CQL)(hidden=HIDDEN_SIZES)
    elif is_discrete:
        agent = DiscreteBCQ(hidden=HIDDEN_SIZES, learning_rate=1e-3)
    return Adversarial(agent) if target.endswith("pgd") else agent


class IntervalStudy:
    """The methods on one scenario. Its inputs and fits are built lazily, on a cache miss."""

    def __init__(self, config: ConfigDict, cache: ArtifactCache, scenario: Scenario):
        self.config, self.cache, self.scenario = config, cache, scenario
        self.task = get_config(scenario.task)
        self.name = f"{scenario.task} {scenario.target}"
        keys = jax.random.split(jax.random.key(config.seed), 5)
        self.dataset_key, self.truth_key, self.crop_key, self.reward_key, self.key = keys
        self.confidences = np.array(config.confidences, np.float32)

    def measure_rows(self, method: str) -> list[Row]:
        cache_key = {k: x for k, x in self.config.items() if k not in _UNCACHED_FIELDS}
        cache_key |= vars(self.scenario)
        name = f"{self.name} {self.scenario.size} {self.scenario.rewards} {method}"
        return self.cache.load_or_measure(name, cache_key, lambda: _METHODS[method](self))

    @functools.cached_property
    def policy(self) -> Smoothed:
        dataset = offline_agents.load_dataset(TRAINING_DATASETS[self.scenario.task])
        agent = _make_agent(self.scenario.target, bool(dataset.num_actions))
        steps, seed = self.config.agent_steps, self.config.seed
        checkpoint = self.cache.load_or_train(self.name, agent, dataset, steps, seed)
        unit = certify.observation_std(dataset) if self.task.sigma_unit == "std" else 1.0
        return Smoothed(agent.policy(checkpoint.state), self.task.sigma, unit)

    def _load_or_collect(self, name: str, count: int, collect: Callable[[], Dataset]) -> Dataset:
        cache_key = count, self.config.agent_steps, self.config.seed
        return self.cache.load_or_collect(f"{self.name} {name}", cache_key, collect)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The target policy's rollouts at several noise levels. Smaller sizes are prefixes."""
        max_size, policy = int(max(self.config.sizes)), self.policy
        arguments = self.task.collect, policy.policy, max_size, self.task.sigma * policy.unit
        collect = functools.partial(collect_dataset, self.dataset_key, *arguments)
        dataset = self._load_or_collect("log", max_size, collect)
        return dataset.select(np.asarray(dataset.episode_start) < self.scenario.size)

    @functools.cached_property
    def reward_model(self) -> LinearRewards:
        return certify.fit_linear_rewards(self.reward_key, self.dataset)

    def relabel_rewards(self, dataset: Dataset) -> Dataset:
        return self.reward_model.relabel(dataset) if self.scenario.rewards == "linear" else dataset

    def load_or_simulate(self, key: Array, name: str, episode_count: int) -> Dataset:
        def simulate() -> Dataset:
            envs = Environments(self.task.collect.env, 64, compute_rollout_length(self.task))
            return offline_agents.rollout(key, self.policy, envs, episodes=episode_count)

        return self._load_or_collect(name, episode_count, simulate)

    @functools.cached_property
    def truth(self) -> Row:
        # CartPole is cheap to simulate, and its intervals are the narrowest.
        multiplier = 10 if self.scenario.task == "cartpole" else 1
        rollouts = self.load_or_simulate(self.truth_key, "truth", multiplier * self.config.episodes)
        values = compute_episode_values(self.relabel_rewards(rollouts), self.task)
        statistics = {"truth": values.mean(), "truth_error": stats.sem(values)}
        statistics |= {"median": np.median(values), "episodes": self.dataset.num_episodes}
        if self.scenario.rewards == "linear":
            statistics["true_rewards_value"] = compute_episode_values(rollouts, self.task).mean()
            statistics["reward_model_error"] = float(self.reward_model.error.root_mean_square)
        return statistics

    def build_options(self) -> dict[str, Any]:
        hidden = HIDDEN_SIZES if self.dataset.num_actions else (128, 64)
        functions = certify.Neural(self.config.fit_steps, hidden, self.config.networks)
        reward_range = self.task.reward_range if self.scenario.rewards == "logged" else None
        options = {"reward_range": reward_range, "can_terminate": self.task.can_terminate}
        return options | {"functions": functions}

    @functools.cached_property
    def fitted(self) -> FittedProblem:
        options = self.build_options() | {"draws": self.config.draws}
        dataset = self.relabel_rewards(self.dataset)
        return certify.fit_problem(self.key, self.policy, dataset, **options)

    def build_row(self, series: str, level: float, lower: Any, upper: Any, **columns: Any) -> Row:
        row = {"series": series, "confidence": level, "status": "ok", **self.truth}
        row |= {"lower": encode_float(lower), "upper": encode_float(upper)}
        row |= {"length": encode_float(upper - lower), "estimate": None, "bound": None} | columns
        return row | {"covered": bool(lower <= row["truth"] <= upper) if lower > -np.inf else None}

    def build_rows(self, series: str, intervals: Interval, bounds: Any = None) -> list[Row]:
        if bounds is None:
            bounds = jax.vmap(certify.lift, (0, None))(intervals, ATTACK_MU * self.task.sigma).lower
        return [
            self.build_row(
                *(series, confidence, float(intervals.lower[i]), float(intervals.upper[i])),
                estimate=encode_float(intervals.estimate[i]),
                bound=encode_float(bounds[i]),
                status=Status(int(intervals.status[i])).name.lower(),
            )
            for i, confidence in enumerate(self.config.confidences)
        ]

    def solve_dice(self, series: str, **overrides: Any) -> list[Row]:
        fitted = self.fitted
        solve = jax.vmap(lambda level: fitted.mean_policy(confidence=level, **overrides))
        return self.build_rows(series, solve(self.confidences))

    def measure_draws(self) -> list[Row]:
        fitted = self.fitted
        combined, per_draw = jax.vmap(lambda x: fitted.each_draw(confidence=x))(self.confidences)
        rows = self.build_rows("Algorithm 2", combined)
        for seed in range(SEED_COUNT):
            interval = jax.tree.map(lambda values: values[:, seed], per_draw)  # noqa: B023
            rows += self.build_rows(f"seed {seed + 1}", interval)
        for i, level in enumerate(self.config.confidences):
            lowers, uppers = per_draw.lower[i], per_draw.upper[i]
            if np.isfinite(lowers).all():
                interval = apply_hoeffding_step(lowers, uppers, level)
                rows.append(self.build_row(f"Hoeffding step ({LABEL})", level, *interval))
            median = compute_run_percentile(per_draw.estimate[i], 0, 1, level)
            rows.append(self.build_median_row(f"median of runs ({LABEL})", level, median))
        return rows

    def build_median_row(self, series: str, confidence: float, lower: float) -> Row:
        return self.build_row(series, confidence, lower, np.inf, truth=self.truth["median"])

    def measure_nested(self) -> list[Row]:
        dataset, policy = self.relabel_rewards(self.dataset), self.policy
        options = self.build_options()
        options["draws"] = None if dataset.num_actions else NESTED_DRAWS
        radii = np.array([ATTACK_MU * self.task.sigma])
        solve = functools.partial(certify.nested_certificate, self.key, policy, dataset, radii)
        result = jax.vmap(lambda x: solve(confidence=x, **options))(self.confidences)
        # At least half of the episodes lie within twice the mean's distance from the ceiling.
        medians = np.maximum(2 * result.clean.lower - result.clean.ceiling, result.clean.floor)
        return self.build_rows("nested", result.clean, result.lower[:, 0]) + [
            self.build_median_row("median from the nested mean", *pair)
            for pair in zip(self.config.confidences, medians.tolist(), strict=True)
        ]

    def measure_crop(self) -> list[Row]:
        """Uses as many simulated episodes as the dataset has, independent of the truth's."""
        rollouts = self.load_or_simulate(self.crop_key, "crop", self.dataset.num_episodes)
        values = compute_episode_values(rollouts, self.task)
        steps = compute_rollout_length(self.task)
        extremes = [*self.task.reward_range, *[0] * self.task.can_terminate]
        floor, ceiling, rows = min(extremes), max(extremes), []
        for level in self.config.confidences:
            crop_mean = functools.partial(online.crop_mean, steps=steps, confidence=(1 + level) / 2)
            lower, bound = crop_mean(values, [0, ATTACK_MU], return_range=(floor, ceiling))
            upper = -crop_mean(-values, 0, return_range=(-ceiling, -floor))
            median = online.crop_percentile(values, 0, steps=steps, confidence=level)
            columns = {"estimate": values.mean(), "bound": bound}
            rows.append(self.build_row("CROP", level, lower, upper, **columns))
            rows.append(self.build_median_row("median by CROP", level, float(median)))
        return rows

    def measure_timing(self) -> list[Row]:
        options, rows = self.build_options(), []
        nested = functools.partial(certify.nested_certificate, radii=ATTACK_MU * self.task.sigma)
        for series, estimator, policy in (
            ("Algorithm 1", certify.algorithm1, self.policy.policy),
            ("Algorithm 3", functools.partial(certify.algorithm3, draws=TIMED_DRAWS), self.policy),
            ("nested", nested, self.policy),
        ):
            arguments = self.key, policy, self.dataset
            start_time = time.perf_counter()
            compiled = jax.jit(functools.partial(estimator, **options)).lower(*arguments).compile()
            row = {"series": series, "compile_seconds": time.perf_counter() - start_time}
            start_time = time.perf_counter()
            jax.block_until_ready(compiled(*arguments))
            rows.append(row | {"seconds": time.perf_counter() - start_time})
        return rows


_UNCACHED_FIELDS = ("study", "work", "out", "overwrite", "tasks")  # they do not affect a row
_METHODS: dict[str, Callable[[IntervalStudy], list[Row]]] = {
    "coindice": lambda study: study.solve_dice("CoinDICE"),
    "dualdice": lambda study: study.solve_dice("DualDICE", dice="dualdice"),
    "gendice": lambda study: study.solve_dice("GenDICE", dice="gendice"),
    "averaged": lambda study: study.solve_dice("the three, averaged first", draws=SEED_COUNT),
    "draws": IntervalStudy.measure_draws,
    "nested": IntervalStudy.measure_nested,
    "crop": IntervalStudy.measure_crop,
    "timing": IntervalStudy.measure_timing,
}
