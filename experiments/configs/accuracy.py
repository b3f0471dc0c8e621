"""Presets for `experiments.accuracy`. Data collection follows those of `experiments.collect`."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from certify.registry import ESTIMATORS
from experiments.configs import collect, fields

PRESETS = collect.PRESETS


def get_config(name: str = "custom") -> ConfigDict:
    defaults = {
        "policy": placeholder(str),
        **fields.make_policy_fields(),
        "sigma": 0.1,
        "method": "algorithm2,algorithm3",
        "interval": "t",
        "logs": 1,  # the number of datasets of each size
        "sizes": (50_000, 100_000, 200_000),
        "simulated_episodes": 2000,
        "seed": 0,
        "collect": collect.make_behaviour_config(name),
    }
    return ConfigDict(defaults).lock()


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "policy", "POLICY.onnx")
    fields.require(config.collect.env, config.collect, "env", "set by --config.collect.env=NAME")
    fields.require_at_least(config, sigma=0, simulated_episodes=2, logs=1)
    methods = [
        k for k, x in ESTIMATORS.items() if x.is_smoothed and not (x.is_online or x.takes_radii)
    ]
    fields.require_subset(config, "method", methods)
    fields.require_all_at_least(config, "sizes", 1, "positive counts")
    fields.check_run_fields(config)
    collect.check_behaviour(config.collect)
