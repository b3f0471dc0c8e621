"""The public functions under the caller's jit and vmap, and their input checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import certify
from certify import (
    Neural,
    Smoothed,
    Tabular,
    algorithm2,
    algorithm3,
    coindice,
    lift,
    observation_std,
)
from certify.dice import fitted
from certify.options import Options, build_problem
from offline_agents import InputError, as_policy
from tests.fixtures import (
    KEY,
    SIGN_POLICY,
    StepCounterPolicy,
    make_bandit_dataset,
    make_linear_dataset,
    make_linear_policy,
)

pytestmark = pytest.mark.usefixtures("without_model_check", "without_optimisations")


@pytest.mark.parametrize("is_neural", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sweep_over_seeds_and_sigmas_traces_once(is_neural):
    dataset, traces = make_bandit_dataset(1000), []
    functions = Neural(steps=1000, hidden=(8,), networks=3) if is_neural else Tabular.of(dataset)

    def certify(key, sigma, dataset):
        traces.append(sigma)
        policy = Smoothed(SIGN_POLICY, sigma)
        interval = algorithm2(key, policy, dataset, discount=0, draws=8, functions=functions)
        return interval.estimate, lift(interval, jnp.array([0, 0.5])).lower

    sweep = jax.jit(jax.vmap(jax.vmap(certify, (None, 0, None)), (0, None, None)))
    for seed, sigmas in enumerate([np.array([1.0, 2.0]), np.array([0.7, 1.5])]):
        estimates, lower = sweep(jax.random.split(jax.random.key(seed), 3), sigmas, dataset)
        np.testing.assert_allclose(estimates, [stats.norm.cdf(1 / sigmas)] * 3, atol=0.02)
        exact = stats.norm.cdf(np.array([1, 0.5]) / sigmas[:, None])
        assert (lower < exact).all() and (lower > exact - 0.15).all()
    assert len(traces) == 1


def test_algorithm3_compiles_once_for_numbers_of_any_type():
    dataset = make_bandit_dataset(100)
    cache_size = fitted._compute_mixture_interval._cache_size()
    for sigma, discount, reward_range in [
        (1, 0, None),
        (0.5, 0.5, (0, 1)),
        (jnp.float32(2), np.float64(0), (0, 2.0)),
    ]:
        policy = Smoothed(SIGN_POLICY, sigma)
        algorithm3(
            KEY,
            policy,
            dataset,
            discount=discount,
            reward_range=reward_range,
            functions=Tabular.of(dataset),
        )
    assert fitted._compute_mixture_interval._cache_size() == cache_size + 1


@pytest.mark.parametrize("estimator", [algorithm2, algorithm3])
@pytest.mark.slow
def test_estimator_memory_does_not_grow_with_the_draws(estimator):
    dataset = make_linear_dataset(episode_count=2500)

    def measure_memory(draw_count):
        policy = Smoothed(make_linear_policy(0.5), 0.1)
        options = {"draws": draw_count, "functions": Neural(networks=2), "check_support": False}
        call = jax.jit(lambda dataset: estimator(KEY, policy, dataset, **options))
        return call.lower(dataset).compile().memory_analysis().temp_size_in_bytes

    assert measure_memory(1024) < 1.05 * measure_memory(16)


def test_interval_sigma_is_that_of_the_least_noisy_dimension():
    dataset = make_bandit_dataset(100)
    dataset = dataset.replace(
        **{n: jnp.ones((100, 2)) for n in ("observation", "next_observation")}
    )

    def compute_sigma(policy):
        return algorithm3(KEY, policy, dataset, functions=Tabular.of(dataset)).sigma

    assert compute_sigma(Smoothed(SIGN_POLICY, np.array([2, 0.5]), np.ones(2))) == 0.5
    assert compute_sigma(Smoothed(SIGN_POLICY, np.array([2, 2]), np.array([1, 0]))) == 0


def test_smoothed_noise_std_is_sigma_times_the_unit():
    policy = Smoothed(as_policy(lambda x: x), 0.5, np.array([1, 4]))
    observations, _ = jax.vmap(policy.act, (0, None, None))(
        jax.random.split(KEY, 20_000), (), jnp.ones(2)
    )
    np.testing.assert_allclose(np.cov(observations.T), np.diag([0.25, 4]), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: coindice(KEY, StepCounterPolicy(), make_linear_dataset()), "has memory"),
        (
            lambda: coindice(KEY, make_linear_policy(1), make_bandit_dataset()),
            "incompatible with the dataset",
        ),
        (
            lambda: coindice(KEY, make_linear_policy(1), make_linear_dataset(episode_count=5)),
            "too few",
        ),
        (
            lambda: coindice(KEY, make_linear_policy(1), make_linear_dataset(), divergence="tv"),
            "Choose from",
        ),
        (lambda: algorithm2(KEY, make_linear_policy(1), make_linear_dataset()), "Smoothed"),
        (lambda: observation_std(make_bandit_dataset()), "constant"),
        (lambda: Tabular.of(make_linear_dataset()), "discrete actions"),
    ],
)
def test_invalid_call_raises_an_error_that_names_the_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_build_problem_lengthens_only_a_default_fit_for_a_long_horizon():
    def count_steps(functions, discount):
        dataset, options = make_linear_dataset(), Options(discount, functions=functions)
        _, options = build_problem(make_linear_policy(0.8), dataset, options)
        return options.functions.build_learner(dataset).steps, options.functions == functions

    assert count_steps(certify.Neural(), 0.9) == (8000, True)
    assert count_steps(certify.Neural(), 0.999) == (60_000, False)
    assert count_steps(certify.Neural(min_steps=70_000), 0.999)[0] == 70_000
    assert count_steps(certify.Neural(steps=100), 0.999)[0] == 100
