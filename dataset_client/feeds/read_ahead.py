"""A thread that keeps a few items of an iterator ready."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

HEAD_START_SECONDS = 0.002


class ReadAhead(Generic[T]):
    """Gives the items in order, then raises whatever ended them. With a `depth` of 0 there is no thread.

    They come in groups, each of which is iterated by the caller, who needs no lock for that.

    `interrupt` must make a blocked `next(items)` return or raise.
    """

    def __init__(self, items: Iterator[Iterator[T]], depth: int, interrupt: Callable[[], None]) -> None:
        self._items, self._depth, self._interrupt = items, depth, interrupt
        self._changed = threading.Condition()
        self._ready: deque[Iterator[T]] = deque()
        self._current: Iterator[T] = iter(())
        self._end: BaseException | None = None
        self._thread = threading.Thread(target=self._fill, name="dataset-service-feed", daemon=True)
        if depth:
            self._thread.start()

    def take(self) -> T:
        while (item := next(self._current, None)) is None:
            self._current = self._next_group()
        return item

    def _next_group(self) -> Iterator[T]:
        with self._changed:
            # The wait is as long as one on `items`, which has its own deadline.
            self._changed.wait_for(lambda: self._ready or self._end or not self._depth)
            if self._ready:
                self._changed.notify_all()
                return self._ready.popleft()
            if self._end:
                raise self._end
        return next(self._items)

    def close(self, end: BaseException) -> None:
        """Drops what is ready. From now on `take` raises `end`."""
        with self._changed:
            self._ready.clear()
            self._current, self._end = iter(()), end
            self._changed.notify_all()
        self._interrupt()
        # The garbage collector may call this on any thread.
        if self._depth and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _fill(self) -> None:
        try:
            while self._await_room():
                self._add(next(self._items))
        except BaseException as error:  # StopIteration too
            with self._changed:
                self._end = self._end or error
                self._changed.notify_all()

    def _await_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._end or len(self._ready) < self._depth)
            # Woken by `take`, this thread would hold the GIL just when the caller is launching its step.
            self._changed.wait_for(lambda: self._end or not self._ready, HEAD_START_SECONDS)
            return self._end is None

    def _add(self, item: Iterator[T]) -> None:
        with self._changed:
            if self._end is None:
                self._ready.append(item)
                self._changed.notify_all()
