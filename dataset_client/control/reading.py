"""What one iterator reads."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dataset_core.order.blocks import State, handy_rows
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive


@dataclass(frozen=True)
class Reading:
    stream: Stream
    epoch: int
    start: State | None = None
    lease_group: str | None = None
    local: bool = False  # consumers on other hosts read other workers
    private: bool = False  # no other client reads its blocks

    @functools.cached_property
    def step(self) -> int:
        """In rows of the stream."""
        return self.stream.share.in_rows_of(self.stream.outline.root).step

    @property
    def first_row(self) -> int:
        return int(self.start["row"]) if self.start else 0

    @property
    def origin(self) -> int:
        return derive(json.dumps(self.start, sort_keys=True))

    def message(self, position: State | None, rounds: Mapping[int, int]) -> pb.Start:
        anchor = pb.Anchor(row=position["row"], cursor=json.dumps(position["cursor"])) if position else pb.Anchor()
        outline = self.stream.outline.to_json()
        return pb.Start(outline=outline, anchor=anchor, origin=self.origin, rounds=rounds, **vars(self.stream.share))

    def first_lease(self) -> pb.LeaseRequest | None:
        share = self.stream.share
        terms = f"batches of {share.size} ({share.remainder}) from row {self.first_row} [{self.origin:x}]"
        return None if self.lease_group is None else pb.LeaseRequest(group=self.lease_group, terms=terms)

    @functools.cached_property
    def most_lease_steps(self) -> int:
        """Leases grow to about a block, but stay a small part of the epoch so that consumers finish together."""
        stream, nodes = self.stream, self.stream.outline.nodes
        rows = handy_rows(max(nodes[number].row_bytes for number in stream.top_nodes))
        if self.local:  # a window that two hosts' leases share is computed on both
            rows = max(16 * rows, *(4 * node.window_rows for node in nodes))
        steps = rows / stream.share.size
        if not self.lease_group:
            steps = min(steps, stream.estimate(stream.outline.root) / self.step / 32)
        return max(1, int(steps))

    def successor(self) -> "Reading | None":
        """The next epoch, unless its blocks depend on the workers or the consumers that are there when it starts."""
        depends = self.stream.copies or self.lease_group is not None
        return None if depends else replace(self, epoch=self.epoch + 1, start=None)
