"""From measurements to a verdict and a number of workers. Nothing here has a clock.

The number follows from what each job's rows cost and how fast its trainers would take them. Neither depends on the
size of the cluster or on which job the executors happen to serve, so the number holds still while those change.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from dataset_core.protos import service_pb2 as pb
from dispatcher.observe.tallies import Tally

MOST_WAIT = 0.05  # of a trainer's time; beyond it the input is the bottleneck
HEADROOM = 1.25  # for uneven blocks, and for work that no stage is charged with
SATURATED = 0.6  # below this share of busy executors, more of them would only be idle too
MOST_GROWTH = 10  # a trainer that does nothing with its batches would ask for no end of workers
FEWEST_SECONDS = 2.0  # of a trainer's time, to judge by
NOISE = 0.1  # an estimate stands until a new one differs by this share


@dataclass(frozen=True)
class Capacity:
    """The workers that can serve a job."""

    workers: int = 0
    executors: int = 0
    busy: float = 0.0
    which: str = ""  # such as " with the tag gpu", if others cannot

    def workers_for(self, executors: float) -> int:
        return max(1, math.ceil(round(executors * max(1, self.workers) / max(1, self.executors), 6)))


@dataclass(frozen=True)
class Measures:
    """Of one job."""

    capacity: Capacity
    title: str = ""
    streams: int = 1  # the trainers that each need rows of their own; 0 if no epoch is being read
    recent: Tally = field(default_factory=Tally)  # since its workers last changed; it tells whether trainers wait
    longer: Tally = field(default_factory=Tally)  # for the estimate
    whole: Tally = field(default_factory=Tally)
    settled: bool = False  # whether its workers have been the same for all of `longer`
    waiting_for: str = ""  # if no rows are arriving
    occupied: int = 0  # executors that are at work on it
    held: float = 0.0  # the last estimate of the executors needed. It stands while there is too little to judge by


def diagnose(job: Measures) -> pb.Diagnosis:
    """`Adviser.advise` completes the verdict of an input-bound job, as that depends on the others."""
    capacity, recent, needed = job.capacity, job.recent, _estimate(job)
    stages = (recent if recent.rows_made else job.whole).stage_seconds
    total = sum(stages.values())
    shares = {stage: seconds / total for stage, seconds in stages.items() if seconds > 0}
    found = pb.Diagnosis(stage_shares=shares, slowest_stage=max(shares, key=shares.__getitem__, default=""))
    waits = f"trainers wait {recent.wait_share:.0%} of the time"
    slowest = f"; the slowest stage is {found.slowest_stage} ({shares[found.slowest_stage]:.0%})" if shares else ""
    only_slow = needed and recent.rows_made and capacity.busy >= SATURATED

    if not job.streams:
        found.bound, found.verdict = "idle", "idle: no epoch is being read"
    elif not capacity.workers or (job.waiting_for and not only_slow):
        # More workers do nothing for a job that hangs, so its estimate lapses.
        found.bound, found.needed_executors = "waiting", (job.held if job.longer.rows else 0) or max(1, job.occupied)
        found.waiting_for = job.waiting_for if capacity.workers else f"a worker{capacity.which}"
        found.verdict = f"waiting for {found.waiting_for}" + "; start one with dataset-worker" * (not capacity.workers)
    elif recent.seconds < FEWEST_SECONDS * job.streams or needed is None:
        found.bound, found.needed_executors = "measuring", job.held
        found.verdict = "measuring" + (": no rows have arrived yet" if needed is None else "") + slowest
    elif recent.wait_share < MOST_WAIT:
        found.bound, found.needed_executors = "trainer", min(needed, capacity.executors)
        enough = capacity.workers_for(found.needed_executors)
        spare = f"{enough} of the {capacity.workers} workers would do"
        found.verdict = f"trainer-bound: {spare if enough < capacity.workers else 'the input keeps up'}; {waits}"
    elif capacity.busy < SATURATED:
        found.bound, found.needed_executors = "delivery", min(needed, capacity.executors)
        found.verdict = (
            f"delivery-bound: more workers will not help; {waits} while executors are {capacity.busy:.0%} busy. "
            "Suspect the network, the trainer's CPU, very short epochs, or input that few executors can share"
        )
    else:
        found.bound, found.needed_executors = "input", min(needed, MOST_GROWTH * capacity.executors)
        found.waiting_for, found.verdict = job.waiting_for, waits + slowest
    return found


class Adviser:
    """Of the number of workers for all jobs together."""

    def __init__(self) -> None:
        self._needed = 0.0  # executors
        self._count = 0

    def advise(self, jobs: Sequence[tuple[Measures, pb.Diagnosis]], capacity: Capacity) -> tuple[int, str]:
        """The number, and the cluster's verdict."""
        active = [(job, found) for job, found in jobs if found.bound != "idle"]
        needed = sum(found.needed_executors for _, found in active)
        if abs(needed - self._needed) > NOISE * self._needed:
            self._needed = needed
        if not active or not capacity.workers:  # the size of a worker is not known
            self._count = max(1, self._count) if active else int(bool(jobs))
            none = jobs and not capacity.workers
            return self._count, "no workers: start one with dataset-worker" if none else "idle: no epoch is being read"
        self._count = self._number(active, capacity)
        short = self._say_what_to_add(active, capacity)
        bounds = {found.bound for _, found in active}
        if short and ("waiting" not in bounds or self._count > capacity.workers):
            return self._count, short
        if "waiting" in bounds:  # the one that holds executors may be why the others wait
            job, found = max(active, key=lambda each: (each[1].bound == "waiting", each[0].occupied))
            return self._count, f"waiting: {job.title} waits for {found.waiting_for}"
        if "measuring" in bounds:
            return self._count, "measuring"
        if "delivery" in bounds:
            return self._count, "delivery-bound: more workers will not help"
        spare = capacity.workers - self._count
        return self._count, f"trainer-bound: {f'remove {_workers(spare)}' if spare else 'the input keeps up'}"

    def _number(self, jobs: Sequence[tuple[Measures, pb.Diagnosis]], capacity: Capacity) -> int:
        count, present, bounds = capacity.workers_for(self._needed), capacity.workers, {f.bound for _, f in jobs}
        if starved := [job for job, found in jobs if found.bound == "input" and not job.capacity.which]:
            spent = sum(sum(job.longer.stage_seconds.values()) for job, _ in jobs)
            if spent > HEADROOM * sum(job.longer.delivered_seconds for job, _ in jobs):
                return count  # executors are busy because they work ahead, which ends by itself
            return max(count, present + all(job.settled for job in starved))  # whatever the estimate says
        if "input" in bounds:
            return count
        count = min(count, max(present, self._count) if bounds & {"measuring", "waiting"} else present)
        if "measuring" in bounds:
            new = any(not found.needed_executors for _, found in jobs)
            return max(count, present if new else min(present, self._count))
        return count

    def _say_what_to_add(self, jobs: Sequence[tuple[Measures, pb.Diagnosis]], capacity: Capacity) -> str:
        """Begins the verdict of each input-bound job. Returns the beginning that asks for the most, if any."""
        needed, beginnings = Counter[Capacity](), []
        for job, found in jobs:
            needed[job.capacity] += found.needed_executors  # type: ignore[assignment]
        for job, found in jobs:
            if found.bound == "input":
                own = job.capacity
                more, which = own.workers_for(needed[own]) - own.workers, own.which
                if not which or more <= 0:
                    more, which = self._count - capacity.workers, ""
                least = "at least " * (found.needed_executors == MOST_GROWTH * own.executors)
                words = f"add {least}{_workers(more)}{which}" if more > 0 else "the workers should soon catch up"
                beginnings.append((more, f"input-bound: {words}"))
                found.verdict = f"input-bound: {words}; {found.verdict}"
        return max(beginnings, default=(0, ""))[1]


def _estimate(job: Measures) -> float | None:
    """The executors that would make rows as fast as the trainers take them when they are not waiting."""
    taken = job.longer if job.longer.rows else job.whole
    made = job.longer if job.longer.rows_made else job.whole
    if not (taken.rows and made.rows_made):
        return None
    rows_per_second = job.streams * taken.rows / max(1e-6, taken.seconds - taken.wait_seconds)
    return HEADROOM * rows_per_second * max(1e-9, made.useful_seconds) / made.rows_made


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"
