"""The cursor of one source: which blocks form each window, and the place in the current one.

A *run* is a sequence of blocks read in order: a whole split if the cut is sequential, else `run_blocks` or one.
Windows draw on `open_splits` runs in turn. Where a split's length is only estimated, a window is drawn
as if the estimate held, and the blocks' `last` flags then say which runs really ended. So a window
depends on the outcomes before it and never on timing.
"""

import bisect
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataset_core.arrays.picks import ROW_BITS, Refs
from dataset_core.errors import CheckpointError, DataServiceError, from_failure
from dataset_core.order.blocks import BlockId, part_rows, run_stop
from dataset_core.order.cursor import Context, Counted, Cursor, Forecast, State
from dataset_core.order.permutations import interleave, permutation, space_out
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive

MOST_REACHED_BLOCKS = 128


class Draw(NamedTuple):
    """What is left of a lap, between two windows."""

    window: int
    next_run: int
    open: tuple[tuple[int, int], ...]  # (split, next part)


@dataclass(frozen=True, eq=False)
class Window:
    blocks: list[Counted]
    counts: NDArray[np.int64]
    rows: int
    digest: str | None
    failure: pb.Failure | None
    after: Draw

    def __deepcopy__(self, memo: object) -> "Window":
        return self


class Lap:
    """The blocks of one pass over a source."""

    def __init__(self, context: Context, scan: int, copy: int, lap: int) -> None:
        info = self.info = context.scans[scan]
        self._name, cut = (scan, copy, lap), info.cut
        self._parts, self._blocks = context.parts[scan], context.blocks_in[scan]
        self._split_runs, self._ends = context.runs[scan], context.ends[scan]
        self._whole_splits, self._run_blocks = cut.sequential or not cut.window_blocks, cut.run_blocks or 1
        self._runs = len(self._parts) if self._whole_splits or not self._ends else self._ends[-1]
        # The scan's number is left out of the seed: an input of `mix` has the order that it has alone.
        seed, self._order = derive(info.seed, 0, copy, lap), None
        if cut.window_blocks:
            self._order = permutation(self._runs, seed) if cut.sequential else space_out(self._split_runs, seed)
        # Windows are made equal, so that the last one is not a few poorly mixed blocks.
        self._windows = max(1, int(self._blocks / cut.window_blocks + 0.75)) if cut.window_blocks else 0

    def __deepcopy__(self, memo: object) -> "Lap":
        return self

    def input_rows(self, block: BlockId) -> int:
        size = self.info.cut.block_rows
        return len(part_rows(self.info.split_rows[block.split], size, block.part)) if self.info.counted else size

    def seems_last(self, split: int, part: int) -> bool:
        """A split that outlasts its estimate is expected to end at twice that, then four times."""
        if not self._whole_splits:
            return part + 1 == run_stop(self._parts[split], self._run_blocks, part)
        times, rest = divmod(part + 1, self._parts[split])
        return not rest and times & (times - 1) == 0

    def draw(self, draw: Draw) -> tuple[list[BlockId], Draw]:
        """The next window's blocks, and what would be left if none of their runs ended."""
        size = self.info.cut.window_blocks or 1
        if draw.window < self._windows:
            size = (self._blocks * (draw.window + 1)) // self._windows - (self._blocks * draw.window) // self._windows
        turns, resting, next_run = deque(draw.open), [], draw.next_run
        blocks: list[BlockId] = []
        while len(blocks) < size:
            while len(turns) < max(1, self.info.cut.open_splits) and next_run < self._runs:
                turns.append(self._first_block(next_run))
                next_run += 1
            if not turns:
                break
            split, part = turns.popleft()
            blocks.append(BlockId(*self._name, split, part))
            if self.seems_last(split, part):
                resting.append((split, part + 1))
            else:
                turns.append((split, part + 1))
        carried = [*resting, *turns] if self._whole_splits else list(turns)
        return blocks, Draw(draw.window + 1, next_run, tuple(carried))

    def settle(self, blocks: list[BlockId], after: Draw, outcome: Callable[[BlockId], pb.Outcome | None]) -> Draw:
        """Closes the runs that ended in this window, by their outcomes where known."""
        if not self._whole_splits:
            return after
        ended = set()
        for block in blocks:
            known = None if self.info.counted else outcome(block)
            if self.seems_last(block.split, block.part) if known is None else known.last:
                ended.add(block.split)
        return after._replace(open=tuple(run for run in after.open if run[0] not in ended))

    def _first_block(self, run: int) -> tuple[int, int]:
        number = run if self._order is None else int(self._order[run])
        if self._whole_splits:
            return number, 0
        split = bisect.bisect_right(self._ends, number)
        return split, (number - (self._ends[split] - self._split_runs[split])) * self._run_blocks


