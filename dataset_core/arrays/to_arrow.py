"""NumPy arrays and Python values to Arrow."""

import contextlib
import datetime
import decimal
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import nested
from dataset_core.arrays.casts import CONVERSION_ERRORS, cast, from_numbers, ragged_tensors, recast
from dataset_core.arrays.json_values import json_texts, to_json
from dataset_core.arrays.libraries import as_array, as_arrow, is_array_type
from dataset_core.arrays.types import RaggedTensorType, fixed_shape, is_list, is_ragged, numpy_dtype, plain_type
from dataset_core.arrays.unreadable import Unreadable
from dataset_core.arrays.widening import common_type, is_tensor
from dataset_core.errors import SchemaError

OPEN = pa.null()  # a hint that says nothing
_SCALARS = {float: pa.float64(), bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), int: pa.int64()}
_NONE = type(None)
_SPARE_DECIMALS = 18


class _Place(NamedTuple):
    """What is known about some values besides the values."""

    hint: pa.DataType
    in_list: bool = False  # arrays in a list are ragged, whatever their shapes happen to be

    def inside(self, *, in_list: bool = False) -> "_Place":
        return _Place(self.hint.value_type if is_list(self.hint) else OPEN, self.in_list or in_list)

    def field(self, name: str) -> "_Place":
        known = pa.types.is_struct(self.hint) and self.hint.get_field_index(name) >= 0
        return _Place(self.hint.field(name).type if known else OPEN, self.in_list)

    def leaf(self, *, in_list: bool) -> "_Place":
        """Of the elements of arrays that have this place."""
        shape, inner = fixed_shape(self.hint)
        if not shape:
            inner = fixed_shape(inner.value_type)[1] if is_list(inner) or is_tensor(inner) else OPEN
        return _Place(inner, in_list)


def to_arrow(values: Any, name: str, hint: pa.DataType | None = None) -> pa.Array:
    """One column. `hint` settles what the values leave open, such as whether arrays are ragged, and changes none."""
    try:
        return _column(values, _Place(OPEN if hint is None else hint))
    except CONVERSION_ERRORS as error:
        advice = ""
        if isinstance(values, list) and json_texts(values):
            advice = f" For values of several types, declare schema={{{name!r}: pa.json_()}}."
        raise SchemaError(
            f"column {name!r} cannot be stored: {error}. A column holds numbers, booleans, strings, bytes, "
            f"times, or arrays, lists or dicts of them, of one type in every row.{advice}"
        ) from error


def make_batch(arrays: Mapping[str, pa.Array]) -> pa.RecordBatch:
    if not arrays or not all(isinstance(name, str) for name in arrays):
        raise SchemaError(f"there must be at least one column, each named by a string, got {list(arrays)}")
    _one_length(arrays)
    return pa.RecordBatch.from_arrays(list(arrays.values()), names=list(arrays))


def blank(kind: pa.DataType, count: int) -> pa.Array:
    """Rows of zeros, empty strings and empty lists."""
    if pa.types.is_null(kind) or isinstance(kind, pa.JsonType):
        return pa.nulls(count, kind)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, blank(kind.storage_type, count))
    size = kind.list_size if pa.types.is_fixed_size_list(kind) else 1 if pa.types.is_struct(kind) else 0
    children = [blank(kind.field(i).type, count * size) for i in range(kind.num_fields)]
    width = kind.byte_width if pa.types.is_fixed_size_binary(kind) else 32  # the widest other type
    zeros = pa.py_buffer(bytes((count + 1) * width))
    buffers = [None] + [zeros] * (kind.num_buffers - 1)
    return pa.Array.from_buffers(kind, count, buffers, children=children or None)


def types_of(values: Sequence[Any]) -> set[type]:
    if values and operator.countOf(map(type, values), first := type(values[0])) == len(values):
        return {first}  # counting is quicker than hashing
    return set(map(type, values))


def end_to_end(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(list.__iadd__, lists, list[Any]())


def unite(parts: Sequence[pa.Array], hint: pa.DataType = OPEN) -> pa.Array:
    """The parts end to end, in a type that holds them all: `hint`, if that does."""
    kinds = list(dict.fromkeys(part.type for part in parts))
    common, reason = kinds[0], ""
    for kind in kinds[1:]:
        common = None if common is None else common_type(common, kind)
    for kind in [each for each in (hint, common, *kinds) if each is not None]:
        try:
            return pa.concat_arrays([cast(part, kind) for part in parts])
        except CONVERSION_ERRORS as error:
            reason = f" ({error})" if kind == common and str(error) else reason
    raise TypeError(f"it mixes {' and '.join(map(str, kinds))}{reason}")


def _one_length(arrays: Mapping[str, pa.Array]) -> int:
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) != 1:
        raise SchemaError(f"all columns must have the same number of rows, got {lengths}")
    return next(iter(lengths.values()))


