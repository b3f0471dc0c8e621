"""The certified objectives, as backups Q = reward_term + continuation·V′ on augmented states.

Q is always an average, between the objective's floor and ceiling, at any number of steps left.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.problem import Problem
from offline_agents import Dataset

CAP_QUANTILES = (0.05, 0.2, 0.4, 0.6, 0.75, 0.87, 0.95, 1.0)  # of the dataset's returns


class Context(struct.PyTreeNode):
    """The variables that augment the state. A start context is their value at timestep 0."""

    steps_left: Array
    cap: Array  # the y in min(return, y); only `CappedReturn` uses it, with one start context per y


BackupTerms = tuple[Array, Array, Context]


def sum_discounts(discount: Array, steps: Array | float) -> Array:
    """Returns Σ γᵗ over t < `steps`."""
    log_discount = jnp.log(jnp.maximum(discount, 1e-30))
    return jnp.where(discount < 1, jnp.expm1(steps * log_discount) / jnp.expm1(log_discount), steps)


class Objective(struct.PyTreeNode):
    """The base class of the objectives. Its methods implement the mean return."""

    discount: Array
    floor: Array
    ceiling: Array
    scale: Array  # the typical magnitude of Q
    horizon: int | None = struct.field(pytree_node=False)

    @classmethod
    def from_problem(cls, problem: Problem, horizon: int | None) -> Self:
        return cls(problem.discount, problem.floor, problem.ceiling, problem.reward_scale, horizon)

    @property
    def step_count(self) -> float:
        return float(self.horizon or "inf")

    @property
    def reported_unit(self) -> Array:
        """The factor from Q to (1 − γ)·E Σ γᵗ rₜ, or to the undiscounted return if γ = 1."""
        if self.horizon is None:
            return jnp.ones_like(self.discount)
        weight = sum_discounts(self.discount, self.step_count)
        return jnp.where(self.discount < 1, 1 - self.discount, 1) * weight

    @property
    def effective_discount(self) -> Array:
        """The discount of an infinite-horizon problem with about the same effective horizon."""
        return jnp.minimum(self.discount, 1 - 1 / self.step_count)

    def compute_remaining_weight(self, steps: Array) -> Array:
        """Returns the fraction of the value that comes after the first `steps` steps."""
        before = sum_discounts(self.discount, jnp.minimum(steps, self.step_count))
        return 1 - before / sum_discounts(self.discount, self.step_count)

    def get_start_contexts(self, dataset: Dataset) -> Context:
        """Returns the contexts in which the start states are evaluated."""
        return Context(jnp.array([self.step_count]), self.ceiling[None])

    def sample_context(self, uniforms: Array, timestep: Array) -> Context:
        """Samples `steps_left`: `horizon - timestep` with probability 0.5, else uniformly.

        Any value from 1 to `horizon` is valid for any transition, because the dynamics are Markov.
        """
        if self.horizon is None:
            return Context(jnp.array(jnp.inf), self.ceiling)
        is_logged = (uniforms[0] < 0.5) & (timestep < self.horizon)
        random_steps = 1 + jnp.floor(2 * uniforms[0] % 1 * self.horizon)
        return Context(jnp.where(is_logged, self.step_count - timestep, random_steps), self.ceiling)

    def encode(self, context: Context) -> Array:
        if self.horizon is None:
            return jnp.zeros(0)
        steps_left, horizon = context.steps_left, self.step_count
        return 3 * jnp.array([steps_left / horizon, jnp.log1p(steps_left) / jnp.log1p(horizon)]) - 2

    def compute_step_weight(self, context: Context) -> Array:
        """Returns the fraction of Q that the current step accounts for."""
        return 1 / sum_discounts(self.discount, context.steps_left)

    def get_backup_terms(self, reward: Array, terminated: Array, context: Context) -> BackupTerms:
        """Returns the reward's term, the weight of the next state's value, and its context."""
        weight = self.compute_step_weight(context)
        continues = ~terminated & (context.steps_left > 1)
        next_context = context.replace(steps_left=jnp.maximum(context.steps_left - 1, 1))
        return weight * reward, (1 - weight) * continues, next_context


class MeanReturn(Objective):
    """E Σ γᵗ rₜ / Σ γᵗ, up to the horizon if there is one."""


class Survival(Objective):
    """The probability of taking `horizon` steps without a termination."""

    @classmethod
    def from_problem(cls, problem: Problem, horizon: int | None) -> Self:
        one = jnp.ones(())
        return cls(discount=one, floor=0 * one, ceiling=one, scale=one, horizon=horizon)

    @property
    def reported_unit(self) -> Array:
        return jnp.ones(())

    def compute_remaining_weight(self, steps: Array) -> Array:
        return 1.0 * (steps < self.step_count)

    def compute_step_weight(self, context: Context) -> Array:
        return jnp.ones(()) / self.step_count

    def get_backup_terms(self, reward: Array, terminated: Array, context: Context) -> BackupTerms:
        _, _, next_context = super().get_backup_terms(reward, terminated, context)
        is_last = context.steps_left <= 1
        return 1.0 * (~terminated & is_last), 1.0 * (~terminated & ~is_last), next_context


class CappedReturn(Objective):
    """E min(G, cap), which satisfies min(r + γG′, y) = r + γ·min(G′, (y − r)/γ).

    P(G ≥ y) is a step function of y, which a network would smooth in both directions. The capped
    return is concave in G, so smoothing G can only lower it.
    """

    def get_start_contexts(self, dataset: Dataset) -> Context:
        horizon = self.step_count
        rewards = self.discount**dataset.timestep * dataset.reward * (dataset.timestep < horizon)
        returns = jax.ops.segment_sum(rewards, dataset.episode, dataset.num_episodes)
        lengths = jnp.minimum(dataset.lengths, horizon)
        steps = jnp.where(dataset.is_episode_truncated, lengths, horizon)
        caps = jnp.quantile(returns / sum_discounts(self.discount, steps), jnp.array(CAP_QUANTILES))
        return Context(jnp.full_like(caps, horizon), caps.clip(self.floor, self.ceiling))

    def sample_context(self, uniforms: Array, timestep: Array) -> Context:
        # Uniform in the network's encoding, so that a distant floor takes few of the samples.
        low, high = self._encode_cap(self.floor), self._encode_cap(self.ceiling)
        cap = self.scale * jnp.sinh(low + (1.1 * uniforms[1] - 0.05).clip(0, 1) * (high - low))
        return super().sample_context(uniforms, timestep).replace(cap=cap)

    def _encode_cap(self, cap: Array) -> Array:
        return jnp.arcsinh(cap / self.scale)

    def encode(self, context: Context) -> Array:
        low, high = self._encode_cap(self.floor), self._encode_cap(self.ceiling)
        centred = 6 * (self._encode_cap(context.cap) - (low + high) / 2) / (high - low + 1e-6)
        return jnp.append(super().encode(context), centred)

    def get_backup_terms(self, reward: Array, terminated: Array, context: Context) -> BackupTerms:
        term, continuation, next_context = super().get_backup_terms(reward, terminated, context)
        # A cap below the floor always binds, so that part is applied at this step.
        term = jnp.minimum(term, context.cap - continuation * self.floor)
        cap = (context.cap - term) / jnp.maximum(continuation, 1e-6)
        return term, continuation, next_context.replace(cap=cap.clip(self.floor, self.ceiling))
