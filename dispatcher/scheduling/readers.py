"""The readers of one ledger: which walk serves each, and what each is told.

A reader hears only of the blocks that hold its own batches. Readers at the same place in the same stream share a
walk, so an iteration has one unless somebody resumes far from the others.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from dataset_core.limits import LENT_BYTES
from dataset_core.order.outline import Share
from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.ledger import Entry, Ledger
from dispatcher.scheduling.walk import Walk

#: For consumers that come late or fall behind: so many ranges of a walk, and so many finished epochs of a shared job.
REMEMBERED = 4096


class Stretch(NamedTuple):
    """The rows of one lease, or all that are left for a reader without leases. Empty if there are no more."""

    start: int
    stop: float
    anchor: pb.Anchor


class Told(NamedTuple):
    serial: int
    row: int
    stop: int
    entries: list[Entry]


@dataclass(eq=False)
class Reader:
    """One iterator of one client."""

    share: Share  # in rows of the stream
    origin: int
    mail: Callable[[], pb.ReaderUpdate]
    stretch: Callable[[int], Stretch | None]  # by serial; None while it has not been dealt
    leases: bool
    turn: int = -1
    serial: int = 0
    row: int = 0  # the next to tell of
    anchor: pb.Anchor | None = None  # in place of its stretch's
    walk: Walk | None = None
    unfetched: deque[Told] = field(default_factory=deque)
    done: bool = False
    trainer_waits: bool = False
    unreachable: frozenset[str] = frozenset()

    def hear(self, demand: pb.Demand) -> None:
        if demand.turn != self.turn:
            self.turn, self.serial, self.row, self.done = demand.turn, demand.serial, demand.row, False
            self.anchor, self.walk = None if self.leases else demand.start.anchor, None
            self.unfetched.clear()
        while self.unfetched and (self.unfetched[0].serial, self.unfetched[0].stop) <= (demand.serial, demand.row):
            self.unfetched.popleft()
        self.unreachable, self.trainer_waits = frozenset(demand.unreachable), demand.trainer_waits

    @property
    def fetched(self) -> int:
        return self.unfetched[0].row if self.unfetched else self.row

    def first_needed(self, walk: Walk) -> int:
        """Between two leases, it is where the next would begin."""
        if self.unfetched:
            return self.fetched
        stretch = self.stretch(self.serial)
        return max(self.row, stretch.start) if stretch and stretch.start < stretch.stop else walk.goal


class Readers:
    def __init__(self, ledger: Ledger, epoch: int, *, local: bool) -> None:
        """With `local`, consumers on other hosts have other ledgers, so nothing is computed beyond the leases here."""
        self.ledger, self._epoch, self._local = ledger, epoch, local
        self.readers: dict[Reader, None] = {}
        self.walks: list[Walk] = []
        self._joined = 0

    def join(self, reader: Reader) -> None:
        self.readers[reader], self._joined = None, self._joined + 1

    def leave(self, reader: Reader) -> None:
        del self.readers[reader]
        self.ledger.changed = True

    def plan(self, breadth: int, room: float) -> None:
        """Walks on, tells the readers, and settles which blocks are wanted. `breadth` is in blocks, `room` in bytes."""
        wanted, awaited, pinned = dict[Entry, None](), dict[Entry, None](), set[Entry]()
        self.ledger.changed = False
        self._find_likes()
        by_walk: dict[Walk, list[Reader]] = {}
        for reader in self.readers:
            if walk := self._walk_of(reader):
                by_walk.setdefault(walk, []).append(reader)
        for walk, readers in by_walk.items():
            starts = {reader: reader.row if reader.leases else reader.fetched for reader in readers}
            lead, rows = max(starts.values()), 2 * max(reader.share.step for reader in readers)
            lead = max(lead, walk.goal - rows) if readers[0].leases else lead
            idle = [r for r in readers if not (r.unfetched or r.done) and r.stretch(r.serial)]
            fetcher_at = max((r.row + r.share.step for r in idle), default=0)
            trainer_at = max((r.row + r.share.step for r in idle if r.trainer_waits), default=0)
            most = walk.goal if self._local and readers[0].leases else math.inf
            ahead, holding_up = walk.go_on(lead, rows, most, breadth, room, fetcher_at, trainer_at)
            for start in {*starts.values(), lead}:
                ranges = walk.ranges[walk.index(start) : walk.horizon(start, rows, breadth, room)]
                wanted.update(dict.fromkeys(each.entry for each in ranges))
            wanted.update(ahead)
            # Of a top block the walk needs only the count. Computing it again could keep the others from their turn.
            awaited.update((each, None) for each in holding_up if not (each.outcome and each.is_top))
            for reader in readers:
                lacking = self._tell(reader, walk, walk.horizon(starts[reader], rows, breadth, room))
                wanted.update(dict.fromkeys(lacking))
                if not reader.unfetched:
                    awaited.update(dict.fromkeys(lacking))
                    pinned.update(lacking)
        for reader in self.readers:
            pinned.update(reader.unfetched[0].entries if reader.unfetched else ())
            wanted.update((entry, None) for told in reader.unfetched for entry in told.entries)
        self.ledger.unreachable = frozenset().union(*(reader.unreachable for reader in self.readers))
        self.ledger.hold(wanted, awaited, pinned)
        self._forget(by_walk, REMEMBERED + 2 * breadth)

    def _walk_of(self, reader: Reader) -> Walk | None:
        """The one that is furthest on, of those that have its next row."""
        stretch = reader.stretch(reader.serial)
        while stretch and stretch.start == stretch.stop:
            self._send(reader, ends_stream=True)
            reader.serial, reader.row = reader.serial + 1, 0
            stretch = reader.stretch(reader.serial)
        if stretch is None:
            return reader.walk
        reader.row = max(reader.row, stretch.start)
        if not (reader.walk and len(self.walks) == 1 and reader.walk.covers(reader.row)):
            walks = [walk for walk in self.walks if walk.origin == reader.origin and walk.covers(reader.row)]
            reader.walk = max(walks, key=lambda walk: walk.row, default=None)
        if reader.walk is None:
            reader.walk = Walk(self.ledger, self._epoch, reader.anchor or stretch.anchor, reader.row, reader.origin)
            self.walks.append(reader.walk)
        reader.walk.goal = max(reader.walk.goal, int(stretch.stop) if reader.leases else 0)
        return reader.walk

    def _find_likes(self) -> None:
        """Two walks that have the same state at one row give the same stream from there on."""
        for walk in self.walks if len(self.walks) > 1 else ():
            for other in self.walks:
                if (
                    other.origin not in (walk.origin, *walk.unlike)
                    and other.first <= walk.row <= other.row
                    and walk.ranges
                ):
                    if other.state_at(walk.row) != walk.mark.state:
                        walk.unlike.add(other.origin)
                        continue
                    for reader in self.readers:
                        reader.origin = other.origin if reader.walk is walk else reader.origin
                    walk.origin = other.origin

    def _forget(self, by_walk: dict[Walk, list[Reader]], most: int) -> None:
        remembers = self.ledger.policy.more_readers(self._joined)
        for walk in self.walks:
            readers, oldest = by_walk.get(walk, []), len(walk.ranges) - most
            limit = walk.ranges[oldest].row if oldest > 0 else walk.first
            for reader in readers if oldest > 0 else ():
                if reader.row < limit and (mark := walk.mark_before(reader.row)):  # it goes on with a walk of its own
                    reader.anchor, reader.walk = None if reader.leases else mark.anchor, None
            slowest = min((reader.first_needed(walk) for reader in readers), default=walk.row)
            walk.forget_before(limit if remembers else max(limit, int(min(slowest, self.ledger.policy.first_owed()))))
        self.walks = [w for w in self.walks if w in by_walk or (remembers and any(r.entry.home for r in w.ranges))]

    # ---- Telling

    def _send(self, reader: Reader, **fields: object) -> pb.Delivery:
        (mail := reader.mail()).linger_seconds = self.ledger.timing.linger()
        return mail.deliveries.add(turn=reader.turn, serial=reader.serial, row=reader.row, **fields)

    def _tell(self, reader: Reader, walk: Walk, horizon: int) -> list[Entry]:
        """Tells of as many steps as are ready. Returns the blocks of the next, if it is only they that are not."""
        share = reader.share
        while not reader.done and (stretch := reader.stretch(reader.serial)) and stretch.start < stretch.stop:
            stop = min(reader.row + share.step, walk.row)
            if stop < reader.row + share.step and not (walk.ended and share.steps_in(max(0, stop - reader.row))):
                if walk.ended or walk.failure:
                    self._end(reader, walk)
                return []
            last = walk.ranges[index := walk.index(stop - 1)]
            if index >= horizon and reader.unfetched:
                return []
            ranges = self._ranges(walk, reader.row + share.index * share.size, share.size)
            straddles = last.row > reader.row
            more = (
                0
                if straddles and last.entry.size >= LENT_BYTES
                else int(min(last.stop, stretch.stop) - stop) // share.step
            )
            if more:  # the later steps lie in one block
                first = last.start + stop - last.row + share.index * share.size
                if straddles:
                    ranges.append((last.entry, first, share.size, more))
                else:
                    ranges = [(last.entry, first - share.step, share.size, 1 + more)]
            entries = [entry for entry, *_ in ranges]
            if failure := next((entry.failure for entry in entries if entry.failure), None):
                self._send(reader, failure=failure)
                reader.done = True
                return []
            if not all(entry.home for entry in entries):
                return entries
            stop += more * share.step
            delivery = self._send(reader, stop=stop, steps=1 + more, ends_lease=stop >= stretch.stop)
            delivery.MergeFrom(last.mark.message)
            for entry, start, rows, count in ranges:
                delivery.ranges.add(
                    worker=entry.home and entry.home.id, ticket=entry.ticket, start=start, rows=rows, count=count
                )
            reader.unfetched.append(Told(reader.serial, reader.row, stop, entries))
            reader.row, reader.trainer_waits = stop, False
            if delivery.ends_lease:
                self._next_lease(reader)
                break
        return []

    def _ranges(self, walk: Walk, row: int, count: int) -> list[tuple[Entry, int, int, int]]:
        ranges, stop, index = [], min(row + count, walk.row), walk.index(row)
        while row < stop:
            each = walk.ranges[index]
            ranges.append((each.entry, each.start + row - each.row, min(stop, each.stop) - row, 1))
            row, index = each.stop, index + 1
        return ranges

    def _end(self, reader: Reader, walk: Walk) -> None:
        ends = {"ends_lease" if reader.leases else "ends_stream": True}
        self._send(reader, stop=max(walk.row, reader.row), anchor=walk.mark.anchor, failure=walk.failure, **ends)
        if reader.leases and not walk.failure:
            self._next_lease(reader)
        else:
            reader.done = True

    def _next_lease(self, reader: Reader) -> None:
        reader.serial, reader.row = reader.serial + 1, 0
        self.ledger.changed |= reader.stretch(reader.serial) is not None
