"""Finding out quickly whether this host can reach any worker at all. Nothing is sent: a connection is only opened."""

import contextlib
import errno
import random
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Sequence

from dataset_core.net import addresses
from dataset_core.protos import service_pb2 as pb
from dataset_core.transfer.frames import SILENCE_SECONDS

FIRST_SECONDS = 0.1  # for the wanted worker alone
PATIENCE_SECONDS = 1.2  # outlasts the loss of a first packet
MOST_WORKERS = 64  # in one survey


class _Survey:
    """Connections under way."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._sockets = contextlib.ExitStack()

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    def add(self, places: Iterable[str]) -> None:
        for place in places:
            with contextlib.suppress(OSError):
                for family, kind, _, _, peer in socket.getaddrinfo(*addresses.split(place), type=socket.SOCK_STREAM):
                    probe = self._sockets.enter_context(socket.socket(family, kind))
                    probe.setblocking(False)
                    if probe.connect_ex(peer) in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
                        self._selector.register(probe, selectors.EVENT_WRITE, probe)

    def any_answers(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._selector.get_map() and (events := self._selector.select(deadline - time.monotonic())):
            for key, _ in events:
                if not key.data.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    return True
                self._selector.unregister(key.fileobj)
        return False

    def close(self) -> None:
        self._selector.close()
        self._sockets.close()


class Reach:
    """Only the first answer takes time. While the host is cut off, later surveys run beside the fetches."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._survey: _Survey | None = None  # kept while nothing answers it
        self._surveyed: set[str] = set()

    def cut_off(self, wanted: pb.WorkerInfo, workers: Sequence[pb.WorkerInfo]) -> bool:
        with self._lock:
            if self._survey is None:
                survey = self._survey = _Survey()
                survey.add([wanted.tcp_address or wanted.address])
                answered = survey.any_answers(FIRST_SECONDS) or self._ask(survey, workers, PATIENCE_SECONDS)
            elif self._survey.any_answers(0):
                answered = True
            elif (joined := {w.id for w in workers} - self._surveyed) or self._survey.age > SILENCE_SECONDS:
                self._survey.close()
                self._survey = _Survey()
                answered = self._ask(self._survey, workers, FIRST_SECONDS if joined else 0)
            else:
                answered = False
            if answered:
                self.close()
            return not answered

    def close(self) -> None:
        with self._lock:
            if self._survey:
                self._survey.close()
            self._survey = None

    def _ask(self, survey: _Survey, workers: Sequence[pb.WorkerInfo], seconds: float) -> bool:
        self._surveyed = {worker.id for worker in workers}
        some = random.Random().sample(workers, min(len(workers), MOST_WORKERS))  # not the trainer's generator
        survey.add(worker.tcp_address for worker in some if worker.tcp_address)
        survey.add(worker.address for worker in some if worker.grpc)
        return survey.any_answers(seconds)
