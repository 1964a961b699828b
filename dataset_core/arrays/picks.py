"""Rows picked from several batches in any order.

A row is referred to by one int64: its batch's number in the high half and its row in the low half.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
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
    return _take_of_all([batch], rows)


def _take_of_all(batches: Sequence[pa.RecordBatch], rows: NDArray[np.integer]) -> pa.RecordBatch:
    """Rows of the batches laid end to end. They are joined a column at a time, which is then still in cache."""
    import pyarrow.compute as pc  # slow to import

    table = pa.Table.from_batches(batches)
    if len(rows) and not 0 <= rows.min() <= rows.max() < len(table):  # Arrow would check them again for each column
        raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among {len(table)}")
    indices = pa.Array.from_buffers(pa.from_numpy_dtype(rows.dtype), len(rows), [None, pa.py_buffer(rows)])
    take_from = functools.partial(pc.take, indices=indices, boundscheck=False)
    if len(rows) and table.num_columns and not any(map(is_ragged, table.schema.types)):
        return take_from(table).combine_chunks().to_batches()[0]
    columns = [each.chunk(0) if len(batches) == 1 else pa.concat_arrays(each.chunks) for each in table.columns]
    return pa.RecordBatch.from_arrays([_take(column, take_from) for column in columns], schema=table.schema)


def _take(array: pa.Array, take_from: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Arrow moves a list value by value and a string all at once, so lists of numbers travel as strings."""
    numbers = is_ragged(array.type) and numpy_dtype(array.type.value_type).kind in "iuf"
    if not numbers or not len(values := array.values) or array.null_count or values.null_count:
        return take_from(array)
    width, offsets = values.type.byte_width, array.offsets.to_numpy()
    places = pa.py_buffer((offsets.astype(np.int64) + values.offset) * width)
    taken = take_from(pa.Array.from_buffers(pa.large_binary(), len(array), [None, places, values.buffers()[1]]))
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
    return _take_of_all(pieces, order)
