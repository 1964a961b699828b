"""Python values that a function has made, before they are stored or in place of that."""

import array
import collections
import copy
import datetime
import decimal
import itertools
import operator
import pickle
from collections.abc import Container, Mapping
from typing import Any

import cloudpickle
import numpy as np
import pyarrow as pa

from dataset_core.arrays.libraries import is_array_type, is_instance
from dataset_core.arrays.to_arrow import OPEN, end_to_end, to_arrow, types_of
from dataset_core.arrays.to_numpy import to_values
from dataset_core.arrays.types import PickledType, is_list
from dataset_core.arrays.unreadable import Unreadable
from dataset_core.errors import SchemaError

_TIMES = (datetime.date, datetime.datetime, datetime.time, datetime.timedelta)
#: The types whose values never change, and which Arrow has too.
ATOMS = frozenset(
    {type(None), bool, int, float, str, bytes, decimal.Decimal, *_TIMES, *np.sctypeDict.values()} - {np.void}
)
_BUFFERS = (bytearray, set, array.array, collections.deque)


def snapshot(value: Any, given: Container[int] = ()) -> Any:
    """The value as it is now, since its maker may fill the same buffer again for the next row.

    Its type stays. What the function was `given`, by id, is not its buffer. Objects of unknown types are not copied.
    """
    kind = type(value)
    if kind is np.ndarray:
        return value if given and (id(value.base) in given or id(value) in given) else value.copy()
    if kind is dict:
        copied = value.copy()
        for key, item in value.items():
            if type(item) not in ATOMS:
                copied[key] = snapshot(item, given)
        return copied
    if kind is list or kind is tuple:
        # A list of token ids is judged by its ends, which saves a pass over them all.
        flat = not value or (value[0] is not None and type(value[0]) in ATOMS and type(value[-1]) is type(value[0]))
        return value[:] if flat else kind([snapshot(item, given) for item in value])
    return value if kind in ATOMS or id(value) in given else _other_snapshot(value, given)


def _other_snapshot(value: Any, given: Container[int]) -> Any:
    if is_instance(value, "torch", "Tensor"):
        return value.clone()
    if is_instance(value, "PIL.Image", "Image"):  # one that was opened from a file is no buffer, and may not be decoded
        return value if is_instance(value, "PIL.ImageFile", "ImageFile") else value.copy()
    if isinstance(value, dict | collections.UserDict):
        value = copy.copy(value)
        for key, item in list(value.items()):
            if (kept := snapshot(item, given)) is not item:
                value[key] = kept
        return value
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(snapshot(item, given) for item in value)
    if isinstance(value, memoryview):
        return value.tobytes()
    changeable = isinstance(value, _BUFFERS) or (is_array_type(type(value)) and not isinstance(value, Unreadable))
    return copy.copy(value) if changeable else value


def is_plain(values: list[Any], kind: pa.DataType) -> bool:
    """Whether a row function would get the same back from Arrow, but for the documented forms of lists."""
    kinds = types_of(values) - ATOMS
    if (
        not kinds
        or kinds <= {np.ndarray, np.memmap, Unreadable}
        or isinstance(kind, pa.JsonType)
        or pa.types.is_map(kind)
    ):
        return True
    values = list(itertools.compress(values, map((kinds - {np.ndarray}).__contains__, map(type, values))))
    if kinds <= {list, tuple, np.ndarray}:
        return is_plain(end_to_end(values), kind.value_type if is_list(kind) else OPEN)
    if kinds != {dict}:
        return False
    # A struct would give each dict the keys of all the others.
    fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else dict.fromkeys(values[0], OPEN)
    return all(map(fields.keys().__eq__, map(dict.keys, values))) and all(
        is_plain(list(map(operator.itemgetter(key), values)), inner) for key, inner in fields.items()
    )


def in_row_form(value: Any) -> Any:
    """A value that has not been through Arrow, with its lists as they would come back from there."""
    if type(value) is dict:
        return dict(zip(value, map(in_row_form, value.values()), strict=True))
    if type(value) not in (list, tuple):
        return value
    if is_plain([value], OPEN):
        try:
            return to_values(to_arrow([value], ""), "")[0]
        except SchemaError:
            pass
    return type(value)(in_row_form(item) if isinstance(item, Mapping) else item for item in value)


def to_pickles(values: list[Any], name: str, kind: PickledType) -> pa.Array:
    try:
        pickles = [None if value is None else cloudpickle.dumps(value) for value in values]
    except Exception as error:
        raise SchemaError(
            f"column {name!r} cannot be sent to the next function: {error}. Yield what it is made from, and make it in "
            "a `map`."
        ) from error
    return pa.ExtensionArray.from_storage(kind, pa.array(pickles, kind.storage_type))


def from_pickles(column: pa.Array) -> list[Any]:
    return list(map(pickle.loads, column.storage.fill_null(pickle.dumps(None)).to_pylist()))
