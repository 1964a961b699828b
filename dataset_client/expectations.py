"""`output_types` and `output_shapes`: what a trainer expects, held against the dataset's spec."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from dataset_core import checks
from dataset_core.arrays.types import ArraySpec, Spec, fixed_shape, numpy_dtype
from dataset_core.errors import SchemaError

T = TypeVar("T")
Expected = Mapping[str, Any] | Sequence[Any] | None


class Expectations:
    """Each is a dict by column, or a list in column order. Structs count as their fields."""

    def __init__(self, types: Expected, shapes: Expected) -> None:
        self._types = _parse("output_types", types, _dtype)
        self._shapes = _parse("output_shapes", shapes, _shape)

    def check(self, spec: Mapping[str, Spec]) -> None:
        columns: dict[str, ArraySpec] = dict(_leaves(spec))
        for name, dtype in _by_column("output_types", self._types, list(columns)).items():
            if dtype != columns[name].dtype:
                raise SchemaError(f"output_types expects {dtype} for column {name!r}, which is {columns[name].dtype}")
        for name, shape in _by_column("output_shapes", self._shapes, list(columns)).items():
            actual = columns[name].shape
            if shape is not None and (
                len(shape) != len(actual) or any(a not in (None, b) for a, b in zip(shape, actual, strict=True))
            ):
                raise SchemaError(
                    f"output_shapes expects {shape} for column {name!r}, which is {actual}. The first size is "
                    'the batch; None is one that varies, as the last batch does unless remainder="drop" or "pad".'
                )


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        yield from (_leaves(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)])


def _parse(option: str, given: Expected, leaf: Callable[[Any], T]) -> dict[str, T] | list[T] | None:
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {name: leaf(value) for name, value in _leaves(given)}
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise TypeError(f"{option} must be a dict by column or a list in column order, got {given!r}")
    return [leaf(value) for value in given]


def _by_column(option: str, given: dict[str, T] | list[T] | None, names: list[str]) -> dict[str, T]:
    if isinstance(given, list):
        if len(given) != len(names):
            raise SchemaError(f"{option} has {len(given)} entries for the columns {names}")
        return dict(zip(names, given, strict=True))
    if unknown := [name for name in given or () if name not in names]:
        raise SchemaError(f"{option} names {unknown}, but the columns are {names}")
    return given or {}


def _dtype(value: Any) -> np.dtype[Any]:
    if isinstance(value, pa.DataType):
        return numpy_dtype(fixed_shape(value)[1])
    try:
        dtype: np.dtype[Any] = np.dtype(value)
    except TypeError:
        raise TypeError(f"each of output_types must be a NumPy or Arrow type, got {value!r}") from None
    return np.dtype(object) if dtype.kind in "STU" else dtype


def _shape(value: Any) -> tuple[int | None, ...] | None:
    if value is None:
        return None
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise TypeError(f"each of output_shapes must be a tuple of sizes, got {value!r}")
    return tuple(None if size in (None, -1) else checks.integer("each size of output_shapes", size) for size in value)
