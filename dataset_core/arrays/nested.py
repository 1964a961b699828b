"""Taking lists and structs apart, and putting them together."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Flags = NDArray[np.bool_]


def valid_rows(array: pa.Array) -> Flags:
    flags: Flags = array.is_valid().to_numpy(zero_copy_only=False)
    return flags


def validity(array: pa.Array) -> Flags | None:
    return valid_rows(array) if array.null_count else None


def with_nulls(array: pa.Array, valid: Flags) -> pa.Array:
    return array if valid.all() else array.take(pa.array(np.arange(len(array)), mask=~valid))


def list_parts(array: pa.Array) -> tuple[NDArray[np.int64], pa.Array]:
    """Where each list or map starts and the last one ends, and their items end to end. A null may have items too."""
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        return np.arange(len(array) + 1) * size, array.values.slice(array.offset * size, len(array) * size)
    offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
    return offsets - offsets[0], array.values.slice(offsets[0], offsets[-1] - offsets[0])


def bounds_of(lengths: list[int]) -> NDArray[np.int64]:
    return np.fromiter([0, *lengths], np.int64, len(lengths) + 1).cumsum()


def make_lists(kind: pa.DataType, bounds: NDArray[np.int64], items: pa.Array, valid: Flags | None = None) -> pa.Array:
    """The inverse of `list_parts`."""
    buffers = [_bitmap(valid)]
    if not pa.types.is_fixed_size_list(kind):
        width: Any = np.int64 if pa.types.is_large_list(kind) else np.int32
        if bounds[-1] > np.iinfo(width).max:
            raise pa.ArrowCapacityError(f"{bounds[-1]:,} values are too many for one array of {kind}")
        buffers.append(pa.py_buffer(bounds.astype(width)))
    return pa.Array.from_buffers(kind, len(bounds) - 1, buffers, children=[items])


def with_items(array: pa.Array, items: pa.Array, valid: Flags | None) -> pa.Array:
    """The same lists or maps with other items, which may be of another type."""
    kind = array.type
    if pa.types.is_fixed_size_list(kind):
        kind = pa.list_(items.type, kind.list_size)
    elif not pa.types.is_map(kind):
        kind = (pa.list_ if pa.types.is_list(kind) else pa.large_list)(items.type)
    return make_lists(kind, list_parts(array)[0], items, valid)


def make_structs(
    fields: Mapping[str, pa.Array], count: int, valid: Flags | None = None, kind: pa.DataType | None = None
) -> pa.Array:
    kind = pa.struct([(name, field.type) for name, field in fields.items()]) if kind is None else kind
    return pa.Array.from_buffers(kind, count, [_bitmap(valid)], children=list(fields.values()))


def struct_parts(array: pa.Array) -> dict[str, pa.Array]:
    """The fields, which are null where the struct is."""
    return dict(zip((field.name for field in array.type), array.flatten(), strict=True))


def fixed_lists(flat: pa.Array, shape: tuple[int, ...], valid: Flags | None = None) -> pa.Array:
    """`shape[0]` rows of lists within lists, from their values end to end."""
    for axis in range(len(shape) - 1, 0, -1):
        kind, count = pa.list_(flat.type, shape[axis]), math.prod(shape[:axis])
        flat = pa.Array.from_buffers(kind, count, [_bitmap(valid if axis == 1 else None)], children=[flat])
    return flat


def make_tensors(flat: pa.Array, shape: tuple[int, ...], valid: Flags | None = None) -> pa.Array:
    storage = fixed_lists(flat, (shape[0], math.prod(shape[1:])), valid)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, shape[1:]), storage)


def any_in_each(flags: NDArray[Any], bounds: NDArray[np.int64]) -> Flags:
    """Whether each list has a flagged item."""
    return np.diff(np.append(0, flags.cumsum())[bounds]) > 0


def _bitmap(valid: Flags | None) -> pa.Buffer | None:
    return None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
