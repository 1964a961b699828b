"""Simulated workers: each has a connection of its own and talks as `worker.link` does, but computes nothing.

    python -m benchmarks.scale.workers ADDRESS WORKERS EXECUTORS IMAGE_SECONDS

Each line on its input is answered with the figures since the last, as JSON. It exits when its input ends.
"""

import asyncio
import contextlib
import json
import os
import random
import sys
import uuid
from collections import deque
from dataclasses import asdict, dataclass

import grpc

from benchmarks.scale import images
from dataset_core.net import rpc
from dataset_core.order.blocks import BlockId, Spans
from dataset_core.order.outline import Outline
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherStub
from worker.link import HEARTBEAT_SECONDS

STORE_BYTES = 1 << 30  # for each executor
READ_SHARE = 0.1  # of an image's time; the rest is for gathering and decoding it


class Work:
    """What the blocks of the images' pipeline give, and how long they take."""

    def __init__(self, image_seconds: float) -> None:
        self._seconds = image_seconds
        self._spans: dict[str, Spans] = {}  # by dataset

    def load(self, record: pb.Dataset) -> None:
        if record.uid not in self._spans:
            scan = Outline.from_json(record.description.outline).nodes[0]
            self._spans[record.uid] = Spans(scan, record.description.scans[0])

    def report(self, assignment: pb.Assignment) -> pb.Report:
        if rows := assignment.block.input_rows:
            outcome, share = pb.Outcome(rows=rows, input_rows=rows, bytes=rows * images.DECODED_BYTES), 1 - READ_SHARE
        else:
            spans, block = self._spans[assignment.dataset_uid], BlockId.from_key(assignment.block.key)
            rows, last = len(spans.rows_of(block)), block.part + 1 == spans.parts[block.split]
            outcome, share = pb.Outcome(rows=rows, last=last, bytes=rows * images.ENCODED_BYTES), READ_SHARE
        seconds = rows * share * self._seconds * random.uniform(0.75, 1.25)
        return pb.Report(ticket=assignment.ticket, outcome=outcome, seconds=[0.0, seconds])


@dataclass
class Figures:
    messages: int = 0
    dropped: int = 0  # workers whose stream the dispatcher ended


class Worker:
    def __init__(self, executors: int, work: Work, figures: Figures) -> None:
        self._work, self._figures, self._loop = work, figures, asyncio.get_running_loop()
        self._queues: list[deque[pb.Report]] = [deque() for _ in range(executors)]
        self._reports: list[pb.Report] = []
        self._linger = 0.0
        self._send = asyncio.Event()
        self._timer = self._loop.call_later(random.uniform(0, HEARTBEAT_SECONDS), self._send.set)

    async def run(self, address: str, credentials: rpc.Credentials) -> None:
        info = pb.WorkerInfo(id=uuid.uuid4().hex, address="127.0.0.1:0", host=uuid.uuid4().hex, grpc=True)
        info.executors, info.store_bytes = len(self._queues), len(self._queues) * STORE_BYTES
        async with grpc.aio.insecure_channel(address, rpc.channel_options()) as channel:
            call = DispatcherStub(channel).Work(metadata=credentials.metadata)
            await call.write(pb.WorkerMessage(hello=info))
            talking = asyncio.create_task(self._talk(call))
            with contextlib.suppress(grpc.RpcError):
                async for orders in call:
                    self._obey(orders)
            self._figures.dropped += 1
            talking.cancel()

    async def _talk(self, call: grpc.aio.StreamStreamCall) -> None:
        while await self._send.wait():
            self._send.clear()
            message, self._reports = pb.WorkerMessage(reports=self._reports), []
            self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._send.set)
            self._figures.messages += 1
            await call.write(message)

    def _obey(self, orders: pb.Orders) -> None:
        """A dropped block is finished all the same, which the dispatcher allows."""
        self._figures.messages += 1
        self._linger = orders.linger_seconds if orders.assignments else self._linger
        for record in orders.datasets:
            self._work.load(record)
        for assignment in orders.assignments:
            queue = self._queues[assignment.executor]
            queue.append(self._work.report(assignment))
            if len(queue) == 1:
                self._start(queue, self._loop.time())

    def _start(self, queue: deque[pb.Report], now: float) -> None:
        end = now + queue[0].seconds[0]
        self._loop.call_at(end, self._finish, queue, end)

    def _finish(self, queue: deque[pb.Report], now: float) -> None:
        self._reports.append(queue.popleft())
        if (due := self._loop.time() + (self._linger if queue else 0)) < self._timer.when():
            self._timer.cancel()
            self._timer = self._loop.call_at(due, self._send.set)
        if queue:
            self._start(queue, now)


async def simulate(address: str, count: int, executors: int, seconds: float) -> None:
    work, figures, credentials = Work(seconds), Figures(), rpc.Credentials.of(None, None)
    async with asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(Worker(executors, work, figures).run(address, credentials))
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(asdict(figures)), flush=True)
            figures.messages = 0
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(simulate(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
