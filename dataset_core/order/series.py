"""Cursors that lay ranges of other streams end to end."""

from collections.abc import Callable
from typing import Any

from dataset_core.errors import DataServiceError
from dataset_core.order.blocks import State
from dataset_core.order.cursor import Context, Cursor, Need, Planner, Sink, tally
from dataset_core.order.eras import restored
from dataset_core.order.outline import Node

#: An endless `repeat` gives up when this many rows of its sources have given none, in a few passes at least.
BARREN_ROWS = 100_000
#: The rows and the finished passes of each named input.
Tallies = dict[str, tuple[int, int]]


def is_empty_for_good(context: Context, node: Node, passes: int) -> bool:
    """Fails an endless `repeat` whose latest passes were all empty, once that can no longer be chance."""
    if node.count is not None or not passes:
        return False
    rows = sum(context.stream.spans(each).rows for each in node.walk() if each.op == "scan")
    if node.exact or passes >= max(3, BARREN_ROWS // max(100, rows)):
        context.fail(
            DataServiceError(
                f"`repeat()` found no row in {passes} pass(es) in turn, so it would wait for ever. "
                "Check the source and the filters before it."
            )
        )
    return context.blocked


class Counter(Cursor):
    """The numbers of a `repeat`'s passes."""

    def __init__(self, context: Context, times: int | None) -> None:
        super().__init__(context)
        self._times, self._pass = times, 0

    def advance(self, count: int, sink: Sink | None) -> int:
        count = count if self._times is None else min(count, self._times - self._pass)
        self._pass += count
        return count

    def prepare(self, need: Need, planner: Planner) -> None:
        pass

    def state(self) -> State:
        return {"pass": self._pass}

    def restore(self, state: State) -> None:
        self._pass = state["pass"]


class Slice(Cursor):
    """`take` and `skip`. They count in `unit` rows, which is a step after `batch`."""

    def __init__(self, inner: Cursor, node: Node, unit: int) -> None:
        super().__init__(inner.context)
        self._inner, self._node, self._unit = inner, node, unit
        self._start, self._row = (node.count or 0) * unit if node.op == "skip" else 0, 0

    @property
    def _stop(self) -> int | None:
        count: int | None = self._node.setting_in(self.context.era)
        return None if count is None else max(self._row, count * self._unit)

    def advance(self, count: int, sink: Sink | None) -> int:
        if self._row < self._start:
            self._row += self._inner.advance(self._start - self._row, None)
            if self._row < self._start:
                return 0
        moved = self._inner.advance(count if self._stop is None else min(count, self._stop - self._row), sink)
        self._row += moved
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        if self._row < self._start:
            self._row += self._inner.advance(self._start - self._row, None)
            need.cover(self._row - self._start)
        if self._stop is None or need.most <= self._stop - self._row:
            return self._inner.prepare(need, planner)
        spare = need.most - (self._stop - self._row)
        rows, need.most = need.rows, self._stop - self._row
        if need.most > 0:
            self._inner.prepare(need, planner)
        need.rows, need.most = max(need.rows, rows - (self._stop - self._row)), spare

    def state(self) -> State:
        return {"row": self._row, "of": self._inner.state()} | ({"unit": self._unit} if self._unit > 1 else {})

    def restore(self, state: State) -> None:
        self._row = state["row"] * self._unit // state.get("unit", 1)
        self._inner = restored(self._inner, state["of"])


class Series(Cursor):
    """`repeat` and `concat`: one stream after another."""

    def __init__(
        self, context: Context, node: Node, child: Callable[[int], Cursor], inputs_of: Callable[[State], Tallies]
    ) -> None:
        super().__init__(context)
        self._node, self._child, self._inputs_of = node, child, inputs_of
        self._inputs: list[list[Any]] = []  # the name, rows and passes of each named input, in the passes before
        self._times = len(node.inputs) if node.op == "concat" else node.count
        self._turn, self._gave_rows, self._empty = 0, False, 0  # the last: passes in turn that gave none
        self._tallies = {"skipped": 0, "dropped": 0}  # of the passes before
        self._inner = child(0)

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = 0
        while self._times != 0:
            step = self._inner.advance(count - moved, sink)
            moved += step
            self._gave_rows |= step > 0
            if moved == count or self.context.blocked or self._turn + 1 == self._times:
                break
            empty = 0 if self._gave_rows else self._empty + 1
            if self._node.op == "repeat" and is_empty_for_good(self.context, self._node, empty):
                break
            if not self._node.exact or self._node.counts == "steps":
                state = self._inner.state()
                self._tallies = {name: total + tally(state, name) for name, total in self._tallies.items()}
            if self._node.has_names:
                self._inputs = [[name, *figures] for name, figures in self._inputs_of(self.state()).items()]
            self._turn += 1
            self._inner, self._gave_rows, self._empty = self._child(self._turn), False, empty
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        cursor, turn = self._inner, self._turn
        while self._times != 0:
            cursor.prepare(need, planner)
            turn += 1
            need.blocks -= 1  # so that passes without rows meet it too
            if need.met or turn == self._times or (need.blocks <= 0 and turn > self._turn + 1):
                return
            cursor = self._child(turn)

    def state(self) -> State:
        counts = (("empty", self._empty), ("inputs", self._inputs), *self._tallies.items())
        counters = {name: count for name, count in counts if count}
        return {"pass": self._turn, "rows": self._gave_rows, **counters, "of": self._inner.state()}

    def restore(self, state: State) -> None:
        self._turn, self._gave_rows, self._empty = state["pass"], state["rows"], state.get("empty", 0)
        self._tallies = {name: state.get(name, 0) for name in self._tallies}
        self._inputs, self._inner = state.get("inputs", []), restored(self._child(self._turn), state["of"])


class Copies(Cursor):
    """parallel_epochs: a copy of the stream for each worker, taking turns.

    The workers present at the start form a round; those that joined meanwhile form the next.
    """

    def __init__(self, context: Context, child: Callable[[int], Cursor], turn_rows: int) -> None:
        super().__init__(context)
        self._child, self._turn_rows = child, turn_rows
        self._end = self._row = self._skipped = 0
        self._turns: list[tuple[int, Cursor]] = []

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = 0
        while moved < count and not self.context.blocked and (self._turns or self._begin_round()):
            asked = min(count - moved, self._turn_rows - self._row)
            step = self._turns[0][1].advance(asked, sink)
            moved, self._row = moved + step, self._row + step
            if self._row == self._turn_rows:
                self._turns, self._row = [*self._turns[1:], self._turns[0]], 0
            elif step < asked and not self.context.blocked:
                self._skipped, self._row = self._skipped + tally(self._turns.pop(0)[1].state(), "skipped"), 0
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        for _, cursor in self._turns if self._end or self._begin_round() else ():
            part = 1 / len(self._turns)
            cursor.prepare(planner.need(need.rows * part + self._turn_rows, need.most, need.share * part), planner)

    def state(self) -> State:
        copies, states = [copy for copy, _ in self._turns], [cursor.state() for _, cursor in self._turns]
        return {"end": self._end, "row": self._row, "skipped": self._skipped, "copies": copies, "of": states}

    def restore(self, state: State) -> None:
        self._end, self._row, self._skipped = state["end"], state["row"], state["skipped"]
        self._turns = [(copy, self._child(copy)) for copy in state["copies"]]
        for (_, cursor), inner in zip(self._turns, state["of"], strict=True):
            cursor.restore(inner)

    def _begin_round(self) -> bool:
        if (end := self.context.ledger.round_end(self._end)) is None:
            self.context.blocked = True
        else:
            self._turns, self._end = [(copy, self._child(copy)) for copy in range(self._end, end)], end
        return bool(self._turns)
