"""Turning finished rows into the batches that a caller receives."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.to_arrow import blank, to_arrow
from dataset_core.arrays.to_numpy import Column, aligned_copy, as_dicts, to_columns, to_rows
from dataset_core.arrays.types import ArraySpec, Spec, fixed_shape, numpy_dtype, spec_of
from dataset_core.errors import SchemaError
from dataset_core.order.outline import Outline, Share
from dataset_core.protos import service_pb2 as pb
from dataset_core.stages.steps import unwrap, wrapped_spec

#: A dict of arrays; a `pyarrow.RecordBatch` on request; a dict of values if the pipeline has no `batch`.
Batch: TypeAlias = Any
BATCH_FORMATS = ("numpy", "arrow")
VALID = "_valid"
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


def finished(outline: Outline, batch: pa.RecordBatch) -> pa.RecordBatch:
    """One batch of a level that gathers whole steps, as its consumer is to see it."""
    if not outline.batching or outline.batching.remainder != "pad":
        batch = batch.slice(0, batch[VALID].true_count).drop_columns(VALID)
    if not outline.bucketing:
        return batch
    for name in outline.bucketing.columns:  # their lists are all of one length, and get a type that says so
        ends = batch[name].offsets
        values = batch[name].values[ends[0].as_py() : ends[-1].as_py()]  # `flatten` takes several times as long
        lists = pa.FixedSizeListArray.from_arrays(values, len(values) // len(batch))
        batch = batch.set_column(batch.schema.get_field_index(name), name, lists)
    return pa.concat_batches([batch])  # aligned, which a slice need not be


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
        leading = (size,) if self.outline.batching else ()
        specs = {field.name: spec_of(field.type, leading) for field in self.output_schema}
        if (bucketing := self.outline.bucketing) and len(self.schema):
            width = bucketing.lengths[0] if len(bucketing.lengths) == 1 else None
            for name in bucketing.columns:
                specs[name] = ArraySpec((*leading, width), numpy_dtype(self.schema.field(name).type.value_type))
        return specs

    def is_ready(self, pieces: Sequence[pa.RecordBatch]) -> bool:
        """Whether they are one piece that needs no copy to align it."""
        if len(pieces) != 1:
            return False
        buffers = filter(None, itertools.chain.from_iterable(map(pa.Array.buffers, pieces[0].columns)))
        return not any(buffer.address % 64 for buffer in buffers if buffer.size >= ALIGNED_FROM_BYTES)

    def gather(self, pieces: Sequence[pa.RecordBatch], steps: int, *, owned: bool = False) -> pa.RecordBatch:
        """The rows of some steps, padded if need be, in memory of their own. `owned` pieces are in such already."""
        rows = pieces[0] if owned and self.is_ready(pieces) else picks.gather(pieces or [self.filler[:0]], None)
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
        parts, one_by_one = picks.slices(rows, size), to_columns if outline.batching else _only_row
        if outline.root.counts == "steps" and (outline.bucketing or self.share.remainder != "pad"):
            if not outline.bucketing and not rows[VALID].false_count:
                parts = picks.slices(rows := rows.drop_columns(VALID), size)
            elif arrow:
                unsquared = Outline(outline.root, outline.batching)
                return (finished(unsquared, part) for part in parts)
            else:
                return (one_by_one(finished(outline, part)) for part in parts)
        if arrow:
            return parts
        try:
            return iter(_split(to_columns(rows), min(size, len(rows)))) if outline.batching else to_rows(rows)
        except SchemaError:  # let the batches before the one at fault through
            return map(one_by_one, parts)


def _only_row(batch: pa.RecordBatch) -> dict[str, Any]:
    return next(to_rows(batch))


def _split(column: Column, size: int) -> Iterable[Any]:
    if isinstance(column, dict):
        return as_dicts(column, [_split(child, size) for child in column.values()])
    batches = column.reshape(len(column) // size, size, *column.shape[1:])
    stride = batches.strides[0]
    if stride >= ALIGNED_FROM_BYTES and column.dtype != object and (stride | column.ctypes.data) % 64:
        return map(aligned_copy, batches)
    return batches
