"""The inputs and outputs that all DICE solvers share."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.density_ratios import compute_effective_size
from certify.margins import compute_missing_mass
from certify.problem import Problem


class BasisOutputs(struct.PyTreeNode):
    """The outputs of a feature basis at many state-action pairs."""

    features: Array  # whitened on the dataset
    heads: Array  # the initial values of the three output heads of `fitted_q`


class NextOutputs(struct.PyTreeNode):
    """A basis at the next states and the start states, averaged over the policy's actions."""

    unmasked: BasisOutputs
    masked: BasisOutputs  # an unsupported action has zero features, and its EXIT head is 1
    unsupported_mass: Array  # the probability of an unsupported action


class WeightStatistics(struct.PyTreeNode):
    ratios: Array  # [N]; ζ, relative to equally weighted rows
    effective_episodes: Array
    missing_mass: Array  # see `compute_missing_mass`
    row_variance: Array  # Σ (visits·δ)²; Bellman errors δ are uncorrelated, even within an episode


class SolverConfig(struct.PyTreeNode):
    """The independent samples, episodes or rows, and the set of their reweightings."""

    row_weights: Array
    alpha: Array
    radius: Array  # of the divergence ball
    damping: Array
    is_per_episode: bool = struct.field(pytree_node=False)
    divergence: str = struct.field(pytree_node=False)
    resample_count: int = struct.field(pytree_node=False)  # for each fit and draw

    def summarise_weights(
        self, problem: Problem, logged: BasisOutputs, ratios: Array, errors: Array
    ) -> WeightStatistics:
        """`ratios` is each row's discounted visits over its weight; `errors` are Bellman errors."""
        dataset, visits = problem.dataset, self.row_weights * ratios
        leverage = self.row_weights * jnp.sum(logged.features**2, axis=1)
        return WeightStatistics(
            (1 - problem.discount) * len(visits) * visits,
            compute_effective_size(dataset.sum_by_episode(jnp.abs(visits))),
            compute_missing_mass(visits, leverage, dataset.num_episodes, self.alpha),
            jnp.sum((visits * errors) ** 2),
        )


class Solution(struct.PyTreeNode):
    """Arrays of shape [2] value unsupported actions at the floor, and then at the ceiling."""

    estimate: Array  # without the support penalty
    initial_estimate: Array  # the same, before the saddle point corrects the heads
    estimates: Array  # [2]
    initial_estimates: Array  # [2]
    endpoints: Array  # [2]; the lower and upper limit under reweighting
    variances: Array  # [2]; of the estimates under resampling
    statistics: WeightStatistics
