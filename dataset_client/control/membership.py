"""A dataset's live side: what it learned from the dispatcher, and its connections."""

import logging
import uuid
import weakref
from dataclasses import replace

from dataset_client.control.connection import Connection, no_local_worker
from dataset_client.control.reading import Reading
from dataset_client.control.session import Session
from dataset_client.fetch.prefetcher import Prefetcher
from dataset_client.options import Options, ShardingPolicy
from dataset_core import settings
from dataset_core.compute.batches import BatchMaker
from dataset_core.order.blocks import State
from dataset_core.order.outline import Node, Outline, Share
from dataset_core.order.shards import has_file_for_each
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer.routes import Routes
from dataset_core.waiting import Wait

_log = logging.getLogger("dataset_service")


def opening_of(outline: Outline, options: Options, job_name: str) -> pb.Open:
    share = Share.of(outline.batching, options.consumer_index or 0, options.num_consumers or 1)
    job = pb.JobSettings(
        processing_mode=pb.Sharding.Value(options.mode.name),
        target_workers=options.target_workers,
        worker_tags=options.worker_tags,
        num_consumers=options.num_consumers or 0,
        cross_trainer_cache=options.trainer_id is not None,
        batch="any" if options.trainer_id else f"{share.size} ({share.remainder})" if outline.batching else "none",
        endless=outline.root.endless,
    )
    return pb.Open(job_name=job_name, settings=job, host=settings.host_id(), batch_rows=share.size)


class Membership:
    def __init__(self, connection: Connection, record: pb.Dataset, options: Options, job_name: str) -> None:
        self.record, self._connection, self._options, self._job_name = record, connection, options, job_name
        outline = Outline.from_json(record.description.outline)
        self.share = Share.of(outline.batching, options.consumer_index or 0, options.num_consumers or 1)
        self.maker = BatchMaker.of(outline, self.share, options.batch_format, record.description)
        self._shards: tuple[bool, ...] = ()
        self.stream = self.stream_of(outline)  # a checkpoint brings its own
        self._host = settings.host_id()
        self.routes = Routes(
            connection.credentials, self._host, options.transfer, options.compression, connection.address
        )
        self._session: Session | None = None
        self._prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()

    def stream_of(self, outline: Outline) -> Stream:
        scans, mode = self.record.description.scans, self._options.mode

        def own_part(node: Node) -> Node:
            if node.op != "scan":
                return node
            info, count = scans[node.count or 0], len(self._shards)
            by_file = mode != ShardingPolicy.DATA and has_file_for_each(info, count)
            bundle = min(node.sizes.bundle, len(info.split_rows) // count)  # or some hosts would have none
            return replace(node, shards=self._shards, by_file=by_file, sizes=replace(node.sizes, bundle=bundle))

        outline = outline.with_root(outline.root.changed(own_part)) if self._shards else outline
        return Stream(outline, scans, self.share, mode == ShardingPolicy.OFF)

    def join_job(self) -> None:
        options, outline = self._options, self.stream.outline
        opening = opening_of(outline, options, self._job_name)
        opening.client, opening.dataset_uid = uuid.uuid4().hex, self.record.uid
        session = self._session = Session(
            self._connection, self.record, opening, options.refresh_seconds, self.routes.update
        )
        session.await_state(lambda: not session.outage, Wait(options.timeout), lambda: session.outage or "")
        if options.target_workers == "LOCAL":
            with no_local_worker():
                wait = Wait(self._connection.connect_timeout, "connect_timeout")
                session.await_state(lambda: session.workers, wait, lambda: "a worker on this host")
                session.await_state(
                    lambda: not session.shards or any(session.shards),
                    wait,
                    lambda: "a worker of the roster on this host",
                )
        self._shards = session.shards
        self.stream = self.stream_of(replace(outline, root=Outline.from_json(session.outline).root))
        for worker in session.workers.values():
            self.routes.protocols(worker)
        self._warn_if_cramped()

    def reading(self, epoch: int, start: State | None) -> Reading:
        options = self._options
        own = options.target_workers == "AUTO" and any("COLOCATED" in map(str.upper, w.tags) for w in self.workers)
        local = own or options.target_workers == "LOCAL"
        return Reading(self.stream, epoch, start, options.lease_group, local, private=not self._job_name)

    def _warn_if_cramped(self) -> None:
        stream, room = self.stream, sum(worker.store_bytes for worker in self.workers)
        windows = [
            (node, next(n for n in reversed(list(node.walk())) if n.row_bytes))
            for node in stream.outline.nodes
            if node.window_rows
        ]
        size = sum(min(node.window_rows, stream.estimate(node)) * rows.row_bytes for node, rows in windows)
        if 0 < room < size:
            _log.warning(
                "A shuffle window holds %d bytes and the workers' stores %d, so blocks are computed many "
                "times. Raise --store-bytes, or lower shuffle(window_rows=...).",
                size,
                room,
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
        reader = self._session.follow(reading)
        prefetcher = Prefetcher(
            self._session, reader, self.routes, self.maker, options.max_outstanding, options.timeout, remote
        )
        self._prefetchers.add(prefetcher)
        return prefetcher

    def close(self) -> None:
        for prefetcher in list(self._prefetchers):
            prefetcher.close()
        if self._session:
            self._session.close()
        self.routes.update({})
