"""Samples of the smoothed policy's actions at each state, drawn once before the fit."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from certify.approximation.support import Support, SupportMask
from certify.problem import Problem
from certify.sharding import map_sharded
from offline_agents import Policy
from offline_agents.precision import exact_products

STATES_PER_GROUP, DRAWS_PER_GROUP = 32, 128
MIN_GROUP_COUNT = 1500  # so that the error of shared draws averages out


class ActionSamples(struct.PyTreeNode):
    """Sampled continuous actions, or every discrete action with its sample count."""

    actions: Array  # [candidates, states, ...]
    counts: Array  # [candidates, states]; draws of an action unknown to the dataset are omitted
    supported: Array  # [candidates, states]
    unsupported_count: Array  # [states]; the number of unsupported draws


def count_sampled_actions(
    key: Array,
    policy: Policy,
    states: Array,
    action_count: int,
    draw_count: int,
    states_per_group: int = STATES_PER_GROUP,
) -> Array:
    """Returns [states, actions] counts of `draw_count` independent actions at each state.

    Normal samples cost more than a small policy, so a group of distant states shares them.
    """
    group_size = min(max(len(states) // MIN_GROUP_COUNT, 1), states_per_group)
    group_count = -(-len(states) // group_size)
    batch_size = min(draw_count, DRAWS_PER_GROUP * (STATES_PER_GROUP // group_size))
    act = jax.vmap(jax.vmap(lambda k, s: policy.act(k, (), s)[0], (0, None)), (None, 0))

    def count_group(group: Array) -> Array:
        group_states = states[(group + group_count * jnp.arange(group_size)) % len(states)]

        def add_batch(counts: Array, offset: Array) -> tuple[Array, None]:
            batch_key = jax.random.fold_in(jax.random.fold_in(key, group), offset)
            keys = jax.random.split(batch_key, batch_size)
            is_valid = offset + jnp.arange(batch_size) < draw_count
            is_drawn = act(keys, group_states)[:, None] == jnp.arange(action_count)[:, None]
            return counts + jnp.sum(is_drawn & is_valid, axis=-1), None

        zeros = jnp.zeros((group_size, action_count), jnp.int32)
        return jax.lax.scan(add_batch, zeros, jnp.arange(0, draw_count, batch_size))[0]

    counts = map_sharded(count_group, jnp.arange(group_count))
    return counts.swapaxes(0, 1).reshape(-1, action_count)[: len(states)]


@functools.partial(jax.jit, static_argnames="draw_count")
@exact_products
def sample_policy_actions(
    key: Array, problem: Problem, support: Support, draw_count: int
) -> tuple[ActionSamples, SupportMask]:
    """Samples at every queried state. Also returns the supported and unfamiliar fractions."""
    states, action_count = problem.queried_states, problem.dataset.num_actions

    def attach_mask(actions: Array) -> tuple[Array, SupportMask]:
        return actions, support.compute_support_mask(actions)

    if action_count is None:
        keys = jax.random.split(key, draw_count)
        actions, mask = map_sharded(lambda key: attach_mask(problem.sample_actions(key)), keys)
        counts = jnp.ones((draw_count, len(states)), jnp.int8)
    else:
        indices = jnp.arange(action_count)
        actions, mask = jax.lax.map(lambda a: attach_mask(jnp.full(len(states), a)), indices)
        counts = count_sampled_actions(key, problem.policy, states, action_count, draw_count).T
    weights = problem.compute_query_weights()
    totals = jax.tree.map(lambda flags: jnp.sum(flags * counts, 0, jnp.int32), mask)
    fractions = jax.tree.map(lambda total: weights @ total / draw_count, totals)
    return ActionSamples(actions, counts, mask.supported, draw_count - totals.supported), fractions
