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


class _Unstarted:
    ready: tuple[Batch, ...] = ()


class EpochIterator:
    """Its first `next` starts the epoch. Closing it, or dropping it, cancels its work on the workers.

    Threads may share it. A call that is interrupted delivers nothing and loses nothing.
    """

    def __init__(self, start: Callable[[], Prefetcher]) -> None:
        self._start: Callable[[], Prefetcher] | None = start  # also keeps the dataset open
        self._source: Prefetcher | _Unstarted = _Unstarted()
        self._close: Callable[[], None] | None = None
        self._error: Exception | None = None
        self._pid, self._starting = os.getpid(), threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        # Between a loop's drawing an item and a `return`, Python neither changes threads nor looks for signals.
        for batch in self._source.ready:
            return batch
        try:
            while True:
                source = self._begin()
                source.refill()
                for batch in source.ready:
                    return batch
        except Exception as error:
            self._error = self._error or (None if isinstance(error, StopIteration) else error)
            self.close()
            raise

    def _begin(self) -> Prefetcher:
        refuse_fork(self._pid)
        with self._starting:
            if (start := self._start) is None:
                raise self._error or StopIteration
            self._source = source = self._source if isinstance(self._source, Prefetcher) else start()
            self._close = self._close or close_with(self, source.close)
            return source

    @property
    def in_hand(self) -> int:
        """How many more batches came with the last one, and could not go to another consumer."""
        if not isinstance(source := self._source, Prefetcher) or source.reader.lease:
            return 0
        chunk, steps = source.place()
        return chunk.steps - steps if chunk else 0

    def start_again(self) -> None:
        """Its next batch comes from the dataset's position, as a new iterator's would."""
        if self._close:
            self._close()
        self._source, self._close = _Unstarted(), None

    def close(self) -> None:
        self._start = None
        if self._close:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
