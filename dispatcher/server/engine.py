"""The thread that runs the state machine: it applies events, schedules, commits, and only then sends.

Streams hand it their messages and never take its lock. It applies all that have arrived and schedules once,
so the busier it is, the less each message costs.
"""

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from dataset_core.errors import DataServiceError, UnavailableError
from dispatcher.server.journal import Journal
from dispatcher.state.machine import State

In = TypeVar("In")
Out = TypeVar("Out")

TICK_SECONDS = 0.05

_log = logging.getLogger("dataset_service.dispatcher")


@dataclass(eq=False)
class Stream(Generic[In, Out]):
    """One connection of a worker or client. Its functions are called under the engine's lock."""

    peer: str
    hear: Callable[[In], None]
    take: Callable[[], Out | None]
    is_member: Callable[[], bool]
    lose: Callable[[], None]
    mail: SimpleQueue[Out | None] = field(default_factory=SimpleQueue)  # None ends it


class Engine:
    """`on_tick` is called under `lock`, which guards the state and is notified after every change."""

    def __init__(self, state: State, journal: Journal | None, on_tick: Callable[[], None]) -> None:
        self._state, self._journal, self._on_tick = state, journal, on_tick
        self.lock = threading.Condition()
        self.halted = threading.Event()
        self.error: DataServiceError | None = None
        self._streams: dict[str, Stream[Any, Any]] = {}  # the one current stream of each peer
        self._inbox: SimpleQueue[tuple[Stream[Any, Any], Any] | None] = SimpleQueue()
        self._waiters: dict[threading.Event, Callable[[], object]] = {}

    def halt(self) -> None:
        """Freezes the state, so that the connections that now break are not taken for deaths."""
        with self.lock:
            self.halted.set()
            self._inbox.put(None)
            for stream in self._streams.values():
                stream.mail.put(None)
            for waiter in self._waiters:
                waiter.set()

    def check_running(self) -> None:
        if self.halted.is_set():
            raise UnavailableError("it is stopping")

    @contextlib.contextmanager
    def event(self) -> Iterator[State]:
        """For a call that needs its result. When it ends, what it changed is committed."""
        with self.lock:
            self.check_running()
            yield self._state
            self._settle()

    def wait(self, done: Callable[[], object], seconds: float | None) -> None:
        """The engine asks `done`, so that a pod's hosts can wait without being woken by every event."""
        waiter = threading.Event()
        with self.lock:
            self.check_running()
            if done():
                return
            self._waiters[waiter] = done
        waiter.wait(seconds)
        with self.lock:
            del self._waiters[waiter]
            self.check_running()

    def open(self, stream: Stream[Any, Any], join: Callable[[], None]) -> None:
        with self.event():
            join()
            if replaced := self._streams.get(stream.peer):
                replaced.mail.put(None)
            self._streams[stream.peer] = stream

    def post(self, stream: Stream[In, Any], message: In | None) -> None:
        """None says that the stream has ended."""
        self._inbox.put((stream, message))

    def run(self) -> None:
        """Returns when it has halted."""
        ticked = time.monotonic()
        try:
            while True:
                arrived = self._collect(ticked + TICK_SECONDS)
                began = time.monotonic()
                with self.event() as state:
                    for stream, message in arrived:
                        self._apply(stream, message)
                    if (passed := time.monotonic() - ticked) >= TICK_SECONDS:
                        ticked += passed
                        # Time that this process spent frozen does not count against its peers.
                        state.tick(state.now + min(passed, 10 * TICK_SECONDS))
                        self._on_tick()
                self._give_way(time.monotonic() - began)
        except Exception as error:
            if not self.halted.is_set():
                self._fail(f"the dispatcher has stopped on an error of its own: {error!r}")
                raise

    def _give_way(self, spent: float) -> None:
        """After a long round, waits while gRPC's threads are busy, for at most as long again.

        They need the GIL for each message. If another round followed the first to arrive, few would ever get through.
        """
        pause = min(spent / 10, TICK_SECONDS)
        for _ in range(10 if spent > TICK_SECONDS / 5 else 0):
            used = time.process_time()
            if self.halted.wait(pause) or time.process_time() - used < pause / 10:
                break

    def _collect(self, deadline: float) -> list[tuple[Stream[Any, Any], Any]]:
        try:
            first = self._inbox.get(timeout=max(0.0, deadline - time.monotonic()))
        except Empty:
            return []
        return list(filter(None, [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]))

    def _apply(self, stream: Stream[In, Any], message: In | None) -> None:
        if self._streams.get(stream.peer) is not stream:
            return
        if message is not None:
            try:
                return stream.hear(message)
            except Exception:
                _log.exception("Ending the stream of %s, whose message could not be applied", stream.peer)
        self._end(stream)
        stream.lose()

    def _end(self, stream: Stream[Any, Any]) -> None:
        del self._streams[stream.peer]
        stream.mail.put(None)

    def _settle(self) -> None:
        self._state.schedule()
        outbox = self._state.outbox
        try:
            if self._journal and outbox.records:
                self._journal.commit(outbox.records)
        except sqlite3.Error as error:
            self._fail(f"the dispatcher cannot write its state and has stopped: {error}")
            self.check_running()
        outbox.records.clear()
        for stream in filter(None, map(self._streams.get, outbox.due())):
            if not stream.is_member():
                self._end(stream)
            elif (message := stream.take()) is not None:
                stream.mail.put(message)
        for waiter, done in self._waiters.items():
            if done():
                waiter.set()
        self.lock.notify_all()

    def _fail(self, why: str) -> None:
        self.error = UnavailableError(why)
        _log.error("%s", why)
        self.halt()
