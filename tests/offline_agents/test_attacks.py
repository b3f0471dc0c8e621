import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

from certify import Smoothed
from offline_agents import as_policy, fit_critic, load_policy
from offline_agents.attacks.perturbations import (
    MAD,
    PGD,
    Attacked,
    Gaussian,
    Mask,
    MinQ,
    RandomSearch,
    Uniform,
)
from offline_agents.policy import sample_scores
from tests.fixtures import (
    KEY,
    make_cliff_dataset,
    make_linear_dataset,
    make_linear_policy,
    save_argmax_policy,
)

WEIGHTS, UNIT = np.array([1.0, -2.0, 0.5, 3.0], "f"), np.array([1.0, 0.1, 5.0, 0.5], "f")
STATE = np.array([0.3, 1.0, -2.0, 0.5], "f")
LINEAR_POLICY = as_policy(lambda x: WEIGHTS @ x)
ACTION_SUM_CRITIC = Partial(lambda state, action: jnp.float32(action).sum())


def sample_offsets(attack, policy=LINEAR_POLICY, sample_count=4000, state=STATE):
    perturbed = jax.vmap(attack, (0, None, None, None))(
        jax.random.split(KEY, sample_count), policy, (), state
    )
    return np.asarray(perturbed - state)


def test_noise_attacks_have_the_documented_distribution():
    assert (
        stats.kstest((sample_offsets(Gaussian(0.2, UNIT)) / UNIT / 0.2).ravel(), "norm").pvalue
        > 0.01
    )
    cube = sample_offsets(Uniform(0.2, UNIT)) / UNIT / 0.2
    assert stats.kstest(cube.ravel(), "uniform", (-1, 2)).pvalue > 0.01
    radii = np.linalg.norm(sample_offsets(Uniform(0.2, UNIT, "l2")) / UNIT / 0.2, axis=1)
    assert stats.kstest(radii**4, "uniform").pvalue > 0.01


def test_mask_replaces_dimensions_with_their_probability():
    assert (sample_offsets(Mask(np.array([1, 0, 0, 1]))) == -STATE * [1, 0, 0, 1]).all()
    assert (sample_offsets(Mask(0.25)) != 0).mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(("norm", "order", "dual"), [("linf", np.inf, 1), ("l2", 2, 2)])
@pytest.mark.parametrize(
    "make_attack", [MAD, lambda *args: MinQ(*args, q_function=ACTION_SUM_CRITIC)]
)
def test_pgd_finds_the_exact_optimum_and_stays_in_the_ball(make_attack, norm, order, dual):
    pgd_offsets, random_offsets = (
        sample_offsets(make_attack(0.1, UNIT, s(norm=norm)), sample_count=20)
        for s in (PGD, RandomSearch)
    )
    optimum = 0.1 * np.linalg.norm(WEIGHTS * UNIT, dual)
    assert np.abs(pgd_offsets @ WEIGHTS) == pytest.approx(optimum, rel=0.01)
    assert (np.abs(random_offsets @ WEIGHTS) < np.abs(pgd_offsets @ WEIGHTS) + 1e-6).all()
    assert np.abs(random_offsets @ WEIGHTS).mean() > optimum / 2
    assert np.linalg.norm(np.r_[pgd_offsets, random_offsets] / UNIT, order, axis=1).max() < 0.10001
    assert make_attack is MAD or (np.r_[pgd_offsets, random_offsets] @ WEIGHTS < 0).all()


def test_mad_with_zero_scale_adds_no_offset():
    assert not sample_offsets(MAD(0.0, search=PGD(norm="l2")), sample_count=2).any()


def test_minq_evaluates_q_at_the_true_or_perturbed_state():
    critic = Partial(lambda state, action: 10 * state[0] - action[0])
    for at_true_state, sign in [(True, 1), (False, -1)]:
        attack = MinQ(0.1, q_function=critic, at_true_state=at_true_state)
        assert sample_offsets(attack, sample_count=2)[:, 0] == pytest.approx(0.1 * sign, abs=1e-6)


def test_mad_ignores_policy_noise_and_clipped_actions():
    noisy = as_policy(lambda key, x: WEIGHTS @ x + 100 * jax.random.normal(key), stochastic=True)
    assert np.abs(sample_offsets(MAD(0.1), noisy, 20) @ WEIGHTS) == pytest.approx(0.65, rel=1e-3)
    clipped = MAD(0.1, action_bounds=(WEIGHTS @ STATE - 0.1, 5.0))
    assert (sample_offsets(clipped, sample_count=20) @ WEIGHTS > 0.6).all()


@pytest.mark.parametrize(
    "make_attack", [MAD, lambda *args: MinQ(*args, q_function=ACTION_SUM_CRITIC)]
)
def test_pgd_flips_a_discrete_action_that_random_search_cannot(tmp_path, make_attack):
    policy = load_policy(save_argmax_policy(tmp_path / "p.onnx", np.c_[np.zeros(30), np.ones(30)]))
    state = np.full(30, 0.09, "f")
    for search, action in [(PGD(), 0), (RandomSearch(), 1)]:
        assert Attacked(policy, make_attack(0.1, 1.0, search)).act(KEY, (), state)[0] == action


def test_minq_on_a_smoothed_policy_is_nearly_optimal(tmp_path):
    """On the bandit, the optimal attack reduces the value to Φ(1 − ε)."""
    smoothed = Smoothed(load_policy(save_argmax_policy(tmp_path / "p.onnx", [[0, 1]])), 1.0)
    attacked = Attacked(smoothed, MinQ(0.5, draws=4, q_function=ACTION_SUM_CRITIC))
    actions, _ = jax.vmap(attacked.act, (0, None, None))(
        jax.random.split(KEY, 20_000), (), np.ones(1)
    )
    assert stats.norm.cdf(0.5) - 0.01 < actions.mean() < stats.norm.cdf(0.7)


@pytest.mark.parametrize("sigma", [0.0, 0.3])
def test_sample_scores_argmax_equals_the_action(sigma):
    policy = Smoothed(load_policy("cartpole-medium"), sigma)
    keys, states = jax.random.split(KEY, 200), 0.1 * jax.random.normal(KEY, (200, 4))
    scores = jax.vmap(sample_scores, (None, 0, None, 0))(policy, keys, (), states)
    assert (scores.argmax(axis=1) == jax.vmap(policy.act, (0, None, 0))(keys, (), states)[0]).all()


def test_fit_critic_matches_exact_values():
    optimal_policy = as_policy(lambda x: jnp.int32(1))
    critic = fit_critic(KEY, optimal_policy, make_cliff_dataset(), discount=0.9, steps=2500)
    assert [critic(np.ones(1), a) for a in (0, 1)] == pytest.approx([0, 10], abs=0.2)

    critic = fit_critic(
        KEY, make_linear_policy(0.8), make_linear_dataset(), discount=0.9, steps=2500
    )
    curvature = (1 + 0.1 * 0.8**2) / (1 - 0.9 * 0.4**2)  # V(s) = −curvature·(s² + 0.09)
    for action in (-1.0, 0.0, 0.5):
        exact = -1 - 0.1 * action**2 - 0.9 * curvature * ((0.8 + 0.5 * action) ** 2 + 0.1)
        assert critic(np.ones(1), np.array([action])) == pytest.approx(exact, abs=0.15)
