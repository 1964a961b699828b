"""The ceiling: the same user code in a bare process on each core, delivering nothing."""

import ctypes
import multiprocessing
import time
from pathlib import Path

from benchmarks.harness.measure import Lap, Measurement, steady_lap
from benchmarks.harness.pieces import list_pieces, share_of
from benchmarks.harness.workloads import CORES, Workload


def _produce(workload: str, cache: Path, index: int, counts: "ctypes.Array[ctypes.c_int64]") -> None:
    for _ in share_of(workload, list_pieces(workload, cache), index, CORES):
        counts[index] += 1


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    counts = multiprocessing.RawArray(ctypes.c_int64, CORES)
    processes = [
        multiprocessing.Process(target=_produce, args=(workload.name, cache, index, counts), daemon=True)
        for index in range(CORES)
    ]
    for process in processes:
        process.start()

    def run_lap(length: float) -> Lap:
        before, start = sum(counts), time.perf_counter()
        time.sleep(length)
        if not all(process.is_alive() for process in processes):
            raise RuntimeError("A producer died")
        return Lap(sum(counts) - before, time.perf_counter() - start)

    return Measurement(rate=steady_lap(run_lap, seconds).batches_per_second * workload.units_per_batch)
