"""Errors that all members of a default ensemble share, on bandits with exact values."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from certify import Smoothed, Status, nested_certificate
from offline_agents import as_policy, make_dataset
from tests.fixtures import KEY

ROW_COUNT = 4000
MU = np.array([0, 0.5, 1.0])
CELL_FRACTION = 0.3 + 0.7 / 63

pytestmark = pytest.mark.slow


def exceeds_threshold(threshold, observation):
    return observation[1] > threshold


def add_offset(offset, observation):
    return offset + observation[:1]


def certify_bandit(policy, states, actions, rewards, radii, reward_range=(0, 1)):
    dataset = make_dataset(states, actions, rewards, np.ones(ROW_COUNT), np.zeros(ROW_COUNT))
    options = {"discount": 0, "reward_range": reward_range}
    certificate = nested_certificate(KEY, policy, dataset, radii, **options)
    assert (certificate.status == Status.OK).all()
    return np.asarray(certificate.lower)


def certify_grid(compute_rewards):
    """One of 63 contexts is common, and has only 5 rows of action 1, which the policy takes."""
    generator = np.random.default_rng(0)
    cells = generator.integers((9, 7), size=(ROW_COUNT, 2))
    cells[generator.random(ROW_COUNT) < 0.3] = 4, 3
    is_cell = (cells == (4, 3)).all(axis=1)
    actions = (generator.random(ROW_COUNT) < 0.5) & ~is_cell
    actions[np.flatnonzero(is_cell)[:5]] = True
    policy = Smoothed(as_policy(exceeds_threshold, jnp.float32(-100)), 1.0)
    states = np.c_[generator.uniform(-1, 1, ROW_COUNT), cells]
    return certify_bandit(policy, states, actions, compute_rewards(generator, actions, is_cell), MU)


def test_bound_covers_an_unseen_failure_of_a_rarely_logged_pair():
    """Five rows lack a failure of probability 0.3 in 17% of datasets."""
    lower = certify_grid(lambda generator, actions, is_cell: actions)
    assert 0.6 < lower.min() <= lower.max() < 1 - 0.3 * CELL_FRACTION


def test_bound_covers_a_rarely_logged_pair_that_the_members_smooth_over():
    def compute_rewards(generator, actions, is_cell):
        return actions & ~is_cell & (generator.random(ROW_COUNT) < 0.8)

    assert 0 < certify_grid(compute_rewards).max() < 0.8 * (1 - CELL_FRACTION)


def test_bound_covers_an_attack_towards_a_rarely_logged_action():
    """Its 40 rewards are all 1. They lack a penalty of probability 0.045 in 16% of datasets."""
    states = np.c_[np.linspace(-1, 1, ROW_COUNT), np.ones(ROW_COUNT), np.zeros(ROW_COUNT)]
    actions = np.arange(ROW_COUNT) % 101 == 50
    z_score = stats.norm.ppf(0.97)
    policy = Smoothed(as_policy(exceeds_threshold, jnp.float32(1 + z_score)), 1.0)
    lower = certify_bandit(policy, states, actions, np.where(actions, 1, 0.5), MU, (-100, 1))
    exact = 0.5 + stats.norm.cdf(MU - z_score) * (0.5 - 101 * 0.045)
    assert (exact - 2.5 < lower).all() and (lower < exact).all()


@pytest.mark.parametrize("seed", range(3))
def test_bound_covers_a_narrow_dip_in_a_noisy_reward(seed):
    generator = np.random.default_rng(seed)
    states = np.c_[np.zeros(ROW_COUNT), generator.uniform(-1, 1, ROW_COUNT)]
    actions = generator.uniform(-1, 1, ROW_COUNT)
    rewards = (np.abs(actions - 0.3) > 0.01) & (generator.random(ROW_COUNT) < 0.8)
    policy = Smoothed(as_policy(add_offset, jnp.float32(0.3)), 0.01)
    lower = certify_bandit(policy, states, actions, rewards, 0.0, (-1, 1))
    assert lower < 0.8 * 2 * stats.norm.cdf(-1)


def enter_if_above(threshold, observation):
    return (observation[1] > threshold) & (observation[2] < 0.5)


def test_bound_covers_an_attack_towards_a_rarely_logged_state():
    """The second state's action has 5 rows that pay 1, and a failure probability of 0.3."""
    enters = np.arange(2600) % 2 == 1
    is_rare = np.arange(2600) % 522 == 1
    first, second = np.c_[enters, 0.95 * ~enters, ~enters], np.c_[~is_rare, is_rare, np.ones(2600)]
    is_logged = np.c_[np.ones(2600, bool), enters].ravel()
    actions, rewards, terminals = np.stack([first, second], axis=1).reshape(-1, 3)[is_logged].T
    states = np.c_[np.sin(np.arange(5200)), np.zeros(5200), np.arange(5200) % 2][is_logged]
    dataset = make_dataset(states, actions, rewards, terminals, 0 * terminals)
    z_score = stats.norm.ppf(0.95)
    policy = Smoothed(as_policy(enter_if_above, jnp.float32(z_score)), 1.0, trusted=(2,))
    options = {"discount": 1, "horizon": 2, "reward_range": (0, 1)}
    certificate = nested_certificate(KEY, policy, dataset, MU, **options)
    entry_probability = stats.norm.cdf(MU - z_score)
    assert (certificate.lower < 0.95 - 0.25 * entry_probability).all()
    # Up to sampling error, the rare pair is charged for every visit that an attacker can force.
    assert (certificate.diagnostics.hidden_share > 1 - 0.025 ** (entry_probability / 15)).all()
