"""Neural and linear functions, on a linear-quadratic system whose values are exact."""

import jax.numpy as jnp
import numpy as np
import pytest

from certify import (
    Linear,
    ModelBased,
    Neural,
    Smoothed,
    Status,
    Tabular,
    algorithm2,
    algorithm3,
    choose_functions,
    lift,
)
from certify.margins import compute_truncated_mass
from certify.validation import count_duplicate_episodes
from offline_agents import InputError, as_policy, make_dataset
from offline_agents.datasets.dataset import concatenate_datasets
from tests.fixtures import (
    KEY,
    SIGN_POLICY,
    compute_linear_value,
    make_cliff_dataset,
    make_linear_dataset,
    make_linear_policy,
)

pytestmark = pytest.mark.usefixtures("without_model_check")

OPTIONS = {"discount": 0.9, "functions": Neural(steps=5000, hidden=(32, 32)), "draws": 8}
DATASET = make_linear_dataset(episode_count=500)


def compute_true_value(gain, sigma):
    starts = DATASET.observation[DATASET.episode_start]
    return compute_linear_value(gain, sigma, 0.9, start_second_moment=float(np.mean(starts**2)))


@pytest.mark.parametrize(
    "estimator", [pytest.param(algorithm2, marks=pytest.mark.slow), algorithm3]
)
@pytest.mark.parametrize(("gain", "sigma"), [(0.8, 0.2), (0.5, 1.2)])
def test_estimate_matches_the_smoothed_policy_value(estimator, gain, sigma):
    interval = estimator(KEY, Smoothed(make_linear_policy(gain), sigma), DATASET, **OPTIONS)
    assert interval.status == Status.OK
    assert interval.estimate == pytest.approx(compute_true_value(gain, sigma), rel=0.05)
    assert interval.floor < interval.lower < compute_linear_value(gain, sigma, 0.9) < interval.upper
    assert interval.diagnostics.fitting_error > 0 and interval.diagnostics.horizon_cost == 0


@pytest.mark.slow
def test_algorithm3_handles_discrete_actions_and_terminations():
    interval = algorithm3(KEY, Smoothed(SIGN_POLICY, 1.0), make_cliff_dataset(), **OPTIONS)
    assert interval.estimate == pytest.approx(0.346532, abs=0.01)
    assert 0.3 < interval.lower < 0.346532


@pytest.mark.parametrize(
    ("gain", "action_noise"),
    [(0.5, 0.05), *(pytest.param(*x, marks=pytest.mark.slow) for x in [(0.5, 0.0), (-0.3, 0.1)])],
)
def test_algorithm3_on_a_narrow_dataset_is_unsupported(gain, action_noise):
    narrow = make_linear_dataset(episode_count=500, action_noise=action_noise)
    interval = algorithm3(KEY, Smoothed(make_linear_policy(gain), 1.2), narrow, **OPTIONS)
    assert interval.status == Status.UNSUPPORTED
    assert lift(interval, 0.0).lower == -np.inf


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"functions": Linear(size=64)}, marks=pytest.mark.slow),
        {"check_support": False},
    ],
    ids=["linear", "unchecked"],
)
def test_lift_of_an_estimate_gives_no_certificate(options):
    interval = algorithm3(KEY, Smoothed(make_linear_policy(0.8), 0.2), DATASET, **OPTIONS | options)
    assert interval.estimate == pytest.approx(compute_true_value(0.8, 0.2), rel=0.05)
    assert np.isfinite(interval.lower)
    assert lift(interval, np.array([0, 0.1])).status.tolist() == [Status.ESTIMATE_ONLY] * 2


@pytest.mark.slow
def test_support_check_is_robust_to_one_outlier_action():
    narrow = make_linear_dataset(episode_count=500, action_noise=0.05)
    narrow = narrow.replace(action=narrow.action.at[7].set(9999))
    interval = algorithm3(KEY, Smoothed(make_linear_policy(0.5), 1.2), narrow, **OPTIONS)
    assert interval.status == Status.UNSUPPORTED


