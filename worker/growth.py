"""Telling an executor that keeps growing from one that has loaded something large."""

import contextlib
import mmap

import pyarrow as pa

from dataset_core.compute.sizes import MOST_WINDOW_BYTES
from dataset_core.limits import MIB
from dataset_core.processes import trim_heap

RISE_BYTES = 64 * MIB
MOST_RISES = 5


class Growth:
    """Counts the times that a size has reached a new height. However far it jumps, a jump counts once."""

    def __init__(self) -> None:
        self._height: int | None = None
        self._rises = 0

    def is_endless(self, size: int) -> bool:
        if self._height is None or size >= self._height + RISE_BYTES:
            self._rises += self._height is not None
            self._height = size
        return self._rises >= MOST_RISES


def own_bytes() -> int:
    """Of this process, without mapped files such as the store. 0 where the system does not say.

    Open readers and computed inputs may fill a window's worth of Arrow's memory, and would again in a new executor.
    """
    engine = min(pa.default_memory_pool().max_memory() or 0, MOST_WINDOW_BYTES)
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared, *_ = file.read(256).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE - engine
    return 0


def give_back() -> None:
    """What the allocators keep for the next block."""
    pa.default_memory_pool().release_unused()
    trim_heap()
