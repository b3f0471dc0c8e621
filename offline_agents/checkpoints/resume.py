"""Training runs that save checkpoints and resume after an interruption."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from offline_agents.checkpoints import storage
from offline_agents.checkpoints.storage import Checkpoint
from offline_agents.datasets.dataset import Dataset
from offline_agents.errors import InputError
from offline_agents.files import PathLike
from offline_agents.training import Learner, init_state, run_steps

CHECKPOINT_INTERVAL = 1000


def train(
    agent: Learner,
    dataset: Dataset,
    directory: PathLike,
    *,
    steps: int,
    seed: int = 0,
    overwrite: bool = False,
    reuse: bool = False,
    progress: Callable[[int], None] = lambda step: None,
) -> Checkpoint:
    """Runs `fit`, and saves a checkpoint every 1,000 steps.

    If `directory` holds an interrupted run with the same settings, that run resumes and reaches the
    same result as an uninterrupted one.

    Args:
        agent: A registered agent, a denoiser's learner or `Dynamics`.
        dataset: The training dataset.
        directory: The checkpoint directory.
        steps: The total number of updates.
        seed: The seed of the run.
        overwrite: Whether to discard an existing run in `directory`.
        reuse: Whether to return a finished run with the same settings, instead of raising.
        progress: Called with the step number after each checkpoint.

    Returns:
        The final checkpoint, with the attributes `agent`, `state`, `step` and `curves`.

    Raises:
        InputError: If `steps` is below 1, `directory` holds a different or finished run, `agent` is
            not registered or rejects `dataset`, or training diverges.
    """
    if steps < 1:
        raise InputError(f"steps must be at least 1; got {steps}.")
    directory, key = Path(directory), jax.random.key(seed)
    settings = storage.build_run_settings(agent, dataset, steps, seed)
    if (directory / storage.STATE_FILE).exists() and not overwrite:
        learner_classes = storage.get_learner_classes(agent)
        if is_same_run := storage.has_settings(directory, settings, learner_classes):
            run = storage.load_checkpoint(directory, learner_classes)
        if not is_same_run or (run.step == steps and not reuse):
            raise InputError(
                f"{directory} already holds a run. Choose another directory, or set overwrite=True."
            )
    else:
        run = Checkpoint(agent, init_state(key, agent, dataset), 0, {})
        storage.save_settings(directory, settings)

    while run.step < steps:
        step_count = min(CHECKPOINT_INTERVAL, steps - run.step)
        state, metrics = run_steps(key, agent, run.state, dataset, run.step, step_count)
        if not all(np.isfinite(value) for value in metrics.values()):
            raise InputError(f"Training diverged after step {run.step}. Lower the learning rate.")
        latest = metrics | {"step": run.step + step_count}
        curves = {name: np.append(run.curves.get(name, []), latest[name]) for name in latest}
        run = Checkpoint(agent, state, run.step + step_count, curves)
        storage.save_state(directory, run)
        progress(run.step)
    return run
