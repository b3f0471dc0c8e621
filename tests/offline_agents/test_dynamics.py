"""The dynamics ensemble, on a system whose distribution is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from offline_agents import (
    Dynamics,
    InputError,
    backtest_ensemble,
    build_ensemble,
    fit,
    make_dataset,
    train,
)
from offline_agents.checkpoints.storage import load_checkpoint
from offline_agents.dynamics.ensemble import count_uniforms
from offline_agents.dynamics.layout import detect_structure
from offline_agents.dynamics.learner import compute_checksum
from offline_agents.dynamics.member import Member
from offline_agents.registry import DYNAMICS_MODELS
from tests.fixtures import KEY, make_linear_dataset, make_one_state_dataset

EPISODE_COUNT, LENGTH, JUMP_STEP = 600, 10, 4
POSITION, CONSTANT, TARGET, MODE = 0, 1, 2, slice(3, 6)


def make_mixed_dataset():
    """Returns a dataset with every type of state dimension. The reward is the position.

    The position moves by ±0.5, the target is resampled in half of the episodes at JUMP_STEP, and
    action 1 advances a one-hot mode with probability 0.7.
    """
    generator = np.random.default_rng(0)
    shape = EPISODE_COUNT, LENGTH
    actions = generator.integers(2, size=shape)
    states = np.zeros((EPISODE_COUNT, LENGTH + 1, 6))
    states[:, 0, :3] = generator.uniform(-1, 1, (EPISODE_COUNT, 3))
    modes = generator.integers(3, size=EPISODE_COUNT)
    states[:, 0, MODE] = np.eye(3)[modes]
    for timestep in range(LENGTH):
        state = states[:, timestep].copy()
        noise = generator.choice([-0.5, 0.5], EPISODE_COUNT) + generator.normal(0, 0.03, len(state))
        state[:, POSITION] = 0.5 * state[:, POSITION] + noise
        is_resampled = (timestep == JUMP_STEP) & (generator.random(EPISODE_COUNT) < 0.5)
        state[is_resampled, TARGET] = generator.uniform(-1, 1, is_resampled.sum())
        modes = (modes + actions[:, timestep] * (generator.random(EPISODE_COUNT) < 0.7)) % 3
        state[:, MODE] = np.eye(3)[modes]
        states[:, timestep + 1] = state
    observations, next_observations = states[:, :-1].reshape(-1, 6), states[:, 1:].reshape(-1, 6)
    terminals = np.zeros(len(observations))
    return make_dataset(
        observations,
        actions.ravel(),
        observations[:, POSITION],
        terminals,
        None,
        next_observations,
        time_limit=LENGTH,
    )


DATASET = make_mixed_dataset()
STATE = np.float32([0.2, 0.3, -0.4, 1, 0, 0])


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dynamics")
    train(Dynamics(members=2, hidden=(32, 32)).configure(DATASET), DATASET, directory, steps=2000)
    return load_checkpoint(directory, DYNAMICS_MODELS).state


@pytest.fixture(scope="module")
def ensemble(state):
    return build_ensemble(KEY, state, DATASET)


@jax.jit
def sample_next_states(ensemble, action, timestep):
    layout, member = ensemble.layout, ensemble.get_member(0)
    inputs = layout.encode_inputs(STATE, action)
    distribution = member.predict_next_state(layout, STATE, inputs, timestep)
    uniforms = jax.random.uniform(KEY, (4000, count_uniforms(layout)))
    return jax.vmap(lambda u: member.sample_next_state(u, layout, distribution, STATE))(uniforms)


def test_detect_structure_finds_categories_and_jumps_only_where_they_exist():
    assert detect_structure(DATASET) == (3, True)
    assert detect_structure(make_linear_dataset()) == (0, False)


def test_samples_keep_both_modes(ensemble):
    noise = np.asarray(sample_next_states(ensemble, 0, 0))[:, POSITION] - 0.1
    assert np.mean(np.abs(np.abs(noise) - 0.5) < 0.15) > 0.97
    assert np.mean(noise > 0) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("action", "probability"), [(0, 0.0), (1, 0.7)])
def test_samples_stay_one_hot_with_the_true_probabilities(ensemble, action, probability):
    modes = np.asarray(sample_next_states(ensemble, action, 0))[:, MODE]
    assert np.isin(modes, [0, 1]).all() and (modes.sum(axis=1) == 1).all()
    assert modes.mean(axis=0) == pytest.approx([1 - probability, probability, 0], abs=0.1)


@pytest.mark.parametrize(("timestep", "probability"), [(1, 0.0), (JUMP_STEP, 0.5)])
def test_targets_jump_at_their_timestep_and_constants_never(ensemble, timestep, probability):
    samples = np.asarray(sample_next_states(ensemble, 0, timestep))
    assert (samples[:, CONSTANT] == STATE[CONSTANT]).all()
    assert np.mean(samples[:, TARGET] != STATE[TARGET]) == pytest.approx(probability, abs=0.12)


def test_leverage_is_large_only_outside_the_dataset(ensemble):
    member = ensemble.get_member(0)
    states = jnp.stack([STATE, STATE + np.eye(6)[POSITION] * 4])
    inputs = ensemble.layout.encode_inputs(states, jnp.zeros(2, int))
    inside, outside = jnp.sum(jax.vmap(member.compute_whitened_features)(inputs) ** 2, axis=1)
    assert inside < ensemble.leverage_quantile < outside / 16


def test_action_is_unlogged_in_a_category_where_the_behaviour_avoids_it(state):
    is_avoided = DATASET.observation[:, MODE][:, 0] == 1
    ensemble = build_ensemble(KEY, state, DATASET.replace(action=DATASET.action * ~is_avoided))
    other_mode = np.float32([0.2, 0.3, -0.4, 0, 1, 0])
    pairs = (STATE, 0), (STATE, 1), (other_mode, 1), (other_mode, 2)
    assert [bool(ensemble.is_action_logged(*pair)) for pair in pairs] == [True, False, True, False]


def test_backtest_reports_the_irreducible_error(ensemble):
    errors = backtest_ensemble(ensemble, DATASET)
    # As fractions of each dimension's variance: the position's noise, the jumps, and the mode's.
    variance = 0.25 / 0.333 + 0.05 * 2 + 0.5 * 2 * 0.21 / (2 / 9)
    one_step, five_steps, too_long = errors["state_error"]
    assert one_step == pytest.approx((variance / 6) ** 0.5, rel=0.1)
    assert five_steps > one_step and np.isnan(too_long)


def test_configure_rejects_a_single_member():
    with pytest.raises(InputError, match="members must be at least 2"):
        Dynamics(members=1).configure(DATASET)


def test_checksum_identifies_the_training_dataset(state):
    shifted = DATASET.replace(next_observation=DATASET.next_observation + 0.1)
    checksum = build_ensemble(KEY, state, shifted).checksum
    assert checksum == compute_checksum(DATASET) != compute_checksum(shifted)


@pytest.mark.slow
def test_reward_model_resolves_a_sharp_peak():
    """Training states are mostly at the peak or far from it. Test states are near it."""
    generator = np.random.default_rng(0)

    def sample_states(error_scales):
        targets = generator.uniform(-1.5, 1.5, (len(error_scales), 2))
        errors = error_scales[:, None] * generator.normal(size=targets.shape)
        return np.c_[targets + errors, targets], -np.log(np.abs(errors) + 0.01).sum(axis=1)

    states, rewards = sample_states(generator.choice([0.01, 0.1, 1], 20_000))
    actions = generator.uniform(-1, 1, (len(states), 1))
    dataset = make_dataset(states, actions, rewards, np.ones(len(states)), 0 * rewards)
    learner = Dynamics(members=2).configure(dataset)
    state = fit(KEY, learner, dataset, learner.steps)
    states, rewards = sample_states(np.full(2000, 0.05))
    inputs = state.layout.encode_inputs(states, actions[: len(states)])
    predict = jax.vmap(jax.vmap(Member.predict_rewards, (None, 0)), (0, None))
    errors = predict(state.members, inputs)[..., 1] - rewards
    assert np.sqrt(np.mean(errors**2)) < 0.2


def test_compute_checksum_detects_changes_at_balanced_positions():
    actions = np.tile([0, 1, 1, 0], 1000)
    datasets = (make_one_state_dataset(actions, r, np.ones(4000)) for r in (actions, 1 - actions))
    assert len({int(compute_checksum(dataset)) for dataset in datasets}) == 2
