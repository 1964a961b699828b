"""NumPy arrays and Python values to Arrow, and holding them to the types that were planned."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.json_values import to_json
from dataset_core.arrays.types import (
    BFloat16Type,
    RaggedTensorType,
    fixed_shape,
    holds_json,
    is_bfloat16,
    is_ragged,
    numpy_dtype,
    plain_type,
)
from dataset_core.errors import SchemaError

_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)
_SCALARS = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary()}
_FAMILIES = (
    (pa.types.is_string, pa.types.is_large_string),
    (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary),
    (pa.types.is_timestamp,),
    (pa.types.is_date,),
    (pa.types.is_time,),
    (pa.types.is_duration,),
    (pa.types.is_decimal,),
)


def to_arrow(values: Any, name: str, hint: pa.DataType | None = None) -> pa.Array:
    """One column. `hint` settles what the values leave open, such as whether arrays are ragged."""
    try:
        array = _column(values, name, hint)
        plain = plain_type(array.type)
        return array if array.type == plain else array.cast(plain)
    except SchemaError:
        raise
    except _CONVERSION_ERRORS as error:
        raise SchemaError(
            f"column {name!r} cannot be stored: {error}. A column holds numbers, booleans, strings, bytes, "
            "times, or arrays, lists or dicts of them, of one type in every row."
        ) from error


def columns_of(rows: Sequence[Any]) -> dict[str, list[Any]]:
    """Turns dicts for rows into lists for columns."""
    if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
        odd = next(row for row in rows if not isinstance(row, Mapping))
        raise SchemaError(f"a row must be a dict from column name to value, got {type(odd).__name__}")
    names = list(rows[0])
    try:
        if len(set(map(len, rows))) == 1:
            return {name: list(map(operator.itemgetter(name), rows)) for name in names}
    except KeyError:
        pass
    other = next(row for row in rows if set(row) != set(names))
    raise SchemaError(f"every row must have the same keys, got {names} and {list(other)}")


def make_batch(arrays: Mapping[str, pa.Array]) -> pa.RecordBatch:
    if not arrays or not all(isinstance(name, str) for name in arrays):
        raise SchemaError(f"there must be at least one column, each named by a string, got {list(arrays)}")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise SchemaError(f"all columns must have the same number of rows, got {lengths}")
    return pa.RecordBatch.from_arrays(list(arrays.values()), names=list(arrays))


def conform(array: pa.Array, kind: pa.DataType, name: str, *, declared: bool, rounding: bool) -> pa.Array:
    """Gives `array` the planned type. Unless the user declared it, only floats may change, by `rounding`."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    reason = ""
    if declared or _may_cast(array.type, kind, rounding):
        try:
            return array.cast(kind)
        except _CONVERSION_ERRORS as error:
            reason = f" ({error})"
    raise SchemaError(
        f"column {name!r} is {array.type} here, but {kind} in the dataset's schema{reason}. Return one "
        f"type and shape throughout, or declare the column: schema={{{name!r}: <pyarrow type>}}."
    )


def blank(kind: pa.DataType, count: int) -> pa.Array:
    """Rows of zeros, empty strings and empty lists."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, blank(kind.storage_type, count))
    if pa.types.is_null(kind):
        return pa.nulls(count)
    size = kind.list_size if pa.types.is_fixed_size_list(kind) else 1 if pa.types.is_struct(kind) else 0
    children = [blank(kind.field(i).type, count * size) for i in range(kind.num_fields)]
    width = kind.byte_width if pa.types.is_fixed_size_binary(kind) else 32  # the widest other type
    zeros = pa.py_buffer(bytes((count + 1) * width))
    buffers = [None] + [zeros] * (kind.num_buffers - 1)
    return pa.Array.from_buffers(kind, count, buffers, children=children or None)


def _may_cast(source: pa.DataType, target: pa.DataType, rounding: bool) -> bool:
    """Whether Arrow's checked cast would fail rather than round or reinterpret."""
    if source == target or pa.types.is_null(source):
        return True
    if is_ragged(target) or pa.types.is_fixed_size_list(target):
        listed = is_ragged(source) or pa.types.is_fixed_size_list(source)
        return listed and _may_cast(source.value_type, target.value_type, rounding)
    if pa.types.is_struct(source) and pa.types.is_struct(target):
        return [field.name for field in source] == [field.name for field in target] and all(
            _may_cast(a.type, b.type, rounding) for a, b in zip(source, target, strict=True)
        )
    if pa.types.is_integer(source):
        return bool(pa.types.is_integer(target) or pa.types.is_floating(target))
    if pa.types.is_floating(source):
        return bool(pa.types.is_floating(target) and (rounding or source.bit_width < target.bit_width))
    return any(all(any(test(kind) for test in family) for kind in (source, target)) for family in _FAMILIES)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array_interface__") or hasattr(value, "__array__")


def _column(values: Any, name: str, hint: pa.DataType | None) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        return values.combine_chunks()
    if isinstance(values, pa.Array):
        return values
    if isinstance(values, Mapping):
        hints = {field.name: field.type for field in hint} if hint is not None and pa.types.is_struct(hint) else {}
        names = [*hints] if hints.keys() == values.keys() else [*values]
        children = {key: to_arrow(values[key], f"{name}.{key}", hints.get(key)) for key in names}
        return make_batch(children).to_struct_array()
    if _is_array(values) and np.ndim(values):
        return _dense(np.asanyarray(values), name, hint)
    if isinstance(values, list | tuple | range):
        return _from_values(list(values), name, hint)
    raise TypeError(f"expected an array or a list with an entry for each row, got {type(values).__name__}")


