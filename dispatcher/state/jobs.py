"""A job, its clients and its iterations. Each mode is a choice of policy for the iteration's ledger."""

import functools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from google.protobuf import json_format

from dataset_core.errors import ConflictError
from dataset_core.net.addresses import member_name
from dataset_core.order.cutting import Cost
from dataset_core.order.outline import Outline, Share
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive
from dispatcher.datasets import Registered
from dispatcher.identity import differences
from dispatcher.outbox import Outbox
from dispatcher.scheduling import placement
from dispatcher.scheduling.cache import Cache
from dispatcher.scheduling.cluster import Cluster, Worker
from dispatcher.scheduling.ledger import Entry, Ledger, Policy
from dispatcher.scheduling.readers import REMEMBERED, Reader, Readers, Stretch
from dispatcher.state.leases import Book


@dataclass(eq=False)
class Iteration:
    name: str
    zones: dict[str, Readers] = field(default_factory=dict)
    books: dict[str, Book] = field(default_factory=dict)  # by trainer id
    seats: placement.Seats = field(default_factory=placement.Seats)  # parallel_epochs: one for each copy
    rounds: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class Place:
    """Where one iterator of a client is in its job."""

    reader: Reader
    iteration: Iteration
    zone: Readers
    book: Book | None
    computed: int = 0  # blocks, when it was last told of progress
    stats: pb.ReaderStats = field(default_factory=pb.ReaderStats)


