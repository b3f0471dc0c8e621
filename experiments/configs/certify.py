"""Presets for `experiments.certify`."""

import collections
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from certify.registry import ESTIMATORS, Method
from experiments.configs import collect, fields, train
from offline_agents import InputError

# Reacher's reward range is exact. The locomotion tasks' ranges assume a maximum speed.
_TASKS: dict[str, dict[str, Any]] = {
    "reacher": {"sigma": 0.1, "reward_range": (-2.5, 0.0), "can_terminate": False},
    "hopper": {"sigma": 0.1, "reward_range": (-2.0, 10.0)},
    "walker2d": {"sigma": 0.1, "reward_range": (-4.0, 15.0)},
    "halfcheetah": {"sigma": 0.05, "reward_range": (-6.0, 20.0), "can_terminate": False},
}
PRESETS = ("custom", "cartpole", *_TASKS)
# These fields change what is certified, so every requested method must accept them.
_CLAIM_FIELDS = ("rewards", "start_states", "denoiser", "horizon", "norm", "budget")
NESTED_MUS = (0, 0.1, 0.25, 0.5)  # the default radii, as μ = radius / σ
LIFTED_MUS = (0, 0.01, 0.05, 0.1, 0.25)
SEARCH_COUNT = 8  # evenly spaced radii that are added when `require` is set


def get_config(name: str = "custom") -> ConfigDict:
    config = ConfigDict(
        {
            **{k: x for method in ESTIMATORS.values() for k, x in method.options.items()},
            **fields.make_dataset_fields(),
            "policy": fields.make_untyped_field(None),
            **fields.make_policy_fields(),
            "method": fields.make_untyped_field("nested"),
            "sigma": fields.make_untyped_field(0.1),
            "sigma_unit": "raw",
            "discount": 0.99,
            "confidence": 0.95,
            "require": placeholder(float),
            "reward_range": placeholder(tuple),
            "can_terminate": True,
            "functions": "auto",
            "networks": 5,
            "environments": 16,
            "max_transitions": 1_000_000,
            "check_support": True,
            "rewards": "logged",
            "episodes": 1000,
            **fields.make_optional_fields(str, "denoiser", "dynamics", "env"),
            **fields.make_optional_fields(tuple, "sigma_per_dimension", "radii", "quantiles"),
            **fields.make_optional_fields(int, "horizon", "survival", "draws"),
            **fields.make_optional_fields(int, "fit_steps", "rounds", "reward_features"),
            **fields.make_run_fields(),
            "collect": collect.make_behaviour_config(name, transitions=100_000),
            "train": train.make_training_config(),
        }
    )
    config.train.train_share = 0.3
    # The tightest bounds come from the policy itself, with noise at and slightly above sigma.
    config.collect.update(noise_unit="sigma", observation_noise=(1, 1, 1.5, 2), random_share=0.0)
    config.collect.action_noise = (0.0, 0.01, 0.02, 0.05)
    if name == "cartpole":
        config.reward_range = (1.0, 1.0)
        config.collect.action_noise = (0.02, 0.05, 0.1, 0.3)
        config.train.steps = 10_000
        config.train.agent.update(hidden=(64, 64), learning_rate=1e-3, threshold=0.9)
    elif name in _TASKS:
        config.update(_TASKS[name], sigma_unit="std", policy=f"{name}-expert")
        config.collect.update(transitions=200_000)
        if name == "halfcheetah":
            config.collect.time_limit = 330  # at 250 steps, some episodes are still accelerating
    return config.lock()


def to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def list_methods(config: ConfigDict) -> list[str]:
    """Returns the method names. The first gives the certificate; the rest are for comparison."""
    return [name.strip() for item in to_list(config.method) for name in str(item).split(",")]


def get_methods(config: ConfigDict) -> list[Method]:
    return [ESTIMATORS[name] for name in list_methods(config)]


def is_online_only(config: ConfigDict) -> bool:
    return all(method.is_online for method in get_methods(config))


def list_trusted_dimensions(config: ConfigDict) -> tuple[int, ...]:
    """Returns the observation dimensions that are neither attacked nor smoothed."""
    return tuple(i for i, factor in enumerate(config.sigma_per_dimension or ()) if factor == 0)


def choose_radii(config: ConfigDict) -> tuple[float, ...]:
    mus = NESTED_MUS if get_methods(config)[0].takes_radii else LIFTED_MUS
    sigma = min(to_list(config.sigma)) * min(filter(None, config.sigma_per_dimension or [1]))
    radii = config.radii or sorted({float(f"{mu * sigma:.12g}") for mu in mus})
    if config.require is None:
        return tuple(radii)
    search_radii = (float(f"{max(radii) * i / SEARCH_COUNT:.6g}") for i in range(SEARCH_COUNT))
    return tuple(sorted({*radii, *search_radii}))


