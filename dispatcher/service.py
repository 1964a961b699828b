"""The gRPC shell around the state machine. Each event is applied and committed under one lock."""

import contextlib
import logging
import sqlite3
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from dataset_core import report
from dataset_core.errors import DataServiceError, DeadlineError, UnavailableError
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherServicer
from dispatcher import status
from dispatcher.journal import Journal
from dispatcher.monitor import Monitor
from dispatcher.relay import Relayer
from dispatcher.state import State

In = TypeVar("In")
Out = TypeVar("Out")

_log = logging.getLogger("dataset_service.dispatcher")


class Service(DispatcherServicer):
    def __init__(self, state: State, journal: Journal | None, relay: Relayer) -> None:
        self._state, self._journal, self._relay = state, journal, relay
        self.monitor = Monitor(state)
        self._lock = threading.Condition()
        self._streams: dict[str, threading.Event] = {}  # the one current stream of each worker and client
        self.halted = threading.Event()
        self.error: DataServiceError | None = None

    def halt(self) -> None:
        """Freezes the state, so that the connections that now break are not taken for deaths."""
        with self._lock:
            self.halted.set()
            self._lock.notify_all()
            for wake in self._streams.values():
                wake.set()

    @contextlib.contextmanager
    def event(self) -> Iterator[State]:
        """Nothing that the event causes is sent before its records are committed."""
        with self._lock:
            self._check_running()
            yield self._state
            self._state.schedule()
            outbox = self._state.outbox
            try:
                if self._journal and outbox.records:
                    self._journal.commit(outbox.records)
            except sqlite3.Error as error:
                self.error = UnavailableError(f"the dispatcher cannot write its state and has stopped: {error}")
                _log.error("%s", self.error)
                self.halt()
                self._check_running()
            outbox.records.clear()
            while outbox.touched:
                if wake := self._streams.get(outbox.touched.pop()):
                    wake.set()
            self._lock.notify_all()

    def wait_for(self, condition: Callable[[pb.Status], object], timeout: float) -> pb.Status:
        with self._lock:
            if not self._lock.wait_for(lambda: condition(self._snapshot()), timeout):
                raise DeadlineError(f"after {timeout:g} s the status is still\n{self._snapshot()}")
            return self._snapshot()

    def tick(self, seconds: float) -> None:
        with self.event() as state:
            state.tick(state.now + seconds)
            self.monitor.tick()
        self._relay.keep(state.cluster.workers)

    def overview(self) -> report.Report:
        """The status as plain values, with the history of its rates."""
        with self._lock:
            snapshot, history, now = self._snapshot(), list(self.monitor.history), self._state.now
        keys = ("workers", "rows_per_second", "bytes_per_second", "wait_share")
        points = [(now - time, report.of_cluster(summary)) for time, summary in history]
        return report.of_status(snapshot) | {
            "history": [{"seconds_ago": age, **{key: point[key] for key in keys}} for age, point in points]
        }

    def _snapshot(self) -> pb.Status:
        return status.snapshot(self._state, self.monitor)

    def _check_running(self) -> None:
        if self.halted.is_set():
            raise UnavailableError("it is stopping")

    @contextlib.contextmanager
    def _call(self, context: grpc.ServicerContext) -> Iterator[None]:
        try:
            yield
        except UnavailableError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except DataServiceError as error:
            rpc.refuse(context, error)

    def _await(self, done: Callable[[], object], context: grpc.ServicerContext, seconds: float | None) -> None:
        with self._lock:
            self._lock.wait_for(lambda: done() or self.halted.is_set() or not context.is_active(), seconds)
            self._check_running()

    def RegisterDataset(self, request: pb.Dataset, context: grpc.ServicerContext) -> pb.Empty:
        with self._call(context), self.event() as state:
            state.datasets.register(request, state.now)
        return pb.Empty()

    def GetDataset(self, request: pb.DatasetQuery, context: grpc.ServicerContext) -> pb.DatasetReply:
        with self._call(context):
            with self.event() as state:
                dataset = state.datasets.find(request)
                dataset.used = state.now
            self._await(lambda: dataset.settled, context, min(request.wait_seconds, 5))
            with self._lock:
                reply = pb.DatasetReply(workers=len(state.cluster.workers))
                if dataset.settled:
                    reply.dataset.CopyFrom(dataset.record)
        if request.without_plan and reply.HasField("dataset"):
            reply.dataset.ClearField("plan")
        return reply

    def DeleteDataset(self, request: pb.DatasetQuery, context: grpc.ServicerContext) -> pb.Empty:
        with self._call(context), self.event() as state:
            state.datasets.delete(request)
        return pb.Empty()

    def GetStatus(self, request: pb.Empty, context: grpc.ServicerContext) -> pb.Status:
        with self._lock:
            return self._snapshot()

    def GetJobStatus(self, request: pb.JobQuery, context: grpc.ServicerContext) -> pb.Status:
        with self._lock:
            return status.of_job(self._state, self.monitor, request.uid)

    def Relay(self, request: pb.RelayRequest, context: grpc.ServicerContext) -> Iterator[pb.FetchFrame]:
        with self._call(context):
            with self._lock:
                worker = self._state.cluster.workers.get(request.worker)
            if worker is None:
                raise UnavailableError("the worker to relay from has left")
            yield from self._relay.fetch(worker.info, request.fetch, context)

    def Gather(self, request: pb.GatherRequest, context: grpc.ServicerContext) -> pb.GatherReply:
        with self._call(context):
            with self.event() as state:
                round = state.gatherings.join(request, state.now)
            self._await(lambda: round.error or round.complete, context, None)
            if round.error or not round.complete:
                raise round.error or UnavailableError("the call was cancelled")
            return pb.GatherReply(payloads=round.payloads)

    def Work(self, request_iterator: Iterator[pb.WorkerMessage], context: grpc.ServicerContext) -> Iterator[pb.Orders]:
        state, hello = self._state, next(request_iterator, pb.WorkerMessage()).hello
        if not hello.id:
            return

        def hear(message: pb.WorkerMessage) -> None:
            self.monitor.worker_said(hello, message)
            state.worker_said(hello.id, message)

        with self._call(context):
            yield from self._converse(
                hello.id,
                request_iterator,
                context,
                join=lambda: state.worker_joined(hello),
                hear=hear,
                take=lambda: state.outbox.orders.pop(hello.id, None),
                is_member=lambda: hello.id in state.cluster.workers,
                lose=lambda: state.worker_left(hello.id, "its connection closed"),
            )

    def Read(
        self, request_iterator: Iterator[pb.ClientMessage], context: grpc.ServicerContext
    ) -> Iterator[pb.ClientUpdate]:
        state, opening = self._state, next(request_iterator, pb.ClientMessage()).open
        if not opening.client:
            return

        def hear(message: pb.ClientMessage) -> None:
            self.monitor.client_said(opening.client, message)
            state.client_said(opening.client, message)

        with self._call(context):
            yield from self._converse(
                opening.client,
                request_iterator,
                context,
                join=lambda: state.client_opened(opening),
                hear=hear,
                take=lambda: state.take_update(opening.client),
                is_member=lambda: opening.client in state.clients,
                lose=lambda: state.client_lost(opening.client),
            )

    def _converse(
        self,
        peer: str,
        incoming: Iterator[In],
        context: grpc.ServicerContext,
        *,
        join: Callable[[], None],
        hear: Callable[[In], None],
        take: Callable[[], Out | None],
        is_member: Callable[[], bool],
        lose: Callable[[], None],
    ) -> Iterator[Out]:
        """Runs one peer's stream: this thread sends its mail while another listens to it."""
        wake = threading.Event()

        def is_current() -> bool:
            return self._streams.get(peer) is wake

        def listen() -> None:
            with contextlib.suppress(UnavailableError):
                try:
                    with contextlib.suppress(grpc.RpcError):
                        for message in incoming:
                            with self.event():
                                if is_current():
                                    hear(message)
                finally:
                    with self.event():
                        if is_current():
                            del self._streams[peer]
                            lose()
                        wake.set()

        with self.event():
            join()
            if replaced := self._streams.get(peer):
                replaced.set()
            self._streams[peer] = wake
        threading.Thread(target=listen, name="dataset-service-listener", daemon=True).start()
        while True:
            wake.wait()
            with self._lock:
                wake.clear()
                self._check_running()
                if not (is_current() and is_member()):
                    return
                message = take()
            if message is not None:
                yield message
