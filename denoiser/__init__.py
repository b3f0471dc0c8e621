"""Recovers true states from noisy, attacked and missing observations."""

from denoiser.baselines import kalman_filter, tuned_average
from denoiser.dmbp import DMBP
from denoiser.files import load_denoiser
from denoiser.logs import clean_log
from denoiser.memoryless import Memoryless
from denoiser.recovery import Denoised, Denoiser
from denoiser.tracker import Tracker
from denoiser.wrapper import DenoiseObservation

__all__ = [
    "DMBP",
    "DenoiseObservation",
    "Denoised",
    "Denoiser",
    "Memoryless",
    "Tracker",
    "clean_log",
    "kalman_filter",
    "load_denoiser",
    "tuned_average",
]
