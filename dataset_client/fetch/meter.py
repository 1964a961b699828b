"""What one epoch has handed to the trainer, and how long the trainer waited for it, at any moment."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

from dataset_client.control.reader import Chunk
from dataset_client.control.reading import Reading
from dataset_client.control.session import REPORT_SECONDS
from dataset_core.errors import DataServiceError, to_failure
from dataset_core.order import positions
from dataset_core.protos import service_pb2 as pb


class Meter:
    """It hears of chunks only, so it costs nothing per batch: `place` gives the chunk and step in use."""

    def __init__(self, reading: Reading, place: Callable[[], tuple[Chunk | None, int]]) -> None:
        self._epoch, self._step_rows, self._place = reading.epoch, reading.step, place
        self._length = None if reading.stream.copies or reading.stream.length() == math.inf else reading.stream.length()
        self._lock = threading.RLock()
        self._began, self._stopped = time.monotonic(), math.inf
        self._waited, self._waiting_since = 0.0, math.inf
        self._rows = self._bytes = 0  # with all of the latest chunk
        self._latest: Chunk | None = None
        self._latest_rows = self._latest_bytes = 0
        self._failure: pb.Failure | None = None
        self._reading, self._inputs, self._counted = reading, dict[str, pb.InputStats](), -math.inf

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._waited += time.monotonic() - self._waiting_since
                self._waiting_since = math.inf

    def took(self, chunk: Chunk, rows: int, size: int) -> None:
        """Call it before `place` moves to this chunk. What is left of the one before was given back."""
        with self._lock:
            used = self.read()
            self._rows, self._bytes = used.rows + rows, used.bytes + size
            self._latest, self._latest_rows, self._latest_bytes = chunk, rows, size

    def failed(self, error: Exception) -> None:
        """The trainer is about to get this error. Once the iterator is closed, none counts."""
        if self._stopped == math.inf:
            self._failure = to_failure(error if isinstance(error, DataServiceError) else DataServiceError(repr(error)))

    def stop(self) -> None:
        self._stopped = min(self._stopped, time.monotonic())

    def read(self) -> pb.ReaderStats:
        with self._lock:
            now, latest, (chunk, steps) = min(self._stopped, time.monotonic()), self._latest, self._place()
            steps = steps if chunk is latest else 0
            unused = 1 - steps / latest.steps if latest else 0
            position = latest.told.row + steps * self._step_rows if latest else 0
            # Counting the named inputs walks a cursor, so not every report does it.
            if latest and (now > self._counted + REPORT_SECONDS or self._counted < now == self._stopped):
                found = positions.inputs_of(self._reading.stream, self._epoch, lambda: latest.state_after(steps))
                self._inputs, self._counted = {name: pb.InputStats(**each) for name, each in found.items()}, now
            return pb.ReaderStats(
                rows=self._rows - round(unused * self._latest_rows),
                bytes=self._bytes - round(unused * self._latest_bytes),
                wait_seconds=self._waited + max(0.0, now - self._waiting_since),
                seconds=now - self._began,
                epoch=self._epoch,
                progress=min(1.0, position / self._length) if self._length else None,
                failure=self._failure,
                inputs=self._inputs,
            )
