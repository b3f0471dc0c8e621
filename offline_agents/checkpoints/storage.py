"""A checkpoint is a directory with a run's settings as JSON and its latest state as msgpack."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from offline_agents.agents.adversarial import Adversarial
from offline_agents.checkpoints.migrations import migrate_state
from offline_agents.datasets.construction import make_dataset
from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError, wrap_read_errors
from offline_agents.files import PathLike, atomic_write
from offline_agents.registry import AGENTS
from offline_agents.training import State

FORMAT_VERSION = 2
SETTINGS_FILE, STATE_FILE = "settings.json", "state.msgpack"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A training run at one step.

    Attributes:
        agent: The learner.
        state: The learner's state.
        step: The number of completed updates.
        curves: "step" for each checkpoint, and each metric's mean since the previous checkpoint.
    """

    agent: Any
    state: State
    step: int
    curves: dict[str, np.ndarray]


def build_run_settings(agent: Any, dataset: Dataset, steps: int, seed: int) -> dict[str, Any]:
    """Returns everything that determines a run's result, after a round trip through JSON."""
    extras: dict[str, Any] = {"relabelled": True} if dataset.relabelled else {}
    if isinstance(agent, Adversarial):
        extras["pgd"] = {name: x for name, x in vars(agent).items() if name != "agent"}
        agent = agent.agent
    settings = extras | {
        "format_version": FORMAT_VERSION,
        "agent": _get_registered_name(agent),
        "hyperparameters": vars(agent),
        "steps": steps,
        "seed": seed,
        "observation_size": dataset.observation_size,
        "action_shape": dataset.action.shape[1:],
        "num_actions": dataset.num_actions,
        "log": dataset.summary(),
        "training_episodes": dataset.episode_hashes(),
    }
    return json.loads(json.dumps(settings, default=float))


def _get_registered_name(learner: Any) -> str:
    for name, learner_class in get_learner_classes(learner).items():
        if type(learner) is learner_class:
            return name
    raise InputError(
        f"{type(learner).__name__} has no name for its checkpoints. Add it to "
        "offline_agents.registry, or use `fit`, which saves nothing."
    )


def save_settings(directory: Path, settings: dict[str, Any]) -> None:
    """Starts a run, and deletes any state that an earlier run left in `directory`."""
    (directory / STATE_FILE).unlink(missing_ok=True)
    with atomic_write(directory / SETTINGS_FILE, overwrite=True) as temporary_path:
        temporary_path.write_text(json.dumps(settings, indent=1), encoding="utf-8")


def save_state(directory: Path, checkpoint: Checkpoint) -> None:
    contents = {"state": checkpoint.state, "step": checkpoint.step, "curves": checkpoint.curves}
    # A resumed run keeps its settings.json, so the state has a version of its own.
    contents["format_version"] = FORMAT_VERSION
    with atomic_write(directory / STATE_FILE, overwrite=True) as temporary_path:
        temporary_path.write_bytes(serialization.to_bytes(contents))


def _wrap_checkpoint_errors(directory: Path) -> contextlib.AbstractContextManager[None]:
    return wrap_read_errors(f"the checkpoint {directory}", "Pass the directory that `train` wrote.")


def load_settings(directory: Path) -> dict[str, Any]:
    with _wrap_checkpoint_errors(directory):
        settings = json.loads((directory / SETTINGS_FILE).read_bytes())
        if settings["format_version"] > FORMAT_VERSION:
            raise InputError(f"{directory} was written by a later release. Upgrade to open it.")
        return settings


def has_settings(directory: Path, settings: dict[str, Any], classes: Mapping[str, Any]) -> bool:
    """Returns whether the saved run has `settings`. Newer hyperparameters take their defaults."""
    saved = load_settings(directory) | {"format_version": FORMAT_VERSION}
    if saved["agent"] == settings["agent"]:
        defaults = json.loads(json.dumps(vars(classes[settings["agent"]]())))
        saved["hyperparameters"] = defaults | saved["hyperparameters"]
    return saved == settings


def get_learner_classes(learner: Any) -> Mapping[str, Any]:
    """Returns the registry for `learner`. One from another package has its own `NAME`."""
    return {learner.NAME: type(learner)} if hasattr(learner, "NAME") else AGENTS


def load_checkpoint(directory: Path, classes: Mapping[str, Any] = AGENTS) -> Checkpoint:
    settings = load_settings(directory)
    with _wrap_checkpoint_errors(directory):
        if settings["agent"] not in classes:
            raise InputError(
                f"{directory} holds a trained {settings['agent']}, but one of {', '.join(classes)} "
                "is needed. Pass another directory, or upgrade if a later release wrote it."
            )
        hyperparameters: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in settings["hyperparameters"].items()
        }
        agent = classes[settings["agent"]](**hyperparameters)
        if "pgd" in settings:
            agent = Adversarial(agent, **settings["pgd"])
        template = jax.eval_shape(agent.init, jax.random.key(0), _make_dummy_dataset(settings))
        stored = (directory / STATE_FILE).read_bytes()
        contents = migrate_state(serialization.msgpack_restore(stored))
        if contents.get("format_version", 1) > FORMAT_VERSION:
            raise InputError(f"{directory} was resumed by a later release. Upgrade to open it.")
        state = serialization.from_state_dict(template, contents["state"])
        if not jax.tree.all(jax.tree.map(lambda a, b: a.shape == b.shape, template, state)):
            raise ValueError("the array shapes do not match settings.json")
        state = jax.tree.map(jnp.asarray, state)
        return Checkpoint(agent, state, contents["step"], contents["curves"])


def _make_dummy_dataset(settings: dict[str, Any]) -> Dataset:
    """Returns a dataset of zeros with the shapes in `settings`, for tracing `init`."""
    row_count = 1000  # one episode, longer than any learner's window
    return make_dataset(
        np.zeros((row_count, settings["observation_size"])),
        np.zeros((row_count, *settings["action_shape"])),
        *np.zeros((3, row_count)),
        discrete=settings["num_actions"] is not None,
        num_actions=settings["num_actions"],
    )


def unseen_episodes(dataset: Dataset, policy_path: PathLike) -> Dataset:
    """Removes the episodes that a checkpoint was trained on.

    Args:
        dataset: The dataset to filter.
        policy_path: A checkpoint directory. Any other policy records no training episodes, so
            `dataset` is returned unchanged.

    Returns:
        The remaining episodes.

    Raises:
        InputError: If no episode remains, if the checkpoint is unreadable, or if it was trained on
            relabelled rewards and `dataset` is not relabelled.
    """
    path = Path(policy_path).expanduser()
    if not path.is_dir():
        return dataset
    with _wrap_checkpoint_errors(path):
        settings = load_settings(path)
        training_hashes = set(settings["training_episodes"])
    if settings.get("relabelled") and not dataset.relabelled:
        raise InputError(
            f"{path} was trained on relabelled rewards, so its episodes cannot be identified in "
            "this dataset. Train it on the logged rewards."
        )
    is_unseen = [digest not in training_hashes for digest in dataset.episode_hashes()]
    if not any(is_unseen):
        raise InputError(
            f"{path} was trained on every episode of this dataset, which would bias its value "
            "upwards. Certify on other episodes, or train with a train_share below 1."
        )
    return dataset.select(is_unseen)
