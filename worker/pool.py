"""The executors of a worker, each with a queue and a thread that feeds it.

Every assignment ends in exactly one report, whether it ran, crashed or was dropped.
"""

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from dataset_core.protos import service_pb2 as pb
from worker.executor import Job
from worker.hosts import Crash, Host, ProcessHost, ThreadHost
from worker.inputs import Access
from worker.store import Store, Stored

#: How long cancelled work may run on. Killing an executor loses what its functions have loaded.
ABORT_SECONDS = 1.0

_log = logging.getLogger("dataset_service.worker")


@dataclass(eq=False)
class _Lane:
    wake: threading.Condition
    queue: deque[tuple[pb.Assignment, bytes]] = field(default_factory=deque)
    loaded: dict[str, bytes] = field(default_factory=dict)  # the datasets that its executor has
    forget: list[str] = field(default_factory=list)
    running: int | None = None
    dropped: bool = False
    abort_at: float | None = None
    written: Stored | None = None
    host: Host | None = None


class Pool:
    """`report` is told whether the executor has run dry, and so whether the report is urgent."""

    def __init__(
        self,
        processes: int,
        store: Store,
        search_path: Sequence[str],
        report: Callable[[pb.Report, bool], None],
        access: Access,
    ) -> None:
        self._store, self._report, self._access = store, report, access
        self._new_host = functools.partial(ProcessHost, search_path=search_path) if processes else ThreadHost
        self._lock = threading.RLock()
        self._datasets: dict[str, bytes] = {}
        self._closed = False
        self._lanes = [_Lane(threading.Condition(self._lock)) for _ in range(processes or 1)]
        self._threads = [
            threading.Thread(target=self._feed, args=(lane,), name="dataset-service-executor", daemon=True)
            for lane in self._lanes
        ]
        for lane, thread in zip(self._lanes, self._threads, strict=True):
            self._replace_host(lane)
            thread.start()

    @property
    def size(self) -> int:
        return len(self._lanes)

    @property
    def busy(self) -> bool:
        with self._lock:
            return any(lane.queue or lane.running for lane in self._lanes)

    def obey(self, orders: pb.Orders) -> None:
        with self._lock:
            self._forget(orders.forget)
            self._datasets.update((dataset.uid, dataset.SerializeToString()) for dataset in orders.datasets)
            for assignment in orders.assignments:
                lane = self._lanes[assignment.executor]
                lane.queue.append((assignment, self._datasets[assignment.dataset_uid]))
                lane.wake.notify()
            if orders.drop or orders.abort:
                self._drop({*orders.drop, *orders.abort}, orders.abort)

    def reset(self) -> None:
        """Drops all work and all blocks, which a new registration knows nothing about."""
        with self._lock:
            tickets = {task.ticket for lane in self._lanes for task, _ in lane.queue}
            tickets.update(lane.running for lane in self._lanes if lane.running)
            self._drop(tickets, tickets)
            self._store.drop()
            self._forget(list(self._datasets))

    def stop_aborted(self) -> None:
        """Call it now and then."""
        with self._lock:
            for lane in self._lanes:
                if lane.host and lane.abort_at is not None and time.monotonic() > lane.abort_at:
                    lane.host.interrupt()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for lane in self._lanes:
                lane.wake.notify()
                if lane.host:
                    lane.host.interrupt()
        for thread in self._threads:
            thread.join(ABORT_SECONDS)  # only a function stuck in this very process outlasts it

    def _forget(self, uids: Collection[str]) -> None:
        for uid in uids:
            self._datasets.pop(uid, None)
            for lane in self._lanes:
                if lane.loaded.pop(uid, None):
                    lane.forget.append(uid)
                    lane.wake.notify()

    def _drop(self, tickets: set[int], abort: Collection[int]) -> None:
        for lane in self._lanes:
            for item in [item for item in lane.queue if item[0].ticket in tickets]:
                lane.queue.remove(item)
                self._report(pb.Report(ticket=item[0].ticket, cancelled=True), True)
            lane.dropped |= lane.running in tickets
            if lane.running in abort and lane.abort_at is None:
                lane.abort_at = time.monotonic() + ABORT_SECONDS
        self._store.drop(tickets)

    def _replace_host(self, lane: _Lane) -> None:
        def reserve(size: int) -> Stored:
            lane.written = self._store.reserve(size)
            return lane.written

        with self._lock:
            if lane.host:
                lane.host.close()
            lane.host, lane.loaded = None if self._closed else self._new_host(self._store, reserve), {}

    def _feed(self, lane: _Lane) -> None:
        while True:
            with self._lock:
                lane.wake.wait_for(lambda: self._closed or lane.queue or lane.forget)
                if self._closed:
                    break
                task, dataset = lane.queue.popleft() if lane.queue else (pb.Assignment(), b"")
                lane.running, lane.dropped = task.ticket, False
                news = dataset if lane.loaded.get(task.dataset_uid) is not dataset else b""
                job = Job(task.SerializeToString(), news, lane.forget)
                lane.forget = []
                if news:
                    lane.loaded[task.dataset_uid] = dataset
            self._finish(lane, task, self._run(lane, job, task, dataset))
        self._replace_host(lane)

    def _run(self, lane: _Lane, job: Job, task: pb.Assignment, dataset: bytes) -> pb.Report:
        assert lane.host is not None
        try:
            tickets = [each.ticket for each in pb.Locations.FromString(task.inputs).blocks]
            with self._store.pinned(tickets, lending=False) as blocks:
                local = {ticket: (b.offset, b.size) for ticket, b in zip(tickets, blocks, strict=True) if b}
                return lane.host.run(job._replace(local=local, access=None if all(blocks) else self._access))
        except Crash as crash:
            self._replace_host(lane)
            if lane.dropped or self._closed or not task.ticket:
                return pb.Report(cancelled=True)
            place = "a block" if task.HasField("block") else "the sample rows"
            if task.HasField("block"):
                try:
                    place = lane.host.run(Job(job.assignment, dataset, name_only=True)).crash or place
                    lane.loaded[task.dataset_uid] = dataset
                except Crash:
                    self._replace_host(lane)
            _log.warning("An executor died on %s: %s", place, crash)
            return pb.Report(crash=f"{crash} on {place}")

    def _finish(self, lane: _Lane, task: pb.Assignment, report: pb.Report) -> None:
        with self._lock:
            written, lane.written = lane.written, None
            if lane.dropped:
                report = pb.Report(cancelled=True)
            if written and report.HasField("outcome"):
                self._store.publish(task.ticket, written)
            else:
                self._store.release([written])
            lane.running = lane.abort_at = None
            report.ticket = task.ticket
            if task.ticket:
                self._report(report, not lane.queue)
