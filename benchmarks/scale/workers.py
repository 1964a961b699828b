"""Simulated workers: each has a connection of its own and talks as `worker.link` does, but computes nothing.

    python -m benchmarks.scale.workers ADDRESS WORKERS EXECUTORS BLOCK_SECONDS

Each line on its input is answered with the figures since the last, as JSON. It exits when its input ends.
"""

import asyncio
import contextlib
import json
import os
import random
import sys
import time
import uuid
from collections import deque
from dataclasses import asdict, dataclass, field

import grpc

from dataset_core.net import rpc
from dataset_core.protos import service_pb2 as pb
from dataset_core.protos.service_pb2_grpc import DispatcherStub
from worker.link import HEARTBEAT_SECONDS, LINGER_SECONDS, linger_after

STORE_BYTES = 1 << 30  # for each executor
BLOCK_ROWS = 8192
ROW_BYTES = 1024


@dataclass
class Figures:
    sent: int = 0
    received: int = 0
    dropped: int = 0  # workers whose stream the dispatcher ended
    answers: list[float] = field(default_factory=list)  # seconds from a report to the next assignment


class Worker:
    def __init__(self, executors: int, seconds: float, figures: Figures) -> None:
        self._seconds, self._figures, self._loop = seconds, figures, asyncio.get_running_loop()
        self._queues: list[deque[int]] = [deque() for _ in range(executors)]
        self._reports: list[pb.Report] = []
        self._reported: float | None = None
        self._linger = LINGER_SECONDS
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
            if message.reports and self._reported is None:
                self._reported = time.monotonic()
            self._figures.sent += 1
            await call.write(message)

    def _obey(self, orders: pb.Orders) -> None:
        """A dropped block is finished all the same, which the dispatcher allows."""
        self._figures.received += 1
        self._linger = linger_after(orders, self._linger)
        if orders.assignments and self._reported is not None:
            self._figures.answers.append(time.monotonic() - self._reported)
            self._reported = None
        for assignment in orders.assignments:
            queue = self._queues[assignment.executor]
            queue.append(assignment.ticket)
            if len(queue) == 1:
                self._start(queue, self._loop.time())

    def _start(self, queue: deque[int], now: float) -> None:
        seconds = self._seconds * random.uniform(0.75, 1.25)
        self._loop.call_at(now + seconds, self._finish, queue, seconds, now + seconds)

    def _finish(self, queue: deque[int], seconds: float, now: float) -> None:
        outcome = pb.Outcome(rows=BLOCK_ROWS, bytes=BLOCK_ROWS * ROW_BYTES, digest=1)
        self._reports.append(pb.Report(ticket=queue.popleft(), outcome=outcome, seconds=[seconds / 8, seconds * 7 / 8]))
        if (due := self._loop.time() + (self._linger if queue else 0)) < self._timer.when():
            self._timer.cancel()
            self._timer = self._loop.call_at(due, self._send.set)
        if queue:
            self._start(queue, now)


async def simulate(address: str, count: int, executors: int, seconds: float) -> None:
    figures, credentials = Figures(), rpc.Credentials.of(None, None)
    async with asyncio.TaskGroup() as group:
        for _ in range(count):
            group.create_task(Worker(executors, seconds, figures).run(address, credentials))
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(asdict(figures)), flush=True)
            figures.sent, figures.received, figures.answers = 0, 0, []
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(simulate(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
