"""The iterator over one epoch."""

import os
import weakref
from collections.abc import Callable, Iterator
from typing import Self

from dataset_client.fetch.prefetcher import Prefetcher
from dataset_core.compute.batches import Batch
from dataset_core.errors import DataServiceError


def close_with(owner: object, close: Callable[[], None]) -> Callable[[], None]:
    """Calls `close` once: on request, when `owner` is collected, or at exit. Never in a forked child."""
    pid = os.getpid()
    finalizer = weakref.finalize(owner, lambda: close() if os.getpid() == pid else None)
    return lambda: finalizer() or None


def refuse_fork(pid: int) -> None:
    if os.getpid() != pid:
        raise DataServiceError(
            "a DataServiceDataset cannot be used in a forked process. Workers already do the work in "
            "parallel: iterate it directly, or give the DataLoader num_workers=0."
        )


class EpochIterator:
    """Its first `next` starts the epoch. Closing it, or dropping it, cancels its work on the workers."""

    def __init__(self, start: Callable[[], Prefetcher]) -> None:
        self._start: Callable[[], Prefetcher] | None = start  # also keeps the dataset open
        self._prefetcher: Prefetcher | None = None
        self._batches: Iterator[Batch] = iter(())
        self._close: Callable[[], None] = lambda: None
        self._error: Exception | None = None
        self._pid = os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        try:
            batch = next(self._batches, None)
            if batch is None:
                batch = self._refill()
        except Exception as error:
            self._error = None if isinstance(error, StopIteration) else error
            self.close()
            raise
        self._prefetcher.steps += 1  # type: ignore[union-attr]
        return batch

    def _refill(self) -> Batch:
        if self._start is None:
            raise self._error or StopIteration
        refuse_fork(self._pid)
        if self._prefetcher is None:
            self._prefetcher = self._start()
            self._close = close_with(self, self._prefetcher.close)
        self._batches = iter(())  # frees the last chunk before the wait
        self._batches = self._prefetcher.take() or self._batches
        return next(self._batches)

    def close(self) -> None:
        self._close()
        self._batches, self._start = iter(()), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
