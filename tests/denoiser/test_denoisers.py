"""Denoisers on a linear-Gaussian system, where the Kalman filter of the true model is optimal."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from denoiser import (
    DMBP,
    Denoised,
    DenoiseObservation,
    Memoryless,
    Tracker,
    clean_log,
    dmbp,
    kalman_filter,
    load_denoiser,
    tuned_average,
)
from denoiser.gaussians import Gaussian
from offline_agents import InputError, as_policy, attacks, fit, load_policy, make_dataset, train
from offline_agents.policy import is_markov
from tests.fixtures import KEY, ROOT, make_bandit_dataset

# s′ = A·s + B·a + process noise.
A = np.array([[0.9, 0.3, 0.0], [-0.3, 0.9, 0.1], [0.0, 0.2, 0.7]])
B = np.array([0.0, 0.2, 0.5])
PROCESS_STD, START_STD = np.array([0.02, 0.05, 0.1]), 0.5
EPISODE_LENGTH = 100

SMALL_TRACKER = Tracker(hidden=(16, 16), batch_size=128, steps=500)
SMALL_DMBP = DMBP(hidden=(32, 32), steps=1000, history=2, loss_steps=2, chains=4)


@functools.cache
def make_linear_dataset(episode_count=200, seed=0):
    rng = np.random.default_rng(seed)
    states = [START_STD * rng.normal(size=(episode_count, 3))]
    actions = rng.uniform(-1, 1, (EPISODE_LENGTH, episode_count))
    for action in actions:
        process_noise = PROCESS_STD * rng.normal(size=(episode_count, 3))
        states.append(states[-1] @ A.T + np.outer(action, B) + process_noise)
    states, next_states = (np.stack(x, axis=1).reshape(-1, 3) for x in (states[:-1], states[1:]))
    zeros = np.zeros(len(states))
    return make_dataset(
        states, actions.T.ravel(), zeros, zeros, None, next_states, time_limit=EPISODE_LENGTH
    )


def make_held_out_dataset():
    return make_linear_dataset(20, 1)


def make_observations(noise, missing_probability=0.0):
    states, rng = np.asarray(make_held_out_dataset().observation), np.random.default_rng(2)
    is_missing = rng.random(states.shape) < missing_probability
    return np.where(is_missing, np.nan, states + noise * rng.normal(size=states.shape))


def run_optimal_filter(observations, noise):
    estimates, actions = [], np.asarray(make_held_out_dataset().action)
    for row, (observation, action) in enumerate(zip(observations, actions, strict=True)):
        if row % EPISODE_LENGTH == 0:
            mean, covariance = np.zeros(3), START_STD**2 * np.eye(3)
        selector = np.eye(3)[~np.isnan(observation)]
        total_covariance = selector @ (covariance + np.diag(np.ones(3) * noise**2)) @ selector.T
        gain = covariance @ selector.T @ np.linalg.inv(total_covariance)
        estimates.append(mean := mean + gain @ selector @ np.nan_to_num(observation - mean))
        covariance = A @ (covariance - gain @ selector @ covariance) @ A.T + np.diag(PROCESS_STD**2)
        mean = A @ mean + B * action
    return np.array(estimates)


def compute_rmse(estimates, rows=...):
    return np.sqrt(np.mean((estimates - make_held_out_dataset().observation)[rows] ** 2))


def estimate_states(model, observations, noise=None):
    dataset = make_held_out_dataset()
    return clean_log(KEY, model, observations, dataset.action, dataset.episode_start, noise)


@functools.cache
def train_denoiser(learner):
    return learner.denoiser(fit(KEY, learner, make_linear_dataset(), learner.steps))


@pytest.mark.parametrize(
    ("noise", "missing_probability"), [(0.1, 0), (0.5, 0), (0.2, 0.4), (0.2, np.array([1, 0, 0]))]
)
def test_tracker_with_known_or_unknown_noise_is_near_optimal(noise, missing_probability):
    model, observations = (
        train_denoiser(SMALL_TRACKER),
        make_observations(noise, missing_probability),
    )
    optimal_rmse = compute_rmse(run_optimal_filter(observations, noise))
    assert compute_rmse(estimate_states(model, observations)) < 1.1 * optimal_rmse
    assert compute_rmse(estimate_states(model, observations, noise)) < 1.01 * optimal_rmse


def test_tracker_with_anisotropic_noise_is_near_optimal_once_the_noise_is_known_or_estimated():
    model, noise = train_denoiser(SMALL_TRACKER), np.array([0.5, 0.02, 0.2])
    observations = make_observations(noise)
    optimal = run_optimal_filter(observations, noise)
    assert compute_rmse(estimate_states(model, observations, noise)) < 1.1 * compute_rmse(optimal)
    is_late = np.asarray(make_held_out_dataset().timestep) >= 40
    late_rmse = compute_rmse(estimate_states(model, observations), is_late)
    assert late_rmse < 1.1 * compute_rmse(optimal, is_late)


def test_tracker_returns_clean_observations_unchanged_after_two_steps():
    estimates = estimate_states(train_denoiser(SMALL_TRACKER), make_observations(0))
    assert compute_rmse(estimates, np.asarray(make_held_out_dataset().timestep) >= 2) == 0
    assert compute_rmse(estimates) < 0.01


@pytest.mark.parametrize("dimension", range(3))
def test_tracker_follows_clean_states_that_drift_out_of_distribution(dimension):
    model, dataset = train_denoiser(SMALL_TRACKER), make_held_out_dataset()
    states = dataset.observation + 0.2 * np.outer(dataset.timestep, np.eye(3)[dimension])
    assert states.max() > 5 * make_linear_dataset().observation.max()
    errors = np.abs(estimate_states(model, states) - states)[dataset.timestep >= 20]
    assert errors.mean() < 0.1 and errors.max() < 1.5


def test_tracker_converges_after_an_unmarked_reset():
    model, dataset = train_denoiser(SMALL_TRACKER), make_held_out_dataset()
    estimates = clean_log(KEY, model, make_observations(0.1), dataset.action, np.zeros(20, int))
    assert compute_rmse(estimates, np.asarray(dataset.timestep) > 10) < 0.07


@pytest.mark.parametrize("scale", [10, 1e6])
def test_tracker_with_extreme_parameters_stays_finite(scale):
    model = train_denoiser(SMALL_TRACKER)
    model = model.replace(params=jax.tree.map(lambda x: scale * x, model.params))
    observations = make_observations(0.1, 0.7)
    observations[150] = 1e12
    assert np.isfinite(estimate_states(model, observations)).all()


def test_kalman_filter_is_optimal_and_tuned_average_reduces_noise():
    dataset, observations = make_linear_dataset(), make_observations(0.3)
    optimal_rmse = compute_rmse(run_optimal_filter(observations, 0.3))
    kalman_rmse = compute_rmse(estimate_states(kalman_filter(dataset), observations, 0.3))
    assert kalman_rmse == pytest.approx(optimal_rmse, rel=0.02)
    average_rmse = compute_rmse(estimate_states(tuned_average(KEY, dataset, 0.3), observations))
    assert optimal_rmse < average_rmse < 0.8 * 0.3


def test_tuned_average_with_wrong_noise_size_raises():
    with pytest.raises(InputError, match="noise has 2 values. Pass 1, or 3"):
        tuned_average(KEY, make_linear_dataset(), [0.1, 0.2])


def test_kalman_update_matches_the_matrix_form():
    factor = np.random.default_rng(0).normal(size=(3, 3))
    covariance = factor @ factor.T
    observation, noise_variance = np.array([1.0, -2, 3]), np.array([0.1, 0.5, 2])
    prior = Gaussian(jnp.zeros(3), jnp.array(covariance))
    posterior, log_likelihood = prior.kalman_update(jnp.array(observation), noise_variance)
    gain = covariance @ np.linalg.inv(covariance + np.diag(noise_variance))
    np.testing.assert_allclose(posterior.mean, gain @ observation, atol=1e-4)
    np.testing.assert_allclose(posterior.covariance, covariance - gain @ covariance, atol=1e-4)
    marginal = stats.multivariate_normal(cov=covariance + np.diag(noise_variance))
    expected = marginal.logpdf(observation) + 1.5 * np.log(2 * np.pi)
    assert log_likelihood == pytest.approx(expected, abs=1e-4)


def test_dmbp_schedule_and_unet_match_the_published_ones():
    betas, alpha_bars = dmbp.make_schedule().betas, dmbp.make_schedule().alpha_bars
    actual = [betas[0], betas[99], alpha_bars[9], alpha_bars[99], dmbp.compute_sigmas()[4]]
    np.testing.assert_allclose(actual, [1.0004e-4, 0.033094, 0.97292, 0.096001, 0.0497], 1e-3)
    learner, dataset = DMBP.published(), make_linear_dataset()
    state = jax.eval_shape(learner.init, KEY, dataset)
    parameter_count = sum(x.size for x in jax.tree.leaves(state.model.params))
    assert parameter_count == pytest.approx(3.8e6, rel=0.03)
    assert jax.eval_shape(learner.update, KEY, state, dataset)[1]["loss"].shape == ()


def test_compute_window_loss_conditions_on_earlier_reconstructions():
    model, dataset, step = train_denoiser(SMALL_DMBP), make_linear_dataset(), jnp.array(30)
    noises = np.random.default_rng(0).normal(size=(2, 3))
    alpha_bar, first_row = dmbp.make_schedule().alpha_bars[30], EPISODE_LENGTH
    states = dataset.observation - model.encoder.states.mean
    past_states, losses = [model.initial_history.states[0], states[first_row]], []
    for row, noise in zip((first_row + 1, first_row + 2), noises, strict=True):
        noisy = alpha_bar**0.5 * states[row] + (1 - alpha_bar) ** 0.5 * noise
        action = model.encoder.encode_action(dataset.action[row - 1])
        history = dmbp.History(jnp.stack(past_states[-2:]), action)
        predicted = model.predict_noise(noisy, history, step)
        past_states.append((noisy - (1 - alpha_bar) ** 0.5 * predicted) / alpha_bar**0.5)
        losses.append(np.mean((predicted - noise) ** 2))
    compute_loss = functools.partial(jax.jit(SMALL_DMBP.compute_window_loss), model, dataset)
    assert compute_loss(first_row + 1, step, noises) == pytest.approx(float(sum(losses)), rel=1e-4)
    last_row_losses = [compute_loss(first_row - 1, step, noises * [[1], [k]]) for k in (1, 9)]
    assert last_row_losses[0] == last_row_losses[1]  # the second state is in the next episode


def test_dmbp_denoises_and_infills():
    model = train_denoiser(SMALL_DMBP)
    assert compute_rmse(estimate_states(model, make_observations(0.3), 0.3)) < 0.6 * 0.3
    masked = make_observations(0, np.array([0, 1, 0]) * (np.arange(2000) < 200)[:, None])
    zero_fill_rmse = compute_rmse(np.nan_to_num(masked))
    assert compute_rmse(estimate_states(model, masked, 0)) < 0.4 * zero_fill_rmse


def test_memoryless_is_markov_and_approximates_the_posterior_mean():
    model = train_denoiser(Memoryless(hidden=(32,), steps=500))
    observations, covariance = make_observations(0.5), np.cov(make_linear_dataset().observation.T)
    optimal = observations @ np.linalg.inv(covariance + 0.25 * np.eye(3)) @ covariance
    assert compute_rmse(estimate_states(model, observations, 0.5)) < 1.03 * compute_rmse(optimal)
    assert compute_rmse(estimate_states(model, make_observations(0), 0)) < 1e-6
    assert is_markov(Denoised(as_policy(jnp.sum), model, 0.5))


class ReplayEnv(gymnasium.Env):
    """Replays noisy observations of the first held-out episode."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.observations = iter(make_observations(0.2, 0.2))
        return next(self.observations), {}

    def step(self, action):
        return next(self.observations), 0.0, False, False, {}


