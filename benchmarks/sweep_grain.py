"""A case of `benchmarks.sweep` in Grain, with `mp_prefetch` and a worker on each core."""

import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from typing import Any

import grain
import pyarrow as pa
from absl import flags

from benchmarks.rates import endless
from benchmarks.sweep_trial import Timing, Trial, queue_length, train
from benchmarks.workloads import CORES, Batch

# By default every array gets a new block of shared memory, which for a small one costs more than the pipe.
_SHARED_FROM_BYTES = 2**20


class _Batches(grain.experimental.FlatMapTransform):
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def flat_map(self, piece: Any) -> list[Batch]:
        return list(self._trial.batches([piece]))


def _dataset(trial: Trial) -> grain.IterDataset:
    flags.FLAGS.mark_as_parsed()
    pieces = grain.MapDataset.source(trial.pieces)
    # Grain's docs advise no reader threads for a source that is in memory, as this list is.
    stream = (pieces if trial.epochs else pieces.repeat()).to_iter_dataset(grain.ReadOptions(0, 0))
    batches = grain.experimental.WithOptionsIterDataset(
        grain.experimental.FlatMapIterDataset(stream, _Batches(trial)),
        grain.experimental.DatasetOptions(min_shm_size=_SHARED_FROM_BYTES),
    )
    options = grain.MultiprocessingOptions(CORES, queue_length(next(trial.batches(trial.pieces))))
    return batches.mp_prefetch(options, lambda *_: pa.set_cpu_count(1))


def _trainer(trial: Trial, results: Connection) -> None:
    os.setsid()
    dataset = _dataset(trial)
    batches = endless(lambda: dataset)
    results.send(train(batches, trial.seconds))
    signal.pause()


def run(trial: Trial) -> Timing:
    """Closing an iterator can wait 25 s for each worker, so the trainer is killed together with its workers."""
    near, far = multiprocessing.Pipe()
    with far:
        trainer = multiprocessing.get_context("fork").Process(target=_trainer, args=(trial, far))
        trainer.start()
    timing = near.recv()
    os.killpg(trainer.pid, signal.SIGKILL)
    trainer.join()
    return timing
