"""Rows picked from several batches in any order.

A row is referred to by one int64: its batch's number in the high half and its row in the low half.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.types import is_ragged, numpy_dtype
from dataset_core.order.permutations import ROW_BITS, Refs

Rows = range | NDArray[np.int32]
LARGE_ROW_BYTES = 64 * 1024  # slicing out such a row costs less than copying it a second time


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
    jumps = np.flatnonzero(refs[1:] - refs[:-1] != 1) + 1
    borders = jumps[refs[jumps] >> ROW_BITS != refs[jumps - 1] >> ROW_BITS]
    starts, stops = np.append(0, borders), np.append(borders, len(refs))
    gaps = np.searchsorted(jumps, stops) - np.searchsorted(jumps, starts, side="right")
    pieces: list[tuple[int, Rows]] = []
    for first, start, stop, gap in zip(*(a.tolist() for a in (refs[starts], starts, stops, gaps)), strict=True):
        batch, row = divmod(first, 1 << ROW_BITS)
        pieces.append((batch, refs[start:stop].astype(np.int32) if gap else range(row, row + stop - start)))
    return Picks(pieces, order)


def cut(batch: pa.RecordBatch, rows: Rows) -> pa.RecordBatch:
    return batch.slice(rows.start, len(rows)) if isinstance(rows, range) else take(batch, rows)


def slices(batch: pa.RecordBatch, size: int) -> Iterator[pa.RecordBatch]:
    return map(batch.slice, range(0, len(batch), size), itertools.repeat(size))


def take(batch: pa.RecordBatch, rows: NDArray[np.integer]) -> pa.RecordBatch:
    indices = pa.Array.from_buffers(pa.from_numpy_dtype(rows.dtype), len(rows), [None, pa.py_buffer(rows)])
    if not any(map(is_ragged, batch.schema.types)):
        return batch.take(indices)
    return pa.RecordBatch.from_arrays([_take(column, indices) for column in batch.columns], schema=batch.schema)


def _take(array: pa.Array, indices: pa.Array) -> pa.Array:
    """Arrow moves a list value by value and a string all at once, so lists of numbers travel as strings."""
    numbers = is_ragged(array.type) and numpy_dtype(array.type.value_type).kind in "iuf"
    if not numbers or not len(values := array.values) or array.null_count or values.null_count:
        return array.take(indices)
    width, offsets = values.type.byte_width, array.offsets.to_numpy()
    places = pa.py_buffer((offsets.astype(np.int64) + values.offset) * width)
    taken = pa.Array.from_buffers(pa.large_binary(), len(array), [None, places, values.buffers()[1]]).take(indices)
    _, places, data = taken.buffers()
    ends = np.frombuffer(places, np.int64, len(taken) + 1) // width
    if ends[-1] > np.iinfo(offsets.dtype).max:
        raise pa.ArrowCapacityError(f"{ends[-1]:,} values are too many for one array of {array.type}")
    values = pa.Array.from_buffers(values.type, ends[-1], [None, data])
    return pa.Array.from_buffers(
        array.type, len(taken), [None, pa.py_buffer(ends.astype(offsets.dtype))], children=[values]
    )


def gather(pieces: Sequence[pa.RecordBatch], order: NDArray[np.int64] | None) -> pa.RecordBatch:
    """Copies the pieces into one batch that shares no memory with them."""
    if order is None:
        return pa.concat_batches(pieces)
    if len(pieces) > 1 and pieces[0].nbytes >= LARGE_ROW_BYTES * len(pieces[0]):
        rows = list(itertools.chain.from_iterable(slices(piece, 1) for piece in pieces))
        return pa.concat_batches(list(map(rows.__getitem__, order.tolist())))
    return take(pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces), order)
