"""Drives the dispatcher's state machine and the clients' readers through seeded schedules of faults.

The pipelines, cursors and blocks are real, on up to several levels. Workers and the network are fakes. Messages on
one connection keep their order, as gRPC's do, but may be delayed, repeated or lost with it; everything else happens
in any order.

    python -m tests.reliability.simulation 10000
"""

import collections
import logging
import math
import random
import sys
from unittest import mock

from dataset_client.control.reader import Reader, workers_after
from dataset_client.control.reading import Reading
from dataset_client.fetch.fetcher import rows_of
from dataset_core.arrays import picks
from dataset_core.compute import blocks
from dataset_core.compute.runner import Runner
from dataset_core.errors import ConflictError, NotFoundError, UnavailableError
from dataset_core.order.blocks import Known
from dataset_core.order.cutting import Cost
from dataset_core.order.outline import Outline, Share
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dispatcher.scheduling.tasks import MOST_TRIES
from dispatcher.state.machine import State
from tests.reliability import model

MOST_EVENTS = 200_000
NO_MOUNT = pb.Failure(kind="SourceError", message="/data does not exist")


class Data:
    """A random pipeline, and the rows that its model gives."""

    def __init__(self, rng):
        drawn = model.draw(rng, rng.randint(0, 3))
        self.rows, self.runner = drawn.model(), Runner(drawn.pipeline.batch(rng.choice([1, 2, 5]), "pad").plan)
        description = self.runner.describe()
        self.runner.adopt(description)
        self.outline = Outline.from_json(description.outline)
        self.record = pb.Dataset(uid="dataset", outline=description.outline, description=description)


class Worker:
    def __init__(self, world):
        self.world, self.frozen, self.id = world, False, None
        self.budget = world.rng.choice([20, 200, 100_000])  # the first two are smaller than many a window
        self.spoilt = False  # it has lost a mount
        self.executors, self.isolated = world.rng.randint(1, 2), world.rng.random() < 0.3
        self.disconnect()

    def disconnect(self):
        self.id, self.store, self.tasks, self.hung = None, {}, {}, set()
        self.inbox, self.outbox = collections.deque(), collections.deque()

    def act(self):
        world, state = self.world, self.world.state
        if self.frozen:
            return
        if self.id not in state.cluster.workers:
            self.disconnect()
            self.id = f"worker {world.events}"
            return state.worker_joined(pb.WorkerInfo(id=self.id, executors=self.executors, store_bytes=self.budget))
        if self.id in world.due and (orders := state.outbox.orders.pop(self.id, None)):
            world.due.remove(self.id)
            self.inbox.append(orders)
        while self.inbox and world.rng.random() < 0.7:
            self.obey(self.inbox.popleft())
        stuck = {self.tasks[ticket].executor for ticket in self.hung}
        if (
            free := [each.ticket for each in self.tasks.values() if each.executor not in stuck]
        ) and world.rng.random() < 0.7:
            self.compute(self.tasks.pop(world.rng.choice(free[:3])))
        reports = [self.outbox.popleft() for _ in range(world.rng.randint(0, len(self.outbox)))]
        world.rng.shuffle(reports)
        for _ in range(world.copies()):
            state.worker_said(self.id, pb.WorkerMessage(reports=reports))

    def compute(self, task):
        if self.spoilt:
            return self.outbox.append(pb.Report(ticket=task.ticket, failure=NO_MOUNT))
        tickets = {each.key: each.ticket for each in pb.Locations.FromString(task.inputs).blocks}
        stores = collections.ChainMap(
            *(w.store for w in self.world.workers if w is self or not (self.isolated or w.frozen))
        )

        def fetch(pieces):
            found = [(stores.get(tickets.get(block.id.key)), rows) for block, rows in pieces]
            return [None if batch is None else picks.Part(batch, rows) for batch, rows in found]

        start, block = task.start, Known.from_wire(task.blocks).parse(task.block)
        computer = self.world.data.runner.computer(
            start.outline, Share(start.size, start.remainder, 0, start.consumers)
        )
        stops_early = not block.outcome and self.world.rng.random() < 0.3
        made = computer.compute(block, fetch, 0 if stops_early else math.inf)
        made.outcome.bytes = 8 * len(made.batch)
        if len(made.batch):
            self.store[task.ticket] = made.batch
        self.outbox.append(pb.Report(ticket=task.ticket, outcome=made.outcome, seconds=[0.01, 0.02]))

    def obey(self, orders):
        self.tasks.update((task.ticket, task) for task in orders.assignments)
        self.hung.difference_update(orders.abort)
        for ticket in {*orders.drop, *orders.abort} - self.hung:
            self.store.pop(ticket, None)
            if self.tasks.pop(ticket, None):
                self.outbox.append(pb.Report(ticket=ticket, cancelled=True))


