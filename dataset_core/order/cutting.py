"""Sizing the blocks of upper levels by measurement, and cutting them from the stream below."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from dataset_core.errors import to_failure
from dataset_core.limits import MIB
from dataset_core.order.blocks import Block, BlockId, State, handy_rows
from dataset_core.order.cursor import Cursor, Ledger, Sink
from dataset_core.order.outline import Node
from dataset_core.order.scan import ScanCursor
from dataset_core.order.stream import Stream
from dataset_core.protos import service_pb2 as pb

B = TypeVar("B", bound=Block)
_OUTCOME, _BYTES, _ROWS = map(operator.attrgetter, ("outcome", "bytes", "rows"))

#: A block should take about this long. An executor stops one early at OVERRUN times this, or times its bytes.
BLOCK_SECONDS = 0.05
OVERRUN = 8
ROOMY_BYTES = 24 * MIB


@dataclass
class Cost:
    """What an input row of one level takes and gives, by its latest blocks."""

    seconds: float
    bytes: float
    rows: float = 1.0
    measured: bool = False

    @classmethod
    def of_sample(cls, sample: Node) -> "Cost":
        """Until it is measured, it is taken to be slow. A block that is too small costs less than one too large."""
        return cls(max(sample.row_seconds, BLOCK_SECONDS / 4096), sample.row_bytes)

    def add(self, node: Node, outcome: pb.Outcome, seconds: Sequence[float]) -> None:
        """Gathering stored rows is left out. Much of its time goes by the pieces, and a smaller block has as many."""
        input_rows, weight = outcome.input_rows, 0.5 if self.measured else 1.0
        spent = sum(seconds[1:] if node.op == "level" and node.inputs[0].has_only_blocks else seconds)
        self.seconds += weight * (spent / input_rows - self.seconds)
        self.rows += weight * (outcome.rows / input_rows - self.rows)
        self.bytes, self.measured = max(outcome.bytes / input_rows, self.bytes * (1 - weight)), True

    def add_split(self, estimate: int, rows: int) -> None:
        """On level 0, an input row is one that a split was estimated to have."""
        self.rows += (rows / estimate - self.rows) / 2

    def block_rows(
        self, stream: Stream, node: Node, most: float = math.inf, seconds: float = BLOCK_SECONDS, spare: float = 0
    ) -> int:
        """A block that consumers read holds whole batches, unless one would take far too long or too much room.

        Fewer blocks cost fewer messages, so a quick one grows into the bytes that the stores can `spare` for it.
        """
        group, batch = stream.group_rows(node), stream.share.in_rows_of(node.inputs[0]).size
        fitting = max(handy_rows(self.bytes), min(spare, ROOMY_BYTES) / max(32.0, self.bytes))
        rows = min(seconds / max(self.seconds, 1e-9), fitting, most)
        if node.inputs[0].has_blocks:  # all that it passes must be in the stores at once
            rows = min(rows, OVERRUN * handy_rows(self.bytes) / node.inputs[0].stride)
        if node.inputs[0].sizes.sequential and not node.inputs[0].stored:  # it reads a whole split in any case
            return math.ceil(node.inputs[0].sizes.block_rows / group) * group
        if node.number in stream.top_nodes and node.op == "level":
            fits = batch * self.seconds < OVERRUN**2 * BLOCK_SECONDS and batch <= OVERRUN * handy_rows(self.bytes) / 2
            if fits and self.measured and batch % group == 0:
                group = batch
            elif fits and self.measured:
                rows = max(rows, batch + group)
        return max(1, round(rows / group)) * group


@dataclass
class Cut:
    """The result of trying to cut a block."""

    rows: int  # 0 at the end of the stream, or while it is blocked
    cursor: Cursor  # after those rows
    sink: Sink
    asked: int

    @property
    def progress(self) -> State | None:
        """A later anchor for the same row, if a blocked cursor has passed much that gave none."""
        return self.cursor.state() if self.asked == 1 and len(self.cursor.context.seen) > OVERRUN else None


def _try(cursor: Cursor, rows: int, aligned: bool) -> Cut:
    sink, asked = Sink(listed=False), rows
    if aligned and isinstance(cursor, ScanCursor):
        left = cursor.rows_in_window()
        rows = left if left < 1.5 * rows else rows
    return Cut(rows and cursor.advance(rows, sink), cursor, sink, asked)


def longest(start: Callable[[], Cursor], rows: int, group: int, *, aligned: bool = False, eager: bool = True) -> Cut:
    """Up to `rows` from a new cursor. If it is blocked, whole groups before that, as long as `eager` or it failed."""
    cut, again = _try(start(), rows, aligned), False
    while cut.cursor.context.blocked and rows > 1:
        failed = cut.cursor.context.failure is not None
        fewer = min(cut.rows, rows // 2 if again else rows - 1)
        # With no rows to be had, one more try shows how far the cursor can get without giving any.
        rows, again = max(1, fewer - fewer % group or (fewer if failed else 0)), True
        if not failed and (rows < group or not eager) and cut.rows:
            break
        blocked, cut = cut, _try(start(), rows, aligned)
        if cut.rows and (cut.rows % group or not eager) and not failed:
            return blocked
    return cut


def cut_block(
    stream: Stream, place: BlockId, anchor: State | None, rows: int, ledger: Ledger, make: Callable[..., B], eager: bool
) -> tuple[B | None, Cut]:
    """The block that starts at this input row. None while the rows below are not counted yet."""
    node = stream.outline.nodes[place.node]
    group = stream.group_rows(node)

    def attempt(rows: int) -> Cut:
        return longest(lambda: stream.below(place, anchor, ledger), rows, group, aligned=node.aligned, eager=eager)

    cut = attempt(rows)
    outcomes = list(filter(None, map(_OUTCOME, cut.sink.blocks)))
    fitting = handy_rows(sum(map(_BYTES, outcomes)) / max(1, sum(map(_ROWS, outcomes))))
    if cut.rows > max(group, OVERRUN * fitting / 2):  # the rows below are far larger than those measured
        cut = attempt(max(1, int(OVERRUN * fitting / 4 / group)) * group)
    context = cut.cursor.context
    if context.blocked and not context.failure:
        return None, cut
    block = make(place, input_rows=cut.rows, anchor=anchor, seen=list(context.seen))
    if context.failure or not cut.rows:
        block.input_rows, block.outcome = (
            0,
            pb.Outcome(failure=to_failure(context.failure) if context.failure else None),
        )
        block.anchor = anchor if context.failure else cut.cursor.state()
        return block, cut
    if cut.rows == cut.asked or node.aligned:  # else it has run on to the end, unlike one that stops at the last row
        block.anchors[block.stop] = cut.cursor.state()
    if cut.rows % group:  # a group that a failure has cut short is not the one that will be there once that is mended
        if node.aligned and isinstance(cut.cursor, ScanCursor):
            failure = next((each.failure for each in outcomes if each.HasField("failure")), None)
        else:
            cut.cursor.advance(1, Sink(listed=False))
            failure = to_failure(context.failure) if context.failure else None
        block.cut_short = failure
    return block, cut


def split_block(stream: Stream, block: B, rows: int, make: Callable[..., B]) -> B:
    """Ends a block after these input rows, and returns the rest of it."""
    row = block.id.part + rows
    rest = make(
        block.id._replace(part=row),
        input_rows=block.input_rows - rows,
        anchor=stream.anchor_in(block, row),
        seen=block.seen,
        cut_short=block.cut_short,
    )
    rest.known, rest.anchors = block.known, {at: state for at, state in block.anchors.items() if at > row}
    block.input_rows, block.cut_short = rows, None
    return rest
