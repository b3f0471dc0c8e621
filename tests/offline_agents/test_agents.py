"""The contract that every agent must satisfy."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

from certify import Linear, Smoothed, algorithm3
from offline_agents import (
    BC,
    RORL,
    Adversarial,
    DiffusionQL,
    InputError,
    attacks,
    fit,
    load_critic,
    load_dataset,
    load_policy,
    make_dataset,
    train,
)
from offline_agents.checkpoints import resume
from offline_agents.checkpoints.storage import load_settings
from offline_agents.policy import sample_actions
from offline_agents.registry import AGENTS
from tests.fixtures import KEY, make_linear_dataset

STEP_COUNT = 1500
STATES = np.array([[99.2], [100.8]], np.float32)
RELEASED = Path(__file__).parents[1] / "released"


@functools.cache
def make_one_step_dataset(is_discrete):
    """Returns one-step episodes far from unit scale. The best action is 13 below 100, else 17."""
    rng = np.random.default_rng(0)
    states = rng.uniform(99, 101, 4000)
    optimal_actions = np.where(states > 100, 17, 13)
    if is_discrete:
        actions = (states > 100) ^ (rng.random(4000) < 0.3)
        rewards = -50.0 * (actions != (states > 100))
    else:
        actions = np.clip(optimal_actions + 1.5 * rng.normal(size=4000), 10, 20)
        rewards = -50 * np.abs(actions - optimal_actions)
    return make_dataset(states, actions, rewards, np.ones(4000), np.zeros(4000))


@pytest.fixture(scope="module", params=AGENTS)
def trained_run(request, tmp_path_factory):
    """Returns an agent, the directory of its resumed run, and an uninterrupted run's state."""
    agent = AGENTS[request.param](hidden=(32,), batch_size=32, learning_rate=3e-3)
    if isinstance(agent, DiffusionQL):
        agent = agent.replace(diffusion_steps=2)  # for faster compilation
    directory, dataset = (
        tmp_path_factory.mktemp(request.param),
        make_one_step_dataset(agent.IS_DISCRETE),
    )

    def interrupt(step):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resume, "CHECKPOINT_INTERVAL", STEP_COUNT // 2)
        with pytest.raises(KeyboardInterrupt):
            train(agent, dataset, directory / "resumed", steps=STEP_COUNT, progress=interrupt)
        train(agent, dataset, directory / "resumed", steps=STEP_COUNT)
        uninterrupted = train(agent, dataset, directory / "uninterrupted", steps=STEP_COUNT)
    return agent, directory / "resumed", uninterrupted.state


def test_train_after_interruption_gives_the_same_result(trained_run):
    agent, directory, state = trained_run
    jax.tree.map(np.testing.assert_array_equal, load_policy(directory), agent.policy(state))


def test_policy_is_optimal_in_the_dataset_units(trained_run):
    agent, directory, _ = trained_run
    act = jax.jit(jax.vmap(jax.vmap(load_policy(directory).act, (0, None, None)), (None, None, 0)))
    actions, _ = act(jax.random.split(KEY, 64), (), STATES)
    expected, tolerance = ([0, 1], 0) if agent.IS_DISCRETE else ([13, 17], 0.8)
    assert np.median(actions, axis=1).ravel() == pytest.approx(expected, abs=tolerance)
    assert agent.IS_DISCRETE or (actions.min() >= 10 and actions.max() <= 20)


def test_critic_ranks_actions_and_guides_an_attack(trained_run):
    agent, directory, _ = trained_run
    policy, critic = load_policy(directory), load_critic(directory)
    if type(agent).__name__ in ("BC", "DiscreteBC"):
        assert critic is None
        attack = attacks.MAD(1.5)
    else:
        suboptimal, optimal = (
            np.array([0, 1]) if agent.IS_DISCRETE else np.array([[14.0], [17.0]], "f")
        )
        assert critic(STATES[1], suboptimal) < critic(STATES[1], optimal) - 20
        attack = attacks.MinQ(1.5, q_function=critic)
    act = jax.jit(jax.vmap(attacks.Attacked(policy, attack).act, (0, None, None)))
    actions, _ = act(jax.random.split(KEY, 16), (), STATES[1])
    assert np.mean(actions) < (0.5 if agent.IS_DISCRETE else 16)


