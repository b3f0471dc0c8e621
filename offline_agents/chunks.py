"""Maps and sums over the rows of a dataset in chunks, to limit memory use."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

ROWS_PER_CHUNK = 2048
ROWS_PER_BLOCK = 512


def index_leaves(tree: Any, index: Any) -> Any:
    """Returns `tree` with each leaf replaced by `leaf[index]`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def sum_over(function: Any, items: Any) -> Any:
    """Returns Σ function(item) over the leading axis of `items`, one term at a time."""
    function = jax.jit(function)  # so that it is traced once
    shapes = jax.eval_shape(function, index_leaves(items, 0))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.scan(
        lambda total, x: (jax.tree.map(jnp.add, total, function(x)), None), zeros, items
    )[0]


def sum_rows(function: Callable[..., Any], row_count: int, chunk_size: int = 256) -> Any:
    """Returns Σ function(indices, is_valid) over chunks of rows. Padding is not valid."""
    indices = jnp.arange(-(-row_count // chunk_size) * chunk_size).reshape(-1, chunk_size)
    return sum_over(lambda i: function(jnp.minimum(i, row_count - 1), i < row_count), indices)


def map_rows(function: Callable[..., Any], *columns: Array) -> Any:
    """Computes `vmap(function)(*columns)` in chunks of rows that fit in the CPU cache."""
    row_count = len(columns[0])
    chunk_count = -(-row_count // ROWS_PER_CHUNK)
    # Padding with the last row avoids lax.map's second compilation for the remainder.
    indices = jnp.minimum(jnp.arange(chunk_count * -(-row_count // chunk_count)), row_count - 1)
    indices = indices.reshape(chunk_count, -1)
    results = jax.lax.map(lambda i: jax.vmap(function)(*(c[i] for c in columns)), indices)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:row_count], results)


class FoldBlocks(struct.PyTreeNode):
    """Row indices in blocks of one fold each, so that a block needs only one fold's model."""

    rows: Array  # [blocks, ROWS_PER_BLOCK]; padded with −1
    fold: Array  # [blocks]
    positions: Array  # [rows]; each row's index in `rows.ravel()`

    @classmethod
    def from_folds(cls, folds: Array, fold_count: int) -> "FoldBlocks":
        """Groups the rows by `folds`, an [N] array of integers below `fold_count`."""
        is_member = jax.nn.one_hot(folds, fold_count, dtype=jnp.int32)
        block_counts = -(-is_member.sum(axis=0) // ROWS_PER_BLOCK)
        offsets = ROWS_PER_BLOCK * (jnp.cumsum(block_counts) - block_counts)
        positions = jnp.sum(is_member * (offsets + jnp.cumsum(is_member, axis=0) - 1), axis=1)
        rows = jnp.full((len(folds) // ROWS_PER_BLOCK + fold_count) * ROWS_PER_BLOCK, -1)
        rows = rows.at[positions].set(jnp.arange(len(folds))).reshape(-1, ROWS_PER_BLOCK)
        return cls(rows, folds[rows[:, 0]], positions)

    def map_blocks(self, function: Callable[[Array, Array], Any]) -> Any:
        """Calls `function(row_indices, fold)` on each block. Results are in row order."""
        results = jax.lax.map(lambda block: function(*block), (self.rows, self.fold))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[self.positions], results)
