"""Waits that say what they are waiting for, and that end."""

import logging
import time

from dataset_core.errors import DeadlineError

FIRST_LOG_SECONDS = 5.0
BRIEF_SECONDS = 2.0  # a wait for what one can do without: a goodbye, a figure, or the end of a killed process
FIRST_PAUSE_SECONDS = 0.05  # before a failed call is made again; later pauses are longer

_log = logging.getLogger("dataset_service")


class Wait:
    """Call `check` about once a second while waiting."""

    def __init__(self, timeout: float, setting: str = "timeout") -> None:
        self._timeout, self._setting = timeout, setting
        self._began = self._progressed = time.monotonic()
        self._next_log = FIRST_LOG_SECONDS

    def extend(self) -> None:
        """Something has moved, so the deadline starts again."""
        self._progressed = time.monotonic()

    @property
    def remaining(self) -> float:
        return max(0.0, self._timeout - (time.monotonic() - self._progressed))

    def check(self, cause: str) -> None:
        waited = time.monotonic() - self._began
        if not self.remaining:
            raise DeadlineError(f"gave up after {self._timeout:g} s ({self._setting}) waiting for {cause}")
        if waited >= self._next_log:
            _log.warning("Waiting %.0f s so far for %s", waited, cause)
            self._next_log = waited + min(2 * waited, 60)
