"""Threads that plan and fetch one epoch's chunks ahead of the trainer, and hand them over in order."""

import contextlib
import itertools
import logging
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dataset_client.control.reader import Chunk, Reader
from dataset_client.control.session import Session
from dataset_client.fetch.fetcher import Fetcher
from dataset_client.fetch.meter import Meter
from dataset_client.fetch.witness import Witness
from dataset_core.compute.batches import Batch, BatchMaker
from dataset_core.errors import DataServiceError, from_failure
from dataset_core.limits import MIB
from dataset_core.order.blocks import State
from dataset_core.order.cursor import tally
from dataset_core.transfer.routes import Routes
from dataset_core.waiting import Wait

BUDGET_BYTES = 256 * MIB
MOST_AHEAD = 32
THREADS = 2
REMOTE_THREADS = 4
READY_BYTES = 64 * 1024  # of tiny batches, which a lock for each would slow by a third
_NO_BATCHES: Iterator[Batch] = iter(())

_log = logging.getLogger("dataset_service")


@dataclass(eq=False)
class _Slot:
    """A fetch in flight, or its result."""

    ready: bool = False
    chunk: Chunk | None = None
    fetched: pa.RecordBatch | None = None
    batches: Iterator[Batch] | None = None
    taken: bool = False
    ends: bool = False  # whether it has no steps, so that nothing follows unless the trainer asks
    rows: int = 0
    size: int = 0
    error: BaseException | None = None


