"""DataServiceDataset: a registered pipeline, read from the service one epoch at a time."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import grpc
import pyarrow as pa

from dataset_client import options
from dataset_client.control.connection import Connection
from dataset_client.control.membership import Membership, opening_of
from dataset_client.expectations import Expectations, Expected
from dataset_client.fetch.prefetcher import Prefetcher
from dataset_client.iterator import EpochIterator, close_with, refuse_fork
from dataset_client.options import CrossTrainerCache, IterationCounter, ShardingPolicy
from dataset_client.wrappers import refuse_other_loaders
from dataset_core import checks, report
from dataset_core.arrays.types import Spec
from dataset_core.checkpoints.changes import Policy
from dataset_core.checkpoints.saved import Checkpoints, Position
from dataset_core.errors import CheckpointError, DataServiceError, NotFoundError
from dataset_core.net import addresses, rpc
from dataset_core.net.security import TLS
from dataset_core.order import positions
from dataset_core.order.outline import Outline
from dataset_core.pipeline.hints import NO_INDEX
from dataset_core.plan.own_modules import PyModule
from dataset_core.plan.plan import Plan
from dataset_core.plan.shipping import pack
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import BRIEF_SECONDS


@dataclass(frozen=True)
class Unregistered:
    """In place of an id: a plan that the dataset registers for its own use."""

    plan: Plan
    py_modules: Iterable[PyModule] | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)


def id_text(dataset_id: str | bytes | int) -> str:
    if isinstance(dataset_id, str | bytes):
        return checks.text("dataset_id", os.fsdecode(dataset_id))
    return str(checks.integer("dataset_id, if not a string,", dataset_id, None))


class DataServiceDataset:
    """Iterate it once for each epoch. docs/options.md describes every argument.

    It belongs to its job until it is closed or collected.
    """

    def __init__(
        self,
        dataset_id: str | bytes | int | Unregistered,
        processing_mode: str | ShardingPolicy,
        address: str,
        protocol: str = "grpc",
        job_name: str | None = None,
        max_outstanding_requests: int | None = None,
        iteration_counter: IterationCounter | None = None,
        output_types: Expected = None,
        output_shapes: Expected = None,
        *,
        task_refresh_interval_hint_ms: int | None = None,
        data_transfer_protocol: str | None = None,
        target_workers: str | None = "AUTO",
        cross_trainer_cache_options: CrossTrainerCache | str | None = None,
        consumer_index: int | None = None,
        num_consumers: int | None = None,
        batch_format: str = "numpy",
        compression: str | None = None,
        worker_tags: str | Iterable[str] = (),
        token: str | None = None,
        tls: TLS | None = None,
        timeout: float = options.TIMEOUT_SECONDS,
        connect_timeout: float = rpc.CONNECT_SECONDS,
    ) -> None:
        self._options = options.parse(
            processing_mode,
            job_name,
            max_outstanding_requests,
            task_refresh_interval_hint_ms,
            data_transfer_protocol,
            compression,
            target_workers,
            worker_tags,
            cross_trainer_cache_options,
            consumer_index,
            num_consumers,
            batch_format,
            timeout,
        )
        if not isinstance(iteration_counter, IterationCounter | None):
            raise TypeError(f"iteration_counter must be an IterationCounter, got {iteration_counter!r}")
        self.iteration_counter = iteration_counter or IterationCounter()
        self.consumer_index, self.num_consumers = consumer_index, num_consumers
        self._expectations = Expectations(output_types, output_shapes)
        self._address = addresses.of_service((protocol, address) if "://" not in str(address) else address)
        checks.choice("protocol", protocol, ("grpc",))
        self._job_name = job_name or ""
        self._packed: pb.Dataset | None = None
        if isinstance(dataset_id, Unregistered):
            self._plan, self._packed = dataset_id.plan, pack(dataset_id.plan, dataset_id.py_modules, dataset_id.env)
            self._packed.opening.CopyFrom(
                opening_of(Outline.from_json(self._packed.outline), self._options, self._job_name)
            )
            self._query = pb.DatasetQuery()
        else:
            self._query = pb.DatasetQuery(id=id_text(dataset_id))
            self._job_name = f"{self._query.id}/{job_name}" if job_name else ""
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._membership: Membership | None = None
        self._latest: Prefetcher | None = None
        self._loaded: Position | None = None
        self._parked: Sequence[dict[str, Any]] = ()  # as the latest epoch was loaded with them
        self._iterator: Callable[[], EpochIterator | None] = lambda: None  # the one that reads it
        self._closed = False
        self._resources = contextlib.ExitStack()
        self._close = close_with(self, self._resources.close)
        self._connection = self._resources.enter_context(
            Connection(self._address, token, tls, timeout, connect_timeout)
        )
        try:
            if self._packed:
                self._query = self._connection.register(self._packed)
            self._attach(wait_for_workers=False)
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> EpochIterator:
        refuse_fork(self._pid)
        if self._job_name:  # else it gives every rank all rows, which is what they expect
            refuse_other_loaders()
        self._iterator = weakref.ref(iterator := EpochIterator(self._start_epoch))
        return iterator

    def __len__(self) -> int:
        """The number of batches that this consumer gets in a whole epoch. TypeError if it is not known."""
        if self._options.mode == ShardingPolicy.OFF or self._options.lease_group == "":
            raise TypeError("the length depends on the workers or on the other consumers of the job")
        membership = self._attached()
        if (rows := membership.stream.length()) is None or rows == float("inf"):
            raise TypeError(
                "the dataset is endless, or only reading it tells its length: that is so for files such as CSV and "
                "JSON, and after a filter or a function that may change the number of rows"
            )
        return membership.share.in_rows_of(membership.stream.outline.root).steps_in(int(rows))

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(f"a dataset cannot be indexed: {NO_INDEX}")

    def __bool__(self) -> bool:
        return True

    @property
    def element_spec(self) -> dict[str, Spec]:
        """Each column's shape and dtype as NumPy arrays, known before any batch is read."""
        return self._spec(self._attached())

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema of a batch."""
        return self._attached().maker.output_schema

    @property
    def files(self) -> list[str]:
        """The files that it reads, which are those that were there when it was registered."""
        return self._checkpoints.files

    def set_epoch(self, epoch: int) -> None:
        """Makes the next iterator read this epoch from its start, unless a loaded state lies within it."""
        self.iteration_counter.set(epoch)
        if self._loaded and self._loaded.epoch != epoch:
            self._loaded = None
        self._latest = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that the latest iterator delivered, as plain JSON values."""
        return self.bookmark()()

    def bookmark(self) -> Callable[[], dict[str, Any]]:
        """A function that gives what `state_dict` would give now. Making one is cheap enough for every batch."""
        position, checkpoints = self._position(), self._checkpoints
        return lambda: checkpoints.save(position())

    def load_state_dict(self, state: Mapping[str, Any], changed: Policy = None) -> None:
        """Makes the next iterator to start continue from that position.

        `changed` says what becomes of an input whose stages or files no longer fit the state: "continue" from its
        place in its source, or "restart". A dict says so by name.
        """
        stream_of = self._resumable().stream_of
        self._load(self._checkpoints.load(state, stream_of, changed))

    def skip(self, batches: int) -> None:
        """Moves the position this many batches on, for the iterator that is under way or else for the next."""
        if checks.integer("batches", batches):
            at = self._position()()
            self._load(replace(at, state=positions.after_steps(at.stream, at.state, batches)))
            if iterator := self._iterator():
                iterator.start_again()

    def stats(self) -> dict[str, Any]:
        """Figures for the latest epoch as this consumer saw it, and the dispatcher's for the job and the cluster.

        Those two are None once the dataset is closed, and while the dispatcher does not answer.
        """
        membership, latest = self._attached(), self._latest
        stats = latest.reader.stats() if latest else pb.ReaderStats()
        return {
            "rows": stats.rows,
            "bytes": stats.bytes,
            "seconds": stats.seconds,
            "wait_seconds": stats.wait_seconds,
            "wait_share": stats.wait_seconds / (stats.seconds or 1),
            "rows_per_second": stats.rows / (stats.seconds or 1),
            "bytes_per_second": stats.bytes / (stats.seconds or 1),
            "skipped_rows": latest.count("skipped") if latest else 0,
            "dropped_rows": latest.count("dropped") if latest else 0,
            "inputs": self._inputs(membership),
            "most_outstanding_requests": latest.most_outstanding if latest else 0,
            "workers": sorted(worker.address for worker in membership.workers),
            "protocols": membership.routes.in_use(),
            **self._service_stats(membership),
        }

    def to_tf_dataset(self) -> Any:
        """A `tf.data.Dataset` that reads an epoch each time it is iterated."""
        from dataset_client.tensorflow import to_tf_dataset  # TensorFlow is optional

        return to_tf_dataset(self)

    def close(self) -> None:
        """Closes its iterators and leaves the job. `state_dict` still works."""
        self._closed = True
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a DataServiceDataset cannot be pickled: create it in the process that reads it, and give a "
            "DataLoader num_workers=0. To save its position, use state_dict()."
        )

    def __repr__(self) -> str:
        return f"<DataServiceDataset {self._query.id or self._plan.structure} at {self._address}>"

    @functools.cached_property
    def _checkpoints(self) -> Checkpoints:
        record = self._attached().record
        return Checkpoints(record.description, record.code)

    def _position(self) -> Callable[[], Position]:
        membership, latest, parked = self._resumable(), self._latest, self._parked
        if self._loaded or not latest or latest.finished:
            position = self._loaded or Position(self.iteration_counter.value, membership.stream, None)
            return lambda: position
        reading, state = latest.reader.reading, latest.position()
        if not latest.reader.contiguous:
            raise CheckpointError("consumers with this trainer id divide the stream; give each its own id")
        return lambda: Position(reading.epoch, reading.stream, state(), parked)

    def _load(self, position: Position) -> None:
        self._attached().stream, self._loaded = position.stream, position
        self.iteration_counter.set(position.epoch)

    def _inputs(self, membership: Membership) -> dict[str, dict[str, int]]:
        if (latest := self._latest) and not self._loaded and membership.stream.outline.root.has_names:
            return positions.inputs_of(latest.reader.reading.stream, latest.reader.reading.epoch, latest.reached)
        at = self._loaded or Position(0, membership.stream, None)
        return positions.inputs_of(at.stream, at.epoch, lambda: at.state)

    def _service_stats(self, membership: Membership) -> dict[str, report.Report | None]:
        query, metadata = pb.JobQuery(uid=membership.job_uid), self._connection.credentials.metadata
        try:
            status = self._connection.stub.GetJobStatus(query, metadata=metadata, timeout=BRIEF_SECONDS)
        except (grpc.RpcError, ValueError):  # the second, if the channel is closed
            return {"job": None, "cluster": None}
        return {"job": next(map(report.of_job, status.jobs), None), "cluster": report.of_cluster(status.summary)}

    def _spec(self, membership: Membership) -> dict[str, Spec]:
        stream = membership.stream
        before = next((node.inputs[0] for node in stream.outline.nodes if node.op == "steps"), stream.outline.root)
        rows = stream.length(before)
        return membership.maker.element_spec(
            rows is not None and (rows == float("inf") or rows % stream.share.size == 0)
        )

    def _attach(self, *, wait_for_workers: bool) -> None:
        local = self._options.target_workers == "LOCAL"
        try:
            record = self._connection.describe(self._query, wait_for_workers=wait_for_workers, local=local)
        except NotFoundError:
            if not self._packed:
                raise
            self._query = self._connection.register(self._packed)  # it expired, or the dispatcher restarted
            return self._attach(wait_for_workers=wait_for_workers)
        if record is None:
            return
        if self._packed:
            record.plan = self._packed.plan
        membership = Membership(self._connection, record, self._options, self._job_name)
        self._expectations.check(self._spec(membership))
        self._resources.callback(membership.close)
        try:
            membership.join_job()
        except BaseException:
            self.close()
            raise
        self._membership, self._packed = membership, None

    def _attached(self) -> Membership:
        refuse_fork(self._pid)
        with self._lock:
            while self._membership is None:
                self._refuse_if_closed()
                self._attach(wait_for_workers=True)
            return self._membership

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise DataServiceError("the dataset was closed")

    def _resumable(self) -> Membership:
        if self._options.lease_group == "":
            raise CheckpointError(
                "a job that is shared first come first served has no exact position. Use consumer_index and "
                "num_consumers, or save the epoch number and use set_epoch()."
            )
        if self._options.mode == ShardingPolicy.OFF:
            raise CheckpointError(
                "parallel_epochs depends on the number of workers and has no exact position. Use "
                'processing_mode="distributed_epoch" with repeat(n), or save the epoch number and use set_epoch().'
            )
        return self._attached()

    def _start_epoch(self) -> Prefetcher:
        """The position is right at every moment. If it is interrupted, the epoch is still to start."""
        membership, at = self._attached(), None
        try:
            with self._lock:
                self._refuse_if_closed()
                loaded, epoch = self._loaded, self.iteration_counter.value
                at = loaded if loaded and loaded.epoch == epoch else Position(epoch, membership.stream, None)
                self._loaded, self._parked = at, at.parked
                latest = membership.start(membership.reading(self.iteration_counter.next(), at.state))
                self._latest, self._loaded = latest, None
            return latest
        except BaseException:
            if at:
                self._loaded = at
                self.iteration_counter.set(at.epoch)
            raise
