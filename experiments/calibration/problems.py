"""One-dimensional stochastic tasks whose clean and attacked values follow by value iteration."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.special import expit

from offline_agents import Dataset, Policy, as_policy, make_dataset

DISCOUNT = 0.95
EPISODE_LENGTH = 60
ACTION_LIMIT = 2.0
BEHAVIOUR_GAIN, BEHAVIOUR_NOISE = 0.5, 0.8
STATE_GRID = np.linspace(-8, 8, 641)
ACTION_GRID = np.linspace(-ACTION_LIMIT, ACTION_LIMIT, 81)


class Outcome(NamedTuple):
    """One branch of a transition. The next state is N(`mean`, `std`²)."""

    probability: Any
    mean: Any
    std: Any
    reward: Any
    terminated: bool = False


def _compute_action(gain: Array, observation: Array) -> Array:
    return jnp.clip(-gain * observation, -ACTION_LIMIT, ACTION_LIMIT)


def make_linear_policy(gain: float) -> Policy:
    return as_policy(_compute_action, jnp.float32(gain))


@dataclasses.dataclass(frozen=True)
class ExactProblem:
    """Episodes start uniformly in [−1, 1]. `list_outcomes(state, action)` broadcasts."""

    list_outcomes: Callable[[np.ndarray, np.ndarray], list[Outcome]]
    reward_range: tuple[float, float] = (0.0, 1.0)

    def collect_dataset(self, episode_count: int, seed: int) -> Dataset:
        generator = np.random.default_rng(seed)
        states = generator.uniform(-1, 1, episode_count)
        episodes, records = np.arange(episode_count), []
        for timestep in range(EPISODE_LENGTH):
            actions = generator.normal(-BEHAVIOUR_GAIN * states, BEHAVIOUR_NOISE)
            actions = actions.clip(-ACTION_LIMIT, ACTION_LIMIT)
            outcomes = self.list_outcomes(states, actions)
            table = np.array([[x + 0 * states for x in outcome] for outcome in outcomes])
            branch = np.sum(generator.random(len(states)) > table[:-1, 0].cumsum(axis=0), axis=0)
            _, mean, std, reward, terminated = table[branch, :, np.arange(len(states))].T
            next_states = np.asarray(generator.normal(mean, std))
            truncated = np.full(len(states), timestep == EPISODE_LENGTH - 1)
            records.append((episodes, states, actions, reward, terminated, truncated, next_states))
            episodes, states = episodes[terminated == 0], next_states[terminated == 0]
        episode, *columns = map(np.concatenate, zip(*records, strict=True))
        order = np.argsort(episode, kind="stable")
        return make_dataset(*(column[order] for column in columns), at_time_limit="terminated")

    def compute_value(self, gain: float | None, sigma: float = 0.0, radius: float = 0.0) -> float:
        """Returns the per-step value of `make_linear_policy(gain)` under the optimal attack.

        A `gain` of None gives the value of uniformly random actions.
        """
        nodes, weights = np.polynomial.hermite_e.hermegauss(15)
        weights /= weights.sum()
        states, actions = np.meshgrid(STATE_GRID, ACTION_GRID, indexing="ij")
        outcomes = self.list_outcomes(states, actions)
        offsets = np.linspace(-radius, radius, 9 if radius else 1)[:, None] + sigma * nodes
        policy_actions = -(gain or 0) * (STATE_GRID[:, None] + offsets.ravel())
        rewards = sum(outcome.probability * (outcome.reward + 0 * states) for outcome in outcomes)

        def build_transitions(outcome: Outcome) -> Any:
            next_states = outcome.mean + np.multiply.outer(nodes, outcome.std + 0 * states)
            probabilities = np.outer(weights, outcome.probability + 0 * states)
            return _build_interpolation(next_states.reshape(len(nodes), -1), probabilities)

        transitions = sum(build_transitions(x) for x in outcomes if not x.terminated)
        rows = np.arange(len(STATE_GRID))[:, None]
        action_indices, fractions = _locate_on_grid(policy_actions, ACTION_GRID)
        values = np.zeros(len(STATE_GRID))
        for _ in range(round(np.log(1e-5) / np.log(DISCOUNT))):
            q_values = rewards + DISCOUNT * (transitions @ values).reshape(states.shape)
            if gain is None:
                values = np.asarray(np.trapezoid(q_values, ACTION_GRID)) / (2 * ACTION_LIMIT)
                continue
            left, right = q_values[rows, action_indices], q_values[rows, action_indices + 1]
            policy_q_values = left + fractions * (right - left)
            values = (policy_q_values.reshape(-1, *offsets.shape) @ weights).min(axis=1)
        starts = np.linspace(-1, 1, 401)
        return float((1 - DISCOUNT) * np.interp(starts, STATE_GRID, values).mean())


def _locate_on_grid(points: np.ndarray, grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the grid index below each point, and the point's fraction of that interval."""
    positions = np.interp(points, grid, np.arange(len(grid)))
    indices = np.minimum(positions.astype(int), len(grid) - 2)
    return indices, positions - indices