@dataclass(eq=False)
class Client:
    id: str
    job: "Job"
    zone: str
    absent_until: float | None = None
    readings: dict[int, Place] = field(default_factory=dict)

    def member(self, reader: int) -> str:
        return member_name(self.id, reader)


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
        self.tenant = dataset.tenant_for_job()
        self._cluster, self._outbox, self._backlog = cluster, outbox, backlog
        self.executors = 0  # its share, for looking ahead
        self._costs: dict[int, list[Cost]] = {}  # by outline; they outlast an epoch
        self._caches: dict[tuple[str, str], Cache] = {}  # by outline and zone
        self.clients: dict[str, Client] = {}
        self.iterations: dict[str, Iteration] = {}
        self.active: dict[Iteration, None] = {}  # those with ledgers
        self.totals = pb.JobStatus(uid=uid, name=name, settings=settings)
        self._static: Callable[[Entry], Worker | None] | None = None
        if settings.processing_mode in placement.STATIC:
            self._static = placement.static_owner(settings.processing_mode, dataset.record.description.scans, roster)

    @property
    def leases(self) -> bool:
        """Whether the dispatcher alone knows who has had which rows. Other jobs recover from their clients."""
        return bool(self.name) and not self.settings.num_consumers

    def ledgers(self) -> Iterator[Ledger]:
        return (zone.ledger for iteration in self.active for zone in iteration.zones.values())

    def check_joiner(self, dataset: Registered, settings: pb.JobSettings) -> None:
        found = differences(
            self.dataset.record, dataset.record, batching=Outline.from_json(dataset.record.outline).root.wrapped
        )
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

    def demand(self, client: Client, demand: pb.Demand) -> Place:
        place = client.readings.get(demand.reader) or self._begin(client, demand)
        place.stats, place.zone.ledger.changed = demand.stats, True
        place.reader.hear(demand)
        for first, end in demand.start.rounds.items():
            if place.iteration.rounds.setdefault(first, end) != end:
                raise ConflictError("the dispatcher restarted while consumers disagreed on the number of workers")
        if place.book:
            before = _progress(place.book, member := client.member(demand.reader))
            place.book.hear(member, demand.lease)
            if not demand.closed:
                self._answer_lease(place.book, member)
            if before != _progress(place.book, member):
                self._store(place.iteration)
                if place.book.end is not None:  # others may wait to hear of this one's rows
                    self._answer_members(place.iteration, place.book)
        return place

    def hear_receipt(self, client: Client, receipt: pb.Receipt) -> None:
        for number, place in client.readings.items():
            if place.book and client.member(number) == receipt.member and receipt.member in place.book.members:
                place.book.members[receipt.member].delivered(receipt.done_serial, receipt.done_row)
                self._store(place.iteration)

    def plan(self, room: float) -> None:
        """Brings every ledger that has changed up to date with its readers."""
        for iteration in list(self.active):
            for zone in iteration.zones.values():
                # What is left after these waits for the next call, so that no job can keep the others from their turns.
                for _ in range(8):
                    if not zone.ledger.changed:
                        break
                    breadth = max(1, self.executors) * zone.ledger.timing.ahead
                    zone.plan(breadth, room)
            self._tidy(iteration)

    def tell_of_progress(self) -> None:
        """A reader's deadline starts again whenever a block is computed for it."""
        for client in self.clients.values():
            for number, place in client.readings.items():
                if place.computed != place.zone.ledger.computed and not place.reader.unfetched:
                    self._outbox.to_client(client.id).readers[number].progress = True
                place.computed = place.zone.ledger.computed

    def end_reading(self, client: Client, number: int) -> None:
        if place := client.readings.pop(number, None):
            place.zone.leave(place.reader)
            self._hand_back(place.iteration, client.member(number).__eq__)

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
        for cache in self._caches.values():
            cache.close()
        for name in self.iterations if self.leases else ():
            self._outbox.records["iteration", f"{self.uid}/{name}"] = None
        return sum(book.undelivered for each in self.iterations.values() for book in each.books.values())

    def answer_waiting(self) -> None:
        """Answers the requests that waited for a worker to join or for an absent client."""
        for iteration in self.active:
            for book in iteration.books.values():
                self._answer_members(iteration, book)
            for zone in iteration.zones.values():
                zone.ledger.changed = True

    def restore_iteration(self, name: str, record: bytes) -> None:
        fields = json.loads(record)
        books = {group: Book.from_dict(book) for group, book in fields["books"].items()}
        self.iterations[name] = Iteration(name, books=books, rounds=dict(fields["rounds"]))

    def _store(self, iteration: Iteration) -> None:
        if self.leases:
            record = json.dumps({"books": iteration.books, "rounds": list(iteration.rounds.items())}, default=vars)
            self._outbox.records["iteration", f"{self.uid}/{iteration.name}"] = record.encode()

    def _answer_members(self, iteration: Iteration, book: Book) -> None:
        for name in [name for name, member in book.members.items() if member.answered < member.asked]:
            if self._answer_lease(book, name):
                self._store(iteration)
            elif self._place_of(name):  # it waits for a recall, and so would the rest
                break

    def _place_of(self, member: str) -> Place | None:
        client, _, number = member.partition("/")
        return self.clients[client].readings.get(int(number)) if client in self.clients else None

    def _answer_lease(self, book: Book, member: str) -> bool:
        if (place := self._place_of(member)) is None:
            return False
        if place.reader.walk:
            book.follow(place.reader.walk)
        if book.answer(member):
            place.zone.ledger.changed = True
            return True
        if (holder := book.to_recall(member)) and (theirs := self._place_of(holder)):
            theirs.reader.mail().recall = book.members[holder].answered
        return False

    def _round_end(
        self, iteration: Iteration, eligible: Callable[[Worker], bool], first: int, ending: bool
    ) -> int | None:
        """Under parallel_epochs, a round has a copy for each worker that has none yet.

        Workers may join until a trainer gets there, however far its client has read ahead.
        """
        iteration.seats.seat(filter(eligible, self._cluster.workers.values()))
        if first not in iteration.rounds and (ending if first else iteration.seats.taken):
            iteration.rounds[first] = max(first, len(iteration.seats.taken))
            self._store(iteration)
        return iteration.rounds.get(first)

    def _hand_back(self, iteration: Iteration, is_leaving: Callable[[str], bool]) -> None:
        for book in iteration.books.values():
            for member in list(filter(is_leaving, book.members)):
                book.leave(member)
                self._store(iteration)
                self._answer_members(iteration, book)

    def _begin(self, client: Client, demand: pb.Demand) -> Place:
        start, outline = demand.start, Outline.from_json(demand.start.outline)
        share = Share(start.size, start.remainder, start.index, start.consumers)
        # Readers with other batch sizes share the blocks, unless the order or a function depends on that.
        nodes = [(node.op, node.sizes, node.earlier, node.editions, node.shards) for node in outline.nodes]
        order = derive(nodes, outline.root.uses("steps") and start.size)
        name = f"{demand.epoch}:{order:x}" + ("" if self.name else f":{demand.reader}")
        iteration = self.iterations.setdefault(name, Iteration(name))
        self.active[iteration] = None
        if client.zone not in iteration.zones:
            scans, copies = self.dataset.record.description.scans, self.settings.processing_mode == pb.OFF
            ledger = Ledger(
                self.dataset,
                Stream(outline, scans, share, copies),
                start,
                self._policy(iteration, client.zone),
                self._costs.setdefault(order, list(map(Cost.of_sample, outline.nodes))),
                self.totals,
                self.tenant,
                self._cluster,
                self._outbox,
                self._backlog,
                self._caches.setdefault((start.outline, client.zone), Cache(self._outbox)),
            )
            ledger.start.epoch = demand.epoch
            iteration.zones[client.zone] = Readers(ledger, demand.epoch, local=bool(client.zone))
        book, rest = None, Stretch(0, math.inf, start.anchor)
        if demand.HasField("lease"):
            book = iteration.books.setdefault(demand.lease.group, Book.opened_by(demand.lease, start.anchor))
        reader = Reader(
            share.in_rows_of(outline.root),
            start.origin,
            lambda: self._outbox.to_client(client.id).readers[demand.reader],
            functools.partial(book.stretch, client.member(demand.reader)) if book else lambda _: rest,
            leases=book is not None,
        )
        iteration.zones[client.zone].join(reader)
        place = client.readings[demand.reader] = Place(reader, iteration, iteration.zones[client.zone], book)
        return place

    def _policy(self, iteration: Iteration, zone: str) -> Policy:
        settings, eligible = self.settings, placement.eligibility(self.settings, zone)
        # An endless stream never reaches a second round of copies, so workers that join help with the first.
        own_copies = settings.processing_mode == pb.OFF and not settings.endless

        def owner(entry: Entry) -> Worker | None:
            if own_copies and iteration.seats[entry.id.copy] is None:
                iteration.seats.seat(filter(eligible, self._cluster.workers.values()))
            return iteration.seats[entry.id.copy] if own_copies else None

        def more_readers(joined: int) -> bool:
            expected = max(len(self.clients), settings.num_consumers) if settings.num_consumers else 0
            return settings.cross_trainer_cache or joined < expected

        def first_owed() -> float:
            return min((book.first_undelivered for book in iteration.books.values()), default=math.inf)

        return Policy(
            eligible,
            self._static or owner,
            more_readers,
            bool(self.name),
            first_owed,
            functools.partial(self._round_end, iteration, eligible),
        )

    def _tidy(self, iteration: Iteration) -> None:
        if any(zone.readers or zone.walks for zone in iteration.zones.values()):
            return
        for zone in iteration.zones.values():
            zone.ledger.close()
        self.active.pop(iteration, None)
        iteration.zones.clear()
        idle = [each for each in self.iterations.values() if each not in self.active]
        for old in idle[: -REMEMBERED if self.name else None]:
            del self.iterations[old.name]
            if self.leases:
                self._outbox.records["iteration", f"{self.uid}/{old.name}"] = None


def _progress(book: Book, member: str) -> str:
    return repr(book.members.get(member))
