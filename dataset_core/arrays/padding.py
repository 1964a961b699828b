"""Columns of arrays whose shapes differ from row to row, and filling them up."""

import itertools
import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import nested
from dataset_core.arrays.casts import cast, ragged_tensors
from dataset_core.arrays.to_arrow import to_arrow
from dataset_core.arrays.to_numpy import to_numpy
from dataset_core.arrays.types import (
    ArraySpec,
    RaggedTensorType,
    Spec,
    has_fields,
    is_list,
    is_ragged,
    nested_lists,
    numpy_dtype,
    spec_of,
)

Ints = NDArray[np.int64]
#: Of one row. None is a size that varies.
Shape = tuple[int | None, ...]

_LONG_RUN = 2048  # values, beyond which slicing a run out costs less than a flag for each
_MARK = b"dataset_service.padded"
_BLANKS = {pa.null(): None, pa.string(): "", pa.large_string(): "", pa.binary(): b"", pa.large_binary(): b""}


def axes_of(kind: pa.DataType) -> tuple[Shape, pa.DataType]:
    """The shape that a type gives its rows, and the type of their elements."""
    if isinstance(kind, RaggedTensorType):
        return (None,) * kind.ndim, kind.value_type
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape), kind.value_type
    if not is_list(kind):
        return (), kind
    shape, element = axes_of(kind.value_type)
    return (None if is_ragged(kind) else kind.list_size, *shape), element


def can_pad(kind: pa.DataType) -> bool:
    shape, element = axes_of(kind)
    return bool(shape) and (numpy_dtype(element).kind != "O" or element in _BLANKS)


def type_for(element: pa.DataType, shape: Shape) -> pa.DataType:
    return RaggedTensorType(element, len(shape)) if None in shape[1:] else nested_lists(element, shape)


def padded_field(name: str, kind: pa.DataType, shape: Shape, spare: tuple[int, ...] = ()) -> pa.Field:
    """Says that the rows of a batch all have one shape, like `shape`. It is `spare` where no row tells."""
    return pa.field(name, kind, metadata={_MARK: json.dumps([shape, spare])})


def padding_of(field: pa.Field) -> tuple[Shape, tuple[int, ...]] | None:
    """What `padded_field` was given."""
    if not field.metadata or _MARK not in field.metadata:
        return None
    shape, spare = json.loads(field.metadata[_MARK])
    return tuple(shape), tuple(spare)


def has_padding(field: pa.Field) -> bool:
    return bool(padding_of(field)) or (has_fields(field.type) and any(map(has_padding, field.type)))


def spec_with_padding(field: pa.Field, leading: Shape) -> Spec:
    if padding := padding_of(field):
        return ArraySpec(leading + padding[0], numpy_dtype(axes_of(field.type)[1]))
    if has_fields(field.type):
        return {each.name: spec_with_padding(each, leading) for each in field.type}
    return spec_of(field.type, leading)


def lengths_of(array: pa.Array) -> Ints:
    """Of lists. A null counts as an empty one."""
    if pa.types.is_fixed_size_list(array.type):
        lengths = np.full(len(array), array.type.list_size)
    else:
        lengths = np.diff(array.offsets.to_numpy()).astype(np.int64)
    return lengths * nested.valid_rows(array) if array.null_count else lengths


class Arrays(NamedTuple):
    """The elements of all rows end to end, and each row's shape."""

    values: NDArray[Any]
    shapes: Ints
    element: pa.DataType

    @classmethod
    def of(cls, array: pa.Array, name: str, pad: float = 0) -> "Arrays":
        """A null is an empty array. Uneven lists within a row are filled up to its longest with `pad`."""
        kind, (shape, element) = array.type, axes_of(array.type)
        values: Any
        if isinstance(kind, RaggedTensorType):
            values = to_numpy(array.storage.flatten()[0].flatten(), name)
            sizes = nested.list_parts(array.storage.field("shape"))[1].fill_null(0).to_numpy().reshape(-1, kind.ndim)
            return cls(values, sizes * nested.valid_rows(array)[:, None], element)
        shapes = np.tile(np.array([size or 0 for size in shape], np.int64), (len(array), 1))
        if isinstance(kind, pa.FixedShapeTensorType):
            shapes[:, 0] *= nested.valid_rows(array)
            values = to_numpy(array.drop_null(), name)
            return cls(values.reshape(-1), shapes, element)
        shapes[:, 0] = lengths = lengths_of(array)
        if None not in shape[1:]:
            values = to_numpy(array.flatten(), name)
            return cls(values.reshape(-1), shapes, element)
        items, filled = cls.of(array.flatten(), name, pad), np.flatnonzero(lengths)
        shapes[filled, 1:] = np.maximum.reduceat(items.shapes, (lengths.cumsum() - lengths)[filled])
        return cls(items.padded(shapes[:, 1:].repeat(lengths, axis=0), pad).values, shapes, element)

    def truncated(self, most: int) -> "Arrays":
        """Along the first axis."""
        shapes = self.shapes.copy()
        if shapes[:, 0].max() <= most:
            return self
        shapes[:, 0] = np.minimum(shapes[:, 0], most)
        kept = shapes.prod(axis=1)
        runs = np.column_stack([kept, self.shapes.prod(axis=1) - kept])
        return self._replace(values=self.values[_first_of_each(runs)], shapes=shapes)

    def padded(self, shapes: Ints, pad: float) -> "Arrays":
        """Each row filled up to its entry in `shapes`, at the end of each axis."""
        values, gaps = self.values, shapes - self.shapes
        for axis in np.flatnonzero(gaps.any(axis=0))[::-1].tolist():
            runs = np.column_stack([self.shapes[:, axis], gaps[:, axis]]) * shapes[:, axis + 1 :].prod(1, keepdims=True)
            values = _spread(values, runs.repeat(self.shapes[:, :axis].prod(1), axis=0), _BLANKS.get(self.element, pad))
        return Arrays(values, shapes, self.element)

    def as_arrow(self, kind: pa.DataType, name: str) -> pa.Array:
        """`kind` is one that `type_for` gave for a shape which they all have."""
        shape, element = axes_of(kind)
        flat = cast(to_arrow(self.values, name, element), element)
        if isinstance(kind, RaggedTensorType):
            return ragged_tensors(flat, self.shapes)
        bounds, later = np.append(0, self.shapes[:, 0].cumsum()), [size or 0 for size in shape[1:]]
        return nested.make_lists(kind, bounds, nested.fixed_lists(flat, (bounds[-1], *later)))


def _first_of_each(runs: Ints) -> nested.Flags:
    """Flags for pairs of runs that lie end to end, true in the first of each pair."""
    return np.tile([True, False], len(runs)).repeat(runs.reshape(-1))


def _spread(values: NDArray[Any], runs: Ints, pad: Any) -> NDArray[Any]:
    """Each pair in `runs` is a number of the values, and how much padding follows them."""
    total = int(runs.sum())
    if values.dtype == object:
        spread = np.empty(total, object)
    else:  # Arrow's pool reuses its pages
        spread = np.frombuffer(pa.allocate_buffer(total * values.itemsize), np.uint8).view(values.dtype)
    if total > _LONG_RUN * len(runs):
        parts = np.split(values, runs[:-1, 0].cumsum())
        gaps = map(np.full(runs[:, 1].max(), pad, values.dtype).__getitem__, map(slice, runs[:, 1].tolist()))
        return np.concatenate([*itertools.chain.from_iterable(zip(parts, gaps, strict=True))], out=spread)
    spread[...] = pad
    spread[_first_of_each(runs)] = values
    return spread
