"""Attacks on a policy's observations."""

from offline_agents.attacks.perturbations import (
    MAD,
    Attack,
    AttackConfig,
    Attacked,
    Gaussian,
    Mask,
    MinQ,
    QFunction,
    Scaled,
    Uniform,
)
from offline_agents.attacks.search import PGD, RandomSearch

__all__ = [
    "MAD",
    "PGD",
    "Attack",
    "Attacked",
    "Gaussian",
    "Mask",
    "MinQ",
    "QFunction",
    "RandomSearch",
    "Scaled",
    "AttackConfig",
    "Uniform",
]
