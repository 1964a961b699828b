"""The dispatcher's state machine in made-up time, with workers whose blocks take as long as a test says."""

import collections
import heapq
import itertools
import math

from dataset_core.order.blocks import BlockId
from dataset_core.order.outline import Node, Outline, Sizes
from dataset_core.protos import service_pb2 as pb
from dispatcher.state.machine import State

HANGS = math.inf
KILLS = "kills the worker"
DESCRIBING = -1  # in place of a row
TICK_SECONDS = 0.25
STOP_SECONDS = 1.0  # that a worker takes to end a function
RESTART_SECONDS = 3.0  # of a worker that was killed


class Job:
    """Each row is a block. `work(row, worker)` gives its seconds, a failure, the report of a crash, or KILLS."""

    def __init__(self, name, work, rows, pause, row_bytes, skips):
        self.name, self.work, self.pause = name, work, pause
        self.outline = Outline(
            Node("scan", 0, sizes=Sizes(block_rows=1), row_bytes=row_bytes), skip_budget=skips
        ).to_json()
        scans = [pb.ScanInfo(split_rows=[rows], counted=True, row_bytes=row_bytes)]
        self.description = pb.Description(scans=scans, outline=self.outline)
        self.runs = collections.Counter()  # by row
        self.told = collections.deque()
        self.rows, self.ready_at, self.ended, self.failure = 0, 0.0, False, None


class Executor:
    def __init__(self, worker):
        self.worker, self.queue, self.running = worker, collections.deque(), None


class Clockwork:
    def __init__(self, *executors):
        """One number for each worker. They are called "a", "b" and so on."""
        self.state, self.now, self.jobs, self.workers, self.deaths = State(0), 0.0, {}, {}, 0
        self._events, self._order, self._dropped = [], itertools.count(), set()
        for name, count in zip("abcdefghijkl", executors, strict=False):
            self.add_worker(name, count)
        self._tick()

    def add_worker(self, name, executors, store_bytes=10**9, tags=()):
        self.workers[name] = [Executor(name) for _ in range(executors)]
        info = pb.WorkerInfo(id=name, address=name, executors=executors, store_bytes=store_bytes, tags=tags)
        self.state.worker_joined(info)

    def kill(self, name, drains=False):
        """It comes back after a while."""
        self.state.worker_said(name, pb.WorkerMessage(draining=drains))
        self.state.worker_left(name, "killed")
        executors, self.deaths = self.workers.pop(name), self.deaths + 1
        for executor in executors:
            executor.running = None
        self._after(RESTART_SECONDS, lambda: self.add_worker(name, len(executors)))

    def start(self, work, rows=10**6, pause=0.0, tags=(), row_bytes=1, skips=0):
        """The trainer takes `pause` seconds over each row."""
        name = f"job {next(self._order)}"
        job = self.jobs[name] = Job(name, work if callable(work) else lambda *_: work, rows, pause, row_bytes, skips)
        opening = pb.Open(client=name, dataset_uid=name, settings={"processing_mode": pb.DYNAMIC, "worker_tags": tags})
        self.state.register(pb.Dataset(uid=name, outline=job.outline, opening=opening))
        return job

    def close(self, job):
        del self.jobs[job.name]
        self.state.client_said(job.name, pb.ClientMessage(bye=True))

    def run(self, seconds, until=lambda: False):
        """Returns the rows that each job has had in this time, a second."""
        before, end = {job: job.rows for job in self.jobs.values()}, self.now + seconds
        while self._events[0][0] <= end and not until():
            self.now, _, event = heapq.heappop(self._events)
            event()
            self._settle()
        return {job: (job.rows - rows) / seconds for job, rows in before.items()}

    def finish(self, job, seconds):
        self.run(seconds, lambda: job.ended or job.failure)
        return job.ended

    def running(self):
        return [each.running for executors in self.workers.values() for each in executors if each.running]

    def _after(self, seconds, event):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event))

    def _tick(self):
        for name in self.workers:
            self.state.worker_said(name, pb.WorkerMessage())
        self.state.tick(self.now)
        self._after(TICK_SECONDS, self._tick)

    def _settle(self):
        for job in list(self.jobs.values()):
            self._train(job)
        self.state.schedule()
        for name in list(self.workers):
            self._obey(name, self.state.outbox.orders.pop(name, pb.Orders()))

    def _train(self, job):
        if job.name not in self.state.clients:
            dataset = self.state.datasets.by_uid.get(job.name)
            if job.failure or not dataset:
                return
            dataset.used = self.now
            if dataset.record.HasField("failure"):
                job.failure = dataset.record.failure
            elif dataset.settled:
                self.state.client_opened(dataset.record.opening)
                self._demand(job, start=pb.Start(outline=job.outline, size=1, remainder="drop", consumers=1))
        job.told += self.state.outbox.updates.pop(job.name, pb.ClientUpdate()).readers[0].deliveries
        while job.told and job.ready_at <= self.now:
            told = job.told.popleft()
            job.failure, job.ended = told.failure if told.HasField("failure") else None, told.ends_stream
            job.ended &= not job.failure
            if told.steps:
                assert told.row == job.rows
                job.rows, job.ready_at = told.stop, max(job.ready_at, self.now - TICK_SECONDS) + job.pause
                self._demand(job, row=job.rows)

    def _demand(self, job, **fields):
        self.state.client_said(job.name, pb.ClientMessage(demands=[pb.Demand(**fields)]))

    def _obey(self, name, orders):
        for task in orders.assignments:
            self.workers[name][task.executor].queue.append(task)
        self._dropped.update(orders.drop, orders.abort)
        for executor in self.workers[name]:
            for task in [task for task in executor.queue if task.ticket in self._dropped]:
                executor.queue.remove(task)
                self._after(0, lambda task=task: self._report(name, task, pb.Report(cancelled=True)))
            if (task := executor.running) and task.ticket in orders.abort:
                self._end_after(STOP_SECONDS, executor, pb.Report(cancelled=True))
            self._begin(executor)

    def _begin(self, executor):
        if executor.running or not executor.queue:
            return
        task = executor.running = executor.queue.popleft()
        job = self.jobs[task.dataset_uid]
        row = BlockId.from_key(task.block.key).part if task.HasField("block") else DESCRIBING
        job.runs[row] += 1
        result = job.work(row, executor.worker)
        if result == KILLS:
            self._after(0.01, lambda: executor.running is task and self.kill(executor.worker))
        elif isinstance(result, pb.Report):
            self._end_after(0.01, executor, result)
        elif row == DESCRIBING:
            self._end_after(result if result == HANGS else 0.01, executor, pb.Report(description=job.description))
        else:
            self._end_after(result, executor, pb.Report(outcome=pb.Outcome(rows=1, bytes=1), seconds=[result]))

    def _end_after(self, seconds, executor, report):
        task = executor.running

        def end():
            if executor.running is task:
                executor.running = None
                self._report(
                    executor.worker, task, pb.Report(cancelled=True) if task.ticket in self._dropped else report
                )

        self._after(seconds, end)

    def _report(self, worker, task, report):
        message = pb.WorkerMessage(reports=[report])
        message.reports[0].ticket = task.ticket
        self.state.worker_said(worker, message)
