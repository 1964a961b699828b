"""A position in a stream of rows, and what the cursors of one stream share.

Cursors work from the blocks' counts and never wait. One that cannot go on comes up short and says why in its
context. It may then have drawn unevenly on its inputs, so its caller starts again from a saved state.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dataset_core.errors import DataServiceError
from dataset_core.order.blocks import Block, BlockId, State
from dataset_core.order.outline import Node, Outline, Share
from dataset_core.order.permutations import ROW_BITS, Refs
from dataset_core.protos import service_pb2 as pb

if TYPE_CHECKING:
    from dataset_core.order.editions import AllSpans


class Ledger(Protocol):
    """Where cursors learn about blocks. One without an outcome is not computed yet."""

    def blocks(self, ids: Sequence[BlockId]) -> Sequence[Block]:
        """Blocks of level 0."""

    def block_at(self, place: BlockId, anchor: Callable[[], State | None]) -> Block | None:
        """The upper block that has this input row. `anchor` gives the state of the cursor below at that row."""

    def round_end(self, first_copy: int) -> int | None:
        """Under parallel_epochs, where the round of copies that starts with this one ends."""


@dataclass
class Need:
    """How much of a stream to have computed ahead."""

    rows: float  # at least these,
    blocks: float  # and enough blocks to keep executors busy,
    bytes: float  # as far as they fit;
    most: float = math.inf  # but no more rows than will be read
    share: float = 1.0  # of the job's executors and stores

    @property
    def met(self) -> bool:
        return self.most <= 0 or self.bytes <= 0 or (self.rows <= 0 and self.blocks <= 0)

    def cover(self, rows: float, size: float = 0, blocks: int = 0) -> None:
        self.rows, self.most = self.rows - rows, self.most - rows
        self.bytes, self.blocks = self.bytes - size, self.blocks - blocks


class Planner(Protocol):
    """Where cursors ask for the blocks that they will need."""

    def need(self, rows: float, most: float, share: float) -> Need: ...

    def stretch(self, scan: Node) -> float:
        """How many times their estimates the latest splits of an uncounted source have been, if they were longer."""

    def want(self, block: BlockId, need: Need | None) -> Block | None:
        """Asks for a block of level 0, unless `need` is met and it is not under way."""

    def want_level(self, place: BlockId, anchor: Callable[[], State | None], need: Need) -> None:
        """Asks for upper blocks from this input row on."""


class Stream(Protocol):
    """What an epoch's order is worked out from."""

    outline: Outline
    scans: Sequence[pb.ScanInfo]
    share: Share

    def spans(self, node: Node) -> "AllSpans": ...

    def group_rows(self, node: Node) -> int: ...

    def remember(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any: ...

    def below(self, place: BlockId, anchor: State | None, ledger: Ledger) -> "Cursor": ...

    def anchor_in(self, block: Block, row: int) -> State: ...


@dataclass(eq=False)
class Context:
    stream: Stream
    ledger: Ledger
    seen: dict[Block, None] = field(default_factory=dict)
    blocked: bool = False
    failure: DataServiceError | None = None  # if None while blocked, an outcome is not known yet
    era: float = math.inf  # the latest, unless rows of an earlier one are being drawn again

    @contextlib.contextmanager
    def back_in(self, era: int) -> Iterator[None]:
        outer, self.era = self.era, min(era, self.era)
        try:
            yield
        finally:
            self.era = outer

    def fail(self, error: DataServiceError) -> None:
        self.blocked, self.failure = True, error

    def charge(self, skipped: int, example: str) -> bool:
        """Whether `skip_errors` allows this many. If not, the stream fails."""
        if skipped > (budget := self.stream.outline.skip_budget):
            self.fail(
                DataServiceError(
                    f"{skipped} bad rows are more than skip_errors({budget}) allows. "
                    f"Mend them or raise the budget. One of them: {example}"
                )
            )
        return skipped <= budget


@dataclass(eq=False)
class Sink:
    """The rows that a cursor passes. Each is its block's number here and its row there, in one integer.

    Unless they are `listed`, `parts` only has the ranges, and nothing is done for each row.
    """

    listed: bool
    blocks: dict[Block, int] = field(default_factory=dict)
    parts: list[range | Refs] = field(default_factory=list)

    def base(self, block: Block) -> int:
        return self.blocks.setdefault(block, len(self.blocks)) << ROW_BITS

    def branch(self) -> "Sink":
        """For rows that are rearranged before they come here."""
        return Sink(self.listed, self.blocks)

    def refs(self, places: NDArray[np.int64] | None = None) -> Refs:
        """All of them, or those at some places."""
        ranges = [part for part in self.parts if isinstance(part, range)]
        if places is not None and len(ranges) == len(self.parts):
            starts = np.cumsum([0, *map(len, ranges)])
            shifts = np.array([part.start for part in ranges], np.int64) - starts[:-1]
            refs: Refs = places + shifts.take(_ranges_of(places, starts))
            return refs
        arrays = [np.arange(part.start, part.stop) if isinstance(part, range) else part for part in self.parts]
        refs = arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0, np.int64), *arrays])
        return refs if places is None else refs[places]


def _ranges_of(places: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[np.intp]:
    """Which range has each place. Searching in a random order is slow, so most are looked up by their high bits."""
    bits = (8 * int(starts[-1]) // max(1, len(places))).bit_length()
    found = starts[1:].searchsorted(np.arange(0, starts[-1] + 1, 1 << bits), side="right").take(places >> bits)
    beyond = np.flatnonzero(places >= starts[1:].take(found))
    found[beyond] = starts[1:].searchsorted(places[beyond], side="right")
    return found


class Cursor(abc.ABC):
    def __init__(self, context: Context) -> None:
        self.context = context

    @abc.abstractmethod
    def advance(self, count: int, sink: Sink | None) -> int:
        """Moves `count` rows on, or as far as it can, and says how many. Without a sink, nobody will read them."""

    @abc.abstractmethod
    def prepare(self, need: Need, planner: Planner) -> None:
        """Asks for the blocks ahead of a cursor that has not moved. `need` stays unmet if the stream ends first."""

    @abc.abstractmethod
    def state(self) -> State:
        """Plain JSON values, which do not depend on how upper blocks were sized."""

    @abc.abstractmethod
    def restore(self, state: State) -> None:
        """Moves a new cursor to a saved position. It asks nothing of the ledger."""


def tally(state: object, name: str) -> int:
    """The sum of one counter over a tree of states."""
    if isinstance(state, list):
        return sum(tally(each, name) for each in state)
    if not isinstance(state, dict):
        return 0
    return int(state.get(name) or 0) + tally(state.get("of") or state.get("cursor"), name)
