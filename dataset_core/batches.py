"""Turning the fetched pieces of a chunk into the batches that a caller receives."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.arrays.to_arrow import blank
from dataset_core.arrays.to_numpy import Column, aligned_copy, as_dicts, to_columns, to_rows
from dataset_core.arrays.types import Spec, spec_of
from dataset_core.errors import SchemaError
from dataset_core.order.chunks import Chunk, Deal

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

    def __post_init__(self) -> None:
        if self.deal.remainder == "pad" and VALID in self.schema.names:
            raise SchemaError(f'remainder="pad" adds the column {VALID!r}, which exists already; rename yours')

    @property
    def output_schema(self) -> pa.Schema:
        return self.schema.append(pa.field(VALID, pa.bool_())) if self.deal.remainder == "pad" else self.schema

    def element_spec(self, always_full: bool) -> dict[str, Spec]:
        size = self.deal.size if always_full or self.deal.remainder != "keep" else None
        return {field.name: spec_of(field.type, (size,) if self.batched else ()) for field in self.output_schema}

    def gather(self, chunk: Chunk, pieces: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        """The chunk's rows, padded if need be, in new memory."""
        rows = picks.gather(pieces, chunk.order) if pieces else self._blank(0)
        if self.deal.remainder != "pad":
            return rows
        real, total = len(rows), chunk.steps * self.deal.size
        if real < total:
            rows = pa.concat_batches([rows, self._blank(total - real)])
        return rows.append_column(VALID, pa.array(np.arange(total) < real))

    def split(self, rows: pa.RecordBatch) -> Iterator[Batch]:
        """The batches, each a view of its own part of `rows`."""
        size = self.deal.size
        parts = map(rows.slice, range(0, len(rows), size), itertools.repeat(size))
        if self.batch_format == "arrow":
            return parts
        try:
            if not self.batched:
                return to_rows(rows)
            columns = to_columns(rows)
        except SchemaError:  # let the batches before the one at fault through
            return map(to_columns if self.batched else _only_row, parts)
        return iter([columns] if len(rows) <= size else _split(columns, size))

    def _blank(self, count: int) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays([blank(kind, count) for kind in self.schema.types], schema=self.schema)


def _only_row(batch: pa.RecordBatch) -> dict[str, Any]:
    return next(to_rows(batch))


def _split(column: Column, size: int) -> Iterable[Any]:
    if isinstance(column, dict):
        return as_dicts(column, [_split(child, size) for child in column.values()])
    batches = column.reshape(len(column) // size, size, *column.shape[1:])
    stride = batches.strides[0]
    if stride % 64 and stride >= ALIGNED_FROM_BYTES and column.dtype != object:
        return map(aligned_copy, batches)
    return batches
