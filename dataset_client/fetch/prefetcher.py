"""Threads that plan and fetch one epoch's chunks ahead of the trainer, and hand them over in order."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dataset_client.control.follower import Follower
from dataset_client.control.session import Session
from dataset_client.fetch.fetcher import Fetcher
from dataset_client.fetch.meter import Meter
from dataset_core.compute.batches import Batch, BatchMaker
from dataset_core.errors import DataServiceError
from dataset_core.limits import MIB
from dataset_core.order.chunks import Chunk
from dataset_core.order.cursor import State
from dataset_core.transfer.routes import Routes
from dataset_core.waiting import Wait

BUDGET_BYTES = 256 * MIB
FEWEST_AHEAD = 3
MOST_AHEAD = 32
THREADS = 2
REMOTE_THREADS = 4

_log = logging.getLogger("dataset_service")


@dataclass(eq=False)
class _Slot:
    """A fetch in flight, or its result. With neither chunk nor error it is the end."""

    ready: bool = False
    chunk: Chunk | None = None
    batches: Iterator[Batch] | None = None
    size: int = 0
    error: BaseException | None = None


class Prefetcher:
    """`chunk` and `steps` say what has been delivered: the iterator counts each batch in `steps`."""

    def __init__(
        self,
        session: Session,
        follower: Follower,
        routes: Routes,
        maker: BatchMaker,
        cap: int | None,
        timeout: float,
        remote: bool,
    ) -> None:
        self.follower, self._session, self._maker = follower, session, maker
        self._cap, self._timeout = cap, timeout
        self._fetcher = Fetcher(session, follower, routes, maker, at_once=cap and 1)
        self.chunk: Chunk | None = None
        self.steps = 0
        self._before: tuple[Chunk | None, int] = (None, 0)
        self.finished = False
        self.most_outstanding = 0
        self._meter = Meter(follower.reading, lambda: (self.chunk, self.steps))
        follower.stats = self._meter.read
        # Having freed one large block, glibc stops returning each index array's pages to the system.
        np.empty(16 * MIB, np.uint8)
        self._changed, self._planning = threading.Condition(), threading.Lock()
        self._slots: deque[_Slot] = deque()
        self._ahead = cap or FEWEST_AHEAD
        self._holding = False  # whether the trainer is part of the way through a chunk
        self._unconfirmed = False  # whether the dispatcher is yet to hear of the current chunk's delivery
        self._ended = self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name="dataset-service-fetch", daemon=True)
            for _ in range(min(cap or MOST_AHEAD, REMOTE_THREADS if remote else THREADS))
        ]
        for thread in self._threads:
            thread.start()

    def take(self) -> Iterator[Batch] | None:
        """The next chunk's batches, once the last one's are all delivered. None at the end."""
        ask_again = self._unconfirmed
        self._confirm()
        slot = self._pop()
        if slot.chunk is None and not slot.error and ask_again:
            # Another consumer may have handed rows back since the dispatcher said that none were left.
            with self._changed:
                self._ended = False
                self._changed.notify_all()
            slot = self._pop()
        if slot.error:
            raise slot.error
        if slot.chunk is None:
            self.finished = True
            if dropped := self.follower.chunker.dropped:
                _log.info("Dropped the last %d rows, which do not fill a step", dropped)
            return None
        self._meter.took(slot.chunk, slot.size)
        self._before = (self.chunk, self.steps)
        self.chunk, self.steps, self._unconfirmed = slot.chunk, 0, self.follower.leases is not None
        return slot.batches

    def position(self) -> Callable[[], State | None]:
        """Gives the state after the batch that was delivered last before this call."""
        chunk, steps = (self.chunk, self.steps) if self.steps else self._before
        deal, start = self._maker.deal, self.follower.reading.start
        return lambda: chunk.state_after(steps, deal) if chunk else start

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._slots.clear()
            self._changed.notify_all()
        self._confirm()
        self._meter.stop()
        self._fetcher.interrupt()
        self._session.unfollow(self.follower)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(1)

    def _confirm(self) -> None:
        if self._unconfirmed and self.chunk and self.follower.leases:
            with self._session.lock:
                self.follower.leases.delivered(self.chunk, self.steps)
                self._session.changed(self.follower)
        self._unconfirmed = False

    def _pop(self) -> _Slot:
        def ready() -> bool:
            return self._closed or (bool(self._slots) and self._slots[0].ready)

        with self._changed:
            self._holding = False
            if not ready():
                self._changed.notify_all()
                with self._meter.waiting():
                    self._wait(ready)
            if self._closed:
                raise DataServiceError("the dataset was closed")
            slot = self._slots.popleft()
            self._holding = slot.chunk is not None and slot.chunk.steps > 1
            self._changed.notify_all()
            return slot

    def _wait(self, ready: Callable[[], bool]) -> None:
        """The deadline runs only while the trainer waits, and starts again when any block is computed."""
        wait, news = Wait(self._timeout), self.follower.news
        while not self._changed.wait_for(ready, min(1, wait.remaining)):
            if news != self.follower.news and not self._fetcher.trouble:
                news = self.follower.news
                wait.extend()
            wait.check(self._cause())
        if self._cap is None and self._slots and self.chunk:
            self._ahead = max(2, min(self._ahead + 1, MOST_AHEAD, BUDGET_BYTES // max(1, self._slots[0].size)))

    def _cause(self) -> str:
        session = self._session
        if session.outage:
            return session.outage
        if not session.workers:
            return "a worker that this client may read (see target_workers, worker_tags); start a dataset-worker"
        return self._fetcher.trouble or self.follower.waiting_for or "a fetch from a worker"

    def _work(self) -> None:
        def has_room() -> bool:
            return self._closed or (not self._ended and len(self._slots) + self._holding < self._ahead)

        while True:
            slot = _Slot()
            try:
                with self._planning:
                    with self._changed:
                        self._changed.wait_for(has_room)
                        if self._closed:
                            return
                        self._slots.append(slot)
                        self.most_outstanding = max(self.most_outstanding, len(self._slots) + self._holding)
                    try:
                        with self._session.lock:
                            slot.chunk = self.follower.next_chunk()
                    finally:
                        self._ended = slot.chunk is None
                if slot.chunk:
                    rows = self._fetcher.fetch(slot.chunk)
                    slot.batches, slot.size = self._maker.split(rows), rows.get_total_buffer_size()
                    del rows
            except Exception as error:
                slot.error = error
            with self._changed:
                slot.ready = True
                self._changed.notify_all()
