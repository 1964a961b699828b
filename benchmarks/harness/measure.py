"""The measuring loop, the same for every contender.

Time is divided into laps, and each lap ends at the first batch after its deadline. A contender that delivers
in bursts therefore tends to start and stop the clock at the same point of a burst, and what it had buffered
at the start is offset by what it has buffered at the end.
"""

import mmap
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from benchmarks.harness.workloads import EPOCH_ROWS, Batch, Workload

_WARM_UP_LAP_SECONDS = 2.0
_MOST_WARM_UP_LAPS = 5
_STEADY_TOLERANCE = 0.15
# Timing every tiny batch would cost as much as delivering it. A prime cannot lock on to a fetch size.
_TINY_BATCH_TIMING_STRIDE = 31


@dataclass(frozen=True)
class Lap:
    batches: int
    seconds: float
    cpu_seconds: float = 0.0
    waits: list[float] = field(default_factory=list)

    @property
    def batches_per_second(self) -> float:
        return self.batches / self.seconds


@dataclass(frozen=True)
class Measurement:
    rate: float
    """In the workload's unit."""
    first_batch_seconds: float | None = None
    trainer_cpu_seconds_per_gb: float | None = None
    p99_wait_seconds: float | None = None
    longest_wait_seconds: float | None = None
    peak_memory_bytes: int | None = None
    between_epochs_seconds: float | None = None


@dataclass(frozen=True)
class Epochs:
    """Something to iterate more than once, from a function that starts an epoch."""

    start: Callable[[], Iterable[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.start())


def touch_pages(batch: Batch) -> None:
    """Read from every page, so that memory which is only mapped does not count as delivered."""
    for array in batch.values():
        array.ravel("K")[:: mmap.PAGESIZE // array.itemsize].tobytes()


def _touch_tiny(batch: Batch) -> None:
    for array in batch.values():
        array.item(0)


def consume(batches: Iterator[Batch], workload: Workload, seconds: float) -> Lap:
    """Take batches as fast as they come, for at least `seconds`."""
    tiny = workload.batch_bytes < mmap.PAGESIZE
    touch, stride = (_touch_tiny, _TINY_BATCH_TIMING_STRIDE) if tiny else (touch_pages, 1)
    clock = time.perf_counter
    waits = []
    cpu_start, start = time.process_time(), clock()
    while True:
        for batch in islice(batches, stride - 1):
            touch(batch)
        asked = clock()
        batch = next(batches)
        received = clock()
        touch(batch)
        waits.append(received - asked)
        if received - start >= seconds:
            break
    lap = Lap(len(waits) * stride, clock() - start, time.process_time() - cpu_start, waits)
    workload.check(batch)
    return lap


def steady_lap(run_lap: Callable[[float], Lap], seconds: float) -> Lap:
    """Drain what start-up buffered with short laps, until two in a row agree; then run the timed one."""
    previous = run_lap(_WARM_UP_LAP_SECONDS).batches_per_second
    for _ in range(_MOST_WARM_UP_LAPS - 1):
        current = run_lap(_WARM_UP_LAP_SECONDS).batches_per_second
        if abs(current - previous) < _STEADY_TOLERANCE * current:
            break
        previous = current
    return run_lap(seconds)


def _measure_epochs(dataset: Iterable[Batch], workload: Workload, began: float, seconds: float) -> Measurement:
    """A gap runs from the last batch of one epoch to the first of the next. The first epoch is not timed."""
    gaps: list[float] = []
    ends = [began]
    while len(ends) < 4 or ends[-1] - ends[1] < seconds:
        arrivals = [time.perf_counter() for _ in dataset]
        if len(arrivals) * workload.batch_size != EPOCH_ROWS:
            raise ValueError(f"An epoch should have {EPOCH_ROWS} rows, but has {len(arrivals)} batches")
        gaps.append(arrivals[0] - ends[-1])
        ends.append(arrivals[-1])
    return Measurement(
        rate=len(ends[2:]) / (ends[-1] - ends[1]),
        first_batch_seconds=gaps[0],
        between_epochs_seconds=statistics.median(gaps[1:]),
    )


def measure(start: Callable[[], Iterable[Batch]], workload: Workload, seconds: float) -> Measurement:
    """Measure what `start` returns: an endless stream, or for `epochs` a dataset to iterate again and again.

    Time to first batch includes `start` itself.
    """
    began = time.perf_counter()
    stream = start()
    if workload.name == "epochs":
        return _measure_epochs(stream, workload, began, seconds)
    batches = iter(stream)
    first = next(batches)
    first_batch_seconds = time.perf_counter() - began
    workload.check(first)
    del first  # It may pin a buffer that the contender would otherwise reuse.
    lap = steady_lap(lambda length: consume(batches, workload, length), seconds)
    return Measurement(
        rate=lap.batches_per_second * workload.units_per_batch,
        first_batch_seconds=first_batch_seconds,
        trainer_cpu_seconds_per_gb=lap.cpu_seconds / (lap.batches * workload.batch_bytes / 1e9),
        p99_wait_seconds=float(np.percentile(lap.waits, 99)),
        longest_wait_seconds=max(lap.waits),
    )
