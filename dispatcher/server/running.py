"""A dispatcher that runs in this process."""

import atexit
import contextlib
import math
import os
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from dataset_core import checks, health
from dataset_core.net import addresses, rpc
from dataset_core.net.security import TLS
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import add_DispatcherServicer_to_server
from dispatcher.server.journal import Journal
from dispatcher.server.relay import Relayer
from dispatcher.server.service import Service
from dispatcher.state.machine import WORKER_TIMEOUT_SECONDS, State


class DispatchServer:
    """Serves from creation until `stop`, or the end of its `with` block.

    With `work_dir`, registered datasets and shared jobs survive a restart. `worker_addresses` is the
    roster for the static sharding policies. A worker that is silent for `worker_timeout` seconds loses
    its blocks to the others. With `http_port`, 0 for any, it serves the dashboard and the metrics at `url`.
    """

    def __init__(
        self,
        port: int = 0,
        *,
        host: str = "127.0.0.1",
        http_port: int | None = None,
        work_dir: str | os.PathLike[str] | None = None,
        worker_addresses: Sequence[str] = (),
        worker_timeout: float = WORKER_TIMEOUT_SECONDS,
        token: str | None = None,
        tls: TLS | None = None,
        plaintext: bool = False,
    ) -> None:
        if isinstance(worker_addresses, str):
            raise TypeError(f"worker_addresses must be a list, got {worker_addresses!r}")
        roster = [checks.text("each of worker_addresses", entry) for entry in worker_addresses]
        state = State(secrets.randbits(62), roster, checks.seconds("worker_timeout", worker_timeout))
        credentials = rpc.Credentials.of(token, tls)
        with contextlib.ExitStack() as stack:
            journal = None if work_dir is None else stack.enter_context(contextlib.closing(Journal(Path(work_dir))))
            if journal:
                state.restore(journal.load())
            server = rpc.Server(host, port, credentials, plaintext)
            relay = Relayer(credentials)
            stack.callback(relay.keep, ())
            self._service = Service(state, journal, relay)
            add_DispatcherServicer_to_server(self._service, server.grpc)
            health.declare_ready(server, True)
            server.grpc.start()
            stack.callback(server.stop)
            engine = threading.Thread(target=self._service.engine.run, name="dataset-service-engine", daemon=True)
            engine.start()
            stack.callback(engine.join)
            stack.callback(self._service.engine.halt)
            local, self.url = "127.0.0.1" if host in addresses.WILDCARDS else host, None
            if http_port is not None:
                from dispatcher.server.web import WebServer  # slow to import, and the local cluster does without

                web = WebServer(host, http_port, credentials, plaintext, self._service.overview)
                stack.callback(web.close)
                self._service.http_port = web.port
                self.url = f"{'https' if tls else 'http'}://{addresses.join(local, web.port)}"
            self._resources = stack.pop_all()
        self.port = server.port
        self.address = addresses.join(local, self.port)
        self.target = f"grpc://{self.address}"
        atexit.register(self.stop)

    def status(self) -> pb.Status:
        """A snapshot of the datasets, jobs and workers."""
        return self.wait_for(lambda _: True)

    def wait_for(self, condition: Callable[[pb.Status], object], timeout: float = 60) -> pb.Status:
        """The first status for which `condition` holds, so that a test need not sleep."""
        return self._service.wait_for(condition, timeout)

    def join(self, idle_seconds: float | None = None) -> None:
        """Blocks until the server stops, or until it has had no job for `idle_seconds`."""
        limit = math.inf if idle_seconds is None else checks.seconds("idle_seconds", idle_seconds)
        engine = self._service.engine
        while not engine.halted.wait(min(limit, 1)) and self._service.monitor.idle_seconds < limit:
            pass
        if engine.error:
            raise engine.error

    def stop(self) -> None:
        """Ends its connections and its threads."""
        atexit.unregister(self.stop)
        self._resources.close()

    def kill(self) -> None:
        """Stops as a crash would. That is also how `stop` does it: nothing is ever left to save."""
        self.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
