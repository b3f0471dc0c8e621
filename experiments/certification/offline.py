"""Certifies one policy at one σ from a dataset."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from ml_collections import ConfigDict

import certify
from certify import Certificate, Interval, Smoothed
from certify.importance.estimators import check_probabilities
from certify.registry import ESTIMATORS
from certify.result_file import Run
from certify.validation import MIN_EPISODES, check_inputs
from experiments.certification import common
from experiments.certification.common import encode_float, encode_floats
from experiments.certification.ensembles import (
    EnsembleCache,
    measure_errors,
    select_training_episodes,
)
from experiments.certification.values import compute_episode_values
from experiments.configs.certify import get_methods, list_methods
from experiments.runtime import console
from offline_agents import Dataset, Dynamics


def _choose_functions(config: ConfigDict, dataset: Dataset) -> Any:
    """Returns the nested certificate's function class, with no ensemble attached yet."""
    if config.functions == "tabular":
        return certify.Tabular.of(dataset)
    if config.functions == "linear":
        return certify.Linear()
    if config.functions == "neural":  # `fit_steps` and `networks` then apply only to Neural
        model = certify.ModelBased(environments=config.environments, rounds=config.rounds)
        return certify.Neural(config.fit_steps, networks=config.networks, model=model)
    learner = Dynamics(members=config.networks, steps=config.fit_steps)
    model = certify.ModelBased(learner, environments=config.environments, rounds=config.rounds)
    is_requested = config.functions == "model" or config.dynamics
    return model if is_requested else certify.choose_functions(dataset, model)


