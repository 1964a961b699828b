"""A worker's lanes, one for each core: a queue, and a thread that feeds it to the executor of each block's dataset.

Every assignment ends in exactly one report, whether it ran, crashed or was dropped.
One lock guards all of it, and only `Host.run` is called without.
"""

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from dataset_core.errors import DataServiceError, UnavailableError, to_failure
from dataset_core.processes import shortage
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import BRIEF_SECONDS
from worker import cache_files, resources
from worker.executor import Job
from worker.forks import Templates
from worker.hosts import Crash, Host, Hosts, ProcessHosts, ThreadHosts
from worker.inputs import Access
from worker.store import Store, Stored

#: How long work may run on when the dispatcher is lost. Killing an executor loses what its functions have loaded.
ABORT_SECONDS = 1.0

_log = logging.getLogger("dataset_service.worker")


@dataclass(eq=False)
class _Dataset:
    record: bytes  # without its plan
    hosts: Hosts
    outline: str
    folders: dict[str, str] = field(default_factory=dict)  # for its `cache`, from its first executor on
    forgotten: bool = False


@dataclass(eq=False)
class _Executor:
    dataset: _Dataset
    host: Host
    record: bytes = b""  # that it has had
    used: float = 0.0


@dataclass(eq=False)
class _Lane:
    wake: threading.Condition
    queue: deque[tuple[pb.Assignment, _Dataset]] = field(default_factory=deque)
    executors: dict[_Dataset, _Executor] = field(default_factory=dict)
    running: int | None = None
    current: _Executor | None = None
    dropped: bool = False
    abort_at: float | None = None
    written: Stored | None = None


