"""How long a ledger's blocks take, and so how many of them to queue on an executor."""

import statistics
from collections import deque
from collections.abc import Sequence

from dispatcher.cluster import MOST_QUEUED

QUEUED_SECONDS = 0.05  # of work for each executor, to hide the time that messages take


class Pace:
    """Medians over the latest blocks, in seconds."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=15)
        self.known = False
        self.reading = self.working = self.turnaround = 0.0
        self.depth = 2

    def add(self, seconds: Sequence[float], turnaround: float, linger: float) -> None:
        """Queues also have to last while reports linger."""
        self._recent.append((sum(seconds[:1]), sum(seconds[1:]), turnaround))
        self.reading, self.working, self.turnaround = map(statistics.median_low, zip(*self._recent, strict=True))
        self.known = True
        each = self.reading + self.working + 1e-9
        self.depth = min(MOST_QUEUED, max(2, int(QUEUED_SECONDS / each)) + round(linger / each))
