"""The paper's linear setting: rewards replaced by a linear model in random Fourier features."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.features import FourierFeatures
from offline_agents import Dataset, InputError
from offline_agents.chunks import map_rows, sum_rows
from offline_agents.linear_algebra import whitener
from offline_agents.precision import exact_products

FEATURES_PER_DIMENSION = 10
RIDGE = 1e-6


class RewardError(struct.PyTreeNode):
    """Statistics of the predicted minus the true reward, on held-out episodes.

    Attributes:
        mean: The mean error.
        root_mean_square: The root mean square error.
        largest: The largest absolute error.
        reward_std: The standard deviation of the true rewards, for comparison.
    """

    mean: Array
    root_mean_square: Array
    largest: Array
    reward_std: Array


class LinearRewards(struct.PyTreeNode):
    """The reward model r̂(s, a) = offset + φ(s, a)ᵀθ. Call it on one observation and action.

    Attributes:
        features: The random Fourier features φ.
        weights: [size] coefficients θ.
        offset: The dataset's mean reward.
        error: The model's error, by two-fold cross-validation.
    """

    features: FourierFeatures
    weights: Array
    offset: Array
    error: RewardError

    @exact_products
    def __call__(self, observation: Array, action: Array) -> Array:
        return self.offset + self.features(observation, action) @ self.weights

    def relabel(self, dataset: Dataset) -> Dataset:
        """Replaces a dataset's rewards with the model's predictions.

        Args:
            dataset: The dataset to relabel.

        Returns:
            A copy that is marked as relabelled. Estimators give it an interval, but no certificate.
        """
        reward = map_rows(self, dataset.observation, dataset.action)
        return dataset.replace(reward=reward, relabelled=True)


@functools.partial(jax.jit, static_argnames="size")
@exact_products
def fit_linear_rewards(
    key: Array, dataset: Dataset, size: int | None = None, length_scale: float = 2.0
) -> LinearRewards:
    """Fits a reward model by least squares on random Fourier features.

    Args:
        key: A PRNG key.
        dataset: The dataset to fit on.
        size: The number of features; by default, ten for each observation dimension.
        length_scale: The length scale of the Gaussian kernel, in standard deviations.

    Returns:
        The fitted `LinearRewards`.

    Raises:
        InputError: If `size` is below 1.
    """
    if size is not None and size < 1:
        raise InputError(f"size must be at least 1; got {size}.")
    size = size or FEATURES_PER_DIMENSION * dataset.observation_size
    features = FourierFeatures.sample(key, dataset, size, length_scale)
    offset, folds = dataset.reward.mean(), dataset.episode % 2

    def compute_moments(rows: Array, is_valid: Array) -> tuple[Array, Array]:
        phi = features(dataset.observation[rows], dataset.action[rows])
        weighted = (jax.nn.one_hot(folds[rows], 2, axis=0) * is_valid)[..., None] * phi
        return weighted.mT @ phi, weighted.mT @ (dataset.reward[rows] - offset)

    def solve_least_squares(moments: tuple[Array, Array]) -> Array:
        whitening = whitener(moments[0] / dataset.num_transitions, RIDGE)
        return whitening @ (moments[1] / dataset.num_transitions @ whitening)

    by_fold = sum_rows(compute_moments, dataset.num_transitions)
    sums = jax.tree.map(lambda x: jnp.concatenate([x, x.sum(axis=0, keepdims=True)]), by_fold)
    weights = jax.lax.map(solve_least_squares, sums)  # of each fold, and of the whole dataset
    held_out = map_rows(
        lambda state, action, fold: features(state, action) @ weights[1 - fold],
        *(dataset.observation, dataset.action, folds),
    )
    errors = offset + held_out - dataset.reward
    rms = jnp.sqrt(jnp.mean(errors**2))
    error = RewardError(errors.mean(), rms, jnp.abs(errors).max(), dataset.reward.std())
    return LinearRewards(features, weights[2], offset, error)
