"""A case of `benchmarks.sweep` in Grain, with `mp_prefetch` and a worker on each core."""

import multiprocessing
import os
import signal
from multiprocessing.connection import Connection

import grain

from benchmarks.harness.rates import endless
from benchmarks.peers.grain_dataset import in_workers
from benchmarks.sweep.trial import Timing, Trial, bytes_in, train


def _dataset(trial: Trial) -> grain.IterDataset:
    pieces = grain.MapDataset.source(trial.pieces)
    batch_bytes = bytes_in(next(trial.batches(trial.pieces)))
    return in_workers(pieces if trial.epochs else pieces.repeat(), lambda piece: trial.batches([piece]), batch_bytes)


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
