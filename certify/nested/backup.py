"""The nested backup for a network: Q(s, a) = reward_term + continuation·W[Q(s′, π(s′ + Δ))].

The heads are [budget levels, 2, radii]: the value without the support penalty, and the cost of
giving unsupported actions the floor. All are in units of the objective's scale.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.fitted_q import Evaluate, Regression
from certify.robustness.action_samples import ActionSamples
from certify.robustness.distortion import compute_mass_below, sum_first_axis
from certify.robustness.objectives import Context, Objective
from certify.robustness.threat_model import minimise_over_budget

UNPENALISED, SUPPORT_PENALISED = range(2)
COST_WEIGHT = 0.03  # in the loss; the cost's rare, large targets would dominate the values' errors
EXACT_ROW_PERIOD = 8  # with more candidate actions than this, 1 row in 8 gets an exact backup


class NextStateValues(struct.PyTreeNode):
    """Values under the worst attack. States are on the last axis, where the work vectorises."""

    values: Array  # [levels, UNPENALISED or SUPPORT_PENALISED, radii, states]
    features: Array  # [states, radii, features]; hidden layer, weighted like the penalised value


class NestedRegression(Regression):
    objective: Objective
    samples: ActionSamples
    policy_actions: Array  # without smoothing noise, at each queried state
    timesteps: Array  # [N]
    cumulative_weights: Array  # [radii, level spent, draws + 1]; see `get_rank_weights`

    RANDOM_WORD_COUNT = 2

    @property
    def head_shape(self) -> tuple[int, ...]:
        return self.cumulative_weights.shape[1], 2, len(self.cumulative_weights)

    @property
    def floor(self) -> Array:
        return self.objective.floor / self.objective.scale

    def get_head_weights(self) -> Array:
        return jnp.broadcast_to(jnp.array([[1], [COST_WEIGHT]]), self.head_shape).ravel()

    def encode_inputs(self, state: Array, action: Array, context: Context) -> Array:
        return jnp.append(self.encoder(state, action), self.objective.encode(context))

    def get_example_input(self) -> Array:
        context = self.objective.sample_context(jnp.zeros(2), self.timesteps[0])
        return jnp.append(self.logged_inputs[0], self.objective.encode(context))

    def predict_values(self, evaluate: Evaluate, inputs: Array) -> tuple[Array, Array]:
        """Maps [..., states, inputs] to features and [..., levels, 2, radii, states] values."""
        hidden, heads = evaluate(inputs.reshape(-1, inputs.shape[-1]))
        *leading, state_count, _ = inputs.shape
        heads = heads.reshape(*leading, state_count, -1).swapaxes(-1, -2)
        values, costs = jnp.split(heads.reshape(*leading, *self.head_shape, state_count), 2, -3)
        features = jnp.c_[hidden, jnp.ones(len(hidden))].reshape(*leading, state_count, -1)
        return features, jnp.concatenate([values, values - costs], axis=-3)

    def compute_next_values(
        self, evaluate: Evaluate, queries: Array, contexts: Context
    ) -> NextStateValues:
        samples, states = self.samples, self.states.queried[queries]
        encode = jax.vmap(jax.vmap(self.encode_inputs), (None, 0, None))
        inputs = encode(states, samples.actions[:, queries], contexts)
        features, values = self.predict_values(evaluate, inputs)
        counts = jnp.int32(samples.counts[:, queries][:, None, None, None])
        supported = samples.supported[:, queries][:, None, None, None]
        keeps_value = supported | (jnp.arange(2) == UNPENALISED)[:, None, None]
        excess = jnp.where(keeps_value, values - self.floor, 0)
        radius_count, level_count, table_size = self.cumulative_weights.shape
        # Actions that are unknown to the dataset rank lowest.
        below = table_size - 1 - sum_first_axis(counts) + compute_mass_below(excess, counts)

        # [candidates, level left, level spent, UNPENALISED or SUPPORT_PENALISED, radii, states]
        spent = jnp.arange(level_count)
        rows = spent[:, None, None, None] + level_count * jnp.arange(radius_count)[:, None]
        table, offsets = self.cumulative_weights.ravel(), table_size * rows
        before, after = (
            table.at[offsets + rank[:, :, None]].get(mode="promise_in_bounds")
            for rank in (below, below + counts)
        )
        attacked = sum_first_axis((after - before) * excess[:, :, None])
        left = spent[::-1]  # starting from the whole budget
        worst_spend = attacked[left, spent, SUPPORT_PENALISED].argmin(axis=0)
        is_worst = jax.nn.one_hot(worst_spend, level_count, axis=0)
        weights = ((after - before)[:, left, spent, SUPPORT_PENALISED] * is_worst).sum(axis=1)
        features = jnp.einsum("crs,csd->srd", weights * supported[:, 0, 0], features)
        return NextStateValues(self.floor + minimise_over_budget(attacked), features)

    def approximate_next_values(self, evaluate: Evaluate, rows: Array, contexts: Context) -> Array:
        """Approximates `compute_next_values` from one action: a control variate without sorting."""
        states, actions = self.states.queried[rows], self.policy_actions[rows]
        inputs = jax.vmap(self.encode_inputs)(states, actions, contexts)
        _, values = self.predict_values(evaluate, inputs)
        ranks = self.samples.unsupported_count[rows] * (jnp.arange(2) == SUPPORT_PENALISED)[:, None]
        return values - self.cumulative_weights[:, 0, ranks].swapaxes(0, 1) * (values - self.floor)

    def sample_row(self, row: Array, uniforms: Array) -> tuple[Array, Array, Array, Context]:
        """Samples a row's context. Returns the network's inputs and the backup's terms."""
        dataset = self.problem.dataset
        context = self.objective.sample_context(uniforms, self.timesteps[row])
        reward_term, continuation, next_context = self.objective.get_backup_terms(
            dataset.reward[row], dataset.terminated[row], context
        )
        inputs = jnp.append(self.logged_inputs[row], self.objective.encode(context))
        return inputs, reward_term / self.objective.scale, continuation, next_context

    def build_batch(self, evaluate: Evaluate, rows: Array, bits: Array) -> tuple[Array, Array]:
        uniforms = (bits.T >> 8) / 2**24
        inputs, reward_term, continuation, contexts = jax.vmap(self.sample_row)(rows, uniforms)
        if len(self.samples.counts) <= EXACT_ROW_PERIOD:
            next_values = self.compute_next_values(evaluate, rows, contexts).values
        else:  # the targets are unbiased, which suffices for regression
            next_values = self.approximate_next_values(evaluate, rows, contexts)
            count = -(-len(rows) // EXACT_ROW_PERIOD)
            subset = jax.tree.map(lambda x: x[:count], (rows, contexts))
            residual = self.compute_next_values(evaluate, *subset).values - next_values[..., :count]
            next_values = next_values.at[..., :count].add(len(rows) / count * residual)
        unpenalised = continuation * next_values[:, UNPENALISED]
        penalised = continuation * next_values[:, SUPPORT_PENALISED]
        targets = jnp.stack([reward_term + unpenalised, unpenalised - penalised], axis=1)
        return inputs, targets.reshape(-1, len(rows)).T
