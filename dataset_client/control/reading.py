"""What one iterator reads."""

from dataclasses import dataclass, replace
from typing import cast

from dataset_core.order.chunks import Chunker, Deal
from dataset_core.order.cursor import Ledger, State
from dataset_core.order.outline import Outline
from dataset_core.protos import service_pb2 as pb


@dataclass(frozen=True)
class Reading:
    outline: Outline
    scans: list[pb.ScanInfo]
    deal: Deal
    epoch: int
    start: State | None = None
    copies: bool = False  # parallel_epochs
    lease_group: str | None = None
    local: bool = False  # consumers on other hosts read other workers
    private: bool = False  # no other client reads its blocks

    def chunker(self, ledger: Ledger) -> Chunker:
        chunker = Chunker(self.outline, self.scans, ledger, self.deal, self.epoch, self.copies)
        chunker.restore(self.start)
        return chunker

    def successor(self) -> "Reading | None":
        """The next epoch, unless its blocks depend on the workers or the consumers that are there when it starts."""
        return None if self.copies or self.lease_group is not None else replace(self, epoch=self.epoch + 1, start=None)

    def check_start(self) -> None:
        """Raises CheckpointError if `start` is no position in this stream."""
        self.chunker(cast(Ledger, None))  # restoring asks nothing of the ledger
