"""The DICE family, fitted Q evaluation and importance sampling, against exact values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import certify
from certify import Smoothed, Status, Tabular, fit_problem, lift
from certify.dice.lagrangian import LAGRANGIANS
from certify.importance import concentration
from experiments.studies import paper_bounds
from offline_agents import InputError, load_dataset, make_dataset, save_dataset
from tests.fixtures import (
    KEY,
    SIGN_POLICY,
    FrozenLake,
    make_bandit_dataset,
    make_cliff_dataset,
    make_linear_dataset,
    make_table_policy,
    pad_dataset,
)

pytestmark = pytest.mark.usefixtures("without_optimisations")
DISCOUNT = 0.7
IMPORTANCE_ESTIMATORS = [certify.per_decision_is, certify.weighted_is, certify.doubly_robust]
BEHAVIOUR = np.array([[0.5, 0.5], [0.4, 0.6], [0.6, 0.4]])
TARGETS = np.array([[[0.2, 0.8], [0.3, 0.7], [0.3, 0.7]], [[0.8, 0.2], [0.6, 0.4], [0.7, 0.3]]])
# Three states and two actions. A row's missing probability mass is a termination.
TRANSITIONS = (
    np.array([[[5, 1, 0], [1, 6, 2]], [[4, 2, 1], [0, 3, 6]], [[3, 1, 1], [1, 2, 6]]]) / 10
)
REWARD = np.array([[-1.0, 0.5], [0.0, 1.0], [-0.5, 2.0]])


def compute_visitation(table):
    transition_matrix = np.einsum("sa,sat->st", table, TRANSITIONS)
    return (
        (1 - DISCOUNT) * np.linalg.inv(np.eye(3) - DISCOUNT * transition_matrix)[0][:, None] * table
    )


@functools.cache
def make_chain_dataset(episode_count=10_000):
    rng, state, rows = np.random.default_rng(0), 0, []
    while episode_count:
        action = int(rng.random() < BEHAVIOUR[state, 1])
        next_state = np.searchsorted(TRANSITIONS[state, action].cumsum(), rng.random())
        rows.append((state, action, REWARD[state, action], next_state == 3, False, next_state % 3))
        state, episode_count = next_state % 3, episode_count - (next_state == 3)
    columns = list(map(np.array, zip(*rows, strict=True)))
    return make_dataset(*columns, behaviour_log_probabilities=np.log(BEHAVIOUR[*columns[:2]]))


def run_on_chain(estimator, table, **options):
    options |= {"discount": DISCOUNT, "functions": Tabular.of(make_chain_dataset())}
    return estimator(KEY, make_table_policy(table), make_chain_dataset(), **options)


@pytest.mark.parametrize("dice", LAGRANGIANS)
def test_dice_solver_finds_the_exact_ratios_and_value(dice):
    dataset = make_chain_dataset()
    pair = 2 * np.int32(dataset.observation[:, 0]) + dataset.action
    for table in TARGETS:
        fitted = run_on_chain(fit_problem, table, dice=dice, draws=16)
        exact = compute_visitation(table).ravel() / (np.bincount(pair) / len(pair))
        np.testing.assert_allclose(fitted.ratios(), exact[pair], rtol=0.05)
        interval, true_value = fitted.mean_policy(), np.sum(compute_visitation(table) * REWARD)
        assert interval.status == Status.OK and interval.estimate == pytest.approx(
            true_value, abs=0.01
        )
        assert true_value - 0.03 < interval.lower < true_value < interval.upper < true_value + 0.03


@pytest.mark.parametrize("estimator", [certify.fqe, *IMPORTANCE_ESTIMATORS])
def test_estimate_matches_the_target_policy_value(estimator):
    draw_count = None if estimator is certify.fqe else 64
    for table in TARGETS:
        interval, true_value = (
            run_on_chain(estimator, table, draws=draw_count),
            np.sum(compute_visitation(table) * REWARD),
        )
        assert interval.estimate == pytest.approx(true_value, abs=0.04)
        assert interval.upper - interval.lower < 0.4
        assert interval.status == (Status.OK if estimator is certify.fqe else Status.ESTIMATE_ONLY)


def test_gendice_under_algorithm2_is_lifted_when_every_reward_is_one():
    """Without an absorbing state, normalising would give nearly 1."""
    dataset, policy = make_cliff_dataset(20_000), Smoothed(SIGN_POLICY, 1.0)
    options = {"dice": "gendice", "discount": 0.9, "functions": Tabular.of(dataset)}
    lower = lift(certify.algorithm2(KEY, policy, dataset, **options), np.array([0, 0.5])).lower
    assert 0.33 < lower[0] < 0.346532 and 0.02 < lower[1] < 0.027665


def test_dualdice_on_policy_has_the_normal_half_width():
    rewards, ones = np.random.default_rng(0).normal(size=4000), np.ones(4000)
    dataset = make_dataset(ones, ones, rewards, ones, 0 * ones)
    options = {"dice": "dualdice", "discount": 0, "functions": Tabular.of(dataset)}
    interval = certify.algorithm1(KEY, SIGN_POLICY, dataset, **options)
    assert interval.upper - interval.lower == pytest.approx(2 * 1.96 / 4000**0.5, rel=0.15)
    assert interval.effective_episodes == pytest.approx(4000, rel=1e-3)


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (certify.algorithm3, {"dice": "bestdice"}),
        (certify.per_decision_is, {"interval": "bernstein"}),
    ],
)
def test_estimator_gives_an_unlogged_action_the_floor(estimator, options):
    ones = np.ones(4000)
    dataset = make_dataset(ones, ones, -ones, ones, 0 * ones, behaviour_log_probabilities=0 * ones)
    options |= {
        "discount": 0,
        "reward_range": (-10, 0),
        "functions": Tabular.of(dataset),
        "draws": 64,
    }
    interval = estimator(KEY, Smoothed(SIGN_POLICY, 1.0), dataset, **options)
    expected = -0.841345 - 10 * 0.158655
    assert interval.status == Status.OK and expected - 0.4 < interval.lower < expected


@pytest.mark.parametrize("estimator", IMPORTANCE_ESTIMATORS[:2])
def test_importance_sampling_treats_rewards_after_a_truncation_as_unknown(estimator):
    ones = np.ones(400)
    dataset = make_dataset(
        ones.cumsum(), ones, ones, 0 * ones, time_limit=2, behaviour_log_probabilities=0 * ones
    )
    options = {"discount": 0.5, "reward_range": (-1, 3), "draws": 1}
    interval = estimator(KEY, SIGN_POLICY, dataset, **options)
    np.testing.assert_allclose(
        [interval.lower, interval.estimate, interval.upper], [0.5, 1, 1.5], 1e-5
    )


@pytest.mark.parametrize("dice", ["coindice", "dualdice"])
def test_dice_keeps_the_sampling_error_of_an_action_from_one_episode(dice):
    actions, rewards = np.arange(2500) < 500, np.arange(2500) % 2
    timeouts = np.where(actions, np.arange(2500) == 499, rewards)
    ones = np.ones(2500)
    dataset = make_dataset(ones, actions, actions * rewards, 0 * ones, timeouts, ones)
    options = {"dice": dice, "discount": 0.5, "functions": Tabular.of(dataset)}
    interval = certify.algorithm1(KEY, SIGN_POLICY, dataset, **options)
    assert 0.4 < interval.lower < 0.5 - 1.95 * 0.5 / 500**0.5


def test_importance_sampling_rejects_incorrect_or_missing_probabilities():
    dataset = make_bandit_dataset().replace(
        behaviour_log_probability=np.full(4000, np.log(0.4), "f")
    )
    options = {"discount": 0, "interval": "bernstein", "draws": 64}
    interval = certify.per_decision_is(KEY, Smoothed(SIGN_POLICY, 1.0), dataset, **options)
    assert interval.status == Status.INVALID_INPUT
    with pytest.raises(InputError, match="behaviour's probability"):
        certify.weighted_is(KEY, SIGN_POLICY, make_bandit_dataset())


def test_lower_limits_match_scipy_and_their_formulas():
    samples = np.random.default_rng(0).exponential(size=60).astype(np.float32)
    mean, std, args = samples.mean(), samples.std(ddof=1), (KEY, jnp.asarray(samples), 0.025, 9.0)
    bca = stats.bootstrap([samples], np.mean, rng=0).confidence_interval.low
    assert concentration.compute_bootstrap_limit(*args) == pytest.approx(bca, abs=0.015)
    student = stats.ttest_1samp(samples, 0).confidence_interval().low
    assert concentration.compute_student_limit(*args) == pytest.approx(student, abs=1e-4)
    assert concentration.compute_hoeffding_limit(*args) == pytest.approx(
        mean - 9 * 0.175330, abs=1e-4
    )
    assert concentration.compute_bernstein_limit(*args) == pytest.approx(
        mean - std * 0.382188 - 9 * 0.173300, abs=1e-4
    )


@pytest.mark.slow
def test_dice_on_frozen_lake_covers_and_coindice_is_half_as_wide_as_bernstein():
    lake = FrozenLake()
    behaviour, target = lake.make_epsilon_greedy(0.2), lake.make_epsilon_greedy(0.0)
    functions = Tabular.of(
        pad_dataset(lake.sample_dataset(lake.make_epsilon_greedy(0.5), 400, 0), 10_000)
    )
    options = {"functions": functions, "reward_range": (0, 1), "draws": 1}
    true_value = lake.compute_value(target)
    endpoints = []
    for seed in range(40):
        dataset, key = lake.sample_dataset(behaviour, 200, seed), jax.random.key(seed)
        probabilities = behaviour[np.int32(dataset.observation[:, 0]), np.asarray(dataset.action)]
        dataset = pad_dataset(
            dataset.replace(behaviour_log_probability=np.log(probabilities, dtype="f")), 7000
        )
        fitted = fit_problem(key, make_table_policy(target), dataset, **options)
        sampled = certify.per_decision_is(
            key, make_table_policy(target), dataset, interval="bernstein", **options
        )
        intervals = fitted.mean_policy(), fitted.mean_policy(dice="dualdice"), sampled
        endpoints.append([[interval.lower, interval.upper] for interval in intervals])
    lower, upper = np.transpose(endpoints)
    covered = ((lower <= true_value) & (true_value <= upper)).mean(axis=1)
    widths = (upper - lower).mean(axis=1)
    print(f"CoinDICE, DualDICE and Bernstein: coverage {covered}, mean widths {widths}")
    assert (covered >= 0.92).all() and widths[0] < widths[2] / 2


def test_fit_linear_rewards_reports_its_error_and_is_never_certified(tmp_path):
    dataset, held_out = make_linear_dataset(), make_linear_dataset(seed=1)
    model = certify.fit_linear_rewards(KEY, dataset)
    assert model.weights.shape == (10,)
    error = np.sqrt(np.mean((model.relabel(held_out).reward - held_out.reward) ** 2))
    assert model.error.root_mean_square == pytest.approx(error, rel=0.4)
    assert error < 0.2 * dataset.reward.std()

    save_dataset(
        tmp_path / "dataset",
        certify.fit_linear_rewards(KEY, make_bandit_dataset()).relabel(make_bandit_dataset()),
    )
    dataset, policy = load_dataset(tmp_path / "dataset"), Smoothed(SIGN_POLICY, 1.0)
    for estimator in (certify.algorithm3, certify.fqe):
        interval = estimator(KEY, policy, dataset, discount=0, functions=Tabular.of(dataset))
        assert interval.estimate == pytest.approx(0.8413, abs=0.01)
        assert lift(interval, 0.0).status == Status.ESTIMATE_ONLY


def test_paper_bounds_match_their_formulas():
    lower, upper = paper_bounds.apply_hoeffding_step([0.1, 0.3], [0.3, 0.7], 1 - np.exp(-2), 0.1)
    assert (lower, upper) == pytest.approx((0.1 - 0.52**0.5 / 2, 0.6 + 0.52**0.5 / 2))
    assert paper_bounds.compute_run_percentile(np.arange(1, 1001), 0.1, 200, 0.95) == 65
