"""What the state machine wants sent and stored. The shell stores first, then sends."""

import math

from dataset_core.protos import service_pb2 as pb

# A message costs much the same whatever it holds. These rates bound that cost.
NEWS_PER_SECOND = 400  # to all clients together
DROPS_PER_SECOND = 50  # to all workers together; most drops ride with an assignment instead
BURST_SECONDS = 0.25


class Line:
    """Peers whose mail can wait a little. They are served in turn, and at once while there is little."""

    def __init__(self, per_second: float) -> None:
        self.peers: dict[str, None] = {}
        self._gap = 1 / per_second
        self._next = -math.inf

    @property
    def next_turn(self) -> float:
        return self._next if self.peers else math.inf

    def serve(self, now: float) -> list[str]:
        self._next = max(self._next, now - BURST_SECONDS)
        served = []
        while self.peers and self._next <= now:
            served.append(next(iter(self.peers)))
            del self.peers[served[-1]]
            self._next += self._gap
        return served


class Outbox:
    """Messages to one peer merge until the shell takes them, so a busy dispatcher sends fewer."""

    def __init__(self) -> None:
        self.orders: dict[str, pb.Orders] = {}
        self.updates: dict[str, pb.ClientUpdate] = {}
        self.records: dict[tuple[str, str], bytes | None] = {}  # by (kind, key); None deletes
        self._urgent: dict[str, None] = {}  # workers and clients
        self._news, self._drops = Line(NEWS_PER_SECOND), Line(DROPS_PER_SECOND)

    def to_worker(self, worker: str, *, urgent: bool = True) -> pb.Orders:
        (self._urgent if urgent else self._drops.peers)[worker] = None
        if worker not in self.orders:
            self.orders[worker] = pb.Orders()
        return self.orders[worker]

    def to_client(self, client: str, *, urgent: bool = True) -> pb.ClientUpdate:
        (self._urgent if urgent else self._news.peers)[client] = None
        if client not in self.updates:
            self.updates[client] = pb.ClientUpdate()
        return self.updates[client]

    def due(self, now: float) -> list[str]:
        """The peers whose mail is to be sent now."""
        urgent, self._urgent = self._urgent, {}
        for peer in urgent:
            self._news.peers.pop(peer, None)
            self._drops.peers.pop(peer, None)
        return [*urgent, *self._news.serve(now), *self._drops.serve(now)]

    @property
    def next_due(self) -> float:
        """When the mail that `due` left is to be sent."""
        return min(self._news.next_turn, self._drops.next_turn)
