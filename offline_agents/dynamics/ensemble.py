"""A trained ensemble, with statistics from its held-out episodes.

They give its noise distribution, and the thresholds beyond which a state-action pair is outside the
dataset's support.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.scipy.special import ndtr

from offline_agents.chunks import FoldBlocks, index_leaves, map_rows, sum_rows
from offline_agents.compilation import jit_for_compile_time
from offline_agents.datasets.dataset import Dataset
from offline_agents.dynamics import learner
from offline_agents.dynamics.layout import StateLayout, has_next_state
from offline_agents.dynamics.member import (
    RESIDUAL_BINS,
    Member,
    NextStateDistribution,
    compute_mean,
    compute_mixture_fit,
)
from offline_agents.dynamics.strata import Strata
from offline_agents.linear_algebra import whitener
from offline_agents.precision import exact_products

RESIDUAL_POOL_SIZE = 4096
MAX_Z_SCORE = 6.0
QUANTILE_ROW_COUNT = 32_768
SUPPORT_QUANTILE = 0.999
LEVERAGE_RIDGE = 0.01
ACTION_RANGE_SLACK = 0.01  # of the logged range


class CalibratedMember(Member):
    """A member with statistics from the episodes that it was not trained on."""

    z_scores: Array  # [RESIDUAL_POOL_SIZE, D]; centred, standardised residuals
    max_scales: Array  # [C, D]; the largest predicted noise on logged pairs
    whitening: Array  # T, with TTᵀ the inverse Gram matrix of its training rows' features

    def compute_whitened_features(self, inputs: Array) -> Array:
        """Returns ψ, whose squared norm is the leverage: about 1/(number of similar rows)."""
        return _compute_support_features(self, inputs) @ self.whitening

    def sample_next_state(
        self,
        uniforms: Array,
        layout: StateLayout,
        distribution: NextStateDistribution,
        state: Array,
        noise_scale: Any = 1.0,
    ) -> Array:
        """Samples a next state from `count_uniforms(layout)` uniform samples.

        Resampled residuals keep the true correlations and tails, which a Gaussian would lose.
        """
        component = sample_index(uniforms[0], jnp.exp(distribution.log_weights))
        z_scores = self.z_scores[(uniforms[1] * RESIDUAL_POOL_SIZE).astype(int)]
        scales = jnp.minimum(distribution.scales, self.max_scales)[component]
        mean = compute_mean(layout, distribution, state)
        sample = distribution.means[component] + scales * z_scores
        sample = jnp.where(layout.is_continuous, mean + noise_scale * (sample - mean), sample)
        has_jumped: Any = False
        if layout.has_jumps:
            has_jumped = uniforms[3:] < jax.nn.sigmoid(distribution.jump_logits[component])
        sample = jnp.where(layout.is_piecewise & ~jnp.asarray(has_jumped), state, sample)
        if len(layout.categories):
            probabilities = jnp.exp(distribution.category_log_probabilities[component])
            category = layout.categories[sample_index(uniforms[2], probabilities)]
            sample = jnp.where(layout.is_categorical, category, sample)
        # Clipping at the logged range would hide departures from it, so this only stops overflow.
        slack = 3 * (layout.high - layout.low) * ~layout.is_categorical
        return sample.clip(layout.low - slack, layout.high + slack)

    def sample_reward_noise(
        self,
        uniform: Array,
        layout: StateLayout,
        inputs: Array,
        next_state: Array,
        terminated: Array,
    ) -> Array:
        logits = self.predict_reward_noise(layout, inputs, next_state, terminated)
        index = sample_index(uniform, jax.nn.softmax(logits))
        return self.baseline.reward_span * jnp.asarray(RESIDUAL_BINS)[index]


class DynamicsEnsemble(struct.PyTreeNode):
    """The members of a trained ensemble and its support statistics. See `build_ensemble`."""

    layout: StateLayout
    members: CalibratedMember  # stacked
    start_weights: Array  # [members, episodes]; the episode weights of each member's training
    action_range: tuple[Array, Array]
    strata: Strata
    checksum: Array  # of the dataset that it was fitted on
    disagreement_quantile: Array  # SUPPORT_QUANTILE, on logged pairs
    leverage_quantile: Array  # SUPPORT_QUANTILE, on held-out pairs
    mean_disagreement: Array  # on logged pairs
    mean_error: Array  # of a held-out prediction, in the unit of the disagreement

    @property
    def member_count(self) -> int:
        return len(self.start_weights)

    def get_member(self, index: Array | int) -> CalibratedMember:
        return index_leaves(self.members, index)

    def compute_disagreement(self, state: Array, action: Array, timestep: Array) -> Array:
        return _compute_disagreement(self.layout, self.members, state, action, timestep)

    def compute_features(self, state: Array, action: Array) -> Array:
        """[members, F]: each member's support features φ, before whitening."""
        inputs = self.layout.encode_inputs(state, action)
        return jax.vmap(_compute_support_features, (0, None))(self.members, inputs)

    def is_action_logged(self, state: Array, action: Array) -> Array:
        """Whether `action` is in the logged range, and was logged in the category of `state`."""
        low, high = self.action_range
        is_in_range = jnp.all((low <= action) & (action <= high))
        return is_in_range & self.strata.contains(state, action)


def count_uniforms(layout: StateLayout) -> int:
    """Counts the samples for the component, the residual, the category and the jumps."""
    return 3 + len(layout.low) * layout.has_jumps


