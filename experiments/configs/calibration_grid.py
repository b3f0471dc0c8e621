"""The calibration suite's datasets, policies and noise levels. This module does not import JAX.

The two halves were fixed before any rule was tuned. Tune on `development` only.
"""

import dataclasses
from typing import Any, NamedTuple

HALVES = ("development", "test")
SIGMAS = (0.02, 0.05, 0.1, 0.2, 0.4)
REFERENCE_SIGMA = 0.1  # at which tightness and ranking quality are reported
RADIUS_FRACTION = 0.25  # ε/σ
TRAIN_FRACTION = 0.35
STAGES = ("stage0", "stage1", "stage2", "stage3", "medium", "stage5", "expert")

# The fields of `experiments.certify` that describe each task.
TASKS: dict[str, dict[str, Any]] = {
    "hopper": {"env": "Hopper-v5", "reward_range": (-2.0, 10.0)},
    "walker2d": {"env": "Walker2d-v5", "reward_range": (-4.0, 15.0)},
    "halfcheetah": {"env": "HalfCheetah-v5", "reward_range": (-6.0, 20.0), "can_terminate": False},
    "pendulum": {"env": "Pendulum-v1", "reward_range": (-16.3, 0.0), "can_terminate": False},
    "reacher": {"env": "Reacher-v5", "reward_range": (-2.5, 0.0), "can_terminate": False},
    "cartpole": {"env": "CartPole-v1", "reward_range": (1.0, 1.0)},
    "acrobot": {"env": "Acrobot-v1", "reward_range": (-1.0, 0.0)},
    "spring": {
        "env": "CoupledSprings-v0",
        "reward_range": (-3.0, 9.3),
        "can_terminate": False,
        "discount": 1.0,
        "horizon": 100,
        "sigma_unit": "raw",
    },
}
# An agent is trained on each of these, and certified on every dataset of its task.
_AGENT_DATASETS = {
    "hopper": ("expert", "medium", "medium-replay", "medium-expert"),
    **dict.fromkeys(("walker2d", "halfcheetah"), ("expert", "medium", "medium-replay")),
    **dict.fromkeys(("pendulum", "reacher", "cartpole"), ("expert", "medium", "full-replay")),
    "acrobot": ("narrow", "broad"),
}
_SPRING_GAINS = ("2,2", "0.5,1", "1,1", "1,2", "3,3", "4,2")
_EXACT_PROBLEMS = ("diffusion", "bimodal", "crash", "penalty", "kick")


class Case(NamedTuple):
    """`policy` is "agent:DATASET", "stage:NAME", "pd:KP,KD" or "linear:GAIN"."""

    policy: str
    sigma: float


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    source: str  # TASK-KIND
    half: str
    cases: tuple[Case, ...]
    episode_count: int | None = None  # None keeps every episode that no agent trains on

    @property
    def task(self) -> str:
        return self.source.partition("-")[0]

    @property
    def name(self) -> str:
        return self.source + (f"-{self.episode_count}" if self.episode_count else "")

    @property
    def is_exact(self) -> bool:
        return self.task in _EXACT_PROBLEMS

    @property
    def is_full_size(self) -> bool:
        return self.episode_count is None

    def is_own_policy(self, policy: str) -> bool:
        """Whether `policy` is the agent trained on this source, or the default controller."""
        return policy in (f"agent:{self.source}", "pd:2,2", "linear:1.5")


def _list_cases(policies: list[str], sigmas: tuple[float, ...]) -> tuple[Case, ...]:
    return tuple(Case(policy, sigma) for policy in policies for sigma in sigmas)


def _make_spec(name: str, half: str) -> DatasetSpec:
    """Parses `name`, which is TASK-KIND or TASK-KIND-EPISODES."""
    source, _, suffix = name.rpartition("-")
    source, episode_count = (source, int(suffix)) if suffix.isdecimal() else (name, None)
    task = source.partition("-")[0]
    if task in _EXACT_PROBLEMS:
        cases = _list_cases(["linear:0.5", "linear:1.5"], (0.1, 0.4))
    elif task == "spring":
        cases = _list_cases([f"pd:{gains}" for gains in _SPRING_GAINS], SIGMAS)
    elif episode_count:
        cases = _list_cases([f"agent:{source}"], SIGMAS)
    else:
        cases = _list_cases([f"agent:{task}-{kind}" for kind in _AGENT_DATASETS[task]], SIGMAS)
        if source.endswith("replay"):
            cases += _list_cases([f"stage:{task}-{name}" for name in STAGES], (REFERENCE_SIGMA,))
    return DatasetSpec(source, half, cases, episode_count)


_DATASET_NAMES = {
    "development": (
        *("halfcheetah-expert", "halfcheetah-medium", "hopper-expert", "hopper-medium-replay"),
        *("walker2d-medium", "pendulum-expert", "reacher-full-replay", "cartpole-expert"),
        *("acrobot-broad", "spring-public"),
        *("walker2d-medium-30", "pendulum-expert-20", "cartpole-expert-50"),
        *(f"{task}-seed0-{count}" for task in _EXACT_PROBLEMS for count in (30, 300)),
    ),
    "test": (
        *("halfcheetah-medium-replay", "hopper-medium", "hopper-medium-expert", "walker2d-expert"),
        *("walker2d-medium-replay", "pendulum-full-replay", "reacher-expert"),
        *("cartpole-full-replay", "acrobot-narrow", "spring-generated"),
        *("hopper-medium-50", "halfcheetah-medium-replay-20", "reacher-expert-40"),
        *(f"{task}-seed1-{count}" for task in _EXACT_PROBLEMS for count in (30, 300)),
    ),
}
DATASETS = {
    name: _make_spec(name, half) for half, names in _DATASET_NAMES.items() for name in names
}
