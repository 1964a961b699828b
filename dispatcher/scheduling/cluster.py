"""The workers, their executors, and what each is running and holding."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dataset_core.protos import service_pb2 as pb
from dispatcher.outbox import Outbox
from dispatcher.scheduling.tasks import Task, Tenant
from dispatcher.scheduling.timing import MOST_QUEUED, STUCK_SECONDS

if TYPE_CHECKING:
    from dispatcher.scheduling.cache import Kept
    from dispatcher.scheduling.ledger import Entry


@dataclass(eq=False)
class Worker:
    info: pb.WorkerInfo
    heard: float
    slots: list["Slot"] = field(default_factory=list)
    alive: bool = True
    draining: bool = False
    on_trial: bool = False  # it is kept for one task, which may kill it
    longest_silence: float = 0.0
    held: dict["Entry", None] = field(default_factory=dict)  # stored blocks that a reader wants
    cached: dict["Entry", None] = field(default_factory=dict)  # the others, oldest first
    kept: dict["Kept", None] = field(default_factory=dict)  # for the `cache` of a job
    held_bytes: int = 0
    kept_bytes: int = 0  # a part of those
    cached_bytes: int = 0
    reserved_bytes: int = 0  # estimates for the blocks assigned to it
    datasets: dict[str, bool] = field(default_factory=dict)  # sent to it, and whether with a description

    def __post_init__(self) -> None:
        self.id = self.info.id
        self.budget = self.info.store_bytes
        self.colocated = "COLOCATED" in (tag.upper() for tag in self.info.tags)
        self.slots = [Slot(self, number) for number in range(self.info.executors)]

    @property
    def usable(self) -> bool:
        return self.alive and not self.draining

    def has_room(self, size: int) -> bool:
        return self.held_bytes + self.reserved_bytes + size <= self.budget


@dataclass(eq=False)
class Slot:
    """One executor, and its queue."""

    worker: Worker
    number: int
    queue: list["Attempt"] = field(default_factory=list)
    since: float = 0.0  # when the first of them began, as far as the reports tell
    long: int = 0  # how many of them are
    tenant: Tenant | None = None  # the last to be given it,
    used_at: float = -math.inf  # when that was,
    used_before: float = -math.inf  # and when another last was

    @property
    def open(self) -> bool:
        """Whether any block may queue on it."""
        return not (self.long or self.worker.on_trial or self.worker.draining)

    def is_stuck(self, tenant: Tenant, now: float) -> bool:
        """Whether another job has kept it so long that even the blocks that belong on it go elsewhere."""
        return self.long > 0 and now - self.since > STUCK_SECONDS and self.queue[0].subject.tenant is not tenant

    def use(self, tenant: Tenant, when: float) -> None:
        if tenant is not self.tenant:
            self.tenant, self.used_before = tenant, self.used_at
        self.used_at = when


@dataclass(eq=False)
class Attempt:
    """One try at a task. Its ticket then names the stored block."""

    ticket: int
    slot: Slot
    subject: Task
    began: float
    reserved: int  # bytes of the store
    charged: float  # seconds, to its job
    long: bool = False
    alone: bool = False  # on its worker
    stopped: bool = False


class Cluster:
    def __init__(self, first_ticket: int, outbox: Outbox) -> None:
        self.workers: dict[str, Worker] = {}
        self.attempts: dict[int, Attempt] = {}
        self.executors = 0
        self.closed: dict[Slot, None] = {}  # those with a long attempt
        self._ticket, self._outbox = first_ticket, outbox
        # The open slots by queue length, so that finding an idle one does not scan them all.
        self._by_load: list[dict[Slot, None]] = [{} for _ in range(MOST_QUEUED + 1)]

    @property
    def slots(self) -> Iterator[Slot]:
        return itertools.chain.from_iterable(worker.slots for worker in self.workers.values())

    def add(self, info: pb.WorkerInfo, now: float) -> Worker:
        worker = self.workers[info.id] = Worker(info, now)
        self.executors += len(worker.slots)
        self._by_load[0].update(dict.fromkeys(worker.slots))
        return worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        self.executors -= len(worker.slots)
        self.retire(worker)
        worker.alive = False

    def retire(self, worker: Worker) -> None:
        """Gives it no more work."""
        worker.draining = True
        for slot in worker.slots:
            self._file(slot)

    def reserve(self, worker: Worker, *, reserved: bool) -> None:
        worker.on_trial = reserved
        for slot in worker.slots:
            self._file(slot)

    def slots_under(self, load: int) -> Iterator[Slot]:
        """Open slots with fewer than `load` attempts, the least busy first."""
        return itertools.chain.from_iterable(self._by_load[:load])

    def lately_idle(self) -> Iterator[Slot]:
        return reversed(self._by_load[0])

    @property
    def least_load(self) -> int:
        """The length of the shortest open queue, or more than any if there is none."""
        for load, bucket in enumerate(self._by_load):
            if bucket:
                return load
        return MOST_QUEUED + 1

    def start(self, slot: Slot, task: Task, now: float, reserved: int, seconds: float) -> Attempt:
        self._ticket += 1
        attempt = self.attempts[self._ticket] = Attempt(self._ticket, slot, task, now, reserved, seconds)
        task.attempts.append(attempt)
        slot.use(task.tenant, now)
        slot.since = slot.since if slot.queue else now
        self._bucket(slot).pop(slot, None)
        slot.queue.append(attempt)
        self._file(slot)
        slot.worker.reserved_bytes += reserved
        return attempt

    def lengthen(self, attempt: Attempt) -> None:
        """Closes its slot until it ends."""
        attempt.long, slot = True, attempt.slot
        slot.long += 1
        attempt.subject.tenant.long[attempt] = self.closed[slot] = None
        self._file(slot)

    def call_back(self, attempt: Attempt) -> None:
        """Its task can go elsewhere at once. If the executor has begun it after all, the result is dropped."""
        if attempt in attempt.subject.attempts:
            self._outbox.to_worker(attempt.slot.worker.id).drop.append(attempt.ticket)
            attempt.subject.give_up(attempt)

    def stop(self, attempt: Attempt) -> None:
        """Also ends the function that is running, at the cost of its process."""
        if not attempt.stopped:
            attempt.stopped, tenant = True, attempt.subject.tenant
            self.call_back(attempt)
            self._outbox.to_worker(attempt.slot.worker.id).abort.append(attempt.ticket)
            tenant.long.pop(attempt, None)

    def finish(self, attempt: Attempt, now: float) -> float:
        """Returns how long it had the executor."""
        slot, seconds = attempt.slot, 0.0
        del self.attempts[attempt.ticket]
        if slot.queue[0] is attempt:
            slot.since, seconds = now, now - slot.since
        if attempt.long:
            attempt.subject.tenant.long.pop(attempt, None)
            slot.long -= 1
            if not slot.long:
                del self.closed[slot]
        self._bucket(slot).pop(slot, None)
        slot.queue.remove(attempt)
        self._file(slot)
        slot.worker.reserved_bytes -= attempt.reserved
        return seconds

    def _file(self, slot: Slot) -> None:
        if slot.open:
            self._bucket(slot)[slot] = None
        else:
            self._bucket(slot).pop(slot, None)

    def _bucket(self, slot: Slot) -> dict[Slot, None]:
        return self._by_load[min(len(slot.queue), MOST_QUEUED)]
