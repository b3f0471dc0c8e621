"""The finite-sample nested certificate, against exact values and exact attacks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from certify import (
    Smoothed,
    Status,
    Tabular,
    lift,
    nested_certificate,
    survival_certificate,
    tail_certificates,
)
from certify.nested.confidence_sets import (
    Outcomes,
    compute_empirical_mean,
    compute_robust_mean,
    count_outcomes,
)
from certify.nested.tabular import EmpiricalMDP
from certify.problem import Problem
from certify.robustness.objectives import MeanReturn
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
POLICY, RADII = Smoothed(SIGN_POLICY, 1.0), np.array([0, 0.5, 1])
CLIFF = make_cliff_dataset(20_000)
TABLE = Tabular.of(CLIFF)
SAFE_PROBABILITY = stats.norm.cdf(1 - RADII)  # of the optimal action, under the optimal attack


def assert_just_below(certificate, exact, tolerance):
    exact = np.array(exact)
    assert (certificate.status == Status.OK).all()
    assert (certificate.lower <= exact).all() and (certificate.lower > exact - tolerance).all()


@pytest.mark.parametrize(
    ("dataset", "discount", "exact"),
    [
        (make_bandit_dataset(20_000), 0.0, [0.841345, 0.691462, 0.5]),
        (CLIFF, 0.9, [0.346532, 0.183080, 0.090909]),
    ],
    ids=["bandit", "cliff"],
)
def test_nested_certificate_is_just_below_the_exact_values(dataset, discount, exact):
    certificate = nested_certificate(
        KEY, POLICY, dataset, RADII, discount=discount, functions=Tabular.of(dataset)
    )
    assert certificate.estimate == pytest.approx(exact, abs=1e-3)
    assert_just_below(certificate, exact, 0.01)
    assert certificate.clean.upper > exact[0] and certificate.claim.endswith("finite-sample")


def test_nested_certificate_with_a_horizon_bounds_the_return():
    certificate = nested_certificate(
        KEY, POLICY, CLIFF, RADII, discount=1, horizon=5, functions=TABLE
    )
    assert_just_below(certificate, [sum(p**t for t in range(1, 6)) for p in SAFE_PROBABILITY], 0.04)
    assert lift(certificate.clean, 0.1).status == Status.INVALID_INPUT


def test_survival_certificate_is_just_below_the_exact_probability():
    assert_just_below(
        survival_certificate(KEY, POLICY, CLIFF, RADII, steps=4, functions=TABLE),
        SAFE_PROBABILITY**4,
        0.01,
    )


def test_tail_certificates_match_the_exact_quantiles_and_cvar():
    levels = np.array([0.2, 0.55, 0.9])
    options = {"discount": 1, "horizon": 8, "functions": TABLE}
    tails = tail_certificates(KEY, POLICY, CLIFF, RADII, levels=levels, **options)
    below = 1 - SAFE_PROBABILITY[:, None, None] ** np.arange(1, 9)  # P(G < y)
    assert (tails.quantile.lower == np.sum(below < levels[:, None], axis=-1)).all()
    cvar = np.maximum(1 - below / levels[:, None], 0).sum(axis=-1)
    assert_just_below(tails.cvar, cvar + 1e-6, 0.1)


def test_tail_certificates_round_discounted_quantiles_down():
    tails = tail_certificates(KEY, POLICY, CLIFF, RADII, levels=0.55, discount=0.9, functions=TABLE)
    steps = np.ceil(np.log(0.45) / np.log(SAFE_PROBABILITY)) - 1
    assert_just_below(tails.quantile, 1 - 0.9 ** steps[:, None] + 1e-6, 0.03)


def test_tail_certificates_do_not_round_small_costs_away():
    ones = np.ones(5000)
    dataset = make_one_state_dataset(np.arange(5000) % 2, -0.01 * ones, 0 * ones)
    dataset = make_dataset(
        ones, dataset.action, dataset.reward, 0 * ones, None, ones, time_limit=100
    )
    options = {"discount": 1, "horizon": 10, "reward_range": (-1e4, 0), "draws": 2**14}
    tails = tail_certificates(
        KEY, POLICY, dataset, 0.0, levels=0.9, functions=Tabular.of(dataset), **options
    )
    assert -1e5 < tails.quantile.lower <= -0.1


def test_nested_certificate_with_an_overflowing_radius_is_vacuous():
    dataset = make_bandit_dataset()
    dataset = dataset.replace(
        observation=0 * dataset.observation, next_observation=0 * dataset.observation
    )
    policy, table = Smoothed(as_policy(lambda x: x[0] > -1), 1e-20), Tabular.of(dataset)
    certificate = nested_certificate(
        KEY, policy, dataset, [0, 1e20], discount=0, functions=table, draws=4096
    )
    assert certificate.lower[0] > 0.9 and certificate.status[1] == Status.VACUOUS


def test_total_budget_bound_lies_between_the_step_budget_and_the_optimal_attack():
    options = {"discount": 1, "horizon": 3, "functions": TABLE}
    total = nested_certificate(
        KEY, POLICY, CLIFF, RADII, budget="total", budget_levels=32, **options
    )
    directions = np.abs(np.random.default_rng(0).normal(size=(20_000, 3)))
    shifts = RADII[:, None, None] * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    optimal_attack = np.cumprod(stats.norm.cdf(1 - shifts), axis=-1).sum(axis=-1).min(axis=1)
    assert_just_below(total, optimal_attack, 0.08)
    assert (
        total.lower[1:] > nested_certificate(KEY, POLICY, CLIFF, RADII, **options).lower[1:]
    ).all()


def test_nested_certificate_under_vmap_flags_invalid_values():
    def certify(sigma, discount):
        policy = Smoothed(SIGN_POLICY, sigma)
        radii = jnp.array([0, 0.5, -1, jnp.nan])
        return nested_certificate(
            KEY, policy, CLIFF, radii, discount=discount, functions=TABLE, draws=4096
        )

    certificate = jax.jit(jax.vmap(certify))(jnp.array([1.0, 0.0, 1.0]), jnp.array([0.9, 0.9, 1.0]))
    invalid, ok = Status.INVALID_INPUT, Status.OK
    assert certificate.status.tolist() == [
        [ok, ok, invalid, invalid],
        [ok, Status.NOT_SMOOTHED, invalid, invalid],
        [invalid] * 4,
    ]
    assert (np.isfinite(certificate.lower) == (certificate.status == ok)).all()
    with pytest.raises(InputError, match="norm is 'l1'"):
        nested_certificate(KEY, POLICY, CLIFF, RADII, norm="l1")


def test_nested_certificate_gives_unlogged_actions_the_floor():
    ones = np.ones(5000)
    dataset = make_one_state_dataset(ones, ones, ones)
    policy = Smoothed(as_policy(lambda x: jnp.where(x[0] > 0, 1, jnp.where(x[0] > -1, 0, 7))), 1.0)
    options = {"discount": 0, "reward_range": (0, 1), "functions": Tabular.of(dataset)}
    certificate = nested_certificate(KEY, policy, dataset, RADII, **options)
    assert_just_below(certificate, SAFE_PROBABILITY, 0.01)


def test_nested_certificate_rounds_many_distinct_rewards_down():
    rewards = np.random.default_rng(0).random(20_000)
    dataset = make_one_state_dataset(np.arange(20_000) % 2, rewards, np.ones(20_000))
    certificate = nested_certificate(
        KEY, POLICY, dataset, RADII, discount=0, functions=Tabular.of(dataset)
    )
    assert_just_below(certificate, 0.5, 0.09)
    assert certificate.clean.upper > 0.5


@pytest.mark.parametrize(
    "counts", [[40, 7, 2, 1], [3000, 0, 0, 0], [2, 2, 0, 0], [90_000, 50_000, 9, 1]]
)
def test_compute_robust_mean_matches_the_confidence_set_dual(counts):
    rewards = np.repeat([0.9, 0.2, 0.5, 1.0], counts)
    dataset = make_one_state_dataset(0 * rewards, rewards, 1 + 0 * rewards)
    outcomes = count_outcomes(Problem(None, dataset, 0.0, 0.0, 1.0), Tabular.of(dataset), 0.05 * 6)
    outcome_counts = np.float64(outcomes.counts[0])
    values, repeats = (
        np.float64(outcomes.reward[0])[outcome_counts > 1],
        outcome_counts[outcome_counts > 1] - 1,
    )
    level = (
        np.log(0.05)
        + special.gammaln(repeats + 1).sum()
        - special.gammaln(outcome_counts.sum() + 1)
    )

    def compute_dual(d):  # the Lagrangian dual, in float64
        exponent = level + repeats @ np.log((values + d) * repeats.sum() / repeats)
        return np.exp(exponent / repeats.sum()) - d

    exact = -optimize.minimize_scalar(
        lambda d: -compute_dual(d), bounds=(0, 1e3), method="bounded"
    ).fun
    mean = compute_robust_mean(outcomes.reward[0], outcomes.counts[0], outcomes.kl_radius[0])
    assert exact - 3e-3 < mean < exact + 1e-5


def test_nested_bound_lies_between_policy_smoothing_and_the_optimal_attack():
    """States lie on a line, which is split into one interval for each of three actions."""
    rng, problem_count, state_count, steps, mu = np.random.default_rng(0), 300, 4, 6, 0.4
    # The last outcome is a termination.
    transitions = rng.dirichlet(np.full(state_count + 1, 0.4), (problem_count, state_count, 3))
    reward = rng.integers(0, 2, (problem_count, state_count, 3)).astype(float)
    edges = np.sort(rng.normal(size=(problem_count, state_count, 2)), axis=-1)

    def get_probabilities(shift):
        return np.diff(stats.norm.cdf(edges - shift), prepend=0, append=1)

    attacked, smoothing, visits = np.zeros((problem_count, state_count)), 0, np.eye(state_count)[0]
    for timestep in range(steps):
        q = reward + 0.9 * np.einsum("nsat,nt->nsa", transitions[..., :-1], attacked)
        attacked = np.min(
            [(get_probabilities(d) * q).sum(-1) for d in np.linspace(-mu, mu, 41)], axis=0
        )
        pairs = visits[..., None] * get_probabilities(0)
        z_scores = stats.norm.ppf((pairs * reward).sum((1, 2)).clip(0, 1))
        smoothing += 0.9**timestep * stats.norm.cdf(z_scores - mu * np.sqrt(timestep + 1))
        visits = np.einsum("nsa,nsat->nt", pairs, transitions[..., :-1])

    objective = MeanReturn(*jnp.array([0.9, 0, 1, 1]), steps)

    def compute_bound(transitions, reward, probabilities):
        counts = 100 * jnp.vstack(
            [transitions.reshape(-1, state_count + 1), jnp.eye(state_count + 1)[0]]
        )
        rewards = jnp.broadcast_to(jnp.append(reward, 0)[:, None], counts.shape)
        successors = jnp.broadcast_to(jnp.arange(state_count + 1), counts.shape)
        mdp = EmpiricalMDP(
            Outcomes(counts, rewards, successors, counts[:, 0]),
            probabilities,
            0.0,
            compute_empirical_mean,
        )
        return mdp.compute_value(objective, jnp.array([mu]))[0] * objective.reported_unit / 0.1

    bounds = jax.jit(jax.vmap(compute_bound))(transitions, reward, get_probabilities(0))
    assert (attacked[:, 0] >= bounds - 1e-4).all() and (bounds >= smoothing - 1e-4).all()
    assert np.mean(bounds - smoothing) > 3 * np.mean(attacked[:, 0] - bounds)


def test_nested_certificate_covers_a_rarely_logged_risky_action():
    """The optimal action fails 5% of the time, so half of the datasets show no failure."""

    def sample_dataset(seed):
        actions = np.arange(1000) < 12
        return make_one_state_dataset(
            actions, actions & (np.random.default_rng(seed).random(1000) > 0.05), np.ones(1000)
        )

    datasets = jax.tree.map(lambda *x: jnp.stack(x), *map(sample_dataset, range(200)))
    table = Tabular.of(sample_dataset(0)).replace(
        reward_levels=jnp.array([0.0, 1.0]), outcome_count=2
    )
    certify = functools.partial(
        nested_certificate, KEY, POLICY, discount=0, functions=table, draws=2**14
    )
    lower = jax.vmap(lambda dataset: certify(dataset, RADII).lower)(datasets)
    assert (lower <= 0.95 * SAFE_PROBABILITY).all() and lower.mean() > 0.1


@pytest.mark.slow
def test_nested_certificate_covers_on_frozen_lake():
    lake = FrozenLake(discount=0.9)
    datasets = [
        lake.sample_dataset(lake.make_epsilon_greedy(0.2), 400, seed) for seed in range(200)
    ]
    row_count, table = (
        max(dataset.num_transitions for dataset in datasets),
        lake.make_epsilon_greedy(0.1),
    )
    functions = Tabular.of(pad_dataset(datasets[0], row_count + 1)).replace(outcome_count=4)
    options = {"discount": 0.9, "functions": functions, "draws": 2**11, "reward_range": (0, 1)}
    certificates = [
        nested_certificate(
            jax.random.key(seed),
            make_table_policy(table),
            pad_dataset(dataset, row_count + 1),
            0.0,
            **options,
        )
        for seed, dataset in enumerate(datasets)
    ]
    lower, estimate = np.array([(x.lower, x.estimate) for x in certificates]).T
    true_value = lake.compute_value(table)
    print(f"true value {true_value:.5f}, mean bound {lower.mean():.5f}, max {lower.max():.5f}")
    assert estimate.mean() == pytest.approx(true_value, rel=0.03)
    assert np.mean(lower <= true_value) >= 0.95 and lower.min() > 0


def test_nested_certificate_gives_missing_next_states_the_floor():
    """Half of the episodes reach a state whose next states are always missing."""
    observations = np.tile([1.0, 1, 1, 2], 500)
    terminals, timeouts = np.tile([0, 1, 0, 0], 500), np.tile([0, 0, 0, 1], 500)
    dataset = make_dataset(
        observations, 0 * terminals, np.ones(2000), terminals, timeouts, num_actions=2
    )
    policy = as_policy(lambda x: jnp.int32(0))
    certificate = nested_certificate(
        KEY, policy, dataset, 0.0, discount=0.9, functions=Tabular.of(dataset), draws=4096
    )
    assert certificate.lower < 0.1 / (1 - 0.9 / 2)
