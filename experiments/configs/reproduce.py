"""Presets for `experiments.reproduce`."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from experiments.configs import fields

INTERVAL_FIGURES = (
    *("figure1", "figure2", "figure3", "figure4", "figure5"),
    *("percentile", "targets", "cost", "adversarial"),
)
DEFENCE_FIGURES = ("gaussian", "attacks", "pgd", "masking", "ablation", "smoothing")
GROUPS = {"paper": INTERVAL_FIGURES, "dmbp": DEFENCE_FIGURES}
PRESETS = (*GROUPS, *INTERVAL_FIGURES, *DEFENCE_FIGURES)
TASKS = ("cartpole", "reacher", "halfcheetah")
DATASETS = tuple(
    f"{task}-{kind}"
    for task in ("hopper", "walker2d", "halfcheetah")
    for kind in ("expert", "medium-replay")
)
AGENTS = ("td3_bc", "bcq", "cql", "diffusion_ql", "rorl")
DEFENCES = ("denoiser", "average", "kalman", "memoryless", "dmbp", "unet")


def is_defence_study(name: str) -> bool:
    return name in ("dmbp", *DEFENCE_FIGURES)


def get_config(name: str = "paper") -> ConfigDict:
    """The field `work` is the cache directory for trained models and measurements."""
    shared = {"study": name, "work": placeholder(str), **fields.make_run_fields()}
    intervals = {
        "tasks": ",".join(TASKS),
        "sizes": (25_000, 50_000, 100_000),
        "confidences": (0.6, 0.8, 0.9, 0.95, 0.99),
        "agent_steps": 20_000,
        "fit_steps": 10_000,
        "networks": 5,
        "draws": 8,
        "episodes": 1000,
    }
    defences = {
        "logs": ",".join(DATASETS),  # the names of the datasets
        "agents": ",".join(AGENTS),
        "defences": ",".join(DEFENCES[:3]),
        "whole_grid": False,  # whether to run every combination instead of a subset
        "episodes": 30,
        **fields.make_optional_fields(int, "agent_steps", "denoiser_steps", "fit_steps"),
        "episode_steps": placeholder(int),
        "sigmas": (0.2, 0.5),
        "radii": (0, 0.02, 0.05, 0.1),
        "certified_episodes": 500,
        "certified_transitions": 100_000,
    }
    return ConfigDict(shared | (defences if is_defence_study(name) else intervals)).lock()


def check_config(config: ConfigDict) -> None:
    compatible = [name for name in PRESETS if is_defence_study(name) == ("logs" in config)]
    fields.require_choices(config, study=compatible)
    fields.check_run_fields(config)
    fields.require_at_least(config, agent_steps=1, fit_steps=1, episodes=2)
    (_check_defences if is_defence_study(config.study) else _check_intervals)(config)


def _check_intervals(config: ConfigDict) -> None:
    fields.require_subset(config, "tasks", TASKS)
    fields.require_all_at_least(config, "sizes", 1, "positive counts")
    levels = config.confidences
    is_valid = levels and 0 < min(levels) <= max(levels) < 1
    fields.require(is_valid, config, "confidences", "between 0 and 1")
    fields.require_at_least(config, networks=2, draws=3)


def _check_defences(config: ConfigDict) -> None:
    for field, choices in {"logs": DATASETS, "agents": AGENTS, "defences": DEFENCES}.items():
        fields.require_subset(config, field, choices)
    fields.require_at_least(config, episode_steps=1, denoiser_steps=1)
    fields.require_at_least(config, certified_episodes=2, certified_transitions=1)
    fields.require(config.sigmas and min(config.sigmas) > 0, config, "sigmas", "above 0")
    fields.require_all_at_least(config, "radii", 0, "at least 0")
