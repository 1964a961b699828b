"""The device programs behind an embedding table.

Invariants:
- Row i of a table is row i of a global array, padded at the end to equal blocks. No id reaches the padding.
- Every device sees all ids of the batch and works on those that it owns.
- After allocation no program reads or writes a whole table: tables are donated and changed in place.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dataset_client.tpu.embedding_config import TableConfig
from dataset_client.tpu.ids import PADDING
from dataset_client.tpu.layout import RowLayout
from dataset_client.tpu.yogi import ProximalYogi


class Slots(NamedTuple):
    """The arrays of one table, each float32 [padded rows, dimension]."""

    parameters: jax.Array
    v: jax.Array
    m: jax.Array
    gradient_accumulators: jax.Array


def _on_each_device(layout: RowLayout, function: Callable[..., Any], *args: Any) -> Any:
    """Runs `function` on each device's block of `args` (scalars whole), and joins the blocks it returns."""
    rows = layout.rows.spec
    specs = jax.tree.map(lambda arg: rows if arg.ndim else layout.replicated.spec, args)
    return jax.shard_map(function, mesh=layout.mesh, in_specs=specs, out_specs=rows, check_vma=False)(*args)


def _owned(layout: RowLayout, block: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns all devices' ids as rows of this device's block; those of other blocks become padding."""
    rows = lax.all_gather(ids, layout.axes, tiled=True) - lax.axis_index(layout.axes) * len(block)
    return jnp.where((rows >= 0) & (rows < len(block)), rows, PADDING)


def _read(block: jax.Array, rows: jax.Array) -> jax.Array:
    return block.at[rows].get(mode="fill", fill_value=0)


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
def allocate(layout: RowLayout, table: TableConfig, seed: int) -> Slots:
    """Returns a new table. Each row has its own random key, so its value does not depend on the layout."""
    block_rows = layout.padded(table.vocabulary_size) // layout.num_devices
    stddev = table.dimension**-0.5 if table.initial_stddev is None else table.initial_stddev

    def row(index: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), zlib.crc32(table.name.encode()))
        return jax.random.truncated_normal(
            jax.random.fold_in(key, index), -2, 2, (table.dimension,), "float32"
        )

    def block() -> Slots:
        ids = lax.axis_index(layout.axes) * block_rows + jnp.arange(block_rows, dtype=jnp.int32)
        w = stddev * jax.vmap(row)(ids)
        return Slots(w, jnp.full_like(w, table.optimizer.initial_v), jnp.zeros_like(w), jnp.zeros_like(w))

    slots: Slots = _on_each_device(layout, block)
    return slots


@partial(jax.jit, static_argnums=(0, 1, 2))
def lookup(layout: RowLayout, mean: bool, batch_size: int, table: jax.Array, packed: jax.Array) -> jax.Array:
    """Returns [batch_size, dimension]: the combined rows of each example."""

    def combine(block: jax.Array, packed: jax.Array) -> Any:
        examples, lengths = _examples(layout, packed, batch_size // layout.num_devices)
        rows = _read(block, _owned(layout, block, packed[:, 0]))
        sums = jax.ops.segment_sum(rows / lengths if mean else rows, examples, batch_size)
        return _sum_and_split(layout, sums)

    activations: jax.Array = _on_each_device(layout, combine, table, packed)
    return activations


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def accumulate(
    layout: RowLayout, mean: bool, accumulators: jax.Array, packed: jax.Array, gradients: jax.Array
) -> jax.Array:
    """Adds each example's gradient to the accumulators of its ids: the transpose of `lookup`."""

    def add(block: jax.Array, packed: jax.Array, gradients: jax.Array) -> jax.Array:
        examples, lengths = _examples(layout, packed, len(gradients))
        rows = _read(lax.all_gather(gradients.astype(jnp.float32), layout.axes, tiled=True), examples)
        return block.at[_owned(layout, block, packed[:, 0])].add(
            rows / lengths if mean else rows, mode="drop"
        )

    sums: jax.Array = _on_each_device(layout, add, accumulators, packed, gradients)
    return sums


def apply(
    layout: RowLayout, optimizer: ProximalYogi, slots: Slots, touched: list[jax.Array], rate: float
) -> Slots:
    """Updates the rows whose ids are in `touched`, and clears their accumulators. Consumes `slots`.

    A repeated id reads the same summed gradient and writes the same result, so it counts once.
    Reading and writing are separate programs because XLA copies a table that one program does both to.
    """
    written: Slots = _write_rows(layout, slots, *_updated_rows(layout, optimizer, slots, touched, rate))
    return written


@partial(jax.jit, static_argnums=(0, 1))
def _updated_rows(
    layout: RowLayout, optimizer: ProximalYogi, slots: Slots, touched: list[jax.Array], rate: jax.Array
) -> Any:
    def update(blocks: Slots, touched: list[jax.Array], rate: jax.Array) -> tuple[jax.Array, Slots]:
        rows = _owned(layout, blocks.parameters, jnp.concatenate([packed[:, 0] for packed in touched]))
        w, v, m, gradient = (_read(block, rows) for block in blocks)
        return rows, Slots(*optimizer.update(w, v, m, gradient, rate), jnp.zeros_like(gradient))

    return _on_each_device(layout, update, slots, touched, rate)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _write_rows(layout: RowLayout, slots: Slots, rows: jax.Array, values: Slots) -> Any:
    def write(blocks: Slots, rows: jax.Array, values: Slots) -> Any:
        return jax.tree.map(lambda block, new: block.at[rows].set(new, mode="drop"), blocks, values)

    return _on_each_device(layout, write, slots, rows, values)


@partial(jax.jit, static_argnums=0)
def take(layout: RowLayout, slots: Slots, ids: jax.Array) -> Slots:
    """Brings the rows for each device's `ids` to that device."""

    def fetch(blocks: Slots, ids: jax.Array) -> Any:
        rows = _owned(layout, blocks.parameters, ids)
        return _sum_and_split(layout, Slots(*(_read(block, rows) for block in blocks)))

    taken: Slots = _on_each_device(layout, fetch, slots, ids)
    return taken
