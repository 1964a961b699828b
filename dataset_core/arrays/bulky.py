"""Picking large values from several arrays with one copy of each.

Arrow takes from several arrays only by joining them first, and moves a list number by number. But a string, a tensor
and a list of numbers are each one stretch of memory, so all can be taken as strings of the memory that they lie in.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import nested
from dataset_core.arrays.types import is_ragged, numpy_dtype

Ints = NDArray[np.int64]
Rows = range | NDArray[np.integer]

BULKY_BYTES = 256  # a value of this size costs more to copy than to find
_OFFSETS = {pa.binary().id: "i4", pa.string().id: "i4", pa.large_binary().id: "i8", pa.large_string().id: "i8"}


class _Layout(NamedTuple):
    """A row is items from one of `bounds` to the next, or a single item if there are none."""

    address: int
    item_bytes: int
    bounds: NDArray[np.integer] | None = None


def pick(arrays: Sequence[pa.Array], rows: Sequence[Rows], order: Ints | None) -> pa.Array | None:
    """Those rows of each array, laid end to end and then put in `order`. None for values that Arrow takes as well."""
    kind, layouts = arrays[0].type, list[_Layout]()
    for array in arrays:
        layout = _layout(array) if array.type == kind else None
        if layout is None or not (layouts or is_ragged(kind) or _is_bulky(layout)):
            return None
        layouts.append(layout)
    counts, size = list(map(len, rows)), layouts[0].item_bytes
    firsts, lasts = map(np.concatenate, zip(*map(_items, layouts, rows), strict=True))
    bases = np.repeat(np.array([layout.address for layout in layouts], np.int64), counts)
    starts, lengths = bases + firsts.astype(np.int64) * size, (lasts - firsts).astype(np.int64)
    if order is not None:
        starts, lengths = starts[order], lengths[order]
    bounds = np.append(0, lengths.cumsum())
    data = _copied(starts, lengths * size, int(bounds[-1]) * size, arrays)
    if is_ragged(kind):
        return nested.make_lists(kind, bounds, _fixed(kind.value_type, int(bounds[-1]), data))
    if kind.id not in _OFFSETS:
        return _fixed(kind, len(starts), data)
    if bounds[-1] > np.iinfo(_OFFSETS[kind.id]).max:
        raise pa.ArrowCapacityError(f"{bounds[-1]:,} bytes are too many for one array of {kind}")
    return pa.Array.from_buffers(kind, len(starts), [None, pa.py_buffer(bounds.astype(_OFFSETS[kind.id])), data])


def _layout(array: pa.Array) -> _Layout | None:
    kind = array.type
    if array.null_count or not len(array):
        return None
    if width := _OFFSETS.get(kind.id):
        _, offsets, data = array.buffers()
        bounds = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :]
        return _Layout(data.address, 1, bounds) if data else None
    if numpy_dtype(kind).kind in "iuf" and not isinstance(kind, pa.BaseExtensionType):
        return _Layout(array.buffers()[1].address + array.offset * kind.byte_width, kind.byte_width)
    if not (is_ragged(kind) or pa.types.is_fixed_size_list(kind)):
        return None
    if (inner := _layout(array.values)) is None or inner.bounds is not None:
        return None
    if is_ragged(kind):
        return inner._replace(bounds=array.offsets.to_numpy())
    size = inner.item_bytes * kind.list_size
    return _Layout(inner.address + array.offset * size, size)


def _is_bulky(layout: _Layout) -> bool:
    bounds = layout.bounds
    return layout.item_bytes * (1 if bounds is None else int(bounds[-1] - bounds[0]) / (len(bounds) - 1)) >= BULKY_BYTES


def _items(layout: _Layout, rows: Rows) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    """The first item of each row, and the one after its last."""
    places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
    if layout.bounds is None:
        return places, places + 1
    return layout.bounds.take(places), layout.bounds[1:].take(places)


def _copied(starts: Ints, sizes: Ints, total: int, owner: object) -> pa.Buffer:
    """The memory at these addresses, end to end.

    Every other value of the array that is taken from is a stretch. Those between are nonsense, and are never read.
    """
    import pyarrow.compute as pc  # slow to import

    low, count = int(starts.min()), len(starts)
    offsets = np.zeros(2 * count + 2, np.int64)
    offsets[1:-1:2] = starts - low
    offsets[2::2] = offsets[1:-1:2] + sizes
    offsets[-1] = (total + 1) * (2 * count + 1) // count + 1  # Arrow makes room by the mean length that this implies
    memory = pa.foreign_buffer(low, int(offsets.max()), owner)
    values = pa.Array.from_buffers(pa.large_binary(), 2 * count + 1, [None, pa.py_buffer(offsets), memory])
    return pc.take(values, np.arange(1, 2 * count, 2), boundscheck=False).buffers()[2]


def _fixed(kind: pa.DataType, count: int, data: pa.Buffer) -> pa.Array:
    if pa.types.is_fixed_size_list(kind):
        return pa.Array.from_buffers(
            kind, count, [None], children=[_fixed(kind.value_type, count * kind.list_size, data)]
        )
    return pa.Array.from_buffers(kind, count, [None, data])
