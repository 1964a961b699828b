"""Deciding which executor computes which block, and what a full store gives up.

Blocks are computed ahead only while the worker's store has room. One that a reader is waiting for
pushes out whatever it must, those in use last, so a full store cannot deadlock.
"""

import functools
import heapq
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from dataset_core.order.blocks import to_wire
from dataset_core.order.cutting import BLOCK_SECONDS
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.outbox import Outbox
from dispatcher.scheduling import stragglers
from dispatcher.scheduling.blame import Trials, is_barred, is_suspect, slots_for_retry
from dispatcher.scheduling.cluster import Attempt, Cluster, Slot, Worker
from dispatcher.scheduling.ledger import Entry, Ledger
from dispatcher.scheduling.shares import Shares
from dispatcher.scheduling.tasks import Task
from dispatcher.scheduling.timing import MOST_QUEUED, long_seconds

MOST_OPEN_SPLITS = 16_384

_NOTICE = operator.attrgetter("notice")

Allowed = Callable[[Slot], bool]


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
        self._shares, self._trials = Shares(cluster), Trials(cluster)
        self._turn = 0.0  # the `used` of the job that was served last. No job saves up time by being idle

    def describe(self, dataset: Registered, now: float) -> None:
        if not dataset.missing:
            return
        allowed = self._allowed(dataset, now)
        slots = self._retry_slots(dataset, now) or filter(allowed, self._cluster.slots_under(MOST_QUEUED + 1))
        if is_suspect(dataset):
            self._trials.waiting[dataset] = allowed
        elif slot := next((s for s in slots if s.open and self._shares.may_take(dataset, s, now)), None):
            self._cluster.lengthen(self._start(dataset, slot, now))

    def try_suspects(self, now: float) -> None:
        if trial := self._trials.next(now):
            attempt = self._start(*trial, now)
            attempt.alone = True
            self._cluster.lengthen(attempt)

    def fill(self, now: float) -> None:
        """The job that has used the least executor time goes next, a block at a time.

        All queue as deep as the deepest that is being served, which could otherwise take every place for itself.
        """
        backlog, least = self.backlog, self._cluster.least_load
        for ledger in [ledger for ledger in backlog if not ledger.missing]:
            del backlog[ledger]
            self._served.discard(ledger)
        shared, order = max((ledger.timing.depth for ledger in self._served), default=0), itertools.count()
        line = [
            (max(ledger.tenant.used, self._turn), next(order), ledger)
            for ledger in backlog
            if least < (shared or ledger.timing.depth)
        ]
        heapq.heapify(line)
        turns: dict[Ledger, Iterator[bool]] = {}
        while line:
            ledger = heapq.heappop(line)[-1]
            if least < (depth := shared or ledger.timing.depth):
                if ledger not in turns:
                    turns[ledger] = self._fill(ledger, depth, now)
                if next(turns[ledger], False):
                    heapq.heappush(line, (ledger.tenant.used, next(order), ledger))
                    self._served.add(ledger)
                    backlog[ledger] = backlog.pop(ledger)
                    least = self._cluster.least_load
                else:
                    self._served.discard(ledger)

    def finish(self, attempt: Attempt, report: pb.Report, now: float) -> None:
        """Frees its place, and notes what it shows of its job's pace."""
        task, slot, tenant = attempt.subject, attempt.slot, attempt.subject.tenant
        had, computed = self._cluster.finish(attempt, now), sum(report.seconds)
        # Reports come in bunches, so only the executor knows how long a quick block took.
        tenant.used += (had if attempt.long or not computed else computed) - attempt.charged
        if had > (limit := long_seconds(self._cluster.executors)):
            self._shares.ended(attempt, had, now)
        if attempt.stopped:
            tenant.stops[slot] += 1
        elif report.WhichOneof("result") in ("outcome", "description"):
            tenant.longest = max(tenant.longest, had)
            tenant.stops.pop(slot, None)
            task.note_pace(quick=computed <= limit)

    def race_stragglers(self, ledger: Ledger, now: float) -> None:
        """Starts a late block again on an executor that has nothing else of its job, if possible on another worker."""
        ledger.benched = {slot: until for slot, until in ledger.benched.items() if until > now}
        if self._cluster.least_load and not self._cluster.closed:
            return
        for entry in stragglers.late(ledger, now):
            running_on = {each.slot.worker for each in entry.attempts if each.slot.queue[0] is each}
            slots = [
                slot
                for slot in filter(self._allowed(entry, now), self._cluster.slots_under(MOST_QUEUED))
                if all(each.subject.tenant is not entry.tenant for each in slot.queue)
                and (not running_on or self._shares.may_take(entry, slot, now))
            ]
            if not slots:
                return
            entry.reruns += 1
            attempt = self._start(entry, min(slots, key=lambda slot: slot.worker in running_on), now)
            if running_on:
                self._cluster.lengthen(attempt)

    def share_out(self, datasets: Iterable[Registered], now: float) -> None:
        """Takes executors back for the jobs that wait."""
        waited = [ledger for ledger in self.backlog if ledger.waited]
        for ledger in waited:
            ledger.waited = bool(ledger.awaited)
        first = (next(ledger.missing_in_order(), None) for ledger in waited)
        waiting = itertools.chain((dataset for dataset in datasets if dataset.missing), filter(None, first))
        self._shares.review(((task, self._allowed(task, now)) for task in waiting if not is_suspect(task)), now)

    def move_from_unreachable(self, ledger: Ledger) -> None:
        ledger.benched.clear()
        avoided = self._avoided(ledger)
        for entry in list(ledger.entries) if avoided else ():
            if not entry.is_top:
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
                entry.crowded_out = entry in entry.ledger.awaited and not entry.is_top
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

    def _allowed(self, task: Task, now: float) -> Allowed:
        """The same for all blocks of a ledger."""
        eligible, barred = task.eligible, task.tenant.barred
        avoided, benched = (self._avoided(task.ledger), task.ledger.benched) if isinstance(task, Entry) else ((), ())
        return lambda slot: (
            (worker := slot.worker).usable
            and slot not in benched
            and worker.id not in avoided
            and eligible(worker)
            and not (barred and is_barred(task, worker, now))
            and not (slot.long and slot.is_stuck(task.tenant, now))
        )

    def _fill(self, ledger: Ledger, depth: int, now: float) -> Iterator[bool]:
        allowed: Allowed | None = None
        gathered: dict[int, _Inputs] = {}  # the blocks of one window share theirs
        stalled: set[tuple[int, ...]] = set()  # splits that wait for the executor that has them open
        for entry in ledger.missing_in_order():
            allowed = allowed or self._allowed(entry, now)
            if entry.id[:4] in stalled:
                continue
            if entry.losses and is_suspect(entry):
                self._trials.waiting[entry] = allowed
                continue
            retry = self._retry_slots(entry, now) if entry.retry_on else []
            reader = None if retry else self._nearest_reader(entry, allowed)
            long = not (reader or entry.is_quick)
            owner = ledger.cache.holder(entry) or ledger.policy.owner(entry)
            bound = retry or ([reader] if reader else self._slots_of(owner, allowed))
            inputs = gathered.get(id(entry.seen)) or gathered.setdefault(id(entry.seen), _Inputs(entry))
            slots = filter(self._fits(entry, depth, reader), bound or self._free(ledger, inputs.near, depth, allowed))
            if slot := next((slot for slot in slots if not long or self._shares.may_take(entry, slot, now)), None):
                attempt = self._assign(entry, slot, now, inputs)
                if long:
                    self._cluster.lengthen(attempt)
                yield True
            elif not bound and entry not in ledger.awaited:
                break
            elif entry.node.sizes.sequential:
                stalled.add(entry.id[:4])

    def _free(self, ledger: Ledger, near: Worker | None, depth: int, allowed: Allowed) -> Iterator[Slot]:
        yield from self._slots_of(near, allowed)
        if self._cluster.closed and not ledger.tenant.long:  # it keeps to few, and leaves the others to long blocks
            yield from filter(allowed, self._cluster.lately_idle())
        yield from filter(allowed, self._cluster.slots_under(depth))

    def _fits(self, entry: Entry, depth: int, reader: Slot | None) -> Allowed:
        """A block that holds up a reader needs no room, as long as it is its job's only one on the executor."""
        size, urgent = self._estimate(entry), entry in entry.ledger.awaited
        return lambda slot: (
            len(slot.queue) < depth
            and (slot.open or (slot is reader and not slot.worker.on_trial))
            and (
                slot.worker.has_room(size)
                or (urgent and all(each.subject.tenant is not entry.tenant for each in slot.queue))
            )
        )

    def _slots_of(self, worker: Worker | None, allowed: Allowed) -> list[Slot]:
        return sorted(filter(allowed, worker.slots), key=lambda slot: len(slot.queue)) if worker else []

    def _retry_slots(self, task: Task, now: float) -> list[Slot]:
        return [slot for worker in task.retry_on for slot in slots_for_retry(task, worker, now)]

    def _nearest_reader(self, entry: Entry, allowed: Allowed) -> Slot | None:
        at = entry.ledger.positions.get(entry.id[:4], {})
        before = (slot for slot, part in at.items() if part <= entry.id.part and allowed(slot))
        return max(before, key=at.__getitem__, default=None)

    def _estimate(self, entry: Entry) -> int:
        ledger, node = entry.ledger, entry.node
        rows = entry.input_rows or min(len(ledger.stream.spans(node).rows_of(entry.id)), ledger.stream.spans(node).rows)
        return entry.size or int(rows * ledger.costs[node.number].bytes)

    def _start(self, task: Task, slot: Slot, now: float) -> Attempt:
        if isinstance(task, Entry):
            return self._assign(task, slot, now, _Inputs(task))
        assert isinstance(task, Registered)
        attempt = self._cluster.start(slot, task, now, 0, 0)
        self._order(attempt, task).start.size = task.record.opening.batch_rows
        return attempt

    def _assign(self, entry: Entry, slot: Slot, now: float, inputs: _Inputs) -> Attempt:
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
        attempt = self._cluster.start(slot, entry, now, self._estimate(entry), ledger.timing.each)
        self._turn = max(self._turn, ledger.tenant.used)
        ledger.tenant.used = self._turn + attempt.charged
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
        return attempt

    def _order(self, attempt: Attempt, dataset: Registered) -> pb.Assignment:
        worker, uid = attempt.slot.worker, dataset.record.uid
        orders = self._outbox.to_worker(worker.id)
        if worker.datasets.get(uid) != dataset.settled:
            orders.datasets.append(dataset.whole())
            worker.datasets[uid] = dataset.settled
        return orders.assignments.add(ticket=attempt.ticket, executor=attempt.slot.number, dataset_uid=uid)
