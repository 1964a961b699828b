"""Turning finished rows into the batches that a caller receives."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.nested import valid_rows
from dataset_core.arrays.padding import Arrays, Ints, has_padding, padding_of, spec_with_padding
from dataset_core.arrays.to_arrow import blank, to_arrow
from dataset_core.arrays.to_numpy import Column, aligned_copy, as_dicts, to_columns, to_numpy, to_rows
from dataset_core.arrays.types import Spec, fixed_shape, numpy_dtype
from dataset_core.errors import SchemaError
from dataset_core.order.outline import Outline, Share
from dataset_core.protos import service_pb2 as pb
from dataset_core.stages.steps import VALID as VALID
from dataset_core.stages.steps import unwrap, wrapped_spec

#: A dict of arrays; a `pyarrow.RecordBatch` on request; a dict of values if the pipeline has no `batch`.
Batch: TypeAlias = Any
BATCH_FORMATS = ("numpy", "arrow")
ALIGNED_FROM_BYTES = 16 * 1024


def filler_row(schema: pa.Schema, pads: Mapping[str, float]) -> pa.RecordBatch:
    """Zeros and empty values, but for the padding that `pack` was given."""

    def column(field: pa.Field) -> pa.Array:
        shape, inner = fixed_shape(field.type)
        if not (shape and pads.get(field.name) and numpy_dtype(inner).kind in "iuf"):
            return blank(field.type, 1)
        values = to_arrow(np.full((1, *shape), pads[field.name]).astype(numpy_dtype(inner)), field.name, field.type)
        return values if values.type == field.type else values.cast(field.type)

    return pa.RecordBatch.from_arrays(list(map(column, schema)), schema=schema)


def with_valid(schema: pa.Schema) -> pa.Schema:
    if VALID in schema.names:
        raise SchemaError(f"filling up the last step adds the column {VALID!r}, which exists already; rename yours")
    return schema.append(pa.field(VALID, pa.bool_()))


def finished(outline: Outline, rows: pa.RecordBatch, size: int, arrow: bool) -> Iterator[Batch]:
    """The batches in some whole steps, as their consumer is to see them."""
    flags, pads = rows[VALID], outline.batching and outline.batching.remainder == "pad"
    counts, short = np.full(len(rows) // size, size), flags.null_count if pads else flags.true_count < len(rows)
    if short:
        real = valid_rows(flags) if pads else flags.fill_null(False).to_numpy(zero_copy_only=False)
        counts = real.reshape(-1, size).sum(axis=1)
    rows = rows.remove_column(rows.schema.get_field_index(VALID))
    rows = rows.append_column(VALID, flags.fill_null(False) if short else flags) if pads else rows
    if arrow:
        return map(rows.slice, range(0, len(rows), size), counts.tolist())

    def split(field: pa.Field, array: pa.Array, name: str) -> Iterable[Any]:
        if padding_of(field):
            return _split_padded(array, name, size, counts)
        if not has_padding(field):
            return _split(to_numpy(array, name), size, counts if short else None)
        names = field.type.names
        return as_dicts(names, list(map(split, field.type, array.flatten(), (f"{name}.{each}" for each in names))))

    return as_dicts(rows.schema.names, list(map(split, rows.schema, rows.columns, rows.schema.names)))


@dataclass(frozen=True)
class BatchMaker:
    outline: Outline
    share: Share
    batch_format: str
    schema: pa.Schema  # of the rows in the top level's blocks
    filler: pa.RecordBatch

    @classmethod
    def of(cls, outline: Outline, share: Share, batch_format: str, description: pb.Description) -> "BatchMaker":
        schema = pa.ipc.read_schema(pa.py_buffer(description.schema))
        maker = cls(outline, share, batch_format, schema, pa.ipc.open_stream(description.filler).read_next_batch())
        _ = maker.output_schema  # which raises if `_valid` is taken
        return maker

    @property
    def output_schema(self) -> pa.Schema:
        pads, root, schema = self.share.remainder == "pad", self.outline.root, surprises.visible(self.schema)
        if root.counts == "rows":
            return with_valid(schema) if pads else schema
        return schema if pads or root.wrapped or not len(schema) else schema.remove(len(schema) - 1)

    def element_spec(self, always_full: bool) -> dict[str, Spec]:
        if self.outline.root.wrapped:
            return {field.name: wrapped_spec(field.type) for field in self.schema}
        size = self.share.size if always_full or self.share.remainder != "keep" else None
        if (bucketing := self.outline.bucketing) and bucketing.tokens and len(bucketing.lengths) > 1:
            size = None
        leading = (size,) if self.outline.batching else ()
        return {field.name: spec_with_padding(field, leading) for field in self.output_schema}

    def is_ready(self, pieces: Sequence[pa.RecordBatch]) -> bool:
        """Whether they are one piece that needs no copy to align it."""
        if len(pieces) != 1:
            return False
        buffers = filter(None, itertools.chain.from_iterable(map(pa.Array.buffers, pieces[0].columns)))
        large = sorted((each for each in buffers if each.size >= ALIGNED_FROM_BYTES), key=len)
        # Splitting into NumPy batches aligns any array that is askew, so only the largest is worth a copy of all.
        splits = self.batch_format == "numpy" and self.outline.batching and not self.outline.root.wrapped
        return not any(buffer.address % 64 for buffer in (large[-1:] if splits else large))

    def gather(self, pieces: Sequence[pa.RecordBatch], steps: int, *, owned: bool = False) -> pa.RecordBatch:
        """The rows of some steps, padded if need be, in memory of their own. `owned` pieces are in such already."""
        rows = pieces[0] if owned and self.is_ready(pieces) else pa.concat_batches(pieces or [self.filler[:0]])
        if self.share.remainder == "pad" and self.outline.root.counts == "rows":
            real, total = len(rows), steps * self.share.size
            if real < total:
                rows = pa.concat_batches([rows, picks.take(self.filler, np.zeros(total - real, np.int32))])
            rows = rows.append_column(VALID, pa.array(np.arange(total) < real))
        return rows

    def real_rows(self, rows: pa.RecordBatch) -> int:
        """How many were put into these batches, fillers aside."""
        if self.outline.root.wrapped:
            return len(rows) * self.share.size
        filled = self.share.remainder == "pad" or self.outline.root.counts == "steps"
        return int(rows[VALID].true_count if filled else len(rows))

    def split(self, rows: pa.RecordBatch) -> Iterator[Batch]:
        """The batches, each a view of its own part of `rows`."""
        size, arrow, outline = self.share.size, self.batch_format == "arrow", self.outline
        if outline.root.wrapped:
            return (unwrap(rows, row, arrow=arrow) for row in range(len(rows)))
        if (outline.batching or arrow) and surprises.carries(rows.schema):
            if surprises.has_misfits(rows):  # let the batches before the one at fault through
                return itertools.chain.from_iterable(map(self.split, map(surprises.typed, picks.slices(rows, size))))
            rows = surprises.typed(rows)
        if outline.root.counts == "steps" and not outline.batching:
            rows = rows.drop_columns(VALID)
        try:
            return self._batches(rows)
        except SchemaError:  # let the batches before the one at fault through
            return itertools.chain.from_iterable(map(self._batches, picks.slices(rows, size)))

    def _batches(self, rows: pa.RecordBatch) -> Iterator[Batch]:
        size, arrow, outline = self.share.size, self.batch_format == "arrow", self.outline
        if outline.root.counts == "steps" and outline.batching:
            return finished(outline, rows, size, arrow)
        if arrow:
            return picks.slices(rows, size)
        return iter(_split(to_columns(rows), min(size, len(rows)))) if outline.batching else to_rows(rows)


def _split(column: Column, size: int, counts: Ints | None = None) -> Iterable[Any]:
    """With `counts`, only so many rows of each batch."""
    if isinstance(column, dict):
        return as_dicts(column, [_split(child, size, counts) for child in column.values()])
    batches: Any = column.reshape(len(column) // size, size, *column.shape[1:])
    stride = batches.strides[0]
    if counts is not None:
        batches = map(operator.getitem, batches, map(slice, counts.tolist()))
    if stride >= ALIGNED_FROM_BYTES and column.dtype != object and (stride | column.ctypes.data) % 64:
        return map(aligned_copy, batches)
    return batches  # type: ignore[no-any-return]


def _split_padded(array: pa.Array, name: str, size: int, counts: Ints) -> Iterator[NDArray[Any]]:
    values, shapes, _ = Arrays.of(array, name)
    starts = np.append(0, shapes.prod(axis=1).cumsum())[:-1:size]
    shapes = np.column_stack([counts, shapes[::size]])
    sizes = shapes.prod(axis=1)
    askew = (sizes * values.itemsize >= ALIGNED_FROM_BYTES) & (values.dtype != object)
    askew &= (starts * values.itemsize + values.ctypes.data) % 64 > 0

    def batch(start: int, count: int, shape: list[int], copy: bool) -> NDArray[Any]:
        view = values[start : start + count].reshape(shape)
        return aligned_copy(view) if copy else view

    return map(batch, starts.tolist(), sizes.tolist(), shapes.tolist(), askew.tolist())
