"""The ledger of one iteration: which blocks are wanted, and where each one is.

Invariants
- `entries` has every entry that is wanted or that a worker holds.
- A wanted entry is settled, or has attempts under way, or is in `missing`.
- An entry with a `home` is in that worker's `held` if it is wanted, and in its `cached` if not, unless it is `kept`.
- An entry keeps its first outcome for as long as anything refers to it, so it can always be computed again.
"""

import bisect
import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

from dataset_core.errors import changed_rows, to_failure
from dataset_core.order.blocks import Block, BlockId, is_same
from dataset_core.order.cutting import Cost, split_block
from dataset_core.order.outline import Node
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.outbox import Outbox
from dispatcher.scheduling.cache import Cache, Kept
from dispatcher.scheduling.cluster import Attempt, Cluster, Slot, Worker
from dispatcher.scheduling.tasks import Task, Tenant, Work
from dispatcher.scheduling.timing import Timing, block_seconds

_RANK, FIRST_ROW = operator.attrgetter("rank"), operator.attrgetter("id.part")


@dataclass(eq=False, kw_only=True)
class Entry(Block, Task):
    ledger: "Ledger"
    inputs: Collection["Entry"] = ()  # the stored blocks that it gathers rows from
    siblings: list["Entry"] = field(default_factory=list)  # its level's blocks, in order
    turn: int = 0  # its number among them
    rank: int = 0  # the order in which they were wanted
    attempts: list[Attempt] = field(default_factory=list)
    home: Worker | None = None
    ticket: int = 0
    notice: bytes = b""  # its place, as a Locations message
    size: int = 0
    kept: Kept | None = None  # if its home is borrowed from the job's cache
    failure: pb.Failure | None = None  # why it could not be computed again
    crowded_out: bool = False  # pushed from a full store by the other inputs of a block, which must do without it

    @property
    def node(self) -> Node:
        return self.ledger.stream.outline.nodes[self.id.node]

    @property
    def is_top(self) -> bool:
        """Whether consumers read it."""
        return self.id.node in self.ledger.stream.top_nodes

    @property
    def settled(self) -> bool:
        """Whether computing it would change nothing."""
        return bool(self.home or self.failure or self.crowded_out or (self.outcome and not self.outcome.rows))

    @property
    def tenant(self) -> Tenant:
        return self.ledger.tenant

    @property
    def level(self) -> int:
        return self.id.node

    @property
    def work(self) -> Work:
        return self.node.labels

    @property
    def eligible(self) -> Callable[[Worker], bool]:
        return self.ledger.policy.eligible

    @property
    def missing(self) -> bool:
        return self in self.ledger.missing

    @property
    def label(self) -> str:
        rows = f"rows {self.id.part} to {self.stop - 1}" if self.input_rows else f"a block of split {self.id.split}"
        return f"{', '.join(self.node.labels)} on {rows}"

    @property
    def has_one_reader(self) -> bool:
        return self.node.op == "scan" and self.ledger.stream.scans[self.node.count or 0].single_reader

    def give_up(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)
        self.ledger.positions.get(self.id[:4], {}).pop(attempt.slot, None)
        self.ledger.requeue(self)

    def split(self, rows: int) -> None:
        """Ends it after these input rows. The rest becomes the next block."""
        rest = split_block(self.ledger.stream, self, rows, self.ledger.new_entry)
        rest.inputs, rest.siblings, rest.turn = self.inputs, self.siblings, self.turn
        rest.crashes, rest.losses, rest.lost_at = self.crashes, self.losses, self.lost_at
        bisect.insort(self.siblings, rest, key=FIRST_ROW)


@dataclass(frozen=True)
class Policy:
    """All that sets one mode apart from another on the ledger."""

    eligible: Callable[[Worker], bool]
    owner: Callable[[Entry], Worker | None]  # the worker that a block belongs on, if any
    more_readers: Callable[[int], bool]  # whether others may yet come, when this many have
    keeps: bool  # whether to cache the blocks that only some of its readers have passed
    first_owed: Callable[[], float]  # the first leased row that may yet go to another reader
    round_end: Callable[[int, bool], int | None]


