"""Drives the dispatcher's state machine and the clients' cursors through seeded schedules of faults.

Workers and the network are fakes. Messages on one connection keep their order, as gRPC's do, but may be
delayed, repeated or lost with it; everything else happens in any order.

    python -m tests.reliability.simulation 10000
"""

import collections
import logging
import random
import sys
from unittest import mock

import numpy as np

from dataset_client.control.follower import PLANNED_PER_DEMAND, Follower, workers_after
from dataset_client.control.reading import Reading
from dataset_core.errors import ConflictError, NotFoundError, UnavailableError
from dataset_core.order.blocks import BlockId, part_rows
from dataset_core.order.chunks import Deal
from dataset_core.order.outline import Batching, Node, Outline
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive
from dispatcher.state.machine import State

MOST_EVENTS = 60_000


class Data:
    """A random dataset, as a function from block to rows. It is also the ledger of an undisturbed run."""

    def __init__(self, rng):
        counted, shuffled = rng.random() < 0.6, rng.random() < 0.6
        self.sizes = [rng.randint(counted, 16) for _ in range(rng.randint(1, 5))]
        self.filtered = rng.random() < 0.5
        cut = pb.Cut(block_rows=rng.choice([2, 4, 8]), sequential=not counted or rng.random() < 0.5)
        if shuffled:
            cut.window_blocks, cut.open_splits = rng.randint(1, 5), rng.randint(1, 3)
            cut.run_blocks = 0 if cut.sequential else rng.choice([0, 2, 3])
            cut.open_splits *= bool(cut.sequential or cut.run_blocks)
        self.scan = pb.ScanInfo(
            split_rows=self.sizes if counted else [rng.randint(1, 20) for _ in self.sizes],
            counted=counted,
            exact=counted and not self.filtered,
            row_bytes=rng.choice([8, 8, 2**22]),  # large rows make short chunks
            expansion=1,
            seed=rng.getrandbits(32),
            cut=cut,
        )
        self.root, self.length = Node("scan", 0), sum(map(self.keeps, range(sum(self.sizes))))
        for op in rng.sample(["repeat", "skip", "take"], rng.randint(0, 2)):
            count = {"repeat": 2, "skip": rng.randrange(9), "take": rng.randrange(60)}[op]
            self.length = {
                "repeat": 2 * self.length,
                "skip": max(0, self.length - count),
                "take": min(self.length, count),
            }[op]
            self.root = Node(op, count, (self.root,))
        self.outline = Outline(self.root, Batching(rng.choice([1, 2, 5]), False, "pad"))
        description = pb.Description(scans=[self.scan])
        self.record = pb.Dataset(uid="dataset", outline=self.outline.to_json(), description=description)

    def keeps(self, row):
        return not self.filtered or row * row % 7 != 1

    def compute(self, block):
        size, step = self.sizes[block.split], self.scan.cut.block_rows
        part = part_rows(size, step, block.part) if self.scan.counted else range(size)[block.part * step :][:step]
        first = sum(self.sizes[: block.split])
        rows = [(block.lap, first + row) for row in part if self.keeps(first + row)]
        last = not self.scan.counted and (block.part + 1) * step >= size
        return rows, pb.Outcome(
            rows=len(rows), bytes=int(len(rows) * self.scan.row_bytes), last=last, digest=derive(rows)
        )

    def outcomes(self, blocks):
        return [self.compute(block)[1] for block in blocks]

    def peek(self, block):
        return None

    def stream(self):
        chunker, rows = Reading(self.outline, [self.scan], Deal(3, "keep", 0, 1), 0).chunker(self), []
        while chunk := chunker.next():
            rows += assemble(chunk, [self.compute(counted.block)[0] for counted, _ in chunk.pieces])
        assert len(rows) == len(set(rows)) == self.length
        return rows


def assemble(chunk, blocks):
    rows = [block[row] for block, (_, some) in zip(blocks, chunk.pieces, strict=True) for row in some]
    return rows if chunk.order is None else [rows[index] for index in np.asarray(chunk.order)]


