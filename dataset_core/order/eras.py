"""Going on exactly when a pipeline has changed beneath a stage that was part of the way through its input.

An *era* lasts from one resume that changes something to the next. A position names the start of each group or window
that was begun, so its rows must be drawn again as they were then. A `Replay` beneath that stage holds the context in
the earlier era for those rows, and the outline says what each node was in it.
"""

from dataset_core.order.blocks import State
from dataset_core.order.cursor import Cursor, Need, Planner, Sink


class Replay(Cursor):
    """Stretches of a stream, each `[rows, era, whether they are passed over]`, and then the rest of it.

    If the stream ended within one, it comes up short there once, so that the group above is as short as it was.
    """

    def __init__(self, inner: Cursor) -> None:
        super().__init__(inner.context)
        self.inner = inner
        self._stretches: list[list[int]] = []

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = 0
        while self._stretches and (moved < count or self._stretches[0][2]):
            rows, era, passed = self._stretches[0]
            asked = rows if passed else min(rows, count - moved)
            with self.context.back_in(era):
                step = self.inner.advance(asked, None if passed else sink)
            self._stretches[0], moved = [rows - step, era, passed], moved + (0 if passed else step)
            if step < asked and (moved or self.context.blocked):
                return moved
            if step < asked or step == rows:
                del self._stretches[0]
        return moved + self.inner.advance(count - moved, sink)

    def prepare(self, need: Need, planner: Planner) -> None:
        self.advance(0, None)
        if not self._stretches:
            return self.inner.prepare(need, planner)
        need.cover(-unread(self._stretches))
        with self.context.back_in(self._stretches[0][1]):
            self.inner.prepare(need, planner)

    def state(self) -> State:
        inner = self.inner.state()
        return replayed(inner, list(self._stretches)) or inner

    def restore(self, state: State) -> None:
        self._stretches = [[int(rows), int(era), bool(passed)] for rows, era, passed in state["replay"]]
        self.inner = restored(self.inner, state["of"])


def restored(cursor: Cursor, state: State | None) -> Cursor:
    """A new cursor, moved to a state that may begin with a replay."""
    if state is not None:
        cursor = Replay(cursor) if "replay" in state else cursor
        cursor.restore(state)
    return cursor


def bare(cursor: Cursor) -> Cursor:
    return cursor.inner if isinstance(cursor, Replay) else cursor


def replayed(state: State | None, stretches: list[list[int]]) -> State | None:
    return {"replay": stretches, "of": state} if stretches else state


def unwrapped(state: State | None) -> tuple[State | None, list[list[int]]]:
    """The inverse of `replayed`."""
    return (state["of"], list(state["replay"])) if state and "replay" in state else (state, [])


def unread(stretches: list[list[int]]) -> int:
    return sum(rows for rows, _, is_unread in stretches if is_unread)


def skipped(state: State | None, rows: int, era: int) -> State | None:
    """The state some rows on. They are passed over when a cursor first moves from it."""
    state, stretches = unwrapped(state)
    made = []
    for length, its_era, passed in stretches:
        part = length if passed else min(length, rows)
        made += [[part, its_era, True], [length - part, its_era, False]]
        rows -= 0 if passed else part
    return replayed(state, [each for each in (*made, [rows, era, True]) if each[0]])
