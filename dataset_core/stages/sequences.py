"""What the stages on sequences share: list columns of numbers, and the values that pad them."""

import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.padding import axes_of, can_pad
from dataset_core.arrays.types import is_list, numpy_dtype
from dataset_core.errors import SchemaError

#: One value for every column, or a value for some of them; the others get 0.
Padding: TypeAlias = float | Mapping[str, float]


def checked_padding(pad: object) -> Padding:
    def number(value: object) -> float:
        if not isinstance(value, numbers.Real):
            raise TypeError(f"pad must be a number, or a dict from column name to number, got {pad!r}")
        return int(value) if isinstance(value, numbers.Integral) else float(value)

    return {name: number(pad[name]) for name in sorted(pad)} if isinstance(pad, Mapping) else number(pad)


def pad_of(pad: Padding, name: str) -> float:
    return pad.get(name, 0) if isinstance(pad, Mapping) else pad


def check_arrays(stage: str, fields: list[pa.Field], pad: Padding, advice: str = "", *, flat: bool = False) -> None:
    """Each must hold arrays of a type that its padding fits; if `flat`, lists of numbers."""
    names = [field.name for field in fields]
    if isinstance(pad, Mapping) and (unknown := pad.keys() - set(names)):
        raise SchemaError(f"{stage}: pad= names {sorted(unknown)}, but the columns to pad are {names}")
    for field in fields:
        shape, element = axes_of(field.type)
        if shape and pa.types.is_null(element):
            continue  # a sample of nothing but empty lists
        dtype, value = numpy_dtype(element), pad_of(pad, field.name)
        if not (is_list(field.type) and len(shape) == 1 and dtype.kind in "biuf" if flat else can_pad(field.type)):
            raise SchemaError(f"{stage}: column {field.name!r} is {field.type}, not a list of numbers.{advice}")
        with np.errstate(all="ignore"):
            if dtype.kind in "biu" and np.array(value).astype(dtype).item() != value:
                raise SchemaError(f"{stage}: pad={value} does not fit column {field.name!r}, which holds {dtype}")


def check_added(stage: str, schema: pa.Schema, names: list[str]) -> None:
    if taken := [name for name in names if name in schema.names]:
        raise SchemaError(f"{stage} adds the column {taken[0]!r}, which exists already; rename yours")


def values_of(array: pa.Array, name: str) -> NDArray[Any]:
    """All the lists, end to end."""
    values = array.flatten()
    if values.null_count:
        raise SchemaError(f"a list in column {name!r} holds a null. Fill it or filter its row out first.")
    return values.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def counting_up(lengths: NDArray[np.int64], dtype: type[np.signedinteger[Any]] = np.int64) -> NDArray[Any]:
    """`arange(n)` for each n, end to end."""
    counts = np.arange(lengths.sum(), dtype=dtype)
    counts -= np.repeat((lengths.cumsum() - lengths).astype(dtype), lengths)
    return counts