class Pool:
    """`report` is told whether the lane has run dry, and so whether the report is urgent."""

    def __init__(
        self,
        processes: int,
        store: Store,
        search_path: Sequence[str],
        report: Callable[[pb.Report, bool], None],
        access: Access,
    ) -> None:
        self._store, self._report, self._access = store, report, access
        self._templates = Templates(store.fd, search_path) if processes else None
        self._most_executors = resources.most_executors()
        self._lock = threading.RLock()
        self._datasets: dict[str, _Dataset] = {}
        self._closed = False
        self._lanes = [_Lane(threading.Condition(self._lock)) for _ in range(processes or 1)]
        self._threads = [
            threading.Thread(target=self._feed, args=(lane,), name="dataset-service-executor", daemon=True)
            for lane in self._lanes
        ]
        for thread in self._threads:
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
            for record in orders.datasets:
                self._learn(record)
            for assignment in orders.assignments:
                lane = self._lanes[assignment.executor]
                lane.queue.append((assignment, self._datasets[assignment.dataset_uid]))
                lane.wake.notify()
            if orders.drop or orders.abort:
                self._drop({*orders.drop, *orders.abort}, orders.abort, 0)  # the dispatcher has waited already

    def reset(self) -> None:
        """Drops all work and all blocks, which a new registration knows nothing about."""
        with self._lock:
            tickets = {task.ticket for lane in self._lanes for task, _ in lane.queue}
            tickets.update(lane.running for lane in self._lanes if lane.running)
            self._drop(tickets, tickets, ABORT_SECONDS)
            self._store.drop()
            self._forget(list(self._datasets))

    def keep_up(self) -> None:
        """Call it a few times a second."""
        with self._lock:
            for lane in self._lanes:
                if lane.current and lane.abort_at is not None and time.monotonic() > lane.abort_at:
                    lane.current.host.interrupt()
            if self._templates and not self._closed:
                self._templates.keep_up()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._forget(list(self._datasets))
            for lane in self._lanes:
                lane.wake.notify()
            if self._templates:
                self._templates.close()
        for thread in self._threads:
            thread.join(BRIEF_SECONDS)  # only a function stuck in this very process outlasts it

    def _learn(self, record: pb.Dataset) -> None:
        """It comes again when it has been described."""
        if (dataset := self._datasets.get(record.uid)) is None:
            templates, store = self._templates, self._store
            hosts = ProcessHosts(record, store, templates) if templates else ThreadHosts(record, store)
            dataset = self._datasets[record.uid] = _Dataset(b"", hosts, record.outline)
        record.ClearField("plan")
        dataset.record = record.SerializeToString()

    def _forget(self, uids: Collection[str]) -> None:
        """Their processes end now, with all that those have started."""
        for dataset in filter(None, (self._datasets.pop(uid, None) for uid in uids)):
            dataset.forgotten = True
            for lane in self._lanes:
                if (executor := lane.executors.get(dataset)) and executor is lane.current:
                    executor.host.interrupt()
                elif executor:
                    lane.executors.pop(dataset).host.close()
            dataset.hosts.close()
            if dataset.folders:  # there may be very many files
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(threading.Thread(target=cache_files.remove, args=(dataset.folders.values(),)))
                self._threads[-1].start()

    def _drop(self, tickets: set[int], abort: Collection[int], seconds: float) -> None:
        for lane in self._lanes:
            for item in [item for item in lane.queue if item[0].ticket in tickets]:
                lane.queue.remove(item)
                self._report(pb.Report(ticket=item[0].ticket, cancelled=True), True)
            lane.dropped |= lane.running in tickets
            if lane.running in abort and lane.abort_at is None:
                lane.abort_at = time.monotonic() + seconds
        self._store.drop(tickets)

    def _feed(self, lane: _Lane) -> None:
        while self._feed_one(lane):
            pass

    def _feed_one(self, lane: _Lane) -> bool:
        with self._lock:
            lane.wake.wait_for(lambda: self._closed or lane.queue)
            if self._closed:
                return False
            task, dataset = lane.queue.popleft()
            lane.running, lane.dropped = task.ticket, False
        self._finish(lane, task, self._run(lane, task, dataset))
        return True

    def _run(self, lane: _Lane, task: pb.Assignment, dataset: _Dataset) -> pb.Report:
        assignment = task.SerializeToString()
        tickets = [each.ticket for each in pb.Locations.FromString(task.inputs).blocks]
        try:
            with self._store.pinned(tickets, lending=False) as blocks:
                local = {ticket: (b.offset, b.size) for ticket, b in zip(tickets, blocks, strict=True) if b}
                return self._execute(
                    lane, dataset, Job(assignment, local=local, access=None if all(blocks) else self._access)
                )
        except DataServiceError as error:
            return pb.Report(failure=to_failure(error))
        except OSError as error:
            return pb.Report(failure=to_failure(UnavailableError(f"this worker cannot start an executor: {error}")))
        except Crash as crash:
            if crash.lingering:
                lane.written = None  # its place is never used again
            if lane.dropped or dataset.forgotten or crash.innocent:
                return pb.Report(cancelled=True)
            place = "a block" if task.HasField("block") else "the sample rows"
            if task.HasField("block"):
                with contextlib.suppress(Crash, DataServiceError, OSError):
                    place = self._execute(lane, dataset, Job(assignment, name_only=True)).crash or place
            _log.warning("An executor died on %s: %s", place, crash)
            return pb.Report(crash=f"{crash} on {place}")

    def _execute(self, lane: _Lane, dataset: _Dataset, job: Job) -> pb.Report:
        with self._lock:
            executor = lane.current = lane.executors.get(dataset) or self._start(lane, dataset)
            if executor.record is not dataset.record:
                job, executor.record = job._replace(dataset=dataset.record), dataset.record
        report = None
        try:
            report = executor.host.run(job._replace(folders=dataset.folders))
            return report
        finally:
            with self._lock:
                lane.current, executor.used = None, time.monotonic()
                if report is None or executor.host.spent or dataset.forgotten:
                    lane.executors.pop(dataset).host.close()

    def _start(self, lane: _Lane, dataset: _Dataset) -> _Executor:
        if dataset.forgotten:
            raise Crash("its job has ended")
        dataset.folders = dataset.folders or cache_files.make_folders(dataset.outline)
        if self._templates and sum(len(each.executors) for each in self._lanes) >= self._most_executors:
            idle = [(e, each) for each in self._lanes for e in each.executors.values() if e is not each.current]
            for oldest, owner in sorted(idle, key=lambda pair: pair[0].used)[:1]:
                owner.executors.pop(oldest.dataset).host.close()
        with shortage("this worker", "start an executor"):
            host = dataset.hosts.start(functools.partial(self._reserve, lane))
        return lane.executors.setdefault(dataset, _Executor(dataset, host))

    def _reserve(self, lane: _Lane, size: int) -> Stored:
        lane.written = self._store.reserve(size)
        return lane.written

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
            self._report(report, not lane.queue)
