"""Algorithms 1-3 of Yao and Du, with the corrections that docs/certificates.md lists.

Source: "Robust Offline Reinforcement Learning - Certify the Confidence Interval".
"""

from typing import Unpack

from jax import Array

from certify.dice.fitted import fit_problem
from certify.dice.options import DiceKeywords
from certify.results import Interval
from certify.smoothing import Smoothed
from offline_agents import Dataset, InputError, Policy


def algorithm1(
    key: Array, policy: Policy, dataset: Dataset, **options: Unpack[DiceKeywords]
) -> Interval:
    """Algorithm 1: a DICE interval for the policy as it is given.

    Args:
        key: A PRNG key.
        policy: A Markov policy.
        dataset: At least 20 independent episodes that the policy was not trained on.
        **options: As in `fit_problem`, except that `draws` is 1 by default.

    Returns:
        An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

    Raises:
        InputError: In the same cases as `fit_problem`.
    """
    return fit_problem(key, policy, dataset, **{"draws": 1} | options).mean_policy()


def coindice(
    key: Array, policy: Policy, dataset: Dataset, **options: Unpack[DiceKeywords]
) -> Interval:
    """Algorithm 1 with the CoinDICE solver (Dai et al. 2020).

    The interval is [min_w, max_w] of the saddle value of E_w[(1 − γ)Q(s₀, π) + ζ·(r + γQ′ − Q)].
    The weights w lie within the divergence t²/n of uniform, for n episodes.

    Args:
        key: A PRNG key.
        policy: A Markov policy.
        dataset: At least 20 independent episodes that the policy was not trained on.
        **options: As in `algorithm1`, without `dice`.

    Returns:
        An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

    Raises:
        InputError: In the same cases as `fit_problem`.
    """
    return algorithm1(key, policy, dataset, **options | {"dice": "coindice"})


def algorithm2(
    key: Array, policy: Smoothed, dataset: Dataset, **options: Unpack[DiceKeywords]
) -> Interval:
    """Algorithm 2: mean(lᵢ) − t·sd(lᵢ)/√m over Algorithm 1's lower endpoints for m noise draws.

    Each draw has independent noise for every row and start state. The upper endpoint is symmetric.

    Args:
        key: A PRNG key.
        policy: A smoothed Markov policy.
        dataset: At least 20 independent episodes that the policy was not trained on.
        **options: As in `fit_problem`.

    Returns:
        An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

    Raises:
        InputError: If `policy` is not `Smoothed` or `draws` is below 2, and in the same cases as
            `fit_problem`.
    """
    return fit_problem(key, _require_smoothed(policy), dataset, **options).each_draw()[0]


def algorithm3(
    key: Array, policy: Smoothed, dataset: Dataset, **options: Unpack[DiceKeywords]
) -> Interval:
    """Algorithm 3: Algorithm 1 on the mixture (1/m)·Σᵢ π(·| s + Δᵢ) of m noise draws.

    Args:
        key: A PRNG key.
        policy: A smoothed Markov policy.
        dataset: At least 20 independent episodes that the policy was not trained on.
        **options: As in `fit_problem`.

    Returns:
        An `Interval` for the policy's per-step value without an attack, to pass to `lift`.

    Raises:
        InputError: If `policy` is not `Smoothed`, and in the same cases as `fit_problem`.
    """
    return fit_problem(key, _require_smoothed(policy), dataset, **options).mean_policy()


def _require_smoothed(policy: Policy) -> Policy:
    if not isinstance(policy, Smoothed):
        raise InputError("Algorithms 2 and 3 need a smoothed policy. Pass Smoothed(policy, sigma).")
    return policy
