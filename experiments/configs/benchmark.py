"""Presets for `experiments.benchmark`."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from experiments.configs import fields

PRESETS = (
    *("updates", "stages", "rollouts", "denoising", "features"),
    *("loading", "estimators", "online", "start", "all"),
)


def get_config(name: str = "updates") -> ConfigDict:
    features = {"sizes": (5000, 50_000, 500_000), "features": placeholder(str), "commands": True}
    shared = {"work": name, "repeats": 3, "peer_python": placeholder(str)}
    return ConfigDict(shared | features).lock()


def check_config(config: ConfigDict) -> None:
    fields.require_choices(config, work=PRESETS)
    fields.require_at_least(config, repeats=1)
    fields.require_all_at_least(config, "sizes", 1000, "at least 1000")
