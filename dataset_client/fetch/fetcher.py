"""Fetching the rows of a chunk from the workers that hold them."""

import logging
import threading
from collections import defaultdict

import numpy as np
import pyarrow as pa

from dataset_client.control.reader import Chunk, Reader
from dataset_client.control.session import Session
from dataset_core.arrays.picks import Rows
from dataset_core.compute.batches import BatchMaker
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer.routes import Routes
from dataset_core.transfer.transports import Transport
from dataset_core.waiting import FIRST_PAUSE_SECONDS

_log = logging.getLogger("dataset_service")


def rows_of(part: pb.Range, step: int) -> list[Rows]:
    """One range, unless other consumers' batches lie between this one's."""
    if part.count == 1 or part.rows == step:
        return [range(part.start, part.start + part.rows * part.count)]
    starts = range(part.start, part.start + part.count * step, step)
    if part.count < part.rows:
        return [range(start, start + part.rows) for start in starts]
    return [np.add.outer(np.asarray(starts, np.int32), np.arange(part.rows, dtype=np.int32)).reshape(-1)]


class Fetcher:
    """Several threads may fetch at once."""

    def __init__(
        self, session: Session, reader: Reader, routes: Routes, maker: BatchMaker, at_once: int | None
    ) -> None:
        self._session, self._reader, self._routes, self._maker = session, reader, routes, maker
        self._at_once = at_once  # requests for one chunk
        self._busy: set[Transport] = set()
        self._stopped = threading.Event()
        self._pause = FIRST_PAUSE_SECONDS
        self.trouble: str | None = None

    def interrupt(self) -> None:
        self._stopped.set()
        for transport in list(self._busy):
            transport.interrupt()

    def fetch(self, chunk: Chunk) -> pa.RecordBatch | None:
        """None if a block is not where it was said to be. The reader then goes back, and is told again."""
        borrowed: dict[str, Transport] = {}
        rows, healthy = None, False
        try:
            pieces, errors = self._request(chunk, borrowed)
            if pieces is not None:
                self._keep_if_lent(pieces, borrowed)
                owned = not any(transport.lends for transport in borrowed.values())
                rows = self._maker.gather(pieces, chunk.steps, owned=owned)
            healthy = True
        finally:
            for worker in list(borrowed):
                self._give_back(worker, borrowed, healthy=healthy)
        if errors:
            self._report(errors)
            self._stopped.wait(self._pause)
            self._pause = min(2 * self._pause, 1)
        elif rows is not None:
            self.trouble, self._pause = None, FIRST_PAUSE_SECONDS
        with self._session.lock:
            self._reader.lost(chunk) if rows is None else self._reader.fetched(chunk)
        return rows

    def _keep_if_lent(self, pieces: list[pa.RecordBatch], borrowed: dict[str, Transport]) -> None:
        """Rows that no other reader will get, and that lie ready to use, are handed to the trainer where they are."""
        if self._reader.reading.private and self._maker.is_ready(pieces):
            for worker, transport in list(borrowed.items()):
                if (loan := transport.loan()) is not None:
                    self._busy.discard(transport)
                    self._routes.give_back_after(loan, worker, borrowed.pop(worker))

    def _request(
        self, chunk: Chunk, borrowed: dict[str, Transport]
    ) -> tuple[list[pa.RecordBatch] | None, dict[str, OSError]]:
        """The pieces if all were there, and the workers that could not be reached."""
        step = self._reader.reading.step
        asked = [(part.worker, part.ticket, rows) for part in chunk.told.ranges for rows in rows_of(part, step)]
        wanted: dict[str, list[tuple[int, Rows]]] = defaultdict(list)
        for worker, ticket, rows in asked:
            wanted[worker].append((ticket, rows))
        workers, errors, found = list(wanted), dict[str, OSError](), {}
        size = self._at_once or len(workers) or 1
        for group in (workers[start : start + size] for start in range(0, len(workers), size)):
            for worker in group:
                try:
                    borrowed[worker] = self._routes.borrow(worker)
                    self._busy.add(borrowed[worker])
                    borrowed[worker].send(wanted[worker])
                except OSError as error:
                    errors[worker] = error
            for worker in (worker for worker in group if worker not in errors):
                try:
                    found[worker] = iter(borrowed[worker].receive(wanted[worker]))
                except OSError as error:
                    errors[worker] = error
        for worker in errors.keys() & borrowed.keys():
            self._give_back(worker, borrowed, healthy=False)
        pieces = [] if errors else [piece for worker, _, _ in asked if (piece := next(found[worker])) is not None]
        return pieces if len(pieces) == len(asked) else None, errors

    def _report(self, errors: dict[str, OSError]) -> None:
        with self._session.lock:
            for worker in errors.keys() & self._session.workers.keys() if not self._stopped.is_set() else ():
                self.trouble = (
                    f"a connection to the worker at {self._session.workers[worker].address} ({errors[worker]})"
                )
                _log.info("No %s", self.trouble)
                self._reader.cannot_reach(worker)

    def _give_back(self, worker: str, borrowed: dict[str, Transport], *, healthy: bool) -> None:
        self._busy.discard(borrowed[worker])
        self._routes.give_back(worker, borrowed.pop(worker), healthy=healthy and not self._stopped.is_set())
