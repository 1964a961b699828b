"""One epoch's reader as the dispatcher sees it: the blocks that it wants, and what it has been told.

It decides and never does I/O. Its owner serialises all calls, and lets others in only during `Link.wait`.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from dataset_client.control.leases import Leases
from dataset_client.control.lookahead import blocks_ahead
from dataset_client.control.reading import Reading
from dataset_core.errors import DataServiceError, changed_rows, from_failure
from dataset_core.order.blocks import BlockId
from dataset_core.order.chunks import Chunk
from dataset_core.order.cursor import Counted
from dataset_core.protos import service_pb2 as pb

#: Listing the blocks ahead takes time, so a longer list than this serves for several demands.
PLANNED_PER_DEMAND = 64

_log = logging.getLogger("dataset_service")


class Link(Protocol):
    workers: Mapping[str, pb.WorkerInfo]
    share: int  # how many of their executors to ask ahead for; 0 for all

    def changed(self, follower: "Follower") -> None:
        """Has `follower.demand()` sent to the dispatcher soon."""

    def wait(self, follower: "Follower", ready: Callable[[], object]) -> None:
        """Returns when `ready()`, sending the follower's demand if that takes a while."""

    def nearly_done(self, follower: "Follower") -> None:
        """Its cursor needs no more blocks."""


def workers_after(known: Mapping[str, pb.WorkerInfo], news: pb.WorkerList) -> dict[str, pb.WorkerInfo]:
    workers = {**({} if news.whole else known), **{worker.id: worker for worker in news.workers}}
    for worker in news.left:
        workers.pop(worker, None)
    return workers