def test_denoise_observation_denoised_and_clean_log_agree():
    model, observations = train_denoiser(SMALL_TRACKER), make_observations(0.2, 0.2)[:5]
    env, policy = DenoiseObservation(ReplayEnv(), model), Denoised(as_policy(jnp.mean), model)
    states, actions, memory = [env.reset()[0]], [], policy.initial_memory()
    act = jax.jit(policy.act)
    for observation in observations:
        action, memory = act(KEY, memory, np.float32(observation))
        actions.append(action)
        states.append(env.step(action)[0])
    np.testing.assert_allclose(np.ravel(actions), np.mean(states[:-1], axis=1), atol=1e-4)
    estimates = clean_log(KEY, model, observations, np.array(actions))
    np.testing.assert_allclose(estimates, states[:-1], atol=1e-4)


def test_denoised_is_differentiable_for_gradient_attacks():
    policy = Denoised(as_policy(jnp.sum), train_denoiser(SMALL_TRACKER), 0.1)
    attack = attacks.MAD(0.1, search=attacks.PGD(1))
    perturbed_observation = jax.jit(attack)(KEY, policy, policy.initial_memory(), jnp.zeros(3))
    assert abs(perturbed_observation.sum()) == pytest.approx(0.3, abs=1e-3)


def test_incompatible_inputs_raise(tmp_path):
    for call_with_path in (
        lambda: DenoiseObservation(gymnasium.make("CartPole-v1"), "directory"),
        lambda: Denoised(as_policy(jnp.sum), "directory").initial_memory(),
        lambda: estimate_states("directory", make_observations(0)),
    ):
        with pytest.raises(InputError, match="load_denoiser"):
            call_with_path()
    model = train_denoiser(SMALL_TRACKER)
    with pytest.raises(InputError, match="incompatible with the denoiser's dataset"):
        Denoised(load_policy("hopper-expert"), model).check()
    with pytest.raises(InputError, match="denoiser is incompatible with this environment"):
        DenoiseObservation(gymnasium.make("CartPole-v1"), model)
    with pytest.raises(InputError, match="noise is None, but this denoiser cannot estimate it"):
        estimate_states(train_denoiser(SMALL_DMBP), make_observations(0))
    for learner in (SMALL_TRACKER, SMALL_DMBP):
        with pytest.raises(InputError, match="1 steps on average"):
            train(learner, make_bandit_dataset(), tmp_path, steps=1)


def test_load_denoiser_loads_a_released_checkpoint():
    directory, observations = ROOT / "tests/released/denoiser-1", make_observations(0.3)
    optimal_rmse = compute_rmse(run_optimal_filter(observations, 0.3))
    estimates = estimate_states(load_denoiser(directory), observations)
    assert compute_rmse(estimates) < 1.1 * optimal_rmse
    with pytest.raises(InputError, match="holds a trained denoiser"):
        load_policy(directory)
