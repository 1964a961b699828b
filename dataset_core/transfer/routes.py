"""A dataset's connections to workers, and the choice of protocol for each."""

import logging
import mmap
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

from dataset_core.errors import ConflictError
from dataset_core.forking import register_at_fork
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer import frames
from dataset_core.transfer.survey import Reach
from dataset_core.transfer.transports import (
    GrpcTransport,
    ReceiptLine,
    RelayTransport,
    ShmTransport,
    TcpTransport,
    Transport,
)

_log = logging.getLogger("dataset_service")
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


register_at_fork(before=_count_fork)


@dataclass(eq=False)
class _Route:
    info: pb.WorkerInfo
    protocol: str | None = None  # the one that last worked
    doubtful: bool = True  # until its reach is looked into, and again after each failure
    idle: list[Transport] = field(default_factory=list)
    busy: set[Transport] = field(default_factory=set)
    maps: list[mmap.mmap] = field(default_factory=list)


class Routes:
    """`relay` is the dispatcher's address. The default protocol goes through it only while no worker can be
    reached: as long as one can, the dispatcher moves blocks there, which scales where the relay does not.
    """

    def __init__(
        self,
        credentials: rpc.Credentials,
        host: str,
        protocol: str | None,
        compression: str | None,
        relay: str | None = None,
    ) -> None:
        self._credentials, self._host = credentials, host
        proxied = os.environ.get("DATASET_SERVICE_USE_PROXY") == "1"  # gRPC then gets where a socket does not
        self._relay, self._reach = None if protocol or proxied else relay, Reach()
        self._protocol, self._compression = protocol, compression or ""
        self._lock = threading.RLock()
        self._routes: dict[str, _Route] = {}
        self._fallbacks: set[str] = set()  # the protocols that have been warned of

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
        if not workers:
            self._reach.close()

    def borrow(self, worker: str) -> Transport:
        with self._lock:
            if (route := self._routes.get(worker)) is None:
                raise ConnectionError("it has left")
        if route.protocol == "relay" and not self._cut_off(route):
            route.protocol = None
        with self._lock:
            while route.protocol != "relay" and route.idle and isinstance(route.idle[-1], RelayTransport):
                route.idle.pop().close()
            transport = route.idle.pop() if route.idle else None
        transport = transport or self._connect(route)
        with self._lock:
            route.busy.add(transport)
        return transport

    def receipt_line(self, worker: str, member: str) -> ReceiptLine | None:
        """None unless a socket has reached this worker."""
        route = self._routes.get(worker)
        if route and route.info.tcp_address and route.protocol in ("shm", "tcp"):
            return ReceiptLine(route.info.tcp_address, self._credentials, member)
        return None

    def give_back(self, worker: str, transport: Transport, *, healthy: bool) -> None:
        if healthy and transport.fallback:  # only now is it known that the worker has not simply died
            self._tell_of_fallback(worker, transport)
        try:
            transport.release() if healthy else None
        except OSError:
            healthy = False
        with self._lock:
            if route := self._routes.get(worker):
                route.busy.discard(transport)
                route.doubtful |= not healthy
            if route and healthy:
                route.idle.append(transport)
            else:
                transport.close()

    def give_back_after(self, loan: object, worker: str, transport: Transport) -> None:
        """Sets the connection aside, with its pin, until `loan` is collected. It outlives the dataset if need be."""
        forks = _forks

        def end() -> None:
            if forks == _forks:
                self.give_back(worker, transport, healthy=True)
            else:  # another process has the views too, and the pin lasts until all have closed the socket
                transport.close()

        with self._lock:
            if route := self._routes.get(worker):
                route.busy.discard(transport)
        weakref.finalize(loan, end).atexit = False

    def _connect(self, route: _Route) -> Transport:
        *others, last = sorted(self.protocols(route.info), key=lambda name: name != route.protocol)
        failures: list[str] = []

        def attempt(name: str) -> Transport | None:
            try:
                return self._open(route, name, failures)
            except OSError as error:
                failures.append(f"{name} failed: {error}")
                return None

        if others[:1] == ["shm"] and (transport := attempt(others.pop(0))):
            return transport
        if route.doubtful and self._cut_off(route):
            return self._open(route, "relay", ["no worker can be reached, so all rows pass through the dispatcher"])
        route.doubtful = True
        return next(filter(None, map(attempt, others)), None) or self._open(route, last, failures)

    def _tell_of_fallback(self, worker: str, transport: Transport) -> None:
        """A warning for the first worker with each protocol; a firewall is often the same for hundreds."""
        with self._lock:
            fallback, transport.fallback, route = transport.fallback, None, self._routes.get(worker)
            if fallback and route:
                protocol, why = fallback
                level = logging.DEBUG if protocol in self._fallbacks else logging.WARNING
                self._fallbacks.add(protocol)
                _log.log(
                    level, "Reading the worker at %s over %s, which is slower: %s", route.info.address, protocol, why
                )

    def _cut_off(self, route: _Route) -> bool:
        """Whether the relay is the only way to this worker and to all others."""
        with self._lock:
            routes = list(self._routes.values())
        if not (self._relay and route.info.grpc) or any(
            each.protocol == "shm" and not each.doubtful for each in routes
        ):
            return False
        return self._reach.cut_off(route.info, [each.info for each in routes])

    def _open(self, route: _Route, protocol: str, failures: list[str]) -> Transport:
        """`failures` say why no faster protocol is used."""
        info, credentials = route.info, self._credentials
        transport: Transport
        if protocol == "shm":
            transport = ShmTransport(info.shm_address, credentials.token, route.maps)
        elif protocol == "tcp":
            transport = TcpTransport(info.tcp_address, credentials, self._compression)
        elif protocol == "grpc":
            transport = GrpcTransport(info.address, credentials, self._compression)
        else:
            transport = RelayTransport(self._relay or "", info.id, credentials, self._compression)
        transport.fallback = (protocol, "; ".join(failures)) if failures else None
        route.protocol, route.doubtful = protocol, protocol == "relay"
        return transport
