"""Rates and verdicts, from samples of the state taken once a second. Time is what the state says it is."""

import statistics
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from dataset_core.protos import service_pb2 as pb
from dispatcher.observe import advice
from dispatcher.observe.advice import Capacity, Tally
from dispatcher.scheduling import placement
from dispatcher.scheduling.cluster import Worker
from dispatcher.state.jobs import Job
from dispatcher.state.machine import State

SAMPLE_SECONDS = 1.0
GLANCE_SECONDS = 0.2  # between looks at which executors are busy
WINDOW_SECONDS = 10
START_SECONDS = 3.0  # for a new worker's executors to load the pipeline
HISTORY_SECONDS = 300
PROBLEMS = 10
PROBLEM_CHARACTERS = 2000


class Series:
    """The latest readings of counters that only grow."""

    def __init__(self, now: float, start: Tally | None = None) -> None:
        self._samples = deque([(now, start or Tally())], maxlen=WINDOW_SECONDS + 1)

    def add(self, now: float, tally: Tally) -> None:
        self._samples.append((now, tally))

    def growth(self, since: float) -> tuple[float, Tally]:
        """The seconds and the counts from the first sample at or after `since` to the last."""
        end, last = self._samples[-1]
        start, first = next((sample for sample in self._samples if sample[0] >= since), (end, last))
        return end - start, last.since(first)

    def rates(self) -> pb.Rates:
        seconds, grown = self.growth(0)
        return pb.Rates(
            rows_per_second=grown.rows / (seconds or 1),
            bytes_per_second=grown.bytes / (seconds or 1),
            wait_share=grown.wait_share,
        )


@dataclass(eq=False)
class JobRecord:
    series: Series
    delivered: pb.ReaderStats = field(default_factory=pb.ReaderStats)
    diagnosis: pb.Diagnosis = field(default_factory=lambda: pb.Diagnosis(bound="measuring", verdict="measuring"))
    heard: dict[str, float] = field(default_factory=dict)  # when each client last told of a reader
    executors: int | None = None
    steady_since: float = 0.0  # waits from before the workers changed say nothing about those of now


