"""What has ended or gone wrong. Each kind is kept apart, so that a common one cannot push out a rare one."""

from collections import deque
from collections.abc import Iterable
from typing import TypeVar

from dataset_core.errors import shortened
from dataset_core.protos import service_pb2 as pb

KEPT = 10  # of each kind

Ended = TypeVar("Ended", pb.JobStatus, pb.WorkerStatus)


class Problems:
    """The latest messages from workers, each once."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[int, float]] = {}  # count and time, by worker and message

    def add(self, worker: str, message: str, now: float) -> None:
        key = (worker, shortened(message))
        self._seen[key] = (self._seen.pop(key, (0, 0.0))[0] + 1, now)
        if len(self._seen) > KEPT:
            del self._seen[next(iter(self._seen))]

    def latest(self, now: float) -> list[pb.Problem]:
        return [
            pb.Problem(worker=worker, message=message, count=count, seconds_ago=now - time)
            for (worker, message), (count, time) in self._seen.items()
        ]


class Past:
    def __init__(self) -> None:
        self.errors, self.skips = Problems(), Problems()
        self._jobs = {failed: deque[tuple[float, pb.JobStatus]](maxlen=KEPT) for failed in (False, True)}
        self._workers = {lost: deque[tuple[float, pb.WorkerStatus]](maxlen=KEPT) for lost in (False, True)}

    def add_job(self, job: pb.JobStatus, now: float) -> None:
        self._jobs[job.HasField("failure")].append((now, job))

    def add_worker(self, worker: pb.WorkerStatus, now: float) -> None:
        self._workers[worker.end.fault].append((now, worker))

    def jobs(self, now: float) -> list[pb.JobStatus]:
        jobs = _aged(self._jobs.values(), now)
        for job in jobs:
            if job.HasField("failure"):
                job.failure.seconds_ago += job.end.seconds_ago
        return jobs

    def workers(self, now: float) -> list[pb.WorkerStatus]:
        return _aged(self._workers.values(), now)


def _aged(kinds: Iterable[Iterable[tuple[float, Ended]]], now: float) -> list[Ended]:
    """Copies, oldest first."""
    copies: list[Ended] = []
    for time, ended in sorted((each for kind in kinds for each in kind), key=lambda each: each[0]):
        copies.append(type(ended).FromString(ended.SerializeToString()))
        copies[-1].end.seconds_ago = now - time
    return copies
