"""Grain's dataset API over row groups, with `mp_prefetch` and a worker on each core."""

from collections.abc import Iterable
from pathlib import Path

import grain
import numpy as np
from absl import flags

from benchmarks.measure import Measurement, measure
from benchmarks.pieces import Piece, batches_of, list_pieces
from benchmarks.workloads import CORES, Batch, Workload


class _Batches(grain.experimental.FlatMapTransform):
    def __init__(self, workload: str) -> None:
        self._workload = workload
        self._rng = np.random.default_rng(0)

    def flat_map(self, piece: Piece) -> list[Batch]:
        return batches_of(self._workload, piece, self._rng)


def run(workload: Workload, cache: Path, setting: str, seconds: float) -> Measurement:
    flags.FLAGS.mark_as_parsed()

    def start() -> Iterable[Batch]:
        pieces = grain.MapDataset.source(list_pieces(workload.name, cache)).shuffle(seed=0)
        pieces = pieces if workload.name == "epochs" else pieces.repeat()
        # Grain's docs advise no reader threads for a source that is in memory, as this list is.
        stream = pieces.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        batches = grain.experimental.FlatMapIterDataset(stream, _Batches(workload.name))
        # Workers take turns, so one must be able to queue a row group while another reads its own.
        buffer = 4 if workload.batch_bytes > 2**22 else 128
        return batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=CORES, per_worker_buffer_size=buffer))

    return measure(start, workload, seconds)
