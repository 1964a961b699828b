"""The workers, their executors, and what each is running and holding."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dataset_core.protos import service_pb2 as pb

if TYPE_CHECKING:
    from dispatcher.datasets import Registered
    from dispatcher.scheduling.ledger import Entry

MOST_QUEUED = 32


@dataclass(eq=False)
class Worker:
    info: pb.WorkerInfo
    heard: float
    slots: list["Slot"] = field(default_factory=list)
    alive: bool = True
    draining: bool = False
    longest_silence: float = 0.0
    held: dict["Entry", None] = field(default_factory=dict)  # stored blocks that a reader wants
    cached: dict["Entry", None] = field(default_factory=dict)  # the others, oldest first
    held_bytes: int = 0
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


@dataclass(eq=False)
class Attempt:
    """One try at computing a block or describing a dataset. Its ticket then names the stored block."""

    ticket: int
    slot: Slot
    subject: "Entry | Registered"
    began: float
    reserved: int = 0


class Cluster:
    def __init__(self, first_ticket: int) -> None:
        self.workers: dict[str, Worker] = {}
        self.attempts: dict[int, Attempt] = {}
        self._ticket = first_ticket
        # The slots of usable workers by queue length, so that finding an idle one does not scan them all.
        self._by_load: list[dict[Slot, None]] = [{} for _ in range(MOST_QUEUED + 1)]

    def add(self, info: pb.WorkerInfo, now: float) -> Worker:
        worker = self.workers[info.id] = Worker(info, now)
        self._by_load[0].update(dict.fromkeys(worker.slots))
        return worker

    def retire(self, worker: Worker) -> None:
        """Gives it no more work."""
        worker.draining = True
        for slot in worker.slots:
            self._bucket(slot).pop(slot, None)

    def slots_under(self, load: int) -> Iterator[Slot]:
        """Slots with fewer than `load` attempts, the least busy first."""
        for bucket in self._by_load[:load]:
            yield from bucket

    @property
    def least_load(self) -> int:
        """The length of the shortest queue, or more than any if there is none."""
        for load, bucket in enumerate(self._by_load):
            if bucket:
                return load
        return MOST_QUEUED + 1

    def start(self, slot: Slot, subject: "Entry | Registered", now: float, reserved: int = 0) -> Attempt:
        self._ticket += 1
        attempt = self.attempts[self._ticket] = Attempt(self._ticket, slot, subject, now, reserved)
        del self._bucket(slot)[slot]
        slot.queue.append(attempt)
        self._bucket(slot)[slot] = None
        slot.worker.reserved_bytes += reserved
        return attempt

    def finish(self, attempt: Attempt) -> None:
        slot = attempt.slot
        del self.attempts[attempt.ticket]
        self._bucket(slot).pop(slot, None)
        slot.queue.remove(attempt)
        if slot.worker.usable:
            self._bucket(slot)[slot] = None
        slot.worker.reserved_bytes -= attempt.reserved

    def _bucket(self, slot: Slot) -> dict[Slot, None]:
        return self._by_load[min(len(slot.queue), MOST_QUEUED)]
