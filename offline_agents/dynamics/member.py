"""One ensemble member: p(terminated | s, a)·p(s′ | s, a, not terminated)·p(r | s, a, outcome).

Every function takes one transition. Batch it with `vmap`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array
from jax.scipy.special import logit

from offline_agents.datasets.dataset import Dataset
from offline_agents.dynamics.layout import StateLayout, has_next_state
from offline_agents.networks import MLP, apply_mlp

COMPONENT_COUNT = 3
# Two narrow components on either side of a wide one, so that training can find modes and outliers.
INITIAL_LOGITS, INITIAL_MEANS, INITIAL_LOG_SCALES = (0, 0, -2), (-0.3, 0.3, 0), (-0.5, -0.5, 1)
MIN_LOG_SCALE, MAX_LOG_SCALE = -6.0, 5.0
SCALE_WEIGHT_EXPONENT = 1.0
# Reward residuals, as fractions of the logged reward range.
RESIDUAL_BINS = (np.sinh(np.linspace(-5, 5, 21)) / np.sinh(5)).astype(np.float32)


class Baseline(struct.PyTreeNode):
    """A linear model of the next state and the reward. The networks predict its residuals."""

    state_weights: Array  # [input size + 1, D]; gives the standardised change
    state_scale: Array  # [D]; of the residuals
    reward_weights: Array  # [input size + 1]
    reward_scale: Array
    reward_span: Array
    termination_rate: Array


class NextStateDistribution(struct.PyTreeNode):
    """A mixture of C components. A piecewise-constant dimension uses its Gaussian if it jumps."""

    log_weights: Array  # [C]
    means: Array  # [C, D]; in the environment's units
    scales: Array  # [C, D]
    jump_logits: Array  # [C, D]
    category_log_probabilities: Array  # [C, category count]


def init_params(
    key: Array, layout: StateLayout, input_size: int, hidden: tuple[int, ...]
) -> dict[str, Any]:
    """Output layers start at 0, where the member equals its baseline."""
    state_size = len(layout.low)
    keys = iter(jax.random.split(key, 4))

    def init_network(input_size: int, hidden: tuple[int, ...], **output_sizes: int) -> Any:
        body = MLP(hidden[:-1], hidden[-1]).init(next(keys), jnp.zeros(input_size))
        return {"body": body} | {
            name: {"kernel": jnp.zeros((hidden[-1], size)), "bias": jnp.zeros(size)}
            for name, size in output_sizes.items()
            if size
        }

    return {
        "next_state": init_network(
            input_size,
            hidden,
            means=COMPONENT_COUNT * (state_size + 1) + state_size,
            scales=COMPONENT_COUNT * state_size,
            jumps=COMPONENT_COUNT * state_size * layout.has_jumps,
            categories=(COMPONENT_COUNT * len(layout.categories) + 1) * len(layout.categories[:1]),
        ),
        "reward": init_network(input_size, (hidden[0] * 3 // 4,) * 3, output=2),
        "termination": init_network(input_size, (hidden[0] // 2,) * 2, output=1),
        "reward_noise": init_network(input_size + state_size + 1, (32,), output=len(RESIDUAL_BINS)),
    }


def _compute_features(network: Any, inputs: Array) -> Array:
    return jax.nn.silu(apply_mlp(network["body"], inputs, activation=jax.nn.silu))


def _apply_head(head: Any, features: Array) -> Array:
    return features @ head["kernel"] + head["bias"]


def _apply_network(network: Any, inputs: Array) -> Array:
    return _apply_head(network["output"], _compute_features(network, inputs))


class Member(struct.PyTreeNode):
    """`inputs` is always `layout.encode_inputs(state, action)`."""

    params: dict[str, Any]
    baseline: Baseline

    def compute_features(self, inputs: Array) -> Array:
        return _compute_features(self.params["next_state"], inputs)

    def predict_next_state(
        self, layout: StateLayout, state: Array, inputs: Array, timestep: Array
    ) -> NextStateDistribution:
        heads, features = self.params["next_state"], self.compute_features(inputs)
        state_size, normaliser = len(state), layout.encoder.states
        logits, shared_mean, offsets = jnp.split(
            _apply_head(heads["means"], features), [COMPONENT_COUNT, COMPONENT_COUNT + state_size]
        )
        residuals = shared_mean + offsets.reshape(-1, state_size) / 2 + np.c_[INITIAL_MEANS].T
        linear_change = jnp.append(inputs, 1) @ self.baseline.state_weights
        origin = jnp.where(
            layout.is_piecewise, normaliser.mean, state + normaliser.scale * linear_change
        )
        unit = normaliser.scale * self.baseline.state_scale
        log_scales = _apply_head(heads["scales"], features).reshape(-1, state_size)
        log_scales += np.c_[INITIAL_LOG_SCALES].T
        log_scales = MIN_LOG_SCALE + jax.nn.softplus(log_scales - MIN_LOG_SCALE)

        jump_logits = jnp.full_like(residuals, -jnp.inf)
        if layout.has_jumps:
            jump_logits = _apply_head(heads["jumps"], features).reshape(-1, state_size)
            jump_logits += logit(layout.jump_rate) + layout.get_hazard_offset(timestep)
        category_logits = jnp.zeros((COMPONENT_COUNT, 0))
        if len(layout.categories):
            outputs = _apply_head(heads["categories"], features)
            category_logits = outputs[1:].reshape(COMPONENT_COUNT, -1)
            category_logits += outputs[0] * layout.match_categories(state)
            category_logits = jax.nn.log_softmax(
                jnp.where(jnp.isnan(layout.categories[:, 0]), -1e4, category_logits)
            )
        return NextStateDistribution(
            log_weights=jax.nn.log_softmax(logits + np.array(INITIAL_LOGITS)),
            means=origin + unit * residuals,
            scales=unit * jnp.exp(jnp.minimum(log_scales, MAX_LOG_SCALE)),
            jump_logits=jump_logits,
            category_log_probabilities=category_logits,
        )

    def predict_termination_logit(self, inputs: Array) -> Array:
        """−∞ if the dataset has no terminations."""
        output = _apply_network(self.params["termination"], inputs)[0]
        return output + logit(jnp.minimum(self.baseline.termination_rate, 1 - 1e-7))

    def predict_rewards(self, inputs: Array) -> Array:
        """[2]: the expected reward if the episode continues, and if it terminates."""
        shared, terminal = _apply_network(self.params["reward"], inputs)
        linear = jnp.append(inputs, 1) @ self.baseline.reward_weights
        continuing = linear + self.baseline.reward_scale * shared
        return jnp.stack([continuing, continuing + self.baseline.reward_span * terminal])

    def predict_reward_noise(
        self, layout: StateLayout, inputs: Array, next_state: Array, terminated: Array
    ) -> Array:
        """Logits over `RESIDUAL_BINS`."""
        outcome = jnp.append(layout.encoder.states(next_state) * ~terminated, terminated)
        logits = _apply_network(self.params["reward_noise"], jnp.append(inputs, outcome))
        return logits - np.abs(np.arange(len(RESIDUAL_BINS)) - len(RESIDUAL_BINS) // 2)

    def compute_losses(self, layout: StateLayout, row: Dataset, timestep: Array) -> dict[str, Any]:
        """For each network, a pair: the training loss, and the loss that selects checkpoints."""
        inputs = layout.encode_inputs(row.observation, row.action)
        distribution = self.predict_next_state(layout, row.observation, inputs, timestep)
        fit = compute_mixture_fit(layout, distribution, row.observation, row.next_observation)
        responsibilities = jax.lax.stop_gradient(jax.nn.softmax(fit.log_joint))
        # β-NLL (Seitzer et al. 2022): unweighted, the fit would neglect high-variance contacts.
        unit = layout.encoder.states.scale * self.baseline.state_scale
        scale_weights = jax.lax.stop_gradient(distribution.scales / unit) ** SCALE_WEIGHT_EXPONENT
        weighted = jnp.sum(scale_weights * fit.gaussian_losses, axis=-1)
        state_loss = responsibilities @ (weighted - 0.1 * fit.discrete_log_probabilities)

        reward = self.predict_rewards(inputs)[row.terminated.astype(int)]
        error = row.reward - reward
        reward_loss = (error / jnp.maximum(self.baseline.reward_scale, 1e-20)) ** 2
        relative_error = jax.lax.stop_gradient(error) / (self.baseline.reward_span + 1e-20)
        position = jnp.interp(relative_error, RESIDUAL_BINS, np.arange(len(RESIDUAL_BINS)))
        two_hot = jax.nn.relu(1 - jnp.abs(position - np.arange(len(RESIDUAL_BINS))))
        noise_loss = optax.softmax_cross_entropy(
            self.predict_reward_noise(layout, inputs, row.next_observation, row.terminated), two_hot
        )
        termination_loss = optax.sigmoid_binary_cross_entropy(
            self.predict_termination_logit(inputs).clip(min=-1e4), row.terminated
        )
        return {
            "next_state": has_next_state(row) * jnp.stack([state_loss, fit.robust_loss]),
            "reward": jnp.stack([reward_loss] * 2),
            "termination": jnp.stack([termination_loss] * 2),
            "reward_noise": row.usable * jnp.stack([noise_loss] * 2),
        }


class MixtureFit(struct.PyTreeNode):
    """How well each component explains one logged next state."""

    z_scores: Array  # [C, D]
    is_gaussian: Array  # [D]; the dimension is continuous, or it jumped
    gaussian_losses: Array  # [C, D]
    discrete_log_probabilities: Array  # [C]; of the component, the jumps and the category

    @property
    def log_joint(self) -> Array:
        return self.discrete_log_probabilities - self.gaussian_losses.sum(axis=-1)

    @property
    def robust_loss(self) -> Array:
        """The negative log-likelihood with Student tails, so that no single row decides it."""
        squares = self.is_gaussian * self.z_scores**2
        excess = jnp.sum(squares / 2 - 5.5 * jnp.log1p(squares / 10), axis=-1)
        return -jax.nn.logsumexp(self.log_joint + excess)


def compute_mixture_fit(
    layout: StateLayout, distribution: NextStateDistribution, state: Array, next_state: Array
) -> MixtureFit:
    has_jumped = layout.is_piecewise & (next_state != state)
    is_gaussian = layout.is_continuous | has_jumped
    z_scores = ((next_state - distribution.means) / distribution.scales).clip(-1e3, 1e3)
    jump_losses = optax.sigmoid_binary_cross_entropy(
        distribution.jump_logits.clip(min=-1e4), has_jumped
    )
    category_term = distribution.category_log_probabilities @ layout.match_categories(next_state)
    gaussian_losses = is_gaussian * (z_scores**2 / 2 + jnp.log(distribution.scales))
    log_probabilities = distribution.log_weights - jump_losses.sum(axis=-1)
    log_probabilities += category_term * layout.is_categorical.any()
    return MixtureFit(z_scores, is_gaussian, gaussian_losses, log_probabilities)


def compute_mean(layout: StateLayout, distribution: NextStateDistribution, state: Array) -> Array:
    """Returns the expected next state, also in the categorical dimensions."""
    jumped = state + jax.nn.sigmoid(distribution.jump_logits) * (distribution.means - state)
    probabilities = jnp.exp(distribution.category_log_probabilities)
    categorical = probabilities @ jnp.nan_to_num(layout.categories)
    means = jnp.where(layout.is_piecewise, jumped, distribution.means)
    means = jnp.where(layout.is_categorical, categorical, means)
    return state + jnp.exp(distribution.log_weights) @ (means - state)
