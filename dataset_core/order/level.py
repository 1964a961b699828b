"""The cursor of a level above 0.

Its position is a group of the level's input, and a number of that group's output rows. Blocks hold whole groups,
so the position is the same however they were sized.
"""

import bisect

import numpy as np
from numpy.typing import NDArray

from dataset_core.errors import from_failure
from dataset_core.order.blocks import Block, BlockId, State
from dataset_core.order.cursor import Context, Cursor, Need, Planner, Sink
from dataset_core.order.outline import Node
from dataset_core.order.scan import ScanCursor, changed_survivors
from dataset_core.order.series import is_empty_for_good
from dataset_core.protos import service_pb2 as pb


class _Groups:
    """Where a block's groups end among its output rows. An outcome lists none if each row gave one."""

    def __init__(self, outcome: pb.Outcome, size: int) -> None:
        self.outcome, self._size, self.failed = outcome, size, outcome.HasField("failure")
        self._ends: NDArray[np.int64] | None = None
        if outcome.group_counts or self.failed:
            self._ends = np.append(0, np.frombuffer(outcome.group_counts, "<u4").cumsum(dtype=np.int64))

    def start(self, group: int) -> int:
        rows = group * self._size if self._ends is None else self._ends[min(group, len(self._ends) - 1)]
        return min(int(rows), self.outcome.rows)

    def after(self, rows: int) -> int:
        """The group that a cursor is in, or before, when it has passed this many rows."""
        group = (rows - 1) // self._size if self._ends is None else int(self._ends.searchsorted(rows)) - 1
        return group + (self.start(group + 1) == rows and not self.is_unfinished(group))

    def is_unfinished(self, group: int) -> bool:
        return self.failed and self._ends is not None and group >= len(self._ends) - 2

    def digest(self, group: int) -> str | None:
        return (
            None if self.is_unfinished(group) else self.outcome.group_digests[4 * group : 4 * group + 4].hex() or None
        )

    def skipped_before(self, row: int) -> int:
        return bisect.bisect_left(self.outcome.skipped_at, row)


class LevelCursor(Cursor):
    def __init__(self, context: Context, node: Node, copy: int, lap: int) -> None:
        super().__init__(context)
        self._node, self._name, self._size = node, (node.number, copy, lap, 0), context.stream.group_rows(node)
        self.row = 0  # of the input, at the start of the current group
        self.within = 0
        self._skipped = 0  # before the current group
        self._empty = 0  # input rows since the last that gave any
        self._digest: str | None = None
        self._anchor: State | None = None  # at `row`, unless there is a block to tell
        self._block: Block | None = None
        self._groups: _Groups | None = None  # None until it is in a block that has rows left

    def advance(self, count: int, sink: Sink | None) -> int:
        if sink is None and self._node.exact and self._node.op == "level":
            return self._pass_over(count)
        moved = 0
        while moved < count and (groups := self._groups or self._enter()):
            assert self._block is not None
            block, outcome = self._block, groups.outcome
            at = groups.start(self._group) + self.within
            if step := min(count - moved, outcome.rows - at):
                group = groups.after(at + step)
                if not self._move_to(group, at + step - groups.start(group)):
                    break
                if sink is not None:
                    sink.parts.append(range(sink.base(block) + at, sink.base(block) + at + step))
                moved, self._empty = moved + step, 0
            elif groups.failed:
                self.context.fail(from_failure(outcome.failure))
                break
            else:
                self._empty += block.stop - self.row
                if not self._move_to(block.input_rows, 0):
                    break
                self._groups = None
                if self._node.op == "passes" and is_empty_for_good(self.context, self._node, self._empty):
                    break
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        need.cover(-self.within)
        planner.want_level(self._place, self._state_below, need)

    def state(self) -> State:
        digest = self._groups.digest(self._group) if self._groups else self._digest
        state = {"row": self.row, "within": self.within, "counts": digest if self.within else None}
        extra = {"empty": self._empty} if self._node.op == "passes" else {}
        below = self._state_below() or self.context.stream.below(self._place, None, self.context.ledger).state()
        return {**state, **extra, "skipped": self._skipped, "of": below}

    def restore(self, state: State) -> None:
        self.row, self.within, self._digest = int(state["row"]), int(state["within"]), state["counts"]
        self._skipped, self._empty, self._anchor = state["skipped"], state.get("empty", 0), state["of"]

    @property
    def _place(self) -> BlockId:
        return BlockId(*self._name, self.row)

    @property
    def _group(self) -> int:
        assert self._block is not None
        return -(-(self.row - self._block.id.part) // self._size)

    def _state_below(self) -> State | None:
        return self.context.stream.anchor_in(self._block, self.row) if self._block else self._anchor

    def _enter(self) -> _Groups | None:
        context = self.context
        block = context.ledger.block_at(self._place, self._state_below)
        if block:
            context.seen[block] = None
        if block is None or block.outcome is None:
            context.blocked = True
            return None
        self._block, groups = block, _Groups(block.outcome, self._size)
        if not (block.input_rows or groups.failed):
            return None
        self._groups = groups
        found, rows = groups.digest(self._group), groups.start(self._group + 1) - groups.start(self._group)
        if self.within and (self.within > rows or (found and self._digest and found != self._digest)):
            context.fail(from_failure(block.outcome.failure) if groups.failed else changed_survivors())
            self._groups = None
        return self._groups

    def _move_to(self, group: int, within: int) -> bool:
        assert self._block is not None and self._groups is not None
        first, groups = self._block.id.part, self._groups
        row = min(first + group * self._size, self._block.stop)
        if groups.outcome.skipped:
            skipped = self._skipped + groups.skipped_before(row - first) - groups.skipped_before(self.row - first)
            if not self.context.charge(skipped, groups.outcome.first_skipped):
                return False
            self._skipped = skipped
        self.row, self.within, self._digest = row, within, None
        return True

    def _pass_over(self, count: int) -> int:
        """Moves the cursor below instead, so that nothing is computed."""
        stream, place, anchor = self.context.stream, self._place, self._state_below()
        each = self._size if self._node.wrapped and not self._node.inputs[0].wrapped else 1  # input rows for a row
        below = stream.below(place, anchor, self.context.ledger)
        rows = below.advance((self.within + count) * each, None)
        self.context.seen.update(below.context.seen)
        if below.context.blocked and not below.context.failure:  # on the blocks of a `cache`, which say when it ends
            self.context.blocked = True
            return 0
        odd = (below.row if self._node.aligned and isinstance(below, ScanCursor) else rows) % self._size
        if odd:
            below = stream.below(place, anchor, self.context.ledger)
            below.advance(rows - odd, None)
        if below.context.failure:
            self.context.fail(below.context.failure)
        moved, self.row, self.within = rows // each - self.within, self.row + rows - odd, odd
        self._anchor, self._block, self._groups, self._digest = below.state(), None, None, None
        return moved