@pytest.mark.slow
def test_algorithm3_with_non_stationary_states_subtracts_the_horizon_cost():
    """The state is a timer. Episodes are truncated at 20, so later rewards are unknown."""
    timer = np.arange(10_000) % 20
    dataset = make_dataset(
        timer, DATASET.action, np.ones(10_000), 0 * timer, None, timer + 1, time_limit=20
    )
    policy = Smoothed(as_policy(lambda x: 0 * x), 0.2)
    interval = algorithm3(KEY, policy, dataset, **OPTIONS)
    assert interval.diagnostics.horizon_cost == pytest.approx(0.9**20, rel=1e-4)
    assert interval.lower <= 1 - 0.9**20 < interval.estimate


@pytest.mark.parametrize("row", [3, 12, 19])
def test_compute_truncated_mass_is_robust_to_one_outlier_observation(row):
    timer = np.arange(10_000.0) % 20
    observations, next_observations = timer.copy(), timer + 1
    observations[row] = next_observations[row - 1] = 1e6
    dataset = make_dataset(
        observations,
        DATASET.action,
        1 + 0 * timer,
        0 * timer,
        None,
        next_observations,
        time_limit=20,
    )
    mass = compute_truncated_mass(dataset, 0.9 ** (dataset.timestep + 1))
    assert mass == pytest.approx(0.9**20, rel=1e-4)


def test_compute_truncated_mass_detects_a_shrinking_state_distribution():
    signs = np.repeat(np.resize([-1, 1], 500), 20)
    timestep = np.arange(10_000) % 20
    observations, next_observations = signs * (1 - timestep / 25), signs * (1 - (timestep + 1) / 25)
    dataset = make_dataset(
        observations,
        DATASET.action,
        1 + 0 * timestep,
        0 * timestep,
        None,
        next_observations,
        time_limit=20,
    )
    mass = compute_truncated_mass(dataset, 0.9 ** (dataset.timestep + 1))
    assert mass == pytest.approx(0.9**20, rel=1e-4)


def test_count_duplicate_episodes_works_with_a_fixed_start_state():
    subset = DATASET.select(np.arange(500) < 20)
    subset = subset.replace(observation=subset.observation.at[subset.episode_start].set(0))
    assert (
        count_duplicate_episodes(subset),
        count_duplicate_episodes(concatenate_datasets([subset] * 3)),
    ) == (0, 40)
    assert count_duplicate_episodes(make_cliff_dataset()) == 0


def test_algorithm3_with_duplicate_episodes_gives_no_bound():
    half = DATASET.select(np.arange(500) < 250)
    doubled = concatenate_datasets([half, half])
    assert (count_duplicate_episodes(DATASET), count_duplicate_episodes(doubled)) == (0, 250)
    with pytest.raises(InputError, match="250 of the dataset's episodes are exact copies"):
        algorithm3(KEY, Smoothed(make_linear_policy(0.8), 0.2), doubled, **OPTIONS)


@pytest.mark.slow
def test_algorithm3_with_too_few_steps_for_the_horizon_is_unsettled():
    options = OPTIONS | {"discount": 0.999}
    interval = algorithm3(KEY, Smoothed(make_linear_policy(0.8), 0.2), DATASET, **options)
    assert (interval.status, interval.lower) == (Status.UNSETTLED, -np.inf)


def test_algorithm3_with_a_tiny_learning_rate_is_unsettled():
    options = OPTIONS | {"functions": OPTIONS["functions"].replace(learning_rate=1e-7)}
    interval = algorithm3(KEY, Smoothed(make_linear_policy(0.8), 0.2), DATASET, **options)
    assert (interval.status, interval.lower) == (Status.UNSETTLED, -np.inf)


@pytest.mark.slow
def test_algorithm3_of_a_policy_that_returns_nan_gives_no_bound():
    policy = Smoothed(as_policy(lambda x: 0 * jnp.sqrt(x + 1.5) - x / 2), 0.2)
    interval = algorithm3(KEY, policy, DATASET, **OPTIONS)
    assert (interval.status, interval.lower) == (Status.NOT_FINITE, -np.inf)


def test_choose_functions_gives_a_table_only_for_a_finite_problem():
    assert isinstance(choose_functions(make_cliff_dataset()), Tabular)
    assert isinstance(choose_functions(DATASET), ModelBased)
    assert isinstance(choose_functions(DATASET.replace(num_actions=2)), ModelBased)