def sample_index(uniform: Array, probabilities: Array) -> Array:
    """Samples by inverse transform. Rounding never selects an index of probability 0."""
    cumulative = jnp.tril(jnp.ones((len(probabilities),) * 2)) * probabilities
    cumulative = cumulative.sum(axis=1)
    return jnp.sum(cumulative[:-1] <= uniform * (1 - 1e-6) * cumulative[-1])


def _compute_support_features(member: Member, inputs: Array) -> Array:
    return jnp.concatenate([member.compute_features(inputs), inputs, jnp.ones(1)])


def _compute_disagreement(
    layout: StateLayout, members: Member, state: Array, action: Array, timestep: Array
) -> Array:
    """The norm of the standard deviation between the members' mean next states."""
    inputs = layout.encode_inputs(state, action)

    def predict_change(member: Member) -> Array:
        distribution = member.predict_next_state(layout, state, inputs, timestep)
        return compute_mean(layout, distribution, state) - state

    return _compute_norm(layout, members, jax.vmap(predict_change)(members).std(axis=0))


def _compute_norm(layout: StateLayout, members: Member, difference: Array) -> Array:
    """Returns the norm of `difference`, in multiples of the linear baseline's error."""
    unit = layout.encoder.states.scale * members.baseline.state_scale.mean(axis=0)
    return jnp.linalg.norm(difference / unit * ~layout.is_piecewise)


@jit_for_compile_time
@exact_products
def build_ensemble(key: Array, state: learner.DynamicsState, dataset: Dataset) -> DynamicsEnsemble:
    """Calibrates the members of a trained `Dynamics` learner on their held-out episodes.

    Args:
        key: A PRNG key.
        state: The learner's final state.
        dataset: The dataset that it was trained on.

    Returns:
        The ensemble, for `certify.ModelBased` and `backtest_ensemble`.
    """
    layout, member_count = state.layout, len(state.seeds)
    folds = learner.assign_folds(dataset, member_count)
    row_weights = learner.compute_row_weights(dataset)
    inputs = layout.encode_inputs(dataset.observation, dataset.action)
    timesteps = dataset.timestep

    gaussians = jax.random.normal(key, (RESIDUAL_POOL_SIZE, dataset.observation_size + 1))

    def calibrate_member(item: tuple[Member, Array]) -> tuple[CalibratedMember, Array]:
        member, index = item

        def compute_gram(rows: Array, is_counted: Array) -> Array:
            features = jax.vmap(_compute_support_features, (None, 0))(member, inputs[rows])
            is_counted &= dataset.usable[rows] & (folds[rows] != index)
            return (features.T * is_counted) @ features

        def standardise_residual(gaussian: Array, row: Array) -> tuple[Array, Array, Array]:
            origin, target = dataset.observation[row], dataset.next_observation[row]
            distribution = member.predict_next_state(layout, origin, inputs[row], timesteps[row])
            fit = compute_mixture_fit(layout, distribution, origin, target)
            component = sample_index(ndtr(gaussian[0]), jax.nn.softmax(fit.log_joint))
            z_scores = jnp.where(layout.is_continuous, fit.z_scores[component], gaussian[1:])
            error = target - compute_mean(layout, distribution, origin)
            return z_scores, distribution.scales, _compute_norm(layout, state.members, error)

        weights = row_weights * has_next_state(dataset) * (folds == index)
        rows = learner.resample_rows(weights, RESIDUAL_POOL_SIZE)
        z_scores, scales, errors = jax.vmap(standardise_residual)(gaussians, rows)
        z_scores = z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        gram = sum_rows(compute_gram, dataset.num_transitions, chunk_size=1024)
        calibrated = CalibratedMember(
            member.params,
            member.baseline,
            z_scores=z_scores - z_scores.mean(axis=0),
            max_scales=scales.max(axis=0),
            whitening=whitener(gram, LEVERAGE_RIDGE + 1e-7 * jnp.trace(gram)),
        )
        return calibrated, errors.mean()

    members, errors = jax.lax.map(calibrate_member, (state.members, jnp.arange(member_count)))
    row_count = min(QUANTILE_ROW_COUNT, 2 * dataset.num_transitions)
    rows = learner.resample_rows(row_weights * dataset.usable, row_count)

    def compute_leverages(block: Array, fold: Array) -> Array:
        member = index_leaves(members, fold)
        return jnp.sum(jax.vmap(member.compute_whitened_features)(inputs[rows[block]]) ** 2, axis=1)

    leverages = FoldBlocks.from_folds(folds[rows], member_count).map_blocks(compute_leverages)
    disagreements = map_rows(
        lambda *pair: _compute_disagreement(layout, members, *pair),
        *(column[rows] for column in (dataset.observation, dataset.action, timesteps)),
    )
    low, high = dataset.action_range
    slack = 0 if dataset.num_actions else ACTION_RANGE_SLACK * (high - low)
    quantiles = jnp.quantile(jnp.stack([disagreements, leverages]), SUPPORT_QUANTILE, axis=1)
    return DynamicsEnsemble(
        layout=layout,
        members=members,
        start_weights=jax.vmap(learner.sample_episode_weights, (0, None))(state.seeds, dataset),
        action_range=(low - slack, high + slack),
        strata=Strata.from_dataset(layout, dataset),
        checksum=state.checksum,
        disagreement_quantile=quantiles[0],
        leverage_quantile=quantiles[1],
        mean_disagreement=disagreements.mean(),
        mean_error=errors.mean(),
    )
