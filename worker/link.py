"""A worker's stream to the dispatcher: orders in; reports and heartbeats out."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import grpc

from dataset_core.errors import ConflictError, DataServiceError, UnavailableError
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherStub
from dataset_core.waiting import BRIEF_SECONDS

HEARTBEAT_SECONDS = 0.5

_log = logging.getLogger("dataset_service.worker")
_Loss = tuple[DataServiceError, float] | None  # why and when, until it is logged


class Link:
    """Registers under a new id after every break, for as long as it takes."""

    def __init__(self, address: str, credentials: rpc.Credentials) -> None:
        self._peer, self._credentials = f"the dispatcher at {address}", credentials
        self._channel = credentials.channel(address)
        self._changed = threading.Condition()
        self._reports: list[pb.Report] = []
        self._receipts: list[pb.Receipt] = []
        self._due, self._linger = 0.0, 0.0
        self._stream = 0
        self._draining = self._leaving = self._closed = False
        self._thread: threading.Thread | None = None
        self.registered = threading.Event()
        self.error: DataServiceError | None = None

    def start(self, info: pb.WorkerInfo, obey: Callable[[pb.Orders], None], reset: Callable[[], None]) -> None:
        self._thread = threading.Thread(
            target=self._run, args=(info, obey, reset), name="dataset-service-link", daemon=True
        )
        self._thread.start()

    def report(self, report: pb.Report, urgent: bool) -> None:
        with self._changed:
            self._reports.append(report)
            self._send_within(0 if urgent else self._linger)

    def pass_on(self, receipt: pb.Receipt) -> None:
        with self._changed:
            self._receipts.append(receipt)
            self._send_within(0)

    def drain(self) -> None:
        with self._changed:
            self._draining = True
            self._send_within(0)

    def leave(self) -> None:
        """Tells the dispatcher that the end of this stream is no crash."""
        with self._changed:
            self._leaving = True
            self.drain()
        if self._thread and self.error is None:
            self._thread.join(BRIEF_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._channel.close()
        if self._thread:
            self._thread.join()

    def _send_within(self, seconds: float) -> None:
        if time.monotonic() + seconds < self._due:
            self._due = time.monotonic() + seconds
            self._changed.notify_all()

    def _outgoing(self, info: pb.WorkerInfo, stream: int) -> Iterator[pb.WorkerMessage]:
        yield pb.WorkerMessage(hello=info)
        while True:
            with self._changed:
                while stream == self._stream and (left := self._due - time.monotonic()) > 0:
                    self._changed.wait(left)
                if stream != self._stream:
                    return
                message = pb.WorkerMessage(reports=self._reports, draining=self._draining, receipts=self._receipts)
                self._reports, self._receipts, self._due = [], [], time.monotonic() + HEARTBEAT_SECONDS
                last = self._leaving
            yield message
            if last:
                return

    def _run(self, info: pb.WorkerInfo, obey: Callable[[pb.Orders], None], reset: Callable[[], None]) -> None:
        stub, pause = DispatcherStub(self._channel), 0.02
        lost: _Loss = None
        while not self._closed and not self._draining:
            info.id = uuid.uuid4().hex
            try:
                rpc.refuse_old_dispatcher(self._channel, self._credentials, self._peer, rpc.CONNECT_SECONDS)
                for orders in stub.Work(self._outgoing(info, self._stream), metadata=self._credentials.metadata):
                    lost = _log_loss(lost, 0)
                    self.registered.set()
                    self.error, pause = None, 0.02
                    self._linger = orders.linger_seconds if orders.assignments else self._linger
                    obey(orders)
                error: DataServiceError = UnavailableError(f"{self._peer} (it dropped this worker)")
            except grpc.RpcError as failure:
                error = rpc.translate(failure, self._peer)
            except ConflictError as refusal:
                error = refusal
            except ValueError:  # the channel was closed before the call began
                return
            if self._closed or self._leaving:
                return
            # It is not logged at once, as the worker may be about to end along with its dispatcher.
            first = self.registered.is_set() and self.error is None
            lost = (error, time.monotonic()) if first else _log_loss(lost, BRIEF_SECONDS)
            self.error = error
            with self._changed:
                self._stream += 1
                self._changed.notify_all()
            reset()
            with self._changed:
                self._changed.wait_for(lambda: self._closed, pause)
            pause = min(2 * pause, 0.5)


def _log_loss(lost: _Loss, after: float) -> _Loss:
    if lost is None or time.monotonic() < lost[1] + after:
        return lost
    _log.warning("Lost %s; registering again", lost[0])
    return None
