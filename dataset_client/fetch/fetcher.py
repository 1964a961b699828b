"""Fetching the pieces of a chunk from the workers, wherever its blocks move meanwhile."""

import logging
import threading
from collections import defaultdict

import pyarrow as pa

from dataset_client.control.follower import Follower
from dataset_client.control.session import Session
from dataset_core.arrays import picks
from dataset_core.compute.batches import BatchMaker
from dataset_core.order.chunks import Chunk
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer.routes import Routes
from dataset_core.transfer.transports import Transport

RETRY_SECONDS = 0.05

_log = logging.getLogger("dataset_service")


class Fetcher:
    """Several threads may fetch at once."""

    def __init__(
        self, session: Session, follower: Follower, routes: Routes, maker: BatchMaker, at_once: int | None
    ) -> None:
        self._session, self._follower, self._routes, self._maker = session, follower, routes, maker
        self._at_once = at_once  # requests for one chunk
        self._busy: set[Transport] = set()
        self._stopped = threading.Event()
        self.trouble: str | None = None

    def interrupt(self) -> None:
        self._stopped.set()
        for transport in list(self._busy):
            transport.interrupt()

    def fetch(self, chunk: Chunk) -> pa.RecordBatch:
        pieces: dict[int, pa.RecordBatch] = {}
        pause = RETRY_SECONDS
        while True:
            borrowed: dict[str, Transport] = {}
            earlier = set(pieces)
            try:
                failed = self._round(chunk, pieces, borrowed)
                if len(pieces) == len(chunk.pieces):
                    self._keep_if_lent(chunk, pieces, borrowed)
                    owned = not any(transport.lends for transport in borrowed.values())
                    rows = self._maker.gather(chunk, [pieces[i] for i in range(len(pieces))], owned=owned)
                    break
                # Nothing stays pinned while the rest is computed again.
                pieces.update({i: picks.gather([pieces[i]], None) for i in pieces.keys() - earlier})
            except BaseException:
                for worker in list(borrowed):
                    self._give_back(worker, borrowed, healthy=False)
                raise
            finally:
                for worker in list(borrowed):
                    self._give_back(worker, borrowed, healthy=True)
            if failed:
                self._stopped.wait(pause)
                pause = min(2 * pause, 1)
        self.trouble = None
        with self._session.lock:
            self._follower.fetched(chunk)
        return rows

    def _keep_if_lent(self, chunk: Chunk, pieces: dict[int, pa.RecordBatch], borrowed: dict[str, Transport]) -> None:
        """Rows that no other reader will get, and that lie ready to use, are handed to the trainer where they are."""
        if self._follower.reading.private and self._maker.is_ready(chunk, list(pieces.values())):
            for worker, transport in list(borrowed.items()):
                if (loan := transport.loan()) is not None:
                    self._busy.discard(transport)
                    self._routes.give_back_after(loan, worker, borrowed.pop(worker))

    def _round(self, chunk: Chunk, pieces: dict[int, pa.RecordBatch], borrowed: dict[str, Transport]) -> bool:
        """Adds the pieces that can be had now. True if a worker could not be reached."""
        todo = [i for i in range(len(chunk.pieces)) if i not in pieces]
        with self._session.lock:
            locations = self._follower.locate([chunk.pieces[i][0] for i in todo]) if todo else []
        places: dict[str, dict[int, pb.Location]] = defaultdict(dict)
        for i, location in zip(todo, locations, strict=True):
            if location:
                places[location.worker][i] = location
        wanted = {w: [(at.ticket, chunk.pieces[i][1]) for i, at in places[w].items()] for w in places}
        workers, errors = list(places), dict[str, OSError]()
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
                    found = zip(places[worker], borrowed[worker].receive(wanted[worker]), strict=True)
                    pieces.update((i, piece) for i, piece in found if piece is not None)
                except OSError as error:
                    errors[worker] = error
        for worker in errors.keys() & borrowed.keys():
            self._give_back(worker, borrowed, healthy=False)
        if lost := [at for each in places.values() for i, at in each.items() if i not in pieces]:
            self._report(lost, errors)
        return bool(errors)

    def _report(self, lost: list[pb.Location], errors: dict[str, OSError]) -> None:
        follower = self._follower
        with self._session.lock:
            for worker in errors.keys() & self._session.workers.keys() if not self._stopped.is_set() else ():
                self.trouble = (
                    f"a connection to the worker at {self._session.workers[worker].address} ({errors[worker]})"
                )
                _log.info("No %s", self.trouble)
                follower.cannot_reach(worker)
            follower.lost(lost)

    def _give_back(self, worker: str, borrowed: dict[str, Transport], *, healthy: bool) -> None:
        self._busy.discard(borrowed[worker])
        self._routes.give_back(worker, borrowed.pop(worker), healthy=healthy and not self._stopped.is_set())
