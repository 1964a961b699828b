"""Deciding which executor computes which block, and what a full store gives up.

Blocks are computed ahead only while the worker's store has room. One that a reader is waiting for
pushes out whatever it must, those in use last, so a full store cannot deadlock.
"""

import functools
import itertools
import math
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator

from dataset_core.order.blocks import to_wire
from dataset_core.order.cutting import BLOCK_SECONDS
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.outbox import Outbox
from dispatcher.scheduling import placement
from dispatcher.scheduling.cluster import MOST_QUEUED, Attempt, Cluster, Slot, Worker
from dispatcher.scheduling.ledger import Entry, Ledger

STRAGGLER_SECONDS = 0.5
STRAGGLER_FACTOR = 4
FIRST_STRAGGLER_SECONDS = 10.0  # before any block has shown how long one takes
MOST_ATTEMPTS = 3
MOST_OPEN_SPLITS = 16_384

_NOTICE = operator.attrgetter("notice")


class _Inputs:
    """What is worked out from the blocks beneath one."""

    def __init__(self, entry: Entry) -> None:
        self._seen, homes = entry.seen, Counter(each.home for each in entry.inputs if each.home)
        self.near = homes.most_common(1)[0][0] if homes else None  # the worker that holds the most of them

    @functools.cached_property
    def wire(self) -> bytes:
        return to_wire(self._seen)


