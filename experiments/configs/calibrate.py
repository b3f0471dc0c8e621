"""Presets for `experiments.calibrate`."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from certify.registry import ESTIMATORS
from experiments.configs import audit, fields
from experiments.configs.calibration_grid import DATASETS, HALVES

PRESETS = (*HALVES, "quick")
QUICK_DATASETS = ("bimodal-seed0-300",)


def get_config(name: str = "development") -> ConfigDict:
    dataset_names = [dataset for dataset, spec in DATASETS.items() if spec.half == name]
    defaults = {
        "datasets": ",".join(dataset_names or QUICK_DATASETS),
        "method": "nested",
        "functions": "auto",
        "sigmas": placeholder(tuple),
        "own_policy_only": name == "quick",
        "attacked": True,
        "episodes": 192,
        "attack_episodes": 64,
        "attacks": "pgd_action,pgd_q",
        "attacker_steps": 200_000,
        **fields.make_optional_fields(str, "spring_dataset", "work"),
        **fields.make_run_fields(),
    }
    return ConfigDict(defaults).lock()


def check_config(config: ConfigDict) -> None:
    fields.require_subset(config, "datasets", list(DATASETS))
    # The suite's datasets have no behaviour probabilities, and coindice does not smooth.
    methods = [name for name, x in ESTIMATORS.items() if x.needs == "dataset" and x.is_smoothed]
    fields.require_subset(config, "method", methods)
    fields.require_choices(config, functions=("auto", "model", "neural"))
    fields.require_subset(config, "attacks", audit.ATTACKS)
    fields.require_at_least(config, episodes=2, attack_episodes=2, attacker_steps=1)
    fields.check_run_fields(config)
