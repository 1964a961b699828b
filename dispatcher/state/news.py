"""What clients are told: where their blocks are, which workers they may read, and how far to ask ahead."""

from collections import Counter
from collections.abc import Collection, Iterable

from dataset_core.protos import service_pb2 as pb
from dispatcher.outbox import Outbox
from dispatcher.scheduling import placement
from dispatcher.scheduling.cluster import Cluster, Worker
from dispatcher.scheduling.ledger import Entry
from dispatcher.state.jobs import Client, Job

LEAST_SHARE = 8


class News:
    def __init__(self, cluster: Cluster, outbox: Outbox) -> None:
        self._cluster, self._outbox = cluster, outbox

    def take(self, client: Client) -> pb.ClientUpdate | None:
        if (update := self._outbox.updates.pop(client.id, None)) is not None:
            for number, reading in client.readings.items():
                if untold := reading.reader.untold:
                    update.readers[number].locations = b"".join(untold)
                    untold.clear()
        return update

    def all_workers(self, client: Client) -> None:
        eligible = placement.eligibility(client.job.settings, client.zone)
        workers = [worker.info for worker in self._cluster.workers.values() if eligible(worker)]
        self._outbox.to_client(client.id).workers.CopyFrom(pb.WorkerList(workers=workers, whole=True))

    def worker_joined(self, worker: Worker, clients: Iterable[Client]) -> None:
        for client in clients:
            if placement.eligibility(client.job.settings, client.zone)(worker):
                self._outbox.to_client(client.id, urgent=False).workers.workers.append(worker.info)

    def worker_left(self, worker: Worker, clients: Iterable[Client]) -> None:
        for client in clients:
            self._outbox.to_client(client.id, urgent=False).workers.left.append(worker.id)

    def share_out(self, jobs: Collection[Job]) -> None:
        """A job asks ahead for an equal part of the executors, or for twice the work that it has under way.

        If each asked for the whole cluster, the ledgers would grow as jobs times executors. A job that is held
        back by its share has all its blocks under way, so its share grows until it no longer is.
        """
        executors = sum(len(worker.slots) for worker in self._cluster.workers.values())
        subjects = (attempt.subject for attempt in self._cluster.attempts.values())
        under_way = Counter(subject.ledger for subject in subjects if isinstance(subject, Entry))
        for job in jobs:
            share = max(LEAST_SHARE, executors // len(jobs), 2 * sum(under_way[ledger] for ledger in job.ledgers()))
            share = 1 << (share - 1).bit_length()  # so that it seldom changes
            share = share if share < executors else 0
            if share != job.share:
                job.share = share
                for client in job.clients:
                    self._outbox.to_client(client, urgent=False).share = share
