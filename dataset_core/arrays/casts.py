"""Giving a column another type without changing its values."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import nested
from dataset_core.arrays.json_values import to_json
from dataset_core.arrays.to_numpy import to_values
from dataset_core.arrays.types import (
    BFloat16Type,
    RaggedTensorType,
    is_bfloat16,
    is_list,
    is_settled,
    nested_lists,
    numpy_dtype,
)
from dataset_core.arrays.widening import is_number, same_family

CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def cast(array: pa.Array, kind: pa.DataType, *, declared: bool = False) -> pa.Array:
    """Raises one of CONVERSION_ERRORS if a value would change. A type that the user `declared` may round floats."""
    source = array.type
    if source == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if isinstance(kind, pa.JsonType):
        return to_json(to_values(array, ""), kind)
    if pa.types.is_struct(source) and pa.types.is_struct(kind):
        return _struct(array, kind, declared)
    if isinstance(source, pa.FixedShapeTensorType):
        flat = nested.list_parts(array.storage)[1]
        array = nested.fixed_lists(flat, (len(array), *source.shape), nested.validity(array))
        return cast(array, kind, declared=declared)
    if isinstance(kind, RaggedTensorType) and isinstance(source, RaggedTensorType):
        return pa.ExtensionArray.from_storage(kind, cast(array.storage, kind.storage_type, declared=declared))
    if is_list(source) or pa.types.is_map(source):
        return _lists(array, kind, declared)
    return _scalars(array, kind, declared)


def recast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow's own cast, but for types with the null type inside them, of which it makes invalid arrays."""
    if array.type == kind:
        return array
    if is_settled(array.type):
        return array.cast(kind)
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([recast(chunk, kind) for chunk in array.chunks], kind)
    return cast(array, kind, declared=True)


def _struct(array: pa.Array, kind: pa.DataType, declared: bool) -> pa.Array:
    parts = nested.struct_parts(array)
    if extra := [name for name in parts if kind.get_field_index(name) < 0]:
        raise TypeError(f"there is no field {extra[0]!r}")
    absent = pa.nulls(len(array))
    fields = {field.name: cast(parts.get(field.name, absent), field.type, declared=declared) for field in kind}
    return nested.make_structs(fields, len(array), nested.validity(array), kind)


def _lists(array: pa.Array, kind: pa.DataType, declared: bool) -> pa.Array:
    if array.null_count:  # whatever lies under a null has no say
        valid = nested.valid_rows(array)
        return _lists(array.filter(valid), kind, declared).take(pa.array(valid.cumsum() - 1, mask=~valid))
    if isinstance(kind, pa.FixedShapeTensorType):
        flat = cast(array, nested_lists(kind.value_type, kind.shape), declared=declared)
        for _ in kind.shape:
            flat = nested.list_parts(flat)[1]
        storage = nested.fixed_lists(flat, (len(array), math.prod(kind.shape)))
        return pa.ExtensionArray.from_storage(kind, storage)
    if isinstance(kind, RaggedTensorType):
        return _ragged_tensors(array, kind, declared)
    if not (is_list(kind) or pa.types.is_map(kind)):
        raise TypeError("")
    bounds, items = nested.list_parts(array)
    if pa.types.is_fixed_size_list(kind) and len(odd := np.setdiff1d(np.diff(bounds), kind.list_size)):
        raise ValueError(f"one has {odd[0]} values")
    return nested.make_lists(kind, bounds, cast(items, kind.field(0).type, declared=declared))


def _ragged_tensors(array: pa.Array, kind: RaggedTensorType, declared: bool) -> pa.Array:
    """From lists within lists, which must make a box in each row."""
    shapes, rows = np.zeros((len(array), kind.ndim), np.int64), np.arange(len(array))
    for axis in range(kind.ndim):
        if not len(array):
            break
        if not is_list(array.type) or array.null_count:
            raise ValueError(f"one has {axis} dimensions")
        bounds, array = nested.list_parts(array)
        shapes[rows, axis] = lengths = np.diff(bounds)
        if (shapes[rows, axis] != lengths).any():
            raise ValueError("the lists inside one differ in length")
        rows = rows.repeat(lengths)
    return ragged_tensors(cast(array, kind.value_type, declared=declared), shapes)


def ragged_tensors(flat: pa.Array, shapes: NDArray[np.int64]) -> pa.Array:
    """From their values end to end, and the shape of each."""
    data = nested.make_lists(pa.large_list(flat.type), np.append(0, shapes.prod(axis=1).cumsum()), flat)
    sizes = nested.fixed_lists(pa.array(shapes.reshape(-1)), shapes.shape)
    storage = nested.make_structs({"data": data, "shape": sizes}, len(shapes))
    return pa.ExtensionArray.from_storage(RaggedTensorType(flat.type, shapes.shape[1]), storage)


def _scalars(array: pa.Array, kind: pa.DataType, declared: bool) -> pa.Array:
    source = array.type
    if is_number(source) and is_number(kind):
        return _numbers(array, kind, declared)
    if pa.types.is_integer(source) and pa.types.is_decimal(kind):
        array = array.cast(pa.decimal128(20, 0))  # Arrow would judge by the type, not by the values
    elif not (declared or same_family(source, kind)):
        raise TypeError("")
    return array.cast(kind)


def _numbers(array: pa.Array, kind: pa.DataType, declared: bool) -> pa.Array:
    before, after = numpy_dtype(array.type), numpy_dtype(kind)
    ranks = ["b", "iu", "fV"]  # bfloat16 is a "V"
    rank, new_rank = (next(i for i, kinds in enumerate(ranks) if dtype.kind in kinds) for dtype in (before, after))
    if new_rank < rank and not declared:
        raise TypeError("")
    valid = nested.validity(array)
    stored = array.storage if isinstance(array.type, BFloat16Type) else array
    values = (stored if valid is None else stored.filter(valid)).to_numpy(zero_copy_only=False).view(before)
    with np.errstate(all="ignore"):
        result = values.astype(after)
        if declared and new_rank == 2:
            changed = np.isfinite(result) != np.isfinite(values)
        else:
            changed = ((result.astype(before) != values) | ((result < 0) != (values < 0))) & (result == result)
            changed |= np.isfinite(result) != np.isfinite(values)
    if changed.any():
        raise ValueError(f"{values[changed][0]} would become {result[changed][0]}")
    array = from_numbers(result)
    return array if valid is None else array.take(pa.array(valid.cumsum() - 1, mask=~valid))


def from_numbers(values: NDArray[Any]) -> pa.Array:
    """A flat array of numbers or times, which is not copied if Arrow can use it as it is."""
    if is_bfloat16(values.dtype):
        return pa.ExtensionArray.from_storage(BFloat16Type(), pa.array(values.view(np.uint16)))
    return pa.array(values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("=")))
