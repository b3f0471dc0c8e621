"""DMBP's noise predictors: ε(noisy state, last action, history, diffusion step) for one example."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from offline_agents.diffusion import embed_timestep
from offline_agents.networks import MLP, concat_inputs, mish


class MLPPredictor(nn.Module):
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, noisy: Array, action: Array, history: Array, step: Array) -> Array:
        inputs = [noisy, action, (history - noisy).ravel(), embed_timestep(step, 16)]
        return MLP(self.hidden, len(noisy), mish)(jnp.concatenate(inputs))


def _convolve(x: Array, width: int, kernel: int, stride: int = 1) -> Array:
    """Convolves by one matrix product, as XLA's CPU convolution is slow on a short axis."""
    padded = jnp.pad(x, ((kernel // 2, kernel // 2), (0, 0)))
    return nn.Dense(width)(jnp.hstack([padded[i : i + len(x) : stride] for i in range(kernel)]))


class _Convolution(nn.Module):
    width: int
    kernel: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = _convolve(x, self.width, self.kernel)
        return mish(nn.GroupNorm(8, epsilon=1e-5)(x[None])[0])


class _Residual(nn.Module):
    width: int
    kernel: int

    @nn.compact
    def __call__(self, x: Array, time: Array) -> Array:
        inner = _Convolution(self.width, self.kernel)(x) + nn.Dense(self.width)(mish(time))
        skip = x if x.shape[-1] == self.width else nn.Dense(self.width)(x)
        return skip + _Convolution(self.width, self.kernel)(inner)


class UNetPredictor(nn.Module):
    """The authors' U-Net along the history. The noisy state is concatenated to each entry."""

    hidden: tuple[int, ...]  # of the output MLP
    width: int = 64

    @nn.compact
    def __call__(self, noisy: Array, action: Array, history: Array, step: Array) -> Array:
        width = self.width
        encode = MLP((2 * width,), width // 2, mish)
        state_features, history_features = encode(noisy), encode(history)
        action = MLP((2 * width,), width // 2, mish)(action)
        time = MLP((2 * width,), width, mish)(embed_timestep(step, width))

        def apply_blocks(x: Array, multiplier: int, kernel: int) -> Array:
            for _ in range(2):
                x = _Residual(multiplier * width, kernel)(x, time)
            return x

        x = apply_blocks(concat_inputs(history_features, state_features), 2, 3)
        skip = apply_blocks(_convolve(x, 2 * width, 3, stride=2), 4, 3)
        x = apply_blocks(concat_inputs(apply_blocks(skip, 4, 5), skip), 2, 5)
        x = _Convolution(2 * width, 3)(nn.ConvTranspose(2 * width, (4,), (2,))(x))
        summary = nn.Dense(width // 4)(x).ravel()
        inputs = concat_inputs(summary, state_features, action, history_features[-1], time)
        return MLP(self.hidden, len(noisy), mish)(inputs)
