"""The cursor of `mix`.

Row k of an input has the time `(k + 0.5) / weight`, and the stream is all rows in order of time, ties going
to the earlier input. So the shares are right over every stretch, and an input that ends just has no later rows.
"""

import heapq
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dataset_core.arrays.picks import Refs
from dataset_core.order.cursor import Context, Counted, Cursor, Forecast, State

# A longer stretch that nobody reads is worked out without listing its rows.
_LISTED_ROWS = 1024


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


class Mix(Cursor):
    def __init__(self, context: Context, inputs: list[Cursor], weights: Sequence[float], until_first: bool) -> None:
        self._context, self._inputs, self._weights, self._until_first = context, inputs, list(weights), until_first
        self._asked = self._weights
        self._taken = [0] * len(inputs)  # since these weights took effect
        self._ended: list[int] = []

    def advance(self, count: int, sink: list[Refs] | None) -> int:
        moved = 0
        while moved < count and (live := self._live()):
            step = count - moved
            if self._until_first:  # no input may go past the place where another one ends
                step = min(step, max(1, self.available()))
            if sink is None and step > _LISTED_ROWS + 4 * len(live):
                moved += sum(self._draw(i, rows, None) for i, rows in self._leap(live, step).items())
            else:
                moved += self._merge(live, step, sink)
        return moved

    def available(self) -> int:
        if not (live := self._live()):
            return 0
        reach = [self._taken[i] + self._inputs[i].available() for i in live]
        rows = rows_until_first_ends(reach, [self._weights[i] for i in live])
        return int(rows) - sum(self._taken[i] for i in live)

    def in_use(self) -> list[Counted]:
        return [counted for i in self._live() for counted in self._inputs[i].in_use()]

    def upcoming(self) -> Iterator[Forecast]:
        def timed(i: int) -> Iterator[tuple[float, Forecast]]:
            rows = float(self._taken[i] + self._inputs[i].available())
            for forecast in self._inputs[i].upcoming():
                # A block is needed as soon as its window opens.
                lead = forecast.rows * self._context.scans[forecast.block.scan].cut.window_blocks
                yield (rows - lead) / self._weights[i], forecast
                rows += forecast.rows

        return (forecast for _, forecast in heapq.merge(*map(timed, self._live()), key=operator.itemgetter(0)))

    def state(self) -> State:
        self._change_weights_if_due()
        return {
            "weights": list(self._weights),
            "taken": list(self._taken),
            "ended": sorted(self._ended),
            "of": [cursor.state() for cursor in self._inputs],
        }

    def restore(self, state: State) -> None:
        self._weights, self._taken, self._ended = (list(state[name]) for name in ("weights", "taken", "ended"))
        for cursor, inner, *_ in zip(self._inputs, state["of"], self._weights, self._taken, strict=True):
            cursor.restore(inner)

    def _change_weights_if_due(self) -> None:
        """New weights hold from here on; they do not make up for the past."""
        if self._weights != self._asked and not self._context.replaying:
            self._weights, self._taken = self._asked, [0] * len(self._inputs)

    def _live(self) -> list[int]:
        self._change_weights_if_due()
        if self._until_first and any(self._weights[i] for i in self._ended):
            return []
        return [i for i, weight in enumerate(self._weights) if weight and i not in self._ended]

    def _leap(self, live: list[int], count: int) -> dict[int, int]:
        """Each input's share of a stretch that falls short of `count` rows by at most two for each input."""
        time = (sum(self._taken[i] for i in live) + count - len(live)) / sum(self._weights[i] for i in live)
        return {i: _rows_before(time, self._weights[i]) - self._taken[i] for i in live}

    def _merge(self, live: list[int], count: int, sink: list[Refs] | None) -> int:
        """Draws the next `count` rows, less those that turn out not to exist."""
        candidates = self._leap(live, count + 2 * len(live))
        times = [(np.arange(rows) + (self._taken[i] + 0.5)) / self._weights[i] for i, rows in candidates.items()]
        owners: NDArray[np.int64] = np.repeat(live, list(candidates.values()))
        chosen = np.argsort(np.concatenate(times), kind="stable")[:count]
        wanted = np.bincount(owners[chosen], minlength=len(self._inputs)).tolist()
        refs, start, moved = np.full(len(owners), -1), 0, 0
        for i, rows in candidates.items():
            parts: list[Refs] = []
            drawn = self._draw(i, wanted[i], None if sink is None else parts)
            if parts:
                np.concatenate(parts, out=refs[start : start + drawn])
            start, moved = start + rows, moved + drawn
        if sink is not None:
            refs = refs[chosen]
            sink.append(refs if moved == count else refs[refs >= 0])
        return moved

    def _draw(self, i: int, count: int, sink: list[Refs] | None) -> int:
        drawn = self._inputs[i].advance(count, sink) if count else 0
        self._taken[i] += drawn
        if drawn < count:
            self._ended.append(i)
        return drawn
