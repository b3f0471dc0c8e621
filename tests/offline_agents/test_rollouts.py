import gymnasium
import jax
import numpy as np
import pytest

from offline_agents import (
    Environments,
    InputError,
    as_policy,
    behaviour_mixture,
    load_policy,
    rollout,
)
from tests.fixtures import KEY, StepCounterPolicy, save_argmax_policy


@pytest.fixture
def cartpole_policy(tmp_path):
    return load_policy(save_argmax_policy(tmp_path / "p", np.c_[np.zeros(4), [0, 0, 1, 0.3]]))


def make_random_policy(environments):
    return behaviour_mixture(None, environments, action_noise=[0])


def test_rollout_transitions_replay_in_the_simulator():
    environments = Environments("CartPole-v1", 4, time_limit=25)
    dataset = jax.device_get(
        rollout(KEY, make_random_policy(environments), environments, transitions=400)
    )
    assert dataset.num_transitions == 400 and dataset.episode_lengths().max() == 25
    simulator = gymnasium.make("CartPole-v1").unwrapped
    for row in range(400):
        simulator.reset()
        simulator.state = dataset.observation[row].astype(float)
        next_observation, reward, terminated, _, _ = simulator.step(int(dataset.action[row]))
        np.testing.assert_allclose(dataset.next_observation[row], next_observation, atol=1e-5)
        assert (dataset.reward[row], dataset.terminated[row]) == (reward, terminated)
    is_truncated_early = dataset.truncated & (np.asarray(dataset.timestep) < 24)
    assert not is_truncated_early[:-1].any()


def test_rollout_resets_memory_and_clips_actions():
    dataset = rollout(
        KEY, StepCounterPolicy(), Environments("Pendulum-v1", 2, time_limit=12), episodes=5
    )
    assert dataset.episode_lengths().tolist() == [12] * 5
    np.testing.assert_allclose(dataset.action[:, 0], np.minimum(0.25 * dataset.timestep, 2))


def test_rollout_is_determined_by_its_key():
    environments = Environments("CartPole-v1", 4)
    first, repeated, other = (
        rollout(jax.random.key(seed), make_random_policy(environments), environments, episodes=6)
        for seed in (1, 1, 2)
    )
    assert first.episode_hashes() == repeated.episode_hashes() != other.episode_hashes()


@pytest.mark.parametrize(("name", "size"), [("Hopper-v5", 11), ("Blackjack-v1", 45)])
def test_rollout_records_mujoco_and_nested_observations(tmp_path, monkeypatch, name, size):
    monkeypatch.chdir(tmp_path)
    environments = Environments(name, 2)
    dataset = rollout(KEY, make_random_policy(environments), environments, transitions=100)
    assert dataset.observation.shape == (100, size) and dataset.terminated.any()
    assert not list(tmp_path.iterdir())


def test_mixture_probabilities_match_action_frequencies(cartpole_policy):
    environments = Environments("CartPole-v1", 16, time_limit=20)
    mixture = behaviour_mixture(
        cartpole_policy, environments, action_noise=[0.2, 0.6], random_share=0.3
    )
    dataset = rollout(KEY, mixture, environments, transitions=8000)
    is_greedy = np.asarray(
        jax.vmap(cartpole_policy.scores)(dataset.observation).argmax(1) == dataset.action
    )
    probability = np.exp(dataset.behaviour_log_probability)
    greedy_probability = np.where(is_greedy, probability, 1 - probability).round(3)
    assert np.unique(greedy_probability) == pytest.approx([0.5, 0.7, 0.9])
    for level in np.unique(greedy_probability):
        assert is_greedy[greedy_probability == level].mean() == pytest.approx(level, abs=0.04)


def test_mixture_with_observation_noise_gives_unbiased_weights(cartpole_policy):
    """With the weights 1/β, each action's mean weight over all rows is 1."""
    environments = Environments("CartPole-v1", 16, time_limit=20)
    options = {"action_noise": [0.2], "observation_noise": [0.05], "probability_draws": 4}
    dataset = rollout(
        KEY,
        behaviour_mixture(cartpole_policy, environments, **options),
        environments,
        transitions=8000,
    )
    is_greedy = np.asarray(
        jax.vmap(cartpole_policy.scores)(dataset.observation).argmax(1) == dataset.action
    )
    weights = np.exp(-dataset.behaviour_log_probability)
    assert [np.mean(weights * is_greedy), np.mean(weights * ~is_greedy)] == pytest.approx(
        [1, 1], abs=0.06
    )


def test_mixture_omits_unknown_probabilities(cartpole_policy):
    environments = Environments("CartPole-v1", 2)
    mixture = behaviour_mixture(
        cartpole_policy, environments, action_noise=[0], observation_noise=[0.1]
    )
    assert rollout(KEY, mixture, environments, transitions=9).behaviour_log_probability is None


def test_rollout_rejects_incompatible_policies(cartpole_policy):
    with pytest.raises(InputError, match="incompatible with Pendulum"):
        rollout(KEY, cartpole_policy, Environments("Pendulum-v1", 1), episodes=1)
    with pytest.raises(InputError, match="action 5"):
        rollout(KEY, as_policy(lambda x: 5), Environments("CartPole-v1", 1), episodes=1)
