"""The cursor of one source: which blocks form each window, and the place in the current one.

A *sequence* is blocks that are drawn in order: a whole split if the scan is sequential, else a single one.
Windows draw on `open_splits` sequences in turn. Where a split's length is only estimated, a window is drawn
as if the estimate held, and the blocks' `last` flags then say which splits really ended. So a window
depends on the outcomes before it and never on timing.
"""

import bisect
import functools
import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dataset_core.errors import CheckpointError, from_failure
from dataset_core.order.blocks import Block, BlockId, State
from dataset_core.order.cursor import Context, Cursor, Need, Planner, Sink
from dataset_core.order.editions import Portion
from dataset_core.order.outline import Node, Sizes
from dataset_core.order.permutations import ROW_BITS, interleave, permutation, space_out
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive


def changed_survivors() -> CheckpointError:
    return CheckpointError(
        "the rows at the saved position are not those that were there when it was saved: a filter, or "
        'a function that sets the number of rows, has changed. Restore it; or pass changed="continue" to '
        'load_state_dict() to go on after those rows, or changed="restart" to begin that input again.'
    )


class Draw(NamedTuple):
    """What is left of a pass, between two windows."""

    window: int
    next: int
    open: tuple[tuple[int, int], ...]  # (split, next part)


class Window(NamedTuple):
    blocks: Sequence[Block]
    counts: list[int]
    rows: int
    digest: str | None
    failure: pb.Failure | None
    after: Draw


def count_windows(blocks: int, sizes: Sizes) -> int:
    return max(1, int(blocks / (sizes.window_blocks or 1) + 0.75))