@dataclasses.dataclass
class OfflineCertifier:
    """Runs the offline methods. The constructor validates all inputs before any fitting."""

    config: ConfigDict
    policy: Smoothed
    dataset: Dataset
    radii: tuple[float, ...]
    confidence: float
    ensembles: EnsembleCache | None = None
    reward_error: dict[str, Any] | None = dataclasses.field(init=False, default=None)
    _fits: dict[str, Any] = dataclasses.field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        common.check_dataset(self.config, self.policy, self.dataset)
        reward = np.asarray(self.dataset.reward)
        self.reward_range = self.config.reward_range or (reward.min(), reward.max())
        self.ensembles = self.ensembles or EnsembleCache(self.config)
        if self.config.dynamics:
            self.dataset = select_training_episodes(self.dataset, self.config.dynamics)
        else:
            self._subsample_dataset()
        check_inputs(self.policy, self.dataset)
        if any(method.needs == "probabilities" for method in get_methods(self.config)):
            check_probabilities(self.dataset)
        logged = self.dataset
        if self.config.rewards == "linear":
            self._relabel_rewards()
        self.functions = _choose_functions(self.config, self.dataset)
        common.check_dataset(self.config, self.policy, logged, self.functions.is_exact)

    def _subsample_dataset(self) -> None:
        """Training samples only a few million transitions, so more would mostly cost memory."""
        original, limit = self.dataset, self.config.max_transitions
        limit = max(limit, 10 * MIN_EPISODES * original.num_transitions // original.num_episodes)
        self.dataset = original.subsample(limit, self.config.seed)
        if self.dataset is not original:
            console.print_status(
                f"Using a random {self.dataset.num_episodes:,} of {original.num_episodes:,} "
                "episodes. Raise max_transitions to use more."
            )

    def _relabel_rewards(self) -> None:
        key = jax.random.key(self.config.seed)
        model = certify.fit_linear_rewards(key, self.dataset, self.config.reward_features)
        self.dataset = model.relabel(self.dataset)
        self.reward_error = encode_floats(model.error)

    def _select_functions(self, name: str) -> Any:
        """A method that fits Q networks uses the dynamics model only as a check."""
        method, functions = ESTIMATORS[name], self.functions
        is_fitting = "model" not in method.functions and method.needs == "dataset"
        if is_fitting and isinstance(functions, certify.ModelBased):
            return certify.Neural(
                self.config.fit_steps, None, self.config.networks, model=functions
            )
        return functions

    def prepare_ensemble(self, method: str) -> None:
        """Trains or loads the dynamics ensemble, if `method` needs one."""
        functions, entry = self.functions, ESTIMATORS[method]
        is_neural = isinstance(functions, certify.Neural)
        model = functions.model if is_neural else functions
        is_simulated = self.config.check_support or ("model" in entry.functions and not is_neural)
        is_needed = is_simulated and "dynamics" in entry.fields
        if not is_needed or not isinstance(model, certify.ModelBased) or model.ensemble is not None:
            return
        assert self.ensembles is not None
        model = model.replace(ensemble=self.ensembles.get_ensemble(model.learner, self.dataset))
        self.functions = functions.replace(model=model) if is_neural else model

    def describe_method(self, method: str) -> str:
        kind = self._select_functions(method).name
        return f"with functions={kind} and {self.dataset.num_transitions:,} transitions"

    def build_options(self, method: str) -> dict[str, Any]:
        self.prepare_ensemble(method)
        names = "discount", "can_terminate", "check_support", "draws", *ESTIMATORS[method].options
        options = {name: self.config[name] for name in names if self.config[name] is not None}
        if not self.dataset.relabelled:  # predicted rewards can leave the true range
            options["reward_range"] = self.reward_range
            options["is_range_assumed"] = self.config.reward_range is None
        options["functions"] = self._select_functions(method)
        return options | {"confidence": self.confidence}

    def run_nested(
        self, estimator: Any, key: Array, method: str = "nested", **overrides: Any
    ) -> Any:
        options = self.build_options(method) | overrides
        with certify.all_devices():
            return jax.device_get(estimator(key, self.policy, self.dataset, self.radii, **options))

    def _fit_once(self, name: str, fit: Callable[[], Any]) -> Any:
        """Caches a fit that several methods share."""
        if name not in self._fits:
            self._fits[name] = fit()
        return self._fits[name]

    def _certify_mean(self, key: Array, name: str) -> Any:
        key, estimator = jax.random.split(key, 3)[0], ESTIMATORS[name].load_function()
        return self._fit_once(name, lambda: self.run_nested(estimator, key, name))

    def compute_interval(self, key: Array, name: str) -> Interval:
        method, options = ESTIMATORS[name], self.build_options(name)
        policy = self.policy if method.is_smoothed else self.policy.policy
        if method.solver is not None:
            solver = {x: options.pop(x) for x in method.options} | dict(method.solver)
            fit = functools.partial(certify.fit_problem, key, policy, self.dataset, **options)
            fitted, algorithm = self._fit_once("dice", fit), solver.pop("algorithm")
            return fitted.each_draw(**solver)[0] if algorithm == 2 else fitted.mean_policy(**solver)
        has_same_fit = options["functions"] is self.functions
        if method.reuses and has_same_fit and "nested" in list_methods(self.config):
            certificate = self._certify_mean(key, "nested")
            if method.reuses == "clean":
                return certificate.clean
            options["critic"] = certificate.critic
        return method.load_function()(key, policy, self.dataset, **options)

    def run(self, key: Array, method: str) -> Run:
        config, entry = self.config, ESTIMATORS[method]
        if not entry.takes_radii:
            with certify.all_devices():
                interval = jax.device_get(self.compute_interval(key, method))
            lifted = certify.lift(interval, np.array(self.radii))
            return self._summarise_run(method, *jax.device_get((lifted, interval)))
        _, tail_key, survival_key = jax.random.split(key, 3)
        result = self.summarise_nested(self._certify_mean(key, method), method)
        if config.quantiles and "quantiles" in entry.fields:
            tails = self.run_nested(certify.tail_certificates, tail_key, levels=config.quantiles)
            for name, tail in vars(tails).items():
                for level, lower in zip(config.quantiles, tail.lower.T, strict=True):
                    withheld = common.withhold_vacuous(lower, tail.status, *result["value_range"])
                    result["others"][f"{name} {level:g}"] = common.build_rows(self.radii, *withheld)
        if (steps := config.survival) and "survival" in entry.fields:
            survival = self.run_nested(certify.survival_certificate, survival_key, steps=steps)
            rows = common.build_rows(self.radii, survival.lower, survival.status)
            result["others"][f"survival {steps}"] = rows
        return result

    def _measure_model_errors(self) -> dict[str, Any] | None:
        model = getattr(self.functions, "model", self.functions)
        ensemble = getattr(model, "ensemble", None)
        return ensemble and measure_errors(ensemble, self.dataset)

    def summarise_nested(self, certificate: Any, method: str = "nested") -> Run:
        result = self._summarise_run(method, certificate, certificate.clean)
        for index, row in enumerate(result["certificates"]):
            row["estimate"] = encode_float(certificate.estimate[index])
            row["diagnostics"] = encode_floats(certificate.diagnostics, index)
        return result

    def _summarise_run(self, method: str, bounds: Certificate, interval: Interval) -> Run:
        sample_size = interval.effective_episodes
        clean: Any = {x: encode_float(getattr(interval, x)) for x in ("estimate", "lower", "upper")}
        return {
            "kind": bounds.claim,
            "guarantee": bounds.guarantee,
            "functions": self._select_functions(method).name,
            "model_errors": self._measure_model_errors(),
            "dataset": self.dataset.summary(),
            "has_given_starts": self.dataset.custom_start_states is not None,
            "log_value": compute_episode_values(self.dataset, self.config).mean(),
            "clean": clean | common.describe_status(interval.status),
            "certificates": common.build_rows(self.radii, bounds.lower, bounds.status),
            "others": {},
            "effective_episodes": None if sample_size is None else encode_float(sample_size),
            "reward_model_error": self.reward_error,
            "value_range": [encode_float(interval.floor), encode_float(interval.ceiling)],
            "diagnostics": encode_floats(interval.diagnostics),
        }
