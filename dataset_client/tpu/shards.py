"""Moves a table between the devices and host arrays, in TensorFlow's split of rows into shards.

That split is uneven (13 rows in 5 shards are 3, 3, 3, 2, 2), whereas devices hold equal blocks.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dataset_client.jax.arguments import check_int
from dataset_client.jax.layout import RowLayout
from dataset_client.tpu import kernels
from dataset_client.tpu.embedding_config import RowSplit, TableConfig
from dataset_client.tpu.ids import PADDING, FlatIds, capacity_for
from dataset_client.tpu.kernels import SLOTS

# Bounds the device memory that retrieving takes, however large the table.
_CHUNK_BYTES = 64 << 20


class YogiParameters(NamedTuple):
    """One shard of a table. Each array is float32 [rows in the shard, dimension]; `v` precedes `m`."""

    parameters: NDArray[np.float32]
    v: NDArray[np.float32]
    m: NDArray[np.float32]
    gradient_accumulators: NDArray[np.float32]


def shard_ids(table: TableConfig, num_shards: int, shard_id: int, row_split: RowSplit) -> range:
    """Returns the ids of a shard's rows. The first `vocabulary_size % num_shards` shards have one more."""
    rows = table.vocabulary_size
    check_int(f"The number of shards of table {table.name!r} (none may be empty)", num_shards, 1, rows)
    check_int(f"shard_id, with num_shards={num_shards},", shard_id, 0, num_shards - 1)
    if row_split == "mod":
        return range(shard_id, rows, num_shards)
    size, extra = divmod(rows, num_shards)
    start = shard_id * size + min(shard_id, extra)
    return range(start, start + size + (shard_id < extra))


def read_shard(layout: RowLayout, table: jax.Array, ids: range, longest: int) -> YogiParameters:
    """Copies the rows `ids` to this host. All hosts call it; `longest` is the most that any asks for."""
    width = table.shape[1]
    budget = max(_CHUNK_BYTES // (table.dtype.itemsize * width * layout.num_devices), 1)
    per_device = min(capacity_for(-(-longest // layout.num_local_devices)), budget)
    chunk = per_device * layout.num_local_devices
    shard = YogiParameters(*(np.empty((len(ids), width // SLOTS), np.float32) for _ in range(SLOTS)))
    for start in range(0, longest, chunk):
        part = ids[start : start + chunk]
        request = np.full(chunk, PADDING, np.int32)
        request[: len(part)] = np.arange(part.start, part.stop, part.step)
        taken = layout.local_rows(kernels.take(layout, table, layout.put(request.reshape(-1, per_device))))
        for target, rows in zip(shard, np.hsplit(taken[: len(part)], SLOTS), strict=True):
            target[start : start + chunk] = rows
    return shard


def place_shards(
    layout: RowLayout, table: TableConfig, shards: Sequence[Sequence[ArrayLike]], row_split: RowSplit
) -> tuple[jax.Array, list[jax.Array]]:
    """Builds a table from all its shards, and returns it with the ids that have a gradient to apply."""
    if not shards:
        raise ValueError(f"Got no shards for table {table.name!r}. Pass all of them, in shard order.")
    ids = [shard_ids(table, len(shards), index, row_split) for index in range(len(shards))]
    checked = [_checked(table, shard, index, ids) for index, shard in enumerate(shards)]
    return place_rows(layout, table, ids, checked), _touched(layout, ids, checked)


def place_rows(
    layout: RowLayout, table: TableConfig, ids: Sequence[range], shards: Sequence[Sequence[NDArray[Any]]]
) -> jax.Array:
    """Builds a table in which the rows `ids[i]` are those of the arrays `shards[i]`, side by side."""
    shape = (layout.padded(table.vocabulary_size), SLOTS * table.dimension)
    return jax.make_array_from_callback(shape, layout.rows, partial(_block, shape, ids, shards))


def _checked(table: TableConfig, shard: Sequence[ArrayLike], index: int, ids: Sequence[range]) -> YogiParameters:
    where = f"shard {index} of {len(ids)} of table {table.name!r}"
    if len(shard) != len(YogiParameters._fields):
        raise ValueError(f"Expected {YogiParameters._fields} in {where}, got {len(shard)} items.")
    arrays = YogiParameters(*map(np.asarray, shard))
    shape = (len(ids[index]), table.dimension)
    for name, array in arrays._asdict().items():
        if array.shape != shape:
            raise ValueError(
                f"{name} in {where} has shape {array.shape}, not {shape}. Pass all shards, in shard order."
            )
        if array.dtype.kind not in "fiu":
            raise TypeError(f"{name} in {where} has dtype {array.dtype}. Pass float32.")
    return arrays


def _block(
    shape: tuple[int, int], ids: Sequence[range], shards: Sequence[Sequence[NDArray[Any]]], index: Any
) -> NDArray[np.float32]:
    """Returns one device's rows, reading no others: the arrays may be memory-mapped."""
    start, stop, _ = index[0].indices(shape[0])
    block = np.zeros((stop - start, shape[1]), np.float32)
    for shard, arrays in zip(ids, shards, strict=True):
        first, last = (len(range(shard.start, min(end, shard.stop), shard.step)) for end in (start, stop))
        if part := shard[first:last]:
            target = block[part[0] - start : part[-1] - start + 1 : part.step]
            np.concatenate([array[first:last] for array in arrays], axis=1, out=target)
    return block


def _touched(layout: RowLayout, ids: Sequence[range], shards: Sequence[YogiParameters]) -> list[jax.Array]:
    # TensorFlow marks a cleared accumulator with a denormal, which must count as zero.
    tiny = np.finfo(np.float32).tiny
    found = [
        rows.start + rows.step * np.flatnonzero(~(np.abs(shard.gradient_accumulators) < tiny).all(axis=1))
        for rows, shard in zip(ids, shards, strict=True)
    ]
    touched = np.concatenate(found).astype(np.int32)
    if not touched.size:
        return []
    # Every host has found all ids, and sends its devices' share of them.
    parts = np.array_split(touched, layout.num_devices)
    packed = FlatIds(touched, np.array([[len(part)] for part in parts])).pack(capacity_for(len(parts[0])))
    rows = packed.reshape(-1, packed.shape[-1])
    return [jax.make_array_from_callback(rows.shape, layout.rows, rows.__getitem__)]
