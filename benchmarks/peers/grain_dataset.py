"""Grain's dataset API over row groups, with `mp_prefetch` and a worker on each core."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import grain
import numpy as np
import pyarrow as pa
from absl import flags

from benchmarks.harness.measure import Measurement, measure
from benchmarks.harness.pieces import batches_of, cut_up, list_pieces
from benchmarks.harness.workloads import CORES, Batch, Workload
from benchmarks.peers.queues import queue_length

# By default every array gets a new block of shared memory, which for a small one costs more than the pipe.
_SHARED_FROM_BYTES = 2**20
# Closing an unfinished iterator can wait 25 s for each worker, so it stays open until the process ends.
_unfinished: list[Iterator[Batch]] = []


class _Batches(grain.experimental.FlatMapTransform):
    def __init__(self, read: Callable[[Any], Iterable[Batch]]) -> None:
        self._read = read

    def flat_map(self, piece: Any) -> list[Batch]:
        return list(self._read(piece))


def in_workers(pieces: grain.MapDataset, read: Callable[[Any], Iterable[Batch]], batch_bytes: int) -> grain.IterDataset:
    """The batches that `read` makes of each piece."""
    flags.FLAGS.mark_as_parsed()
    # Grain's docs advise no reader threads for a source that is in memory, as a list of pieces is.
    stream = pieces.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    batches = grain.experimental.WithOptionsIterDataset(
        grain.experimental.FlatMapIterDataset(stream, _Batches(read)),
        grain.experimental.DatasetOptions(min_shm_size=_SHARED_FROM_BYTES),
    )
    options = grain.MultiprocessingOptions(num_workers=CORES, per_worker_buffer_size=queue_length(batch_bytes))
    return batches.mp_prefetch(options, lambda *_: pa.set_cpu_count(1))


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    def start() -> Iterable[Batch]:
        pieces = grain.MapDataset.source(list_pieces(workload.name, cache)).shuffle(seed=0)
        whole = setting == "blocks"
        read = partial(batches_of, workload.name, rng=np.random.default_rng(0), whole=whole)
        if workload.name == "epochs":
            return in_workers(pieces, read, workload.batch_bytes)
        _unfinished.append(iter(in_workers(pieces.repeat(), read, sys.maxsize if whole else workload.batch_bytes)))
        return cut_up(workload.name, _unfinished[-1]) if whole else _unfinished[-1]

    return measure(start, workload, seconds)
