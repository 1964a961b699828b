"""A dataset's live side: what it learned from the dispatcher, and its connections."""

import uuid
import weakref

import pyarrow as pa

from dataset_client.control.connection import Connection
from dataset_client.control.reading import Reading
from dataset_client.control.session import Session
from dataset_client.fetch.prefetcher import Prefetcher
from dataset_client.options import Options, ShardingPolicy
from dataset_core import settings
from dataset_core.compute.batches import BatchMaker
from dataset_core.errors import ConflictError, DeadlineError
from dataset_core.order.chunks import Deal
from dataset_core.order.cursor import State
from dataset_core.order.outline import Outline
from dataset_core.order.stream import known_rows
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer.routes import Routes
from dataset_core.waiting import Wait


class Membership:
    def __init__(self, connection: Connection, record: pb.Dataset, options: Options, job_name: str) -> None:
        self.record, self._connection, self._options, self._job_name = record, connection, options, job_name
        self.outline = Outline.from_json(record.outline)
        self.deal = Deal.of(self.outline, options.consumer_index or 0, options.num_consumers or 1)
        schema = pa.ipc.read_schema(pa.py_buffer(record.description.schema))
        self.maker = BatchMaker(
            schema, self.deal, self.outline.batching is not None, options.batch_format, self.outline.bucketing
        )
        self.cuts = [scan.cut for scan in record.description.scans]  # a checkpoint brings its own
        self._host = settings.host_id()
        self.routes = Routes(
            connection.credentials, self._host, options.transfer, options.compression, connection.address
        )
        self._session: Session | None = None
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()

    @property
    def rows(self) -> float | None:
        """In one epoch of one copy of the stream, if that is known."""
        return (
            float("inf") if self.outline.root.endless else known_rows(self.outline.root, self.record.description.scans)
        )

    def join_job(self) -> None:
        options, batching = self._options, self.outline.batching
        job = pb.JobSettings(
            processing_mode=pb.Sharding.Value(options.mode.name),
            target_workers=options.target_workers,
            worker_tags=options.worker_tags,
            num_consumers=options.num_consumers or 0,
            cross_trainer_cache=options.trainer_id is not None,
            batch="any" if options.trainer_id else f"{self.deal.size} ({self.deal.remainder})" if batching else "none",
            endless=self.outline.root.endless,
        )
        opening = pb.Open(
            client=uuid.uuid4().hex,
            dataset_uid=self.record.uid,
            job_name=self._job_name,
            settings=job,
            host=self._host,
        )
        session = self._session = Session(
            self._connection, self.record, opening, options.refresh_seconds, self.routes.update
        )
        session.await_state(lambda: not session.outage, Wait(options.timeout), lambda: session.outage or "")
        if options.target_workers == "LOCAL":
            wait = Wait(self._connection.connect_timeout, "connect_timeout")
            try:
                session.await_state(lambda: session.workers, wait, lambda: "a worker on this host")
            except DeadlineError as error:
                raise ConflictError(f'target_workers="LOCAL": {error}. Start one here, or use "AUTO".') from None
        for worker in session.workers.values():
            self.routes.protocols(worker)

    def reading(self, epoch: int, cuts: list[pb.Cut], start: State | None) -> Reading:
        scans = [pb.ScanInfo() for _ in cuts]
        for scan, described, cut in zip(scans, self.record.description.scans, cuts, strict=True):
            scan.CopyFrom(described)
            scan.cut.CopyFrom(cut)
        options = self._options
        own = options.target_workers == "AUTO" and any("COLOCATED" in map(str.upper, w.tags) for w in self.workers)
        local = own or options.target_workers == "LOCAL"
        return Reading(
            self.outline,
            scans,
            self.deal,
            epoch,
            start,
            options.mode == ShardingPolicy.OFF,
            options.lease_group,
            local,
            private=not self._job_name,
        )

    @property
    def workers(self) -> list[pb.WorkerInfo]:
        return list(self._session.workers.values()) if self._session else []

    @property
    def job_uid(self) -> str:
        return self._session.job_uid if self._session else ""

    def start(self, reading: Reading) -> Prefetcher:
        assert self._session is not None
        options, remote = self._options, any(worker.host != self._host for worker in self.workers)
        follower = self._session.follow(reading)
        prefetcher = Prefetcher(
            self._session, follower, self.routes, self.maker, options.max_outstanding, options.timeout, remote
        )
        self._prefetchers.add(prefetcher)
        return prefetcher

    def close(self) -> None:
        for prefetcher in list(self._prefetchers):
            prefetcher.close()
        if self._session:
            self._session.close()
        self.routes.update({})
