"""Neural network building blocks for agents and estimators."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

Activation = Callable[[Array], Array]


class MLP(nn.Module):
    """A multilayer perceptron with a linear output layer."""

    hidden: tuple[int, ...]
    outputs: int
    activation: Activation = nn.relu
    layer_norm: bool = False
    output_init: Any = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: Array, return_features: bool = False) -> Any:
        for width in self.hidden:
            x = nn.Dense(width)(x)
            x = self.activation(nn.LayerNorm()(x) if self.layer_norm else x)
        outputs = nn.Dense(self.outputs, kernel_init=self.output_init)(x)
        return (x, outputs) if return_features else outputs


def _get_layer_widths(params: Any) -> list[int]:
    layers = params["params"]
    depth = sum(name.startswith("Dense") for name in layers)
    return [len(layers[f"Dense_{index}"]["bias"]) for index in range(depth)]


def get_output_size(params: Any) -> int:
    return _get_layer_widths(params)[-1]


def apply_mlp(params: Any, *inputs: Array, activation: Activation = nn.relu) -> Array:
    """Applies the MLP with parameters `params` to the concatenated `inputs`."""
    return apply_mlp_with_features(params, concat_inputs(*inputs), activation)[1]


def apply_mlp_with_features(params: Any, x: Array, activation: Activation = nn.relu) -> Any:
    """Returns the last hidden layer and the outputs of the MLP with parameters `params`."""
    *hidden, output_count = _get_layer_widths(params)
    network = MLP(tuple(hidden), output_count, activation, "LayerNorm_0" in params["params"])
    # One 2-D matrix product is much faster on a CPU than a batched one.
    results = network.apply(params, x.reshape(-1, x.shape[-1]), return_features=True)
    return jax.tree.map(lambda y: y.reshape(*x.shape[:-1], y.shape[-1]), results)


def concat_inputs(*inputs: Array) -> Array:
    """Concatenates on the last axis, and broadcasts the others."""
    shape = jnp.broadcast_shapes(*(x.shape[:-1] for x in inputs))
    return jnp.concatenate([jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in inputs], -1)


def apply_ensemble(members: list[Any], *inputs: Array, activation: Activation = nn.relu) -> Array:
    """Applies each single-output MLP in `members`, and stacks the results on axis 0."""
    return jnp.stack([apply_mlp(p, *inputs, activation=activation)[..., 0] for p in members])


def mish(x: Array) -> Array:
    """Computes x·tanh(softplus(x)) with one exponential, where the direct form takes three."""
    exponential = jnp.exp(jnp.minimum(x, 20))
    ratio = exponential * (exponential + 2)
    return x * ratio / (ratio + 2)


class TanhGaussian(struct.PyTreeNode):
    """The distribution of tanh(x) for x ~ N(mean, std²)."""

    mean: Array
    log_std: Array

    @classmethod
    def from_output(cls, output: Array) -> "TanhGaussian":
        """Splits a network's `output` on its last axis into means and log-stds."""
        mean, log_std = jnp.split(output, 2, axis=-1)
        return cls(mean, log_std.clip(-20, 2))

    def sample(self, noise: Array) -> tuple[Array, Array]:
        """Returns the action for the standard normal `noise`, and its log-density."""
        pre_tanh_action = self.mean + jnp.exp(self.log_std) * noise
        # ln(1 − tanh²), in a numerically stable form.
        log_jacobian = 2 * (jnp.log(2.0) - pre_tanh_action - jax.nn.softplus(-2 * pre_tanh_action))
        log_density = jax.scipy.stats.norm.logpdf(noise) - self.log_std - log_jacobian
        return jnp.tanh(pre_tanh_action), log_density.sum(axis=-1)

    def compute_symmetric_kl(self, other: "TanhGaussian") -> Array:
        """Returns KL(self ‖ other) + KL(other ‖ self)."""
        precisions = jnp.exp(-2 * self.log_std) + jnp.exp(-2 * other.log_std)
        scale_terms = 2 * jnp.sinh(self.log_std - other.log_std) ** 2
        return (scale_terms + (self.mean - other.mean) ** 2 * precisions / 2).sum(axis=-1)
