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


@dataclass(frozen=True)
class Load:
    job: str  # private or coordinated
    consumers: int
    workers: int
    offered: float  # blocks a second that the workers could compute
    executors: int = 1  # of each worker
    layout: str = "indexed"  # or sequential


@dataclass(frozen=True)
class Outcome:
    """Rates are per second, and `cores` are shares of one."""

    computed: float
    consumed: float
    recomputed: int
    cores: float
    simulator_cores: float
    messages: float
    memory_bytes: int
    answer_seconds: list[float]  # the median, the 99th percentile and the longest
    longest_silence: float
    dropped: int
    least_told: float  # what the worst served consumer was told, as a share of the best served one's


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

        block_seconds = load.workers * load.executors / load.offered
        workers = start("benchmarks.scale.workers", load.workers, load.executors, block_seconds)
        servers.await_workers(load.workers, workers)
        consumers = start("benchmarks.scale.consumers", load.consumers, load.job, load.layout)
        while not _ask(consumers)["blocks"]:
            time.sleep(0.1)
        time.sleep(warm_up)
        dispatcher = psutil.Process(servers.dispatcher.pid)

        def counters() -> Any:
            blocks = sum(job.blocks for job in servers.status().jobs)
            return np.array([time.monotonic(), blocks, _cpu(dispatcher), _cpu(workers) + _cpu(consumers)])

        _ask(workers), _ask(consumers)
        before = counters()
        time.sleep(seconds)
        of_workers, of_consumers = _ask(workers), _ask(consumers)
        elapsed, blocks, cpu, simulator_cpu = (counters() - before).tolist()
        status = servers.status()
        return Outcome(
            computed=blocks / elapsed,
            consumed=of_consumers["blocks"] / elapsed,
            recomputed=sum(job.recomputed for job in status.jobs),
            cores=cpu / elapsed,
            simulator_cores=simulator_cpu / elapsed,
            messages=sum(each["sent"] + each["received"] for each in (of_workers, of_consumers)) / elapsed,
            memory_bytes=dispatcher.memory_info().rss,
            answer_seconds=np.percentile(of_workers["answers"] or [np.nan], [50, 99, 100]).tolist(),
            longest_silence=max(worker.longest_silence for worker in status.workers),
            dropped=of_workers["dropped"] + of_consumers["dropped"],
            least_told=min(of_consumers["told"]) / max(1, *of_consumers["told"]),
        )


def _ask(simulator: psutil.Popen) -> Any:
    print(file=simulator.stdin, flush=True)
    return json.loads(simulator.stdout.readline())


def _cpu(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)