class Died(Exception):
    pass


class Consumer:
    """A trainer with its session. While it waits, the rest of the world goes on."""

    def __init__(self, world, share, start=None, group=None):
        self.world, self.share, self.group = world, share, group
        self.opening = pb.Open(client=f"client {len(world.everyone)}", dataset_uid="dataset", job_name=world.job_name)
        self.opening.settings.CopyFrom(world.settings)
        world.everyone.append(self)
        self.workers, self.hidden = {}, set()
        stream = Stream(world.data.outline, world.data.record.description.scans, share)
        self.reader = Reader(1, Reading(stream, 0, start, lease_group=group), self)
        self.position, self.step = start, start["row"] // share.step if start else 0
        self.ready, self.chunk, self.batches = collections.deque(), None, []
        self.reader.place = lambda: (self.chunk, self.chunk and self.chunk.steps - len(self.batches))
        self.busy = self.dead = self.finished = self.leaving = self.stalled = False
        self.disconnect()

    def disconnect(self):
        self.connected, self.dirty, self.inbox, self.outbox = False, True, collections.deque(), collections.deque()
        self.reader.start_over()

    def changed(self, reader, urgent=True):
        self.dirty = True

    def nearly_done(self, reader):
        pass

    def wait(self, reader, ready):
        self.dirty = True
        while not ready():
            self.world.event()
            if self.dead:
                raise Died

    def talk(self):
        state, rng, name = self.world.state, self.world.rng, self.opening.client
        if not self.connected:
            return self.connect()
        if self.dirty:
            self.outbox.append(pb.ClientMessage(demands=[self.reader.demand()]))
            self.dirty = False
        while self.outbox and rng.random() < 0.7:
            message = self.outbox.popleft()
            for _ in range(self.world.copies()):
                state.client_said(name, message)
        if name in self.world.due and (update := state.outbox.updates.pop(name, None)):
            self.world.due.remove(name)
            self.inbox.append(update)
        while self.inbox and rng.random() < 0.7:
            update = self.inbox.popleft()
            self.opening.job_uid = update.job_uid or self.opening.job_uid
            if update.HasField("workers"):
                self.workers, self.dirty = workers_after(self.workers, update.workers), True
            self.reader.hear(update.readers[1])
            assert self.reader.error is None
        if name in state.clients and not self.inbox and name not in state.outbox.updates:
            assert self.workers.keys() == state.cluster.workers.keys()

    def connect(self):
        try:
            self.world.state.client_opened(self.opening)
            self.connected = True
        except NotFoundError:
            self.world.state.datasets.register(self.world.data.record, 0)
        except UnavailableError:
            pass
        except ConflictError:  # cut off for so long that its rows went to the others
            self.die()

    def die(self):
        self.dead = self.world.repeats_allowed = True
        self.world.state.client_lost(self.opening.client)

    def act(self):
        self.talk()
        self.answer_recall()
        self.stalled &= any(not each.stalled for each in self.world.reading())
        if self.busy or self.dead or self.finished or self.stalled:
            return
        self.busy = True
        try:
            if self.leaving:
                self.close()
            elif (self.batches or self.ready) and (len(self.ready) > 1 or self.world.rng.random() < 0.6):
                self.deliver()
            else:
                self.fetch()
        except Died:
            pass
        self.busy = False

    def fetch(self):
        reader = self.reader
        if not (self.batches or self.ready):
            self.confirm()
        chunk = reader.next_chunk()
        assert not chunk.told.HasField("failure"), chunk.told.failure
        rows = []
        for part in chunk.told.ranges:
            worker = next((w for w in self.world.workers if w.id == part.worker and not w.frozen), None)
            if not (worker and worker.id not in self.hidden and part.ticket in worker.store):
                if part.worker in self.workers and (not worker or worker.id in self.hidden):
                    reader.cannot_reach(part.worker)
                return reader.lost(chunk)
            for some in rows_of(part, self.share.step):
                rows += picks.cut(worker.store[part.ticket], some)["id"].to_pylist()
        reader.fetched(chunk)
        if chunk.steps:
            self.ready.append((chunk, rows))
        elif chunk.told.ends_stream:
            while self.batches or self.ready:
                self.deliver()
            self.confirm()
            if reader.is_end(chunk):
                self.world.someone_finished(self)
                self.close()

    def answer_recall(self):
        if self.reader.recalled and not self.reader.closed:
            self.reader.release()
            self.ready, self.batches, self.chunk = collections.deque(), [], None

    def deliver(self):
        if not self.batches:
            self.confirm()
            self.chunk, rows = self.ready.popleft()
            self.batches = [rows[i * self.share.size :][: self.share.size] for i in range(self.chunk.steps)]
        batch = self.batches.pop(0)
        self.position = self.chunk.state_after(self.chunk.steps - len(self.batches))
        self.world.delivered(self, batch)
        self.step += 1

    def confirm(self):
        self.reader.finished_with(self.chunk)

    def close(self):
        self.reader.closed = self.dirty = True
        self.wait(self.reader, lambda: self.reader.close_confirmed)
        self.finished = True


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.data = Data(rng)
        self.stream = self.data.rows
        self.mode = rng.choice(["private", "coordinated", "shared", "cache"])
        count = 1 if self.mode == "private" else rng.randint(2, 3)
        self.job_name = "" if self.mode == "private" else "job"
        self.settings = pb.JobSettings(
            processing_mode=pb.DYNAMIC,
            num_consumers=count * (self.mode == "coordinated"),
            cross_trainer_cache=self.mode == "cache",
        )
        self.durable = self.mode in ("shared", "cache") or rng.random() < 0.5
        self.state, self.records, self.due = State(1), {}, set()
        self.events, self.faults, self.repeats_allowed = 0, rng.randint(0, 12), False
        self.hangs, self.spoils = 0, rng.random() < 0.25
        self.workers = [Worker(self) for _ in range(rng.randint(1, 3))]
        self.everyone, self.seen, self.positions = [], collections.Counter(), {}
        for index in range(count):
            share = Share.of(self.data.outline.batching, *((index, count) if self.mode == "coordinated" else (0, 1)))
            Consumer(self, share, group={"shared": "", "cache": f"trainer {index}"}.get(self.mode))
        for consumer in self.everyone * 2:  # the job exists as long as any of them
            consumer.connect()
        self.commit()

    def block_rows(self, stream, node, *_):
        return stream.group_rows(node) * self.rng.choice([2, 7, 50])

    def copies(self):
        return 1 + (self.rng.random() < 0.1)

    def reading(self):
        return [each for each in self.everyone if not (each.dead or each.finished)]

    def run(self):
        while self.reading():
            self.event()
        for consumer in self.everyone:
            self.state.client_said(consumer.opening.client, pb.ClientMessage(bye=True))
        self.state.tick(self.state.now + 100)
        self.state.tick(self.state.now + 100)
        self.data.runner.close()
        self.commit()
        assert not (self.state.jobs or self.state.clients or self.state.datasets.by_uid or self.records)

    def event(self):
        self.events += 1
        assert self.events < MOST_EVENTS, "no progress"
        rng, roll = self.rng, self.rng.random()
        if self.faults and roll < 0.03:
            self.faults -= 1
            self.fault()
        elif roll < 0.08:
            self.state.tick(self.state.now + rng.choice([0.05, 0.05, 0.6]))
            for worker in self.workers:
                worker.frozen &= rng.random() < 0.97
        else:
            rng.choice([*self.workers, *(each for each in self.everyone if not each.dead)]).act()
        self.state.schedule()
        self.commit()
        check_ledgers(self.state)

    def commit(self):
        self.records.update(self.state.outbox.records if self.durable else {})
        self.records = {key: value for key, value in self.records.items() if value is not None}
        self.state.outbox.records.clear()
        self.due.update(self.state.outbox.due())

    def fault(self):
        rng, state = self.rng, self.state
        worker, consumer = rng.choice(self.workers), rng.choice(self.reading() or self.everyone)
        kind = rng.choice(
            [
                "kill",
                "freeze",
                "join",
                "crash",
                "hide",
                "restart",
                "restart",
                "cut",
                "leave",
                "die",
                "stall",
                "hang",
                "spoil",
            ]
        )
        if self.spoils and (kind in ("restart", "hide") or worker is self.workers[0]):
            return  # a failure rightly stands if no sound worker is there to be asked
        if kind == "kill":
            state.worker_left(worker.id, "killed")
            worker.disconnect()
        elif kind == "freeze":
            worker.frozen = True
        elif kind == "join":
            self.workers.append(Worker(self))
        elif kind == "crash" and worker.tasks and not worker.hung and self.faults < 2:
            worker.outbox.append(pb.Report(ticket=worker.tasks.popitem()[0], crash="it exited"))
        elif kind == "hide" and len(self.workers) > 1 and worker is not self.workers[0]:
            consumer.hidden.add(worker.id)
        elif kind == "restart":
            self.state = State(self.events << 32)
            self.state.restore((*key, value) for key, value in self.records.items())
            for each in [*self.workers, *self.everyone]:
                each.disconnect()
        elif kind == "cut":
            state.client_lost(consumer.opening.client)
            consumer.disconnect()
        elif kind == "leave" and self.mode == "shared" and len(self.reading()) > 1:
            consumer.leaving = True
        elif kind == "stall" and self.mode == "shared":  # until the others have finished
            consumer.stalled = True
        elif kind == "hang" and worker.tasks and self.hangs + 1 < MOST_TRIES:
            self.hangs += 1
            worker.hung.add(rng.choice(list(worker.tasks)))
        elif kind == "spoil" and self.spoils and worker is not self.workers[0] and self.workers[0].id:
            worker.spoilt |= not any(each.spoilt for each in self.workers)  # two that agree are believed
        elif kind == "die" and self.mode != "cache" and consumer in self.reading():
            consumer.die()
            if self.mode != "shared":
                Consumer(self, consumer.share, consumer.position).step = consumer.step

    # ---- The guarantees

    def delivered(self, consumer, batch):
        if self.mode == "shared":
            start = consumer.position["row"] - len(batch)
            assert batch == self.stream[start : start + len(batch)]
            self.seen.update(range(start, start + len(batch)))
            assert self.repeats_allowed or all(self.seen[row] == 1 for row in range(start, start + len(batch)))
            return
        start = consumer.step * consumer.share.step + consumer.share.index * consumer.share.size
        assert batch == self.stream[start : start + consumer.share.size]
        assert self.positions.setdefault(consumer.step, consumer.position) == consumer.position

    def someone_finished(self, consumer):
        if self.mode != "shared":
            assert consumer.step == consumer.share.steps_in(len(self.stream))
        else:  # nobody ends while a row is undelivered
            assert len(self.seen) == len(self.stream)


