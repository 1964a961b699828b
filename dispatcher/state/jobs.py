"""A job, its clients and its iterations. Each mode is a choice of policy for the iteration's ledger."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from google.protobuf import json_format

from dataset_core.errors import ConflictError
from dataset_core.order.blocks import BlockId
from dataset_core.protos import service_pb2 as pb
from dispatcher.datasets import Registered
from dispatcher.identity import differences
from dispatcher.outbox import Outbox
from dispatcher.scheduling import placement
from dispatcher.scheduling.cluster import Cluster, Worker
from dispatcher.scheduling.ledger import Ledger, Policy, Reader
from dispatcher.state.leases import Book

#: A shared job remembers this many finished epochs, for consumers that come to them late.
REMEMBERED_ITERATIONS = 4096


@dataclass(eq=False)
class Iteration:
    name: str
    ledgers: dict[str, Ledger] = field(default_factory=dict)  # by zone
    books: dict[str, Book] = field(default_factory=dict)  # by trainer id
    seen: dict[bytes, tuple[int, int]] = field(default_factory=dict)
    seats: placement.Seats = field(default_factory=placement.Seats)  # parallel_epochs: one for each copy
    rounds: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class Reading:
    reader: Reader
    iteration: Iteration
    ledger: Ledger
    round_wanted: int | None = None
    stats: pb.ReaderStats = field(default_factory=pb.ReaderStats)


@dataclass(eq=False)
class Client:
    id: str
    job: "Job"
    zone: str
    absent_until: float | None = None
    readings: dict[int, Reading] = field(default_factory=dict)


class Job:
    def __init__(
        self,
        uid: str,
        name: str,
        dataset: Registered,
        settings: pb.JobSettings,
        cluster: Cluster,
        roster: placement.Seats,
        outbox: Outbox,
        backlog: dict[Ledger, None],
    ) -> None:
        self.uid, self.name, self.dataset, self.settings = uid, name, dataset, settings
        self._cluster, self._outbox, self._backlog = cluster, outbox, backlog
        self.share = 0  # of the executors, as its clients were last told
        self.clients: dict[str, Client] = {}
        self.iterations: dict[str, Iteration] = {}
        self.active: dict[Iteration, None] = {}  # those with ledgers
        self.totals = pb.JobStatus(uid=uid, name=name, settings=settings)
        self._static: Callable[[BlockId], Worker | None] | None = None
        if settings.processing_mode in placement.STATIC:
            self._static = placement.static_owner(settings.processing_mode, dataset.record.description.scans, roster)

    @property
    def leases(self) -> bool:
        """Whether the dispatcher alone knows who has had which rows. Other jobs recover from their clients."""
        return bool(self.name) and not self.settings.num_consumers

    def ledgers(self) -> Iterator[Ledger]:
        return (ledger for iteration in self.active for ledger in iteration.ledgers.values())

    def check_joiner(self, dataset: Registered, settings: pb.JobSettings) -> None:
        found = differences(self.dataset.record, dataset.record, batching=False)
        old, new = (
            json_format.MessageToDict(each, True, preserving_proto_field_name=True)
            for each in (self.settings, settings)
        )
        found += (f"{name} is {old[name]}, yours is {new[name]}" for name in old if old[name] != new[name])
        if found:
            raise ConflictError(
                f"cannot join the job {self.name!r}: its {'; its '.join(found)}. "
                "Use another job_name, or close its other clients first."
            )

    def demand(self, client: Client, demand: pb.Demand) -> Reading:
        reading = client.readings.get(demand.reader) or self._begin(client, demand)
        iteration = reading.iteration
        reading.stats = demand.stats
        reading.ledger.want(reading.reader, demand)
        for first, end in demand.rounds.items():
            if iteration.rounds.setdefault(first, end) != end:
                raise ConflictError("the dispatcher restarted while consumers disagreed on the number of workers")
        reading.round_wanted = demand.round_wanted if demand.HasField("round_wanted") else None
        self.answer_round(reading)
        if demand.HasField("lease"):
            book = iteration.books.setdefault(demand.lease.group, Book.opened_by(demand.lease))
            book.hear(f"{client.id}/{demand.reader}", demand.lease)
            if not demand.closed:
                self._answer_lease(book, f"{client.id}/{demand.reader}")
            self._store(iteration)
        return reading

    def end_reading(self, client: Client, number: int) -> None:
        if reading := client.readings.pop(number, None):
            reading.ledger.leave(reading.reader)
            self._hand_back(reading.iteration, f"{client.id}/{number}".__eq__)
            self._tidy(reading.iteration)

    def remove(self, client: Client) -> None:
        for number in list(client.readings):
            self.end_reading(client, number)
        del self.clients[client.id]
        # After a restart it may hold rows without having asked for anything since.
        for iteration in list(self.iterations.values()):
            self._hand_back(iteration, lambda member: member.startswith(f"{client.id}/"))

    def close(self) -> int:
        """Frees everything. Returns the number of rows that were handed back and never delivered."""
        for ledger in self.ledgers():
            ledger.close()
        for name in self.iterations if self.leases else ():
            self._outbox.records["iteration", f"{self.uid}/{name}"] = None
        return sum(book.undelivered for each in self.iterations.values() for book in each.books.values())

    def answer_waiting(self) -> None:
        """Answers the requests that waited for a worker to join or for an absent client."""
        for client in self.clients.values():
            for reading in client.readings.values():
                self.answer_round(reading)
        for iteration in list(self.active):
            for book in iteration.books.values():
                for name in [name for name, member in book.members.items() if member.answered < member.asked]:
                    self._answer_lease(book, name)
                    self._store(iteration)
            self._tidy(iteration)

    def answer_round(self, reading: Reading) -> None:
        iteration, first = reading.iteration, reading.round_wanted
        if self.settings.processing_mode != pb.OFF:
            return
        iteration.seats.seat(filter(reading.ledger.policy.eligible, self._cluster.workers.values()))
        if first is None or not (iteration.seats.taken or iteration.rounds):
            return
        iteration.rounds.setdefault(first, max(first, len(iteration.seats.taken)))
        self._store(iteration)
        reading.round_wanted = None
        update = self._outbox.to_client(reading.reader.client).readers[reading.reader.number]
        update.rounds[first] = iteration.rounds[first]

    def restore_iteration(self, name: str, record: bytes) -> None:
        fields = json.loads(record)
        books = {group: Book.from_dict(book) for group, book in fields["books"].items()}
        self.iterations[name] = Iteration(name, books=books, rounds=dict(fields["rounds"]))

    def _store(self, iteration: Iteration) -> None:
        if self.leases:
            record = json.dumps({"books": iteration.books, "rounds": list(iteration.rounds.items())}, default=vars)
            self._outbox.records["iteration", f"{self.uid}/{iteration.name}"] = record.encode()

    def _answer_lease(self, book: Book, member: str) -> None:
        # Rows that an absent client holds may yet come back, so nobody is told that all is done.
        holders = (self.clients.get(name.partition("/")[0]) for name, held in book.members.items() if held.spans)
        lease = book.answer(member, may_end=all(not each or each.absent_until is None for each in holders))
        client, _, number = member.partition("/")
        if lease and lease.serial:
            self._outbox.to_client(client).readers[int(number)].lease.CopyFrom(lease)

    def _hand_back(self, iteration: Iteration, is_leaving: Callable[[str], bool]) -> None:
        for book in iteration.books.values():
            for member in list(filter(is_leaving, book.members)):
                book.leave(member)
                self._store(iteration)

    def _begin(self, client: Client, demand: pb.Demand) -> Reading:
        cuts = list(demand.cuts)
        name = ":".join([str(demand.epoch), *(cut.SerializeToString().hex() for cut in cuts)])
        name += "" if self.name else f":{demand.reader}"
        iteration = self.iterations.setdefault(name, Iteration(name))
        self.active[iteration] = None
        if client.zone not in iteration.ledgers:
            policy = self._policy(iteration, client.zone)
            iteration.ledgers[client.zone] = Ledger(
                self.dataset, cuts, policy, iteration.seen, self.totals, self._outbox, self._backlog
            )
        ledger = iteration.ledgers[client.zone]
        reading = client.readings[demand.reader] = Reading(ledger.join(client.id, demand.reader), iteration, ledger)
        return reading

    def _policy(self, iteration: Iteration, zone: str) -> Policy:
        settings = self.settings
        # An endless stream never reaches a second round of copies, so workers that join help with the first.
        own_copies = settings.processing_mode == pb.OFF and not settings.endless

        def keep(releases: int) -> bool:
            others = releases < max(len(self.clients), settings.num_consumers)
            return settings.cross_trainer_cache or (bool(self.name) and others)

        owner = self._static or (lambda block: iteration.seats[block.copy] if own_copies else None)
        return Policy(placement.eligibility(settings, zone), owner, keep, strict=bool(self.name))

    def _tidy(self, iteration: Iteration) -> None:
        if any(ledger.readers or ledger.entries for ledger in iteration.ledgers.values()):
            return
        self.active.pop(iteration, None)
        iteration.ledgers.clear()
        idle = [each for each in self.iterations.values() if each not in self.active]
        for old in idle[: -REMEMBERED_ITERATIONS if self.name else None]:
            del self.iterations[old.name]
            if self.leases:
                self._outbox.records["iteration", f"{self.uid}/{old.name}"] = None
        for old in idle[:-2]:
            old.seen.clear()
