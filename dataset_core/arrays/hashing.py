"""Hashes of whole columns that never change between versions or machines."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.to_numpy import to_numpy
from dataset_core.arrays.types import numpy_dtype
from dataset_core.errors import SchemaError
from dataset_core.seeds import scramble

Hashes = NDArray[np.uint64]


def hash_column(array: pa.Array, name: str) -> Hashes:
    """Equal values hash alike whatever their width."""
    kind, dtype = array.type, numpy_dtype(array.type)
    if array.null_count:
        raise SchemaError(f"key column {name!r} holds a null; fill it or filter it out first")
    if dtype.kind != "O":
        values = np.asarray(to_numpy(array, name))
        return scramble(values.astype(np.float64 if dtype.kind == "f" else np.int64).view(np.uint64))
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    if kind not in texts and not pa.types.is_fixed_size_binary(kind):
        raise SchemaError(f"key column {name!r} is {kind}; a key must be a number, a time, a string or bytes")
    array = array.cast(pa.large_binary())
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, array.offset * 8)
    content = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    offsets = offsets - offsets[0]
    places = np.arange(len(content)) - np.repeat(offsets[:-1], np.diff(offsets))
    sums = np.append(np.uint64(0), scramble((places << 8 | content).view(np.uint64)).cumsum())
    return scramble(sums[offsets[1:]] - sums[offsets[:-1]])
