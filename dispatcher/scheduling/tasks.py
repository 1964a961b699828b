"""What executors are given to do, and what is remembered of each job that they work for."""

import abc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.timing import GRACE_SECONDS, LATE_FACTOR

if TYPE_CHECKING:
    from dispatcher.scheduling.cluster import Attempt, Slot, Worker

MOST_TRIES = 3  # a task that crashes so often has failed; one that is late so often is slow, and is left alone
DESCRIBING = -1  # in place of a level
Work = tuple[str, ...]  # the names of what a level does


class Bar(NamedTuple):
    """How a task failed on a worker, and when another worker did it without that."""

    failure: pb.Failure
    level: int
    since: float


@dataclass(eq=False)
class Tenant:
    """A job as the executors know it, from the describing of its dataset on."""

    used: float = 0.0  # executor seconds, by which jobs take turns
    quick: dict[int | Work, bool] = field(default_factory=dict)  # whether the latest such block was not long
    longest: float = 0.0  # that any of its tasks took, with starting the executor
    long: dict["Attempt", None] = field(default_factory=dict)  # those that are not being stopped
    stops: Counter["Slot"] = field(default_factory=Counter)  # since the executor last finished a task
    rests_until: float = 0.0
    proven: dict["Worker", set[int]] = field(default_factory=dict)  # the levels that each has computed
    barred: dict["Worker", Bar] = field(default_factory=dict)

    def patience(self, slot: "Slot") -> float:
        """How long a task may run before it is stopped. It doubles each time, so one that is only slow gets done."""
        return max(GRACE_SECONDS, LATE_FACTOR * self.longest) * 2.0 ** self.stops[slot]

    def forget(self, worker: "Worker") -> None:
        self.proven.pop(worker, None)
        self.barred.pop(worker, None)
        for slot in worker.slots if self.stops else ():
            del self.stops[slot]


class Task(abc.ABC):
    """Computing a block, or describing a dataset. Few meet any trouble, so they share these defaults."""

    attempts: list["Attempt"]
    reruns = 0  # because it was late
    crashes = 0  # of executors
    losses = 0  # of whole workers
    lost_at = 0.0
    doubted: Mapping["Worker", pb.Report] = {}  # results that were set aside
    retry_on: Sequence["Worker"] = ()

    @property
    @abc.abstractmethod
    def tenant(self) -> Tenant: ...

    @property
    @abc.abstractmethod
    def level(self) -> int:
        """Its node in the outline, or DESCRIBING."""

    @property
    def work(self) -> Work:
        return ("describe",)

    @property
    def is_quick(self) -> bool:
        """Going by its level, or before that has run by others like it: the inputs of a mix are often alike."""
        return self.tenant.quick.get(self.level, self.tenant.quick.get(self.work, False))

    def note_pace(self, *, quick: bool) -> None:
        self.tenant.quick[self.level] = self.tenant.quick[self.work] = quick

    @property
    @abc.abstractmethod
    def eligible(self) -> Callable[["Worker"], bool]: ...

    @property
    @abc.abstractmethod
    def missing(self) -> bool:
        """Whether it is wanted, and no attempt is under way."""

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @abc.abstractmethod
    def give_up(self, attempt: "Attempt") -> None:
        """This attempt will have no result."""

    def forget_troubles(self) -> None:
        if self.reruns or self.crashes or self.losses or self.doubted:
            self.reruns = self.crashes = self.losses = 0
            self.doubted, self.retry_on = {}, ()
