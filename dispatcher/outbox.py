"""What the state machine wants sent and stored. The shell stores first, then sends."""

from dataset_core.protos import service_pb2 as pb


class Outbox:
    """Messages to one peer merge until the shell takes them, so a busy dispatcher sends fewer."""

    def __init__(self) -> None:
        self.orders: dict[str, pb.Orders] = {}
        self.updates: dict[str, pb.ClientUpdate] = {}
        self.touched: set[str] = set()  # workers and clients with new mail
        self.records: dict[tuple[str, str], bytes | None] = {}  # by (kind, key); None deletes

    def to_worker(self, worker: str) -> pb.Orders:
        self.touched.add(worker)
        if worker not in self.orders:
            self.orders[worker] = pb.Orders()
        return self.orders[worker]

    def to_client(self, client: str) -> pb.ClientUpdate:
        self.touched.add(client)
        if client not in self.updates:
            self.updates[client] = pb.ClientUpdate()
        return self.updates[client]
