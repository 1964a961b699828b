"""Simulated consumers: the real session and reader, which say that they have fetched each batch without doing so.

    python -m benchmarks.scale.consumers ADDRESS CONSUMERS private|coordinated

Each line on its input is answered with the figures since the last, as JSON. It exits when its input ends.
"""

import json
import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

from benchmarks.scale import images
from dataset_client.control.reading import Reading
from dataset_client.control.session import Session
from dataset_client.registration import connect
from dataset_core.order.outline import Outline, Share
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dataset_core.waiting import Wait

JOIN_SECONDS = 60


def ranges_per_batch(told: pb.Delivery, batch_rows: int) -> Iterator[int]:
    """How many ranges each batch of a delivery is put together from."""
    ranges = rows = 0
    for part in told.ranges:
        for _ in range(part.count):
            ranges, rows = ranges + 1, rows + part.rows
            if rows >= batch_rows:
                yield ranges
                ranges = rows = 0


class Consumer:
    """A trainer that never lags, with a connection of its own. With `consumers` above one, its job is coordinated."""

    def __init__(self, address: str, record: pb.Dataset, index: int, consumers: int) -> None:
        self.batches: Counter[int] = Counter()  # by their number of ranges
        self.messages = self.opened = 0
        connection, outline = connect(address), Outline.from_json(record.description.outline)
        self._read, connection.stub.Read = connection.stub.Read, self._counted_read
        settings = pb.JobSettings(processing_mode=pb.DYNAMIC, target_workers="AUTO", endless=True)
        opening = pb.Open(client=uuid.uuid4().hex, dataset_uid=record.uid, settings=settings, host=uuid.uuid4().hex)
        if consumers > 1:
            opening.job_name, opening.settings.num_consumers = "pod", consumers
        self._session = Session(connection, record, opening, None, lambda _: None)
        stream = Stream(outline, record.description.scans, Share.of(outline.batching, index, consumers))
        self._reading = Reading(stream, 0, private=consumers == 1)

    def await_job(self) -> None:
        session = self._session
        session.await_state(lambda: not session.outage, Wait(JOIN_SECONDS), lambda: session.outage or "")

    def run(self) -> None:
        reader = self._session.follow(self._reading)
        while True:
            with self._session.lock:
                chunk = reader.next_chunk()
                if not chunk.steps:
                    raise RuntimeError(f"an endless stream has ended: {chunk.told.failure}")
                self.batches.update(ranges_per_batch(chunk.told, images.BATCH_ROWS))
                reader.fetched(chunk)

    def _counted_read(self, messages: Iterator[pb.ClientMessage], metadata: Any) -> Iterator[pb.ClientUpdate]:
        self.opened += 1
        return map(self._count, self._read(map(self._count, messages), metadata=metadata))

    def _count(self, message: Any) -> Any:
        self.messages += 1
        return message


def _die(failure: Any) -> None:
    """Figures from fewer consumers than were asked for would be wrong."""
    threading.__excepthook__(failure)
    os._exit(1)


def simulate(address: str, count: int, job: str) -> None:
    sys.setswitchinterval(0.5)  # each of a thousand threads that waits for the GIL wakes this often
    record, threading.excepthook = images.described(), _die
    with connect(address) as connection:
        connection.register(record)
    places = [(0, 1) if job == "private" else (index, count) for index in range(count)]
    consumers = [Consumer(address, record, *place) for place in places]
    for consumer in consumers:  # a pod's hosts start their first step together
        consumer.await_job()
    for consumer in consumers:
        threading.Thread(target=consumer.run, daemon=True).start()
    while sys.stdin.readline():
        batches, messages = [], 0
        for each in consumers:  # without their locks, which would take seconds on a busy core
            counted, each.batches = each.batches, Counter()
            messages, each.messages = messages + each.messages, 0
            batches.append(counted.copy())
        figures = {
            "batches": [each.total() for each in batches],
            "by_ranges": sum(batches, Counter()),
            "messages": messages,
            "dropped": sum(max(0, each.opened - 1) for each in consumers),
        }
        print(json.dumps(figures), flush=True)
    os._exit(0)


if __name__ == "__main__":
    simulate(sys.argv[1], int(sys.argv[2]), sys.argv[3])
