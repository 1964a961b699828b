"""One epoch's reader as the dispatcher sees it: where it is, and what it has been told.

It decides and never does I/O. Its owner serialises all calls, and lets others in only during `Link.wait`.
"""

import functools
import json
from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from dataset_client.control.reading import Reading
from dataset_core.errors import DataServiceError, from_failure
from dataset_core.order import positions
from dataset_core.order.blocks import Known, State
from dataset_core.protos import service_pb2 as pb


class Link(Protocol):
    workers: Mapping[str, pb.WorkerInfo]

    def changed(self, reader: "Reader", *, urgent: bool = True) -> None:
        """Has `reader.demand()` sent to the dispatcher: at once if `urgent`, and else soon."""

    def wait(self, reader: "Reader", ready: Callable[[], object]) -> None:
        """Returns when `ready()`."""

    def nearly_done(self, reader: "Reader") -> None:
        """All its blocks are computed."""


def workers_after(known: Mapping[str, pb.WorkerInfo], change: pb.WorkerList) -> dict[str, pb.WorkerInfo]:
    workers = {**({} if change.whole else known), **{worker.id: worker for worker in change.workers}}
    for worker in change.left:
        workers.pop(worker, None)
    return workers


@dataclass(eq=False)
class Chunk:
    """The batches that are fetched at once. With no steps, it is the end or a failure."""

    told: pb.Delivery
    reading: Reading
    fetched: bool = False
    void: bool = False  # the reader went back before it, and will be told of these rows again

    def __post_init__(self) -> None:
        self.steps = self.told.steps

    @functools.cached_property
    def _known(self) -> Known:
        return Known.from_wire(self.told.blocks, self.told.rounds)

    def state_after(self, steps: int) -> State:
        """The position once this many of its batches are delivered. It is worked out from counts alone."""
        told, stream = self.told, self.reading.stream
        row = min(told.row + steps * self.reading.step, told.stop) if self.steps else told.anchor.row
        cursor = stream.state_after(
            self.reading.epoch, json.loads(told.anchor.cursor), row - told.anchor.row, self._known
        )
        return positions.position(stream, self.reading.epoch, row, cursor, self._known)


