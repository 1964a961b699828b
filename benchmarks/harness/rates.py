"""Short steady-state timings of endless streams, for benchmarks that have many cases."""

import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.harness.workloads import CORES

T = TypeVar("T")

WARM_UP_SHARE = 1 / 3


def warm(folder: Path) -> Path:
    """Reads every file once, so that no contender is the one who pays for a cold page cache."""
    for path in {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}.values():
        path.read_bytes()
    return folder


def endless(epoch: Callable[[], Iterable[T]]) -> Iterator[T]:
    while True:
        yield from epoch()


def steady_rate(counts: Iterator[int], seconds: float) -> float:
    """Rows a second, after the first count and a warm-up. Each lap ends at the first count after its deadline."""

    def lap(length: float) -> float:
        rows, began, clock = 0, time.perf_counter(), time.perf_counter
        for count in counts:
            rows += count
            if (elapsed := clock() - began) >= length:
                return rows / elapsed
        raise RuntimeError("the stream ended")

    next(counts)
    lap(WARM_UP_SHARE * seconds)
    return lap(seconds)


def on_every_core(measure: Callable[..., T], *arguments: Any) -> list[T]:
    """`measure(core, *arguments)` in new processes that start together."""
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(CORES, context, _meet, (context.Barrier(CORES),)) as pool:
        return [each.result() for each in [pool.submit(measure, core, *arguments) for core in range(CORES)]]


def _meet(barrier: Any) -> None:
    barrier.wait()