def _column(values: Any, place: _Place) -> pa.Array:
    if type(values) is np.ndarray and values.ndim:
        return _dense(values, place)
    if isinstance(values, list | tuple | range):
        return _from_values(values if type(values) is list else list(values), place)
    if isinstance(values, Unreadable):
        return values.arrow
    if isinstance(values := as_arrow(values), pa.Array | pa.ChunkedArray):
        array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
        return recast(array, plain_type(array.type))
    if isinstance(values, Mapping):
        fields = {key: _column(column, place.field(key)) for key, column in values.items()}
        return nested.make_structs(fields, _one_length(fields))
    if is_array_type(type(values)) and (array := as_array(values)).ndim:
        return _dense(array, place)
    raise TypeError(f"expected an array or a list with an entry for each row, got {type(values).__name__}")


def _dense(array: NDArray[Any], place: _Place) -> pa.Array:
    hint = place.hint
    if isinstance(hint, pa.JsonType):
        return to_json(array.tolist(), hint)
    if array.ndim > 1:
        flat = _dense(array.reshape(-1), place.leaf(in_list=True))
        if array.ndim > 2 and not is_list(hint) and numpy_dtype(flat.type).kind != "O":
            return nested.make_tensors(flat, array.shape)
        return nested.fixed_lists(flat, array.shape)
    if array.dtype == object:
        return _from_values(array.tolist(), place)
    if array.dtype.kind in "STU":  # Arrow would cut these at the first zero byte
        return pa.array(array.tolist(), pa.binary() if array.dtype.kind == "S" else pa.string())
    column = from_numbers(array)
    if array.dtype.kind == "M" and pa.types.is_timestamp(column.type):  # which has no zone, and is no date
        if pa.types.is_timestamp(hint):
            return column.view(pa.timestamp(column.type.unit, hint.tz))
        if hint == pa.date64() and column.type.unit == "ms":
            return column.view(hint)
    return column


def _from_values(values: list[Any], place: _Place) -> pa.Array:
    kinds, hint = types_of(values), place.hint
    present = kinds - {_NONE}
    if not present:
        return pa.nulls(len(values))
    if isinstance(hint, pa.JsonType) and Unreadable not in present:
        return to_json(values, hint)
    if len(present) == 1 and (known := _SCALARS.get(next(iter(present)))) is not None:
        return _integers(values, present == kinds, hint) if int in present else pa.array(values, known)
    if present != kinds:
        valid = np.fromiter(map(operator.is_not, values, itertools.repeat(None)), bool, len(values))
        kept = _from_values(list(itertools.compress(values, valid.tolist())), place)
        return kept.take(pa.array(valid.cumsum() - 1, mask=~valid))
    forms = {kind: _form(kind) for kind in kinds}
    if set(forms.values()) == {list, np.ndarray}:  # [] is as good as any other empty array
        values = list(map(_empty_as_array, values))
        forms = {kind: _form(kind) for kind in types_of(values)}
    if len(set(forms.values())) > 1:
        return _by_sort(values, list(map(forms.__getitem__, map(type, values))), place)
    form = next(iter(forms.values()))
    if form is np.ndarray:
        return _from_arrays(values if forms.keys() == {np.ndarray} else list(map(_row_array, values)), place)
    if form in (dict, list) and pa.types.is_map(hint):
        return _from_pairs(
            list(map(list, map(operator.methodcaller("items"), values))) if form is dict else values, hint
        )
    if form is dict:
        return _from_dicts(values, place)
    if form is list:
        if (numbers := _number_lists(values)) is not None:
            return numbers
        items = _from_values(end_to_end(values), place.inside(in_list=True))
        return _lists(items, list(map(len, values)))
    return _from_scalars(values, form, place)


def _number_lists(values: list[Any]) -> pa.Array | None:
    """Arrow takes lists of Python's numbers in fewer passes, and changes none of them if it finds the first's type."""
    kind = type(values[0][0]) if values[0] else None
    if kind is int or kind is float:
        with contextlib.suppress(*CONVERSION_ERRORS):
            if (array := pa.array(values)).type == pa.list_(_SCALARS[kind]):
                return array
    return None


