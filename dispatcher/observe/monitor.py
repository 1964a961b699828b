"""Rates and verdicts, from samples of the state taken once a second. Time is what the state says it is."""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from dataset_core import report
from dataset_core.errors import shortened
from dataset_core.order.outline import Node
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.observe import advice, waits
from dispatcher.observe.advice import Capacity, Measures
from dispatcher.observe.past import Past
from dispatcher.observe.tallies import LONGER_SECONDS, RECENT_SECONDS, Series, Tally
from dispatcher.scheduling import placement
from dispatcher.scheduling.cluster import Worker
from dispatcher.scheduling.ledger import Entry, Ledger
from dispatcher.scheduling.tasks import Tenant
from dispatcher.state.jobs import Job
from dispatcher.state.machine import State
from dispatcher.state.observer import Observer

SAMPLE_SECONDS = 1.0
GLANCE_SECONDS = 0.2  # between looks at which executors are busy
START_SECONDS = 3.0  # for a new worker's executors to load the pipeline
STALL_SECONDS = 2.5  # without a row, after which the status says what a job waits for
HISTORY_SECONDS = 300
ALERT_SECONDS = 3600  # that a failure stays at the top


def _measuring() -> pb.Diagnosis:
    return pb.Diagnosis(bound="measuring", verdict="measuring")


@dataclass(eq=False)
class JobRecord:
    series: Series
    delivered: pb.ReaderStats = field(default_factory=pb.ReaderStats)
    diagnosis: pb.Diagnosis = field(default_factory=_measuring)
    estimate: float = 0.0  # of the executors needed, when it was last judged
    root: Node | None = None
    heard: dict[str, float] = field(default_factory=dict)  # when each client last told of a reader
    executors: int | None = None
    steady_since: float = 0.0  # waits from before the workers changed say nothing about those of now
    failure: tuple[float, str, str] | None = None  # when, which client and why; until that client gets rows again


