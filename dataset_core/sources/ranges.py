"""Arrow arrays and NumPy views over the same bytes, without copies."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Offsets = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_WIDE = (pa.large_binary().id, pa.large_string().id)


def cut(data: bytes | memoryview | Bytes, offsets: Offsets) -> pa.Array:
    """The pieces of `data` between each offset and the next."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def gather(data: bytes | Bytes, starts: Offsets, stops: Offsets) -> pa.Array:
    """A copy of these pieces of `data`, which must be in order and must not overlap."""
    offsets = np.zeros(2 * len(starts) + 1, np.int64)
    offsets[1::2], offsets[2::2] = starts, stops
    return cut(data, offsets).take(np.arange(1, len(offsets), 2))


def layout(array: pa.Array) -> tuple[Bytes, Offsets]:
    """The bytes of a string or binary array, and the offsets of its values in them."""
    _, offsets, data = array.buffers()
    wide = array.type.id in _WIDE
    bounds = np.frombuffer(offsets, np.int64 if wide else np.int32)[array.offset : array.offset + len(array) + 1]
    return np.frombuffer(data, np.uint8)[bounds[0] : bounds[-1]], np.subtract(bounds, bounds[0], dtype=np.int64)
