"""The function classes for Q and the density ratio ζ. Both are linear in a class's features."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from certify.approximation import fitted_q, sample_weights
from certify.approximation.features import FourierFeatures, TableFeatures
from certify.approximation.fitted_q import EXIT, HEAD_COUNT, CleanRegression, FittedQ
from certify.approximation.sample_weights import WeightedStates
from certify.approximation.support import Support, fit_leverage_support, fit_table_support
from certify.problem import Problem
from certify.sharding import map_sharded
from offline_agents import Dataset, InputError, fit
from offline_agents.compilation import is_traced
from offline_agents.dynamics.ensemble import DynamicsEnsemble, build_ensemble
from offline_agents.dynamics.learner import Dynamics, is_small_problem
from offline_agents.networks import MLP, apply_mlp_with_features
from offline_agents.precision import exact_products
from offline_agents.training import static_field

FIT_DRAW_COUNT = 8
SMALL_FIT = (64, 64), 8000  # hidden layers, and steps
MAX_TABLE_SIZE = 2048
MAX_AUTO_TABLE_SIZE = 256
MAX_REWARD_LEVELS = 32  # a table bins the rewards if there are more distinct ones

# (state, action) -> (features, initial values of the three heads of `fitted_q`). It is a pytree
# whose leaves have a leading axis over independent fits.
Basis = Callable[[Array, Array], tuple[Array, Array]]
FittedBases = tuple[WeightedStates, Basis]
FitSize = tuple[tuple[int, ...], int]  # hidden layers, and steps


class FunctionClass(struct.PyTreeNode):
    """The base class of `Tabular`, `Linear`, `ModelBased` and `Neural`."""

    name: ClassVar[str]  # as in the `functions` config field
    claim_kind: ClassVar[str] = "asymptotic"
    is_exact: ClassVar[bool] = False  # the class contains the true Q
    can_certify: ClassVar[bool] = True  # its interval accounts for its fitting error
    damping: ClassVar[float] = 0.2  # the saddle point's regulariser, in units of 1 − γ

    def fit_support(self, key: Array, problem: Problem) -> Support:
        return fit_leverage_support(key, problem)

    def fit_bases(self, key: Array, problem: Problem, support: Support) -> FittedBases:
        raise NotImplementedError

    def has_enough_fit_steps(self, problem: Problem) -> Array:
        return jnp.array(True)


class _FixedBasis(struct.PyTreeNode):
    features: FourierFeatures | TableFeatures
    has_constant: bool = struct.field(pytree_node=False)

    def __call__(self, state: Array, action: Array) -> tuple[Array, Array]:
        features = self.features(state, action)
        # Every pair starts as unsupported, so whatever the dataset leaves undetermined is safe.
        heads = jax.nn.one_hot(EXIT, HEAD_COUNT)
        return jnp.append(features, 1.0) if self.has_constant else features, heads

    def add_fit_axis(self) -> Basis:
        return jax.tree.map(lambda leaf: leaf[None], self)


class Tabular(FunctionClass):
    """One value for each state-action pair of a finite problem. Build it with `Tabular.of`.

    Attributes:
        features: The indicators of the dataset's states and actions.
        reward_levels: Increasing rewards. A finite-sample bound rounds each reward down to one.
        outcome_count: The largest number of distinct outcomes of any pair.
    """

    features: TableFeatures
    reward_levels: Array
    outcome_count: int = struct.field(pytree_node=False)
    name = "tabular"
    claim_kind = "finite-sample"
    is_exact = True
    damping = 1e-4

    @classmethod
    def of(cls, dataset: Dataset) -> "Tabular":
        """Builds the table of a dataset, outside jit.

        Args:
            dataset: A dataset with discrete actions.

        Returns:
            The function class.

        Raises:
            InputError: If the actions are continuous, or there are over 2048 state-action pairs.
        """
        features = _build_table_features(dataset, MAX_TABLE_SIZE)
        if features is None:
            raise InputError(
                f"Tabular functions need discrete actions and at most {MAX_TABLE_SIZE} "
                "state-action pairs. Use neural functions for this dataset."
            )
        reward = np.asarray(dataset.reward)
        if len(rewards := np.unique(reward)) > MAX_REWARD_LEVELS:
            rewards = np.linspace(reward.min(), reward.max(), MAX_REWARD_LEVELS, dtype=np.float32)
        pair = np.c_[dataset.observation, dataset.action]
        level = np.searchsorted(rewards, reward, side="right")
        rows = np.c_[pair, level, dataset.terminated, dataset.usable, dataset.next_observation]
        outcomes = np.unique(rows, axis=0)
        _, counts = np.unique(outcomes[:, : pair.shape[1]], axis=0, return_counts=True)
        starts = np.unique(dataset.start_states, axis=0)
        return cls(features, jnp.asarray(rewards), int(max(counts.max(), len(starts))))

    def fit_support(self, key: Array, problem: Problem) -> Support:
        return fit_table_support(problem, self.features)

    @jax.jit
    @exact_products
    def fit_bases(self, key: Array, problem: Problem, support: Support) -> FittedBases:
        states = WeightedStates.from_problem(problem, favour_early_steps=False)
        return states, _FixedBasis(self.features, has_constant=False).add_fit_axis()


class Linear(FunctionClass):
    """Random Fourier features for the DICE estimators.

    Their approximation error is not measured, so they give an estimate and no certificate.

    Attributes:
        size: The number of features.
        length_scale: The length scale of the Gaussian kernel, in standard deviations.
    """

    size: int = static_field(256)
    length_scale: float = 2.0
    name = "linear"
    can_certify = False
    damping = 0.02

    @jax.jit
    @exact_products
    def fit_bases(self, key: Array, problem: Problem, support: Support) -> FittedBases:
        features = FourierFeatures.sample(key, problem.dataset, self.size, self.length_scale)
        states = WeightedStates.from_problem(problem, favour_early_steps=True)
        return states, _FixedBasis(features, has_constant=True).add_fit_axis()


class ModelBased(FunctionClass):
    """Simulation in a learned dynamics ensemble.

    Attributes:
        learner: Trains the ensemble, unless `ensemble` is given.
        ensemble: An ensemble that was fitted on the dataset to certify on, or None.
        reward_function: Maps one (state, action, next state) to a reward, which replaces the
            learned one.
        termination_function: Maps one (state, action, next state) to whether the episode
            terminates, in addition to the learned terminations.
        environments: The number of parallel simulations for each member and radius; at least 2.
        rounds: The number of fitting rounds in each policy iteration. If None, it depends on the
            size of the problem.
    """

    learner: Dynamics = Dynamics()
    ensemble: DynamicsEnsemble | None = None
    reward_function: Callable[..., Array] | None = static_field(None)
    termination_function: Callable[..., Array] | None = static_field(None)
    environments: int = static_field(16)
    rounds: int | None = None
    name = "model"
    claim_kind = "calibrated"

    def fit(self, key: Array, dataset: Dataset) -> "ModelBased":
        """Fits the ensemble once, to certify several policies on the same dataset.

        Args:
            key: A PRNG key.
            dataset: The dataset to fit on.

        Returns:
            A copy that holds an ensemble, or this object if it already holds one.

        Raises:
            InputError: If `environments` is below 2, or `ensemble` was fitted on a different number
                of episodes.
        """
        if self.environments < 2:
            raise InputError(f"environments must be at least 2; got {self.environments}.")
        if self.ensemble is not None:
            if (count := self.ensemble.start_weights.shape[-1]) != dataset.num_episodes:
                raise InputError(
                    f"ensemble was fitted on {count} episodes, but the dataset has "
                    f"{dataset.num_episodes}. Pass the dataset that it was fitted on."
                )
            return self
        learner: Any = self.learner.configure(dataset)
        fit_key, calibration_key = jax.random.split(key)
        state = fit(fit_key, learner, dataset, learner.steps)
        return self.replace(ensemble=build_ensemble(calibration_key, state, dataset))


class _NeuralBasis(struct.PyTreeNode):
    params: Any
    encoder: sample_weights.ActionResidualEncoder
    reward_scale: Array

    def __call__(self, state: Array, action: Array) -> tuple[Array, Array]:
        hidden, heads = apply_mlp_with_features(self.params, self.encoder(state, action))
        scales = jnp.where(jnp.arange(HEAD_COUNT) == EXIT, 1, self.reward_scale)
        return jnp.append(hidden, 1.0), heads * scales


class Neural(FunctionClass):
    """An ensemble of fitted Q networks, whose variance measures the fitting error.

    Attributes:
        steps: The number of gradient steps. If None, it depends on the size of the problem.
        hidden: The widths of the hidden layers. If None, they depend on the size of the problem.
        networks: The number of networks; at least 2.
        batch_size: The number of transitions in a minibatch.
        learning_rate: The initial learning rate, which follows a cosine decay.
        model: The networks can share an error, so no bound may exceed that of this model.
        min_steps: A lower limit on the default `steps`. Estimators set it from the horizon.
    """

    steps: int | None = static_field(None)
    hidden: tuple[int, ...] | None = static_field(None)
    networks: int = static_field(5)
    batch_size: int = static_field(256)
    learning_rate: float = 3e-3
    model: ModelBased = ModelBased()
    min_steps: int = static_field(0)
    name = "neural"

    def build_learner(
        self, dataset: Dataset, head_count: int = HEAD_COUNT, large: FitSize = ((256, 64), 20_000)
    ) -> FittedQ:
        if self.networks < 2:
            raise InputError(f"networks must be at least 2 for a variance; got {self.networks}.")
        hidden, steps = SMALL_FIT if is_small_problem(dataset) else large
        zeros = jax.nn.initializers.zeros
        network = MLP(self.hidden or hidden, head_count, layer_norm=True, output_init=zeros)
        steps = self.steps or max(steps, self.min_steps)
        return FittedQ(network, steps, self.batch_size, self.learning_rate)

    def fit_bases(self, key: Array, problem: Problem, support: Support) -> FittedBases:
        draw_key, fit_key = jax.random.split(key)
        regression = CleanRegression(problem, *_derive_fields(draw_key, problem, support))
        learner = self.build_learner(problem.dataset)
        networks = fitted_q.fit_networks(fit_key, learner, regression, self.networks)
        return regression.states, _stack_neural_bases(networks.params, regression)

    def has_enough_fit_steps(self, problem: Problem) -> Array:
        steps = self.build_learner(problem.dataset).steps
        return jnp.asarray(steps >= fitted_q.compute_min_fit_steps(problem.discount))


@jax.jit
@exact_products
def _derive_fields(key: Array, problem: Problem, support: Support) -> tuple[Any, ...]:
    """Returns the fields of a `CleanRegression` that follow `problem`."""
    draw_key, weight_key = jax.random.split(key)

    def sample_actions(key: Array) -> tuple[Array, Array]:
        actions = problem.sample_actions(key)
        return actions, support.compute_support_mask(actions).supported

    actions, supported = map_sharded(sample_actions, jax.random.split(draw_key, FIT_DRAW_COUNT))
    states, encoder, _ = sample_weights.compute_sample_weights(weight_key, problem, actions[0])
    inputs = encoder(states.logged, problem.dataset.action)
    return states, encoder, inputs, problem.reward_scale, actions, supported


@jax.jit
def _stack_neural_bases(params: Any, regression: CleanRegression) -> Basis:
    return jax.vmap(lambda x: _NeuralBasis(x, regression.encoder, regression.reward_scale))(params)


def _build_table_features(dataset: Dataset, limit: int) -> TableFeatures | None:
    if dataset.num_actions is None:
        return None
    states = np.asarray(dataset.observation)
    for rows in (states[: 4 * limit], states):  # the first rows identify most large problems
        distinct = np.unique(rows, axis=0)
        if len(distinct) * dataset.num_actions > limit:
            return None
    return TableFeatures(jnp.asarray(distinct), dataset.num_actions)


def choose_functions(dataset: Dataset, default: FunctionClass | None = None) -> FunctionClass:
    """Chooses a table if the dataset shows a small finite problem, and otherwise `default`.

    Args:
        dataset: The dataset. A traced one cannot be inspected, so it never gets a table.
        default: The function class for any other problem; `ModelBased()` if None.

    Returns:
        A value for the `functions` option.
    """
    limit = min(MAX_AUTO_TABLE_SIZE, dataset.num_transitions // 2)
    if is_traced(dataset) or _build_table_features(dataset, limit) is None:
        return default or ModelBased()
    return Tabular.of(dataset)


def to_model_free(functions: FunctionClass) -> FunctionClass:
    """Converts a `ModelBased` to networks that it checks, for the estimators that fit Q."""
    return Neural(model=functions) if isinstance(functions, ModelBased) else functions
