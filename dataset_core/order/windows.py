"""Cursors that take a window of rows from another stream and rearrange it: shuffles, length buckets and steps."""

import abc
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataset_core.errors import CheckpointError
from dataset_core.order.blocks import State
from dataset_core.order.cursor import Cursor, Need, Planner, Sink
from dataset_core.order.eras import bare, restored
from dataset_core.order.folds import Folded
from dataset_core.order.level import LevelCursor
from dataset_core.order.permutations import ROW_BITS, Refs, permutation, permute
from dataset_core.order.scan import changed_survivors
from dataset_core.seeds import derive

#: Under `bucket_by_length`, a reference carries a bucket above this bit.
BUCKET_SHIFT = 56
MOST_BUCKETS = 127
#: Stands for a row that fills up the last step.
FILLER = (1 << BUCKET_SHIFT) - 1


class Below(NamedTuple):
    build: Callable[[], Cursor]
    exact: bool


class _Windowed(Cursor):
    """Its position is the state below at the start of the window, and a number of rows."""

    _window: Sink | None
    _row: int  # in the window
    _rows: int  # that it took
    _digest: str | None
    _took: list[int] | None  # those rows, and how far into its own input that led the level below
    _most: int | None  # where the stream ended when the window was begun, if it has grown since

    def __init__(self, below: Below, steps: int, step: int) -> None:
        self._below, self._inner, self._usual = below, below.build(), [steps, step]
        super().__init__(self._inner.context)
        self._number = 0
        self._begin()

    @abc.abstractmethod
    def arrange(self, window: Sink, rows: int, wanted: range) -> Refs:
        """Some rows of the window's new order."""

    def study(self, window: Sink) -> None:
        """Is shown each window before it is asked anything about it."""

    def length(self, rows: int) -> int:
        """How many rows a window gives that took these."""
        return rows

    def digest(self, window: Sink) -> str | None:
        """Changes with the rows that the window holds, where a function decides which those are."""
        if self._below.exact or not isinstance(inner := bare(self._inner), LevelCursor):
            return None
        return f"{derive(inner.row, inner.within):016x}"

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = 0
        if self._window and self._passing and sink is not None:  # it was only passed through so far
            self._inner, self._window = self._inner_at(self._before), None
        while moved < count and (window := self._window or self._load(sink)):
            step = min(count - moved, self.length(self._rows) - self._row)
            if sink is not None and step:
                bases = np.array([sink.base(block) for block in window.blocks], np.int64)
                wanted = range(self._row, self._row + step)
                if isinstance(sink, Folded) and isinstance(window, Folded) and window.starts:
                    starts = Sink(listed=True, parts=list(window.starts))
                    sink.add_windows(self.arrange(starts, self._rows, wanted), [_renumbered(window.refs(), bases)])
                elif sink.listed:
                    sink.parts.append(_renumbered(self.arrange(window, self._rows, wanted), bases))
            self._row, moved = self._row + step, moved + step
            if self._row >= self.length(self._rows):
                self._number += 1
                self._begin()
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        size = math.prod(self._shape)
        inner = self._inner_at(self._before) if self._window or self._failed else self._inner
        passed = min(self._row, size)  # a window may give more rows than it took
        most = need.most if need.most == math.inf else math.ceil((passed + need.most) / size) * size
        rows = passed + need.rows + size  # the next window fills as this one empties
        own = planner.need(rows, most, need.share)
        own.bytes *= 2
        inner.prepare(own, planner)
        need.cover(math.inf if own.met and need.most == math.inf else max(0, rows - own.rows - passed))
        need.most = 0 if own.met else need.most

    def state(self) -> State:
        before = self._inner.state() if self._window is None and not self._failed else self._before
        begun = {name: value for name, value in (("took", self._took), ("most", self._most)) if value and self._row}
        state = {"pool": self._number, "shape": self._shape, "row": self._row, "counts": self._digest}
        return {**state, **begun, "of": before}

    def restore(self, state: State) -> None:
        self._inner = restored(self._inner, state["of"])
        self._took, self._most = state.get("took"), state.get("most")
        self._number, self._row, self._digest = state["pool"], state["row"], state["counts"]
        if self._row:  # it is finished as it was begun, even for a reader with another step
            self._shape = list(state["shape"])

    def _begin(self) -> None:
        self._window = self._digest = self._took = self._most = None
        self._shape, self._row, self._rows = self._usual, 0, 0
        self._failed = self._passing = False

    def _inner_at(self, state: State) -> Cursor:
        return restored(self._below.build(), state)

    def _load(self, sink: Sink | None) -> Sink | None:
        self._before, self._passing = self._inner.state(), sink is None
        window = type(sink)(sink.listed) if sink else Sink(listed=False)
        unread = self._passing and self._below.exact
        self._rows = self._inner.advance(self._most or math.prod(self._shape), None if unread else window)
        self._failed = self.context.blocked
        if self._failed or not self._rows:
            return None
        self.study(window)
        digest = None if unread else self.digest(window)
        if self._row > self.length(self._rows) or (self._row and self._digest and digest and digest != self._digest):
            self._failed = True
            self.context.fail(changed_survivors())
            return None
        self._window, self._digest, inner = window, digest, bare(self._inner)
        self._took = [self._rows, inner.row + bool(inner.within) if isinstance(inner, LevelCursor) else 0]
        return window


