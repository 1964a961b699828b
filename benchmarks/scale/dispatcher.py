"""The real dispatcher, held to one core, under simulated workers and consumers that run on the others."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from benchmarks.harness.servers import Servers
from benchmarks.scale.images import BATCH_ROWS

START_SECONDS = 120


@dataclass(frozen=True)
class Load:
    job: str  # private or coordinated
    consumers: int
    workers: int
    executors: int  # of each worker
    image_seconds: float  # of an executor's time


@dataclass(frozen=True)
class Outcome:
    """Rates are per second, and `cores` are shares of one."""

    images: float  # that consumers were told of
    decoded: float  # images that workers finished
    blocks: float  # computed, on all levels
    recomputed: int
    cores: float
    simulator_cores: float
    messages: float
    memory_bytes: int
    by_ranges: dict[int, int]  # how many batches were put together from each number of ranges
    longest_silence: float
    dropped: int
    least_served: float  # the worst served consumer's batches, as a share of the best served one's

    @property
    def scheduled(self) -> float:
        """Images that were both decoded and told of, so that filling or draining the look-ahead does not count."""
        return min(self.images, self.decoded)


@contextlib.contextmanager
def on_cores(cores: list[int]) -> Iterator[None]:
    """Processes that are started inside inherit them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def measure(load: Load, warm_up: float, seconds: float) -> Outcome:
    first, *others = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        with on_cores([first]):
            servers = stack.enter_context(Servers(0))
        stack.enter_context(on_cores(others or [first]))

        def start(module: str, *arguments: object) -> psutil.Popen:
            line = [sys.executable, "-m", module, servers.target.removeprefix("grpc://"), *map(str, arguments)]
            process = stack.enter_context(psutil.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        workers = start("benchmarks.scale.workers", load.workers, load.executors, load.image_seconds)
        servers.await_workers(load.workers, workers)
        consumers = start("benchmarks.scale.consumers", load.consumers, load.job)
        served, deadline = np.zeros(load.consumers), time.monotonic() + START_SECONDS
        while not (served := served + _ask(consumers)["batches"]).all():
            if time.monotonic() > deadline:
                raise RuntimeError(f"{(served == 0).sum()} consumers had no batch after {START_SECONDS} s")
            time.sleep(0.1)
        time.sleep(warm_up)
        dispatcher = psutil.Process(servers.dispatcher.pid)

        def counters() -> Any:
            jobs = servers.status().jobs
            rows, blocks = sum(job.rows for job in jobs), sum(job.blocks for job in jobs)
            return np.array([time.monotonic(), rows, blocks, _cpu(dispatcher), _cpu(workers) + _cpu(consumers)])

        _ask(workers), _ask(consumers)
        before = counters()
        time.sleep(seconds)
        of_workers, of_consumers = _ask(workers), _ask(consumers)
        elapsed, rows, blocks, cpu, simulator_cpu = (counters() - before).tolist()
        status = servers.status()
        return Outcome(
            images=sum(of_consumers["batches"]) * BATCH_ROWS / elapsed,
            decoded=rows / elapsed,
            blocks=blocks / elapsed,
            recomputed=sum(job.recomputed for job in status.jobs),
            cores=cpu / elapsed,
            simulator_cores=simulator_cpu / elapsed,
            messages=(of_workers["messages"] + of_consumers["messages"]) / elapsed,
            memory_bytes=dispatcher.memory_info().rss,
            by_ranges={int(ranges): count for ranges, count in of_consumers["by_ranges"].items()},
            longest_silence=max(worker.longest_silence for worker in status.workers),
            dropped=of_workers["dropped"] + of_consumers["dropped"],
            least_served=min(of_consumers["batches"]) / max(1, *of_consumers["batches"]),
        )


def _ask(simulator: psutil.Popen) -> Any:
    print(file=simulator.stdin, flush=True)
    return json.loads(simulator.stdout.readline())


def _cpu(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
