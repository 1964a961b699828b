"""One case of `benchmarks.sweep` in rows a second: through the service, through a DataLoader, and bare."""

import itertools
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import dataset_client as dc
import dataset_client.torch
from benchmarks.measure import touch_pages
from benchmarks.rates import endless, on_every_core, steady_rate
from benchmarks.sweep_cases import CASES, Case
from benchmarks.workloads import CORES, Batch

# A DataLoader sends arrays through a pipe and tensors through shared memory, which can win only on larger ones.
_SHARED_FROM_BYTES = 16 * 1024


def _rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def _consume(batch: dict[str, Any]) -> int:
    touch_pages(batch)
    return _rows(batch)


def _consume_framework(batch: dict[str, Any]) -> int:
    return _consume({name: np.asarray(value) for name, value in batch.items()})


def _first_bare_batch(case: Case, folder: Path) -> Batch:
    return next(case.bare_batches(case.pieces(folder)))


def _form(batch: dict[str, Any]) -> dict[str, int]:
    return {name: np.ndim(value) for name, value in batch.items() if name != "_valid"}


def service(name: str, folder: Path, seconds: float) -> float:
    case, opener = CASES[name], dc.distribute
    if case.adaptor == "torch":
        opener = dataset_client.torch.IterableDataset
    elif case.adaptor == "jax":
        from dataset_client.jax import DeviceFeed as opener
    expected = _form(_first_bare_batch(case, folder))
    with opener(case.served(folder), data_transfer_protocol=case.protocol) as dataset:
        batches = endless(lambda: dataset)
        if (found := _form(next(batches))) != expected:
            raise ValueError(f"{name} is not one job: the pipeline gives {found}, and the bare code {expected}")
        return steady_rate(map(_consume_framework if case.adaptor else _consume, batches), seconds)


def _bare_rate(core: int, name: str, folder: Path, seconds: float) -> float:
    pa.set_cpu_count(1)
    case = CASES[name]
    pieces = case.pieces(folder)
    share = pieces[core % len(pieces) :: CORES]
    return steady_rate(map(_rows, endless(lambda: case.bare_batches(share))), seconds)


def ceiling(name: str, folder: Path, seconds: float) -> float:
    return on_every_core(_bare_rate, name, folder, seconds)


class _Shares(IterableDataset):
    def __init__(self, case: Case, folder: Path) -> None:
        self._case, self._pieces = case, case.pieces(folder)

    def __iter__(self) -> Iterator[Batch]:
        pa.set_cpu_count(1)
        share = self._pieces[get_worker_info().id % len(self._pieces) :: CORES]
        return self._case.bare_batches(share if self._case.epochs else itertools.cycle(share))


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


def _loader_rate(name: str, folder: Path, seconds: float, shared: bool, batch_bytes: int) -> float:
    case = CASES[name]
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only copied
    loader = DataLoader(
        _Shares(case, folder),
        batch_size=None,
        num_workers=CORES,
        # Workers take turns, so one must be able to queue a piece while another reads its own.
        prefetch_factor=4 if batch_bytes > 2**22 else 128,
        collate_fn=None if shared else _as_is,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    consume = _consume_framework if case.adaptor else _consume
    return steady_rate(map(consume, _converted(loader, case.adaptor, shared)), seconds)


def dataloader(name: str, folder: Path, seconds: float) -> float:
    """The better of its two ways to deliver a batch. Each runs in a new process."""
    columns = _first_bare_batch(CASES[name], folder).values()
    size = sum(sum(map(len, each)) if each.dtype == object else each.nbytes for each in columns)
    shareable = all(each.dtype != object for each in columns) and size >= _SHARED_FROM_BYTES * len(columns)

    def rate(shared: bool) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            return pool.submit(_loader_rate, name, folder, seconds, shared, size).result()

    return max(map(rate, [False, True] if shareable else [False]))
