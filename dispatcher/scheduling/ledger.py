"""The ledger of one iteration: which blocks its readers want, and where each one is.

Invariants
- An entry exists while a reader wants it or a worker holds it.
- A wanted entry has a location, or has attempts under way, or is in `missing`.
- An entry with a `home` is in that worker's `held` if it is wanted, and in its `cached` if not.

In a coordinated job every reader wants every block, so what is done for each pair of them is kept to a
few operations: a set of readers is a bit mask, and a location is serialised once.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dataset_core.errors import changed_rows, to_failure
from dataset_core.order.blocks import BlockId
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.outbox import Outbox
from dispatcher.scheduling.cluster import Attempt, Slot, Worker
from dispatcher.scheduling.pace import Pace

REMEMBERED_BLOCKS = 16_384
_RANK = operator.attrgetter("rank")


@dataclass(eq=False)
class Reader:
    """One iterator of one client."""

    client: str
    number: int
    bit: int
    in_use: frozenset[bytes] = frozenset()
    awaited: list["Entry"] = field(default_factory=list)
    unreachable: frozenset[str] = frozenset()
    untold: list[bytes] = field(default_factory=list)  # notices for its client's next update


@dataclass(eq=False, slots=True)
class Entry:
    key: bytes
    block: BlockId
    run: tuple[int, ...]
    ledger: "Ledger"
    rank: int
    readers: int = 0  # the bits of those that want it
    awaited: int = 0  # and of those that it holds up
    attempts: list[Attempt] = field(default_factory=list)
    notice: bytes = b""  # its location as a Locations message, once it has one
    ticket: int = 0
    home: Worker | None = None  # None for a block with no rows
    size: int = 0
    crashes: int = 0
    releases: int = 0

    @property
    def in_use(self) -> bool:
        return any(self.key in reader.in_use for reader in self.ledger.readers)


@dataclass(frozen=True)
class Policy:
    """All that sets one mode apart from another on the ledger."""

    eligible: Callable[[Worker], bool]
    owner: Callable[[BlockId], Worker | None]  # the worker that a block belongs on, if any
    keep: Callable[[int], bool]  # whether to cache a block that this many readers are done with
    strict: bool  # readers must agree, so a block may never come back with other rows


class Ledger:
    def __init__(
        self,
        dataset: Registered,
        cuts: Sequence[pb.Cut],
        policy: Policy,
        seen: dict[bytes, tuple[int, int]],
        totals: pb.JobStatus,
        outbox: Outbox,
        backlog: dict["Ledger", None],
    ) -> None:
        """It puts itself in `backlog` whenever a block goes missing."""
        self.dataset, self.cuts, self.policy = dataset, cuts, policy
        self._seen, self._totals, self._outbox, self._backlog = seen, totals, outbox, backlog
        self._ranks = itertools.count()
        self.entries: dict[bytes, Entry] = {}
        self.missing: dict[Entry, None] = {}
        self._in_order = True  # whether `missing` is sorted by rank
        self.awaited: dict[Entry, None] = {}
        self.readers: dict[Reader, None] = {}
        self.pace = Pace()
        self.mean_size = 0.0
        self.latest_unreachable: frozenset[str] = frozenset()  # for the last reader held up by any
        self.positions: dict[tuple[int, ...], dict[Slot, int]] = {}  # each open run's next part, by executor
        self.benched: dict[Slot, float] = {}  # executors that lost a race, and until when

    def join(self, client: str, number: int) -> Reader:
        taken = sum(reader.bit for reader in self.readers)
        reader = Reader(client, number, bit=~taken & (taken + 1))
        self.readers[reader] = None
        return reader

    def want(self, reader: Reader, demand: pb.Demand) -> None:
        find = self.entries.get
        self._await(reader, [])
        released = self.entries.keys() - set(demand.wanted) if demand.whole else demand.released[:]
        self._release(filter(None, map(find, released)), reader)
        added = self._hold(demand.wanted[:], reader)
        awaited = [entry for entry in map(find, demand.awaited) if entry and entry.readers & reader.bit]
        self._await(reader, [entry for entry in awaited if not entry.notice])
        reader.in_use, reader.unreachable = frozenset(demand.in_use), frozenset(demand.unreachable)
        if reader.unreachable and awaited:
            self.latest_unreachable = reader.unreachable
        if notices := [entry.notice for entry in added + awaited if entry.notice]:
            self._outbox.to_client(reader.client, urgent=False)
            reader.untold += notices

    def leave(self, reader: Reader) -> None:
        del self.readers[reader]
        self._await(reader, [])
        self._release(list(self.entries.values()), reader)
        if not self.readers:
            self.positions.clear()

    def missing_in_order(self) -> Iterator[Entry]:
        """Those that hold a reader up, then the others, each in the order in which they were first wanted."""
        yield from sorted(filter(self.missing.__contains__, self.awaited), key=_RANK)
        if not self._in_order:
            self.missing, self._in_order = dict.fromkeys(sorted(self.missing, key=_RANK)), True
        yield from (entry for entry in list(self.missing) if not entry.awaited)

    def close(self) -> None:
        for entry in list(self.entries.values()):
            self.evict(entry)

    def complete(self, entry: Entry, attempt: Attempt, report: pb.Report, now: float, linger: float) -> None:
        """The first attempt to finish wins; the others are dropped."""
        worker, outcome = attempt.slot.worker, report.outcome
        for loser in entry.attempts:
            self._outbox.to_worker(loser.slot.worker.id).drop.append(loser.ticket)
            if loser.began < attempt.began:
                self.benched[loser.slot] = now + min(10 * (now - loser.began), 60)
        entry.attempts = []
        self.pace.add(report.seconds, attempt.began, now, linger)
        self._account(entry, report)
        identity = (outcome.rows, outcome.digest)
        if not outcome.HasField("failure"):
            if self._seen.setdefault(entry.key, identity) != identity and self.policy.strict:
                self._outbox.to_worker(worker.id).drop.append(attempt.ticket)
                return self.fail(entry, to_failure(changed_rows(self._seen[entry.key][0], outcome.rows)))
            if len(self._seen) > REMEMBERED_BLOCKS:
                for key in list(itertools.islice(self._seen, REMEMBERED_BLOCKS // 8)):
                    del self._seen[key]
        if outcome.rows:
            entry.home, entry.size = worker, outcome.bytes
            worker.held[entry] = None
            worker.held_bytes += entry.size
        self._publish(entry, pb.Location(key=entry.key, worker=worker.id, ticket=attempt.ticket, outcome=outcome))

    def fail(self, entry: Entry, failure: pb.Failure) -> None:
        self._cancel(entry)
        self._publish(entry, pb.Location(key=entry.key, outcome=pb.Outcome(failure=failure)))

    def evict(self, entry: Entry) -> None:
        """Frees the block. If it is still wanted, it will be computed again."""
        if worker := entry.home:
            if entry in worker.held:
                del worker.held[entry]
                worker.held_bytes -= entry.size
            else:
                del worker.cached[entry]
                worker.cached_bytes -= entry.size
            if worker.alive:
                self._outbox.to_worker(worker.id, urgent=False).drop.append(entry.ticket)
        entry.home, entry.notice = None, b""
        self._cancel(entry)
        self.requeue(entry)

    def requeue(self, entry: Entry) -> None:
        if not entry.readers:
            self.missing.pop(entry, None)
            del self.entries[entry.key]
        elif not entry.attempts and not entry.notice:
            self._in_order &= next(reversed(self.missing), entry).rank <= entry.rank
            self.missing[entry] = self._backlog[self] = None

    def _cancel(self, entry: Entry) -> None:
        for attempt in entry.attempts:
            self._outbox.to_worker(attempt.slot.worker.id).drop.append(attempt.ticket)
        entry.attempts = []

    def _publish(self, entry: Entry, location: pb.Location) -> None:
        notice = entry.notice = pb.Locations(locations=[location]).SerializeToString()
        entry.ticket, entry.awaited, readers = location.ticket, 0, entry.readers
        self.awaited.pop(entry, None)
        for reader in self.readers:
            if readers & reader.bit:
                if not reader.untold:
                    self._outbox.to_client(reader.client, urgent=False)
                reader.untold.append(notice)

    def _await(self, reader: Reader, entries: list[Entry]) -> None:
        for entry in reader.awaited:
            entry.awaited &= ~reader.bit
            if not entry.awaited:
                self.awaited.pop(entry, None)
        reader.awaited = entries
        for entry in entries:
            entry.awaited |= reader.bit
            self.awaited[entry] = None

    def _hold(self, keys: Iterable[bytes], reader: Reader) -> list[Entry]:
        held, find, bit = [], self.entries.get, reader.bit
        for key in keys:
            if (entry := find(key)) is None:
                block = BlockId.from_key(key)
                run = block.run(self.cuts[block.scan].run_blocks)
                entry = self.entries[key] = Entry(key, block, run, self, next(self._ranks))
            if entry.readers:
                entry.readers |= bit
            else:
                entry.readers = bit
                self._take_up(entry)
            held.append(entry)
        return held

    def _release(self, entries: Iterable[Entry], reader: Reader) -> None:
        bit = reader.bit
        for entry in entries:
            if entry.readers & bit:
                entry.readers ^= bit
                entry.releases += 1
                if not entry.readers:
                    self._put_down(entry)

    def _take_up(self, entry: Entry) -> None:
        """Its first reader has come."""
        if worker := entry.home:
            worker.held[entry] = worker.cached.pop(entry)
            worker.cached_bytes -= entry.size
            worker.held_bytes += entry.size
        self.requeue(entry)

    def _put_down(self, entry: Entry) -> None:
        """Its last reader has gone."""
        if (worker := entry.home) and worker.usable and self.policy.keep(entry.releases):
            worker.cached[entry] = worker.held.pop(entry)
            worker.held_bytes -= entry.size
            worker.cached_bytes += entry.size
        else:
            self.evict(entry)

    def _account(self, entry: Entry, report: pb.Report) -> None:
        totals, outcome = self._totals, report.outcome
        if outcome.rows:
            self.mean_size += (outcome.bytes - self.mean_size) / (8 if self.mean_size else 1)
        if outcome.last:
            self.positions.pop(entry.run, None)
        stages = self.dataset.record.description.scans[entry.block.scan].stages
        for stage, seconds in zip(stages, report.seconds, strict=False):
            totals.stage_seconds[stage] += seconds
        if entry.key in self._seen:
            totals.recomputed += 1
        else:
            totals.blocks += 1
            totals.rows += outcome.rows
            totals.bytes += outcome.bytes
            totals.skipped += outcome.skipped
