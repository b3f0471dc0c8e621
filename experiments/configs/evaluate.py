"""Presets for `experiments.evaluate`."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from experiments.configs import behaviour, fields
from offline_agents import InputError
from offline_agents.registry import ATTACKS

PRESETS = behaviour.PRESETS


def get_config(name: str = "custom") -> ConfigDict:
    defaults = {
        **fields.make_policy_fields(),
        "env": behaviour.get_config(name).env or placeholder(str),
        "episodes": 50,
        "episode_steps": placeholder(int),
        "attack": "none",
        "scale": placeholder(float),
        "unit": "raw",
        "norm": "linf",
        "search": "pgd",
        "candidates": 20,
        "search_steps": 10,
        "mask": placeholder(tuple),
        "sigma": 0.0,
        "tell_noise": False,
        "discount": 0.99,
        "confidence": 0.95,
        "environments": 64,
        **fields.make_optional_fields(str, "policy", "denoiser"),
        **fields.make_dataset_fields(),
        **fields.make_run_fields(),
    }
    return ConfigDict(defaults).lock()


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "policy", "POLICY")
    fields.require_value(config, "env", "Hopper-v5")
    fields.require_choices(config, attack=("none", *ATTACKS), unit=("raw", "std"))
    fields.require_choices(config, norm=("linf", "l2"), search=("pgd", "random"))
    fields.require_at_least(config, episodes=1, episode_steps=1, environments=1)
    fields.require_at_least(config, scale=0, sigma=0, candidates=1, search_steps=1)
    fields.require(0 <= config.discount < 1, config, "discount", "at least 0 and below 1")
    fields.require_confidence(config)
    fields.check_run_fields(config)
    if config.mask is not None:
        fields.require(config.attack == "mask", config, "attack", "mask, since a mask is given")
        is_valid = config.mask and all(isinstance(i, int) and i >= 0 for i in config.mask)
        fields.require(is_valid, config, "mask", "zero-based indices, such as '(0,3)'")
    elif config.attack != "none" and config.scale is None:
        mask_hint = " or --config.mask='(0,3)'" * (config.attack == "mask")
        raise InputError(
            f"attack={config.attack} needs a scale. Add --config.scale=0.1{mask_hint}."
        )
    elif config.attack == "mask":
        fields.require(config.scale <= 1, config, "scale", "at most 1 (a mask probability)")
