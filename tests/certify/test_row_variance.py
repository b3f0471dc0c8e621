"""Episode weights cancel within a pair that few episodes visit, but its variance must count."""

import numpy as np
import pytest
from scipy import stats

import certify
from certify import Status
from offline_agents import make_dataset
from tests.fixtures import KEY, SIGN_POLICY

pytestmark = pytest.mark.usefixtures("without_model_check")

EXPLORER_COUNT, LENGTH, OTHER_COUNT = 2, 200, 2000


def test_neural_bound_keeps_the_sampling_error_of_a_rarely_explored_action():
    """The exploring episodes have the same mean reward, so no weights separate the networks."""
    rng, pull_count = np.random.default_rng(0), EXPLORER_COUNT * LENGTH
    # Half of each explorer's rewards are 10. The orders differ, because duplicates are rejected.
    payoffs = [10 * rng.permutation(np.arange(LENGTH) % 2) for _ in range(EXPLORER_COUNT)]
    rewards = np.concatenate([*payoffs, rng.random(OTHER_COUNT)])
    row, ones = np.arange(len(rewards)), np.ones(len(rewards))
    actions = row < pull_count
    timeouts = ~actions | (row % LENGTH == LENGTH - 1)
    dataset = make_dataset(ones, actions, rewards, 0 * ones, timeouts, ones)
    policy = certify.Smoothed(SIGN_POLICY, 0.1)
    options = {"discount": 0.5, "functions": certify.Neural(steps=2000, hidden=(16,))}
    certificate = certify.nested_certificate(KEY, policy, dataset, [0, 0.01], **options)

    assert (certificate.status == Status.OK).all()
    half_width = stats.norm.ppf(0.975) * 5 / pull_count**0.5
    assert (certificate.lower < 5 - half_width).all()
    np.testing.assert_allclose(certificate.diagnostics.fitting_error, half_width, rtol=0.15)


@pytest.mark.slow
def test_neural_bound_keeps_the_sampling_error_that_only_an_attack_reveals():
    """A hub leads to a safe or a fragile state, whose values are equal without an attack."""
    rng, length = np.random.default_rng(0), 40
    visit_count = EXPLORER_COUNT * length
    branches = [rng.permutation(np.arange(length) % 2) for _ in range(EXPLORER_COUNT)]
    is_fragile = np.concatenate([*branches, rng.random(OTHER_COUNT) < 0.5])
    cycle = np.arange(len(is_fragile))
    hub, branch = np.full(len(cycle), 8.0), np.where(is_fragile, 1.0, 16.0)
    is_optimal = rng.random(len(cycle)) < 0.6
    payoffs = is_optimal * np.where(is_fragile, 1, stats.norm.cdf(1))
    is_last = (cycle >= visit_count) | (cycle % length == length - 1)
    pairs = (hub, branch), (cycle < visit_count, is_optimal), (0 * hub, payoffs), (0 * hub, 0 * hub)
    dataset = make_dataset(*(np.c_[x].ravel() for x in (*pairs, (0 * hub, is_last), (branch, hub))))
    policy = certify.Smoothed(SIGN_POLICY, 1.0)
    options = {"discount": 0.5, "functions": certify.Neural(steps=2000, hidden=(16,))}
    certificate = certify.nested_certificate(
        KEY, policy, dataset, [0, 1.5], check_support=False, **options
    )

    deviation = (stats.norm.cdf(1) - stats.norm.cdf(1 - 1.5)) / 2
    half_width = stats.norm.ppf(0.975) * deviation / 3 / visit_count**0.5  # γ/(1 + γ) = 1/3
    assert certificate.diagnostics.fitting_error[1] > half_width