class Monitor(Observer):
    """Call `client_said` and `worker_said` before the state hears the message, and `tick` after its own."""

    def __init__(self, state: State) -> None:
        self._state, state.observer = state, self
        self._jobs: dict[Job, JobRecord] = {}
        self._starting: dict[Registered, tuple[float, pb.Diagnosis]] = {}  # with when it was first seen
        self._glances: dict[Worker, deque[float]] = {}
        self._series, self._adviser = Series(state.now), advice.Adviser()
        self._glanced = self._sampled = self._used = state.now
        self._alert: tuple[float, str, str] | None = None  # when, which job and why
        self._summary = pb.Summary(verdict="measuring")
        self.past = Past()
        self.history: deque[tuple[float, pb.Summary]] = deque(maxlen=HISTORY_SECONDS)

    @property
    def idle_seconds(self) -> float:
        """Since a job was open or a dataset was asked for."""
        return self._state.now - self._used

    # ---- Parts of the status

    def summary(self) -> pb.Summary:
        time, job, why = self._alert or (-ALERT_SECONDS, "", "")
        age = self._state.now - time
        self._summary.alert = f"{job} failed {report.duration(age)} ago: {why}" if age < ALERT_SECONDS else ""
        return self._summary

    def of_job(self, job: Job) -> pb.JobStatus:
        entry, record = pb.JobStatus(), self._record(job)
        entry.CopyFrom(job.totals)
        entry.clients = len(job.clients)
        entry.source = ", ".join(scan.summary for scan in job.dataset.record.description.scans)
        entry.delivered.CopyFrom(record.delivered)
        entry.diagnosis.CopyFrom(record.diagnosis)
        for worker, bar in job.tenant.barred.items():
            message, age = shortened(bar.failure.message), self._state.now - bar.since
            entry.barred.add(worker=worker.info.address, message=message, seconds_ago=age)
        if record.failure:
            time, _, why = record.failure
            entry.failure.CopyFrom(pb.Event(reason=why, seconds_ago=self._state.now - time, fault=True))
        return entry

    def of_dataset(self, dataset: Registered) -> pb.JobStatus:
        """The job that it is to become."""
        record, (_, diagnosis) = dataset.record, self._starting.get(dataset) or (0, _measuring())
        name, settings = record.opening.job_name or record.id, record.opening.settings
        return pb.JobStatus(uid=record.uid, name=name, settings=settings, source=record.summary, diagnosis=diagnosis)

    def of_worker(self, worker: Worker) -> pb.WorkerStatus:
        return pb.WorkerStatus(
            info=worker.info,
            stored_bytes=worker.held_bytes + worker.cached_bytes,
            running=sum(bool(slot.queue) for slot in worker.slots),
            draining=worker.draining,
            busy=self._busy(worker),
            longest_silence=worker.longest_silence,
        )

    # ---- Events

    def client_said(self, client_id: str, message: pb.ClientMessage) -> None:
        if (client := self._state.clients.get(client_id)) is None:
            return
        record = self._record(client.job)
        record.heard[client_id] = self._used = self._state.now
        for demand in message.demands:
            # A reader's first figures are only a baseline: an earlier dispatcher may have counted them.
            if reading := client.readings.get(demand.reader):
                for total in (record.delivered, self._summary.delivered):
                    total.rows += max(0, demand.stats.rows - reading.stats.rows)
                    total.bytes += max(0, demand.stats.bytes - reading.stats.bytes)
                    total.wait_seconds += max(0.0, demand.stats.wait_seconds - reading.stats.wait_seconds)
                    total.seconds += max(0.0, demand.stats.seconds - reading.stats.seconds)
                if record.failure and record.failure[1] == client_id and demand.stats.rows > reading.stats.rows:
                    record.failure = None
            if demand.stats.HasField("failure") and not record.failure:
                record.failure = (self._state.now, client_id, self._failed(client.job.totals, demand.stats.failure))

    def worker_said(self, worker: pb.WorkerInfo, message: pb.WorkerMessage) -> None:
        for each in message.reports:
            if text := each.crash or each.failure.message or each.outcome.failure.message:
                self.past.errors.add(worker.address, text, self._state.now)
            elif each.outcome.first_skipped:
                self.past.skips.add(worker.address, each.outcome.first_skipped, self._state.now)

    def worker_left(self, worker: Worker, why: str) -> None:
        entry, lost = self.of_worker(worker), not worker.draining
        entry.end.CopyFrom(pb.Event(reason=why if lost else "it was stopped", fault=lost))
        self._summary.lost_workers += lost
        self.past.add_worker(entry, self._state.now)

    def job_ended(self, job: Job, *, lost: bool) -> None:
        entry = self.of_job(job)
        entry.end.CopyFrom(pb.Event(reason="its trainer vanished" if lost else "its trainer closed it", fault=lost))
        entry.ClearField("diagnosis")
        self.past.add_job(entry, self._state.now)

    def dataset_failed(self, dataset: Registered) -> None:
        entry = self.of_dataset(dataset)
        entry.failure.CopyFrom(pb.Event(reason=self._failed(entry, dataset.record.failure), fault=True))
        entry.end.CopyFrom(pb.Event(reason="it failed on its first rows", fault=True))
        entry.ClearField("diagnosis")
        self.past.add_job(entry, self._state.now)

    def _failed(self, job: pb.JobStatus, failure: pb.Failure) -> str:
        """Raises the alert, and returns the reason."""
        why = shortened(f"{failure.kind}: {failure.message}")
        self._alert = (self._state.now, report.title(job), why.partition("\n")[0])
        self._summary.failed_jobs += 1
        return why

    # ---- Sampling

    def tick(self) -> None:
        state = self._state
        if state.now - self._glanced < GLANCE_SECONDS:
            return
        self._glanced, earlier, self._glances = state.now, self._glances, {}
        for worker in state.cluster.workers.values():
            glances = earlier.get(worker) or deque(maxlen=round(RECENT_SECONDS / GLANCE_SECONDS))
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

    def _record(self, job: Job) -> JobRecord:
        if not self._jobs:  # the cluster's rates leave out the idle time before it
            self._series = Series(self._state.now, Tally.of(self._summary.delivered, pb.JobStatus()))
        if job not in self._jobs:
            self._jobs[job] = JobRecord(Series(self._state.now))
        return self._jobs[job]

    def _busy(self, worker: Worker) -> float:
        return statistics.fmean(self._glances.get(worker) or [0.0])

    def _sample(self) -> None:
        state, summary = self._state, self._summary
        self._used = max([self._used, *(dataset.used for dataset in state.datasets.by_uid.values())])
        self._jobs = {job: self._record(job) for job in state.jobs.values()}
        workers = [worker for worker in state.cluster.workers.values() if worker.usable]
        capacity = self._capacity(workers)

        def own(settings: pb.JobSettings, zones: Collection[str], tenant: Tenant) -> Capacity:
            if not (which := waits.which_workers(settings, len(barred := tenant.barred))):
                return capacity
            tests = [placement.eligibility(settings, zone) for zone in zones]
            return self._capacity([w for w in workers if w not in barred and any(test(w) for test in tests)], which)

        heads = (slot.queue[0].subject for worker in workers for slot in worker.slots if slot.queue)
        occupied = Counter(subject.ledger for subject in heads if isinstance(subject, Entry))
        judged = [
            self._judge(job, record, own(job.settings, {c.zone for c in job.clients.values()}, job.tenant), occupied)
            for job, record in self._jobs.items()
        ]
        judged += self._judge_starting(own)
        summary.recommended_workers, summary.verdict = self._adviser.advise(judged, capacity)
        summary.workers, summary.busy = capacity.workers, capacity.busy
        stored = sum(worker.held_bytes + worker.cached_bytes for worker in workers)
        summary.store_fill = stored / max(1, sum(worker.budget for worker in workers))
        self._series.add(state.now, Tally.of(summary.delivered, pb.JobStatus()))
        summary.rates.CopyFrom(self._series.rates())
        self.history.append((state.now, pb.Summary(workers=summary.workers, rates=summary.rates)))

    def _judge(
        self, job: Job, record: JobRecord, capacity: Capacity, occupied: Counter[Ledger]
    ) -> tuple[Measures, pb.Diagnosis]:
        now, series = self._state.now, record.series
        record.root = next((ledger.stream.outline.root for ledger in job.ledgers()), record.root)
        series.add(now, whole := Tally.of(record.delivered, job.totals, record.root))
        # Between two epochs a trainer has no reader, and still counts.
        record.heard = {client: time for client, time in record.heard.items() if now - time < 2 * SAMPLE_SECONDS}
        trainers = sum(bool(client.readings) or client.id in record.heard for client in job.clients.values())
        if capacity.executors != record.executors or not trainers or not whole.rows:
            joined = record.executors is not None and capacity.executors > record.executors
            record.steady_since = max(record.steady_since, now + (START_SECONDS if joined else SAMPLE_SECONDS / 2))
            record.executors = capacity.executors
        steady, last = now - record.steady_since, series.growth(STALL_SECONDS)
        measures = Measures(
            capacity,
            report.title(job.totals),
            streams=min(1, trainers) if job.settings.cross_trainer_cache else trainers,
            recent=series.growth(min(steady, RECENT_SECONDS)),
            longer=series.growth(LONGER_SECONDS),
            whole=whole,
            settled=steady >= LONGER_SECONDS,
            waiting_for=waits.of_job(job, now) if not last.rows and last.wait_seconds > STALL_SECONDS / 2 else "",
            occupied=sum(occupied[ledger] for ledger in job.ledgers()),
            held=record.estimate,
        )
        record.diagnosis = advice.diagnose(measures)
        record.diagnosis.rates.CopyFrom(series.rates())
        if record.diagnosis.bound not in ("idle", "waiting"):
            record.estimate = record.diagnosis.needed_executors
        return measures, record.diagnosis

    def _judge_starting(
        self, capacity_of: Callable[[pb.JobSettings, Collection[str], Tenant], Capacity]
    ) -> list[tuple[Measures, pb.Diagnosis]]:
        state, earlier, self._starting, judged = self._state, self._starting, {}, []
        for dataset in state.datasets.unsettled:
            since, opening = earlier.get(dataset, (state.now,))[0], dataset.record.opening
            waiting_for = waits.of_dataset(dataset, state.now) if state.now > since else ""
            capacity = capacity_of(opening.settings, [opening.host], dataset.tenant)
            title = report.title(self.of_dataset(dataset))
            measures = Measures(capacity, title, waiting_for=waiting_for, occupied=len(dataset.attempts))
            judged.append((measures, advice.diagnose(measures)))
            self._starting[dataset] = (since, judged[-1][1])
        return judged

    def _capacity(self, workers: Collection[Worker], which: str = "") -> Capacity:
        executors = sum(len(worker.slots) for worker in workers)
        busy = sum(self._busy(worker) * len(worker.slots) for worker in workers)
        return Capacity(len(workers), executors, busy / max(1, executors), which)
