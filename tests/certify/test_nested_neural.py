"""The nested certificate from networks, on problems whose attacked values are exact."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from certify import (
    Neural,
    Smoothed,
    Status,
    nested_certificate,
    survival_certificate,
    tail_certificates,
)
from offline_agents import as_policy
from tests.fixtures import (
    KEY,
    SIGN_POLICY,
    compute_linear_value,
    make_cliff_dataset,
    make_linear_dataset,
    make_linear_policy,
    make_one_state_dataset,
)

pytestmark = pytest.mark.usefixtures("without_model_check")

SMALL = Neural(steps=3000, hidden=(32, 32), networks=4, batch_size=128)
CLIFF, CLIFF_POLICY = make_cliff_dataset(), Smoothed(SIGN_POLICY, 1.0)
RADII = np.array([0, 0.5, 1])
SAFE_PROBABILITY = stats.norm.cdf(1 - RADII)
DATASET = make_linear_dataset(episode_count=500)


def compute_attacked_value(gain, sigma, radius):
    """Solves the optimal attack on `make_linear_dataset`'s system by value iteration on a grid."""
    states, (points, weights) = np.linspace(-6, 6, 601), np.polynomial.hermite_e.hermegauss(9)
    weights, values = weights / weights.sum(), np.zeros(601)
    actions = -gain * (
        states[:, None] + np.linspace(-radius, radius, 5)[:, None, None] + sigma * points
    )
    for _ in range(100):
        expected_values = np.interp(states[:, None] + 0.1 * points, states, values) @ weights
        next_values = np.interp(0.8 * states[:, None] + 0.5 * actions, states, expected_values)
        values = np.min(
            (-(states[:, None] ** 2) - 0.1 * actions**2 + 0.9 * next_values) @ weights, axis=0
        )
    return 0.1 * np.interp(np.linspace(-(3**0.5), 3**0.5, 999), states, values).mean()


def certify_linear(dataset, gain=0.8, sigma=0.4, functions=SMALL):
    policy = Smoothed(make_linear_policy(gain), sigma)
    return nested_certificate(
        KEY, policy, dataset, sigma * RADII / 2, discount=0.9, functions=functions
    )


def test_nested_certificate_with_continuous_actions_is_below_the_optimal_attack():
    certificate = certify_linear(DATASET)
    exact = np.array([compute_attacked_value(0.8, 0.4, radius) for radius in certificate.radius])
    assert (certificate.status == Status.OK).all() and certificate.claim.endswith("asymptotic")
    assert certificate.estimate[0] == pytest.approx(exact[0], rel=0.05)
    assert (certificate.estimate[1:] < exact[1:]).all()  # the lemma is exact only for two actions
    assert (certificate.lower < exact).all() and (
        certificate.lower > 0.1 * certificate.clean.floor + exact
    ).all()
    assert certificate.clean.lower == certificate.lower[0] and certificate.clean.upper > exact[0]
    assert certificate.critic(np.ones(1), -np.ones(1)) > certificate.critic(np.ones(1), np.zeros(1))


def test_fitting_error_includes_the_value_loss_from_the_noise():
    value_loss = compute_linear_value(0.8, 0, 0.9) - compute_linear_value(0.8, 0.7, 0.9)
    assert (
        value_loss
        < certify_linear(DATASET, sigma=0.7).diagnostics.fitting_error[0]
        < 1.5 * value_loss
    )


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "action_noise"), [(0.5, 0.0), (0.5, 0.04), (-0.3, 0.1)])
def test_nested_certificate_of_a_narrow_dataset_is_unsupported(gain, action_noise):
    certificate = certify_linear(
        make_linear_dataset(episode_count=500, action_noise=action_noise), gain
    )
    assert (certificate.status == Status.UNSUPPORTED).all() and (certificate.lower == -np.inf).all()


@pytest.mark.slow
def test_nested_certificate_with_a_tiny_learning_rate_is_unsettled():
    certificate = certify_linear(DATASET, functions=SMALL.replace(learning_rate=1e-7))
    assert (certificate.status == Status.UNSETTLED).all()


@pytest.mark.slow
def test_nested_certificate_of_a_policy_that_returns_nan_has_no_bound():
    policy = Smoothed(as_policy(lambda x: 0 * jnp.sqrt(x + 1.5) - x / 2), 0.2)
    functions = Neural(steps=300, hidden=(8,), networks=2)
    assert (
        nested_certificate(
            KEY, policy, DATASET, 0.0, discount=0.9, functions=functions, draws=4
        ).lower
        == -np.inf
    )


@pytest.mark.slow
def test_nested_certificate_with_a_horizon_and_a_total_budget_is_below_the_optimal_attack():
    options = {"discount": 1, "horizon": 3, "budget": "total", "budget_levels": 8}
    certificate = nested_certificate(KEY, CLIFF_POLICY, CLIFF, RADII, functions=SMALL, **options)
    directions = np.abs(np.random.default_rng(0).normal(size=(20_000, 3)))
    shifts = RADII[:, None, None] * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    optimal_attack = np.cumprod(stats.norm.cdf(1 - shifts), axis=-1).sum(axis=-1).min(axis=1)
    assert (certificate.lower < optimal_attack).all() and (
        certificate.lower > optimal_attack - 0.25
    ).all()


@pytest.mark.slow
def test_missing_mass_margin_assumes_that_the_whole_budget_is_spent():
    """An action without a failure in 150 samples may still fail 1% of the time."""
    ones = np.ones(4000)
    dataset = make_one_state_dataset(np.arange(4000) >= 150, ones, ones)
    options = {"discount": 0, "budget": "total", "functions": SMALL.replace(steps=1000)}
    certificate = nested_certificate(KEY, CLIFF_POLICY, dataset, 1.5, **options)
    assert 0.9 < certificate.lower < 1 - 0.01 * stats.norm.cdf(0.5)


@pytest.mark.slow
def test_survival_certificate_is_just_below_the_exact_probability():
    certificate = survival_certificate(KEY, CLIFF_POLICY, CLIFF, RADII, steps=4, functions=SMALL)
    assert (certificate.lower < SAFE_PROBABILITY**4).all() and certificate.lower == pytest.approx(
        SAFE_PROBABILITY**4, abs=0.03
    )


@pytest.mark.slow
def test_tail_certificates_are_just_below_the_exact_cvar():
    levels = np.array([0.5, 0.9])
    tails = tail_certificates(
        KEY, CLIFF_POLICY, CLIFF, RADII, levels=levels, discount=0.9, functions=SMALL
    )
    steps = np.arange(1, 200)
    exact = np.maximum(1 - (1 - SAFE_PROBABILITY[:, None, None] ** steps) / levels[:, None], 0) @ (
        0.1 * 0.9 ** (steps - 1)
    )
    assert (tails.cvar.lower <= exact).all() and tails.cvar.lower == pytest.approx(exact, abs=0.07)
