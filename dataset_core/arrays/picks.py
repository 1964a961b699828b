"""Rows picked from several batches in any order.

A row is referred to by one int64: its batch's number in the high half and its row in the low half.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Refs = NDArray[np.int64]
Rows = range | NDArray[np.int32]
ROW_BITS = 32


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


def take(batch: pa.RecordBatch, rows: NDArray[np.integer]) -> pa.RecordBatch:
    kind = pa.from_numpy_dtype(rows.dtype)
    return batch.take(pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(rows)]))


def gather(pieces: Sequence[pa.RecordBatch], order: NDArray[np.int64] | None) -> pa.RecordBatch:
    """Copies the pieces into one batch that shares no memory with them."""
    if order is None:
        return pa.concat_batches(pieces)
    return take(pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces), order)