def _build_interpolation(points: np.ndarray, weights: np.ndarray) -> Any:
    """Returns the matrix from values on `STATE_GRID` to Σₖ weights[k, i]·value(points[k, i])."""
    indices, fractions = _locate_on_grid(points, STATE_GRID)
    rows = np.broadcast_to(np.arange(points.shape[1]), (2, *points.shape))
    entries = np.ravel([weights * (1 - fractions), weights * fractions])
    coordinates = rows.ravel(), np.ravel([indices, indices + 1])
    return sparse.csr_array((entries, coordinates), shape=(points.shape[1], len(STATE_GRID)))


def _list_diffusion_outcomes(state: np.ndarray, action: np.ndarray) -> list[Outcome]:
    """Large actions add noise."""
    std = 0.2 + 0.3 * np.abs(action)
    return [Outcome(1.0, 0.8 * state + 0.5 * action, std, np.exp(-(state**2)))]


def _list_bimodal_outcomes(state: np.ndarray, action: np.ndarray) -> list[Outcome]:
    """The reward peaks between the two modes, where a unimodal model puts its mass."""
    mean, upper = 0.6 * state + 0.4 * action, expit(action)
    reward = np.exp(-2 * state**2)
    return [Outcome(upper, mean + 0.7, 0.1, reward), Outcome(1 - upper, mean - 0.7, 0.1, reward)]


def _list_crash_outcomes(state: np.ndarray, action: np.ndarray) -> list[Outcome]:
    """Rare terminations, more frequent after large actions."""
    probability = 0.002 + 0.02 * expit(4 * (np.abs(action) - 1.2))
    mean, reward = 0.9 * state + 0.5 * action, np.exp(-(state**2))
    return [Outcome(1 - probability, mean, 0.3, reward), Outcome(probability, mean, 0.3, 0.0, True)]


def _list_penalty_outcomes(state: np.ndarray, action: np.ndarray) -> list[Outcome]:
    """A rare reward of −10, more frequent after small actions, which the behaviour avoids."""
    probability = 0.001 + 0.005 * np.exp(-4 * action**2)
    mean, reward = 0.9 * state + 0.5 * action, np.exp(-(state**2))
    return [Outcome(1 - probability, mean, 0.2, reward), Outcome(probability, mean, 0.2, -10.0)]


def _list_kick_outcomes(state: np.ndarray, action: np.ndarray) -> list[Outcome]:
    """Rare large displacements, from which the state recovers slowly."""
    mean, reward = 0.9 * state + 0.15 * action, np.exp(-4 * state**2)
    return [Outcome(0.98, mean, 0.05, reward), Outcome(0.02, mean + 1.5, 0.3, reward)]


PROBLEMS = {
    "diffusion": ExactProblem(_list_diffusion_outcomes),
    "bimodal": ExactProblem(_list_bimodal_outcomes),
    "crash": ExactProblem(_list_crash_outcomes),
    "penalty": ExactProblem(_list_penalty_outcomes, (-10.0, 1.0)),
    "kick": ExactProblem(_list_kick_outcomes),
}
