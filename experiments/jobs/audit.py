"""Implements the command `experiments.audit`."""

import copy
import time
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from scipy import stats

from certify import nested_certificate, observation_std
from certify.result_file import RESULT_FILE
from experiments.certification import common, simulated_values
from experiments.certification.collection import collect_for_policies
from experiments.certification.offline import OfflineCertifier
from experiments.certification.online import OnlineCertifier
from experiments.configs.certify import choose_radii, list_methods, list_trusted_dimensions, to_list
from experiments.reporting import plots, text
from experiments.runtime import console, inputs, outputs
from experiments.runtime.compilation_cache import clear_caches_between
from offline_agents import Environments, InputError, fit_critic, load_critic, rollout
from offline_agents.progress import report_progress

FORMAT_VERSION = 1
PLOT_FILE = "audit.png"
TOLERANCE = 3  # standard errors by which a certificate may exceed an attacked value
ENVIRONMENT_COUNT = 64


def run(config: ConfigDict) -> dict[str, Any]:
    start_time = time.perf_counter()
    directory = outputs.choose_directory(config, "audit", RESULT_FILE, PLOT_FILE)
    config, denoiser = inputs.resolve_denoiser(copy.deepcopy(config))
    [method] = list_methods(config)
    config.collect.env = config.env or config.collect.env
    data_key, rollout_key, random_key, attack_key = jax.random.split(jax.random.key(config.seed), 4)
    base_policy = inputs.read_policy(config, config.policy)
    radii, [sigma] = choose_radii(config), to_list(config.sigma)

    def get_dataset(index: int) -> Any:
        if config.dataset:
            return inputs.select_held_out(inputs.read_dataset(config), config, config.policy)
        key = jax.random.fold_in(data_key, 2 * index)
        collection_denoiser = denoiser if method == "nested" else None
        return collect_for_policies(key, config, [base_policy], collection_denoiser)

    dataset = get_dataset(0)  # fixes the unit, so that every dataset certifies the same agent
    if dataset.custom_start_states is not None:
        raise InputError("dataset has custom start states, unlike the simulator. Use another one.")
    trusted, size = list_trusted_dimensions(config), dataset.observation_size
    unit = observation_std(dataset, trusted) if config.sigma_unit == "std" else 1.0
    policy = common.smooth_policy(config, base_policy, denoiser, sigma, unit, size)
    online = OnlineCertifier(config, policy, radii, config.confidence, "policy_smoothing")
    runs = []
    for index in clear_caches_between(range(config.logs)):
        key = jax.random.fold_in(data_key, 2 * index + 1)
        if method != "nested":
            with report_progress(f"Certifying from rollouts, {index + 1} of {config.logs}"):
                runs.append(online.run(key))
            continue
        current = get_dataset(index) if index else dataset
        offline = OfflineCertifier(config, policy, current, radii, config.confidence)
        offline.prepare_ensemble(method)
        title = f"Certifying dataset {index + 1} of {config.logs}"
        with report_progress(f"{title}, {offline.describe_method(method)}"):
            certificate = offline.run_nested(nested_certificate, key)
        runs.append(offline.summarise_nested(certificate))
        console.print_status(f"  lower bounds: {np.array2string(certificate.lower, precision=4)}")
        if index == 0:
            critic = certificate.critic
    if method != "nested":
        critic = load_critic(config.policy) or fit_critic(data_key, base_policy, dataset)

    environments = Environments(config.collect.env, ENVIRONMENT_COUNT, online.step_count)
    with report_progress(f"Simulating {config.episodes:,} episodes without an attack"):
        rollouts = rollout(rollout_key, policy, environments, episodes=config.episodes)
        random_value = simulated_values.simulate_random_policy(random_key, config, environments)
    clean = simulated_values.compute_mean_value(rollouts, config)
    attacked = simulated_values.simulate_attacks(
        attack_key, config, policy, environments, critic, clean
    )
    result = {
        "format_version": FORMAT_VERSION,
        "method": method,
        "radii": radii,
        "noise_std": np.broadcast_to(policy.sigma * unit, size).tolist(),
        "clean": clean,
        "random_play": random_value,
        "attacks": attacked,
        "baselines": {
            name: online.compute_bound(name, rollouts).tolist()
            for name in ("policy_smoothing", "crop_mean")
            if name != method
        },
        "logs": runs,
    }
    result |= summarise_audit(result, config.confidence)
    result = outputs.save_result(directory / RESULT_FILE, result, config, start_time)
    plots.plot_audit(directory / PLOT_FILE, result, config.overwrite)
    print(f"{text.render_audit(result)}\n\nWrote {RESULT_FILE} and {PLOT_FILE} to {directory}.")
    return result


def summarise_audit(result: dict[str, Any], confidence: float) -> dict[str, Any]:
    """Returns coverage and tightness at each radius, and a failure if too many bounds broke."""
    lower = np.array([[x["lower"] for x in run["certificates"]] for run in result["logs"]], float)
    values, errors = (
        np.array([[row[name] for row in rows] for rows in result["attacks"].values()])
        for name in ("value", "error")
    )
    worst_values = values.min(axis=0)
    random_value = result["random_play"]["value"]
    violations = np.sum(lower > (values + TOLERANCE * errors).min(axis=0), axis=0)
    max_violations = min(stats.binom.ppf(0.95, len(lower), 1 - confidence), len(lower) - 1)
    mean_bounds = np.ma.masked_invalid(lower).mean(axis=0).filled(np.nan)

    def compute_scores(bounds: Any) -> list[float | None]:
        with np.errstate(all="ignore"):
            percentages = 100 * (np.array(bounds) - random_value) / (worst_values - random_value)
        return [common.encode_float(x) for x in percentages]

    failure = None
    if violations.max() > max_violations:
        failure = (
            f"An attack broke the certificate of {violations.max()} of {len(lower)} "
            f"dataset(s) at radius {result['radii'][violations.argmax()]:g}. Do not rely on it."
        )
    return {
        "certificate": [common.encode_float(x) for x in mean_bounds],
        "strongest_attack": worst_values.tolist(),
        "certified_logs": np.isfinite(lower).sum(axis=0).tolist(),
        "coverage": np.mean(~(lower > worst_values), axis=0).tolist(),
        "broken_logs": violations.tolist(),
        "scores": {
            result["method"]: compute_scores(mean_bounds),
            **{name: compute_scores(bounds) for name, bounds in result["baselines"].items()},
        },
        "failure": failure,
    }
