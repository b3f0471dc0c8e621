"""Presets for `experiments.collect`."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from experiments.configs import fields

# MuJoCo episodes are truncated at 250 steps, which hold most of the value at a discount of 0.99,
# because an interval's width depends on the episode count. Reacher's usual 50 steps are too few.
# Hopper and Walker2d are still accelerating at step 250, so their limit is 600.
_LOCOMOTION_FIELDS = {
    "time_limit": 600,
    "action_noise": (0.0, 0.01, 0.02, 0.05),
    "observation_noise": (0.1, 0.15, 0.2, 0.3),
    "noise_unit": "std",
}
_TASKS: dict[str, dict[str, Any]] = {
    "custom": {},
    "cartpole": {
        "env": "CartPole-v1",
        "action_noise": (0.1, 0.3, 0.5, 0.7),
        "random_share": 0.1,
        "controller": (0.05, 0.1, 1.0, 0.3),
    },
    "reacher": {
        "env": "Reacher-v5",
        "time_limit": 250,
        "action_noise": (0.0, 0.01, 0.02, 0.05),
        "observation_noise": (0.01, 0.02, 0.05, 0.1),
    },
    "hopper": {"env": "Hopper-v5", **_LOCOMOTION_FIELDS},
    "walker2d": {"env": "Walker2d-v5", **_LOCOMOTION_FIELDS},
    "halfcheetah": {
        "env": "HalfCheetah-v5",
        "time_limit": 250,
        "action_noise": (0.0, 0.02, 0.05, 0.1),
        "observation_noise": (0.005, 0.01, 0.02, 0.05),
    },
}
PRESETS = tuple(_TASKS)


def make_behaviour_config(name: str, **overrides: Any) -> ConfigDict:
    """Returns the data-collection fields, which `experiments.certify` shares."""
    defaults = {
        "env": placeholder(str),
        "time_limit": placeholder(int),
        "action_noise": (0.05, 0.1, 0.2, 0.4),
        "observation_noise": (0.0,),
        "noise_unit": "raw",
        "random_share": 0.02,
        "controller": placeholder(tuple),
        "environments": 32,
        "probability_draws": 0,
    }
    return ConfigDict(defaults | _TASKS[name] | overrides)


def get_config(name: str = "custom") -> ConfigDict:
    config = make_behaviour_config(name, transitions=100_000)
    config.update(fields.make_policy_fields(), policy=placeholder(str), **fields.make_run_fields())
    return config.lock()


def check_behaviour(config: ConfigDict, units: tuple[str, ...] = ("raw", "std")) -> None:
    fields.require_choices(config, noise_unit=units)
    fields.require_at_least(config, time_limit=1, environments=1, probability_draws=0)
    fields.require(0 <= config.random_share <= 1, config, "random_share", "from 0 to 1")
    for field in ("action_noise", "observation_noise"):
        fields.require_all_at_least(config, field, 0, "non-negative levels")


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "env", "CartPole-v1")
    fields.require_at_least(config, transitions=1)
    fields.check_run_fields(config)
    check_behaviour(config)
