"""The online baselines, and deployment of a smoothed policy."""

import gymnasium
import numpy as np
import pytest
from scipy import stats

from certify import Smoothed, crop_local, deploy, online
from offline_agents import Environments, load_policy, make_dataset
from tests.fixtures import KEY, SIGN_POLICY, save_argmax_policy

MU = np.array([0, 0.5, 1])


def sample_cliff_rewards(episode_count, steps, seed=0):
    return np.cumprod(
        np.random.default_rng(seed).random((episode_count, steps)) < stats.norm.cdf(1), axis=1
    )


def test_reward_table_pads_a_truncated_episode_with_the_floor():
    rollouts = make_dataset([0, 0, 0], [0, 0, 0], [-1, -1, -1], [1, 0, 0], [0, 0, 1])
    assert online.reward_table(rollouts, 3, -5).tolist() == [[-1, 0, 0], [-1, -1, -5]]


def test_crop_percentile_returns_the_order_statistic():
    returns = np.random.default_rng(0).permutation(1000) + 1.0
    assert online.crop_percentile(returns, [0.1, 1], steps=200).tolist() == [65, -np.inf]


def test_crop_mean_matches_its_formula():
    lower = online.crop_mean(np.full(10_000, 200.0), [0, 0.04, 1], steps=200, return_range=(0, 200))
    assert lower == pytest.approx([197.552, 197.552 - 90.270, 0], abs=0.01)


@pytest.mark.parametrize("discount", [0.9, 1.0])
def test_policy_smoothing_of_one_step_is_close_to_the_exact_value(discount):
    lower = online.policy_smoothing(
        sample_cliff_rewards(200_000, 1), MU, floor=0, discount=discount
    )
    assert (lower < stats.norm.cdf(1 - MU)).all()
    assert lower == pytest.approx(stats.norm.cdf(1 - MU), abs=0.008)


def test_policy_smoothing_accumulates_mu_unless_the_budget_is_total():
    rewards, step_counts = 3 * sample_cliff_rewards(100_000, 4) - 2.0, np.arange(1, 5)
    z = stats.norm.ppf(stats.norm.cdf(1) ** step_counts)
    for total, mu_factor in [(False, np.sqrt(step_counts)), (True, 1)]:
        exact = (3 * stats.norm.cdf(z - MU[:, None] * mu_factor) - 2) @ 0.9 ** (step_counts - 1)
        lower = online.policy_smoothing(rewards, MU, floor=-2, discount=0.9, total=total)
        assert (lower < exact).all() and lower == pytest.approx(exact, abs=0.08)


def test_policy_smoothing_covers():
    bounds = [
        online.policy_smoothing(sample_cliff_rewards(50, 1, seed), 0.5, floor=0)
        for seed in range(200)
    ]
    assert np.mean(np.array(bounds) <= stats.norm.cdf(0.5)) >= 0.95


@pytest.fixture
def sign_policy(tmp_path):
    """Clipped to ±0.01, its scores are a step at 0, so an action's true radius is |x|."""
    return Smoothed(load_policy(save_argmax_policy(tmp_path / "p.onnx", [[-1, 1]])), 1.0)


def test_action_radius_is_close_to_the_distance_to_the_boundary(sign_policy):
    radius = crop_local.action_radius(
        KEY, sign_policy, np.array([[0.0], [0.5], [-1]], "f"), (-0.01, 0.01)
    )
    assert (radius <= MU).all() and radius == pytest.approx(MU, abs=0.1)


class Corridor(gymnasium.Env):
    """Observations are 1, 1, 0.4, 1, ... Action 1 has reward 1; action 0 has −1 and terminates."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.timestep = 0
        return np.ones(1, "f"), {}

    def step(self, action):
        self.timestep += 1
        observation = np.array([0.4 if self.timestep == 2 else 1], "f")
        return observation, 2.0 * action - 1, action == 0, False, {}


def test_tree_search_follows_actions_that_end_the_episode(sign_policy):
    gymnasium.register("Corridor-v0", Corridor)
    environments = Environments("Corridor-v0", 1)
    lower = crop_local.tree_search(KEY, sign_policy, environments, MU, (-0.01, 0.01), steps=5)
    assert lower.tolist() == [5, 1, -1]


def test_deploy_adds_independent_noise_of_the_certified_size():
    def sample_actions():
        np.random.seed(0)
        act = deploy(Smoothed(SIGN_POLICY, 0.5, unit=4.0))
        return [act([2.0]) for _ in range(3000)]

    first = sample_actions()
    assert first != sample_actions() and type(first[0]) is int
    assert np.mean(first) == pytest.approx(stats.norm.cdf(1), abs=0.04)  # six standard errors
