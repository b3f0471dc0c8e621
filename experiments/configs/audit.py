"""Presets for `experiments.audit`: those of `experiments.certify`, plus the attack fields."""

from ml_collections import ConfigDict

from experiments.configs import certify, fields

PRESETS = certify.PRESETS
METHODS = ["nested"], ["policy_smoothing"]
ATTACKS = ("random", "pgd_action", "pgd_q", "learned")


def get_config(name: str = "custom") -> ConfigDict:
    config = certify.get_config(name).unlock()
    config.update(logs=1, attack_episodes=256, attacker_steps=200_000, attacks=",".join(ATTACKS))
    if name == "cartpole":
        config.policy, config.collect.transitions = "cartpole-expert", 50_000
    return config.lock()


def check_config(config: ConfigDict) -> None:
    fields.require_value(config, "policy", "POLICY.onnx")
    if not config.collect.env:
        fields.require_value(config, "env", "Hopper-v5")
    is_supported = certify.list_methods(config) in METHODS
    fields.require(is_supported, config, "method", "nested or policy_smoothing")
    fields.require_choices(config, rewards=["logged"])
    fields.require_at_least(config, logs=1, attack_episodes=2, attacker_steps=1)
    fields.require(len(certify.to_list(config.sigma)) == 1, config, "sigma", "one value")
    fields.require(config.logs == 1 or not config.dataset, config, "logs", "1 with a given dataset")
    fields.require_subset(config, "attacks", ATTACKS)
    for field in ("quantiles", "survival", "require", "start_states"):
        requirement = "unset, as the audit tests the mean from the simulator's start states"
        fields.require(config[field] is None, config, field, requirement)
    certify.check_option_values(config)
