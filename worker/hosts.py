"""Where an executor runs: in a child process, or on a thread of this one."""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Protocol

from dataset_core import processes
from dataset_core.protos import service_pb2 as pb
from worker.executor import Executor, Job
from worker.store import Store, Stored

# There is an executor for each core, so libraries must not start a thread for each core as well.
_THREAD_SETTINGS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
)
# Fresh pages cost more than the work done in them, so malloc is told to keep what it frees.
_MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MIMALLOC_PURGE_DELAY": "1000",
}
# So that `hash` of a string, and the order of a set, are the same on every executor and in every run.
_HASH_SETTINGS = {"PYTHONHASHSEED": "0"}


class Crash(Exception):
    """The executor is gone; the message says how."""


class Host(Protocol):
    def run(self, job: Job) -> pb.Report: ...

    def interrupt(self) -> None:
        """Makes a running job crash, if it can. Any thread may call it."""

    def close(self) -> None: ...


class ProcessHost:
    def __init__(self, store: Store, reserve: Callable[[int], Stored], search_path: Sequence[str]) -> None:
        self._store, self._reserve = store, reserve
        environment = {**_MALLOC_SETTINGS, **os.environ, **dict.fromkeys(_THREAD_SETTINGS, "1"), **_HASH_SETTINGS}
        ours, theirs = socket.socketpair()
        with theirs:
            fds = [theirs.fileno(), store.fd]
            self._process = processes.spawn(
                "worker.executor", [*map(str, fds), *search_path], environment, pass_fds=fds
            )
        self._link = Connection(ours.detach())

    def run(self, job: Job) -> pb.Report:
        try:
            self._link.send(tuple(job))
            while isinstance(reply := self._link.recv(), int):
                self._link.send(self._reserve(reply).offset)
            report, block = reply
            if block:
                self._store.view(self._reserve(len(block)))[:] = block
            return pb.Report.FromString(report)
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"exited with status {status}" if status >= 0 else f"was ended by {signal.Signals(-status).name}"
            raise Crash(f"it {how}") from None

    def interrupt(self) -> None:
        self._process.kill()

    def close(self) -> None:
        processes.end(self._process)
        self._link.close()


class ThreadHost:
    def __init__(self, store: Store, reserve: Callable[[int], Stored]) -> None:
        self._executor = Executor(lambda size: store.view(reserve(size)), memoryview(store.map))

    def run(self, job: Job) -> pb.Report:
        try:
            return self._executor.run(job)
        except BaseException as error:
            raise Crash(f"it raised {error!r}") from None

    def interrupt(self) -> None:
        """Threads cannot be stopped: the job runs on, and its result is dropped."""

    def close(self) -> None:
        self._executor.forget()
