"""The gRPC shell around the state machine."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import grpc

from dataset_core import release, report
from dataset_core.errors import DataServiceError, DeadlineError, UnavailableError
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherServicer
from dispatcher.observe import status
from dispatcher.observe.monitor import Monitor
from dispatcher.scheduling import placement
from dispatcher.server.engine import Engine, Stream
from dispatcher.server.journal import Journal
from dispatcher.server.relay import Relayer
from dispatcher.state.machine import State

In = TypeVar("In")
Out = TypeVar("Out")


class Service(DispatcherServicer):
    def __init__(self, state: State, journal: Journal | None, relay: Relayer) -> None:
        self._state, self._relay = state, relay
        self.monitor = Monitor(state)
        self.http_port = 0
        self.engine = Engine(state, journal, self._tick)
        self._lock, self.event = self.engine.lock, self.engine.event

    def wait_for(self, condition: Callable[[pb.Status], object], timeout: float) -> pb.Status:
        with self._lock:
            if not self._lock.wait_for(lambda: condition(self._snapshot()), timeout):
                raise DeadlineError(f"after {timeout:g} s the status is still\n{self._snapshot()}")
            return self._snapshot()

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
        snapshot = status.snapshot(self._state, self.monitor)
        snapshot.http_port = self.http_port
        return snapshot

    def _tick(self) -> None:
        self.monitor.tick()
        self._relay.keep(self._state.cluster.workers)

    @contextlib.contextmanager
    def _call(self, context: grpc.ServicerContext, peer: str = "client") -> Iterator[None]:
        try:
            stated = dict(context.invocation_metadata()).get(release.HEADER)
            release.check_peer(None if stated is None else str(stated), peer)
            yield
        except UnavailableError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        except DataServiceError as error:
            rpc.refuse(context, error)

    def _await(self, done: Callable[[], object], context: grpc.ServicerContext, seconds: float | None) -> None:
        self.engine.wait(lambda: done() or not context.is_active(), seconds)

    def RegisterDataset(self, request: pb.Dataset, context: grpc.ServicerContext) -> pb.DatasetQuery:
        with self._call(context), self.event() as state:
            return pb.DatasetQuery(uid=state.register(request), without_plan=True)

    def GetDataset(self, request: pb.DatasetQuery, context: grpc.ServicerContext) -> pb.DatasetReply:
        with self._call(context):
            with self.event() as state:
                dataset = state.datasets.find(request)
                dataset.used = state.now
            self._await(lambda: dataset.settled, context, min(request.wait_seconds, 5))
            with self._lock:
                reply = pb.DatasetReply(
                    workers=sum(map(placement.describers(dataset.record.opening), state.cluster.workers.values()))
                )
                if dataset.settled:
                    reply.dataset.CopyFrom(dataset.record if request.without_plan else dataset.whole())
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

        stream = Stream(
            hello.id,
            hear,
            take=lambda: state.outbox.orders.pop(hello.id, None),
            is_member=lambda: hello.id in state.cluster.workers,
            lose=lambda: state.worker_left(hello.id, "its connection closed"),
        )
        with self._call(context, "worker"):
            yield from self._converse(stream, request_iterator, lambda: state.worker_joined(hello))

    def Read(
        self, request_iterator: Iterator[pb.ClientMessage], context: grpc.ServicerContext
    ) -> Iterator[pb.ClientUpdate]:
        state, opening = self._state, next(request_iterator, pb.ClientMessage()).open
        if not opening.client:
            return

        def hear(message: pb.ClientMessage) -> None:
            self.monitor.client_said(opening.client, message)
            state.client_said(opening.client, message)

        stream = Stream(
            opening.client,
            hear,
            take=lambda: state.outbox.updates.pop(opening.client, None),
            is_member=lambda: opening.client in state.clients,
            lose=lambda: state.client_lost(opening.client),
        )
        with self._call(context):
            yield from self._converse(stream, request_iterator, lambda: state.client_opened(opening))

    def _converse(self, stream: Stream[In, Out], incoming: Iterator[In], join: Callable[[], None]) -> Iterator[Out]:
        """Runs one peer's stream: this thread sends its mail while another listens to it."""

        def listen() -> None:
            try:
                with contextlib.suppress(grpc.RpcError):
                    for message in incoming:
                        self.engine.post(stream, message)
            finally:
                self.engine.post(stream, None)

        self.engine.open(stream, join)
        threading.Thread(target=listen, name="dataset-service-listener", daemon=True).start()
        while (message := stream.mail.get()) is not None:
            yield message
        self.engine.check_running()
