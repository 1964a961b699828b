"""Rows picked from several batches in any order.

A row is referred to by one int64: its batch's number in the high half and its row in the low half.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import bulky
from dataset_core.arrays.bulky import Rows as Rows
from dataset_core.order.permutations import ROW_BITS, Refs


class Part(NamedTuple):
    """Some rows of a batch, which have not been copied out of it."""

    batch: pa.RecordBatch
    rows: Rows

    @classmethod
    def whole(cls, batch: pa.RecordBatch) -> "Part":
        return cls(batch, range(len(batch)))


@dataclass(frozen=True)
class Picks:
    """Some rows of each batch, and the order to give them once they lie end to end."""

    pieces: list[tuple[int, Rows]]
    order: NDArray[np.int64] | None


def group(refs: Refs) -> Picks:
    """Groups references by batch, as ranges where they are contiguous."""
    if not len(refs):
        return Picks([], None)
    order = None
    if (refs[1:] < refs[:-1]).any():
        batches = refs >> ROW_BITS
        # NumPy sorts 16-bit keys by radix, several times faster than wider ones.
        by_batch = np.argsort(batches.astype(np.uint16) if batches.max() < 1 << 16 else batches, kind="stable")
        refs = refs[by_batch]
        order = np.empty_like(by_batch)
        order[by_batch] = np.arange(len(refs))
    numbers, rows = refs >> ROW_BITS, refs.astype(np.int32)
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(refs)]
    pieces = [(int(numbers[start]), _as_range(rows[start:stop])) for start, stop in itertools.pairwise(edges)]
    return Picks(pieces, order)


def _as_range(rows: NDArray[np.int32]) -> Rows:
    """If they are one."""
    whole = range(int(rows[0]), int(rows[-1]) + 1)
    return whole if len(whole) == len(rows) and (rows[1:] > rows[:-1]).all() else rows


def cut(batch: pa.RecordBatch, rows: Rows) -> pa.RecordBatch:
    return batch.slice(rows.start, len(rows)) if isinstance(rows, range) else take(batch, rows)


def slices(batch: pa.RecordBatch, size: int) -> Iterator[pa.RecordBatch]:
    return map(batch.slice, range(0, len(batch), size), itertools.repeat(size))


def copy(batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.concat_batches([batch])


def take(batch: pa.RecordBatch, rows: NDArray[np.integer]) -> pa.RecordBatch:
    return gather([Part(batch, rows)], None)


def gather(parts: Sequence[Part], order: NDArray[np.int64] | None) -> pa.RecordBatch:
    """The parts end to end and then in `order`, in a batch that shares no memory with them."""
    for batch, rows in parts:  # Arrow would check them again for each column
        low, high = _extremes(rows)
        if len(rows) and not 0 <= low <= high < len(batch):
            raise IndexError(f"rows {low} to {high} are not all among {len(batch)}")
    parts = [part for part in parts if len(part.rows)] or [Part(parts[0].batch, range(0))]
    batches, picked = [part.batch for part in parts], [part.rows for part in parts]
    if order is None and all(isinstance(rows, range) for rows in picked):
        return pa.concat_batches(list(map(cut, batches, picked)))
    if not batches[0].num_columns or (order is not None and not len(order)):
        return copy(batches[0][:0])
    schema, columns = batches[0].schema, dict[int, pa.Array]()
    for number, kind in enumerate(schema.types):
        if not pa.types.is_primitive(kind) and (found := _bulky([each[number] for each in batches], picked, order)):
            columns[number] = found
    if not columns:
        return _by_arrow(batches, picked, order)
    if others := [number for number in range(len(schema)) if number not in columns]:
        rest = _by_arrow([batch.select(others) for batch in batches], picked, order)
        columns.update(zip(others, rest.columns, strict=True))
    return pa.RecordBatch.from_arrays([columns[number] for number in range(len(schema))], schema=schema)


def _extremes(rows: Rows) -> tuple[int, int]:
    return (rows.start, rows.stop - 1) if isinstance(rows, range) else (rows.min(initial=0), rows.max(initial=0))


def _bulky(arrays: Sequence[pa.Array], rows: Sequence[Rows], order: NDArray[np.int64] | None) -> pa.Array | None:
    """None if Arrow takes the column as well."""
    kind = arrays[0].type
    if isinstance(kind, pa.BaseExtensionType):
        storage = _bulky([array.storage for array in arrays], rows, order)
        return storage and pa.ExtensionArray.from_storage(kind, storage)
    if not pa.types.is_struct(kind) or any(array.null_count for array in arrays):
        return bulky.pick(arrays, rows, order)
    if all(pa.types.is_primitive(field.type) for field in kind):
        return None
    fields = gather([Part(pa.RecordBatch.from_struct_array(a), r) for a, r in zip(arrays, rows, strict=True)], order)
    return pa.Array.from_buffers(kind, len(fields), [None], children=fields.columns)


def _by_arrow(
    batches: Sequence[pa.RecordBatch], rows: Sequence[Rows], order: NDArray[np.int64] | None
) -> pa.RecordBatch:
    pieces = [
        batch.slice(some.start, len(some)) if isinstance(some, range) else _taken([batch], some)
        for batch, some in zip(batches, rows, strict=True)
    ]
    if order is not None:
        return _taken(pieces, order)
    return pa.concat_batches(pieces) if len(pieces) > 1 else pieces[0]


def _taken(batches: Sequence[pa.RecordBatch], rows: NDArray[np.integer]) -> pa.RecordBatch:
    """Rows of the batches laid end to end. Arrow joins them a column at a time, which is then still in cache."""
    import pyarrow.compute as pc  # slow to import

    indices = pa.Array.from_buffers(pa.from_numpy_dtype(rows.dtype), len(rows), [None, pa.py_buffer(rows)])
    if len(batches) == 1:
        return pc.take(batches[0], indices, boundscheck=False)
    return pc.take(pa.Table.from_batches(batches), indices, boundscheck=False).combine_chunks().to_batches()[0]
