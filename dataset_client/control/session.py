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
from dataset_client.control.reader import Reader, workers_after
from dataset_client.control.reading import Reading
from dataset_core.errors import DataServiceError, NotFoundError, UnavailableError
from dataset_core.net import rpc
from dataset_core.net.addresses import member_name
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import BRIEF_SECONDS, Wait

REPORT_SECONDS = 1.0  # a quiet reader repeats its demand this often, for the figures that ride on it
PROMPT_SECONDS = 5.0  # between two epochs of a trainer that goes straight on


class Session:
    """`lock` guards the session and its readers. `on_workers` hears of each new list of workers."""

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
        self.outline = ""  # the job's
        self.shards: tuple[bool, ...] = ()
        self.outage: str | None = connection.peer  # why there is no stream now
        self._error: DataServiceError | None = None
        self._numbers = itertools.count(1)
        self._readers: dict[int, Reader] = {}
        self._dirty: dict[Reader, None] = {}
        self._due = math.inf  # when those must be sent
        self._closed_lately: deque[Reader] = deque(maxlen=16)  # until the dispatcher confirms it
        self._early: Reader | None = None  # the next epoch's, before the trainer asks for it
        self._expected_until = -math.inf  # when the next epoch is no longer prompt
        self._stream = 0
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="dataset-service-session", daemon=True)
        self._thread.start()

    @property
    def job_uid(self) -> str:
        return self._opening.job_uid

    def member(self, reader: Reader) -> str:
        """Its name in a shared job."""
        return member_name(self._opening.client, reader.number)

    def await_state(self, ready: Callable[[], object], wait: Wait, cause: Callable[[], str]) -> None:
        with self.lock:
            while not self._heard.wait_for(lambda: self._error or ready(), min(1, wait.remaining)):
                wait.check(cause())
            if self._error:
                raise self._error

    def follow(self, reading: Reading) -> Reader:
        with self.lock:
            if self._early and self._early.reading == reading:
                reader, self._early = self._early, None
            else:
                self._drop_early()
                reader = self._new_reader(reading)
            reader.early, reader.prompt = False, time.monotonic() < self._expected_until
            self._expected_until = -math.inf
            if reader.told_all:
                self.nearly_done(reader)
            self.changed(reader)
            return reader

    def nearly_done(self, reader: Reader) -> None:
        """If this epoch followed the last one promptly, the workers start on the next one's first window."""
        if reader.early:
            return
        self._expected_until = math.inf
        if reader.prompt and not self._early and (reading := reader.reading.successor()):
            self._early = self._new_reader(reading)
            self._early.early = True
            self.changed(self._early)

    def unfollow(self, reader: Reader) -> None:
        """Cancels its work. In a shared job, returns once the others can have its undelivered rows."""
        with self.lock:
            reader.closed = True
            if reader.told_all:
                self._expected_until = time.monotonic() + PROMPT_SECONDS
            self._closed_lately.append(reader)
            self.changed(reader)
            self._heard.notify_all()
            if reader.lease and not self._closing:
                self._heard.wait_for(lambda: reader.close_confirmed or self._error, BRIEF_SECONDS)
            del self._readers[reader.number]

    def changed(self, reader: Reader, *, urgent: bool = True) -> None:
        """Each message costs the dispatcher a round, so one that can wait takes the next few with it."""
        self._dirty[reader] = None
        if (due := time.monotonic() + (0 if urgent else reader.linger)) < self._due:
            self._due = due
            self._to_send.notify_all()

    def wait(self, reader: Reader, ready: Callable[[], object]) -> None:
        def over() -> object:
            return self._error or reader.error or reader.closed or ready()

        self._heard.wait_for(over)
        if reader.closed or not ready():
            raise self._error or reader.error or DataServiceError("the iterator was closed")

    def close(self) -> None:
        with self.lock:
            self._closing = True
            self._error = self._error or DataServiceError("the dataset was closed")
            self._to_send.notify_all()
            self._heard.notify_all()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(0 if self.outage else BRIEF_SECONDS)
            self._connection.close()
            self._thread.join(BRIEF_SECONDS)

    def _new_reader(self, reading: Reading) -> Reader:
        reader = Reader(next(self._numbers), reading, self)
        self._readers[reader.number] = reader
        return reader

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
                regular = min(reported + REPORT_SECONDS, refreshed + (period or math.inf))
                while not self._closing and stream == self._stream:
                    if (left := min(regular, self._due) - time.monotonic()) <= 0:
                        break
                    self._to_send.wait(left)
                if time.monotonic() > self._expected_until:
                    self._drop_early()
                readers = {each: None for each in self._readers.values() if not each.closed}
                if time.monotonic() >= reported + REPORT_SECONDS or self._dirty.keys() >= readers.keys():
                    reported = time.monotonic()
                    self._dirty.update(readers)
                if stream != self._stream:
                    return
                refresh = period is not None and time.monotonic() >= refreshed + period
                refreshed, bye = time.monotonic() if refresh else refreshed, self._closing
                dirty, self._dirty, self._due = self._dirty, {}, math.inf
                message = pb.ClientMessage(demands=[each.demand() for each in dirty], refresh=refresh, bye=bye)
            if dirty or refresh or bye:
                yield message

    def _run(self) -> None:
        pause = 0.02
        while not self._closing and not self._error:
            try:
                self._converse()
            except UnavailableError as error:
                pause = min(2 * pause, 0.25) if self.outage else 0.02
                self.outage = str(error)
            except NotFoundError:
                self._register_again()
            except BaseException as error:  # a finalizer or a log handler may raise anything on this thread
                self._fail(error)
                return
            finally:
                with self.lock:
                    self._stream += 1
                    self._to_send.notify_all()
            with self.lock:
                self._to_send.wait_for(lambda: self._closing, pause)

    def _fail(self, error: BaseException) -> None:
        if not isinstance(error, DataServiceError):
            cause, error = error, DataServiceError(f"the connection to {self._connection.peer} failed: {error!r}")
            error.__cause__ = cause
        with self.lock:
            self._error = self._error or error
            self._heard.notify_all()

    def _watched(self, messages: Iterator[pb.ClientMessage]) -> Iterator[pb.ClientMessage]:
        """gRPC would only log an error here, and the stream would be opened again for ever."""
        try:
            yield from messages
        except GeneratorExit:
            raise
        except BaseException as error:
            self._fail(error)

    def _converse(self) -> None:
        connection = self._connection
        with self.lock:
            for reader in [*self._closed_lately, *self._readers.values()]:
                reader.start_over()
            self._heard.notify_all()
        outgoing = self._watched(self._outgoing(self._stream))
        try:
            for update in connection.stub.Read(outgoing, metadata=connection.credentials.metadata):
                self._hear(update)
        except grpc.RpcError as error:
            raise rpc.translate(error, connection.peer) from None
        except ValueError:
            if not self._closing:  # or the channel was closed before the call began
                raise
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
            self.outline, self.shards = update.outline or self.outline, tuple(update.shards) or self.shards
            if update.HasField("workers"):
                workers = workers_after(self.workers, update.workers)
                if workers != self.workers:
                    self.workers = workers
                    self._on_workers(workers)
            self.outage = None
            for number, told in update.readers.items():
                if number in self._readers:
                    self._readers[number].hear(told)
            if confirmed := {number for number, told in update.readers.items() if told.closed}:
                pending = (reader for reader in self._closed_lately if reader.number not in confirmed)
                self._closed_lately = deque(pending, self._closed_lately.maxlen)
            self._heard.notify_all()
