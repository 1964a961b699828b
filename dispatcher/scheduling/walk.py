"""One cursor's way through an epoch, kept as ranges of finished blocks."""

import bisect
import functools
import json
import operator
from dataclasses import dataclass
from typing import cast

from dataset_core.errors import to_failure
from dataset_core.order.blocks import Block, Known, State, to_wire
from dataset_core.order.cursor import Cursor, Sink, tally
from dataset_core.order.cutting import OVERRUN
from dataset_core.order.permutations import ROW_BITS
from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.ledger import Entry, Ledger
from dispatcher.scheduling.levels import Levels

_ROW, _BYTES = operator.attrgetter("row"), operator.attrgetter("bytes_before")


@dataclass(eq=False)
class Mark:
    """A place from which the top cursor can be walked again, as far as the next mark."""

    row: int
    state: State | None
    seen: list[Block]
    rounds: dict[int, int]

    @functools.cached_property
    def anchor(self) -> pb.Anchor:
        return pb.Anchor(row=self.row, cursor=json.dumps(self.state))

    @functools.cached_property
    def message(self) -> pb.Delivery:
        return pb.Delivery(anchor=self.anchor, blocks=to_wire(self.seen), rounds=self.rounds)


@dataclass(eq=False, slots=True)
class Range:
    row: int  # in the stream
    stop: int
    entry: Entry
    start: int  # in the block
    mark: Mark
    bytes_before: int


