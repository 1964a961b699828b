"""Cursors whose rows are put together from the rows of other streams: `zip`, `window` and `shard`."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dataset_core.errors import DataServiceError
from dataset_core.order.blocks import Block, State
from dataset_core.order.cursor import Context, Cursor, Need, Planner, Sink
from dataset_core.order.eras import restored
from dataset_core.order.outline import Node
from dataset_core.order.permutations import ROW_BITS, Refs

#: The level above each of these makes their rows as it gathers them. Only a shuffle of windows may lie between.
FOLDS = ("zip", "window", "enumerate")
Starts = range | NDArray[np.int64]


def fold_in(below: Node) -> Node | None:
    """The node whose rows the level directly above this one makes."""
    node = below.inputs[0] if below.op == "shuffle" else below
    return node if node.op in FOLDS else None


@dataclass(eq=False)
class Folded(Sink):
    """What that level is told."""

    sides: list[Sink] = field(default_factory=list)  # the rows of each input of a `zip`
    starts: list[NDArray[np.int64]] = field(default_factory=list)  # where each sliding window begins among `parts`

    def add_windows(self, starts: NDArray[np.int64], rows: Sequence[range | Refs]) -> None:
        self.starts.append(starts + sum(map(len, self.parts)))
        self.parts += rows


@contextlib.contextmanager
def _afresh(context: Context) -> Iterator[None]:
    """Lets a cursor move although another has been blocked. A failure counts only once nothing is unknown."""
    blocked, failure = context.blocked, context.failure
    context.blocked, context.failure = False, None
    yield
    unknown = (blocked and not failure) or (context.blocked and not context.failure)
    context.blocked, context.failure = blocked or context.blocked, None if unknown else failure or context.failure


class Zip(Cursor):
    """`lengths` are those of the inputs, where they are known."""

    def __init__(
        self, context: Context, node: Node, child: Callable[[int], Cursor], lengths: Sequence[float | None]
    ) -> None:
        super().__init__(context)
        self._node, self._child, self._row = node, child, 0
        self._inputs = list(map(child, range(len(node.inputs))))
        self._lengths = {key: rows for key, rows in zip(node.keys, lengths, strict=True) if rows is not None}

    def advance(self, count: int, sink: Sink | None) -> int:
        strict = self._node.until == "all"
        if strict and len(set(self._lengths.values())) > 1:
            self._refuse(self._lengths)
            return 0
        sides: Sequence[Sink | None] = [sink and sink.branch() for _ in self._inputs]
        if isinstance(sink, Folded):
            sides = sink.sides = sink.sides or [sink.branch() for _ in self._inputs]
        before, moved = [cursor.state() for cursor in self._inputs], list[int]()
        for cursor, side in zip(self._inputs, sides, strict=True):
            with _afresh(self.context):
                moved.append(cursor.advance(count if strict else min([count, *moved]), side))
        if strict and min(moved) < max(moved) and not self.context.blocked:
            self._refuse({key: self._row + rows for key, rows in zip(self._node.keys, moved, strict=True)})
        for i in (i for i, rows in enumerate(moved) if rows > min(moved)):
            self._inputs[i] = restored(self._child(i), before[i])
            with _afresh(self.context):
                self._inputs[i].advance(min(moved), sink and Sink(listed=False))
        self._row += min(moved)
        return min(moved)

    def prepare(self, need: Need, planner: Planner) -> None:
        for cursor in self._inputs:
            cursor.prepare(planner.need(need.rows, need.most, need.share / len(self._inputs)), planner)

    def state(self) -> State:
        return {"row": self._row, "of": [cursor.state() for cursor in self._inputs]}

    def restore(self, state: State) -> None:
        self._row = state["row"]
        self._inputs = [restored(cursor, its) for cursor, its in zip(self._inputs, state["of"], strict=True)]

    def _refuse(self, lengths: dict[str, float]) -> None:
        short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
        self.context.fail(
            DataServiceError(
                f"input {short} of `zip` ends after {int(lengths[short]):,} rows, and input {long} goes on, so rows "
                "would be lost or wrongly paired. Mend the input, or pass strict=False to stop with the shortest."
            )
        )


class Runs:
    """The runs of equal keys in one block, which begins at `row` of its stream."""

    def __init__(self, block: Block, row: int, first_rows: dict[str, int]) -> None:
        assert block.outcome is not None
        self._fields, self._row, self._first_rows = json.loads(block.outcome.runs), row, first_rows
        self.keys: list[str] = self._fields["keys"]
        self.edges = np.array([0, *self._fields["ends"]])
        # The first may go on from the block before.
        self._bad = list(filter(self.comes_back, range(1, len(self.keys))))

    def first_bad(self, run: int) -> int:
        """The first from this one on whose key has come before, or the number of runs."""
        return 0 if not run and self.comes_back(0) else next((bad for bad in self._bad if bad >= run), len(self.keys))

    def comes_back(self, run: int) -> bool:
        row = self._row + int(self.edges[run])
        first = self._first_rows[self.keys[run]] = min(row, self._first_rows.get(self.keys[run], row))
        return first < row

    def refusal(self, run: int, column: str) -> DataServiceError:
        rows, name = self._fields["rows"], self._fields["name"]
        return DataServiceError(
            f"`window` needs the rows of each {column!r} to lie together, but {self.keys[run]} comes back after "
            f"another key at row {rows[run] if rows else self._row + self.edges[run]} of {name}. "
            f"Sort the input by {column!r}, and write `shuffle` after `window`."
        )


class Sliding(Cursor):
    """Every `shift`-th place at which `count` rows of one key begin. For `shard`, that is one row.

    The cursor below stays just past the last such place, and others of its kind read on from there.
    """

    def __init__(self, node: Node, build: Callable[[], Cursor], copy: int, lap: int) -> None:
        self._node, self._build, self._inner = node, build, build()
        super().__init__(self._inner.context)
        self._size = node.count or 1
        self._row, self._wait = 0, node.start  # the rows that it has passed below, and those before the next place
        self._key: str | None = None  # of the last of them
        # Only for the check, so after a resume it knows the keys since then.
        self._first_rows: dict[str, int] = self.context.stream.remember((node.number, copy, lap), lambda: [{}])[0]

    def advance(self, count: int, sink: Sink | None) -> int:
        if not count:
            return 0
        shift, rows = self._node.shift, sink and sink.branch()
        if self._node.key:
            starts, stop, place = self._find(count)
            if rows and len(starts):
                self._ahead().advance(int(starts[-1]) + self._size, rows)
        else:
            stop = self._ahead().advance(self._wait + (count - 1) * shift + self._size, rows)
            starts = range(self._wait, stop - self._size + 1, shift)
            place = self._wait + len(starts) * shift
        if len(starts) == count:
            stop, place = int(starts[-1]) + 1, int(starts[-1]) + shift
        elif self.context.blocked:
            stop = min(stop, place)
        if self._node.op == "window" and isinstance(sink, Folded) and rows and len(starts):
            sink.add_windows(_array(starts), rows.parts)
        elif rows and sink and sink.listed and len(starts):
            sink.parts.append(rows.refs(_array(starts)))
        with _afresh(self.context):
            moved = self._inner.advance(stop, Sink(listed=False) if sink or self._node.key else None)
        self._row, self._wait = self._row + moved, max(0, place - moved)
        return len(starts)

    def prepare(self, need: Need, planner: Planner) -> None:
        shift, extra = self._node.shift, self._wait + self._size
        need.rows = need.rows * shift + extra
        need.most = math.inf if self._node.key and need.most > 0 else need.most * shift + extra * (need.most > 0)
        self._inner.prepare(need, planner)
        need.rows, need.most = need.rows / shift, need.most / shift

    def state(self) -> State:
        return {"row": self._row, "wait": self._wait, "key": self._key, "of": self._inner.state()}

    def restore(self, state: State) -> None:
        self._row, self._wait, self._key = state["row"], state["wait"], state["key"]
        self._inner = restored(self._inner, state["of"])

    def _ahead(self) -> Cursor:
        return restored(self._build(), self._inner.state())

    def _find(self, count: int) -> tuple[Starts, int, int]:
        """Up to `count` places. If there are fewer: how far it has read, and where the next could be."""
        size, shift, ahead = self._size, self._node.shift, self._ahead()
        found, total, read, place = [np.arange(0)], 0, 0, self._wait
        while total < count and ahead.advance(1, sink := Sink(listed=False)):
            (block,), first = sink.blocks, int(sink.parts[0][0]) % (1 << ROW_BITS)
            runs = self._runs(block, self._row + read - first)
            run = int(runs.edges.searchsorted(first, side="right")) - 1
            goes_on = runs.keys[run] == self._key
            ends = runs.edges[run + 1 : runs.first_bad(run + goes_on) + 1] + (read - first)
            if not len(ends):
                self.context.fail(runs.refusal(run, self._node.key))
                break
            begins = np.append(place if goes_on else read, ends[:-1])
            counts = np.maximum(0, (ends - size - begins) // shift + 1)
            upto = np.minimum(counts.cumsum(), count - total)
            taken = np.diff(upto, prepend=0)
            found.append(np.repeat(begins - (upto - taken) * shift, taken) + np.arange(upto[-1]) * shift)
            total += int(upto[-1])
            self._key = runs.keys[run + (int(upto.argmax()) if total == count else len(ends) - 1)]
            place, rest = int(begins[-1] + counts[-1] * shift), int(ends[-1]) - read - 1
            read += 1 + ahead.advance(rest, sink)
        return np.concatenate(found), read, place

    def _runs(self, block: Block, row: int) -> Runs:
        runs: Runs = self.context.stream.remember(
            (*block.id, block.input_rows), lambda: Runs(block, row, self._first_rows)
        )
        return runs


def _array(starts: Starts) -> NDArray[np.int64]:
    return np.arange(starts.start, starts.stop, starts.step) if isinstance(starts, range) else starts
