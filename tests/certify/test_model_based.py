"""The nested certificate inside a dynamics ensemble, on problems with exact values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from certify import (
    ModelBased,
    Neural,
    Smoothed,
    Status,
    algorithm3,
    nested_certificate,
    survival_certificate,
    tail_certificates,
)
from offline_agents import Dynamics, InputError, as_policy
from tests.fixtures import (
    KEY,
    SIGN_POLICY,
    compute_linear_value,
    make_cliff_dataset,
    make_linear_dataset,
    make_linear_policy,
    make_one_state_dataset,
    make_table_policy,
)

SMALL = ModelBased(Dynamics(members=3, hidden=(16, 16), steps=400), environments=32, rounds=4)
CLIFF, CLIFF_POLICY = make_cliff_dataset(), Smoothed(SIGN_POLICY, 1.0)
CLIFF_OPTIONS = {"discount": 0.9, "reward_range": (0, 1)}
RADII = np.array([0, 0.25, 0.5])
SAFE_PROBABILITY = stats.norm.cdf(1 - RADII)


@pytest.fixture(scope="module")
def cliff_model():
    return SMALL.fit(KEY, CLIFF)


def test_cliff_bound_is_just_below_the_optimal_attack(cliff_model):
    certificate = nested_certificate(
        KEY, CLIFF_POLICY, CLIFF, RADII, functions=cliff_model, **CLIFF_OPTIONS
    )
    exact = 0.1 * SAFE_PROBABILITY / (1 - 0.9 * SAFE_PROBABILITY)
    assert (certificate.status == Status.OK).all() and certificate.claim.endswith("calibrated")
    assert (certificate.lower < exact).all() and certificate.lower[1:] == pytest.approx(
        exact[1:], abs=0.03
    )
    # Without an attack, three members and one draw per step leave a wider margin.
    assert (
        certificate.estimate[0] == pytest.approx(exact[0], abs=0.02) and certificate.lower[0] > 0.27
    )
    assert certificate.clean.upper > exact[0]
    critic = jax.device_get(certificate.critic)
    unsafe, safe = jax.jit(jax.vmap(lambda action: critic(jnp.ones(1), action)))(jnp.arange(2))
    assert safe > unsafe + 0.1
    deductions = "support_cost sampling_error fitting_error simulation_error noise_cost model_bias"
    total = sum(getattr(certificate.diagnostics, name) for name in [*deductions.split(), "drift"])
    np.testing.assert_allclose(certificate.estimate - total, certificate.lower, atol=1e-5)


def test_unlogged_action_gets_the_floor_and_the_exit_limit_holds_at_each_radius(cliff_model):
    """The dataset, of the cliff's shape, holds only the safe action."""
    dataset = CLIFF.replace(action=1 + 0 * CLIFF.action, reward=1 + 0 * CLIFF.reward)
    dataset = dataset.replace(terminated=CLIFF.terminated & False)
    dataset = dataset.replace(truncated=CLIFF.terminated | CLIFF.truncated)
    policy, radii = Smoothed(SIGN_POLICY, 0.6), 0.6 * RADII
    options = {"functions": SMALL.fit(KEY, dataset), "discount": 0.9}
    certificate = nested_certificate(KEY, policy, dataset, radii, reward_range=(0, 1), **options)
    safe = stats.norm.cdf(1 / 0.6 - RADII)
    exit_probability = (1 - safe) / (1 - 0.9 * safe)
    assert certificate.diagnostics.exit_chance[0] == pytest.approx(exit_probability[0], abs=0.04)
    assert certificate.status.tolist()[::2] == [Status.OK, Status.UNSUPPORTED]
    assert certificate.lower[0] < 0.1 * safe[0] / (1 - 0.9 * safe[0])
    inferred = nested_certificate(KEY, policy, dataset, radii, **options)
    assert inferred.status[0] == Status.NEEDS_REWARD_RANGE and inferred.lower[0] == -np.inf


def test_ensemble_of_another_dataset_is_rejected(cliff_model):
    with pytest.raises(InputError, match="Pass the dataset that it was fitted on"):
        nested_certificate(KEY, CLIFF_POLICY, make_cliff_dataset(2000), 0.0, functions=cliff_model)
    other = CLIFF.replace(reward=1 - CLIFF.reward)
    certificate = nested_certificate(
        KEY, CLIFF_POLICY, other, RADII, functions=cliff_model, **CLIFF_OPTIONS
    )
    assert (certificate.status == Status.INVALID_INPUT).all()


def make_bandit(actions, rewards):
    return make_one_state_dataset(actions, rewards, np.ones(len(actions)))


@pytest.mark.slow
def test_bound_accounts_for_an_action_too_rare_to_be_simulated():
    actions = np.arange(4000) % 2
    dataset = make_bandit(actions, np.where(actions, 1, -100))
    policy = Smoothed(SIGN_POLICY, 1 / stats.norm.ppf(0.998))
    options = {"discount": 0, "functions": SMALL.replace(environments=4).fit(KEY, dataset)}
    for key in jax.random.split(KEY, 12):
        assert -3 < nested_certificate(key, policy, dataset, 0.0, **options).lower < 1 - 101 * 0.002


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "row_count", "probability"),
    [(8, 4000, 0.999), (20, 4000, 0.999), (8, 4000, 0.3), (40, 60_000, 0.999)],
)
def test_rarely_logged_action_stays_below_its_binomial_limit(count, row_count, probability):
    """In the last case the action is beyond the leverage's 99.9% quantile, yet well covered."""
    actions = np.arange(row_count) < count
    policy = make_table_policy([[1 - probability, probability]] * 2)
    options = {"discount": 0, "reward_range": (0, 1), "functions": SMALL}
    certificate = nested_certificate(KEY, policy, make_bandit(actions, actions), 0.0, **options)
    assert 0.3 < certificate.lower / probability < 0.05 ** (1 / count)


