"""The device programs behind an embedding table.

Invariants:
- Row i of a table is row i of a global array, padded at the end to equal blocks. No id reaches the padding.
- A row holds its `SLOTS` side by side. An update then touches one place in memory and not four, which
  keeps cache and TLB misses, the only cost that grows with the vocabulary, small.
- Every device sees all ids of the batch and works on those that it owns.
- After allocation no program reads or writes a whole table: tables are donated and changed in place.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from dataset_client.jax.layout import RowLayout
from dataset_client.tpu.embedding_config import TableConfig
from dataset_client.tpu.ids import PADDING
from dataset_client.tpu.yogi import ProximalYogi

# Parameters, v, m and gradient accumulators: a table is float32 [padded rows, SLOTS * dimension].
SLOTS = 4


def _on_each_device(layout: RowLayout, function: Callable[..., Any], *args: Any) -> jax.Array:
    """Runs `function` on each device's block of `args` (scalars whole), and joins the blocks it returns."""
    rows = layout.rows.spec
    specs = jax.tree.map(lambda arg: rows if arg.ndim else layout.replicated.spec, args)
    mapped = jax.shard_map(function, mesh=layout.mesh, in_specs=specs, out_specs=rows, check_vma=False)
    joined: jax.Array = mapped(*args)
    return joined


def _owned(layout: RowLayout, block: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns all devices' ids as rows of this device's block; those of other blocks become padding."""
    rows = lax.all_gather(ids, layout.axes, tiled=True) - lax.axis_index(layout.axes) * len(block)
    return jnp.where((rows >= 0) & (rows < len(block)), rows, PADDING)


def _read(block: jax.Array, rows: jax.Array, columns: int | None = None) -> jax.Array:
    return block.at[rows, :columns].get(mode="fill", fill_value=0)


def _sum_and_split(layout: RowLayout, parts: Any) -> Any:
    """Adds up all devices' `parts`, and leaves each device its block of the rows."""
    return lax.psum_scatter(parts, layout.axes, tiled=True)  # type: ignore[no-untyped-call]


def _examples(layout: RowLayout, packed: jax.Array, per_device: int) -> tuple[jax.Array, jax.Array]:
    """Returns, for all devices' ids, the example in the global batch and that example's number of ids."""
    first = lax.axis_index(layout.axes) * per_device
    examples = jnp.where(packed[:, 1] == PADDING, PADDING, packed[:, 1] + first)
    examples, lengths = lax.all_gather((examples, packed[:, 2:]), layout.axes, tiled=True)
    return examples, lengths.astype(jnp.float32)


@partial(jax.jit, static_argnums=(0, 1, 2))
def allocate(layout: RowLayout, table: TableConfig, seed: int) -> jax.Array:
    """Returns a new table. Each row has its own random key, so its value does not depend on the layout."""
    block_rows = layout.padded(table.vocabulary_size) // layout.num_devices
    stddev = table.dimension**-0.5 if table.initial_stddev is None else table.initial_stddev

    def row(index: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), zlib.crc32(table.name.encode()))
        return jax.random.truncated_normal(jax.random.fold_in(key, index), -2, 2, (table.dimension,), "float32")

    def block() -> jax.Array:
        ids = lax.axis_index(layout.axes) * block_rows + jnp.arange(block_rows, dtype=jnp.int32)
        w = stddev * jax.vmap(row)(ids)
        zeros = jnp.zeros_like(w)
        return jnp.hstack([w, zeros + table.optimizer.initial_v, zeros, zeros])

    return _on_each_device(layout, block)


@partial(jax.jit, static_argnums=(0, 1, 2))
def lookup(layout: RowLayout, mean: bool, batch_size: int, table: jax.Array, packed: jax.Array) -> jax.Array:
    """Returns [batch_size, dimension]: the combined rows of each example."""

    def combine(block: jax.Array, packed: jax.Array) -> Any:
        examples, lengths = _examples(layout, packed, batch_size // layout.num_devices)
        rows = _read(block, _owned(layout, block, packed[:, 0]), block.shape[1] // SLOTS)
        sums = jax.ops.segment_sum(rows / lengths if mean else rows, examples, batch_size)
        return _sum_and_split(layout, sums)

    return _on_each_device(layout, combine, table, packed)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def accumulate(layout: RowLayout, mean: bool, table: jax.Array, packed: jax.Array, gradients: jax.Array) -> jax.Array:
    """Adds each example's gradient to the accumulators of its ids: the transpose of `lookup`."""

    def add(block: jax.Array, packed: jax.Array, gradients: jax.Array) -> jax.Array:
        examples, lengths = _examples(layout, packed, len(gradients))
        rows = _read(lax.all_gather(gradients.astype(jnp.float32), layout.axes, tiled=True), examples)
        accumulators = block.at[_owned(layout, block, packed[:, 0]), -gradients.shape[1] :]
        return accumulators.add(rows / lengths if mean else rows, mode="drop")

    return _on_each_device(layout, add, table, packed, gradients)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def apply(
    layout: RowLayout, optimizer: ProximalYogi, table: jax.Array, touched: list[jax.Array], rate: float
) -> jax.Array:
    """Updates the rows whose ids are in `touched`, and clears their accumulators.

    A repeated id reads the same summed gradient and writes the same result, so it counts once.
    """

    def update(block: jax.Array, touched: list[jax.Array], rate: jax.Array) -> jax.Array:
        rows = _owned(layout, block, jnp.concatenate([packed[:, 0] for packed in touched]))
        w, v, m, gradient = jnp.hsplit(_read(block, rows), SLOTS)
        updated = jnp.hstack([*optimizer.update(w, v, m, gradient, rate), jnp.zeros_like(gradient)])
        return block.at[rows].set(updated, mode="drop")

    return _on_each_device(layout, update, table, touched, rate)


@partial(jax.jit, static_argnums=0)
def take(layout: RowLayout, table: jax.Array, ids: jax.Array) -> jax.Array:
    """Brings the rows for each device's `ids` to that device."""

    def fetch(block: jax.Array, ids: jax.Array) -> Any:
        return _sum_and_split(layout, _read(block, _owned(layout, block, ids)))

    return _on_each_device(layout, fetch, table, ids)
