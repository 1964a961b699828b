"""Leaving word of each batch of a shared job with a worker, which tells the dispatcher if this process dies.

A report to the dispatcher may still be in this process when it is killed. What it has written to a socket is not:
the kernel sends that on. So a batch costs one system call and no round trip.
"""

import threading

from dataset_core.errors import DataServiceError
from dataset_core.transfer.routes import Routes
from dataset_core.transfer.transports import ReceiptLine


class Witness:
    """Without a line to one, a dead consumer's last batches are delivered again."""

    def __init__(self, routes: Routes, member: str) -> None:
        self._routes, self._member = routes, member
        self._line: ReceiptLine | None = None
        self._lock, self._closed = threading.Lock(), False

    def find(self, worker: str) -> None:
        """If it has none, takes this worker, which has just answered a fetch."""
        with self._lock:
            try:
                if not (self._line or self._closed):
                    self._line = self._routes.receipt_line(worker, self._member)
            except (OSError, DataServiceError):  # each try could hold up a batch for seconds
                self._closed = True
        if self._closed:
            self.close()

    def tell(self, serial: int, row: int) -> None:
        if line := self._line:
            try:
                line.write(serial, row)
            except OSError:
                self._line = None
                line.close()

    def close(self) -> None:
        """A consumer that leaves speaks for itself."""
        self._closed = True
        self.tell(0, 0)
        line, self._line = self._line, None
        if line:
            line.close()