def check_ledgers(state):
    stored = set()
    for ledger in state._ledgers():
        assert ledger.entries.keys() >= ledger.wanted.keys() >= ledger.awaited.keys()
        assert ledger in state._scheduler.backlog or not ledger.missing
        for entry in ledger.entries:
            assert entry in ledger.wanted or entry.home
            assert entry.settled + bool(entry.attempts) + (entry in ledger.missing) == 1
            if entry.home:
                place = entry.home.held if entry in ledger.wanted else entry.home.cached
                assert entry.home.alive and (entry.kept in entry.home.kept if entry.kept else entry in place)
                stored.add(entry)
    for slot in state.cluster.slots:
        assert slot.long == sum(each.long for each in slot.queue) and bool(slot.long) == (slot in state.cluster.closed)
    assert {*state.cluster.slots_under(1000)} == {slot for slot in state.cluster.slots if slot.open}
    for worker in state.cluster.workers.values():
        assert stored >= {*worker.held, *worker.cached}
        assert worker.held_bytes == sum(each.size for each in (*worker.held, *worker.kept))
        assert worker.cached_bytes == sum(entry.size for entry in worker.cached)


def simulate(seeds):
    for seed in seeds:
        try:
            world = World(seed)
            bulky = mock.patch.object(blocks, "BULKY_BYTES", seed % 2 * blocks.BULKY_BYTES)  # in turn, all rows are
            with mock.patch.object(Cost, "block_rows", world.block_rows), bulky:
                world.run()
        except Exception as error:
            error.add_note(f"in the schedule with seed {seed}")
            raise


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    simulate(range(count := int(sys.argv[1])))
    print(f"{count} schedules kept the guarantees")
