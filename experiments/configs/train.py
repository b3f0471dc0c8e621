"""Presets for `experiments.train`."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from denoiser.registry import LEARNERS
from experiments.configs import fields
from offline_agents.errors import InputError, suggest_name
from offline_agents.registry import AGENTS, DYNAMICS_MODELS

ALGORITHMS = tuple(dict.fromkeys(name.removeprefix("discrete_") for name in AGENTS))
PRESETS = (*ALGORITHMS, *LEARNERS, *DYNAMICS_MODELS)

# The hyperparameters that are validated without importing JAX. The learners define the defaults.
_WIDTH_FIELDS = ("hidden", "vae_hidden")
_BOOLEAN_FIELDS = (
    *("standardise_observations", "scale_rewards", "layer_norm"),
    *("entropy_in_target", "follow_spread", "unet", "muon"),
)
_COUNT_FIELDS = (
    *("batch_size", "critics", "samples", "target_samples", "action_samples", "offsets"),
    *("diffusion_steps", "actor_delay", "actor_target_every", "actor_target_start"),
    *("history", "loss_steps", "highest_step", "chains"),
)
_POSITIVE_FIELDS = ("learning_rate", "averaging_rate", "initial_temperature", "max_gradient_norm")
_FRACTION_FIELDS = ("discount", "target_rate", "threshold", "min_weight", "averaging_rate")
_NON_NEGATIVE_FIELDS = (
    *("value_weight", "cloning_weight", "conservatism", "kl_weight", "policy_weight", "ood_weight"),
    *("target_noise", "target_noise_clip", "max_nudge", "temperature_rate"),
    *("policy_radius", "value_radius", "ood_radius"),
    *("penalty_start", "penalty_floor", "penalty_decay"),
)


def make_training_config(name: str = "bcq") -> ConfigDict:
    """Returns the training fields, which `experiments.certify` shares."""
    floats = _POSITIVE_FIELDS + _FRACTION_FIELDS + _NON_NEGATIVE_FIELDS
    by_type = {tuple: _WIDTH_FIELDS, bool: _BOOLEAN_FIELDS, int: _COUNT_FIELDS, float: floats}
    agent = {field: placeholder(cls) for cls, names in by_type.items() for field in names}
    run = {"algorithm": name, "published": False, "steps": placeholder(int), "train_share": 1.0}
    pgd = {"share": 0.0, "radius": 0.1, "norm": "linf", "steps": 10}
    return ConfigDict(run | {"agent": agent, "pgd": pgd})


def get_config(name: str = "bcq") -> ConfigDict:
    config = make_training_config(name)
    config.update(fields.make_dataset_fields() | fields.make_run_fields())
    config.exclude = placeholder(str)
    return config.lock()


def list_learner_classes(algorithm: str) -> list[Any]:
    """Returns the algorithm's classes: for continuous actions, then for discrete ones if any."""
    registry = next((x for x in (LEARNERS, DYNAMICS_MODELS) if algorithm in x), AGENTS)
    return [registry[name] for name in (algorithm, f"discrete_{algorithm}") if name in registry]


def _check_unlisted_settings(config: ConfigDict) -> None:
    for field in sorted({*config.agent} - {*make_training_config().agent}):
        classes = list_learner_classes(config.algorithm)
        defaults = {name: value for cls in classes for name, value in vars(cls()).items()}
        if field not in defaults or field == "steps":
            hint = suggest_name(field, defaults.keys() - {field}) or " See --help for the fields."
            raise InputError(f"agent.{field} is not a setting of {config.algorithm}.{hint}")
        if defaults[field] is not None and (value := config.agent[field]) is not None:
            field_type = type(defaults[field])
            config.agent[field] = fields.convert_field(f"agent.{field}", field_type, value)


def check_training(config: ConfigDict, algorithms: tuple[str, ...] = ALGORITHMS) -> None:
    fields.require_choices(config, algorithm=algorithms)
    fields.require_at_least(config, steps=1)
    fields.require(0 < config.train_share <= 1, config, "train_share", "above 0 and at most 1")
    fields.require(0 <= config.pgd.share <= 1, config.pgd, "share", "from 0 to 1")
    fields.require_at_least(config.pgd, radius=0, steps=1)
    fields.require_choices(config.pgd, norm=("linf", "l2"))
    _check_unlisted_settings(config)
    agent = config.agent
    fields.require_at_least(agent, **dict.fromkeys(_NON_NEGATIVE_FIELDS, 0))
    fields.require_at_least(agent, **dict.fromkeys(_COUNT_FIELDS, 1) | {"actor_target_start": 0})
    for field, value in agent.items():
        if value is not None and field in _WIDTH_FIELDS:
            is_valid = all(isinstance(width, int) and width > 0 for width in value)
            fields.require(is_valid, agent, field, "positive integers")
        if value is not None and field in _POSITIVE_FIELDS:
            fields.require(value > 0, agent, field, "above 0")
        if value is not None and field in _FRACTION_FIELDS:
            fields.require(0 <= value <= 1, agent, field, "from 0 to 1")


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "dataset", "DATASET.hdf5")
    fields.check_run_fields(config)
    check_training(config, PRESETS)
    if config.algorithm not in ALGORITHMS:
        requirement = f"0, as {config.algorithm} needs unperturbed states"
        fields.require(not config.pgd.share, config.pgd, "share", requirement)
