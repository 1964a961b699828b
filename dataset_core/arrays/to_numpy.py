"""Arrow to NumPy. The form of the result follows from the column's type alone."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.json_values import from_json
from dataset_core.arrays.types import RaggedTensorType, fixed_shape, is_bfloat16, is_ragged, numpy_dtype
from dataset_core.errors import SchemaError

Column: TypeAlias = "NDArray[Any] | dict[str, Column]"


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


def to_numpy(array: pa.Array, name: str, leading: tuple[int, ...] | None = None) -> Column:
    shape, inner = fixed_shape(array.type)
    axes = getattr(array.type, "permutation", None) or []
    if axes != sorted(axes):
        raise SchemaError(f"column {name!r} is a permuted tensor; store it in row-major order")
    full_shape = (leading or (len(array),)) + shape
    while array.type != inner:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        _refuse_nulls(array, name)
        size = array.type.list_size
        array = array.values.slice(array.offset * size, len(array) * size)
    if pa.types.is_struct(inner):
        children = zip(inner, array.flatten(), strict=True)
        return {field.name: to_numpy(child, f"{name}.{field.name}", full_shape) for field, child in children}
    return _flat(array, name).reshape(full_shape)


def to_rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Rows of Python scalars, NumPy arrays and dicts. A null is None."""
    names = batch.schema.names
    return as_dicts(names, [_values(array, name) for name, array in zip(names, batch.columns, strict=True)])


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
            f"column {name!r} holds a null, which a NumPy array of {array.type} cannot. Fill it or filter it "
            "out first (`map` and `filter` see it as None), or use batch_format='arrow'."
        )


def _objects(values: Iterable[Any], count: int) -> NDArray[Any]:
    return np.fromiter(values, object, count)


def _flat(array: pa.Array, name: str) -> NDArray[Any]:
    kind, dtype = array.type, numpy_dtype(array.type)
    if dtype.kind == "O":
        return _objects(_values(array, name), len(array))
    if dtype.kind not in "fmM":  # the others have NaN and NaT
        _refuse_nulls(array, name)
    if array.null_count or kind.bit_width != dtype.itemsize * 8 or not len(array):
        return aligned_copy(array.to_numpy(zero_copy_only=False).astype(dtype, copy=False))
    buffer = array.buffers()[1]
    memory = owner(buffer)
    view = np.frombuffer(memory, dtype, len(array), buffer.address - memory.address + array.offset * dtype.itemsize)
    return view if view.flags.writeable else aligned_copy(view)


def _values(array: pa.Array, name: str) -> Iterable[Any]:
    """One Python value for each row."""
    kind = array.type
    if isinstance(kind, pa.JsonType):
        return from_json(array, name)
    dtype = numpy_dtype(kind)
    numpy_scalar = is_bfloat16(dtype) or dtype in ("datetime64[ns]", "timedelta64[ns]")
    nested = is_ragged(kind) or pa.types.is_struct(kind) or isinstance(kind, RaggedTensorType)
    if not (numpy_scalar or nested or fixed_shape(kind)[0]):
        quick = (dtype.kind in "biuf" and not array.null_count) or kind in (pa.string(), pa.binary())
        return array.to_numpy(zero_copy_only=False).tolist() if quick else array.to_pylist()  # type: ignore[no-any-return]
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        values = np.full(len(array), None, object)
        values[valid] = _objects(_values(array.drop_null(), name), len(array) - array.null_count)
        return values
    if isinstance(kind, RaggedTensorType):
        data, shapes = array.storage.flatten()
        return map(np.reshape, _values(data, name), _values(shapes, name))
    if pa.types.is_struct(kind):
        names = [field.name for field in kind]
        children = zip(names, array.flatten(), strict=True)
        return as_dicts(names, [_values(child, f"{name}.{field}") for field, child in children])
    if is_ragged(kind):
        offsets = array.offsets.to_numpy()
        bounds = (offsets - offsets[0]).tolist()
        return pick(to_numpy(array.flatten(), name), list(map(slice, bounds, bounds[1:])))
    return pick(to_numpy(array, name), range(len(array)))


def pick(column: Column, indexes: Iterable[Any]) -> Iterator[Any]:
    """`column[index]` for each index, reaching inside structs."""
    if isinstance(column, dict):
        return as_dicts(column, [pick(child, indexes) for child in column.values()])
    return map(column.__getitem__, indexes)
