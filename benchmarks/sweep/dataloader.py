"""A case of `benchmarks.sweep` in PyTorch's DataLoader, with a worker on each core."""

import itertools
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.harness.rates import endless
from benchmarks.harness.workloads import CORES, Batch
from benchmarks.peers.queues import queue_length
from benchmarks.sweep.trial import Timing, Trial, bytes_in, train

# A DataLoader sends arrays through a pipe and tensors through shared memory, which can win only on larger ones.
_SHARED_FROM_BYTES = 16 * 1024


class _Shares(IterableDataset):
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def __iter__(self) -> Iterator[Batch]:
        pa.set_cpu_count(1)
        share = self._trial.share(get_worker_info().id)
        return self._trial.batches(share if self._trial.epochs else itertools.cycle(share))


def _as_is(batch: Batch) -> Batch:
    return batch


def _converted(loader: Iterable[Any], adaptor: str | None, shared: bool) -> Iterator[Any]:
    """The batches as the case's trainer wants them."""
    steps: list[Callable[[Any], Any]] = []
    if shared != (adaptor == "torch"):
        convert = torch.Tensor.numpy if shared else torch.from_numpy
        steps.append(lambda batch: {name: convert(value) for name, value in batch.items()})
    batches = endless(lambda: loader)
    first = next(batches)  # forks the workers, which must come before JAX starts its threads
    if adaptor == "jax":
        import jax

        steps.append(jax.device_put)
    batches = itertools.chain([first], batches)
    for step in steps:
        batches = map(step, batches)
    return batches


def _load(trial: Trial, shared: bool, prefetch: int) -> Timing:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only copied
    loader = DataLoader(
        _Shares(trial),
        batch_size=None,
        num_workers=CORES,
        prefetch_factor=prefetch,
        collate_fn=None if shared else _as_is,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return train(_converted(loader, trial.adaptor, shared), trial.seconds)


def run(trial: Trial) -> Timing:
    """The better of its two ways to deliver a batch. Each runs in a new process."""
    batch = next(trial.batches(trial.pieces))
    numeric = all(each.dtype != object for each in batch.values())
    shareable = numeric and bytes_in(batch) >= _SHARED_FROM_BYTES * len(batch)

    def load(shared: bool) -> Timing:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(_load, trial, shared, queue_length(bytes_in(batch))).result()

    return max(map(load, [False, True] if shareable else [False]), key=lambda timing: timing.rate)