class Follower:
    def __init__(self, number: int, reading: Reading, link: Link) -> None:
        self.number, self.reading, self._link = number, reading, link
        self.chunker = reading.chunker(self)
        self.leases = None if reading.lease_group is None else Leases(reading, self.chunker, self.ask)
        self.stats: Callable[[], pb.ReaderStats] = pb.ReaderStats  # its owner, which has a clock, sets it
        self.news = 0  # counts what the dispatcher has told it
        self.error: DataServiceError | None = None
        self.closed = self.close_confirmed = self.in_last_window = False
        self.early = self.prompt = False  # whether its epoch is yet to start; whether that came straight after another
        self._locations: dict[bytes, pb.Location] = {}
        self._awaited: Counter[BlockId] = Counter()
        self._in_flight: dict[Chunk, None] = {}
        self._passed: set[BlockId] = set()  # reached by the cursor, and not yet given up
        self._wanted: set[bytes] = set()
        self._whole = True  # whether the next demand must list them all
        self._unplanned = 0
        self._rounds: dict[int, int] = {}
        self._round_wanted: int | None = None
        self._warned = self._failed = False
        self._chunks = 0
        self._misses: Counter[str] = Counter()
        self._shunned_until: dict[str, int] = {}  # by worker, counted in chunks

    # ---- With the dispatcher

    def demand(self) -> pb.Demand:
        """Each one must be sent, in order, until `start_over`."""
        in_use = [] if self.closed else list(dict.fromkeys([*self._awaited, *self._in_use()]))
        keys, whole = [block.key for block in in_use], self._whole
        self._unplanned += PLANNED_PER_DEMAND
        covered = not (whole or self.closed) and self._wanted.issuperset(keys)
        lasts = covered and self._unplanned < len(self._wanted) and not self._used_up()
        added, released = ([], set()) if lasts else self._plan(in_use)
        return pb.Demand(
            reader=self.number,
            epoch=self.reading.epoch,
            cuts=[info.cut for info in self.reading.scans],
            wanted=added,
            released=released,
            whole=whole,
            in_use=keys,
            awaited=[block.key for block in self._awaited if block.key not in self._locations],
            unreachable=[worker for worker, until in self._shunned_until.items() if until > self._chunks],
            closed=self.closed,
            lease=self.leases.request if self.leases else None,
            rounds=self._rounds,
            round_wanted=self._round_wanted,
            stats=self.stats(),
        )

    def start_over(self) -> None:
        """The stream is a new one, so the next demand assumes nothing of the dispatcher."""
        self._whole = True

    def hear(self, update: pb.ReaderUpdate) -> None:
        for location in pb.Locations.FromString(update.locations).locations:
            if (key := location.key) in self._wanted:
                self.news += key not in self._locations
                self._locations[key] = location
                self._failed |= location.outcome.HasField("failure")
        self._rounds.update(update.rounds)
        if self.leases and update.lease.serial == self.leases.request.serial:
            self.leases.answer = update.lease
        if update.HasField("failure"):
            self.error = from_failure(update.failure)
        self.close_confirmed |= update.closed

    @property
    def waiting_for(self) -> str | None:
        """May be read without the owner's lock."""
        if missing := [block for block in list(self._awaited) if block.key not in self._locations]:
            stages = ", ".join(self.reading.scans[missing[0].scan].stages[:-1])
            return f"{len(missing)} block(s) of {stages} from {len(self._link.workers)} worker(s)"
        asking = self._round_wanted is not None or (self.leases and self.leases.answer is None)
        return "the dispatcher to deal this consumer its share" if asking else None

    # ---- With the cursor

    def outcomes(self, blocks: Sequence[BlockId]) -> list[pb.Outcome]:
        keys = [block.key for block in blocks]

        def known() -> list[pb.Outcome]:
            return [self._locations[key].outcome for key in keys if key in self._locations]

        def failure() -> pb.Failure | None:
            return next((each.failure for each in known() if each.HasField("failure")), None)

        self._await(blocks, lambda: all(map(self._locations.__contains__, keys)) or (self._failed and failure()))
        if len(outcomes := known()) < len(keys):  # one failure fails a window, so the rest is not awaited
            raise from_failure(failure() or pb.Failure())
        self._passed.update(blocks)
        self._warn_if_cramped(sum(outcome.bytes for outcome in outcomes) if len(outcomes) > 1 else 0)
        return outcomes

    def peek(self, block: BlockId) -> pb.Outcome | None:
        location = self._locations.get(block.key)
        return location.outcome if location and not location.outcome.HasField("failure") else None

    def round_end(self, first_copy: int) -> int:
        if first_copy not in self._rounds:
            self._round_wanted = first_copy
            self.ask(lambda: first_copy in self._rounds)
            self._round_wanted = None
        return self._rounds[first_copy]

    def ask(self, answered: Callable[[], object]) -> None:
        self._link.changed(self)
        self._link.wait(self, answered)

    # ---- With the fetchers

    def next_chunk(self) -> Chunk | None:
        chunk = self.leases.next_chunk() if self.leases else self.chunker.next()
        if chunk:
            self._in_flight[chunk] = None
        if not (self.in_last_window or (chunk and any(self.chunker.cursor.upcoming()))):
            self.in_last_window = True
            self._link.nearly_done(self)
        return chunk

    def locate(self, blocks: Sequence[Counted]) -> list[pb.Location | None]:
        """Where the blocks are, as soon as that is known of any."""
        if self.closed:
            raise DataServiceError("the iterator was closed")
        keys = [counted.block.key for counted in blocks]
        self._await([counted.block for counted in blocks], lambda: any(map(self._locations.__contains__, keys)))
        found = [self._locations.get(key) for key in keys]
        for (_, old), location in zip(blocks, found, strict=True):
            new = location.outcome if location else old
            if new is not old and (new.rows, new.digest) != (old.rows, old.digest):
                raise (from_failure(new.failure) if new.HasField("failure") else changed_rows(old.rows, new.rows))
        return found

    def lost(self, locations: Iterable[pb.Location]) -> None:
        """These could not be fetched."""
        for location in locations:
            if self._locations.get(location.key, location).ticket == location.ticket:
                self._locations.pop(location.key, None)
        self._link.changed(self)

    def cannot_reach(self, worker: str) -> None:
        """Asks for other workers, for longer each time that this one fails."""
        if self._shunned_until.get(worker, 0) <= self._chunks:
            self._misses[worker] += 1
        others = [each for each in self._shunned_until if each in self._link.workers and each != worker]
        if len(others) + 1 >= len(self._link.workers):
            del others[:1]  # none would be left, so the one that failed longest ago gets another chance
        self._shunned_until = {each: self._shunned_until[each] for each in others}
        self._shunned_until[worker] = self._chunks + 64 * 8 ** self._misses[worker]

    def fetched(self, chunk: Chunk) -> None:
        self._chunks += 1
        del self._in_flight[chunk]
        self._release_if_due()

    # ---- Wants

    def _await(self, blocks: Sequence[BlockId], ready: Callable[[], object]) -> None:
        if not self._wanted.issuperset(block.key for block in blocks):
            self._link.changed(self)
        self._release_if_due()
        if not ready():
            self._awaited.update(blocks)
            try:
                self._link.wait(self, ready)
            finally:
                self._awaited -= Counter(blocks)

    def _in_use(self) -> list[BlockId]:
        return [counted.block for chunk in self._in_flight for counted, _ in chunk.pieces] + self.chunker.in_use()

    def _used_up(self) -> bool:
        """A demand goes out for each third of the wanted blocks that is used up, or each sixth of very many."""
        due = max(1, min(len(self._wanted) // 3, max(256, len(self._wanted) // 6)))
        return len(self._passed) >= due and len(self._passed.difference(self._in_use())) >= due

    def _release_if_due(self) -> None:
        if self._used_up():
            self._link.changed(self)

    def _plan(self, in_use: list[BlockId]) -> tuple[list[bytes], set[bytes]]:
        """Chooses the wanted blocks afresh. Returns the keys to add, and those to release."""
        keys = [block.key for block in in_use]
        if not self.closed:
            rows = self.leases.horizon() if self.leases and self.reading.local else float("inf")
            workers = self._link.workers.values()
            # The window that the epoch before it is reading counts against an early one.
            held = sum(info.cut.window_blocks for info in self.reading.scans) if self.early else len({*self._in_use()})
            keys += blocks_ahead(self.reading, self.chunker, workers, self._link.share, held, rows, self._wanted)
        told = set() if self._whole else self._wanted
        self._wanted, self._whole, self._unplanned = set(keys), False, 0
        self._passed.intersection_update(in_use)
        self._locations = {key: known for key, known in self._locations.items() if key in self._wanted}
        return [key for key in dict.fromkeys(keys) if key not in told], told - self._wanted

    def _warn_if_cramped(self, size: int) -> None:
        room = sum(worker.store_bytes for worker in self._link.workers.values())
        if 0 < room < size and not self._warned:
            self._warned = True
            _log.warning(
                "A shuffle window holds %d bytes and the workers' stores %d, so blocks are computed many "
                "times. Raise --store-bytes, or lower shuffle(window_rows=...).",
                size,
                room,
            )
