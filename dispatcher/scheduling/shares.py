"""Keeping a job's long blocks within its share of the executors.

Quick blocks of all jobs queue on any executor, since each soon gives it back. A block is *long* unless the last one
of its level was quick, or once it has run for too long. It has an executor to itself, so nothing waits behind it.
"""

import itertools
from collections.abc import Callable, Iterable

from dispatcher.scheduling.cluster import Attempt, Cluster, Slot
from dispatcher.scheduling.tasks import Task, Tenant
from dispatcher.scheduling.timing import GRACE_SECONDS


class Shares:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[Tenant, float] = {}  # until the next review

    def may_take(self, task: Task, slot: Slot, now: float) -> bool:
        """Whether a long block may have this executor. One that no other job has used of late is free for all."""
        tenant = task.tenant
        if now - (slot.used_before if slot.tenant is tenant else slot.used_at) > GRACE_SECONDS:
            return True
        return _has_room(tenant, self._share(task, now), now)

    def ended(self, attempt: Attempt, seconds: float, now: float) -> None:
        """With more jobs than executors, a job that has had one for long then leaves it to the others in turn."""
        tenant = attempt.subject.tenant
        if 0 < (share := self._share(attempt.subject, now)) < 1:
            tenant.rests_until = now + min(seconds, tenant.patience(attempt.slot)) * (1 / share - 1)

    def review(self, waiting: Iterable[tuple[Task, Callable[[Slot], bool]]], now: float) -> None:
        """Stops the long blocks that keep a job from its share. `waiting` has a task of each, and where it may run."""
        self._known.clear()
        if not any(now - slot.since > GRACE_SECONDS for slot in self._cluster.closed if slot.queue):
            return
        for task, allowed in waiting:
            slots, share = self._slots(task), self._share(task, now)
            freeing = any(slot.queue[0].stopped for slot in slots if slot.queue)
            if freeing or any(map(allowed, self._cluster.slots_under(1))) or not _has_room(task.tenant, share, now):
                continue
            most = int(max(1, share)) - len(task.tenant.long)
            for attempt in itertools.islice(_beyond(share, slots, task.tenant, now), most):
                self._cluster.stop(attempt)
                attempt.slot.use(task.tenant, now + GRACE_SECONDS)  # by when it is free

    def _slots(self, task: Task) -> list[Slot]:
        eligible, barred = task.eligible, task.tenant.barred
        workers = (each for each in self._cluster.workers.values() if each.usable and each not in barred)
        return [slot for worker in filter(eligible, workers) for slot in worker.slots]

    def _share(self, task: Task, now: float) -> float:
        """The executors that its job may use, divided among the jobs that use them."""
        if task.tenant not in self._known:
            slots = self._slots(task)
            tenants = {attempt.subject.tenant for slot in slots for attempt in slot.queue} | {task.tenant}
            tenants.update(slot.tenant for slot in slots if slot.tenant and now - slot.used_at <= GRACE_SECONDS)
            self._known[task.tenant] = len(slots) / len(tenants)
        return self._known[task.tenant]


def _has_room(tenant: Tenant, share: float, now: float) -> bool:
    return len(tenant.long) + 1 <= max(1, share) and now >= tenant.rests_until


def _beyond(share: float, slots: list[Slot], claimant: Tenant, now: float) -> list[Attempt]:
    """Other jobs' blocks that may be stopped, the youngest first. A job's oldest has longer, so that it gets on."""
    running: dict[Tenant, list[Slot]] = {}
    for slot in sorted((slot for slot in slots if slot.queue and slot.queue[0].long), key=lambda slot: slot.since):
        running.setdefault(slot.queue[0].subject.tenant, []).append(slot)
    found = [
        slot
        for tenant, own in running.items()
        for count, slot in enumerate(own, 1)
        if tenant is not claimant
        and count > share
        and now - slot.since > (GRACE_SECONDS if count > 1 else tenant.patience(slot))
    ]
    return [slot.queue[0] for slot in sorted(found, key=lambda slot: -slot.since)]