@pytest.mark.parametrize("trained_run", ["td3_bc", "discrete_bcq"], indirect=True)
def test_algorithm3_estimates_the_loaded_policys_value(trained_run):
    agent, directory, _ = trained_run
    policy, dataset = (
        Smoothed(load_policy(directory), 0.5),
        make_one_step_dataset(agent.IS_DISCRETE),
    )
    actions = sample_actions(KEY, policy, dataset.observation).ravel()
    is_above = dataset.observation[:, 0] > 100
    errors = actions != is_above if agent.IS_DISCRETE else abs(actions - np.where(is_above, 17, 13))
    interval = algorithm3(KEY, policy, dataset, discount=0, functions=Linear(128, 0.5), draws=4)
    assert interval.estimate == pytest.approx(-50 * float(errors.mean()), rel=0.2)


@pytest.mark.parametrize("name", AGENTS)
def test_fit_with_published_settings_vmaps_over_seeds(name):
    agent = AGENTS[name].published("halfcheetah-expert")
    fit_seeds = jax.vmap(
        lambda key: (
            agent.policy(fit(key, agent, make_one_step_dataset(agent.IS_DISCRETE), 2)).params
        )
    )
    shapes = jax.eval_shape(fit_seeds, jax.random.split(KEY))
    assert {x.shape[0] for x in jax.tree.leaves(shapes)} == {2}
    with pytest.raises(InputError, match="actions, but the dataset's are not"):
        agent.init(KEY, make_one_step_dataset(not agent.IS_DISCRETE))


def test_fit_under_vmap_equals_separate_runs():
    agent, keys = AGENTS["td3_bc"](hidden=(), batch_size=8), jax.random.split(KEY)
    batched = jax.vmap(lambda key: fit(key, agent, make_one_step_dataset(False), 5).ema_params)(
        keys
    )
    single = fit(keys[1], agent, make_one_step_dataset(False), 5).ema_params
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[1], b, atol=1e-5), batched, single)


def test_published_depends_on_the_dataset_name():
    assert RORL.published("hopper-expert").penalty_start == 4
    assert RORL.published("walker2d_medium_replay-v2.hdf5").penalty_start == 0.1
    assert RORL.published("halfcheetah-medium-expert").policy_radius == 0.001
    assert DiffusionQL.published("halfcheetah-medium").target_samples == 10


def test_load_dataset_reads_format_1():
    hashes = load_dataset(RELEASED / "log-1.hdf5").episode_hashes()
    assert hashes == load_settings(RELEASED / "checkpoint-1")["training_episodes"]


def test_load_policy_reads_format_1():
    states, scores = np.split(np.loadtxt(RELEASED / "checkpoint-1/scores.txt"), [1], axis=1)
    policy = load_policy(RELEASED / "checkpoint-1")
    assert jax.vmap(policy.scores)(states) == pytest.approx(scores, abs=1e-5)


def test_load_policy_of_adversarial_run_returns_the_inner_policy(tmp_path):
    dataset, wrapper = make_linear_dataset(20), Adversarial(BC(hidden=(8,)), steps=1)
    state = train(wrapper, dataset, tmp_path, steps=2).state
    jax.tree.map(
        np.testing.assert_array_equal, load_policy(tmp_path).params, state.agent.ema_params
    )
    assert load_critic(tmp_path) is None


def test_adversarial_sampler_perturbs_only_a_fraction_of_observations():
    dataset, wrapper = (
        make_linear_dataset(20),
        Adversarial(BC(hidden=(8,)), share=0.25, radius=0.5, steps=2),
    )
    batch = jax.jit(
        lambda: wrapper.make_sampler(wrapper.init(KEY, dataset), dataset).sample(KEY, 40)
    )()
    clean = dataset.sample(jax.random.split(KEY)[0], 40)
    distances = np.abs(batch.observation - clean.observation)[:, 0] / dataset.observation.std()
    assert (distances[:10] > 0.25).all() and distances.max() < 0.5001 and not distances[10:].any()
    for column in ("action", "reward", "next_observation"):
        np.testing.assert_array_equal(getattr(batch, column), getattr(clean, column))