def _form(kind: type) -> type:
    if issubclass(kind, Unreadable):
        return Unreadable
    if issubclass(kind, Mapping):
        return dict
    return list if issubclass(kind, list | tuple | range) else np.ndarray if is_array_type(kind) else kind


def _row_array(value: Any) -> NDArray[Any]:
    array = as_array(value)
    if type(array) is not np.ndarray and np.ma.is_masked(array):
        return np.where(np.ma.getmaskarray(array), np.array(None), np.ma.getdata(array))
    return np.asarray(array)


def _empty_as_array(value: Any) -> Any:
    return np.empty(0) if isinstance(value, list | tuple) and not value else value


def _by_sort(values: list[Any], sorts: list[Any], place: _Place) -> pa.Array:
    """Converts each sort of value on its own. Arrow and NumPy would both make one sort of them, with no check."""
    numbers = {sort: number for number, sort in enumerate(dict.fromkeys(sorts))}
    codes = np.fromiter(map(numbers.__getitem__, sorts), np.int64, len(sorts))
    groups = [list(itertools.compress(values, (codes == number).tolist())) for number in range(len(numbers))]
    parts = [_from_values(group, place) for group in groups]
    return unite(parts, place.hint).take(codes.argsort(kind="stable").argsort())


def _integers(values: list[Any], whole: bool, hint: pa.DataType) -> pa.Array:
    with contextlib.suppress(OverflowError):
        return pa.array(np.fromiter(values, np.int64, len(values))) if whole else pa.array(values, pa.int64())
    with contextlib.suppress(OverflowError):
        return pa.array(values, pa.uint64())
    if pa.types.is_decimal(hint):
        return pa.array(values, hint)
    numbers = list(filter(None, values))
    raise OverflowError(f"no 64-bit integer type reaches from {min(numbers)} to {max(numbers)}")


def _from_scalars(values: list[Any], kind: type, place: _Place) -> pa.Array:
    if kind is Unreadable:
        return pa.concat_arrays(list(map(operator.attrgetter("arrow"), values)))
    if issubclass(kind, np.str_ | np.bytes_):
        return _from_values(list(map(str if issubclass(kind, str) else bytes, values)), place)
    if issubclass(kind, np.generic):
        return _dense(np.array(values), place)
    if issubclass(kind, datetime.datetime):
        zones = set(map(type, map(operator.attrgetter("tzinfo"), values)))
        if _NONE in zones and len(zones) > 1:
            raise TypeError("it mixes times with and without a zone")
        if any(map(getattr, values, itertools.repeat("nanosecond"), itertools.repeat(0))):  # pandas has them
            return pa.array(values, pa.timestamp("ns", pa.array(values[:1]).type.tz))
    array = pa.array(values)
    if issubclass(kind, decimal.Decimal):
        return _with_room(array, values, place.hint)
    return _column(array, place)


def _with_room(array: pa.Array, values: list[decimal.Decimal], hint: pa.DataType) -> pa.Array:
    """Leaves room for larger decimals, and for longer ones unless all have one number of places."""
    kind = array.type
    if pa.types.is_decimal(hint):
        with contextlib.suppress(*CONVERSION_ERRORS):
            return array.cast(hint)
    even = all(map(values[0].same_quantum, values))
    scale = kind.scale if even else max(kind.scale, _SPARE_DECIMALS)
    digits = kind.precision - kind.scale + scale
    return array.cast(pa.decimal128(38, scale) if digits <= 38 else pa.decimal256(76, min(scale, 76 - digits + scale)))


def _from_dicts(values: list[Any], place: _Place) -> pa.Array:
    """A key that only some have is null in the others."""
    keys = dict.fromkeys(end_to_end(values))
    if odd := [key for key in keys if not isinstance(key, str)]:
        raise TypeError(f"a dict's keys must be strings, got {odd[0]!r}")
    fields = {key: _from_values(list(map(operator.methodcaller("get", key), values)), place.field(key)) for key in keys}
    return nested.make_structs(fields, len(values))


