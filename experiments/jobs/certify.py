"""Implements the command `experiments.certify`."""

import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from certify import Smoothed, observation_std
from certify.deployment import hash_denoiser, hash_leaves, hash_policy
from certify.registry import ESTIMATORS
from certify.result_file import POLICY_DIRECTORY, RESULT_FILE, Result, Run, write_result
from denoiser import Denoiser
from experiments.certification import common, ranking
from experiments.certification.collection import collect_for_policies, measure_observation_std
from experiments.certification.ensembles import EnsembleCache
from experiments.certification.offline import OfflineCertifier
from experiments.certification.online import OnlineCertifier
from experiments.configs import certify as certify_config
from experiments.configs.certify import is_online_only, list_methods, list_trusted_dimensions
from experiments.jobs.train import train_learner
from experiments.reporting import html_report, plots, text
from experiments.runtime import console, distributed, inputs, outputs
from experiments.runtime.compilation_cache import clear_caches_between
from offline_agents import Dataset, Environments, Policy, save_dataset
from offline_agents.checkpoints.storage import STATE_FILE
from offline_agents.files import atomic_write
from offline_agents.progress import report_progress

PLOT_FILE, REPORT_FILE, DATASET_FILE = "bounds.png", "report.html", "log.hdf5"


class _Candidate(NamedTuple):
    name: str | None  # None for the policy that this run trained
    policy: Policy
    policy_hash: str
    dataset: Dataset | None  # the episodes that it was not trained on


@dataclasses.dataclass
class _Trial:
    """One policy at one σ. The constructor validates the inputs of every method."""

    config: ConfigDict
    candidate: _Candidate
    sigma: float
    policy: Smoothed
    observation_size: int
    confidence: float
    ensembles: EnsembleCache

    def __post_init__(self) -> None:
        config, policy, dataset = self.config, self.policy, self.candidate.dataset
        arguments = certify_config.choose_radii(config), self.confidence
        methods = (method for method in list_methods(config) if ESTIMATORS[method].is_online)
        self.online = {name: OnlineCertifier(config, policy, *arguments, name) for name in methods}
        if dataset is not None:
            self.offline = OfflineCertifier(config, policy, dataset, *arguments, self.ensembles)

    def run(self, key: Array, method: str, label: str) -> Run:
        online = self.online.get(method)
        if not online:
            self.offline.prepare_ensemble(method)
        title = f"Compiling and running {method}{label} on {console.describe_device()}"
        details = online.description if online else self.offline.describe_method(method)
        with report_progress(f"{title}, {details}"):
            result = online.run(key) if online else self.offline.run(key, method)
        is_smoothed = ESTIMATORS[method].is_smoothed
        noise_std = np.multiply(self.policy.sigma, self.policy.unit) * is_smoothed
        name = self.candidate.name
        return result | {
            "method": method,
            "policy": name and inputs.resolve_path(name),
            "policy_hash": self.candidate.policy_hash,
            "sigma": self.sigma * is_smoothed,
            "noise_std": np.broadcast_to(noise_std, self.observation_size).tolist(),
        }


def run(config: ConfigDict) -> Result:
    with distributed.initialise_distributed(config) as host_config:
        return _run_on_host(host_config)


def _run_on_host(config: ConfigDict) -> Result:
    start_time = time.perf_counter()
    config, denoiser = inputs.resolve_denoiser(config)
    certify_config.require_dataset(config)
    directory = outputs.choose_directory(config, "certify", *_list_output_files(config))
    collect_key, estimate_key = jax.random.split(jax.random.key(config.seed))
    candidates, dataset, notes = _prepare_inputs(collect_key, config, denoiser, directory)
    unit, size = _compute_unit(collect_key, config, dataset, candidates[0].policy)
    result = _run_trials(estimate_key, config, candidates, denoiser, unit, size, directory)
    result |= {
        "policy_options": inputs.get_policy_options(config) if config.policy else {},
        "log": config.dataset and inputs.resolve_path(config.dataset),
        "log_hash": hash_leaves(dataset) if dataset else None,
        "log_notes": notes,
        "denoiser": config.denoiser and inputs.resolve_path(config.denoiser),
        "denoiser_hash": hash_denoiser(denoiser) if denoiser else None,
        "trusted_dimensions": list(list_trusted_dimensions(config)),
        "time_limit": _find_time_limit(dataset) if dataset else None,
        "device": console.describe_device(),
        "seconds": time.perf_counter() - start_time,
    }
    result["claim"] = text.format_claim(result)
    result["assumptions"] = text.list_assumptions(result)
    result["failure"] = text.describe_unmet_requirement(result)
    _write_outputs(result, directory, config.overwrite)
    return result


def _find_time_limit(dataset: Dataset) -> int | None:
    """Returns the maximum episode length, if most truncated episodes end there."""
    lengths, is_truncated = dataset.episode_lengths(), np.asarray(dataset.is_episode_truncated)
    count_at_limit = np.sum(lengths[is_truncated] == lengths.max())
    return int(lengths.max()) if count_at_limit > max(is_truncated.sum() / 2, 1) else None


