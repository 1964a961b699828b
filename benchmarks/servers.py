"""A cluster of real server processes on loopback, and the tables that the smaller benchmarks print."""

import contextlib
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Self

from dataset_client.registration import connect
from dataset_core.protos import service_pb2 as pb


class Servers:
    def __init__(self, workers: int, *worker_flags: str, roster: bool = False) -> None:
        self._stack = contextlib.ExitStack()
        flags = ["--worker-addresses", ",".join(["127.0.0.1"] * workers)] if roster else []
        self.dispatcher = self._start("dispatcher", "--port=0", *flags)
        assert self.dispatcher.stdout is not None
        self.target = self.dispatcher.stdout.readline().split()[-1]
        self.workers = [self._start("worker", f"--dispatcher={self.target}", *worker_flags) for _ in range(workers)]
        self._connection = self._stack.enter_context(connect(self.target))
        while len(self.status().workers) < workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise RuntimeError(f"a worker exited with status {self.workers[-1].wait(0.05)}")

    def status(self) -> pb.Status:
        return self._connection.status()

    def _start(self, module: str, *flags: str) -> "subprocess.Popen[str]":
        line = [sys.executable, "-m", module, "--log-level=error", "--exit-with-stdin", *flags]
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
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
