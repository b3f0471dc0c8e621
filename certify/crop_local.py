"""CROP's bounds for single states (Wu et al., arXiv 2106.09292).

They certify a different agent from the other certificates: one that takes the argmax of its scores,
clipped to `score_range` and averaged over the noise. μ is radius/σ.
"""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri
from jax.typing import ArrayLike

from certify.smoothing import Smoothed
from offline_agents import Environments, InputError

MAX_NODES = 20_000


@functools.partial(jax.jit, static_argnames="draws")
def action_thresholds(
    key: Array,
    policy: Smoothed,
    observations: Array,
    score_range: tuple[float, float],
    confidence: ArrayLike = 0.95,
    draws: int = 10_000,
) -> Array:
    """Computes, for each action, the μ below which no attack makes the agent take it.

    The threshold is ½·[Φ⁻¹(u_best − Δ) − Φ⁻¹(u_a + Δ)], for mean scores u in [0, 1] and Hoeffding's
    margin Δ, with α split over both sides of every action.

    Args:
        key: A PRNG key.
        policy: A smoothed discrete policy with scores.
        observations: [states, observation size].
        score_range: The limits to which scores are clipped.
        confidence: The confidence level 1 − α, for each state separately.
        draws: The number of noise samples for each state.

    Returns:
        An array of shape [states, actions].
    """
    chex.assert_rank(observations, 2)
    low, high = score_range
    keys = jax.random.split(key, draws)

    def compute_thresholds(observation: Array) -> Array:
        scores = jax.vmap(policy.sample_scores, (0, None, None))(keys, (), observation)
        means = jnp.clip((jnp.asarray(scores) - low) / (high - low), 0, 1).mean(axis=0)
        margin = jnp.sqrt(jnp.log(2 * len(means) / (1 - confidence)) / (2 * draws))
        gaps = ndtri(jnp.maximum(means.max() - margin, 0)) - ndtri(jnp.minimum(means + margin, 1))
        return jnp.where(gaps > 0, gaps / 2, 0)

    return jax.lax.map(compute_thresholds, observations)


def action_radius(
    key: Array,
    policy: Smoothed,
    observations: Array,
    score_range: tuple[float, float],
    confidence: ArrayLike = 0.95,
    draws: int = 10_000,
) -> Array:
    """Computes, for each state, the μ below which no attack changes the agent's action.

    Args:
        key: A PRNG key.
        policy: A smoothed discrete policy with scores.
        observations: [states, observation size].
        score_range: As in `action_thresholds`.
        confidence: The confidence level, for each state separately.
        draws: The number of noise draws.

    Returns:
        An array of shape [states].
    """
    thresholds = action_thresholds(key, policy, observations, score_range, confidence, draws)
    return jnp.sort(thresholds, axis=1)[:, 1]


def tree_search(
    key: Array,
    policy: Smoothed,
    environments: Environments,
    mu: ArrayLike,
    score_range: tuple[float, float],
    *,
    steps: int,
    discount: float = 1.0,
    confidence: float = 0.95,
    seed: int = 0,
) -> np.ndarray:
    """Finds the lowest Σ γᵗ rₜ over all action sequences that an attack may force.

    No reachable sequence is pruned: the search keeps ties, and actions that end the episode.

    Args:
        key: A PRNG key.
        policy: A smoothed discrete policy with scores.
        environments: The environments, of which the first is used.
        mu: radius/σ at every step, of any shape R.
        score_range: The limits to which scores are clipped.
        steps: The horizon.
        discount: The discount factor γ.
        confidence: The probability with which the thresholds of all nodes hold together.
        seed: The environment's seed. The bound holds only for the episode that it determines.

    Returns:
        The [R] lower bounds.

    Raises:
        InputError: If the search exceeds `MAX_NODES` nodes.
    """
    mu_values, env_indices = np.asarray(mu), np.zeros(1, int)
    node_confidence = 1 - (1 - confidence) / MAX_NODES
    lower = np.full(mu_values.shape, np.inf)
    stack: list[tuple[tuple[int, ...], float]] = [((), 0.0)]
    for node in range(MAX_NODES):
        if not stack:
            return lower
        actions, min_mu = stack.pop()
        # Replaying from the seed needs no snapshots, which few environments offer.
        observation = environments.reset(0, seed)[None]
        episode_return, is_done = 0.0, False
        for timestep, action in enumerate(actions):
            observation, reward, terminated, _ = environments.step(env_indices, np.array([action]))
            episode_return += discount**timestep * reward[0]
            is_done = terminated[0]
        if is_done or len(actions) == steps:
            lower = np.where(min_mu <= mu_values, np.minimum(lower, episode_return), lower)
            continue
        node_key, states = jax.random.fold_in(key, node), np.float32(observation)
        thresholds = action_thresholds(node_key, policy, states, score_range, node_confidence)
        stack += [
            ((*actions, action), max(min_mu, threshold))
            for action, threshold in enumerate(thresholds[0].tolist())
            if threshold <= mu_values.max()
        ]
    raise InputError(f"The search exceeded {MAX_NODES:,} nodes. Lower the horizon or the radii.")
