"""What the state machine wants sent and stored. The shell stores first, then sends."""

from dataset_core.protos import service_pb2 as pb


class Outbox:
    """Messages to one peer merge until the shell takes them, so a busy dispatcher sends fewer."""

    def __init__(self) -> None:
        self.orders: dict[str, pb.Orders] = {}
        self.updates: dict[str, pb.ClientUpdate] = {}
        self.records: dict[tuple[str, str], bytes | None] = {}  # by (kind, key); None deletes
        self._due: dict[str, None] = {}  # workers and clients

    def to_worker(self, worker: str, *, urgent: bool = True) -> pb.Orders:
        """What is not urgent goes with the next orders that are, or at the next `flush`."""
        if urgent:
            self._due[worker] = None
        if worker not in self.orders:
            self.orders[worker] = pb.Orders()
        return self.orders[worker]

    def to_client(self, client: str) -> pb.ClientUpdate:
        self._due[client] = None
        if client not in self.updates:
            self.updates[client] = pb.ClientUpdate()
        return self.updates[client]

    def flush(self) -> None:
        self._due.update(dict.fromkeys(self.orders))

    def due(self) -> list[str]:
        """The peers whose mail is to be sent now."""
        due, self._due = list(self._due), {}
        return due