class ScanCursor(Cursor):
    def __init__(self, context: Context, scan: int, copy: int, lap: int) -> None:
        self._context = context
        self._lap = Lap(context, scan, copy, lap)
        self._draw = Draw(0, 0, ())  # before the current window
        self._window: Window | None = None
        self._reached: tuple[Window, ...] = ()  # those after it that `reach` has loaded
        self._row = 0
        self._saved_digest: str | None = None
        self._charged = False  # whether the current window's skipped rows have been counted

    def advance(self, count: int, sink: list[Refs] | None) -> int:
        moved = 0
        while moved < count:
            if self._window is None and self._reached:
                self._window, self._reached = self._reached[0], self._reached[1:]
            if self._window is None:
                blocks, after = self._lap.draw(self._draw)
                if not blocks:
                    break
                if sink is None and self._lap.info.exact:
                    rest = sum(map(self._lap.input_rows, blocks)) - self._row
                    if rest < count - moved:  # passed over without being computed
                        moved += rest
                        self._leave(self._lap.settle(blocks, after, self._context.ledger.peek))
                        continue
                self._window = self._load(blocks, after)
            window = self._window
            step = min(count - moved, window.rows - self._row)
            if step > 0:
                if sink is not None:
                    sink.append(self._refs(window, step))
                self._row += step
                moved += step
            elif window.failure:
                raise from_failure(window.failure)
            else:
                self._leave(window.after)
        return moved

    def available(self) -> int:
        return max(0, self._window.rows - self._row) if self._window else 0

    def reach(self, rows: int) -> int:
        if self._window is None or self._window.failure:
            return self.available()
        windows, peek = [self._window, *self._reached], self._context.ledger.peek
        total = sum(window.rows for window in windows) - self._row
        while total < rows and len(windows) * len(windows[0].blocks) < MOST_REACHED_BLOCKS:
            blocks, after = self._lap.draw(windows[-1].after)
            # One with skipped rows may end the stream, which it must not do before its turn.
            known = [outcome.rows for outcome in map(peek, blocks) if outcome and not outcome.skipped]
            if not blocks or len(known) < len(blocks) or sum(known) > rows // 4:
                break
            windows.append(self._window_of(blocks, after))
            total += windows[-1].rows
        self._reached = tuple(windows[1:])
        return total

    def in_use(self) -> list[Counted]:
        return self._window.blocks if self._window and self.available() else []

    def upcoming(self) -> Iterator[Forecast]:
        info, peek = self._lap.info, self._context.ledger.peek
        draw = self._window.after if self._window else self._draw
        while True:
            blocks, after = self._lap.draw(draw)
            if not blocks:
                return
            for block in blocks:
                known = peek(block)
                rows = known.rows if known else self._lap.input_rows(block) * info.expansion
                yield Forecast(block, rows, known.bytes if known else rows * info.row_bytes)
            draw = self._lap.settle(blocks, after, peek)

    def state(self) -> State:
        return {
            "window": self._draw.window,
            "next": self._draw.next_run,
            "open": [list(run) for run in self._draw.open],
            "row": self._row,
            "counts": self._window.digest if self._window else self._saved_digest,
        }

    def restore(self, state: State) -> None:
        self._draw = Draw(state["window"], state["next"], tuple((split, part) for split, part in state["open"]))
        self._row, self._saved_digest = state["row"], state["counts"]
        self._charged = self._row > 0

    def _leave(self, after: Draw) -> None:
        self._draw, self._window, self._row, self._saved_digest, self._charged = after, None, 0, None, False

    def _refs(self, window: Window, count: int) -> Refs:
        refs = interleave(window.counts, self._row, self._row + count)
        refs += self._context.first_slot(window, window.blocks) << ROW_BITS
        return refs

    def _load(self, blocks: list[BlockId], after: Draw) -> Window:
        window = self._window_of(blocks, after)
        # Rows before a failure keep their places once it is mended only if nothing is shuffled.
        if window.failure and self._lap.info.cut.window_blocks:
            raise from_failure(window.failure)
        if self._saved_digest and window.digest and window.digest != self._saved_digest:
            raise CheckpointError(
                "the rows at the saved position are not those that were there when it was saved: a filter, or "
                "a function that sets the number of rows, has changed. Restore it, or start the epoch afresh "
                "with set_epoch() in place of load_state_dict()."
            )
        if not self._charged:
            self._charge([counted.outcome for counted in window.blocks])
        return window

    def _window_of(self, blocks: list[BlockId], after: Draw) -> Window:
        outcomes = self._context.ledger.outcomes(blocks)
        failure = next((outcome.failure for outcome in outcomes if outcome.HasField("failure")), None)
        digest = None if failure else f"{derive([(o.rows, o.digest) for o in outcomes]):016x}"
        counts = [outcome.rows for outcome in outcomes]
        after = self._lap.settle(blocks, after, dict(zip(blocks, outcomes, strict=True)).get)
        return Window(list(map(Counted, blocks, outcomes)), np.array(counts), sum(counts), digest, failure, after)

    def _charge(self, outcomes: list[pb.Outcome]) -> None:
        context = self._context
        context.skipped += sum(outcome.skipped for outcome in outcomes)
        if context.skipped > context.skip_budget:
            example = next((outcome.first_skipped for outcome in outcomes if outcome.skipped), "")
            raise DataServiceError(
                f"{context.skipped} bad rows are more than skip_errors({context.skip_budget}) allows. "
                f"Mend them or raise the budget. One of them: {example}"
            )
