"""The dispatcher as a state machine: events come in as calls, and messages and records go to an outbox.

It has no sockets, threads or clock; time is what `tick` says it is.
"""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from dataset_core import limits
from dataset_core.errors import ConflictError, DataServiceError, LimitError, UnavailableError, to_failure
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Datasets, Registered
from dispatcher.identity import is_twin
from dispatcher.outbox import Outbox
from dispatcher.scheduling import placement, stragglers
from dispatcher.scheduling.blame import Blame
from dispatcher.scheduling.cluster import Attempt, Cluster
from dispatcher.scheduling.ledger import Entry, Ledger
from dispatcher.scheduling.scheduler import Scheduler
from dispatcher.scheduling.tasks import Task
from dispatcher.state.gathering import Gatherings
from dispatcher.state.jobs import Client, Job, Place
from dispatcher.state.observer import Observer

WORKER_TIMEOUT_SECONDS = 8.0
RECONNECT_SECONDS = 2.0  # a client whose connection broke keeps its place this long
RESTART_SECONDS = 15.0  # and this long after the dispatcher restarted

_log = logging.getLogger("dataset_service.dispatcher")


class State:
    def __init__(
        self,
        first_ticket: int,
        worker_addresses: Sequence[str] = (),
        worker_timeout: float = WORKER_TIMEOUT_SECONDS,
    ) -> None:
        self.now = 0.0
        self.outbox = Outbox()
        self.observer = Observer()
        self.cluster = Cluster(first_ticket, self.outbox)
        self.datasets = Datasets(self.outbox)
        self.gatherings = Gatherings()
        self.jobs: dict[str, Job] = {}  # by name, or by uid for a private one
        self.clients: dict[str, Client] = {}
        self._roster = placement.Seats(worker_addresses)
        self._has_roster = bool(worker_addresses)
        self._scheduler = Scheduler(self.cluster, self.outbox)
        self._blame = Blame(self.cluster)
        self._worker_timeout = worker_timeout
        self._swept = self._room = 0.0

    def restore(self, records: Iterable[tuple[str, str, bytes]]) -> None:
        """Takes the stored records: datasets, then jobs, then iterations."""
        jobs = {}
        for kind, key, value in sorted(records, key=lambda r: ("dataset", "job", "iteration").index(r[0])):
            if kind == "dataset":
                self.datasets.restore(pb.Dataset.FromString(value))
            elif kind == "job":
                fields = json.loads(value)
                settings = pb.JobSettings.FromString(bytes.fromhex(fields["settings"]))
                job = jobs[key] = self._new_job(key, fields["name"], self.datasets.by_uid[fields["dataset"]], settings)
                for client, zone in fields["clients"].items():
                    job.clients[client] = self.clients[client] = Client(client, job, zone, RESTART_SECONDS)
            else:
                uid, _, name = key.partition("/")
                jobs[uid].restore_iteration(name, value)
        self.outbox.records.clear()

    def register(self, record: pb.Dataset) -> str:
        """The uid of the dataset to read. A job is described once, and all who join it adopt that."""
        job, fresh = self.jobs.get(record.opening.job_name), not record.HasField("description")
        twin = job.dataset if job and is_twin(job.dataset.record, record) else self.datasets.twin(record)
        if twin and fresh:
            return twin.record.uid
        self.datasets.register(record, self.now)
        return record.uid

    def schedule(self) -> None:
        """Hands out work. The shell calls it after each batch of events."""
        self._scheduler.try_suspects(self.now)
        for dataset in self.datasets.unsettled:
            self._scheduler.describe(dataset, self.now)
        for _ in range(2):  # making room for a block may take the inputs of another
            for job in self.jobs.values():
                job.plan(self._room)
            self._scheduler.fill(self.now)

    def tick(self, now: float) -> None:
        self.now = now
        for worker in [w for w in self.cluster.workers.values() if now - w.heard > self._worker_timeout]:
            self.worker_left(worker.id, f"silent for {self._worker_timeout:g} s", died=False)
        for client in [c for c in self.clients.values() if c.absent_until is not None and c.absent_until <= now]:
            self._remove_client(client)
        for ledger in self._ledgers():
            self._scheduler.race_stragglers(ledger, now)
        stragglers.watch(self.cluster, now)
        self.gatherings.expire(now)
        self.outbox.flush()
        if now - self._swept >= 1:
            self._swept = now
            self._sweep()

    # ---- Workers

    def worker_joined(self, info: pb.WorkerInfo) -> None:
        worker = self.cluster.add(info, self.now)
        for client in self.clients.values():
            if placement.eligibility(client.job.settings, client.zone)(worker):
                self.outbox.to_client(client.id).workers.workers.append(info)
        self.outbox.to_worker(info.id)  # the first orders tell it that it is registered
        _log.info("Worker %s joined with %d executors", info.address, info.executors)
        self._workers_changed()
        for client in self.clients.values():
            self._tell_shards(client)

    def worker_said(self, worker_id: str, message: pb.WorkerMessage) -> None:
        if (worker := self.cluster.workers.get(worker_id)) is None:
            return
        worker.longest_silence, worker.heard = max(worker.longest_silence, self.now - worker.heard), self.now
        if message.draining and not worker.draining:
            self.cluster.retire(worker)
            for entry in list(worker.cached):
                entry.ledger.evict(entry)
            for kept in list(worker.kept):
                kept.cache.drop(kept)
            self._workers_changed()
        for receipt in message.receipts:
            if client := self.clients.get(receipt.member.partition("/")[0]):
                client.job.hear_receipt(client, receipt)
        for report in message.reports:
            attempt = self.cluster.attempts.get(report.ticket)
            if attempt and attempt.slot.worker is worker:
                self._finish(attempt, report)

    def worker_left(self, worker_id: str, why: str, *, died: bool = True) -> None:
        """Unless it was draining, one that `died` may have been killed by what it ran."""
        if (worker := self.cluster.workers.get(worker_id)) is None:
            return
        _log.info("Worker %s left: %s", worker.info.address, why)
        self.observer.worker_left(worker, why)
        died &= not worker.draining
        self.cluster.remove(worker)
        for attempt in [attempt for slot in worker.slots for attempt in slot.queue]:
            task = attempt.subject
            if died and attempt in task.attempts and (failure := self._blame.lost(attempt, self.now)):
                self._fail(task, failure)
            self._finish(attempt, pb.Report(cancelled=True))
        for job in self.jobs.values():
            job.tenant.forget(worker)
        for kept in list(worker.kept):
            kept.cache.drop(kept)
        for entry in [*worker.held, *worker.cached]:
            entry.ledger.evict(entry)
        self.outbox.to_worker(worker_id)  # wakes its stream, which then ends
        del self.outbox.orders[worker_id]
        for client in self.clients:
            self.outbox.to_client(client).workers.left.append(worker_id)
        self._workers_changed()

    def _finish(self, attempt: Attempt, report: pb.Report) -> None:
        task, worker, result = attempt.subject, attempt.slot.worker, report.WhichOneof("result")
        self._scheduler.finish(attempt, report, self.now)
        if attempt not in task.attempts:  # it was dropped, and the worker has been told
            return
        if result == "crash" and (failure := self._blame.crashed(task, worker, report.crash, self.now)):
            self._fail(task, failure)
        elif result in (None, "crash", "cancelled"):
            task.give_up(attempt)
        elif self._blame.doubts(task, worker, report, self.now):
            self.cluster.call_back(attempt)
        elif result == "failure":
            gap = "\n" if "\n" in report.failure.message else " "  # so that it is no part of a traceback
            report.failure.message += f"{gap}(worker {worker.info.address})"
            self._fail(task, report.failure)
        else:
            self._blame.accepted(task, worker, report, self.now)
            if isinstance(task, Entry):
                task.ledger.complete(task, attempt, report, self.now)
                self._scheduler.trim(worker, task)
            elif isinstance(task, Registered):
                self._settle(task, report.description)

    def _fail(self, task: Task, failure: pb.Failure) -> None:
        if isinstance(task, Entry):
            task.ledger.fail(task, failure)
        elif isinstance(task, Registered):
            self._settle(task, failure)

    def _settle(self, dataset: Registered, result: pb.Description | pb.Failure) -> None:
        self.datasets.settle(dataset, result, self.now)
        if dataset.record.HasField("failure"):
            self.observer.dataset_failed(dataset)
            self._unload(dataset.record.uid.__eq__)

    def _workers_changed(self) -> None:
        if self._has_roster:
            self._roster.seat(self.cluster.workers.values())
        self._share_out()
        for job in self.jobs.values():
            job.answer_waiting()
        for ledger in self._ledgers():
            self._scheduler.move_from_unreachable(ledger)

    # ---- Clients

    def client_opened(self, request: pb.Open) -> None:
        client = self.clients.get(request.client) or self._admit(request)
        client.absent_until = None
        update = self.outbox.to_client(client.id)
        update.job_uid, update.outline = client.job.uid, client.job.dataset.record.description.outline
        self._list_workers(client)
        client.job.answer_waiting()

    def client_said(self, client_id: str, message: pb.ClientMessage) -> None:
        if (client := self.clients.get(client_id)) is None:
            return
        for demand in message.demands:
            if demand.reader not in client.readings and not demand.HasField("start"):  # it has been ended
                self.outbox.to_client(client_id).readers[demand.reader].closed = demand.closed
                continue
            try:
                place = client.job.demand(client, demand)
            except DataServiceError as error:
                self.outbox.to_client(client_id).readers[demand.reader].failure.CopyFrom(to_failure(error))
                demand.closed = True
            if demand.closed:
                self._abort(client.readings[demand.reader], client, demand.reader)
                self.outbox.to_client(client_id).readers[demand.reader].closed = True
            elif demand.unreachable and demand.HasField("start"):
                ledger = place.zone.ledger
                ledger.latest_unreachable = place.reader.unreachable
                ledger.unreachable |= place.reader.unreachable
                self._scheduler.move_from_unreachable(ledger)
        if message.refresh:
            client.job.totals.refreshes += 1
            self._list_workers(client)
        if message.bye:
            self._remove_client(client)

    def client_lost(self, client_id: str) -> None:
        if client := self.clients.get(client_id):
            client.absent_until = self.now + RECONNECT_SECONDS

    def _list_workers(self, client: Client) -> None:
        eligible = placement.eligibility(client.job.settings, client.zone)
        workers = [worker.info for worker in self.cluster.workers.values() if eligible(worker)]
        self.outbox.to_client(client.id).workers.CopyFrom(pb.WorkerList(workers=workers, whole=True))
        self._tell_shards(client)

    def _tell_shards(self, client: Client) -> None:
        settings = client.job.settings
        if settings.target_workers == "LOCAL" and settings.processing_mode in placement.STATIC:
            self.outbox.to_client(client.id).shards[:] = self._roster.on_host(client.zone)

    def _admit(self, request: pb.Open) -> Client:
        name, settings = request.job_name, request.settings
        if request.job_uid and name and not settings.num_consumers:
            raise ConflictError(
                "this consumer lost its place in the shared job: it was cut off and its rows went to the others, "
                "or the dispatcher restarted without --work-dir. Create the dataset again."
            )
        dataset = self.datasets.find(pb.DatasetQuery(uid=request.dataset_uid))
        job = self.jobs.get(name)
        if job and all(client.absent_until is not None for client in job.clients.values()):
            raise UnavailableError("the earlier clients of this job name to return or time out")
        if job:
            job.check_joiner(dataset, settings)
        elif len(self.jobs) >= limits.OPEN_JOBS:
            raise LimitError(f"the dispatcher has its limit of {limits.OPEN_JOBS} open jobs; close unused datasets")
        else:
            job = self._new_job(request.client, name, dataset, settings)
            self._share_out()
        zone = placement.zone_of(settings, request.host, not name, self.cluster.workers.values())
        client = job.clients[request.client] = self.clients[request.client] = Client(request.client, job, zone)
        self._store(job)
        return client

    def _new_job(self, uid: str, name: str, dataset: Registered, settings: pb.JobSettings) -> Job:
        job = Job(uid, name, dataset, settings, self.cluster, self._roster, self.outbox, self._scheduler.backlog)
        self.jobs[name or uid] = job
        return job

    def _abort(self, place: Place, client: Client, number: int) -> None:
        """Ends a reading. If it was the ledger's last, functions still running for it are stopped."""
        client.job.end_reading(client, number)
        for attempt in () if place.zone.readers else self.cluster.attempts.values():
            if isinstance(attempt.subject, Entry) and attempt.subject.ledger is place.zone.ledger:
                self.cluster.stop(attempt)

    def _remove_client(self, client: Client) -> None:
        job = client.job
        for number, place in list(client.readings.items()):
            self._abort(place, client, number)
        job.remove(client)
        del self.clients[client.id]
        self.outbox.to_client(client.id)  # wakes its stream, which then ends
        del self.outbox.updates[client.id]
        if job.clients:
            job.answer_waiting()
        else:
            self.observer.job_ended(job, lost=client.absent_until is not None)
            del self.jobs[job.name or job.uid]
            if undelivered := job.close():
                _log.warning("Job %r ended with up to %d rows handed back and undelivered", job.name, undelivered)
            if all(other.dataset is not job.dataset for other in self.jobs.values()):
                self._unload(job.dataset.record.uid.__eq__)
        self._store(job)

    def _store(self, job: Job) -> None:
        if not job.leases:
            return
        if not job.dataset.durable:
            self.datasets.store(job.dataset)
        fields = {
            "name": job.name,
            "dataset": job.dataset.record.uid,
            "settings": job.settings.SerializeToString().hex(),
            "clients": {client.id: client.zone for client in job.clients.values()},
        }
        self.outbox.records["job", job.uid] = json.dumps(fields).encode() if job.clients else None

    # ---- Upkeep

    def _ledgers(self) -> Iterator[Ledger]:
        return (ledger for job in self.jobs.values() for ledger in job.ledgers())

    def _share_out(self) -> None:
        """A job looks ahead for an equal part of the executors, or for as many as it keeps busy.

        If each looked ahead for the whole cluster, the ledgers would grow as jobs times executors.
        """
        workers = self.cluster.workers.values()
        executors, busy = self.cluster.executors, Counter[Ledger]()
        self._room = max(
            1.0, sum(worker.budget for worker in workers) / max(4, sum(bool(job.active) for job in self.jobs.values()))
        )
        for slot in self.cluster.slots:
            if slot.queue and isinstance(subject := slot.queue[0].subject, Entry):
                busy[subject.ledger] += 1
        for job in self.jobs.values():
            own = sum(busy[ledger] for ledger in job.ledgers())
            job.executors = min(executors, max(2 * own, 8, executors // len(self.jobs)))

    def _sweep(self) -> None:
        for job in self.jobs.values():
            job.answer_waiting()
            job.tell_of_progress()
        self._share_out()
        self._scheduler.share_out(self.datasets.unsettled, self.now)
        active = self.datasets.sweep({job.dataset for job in self.jobs.values()}, self.now)
        for attempt in self.cluster.attempts.values():
            # Nobody waits for this description any more, and its function may never return.
            if isinstance(attempt.subject, Registered) and attempt.subject.record.uid not in active:
                self.cluster.stop(attempt)
        self._unload(lambda uid: uid not in active)

    def _unload(self, is_unused: Callable[[str], bool]) -> None:
        """Ends the processes of these datasets on every worker."""
        for worker in self.cluster.workers.values():
            for uid in list(filter(is_unused, worker.datasets)):
                self.outbox.to_worker(worker.id).forget.append(uid)
                del worker.datasets[uid]
