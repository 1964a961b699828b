"""How long a ledger's blocks take, and so how many to queue on an executor and how long their reports may wait."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from dispatcher.scheduling.cluster import MOST_QUEUED

QUEUED_SECONDS = 0.05  # of work for each executor, to hide the time that messages take
# Waking three processes for one block costs milliseconds, so reports wait for each other once a stream is under way.
STEADY_LINGER_SECONDS = 0.1
LINGER_SHARE_OF_AGE = 0.1


class Pace:
    """Medians over the latest blocks, in seconds."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=15)
        self._since = math.inf
        self._linger = self._least_linger = 0.0
        self.known = False
        self.reading = self.working = self.turnaround = 0.0
        self.depth = 2

    def add(self, seconds: Sequence[float], began: float, now: float, least_linger: float) -> None:
        """Queues also have to last while reports linger."""
        self._recent.append((sum(seconds[:1]), sum(seconds[1:]), now - began))
        self.reading, self.working, self.turnaround = map(statistics.median_low, zip(*self._recent, strict=True))
        self.known, self._since = True, min(self._since, now)
        self._least_linger = least_linger
        self._linger = max(least_linger, min(STEADY_LINGER_SECONDS, LINGER_SHARE_OF_AGE * (now - self._since)))
        each = self.reading + self.working + 1e-9
        self.depth = min(MOST_QUEUED, max(2, int(QUEUED_SECONDS / each)) + round(self._linger / each))

    def linger(self, queued: int) -> float:
        """How long a report may wait while an executor has this many blocks, without leaving it idle.

        In a large cluster, the dispatcher's core matters more than a short idle spell.
        """
        each = self.reading + self.working
        spare = queued * each - max(2 * each, min(QUEUED_SECONDS, queued * each / 2))
        return max(self._least_linger if queued > 2 else 0.0, min(self._linger, spare))
