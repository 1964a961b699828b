"""Single calls to the dispatcher, retried until a deadline."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from dataset_core import checks
from dataset_core.errors import ConflictError, DeadlineError, from_failure
from dataset_core.net import rpc
from dataset_core.net.security import TLS
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherStub
from dataset_core.waiting import Wait

T = TypeVar("T")


@contextlib.contextmanager
def no_local_worker() -> Iterator[None]:
    try:
        yield
    except DeadlineError as error:
        raise ConflictError(f'target_workers="LOCAL": {error}. Start one here, or use "AUTO".') from None


class Connection:
    """Until the dispatcher has answered once, the address may be wrong, so `connect_timeout` applies."""

    def __init__(
        self, address: str, token: str | None, tls: TLS | None, timeout: float, connect_timeout: float
    ) -> None:
        self.address, self.peer = address, f"the dispatcher at {address}"
        self.credentials = rpc.Credentials.of(token, tls)
        self.timeout = checks.seconds("timeout", timeout)
        self.connect_timeout = min(timeout, checks.seconds("connect_timeout", connect_timeout))
        self._channel = self.credentials.channel(address)
        self.stub = DispatcherStub(self._channel)
        self._answered = False

    def call(self, method: Callable[..., T], request: Any, seconds: float = 0) -> T:
        """`seconds` is how long the call is expected to take, beyond the deadline."""
        wait = Wait(self.timeout) if self._answered else Wait(self.connect_timeout, "connect_timeout")

        def attempt() -> T:
            limit = max(1.0, wait.remaining) + seconds
            if not self._answered:
                rpc.refuse_old_dispatcher(self._channel, self.credentials, self.peer, limit - seconds)
            return method(request, metadata=self.credentials.metadata, timeout=limit)

        reply = rpc.retrying(attempt, self.peer, wait)
        self._answered = True
        return reply

    def register(self, dataset: pb.Dataset) -> pb.DatasetQuery:
        query: pb.DatasetQuery = self.call(self.stub.RegisterDataset, dataset, seconds=len(dataset.plan) / 1e6)
        return query

    def describe(self, query: pb.DatasetQuery, *, wait_for_workers: bool, local: bool = False) -> pb.Dataset | None:
        """The dataset once a worker has described it. None if there is no worker to wait for."""
        wait, for_local = Wait(self.timeout), Wait(self.connect_timeout, "connect_timeout")
        while True:
            reply = self.call(self.stub.GetDataset, query, seconds=60 * self._answered)
            if reply.dataset.HasField("failure"):
                raise from_failure(reply.dataset.failure)
            if reply.HasField("dataset"):
                return reply.dataset
            if local and not reply.workers:
                with no_local_worker():
                    for_local.check("a worker on this host")
            elif not (reply.workers or wait_for_workers):
                return None
            query.wait_seconds = min(1.0, wait.remaining, for_local.remaining if local and not reply.workers else 1)
            wait.check(
                "a worker to list the input and run the pipeline on a few rows"
                if reply.workers
                else f"a worker to join {self.peer}, one that this client may read (see target_workers, worker_tags); "
                "start one with dataset-worker"
            )

    def status(self) -> pb.Status:
        return self.call(self.stub.GetStatus, pb.Empty())

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
