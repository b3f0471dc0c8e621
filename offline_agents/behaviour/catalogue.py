"""The shipped behaviour policies and the built-in datasets that they generate, not D4RL's."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import platformdirs

from offline_agents.behaviour.mixture import behaviour_mixture
from offline_agents.behaviour.stages import STAGES, SUFFIX, SUMMARY_FILE, load_stage
from offline_agents.datasets.dataset import Dataset, concatenate_datasets
from offline_agents.datasets.readers.hdf5 import save_dataset
from offline_agents.environments.rollouts import rollout
from offline_agents.environments.vector import Environments
from offline_agents.policy import Policy
from offline_agents.progress import report_progress

POLICY_DIRECTORY = Path(__file__).parent / "trained"
DATASET_SIZES = {
    **dict.fromkeys(("cartpole", "pendulum", "reacher"), 100_000),
    **dict.fromkeys(("hopper", "walker2d", "halfcheetah"), 300_000),
}
# For each dataset variant, the stages that contribute equal numbers of transitions.
VARIANT_STAGES = {
    "random": ("random",),
    "medium": ("medium",),
    "expert": ("expert",),
    "medium-expert": ("medium", "expert"),
    "medium-replay": STAGES[: STAGES.index("medium") + 1],
    "full-replay": STAGES,
}
DATASET_NAMES = tuple(f"{task}-{variant}" for task in DATASET_SIZES for variant in VARIANT_STAGES)
POLICY_PATHS = {
    f"{task}-{name}": POLICY_DIRECTORY / task / f"{name}{SUFFIX}"
    for task in DATASET_SIZES
    for name in STAGES
}


def load_task_summary(task: str) -> dict[str, Any]:
    """Loads the task's environment name, training command and the return of each stage."""
    return json.loads((POLICY_DIRECTORY / task / SUMMARY_FILE).read_bytes())


def reference_returns(env: str) -> tuple[float, float] | None:
    """Returns the mean returns that define the normalised scores 0 and 100.

    Args:
        env: A Gymnasium environment id, such as "Hopper-v5".

    Returns:
        The mean returns of the uniformly random policy and of the shipped expert, or None if no
        expert is shipped for `env`.
    """
    for summary in map(load_task_summary, DATASET_SIZES):
        if summary["env"] == env:
            stages = summary["stages"]
            return stages["random"]["mean_return"], stages["expert"]["mean_return"]
    return None


def get_cached_dataset(name: str) -> Path:
    """Returns the path of a built-in dataset, which is generated on first use."""
    task, _, variant = name.partition("-")
    # The cache key changes with the policies and the simulator versions.
    versions = version("gymnasium"), version("mujoco")
    cache_key = name, DATASET_SIZES[task], load_task_summary(task), *versions
    digest = hashlib.blake2b(repr(cache_key).encode(), digest_size=4).hexdigest()
    path = platformdirs.user_cache_path("certified-policies") / f"{name}-{digest}.hdf5"
    if not path.exists():
        save_dataset(path, _generate_dataset(task, variant), overwrite=True)
    return path


def _generate_dataset(task: str, variant: str) -> Dataset:
    environments = Environments(load_task_summary(task)["env"])
    names, total = VARIANT_STAGES[variant], DATASET_SIZES[task]
    key = jax.random.key(DATASET_NAMES.index(f"{task}-{variant}"))
    title = f"Generating {task}-{variant} once: {total:,} steps of our policies, not D4RL's data"
    parts: list[Dataset] = []
    with report_progress(title, total) as progress:
        for index, name in enumerate(names):
            start, stop = (total * i // len(names) for i in (index, index + 1))
            policy: Policy = behaviour_mixture(None, environments, action_noise=[0])
            if name != "random":
                policy = load_stage(POLICY_PATHS[f"{task}-{name}"])

            def report(step_count: int, start: int = start, stop: int = stop) -> None:
                progress(min(start + step_count, stop))

            args = jax.random.fold_in(key, index), policy, environments
            parts.append(rollout(*args, transitions=stop - start, progress=report))
    return concatenate_datasets(parts)
