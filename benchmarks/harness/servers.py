"""A cluster of real server processes on loopback, and the tables that the smaller benchmarks print."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Self

from benchmarks.harness.report import table
from dataset_client.registration import connect
from dataset_core.protos import service_pb2 as pb


class Servers:
    """A `*_prefix` is a command that runs the server, such as one that enters a namespace."""

    def __init__(
        self,
        workers: int,
        *worker_flags: str,
        roster: bool = False,
        dispatcher_flags: Sequence[str] = (),
        dispatcher_prefix: Sequence[str] = (),
        worker_prefix: Sequence[str] = (),
    ) -> None:
        self._stack = contextlib.ExitStack()
        flags = ["--worker-addresses", ",".join(["127.0.0.1"] * workers)] if roster else []
        self.dispatcher = self._start(dispatcher_prefix, "dispatcher", "--port=0", *flags, *dispatcher_flags)
        assert self.dispatcher.stdout is not None
        self.target = self.dispatcher.stdout.readline().split()[-1]
        flags = [f"--dispatcher={self.target}", *worker_flags]
        self.workers = [self._start(worker_prefix, "worker", *flags) for _ in range(workers)]
        self._connection = self._stack.enter_context(connect(self.target))
        if workers:
            self.await_workers(workers, self.workers[-1])

    def status(self) -> pb.Status:
        return self._connection.status()

    def await_workers(self, count: int, process: "subprocess.Popen[str]") -> None:
        """Fails if `process`, which is to bring some of them, exits first."""
        while len(self.status().workers) < count:
            if process.poll() is not None:
                raise RuntimeError(f"a worker exited with status {process.returncode}")
            time.sleep(0.05)

    def _start(self, prefix: Sequence[str], module: str, *flags: str) -> "subprocess.Popen[str]":
        line = [*prefix, sys.executable, "-m", module, "--log-level=error", "--exit-with-stdin", *flags]
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table(header, [list(map(str, row)) for row in rows]), end="\n\n", flush=True)