class Ledger:
    def __init__(
        self,
        dataset: Registered,
        stream: Stream,
        start: pb.Start,
        policy: Policy,
        costs: list[Cost],
        totals: pb.JobStatus,
        tenant: Tenant,
        cluster: Cluster,
        outbox: Outbox,
        backlog: dict["Ledger", None],
        cache: Cache,
    ) -> None:
        """It puts itself in `backlog` whenever a block goes missing."""
        self.dataset, self.stream, self.policy, self.costs = dataset, stream, policy, costs
        self.start = pb.Start(
            outline=start.outline, size=start.size, remainder=start.remainder, consumers=start.consumers
        )
        self.tenant, self._cluster, self.cache = tenant, cluster, cache
        self._totals, self._outbox, self._backlog = totals, outbox, backlog
        self._ranks = itertools.count()
        self.entries: dict[Entry, None] = {}
        self.first_level: dict[BlockId, Entry] = {}
        self.wanted: dict[Entry, None] = {}
        self.awaited: dict[Entry, None] = {}  # those that hold a reader up, and their inputs
        self.pinned: set[Entry] = set()  # those of each reader's next batch, which no store gives up
        self.missing: dict[Entry, None] = {}
        self.changed = True  # since its walks last looked
        self.waited = False  # whether a reader has, since the executors were last shared out
        self.computed = 0
        self.timing = Timing()
        self.unreachable: frozenset[str] = frozenset()  # for any reader
        self.latest_unreachable: frozenset[str] = frozenset()  # for the last one held up by any
        self.positions: dict[tuple[int, ...], dict[Slot, int]] = {}  # each open split's next part, by executor
        self.benched: dict[Slot, float] = {}  # executors that lost a race, and until when

    @property
    def block_seconds(self) -> float:
        return block_seconds(self._cluster.executors)

    def new_entry(self, name: BlockId, **fields: object) -> Entry:
        return Entry(name, ledger=self, **fields)  # type: ignore[arg-type]

    def hold(self, wanted: dict[Entry, None], awaited: dict[Entry, None], pinned: set[Entry]) -> None:
        """These, and the inputs of those that are yet to be computed, replace the ones before."""
        before, self.wanted, self.awaited = self.wanted, _with_inputs(wanted), _with_inputs(awaited)
        self.pinned, self.waited = pinned, self.waited or bool(awaited)
        for entry in [entry for entry in before if entry not in self.wanted]:
            self._put_down(entry)
        for entry in [entry for entry in self.wanted if entry not in before]:
            self._take_up(entry)
        if len(self.first_level) > len(self.entries):
            self.first_level = {name: entry for name, entry in self.first_level.items() if entry in self.entries}
        if not wanted:
            self.positions.clear()

    def missing_in_order(self) -> Iterator[Entry]:
        """Those that can be computed now: first the ones that hold a reader up, each in the order of being wanted."""
        ready: dict[int, bool] = {}
        missing = sorted(self.missing, key=_RANK)
        for entry in sorted(missing, key=self.awaited.__contains__, reverse=True):
            if id(entry.inputs) not in ready:
                ready[id(entry.inputs)] = all(each.settled for each in entry.inputs)
            if ready[id(entry.inputs)] and entry in self.missing:
                yield entry

    def close(self) -> None:
        self.hold({}, {}, set())
        for entry in list(self.entries):
            self.evict(entry)

    def complete(self, entry: Entry, attempt: Attempt, report: pb.Report, now: float) -> None:
        """The first attempt to finish wins; the others are dropped."""
        worker, outcome = attempt.slot.worker, report.outcome
        entry.attempts.remove(attempt)
        for loser in entry.attempts:
            if loser.began < attempt.began and loser.slot.worker is not worker:
                self.benched[loser.slot] = now + min(10 * (now - loser.began), 60)
        self._cancel(entry)
        self.timing.add(entry.level, sum(report.seconds), attempt.began, now, len(self._cluster.workers))
        self._account(entry, report)
        if entry.outcome and not is_same(entry.outcome, outcome):
            self._outbox.to_worker(worker.id).drop.append(attempt.ticket)
            other_rows = to_failure(changed_rows(entry.outcome.rows, outcome.rows))
            return self.fail(entry, outcome.failure if outcome.HasField("failure") else other_rows)
        if not entry.outcome:
            if 0 < outcome.input_rows < entry.input_rows:
                entry.split(outcome.input_rows)
            entry.outcome = pb.Outcome.FromString(outcome.SerializeToString())  # or it would keep its whole message
        if outcome.rows:
            entry.home, entry.ticket, entry.size = worker, attempt.ticket, outcome.bytes
            stored = pb.Stored(key=entry.id.key, ticket=entry.ticket, worker=worker.info)
            entry.notice = pb.Locations(blocks=[stored]).SerializeToString()
            worker.held[entry] = None
            worker.held_bytes += entry.size
        self.cache.offer(entry)
        self.computed += 1
        # While much work is waiting anyway, a lower block changes nothing unless it is the last to hold a reader up.
        self.changed = (
            self.changed
            or len(self.missing) <= self.timing.depth
            or entry.is_top
            or (entry in self.awaited and all(each.outcome for each in self.awaited))
        )

    def fail(self, entry: Entry, failure: pb.Failure) -> None:
        self._cancel(entry)
        entry.outcome, entry.failure = entry.outcome or pb.Outcome(failure=failure), failure
        self.changed = True

    def evict(self, entry: Entry) -> None:
        """Frees the block. If it is still wanted, it will be computed again."""
        if entry.kept:
            del entry.kept.borrowers[entry]
        elif worker := entry.home:
            if entry in worker.held:
                del worker.held[entry]
                worker.held_bytes -= entry.size
            else:
                del worker.cached[entry]
                worker.cached_bytes -= entry.size
            if worker.alive:
                self._outbox.to_worker(worker.id, urgent=False).drop.append(entry.ticket)
        entry.home, entry.notice, entry.kept = None, b"", None
        self._cancel(entry)
        self.requeue(entry)

    def requeue(self, entry: Entry) -> None:
        if entry not in self.wanted:
            self.missing.pop(entry, None)
            self.entries.pop(entry, None)
        elif not entry.attempts and not entry.settled:
            self.missing[entry] = self._backlog[self] = None
            self.changed |= bool(entry.outcome)  # its inputs are wanted again

    def _cancel(self, entry: Entry) -> None:
        for attempt in entry.attempts:
            self._outbox.to_worker(attempt.slot.worker.id).drop.append(attempt.ticket)
            if attempt.slot in (readers := self.positions.get(entry.id[:4], {})):
                readers[attempt.slot] = min(readers[attempt.slot], entry.id.part)
        entry.attempts = []

    def _take_up(self, entry: Entry) -> None:
        if worker := entry.home:
            worker.held[entry] = worker.cached.pop(entry)
            worker.cached_bytes -= entry.size
            worker.held_bytes += entry.size
        elif entry.outcome and self.cache.lend(entry):
            self.changed = True
        self.entries[entry], entry.rank, entry.crowded_out = None, next(self._ranks), False
        if not entry.settled:
            self.missing[entry] = self._backlog[self] = None

    def _put_down(self, entry: Entry) -> None:
        if (worker := entry.home) and worker.usable and self.policy.keeps and entry.is_top:
            worker.cached[entry] = worker.held.pop(entry)
            worker.held_bytes -= entry.size
            worker.cached_bytes += entry.size
        else:
            self.evict(entry)

    def _account(self, entry: Entry, report: pb.Report) -> None:
        totals, outcome = self._totals, report.outcome
        if self.cache.holder(entry):  # it was only loaded
            return
        if outcome.last:
            self.positions.pop(entry.id[:4], None)
            if outcome.first_row:
                estimate = self.stream.spans(entry.node).spans[entry.id.split].rows
                self.costs[entry.id.node].add_split(estimate, outcome.first_row + outcome.rows)
        if outcome.input_rows and not outcome.HasField("failure"):
            self.costs[entry.id.node].add(entry.node, outcome, report.seconds)
        for stage, seconds in zip(entry.node.labels, report.seconds, strict=False):
            totals.stage_seconds[stage] += seconds
        work = totals.work[entry.id.node]
        work.seconds += sum(report.seconds)
        if entry.outcome:
            totals.recomputed += 1
            return
        work.input_rows += outcome.input_rows
        work.rows += outcome.rows
        totals.blocks += 1
        totals.skipped += outcome.skipped
        if entry.is_top:
            totals.rows += outcome.rows * (self.stream.share.size if entry.node.wrapped else 1)
            totals.bytes += outcome.bytes


def _with_inputs(entries: dict[Entry, None]) -> dict[Entry, None]:
    found, new = dict[Entry, None](), entries
    while new:
        found.update(new)
        lists = {id(entry.inputs): entry.inputs for entry in new if entry.inputs and not entry.settled}
        new = {each: None for each in dict.fromkeys(itertools.chain.from_iterable(lists.values())) if each not in found}
    return found
