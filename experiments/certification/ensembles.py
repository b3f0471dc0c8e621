"""The dynamics ensembles of one run: each is trained once, saved, and shared by all policies."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from certify.deployment import hash_leaves
from experiments.certification.common import encode_float
from offline_agents import Dataset, InputError, fit, train
from offline_agents.checkpoints.storage import load_checkpoint, load_settings
from offline_agents.dynamics.backtest import HORIZONS, backtest_ensemble
from offline_agents.dynamics.ensemble import DynamicsEnsemble, build_ensemble
from offline_agents.dynamics.learner import Dynamics, DynamicsState, compute_checksum
from offline_agents.progress import report_progress
from offline_agents.registry import DYNAMICS_MODELS

DIRECTORY_NAME = "dynamics"


def measure_errors(ensemble: DynamicsEnsemble, dataset: Dataset) -> dict[str, Any]:
    """Returns the errors of `backtest_ensemble` as JSON-serialisable values."""
    errors = jax.device_get(backtest_ensemble(ensemble, dataset))
    by_horizon = zip(map(str, HORIZONS), map(encode_float, errors["state_error"]), strict=True)
    return {"state": dict(by_horizon), "reward": encode_float(errors["reward_error"])}


def select_training_episodes(dataset: Dataset, directory: str) -> Dataset:
    """Returns the episodes on which a saved ensemble was trained, for its held-out statistics."""
    path = Path(directory).expanduser()
    settings = load_settings(path)
    if settings["agent"] not in DYNAMICS_MODELS:
        raise InputError(
            f"dynamics is {directory}, which holds a trained {settings['agent']}. Give the "
            "directory that train --config=dynamics or an earlier certification wrote."
        )
    expected_hashes, hashes = settings["training_episodes"], dataset.episode_hashes()
    is_used = np.isin(hashes, expected_hashes)
    if np.array(hashes)[is_used].tolist() != expected_hashes:
        raise InputError(
            f"dynamics {directory} was trained on episodes that are missing from the dataset, in "
            "another order, or among the policy's training episodes. Unset dynamics, or train "
            "it on this dataset with --config.exclude=POLICY."
        )
    selected = dataset.select(is_used)
    if selected.summary() != settings["log"]:
        raise InputError(
            f"dynamics {directory} was trained with other terminations or truncations than this "
            "dataset has. Give the same reader options as in training, or unset dynamics."
        )
    return selected


@dataclasses.dataclass
class EnsembleCache:
    """Holds one ensemble for each dataset, and saves it if `output_directory` is set."""

    config: ConfigDict
    output_directory: Path | None = None
    _ensembles: dict[str, DynamicsEnsemble] = dataclasses.field(default_factory=dict)

    def get_ensemble(self, learner: Dynamics, dataset: Dataset) -> DynamicsEnsemble:
        fingerprint = hash_leaves(dataset)
        if fingerprint not in self._ensembles:
            state = self._load() if self.config.dynamics else self._train(learner, dataset)
            if state.checksum != compute_checksum(dataset):
                raise InputError(
                    "The saved dynamics ensemble was trained on other transitions than this "
                    "dataset has. Unset dynamics, and give a new out directory."
                )
            key = jax.random.key(self.config.seed)
            self._ensembles[fingerprint] = build_ensemble(key, state, dataset)
        return self._ensembles[fingerprint]

    def _load(self) -> DynamicsState:
        checkpoint = load_checkpoint(Path(self.config.dynamics).expanduser(), DYNAMICS_MODELS)
        if checkpoint.step < checkpoint.agent.steps:
            raise InputError(
                f"dynamics {self.config.dynamics} stopped at step {checkpoint.step} of "
                f"{checkpoint.agent.steps}. Run its training command again to finish it."
            )
        return checkpoint.state

    def _train(self, learner: Any, dataset: Dataset) -> DynamicsState:
        config, learner = self.config, learner.configure(dataset)
        title = f"Training {learner.members} dynamics models for {learner.steps:,} steps"
        with report_progress(title, learner.steps) as progress:
            if self.output_directory is None:
                key = jax.random.key(config.seed)
                return jax.block_until_ready(fit(key, learner, dataset, learner.steps))
            # Policies that were trained on different episodes each leave a different dataset.
            suffix = f"-{len(self._ensembles) + 1}" if self._ensembles else ""
            directory = self.output_directory / f"{DIRECTORY_NAME}{suffix}"
            # A run that was killed after training resumes with the finished ensemble.
            settings = {"seed": config.seed, "overwrite": config.overwrite, "progress": progress}
            run = train(learner, dataset, directory, steps=learner.steps, reuse=True, **settings)
            return run.state
