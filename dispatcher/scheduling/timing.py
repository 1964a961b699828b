"""How long a ledger's blocks take, and so how many to queue on an executor and how long their reports may wait.

They wait because waking three processes for one block costs milliseconds, and a large cluster would keep its
dispatcher busy with nothing else.
"""

import math
import statistics
from collections import deque

from dataset_core.order.cutting import BLOCK_SECONDS, OVERRUN

MOST_QUEUED = 32
REPORTS_PER_SECOND = 1000  # messages that a large cluster aims for
LATE_FACTOR = 4  # a task is late when it has taken this many times what others did
GRACE_SECONDS = 2.0  # no task is stopped sooner
STUCK_SECONDS = 10.0  # with nothing to compare it with, a task is late after this


def block_seconds(executors: int) -> float:
    """How long an upper block should take. Each costs the dispatcher the same, so a large cluster gets larger ones."""
    return min(max(BLOCK_SECONDS, executors / REPORTS_PER_SECOND), OVERRUN * BLOCK_SECONDS)


def long_seconds(executors: int) -> float:
    """A block that takes longer than this is long. Most stop early before they do."""
    return OVERRUN * block_seconds(executors)


class Timing:
    """Over the latest blocks, in seconds."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque(maxlen=15)  # turnarounds
        self._count = 0
        self._since = math.inf
        self._linger = self._each = self.turnaround = 0.0
        self.known = False
        self._by_level: dict[int, float] = {}
        self.depth = 2  # blocks to queue on an executor
        self.ahead = 4  # and to look ahead for it. Many quick ones on one level are no reason for as many on another

    def add(self, level: int, seconds: float, began: float, now: float, workers: int) -> None:
        self._recent.append(now - began)
        # Levels finish in bursts, which are longer on more workers. The look-ahead must not swing with them.
        self._count = min(self._count + 1, len(self._recent) * workers)
        self._each += (seconds + 1e-9 - self._each) / self._count
        self.turnaround = statistics.median_low(self._recent)
        self.known, self._since = True, min(self._since, now)
        # A tenth of the stream's age at most, so that its first batch does not wait.
        self._linger = min(max(2 * BLOCK_SECONDS, workers / REPORTS_PER_SECOND), (now - self._since) / 10)
        mean = self._by_level.get(level, seconds)
        self._by_level[level] = mean + (seconds + 1e-9 - mean) / self._count
        self.depth, self.ahead = self._depth_for(self._each), self._depth_for(max(self._by_level.values())) + 2

    def _depth_for(self, each: float) -> int:
        return min(MOST_QUEUED, max(2, int(BLOCK_SECONDS / each)) + round(self._linger / each))

    @property
    def each(self) -> float:
        return self._each or BLOCK_SECONDS

    def linger(self, queued: float = math.inf) -> float:
        """How long a report may wait. A worker's must not leave an executor idle that has this many blocks."""
        work = queued * self.each
        return max(0.0, min(self._linger, work - max(2 * self._each, min(BLOCK_SECONDS, work / 2))))
