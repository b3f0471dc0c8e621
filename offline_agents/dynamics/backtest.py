"""An ensemble's prediction errors on the episodes that each member was not trained on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offline_agents.compilation import jit_for_compile_time
from offline_agents.datasets.dataset import Dataset
from offline_agents.dynamics.ensemble import DynamicsEnsemble
from offline_agents.dynamics.layout import has_next_state
from offline_agents.dynamics.learner import assign_folds, resample_rows
from offline_agents.dynamics.member import Member, compute_mean
from offline_agents.precision import exact_products

HORIZONS = (1, 5, 25)
WINDOW_COUNT = 512  # for each member


@jit_for_compile_time
@exact_products
def backtest_ensemble(ensemble: DynamicsEnsemble, dataset: Dataset) -> dict[str, Array]:
    """Measures the error of each member's mean prediction on its held-out episodes.

    Args:
        ensemble: The result of `build_ensemble`.
        dataset: The dataset that the ensemble was trained on.

    Returns:
        Root mean square errors, in standard deviations of the dataset. "state_error" has shape [3],
        for replaying 1, 5 and 25 logged actions; an entry is NaN if no episode is that long.
        "reward_error" is a scalar, for one step.
    """
    layout, episodes, timesteps = ensemble.layout, dataset.episode, dataset.timestep
    folds = assign_folds(dataset, ensemble.member_count)

    def replay_window(member: Member, first_row: Array) -> tuple[Array, Array, Array]:
        def replay_step(state: Array, row: Array) -> tuple[Array, tuple[Array, Array, Array]]:
            logged = dataset.get_rows(row)
            inputs = layout.encode_inputs(state, logged.action)
            distribution = member.predict_next_state(layout, state, inputs, timesteps[row])
            mean = compute_mean(layout, distribution, state)
            error = jnp.mean(((mean - logged.next_observation) / layout.encoder.states.scale) ** 2)
            reward = member.predict_rewards(inputs)[logged.terminated.astype(int)]
            is_known = (row < len(episodes)) & (episodes[row] == episodes[first_row])
            is_known &= has_next_state(logged)
            return mean, (jnp.where(is_known, error, 0), is_known, (reward - logged.reward) ** 2)

        rows = first_row + jnp.arange(max(HORIZONS))
        return jax.lax.scan(replay_step, dataset.observation[first_row], rows)[1]

    def replay_fold(index: Array) -> tuple[Array, Array, Array]:
        rows = resample_rows(1.0 * (folds == index), WINDOW_COUNT)
        return jax.vmap(replay_window, (None, 0))(ensemble.get_member(index), rows)

    errors, is_known, reward_errors = jax.lax.map(replay_fold, jnp.arange(ensemble.member_count))
    state_errors = jnp.sqrt(errors.sum(axis=(0, 1)) / is_known.sum(axis=(0, 1)))
    reward_std = jnp.where(jnp.ptp(dataset.reward) > 0, dataset.reward.std(), 1)
    return {
        "state_error": state_errors[np.subtract(HORIZONS, 1)],
        "reward_error": jnp.sqrt(reward_errors[..., 0].mean()) / reward_std,
    }
