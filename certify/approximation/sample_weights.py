"""Sample weights and inputs that focus a network's capacity on the evaluated policy's actions.

A network that underfits the effect of the action is biased towards the behaviour policy's value,
and so overestimates a worse policy. All networks share this bias, so their variance does not reveal
it. Two measures reduce it, and the true Q remains the solution under both. The network's input
includes the action's residual from the policy's action, and rows are weighted by a tempered
importance ratio of the recent residuals' sizes.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.problem import Problem
from certify.smoothing import remove_smoothing
from offline_agents.chunks import map_rows
from offline_agents.normalisation import TransitionEncoder

BIN_COUNT = 16
# The importance ratio's exponent is 0.5 for the latest step, and decays for earlier ones.
EXPONENTS = tuple(0.5 * 0.8**lag for lag in range(16))
MIN_RATIO, MAX_WEIGHT, UNIFORM_WEIGHT = 0.02, 20.0, 0.02


class WeightedStates(struct.PyTreeNode):
    """The logged and queried states as inputs of a function class, and each row's weight."""

    logged: Array
    queried: Array
    row_weights: Array

    @classmethod
    def from_problem(cls, problem: Problem, *, favour_early_steps: bool) -> Self:
        weights = problem.compute_row_weights(favour_early_steps=favour_early_steps)
        return cls(problem.dataset.observation, problem.queried_states, weights)


class ActionResidualEncoder(struct.PyTreeNode):
    """Encodes a state-action pair whose state ends with the policy's encoded action there."""

    pair_encoder: TransitionEncoder
    residual_scale: Array

    def compute_residual(self, state: Array, action: Array) -> Array:
        policy_action = state[..., -len(self.residual_scale) :]
        return (self.pair_encoder.encode_action(action) - policy_action) / self.residual_scale

    def __call__(self, state: Array, action: Array) -> Array:
        pair = self.pair_encoder(state[..., : -len(self.residual_scale)], action)
        return jnp.concatenate([pair, jnp.arcsinh(self.compute_residual(state, action))], axis=-1)


def compute_sample_weights(
    key: Array, problem: Problem, sampled: Array
) -> tuple[WeightedStates, ActionResidualEncoder, Array]:
    """Returns the weighted states, their encoder, and the policy's actions without noise.

    `sampled` holds one action of the smoothed policy at each queried state.
    """
    dataset, pair_encoder = problem.dataset, TransitionEncoder.fit(problem.dataset)
    policy, encode = remove_smoothing(problem.policy), pair_encoder.encode_action

    def select_action(state: Array) -> Array:  # a fixed key makes it a function of the state
        return policy.act(key, policy.initial_memory(), state)[0]

    policy_actions = map_rows(select_action, problem.queried_states)
    queried_codes = encode(policy_actions)
    queries = jnp.arange(-1, dataset.num_transitions - 1)
    starts = dataset.num_transitions + jnp.arange(dataset.num_episodes)
    queries = queries.at[dataset.episode_start].set(starts)
    logged_codes = queried_codes[queries]
    if dataset.custom_start_states is not None:
        first_actions = map_rows(select_action, dataset.observation[dataset.episode_start])
        logged_codes = logged_codes.at[dataset.episode_start].set(encode(first_actions))
    logged = jnp.c_[dataset.observation, logged_codes]
    queried = jnp.c_[problem.queried_states, queried_codes]

    residual_rms = jnp.sqrt(jnp.mean((encode(sampled) - queried_codes) ** 2, axis=0))
    scale = jnp.ones_like(residual_rms) if dataset.num_actions else residual_rms + 0.01
    encoder = ActionResidualEncoder(pair_encoder, scale)
    residuals = (encoder.compute_residual(logged, a) for a in (dataset.action, sampled[queries]))
    log_ratios = _estimate_log_ratios(*(jnp.sum(residual**2, 1) for residual in residuals))
    step = dataset.timestep
    tempered = sum(e * jnp.roll(log_ratios, lag) * (step >= lag) for lag, e in enumerate(EXPONENTS))
    ratios = jnp.minimum(jnp.exp(tempered), MAX_WEIGHT)
    weights = problem.compute_row_weights(favour_early_steps=True)
    weights *= UNIFORM_WEIGHT + ratios / (weights @ ratios)
    return WeightedStates(logged, queried, weights / weights.sum()), encoder, policy_actions


def _estimate_log_ratios(logged: Array, sampled: Array) -> Array:
    """Returns the histogram log-density ratio of `sampled` to `logged`, at each logged value."""
    edges = jnp.quantile(logged, jnp.arange(1, BIN_COUNT) / BIN_COUNT)
    logged_bin, sampled_bin = (jnp.sum(x[:, None] > edges, axis=1) for x in (logged, sampled))
    logged_counts = jax.nn.one_hot(logged_bin, BIN_COUNT).sum(axis=0)
    sampled_counts = jax.nn.one_hot(sampled_bin, BIN_COUNT).sum(axis=0)
    return jnp.log(MIN_RATIO + sampled_counts / jnp.maximum(logged_counts, 1))[logged_bin]
