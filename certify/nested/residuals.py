"""One fitted network's start values, and its Bellman-residual distance from the fixed point."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.density_ratios import build_damped_system
from certify.approximation.fitted_q import Evaluate
from certify.approximation.function_classes import Neural
from certify.nested.backup import UNPENALISED, NestedRegression
from certify.robustness.objectives import Context
from offline_agents.chunks import map_rows, sum_rows
from offline_agents.linear_algebra import solve_linear, whitener


class NetworkEvaluation(struct.PyTreeNode):
    """Values are [UNPENALISED or SUPPORT_PENALISED, radii, start contexts]."""

    values: Array
    corrected: Array  # by the Bellman errors under the attacked policy's visitation
    visits: Array  # [radii, start contexts, rows]; ζ times the row's weight
    leverage: Array  # [rows]
    row_variance: Array  # [radii, start contexts]; Σ (visits·δ)², with the errors under attack
    value_loss: Array  # [start contexts]; the first-order loss of clean value due to the noise


def evaluate_network(
    key: Array, regression: NestedRegression, evaluate: Evaluate, weights: Array
) -> NetworkEvaluation:
    """Evaluates exact backups at every row, with ζ from a linear solve in the last hidden layer.

    To first order, Σ ζ·δ over the Bellman errors δ is the fit's distance from its fixed point.
    `weights` holds the network's weight for each episode.
    """
    dataset, objective = regression.problem.dataset, regression.objective
    row_count, row_weights = dataset.num_transitions, regression.states.row_weights
    episode_count = dataset.num_episodes
    uniforms = jax.random.uniform(key, (row_count, 2))
    resampled = row_weights * weights[dataset.episode]
    resampled /= resampled.sum()

    def evaluate_row(row: Array, uniforms: Array) -> tuple[Array, Array]:
        inputs, *_ = regression.sample_row(row, uniforms)
        features, values = regression.predict_values(evaluate, inputs[None])
        return features[0], values[..., 0]

    features, values = map_rows(evaluate_row, jnp.arange(row_count), uniforms)
    whitening = whitener((features * row_weights[:, None]).T @ features)
    features @= whitening

    def sum_residuals(chunk: Array, is_valid: Array) -> tuple[Array, ...]:
        _, rewards, continuation, contexts = jax.vmap(regression.sample_row)(chunk, uniforms[chunk])
        backup = regression.compute_next_values(evaluate, chunk, contexts)
        current = is_valid[:, None] * features[chunk]
        errors = rewards + continuation * backup.values - jnp.moveaxis(values[chunk], 0, -1)
        differences = current[:, None] - continuation[:, None, None] * (backup.features @ whitening)
        matrices = jnp.einsum("nd,nre->rde", row_weights[chunk, None] * current, differences)
        noise = (row_weights[chunk] * errors[-1, UNPENALISED])[..., None] * current
        noiseless = regression.approximate_next_values(evaluate, chunk, contexts)
        losses = continuation * (noiseless - backup.values)[-1, UNPENALISED, 0] * row_weights[chunk]
        return matrices, (errors * resampled[chunk]) @ current, noise.mT @ noise, losses @ current

    matrices, errors, noise, value_losses = sum_rows(sum_residuals, row_count)

    def evaluate_start(context: Context) -> tuple[Array, Array]:
        def sum_starts(chunk: Array, is_valid: Array) -> tuple[Array, Array]:
            contexts = jax.tree.map(lambda x: jnp.full(len(chunk), x), context)
            start = regression.compute_next_values(evaluate, row_count + chunk, contexts)
            value = start.values[-1] @ (is_valid * weights[chunk] / weights.sum())
            return value, jnp.tensordot(is_valid / episode_count, start.features, 1) @ whitening

        return sum_rows(sum_starts, episode_count)

    start_contexts = objective.get_start_contexts(dataset)
    start_values, start_features = jax.lax.map(evaluate_start, start_contexts)

    def solve_for_ratios(matrix: Array, rhs: Array) -> Array:
        system = build_damped_system(matrix, Neural.damping * (1 - objective.effective_discount))
        return solve_linear(system, jnp.c_[rhs, 0 * rhs].T)[len(matrix) :].T

    betas = jax.vmap(solve_for_ratios, (0, 1))(matrices, start_features)
    start_values = jnp.moveaxis(start_values, 0, -1)
    corrections = jnp.einsum("lkrd,rsd->lkrs", errors, betas)  # the least converged level is used
    return NetworkEvaluation(
        values=objective.scale * start_values,
        corrected=objective.scale * (start_values + corrections.min(axis=0)),
        visits=betas @ features.T * row_weights,
        leverage=row_weights * jnp.sum(features**2, axis=1),
        row_variance=objective.scale**2 * jnp.sum(betas @ noise * betas, axis=-1),
        value_loss=objective.scale * betas[0] @ value_losses,
    )
