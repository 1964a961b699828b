"""Passing fetches on to workers, for clients that can reach only the dispatcher. The rows stay opaque bytes."""

import threading
from collections.abc import Collection, Iterator

import grpc

from dataset_core.errors import UnavailableError
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import WorkerStub


class Relayer:
    def __init__(self, credentials: rpc.Credentials) -> None:
        self._credentials = credentials
        self._lock = threading.Lock()
        self._channels: dict[str, grpc.Channel] = {}  # by worker id

    def fetch(
        self, worker: pb.WorkerInfo, request: pb.FetchRequest, context: grpc.ServicerContext
    ) -> Iterator[pb.FetchFrame]:
        peer = f"it could not relay from the worker at {worker.address}"
        with self._lock:
            if worker.id not in self._channels:
                self._channels[worker.id] = self._credentials.channel(worker.address)
            call = WorkerStub(self._channels[worker.id]).Fetch(request, metadata=self._credentials.metadata)

        def cancel() -> None:
            call.cancel()

        if not context.add_callback(cancel):  # so the client's deadline is this call's too
            cancel()
        try:
            yield from call
        except grpc.RpcError as error:
            raise UnavailableError(f"{peer}: {error.details()}") from None

    def keep(self, workers: Collection[str]) -> None:
        """Closes the channels to all other workers, which fails the fetches from them."""
        with self._lock:
            gone = [self._channels.pop(worker) for worker in list(self._channels) if worker not in workers]
        for channel in gone:
            channel.close()
