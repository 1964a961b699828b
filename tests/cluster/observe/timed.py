"""The real state machine, monitor and client readers in simulated time, with executors and trainers that only wait."""

import itertools
from collections import deque

from dataset_client.control.reader import Reader, workers_after
from dataset_client.control.reading import Reading
from dataset_core.compute.runner import Runner
from dataset_core.order.blocks import BlockId, Spans
from dataset_core.order.outline import Outline, Share
from dataset_core.order.stream import Stream
from dataset_core.plan import shipping
from dataset_core.protos import service_pb2 as pb
from dispatcher.observe.monitor import Monitor
from dispatcher.state.machine import State

TICK = 0.1


class NotYetError(Exception):
    pass


class Trainer:
    """It could take `appetite` rows a second. `costs` are executor seconds for a row, on level 0 and above."""

    def __init__(self, name, pipeline, appetite, costs):
        self.name, self.appetite, self.costs = name, appetite, costs
        self.record = shipping.pack(pipeline.plan)
        self.record.description.CopyFrom(Runner(pipeline.plan).describe())
        outline = Outline.from_json(self.record.description.outline)
        self.spans = Spans(outline.nodes[0], self.record.description.scans[0])
        self.workers, self.stats, self._rows_left = {}, pb.ReaderStats(), 0.0
        self.reader = Reader(
            1, Reading(Stream(outline, self.record.description.scans, Share.of(outline.batching)), 0), self
        )
        self.reader.stats = lambda: self.stats

    def changed(self, reader, urgent=True):
        pass

    def wait(self, reader, ready):
        if not ready():
            raise NotYetError

    def train(self):
        left = TICK
        while left > 1e-9:
            if self._rows_left < 1e-6:
                try:
                    chunk = self.reader.next_chunk()
                except NotYetError:
                    break
                self.reader.fetched(chunk)
                self._rows_left, self.stats.rows = chunk.told.stop - chunk.told.row, chunk.told.row
                self._stop = chunk.told.stop
            spent = min(left, self._rows_left / self.appetite)
            left, self._rows_left = left - spent, self._rows_left - spent * self.appetite
            self.stats.rows = self._stop - int(self._rows_left)
        self.stats.seconds += TICK
        self.stats.wait_seconds += left


class Timed:
    def __init__(self):
        self.state, self.trainers, self._numbers = State(0), {}, itertools.count()
        self.monitor = Monitor(self.state)
        self._queues, self._free = {}, {}  # of each worker's one executor: its reports, and when the last is due

    def add_workers(self, count, start_seconds=0.0):
        for name in (f"worker{next(self._numbers)}" for _ in range(count)):
            self._queues[name], self._free[name] = deque(), self.state.now + start_seconds
            self.state.worker_joined(pb.WorkerInfo(id=name, address=name, executors=1, store_bytes=1 << 30))

    def remove_workers(self, count):
        for _ in range(count):
            self.state.worker_left(self._queues.popitem()[0], "it was removed")

    def add_job(self, pipeline, appetite, costs):
        trainer = Trainer(f"job{next(self._numbers)}", pipeline, appetite, costs)
        self.trainers[uid := self.state.register(trainer.record)] = trainer
        settings = pb.JobSettings(processing_mode=pb.DYNAMIC, target_workers="ANY", endless=True)
        self.state.client_opened(pb.Open(client=trainer.name, dataset_uid=uid, settings=settings))

    def run(self, seconds):
        """The recommended number of workers after each second."""
        counts = []
        for _ in range(seconds):
            for _ in range(round(1 / TICK)):
                self._step()
            counts.append(self.monitor.summary().recommended_workers)
        return counts

    def _step(self):
        state = self.state
        for name, queue in self._queues.items():
            done = [queue.popleft()[1] for due, _ in list(queue) if due <= state.now]
            state.worker_said(name, pb.WorkerMessage(reports=done))
        for trainer in self.trainers.values():
            update = state.outbox.updates.pop(trainer.name, pb.ClientUpdate())
            trainer.workers = workers_after(trainer.workers, update.workers)
            trainer.reader.hear(update.readers[1])
            trainer.train()
            message = pb.ClientMessage(demands=[trainer.reader.demand()])
            self.monitor.client_said(trainer.name, message)
            state.client_said(trainer.name, message)
        state.tick(state.now + TICK + 1e-9)
        self.monitor.tick()
        state.schedule()
        for name, queue in self._queues.items():
            for assignment in state.outbox.orders.pop(name, pb.Orders()).assignments:
                report = self._compute(assignment)
                self._free[name] = max(self._free[name], state.now) + sum(report.seconds)
                queue.append((self._free[name], report))

    def _compute(self, assignment):
        trainer, upper = self.trainers[assignment.dataset_uid], assignment.block.input_rows
        rows = upper or len(trainer.spans.rows_of(BlockId.from_key(assignment.block.key)))
        outcome = pb.Outcome(rows=rows, input_rows=upper, bytes=8 * rows)
        return pb.Report(
            ticket=assignment.ticket, outcome=outcome, seconds=[*[0.0] * bool(upper), rows * trainer.costs[bool(upper)]]
        )
