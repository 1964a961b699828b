"""Dealing a stream out as batches. A chunk is the batches that one consumer fetches at once.

The stream is cut into steps of one batch for each consumer. Every consumer walks all of each step and
keeps its own batch, so they agree on the number of steps and on the position without talking.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dataset_core.arrays import picks
from dataset_core.arrays.picks import Refs, Rows
from dataset_core.errors import CheckpointError
from dataset_core.order import stream
from dataset_core.order.blocks import BlockId, handy_rows
from dataset_core.order.buckets import BUCKET_SHIFT
from dataset_core.order.cursor import Context, Counted, Cursor, Ledger, State
from dataset_core.order.outline import Outline
from dataset_core.protos import service_pb2 as pb

CHUNK_ROWS = 1 << 18
# Listing other consumers' rows and dropping them is cheaper than stepping over so few.
_SMALL_GAP = 4096


@dataclass(frozen=True)
class Deal:
    """One consumer's share of each step."""

    size: int
    remainder: str
    index: int
    consumers: int

    @classmethod
    def of(cls, outline: Outline, index: int = 0, consumers: int = 1) -> "Deal":
        batching = outline.batching
        if consumers > 1 and (batching is None or batching.remainder == "keep"):
            raise ValueError(
                f"with num_consumers={consumers}, every consumer needs a full batch at every step: "
                'end the pipeline with batch(n, remainder="drop") or batch(n, remainder="pad")'
            )
        if batching is None:
            return cls(1, "keep", index, consumers)
        return cls(batching.per_consumer(consumers), batching.remainder, index, consumers)

    @property
    def step(self) -> int:
        return self.size * self.consumers

    def steps_in(self, rows: int) -> int:
        return rows // self.step if self.remainder == "drop" else -(-rows // self.step)


@dataclass(frozen=True, eq=False)
class Chunk:
    pieces: list[tuple[Counted, Rows]]
    order: Refs | None
    steps: int
    start_row: int
    first_step_rows: int
    skipped: int
    after_first_step: Cursor
    buckets: Sequence[int] = ()  # under bucket_by_length, the widest one in each step

    def state_after(self, steps: int, deal: Deal) -> State:
        """The position once this many of its batches, one or more, are delivered."""
        cursor, rest = copy.deepcopy(self.after_first_step), (steps - 1) * deal.step
        if rest:
            cursor.advance(rest, None)
        row = self.start_row + self.first_step_rows + rest
        return {"row": row, "skipped": self.skipped, "cursor": cursor.state()}


class Chunker:
    def __init__(
        self, outline: Outline, scans: list[pb.ScanInfo], ledger: Ledger, deal: Deal, epoch: int, copies: bool
    ) -> None:
        self.context = Context(ledger, scans, outline.skip_budget, deal.step)
        self._bucketed = outline.bucketing is not None
        self._root, self._deal, self._epoch, self._copies = outline.root, deal, epoch, copies
        self.cursor = self._new_cursor()
        self.row = 0
        self.dropped = 0
        row_bytes = max(1.0, *(info.row_bytes for info in scans))
        rows = min(CHUNK_ROWS, handy_rows(row_bytes))
        self.chunk_steps = max(1, math.ceil(rows / deal.size))

    def _new_cursor(self) -> Cursor:
        if self._copies:
            return stream.Copies(self._root, self.context, self._epoch)
        return stream.build(self._root, self.context, 0, self._epoch)

    def state(self) -> State:
        return {"row": self.row, "skipped": self.context.skipped, "cursor": self.cursor.state()}

    def restore(self, state: State | None) -> None:
        """Goes to a saved position, or to the start."""
        self.cursor, self.row, self.context.skipped = self._new_cursor(), 0, 0
        self.context.replaying = False
        if state is not None:
            try:
                self.cursor.restore(state["cursor"])
                self.row, self.context.skipped = state["row"], state["skipped"]
            except (LookupError, TypeError, ValueError) as error:
                raise CheckpointError(f"the saved position is damaged ({error!r}); use another") from error

    def in_use(self) -> list[BlockId]:
        """The blocks that the chunk being dealt, or the cursor, has rows from."""
        return [counted.block for counted in (*self.context.blocks, *self.cursor.in_use())]

    def skip_to(self, row: int) -> None:
        if row > self.row:
            self.row += self.cursor.advance(row - self.row, None)

    def next(self, stop_row: int | None = None) -> Chunk | None:
        """One step, waiting if need be, and as many more as need no wait. None at the end."""
        deal, start = self._deal, self.row
        sink: list[Refs] = []
        buckets: list[int] = []
        first_rows = self._whole_steps(1, sink, buckets) if self._bucketed else self._step(sink)
        if deal.steps_in(first_rows) == 0:
            self.dropped += first_rows
            self.context.clear()
            return None
        most = (self.chunk_steps - 1) * deal.step
        most = most if stop_row is None else max(0, min(most, stop_row - self.row))
        more = min(self.cursor.reach(most), most) // deal.step
        after_first = copy.deepcopy(self.cursor)
        if deal.step - deal.size > _SMALL_GAP and not self._bucketed:
            for _ in range(more):
                self._step(sink)
        elif more:
            more = min(more, max(1, 4 * CHUNK_ROWS // deal.step))
            self._whole_steps(more, sink, buckets)
        picked = picks.group(_join(sink))
        pieces = [(self.context.blocks[slot], rows) for slot, rows in picked.pieces]
        self.context.clear()
        return Chunk(pieces, picked.order, 1 + more, start, first_rows, self.context.skipped, after_first, buckets)

    def _whole_steps(self, steps: int, sink: list[Refs], buckets: list[int]) -> int:
        """Lists every consumer's rows and keeps this one's. Only a single step may come up short."""
        deal = self._deal
        parts: list[Refs] = []
        moved = self.cursor.advance(steps * deal.step, parts)
        self.row += moved
        everyone = _join(parts).reshape(steps, -1)
        if self._bucketed and moved:
            buckets += (everyone.max(axis=1) >> BUCKET_SHIFT).tolist()
            everyone &= (1 << BUCKET_SHIFT) - 1
        sink.append(everyone[:, deal.index * deal.size : (deal.index + 1) * deal.size].reshape(-1))
        return moved

    def _step(self, sink: list[Refs]) -> int:
        deal, moved = self._deal, 0
        before = deal.index * deal.size
        for count, target in ((before, None), (deal.size, sink), (deal.step - before - deal.size, None)):
            moved += self.cursor.advance(count, target) if count else 0
        self.row += moved
        return moved


def _join(parts: list[Refs]) -> Refs:
    return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts])