def _dense(array: NDArray[Any], name: str, hint: pa.DataType | None) -> pa.Array:
    if array.ndim > 1:
        inner = hint and (fixed_shape(hint)[1] if fixed_shape(hint)[0] else getattr(hint, "value_type", None))
        return _shaped(_dense(array.reshape(-1), name, inner), array.shape, hint)
    if array.dtype == object:
        return _from_values(array.tolist(), name, hint)
    if is_bfloat16(array.dtype):
        return pa.ExtensionArray.from_storage(BFloat16Type(), pa.array(array.view(np.uint16)))
    if array.dtype.kind in "STU":  # Arrow would cut these at the first zero byte
        return pa.array(array.tolist(), pa.binary() if array.dtype.kind == "S" else pa.string())
    return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))


def _shaped(flat: pa.Array, shape: tuple[int, ...], hint: pa.DataType | None) -> pa.Array:
    """Rows of one fixed shape, from their values end to end."""

    def group(values: pa.Array, count: int, size: int) -> pa.Array:
        return pa.Array.from_buffers(pa.list_(values.type, size), count, [None], children=[values])

    nested_lists = hint is not None and (pa.types.is_fixed_size_list(hint) or is_ragged(hint))
    if len(shape) > 2 and not nested_lists and numpy_dtype(flat.type).kind != "O":
        storage = group(flat, shape[0], math.prod(shape[1:]))
        return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, shape[1:]), storage)
    for axis in range(len(shape) - 1, 0, -1):
        flat = group(flat, math.prod(shape[:axis]), shape[axis])
    return flat


def _from_values(values: list[Any], name: str, hint: pa.DataType | None) -> pa.Array:
    if isinstance(hint, pa.JsonType):
        return to_json(values, hint)
    kinds = set(map(type, values))
    present = kinds - {type(None)}
    mappings = all(issubclass(kind, Mapping) for kind in present)
    arrays = all(_is_array(kind) and not issubclass(kind, np.generic) for kind in present)
    numpy_scalars = all(issubclass(kind, np.generic) for kind in present) and len(present) == 1
    lists = hint is not None and is_ragged(hint) and holds_json(hint) and present <= {list, tuple, np.ndarray}
    if not present or not (mappings or arrays or numpy_scalars or lists):
        if hint is not None and (pa.types.is_map(hint) or hint == pa.uint64()):
            return pa.array(values, hint)  # neither can be inferred
        known = _SCALARS.get(next(iter(present))) if len(present) == 1 else None  # inferring takes another pass
        return _column(pa.array(values, known), name, hint)
    if present != kinds:
        valid = np.fromiter(map(operator.is_not, values, [None] * len(values)), bool)
        kept = _from_values([value for value in values if value is not None], name, hint)
        return kept.take(pa.array(valid.cumsum() - 1, mask=~valid))
    if lists and hint is not None:
        flat = list(itertools.chain.from_iterable(values))
        return _lists(_from_values(flat, name, hint.value_type), list(map(len, values)))
    if mappings:
        return _from_dicts(values, name, hint)
    if numpy_scalars:
        return _dense(np.array(values), name, hint)
    return _from_arrays(list(map(np.asarray, values)), name, hint)


def _from_dicts(values: list[Any], name: str, hint: pa.DataType | None) -> pa.Array:
    """A struct for each row, or a list of structs where the planned type says so."""
    columns = columns_of(values)
    if hint is None or not is_ragged(hint):
        return _column(columns, name, hint)
    flat = {key: np.concatenate(parts) for key, parts in columns.items()}
    return _lists(_column(flat, name, hint.value_type), list(map(len, next(iter(columns.values())))))


def _from_arrays(arrays: list[NDArray[Any]], name: str, hint: pa.DataType | None) -> pa.Array:
    shapes = list(map(operator.attrgetter("shape"), arrays))
    ragged = hint is not None and (is_ragged(hint) or isinstance(hint, RaggedTensorType))
    if len(set(shapes)) == 1 and not (ragged and shapes[0]):
        return _dense(np.array(arrays) if arrays[0].dtype != object else np.stack(arrays), name, hint)
    ranks = set(map(len, shapes))
    if len(ranks) > 1:
        raise ValueError(f"its arrays have {' and '.join(map(str, sorted(ranks)))} dimensions")
    inner = getattr(hint, "value_type", None)
    # np.array([]) is float64, and must not turn its neighbours into floats.
    filled = list(filter(operator.attrgetter("size"), arrays))
    if ranks == {1} or (hint is not None and is_ragged(hint)):
        values = _dense(np.concatenate(filled or arrays), name, inner)
        return _lists(values if filled or not inner else pa.nulls(0, inner), list(map(len, arrays)))
    flat = _dense(np.concatenate(filled or arrays, axis=None), name, inner)
    sizes = np.array(shapes, np.int64)
    kind = RaggedTensorType(flat.type, sizes.shape[1])
    data = pa.LargeListArray.from_arrays(np.append(0, sizes.prod(axis=1).cumsum()), flat)
    storage = pa.StructArray.from_arrays([data, _dense(sizes, name, None)], ["data", "shape"])
    return pa.ExtensionArray.from_storage(kind, storage)


def _lists(values: pa.Array, lengths: list[int]) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), values)
