"""Deciding which executor computes which block, and what a full store gives up.

Blocks are computed ahead only while the worker's store has room. One that a reader is waiting for
pushes out whatever it must, those in use last, so a full store cannot deadlock.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator

from dataset_core.order.blocks import count_parts, run_stop
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.outbox import Outbox
from dispatcher.scheduling.cluster import MOST_QUEUED, Attempt, Cluster, Slot, Worker
from dispatcher.scheduling.ledger import Entry, Ledger

STRAGGLER_SECONDS = 0.5
STRAGGLER_FACTOR = 4
FIRST_STRAGGLER_SECONDS = 10.0  # before any block has shown how long one takes
MOST_ATTEMPTS = 3
MOST_OPEN_SPLITS = 16_384


class Scheduler:
    def __init__(self, cluster: Cluster, outbox: Outbox) -> None:
        self._cluster, self._outbox = cluster, outbox
        self.backlog: dict[Ledger, None] = {}  # those with missing blocks, the longest unserved first
        self._served: set[Ledger] = set()  # those of them whose last turn placed a block

    def describe(self, dataset: Registered, now: float) -> None:
        def liveliness(slot: Slot) -> float:  # it must not queue behind a function that hangs
            return slot.queue[0].began if slot.queue else math.inf

        slots = () if dataset.describing else self._cluster.slots_under(MOST_QUEUED + 1)
        if slot := max(slots, key=liveliness, default=None):
            dataset.describing = True
            self._order(self._cluster.start(slot, dataset, now), dataset)

    def fill(self, now: float) -> None:
        """Ledgers take turns, a block at a time, and the next call goes on where this one stopped.

        All queue as deep as the deepest that is being served, which could otherwise take every place for itself.
        """
        backlog, least = self.backlog, self._cluster.least_load
        for ledger in [ledger for ledger in backlog if not ledger.missing]:
            del backlog[ledger]
            self._served.discard(ledger)
        shared = max((ledger.pace.depth for ledger in self._served), default=0)
        line = deque(ledger for ledger in backlog if least < (shared or ledger.pace.depth))
        turns: dict[Ledger, Iterator[bool]] = {}
        while line:
            ledger = line.popleft()
            if least < (depth := shared or ledger.pace.depth):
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
        pace, allowed = ledger.pace, self._allowed(ledger)
        patience = max(STRAGGLER_SECONDS, STRAGGLER_FACTOR * pace.turnaround)
        patience = patience if pace.known else FIRST_STRAGGLER_SECONDS
        for entry in ledger.awaited:
            if not 0 < len(entry.attempts) < MOST_ATTEMPTS or self._scan(entry).single_reader:
                continue
            if now - entry.attempts[-1].began > patience * len(entry.attempts):
                running_on = {each.slot.worker for each in entry.attempts if each.slot.queue[0] is each}
                idle = (s for s in self._cluster.slots_under(1) if s.worker not in running_on and allowed(s))
                if slot := next(idle, None):
                    self._assign(entry, slot, now)

    def move_from_unreachable(self, ledger: Ledger) -> None:
        ledger.benched.clear()
        avoided = self._avoided(ledger)
        for entry in list(ledger.entries.values()) if avoided else ():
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
            newest_first = [entry for entry in reversed(worker.held) if not entry.in_use]
            for entry in filter(may_go, dict.fromkeys([*newest_first, *worker.held])):
                entry.ledger.evict(entry)
                if not over():
                    break

    def _avoided(self, ledger: Ledger) -> frozenset[str]:
        """Workers that any reader cannot reach; if that leaves none, those of the reader that is held up."""
        by_any = frozenset(worker for reader in ledger.readers for worker in reader.unreachable)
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
        waiting: list[Entry] = []  # for the executor that has their split open
        stalled: set[tuple[int, ...]] = set()
        for entry in ledger.missing_in_order():
            if entry.run in stalled:
                waiting.append(entry)
                continue
            fits = self._fits(entry, depth)
            if reader := self._nearest_reader(entry, allowed):
                slot = reader if fits(reader) else None
                if not slot:
                    stalled.add(entry.run)
                    waiting.append(entry)
            else:
                owned = self._owners_slots(entry, allowed)
                slot = next(filter(fits, owned or filter(allowed, self._cluster.slots_under(depth))), None)
                if not slot and not owned:
                    break
                if not slot and ledger.cuts[entry.block.scan].sequential:
                    stalled.add(entry.run)
            if slot:
                self._assign(entry, slot, now)
                yield True
        yield from self._share(ledger, waiting, allowed, now)

    def _share(
        self, ledger: Ledger, waiting: list[Entry], allowed: Callable[[Slot], bool], now: float
    ) -> Iterator[bool]:
        """Lets idle executors read a busy split too, where catching up costs less than they would add."""
        pace, tried = ledger.pace, set()
        for entry in waiting:
            if entry.run in tried or self._scan(entry).single_reader:
                continue
            idle = list(filter(allowed, self._cluster.slots_under(1)))
            if not idle:
                return
            owned, part = self._owners_slots(entry, allowed), entry.block.part
            at = ledger.positions.get(entry.run, {})
            fitting = filter(self._fits(entry, 1), owned or idle)
            behind = {slot: part - at[slot] if at.get(slot, part + 1) <= part else part for slot in fitting}
            slot = min(behind, key=behind.__getitem__, default=None)
            if slot and behind[slot] * pace.reading <= 0.02 + 8 * pace.working and (pace.known or part < 256):
                self._assign(entry, slot, now)
                yield True
            else:
                tried.add(entry.run)

    def _fits(self, entry: Entry, depth: int) -> Callable[[Slot], bool]:
        size, urgent = self._estimate(entry), bool(entry.awaited)
        return lambda slot: len(slot.queue) < depth and (slot.worker.has_room(size) or (urgent and not slot.queue))

    def _owners_slots(self, entry: Entry, allowed: Callable[[Slot], bool]) -> list[Slot]:
        owner = entry.ledger.policy.owner(entry.block)
        return sorted(filter(allowed, owner.slots), key=lambda slot: len(slot.queue)) if owner else []

    def _nearest_reader(self, entry: Entry, allowed: Callable[[Slot], bool]) -> Slot | None:
        at = entry.ledger.positions.get(entry.run, {})
        before = (slot for slot, part in at.items() if part <= entry.block.part and allowed(slot))
        return max(before, key=at.__getitem__, default=None)

    def _scan(self, entry: Entry) -> pb.ScanInfo:
        return entry.ledger.dataset.record.description.scans[entry.block.scan]

    def _estimate(self, entry: Entry) -> int:
        if size := entry.size or entry.ledger.mean_size:
            return int(size)
        scan, cut = self._scan(entry), entry.ledger.cuts[entry.block.scan]
        rows = min(cut.block_rows, scan.split_rows[entry.block.split] * (cut.bundle or 1))
        return int(rows * scan.expansion * scan.row_bytes)

    def _assign(self, entry: Entry, slot: Slot, now: float) -> None:
        ledger, worker, block = entry.ledger, slot.worker, entry.block
        cut, scan = ledger.cuts[block.scan], self._scan(entry)
        if (cut.sequential or cut.run_blocks) and not entry.attempts:
            ledger.positions.setdefault(entry.run, {})[slot] = block.part + 1
            parts = count_parts(scan.split_rows[block.split], cut.block_rows)
            if scan.counted and block.part + 1 == run_stop(parts, cut.run_blocks, block.part):
                del ledger.positions[entry.run]
            if len(ledger.positions) > MOST_OPEN_SPLITS:  # `take` leaves splits unfinished in every pass
                del ledger.positions[next(iter(ledger.positions))]
        attempt = self._cluster.start(slot, entry, now, self._estimate(entry))
        entry.attempts.append(attempt)
        ledger.missing.pop(entry, None)
        self._make_room(worker, worker.reserved_bytes, (lambda other: not other.in_use) if entry.awaited else None)
        assignment = self._order(attempt, ledger.dataset)
        assignment.key = entry.key
        assignment.cut.CopyFrom(cut)
        self._outbox.to_worker(worker.id).linger_seconds = ledger.pace.linger(len(slot.queue))

    def _order(self, attempt: Attempt, dataset: Registered) -> pb.Assignment:
        worker, uid = attempt.slot.worker, dataset.record.uid
        orders = self._outbox.to_worker(worker.id)
        if worker.datasets.get(uid) != dataset.settled:
            orders.datasets.append(dataset.record)
            worker.datasets[uid] = dataset.settled
        return orders.assignments.add(ticket=attempt.ticket, executor=attempt.slot.number, dataset_uid=uid)
