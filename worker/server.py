"""A worker that runs in this process."""

import atexit
import contextlib
import itertools
import logging
import math
import socket
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Self

from dataset_core import checks, health, settings
from dataset_core.errors import UnavailableError
from dataset_core.net import addresses, rpc
from dataset_core.net.security import TLS
from dataset_core.processes import shortage
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer import frames
from dataset_core.waiting import Wait
from worker import resources
from worker.inputs import Access
from worker.link import Link
from worker.pool import Pool
from worker.serving import ShmServer, TcpServer, grpc_handler
from worker.store import Store

DRAIN_SECONDS = 10.0
_TICKS_A_SECOND = 4

_log = logging.getLogger("dataset_service.worker")


class WorkerServer:
    """Serves from creation, which waits for the dispatcher, until `stop` or the end of its `with` block.

    `processes` defaults to one for each usable core. With 0, functions run on a thread of this process,
    and a pipeline built here is run as it is, so mocks, counters and breakpoints work.
    `search_path` is where executors look for modules that functions import; by default, where this
    process does.
    """

    def __init__(
        self,
        dispatcher: str | tuple[str, str],
        *,
        processes: int | None = None,
        store_bytes: int | None = None,
        tags: Iterable[str] = (),
        protocols: Iterable[str] = frames.PROTOCOLS,
        host: str = "127.0.0.1",
        port: int = 0,
        tcp_port: int = 0,
        advertise_host: str | None = None,
        host_id: str | None = None,
        search_path: Sequence[str] | None = None,
        token: str | None = None,
        tls: TLS | None = None,
        plaintext: bool = False,
        connect_timeout: float = rpc.CONNECT_SECONDS,
    ) -> None:
        address, credentials = addresses.of_service(dispatcher), rpc.Credentials.of(token, tls)
        count = resources.usable_cores() if processes is None else checks.integer("processes", processes)
        budget = resources.default_store_bytes(count) if store_bytes is None else store_bytes
        offered = {
            checks.choice("each protocol", name, frames.PROTOCOLS) for name in checks.names("protocols", protocols)
        }
        if tls or sys.platform != "linux":
            offered.discard("shm")  # it would bypass encryption and client certificates
        if not offered:
            raise ValueError("protocols leaves no way to fetch; `shm` needs Linux and is off under TLS")
        wait = Wait(checks.seconds("connect_timeout", connect_timeout), "connect_timeout")
        info = pb.WorkerInfo(
            host=host_id or settings.host_id(),
            tags=checks.names("tags", tags),
            store_bytes=checks.integer("store_bytes", budget, 1),
            grpc="grpc" in offered,
        )
        self._stopped, self._draining = threading.Event(), False
        self._worked = time.monotonic()
        with shortage("the worker", "start"), contextlib.ExitStack() as stack:
            store = self._store = stack.enter_context(contextlib.closing(Store(budget)))
            if store.budget < budget:
                level = logging.INFO if store_bytes is None else logging.WARNING
                _log.log(level, "`%s` allows a store of %d bytes, not %d", store.limit, store.budget, budget)
                info.store_bytes = store.budget
            server = self._server = rpc.Server(host, port, credentials, plaintext)
            if info.grpc:
                server.grpc.add_generic_rpc_handlers([grpc_handler(store)])
            server.grpc.start()
            stack.callback(server.stop)
            public = advertise_host or (_route_to(address) if host in addresses.WILDCARDS else host)
            self.address = info.address = addresses.join(public, server.port)
            link = self._link = stack.enter_context(contextlib.closing(Link(address, credentials)))
            if "tcp" in offered:
                tcp = TcpServer(host, tcp_port, store, credentials, link.pass_on)
                stack.callback(tcp.close)
                info.tcp_address = addresses.join(public, tcp.port)
            if "shm" in offered:
                info.shm_address = stack.enter_context(contextlib.closing(ShmServer(store, credentials))).name
            path = [str(entry) for entry in sys.path] if search_path is None else search_path
            access = Access(credentials.token, credentials.tls, info.host)
            pool = self._pool = stack.enter_context(contextlib.closing(Pool(count, store, path, link.report, access)))
            info.executors = pool.size
            link.start(info, self._obey, pool.reset)
            stack.callback(link.close)  # first, so that no report tells of the executors' end
            self._await_registration(address, wait)
            self._worked = time.monotonic()
            self._declare_readiness()
            upkeep = threading.Thread(target=self._keep_up, name="dataset-service-upkeep", daemon=True)
            upkeep.start()
            stack.callback(upkeep.join)
            stack.callback(self._stopped.set)
            self._resources = stack.pop_all()
        atexit.register(self.stop)

    def drain(self, seconds: float = DRAIN_SECONDS) -> None:
        """Takes no more work, serves what it has for up to `seconds`, and stops."""
        self._draining = True
        self._declare_readiness()
        self._link.drain()
        deadline = time.monotonic() + seconds
        while not self._stopped.wait(0.02) and (self._pool.busy or len(self._store)) and time.monotonic() < deadline:
            pass
        self.stop()

    def stop(self) -> None:
        """Stops at once. Its blocks are computed again elsewhere, so no row is lost."""
        self._link.leave()
        self.kill()

    def kill(self) -> None:
        """Stops as a crash would: connections break, and nobody is told first."""
        atexit.unregister(self.stop)
        self._resources.close()

    def join(self, idle_seconds: float | None = None) -> None:
        """Blocks until the server stops, or until it has had no block to compute or hold for `idle_seconds`."""
        limit = math.inf if idle_seconds is None else checks.seconds("idle_seconds", idle_seconds)
        while not self._stopped.wait(min(limit, 1)):
            if self._pool.busy or len(self._store):
                self._worked = time.monotonic()
            elif time.monotonic() - self._worked >= limit:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _await_registration(self, address: str, wait: Wait) -> None:
        def registered() -> None:
            if not self._link.registered.wait(0.1):
                raise self._link.error or UnavailableError(f"the dispatcher at {address} (no answer)")

        rpc.retrying(registered, address, wait)

    def _obey(self, orders: pb.Orders) -> None:
        if orders.assignments or orders.drop:
            self._worked = time.monotonic()
        self._pool.obey(orders)

    def _declare_readiness(self) -> None:
        health.declare_ready(self._server, self._link.error is None and not self._draining)

    def _keep_up(self) -> None:
        for tick in itertools.count(1):
            if self._stopped.wait(1 / _TICKS_A_SECOND):
                return
            self._pool.keep_up()
            if not tick % _TICKS_A_SECOND:
                self._declare_readiness()
                self._store.shrink_if_quiet()


def _route_to(address: str) -> str:
    """This machine's address on the way to the dispatcher. Connecting a datagram socket sends nothing."""
    try:
        family, kind, _, _, peer = socket.getaddrinfo(*addresses.split(address), type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(peer)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise UnavailableError(f"cannot find a route to the dispatcher at {address}: {error}") from error