def _list_output_files(config: ConfigDict) -> list[str]:
    files = [RESULT_FILE, PLOT_FILE, REPORT_FILE]
    if not config.dataset and not is_online_only(config):
        files.append(DATASET_FILE)
    if not config.policy:
        files.append(f"{POLICY_DIRECTORY}/{STATE_FILE}")
    return files


def _prepare_inputs(
    key: Array, config: ConfigDict, denoiser: Denoiser | None, directory: Path
) -> tuple[list[_Candidate], Dataset | None, list[str]]:
    """Returns the policies, the dataset and the reader's notes. Creates any missing input."""
    names = inputs.parse_paths(config.policy)
    policies = {name: inputs.read_policy(config, name) for name in names}
    hashes = {name: hash_policy(policy, name) for name, policy in policies.items()}
    dataset, notes = inputs.read_dataset_with_notes(config) if config.dataset else (None, [])
    console.print_status(*notes)
    if not is_online_only(config):
        if dataset is None or not policies:
            console.print_status(f"Device: {console.describe_device()}")
        if dataset is None:
            dataset = collect_for_policies(key, config, list(policies.values()), denoiser)
            save_dataset(directory / DATASET_FILE, dataset, overwrite=config.overwrite)
        if not policies:
            candidate = _train_candidate(config, dataset, directory / POLICY_DIRECTORY)
            return [candidate], candidate.dataset, notes

    def make_candidate(name: str) -> _Candidate:
        offline_dataset = None if is_online_only(config) else dataset
        held_out = offline_dataset and inputs.select_held_out(offline_dataset, config, name)
        return _Candidate(name, policies[name], hashes[name], held_out)

    return list(map(make_candidate, policies)), dataset, notes


def _train_candidate(config: ConfigDict, dataset: Dataset, directory: Path) -> _Candidate:
    train_set, held_out = dataset.split(config.train.train_share, config.seed)
    name = config.dataset or DATASET_FILE
    policy = train_learner(config.train, train_set, name, directory, config.seed, config.overwrite)
    return _Candidate(None, policy, hash_policy(policy, directory), held_out)


def _run_trials(
    key: Array,
    config: ConfigDict,
    candidates: list[_Candidate],
    denoiser: Denoiser | None,
    unit: Any,
    size: int,
    directory: Path,
) -> Result:
    """Runs the first method on every policy and σ, and other methods on the best pair only."""
    method, *other_methods = dict.fromkeys(list_methods(config))
    sigmas = certify_config.to_list(config.sigma)[: None if ESTIMATORS[method].is_smoothed else 1]
    confidence = 1 - (1 - config.confidence) / (len(candidates) * len(sigmas))

    ensembles = EnsembleCache(config, directory)

    def make_trial(candidate: _Candidate, sigma: float) -> _Trial:
        policy = common.smooth_policy(config, candidate.policy, denoiser, sigma, unit, size)
        return _Trial(config, candidate, sigma, policy, size, confidence, ensembles)

    def run_trial(trial: _Trial, method: str) -> Run:
        label = f" for {trial.candidate.name}" if len(candidates) > 1 else ""
        label += f" at sigma {trial.sigma:g}" if len(sigmas) > 1 else ""
        return trial.run(key, method, label)

    # Every trial is validated before any of them runs.
    trials = [[make_trial(candidate, sigma) for sigma in sigmas] for candidate in candidates]
    runs = [[run_trial(trial, method) for trial in group] for group in clear_caches_between(trials)]
    result = ranking.assemble_result(config, runs)
    group = next(x for x in trials if x[0].candidate.policy_hash == result["policy_hash"])
    best = next((trial for trial in group if trial.sigma == result["sigma"]), group[0])
    return result | {"second_opinions": [run_trial(best, method) for method in other_methods]}


def _write_outputs(result: Result, directory: Path, overwrite: bool) -> None:
    write_result(directory, result, overwrite)
    plots.save_figure(plots.plot_bounds(result), directory / PLOT_FILE, overwrite, dpi=150)
    report = html_report.render_report(result)
    with atomic_write(directory / REPORT_FILE, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(report, "utf-8", errors="backslashreplace")
    print(text.render_result(result))
    print(f"\nWrote {RESULT_FILE}, {PLOT_FILE} and {REPORT_FILE} to {directory}.")


def _compute_unit(
    key: Array, config: ConfigDict, dataset: Dataset | None, policy: Policy
) -> tuple[Any, int]:
    """Returns the unit of σ and of the radii, and the observation size."""
    is_smoothed = any(method.is_smoothed for method in certify_config.get_methods(config))
    is_std_unit = config.sigma_unit == "std" and is_smoothed
    trusted = list_trusted_dimensions(config)
    if dataset is not None:
        return observation_std(dataset, trusted) if is_std_unit else 1.0, dataset.observation_size
    settings = ConfigDict(config.collect.to_dict() | {"env": config.env or config.collect.env})
    unit = measure_observation_std(key, settings, policy, trusted) if is_std_unit else 1.0
    return unit, Environments(settings.env, 1).observation_size
