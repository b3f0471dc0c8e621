"""Distributes independent work, such as networks, draws or seeds, over devices and cores."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, PartitionSpec

from offline_agents.compilation import is_traced

AXIS = "independent"


def all_devices() -> contextlib.AbstractContextManager[Any]:
    """Makes the estimators use every device of every host.

    Returns:
        A context manager that sets the device mesh. All hosts must make the same calls inside it.
    """
    if jax.device_count() == 1:
        return contextlib.nullcontext()
    return jax.set_mesh(Mesh(jax.devices(), (AXIS,), axis_types=(AxisType.Auto,)))


def _has_mesh() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().auto_axes


def _make_shard_indices(count: int) -> Array:
    """Returns [devices, shard size] indices below `count`, padded by repeating the first."""
    device_count = jax.sharding.get_abstract_mesh().shape[AXIS]
    return (jnp.arange(-(-count // device_count) * device_count) % count).reshape(device_count, -1)


def _merge_shards(results: Any, count: int) -> Any:
    def concatenate(values: Array) -> Array:
        return values.reshape(len(values) * values.shape[1], *values.shape[2:])[:count]

    return jax.lax.with_sharding_constraint(jax.tree.map(concatenate, results), PartitionSpec())


def spread(batched: Callable[[Any], Any], items: Any) -> Any:
    """Computes `batched(items)` with the first axis sharded over the devices of `all_devices`.

    Args:
        batched: A function that treats each entry of the first axis independently, such as the
            result of `jax.vmap`.
        items: A pytree of arrays of shape [count, ...].

    Returns:
        The [count, ...] results, replicated on every device.
    """
    if not _has_mesh():
        return batched(items)
    count = len(jax.tree.leaves(items)[0])
    sharded = PartitionSpec(AXIS)
    shards = jax.tree.map(lambda values: values[_make_shard_indices(count)], items)
    results = jax.vmap(batched)(jax.lax.with_sharding_constraint(shards, sharded))
    return _merge_shards(jax.lax.with_sharding_constraint(results, sharded), count)


def map_sharded(function: Callable[[Any], Any], items: Any) -> Any:
    """Computes `lax.map(function, items)`, sharded over the devices."""
    return spread(lambda shard: jax.lax.map(function, shard), items)


def map_in_parallel(function: Callable[..., Any], keys: Array, *args: Any) -> Any:
    """Maps the jitted `function(key, *args)` over `keys`, sharded over the devices.

    A loop of small steps uses only one core. So on a CPU, outside the caller's jit or vmap, each
    key runs in its own thread.
    """
    if is_traced(keys, args) or _has_mesh() or jax.default_backend() != "cpu":
        return _vmap_sharded(function, keys, args)
    with ThreadPoolExecutor(len(keys)) as executor:
        return _stack_results(list(executor.map(lambda key: function(key, *args), keys)))


@functools.partial(jax.jit, static_argnames="function")
def _vmap_sharded(function: Callable[..., Any], keys: Array, args: Any) -> Any:
    def map_keys(keys: Array, args: Any) -> Any:
        return jax.vmap(lambda key: function(key, *args))(keys)

    if not _has_mesh():
        return map_keys(keys, args)
    # With automatic partitioning, as in `spread`, a training loop runs at half the speed.
    on_each_device = jax.shard_map(
        lambda keys, args: jax.tree.map(lambda x: x[None], map_keys(keys[0], args)),
        in_specs=(PartitionSpec(AXIS), PartitionSpec()),
        out_specs=PartitionSpec(AXIS),
        check_vma=False,
    )
    return _merge_shards(on_each_device(keys[_make_shard_indices(len(keys))], args), len(keys))


@jax.jit
def _stack_results(results: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)