class Scheduler:
    def __init__(self, cluster: Cluster, outbox: Outbox) -> None:
        self._cluster, self._outbox = cluster, outbox
        self.backlog: dict[Ledger, None] = {}  # those with missing blocks, the longest unserved first
        self._served: set[Ledger] = set()  # those of them whose last turn placed a block

    def describe(self, dataset: Registered, now: float) -> None:
        def liveliness(slot: Slot) -> float:  # it must not queue behind a function that hangs
            return slot.queue[0].began if slot.queue else math.inf

        slots = () if dataset.describing else self._cluster.slots_under(MOST_QUEUED + 1)
        eligible = placement.describers(dataset.record.opening)
        if slot := max((slot for slot in slots if eligible(slot.worker)), key=liveliness, default=None):
            dataset.describing = True
            self._order(self._cluster.start(slot, dataset, now), dataset).start.size = dataset.record.opening.batch_rows

    def fill(self, now: float) -> None:
        """Ledgers take turns, a block at a time, and the next call goes on where this one stopped.

        All queue as deep as the deepest that is being served, which could otherwise take every place for itself.
        """
        backlog, least = self.backlog, self._cluster.least_load
        for ledger in [ledger for ledger in backlog if not ledger.missing]:
            del backlog[ledger]
            self._served.discard(ledger)
        shared = max((ledger.timing.depth for ledger in self._served), default=0)
        line = deque(ledger for ledger in backlog if least < (shared or ledger.timing.depth))
        turns: dict[Ledger, Iterator[bool]] = {}
        while line:
            ledger = line.popleft()
            if least < (depth := shared or ledger.timing.depth):
                if ledger not in turns:
                    turns[ledger] = self._fill(ledger, depth, now)
                if next(turns[ledger], False):
                    line.append(ledger)
                    self._served.add(ledger)
                    backlog[ledger] = backlog.pop(ledger)
                    least = self._cluster.least_load
                else:
                    self._served.discard(ledger)

    def race_stragglers(self, ledger: Ledger, now: float) -> None:
        """Starts a block that holds up a reader on an idle executor as well."""
        ledger.benched = {slot: until for slot, until in ledger.benched.items() if until > now}
        if not ledger.awaited or self._cluster.least_load:
            return
        timing, allowed = ledger.timing, self._allowed(ledger)
        patience = max(STRAGGLER_SECONDS, STRAGGLER_FACTOR * timing.turnaround)
        patience = patience if timing.known else FIRST_STRAGGLER_SECONDS
        for entry in ledger.awaited:
            if not 0 < len(entry.attempts) < MOST_ATTEMPTS or self._has_one_reader(entry):
                continue
            if now - entry.attempts[-1].began > patience * len(entry.attempts):
                running_on = {each.slot.worker for each in entry.attempts if each.slot.queue[0] is each}
                idle = (s for s in self._cluster.slots_under(1) if s.worker not in running_on and allowed(s))
                if slot := next(idle, None):
                    self._assign(entry, slot, now, _Inputs(entry))

    def move_from_unreachable(self, ledger: Ledger) -> None:
        ledger.benched.clear()
        avoided = self._avoided(ledger)
        for entry in list(ledger.entries) if avoided else ():
            if entry.id.node not in ledger.stream.top_nodes:
                continue
            places = [entry.home] if entry.home else [attempt.slot.worker for attempt in entry.attempts]
            if places and all(worker.id in avoided for worker in places):
                ledger.evict(entry)

    def trim(self, worker: Worker, newest: Entry) -> None:
        """Brings a store back within its budget after a block has arrived."""
        self._make_room(worker, 0, lambda entry: entry is not newest)

    def _make_room(self, worker: Worker, size: int, may_go: Callable[[Entry], bool] | None) -> None:
        def over() -> bool:
            return worker.held_bytes + worker.cached_bytes + size > worker.budget

        while over() and worker.cached:
            entry = next(iter(worker.cached))
            entry.ledger.evict(entry)
        if over() and may_go:
            newest_first = sorted(worker.held, key=lambda entry: entry not in entry.ledger.awaited)[::-1]
            for entry in (each for each in newest_first if may_go(each) and each not in each.ledger.pinned):
                entry.crowded_out = entry in entry.ledger.awaited and entry.id.node not in entry.ledger.stream.top_nodes
                entry.ledger.evict(entry)
                if not over():
                    break

    def _avoided(self, ledger: Ledger) -> frozenset[str]:
        """Workers that any reader cannot reach; if that leaves none, those of the reader that is held up."""
        by_any = ledger.unreachable
        for avoided in (by_any, by_any & ledger.latest_unreachable) if by_any else ():
            others = (w for w in self._cluster.workers.values() if w.id not in avoided and w.usable)
            if any(map(ledger.policy.eligible, others)):
                return avoided
        return frozenset()

    def _allowed(self, ledger: Ledger) -> Callable[[Slot], bool]:
        avoided, eligible, benched = self._avoided(ledger), ledger.policy.eligible, ledger.benched
        return lambda slot: (
            slot.worker.usable and slot not in benched and slot.worker.id not in avoided and eligible(slot.worker)
        )

    def _fill(self, ledger: Ledger, depth: int, now: float) -> Iterator[bool]:
        allowed = self._allowed(ledger)
        gathered: dict[int, _Inputs] = {}  # the blocks of one window share theirs
        stalled: set[tuple[int, ...]] = set()  # splits that wait for the executor that has them open
        for entry in ledger.missing_in_order():
            if entry.id[:4] in stalled:
                continue
            fits, reader = self._fits(entry, depth), self._nearest_reader(entry, allowed)
            bound = [reader] if reader else self._slots_of(ledger.policy.owner(entry), allowed)
            inputs = gathered.get(id(entry.seen)) or gathered.setdefault(id(entry.seen), _Inputs(entry))
            free = itertools.chain(
                self._slots_of(inputs.near, allowed), filter(allowed, self._cluster.slots_under(depth))
            )
            if slot := next(filter(fits, bound or free), None):
                self._assign(entry, slot, now, inputs)
                yield True
            elif not bound and entry not in ledger.awaited:
                break
            elif entry.node.sizes.sequential:
                stalled.add(entry.id[:4])

    def _fits(self, entry: Entry, depth: int) -> Callable[[Slot], bool]:
        size, urgent = self._estimate(entry), entry in entry.ledger.awaited
        return lambda slot: len(slot.queue) < depth and (slot.worker.has_room(size) or (urgent and not slot.queue))

    def _slots_of(self, worker: Worker | None, allowed: Callable[[Slot], bool]) -> list[Slot]:
        return sorted(filter(allowed, worker.slots), key=lambda slot: len(slot.queue)) if worker else []

    def _nearest_reader(self, entry: Entry, allowed: Callable[[Slot], bool]) -> Slot | None:
        at = entry.ledger.positions.get(entry.id[:4], {})
        before = (slot for slot, part in at.items() if part <= entry.id.part and allowed(slot))
        return max(before, key=at.__getitem__, default=None)

    def _has_one_reader(self, entry: Entry) -> bool:
        return entry.node.op == "scan" and entry.ledger.stream.scans[entry.node.count or 0].single_reader

    def _estimate(self, entry: Entry) -> int:
        ledger, node = entry.ledger, entry.node
        rows = entry.input_rows or min(len(ledger.stream.spans(node).rows_of(entry.id)), ledger.stream.spans(node).rows)
        return entry.size or int(rows * ledger.costs[node.number].bytes)

    def _assign(self, entry: Entry, slot: Slot, now: float, inputs: _Inputs) -> None:
        ledger, worker, block, node = entry.ledger, slot.worker, entry.id, entry.node
        if node.sizes.sequential and not entry.attempts:
            ledger.positions.setdefault(block[:4], {})[slot] = block.part + 1
            if (
                ledger.stream.scans[node.count or 0].counted
                and block.part + 1 == ledger.stream.spans(node).parts[block.split]
            ):
                del ledger.positions[block[:4]]
            if len(ledger.positions) > MOST_OPEN_SPLITS:  # `take` leaves splits unfinished in every pass
                del ledger.positions[next(iter(ledger.positions))]
        attempt = self._cluster.start(slot, entry, now, self._estimate(entry))
        entry.attempts.append(attempt)
        ledger.missing.pop(entry, None)
        may_go = (lambda other: other not in other.ledger.awaited) if entry in ledger.awaited else None
        self._make_room(worker, worker.reserved_bytes, may_go)
        assignment = self._order(attempt, ledger.dataset)
        assignment.block.CopyFrom(entry.message())
        assignment.start.CopyFrom(ledger.start)
        if entry.input_rows:
            assignment.blocks, assignment.inputs = inputs.wire, b"".join(map(_NOTICE, entry.inputs))
            assignment.seconds = max(BLOCK_SECONDS, ledger.costs[node.number].seconds * entry.input_rows / 2)
        self._outbox.to_worker(worker.id).linger_seconds = ledger.timing.linger(len(slot.queue))

    def _order(self, attempt: Attempt, dataset: Registered) -> pb.Assignment:
        worker, uid = attempt.slot.worker, dataset.record.uid
        orders = self._outbox.to_worker(worker.id)
        if worker.datasets.get(uid) != dataset.settled:
            orders.datasets.append(dataset.record)
            worker.datasets[uid] = dataset.settled
        return orders.assignments.add(ticket=attempt.ticket, executor=attempt.slot.number, dataset_uid=uid)
