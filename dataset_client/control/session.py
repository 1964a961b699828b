"""A dataset's membership of its job: one stream to the dispatcher, opened again whenever it breaks."""

import contextlib
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping

import grpc

from dataset_client.control.connection import Connection
from dataset_client.control.follower import Follower, workers_after
from dataset_client.control.reading import Reading
from dataset_core.errors import DataServiceError, NotFoundError, UnavailableError
from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import Wait

PATIENCE_SECONDS = 0.02  # before the dispatcher is told that a wanted block holds a reader up
PATIENCE_PER_WORKER = 0.001  # as reports and news take longer in a large cluster
MOST_PATIENCE_SECONDS = 0.5
GOODBYE_SECONDS = 2.0
REPORT_SECONDS = 1.0  # a quiet reader repeats its demand this often, for the figures that ride on it
PROMPT_SECONDS = 5.0  # between two epochs of a trainer that goes straight on


class Session:
    """`lock` guards the session and its followers. `on_workers` hears of each new list of workers."""

    def __init__(
        self,
        connection: Connection,
        dataset: pb.Dataset,
        opening: pb.Open,
        refresh_seconds: float | None,
        on_workers: Callable[[Mapping[str, pb.WorkerInfo]], None],
    ) -> None:
        self._connection, self._dataset, self._opening = connection, dataset, opening
        self._refresh_seconds, self._on_workers = refresh_seconds, on_workers
        self.lock = threading.RLock()
        self._heard, self._to_send = threading.Condition(self.lock), threading.Condition(self.lock)
        self.workers: Mapping[str, pb.WorkerInfo] = {}
        self.share = 0
        self.outage: str | None = connection.peer  # why there is no stream now
        self._error: DataServiceError | None = None
        self._numbers = itertools.count(1)
        self._followers: dict[int, Follower] = {}
        self._dirty: dict[Follower, None] = {}
        self._closed_lately: deque[Follower] = deque(maxlen=16)  # until the dispatcher confirms it
        self._early: Follower | None = None  # the next epoch's, before the trainer asks for it
        self._expected_until = -math.inf  # when the next epoch is no longer prompt
        self._stream = 0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="dataset-service-session", daemon=True)
        self._thread.start()

    @property
    def job_uid(self) -> str:
        return self._opening.job_uid

    def await_state(self, ready: Callable[[], object], wait: Wait, cause: Callable[[], str]) -> None:
        with self.lock:
            while not self._heard.wait_for(lambda: self._error or ready(), min(1, wait.remaining)):
                wait.check(cause())
            if self._error:
                raise self._error

    def follow(self, reading: Reading) -> Follower:
        with self.lock:
            if self._early and self._early.reading == reading:
                follower, self._early = self._early, None
                self.changed(follower)
            else:
                self._drop_early()
                follower = self._new_follower(reading)
            follower.early, follower.prompt = False, time.monotonic() < self._expected_until
            self._expected_until = -math.inf
            return follower

    def nearly_done(self, follower: Follower) -> None:
        """If this epoch followed the last one promptly, the workers start on the next one's first window."""
        self._expected_until = math.inf
        if follower.prompt and not self._early and (reading := follower.reading.successor()):
            self._early = self._new_follower(reading)
            self._early.early = True
            self.changed(self._early)

    def unfollow(self, follower: Follower) -> None:
        """Cancels its work. In a shared job, returns once the others can have its undelivered rows."""
        with self.lock:
            follower.closed = True
            if follower.in_last_window:
                self._expected_until = time.monotonic() + PROMPT_SECONDS
            self._closed_lately.append(follower)
            self.changed(follower)
            self._heard.notify_all()
            if follower.leases and not self._closing:
                self._heard.wait_for(lambda: follower.close_confirmed or self._error, GOODBYE_SECONDS)
            del self._followers[follower.number]

    def changed(self, follower: Follower) -> None:
        self._dirty[follower] = None
        self._to_send.notify_all()

    def wait(self, follower: Follower, ready: Callable[[], object]) -> None:
        def over() -> object:
            return self._error or follower.error or follower.closed or ready()

        patience = min(max(PATIENCE_SECONDS, PATIENCE_PER_WORKER * len(self.workers)), MOST_PATIENCE_SECONDS)
        if not self._heard.wait_for(over, patience):
            self.changed(follower)
            self._heard.wait_for(over)
        if not ready():
            raise self._error or follower.error or DataServiceError("the iterator was closed")

    def close(self) -> None:
        with self.lock:
            self._closing = True
            self._error = self._error or DataServiceError("the dataset was closed")
            self._to_send.notify_all()
            self._heard.notify_all()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(0 if self.outage else GOODBYE_SECONDS)
            self._connection.close()
            self._thread.join(GOODBYE_SECONDS)

    def _new_follower(self, reading: Reading) -> Follower:
        follower = Follower(next(self._numbers), reading, self)
        self._followers[follower.number] = follower
        return follower

    def _drop_early(self) -> None:
        early, self._early = self._early, None
        if early:
            self.unfollow(early)

    def _outgoing(self, stream: int) -> Iterator[pb.ClientMessage]:
        yield pb.ClientMessage(open=self._opening)
        period, refreshed, bye = self._refresh_seconds, time.monotonic(), False
        reported = refreshed
        while not bye:
            with self.lock:
                left = min(reported + REPORT_SECONDS, refreshed + (period or math.inf)) - time.monotonic()
                self._to_send.wait_for(lambda: self._dirty or self._closing or stream != self._stream, left)
                if time.monotonic() > self._expected_until:
                    self._drop_early()
                readers = {each: None for each in self._followers.values() if not each.closed}
                if time.monotonic() >= reported + REPORT_SECONDS or self._dirty.keys() >= readers.keys():
                    reported = time.monotonic()
                    self._dirty.update(readers)
                if stream != self._stream:
                    return
                refresh = period is not None and time.monotonic() >= refreshed + period
                refreshed, bye = time.monotonic() if refresh else refreshed, self._closing
                dirty, self._dirty = self._dirty, {}
                message = pb.ClientMessage(demands=[each.demand() for each in dirty], refresh=refresh, bye=bye)
            if dirty or refresh or bye:
                yield message

    def _run(self) -> None:
        pause = 0.02
        while not self._closing:
            try:
                self._converse()
            except UnavailableError as error:
                pause = min(2 * pause, 0.25) if self.outage else 0.02
                self.outage = str(error)
            except NotFoundError:
                self._register_again()
            except DataServiceError as error:
                with self.lock:
                    self._error = self._error or error
                    self._heard.notify_all()
                return
            finally:
                with self.lock:
                    self._stream += 1
                    self._to_send.notify_all()
            with self.lock:
                self._to_send.wait_for(lambda: self._closing, pause)

    def _converse(self) -> None:
        connection = self._connection
        with self.lock:
            for follower in [*self._closed_lately, *self._followers.values()]:
                follower.start_over()
                self._dirty[follower] = None
        try:
            for update in connection.stub.Read(self._outgoing(self._stream), metadata=connection.credentials.metadata):
                self._hear(update)
        except grpc.RpcError as error:
            raise rpc.translate(error, connection.peer) from None
        except ValueError:  # the channel was closed before the call began
            pass
        raise UnavailableError(f"{connection.peer} (it ended the stream)")

    def _register_again(self) -> None:
        """The dispatcher has forgotten the dataset. With its description it is the very same one."""
        self._dataset.id = ""
        metadata = self._connection.credentials.metadata
        with contextlib.suppress(grpc.RpcError, ValueError):  # the next attempt to open meets that too
            self._connection.stub.RegisterDataset(self._dataset, metadata=metadata)

    def _hear(self, update: pb.ClientUpdate) -> None:
        with self.lock:
            self._opening.job_uid = update.job_uid or self._opening.job_uid
            self.share = update.share if update.HasField("share") else self.share
            if update.HasField("workers"):
                workers = workers_after(self.workers, update.workers)
                if workers != self.workers:
                    self.workers = workers
                    self._on_workers(workers)
                    for follower in self._followers.values():
                        self.changed(follower)
            self.outage = None
            for number, news in update.readers.items():
                if number in self._followers:
                    self._followers[number].hear(news)
            if confirmed := {number for number, news in update.readers.items() if news.closed}:
                pending = (follower for follower in self._closed_lately if follower.number not in confirmed)
                self._closed_lately = deque(pending, self._closed_lately.maxlen)
            self._heard.notify_all()
