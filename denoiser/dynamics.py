"""A Gaussian model of p(s′ | s, a) on standardised states: a linear fit plus a residual network."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from denoiser.gaussians import Gaussian, compute_cholesky
from offline_agents.networks import MLP, apply_mlp, concat_inputs

LOG_SCALE_RANGE = -7.0, 3.0  # relative to the scale of the linear fit's residuals


class LinearDynamics(struct.PyTreeNode):
    weights: Array  # maps [state, action, 1] to the change of state
    cholesky: Array  # U, where UᵀU is the covariance of the residuals
    whitening: Array  # U⁻¹

    @classmethod
    def fit(
        cls, states: Array, actions: Array, next_states: Array, row_weights: Array
    ) -> "LinearDynamics":
        inputs, changes = concat_inputs(states, actions, jnp.ones(1)), next_states - states
        weighted_inputs = inputs.T * row_weights
        gram = weighted_inputs @ inputs
        weights = jnp.linalg.solve(gram + 1e-6 * jnp.eye(len(gram)), weighted_inputs @ changes)
        factor = compute_cholesky(Gaussian.fit(changes - inputs @ weights, row_weights).covariance)
        return cls(weights, factor, jnp.linalg.inv(factor))

    def __call__(self, states: Array, actions: Array) -> Array:
        return states + concat_inputs(states, actions, jnp.ones(1)) @ self.weights


def init_params(key: Array, hidden: tuple[int, ...], state: Array, action: Array) -> Any:
    """Initialises the network with zero heads, so that the model starts as the linear fit."""
    size, width, (body_key, head_key) = len(state), hidden[-1], jax.random.split(key)
    body = MLP(hidden[:-1], width).init(body_key, concat_inputs(state, action))
    # "spread" is the covariance head. Checkpoints and hashes depend on these keys.
    head_sizes = {"mean": size, "spread": size * (size + 1) // 2}
    return {"body": body} | {
        name: jax.tree.map(jnp.zeros_like, MLP((), head_size).init(head_key, jnp.zeros(width)))
        for name, head_size in head_sizes.items()
    }


def _compute_features(params: Any, states: Array, actions: Array) -> Array:
    return jax.nn.silu(apply_mlp(params["body"], states, actions, activation=jax.nn.silu))


def _apply_covariance_head(params: Any, features: Array, size: int) -> tuple[Array, Array]:
    """Returns each whitened residual's log scale, and its regression on the earlier dimensions."""
    logits, coefficients = jnp.split(apply_mlp(params["spread"], features), [size], axis=-1)
    low, high = LOG_SCALE_RANGE
    return low + (high - low) * jax.nn.sigmoid(logits / 2 + np.log(-low / high)), coefficients / 4


def compute_losses(
    params: Any, linear: LinearDynamics, states: Array, actions: Array, next_states: Array
) -> Array:
    """Returns −ln p(s′ | s, a), with each dimension weighted by √scale (Seitzer et al. 2022).

    Without the weights, the network would underfit high-variance transitions such as contacts.
    """
    size = states.shape[-1]
    features = _compute_features(params, states, actions)
    residuals = (next_states - linear(states, actions)) @ linear.whitening
    residuals -= apply_mlp(params["mean"], features)
    log_scales, coefficients = _apply_covariance_head(params, features, size)
    # One-hot matrices that select the row and the column of each coefficient.
    rows, columns = (np.eye(size, dtype=np.float32)[i] for i in np.tril_indices(size, -1))
    z_scores = (residuals - (coefficients * (residuals @ columns.T)) @ rows) * jnp.exp(-log_scales)
    weights = jax.lax.stop_gradient(jnp.exp(log_scales / 2))
    return jnp.sum(weights * (z_scores**2 / 2 + log_scales), axis=-1) / weights.mean()


def predict_next_state(
    params: Any, linear: LinearDynamics, belief: Gaussian, action: Array
) -> tuple[Gaussian, Array]:
    """Returns the propagated belief and, separately, the covariance of the process noise.

    If `params` is None, the model is `linear` alone.
    """
    size = len(belief.mean)

    def predict_means(states: Array) -> tuple[Array, Array]:
        if params is None:
            return linear(states, action), linear.cholesky
        features = _compute_features(params, states, action)
        log_scales, coefficients = _apply_covariance_head(params, features[0], size)
        lower = jnp.eye(size).at[np.tril_indices(size, -1)].set(-coefficients)
        factor = jax.scipy.linalg.solve_triangular(lower, jnp.diag(jnp.exp(log_scales)), lower=True)
        means = linear(states, action) + apply_mlp(params["mean"], features) @ linear.cholesky
        return means, factor.T @ linear.cholesky

    prediction, noise_factor = belief.propagate_moments(predict_means)
    return prediction, noise_factor.T @ noise_factor
