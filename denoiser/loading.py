"""Loads a trained denoiser."""

from pathlib import Path

from denoiser.base import Denoiser
from denoiser.registry import LEARNERS
from offline_agents.checkpoints.storage import load_checkpoint
from offline_agents.files import PathLike


def load_denoiser(directory: PathLike) -> Denoiser:
    """Loads the denoiser of a checkpoint.

    Args:
        directory: The directory that `train` wrote.

    Returns:
        The denoiser at the latest saved step.

    Raises:
        InputError: If the checkpoint is unreadable, holds no denoiser, or has a later format.
    """
    return load_checkpoint(Path(directory).expanduser(), LEARNERS).state.model
