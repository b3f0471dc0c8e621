import json

import jax
import numpy as np
import pytest

from offline_agents import (
    DiscreteBCQ,
    InputError,
    fit,
    load_policy,
    make_dataset,
    train,
    unseen_episodes,
)
from tests.fixtures import KEY

AGENT = DiscreteBCQ(hidden=(16,), learning_rate=3e-3)


@pytest.fixture(scope="module")
def dataset():
    """Action 1 is best where the observation is positive. Action 2 has most reward, but is rare."""
    rng = np.random.default_rng(0)
    observations = rng.normal(size=2000)
    actions = rng.choice(3, 2000, p=[0.49, 0.49, 0.02])
    rewards = np.where(actions == 2, 5, actions == (observations > 0))
    return make_dataset(observations, actions, rewards, np.ones(2000), np.zeros(2000))


def apply_mlp(params, x):
    first, last = params["params"]["Dense_0"], params["params"]["Dense_1"]
    return np.maximum(x @ first["kernel"] + first["bias"], 0) @ last["kernel"] + last["bias"]


def test_discrete_bcq_loss_matches_reference():
    rng = np.random.default_rng(1)
    states, actions, rewards = rng.normal(size=(40, 2)), rng.integers(0, 3, 40), rng.normal(size=40)
    terminals, timeouts = np.arange(40) % 10 == 4, np.arange(40) % 10 == 9
    batch = make_dataset(states, actions, rewards, terminals, timeouts)
    state = AGENT.init(KEY, batch)
    target = AGENT.init(jax.random.key(1), batch).ema_params["q"]
    networks = state.networks | {"q": state.networks["q"].replace(target=target)}
    q, cloned = map(state.ema_params.get, ["q", "behaviour"])

    x = (states - states.mean(0)) / states.std(0)
    next_x, rows = np.roll(x, -1, axis=0), np.arange(40)
    probabilities = np.exp(apply_mlp(cloned, next_x))
    is_allowed = probabilities / probabilities.max(1, keepdims=True) >= 0.3
    assert not is_allowed.all()
    next_actions = np.where(is_allowed, apply_mlp(q, next_x), -np.inf).argmax(1)
    td_target = rewards + 0.99 * ~terminals * apply_mlp(target, next_x)[rows, next_actions]
    error = np.abs(apply_mlp(q, x)[rows, actions] - td_target)
    logits = apply_mlp(cloned, x)
    expected = (
        np.mean(~timeouts * np.where(error < 1, error**2 / 2, error - 0.5))
        + np.mean(np.log(np.exp(logits).sum(1)) - logits[rows, actions])
        + 0.01 * np.mean(logits**2)
    )
    _, metrics = AGENT.update_networks(networks, state.normaliser(batch), {}, state.step)
    assert metrics["loss"] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(("threshold", "expected"), [(0.3, [0, 1]), (0.0, [2, 2])])
def test_discrete_bcq_selects_the_best_allowed_action(dataset, threshold, expected):
    agent = AGENT.replace(threshold=threshold)
    policy = agent.policy(fit(KEY, agent, dataset, 2000))
    assert [policy.act(KEY, (), np.array([x]))[0] for x in (-1.0, 1.0)] == expected


def test_train_after_interruption_gives_the_same_policy(tmp_path, dataset):
    def interrupt(step):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(AGENT, dataset, tmp_path, steps=2000, progress=interrupt)
    with pytest.raises(InputError, match="already holds a run"):
        train(AGENT, dataset, tmp_path, steps=2000, seed=1)
    reported = []
    run = train(AGENT, dataset, tmp_path, steps=2000, progress=reported.append)
    assert reported == [2000] and run.curves["step"].tolist() == [1000, 2000]
    uninterrupted = AGENT.policy(fit(KEY, AGENT, dataset, 2000))
    jax.tree.map(np.testing.assert_array_equal, load_policy(tmp_path), uninterrupted)
    with pytest.raises(InputError, match="already holds a run"):
        train(AGENT, dataset, tmp_path, steps=2000)


def test_unseen_episodes_excludes_training_episodes(tmp_path, dataset):
    training, held_out = dataset.split(0.25)
    train(AGENT, training, tmp_path, steps=1)
    assert unseen_episodes(dataset, tmp_path).episode_hashes() == held_out.episode_hashes()
    with pytest.raises(InputError, match="trained on every episode"):
        unseen_episodes(training, tmp_path)


def test_load_policy_rejects_corrupt_checkpoints(tmp_path, dataset):
    train(AGENT, dataset, tmp_path, steps=1)
    path = tmp_path / "settings.json"
    settings = json.loads(path.read_text())
    for changes, message in [({"observation_size": 2}, "shapes"), ({"format_version": 3}, "later")]:
        path.write_text(json.dumps(settings | changes))
        with pytest.raises(InputError, match=message):
            load_policy(tmp_path)
    path.write_text(json.dumps(settings))
    (tmp_path / "state.msgpack").write_bytes((tmp_path / "state.msgpack").read_bytes()[:100])
    with pytest.raises(InputError, match="Cannot read the checkpoint"):
        load_policy(tmp_path)
