"""Telling a fault of the job from a fault of the worker that it was on."""

import itertools
import logging
from collections.abc import Callable, Iterable

from dataset_core.errors import ExecutorCrashError, to_failure
from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.cluster import Attempt, Cluster, Slot, Worker
from dispatcher.scheduling.tasks import DESCRIBING, MOST_TRIES, Bar, Task
from dispatcher.scheduling.timing import GRACE_SECONDS, STUCK_SECONDS

MOST_WORKERS = 8  # that a failing task is tried on
BAR_SECONDS = 60.0  # after which a worker is tried again, as it may have been mended

_log = logging.getLogger("dataset_service.dispatcher")


def is_barred(task: Task, worker: Worker, now: float) -> bool:
    bar = task.tenant.barred.get(worker)
    return bar is not None and now < bar.since + BAR_SECONDS


def slots_for_retry(task: Task, worker: Worker, now: float) -> list[Slot]:
    """The least busy first. A worker that is slow, or out of a reader's reach, can still give its opinion."""
    slots = worker.slots if worker.usable and not is_barred(task, worker, now) else ()
    return sorted((slot for slot in slots if not slot.is_stuck(task.tenant, now)), key=lambda slot: len(slot.queue))


def is_suspect(task: Task) -> bool:
    """Whether one more lost worker would be the last straw. It then runs alone, so that there is no doubt."""
    return task.losses > 0 and task.losses + task.crashes + 1 >= MOST_TRIES


class Blame:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def doubts(self, task: Task, worker: Worker, report: pb.Report, now: float) -> bool:
        """Whether to set a result aside and ask another worker.

        A failure stands once a worker that has done such work before confirms it. Skipped rows are checked too,
        unless they come from such a worker: one that lacks a module would skip them all.
        """
        proven, again = self._is_proven(task, worker), any(each is not worker for each in task.doubted)
        if (proven and again) if _failure_in(report) else (proven or again or not report.outcome.skipped):
            return False
        task.doubted = {**task.doubted, worker: report}
        others = self._others(task, worker, now)
        untried = [each for each in others if each not in task.doubted] if len(task.doubted) < MOST_WORKERS else []
        task.retry_on = _first(each for each in others if self._is_proven(task, each)) or _first(untried)
        return bool(task.retry_on)

    def accepted(self, task: Task, worker: Worker, report: pb.Report, now: float) -> None:
        """The workers on which it failed in a way that it has not here are kept from the job."""
        tenant, outcome = task.tenant, report.outcome
        if not _failure_in(report):
            tenant.proven.setdefault(worker, set()).add(task.level)
            if (
                (bar := tenant.barred.get(worker))
                and bar.level in (task.level, DESCRIBING)
                and not is_barred(task, worker, now)
            ):
                del tenant.barred[worker]
            for other, theirs in task.doubted.items():
                if other is worker or not other.alive:
                    continue
                if failure := _failure_in(theirs):
                    _bar(task, other, failure, now)
                elif theirs.outcome.skipped <= outcome.skipped:
                    tenant.proven.setdefault(other, set()).add(task.level)
                elif theirs.outcome.input_rows <= outcome.input_rows:  # or this one stopped before those rows
                    _bar(task, other, pb.Failure(message=theirs.outcome.first_skipped), now)
        task.forget_troubles()

    def crashed(self, task: Task, worker: Worker, how: str, now: float) -> pb.Failure | None:
        """The failure to pass on, or None if the task should be tried again."""
        task.crashes += 1
        task.retry_on = _first(self._others(task, worker, now))
        if task.crashes < MOST_TRIES:
            return None
        return _crash(
            f"an executor died {task.crashes} times on the same work, last on worker {worker.info.address}: {how}"
        )

    def lost(self, attempt: Attempt, now: float) -> pb.Failure | None:
        """Likewise, when the whole worker has died without a word."""
        task = attempt.subject
        task.losses, task.lost_at = task.losses + 1, now
        if not attempt.alone:
            return None
        return _crash(
            f"a worker or an executor died {task.losses + task.crashes} times on the same work. The last was the "
            f"whole worker {attempt.slot.worker.info.address}, which ran nothing but {task.label}"
        )

    def _is_proven(self, task: Task, worker: Worker) -> bool:
        levels = task.tenant.proven.get(worker, ())
        return task.level in levels or DESCRIBING in levels

    def _others(self, task: Task, worker: Worker, now: float) -> list[Worker]:
        workers = (each for each in self._cluster.workers.values() if each is not worker and task.eligible(each))
        return [each for each in workers if slots_for_retry(task, each, now)]


class Trials:
    """Runs suspects one at a time, each on a worker that does nothing else."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.waiting: dict[Task, Callable[[Slot], bool]] = {}  # with where each may run
        self._worker: Worker | None = None

    def next(self, now: float) -> tuple[Task, Slot] | None:
        """A task to start now, and where. Workers often go in waves, so it lets the last one pass."""
        if self._worker and self._is_under_way(self._worker, now):
            return None
        self.waiting = {task: allowed for task, allowed in self.waiting.items() if task.missing}
        for task, allowed in self.waiting.items():
            workers = self._cluster.workers.values() if now - task.lost_at > GRACE_SECONDS else ()
            if slots := [slot for worker in workers for slot in worker.slots if allowed(slot)]:
                slot = min(slots, key=lambda each: (each.worker is not self._worker, _load(each.worker)))
                self._reserve(slot.worker)
                return (task, slot) if self._is_cleared(slot.worker, now) else None
        self._reserve(None)
        return None

    def _is_under_way(self, worker: Worker, now: float) -> bool:
        """A suspect that hangs must not keep a whole worker. One that is slow to kill has longer each time."""
        for attempt in (slot.queue[0] for slot in worker.slots if slot.queue and slot.queue[0].alone):
            attempt.alone = now - attempt.began < STUCK_SECONDS * 2.0**attempt.subject.losses
            return attempt.alone
        return False

    def _is_cleared(self, worker: Worker, now: float) -> bool:
        busy = [slot for slot in worker.slots if slot.queue]
        for slot in busy:
            if now - slot.since > slot.queue[0].subject.tenant.patience(slot):
                self._cluster.stop(slot.queue[0])
        return not busy

    def _reserve(self, worker: Worker | None) -> None:
        if worker is not self._worker:
            for each in filter(None, (self._worker, worker)):
                self._cluster.reserve(each, reserved=each is worker)
        self._worker = worker


def _bar(task: Task, worker: Worker, failure: pb.Failure, now: float) -> None:
    if worker not in task.tenant.barred:
        _log.warning("Worker %s is kept from a job, which fails only there: %s", worker.info.address, failure.message)
    task.tenant.proven.pop(worker, None)
    task.tenant.barred[worker] = Bar(failure, task.level, now)


def _load(worker: Worker) -> tuple[int, int]:
    return sum(slot.long for slot in worker.slots), sum(len(slot.queue) for slot in worker.slots)


def _first(workers: Iterable[Worker]) -> list[Worker]:
    return list(itertools.islice(workers, MOST_WORKERS))


def _failure_in(report: pb.Report) -> pb.Failure | None:
    holder = report.outcome if report.HasField("outcome") else report
    return holder.failure if holder.HasField("failure") else None


def _crash(what: str) -> pb.Failure:
    advice = "A function crashes, exits or runs out of memory there; list(pipeline) runs it in your own process."
    return to_failure(ExecutorCrashError(f"{what}. {advice}"))
