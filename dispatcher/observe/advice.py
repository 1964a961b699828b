"""From measurements to a verdict and a number of workers. Nothing here has a clock."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dataset_core.protos import service_pb2 as pb

MOST_WAIT = 0.05  # of a trainer's time; beyond it the input is the bottleneck
HEADROOM = 1.25  # for uneven blocks, and for work that no stage is charged with
SATURATED = 0.6  # below this share of busy executors, more of them would only be idle too
MOST_GROWTH = 10  # a trainer that does nothing with its batches would ask for no end of workers
FEWEST_SECONDS = 2.0  # of a trainer's time, to judge by


@dataclass(frozen=True)
class Tally:
    """A job's counters, or their growth over some time."""

    rows: int = 0  # that trainers received
    bytes: int = 0
    wait_seconds: float = 0.0
    seconds: float = 0.0  # that trainers spent in epochs, waiting or not
    rows_made: int = 0
    stage_seconds: Mapping[str, float] = field(default_factory=dict)

    def since(self, earlier: "Tally") -> "Tally":
        return Tally(
            self.rows - earlier.rows,
            self.bytes - earlier.bytes,
            self.wait_seconds - earlier.wait_seconds,
            self.seconds - earlier.seconds,
            self.rows_made - earlier.rows_made,
            {stage: seconds - earlier.stage_seconds.get(stage, 0) for stage, seconds in self.stage_seconds.items()},
        )

    @property
    def wait_share(self) -> float:
        return min(1.0, self.wait_seconds / self.seconds) if self.seconds > 0 else 0.0


@dataclass(frozen=True)
class Capacity:
    """The workers that can serve a job."""

    workers: int = 0
    executors: int = 0
    busy: float = 0.0

    @property
    def worker_size(self) -> float:
        return self.executors / self.workers if self.workers else 1

    def workers_for(self, executors: float) -> int:
        return max(1, math.ceil(round(executors / self.worker_size, 6)))


def diagnose(recent: Tally, whole: Tally, streams: int, capacity: Capacity, held: float) -> pb.Diagnosis:
    """`streams` counts the trainers that each need rows of their own; 0 if no epoch is being read.

    `held` is the last estimate of the executors needed, or 0. It stands while there is too little to judge by.
    """
    work = recent if recent.rows_made else whole  # a block can take longer than `recent` looks back
    total = sum(work.stage_seconds.values())
    shares = {stage: seconds / total for stage, seconds in work.stage_seconds.items() if seconds > 0}
    found = pb.Diagnosis(stage_shares=shares, slowest_stage=max(shares, key=shares.__getitem__, default=""))
    needed = _demand(recent if recent.rows else whole, streams, total / work.rows_made if work.rows_made else None)
    waits = f"trainers wait {recent.wait_share:.0%} of the time"
    slowest = f"; the slowest stage is {found.slowest_stage} ({shares[found.slowest_stage]:.0%})" if shares else ""

    if not streams:
        found.bound, found.verdict = "idle", "idle: no epoch is being read"
    elif not capacity.workers:
        found.bound, found.needed_executors = "input", held or 1
        found.verdict = "input-bound: no worker can serve this job; start one with dataset-worker"
    elif recent.seconds < FEWEST_SECONDS * streams or needed is None:
        found.bound, found.needed_executors = "measuring", held or capacity.executors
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
        wanted = min(max(needed, capacity.executors + capacity.worker_size), MOST_GROWTH * capacity.executors)
        found.bound, found.needed_executors = "input", wanted
        more = _workers(capacity.workers_for(wanted) - capacity.workers)
        found.verdict = f"input-bound: add {'at least ' * (needed > wanted)}{more}; {waits}{slowest}"
    return found


def recommend(jobs: Sequence[pb.Diagnosis], capacity: Capacity, datasets_wait: bool) -> tuple[int, str]:
    """The number of workers for all jobs together, and the cluster's verdict."""
    if not capacity.workers and (jobs or datasets_wait):
        return 1, "no workers: start one with dataset-worker"
    active = [job for job in jobs if job.bound != "idle"]
    if not active:
        return int(bool(jobs or datasets_wait)), "idle: no epoch is being read"
    bounds = {job.bound for job in active}
    # Jobs that are being measured each stand for all the executors, which must not be counted twice.
    judged = sum(job.needed_executors for job in active if job.bound != "measuring")
    count = capacity.workers_for(max(judged, *(job.needed_executors for job in active)))
    if "input" in bounds:
        count = max(count, capacity.workers + 1)
        return count, f"input-bound: add {_workers(count - capacity.workers)}"
    if "measuring" in bounds:
        return count, "measuring"
    count = min(count, capacity.workers)
    if "delivery" in bounds:
        return count, "delivery-bound: more workers will not help"
    spare = capacity.workers - count
    return count, f"trainer-bound: remove {_workers(spare)}" if spare else "trainer-bound: the input keeps up"


def _demand(tally: Tally, streams: int, seconds_per_row: float | None) -> float | None:
    """The executors that would make rows as fast as the trainers take them when they are not waiting."""
    if not tally.rows or seconds_per_row is None:
        return None
    rows_per_second = streams * tally.rows / max(1e-6, tally.seconds - tally.wait_seconds)
    return HEADROOM * rows_per_second * seconds_per_row


def _workers(count: int) -> str:
    return f"{count} worker{'s' * (count != 1)}"
