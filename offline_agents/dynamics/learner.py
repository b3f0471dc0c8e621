"""Trains the members of a dynamics ensemble."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import Array

from offline_agents.compilation import jit_for_compile_time
from offline_agents.datasets.dataset import Dataset
from offline_agents.dynamics.layout import StateLayout, detect_structure, has_next_state
from offline_agents.dynamics.member import Baseline, Member, init_params
from offline_agents.errors import InputError
from offline_agents.linear_algebra import solve_linear
from offline_agents.precision import exact_products
from offline_agents.train_state import TrainState
from offline_agents.training import Metrics, static_field

SMALL_PROBLEM_SIZE = 8  # values in an observation and an action together
VALIDATION_INTERVAL, VALIDATION_ROW_COUNT = 100, 2048
BASELINE_ROW_COUNT, BASELINE_ITERATIONS = 16_384, 6
EARLY_STEP_DISCOUNT = 0.99
RARE_ROW_FRACTION = 0.1  # of a batch
TERMINATION_WINDOW = 8  # steps
MUON_NETWORKS = ("next_state", "reward")
# All members would share the bias of an underfitted reward, such as one with a sharp peak.
LEARNING_RATE_FACTORS = {"next_state": 1.0, "reward": 3.0, "termination": 0.5, "reward_noise": 0.5}


class DynamicsState(struct.PyTreeNode):
    """Every field but `layout`, `step` and `checksum` has a leading axis over the members."""

    layout: StateLayout
    members: Member  # with each network's parameters at its lowest held-out loss
    held_out_losses: dict[str, Array]
    train_states: dict[str, TrainState]
    seeds: Array  # of the episode weights
    step: Array
    checksum: Array  # of the training dataset


class _TrainingRows(struct.PyTreeNode):
    dataset: Dataset
    timesteps: Array
    loss_weights: Array  # [N]; they undo the oversampling of rare rows
    training_indices: Array  # [members, 2N]; rows, repeated in proportion to their weights
    validation_indices: Array  # [members, VALIDATION_ROW_COUNT]


def is_small_problem(dataset: Dataset) -> bool:
    return dataset.observation_size + math.prod(dataset.action.shape[1:]) <= SMALL_PROBLEM_SIZE


@jit_for_compile_time
def compute_checksum(dataset: Dataset) -> Array:
    """Returns a uint32 that depends on every transition and on the order of the rows."""
    flags = dataset.terminated, dataset.truncated, dataset.usable
    rows = jnp.c_[
        dataset.observation, dataset.action, dataset.reward, dataset.next_observation, *flags
    ]
    bits = jax.lax.bitcast_convert_type(rows.astype(jnp.float32), jnp.uint32).ravel()
    # The position is mixed in nonlinearly, or changes at balanced positions would cancel.
    for multiplier in np.array([0x85EBCA6B, 0xC2B2AE35], np.uint32):
        bits = ((bits ^ (bits >> 15)) + jnp.arange(len(bits), dtype=jnp.uint32)) * multiplier
    return jnp.sum(bits ^ (bits >> 15))


def assign_folds(dataset: Dataset, member_count: int) -> Array:
    """[N]: the member that does not train on each row."""
    return dataset.episode % member_count


def sample_episode_weights(seed: Array, dataset: Dataset) -> Array:
    """[episodes], from Exp(1): the Bayesian bootstrap."""
    return jax.random.exponential(jax.random.key(seed), (dataset.num_episodes,))


def compute_row_weights(dataset: Dataset) -> Array:
    """Returns [N] weights. Half of their sum follows the discount, to emphasise early steps."""
    discounts = EARLY_STEP_DISCOUNT**dataset.timestep
    return 1 + discounts / discounts.mean()


def resample_rows(weights: Array, row_count: int) -> Array:
    """`row_count` indices in proportion to `weights`, by systematic resampling."""
    cumulative = jnp.cumsum(weights)
    positions = (jnp.arange(row_count) + 0.5) / row_count * cumulative[-1]
    return jnp.searchsorted(cumulative, positions).clip(max=len(weights) - 1)


class Dynamics(struct.PyTreeNode):
    """A learner of dynamics models, each with its own initialisation and episode weights.

    Member k never trains on the episodes whose index is k modulo `members`. Those select its
    checkpoint and measure its error. `configure` fills in the fields that are None.

    Attributes:
        members: The number of models, at least 2.
        hidden: The widths of the next-state network's hidden layers.
        steps: The length of the learning rate schedule. Train for this many steps.
        batch_size: The number of transitions in each member's update.
        category_count: The maximum number of joint values of the categorical state dimensions.
        has_jumps: Whether to model piecewise-constant dimensions that occasionally jump.
        learning_rate: The peak learning rate.
    """

    NAME: ClassVar[str] = "dynamics"

    members: int = static_field(5)
    hidden: tuple[int, ...] | None = static_field(None)
    steps: int | None = static_field(None)
    batch_size: int | None = static_field(None)
    category_count: int | None = static_field(None)
    has_jumps: bool | None = static_field(None)
    learning_rate: float = 0.01

    @classmethod
    def published(cls, dataset_name: str = "") -> Self:
        """Raises InputError, as this learner has no published hyperparameters."""
        raise InputError("published does not apply to dynamics, which has no published settings.")

    def configure(self, dataset: Dataset) -> Self:
        """Fills in the fields that are None.

        Args:
            dataset: The training dataset. Its shape sets the sizes. Unless it is traced, its values
                determine which output heads are omitted.

        Returns:
            A copy of the learner in which no field is None.

        Raises:
            InputError: If `members` is below 2.
        """
        if self.members < 2:
            raise InputError(f"members must be at least 2 for a variance; got {self.members}.")
        is_small = is_small_problem(dataset)
        hidden, max_steps, batch_size = (
            ((64, 64, 64), 2000, 256) if is_small else ((128, 128, 128, 128), 4000, 512)
        )
        is_unspecified = self.category_count is None or self.has_jumps is None
        structure = detect_structure(dataset) if is_unspecified else (None, None)
        defaults = {
            "hidden": hidden,
            "steps": min(max_steps, 1000 * math.ceil(dataset.num_transitions / 5000)),
            "batch_size": batch_size,
            "category_count": structure[0],
            "has_jumps": structure[1],
        }
        return self.replace(**{name: x for name, x in defaults.items() if vars(self)[name] is None})

    @exact_products
    def init(self, key: Array, dataset: Dataset) -> DynamicsState:
        """Returns the initial state for training on `dataset`, with fitted linear baselines."""
        config: Any = self.configure(dataset)
        layout = StateLayout.from_dataset(dataset, config.category_count, config.has_jumps)
        input_size = layout.encode_inputs(dataset.observation[0], dataset.action[0]).size
        folds, row_weights = assign_folds(dataset, self.members), compute_row_weights(dataset)
        seed_key, params_key = jax.random.split(key)
        seeds = jax.random.randint(seed_key, (self.members,), 0, 2**31 - 1)

        def init_member(index: Array) -> Member:
            episode_weights = sample_episode_weights(seeds[index], dataset)
            weights = episode_weights[dataset.episode] * row_weights * (folds != index)
            key = jax.random.fold_in(params_key, index)
            params = init_params(key, layout, input_size, config.hidden)
            return Member(params, _fit_baseline(layout, dataset, weights))

        members = jax.lax.map(init_member, jnp.arange(self.members))
        return DynamicsState(
            layout=layout,
            members=members,
            held_out_losses=dict.fromkeys(members.params, jnp.full(self.members, jnp.inf, "f")),
            train_states={k: jax.vmap(TrainState.create)(x) for k, x in members.params.items()},
            seeds=seeds,
            step=jnp.zeros((), jnp.int32),
            checksum=compute_checksum(dataset),
        )

    def preprocess(self, state: DynamicsState, dataset: Dataset) -> _TrainingRows:
        """Computes each member's training and validation indices, which `update` takes."""
        oversampling = _compute_oversampling(state.layout, dataset)
        weights = oversampling * compute_row_weights(dataset)
        folds = assign_folds(dataset, self.members)

        def list_indices(index: Array) -> tuple[Array, Array]:
            episode_weights = sample_episode_weights(state.seeds[index], dataset)
            training_weights = weights * episode_weights[dataset.episode] * (folds != index)
            training_indices = resample_rows(training_weights, 2 * dataset.num_transitions)
            return training_indices, resample_rows(weights * (folds == index), VALIDATION_ROW_COUNT)

        indices = jax.lax.map(list_indices, jnp.arange(self.members))
        return _TrainingRows(dataset, dataset.timestep, 1 / oversampling, *indices)

    def update(
        self, key: Array, state: DynamicsState, data: _TrainingRows
    ) -> tuple[DynamicsState, Metrics]:
        """Trains each member on one batch, and returns the new state and the mean losses."""
        config: Any = self.configure(data.dataset)
        warmup = jnp.minimum((1 + state.step) / 100, 1)
        rate = self.learning_rate * warmup * jnp.maximum(1 - state.step / config.steps, 0.002)

        @exact_products
        def compute_losses(params: Any, baseline: Baseline, rows: Array) -> dict[str, Array]:
            compute = jax.vmap(Member(params, baseline).compute_losses, (None, 0, 0))
            losses = compute(state.layout, data.dataset.get_rows(rows), data.timesteps[rows])
            return jax.tree.map(lambda x: data.loss_weights[rows] @ x / len(rows), losses)

        def update_member(train_states: Any, baseline: Baseline, rows: Array) -> tuple[Any, Any]:
            def compute_total(params: Any) -> tuple[Array, dict[str, Array]]:
                losses = compute_losses(params, baseline, rows)
                return sum(pair[0] for pair in losses.values()), losses  # type: ignore[return-value]

            params = {name: train_state.params for name, train_state in train_states.items()}
            gradients, losses = jax.grad(compute_total, has_aux=True)(params)
            updated = {}
            for name, train_state in train_states.items():
                network_rate = rate * LEARNING_RATE_FACTORS[name]
                updated[name] = train_state.apply_gradients(
                    gradients[name], network_rate, max_norm=10.0, muon=name in MUON_NETWORKS
                )
            return updated, losses

        shape = self.members, config.batch_size
        positions = jax.random.randint(key, shape, 0, data.training_indices.shape[1])
        rows = jnp.take_along_axis(data.training_indices, positions, axis=1)
        baselines = state.members.baseline
        train_states, losses = jax.vmap(update_member)(state.train_states, baselines, rows)

        def select_checkpoints() -> tuple[Member, dict[str, Array]]:
            params = {name: train_state.params for name, train_state in train_states.items()}
            losses = jax.vmap(compute_losses)(params, baselines, data.validation_indices)
            best_losses = {}
            for name, previous in state.held_out_losses.items():
                is_better = losses[name][:, 1] < previous
                params[name] = jax.vmap(optax.tree.where)(
                    is_better, params[name], state.members.params[name]
                )
                best_losses[name] = jnp.where(is_better, losses[name][:, 1], previous)
            return state.members.replace(params=params), best_losses

        step = state.step + 1
        members, held_out_losses = jax.lax.cond(
            (step % VALIDATION_INTERVAL == 0) | (step == config.steps),
            select_checkpoints,
            lambda: (state.members, state.held_out_losses),
        )
        state = state.replace(
            members=members, held_out_losses=held_out_losses, train_states=train_states, step=step
        )
        return state, {f"{name}_loss": pair[:, 1].mean() for name, pair in losses.items()}


