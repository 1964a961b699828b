"""The iterator over one epoch."""

import os
import threading
import weakref
from collections.abc import Callable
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
    """Its first `next` starts the epoch. Closing it, or dropping it, cancels its work on the workers.

    Threads may share it. A call that is interrupted delivers nothing and loses nothing.
    """

    def __init__(self, start: Callable[[], Prefetcher]) -> None:
        self._start: Callable[[], Prefetcher] | None = start  # also keeps the dataset open
        self._prefetcher: Prefetcher | None = None
        self._close: Callable[[], None] | None = None
        self._error: Exception | None = None
        self._pid, self._starting = os.getpid(), threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        source, counted = self._prefetcher if self._close else None, None
        try:
            source = source or self._begin()
            with source.lock:
                counted = 0
                batch = next(source.batches, None)
                if batch is None:
                    batch = self._refill(source)
                source.steps = counted = source.steps + 1
                if source.witness:
                    source.sign()
            return batch
        except BaseException as error:
            if source and counted is not None:
                with source.lock:
                    source.steps -= 0 < counted == source.steps
                    source.batches = iter(())  # `take` goes on from `steps`
            if isinstance(error, Exception):
                self._error = self._error or (None if isinstance(error, StopIteration) else error)
                self.close()
            raise

    def _begin(self) -> Prefetcher:
        with self._starting:
            start = self._refuse_if_over()
            self._prefetcher = self._prefetcher or start()
            self._close = self._close or close_with(self, self._prefetcher.close)
            return self._prefetcher

    def _refill(self, source: Prefetcher) -> Batch:
        self._refuse_if_over()
        source.take()
        return next(source.batches)

    def _refuse_if_over(self) -> Callable[[], Prefetcher]:
        if (start := self._start) is None:
            raise self._error or StopIteration
        refuse_fork(self._pid)
        return start

    @property
    def in_hand(self) -> int:
        """How many more batches came with the last one, and could not go to another consumer."""
        source = self._prefetcher
        return source.chunk.steps - source.steps if source and source.chunk and not source.reader.lease else 0

    def start_again(self) -> None:
        """Its next batch comes from the dataset's position, as a new iterator's would."""
        if self._close:
            self._close()
        self._prefetcher = self._close = None

    def close(self) -> None:
        self._start = None
        if self._close:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
