"""Sources whose rows travel with the pipeline."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks
from dataset_core.arrays.casts import recast
from dataset_core.arrays.types import plain_schema
from dataset_core.order.permutations import ROW_BITS
from dataset_core.sources.base import IndexedSource, Listing, Split


@dataclass(frozen=True)
class RangeSource(IndexedSource):
    name = "range"

    values: range

    def inspect(self) -> Listing:
        return Listing(pa.schema([("id", pa.int64())]), [Split(len(self.values))], repr(self.values))

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        ids = self.values.start + places * self.values.step
        column = pa.Array.from_buffers(pa.int64(), len(ids), [None, pa.py_buffer(ids)])
        return pa.RecordBatch.from_arrays([column], schema=schema)


@dataclass(frozen=True, eq=False)
class TableSource(IndexedSource):
    """Holds its own copy of the rows, as an Arrow IPC stream."""

    name = "table"

    stream: pa.Buffer

    @classmethod
    def of(cls, table: pa.Table) -> "TableSource":
        schema = plain_schema(table.schema)
        table = pa.Table.from_arrays(list(map(recast, table.columns, schema.types)), schema=schema)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            # Many small chunks would slow every read; one large one could overflow 32-bit offsets.
            writer.write_table(table.combine_chunks() if table.nbytes < 1 << 30 else table)
        return cls(sink.getvalue())

    def inspect(self) -> Listing:
        table = pa.ipc.open_stream(self.stream).read_all()
        return Listing(table.schema, [Split(table.num_rows)], hashlib.sha256(self.stream).hexdigest())

    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        batches = list(pa.ipc.open_stream(self.stream))
        places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        starts = np.cumsum([0, *map(len, batches)])
        owners = np.searchsorted(starts, places, side="right") - 1
        picked = picks.group(owners << ROW_BITS | places - starts[owners])
        return picks.gather([picks.Part(batches[i], some) for i, some in picked.pieces], picked.order)
