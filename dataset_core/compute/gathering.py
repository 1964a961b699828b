"""Bringing the input rows of an upper block together."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.picks import Part, Rows
from dataset_core.order.blocks import Block
from dataset_core.order.cursor import Sink
from dataset_core.order.outline import Bucketing
from dataset_core.order.permutations import ROW_BITS, Refs
from dataset_core.order.windows import BUCKET_SHIFT, FILLER
from dataset_core.stages.bucketing import as_steps

Piece = tuple[Block, Rows]
#: Gives those pieces that are stored within reach. They need stay valid only until the block is computed.
Fetch = Callable[[Sequence[Piece]], Sequence[Part | None]]
#: Gives them all, and computes what it must.
Get = Callable[[Sequence[Piece]], list[Part]]


def in_order_of(schema: pa.Schema, batch: pa.RecordBatch) -> pa.RecordBatch:
    """The inputs of `mix` and `concat` may have their columns in other orders."""
    return (
        batch
        if batch.schema.equals(schema, check_metadata=surprises.carries(schema))
        else surprises.arranged(batch, schema)
    )


class Gathering:
    """The rows that a cursor has listed. Pieces that are `borrowed` are always copied."""

    def __init__(self, sink: Sink, get: Get, *, borrowed: bool = True) -> None:
        self.blocks, self._get, self._borrowed = list(sink.blocks), get, borrowed
        only = sink.parts[0] if len(sink.parts) == 1 else None
        self._refs: range | Refs = only if isinstance(only, range) else sink.refs()

    def origin(self, row: int) -> tuple[Block, int] | None:
        number, place = divmod(int(self._refs[row]) & FILLER, 1 << ROW_BITS)
        return (self.blocks[number], place) if number < len(self.blocks) else None

    def rows(self, start: int, stop: int) -> pa.RecordBatch:
        """In memory that the stages may change."""
        return self._gather(self._refs[start:stop], None)

    def at(self, places: Refs) -> pa.RecordBatch:
        refs = self._refs
        return self._gather(places + refs.start if isinstance(refs, range) else refs[places], None)

    def steps(self, start: int, stop: int, filler: pa.RecordBatch, bucketing: Bucketing | None) -> pa.RecordBatch:
        refs = np.asarray(self._refs[start:stop])
        valid = refs & FILLER != FILLER
        rows = self._gather(np.where(valid, refs & FILLER, len(self.blocks) << ROW_BITS), filler)
        return as_steps(rows, valid, refs >> BUCKET_SHIFT, bucketing)

    def _gather(self, refs: range | Refs, filler: pa.RecordBatch | None) -> pa.RecordBatch:
        if isinstance(refs, range):
            number, row = divmod(refs.start, 1 << ROW_BITS)
            picked = picks.Picks([(number, range(row, row + len(refs)))], None)
        else:
            picked = picks.group(refs)
        pieces = self._get([(self.blocks[number], rows) for number, rows in picked.pieces if number < len(self.blocks)])
        if filler is not None and len(pieces) < len(picked.pieces):
            pieces.append(Part(filler, picked.pieces[-1][1]))
        if len(pieces) == 1 and picked.order is None and filler is None and not self._borrowed:
            return picks.cut(*pieces[0])
        return picks.gather(pieces, picked.order)