class Reader:
    def __init__(self, number: int, reading: Reading, link: Link) -> None:
        self.number, self.reading, self._link = number, reading, link
        self.stats: Callable[[], pb.ReaderStats] = pb.ReaderStats  # its owner, which has a clock, sets it
        self.place: Callable[[], tuple[Chunk | None, int]] = lambda: (None, 0)  # and this: the batches delivered
        self.lease = reading.first_lease()
        self.contiguous = True  # whether it has had every row so far
        self.computed = 0  # grows as the workers make progress
        self.linger = 0.0  # how long a demand that is not urgent may wait
        self.error: DataServiceError | None = None
        self.closed = self.close_confirmed = self.told_all = False
        self.early = self.prompt = False  # whether its epoch is yet to start; whether that came straight after another
        self._told: deque[Chunk] = deque()
        self._taken: deque[Chunk] = deque()  # from the first that is not fetched
        self._last: Chunk | None = None  # the last with steps, of those that are fetched with all before them
        self._serial, self._row = int(self.lease is not None), reading.first_row
        self._open_lease, self._lease_steps = self._serial, 0
        self._finished: Chunk | None = None  # the last that the trainer has had all of
        self._recall = 0
        self._run_dry = False  # whether its trainer has had all that it was leased
        self._turn, self._new_turn = 0, True
        self._rounds: dict[int, int] = {}
        self._chunks = self._unreported = 0
        self._misses: Counter[str] = Counter()
        self._shunned_until: dict[str, int] = {}  # by worker, counted in chunks

    # ---- With the dispatcher

    def demand(self) -> pb.Demand:
        self._note_delivered()
        self._unreported = 0
        demand = pb.Demand(
            reader=self.number,
            epoch=self.reading.epoch,
            turn=self._turn,
            serial=self._serial,
            row=self._row,
            unreachable=[worker for worker, until in self._shunned_until.items() if until > self._chunks],
            closed=self.closed,
            lease=self.lease,
            stats=self.stats(),
            trainer_waits=self._finished is self._last,
        )
        if self._new_turn:
            state = self._last.state_after(self._last.steps) if self._last and not self.lease else self.reading.start
            demand.start.CopyFrom(self.reading.message(state, self._rounds))
        self._new_turn = False
        return demand

    def start_over(self) -> None:
        """Goes back to the first row that it has not fetched. That is all there is to recovering from anything."""
        for chunk in self._taken:
            chunk.void = True
        self._told.clear()
        self._taken.clear()
        self._turn, self._new_turn, self._open_lease = self._turn + 1, True, self._serial
        self._link.changed(self)

    def hear(self, update: pb.ReaderUpdate) -> None:
        self.computed += update.progress + len(update.deliveries)
        self.linger = update.linger_seconds if update.deliveries else self.linger
        for told in update.deliveries:
            if told.turn == self._turn:
                self._told.append(Chunk(told, self.reading))
                self._rounds.update(told.rounds)
                if told.ends_stream and not self.told_all:
                    self.told_all = True
                    self._link.nearly_done(self)
        if update.HasField("failure"):
            self.error = from_failure(update.failure)
        self.close_confirmed |= update.closed
        self._recall = max(self._recall, update.recall)

    # ---- With the fetchers

    def next_chunk(self) -> Chunk:
        while True:
            self._link.wait(self, self._has_chunk)
            chunk = self._told.popleft()
            self._taken.append(chunk)
            told = chunk.told
            if self.lease and (told.ends_lease or told.ends_stream):
                self._open_lease = told.serial + 1
            if chunk.steps or not told.ends_lease or told.HasField("failure") or told.stop > told.row:
                return chunk
            self.fetched(chunk)

    def fetched(self, chunk: Chunk) -> None:
        chunk.fetched, self._chunks = True, self._chunks + 1
        while self._taken and self._taken[0].fetched and not self._taken[0].told.HasField("failure"):
            told = (chunk := self._taken.popleft()).told
            if chunk.steps:
                self.contiguous &= told.row == (self._last.told.stop if self._last else self.reading.first_row)
                self._last, self._row = chunk, told.stop
            if self.lease and (told.ends_lease or told.ends_stream):
                self._serial, self._row = told.serial + 1, 0
            self._unreported += 1
            self._link.changed(self, urgent=self._unreported > len(self._told))

    def lost(self, chunk: Chunk) -> None:
        if not chunk.void:
            self.start_over()

    def _note_delivered(self) -> None:
        """Under a lease, what a consumer has not said this of goes to the others when it leaves."""
        chunk, steps = self.place()
        if self.lease and chunk and chunk.told.serial >= self.lease.done_serial:
            self.lease.done_serial, self.lease.done_row = chunk.told.serial, chunk.told.row + steps * self.reading.step

    def finished_with(self, chunk: Chunk | None) -> None:
        """The dispatcher needs to hear of it under a lease, and at the end of a round of parallel_epochs."""
        self._finished = chunk
        if self.lease or (self.reading.stream.copies and chunk is self._last):
            self._link.changed(self)

    def is_end(self, chunk: Chunk) -> bool:
        """Whether the epoch is over for a trainer that has come to this chunk, which has no steps.

        That nothing was left to read ahead is not enough. It asks again, now for what slower consumers still hold.
        """
        if not (self.lease and chunk.told.ends_stream):
            return chunk.told.ends_stream
        self._run_dry = not (self.lease.waiting_step and chunk.told.serial == self.lease.serial)
        return not self._run_dry

    @property
    def recalled(self) -> bool:
        """Whether another consumer wants rows that it may hold."""
        return self.lease is not None and self._recall >= max(self.lease.released + 1, self.lease.done_serial)

    def release(self) -> None:
        """Gives back all that it has not delivered. Those chunks must never reach the trainer."""
        assert self.lease is not None
        self._note_delivered()
        self.lease.released, self.contiguous = self.lease.serial, False
        self._serial, self._row = self.lease.serial + 1, 0
        self.start_over()
        self._has_chunk()  # a thread that waits for one of them needs another answer

    def is_void(self, chunk: Chunk) -> bool:
        return chunk.void or (self.lease is not None and chunk.told.serial <= self.lease.released)

    def cannot_reach(self, worker: str) -> None:
        """Asks for other workers, for longer each time that this one fails."""
        if self._shunned_until.get(worker, 0) <= self._chunks:
            self._misses[worker] += 1
        others = [each for each in self._shunned_until if each in self._link.workers and each != worker]
        if len(others) + 1 >= len(self._link.workers):
            del others[:1]  # none would be left, so the one that failed longest ago gets another chance
        self._shunned_until = {each: self._shunned_until[each] for each in others}
        self._shunned_until[worker] = self._chunks + 64 * 8 ** self._misses[worker]
        self._link.changed(self)

    def _has_chunk(self) -> bool:
        """If not, and its leases are used up, it asks for another."""
        if not self._told and self.lease and self._open_lease > self.lease.serial:
            self._lease_steps = min(max(1, 2 * self._lease_steps), self.reading.most_lease_steps)
            self.lease.serial, self.lease.rows = self.lease.serial + 1, self._lease_steps * self.reading.step
            self.lease.waiting_step = self.reading.step * self._run_dry
            if self._run_dry:
                self.lease.done_serial, self.lease.done_row, self._run_dry = self.lease.serial, 0, False
            self._link.changed(self)
        return bool(self._told)
