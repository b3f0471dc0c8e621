"""Algorithms 1-3 with tabular functions, against exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from certify import Smoothed, Status, Tabular, algorithm2, algorithm3, coindice, lift
from certify.problem import Problem
from offline_agents import InputError, as_policy, make_dataset
from tests.fixtures import (
    KEY,
    SIGN_POLICY,
    FrozenLake,
    make_bandit_dataset,
    make_cliff_dataset,
    make_one_state_dataset,
    make_table_policy,
    pad_dataset,
)

pytestmark = pytest.mark.usefixtures("without_optimisations")
SMOOTHED = Smoothed(SIGN_POLICY, 1.0)
RADII = np.array([0, 0.5, 1])


def run_tabular(estimator, policy, dataset, **options):
    return estimator(KEY, policy, dataset, functions=Tabular.of(dataset), **options)


def compute_coverage(intervals, true_value):
    assert all(interval.status == Status.OK for interval in intervals)
    return np.mean([interval.lower <= true_value <= interval.upper for interval in intervals])


@pytest.mark.parametrize("estimator", [algorithm2, algorithm3])
@pytest.mark.parametrize(
    ("make_problem", "discount", "exact"),
    [
        (make_bandit_dataset, 0, [0.841345, 0.691462, 0.5]),
        (make_cliff_dataset, 0.9, [0.346532, 0.027665, 0.000229]),
    ],
)
def test_estimator_matches_the_exact_bandit_and_cliff_values(
    estimator, make_problem, discount, exact
):
    interval = run_tabular(estimator, SMOOTHED, make_problem(40_000), discount=discount)
    assert interval.estimate == pytest.approx(exact[0], abs=0.002)
    assert interval.lower < exact[0] < interval.upper
    lower = lift(interval, RADII).lower
    assert (lower <= np.array(exact)).all()
    np.testing.assert_allclose(lower, exact, atol=0.012)


def test_algorithm1_certifies_only_radius_zero():
    interval = run_tabular(coindice, SIGN_POLICY, make_bandit_dataset(), discount=0)
    assert interval.estimate == pytest.approx(1)
    assert lift(interval, RADII).status.tolist() == [0, Status.NOT_SMOOTHED, Status.NOT_SMOOTHED]


@pytest.mark.parametrize("divergence", ["kl", "chi2"])
def test_bandit_intervals_cover(divergence):
    means, target = np.array([0.3, 0.7]), [[0.05, 0.95]] * 2
    intervals = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        actions = (rng.random(200) < 0.55).astype(int)
        dataset = make_one_state_dataset(actions, rng.random(200) < means[actions], np.ones(200))
        options = {"discount": 0, "divergence": divergence, "functions": Tabular.of(dataset)}
        intervals.append(
            coindice(jax.random.key(seed), make_table_policy(target), dataset, **options)
        )
    coverage = compute_coverage(intervals, means @ target[0])
    width = np.mean([i.upper - i.lower for i in intervals])
    print(f"bandit, {divergence}: coverage {coverage:.3f}, mean width {width:.3f}")
    assert coverage >= 0.92 and width < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("divergence", ["kl", "chi2"])
def test_frozen_lake_intervals_cover(divergence):
    lake = FrozenLake()
    behaviour, target = lake.make_epsilon_greedy(0.2), lake.make_epsilon_greedy(0.0)
    functions = Tabular.of(
        pad_dataset(lake.sample_dataset(lake.make_epsilon_greedy(0.5), 400, 0), 10_000)
    )
    intervals = [
        coindice(
            jax.random.key(seed),
            make_table_policy(target),
            pad_dataset(lake.sample_dataset(behaviour, 200, seed), 7000),
            functions=functions,
            reward_range=(0, 1),
            divergence=divergence,
        )
        for seed in range(200)
    ]
    true_value = lake.compute_value(target)
    coverage, lower = (
        compute_coverage(intervals, true_value),
        np.median([i.lower for i in intervals]) / true_value,
    )
    print(
        f"FrozenLake, {divergence}: coverage {coverage:.3f}, median lower end / truth {lower:.3f}"
    )
    assert coverage >= 0.92 and lower > 0.6
    assert np.mean([i.estimate for i in intervals]) == pytest.approx(true_value, rel=0.03)


@pytest.mark.parametrize("weights", ["episode", "transition"])
def test_coindice_on_policy_has_the_normal_half_width(weights):
    rewards = np.random.default_rng(0).normal(size=4000)
    dataset = make_one_state_dataset(np.ones(4000), rewards, np.ones(4000))
    interval = run_tabular(coindice, SIGN_POLICY, dataset, discount=0, weights=weights)
    half_width = stats.norm.ppf(0.975) * rewards.std() / 4000**0.5
    expected = rewards.mean() + half_width * np.array([-1, 1])
    np.testing.assert_allclose([interval.lower, interval.upper], expected, atol=0.02 * half_width)
    assert interval.status == (Status.OK if weights == "episode" else Status.ESTIMATE_ONLY)


@pytest.mark.parametrize(
    ("sigma", "pull_count", "probability"), [(0.6, 1, 0.5), (1, 2, 0.5), (1, 5, 0.65)]
)
def test_algorithm3_keeps_a_margin_for_a_rare_action_without_logged_failures(
    sigma, pull_count, probability
):
    dataset = make_one_state_dataset(np.arange(4000) >= pull_count, np.ones(4000), np.ones(4000))
    interval = run_tabular(algorithm3, Smoothed(SIGN_POLICY, sigma), dataset, discount=0)
    assert interval.lower < 1 - stats.norm.cdf(-1 / sigma) * (1 - probability)


def test_coindice_keeps_a_sampling_error_for_actions_logged_once():
    rewards, ones = np.arange(100) < 59, np.ones(100)  # a fair coin does so 4% of the time
    dataset = make_dataset(0 * ones, np.arange(100), rewards, ones, 0 * ones)
    assert (
        run_tabular(coindice, make_table_policy([ones / 100]), dataset, discount=0, draws=64).lower
        < 0.5
    )


def test_algorithm3_rejects_noise_that_float32_rounds_away():
    dataset = make_bandit_dataset()
    dataset = dataset.replace(observation=1e6 * dataset.observation)
    policy = Smoothed(as_policy(lambda x: x[0] >= 1e6), 0.01)
    with pytest.raises(InputError, match="dimension 0 is so large"):
        run_tabular(algorithm3, policy, dataset, discount=0)


def test_coindice_with_a_long_horizon_keeps_its_precision():
    rewards = np.random.default_rng(0).random(100_000)
    ones = np.ones(100_000)
    dataset = make_dataset(ones, ones, rewards, 0 * ones, None, ones, time_limit=1000)
    interval = run_tabular(coindice, SIGN_POLICY, dataset, discount=0.999)
    assert interval.estimate == pytest.approx(rewards.mean(), abs=0.002)


@pytest.mark.parametrize("unlogged_action", [0, 7, -1])
def test_algorithm3_gives_unlogged_actions_the_floor(unlogged_action):
    dataset = make_one_state_dataset(np.ones(4000), -np.ones(4000), np.ones(4000))
    policy = Smoothed(as_policy(lambda a, x: jnp.where(x[0] > 0, 1, a), unlogged_action), 1.0)
    interval = run_tabular(algorithm3, policy, dataset, discount=0, reward_range=(-10, 0))
    expected = -0.841345 - 10 * 0.158655
    assert expected - 0.1 < interval.lower < expected
    assert interval.diagnostics.unsupported_share == pytest.approx(0.158655, abs=0.005)


def test_missing_next_states_do_not_inflate_terminations():
    """Each step costs 1 and ends the episode with probability 0.3; the time limit is 2."""
    first, second = np.random.default_rng(0).random((2, 6000)) < 0.3
    logged = np.c_[np.ones(6000, bool), ~first].ravel()
    terminals = np.c_[first, second].ravel()[logged]
    ones = np.ones(len(terminals))
    dataset = make_dataset(ones, ones, -ones, terminals, time_limit=2)
    interval = run_tabular(coindice, SIGN_POLICY, dataset, discount=0.9)
    assert interval.lower < -0.1 / (1 - 0.9 * 0.7) < interval.upper


def test_missing_next_states_in_one_state_do_not_hide_terminations_in_another():
    """Episodes from state 2 are truncated after a step. In state 1, half of the steps terminate."""
    terminals = np.append(np.random.default_rng(0).random(40_000) < 0.5, [True] + [False] * 20_000)
    timeouts = np.arange(60_001) > 40_000
    dataset = make_dataset(1 + timeouts, np.ones(60_001), np.ones(60_001), terminals, timeouts)
    weights = Problem(None, dataset, 0.9, 0, 1).compute_row_weights(favour_early_steps=False)
    assert weights @ dataset.terminated / (weights @ ~timeouts) == pytest.approx(0.5, abs=0.03)


def test_algorithm2_correction_and_hoeffding_margins_match_their_formulas():
    def compute_margins(**options):
        interval = run_tabular(algorithm2, SMOOTHED, make_bandit_dataset(), discount=0, **options)
        return interval.lower + interval.diagnostics.draw_error, interval.diagnostics.draw_error

    (base, _), (corrected, hoeffding) = (
        compute_margins(),
        compute_margins(correction=0.1, draw_bound="hoeffding"),
    )
    assert base - corrected == pytest.approx(0.1, abs=1e-6)
    assert hoeffding == pytest.approx((np.log(2 / 0.01) / 64) ** 0.5, rel=1e-5)


TRACED_DEFAULTS = {
    "discount": 0.5,
    "confidence": 0.9,
    "reward_range": (0.0, 1.0),
    "correction": 0.0,
}


@jax.jit
def run_traced(policy, dataset, functions, options):
    return algorithm3(KEY, policy, dataset, functions=functions, draws=2, **options)


@pytest.mark.parametrize(
    "options",
    [{"discount": 1.0}, {"confidence": 95.0}, {"reward_range": (0.5, 1.0)}, {"correction": -1.0}],
)
def test_algorithm3_with_an_option_out_of_range_gives_no_bound(options):
    """A concrete value raises an error that names it, and a traced one gives a status."""
    dataset = make_bandit_dataset()
    with pytest.raises(InputError, match=min(options)):
        run_tabular(algorithm3, SMOOTHED, dataset, **options)
    interval = run_traced(SMOOTHED, dataset, Tabular.of(dataset), TRACED_DEFAULTS | options)
    assert (interval.status, interval.lower) == (Status.INVALID_INPUT, -np.inf)