def _compute_oversampling(layout: StateLayout, dataset: Dataset) -> Array:
    """[N], at least 1: a factor for rows with a jump or an outlying reward, or near termination."""
    steps_left = dataset.lengths[dataset.episode] - dataset.timestep
    will_terminate = ~dataset.is_episode_truncated[dataset.episode]
    is_near_termination = will_terminate & (steps_left <= TERMINATION_WINDOW)
    has_changed = (dataset.next_observation != dataset.observation) & layout.is_piecewise
    is_outlier = jnp.abs(dataset.reward - dataset.reward.mean()) > 5 * dataset.reward.std()
    is_rare = is_near_termination | is_outlier | (has_changed.any(axis=1) & has_next_state(dataset))
    factor = jnp.clip(RARE_ROW_FRACTION / jnp.maximum(is_rare.mean(), 1e-9), 1, 100)
    return jnp.where(is_rare, factor, 1)


def _fit_baseline(layout: StateLayout, dataset: Dataset, weights: Array) -> Baseline:
    """Least absolute deviations for the state, to ignore jumps; least squares for the reward."""
    rows = dataset.get_rows(resample_rows(weights, BASELINE_ROW_COUNT))
    inputs = layout.encode_inputs(rows.observation, rows.action)
    inputs = jnp.c_[inputs, jnp.ones(len(inputs))]

    def solve(targets: Array, weights: Array) -> Array:
        weighted = inputs.T * (weights / jnp.maximum(weights.sum(), 1e-20))
        return solve_linear(weighted @ inputs + 1e-5 * jnp.eye(inputs.shape[1]), weighted @ targets)

    is_known = has_next_state(rows)
    changes = (rows.next_observation - rows.observation) / layout.encoder.states.scale
    changes *= layout.is_continuous & is_known[:, None]

    def refine(state_weights: Array, _: None) -> tuple[Array, None]:
        residuals = changes - inputs @ state_weights
        errors = jnp.linalg.norm(residuals / (jnp.abs(residuals).mean(axis=0) + 1e-9), axis=1)
        return state_weights + solve(residuals, is_known / (errors + 0.1)), None

    zeros = jnp.zeros((inputs.shape[1], changes.shape[1]))
    state_weights, _ = jax.lax.scan(refine, zeros, length=BASELINE_ITERATIONS)
    squared_errors = is_known @ (changes - inputs @ state_weights) ** 2 / is_known.sum().clip(min=1)
    # The lower limit keeps an exactly linear system's residuals above float32 rounding.
    magnitude = jnp.maximum(jnp.abs(layout.low), jnp.abs(layout.high)) / layout.encoder.states.scale
    state_scale = jnp.maximum(jnp.sqrt(squared_errors), 1e-4 * (1 + magnitude))

    mean_reward = rows.reward.mean()
    reward_weights = solve(rows.reward - mean_reward, jnp.ones(len(inputs))).at[-1].add(mean_reward)
    reward_span = jnp.ptp(dataset.reward)
    reward_error = jnp.sqrt(jnp.mean((rows.reward - inputs @ reward_weights) ** 2))
    return Baseline(
        state_weights=state_weights,
        state_scale=jnp.where(layout.is_continuous, state_scale, 1),
        reward_weights=reward_weights,
        reward_scale=jnp.maximum(reward_error, 1e-2 * reward_span + 1e-6 * jnp.abs(mean_reward)),
        reward_span=reward_span,
        termination_rate=weights @ dataset.terminated / weights.sum(),
    )
