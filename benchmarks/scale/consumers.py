"""Simulated consumers: the real session, follower and cursor, which step over rows instead of fetching them.

    python -m benchmarks.scale.consumers ADDRESS CONSUMERS private|coordinated indexed|sequential

Each line on its input is answered with the figures since the last, as JSON. It exits when its input ends.
"""

import json
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

from benchmarks.scale.workers import BLOCK_ROWS, ROW_BYTES
from dataset_client.control.connection import Connection
from dataset_client.control.reading import Reading
from dataset_client.control.session import Session
from dataset_client.registration import connect
from dataset_core.order.chunks import Deal
from dataset_core.order.outline import Batching, Node, Outline
from dataset_core.protos import service_pb2 as pb

WINDOW_BLOCKS = 32
SPLITS = 4096
SPLIT_BLOCKS = 16
OUTLINE = Outline(Node("repeat", None, (Node("scan", 0),)), Batching(64, False, "drop"))


def dataset(sequential: bool) -> pb.Dataset:
    """Endless, shuffled and filtered, so that a cursor needs the count of every block."""
    cut = pb.Cut(
        block_rows=BLOCK_ROWS,
        window_blocks=WINDOW_BLOCKS,
        sequential=sequential,
        open_splits=WINDOW_BLOCKS * sequential,
    )
    scan = pb.ScanInfo(split_rows=[SPLIT_BLOCKS * BLOCK_ROWS] * SPLITS, counted=True, row_bytes=ROW_BYTES, cut=cut)
    scan.expansion, scan.stages[:] = 1, ["read", "filter"]
    return pb.Dataset(uid=uuid.uuid4().hex, outline=OUTLINE.to_json(), description=pb.Description(scans=[scan]))


def in_background(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


class Streams:
    """Stands in for a connection's stub, and repeats the session's messages on further connections.

    Coordinated consumers all walk the whole stream and so say the same, and one machine cannot run a pod's
    cursors. The dispatcher serves each connection in full; only the first one's updates are acted on.
    """

    def __init__(self, connections: list[Connection]) -> None:
        self._connections, self._reads = connections, [each.stub.Read for each in connections]
        self.sent = self.received = self.opened = 0
        self.told = [0] * len(connections)  # bytes of locations

    def Read(self, messages: Iterator[pb.ClientMessage], metadata: Any) -> Iterator[pb.ClientUpdate]:
        self.opened += 1
        queues: list[SimpleQueue[pb.ClientMessage]] = [SimpleQueue() for _ in self._reads]
        calls = [
            read(iter(queue.get, None), metadata=metadata) for read, queue in zip(self._reads, queues, strict=True)
        ]
        opening = next(messages)
        for queue in queues:
            queue.put(pb.ClientMessage(open=opening.open))
            opening.open.client = uuid.uuid4().hex
        in_background(self._repeat, messages, queues)
        for index, call in enumerate(calls[1:], 1):
            in_background(all, map(bool, self._count(index, call)))
        return self._count(0, calls[0])

    def _repeat(self, messages: Iterator[pb.ClientMessage], queues: list[SimpleQueue[pb.ClientMessage]]) -> None:
        for message in messages:
            self.sent += len(queues)
            for queue in queues:
                queue.put(message)

    def _count(self, index: int, updates: Iterator[pb.ClientUpdate]) -> Iterator[pb.ClientUpdate]:
        for update in updates:
            self.received += 1
            self.told[index] += sum(len(news.locations) for news in update.readers.values())
            yield update


class Consumer:
    """A trainer that never lags. With `copies` above one it stands for all the consumers of a coordinated job."""

    def __init__(self, address: str, record: pb.Dataset, copies: int) -> None:
        connections = [connect(address) for _ in range(copies)]
        self.streams = connections[0].stub = Streams(connections)
        settings = pb.JobSettings(processing_mode=pb.DYNAMIC, target_workers="AUTO", endless=True)
        opening = pb.Open(client=uuid.uuid4().hex, dataset_uid=record.uid, settings=settings, host=uuid.uuid4().hex)
        if copies > 1:
            opening.job_name, opening.settings.num_consumers = "pod", copies
        self._session = Session(connections[0], record, opening, None, lambda _: None)
        self._reading = Reading(OUTLINE, list(record.description.scans), Deal.of(OUTLINE, 0, copies), 0)
        self.blocks = 0

    def walk(self) -> None:
        chunker = self._session.follow(self._reading).chunker
        while True:
            with self._session.lock:
                chunker.skip_to(chunker.row + WINDOW_BLOCKS * BLOCK_ROWS)
            self.blocks += WINDOW_BLOCKS


def simulate(address: str, count: int, job: str, layout: str) -> None:
    record = dataset(layout == "sequential")
    with connect(address) as connection:
        connection.register(record)
    consumers = [Consumer(address, record, copies) for copies in ([1] * count if job == "private" else [count])]
    for consumer in consumers:
        in_background(consumer.walk)
    while sys.stdin.readline():
        streams = [each.streams for each in consumers]
        figures = {
            "blocks": sum(each.blocks for each in consumers),
            "told": [size for each in streams for size in each.told],
            "sent": sum(each.sent for each in streams),
            "received": sum(each.received for each in streams),
            "dropped": sum(max(0, each.opened - 1) for each in streams),
        }
        print(json.dumps(figures), flush=True)
        for each in consumers:
            each.blocks = each.streams.sent = each.streams.received = 0
            each.streams.told = [0] * len(each.streams.told)
    os._exit(0)


if __name__ == "__main__":
    simulate(sys.argv[1], int(sys.argv[2]), sys.argv[3], sys.argv[4])
