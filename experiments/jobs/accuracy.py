"""Implements the command `experiments.accuracy`."""

import time

import jax
import numpy as np
from ml_collections import ConfigDict

from certify import Smoothed, Status
from experiments.certification.collection import collect_dataset
from experiments.certification.offline import OfflineCertifier
from experiments.configs import certify
from experiments.runtime import inputs
from experiments.runtime.compilation_cache import clear_caches_between
from offline_agents import Environments, rollout
from offline_agents.environments.vector import choose_environment_count
from offline_agents.progress import report_progress

SIMULATED_STEPS = 700  # the discount leaves under 0.1% of the value to later steps


def run(config: ConfigDict) -> None:
    policy = inputs.read_policy(config, config.policy)
    settings = certify.get_config()
    settings.update(method=config.method, interval=config.interval)
    smoothed = Smoothed(policy, config.sigma)
    env, episode_count = config.collect.env, config.simulated_episodes
    truth_key, datasets_key = jax.random.split(jax.random.key(config.seed))
    environments = Environments(env, choose_environment_count(env, episode_count), SIMULATED_STEPS)
    with report_progress(f"Simulating {episode_count:,} episodes"):
        rollouts = rollout(truth_key, smoothed, environments, episodes=episode_count)
    values = (1 - settings.discount) * rollouts.episode_returns(settings.discount)
    truth = values.mean()
    print(f"Simulated value {truth:.4g} +/- {values.std(ddof=1) / len(values) ** 0.5:.2g}")

    intervals: dict[str, list] = {}
    sizes = [int(size) for size in config.sizes for _ in range(config.logs)]
    for index, size in enumerate(clear_caches_between(sizes, interval=1)):
        collect_key, estimate_key = jax.random.split(jax.random.fold_in(datasets_key, index))
        dataset = collect_dataset(collect_key, config.collect, policy, size)
        certifier = OfflineCertifier(settings, smoothed, dataset, (0.0,), settings.confidence)
        for method in certify.list_methods(settings):
            start_time, name = time.perf_counter(), f"{size:,} steps, {method}"
            interval = jax.device_get(certifier.compute_interval(estimate_key, method))
            estimate, lower, upper = interval.estimate, interval.lower, interval.upper
            intervals.setdefault(name, []).append((estimate, lower, upper))
            print(
                f"{name}: estimate {estimate:.4g} (error {estimate - truth:+.2g}), interval "
                f"[{lower:.4g}, {upper:.4g}], {Status(int(interval.status)).name.lower()}, "
                f"{time.perf_counter() - start_time:.0f} s with compilation",
                flush=True,
            )
    for name, rows in intervals.items() if config.logs > 1 else ():
        estimates, lower, upper = np.transpose(rows)
        is_covered = np.isfinite(lower) & (lower <= truth) & (truth <= upper)
        print(
            f"{name}: covered in {is_covered.sum()} of {config.logs} datasets, median width "
            f"{np.median(upper - lower):.3g}, worst error {np.abs(estimates - truth).max():.2g}"
        )
