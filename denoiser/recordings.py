"""Denoises recorded episodes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from denoiser.base import Belief, Denoiser, check_denoiser_shapes, require_denoiser, validate_noise
from offline_agents import InputError


def clean_log(
    key: Array,
    model: Denoiser,
    observations: ArrayLike,
    actions: ArrayLike,
    episode_starts: ArrayLike = (0,),  # type: ignore[assignment]
    noise: ArrayLike | None = None,
) -> Array:
    """Denoises a recording (a "log") of concatenated episodes.

    Each estimate uses its own row and the earlier rows of its episode.

    Args:
        key: A PRNG key.
        model: The denoiser.
        observations: Shape [rows, ...], flattened after the first axis. NaN marks a missing value.
        actions: The action taken after each observation: shape [rows] or [rows, action_size].
        episode_starts: The index of each episode's first row, of shape [episodes].
        noise: The standard deviation of the observation noise: a scalar, or shape
            [observation_size]. None requires a denoiser that estimates it.

    Returns:
        The state estimates, of shape [rows, observation_size].

    Raises:
        InputError: If `model` is not a `Denoiser`, if the row counts differ, or if `observations`,
            `actions` or `noise` is incompatible with `model`.
    """
    require_denoiser(model)
    observations, actions = jnp.asarray(observations, jnp.float32), jnp.asarray(actions)
    if (row_count := len(observations)) != len(actions):
        raise InputError(
            f"observations has {row_count} rows, but actions has {len(actions)}. They must match."
        )
    observations, actions = observations.reshape(row_count, -1), actions.reshape(row_count, -1)
    if model.encoder.num_actions and actions.shape[1] == 1:
        actions = actions[:, 0]
    check_denoiser_shapes(model, observations.shape[1], actions.shape[1:], "the recording")
    is_start = jnp.zeros(row_count, bool).at[jnp.asarray(episode_starts)].set(True)
    return _filter_rows(key, model, observations, actions, is_start, validate_noise(model, noise))


@jax.jit
def _filter_rows(
    key: Array, model: Denoiser, observations: Array, actions: Array, is_start: Array, noise: Any
) -> Array:
    initial_belief = model.initial_belief()

    def filter_row(belief: Belief, row: tuple[Array, ...]) -> tuple[Belief, Array]:
        key, observation, action, is_start = row
        belief = jax.tree.map(lambda *x: jnp.where(is_start, *x), initial_belief, belief)
        state, belief = model.recover(key, belief, observation, noise)
        return model.advance(belief, action), state

    rows = jax.random.split(key, len(observations)), observations, actions, is_start
    return jax.lax.scan(filter_row, initial_belief, rows)[1]