class Monitor:
    """Call `client_said` and `worker_said` before the state hears the message, and `tick` after its own."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._jobs: dict[Job, JobRecord] = {}
        self._glances: dict[Worker, deque[float]] = {}
        self._series = Series(state.now)
        self._glanced = self._sampled = self._used = state.now
        self._problems: dict[tuple[str, str], tuple[int, float]] = {}  # count and time, by worker and message
        self.summary = pb.Summary(verdict="measuring")
        self.history: deque[tuple[float, pb.Summary]] = deque(maxlen=HISTORY_SECONDS)

    @property
    def idle_seconds(self) -> float:
        """Since a job was open or a dataset was asked for."""
        return self._state.now - self._used

    def record(self, job: Job) -> JobRecord:
        if not self._jobs:  # the cluster's rates leave out the idle time before it
            self._series = Series(self._state.now, _tally(self.summary.delivered, pb.JobStatus()))
        if job not in self._jobs:
            self._jobs[job] = JobRecord(Series(self._state.now))
        return self._jobs[job]

    def busy(self, worker: Worker) -> float:
        return statistics.fmean(self._glances.get(worker) or [0.0])

    def problems(self) -> list[pb.Problem]:
        return [
            pb.Problem(worker=worker, message=message, count=count, seconds_ago=self._state.now - time)
            for (worker, message), (count, time) in self._problems.items()
        ]

    def client_said(self, client_id: str, message: pb.ClientMessage) -> None:
        if (client := self._state.clients.get(client_id)) is None:
            return
        record = self.record(client.job)
        record.heard[client_id] = self._used = self._state.now
        for demand in message.demands:
            # A reader's first figures are only a baseline: an earlier dispatcher may have counted them.
            if reading := client.readings.get(demand.reader):
                for total in (record.delivered, self.summary.delivered):
                    total.rows += max(0, demand.stats.rows - reading.stats.rows)
                    total.bytes += max(0, demand.stats.bytes - reading.stats.bytes)
                    total.wait_seconds += max(0.0, demand.stats.wait_seconds - reading.stats.wait_seconds)
                    total.seconds += max(0.0, demand.stats.seconds - reading.stats.seconds)

    def worker_said(self, worker: pb.WorkerInfo, message: pb.WorkerMessage) -> None:
        for report in message.reports:
            outcome = report.outcome
            skipped = outcome.first_skipped and f"skipped: {outcome.first_skipped}"
            if text := report.crash or report.failure.message or outcome.failure.message or skipped:
                key = (worker.address, text[:PROBLEM_CHARACTERS])
                self._problems[key] = (self._problems.pop(key, (0, 0.0))[0] + 1, self._state.now)
                if len(self._problems) > PROBLEMS:
                    del self._problems[next(iter(self._problems))]

    def tick(self) -> None:
        state = self._state
        if state.now - self._glanced < GLANCE_SECONDS:
            return
        self._glanced, earlier, self._glances = state.now, self._glances, {}
        for worker in state.cluster.workers.values():
            glances = earlier.get(worker) or deque(maxlen=round(WINDOW_SECONDS / GLANCE_SECONDS))
            # Time in which nobody reads says nothing about whether this worker keeps up.
            if not state.jobs:
                glances.clear()
            glances.append(sum(bool(slot.queue) for slot in worker.slots) / max(1, len(worker.slots)))
            self._glances[worker] = glances
        if state.jobs:
            self._used = state.now
        if state.now - self._sampled >= SAMPLE_SECONDS:
            self._sampled = state.now
            self._sample()

    def _sample(self) -> None:
        state, summary = self._state, self.summary
        self._used = max([self._used, *(dataset.used for dataset in state.datasets.by_uid.values())])
        self._jobs = {job: self.record(job) for job in state.jobs.values()}
        workers = [worker for worker in state.cluster.workers.values() if worker.usable]
        capacity = self._capacity(workers)
        for job, record in self._jobs.items():
            own = capacity
            if job.settings.worker_tags or job.settings.target_workers == "LOCAL":
                tests = [placement.eligibility(job.settings, zone) for zone in {c.zone for c in job.clients.values()}]
                own = self._capacity([worker for worker in workers if any(test(worker) for test in tests)])
            self._judge(job, record, own)
        summary.recommended_workers, summary.verdict = advice.recommend(
            [record.diagnosis for record in self._jobs.values()], capacity, bool(state.datasets.unsettled)
        )
        summary.workers, summary.busy = capacity.workers, capacity.busy
        stored = sum(worker.held_bytes + worker.cached_bytes for worker in workers)
        summary.store_fill = stored / max(1, sum(worker.budget for worker in workers))
        self._series.add(state.now, _tally(summary.delivered, pb.JobStatus()))
        summary.rates.CopyFrom(self._series.rates())
        self.history.append((state.now, pb.Summary(workers=summary.workers, rates=summary.rates)))

    def _judge(self, job: Job, record: JobRecord, capacity: Capacity) -> None:
        now, whole = self._state.now, _tally(record.delivered, job.totals)
        record.series.add(now, whole)
        # Between two epochs a trainer has no reader, and still counts.
        record.heard = {client: time for client, time in record.heard.items() if now - time < 2 * SAMPLE_SECONDS}
        trainers = sum(bool(client.readings) or client.id in record.heard for client in job.clients.values())
        if capacity.executors != record.executors or not trainers or not whole.rows:
            joined = record.executors is not None and capacity.executors > record.executors
            record.steady_since = max(record.steady_since, now + (START_SECONDS if joined else SAMPLE_SECONDS / 2))
            record.executors = capacity.executors
        streams = min(1, trainers) if job.settings.cross_trainer_cache else trainers
        _, recent = record.series.growth(record.steady_since)
        record.diagnosis = advice.diagnose(recent, whole, streams, capacity, record.diagnosis.needed_executors)
        record.diagnosis.rates.CopyFrom(record.series.rates())

    def _capacity(self, workers: Collection[Worker]) -> Capacity:
        executors = sum(len(worker.slots) for worker in workers)
        busy = sum(self.busy(worker) * len(worker.slots) for worker in workers)
        return Capacity(len(workers), executors, busy / max(1, executors))


def _tally(delivered: pb.ReaderStats, made: pb.JobStatus) -> Tally:
    stages = dict(made.stage_seconds)
    return Tally(delivered.rows, delivered.bytes, delivered.wait_seconds, delivered.seconds, made.rows, stages)