class Worker:
    def __init__(self, world):
        self.world, self.frozen, self.id = world, False, None
        self.budget = int(world.rng.choice([3, 20, 1000]) * world.data.scan.row_bytes)
        self.executors = world.rng.randint(1, 2)
        self.disconnect()

    def disconnect(self):
        self.id, self.store, self.tasks = None, {}, {}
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
        if self.tasks and world.rng.random() < 0.7:
            task = self.tasks.pop(world.rng.choice(list(self.tasks)[:3]))
            self.store[task.ticket], outcome = world.data.compute(BlockId.from_key(task.key))
            if not outcome.rows:
                del self.store[task.ticket]
            self.outbox.append(pb.Report(ticket=task.ticket, outcome=outcome, seconds=[0.01, 0.02]))
        reports = [self.outbox.popleft() for _ in range(world.rng.randint(0, len(self.outbox)))]
        world.rng.shuffle(reports)
        for _ in range(world.copies()):
            state.worker_said(self.id, pb.WorkerMessage(reports=reports))

    def obey(self, orders):
        self.tasks.update((task.ticket, task) for task in orders.assignments)
        for ticket in [*orders.drop, *orders.abort]:
            self.store.pop(ticket, None)
            if self.tasks.pop(ticket, None):
                self.outbox.append(pb.Report(ticket=ticket, cancelled=True))


class Died(Exception):
    pass


class Consumer:
    """A trainer with its session. While it waits, the rest of the world goes on."""

    def __init__(self, world, deal, start=None, group=None):
        self.world, self.deal, self.group = world, deal, group
        self.opening = pb.Open(client=f"client {len(world.everyone)}", dataset_uid="dataset", job_name=world.job_name)
        self.opening.settings.CopyFrom(world.settings)
        world.everyone.append(self)
        self.workers, self.hidden, self.share = {}, set(), 0
        self.follower = Follower(
            1, Reading(world.data.outline, [world.data.scan], deal, 0, start, lease_group=group), self
        )
        self.position, self.step = start, start["row"] // deal.step if start else 0
        self.ready, self.chunk, self.batches = collections.deque(), None, []
        self.busy = self.dead = self.finished = self.leaving = False
        self.disconnect()

    def disconnect(self):
        self.connected, self.dirty, self.inbox, self.outbox = False, True, collections.deque(), collections.deque()
        self.follower.start_over()

    def changed(self, follower):
        self.dirty = True

    def nearly_done(self, follower):
        pass

    def wait(self, follower, ready):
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
            self.outbox.append(pb.ClientMessage(demands=[self.follower.demand()]))
            self.dirty = False
        while self.outbox and rng.random() < 0.7:
            message = self.outbox.popleft()
            for _ in range(self.world.copies()):
                state.client_said(name, message)
        if not self.outbox and name in state.clients and (reading := state.clients[name].readings.get(1)):
            held = {key for key, entry in reading.ledger.entries.items() if entry.readers & reading.reader.bit}
            assert held == self.follower._wanted
        if name in self.world.due and (update := state.take_update(name)):
            self.world.due.remove(name)
            self.inbox.extend([update] * self.world.copies())
        while self.inbox and rng.random() < 0.7:
            update = self.inbox.popleft()
            self.opening.job_uid = update.job_uid or self.opening.job_uid
            if update.HasField("workers"):
                self.workers, self.dirty = workers_after(self.workers, update.workers), True
            self.follower.hear(update.readers[1])
            assert self.follower.error is None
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
        if self.busy or self.dead or self.finished:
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
        follower = self.follower
        if not (self.batches or self.ready):
            self.confirm()
        if (chunk := follower.next_chunk()) is None:
            if not (self.batches or self.ready):
                self.world.someone_finished(self)
                self.close()
            return
        blocks = {}
        while todo := [i for i in range(len(chunk.pieces)) if i not in blocks]:
            for i, at in zip(todo, follower.locate([chunk.pieces[i][0] for i in todo]), strict=True):
                worker = at and next((w for w in self.world.workers if w.id == at.worker and not w.frozen), None)
                if worker and worker.id not in self.hidden and at.ticket in worker.store:
                    blocks[i] = worker.store[at.ticket]
                elif at:
                    if at.worker in self.workers and (not worker or worker.id in self.hidden):
                        follower.cannot_reach(at.worker)
                    follower.lost([at])
        follower.fetched(chunk)
        self.ready.append((chunk, assemble(chunk, [blocks[i] for i in sorted(blocks)])))

    def deliver(self):
        if not self.batches:
            self.confirm()
            self.chunk, rows = self.ready.popleft()
            self.batches = [rows[i * self.deal.size :][: self.deal.size] for i in range(self.chunk.steps)]
        batch = self.batches.pop(0)
        self.position = self.chunk.state_after(self.chunk.steps - len(self.batches), self.deal)
        self.world.delivered(self, batch)
        self.step += 1

    def confirm(self):
        if self.chunk and self.follower.leases:
            self.follower.leases.delivered(self.chunk, self.chunk.steps - len(self.batches))
            self.chunk, self.dirty = None, True

    def close(self):
        self.confirm()
        self.follower.closed = True
        self.wait(self.follower, lambda: self.follower.close_confirmed)
        self.finished = True


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.planned_per_demand = rng.choice([1, 4, PLANNED_PER_DEMAND])
        self.data = Data(rng)
        self.stream = self.data.stream()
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
        self.workers = [Worker(self) for _ in range(rng.randint(1, 3))]
        self.everyone, self.seen, self.positions = [], collections.Counter(), {}
        for index in range(count):
            deal = Deal.of(self.data.outline, *((index, count) if self.mode == "coordinated" else (0, 1)))
            Consumer(self, deal, group={"shared": "", "cache": f"trainer {index}"}.get(self.mode))
        for consumer in self.everyone * 2:  # the job exists as long as any of them
            consumer.connect()
        self.commit()

    def copies(self):
        return 1 + (self.rng.random() < 0.1)

    def reading(self):
        return [each for each in self.everyone if not (each.dead or each.finished)]

    def run(self):
        while self.reading():
            self.event()
        if self.mode == "shared":
            self.check_shared()
        for consumer in self.everyone:
            self.state.client_said(consumer.opening.client, pb.ClientMessage(bye=True))
        self.state.tick(self.state.now + 100)
        self.state.tick(self.state.now + 100)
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
        self.due.update(self.state.outbox.due(self.events / 2000))  # often too soon for all the mail that can wait

    def fault(self):
        rng, state = self.rng, self.state
        worker, consumer = rng.choice(self.workers), rng.choice(self.reading() or self.everyone)
        kind = rng.choice(["kill", "freeze", "join", "crash", "hide", "restart", "restart", "cut", "leave", "die"])
        if kind == "kill":
            state.worker_left(worker.id, "killed")
            worker.disconnect()
        elif kind == "freeze":
            worker.frozen = True
        elif kind == "join":
            self.workers.append(Worker(self))
        elif kind == "crash" and worker.tasks and self.faults < 2:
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
        elif kind == "die" and self.mode != "cache" and consumer in self.reading():
            consumer.die()
            if self.mode != "shared":
                Consumer(self, consumer.deal, consumer.position).step = consumer.step

    # ---- The guarantees

    def delivered(self, consumer, batch):
        if self.mode == "shared":
            self.seen.update(batch)
            assert self.repeats_allowed or all(self.seen[row] == 1 for row in batch)
            return
        start = consumer.step * consumer.deal.step + consumer.deal.index * consumer.deal.size
        assert batch == self.stream[start : start + consumer.deal.size]
        assert self.positions.setdefault(consumer.step, consumer.position) == consumer.position

    def someone_finished(self, consumer):
        if self.mode != "shared":
            assert consumer.step == consumer.deal.steps_in(len(self.stream))

    def check_shared(self):
        """Rows may be missing only if the dispatcher knows them as handed back, or held by the dead."""
        self.state.tick(self.state.now + 20)
        books = [
            book for job in self.state.jobs.values() for each in job.iterations.values() for book in each.books.values()
        ]
        missing = set(self.stream) - set(self.seen)
        if all(each.finished and not each.leaving for each in self.everyone):
            assert not missing
        for book in books:
            owed = [self.stream[span.start : span.stop] for span in book.returned] + [self.stream[book.next_row :]]
            assert missing <= {row for rows in owed for row in rows}