class BlockOrder:
    """The blocks of one pass over a source."""

    def __init__(self, portion: Portion, counted: bool, copy: int, lap: int) -> None:
        node, spans, self._first = portion.node, portion.spans, portion.first
        self._name, self._sizes, self._counted = (node.number, copy, lap), node.sizes, counted
        sizes, self._parts, self._blocks = node.sizes, spans.parts, spans.blocks
        self._spans = spans.spans
        self._whole_splits, self._length = sizes.sequential or not sizes.window_blocks, sizes.run_blocks or 1
        self._in_split = [1 if self._whole_splits else -(-parts // self._length) for parts in self._parts]
        self._ends = list(itertools.accumulate(self._in_split))
        self._sequences = sum(self._in_split)
        # The scan's number is left out of the seed: an input of `mix` has the order that it has alone.
        seed, self._order = derive(node.seed, 0, copy, lap), None
        if sizes.window_blocks:
            self._order = permutation(self._sequences, seed) if sizes.sequential else space_out(self._in_split, seed)
        # Windows are made equal, so that the last one is not a few poorly mixed blocks.
        self._windows = count_windows(self._blocks, sizes) if sizes.window_blocks else 0
        self.loaded: tuple[Draw, Window] | None = None  # the latest, since many upper blocks are cut from one
        self.draw = functools.lru_cache(1024)(self._draw)

    def seems_last(self, split: int, part: int, stretch: float = 1) -> bool:
        """A split that outlasts its estimate is expected to end at twice that, then four times."""
        if not self._whole_splits:
            return part + 1 == self._parts[split] or not (part + 1) % self._length
        span = self._spans[split]
        parts = self._parts[split] if self._counted else math.ceil(stretch * span.rows / span.block_rows)
        times, rest = divmod(part + 1, parts)
        return not rest and times & (times - 1) == 0

    def _draw(self, draw: Draw) -> tuple[list[BlockId], Draw]:
        """The next window's blocks, and what would be left if none of their splits ended."""
        size = self._sizes.window_blocks or 1
        if draw.window < self._windows:
            size = (self._blocks * (draw.window + 1)) // self._windows - (self._blocks * draw.window) // self._windows
        turns, resting, number = deque(draw.open), [], draw.next
        blocks: list[BlockId] = []
        while len(blocks) < size:
            while len(turns) < max(1, self._sizes.open_splits) and number < self._sequences:
                turns.append(self._first_block(number))
                number += 1
            if not turns:
                break
            split, part = turns.popleft()
            blocks.append(BlockId(*self._name, self._first + split, part))
            if self.seems_last(split, part):
                resting.append((split, part + 1))
            else:
                turns.append((split, part + 1))
        carried = [*resting, *turns] if self._whole_splits else list(turns)
        return blocks, Draw(draw.window + 1, number, tuple(carried))

    def settle(
        self, blocks: list[BlockId], after: Draw, outcomes: Sequence[pb.Outcome | None] = (), stretch: float = 1
    ) -> Draw:
        """Closes the splits that ended in this window: by their outcomes, or else by `stretch` times the estimates."""
        if not self._whole_splits:
            return after
        ended = {
            block.split - self._first
            for block, known in itertools.zip_longest(blocks, () if self._counted else outcomes)
            if (self.seems_last(block.split - self._first, block.part, stretch) if known is None else known.last)
        }
        return after._replace(open=tuple(each for each in after.open if each[0] not in ended))

    def _first_block(self, sequence: int) -> tuple[int, int]:
        number = sequence if self._order is None else int(self._order[sequence])
        split = bisect.bisect_right(self._ends, number)
        return split, (number - (self._ends[split] - self._in_split[split])) * self._length


class ScanCursor(Cursor):
    def __init__(self, context: Context, node: Node, copy: int, lap: int) -> None:
        super().__init__(context)
        stream = context.stream
        self._spans, self._info = stream.spans(node), stream.scans[node.count or 0]
        portion = self._spans.portion(copy)
        self._node, self._own = portion.node, portion.spans
        self._order: BlockOrder = stream.remember(
            (node.number, copy, lap), lambda: BlockOrder(portion, self._info.counted, copy, lap)
        )
        self._draw = Draw(0, 0, ())  # before the current window
        self._window: Window | None = None
        self.row = 0  # in the window; rows beyond its end are passed over in the next
        self._saved_digest: str | None = None
        self._skipped = 0  # up to the end of the current window

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = 0
        while moved < count and sink is None and self._node.exact and not self._window:
            blocks, after = self._order.draw(self._draw)
            if not blocks:
                return moved
            rest = sum(len(self._spans.rows_of(block)) for block in blocks) - self.row
            step = min(rest, count - moved)  # passed over without being computed
            self.row, moved = self.row + max(0, step), moved + max(0, step)
            if step == rest:
                self._leave(self._order.settle(blocks, after), max(0, -rest))
        while moved < count and (step := min(count - moved, self.rows_in_window())):
            assert self._window is not None
            if sink is not None:
                self._give(self._window, step, sink)
            self.row, moved = self.row + step, moved + step
            if self.row == self._window.rows and not self._window.failure:
                self._leave(self._window.after)
        return moved

    def rows_in_window(self) -> int:
        """How many are left of the next window that has any."""
        while window := self._window or self._load():
            if self.row < window.rows:
                return window.rows - self.row
            if window.failure:
                self.context.fail(from_failure(window.failure))
                break
            self._leave(window.after, self.row - window.rows)
        return 0

    def leap(self, rows: int) -> int:
        """Passes over about this many rows, going by the estimates, and says how many there were."""
        left = rows
        while (drawn := self._order.draw(self._draw))[0]:
            if (size := sum(len(self._spans.rows_of(block)) for block in drawn[0])) > left:
                self.row = left
                return rows
            left -= size
            self._leave(self._order.settle(*drawn))
        return rows - left

    def prepare(self, need: Need, planner: Planner) -> None:
        if not self._node.stored:
            rest = self._own.rows * (1 - self._draw.window / max(1, self._own.blocks)) - self.row
            return need.cover(rest, blocks=1)
        draw, first, sizes = self._draw, True, self._node.sizes
        stretch = planner.stretch(self._node)
        need.cover(-self.row)
        if sizes.window_blocks > 1:  # the next window fills as this one empties
            need.rows += self._own.rows / max(1, self._own.blocks) * sizes.window_blocks
        elif sizes.sequential and not sizes.window_blocks and len(self._own.parts) > 1:
            need.blocks *= max(1, self._own.parts[0] / 4)  # an executor is of most use on a split of its own
        while (drawn := self._order.draw(draw))[0]:
            outcomes, most, covered = list[pb.Outcome | None](), need.most, 0
            need.most = math.inf if most > 0 else most  # a window is needed whole
            for name in drawn[0]:
                if (block := planner.want(name, None if first else need)) is None:
                    break
                known, rows = block.outcome, len(self._spans.rows_of(name))
                size = 0 if first else known.bytes if known else rows * self._node.row_bytes
                need.cover(rows := known.rows if known else rows, size, 1)
                covered += rows
                outcomes.append(known)
            if len(outcomes) == len(drawn[0]):
                draw, need.most = self._order.settle(*drawn, outcomes, stretch), most - covered
            elif name.part and not (sizes.window_blocks or self._info.counted):
                # A split has outlasted its estimate. What is under way of the next ones stays wanted.
                draw, need.most = drawn[1]._replace(open=()), 0
            else:
                need.most = 0
                return
            first = False

    def state(self) -> State:
        return {
            "window": self._draw.window,
            "next": self._draw.next,
            "open": [list(each) for each in self._draw.open],
            "row": self.row,
            "counts": self._window.digest if self._window and self.row else self._saved_digest,
            "skipped": self._skipped,
        }

    def restore(self, state: State) -> None:
        self._draw = Draw(state["window"], state["next"], tuple((split, part) for split, part in state["open"]))
        self.row, self._saved_digest, self._skipped = state["row"], state["counts"], state.get("skipped", 0)

    def _leave(self, after: Draw, row: int = 0) -> None:
        self._draw, self._window, self.row, self._saved_digest = after, None, row, None

    def _give(self, window: Window, count: int, sink: Sink) -> None:
        if not (sink.listed or sink.blocks) and len(window.blocks) > 1:
            return sink.blocks.update(zip(window.blocks, itertools.count()))
        bases = list(map(sink.base, window.blocks))
        if len(bases) == 1:
            sink.parts.append(range(bases[0] + self.row, bases[0] + self.row + count))
        elif sink.listed:
            refs = interleave(np.array(window.counts), self.row, self.row + count)
            shifts = np.array(bases) - (np.arange(len(bases)) << ROW_BITS)
            sink.parts.append(refs + (shifts[0] if shifts.min() == shifts.max() else shifts[refs >> ROW_BITS]))

    def _load(self) -> Window | None:
        context, (names, after) = self.context, self._order.draw(self._draw)
        if not names:
            return None
        if self._node.stored:
            blocks = context.ledger.blocks(names)
            context.seen.update(dict.fromkeys(blocks))
        else:
            blocks = [Block(name, pb.Outcome(rows=len(self._spans.rows_of(name)))) for name in names]
        draw, loaded = self._order.loaded or (None, None)
        if loaded and draw == self._draw and loaded.blocks == blocks and self._saved_digest in (None, loaded.digest):
            self._window = loaded
            return loaded
        outcomes = [block.outcome for block in blocks if block.outcome]
        failure = next((outcome.failure for outcome in outcomes if outcome.HasField("failure")), None)
        # Rows before a failure keep their places once it is mended only if nothing is shuffled.
        if failure and self._node.sizes.window_blocks:
            context.fail(from_failure(failure))
            return None
        if len(outcomes) < len(blocks):
            context.blocked = True
            return None
        digest = (
            None if failure or self._node.exact else f"{derive([(each.rows, each.digest) for each in outcomes]):016x}"
        )
        if self._saved_digest and digest and digest != self._saved_digest:
            context.fail(changed_survivors())
            return None
        if not self.row and (bad := [outcome for outcome in outcomes if outcome.skipped]):
            self._skipped += sum(outcome.skipped for outcome in bad)
            if not context.charge(self._skipped, bad[0].first_skipped):
                return None
        counts = [outcome.rows for outcome in outcomes]
        self._window = Window(blocks, counts, sum(counts), digest, failure, self._order.settle(names, after, outcomes))
        if not any(outcome.skipped for outcome in outcomes):
            self._order.loaded = (self._draw, self._window)
        return self._window
