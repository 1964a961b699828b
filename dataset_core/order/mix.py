"""The cursor of `mix`.

Row k of an input has the time `(k + 0.5) / weight`, and the stream is all rows in order of time, ties going
to the earlier input. So the shares are right over every stretch, and an input that ends just has no later rows.
When the weights change, time starts again: new weights do not make up for the past.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataset_core.order.blocks import State
from dataset_core.order.cursor import Context, Cursor, Need, Planner, Sink
from dataset_core.order.eras import restored
from dataset_core.order.outline import Node, Phases


def _rows_before(time: float, weight: float) -> int:
    rows = max(0, math.ceil(time * weight - 0.5))
    # The product may round to the other side of the quotient that defines the order.
    return rows + ((rows + 0.5) / weight < time) - (rows > 0 and (rows - 0.5) / weight >= time)


def rows_until_first_ends(lengths: Sequence[float], weights: Sequence[float]) -> float:
    """How many rows come before the first one that is missing. All weights are above 0."""
    time, first = min(((rows + 0.5) / weight, i) for i, (rows, weight) in enumerate(zip(lengths, weights, strict=True)))
    if time == math.inf:
        return time
    just_after = math.nextafter(time, math.inf)
    return sum(_rows_before(just_after if i < first else time, weight) for i, weight in enumerate(weights))


class _Phase(NamedTuple):
    row: int
    weights: list[float]
    read: list[int]  # the inputs with any weight, in the order that breaks ties


def _phases(node: Node, phases: Phases) -> list[_Phase]:
    numbers, made = {key: i for i, key in enumerate(node.keys)}, []
    for row, pairs in phases:
        weights = {numbers[key]: weight for key, weight in pairs if weight}
        made.append(_Phase(row, [weights.get(i, 0.0) for i in numbers.values()], list(weights)))
    return made


class Mix(Cursor):
    def __init__(self, context: Context, node: Node, child: Callable[[Context, int], Cursor]) -> None:
        super().__init__(context)
        self._node, self._child, self._until_first = node, child, node.until == "first"
        self._inputs = [child(context, i) for i in range(len(node.inputs))]
        self._weights = list(node.weights)
        self._taken = [0] * len(node.inputs)  # since these weights took effect
        self._rows = [0] * len(node.inputs)  # since the start
        self._row, self._phase_ends = 0, math.inf  # in its own stream, which inputs that are gone had a share in
        self._ended: list[int] = []
        self._era = 0  # that of the last change within it, before they ended

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = 0
        while moved < count and not self.context.blocked and (live := self._live()):
            step = int(min(count - moved, self._phase_ends - self._row))
            if self._until_first:
                step = self._before_an_end(live, step, sink)
            if not (sink and sink.listed) and step > 4 * len(live):  # its rows need not be listed
                step = sum(self._draw(i, rows, sink) for i, rows in self._leap(live, step).items())
            else:
                step = self._merge(live, step, sink)
            moved, self._row = moved + step, self._row + step
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        live, ends = self._live(), []
        total = sum(self._weights[i] for i in live)
        for i in live:
            part = self._weights[i] / total
            # What the others lack, it may have to make up for.
            own = planner.need(need.rows * part + 1, need.most, need.share * part)
            self._inputs[i].prepare(own, planner)
            ends.append(not own.met)
        if not (any if self._until_first else all)(ends):
            need.most = 0

    def state(self) -> State:
        return {
            "weights": list(self._weights),
            "taken": list(self._taken),
            "ended": sorted(self._ended),
            "row": self._row,
            "rows": list(self._rows),
            "of": [cursor.state() for cursor in self._inputs],
        } | ({"era": self._era} if self._era and self._ended else {})

    def restore(self, state: State) -> None:
        self._weights, self._taken, self._ended = (list(state[name]) for name in ("weights", "taken", "ended"))
        self._rows, self._era = list(state.get("rows", self._taken)), state.get("era", 0)
        self._row = state.get("row", sum(self._rows))
        inputs = zip(self._inputs, state["of"], self._weights, self._taken, self._rows, strict=True)
        self._inputs = [restored(cursor, inner) for cursor, inner, *_ in inputs]

    def _live(self) -> list[int]:
        """Takes up the weights that are due. If all that they name have ended, the schedule's next are."""
        node, stream = self._node, self.context.stream
        era = max((last + 1 for last, _ in node.earlier if last < self.context.era), default=0)
        if self._ended and self._era < era:  # they may have grown
            self._ended, self._taken = [], [0] * len(self._inputs)
        self._era, ended = max(era, self._era), set(self._ended)
        phases: list[_Phase] = stream.remember((node.number, era), lambda: _phases(node, node.setting_in(era)))
        later = bisect.bisect(phases, self._row, key=lambda phase: phase.row)
        self._phase_ends = phases[later].row if later < len(phases) else math.inf
        for phase in phases[later - 1 :]:
            if self._until_first and not ended.isdisjoint(phase.read):
                break
            if live := [i for i in phase.read if i not in ended]:
                if phase.weights != self._weights:
                    self._weights, self._taken = phase.weights, [0] * len(self._inputs)
                return live
        return []

    def _before_an_end(self, live: list[int], count: int, sink: Sink | None) -> int:
        """How many of the next rows can be drawn without one input going past the place where another ends."""
        reach = []
        for i, rows in self._leap(live, count + 2 * len(live)).items():
            reach.append(self._taken[i] + self._look_ahead(i, rows, sink, self.context))
        rows = int(rows_until_first_ends(reach, [self._weights[i] for i in live]))
        return max(1, min(count, rows - sum(self._taken[i] for i in live)))

    def _look_ahead(self, i: int, count: int, sink: Sink | None, context: Context) -> int:
        ahead = restored(self._child(replace(context, blocked=False, failure=None), i), self._inputs[i].state())
        return ahead.advance(count, sink and Sink(listed=False))

    def _leap(self, live: list[int], count: int) -> dict[int, int]:
        """Each input's share of a stretch that falls short of `count` rows by at most two for each input."""
        time = (sum(self._taken[i] for i in live) + count - len(live)) / sum(self._weights[i] for i in live)
        return {i: max(0, _rows_before(time, self._weights[i]) - self._taken[i]) for i in live}

    def _merge(self, live: list[int], count: int, sink: Sink | None) -> int:
        """Draws the next `count` rows, less those that turn out not to exist."""
        candidates = self._leap(live, count + 2 * len(live))
        times = [(np.arange(rows) + (self._taken[i] + 0.5)) / self._weights[i] for i, rows in candidates.items()]
        owners: NDArray[np.int64] = np.repeat(live, list(candidates.values()))
        chosen = np.argsort(np.concatenate(times), kind="stable")[:count]
        wanted = np.bincount(owners[chosen], minlength=len(self._inputs)).tolist()
        refs, start, moved = np.full(len(owners), -1), 0, 0
        for i, rows in candidates.items():
            own = sink and sink.branch()
            drawn = self._draw(i, wanted[i], own)
            if own and own.listed and drawn:
                refs[start : start + drawn] = own.refs()
            start, moved = start + rows, moved + drawn
        if sink and sink.listed:
            refs = refs[chosen]
            sink.parts.append(refs if moved == count else refs[refs >= 0])
        return moved

    def _draw(self, i: int, count: int, sink: Sink | None) -> int:
        if count and self.context.blocked and not self.context.failure:  # the ledger then waits for all at once
            self._look_ahead(i, count, sink, replace(self.context, seen={}))
        drawn = self._inputs[i].advance(count, sink) if count and not self.context.blocked else 0
        self._taken[i] += drawn
        self._rows[i] += drawn
        if drawn < count and not self.context.blocked:
            self._ended.append(i)
        return drawn
