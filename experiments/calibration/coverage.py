"""Runs the selected methods on one dataset's cases, and pairs each bound with the true value."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from certify.registry import ESTIMATORS
from experiments.calibration.artifacts import Artifacts, make_key
from experiments.certification.ensembles import EnsembleCache
from experiments.certification.offline import OfflineCertifier
from experiments.configs.calibration_grid import RADIUS_FRACTION, Case, DatasetSpec
from experiments.configs.certify import list_methods
from experiments.runtime.artifact_cache import Row
from offline_agents import Dataset, Dynamics
from offline_agents.checkpoints.storage import build_run_settings


def select_cases(artifacts: Artifacts, spec: DatasetSpec) -> list[Case]:
    config = artifacts.config
    return [
        case
        for case in spec.cases
        if (config.sigmas is None or case.sigma in config.sigmas)
        and (spec.is_own_policy(case.policy) or not config.own_policy_only)
    ]


def measure_dataset(artifacts: Artifacts, spec: DatasetSpec) -> Iterator[Row]:
    """Yields a row for each case, method and radius. Cached artifacts are reused."""
    config, cache = artifacts.config, artifacts.cache

    @functools.cache
    def load_inputs() -> tuple[Dataset, EnsembleCache]:
        dataset = artifacts.load_certification_dataset(spec)
        learner: Any = Dynamics().configure(dataset)
        name, arguments = f"dynamics {spec.name}", (learner, dataset, learner.steps, config.seed)
        cache.load_or_train(name, *arguments)
        settings = artifacts.make_settings(spec, 0.0)
        directory = cache.get_path(name, build_run_settings(*arguments))
        settings.update(dynamics=str(directory), seed=config.seed)
        return dataset, EnsembleCache(settings)

    @functools.lru_cache(maxsize=1)  # so that a case's methods share their fits
    def make_certifier(case: Case, radii: tuple[float, ...]) -> OfflineCertifier:
        settings = artifacts.make_settings(spec, case.sigma)
        settings.update(method=config.method, functions=config.functions)
        dataset, ensembles = load_inputs()
        policy = artifacts.load_smoothed_policy(spec, case)
        return OfflineCertifier(settings, policy, dataset, radii, settings.confidence, ensembles)

    def compute_bounds(case: Case, radii: tuple[float, ...], method: str) -> list[Any]:
        horizon = artifacts.make_settings(spec, 0.0).horizon
        if horizon and "horizon" not in ESTIMATORS[method].options:
            return [{"lower": None, "status": "invalid_input"}] * len(radii)
        result = make_certifier(case, radii).run(make_key(spec.name, case, config.seed), method)
        first, *others = result["certificates"]
        clean = {"estimate": result["clean"]["estimate"], "diagnostics": result["diagnostics"]}
        return [clean | first, *others]

    for case, method in itertools.product(select_cases(artifacts, spec), list_methods(config)):
        truth = artifacts.compute_truth(spec, case)
        is_attacked = config.attacked and truth["attacks"]
        radii = (0.0, RADIUS_FRACTION * case.sigma) if is_attacked else (0.0,)
        cache_key = [case, radii, config.functions, config.seed]
        measure = functools.partial(compute_bounds, case, radii, method)
        bounds = cache.load_or_measure(f"{method} {spec.name} {case.sigma:g}", cache_key, measure)
        for radius, bound in zip(radii, bounds, strict=True):
            # An attacker may also do nothing.
            values = [truth["clean"], *(truth["attacks"].values() if radius else ())]
            worst = min(values, key=lambda value: value["value"])
            yield {
                "method": method,
                "dataset": spec.name,
                "half": spec.half,
                "is_own_agent": spec.is_full_size and case.policy == f"agent:{spec.source}",
                **case._asdict(),
                "radius": radius,
                "truth": worst["value"],
                "truth_error": worst["error"],
                "random_play": truth["random_play"],
                **{key: bound.get(key) for key in ("estimate", "lower", "status", "diagnostics")},
            }
