"""Blocks that are late: clearing the way behind them, running them again, and stopping the losers."""

from collections.abc import Iterator

from dispatcher.scheduling.blame import is_suspect
from dispatcher.scheduling.cluster import Attempt, Cluster
from dispatcher.scheduling.ledger import Entry, Ledger
from dispatcher.scheduling.tasks import MOST_TRIES, Task
from dispatcher.scheduling.timing import LATE_FACTOR, STUCK_SECONDS, long_seconds


def watch(cluster: Cluster, now: float) -> None:
    """Attends to each executor that has been on one task for long."""
    limit = long_seconds(cluster.executors)
    for slot in [slot for slot in cluster.slots if slot.queue and now - slot.since > limit]:
        running, *behind = slot.queue
        task, age = running.subject, now - slot.since
        if not running.long:
            cluster.lengthen(running)
            task.note_pace(quick=False)
        for attempt in behind:
            # A split that is open here would have to be read again from its start.
            if not _is_sequential(attempt.subject) or (
                age > STUCK_SECONDS and attempt.subject.tenant is not task.tenant
            ):
                cluster.call_back(attempt)
        if age <= task.tenant.patience(slot):
            continue
        if running not in task.attempts:  # it has lost a race, or is wanted no more
            cluster.stop(running)
        elif age > STUCK_SECONDS * (1 + task.reruns) and _may_start_over(running):
            task.reruns += 1
            cluster.stop(running)


def late(ledger: Ledger, now: float) -> Iterator[Entry]:
    """The blocks that hold up a reader and are worth starting on another executor as well."""
    timing = ledger.timing
    patience = max(long_seconds(0), LATE_FACTOR * timing.turnaround) if timing.known else STUCK_SECONDS
    for entry in ledger.awaited:
        is_late = entry.attempts and now - entry.attempts[-1].began > patience * 2.0**entry.reruns
        if is_late and len(entry.attempts) < MOST_TRIES and not (entry.has_one_reader or is_suspect(entry)):
            yield entry


def _may_start_over(attempt: Attempt) -> bool:
    """It could not be raced, and someone waits for it or for its executor."""
    task = attempt.subject
    if task.reruns + 1 >= MOST_TRIES or attempt is not task.attempts[-1] or attempt.alone:
        return False
    if not isinstance(task, Entry):
        return True
    awaited, behind = task.ledger.awaited, (each.subject for each in attempt.slot.queue)
    return any(each in awaited for each in behind) or next(task.ledger.missing_in_order(), None) in awaited


def _is_sequential(task: Task) -> bool:
    return isinstance(task, Entry) and task.node.sizes.sequential