@pytest.mark.slow
def test_bound_accounts_for_an_unseen_penalty_of_a_rarely_selected_action():
    dataset = make_bandit(np.arange(4000) >= 8, np.ones(4000))
    policy = Smoothed(SIGN_POLICY, 1 / stats.norm.ppf(0.97))
    options = {"discount": 0, "reward_range": (-100, 1), "functions": SMALL}
    certificate = nested_certificate(KEY, policy, dataset, 0.0, **options)
    assert -2 < certificate.lower < 1 - 101 * 0.03 * (1 - 0.05 ** (1 / 8))


@pytest.mark.slow
def test_total_budget_is_spent_before_the_episode_ends():
    actions = np.arange(4000) % 2
    options = {"discount": 0.9, "budget": "total", "functions": SMALL}
    certificate = nested_certificate(
        KEY, CLIFF_POLICY, make_bandit(actions, actions), 2 * RADII, **options
    )
    exact = 0.1 * stats.norm.cdf(1 - 2 * RADII)
    assert (certificate.lower < exact).all() and certificate.lower == pytest.approx(exact, abs=0.01)


@pytest.mark.slow
def test_survival_certificate_is_just_below_the_exact_probability(cliff_model):
    certificate = survival_certificate(
        KEY, CLIFF_POLICY, CLIFF, RADII, steps=4, functions=cliff_model
    )
    exact = SAFE_PROBABILITY**4
    assert (certificate.lower < exact).all() and certificate.lower == pytest.approx(exact, abs=0.08)


@pytest.mark.slow
def test_cvar_bound_accounts_for_the_reward_noise():
    """One step whose reward is 1 with probability 0.8, for either action."""
    generator = np.random.default_rng(0)
    dataset = make_one_state_dataset(
        generator.random(4000) < 0.5, generator.random(4000) < 0.8, np.ones(4000)
    )
    options = {"levels": [0.1, 0.5], "discount": 0, "functions": SMALL}
    lower = tail_certificates(KEY, CLIFF_POLICY, dataset, [0.0], **options).cvar.lower[0]
    assert lower[0] == 0 and 0.45 < lower[1] < 0.6


@pytest.mark.slow
def test_user_functions_replace_the_reward_and_add_terminations():
    dataset, policy = make_linear_dataset(), Smoothed(make_linear_policy(0.5), 0.2)
    model = SMALL.replace(
        reward_function=lambda state, action, next_state: 1.0,
        termination_function=lambda state, action, next_state: next_state[0] > -100,
    )
    options = {"discount": 0.9, "reward_range": (-10, 1), "functions": model}
    assert nested_certificate(KEY, policy, dataset, 0.0, **options).estimate == pytest.approx(
        0.1, abs=0.005
    )


@pytest.mark.slow
def test_nested_certificate_accepts_a_traced_dataset_sigma_and_radius():
    def certify(sigma, dataset):
        policy = Smoothed(make_linear_policy(0.8), sigma)
        options = {"discount": 0.9, "reward_range": (-10, 0), "functions": SMALL}
        return nested_certificate(KEY, policy, dataset, jnp.array([0, sigma / 4]), **options)

    sigmas = np.float32([0.2, 0.6])
    certificate = jax.jit(jax.vmap(certify, (0, None)))(
        sigmas, make_linear_dataset(episode_count=500)
    )
    exact = np.array([compute_linear_value(0.8, sigma, 0.9) for sigma in sigmas])
    assert (certificate.status == Status.OK).all() and (certificate.lower[:, 0] < exact).all()
    assert certificate.estimate[:, 0] == pytest.approx(exact, rel=0.1)
    assert (certificate.estimate[:, 1] < certificate.estimate[:, 0]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action_noise", "policy", "status"),
    [
        (0.0, Smoothed(make_linear_policy(0.5), 0.4), Status.UNSUPPORTED),
        (0.7, Smoothed(as_policy(lambda x: 0 * jnp.sqrt(x + 1.5) - x / 2), 0.2), Status.NOT_FINITE),
    ],
    ids=["deterministic behaviour", "policy that gives NaN"],
)
def test_nested_certificate_with_a_fault_has_no_bound(action_noise, policy, status):
    options = {"discount": 0.9, "reward_range": (-10, 0), "functions": SMALL}
    certificate = nested_certificate(
        KEY, policy, make_linear_dataset(action_noise=action_noise), 0.0, **options
    )
    assert (certificate.status, certificate.lower) == (status, -np.inf)


@pytest.mark.slow
def test_model_free_bounds_do_not_exceed_the_model(cliff_model):
    """The model's reward for the safe action is half of the logged one."""
    model = cliff_model.replace(reward_function=lambda state, action, next_state: 0.5 * action)
    functions = Neural(steps=2000, hidden=(16,), networks=3, model=model)
    options = CLIFF_OPTIONS | {"functions": functions}
    nested = nested_certificate(KEY, CLIFF_POLICY, CLIFF, 0.0, **options).clean
    for interval in (nested, algorithm3(KEY, CLIFF_POLICY, CLIFF, **options)):
        assert interval.estimate == pytest.approx(0.346532, abs=0.02)
        assert 0.1 < interval.lower < 0.346532 / 2 < 0.346532 < interval.upper
        assert interval.diagnostics.model_check_cost > 0.1