class Walk:
    """It begins at `first`, which may lie beyond its anchor. Walks of one `origin` give the same stream."""

    def __init__(self, ledger: Ledger, epoch: int, anchor: pb.Anchor, first: int, origin: int) -> None:
        self._ledger, self._stream, self._epoch, self.origin = ledger, ledger.stream, epoch, origin
        self._levels = Levels(ledger)
        self.first = self.goal = first  # the goal: how far rows have been asked for
        self.row, self._state = anchor.row, json.loads(anchor.cursor or "null")
        self.ranges: list[Range] = []
        self.ended = False
        self.failure: pb.Failure | None = None
        self.unlike: set[int] = set()  # origins that give other streams
        self._bytes = 0
        self._example = ""  # of a bad row

    @property
    def mark(self) -> Mark:
        return Mark(self.row, self._state, [], self._levels.rounds)

    def covers(self, row: int) -> bool:
        return self.first <= row <= max(self.row, self.goal)

    def index(self, row: int) -> int:
        """Of the range that has this row, or the number of ranges if none has yet."""
        return len(self.ranges) if row >= self.row else max(0, bisect.bisect(self.ranges, row, key=_ROW) - 1)

    def horizon(self, row: int, rows: int, breadth: int, room: float) -> int:
        """The index of the first range beyond what a reader at `row` wants: some rows, or blocks that fit."""
        if (first := self.index(row)) == len(self.ranges):
            return first
        fitting = bisect.bisect(self.ranges, self.ranges[first].bytes_before + room, key=_BYTES)
        return min(len(self.ranges), max(self.index(row + rows - 1) + 1, min(first + breadth, fitting)))

    def mark_before(self, row: int) -> Mark | None:
        return None if row < self.first else self.ranges[self.index(row)].mark if row < self.row else self.mark

    def state_at(self, row: int) -> State | None:
        if (mark := self.mark_before(row)) is None or mark.row == row:
            return mark.state if mark else None
        return self._stream.state_after(self._epoch, mark.state, row - mark.row, Known(mark.seen, mark.rounds))

    def forget_before(self, row: int) -> None:
        count = self.index(row)
        gone, self.ranges[:count] = self.ranges[:count], []
        self.first = max(self.first, self.ranges[0].row if self.ranges else self.row)
        kept = self.ranges[0].entry if self.ranges else None
        for entry in {each.entry for each in gone}:
            if entry.home and entry not in self._ledger.wanted and entry is not kept:
                self._ledger.evict(entry)

    def go_on(
        self, row: int, rows: int, most: float, breadth: int, room: float, waiting_for: int, trainer_at: int
    ) -> tuple[dict[Entry, None], list[Entry]]:
        """Walks as far as a reader at `row` wants, but not past row `most`.

        Returns the blocks that it wants beyond that, and those that keep it from reaching row `waiting_for`.
        A trainer that has nothing more in hand waits for row `trainer_at`.
        """
        levels = self._levels
        levels.begin_round(breadth, room)

        def wants_more() -> bool:
            has_room = len(self.ranges) - self.index(row) < breadth and self._bytes_from(row) < room
            return self.row < most and (self.row < row + rows or has_room)

        while wants_more() and self._step():
            pass
        if self.ended or self.failure:
            return {}, []
        need = levels.need(max(row + rows, self.first + 1) - self.row, most - self.row, 1)
        need.cover(0, self._bytes_from(row), len(self.ranges) - self.index(row))
        if need.most > 0:
            self._cursor().prepare(need, levels)
        wanted, levels.asked = levels.wanted | dict.fromkeys(levels.asked), []
        while self.row < waiting_for:
            levels.awaited_rows, levels.ending = waiting_for - self.row, self.row < trainer_at
            if not self._step():
                break
            levels.asked, self._ledger.changed = [], True
        levels.awaited_rows, levels.ending = 0, False
        return wanted | dict.fromkeys(levels.asked), levels.asked

    def _bytes_from(self, row: int) -> int:
        return self._bytes - self.ranges[at].bytes_before if (at := self.index(row)) < len(self.ranges) else 0

    def _cursor(self) -> Cursor:
        return self._stream.cursor(self._epoch, self._state, self._levels)

    def _step(self) -> bool:
        """Passes the rest of one block, if it is finished."""
        if self.ended or self.failure:
            return False
        cursor, sink, before = self._cursor(), Sink(listed=False), len(self._levels.asked)
        context = cursor.context
        if skipping := self.row < self.first:
            moved = cursor.advance(self.first - self.row, None)
        elif moved := cursor.advance(1, sink):
            outcome = cast(pb.Outcome, next(iter(sink.blocks)).outcome)
            moved += cursor.advance(outcome.rows - int(sink.parts[0][0]) % (1 << ROW_BITS) - 1, sink)
        if context.blocked and not (moved or context.failure or len(context.seen) > OVERRUN):
            return False
        state, mark = cursor.state(), Mark(self.row, self._state, list(context.seen), self._levels.rounds)
        if context.blocked and not (moved or context.failure) and state == self._state:
            return False
        if self._stream.outline.skip_budget and not context.failure:
            examples = (
                each.outcome.first_skipped
                for each in (*context.seen, *(each for top in context.seen for each in top.seen))
                if each.outcome
            )
            self._example = next(filter(None, examples), self._example)
            sink.parts = sink.parts if context.charge(tally(state, "skipped"), self._example) else []
        self._add(sink, mark)
        self.row, self._state = self.row + moved * skipping, state
        self.failure = to_failure(context.failure) if context.failure else None
        self.ended = not (moved or context.blocked)
        if not context.blocked:
            del self._levels.asked[before:]
        self._ledger.changed |= context.blocked and not moved and not context.failure  # the look-ahead has moved on
        return bool(moved)

    def _add(self, sink: Sink, mark: Mark) -> None:
        blocks = cast(list[Entry], list(sink.blocks))
        for part in sink.parts:
            number, start = divmod(int(part[0]), 1 << ROW_BITS)
            entry, last = blocks[number], self.ranges[-1] if self.ranges else None
            if last and last.mark is mark and last.entry is entry and last.start + last.stop - last.row == start:
                last.stop += len(part)
            else:
                self.ranges.append(Range(self.row, self.row + len(part), entry, start, mark, self._bytes))
            self.row += len(part)
            self._bytes += entry.size * len(part) // cast(pb.Outcome, entry.outcome).rows
