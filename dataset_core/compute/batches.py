"""Turning the fetched pieces of a chunk into the batches that a caller receives."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.to_arrow import blank
from dataset_core.arrays.to_numpy import Column, aligned_copy, as_dicts, to_columns, to_rows
from dataset_core.arrays.types import ArraySpec, Spec, numpy_dtype, spec_of
from dataset_core.errors import SchemaError
from dataset_core.order.chunks import Chunk, Deal
from dataset_core.order.outline import Bucketing
from dataset_core.stages.sequences import padded

#: A dict of arrays; a `pyarrow.RecordBatch` on request; a dict of values if the pipeline has no `batch`.
Batch: TypeAlias = Any
BATCH_FORMATS = ("numpy", "arrow")
VALID = "_valid"
ALIGNED_FROM_BYTES = 16 * 1024


@dataclass(frozen=True)
class BatchMaker:
    schema: pa.Schema
    deal: Deal
    batched: bool
    batch_format: str
    bucketing: Bucketing | None = None

    def __post_init__(self) -> None:
        if self.deal.remainder == "pad" and VALID in self.schema.names:
            raise SchemaError(f'remainder="pad" adds the column {VALID!r}, which exists already; rename yours')

    @property
    def output_schema(self) -> pa.Schema:
        schema = surprises.visible(self.schema)
        return schema.append(pa.field(VALID, pa.bool_())) if self.deal.remainder == "pad" else schema

    def element_spec(self, always_full: bool) -> dict[str, Spec]:
        size = self.deal.size if always_full or self.deal.remainder != "keep" else None
        leading = (size,) if self.batched else ()
        specs = {field.name: spec_of(field.type, leading) for field in self.output_schema}
        if self.bucketing and len(self.schema):
            width = self.bucketing.lengths[0] if len(self.bucketing.lengths) == 1 else None
            for name in self.bucketing.columns:
                specs[name] = ArraySpec((*leading, width), numpy_dtype(self.schema.field(name).type.value_type))
        return specs

    def is_ready(self, chunk: Chunk, pieces: Sequence[pa.RecordBatch]) -> bool:
        """Whether the chunk is one piece that needs no copy to put it in order or to align it."""
        if len(pieces) != 1 or chunk.order is not None:
            return False
        buffers = filter(None, itertools.chain.from_iterable(map(pa.Array.buffers, pieces[0].columns)))
        return not any(buffer.address % 64 for buffer in buffers if buffer.size >= ALIGNED_FROM_BYTES)

    def gather(self, chunk: Chunk, pieces: Sequence[pa.RecordBatch], *, owned: bool = False) -> pa.RecordBatch:
        """The chunk's rows, padded if need be, in memory of their own. `owned` pieces are in such already."""
        if owned and self.is_ready(chunk, pieces):
            rows = pieces[0]
        else:
            rows = picks.gather(pieces, chunk.order) if pieces else self._blank(0)
        if self.deal.remainder == "pad":
            real, total = len(rows), chunk.steps * self.deal.size
            if real < total:
                rows = pa.concat_batches([rows, self._blank(total - real)])
            rows = rows.append_column(VALID, pa.array(np.arange(total) < real))
        if self.bucketing:
            widths = np.take(self.bucketing.lengths, chunk.buckets).repeat(self.deal.size)[: len(rows)]
            for name in self.bucketing.columns:
                place = rows.schema.get_field_index(name)
                rows = rows.set_column(place, rows.field(place), padded(rows[name], name, widths, self.bucketing.pad))
        return rows

    def split(self, rows: pa.RecordBatch) -> Iterator[Batch]:
        """The batches, each a view of its own part of `rows`."""
        size = self.deal.size
        if (self.batched or self.batch_format == "arrow") and surprises.carries(rows.schema):
            if surprises.has_misfits(rows):  # let the batches before the one at fault through
                return itertools.chain.from_iterable(map(self.split, map(surprises.typed, picks.slices(rows, size))))
            rows = surprises.typed(rows)
        parts = picks.slices(rows, size)
        if self.batch_format == "arrow":
            return parts
        if self.bucketing:
            return map(to_columns if self.batched else _only_row, map(self._squared, parts))
        try:
            if not self.batched:
                return to_rows(rows)
            columns = to_columns(rows)
        except SchemaError:  # let the batches before the one at fault through
            return map(to_columns if self.batched else _only_row, parts)
        return iter(_split(columns, min(size, len(rows))))

    def _squared(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Gives the padded columns, whose lists are all of one length, a type that says so."""
        for name in self.bucketing.columns if self.bucketing else ():
            ends = batch[name].offsets
            values = batch[name].values[ends[0].as_py() : ends[-1].as_py()]  # `flatten` takes several times as long
            lists = pa.FixedSizeListArray.from_arrays(values, len(values) // len(batch))
            batch = batch.set_column(batch.schema.get_field_index(name), name, lists)
        return pa.concat_batches([batch])  # aligned, which a slice need not be

    def _blank(self, count: int) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([blank(kind, count) for kind in self.schema.types], schema=self.schema)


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
