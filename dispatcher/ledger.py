"""The ledger of one iteration: which blocks its readers want, and where each one is.

Invariants
- An entry exists while a reader wants it or a worker holds it.
- A wanted entry has a location, or has attempts under way, or is in `missing`.
- An entry with a `home` is in that worker's `held` if it is wanted, and in its `cached` if not.
"""

import itertools
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dataset_core.blocks import BlockId
from dataset_core.errors import changed_rows, to_failure
from dataset_core.protos import service_pb2 as pb
from dispatcher.cluster import Attempt, Slot, Worker
from dispatcher.datasets import Registered
from dispatcher.outbox import Outbox

REMEMBERED_BLOCKS = 16_384


@dataclass(eq=False)
class Reader:
    """One iterator of one client."""

    client: str
    number: int
    wanted: set[bytes] = field(default_factory=set)
    in_use: set[bytes] = field(default_factory=set)
    awaited: dict[bytes, None] = field(default_factory=dict)  # and not yet told of
    unreachable: frozenset[str] = frozenset()


@dataclass(eq=False)
class Entry:
    key: bytes
    block: BlockId
    ledger: "Ledger"
    rank: int
    readers: set[Reader] = field(default_factory=set)
    attempts: list[Attempt] = field(default_factory=list)
    location: pb.Location | None = None
    home: Worker | None = None  # None for a block with no rows
    size: int = 0
    crashes: int = 0
    releases: int = 0

    @property
    def in_use(self) -> bool:
        return any(self.key in reader.in_use for reader in self.readers)

    @property
    def awaited(self) -> bool:
        return any(self.key in reader.awaited for reader in self.readers)


@dataclass(frozen=True)
class Policy:
    """All that sets one mode apart from another on the ledger."""

    eligible: Callable[[Worker], bool]
    owner: Callable[[BlockId], Worker | None]  # the worker that a block belongs on, if any
    keep: Callable[[int], bool]  # whether to cache a block that this many readers are done with
    strict: bool  # readers must agree, so a block may never come back with other rows


class Pace:
    """Medians over the latest blocks, in seconds."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=15)
        self.known = False
        self.reading = self.working = self.turnaround = 0.0

    def add(self, seconds: Sequence[float], turnaround: float) -> None:
        self._recent.append((sum(seconds[:1]), sum(seconds[1:]), turnaround))
        self.reading, self.working, self.turnaround = map(statistics.median_low, zip(*self._recent, strict=True))
        self.known = True


class Ledger:
    def __init__(
        self,
        dataset: Registered,
        cuts: Sequence[pb.Cut],
        policy: Policy,
        seen: dict[bytes, tuple[int, int]],
        totals: pb.JobStatus,
        outbox: Outbox,
    ) -> None:
        self.dataset, self.cuts, self.policy = dataset, cuts, policy
        self._seen, self._totals, self._outbox = seen, totals, outbox
        self._ranks = itertools.count()
        self.entries: dict[bytes, Entry] = {}
        self.missing: dict[Entry, None] = {}
        self.readers: set[Reader] = set()
        self.pace = Pace()
        self.mean_size = 0.0
        self.latest_unreachable: frozenset[str] = frozenset()  # for the last reader held up by any
        self.positions: dict[tuple[int, ...], dict[Slot, int]] = {}  # each open split's next part, by executor
        self.benched: dict[Slot, float] = {}  # executors that lost a race, and until when

    def want(self, reader: Reader, demand: pb.Demand) -> None:
        keys = list(demand.wanted)
        wanted = set(keys)
        for key in reader.wanted - wanted:
            self._release(self.entries[key], reader)
        added = wanted - reader.wanted
        for key in filter(added.__contains__, keys):
            if key not in self.entries:
                self.entries[key] = Entry(key, BlockId.from_key(key), self, next(self._ranks))
            self._hold(self.entries[key], reader)
        self.readers.add(reader)
        reader.wanted, reader.in_use = wanted, set(keys[: demand.in_use])
        reader.awaited = dict.fromkeys(filter(wanted.__contains__, demand.awaited))
        reader.unreachable = frozenset(demand.unreachable)
        if reader.unreachable and reader.awaited:
            self.latest_unreachable = reader.unreachable
        for key in filter(added.union(reader.awaited).__contains__, keys):
            self._tell(self.entries[key], reader)

    def retell(self, reader: Reader) -> None:
        for key in reader.wanted:
            self._tell(self.entries[key], reader)

    def leave(self, reader: Reader) -> None:
        self.readers.discard(reader)
        for key in reader.wanted:
            self._release(self.entries[key], reader)
        reader.wanted = set()
        if not self.readers:
            self.positions.clear()

    def close(self) -> None:
        for entry in list(self.entries.values()):
            self.evict(entry)

    def complete(self, entry: Entry, attempt: Attempt, report: pb.Report, now: float) -> None:
        """The first attempt to finish wins; the others are dropped."""
        worker, outcome = attempt.slot.worker, report.outcome
        for loser in entry.attempts:
            self._outbox.to_worker(loser.slot.worker.id).drop.append(loser.ticket)
            if loser.began < attempt.began:
                self.benched[loser.slot] = now + min(10 * (now - loser.began), 60)
        entry.attempts = []
        self._account(entry, report, now - attempt.began)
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
        if (worker := entry.home) and entry.location:
            if entry in worker.held:
                del worker.held[entry]
                worker.held_bytes -= entry.size
            else:
                del worker.cached[entry]
                worker.cached_bytes -= entry.size
            if worker.alive:
                self._outbox.to_worker(worker.id).drop.append(entry.location.ticket)
        entry.home = entry.location = None
        self._cancel(entry)
        self.requeue(entry)

    def requeue(self, entry: Entry) -> None:
        if not entry.readers:
            self.missing.pop(entry, None)
            del self.entries[entry.key]
        elif not entry.attempts and not entry.location:
            self.missing[entry] = None

    def _cancel(self, entry: Entry) -> None:
        for attempt in entry.attempts:
            self._outbox.to_worker(attempt.slot.worker.id).drop.append(attempt.ticket)
        entry.attempts = []

    def _publish(self, entry: Entry, location: pb.Location) -> None:
        entry.location = location
        for reader in entry.readers:
            self._tell(entry, reader)

    def _tell(self, entry: Entry, reader: Reader) -> None:
        if entry.location:
            reader.awaited.pop(entry.key, None)
            self._outbox.to_client(reader.client).readers[reader.number].locations.append(entry.location)

    def _hold(self, entry: Entry, reader: Reader) -> None:
        if (worker := entry.home) and not entry.readers:
            worker.held[entry] = worker.cached.pop(entry)
            worker.cached_bytes -= entry.size
            worker.held_bytes += entry.size
        entry.readers.add(reader)
        self.requeue(entry)

    def _release(self, entry: Entry, reader: Reader) -> None:
        entry.readers.remove(reader)
        entry.releases += 1
        if entry.readers:
            return
        if (worker := entry.home) and worker.usable and self.policy.keep(entry.releases):
            worker.cached[entry] = worker.held.pop(entry)
            worker.held_bytes -= entry.size
            worker.cached_bytes += entry.size
        else:
            self.evict(entry)

    def _account(self, entry: Entry, report: pb.Report, turnaround: float) -> None:
        totals, outcome = self._totals, report.outcome
        if outcome.rows:
            self.mean_size += (outcome.bytes - self.mean_size) / (8 if self.mean_size else 1)
        self.pace.add(report.seconds, turnaround)
        if outcome.last:
            self.positions.pop(entry.block[:4], None)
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
