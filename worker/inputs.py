"""An executor's way to the stored inputs of an upper block: its own worker's store, and the other workers."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from dataset_core.arrays.picks import Part
from dataset_core.compute.gathering import Fetch, Piece
from dataset_core.errors import DataServiceError
from dataset_core.net.security import TLS
from dataset_core.protos import service_pb2 as pb

if TYPE_CHECKING:
    from dataset_core.transfer.routes import Routes

SHUN_SECONDS = 30.0  # a worker that could not be reached is not tried again sooner

_log = logging.getLogger("dataset_service.worker")


class Access(NamedTuple):
    """How its worker presents itself to others."""

    token: str
    tls: TLS | None
    host: str


class Inputs:
    def __init__(self, store: memoryview) -> None:
        self._store = store
        self._parsed: dict[int, pa.RecordBatch] = {}  # by ticket; the next block mostly wants the same window
        self._routes: Routes | None = None
        self._peers: dict[str, pb.WorkerInfo] = {}
        self._shunned_until: dict[str, float] = {}

    @contextlib.contextmanager
    def of(self, task: pb.Assignment, local: Mapping[int, tuple[int, int]], access: Access | None) -> Iterator[Fetch]:
        """`local` has the offset and size of the inputs that the worker has pinned, by ticket."""
        stored = {each.key: each for each in pb.Locations.FromString(task.inputs).blocks}
        if local:
            self._parsed = {ticket: batch for ticket, batch in self._parsed.items() if ticket in local}

        def fetch(pieces: Sequence[Piece]) -> list[Part | None]:
            found: list[Part | None] = [None] * len(pieces)
            remote: dict[str, list[tuple[int, int]]] = defaultdict(list)
            for number, (block, rows) in enumerate(pieces):
                if (place := stored.get(block.id.key)) and place.ticket in local:
                    found[number] = Part(self._local(place.ticket, *local[place.ticket]), rows)
                elif place:
                    remote[place.worker.id].append((number, place.ticket))
                    self._peers.setdefault(place.worker.id, pb.WorkerInfo.FromString(place.worker.SerializeToString()))
            if remote and access:
                self._fetch_remote(self._connect(access), remote, pieces, found, borrowed)
            return found

        with contextlib.ExitStack() as borrowed:
            yield fetch

    def close(self) -> None:
        self._parsed, self._peers = {}, {}
        if self._routes:
            self._routes.update({})

    def _local(self, ticket: int, offset: int, size: int) -> pa.RecordBatch:
        if ticket not in self._parsed:
            self._parsed[ticket] = pa.ipc.open_stream(
                pa.py_buffer(self._store[offset : offset + size])
            ).read_next_batch()
        return self._parsed[ticket]

    def _connect(self, access: Access) -> "Routes":
        if self._routes is None:
            from dataset_core.net.rpc import Credentials  # gRPC is slow to import, and a lone worker never needs it
            from dataset_core.transfer.routes import Routes

            self._routes = Routes(Credentials(access.token, access.tls), access.host, None, None)
        self._routes.update(self._peers)
        return self._routes

    def _fetch_remote(
        self,
        routes: "Routes",
        remote: Mapping[str, list[tuple[int, int]]],
        pieces: Sequence[Piece],
        found: list[Part | None],
        borrowed: contextlib.ExitStack,
    ) -> None:
        """All requests go out before any reply is read. What is not found stays None."""
        sent, now = [], time.monotonic()
        for worker, tickets in remote.items():
            if self._shunned_until.get(worker, 0) < now:
                wanted = [(ticket, pieces[number][1]) for number, ticket in tickets]
                with self._trying(worker, routes, list(remote)):
                    transport = routes.borrow(worker)
                    try:
                        transport.send(wanted)
                    except BaseException:
                        routes.give_back(worker, transport, healthy=False)
                        raise
                    sent.append((worker, transport, wanted))
        for worker, transport, wanted in sent:
            healthy = False
            with self._trying(worker, routes, []):
                for (number, _), batch in zip(remote[worker], transport.receive(wanted), strict=True):
                    found[number] = None if batch is None else Part.whole(batch)
                healthy = True
            borrowed.callback(routes.give_back, worker, transport, healthy=healthy)

    @contextlib.contextmanager
    def _trying(self, worker: str, routes: "Routes", others: list[str]) -> Iterator[None]:
        try:
            yield
        except (OSError, DataServiceError) as error:
            _log.info("Computing inputs that the worker at %s holds: %s", self._peers[worker].address, error)
            until = time.monotonic() + SHUN_SECONDS
            # Each try may take seconds, so it stops trying when a second has failed and none has ever answered.
            cut_off = self._shunned_until and not routes.in_use()
            self._shunned_until.update(dict.fromkeys([worker, *(others if cut_off else ())], until))