def _renumbered(refs: Refs, bases: Refs) -> Refs:
    """References to a window's blocks, as references to the same blocks in a sink."""
    shifts = np.append(bases - (np.arange(len(bases)) << ROW_BITS), 0)
    if not shifts.any():
        return refs
    moved: Refs = refs + shifts[np.minimum((refs & FILLER) >> ROW_BITS, len(bases))]
    return moved


class Shuffle(_Windowed):
    """Permutes each window in full. After `batch`, it permutes whole steps."""

    def __init__(self, below: Below, window: int, step: int, seed: int) -> None:
        super().__init__(below, window, step)
        self._seed = seed

    def arrange(self, window: Sink, rows: int, wanted: range) -> Refs:
        places, step, seed = np.arange(wanted.start, wanted.stop), self._shape[1], derive(self._seed, self._number)
        if step == 1:
            return window.refs(permute(places, rows, seed))
        return window.refs(permute(places // step, rows // step, seed) * step + places % step)

    def restore(self, state: State) -> None:
        super().restore(state)
        if self._shape[1] != self._usual[1]:
            raise CheckpointError(
                "a `shuffle` after `batch` can be resumed only with the batch size and the number of consumers "
                "that it was saved with. Use those, or write `.shuffle()` before `.batch(...)` in a new run."
            )


class Buckets(_Windowed):
    """Sorts a window of whole steps by bucket, cuts it into steps again and shuffles those.

    What is left of one bucket shares a step with the next, so no row waits for a later window and none is made up.
    """

    def __init__(self, below: Below, steps: int, step: int, seed: int) -> None:
        super().__init__(below, steps, step)
        self._seed = seed

    def buckets_of(self, window: Sink) -> NDArray[np.uint8]:
        refs, tables = window.refs(), [block.outcome.buckets if block.outcome else b"" for block in window.blocks]
        starts = np.cumsum([0, *map(len, tables)])
        places: Refs = starts[refs >> ROW_BITS] + (refs & (1 << ROW_BITS) - 1)
        return np.frombuffer(b"".join(tables), np.uint8)[places]

    def arrange(self, window: Sink, rows: int, wanted: range) -> Refs:
        refs, buckets = window.refs(), self.buckets_of(window)
        order, step = np.argsort(buckets, kind="stable"), self._shape[1]
        whole = order[: len(order) - len(order) % step].reshape(-1, step)
        whole[:] = whole[permutation(len(whole), derive(self._seed, self._number))]
        order = order[wanted.start : wanted.stop]
        arranged: Refs = buckets[order].astype(np.int64) << BUCKET_SHIFT | refs[order]
        return arranged

    def digest(self, window: Sink) -> str | None:
        if not isinstance(inner := bare(self._inner), LevelCursor):
            return None
        tables, checksum = [block.outcome.buckets if block.outcome else b"" for block in window.blocks], 0
        for part in window.parts:
            block, row = divmod(int(part[0]), 1 << ROW_BITS)
            checksum = zlib.crc32(tables[block][row : row + len(part)], checksum)
        return f"{checksum:08x}{derive(inner.row, inner.within):016x}"


class Steps(_Windowed):
    """Whole steps: the last is filled up or dropped. Every row of a step gets the bucket of its widest."""

    def __init__(self, below: Below, step: int, remainder: str) -> None:
        super().__init__(below, 1, step)
        self._step, self._drops, self._dropped = step, remainder == "drop", 0

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = super().advance(min(count, -self._row % self._step), sink)
        if not self.context.blocked and (rows := (count - moved) // self._step * self._step):
            moved += self._whole_steps(rows, sink)
        return moved if self.context.blocked else moved + super().advance(count - moved, sink)

    def _whole_steps(self, count: int, sink: Sink | None) -> int:
        """Many at once need no state in between."""
        before, context, window = self._inner.state(), self.context, sink and sink.branch()
        rows = self._inner.advance(count, window)
        if context.blocked and rows % self._step:  # it must not stay in the middle of one
            failure, context.blocked, context.failure, self._inner = (
                context.failure,
                False,
                None,
                self._inner_at(before),
            )
            rows = self._whole_steps(rows - rows % self._step, sink)
            context.blocked, context.failure = True, context.failure or failure
            return rows
        length = self.length(rows)
        if sink and window and sink.listed and length:
            sink.parts.append(self.arrange(window, rows, range(length)))
        return length

    def length(self, rows: int) -> int:
        odd = rows % self._step
        self._dropped = odd if odd and self._drops else self._dropped
        return rows - odd + (self._step if odd and not self._drops else 0)

    def digest(self, window: Sink) -> str | None:
        return None

    def arrange(self, window: Sink, rows: int, wanted: range) -> Refs:
        steps = np.append(window.refs(), np.full(-rows % self._step, FILLER)).reshape(-1, self._step)
        steps = (steps & FILLER) | (steps.max(axis=1, keepdims=True) & ~FILLER)
        arranged: Refs = steps.reshape(-1)[wanted.start : wanted.stop]
        return arranged

    def state(self) -> State:
        return {"row": self._row, "dropped": self._dropped, "of": super().state()["of"]}

    def restore(self, state: State) -> None:
        self._inner = restored(self._inner, state["of"])
        self._row, self._dropped = state["row"], state["dropped"]
