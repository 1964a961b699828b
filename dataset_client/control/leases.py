"""Reading the ranges of the stream that the dispatcher deals to one consumer of a shared job."""

import json
from collections.abc import Callable

from dataset_client.control.reading import Reading
from dataset_core.order.chunks import Chunk, Chunker
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive


class Leases:
    def __init__(self, reading: Reading, chunker: Chunker, ask: Callable[[Callable[[], object]], None]) -> None:
        self._reading, self._chunker, self._deal, self._ask = reading, chunker, reading.deal, ask
        origin = derive(json.dumps(reading.start, sort_keys=True))
        terms = f"batches of {self._deal.size} ({self._deal.remainder}) from row {self._chunker.row} [{origin:x}]"
        self.request = pb.LeaseRequest(group=reading.lease_group or "", terms=terms, anchor=self._anchor())
        self.answer: pb.Lease | None = None
        self.contiguous = True  # whether it has had every row so far
        self._lease = pb.Lease()
        self._leases_of: dict[Chunk, pb.Lease] = {}
        self._steps = 1

    def next_chunk(self) -> Chunk | None:
        chunker = self._chunker
        while chunker.row < self._lease.stop or self._renew():
            chunk = chunker.next(self._lease.stop) if chunker.row >= self._lease.start else None
            if chunk:
                self._leases_of[chunk] = self._lease
                return chunk
            self.request.end, self._lease = chunker.row, pb.Lease()
        return None

    def delivered(self, chunk: Chunk, steps: int) -> None:
        lease = self._leases_of.pop(chunk)
        self.request.done_serial = lease.serial
        self.request.done_rows = chunk.start_row + steps * self._deal.size - lease.start

    def horizon(self) -> float:
        """How many rows of the lease lie beyond the cursor's window."""
        return self._lease.stop - max(self._chunker.row, self._lease.start) - self._chunker.cursor.available()

    def _anchor(self) -> pb.Anchor:
        return pb.Anchor(row=self._chunker.row, cursor=json.dumps(self._chunker.state()))

    def _renew(self) -> bool:
        chunker, request = self._chunker, self.request
        request.serial += 1
        request.rows, self._steps = self._steps * self._deal.size, min(2 * self._steps, self._most_steps())
        request.anchor.CopyFrom(self._anchor())
        self.answer = None
        self._ask(lambda: self.answer is not None)
        lease = self._lease = self.answer or pb.Lease()
        if lease.start == lease.stop:
            return False
        self.contiguous &= lease.start == chunker.row
        if not lease.anchor.row - chunker.cursor.available() <= chunker.row <= lease.start:
            chunker.restore(json.loads(lease.anchor.cursor))
        chunker.skip_to(lease.start)
        return True

    def _most_steps(self) -> int:
        """Leases grow to a chunk, but stay a small part of the epoch so that consumers finish together."""
        scans = self._reading.scans
        most: float = self._chunker.chunk_steps
        if self._reading.local:  # a block that two hosts' leases share is computed on both
            most = max(info.cut.block_rows * info.expansion * max(16, 4 * info.cut.window_blocks) for info in scans)
            most /= self._deal.size
        if not (self._reading.outline.root.endless or self.request.group):
            most = min(most, sum(sum(info.split_rows) * info.expansion for info in scans) / self._deal.size / 32)
        return max(1, int(most))
