"""Presets for `experiments.describe`."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from experiments.configs import fields

PRESETS = ("custom",)
MAX_TRANSITIONS = 200_000


def get_config(name: str = "custom") -> ConfigDict:
    noise = {"sigma": 0.0, "sigma_unit": "raw", "discount": 0.99}
    policy = {"policy": placeholder(str)} | fields.make_policy_fields()
    return ConfigDict(fields.make_dataset_fields() | policy | noise).lock()


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "dataset", "DATASET")
    fields.require_at_least(config, sigma=0)
    fields.require_choices(config, sigma_unit=("raw", "std"))
    fields.require(0 <= config.discount < 1, config, "discount", "at least 0 and below 1")