def _from_pairs(values: list[Any], hint: pa.DataType) -> pa.Array:
    keys, items = zip(*pairs, strict=True) if (pairs := end_to_end(values)) else ((), ())
    if _NONE in types_of(keys):
        raise TypeError("a map's key cannot be None")
    first = _from_values(list(keys), _Place(hint.key_type, True)) if pairs else pa.nulls(0, hint.key_type)
    second = _from_values(list(items), _Place(hint.item_type, True))
    return pa.MapArray.from_arrays(pa.array(nested.bounds_of(list(map(len, values))), pa.int32()), first, second)


def _from_arrays(arrays: list[NDArray[Any]], place: _Place) -> pa.Array:
    hint = place.hint
    shapes = list(map(operator.attrgetter("shape"), arrays))
    distinct = set(shapes)
    hollow = any(0 in shape for shape in distinct)
    # An empty array has no say: np.array([]) is flat and float64, whatever it stands beside.
    filled = list(filter(operator.attrgetter("size"), arrays)) if hollow else arrays
    if not filled:
        return _from_empty_arrays(arrays, shapes, place)
    dtypes = set(map(operator.attrgetter("dtype"), filled))
    # An array with None for one of its rows has fewer dimensions than the others.
    holed = np.dtype(object) in dtypes and (is_list(hint) or len(set(map(len, distinct))) > 1)
    if () not in distinct and (holed or (is_ragged(hint) and is_ragged(hint.value_type))):
        return _lists(_from_values(end_to_end(arrays), place.inside(in_list=True)), list(map(len, arrays)))
    if len(dtypes) > 1 and any(dtype.kind not in "SU" for dtype in dtypes):
        return _by_sort(arrays, [a.dtype if a.size else filled[0].dtype for a in arrays], place)
    ragged = is_ragged(hint) or isinstance(hint, RaggedTensorType) or (place.in_list and hint == OPEN)
    if len(distinct) == 1 and not (ragged and shapes[0]):
        return _dense(_elements(arrays).reshape(len(arrays), *shapes[0]), place)
    ranks = {len(shape) for shape in distinct if 0 not in shape}
    if len(ranks) > 1 or ranks == {0}:
        raise ValueError(f"its arrays have {' and '.join(map(str, sorted(set(map(len, distinct)))))} dimensions")
    (rank,), tails = ranks, {shape[1:] for shape in distinct if 0 not in shape}
    tail = next(iter(tails)) if len(tails) == 1 else (0,) * (rank - 1)
    if rank == 1 or (is_ragged(hint) and len(tails) == 1):
        items = _dense(_elements(filled).reshape(-1, *tail), place.inside(in_list=True))
        return _lists(
            items, list(map({shape: 0 if 0 in shape else shape[0] for shape in distinct}.__getitem__, shapes))
        )
    flat = _dense(_elements(filled), place.leaf(in_list=True))
    fitted = {shape: shape if len(shape) == rank else (0, *tail) for shape in distinct}
    return ragged_tensors(flat, np.array(list(map(fitted.__getitem__, shapes)), np.int64))


def _elements(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Of arrays of one dtype, end to end. Joining their bytes is several times quicker, where they lie in order."""
    if arrays[0].dtype.kind in "biuf":
        with contextlib.suppress(TypeError):
            return np.frombuffer(bytearray().join(arrays), arrays[0].dtype)  # type: ignore[arg-type]
    return np.concatenate(arrays, axis=None)


def _from_empty_arrays(arrays: list[NDArray[Any]], shapes: list[tuple[int, ...]], place: _Place) -> pa.Array:
    """Other rows will not be empty, so these are ragged. NumPy's default dtype says nothing about theirs."""
    hint, first = place.hint, arrays[0]
    if isinstance(hint, RaggedTensorType):
        fitted = {shape: shape if len(shape) == hint.ndim else (0,) * hint.ndim for shape in set(shapes)}
        return ragged_tensors(pa.nulls(0, hint.value_type), np.array(list(map(fitted.__getitem__, shapes)), np.int64))
    if set(shapes) == {fixed_shape(hint)[0]}:
        return _dense(np.array(arrays), place)
    if hint != OPEN or first.dtype in (np.float64, object) or len(set(map(len, shapes))) > 1:
        return _lists(pa.nulls(0), [0] * len(arrays))
    flat = _dense(first.reshape(-1), place)
    return _lists(flat, [0] * len(arrays)) if first.ndim == 1 else ragged_tensors(flat, np.array(shapes, np.int64))


def _lists(items: pa.Array, lengths: list[int]) -> pa.Array:
    return nested.make_lists(pa.list_(items.type), nested.bounds_of(lengths), items)
