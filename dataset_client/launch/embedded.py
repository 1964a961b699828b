"""The local cluster: a dispatcher and a worker that this process starts on first use and takes with it."""

import atexit
import contextlib
import logging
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
RESTART_SECONDS = 1.0  # between two starts of one server
MOST_FAILED_STARTS = 5  # in a row, as when another program has taken the dispatcher's port
# Settings meant for a deployed cluster, such as a port or a work folder, must not reach this one.
_INHERITED = ("PROCESSES", "STORE_BYTES", "HOST_ID", "LOG_LEVEL")

_log = logging.getLogger("dataset_service")


class LocalCluster:
    """A server that dies is started again, the dispatcher on its old port."""

    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise UnavailableError(
                "servers do not run on Windows. Run dataset-dispatcher and dataset-worker on Linux, and pass service= "
                "or set DATASET_SERVICE_ADDRESS."
            )
        self.token, self._pid = secrets.token_urlsafe(32), os.getpid()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._stopped = threading.Lock(), threading.Event()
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
            self._processes.append(dispatcher := self._spawn("dispatcher", ["--port=0"], subprocess.PIPE))
            assert dispatcher.stdout is not None
            self.address = dispatcher.stdout.readline().decode().strip().rpartition("//")[2]
            self._check_running(bool(self.address))
            path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
            flags = [f"--dispatcher={self.address}", f"--search-path={path}"]
            self._processes.append(worker := self._spawn("worker", flags, None))
            wait = Wait(START_SECONDS, "a fixed limit")
            with Connection(self.address, self.token, None, START_SECONDS, START_SECONDS) as connection:
                while not connection.status().workers:
                    self._check_running(dispatcher.poll() is None and worker.poll() is None)
                    wait.check("the local worker to start")
                    time.sleep(0.01)
            port = [f"--port={self.address.rpartition(':')[2]}"]
            for watched in ((dispatcher, "dispatcher", port, subprocess.DEVNULL), (worker, "worker", flags, None)):
                threading.Thread(target=self._watch, args=watched, name="dataset-service-watch", daemon=True).start()
            undo.pop_all()

    @property
    def running(self) -> bool:
        return self._pid == os.getpid() and not self._stopped.is_set()

    def stop(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self._stopped.set()
                while self._processes:
                    processes.end(self._processes.pop())

    def _spawn(self, name: str, flags: list[str], stdout: int | None) -> subprocess.Popen[bytes]:
        return processes.spawn(f"{name}.cli", [*flags, "--exit-with-stdin"], self._environment, stdout=stdout)

    def _watch(self, process: subprocess.Popen[bytes], name: str, flags: list[str], stdout: int | None) -> None:
        failed_starts, due = 0, 0.0
        while failed_starts < MOST_FAILED_STARTS:
            status = process.wait()
            failed_starts = failed_starts + 1 if status > 0 else 0
            self._stopped.wait(max(0.0, due - time.monotonic()))
            with self._lock:
                if process not in self._processes:
                    return
                _log.warning("The local cluster's %s ended with status %d; starting it again", name, status)
                processes.end(process)
                place, due = self._processes.index(process), time.monotonic() + RESTART_SECONDS
                with contextlib.suppress(OSError):  # the next turn tries again
                    process = self._processes[place] = self._spawn(name, flags, stdout)
        _log.error("The local cluster's %s does not start; the next dataset gets a new cluster", name)
        self.stop()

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
