"""The block store: one sparse shared-memory file whose pages are reused from block to block.

The dispatcher keeps it within its budget by ordering drops. A block that is being fetched is pinned,
and its place is not reused until the last pin is gone. A reader therefore never sees bytes change,
which matters because Arrow trusts the offsets that it reads, and because a trainer may keep a view.
"""

import bisect
import contextlib
import mmap
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from dataset_core.errors import LimitError
from worker import memory

_SPARE_ADDRESSES = 64 << 30  # costs nothing until it is touched
STREAM_END_BYTES = 8


@dataclass(eq=False)
class Stored:
    offset: int
    size: int
    holds: int = 1  # the store's own, and one for each pin
    batch: pa.RecordBatch | None = None


class Store:
    """`budget` is less than was asked for if `limit`, which names a `ulimit`, leaves no room for it."""

    def __init__(self, budget: int) -> None:
        largest, self.limit = memory.largest_store()
        size = min(_whole_pages(2 * budget + _SPARE_ADDRESSES), largest - largest % mmap.PAGESIZE)
        if not size:
            raise LimitError(
                f"`{self.limit}` leaves no room for a worker's store, which is a file in memory. Raise it."
            )
        self.budget, self._size = min(budget, size // 2), size
        self.fd = memory.new_file("store")
        os.ftruncate(self.fd, size)
        self.map = mmap.mmap(self.fd, size)
        self._memory = pa.py_buffer(self.map)
        self._lock = threading.Lock()
        self._free = [(0, size)]  # sorted (start, stop)
        self._blocks: dict[int, Stored] = {}
        self._quiet_calls = self._pinned_bytes = 0
        self._frozen = False

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def can_spare_pinned(self) -> bool:
        return self._pinned_bytes <= self.budget // 4

    def reserve(self, size: int) -> Stored:
        """Takes the lowest place that fits, where the pages are likeliest to be resident already."""
        with self._lock:
            self._quiet_calls = 0
            shift = (STREAM_END_BYTES - size) % 64  # aligns the last buffer's end, and as a rule all the others
            room = _whole_pages(shift + size)
            index = next((i for i, (start, stop) in enumerate(self._free) if stop - start > room), None)
            if index is None:
                raise LimitError(
                    f"the worker's store of {self._size:,} bytes has no room for a block of {size:,}. "
                    "Raise --store-bytes, and any `ulimit -f` or `ulimit -v`."
                )
            start, stop = self._free[index]
            self._free[index] = (start + room, stop)
            return Stored(start + shift, size)

    def view(self, block: Stored) -> memoryview:
        return memoryview(self.map)[block.offset : block.offset + block.size]

    def publish(self, ticket: int, block: Stored) -> None:
        with self._lock:
            self._blocks[ticket] = block

    def drop(self, tickets: Iterable[int] | None = None) -> None:
        """Drops these blocks, or all."""
        with self._lock:
            found = [self._blocks.pop(ticket, None) for ticket in list(self._blocks if tickets is None else tickets)]
        self.release(found)

    @contextlib.contextmanager
    def pinned(self, tickets: Iterable[int], *, lending: bool = True) -> Iterator[list[Stored | None]]:
        """Only what is pinned for `lending` counts against what the store can spare."""
        with self._lock:
            blocks = [self._blocks.get(ticket) for ticket in tickets]
            size = sum(block.size for block in blocks if block and lending)
            self._pinned_bytes += size
            for block in filter(None, blocks):
                block.holds += 1
        try:
            yield blocks
        finally:
            with self._lock:
                self._pinned_bytes -= size
            self.release(blocks)

    def read(self, block: Stored) -> pa.RecordBatch:
        """A view of a pinned block."""
        if block.batch is None:
            block.batch = pa.ipc.open_stream(self._memory.slice(block.offset, block.size)).read_next_batch()
        return block.batch

    def release(self, blocks: Iterable[Stored | None]) -> None:
        with self._lock:
            for block in filter(None, blocks):
                block.holds -= 1
                if not block.holds and not self._frozen:
                    start = block.offset - block.offset % mmap.PAGESIZE
                    self._give_back(start, _whole_pages(block.offset + block.size))

    def freeze(self) -> None:
        """Reuses nothing from now on. Call it before cutting off readers, whose views outlast their pins."""
        with self._lock:
            self._frozen = True

    def shrink_if_quiet(self) -> None:
        """Call it every second: after five with no new block, free pages go back to the system."""
        with self._lock:
            self._quiet_calls += 1
            for start, stop in self._free if self._quiet_calls == 5 else ():
                self._discard(start, stop)

    def close(self) -> None:
        """The mapping goes with its last view; clients that have their own can finish copying."""
        os.close(self.fd)
        self._blocks.clear()
        del self._memory, self.map

    def _give_back(self, start: int, stop: int) -> None:
        self._discard(max(start, _whole_pages(self.budget)), stop)
        index = bisect.bisect(self._free, (start, stop))
        if index < len(self._free) and self._free[index][0] == stop:
            stop = self._free.pop(index)[1]
        if index and self._free[index - 1][1] == start:
            index -= 1
            start = self._free.pop(index)[0]
        self._free.insert(index, (start, stop))

    def _discard(self, start: int, stop: int) -> None:
        if start < stop and hasattr(mmap, "MADV_REMOVE") and hasattr(self, "map"):
            self.map.madvise(mmap.MADV_REMOVE, start, stop - start)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
