"""Stream stages: cursors that do arithmetic on the rows of other cursors."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence

from dataset_core.arrays.picks import Refs
from dataset_core.order.buckets import Buckets
from dataset_core.order.cursor import Context, Counted, Cursor, Forecast, State
from dataset_core.order.mix import Mix, rows_until_first_ends
from dataset_core.order.outline import Node
from dataset_core.order.scan import ScanCursor
from dataset_core.protos import service_pb2 as pb
from dataset_core.seeds import derive


def build(node: Node, context: Context, copy: int, lap: int, depth: int = 0) -> Cursor:
    """A cursor at the start of `node`'s stream."""
    if node.op == "scan":
        return ScanCursor(context, node.count or 0, copy, lap)

    def nth(number: int) -> Cursor:  # at the same depth, so that it has the order that it has alone
        return build(node.inputs[number], context, copy, lap, depth)

    if node.op == "concat":
        return Series(nth, len(node.inputs))
    if node.op == "buckets":
        return Buckets(context, nth(0), node.count or 1, derive(copy, lap, *(info.seed for info in context.scans)))
    if node.op == "mix":
        return Mix(context, list(map(nth, range(len(node.inputs)))), node.weights, node.until == "first")

    def child(turn: int = 0) -> Cursor:
        return build(node.inputs[0], context, copy, derive(lap, depth, turn) if turn else lap, depth + 1)

    if node.op == "repeat":
        return Series(child, node.count)
    return Slice(child(), 0, node.count) if node.op == "take" else Slice(child(), node.count or 0, None)


def known_rows(node: Node, scans: Sequence[pb.ScanInfo]) -> float | None:
    """The stream's length, which may be infinite, if it is known without running it."""
    if node.op == "scan":
        info = scans[node.count or 0]
        return sum(info.split_rows) if info.exact else None
    if node.op in ("mix", "concat", "buckets"):
        lengths = [rows for inner in node.read_inputs if (rows := known_rows(inner, scans)) is not None]
        if len(lengths) < len(node.read_inputs):
            return None
        return sum(lengths) if node.until == "all" else rows_until_first_ends(lengths, [*filter(None, node.weights)])
    if node.count == 0 and node.op != "skip":
        return 0
    rows = known_rows(node.inputs[0], scans)
    if not rows:
        return rows
    if node.count is None:
        return float("inf")
    return {"take": min(rows, node.count), "skip": max(0, rows - node.count), "repeat": rows * node.count}[node.op]


class Slice(Cursor):
    """`take` and `skip`."""

    def __init__(self, inner: Cursor, start: int, stop: int | None) -> None:
        self._inner, self._start, self._stop = inner, start, stop
        self._row = 0

    def _limit(self, count: int) -> int:
        return count if self._stop is None else min(count, self._stop - self._row)

    def advance(self, count: int, sink: list[Refs] | None) -> int:
        if self._row < self._start:
            self._inner.advance(self._start - self._row, None)
            self._row = self._start
        moved = self._inner.advance(self._limit(count), sink)
        self._row += moved
        return moved

    def available(self) -> int:
        return self._limit(self._inner.available())

    def reach(self, rows: int) -> int:
        return self._limit(self._inner.reach(self._limit(rows)))

    def in_use(self) -> list[Counted]:
        return self._inner.in_use()

    def upcoming(self) -> Iterator[Forecast]:
        rows = float(self._row + self._inner.available())
        for forecast in self._inner.upcoming():
            if self._stop is not None and rows >= self._stop:
                return
            rows += forecast.rows
            yield forecast

    def state(self) -> State:
        return {"row": self._row, "of": self._inner.state()}

    def restore(self, state: State) -> None:
        self._row = state["row"]
        self._inner.restore(state["of"])


class Series(Cursor):
    """`repeat` and `concat`: one stream after another."""

    def __init__(self, child: Callable[[int], Cursor], times: int | None) -> None:
        self._child, self._times = child, times
        self._turn, self._inner, self._gave_rows = 0, child(0), False

    def advance(self, count: int, sink: list[Refs] | None) -> int:
        moved = 0
        while self._times != 0:
            step = self._inner.advance(count - moved, sink)
            moved += step
            self._gave_rows |= step > 0
            # An endless repeat of nothing ends, as it could never give a row.
            if moved == count or self._turn + 1 == self._times or not (self._times or self._gave_rows):
                break
            self._turn += 1
            self._inner, self._gave_rows = self._child(self._turn), False
        return moved

    def available(self) -> int:
        return self._inner.available()

    def reach(self, rows: int) -> int:
        return self._inner.reach(rows)

    def in_use(self) -> list[Counted]:
        return self._inner.in_use()

    def upcoming(self) -> Iterator[Forecast]:
        if self._times == 0:
            return
        yield from self._inner.upcoming()
        for turn in range(self._turn + 1, self._times or sys.maxsize):
            forecasts = self._child(turn).upcoming()
            if (first := next(forecasts, None)) is None:
                return
            yield first
            yield from forecasts

    def state(self) -> State:
        return {"pass": self._turn, "rows": self._gave_rows, "of": self._inner.state()}

    def restore(self, state: State) -> None:
        self._turn, self._gave_rows = state["pass"], state["rows"]
        self._inner = self._child(self._turn)
        self._inner.restore(state["of"])


class Copies(Cursor):
    """parallel_epochs: a copy of the stream for each worker, taking turns a window at a time.

    The workers present at the start form a round; those that joined meanwhile form the next.
    """

    def __init__(self, node: Node, context: Context, epoch: int) -> None:
        self._node, self._context, self._epoch = node, context, epoch
        self._end = 0
        self._turns: list[tuple[int, Cursor]] = []

    def _copy(self, copy: int) -> tuple[int, Cursor]:
        return copy, build(self._node, self._context, copy, self._epoch)

    def advance(self, count: int, sink: list[Refs] | None) -> int:
        moved = 0
        while moved < count:
            if not self._turns:
                start, self._end = self._end, self._context.ledger.round_end(self._end)
                self._turns = [self._copy(copy) for copy in range(start, self._end)]
                if not self._turns:
                    break
            cursor = self._turns[0][1]
            step = cursor.advance(min(count - moved, max(1, cursor.available())), sink)
            moved += step
            if not cursor.available():
                finished = self._turns.pop(0)
                self._turns += [finished] if step else []
        return moved

    def available(self) -> int:
        return self._turns[0][1].available() if self._turns else 0

    def in_use(self) -> list[Counted]:
        return [counted for _, cursor in self._turns for counted in cursor.in_use()]

    def upcoming(self) -> Iterator[Forecast]:
        for forecasts in itertools.zip_longest(*(cursor.upcoming() for _, cursor in self._turns)):
            yield from filter(None, forecasts)

    def state(self) -> State:
        return {"end": self._end, "copies": [[copy, cursor.state()] for copy, cursor in self._turns]}

    def restore(self, state: State) -> None:
        self._end = state["end"]
        self._turns = [self._copy(copy) for copy, _ in state["copies"]]
        for (_, cursor), (_, inner) in zip(self._turns, state["copies"], strict=True):
            cursor.restore(inner)
