"""Arrow to NumPy. The form of the result follows from the column's type alone."""

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import surprises
from dataset_core.arrays.json_values import from_json
from dataset_core.arrays.nested import Flags, any_in_each, list_parts, struct_parts, valid_rows
from dataset_core.arrays.types import (
    RaggedTensorType,
    fixed_shape,
    has_fields,
    is_bfloat16,
    is_list,
    is_record_list,
    numpy_dtype,
)
from dataset_core.errors import SchemaError

Column: TypeAlias = "NDArray[Any] | dict[str, Column]"

_TEXTS = (pa.string(), pa.binary())


class _Lists(enum.Enum):
    """What a list of numbers becomes."""

    TYPED = enum.auto()  # in a batch: an array of its dtype, where a null is NaN, NaT or an error
    EXACT = enum.auto()  # in a row: the same, but an object array with None if it holds a null
    PYTHON = enum.auto()  # inside a map, or nested in JSON: a list


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy in Arrow's memory pool, which is 64-byte aligned and reuses its pages."""
    copy = np.frombuffer(pa.allocate_buffer(array.nbytes), array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def owner(buffer: pa.Buffer) -> pa.Buffer:
    """The allocation that a buffer is part of. Arrow marks parts read-only even where the whole is not."""
    while buffer.parent is not None:
        buffer = buffer.parent
    return buffer


def to_columns(batch: pa.RecordBatch) -> dict[str, Column]:
    """Writable arrays, which are views of the batch where its memory can be written."""
    return {name: to_numpy(array, name) for name, array in zip(batch.schema.names, batch.columns, strict=True)}


def to_numpy(array: pa.Array, name: str) -> Column:
    if has_fields(array.type):
        return {field: to_numpy(child, f"{name}.{field}") for field, child in struct_parts(array).items()}
    return _array(array, name, _Lists.TYPED)


def to_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Rows of Python scalars, NumPy arrays, dicts and lists of dicts. A null is None."""
    columns = {name: to_values(array, name, plain) for name, array, plain in surprises.row_columns(batch)}
    return surprises.restored(as_dicts(columns, list(columns.values())), batch)


def to_values(array: pa.Array, name: str, python_lists: bool = False) -> list[Any]:
    """What each row has in this column."""
    return _values(array, name, _Lists.PYTHON if python_lists else _Lists.EXACT)


def as_dicts(names: Iterable[str], columns: Sequence[Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """A dict for each row of these columns, which are equally long."""
    return map(_dict_maker(len(columns))(*names), *columns) if columns else iter(())


@functools.lru_cache(256)
def _dict_maker(count: int) -> Callable[..., Callable[..., dict[str, Any]]]:
    """A function of `count` keys that gives a function of their values. A literal is thrice as quick as dict(zip())."""
    keys, values = ([f"{letter}{i}" for i in range(count)] for letter in "kv")
    pairs = ", ".join(map("{}: {}".format, keys, values))
    return eval(f"lambda {', '.join(keys)}: lambda {', '.join(values)}: {{{pairs}}}")  # type: ignore[no-any-return]


def _refuse_nulls(array: pa.Array, name: str) -> None:
    if array.null_count:
        raise SchemaError(
            f"column {name!r} holds a null, which a NumPy array of {array.type} cannot. Fill it with "
            f"`.fill_null({{{name!r}: 0}})`, filter it out (`map` and `filter` see it as None), or use "
            "batch_format='arrow'."
        )


def _objects(values: Iterable[Any], count: int) -> NDArray[Any]:
    return np.fromiter(values, object, count)


def _array(array: pa.Array, name: str, lists: _Lists) -> NDArray[Any]:
    shape, inner = fixed_shape(array.type)
    if not shape:
        return _flat(array, name, lists)
    _refuse_permuted(array.type, name)
    count = len(array)
    while array.type != inner:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        _refuse_nulls(array, name)
        size = array.type.list_size
        array = array.values.slice(array.offset * size, len(array) * size)
    return _flat(array, name, lists).reshape(count, *shape)


def _refuse_permuted(kind: pa.DataType, name: str) -> None:
    axes = getattr(kind, "permutation", None) or []
    if axes != sorted(axes):
        raise SchemaError(f"column {name!r} is a permuted tensor; store it in row-major order")


def _flat(array: pa.Array, name: str, lists: _Lists) -> NDArray[Any]:
    kind, dtype = array.type, numpy_dtype(array.type)
    if kind in _TEXTS:
        texts: NDArray[Any] = array.to_numpy(zero_copy_only=False, writable=True)
        return texts
    if dtype.kind == "O":
        return _objects(_values(array, name, lists), len(array))
    if array.null_count and is_bfloat16(dtype):
        return aligned_copy(array.storage.fill_null(0x7FC0).to_numpy().view(dtype))  # NaN
    if dtype.kind not in "fmM":  # the others have NaN and NaT
        _refuse_nulls(array, name)
    if not len(array):
        return np.empty(0, dtype)
    if array.null_count or kind.bit_width != dtype.itemsize * 8:
        return aligned_copy(array.to_numpy(zero_copy_only=False).astype(dtype, copy=False))
    buffer = array.buffers()[1]
    memory = owner(buffer)
    view = np.frombuffer(memory, dtype, len(array), buffer.address - memory.address + array.offset * dtype.itemsize)
    return view if view.flags.writeable else aligned_copy(view)


def _values(array: pa.Array, name: str, lists: _Lists) -> list[Any]:
    """One Python value for each row."""
    kind = array.type
    dtype = numpy_dtype(kind)
    if isinstance(kind, pa.JsonType):
        return from_json(array, name)
    numpy_scalar = is_bfloat16(dtype) or (dtype.kind in "mM" and np.datetime_data(dtype)[0] == "ns")
    tensor = isinstance(kind, RaggedTensorType | pa.FixedShapeTensorType)
    if not (numpy_scalar or tensor or is_list(kind) or pa.types.is_struct(kind) or pa.types.is_map(kind)):
        return _scalars(array, name)
    if array.null_count:
        valid = valid_rows(array)
        return _placed(np.full(len(array), None, object), valid, _values(array.filter(valid), name, lists))
    if numpy_scalar:
        return list(_flat(array, name, lists))
    if pa.types.is_struct(kind):
        fields, inside = struct_parts(array), _inside_dict(lists)
        columns = [_values(child, f"{name}.{field}", inside) for field, child in fields.items()]
        return list(as_dicts(fields, columns) if fields else map(dict, [()] * len(array)))
    if isinstance(kind, RaggedTensorType):
        data, shapes = array.storage.flatten()
        return list(map(np.ndarray.reshape, _arrays(data, name, lists), shapes.to_pylist()))
    if tensor or not (pa.types.is_map(kind) or is_record_list(kind) or lists is _Lists.PYTHON):
        return _arrays(array, name, lists)
    bounds, items = list_parts(array)
    if pa.types.is_map(kind):
        return _cut(list(zip(*(_values(part, name, _Lists.PYTHON) for part in items.flatten()), strict=True)), bounds)
    return _cut(_values(items, name, lists), bounds)


def _inside_dict(lists: _Lists) -> _Lists:
    """A dict is a row of its own, also where it lies in a batch."""
    return _Lists.EXACT if lists is _Lists.TYPED else lists


def _scalars(array: pa.Array, name: str) -> list[Any]:
    kind, dtype = array.type, numpy_dtype(array.type)
    values: list[Any]
    if (dtype.kind in "biuf" and not array.null_count) or kind in _TEXTS:
        values = array.to_numpy(zero_copy_only=False).tolist()
        return values
    try:
        values = array.to_pylist()
    except OverflowError:
        if dtype.kind not in "mM":
            raise
        values = list(map(_near_or_far, array, _flat(array, name, _Lists.TYPED)))
    return values


def _near_or_far(scalar: pa.Scalar, far: np.generic) -> Any:
    """Python's dates end with the years 1 and 9999. NumPy's go on."""
    try:
        return scalar.as_py()
    except OverflowError:
        return far


def _arrays(array: pa.Array, name: str, lists: _Lists) -> list[Any]:
    """An array for each list or tensor, none of which is null."""
    holed = None if lists is _Lists.TYPED else _holed(array)
    if holed is None:
        if fixed_shape(array.type)[0]:
            return list(_array(array, name, lists))
        bounds, items = list_parts(array)
        return _cut(_array(items, name, lists), bounds)
    _refuse_permuted(array.type, name)
    tensor = isinstance(array.type, pa.FixedShapeTensorType)
    bounds, items = list_parts((array.storage if tensor else array).filter(holed))
    objects = _objects(_values(items, name, lists), len(items))
    rows = np.empty(len(array), object)
    _placed(rows, holed, list(objects.reshape(-1, *array.type.shape)) if tensor else _cut(objects, bounds))
    return _placed(rows, ~holed, _arrays(array.filter(~holed), name, lists))


def _holed(array: pa.Array) -> Flags | None:
    """The lists with a null where an array of their dtype has no place for None. None if there are none."""
    bounds, items = list_parts(array.storage if isinstance(array, pa.ExtensionArray) else array)
    fixed = bool(fixed_shape(items.type)[0])
    flags = _holed(items) if fixed else None
    if items.null_count and (fixed or numpy_dtype(items.type).kind != "O"):
        flags = ~valid_rows(items) if flags is None else flags | ~valid_rows(items)
    return None if flags is None else any_in_each(flags, bounds)


def _cut(items: Sequence[Any] | NDArray[Any], bounds: NDArray[np.int64]) -> list[Any]:
    edges = bounds.tolist()
    return list(map(items.__getitem__, map(slice, edges, edges[1:])))


def _placed(rows: NDArray[Any], places: Flags, values: list[Any]) -> list[Any]:
    rows[places] = _objects(values, len(values))
    return list(rows)