def check_ledgers(state):
    stored = set()
    for ledger in state._ledgers():
        assert ledger.entries.keys() >= {entry.key for entry in ledger.awaited}
        assert ledger in state._scheduler.backlog or not ledger.missing
        for entry in ledger.entries.values():
            assert not entry.readers & ~sum(reader.bit for reader in ledger.readers)
            assert not entry.awaited & ~entry.readers and bool(entry.awaited) == (entry in ledger.awaited)
            assert entry.readers or entry.home
            assert bool(entry.notice) + bool(entry.attempts) + (entry in ledger.missing) == 1
            if entry.home:
                assert entry.home.alive and entry in (entry.home.held if entry.readers else entry.home.cached)
                stored.add(entry)
    for worker in state.cluster.workers.values():
        assert stored >= {*worker.held, *worker.cached}
        assert worker.held_bytes == sum(entry.size for entry in worker.held)
        assert worker.cached_bytes == sum(entry.size for entry in worker.cached)
        assert worker.held_bytes + worker.cached_bytes <= worker.budget or len(worker.held) + len(worker.cached) == 1


def simulate(seeds):
    for seed in seeds:
        try:
            world = World(seed)
            with mock.patch("dataset_client.control.follower.PLANNED_PER_DEMAND", world.planned_per_demand):
                world.run()
        except Exception as error:
            error.add_note(f"in the schedule with seed {seed}")
            raise


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    simulate(range(count := int(sys.argv[1])))
    print(f"{count} schedules kept the guarantees")
