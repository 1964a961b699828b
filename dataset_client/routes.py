"""A dataset's connections to workers, and the choice of protocol for each."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa

from dataset_client.transports import GrpcTransport, ShmTransport, TcpTransport, Transport
from dataset_core.errors import ConflictError
from dataset_core.net import frames, rpc
from dataset_core.protos import service_pb2 as pb


@dataclass(eq=False)
class _Route:
    info: pb.WorkerInfo
    protocol: str | None = None  # the one that last worked
    idle: list[Transport] = field(default_factory=list)
    busy: set[Transport] = field(default_factory=set)
    maps: list[pa.Buffer] = field(default_factory=list)


class Routes:
    """`relay` is the dispatcher's address: the last resort of the default protocol."""

    def __init__(
        self,
        credentials: rpc.Credentials,
        host: str,
        protocol: str | None,
        compression: str | None,
        relay: str | None = None,
    ) -> None:
        self._credentials, self._host, self._relay = credentials, host, relay
        self._protocol, self._compression = protocol, compression or ""
        self._lock = threading.RLock()
        self._routes: dict[str, _Route] = {}

    def protocols(self, worker: pb.WorkerInfo) -> list[str]:
        """Those to try, fastest first. Only the default falls back."""
        usable = {
            "shm": worker.shm_address and worker.host == self._host and not self._credentials.tls,
            "tcp": worker.tcp_address,
            "grpc": worker.grpc,
        }
        offered = [name for name in frames.PROTOCOLS if usable[name]]
        chosen = [name for name in offered if self._protocol in (None, name)]
        if not chosen:
            raise ConflictError(
                f"data_transfer_protocol={self._protocol!r} cannot be used with the worker at {worker.address}, "
                f"which offers this client {offered}. `shm` needs the same host and no TLS; None picks the fastest."
            )
        return chosen

    def in_use(self) -> dict[str, str]:
        with self._lock:
            return {route.info.address: route.protocol for route in self._routes.values() if route.protocol}

    def update(self, workers: Mapping[str, pb.WorkerInfo]) -> None:
        """Fetches from workers that are gone fail at once."""
        with self._lock:
            for route in (route for worker, route in self._routes.items() if worker not in workers):
                for transport in route.busy:
                    transport.interrupt()
                while route.idle:
                    route.idle.pop().close()
            self._routes = {worker: self._routes.get(worker) or _Route(info) for worker, info in workers.items()}

    def borrow(self, worker: str) -> Transport:
        with self._lock:
            if (route := self._routes.get(worker)) is None:
                raise ConnectionError("it has left")
            transport = route.idle.pop() if route.idle else None
        transport = transport or self._connect(route)
        with self._lock:
            route.busy.add(transport)
        return transport

    def give_back(self, worker: str, transport: Transport, *, healthy: bool) -> None:
        try:
            transport.release() if healthy else None
        except OSError:
            healthy = False
        with self._lock:
            if route := self._routes.get(worker):
                route.busy.discard(transport)
            if route and healthy:
                route.idle.append(transport)
            else:
                transport.close()

    def _connect(self, route: _Route) -> Transport:
        *others, last = sorted(self.protocols(route.info), key=lambda name: name != route.protocol)
        for name in others:
            with contextlib.suppress(OSError):
                return self._open(route, name)
        return self._open(route, last)

    def _open(self, route: _Route, protocol: str) -> Transport:
        info, credentials = route.info, self._credentials
        transport: Transport
        if protocol == "shm":
            transport = ShmTransport(info.shm_address, credentials.token, route.maps)
        elif protocol == "tcp":
            transport = TcpTransport(info.tcp_address, credentials, self._compression)
        else:
            transport = GrpcTransport(info.address, credentials, self._compression)
        route.protocol = protocol
        return transport