class Prefetcher:
    """A batch is delivered when it is drawn from `ready`, which is a list's iterator and so needs no lock or count.

    Ctrl-C may end any of its calls, so each takes effect at once and can be repeated.
    """

    def __init__(
        self,
        session: Session,
        reader: Reader,
        routes: Routes,
        maker: BatchMaker,
        cap: int | None,
        timeout: float,
        remote: bool,
    ) -> None:
        self.reader, self._session, self._maker = reader, session, maker
        self._cap, self._timeout = cap, timeout
        self._fetcher = Fetcher(session, reader, routes, maker, at_once=cap and 1)
        self._witness = Witness(routes, session.member(reader)) if reader.lease else None
        self.ready = _NO_BATCHES
        self._hand: tuple[Chunk | None, int, Iterator[Batch]] = (None, 0, self.ready)  # its steps, up to those ready
        self._lock = threading.Lock()
        self._batches, self._at_once = _NO_BATCHES, 1  # the rest of the chunk, and how many are made ready together
        self._fetched: pa.RecordBatch | None = None  # the chunk's rows
        self._before: tuple[Chunk | None, int] = (None, 0)
        self._end: Chunk | None = None
        self._short = 0  # rows at the end that do not fill a step
        self.finished = False
        self.most_outstanding = 0
        reader.place = self.place
        self._meter = Meter(reader.reading, reader.place)
        reader.stats = self._meter.read
        # Having freed one large block, glibc stops returning each index array's pages to the system.
        np.empty(16 * MIB, np.uint8)
        # Unlike a condition's, a lock's own `with` cannot be interrupted half way.
        self._guard, self._planning = threading.RLock(), threading.Lock()
        self._changed = threading.Condition(self._guard)
        self._slots: deque[_Slot] = deque()
        self._ahead = cap or THREADS + 1
        self._holding = False  # whether the trainer is part of the way through a chunk
        self._closed = False
        self._threads: list[threading.Thread] = []
        self._unstarted = [self._work] * min(cap or MOST_AHEAD, REMOTE_THREADS if remote else THREADS)
        self._unstarted += [self._answer_recalls] if reader.lease else []

    def place(self) -> tuple[Chunk | None, int]:
        """The chunk in use, and how many of its batches have been delivered."""
        chunk, steps, ready = self._hand
        return chunk, steps - operator.length_hint(ready)

    def refill(self) -> None:
        """Makes batches ready, unless another thread has. Raises StopIteration at the end."""
        with self._lock:
            if operator.length_hint(self.ready):
                return
            try:
                if not (made := self._make()):
                    self._go_on()
                    made = self._make()
                chunk, steps = self.place()
                self._hand, self.ready = (chunk, steps + len(made), ready := iter(made)), ready
            except BaseException:
                self._batches = _NO_BATCHES  # they are made again, from the place that it has reached
                raise
            if self.finished:
                raise StopIteration
            if self._closed:  # by another thread, meanwhile
                self._put_down()
            elif self._witness and chunk and made:
                self._witness.tell(chunk.told.serial, chunk.told.row + (steps + 1) * self.reader.reading.step)

    def _make(self) -> list[Batch]:
        made: list[Batch] = []
        try:
            made += itertools.islice(self._batches, self._at_once)
        except Exception:
            if not made:
                raise
            self._batches = _NO_BATCHES  # the error comes again in its turn
        return made

    def _put_down(self) -> None:
        """Frees what has not been delivered of the chunk."""
        self.ready, self._batches, self._fetched = _NO_BATCHES, _NO_BATCHES, None
        self._hand = (*self.place(), _NO_BATCHES)

    def _go_on(self) -> None:
        """With the rest of the chunk, or else with the next."""
        chunk, steps = self.place()
        try:
            while self._unstarted:
                self._threads.append(
                    threading.Thread(target=self._unstarted[-1], name="dataset-service-fetch", daemon=True)
                )
                self._threads[-1].start()
                self._unstarted.pop()
            if self._fetched is not None and chunk and steps < chunk.steps:  # it was interrupted
                self._batches = itertools.islice(self._maker.split(self._fetched), steps, None)
            elif not self.finished:
                self._put_down()  # before the wait
                self._take()
        except Exception as error:
            self._meter.failed(error)
            raise

    def _take(self) -> None:
        with self._session.lock:
            self.reader.finished_with(self.place()[0])
        while not (slot := self._peek()).error and slot.chunk and not slot.chunk.steps:
            told = slot.chunk.told
            if told.HasField("failure"):
                raise from_failure(told.failure)
            end, short = slot.chunk if told.HasField("anchor") else self._end, max(0, told.stop - told.row)
            with self._session.lock:
                finished = self.reader.is_end(slot.chunk)
            self._end, self._short, self.finished, slot.taken = end, max(self._short, short), finished, True
            if finished:
                if dropped := self.count("dropped"):
                    _log.info("Dropped the last %d rows, which do not fill a step", dropped)
                return
        if slot.error:
            raise slot.error
        chunk, batches = slot.chunk, slot.batches
        assert chunk is not None and batches is not None
        self._meter.took(chunk, slot.rows, slot.size)
        self._before = self._last_delivered()
        self._at_once = 1 if self._witness else 1 + READY_BYTES * chunk.steps // max(READY_BYTES, slot.size)
        self._hand, self._batches, self._fetched, slot.taken = (chunk, 0, _NO_BATCHES), batches, slot.fetched, True
        with self._guard:
            self._holding = chunk.steps > 1
            self._discard()

    def _last_delivered(self) -> tuple[Chunk | None, int]:
        place = self.place()
        return place if place[1] else self._before

    def position(self) -> Callable[[], State | None]:
        """Gives the state after the batch that was delivered last before this call."""
        chunk, steps = self._last_delivered()
        start = self.reader.reading.start
        return lambda: chunk.state_after(steps) if chunk else start

    def reached(self) -> State | None:
        """As `position`, but past any rows that turned out to follow the last batch."""
        return self._end.state_after(0) if self._end else self.position()()

    def count(self, name: str) -> int:
        """Of the rows "skipped" or "dropped" so far."""
        return tally(self.reached(), name) + self._short * (name == "dropped")

    def close(self) -> None:
        with self._guard:
            if self._closed:
                return
            self._closed = True
            self._slots.clear()
            self._put_down()
            self._changed.notify_all()
        self._meter.stop()
        self._fetcher.interrupt()
        if self._witness:
            self._witness.close()
        self._session.unfollow(self.reader)
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(1)

    def _answer_recalls(self) -> None:
        """Gives back its rows between two batches, whatever the trainer is busy with."""
        with contextlib.suppress(DataServiceError):  # it is closed, or the trainer will hear of it
            while True:
                with self._session.lock:
                    self._session.wait(self.reader, lambda: self.reader.recalled)
                with self._lock, self._session.lock:
                    if self.reader.recalled and not self._closed:
                        self._put_down()
                        self.reader.release()

    def _is_spent(self, slot: _Slot) -> bool:
        return slot.taken or (slot.ready and slot.chunk is not None and self.reader.is_void(slot.chunk))

    def _discard(self) -> None:
        """Makes room for the threads to go on."""
        while self._slots and self._is_spent(self._slots[0]):
            self._slots.popleft()
        self._changed.notify_all()

    def _peek(self) -> _Slot:
        def ready() -> bool:
            if self._slots and self._is_spent(self._slots[0]):
                self._discard()
            return self._closed or (bool(self._slots) and self._slots[0].ready)

        with self._guard:
            self._holding = False
            if not ready():
                self._changed.notify_all()
                with self._meter.waiting():
                    self._wait(ready)
            if self._closed:
                raise DataServiceError("the dataset was closed")
            return self._slots[0]

    def _wait(self, ready: Callable[[], bool]) -> None:
        """The deadline runs only while the trainer waits, and starts again when any block is computed."""
        wait, computed = Wait(self._timeout), self.reader.computed
        while not self._changed.wait_for(ready, min(1, wait.remaining)):
            if computed != self.reader.computed and not self._fetcher.trouble:
                computed = self.reader.computed
                wait.extend()
            wait.check(self._cause())
        if self._cap is None and self._slots and self.place()[0]:
            self._ahead = max(2, min(self._ahead + 1, MOST_AHEAD, BUDGET_BYTES // max(1, self._slots[0].size)))

    def _cause(self) -> str:
        session = self._session
        if session.outage:
            return session.outage
        if not session.workers:
            return "a worker that this client may read (see target_workers, worker_tags); start a dataset-worker"
        labels = dict.fromkeys(label for node in self.reader.reading.stream.outline.nodes for label in node.labels)
        stages = ", ".join(label for label in labels if label not in ("gather", "store"))
        return self._fetcher.trouble or f"block(s) of {stages} from {len(session.workers)} worker(s)"

    def _work(self) -> None:
        def has_room() -> bool:
            ended = bool(self._slots) and self._slots[-1].ends
            return self._closed or not (ended or len(self._slots) + self._holding >= self._ahead)

        while True:
            slot = _Slot()
            try:
                with self._planning:
                    with self._guard:
                        self._changed.wait_for(has_room)
                        if self._closed:
                            return
                        self._slots.append(slot)
                        self.most_outstanding = max(self.most_outstanding, len(self._slots) + self._holding)
                    try:
                        with self._session.lock:
                            slot.chunk = self.reader.next_chunk()
                            if not slot.chunk.steps:
                                self.reader.fetched(slot.chunk)
                    finally:
                        slot.ends = not (slot.chunk and slot.chunk.steps)
                if slot.chunk.steps and (rows := self._fetcher.fetch(slot.chunk)) is not None:
                    slot.batches, slot.size = self._maker.split(rows), rows.get_total_buffer_size()
                    slot.fetched, slot.rows = rows, self._maker.real_rows(rows)
                    del rows
                    if self._witness and slot.chunk.told.ranges:
                        self._witness.find(slot.chunk.told.ranges[0].worker)
            except BaseException as error:
                slot.error = error
            with self._guard:
                slot.ready = True
                self._changed.notify_all()
