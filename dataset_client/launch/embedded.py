"""The local cluster: a dispatcher and a worker that this process starts on first use and takes with it."""

import atexit
import contextlib
import os
import secrets
import subprocess
import sys
import threading
import time

from dataset_client.control.connection import Connection
from dataset_core import processes, settings
from dataset_core.errors import UnavailableError
from dataset_core.waiting import Wait

START_SECONDS = 60.0
# Settings meant for a deployed cluster, such as a port or a work folder, must not reach this one.
_INHERITED = ("PROCESSES", "STORE_BYTES", "HOST_ID", "LOG_LEVEL")


class LocalCluster:
    def __init__(self) -> None:
        self.token, self._pid = secrets.token_urlsafe(32), os.getpid()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._environment = {
            f"{settings.PREFIX}LOG_LEVEL": "warning",
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(settings.PREFIX) or name.removeprefix(settings.PREFIX) in _INHERITED
            },
            f"{settings.PREFIX}TOKEN": self.token,
        }
        with contextlib.ExitStack() as undo:
            undo.callback(self.stop)
            dispatcher = self._spawn("dispatcher.cli", ["--port=0"], subprocess.PIPE)
            assert dispatcher.stdout is not None
            self.address = dispatcher.stdout.readline().decode().strip().rpartition("//")[2]
            self._check_running(bool(self.address))
            path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
            self._spawn("worker.cli", [f"--dispatcher={self.address}", f"--search-path={path}"], None)
            wait = Wait(START_SECONDS, "a fixed limit")
            with Connection(self.address, self.token, None, START_SECONDS, START_SECONDS) as connection:
                while not connection.status().workers:
                    self._check_running(self.running)
                    wait.check("the local worker to start")
                    time.sleep(0.01)
            undo.pop_all()

    @property
    def running(self) -> bool:
        return self._pid == os.getpid() and all(process.poll() is None for process in self._processes)

    def stop(self) -> None:
        while self._processes and self._pid == os.getpid():
            processes.end(self._processes.pop())

    def _spawn(self, module: str, flags: list[str], stdout: int | None) -> subprocess.Popen[bytes]:
        self._processes.append(processes.spawn(module, [*flags, "--exit-with-stdin"], self._environment, stdout=stdout))
        return self._processes[-1]

    def _check_running(self, running: bool) -> None:
        if not running:
            raise UnavailableError("the local cluster did not start; its reason is on standard error")


_lock = threading.RLock()
_cluster: LocalCluster | None = None


def local_cluster() -> LocalCluster:
    global _cluster
    with _lock:
        if _cluster is None or not _cluster.running:
            shutdown()
            _cluster = LocalCluster()
        return _cluster


@atexit.register
def shutdown() -> None:
    """Stops the local cluster now, rather than when this process ends. The next use starts another."""
    global _cluster
    with _lock:
        if _cluster:
            _cluster.stop()
        _cluster = None
