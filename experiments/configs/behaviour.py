"""Presets for `experiments.behaviour`, with which the shipped policies were trained."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from experiments.configs import fields

_TASKS: dict[str, dict[str, Any]] = {
    "custom": {},
    "cartpole": {"env": "CartPole-v1", "steps": 150_000, "environments": 8},
    "pendulum": {"env": "Pendulum-v1", "steps": 400_000, "environments": 16, "discount": 0.95},
    "reacher": {"env": "Reacher-v5", "steps": 600_000, "environments": 16, "discount": 0.95},
    "hopper": {"env": "Hopper-v5", "steps": 2_000_000, "discount": 0.995},
    "walker2d": {"env": "Walker2d-v5", "steps": 4_000_000, "environments": 64, "discount": 0.995},
    "halfcheetah": {
        "env": "HalfCheetah-v5",
        "steps": 2_000_000,
        "training_time_limit": 250,
        "trace_decay": 0.9,
    },
}
PRESETS = tuple(_TASKS)


def get_config(name: str = "custom") -> ConfigDict:
    defaults = {
        "env": placeholder(str),
        "steps": 1_000_000,
        "environments": 32,
        "training_time_limit": placeholder(int),
        "learning_rate": 5e-4,
        "discount": 0.99,
        "trace_decay": 0.95,
        "episodes": 64,
        **fields.make_run_fields(),
    }
    return ConfigDict(defaults | _TASKS[name]).lock()


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "env", "Pendulum-v1")
    fields.require_at_least(config, steps=1, environments=1, training_time_limit=1, episodes=2)
    fields.require(config.learning_rate > 0, config, "learning_rate", "above 0")
    for field in ("discount", "trace_decay"):
        fields.require(0 <= config[field] <= 1, config, field, "from 0 to 1")
    fields.check_run_fields(config)
