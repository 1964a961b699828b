"""A position in a stream of rows, and what all the cursors of one stream share."""

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dataset_core.arrays.picks import Refs
from dataset_core.order.blocks import BlockId, bundle_rows, count_parts, count_runs
from dataset_core.protos import service_pb2 as pb

State = dict[str, Any]


class Ledger(Protocol):
    """Where cursors learn about blocks. Only its implementations may wait."""

    def outcomes(self, blocks: Sequence[BlockId]) -> list[pb.Outcome]:
        """The blocks' outcomes, once all are known."""

    def peek(self, block: BlockId) -> pb.Outcome | None:
        """The block's outcome if it is known now."""

    def round_end(self, first_copy: int) -> int:
        """Under parallel_epochs, where the round of copies that starts with this one ends."""


class Counted(NamedTuple):
    block: BlockId
    outcome: pb.Outcome


class Forecast(NamedTuple):
    block: BlockId
    rows: float
    bytes: float


def expected_parts(info: pb.ScanInfo) -> list[int]:
    """The number of blocks in each split. A remainder that could not be foreseen is a block of its own."""
    size, splits = info.cut.block_rows, bundle_rows(info.split_rows, info.cut.bundle)
    return [count_parts(rows, size) if info.counted else -(-rows // size) for rows in splits]


@dataclass(eq=False)
class Context:
    ledger: Ledger
    scans: Sequence[pb.ScanInfo]
    skip_budget: int
    #: The rows in one batch for each consumer.
    step: int = 1
    skipped: int = 0
    #: Whether rows that were partly delivered before a resume are yet to be drawn again, just as they were.
    replaying: bool = False
    #: The blocks that the references handed out since the last `clear` point into.
    blocks: list[Counted] = field(default_factory=list)
    first_slots: dict[object, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.parts = list(map(expected_parts, self.scans))
        self.blocks_in = list(map(sum, self.parts))
        self.runs = [count_runs(parts, info.cut.run_blocks) for parts, info in zip(self.parts, self.scans, strict=True)]
        self.ends = [list(itertools.accumulate(runs)) for runs in self.runs]

    def first_slot(self, owner: object, blocks: list[Counted]) -> int:
        """Where these blocks, which are always the same for one owner, start in `blocks`."""
        if owner not in self.first_slots:
            self.first_slots[owner] = len(self.blocks)
            self.blocks += blocks
        return self.first_slots[owner]

    def clear(self) -> None:
        self.blocks, self.first_slots = [], {}

    def __deepcopy__(self, memo: object) -> "Context":
        return self


class Cursor(abc.ABC):
    """It moves lazily: at the end of a window it stays there until another row is asked for."""

    @abc.abstractmethod
    def advance(self, count: int, sink: list[Refs] | None) -> int:
        """Moves `count` rows on, or to the end, and says how many. References to them go to `sink`."""

    @abc.abstractmethod
    def available(self) -> int:
        """How far it can surely advance without asking the ledger."""

    def reach(self, rows: int) -> int:
        """`available`, after taking in small windows that the ledger knows already, until there are about `rows`."""
        return self.available()

    @abc.abstractmethod
    def upcoming(self) -> Iterator[Forecast]:
        """The blocks that it will probably need after those in use, in order."""

    @abc.abstractmethod
    def in_use(self) -> list[Counted]:
        """The blocks of the windows that it is part of the way through."""

    @abc.abstractmethod
    def state(self) -> State: ...

    @abc.abstractmethod
    def restore(self, state: State) -> None:
        """Moves a new cursor to a saved position."""
