"""A case of `benchmarks.sweep` in Ray Data: tasks run the bare job, and `iter_batches` cuts their blocks."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pyarrow as pa
import ray
from ray.data.extensions import ArrowTensorArray

from benchmarks.harness.rates import endless
from benchmarks.harness.workloads import CORES, Batch
from benchmarks.peers import ray_data
from benchmarks.sweep.trial import Timing, Trial, bytes_in, train

# A task has a fixed cost and delivers only when it ends, so it takes pieces until it reaches one of these.
_TASK_SECONDS = 0.1
_TASK_BYTES = 2**25
_TASKS = 256
_PREFETCH_BATCHES = 4
_WORKERS = 2 * CORES
_LONGER = 1.5  # Its executor takes a while to reach full speed.


@functools.cache
def start_cluster() -> None:
    os.environ.update(RAY_kill_idle_workers_interval_ms="0")  # never
    ray_data.start_cluster()


def _pid() -> int:
    """Ray imports this module to run it, and so Ray Data."""
    time.sleep(0.05)
    return os.getpid()


def _settle() -> None:
    """Waits for idle, warm workers. A new one spends over a second on imports, which must not fall in any timing."""
    while ray.available_resources().get("CPU", 0) < CORES:
        time.sleep(0.05)
    task = ray.remote(num_cpus=CORES / _WORKERS)(lambda: _pid())
    while len(set(ray.get([task.remote() for _ in range(_WORKERS)]))) < _WORKERS:
        pass


def in_a_task(trainer: Callable[..., Timing], *arguments: Any) -> Timing:
    """Runs a trainer in one of Ray's processes, and leaves every CPU free for what feeds it."""
    return ray.get(ray.remote(num_cpus=0)(trainer).remote(*arguments))


def _pieces_in_a_task(trial: Trial) -> int:
    list(trial.job(trial.pieces[0]))  # fills the job's caches
    count, size, deadline = 0, 0, time.perf_counter() + _TASK_SECONDS
    while size < _TASK_BYTES and time.perf_counter() < deadline:
        size += sum(map(bytes_in, trial.job(trial.pieces[count % len(trial.pieces)])))
        count += 1
    return count


def _table(block: Batch) -> pa.Table:
    """Given arrays, Ray Data would look at every integer to infer its column's type."""
    return pa.table(
        {name: ArrowTensorArray.from_numpy(each) if each.ndim > 1 else each for name, each in block.items()}
    )


def _dataset(trial: Trial) -> ray.data.Dataset:
    """Ray Data has no repeat, so a long run of tasks goes round the pieces."""
    tasks, count = (1, len(trial.pieces)) if trial.epochs else (_TASKS, _pieces_in_a_task(trial))

    def blocks(task: Batch) -> Iterator[pa.Table]:
        pa.set_cpu_count(1)
        for number, offset in itertools.product(task["id"].tolist(), range(count)):
            yield from map(_table, trial.job(trial.pieces[(number * count + offset) % len(trial.pieces)]))

    return ray.data.range(tasks, override_num_blocks=tasks).map_batches(blocks, batch_size=None)


def _train(trial: Trial, source: ray.data.Dataset | ray.data.DataIterator) -> Timing:
    options = {"batch_size": trial.batch_size, "prefetch_batches": _PREFETCH_BATCHES}
    with closing(endless(lambda: source.iter_batches(**options))) as batches:
        return train(batches, _LONGER * trial.seconds)


def run(trial: Trial) -> Timing:
    start_cluster()
    _settle()
    try:
        if trial.adaptor == "ray":  # as Ray Train feeds its workers
            return in_a_task(_train, trial, *_dataset(trial).streaming_split(1))
        return _train(trial, _dataset(trial))
    finally:
        _settle()