def check_config(config: ConfigDict) -> None:
    is_known = list_methods(config) and set(list_methods(config)) <= ESTIMATORS.keys()
    fields.require(is_known, config, "method", f"one of {', '.join(ESTIMATORS)}")
    if any(method.is_online for method in get_methods(config)):
        fields.require_value(config, "policy", "POLICY.onnx")
        if not config.collect.env:
            fields.require_value(config, "env", "CartPole-v1")
    # A denoiser with memory is certified from rollouts, which is known only once it is loaded.
    if not (config.denoiser and config.env):
        require_dataset(config)
    check_option_values(config)


def require_dataset(config: ConfigDict) -> None:
    if not is_online_only(config) and not config.collect.env:  # with env, the job creates them
        fields.require_value(config, "dataset", "DATASET.hdf5")
        fields.require_value(config, "policy", "POLICY.onnx")


def check_option_values(config: ConfigDict) -> None:
    fields.require_choices(config, sigma_unit=("raw", "std"), norm=("l2", "linf"))
    fields.require_choices(config, budget=("step", "total"))
    fields.require_choices(config, functions=("auto", "model", "neural", "linear", "tabular"))
    fields.require_choices(config, divergence=("kl", "chi2"), weights=("episode", "transition"))
    fields.require_choices(config, draw_bound=("student", "hoeffding"))
    fields.require_choices(config, interval=("t", "bootstrap", "hoeffding", "bernstein"))
    fields.require_choices(config, rewards=("logged", "linear"))
    _check_method(config)
    _check_noise(config)
    fields.require(config.algorithm in (2, 3), config, "algorithm", "2 or 3")
    min_draws = 2 if config.algorithm == 2 else max(x.min_draws for x in get_methods(config))
    fields.require_at_least(config, draws=min_draws, fit_steps=1, networks=2, correction=0)
    fields.require_at_least(config, horizon=1, survival=1, episodes=2, budget_levels=1)
    fields.require_at_least(config, reward_features=1, max_transitions=1, environments=2, rounds=1)
    if config.reward_features:
        fields.require(config.rewards == "linear", config, "rewards", "linear with reward_features")
    is_valid = 0 <= config.discount < 1 or (config.discount == 1 and config.horizon)
    fields.require(is_valid, config, "discount", "at least 0 and below 1, or 1 with a horizon")
    fields.require_confidence(config)
    if (levels := config.quantiles) is not None:
        is_valid = levels and all(0 < level < 1 for level in levels)
        fields.require(is_valid, config, "quantiles", "between 0 and 1, such as '(0.1,0.5)'")
        is_single = len(levels) == 1 or all(x.claim != "quantile" for x in get_methods(config))
        fields.require(is_single, config, "quantiles", "one level for crop_percentile")
    if (reward_range := config.reward_range) is not None:
        is_ordered = len(reward_range) == 2 and reward_range[0] <= reward_range[1]
        fields.require(is_ordered, config, "reward_range", "'(lowest,highest)'")
    fields.check_run_fields(config)
    fields.require_at_least(config.collect, transitions=1)
    collect.check_behaviour(config.collect, units=("raw", "std", "sigma"))
    train.check_training(config.train)
    if config.start_states or config.dynamics:
        fields.require_value(config, "dataset", "DATASET")
    if config.denoiser:
        fields.require_value(config, "policy", "POLICY.onnx")
    if not config.policy:
        fields.require(config.train.train_share < 1, config.train, "train_share", "below 1")


def _check_method(config: ConfigDict) -> None:
    """Setting a field that the requested methods do not accept is an error, never ignored."""
    defaults, methods = get_config(), list_methods(config)
    changed: dict[str, list[str]] = collections.defaultdict(list)
    for name, method in ESTIMATORS.items():
        for field in sorted(x for x in method.accepted_fields if config[x] != defaults[x]):
            changed[field].append(name)
        if config.functions in method.functions:
            changed["functions"].append(name)
    for field, accepting in changed.items():
        rejecting = [method for method in methods if method not in accepting]
        if rejecting and (rejecting == methods or field in (*_CLAIM_FIELDS, "functions")):
            raise InputError(
                f"{field}={config[field]} does not apply to the method {rejecting[0]}. "
                f"Set --config.method to one of {', '.join(accepting)}."
            )


def _check_noise(config: ConfigDict) -> None:
    sigmas = to_list(config.sigma)
    is_valid = sigmas and all(fields.is_number(sigma) for sigma in sigmas)
    fields.require(is_valid, config, "sigma", "a finite number, or several such as '(0.05,0.1)'")
    if (radii := config.radii) is not None:
        fields.require_all_at_least(config, "radii", 0, "non-negative values")
        if min(sigmas) <= 0 < max(radii):
            raise InputError(
                f"sigma is {min(sigmas):g}, but a positive radius can be certified only with "
                "smoothing noise. Use a sigma above 0, or only the radius 0."
            )
    fields.require(min(sigmas) >= 0, config, "sigma", "at least 0")
    if (factors := config.sigma_per_dimension) is not None:
        requirement = "above 0, or 0 for some trusted dimensions"
        is_valid = factors and min(factors) >= 0 < max(factors)
        fields.require(is_valid, config, "sigma_per_dimension", requirement)
