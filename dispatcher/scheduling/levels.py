"""The upper blocks that one walk has cut ahead of its cursor."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

from dataset_core.order.blocks import Block, BlockId, State
from dataset_core.order.cursor import Need
from dataset_core.order.cutting import OVERRUN, cut_block
from dataset_core.order.outline import Node
from dispatcher.scheduling.ledger import FIRST_ROW, Entry, Ledger

Anchor = Callable[[], State | None]


@dataclass(eq=False)
class _Level:
    """One node in one pass."""

    blocks: list[Entry] = field(default_factory=list)  # in order
    cuts: int = 0
    lowest: float = 0  # the first row that anything has asked about in this round
    # Of the last blocked cut, eager or not: its row, the blocks that it asked about, and how many were finished.
    stuck: dict[bool, tuple[int, list[Entry], int]] = field(default_factory=dict)
    progress: tuple[int, State] | None = None

    def index_after(self, row: int) -> int:
        return bisect.bisect(self.blocks, row, key=FIRST_ROW)

    def at(self, row: int) -> Entry | None:
        entry = self.blocks[index - 1] if (index := self.index_after(row)) else None
        return entry if entry and (row == entry.id.part or row < entry.stop) else None


class Levels:
    """The ledger and the planner that a walk's cursors see. What they touch in a round stays wanted."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._stream = ledger, ledger.stream
        self._levels: dict[tuple[int, ...], _Level] = {}
        self._earlier: dict[tuple[int, ...], _Level] = {}
        self._breadth = self._room = 0.0
        self.wanted: dict[Entry, None] = {}
        self.asked: list[Entry] = []  # about, by cursors that advanced
        self.awaited_rows = 0  # by a reader, beyond the cursor
        self.ending = False  # whether a trainer has come to where the cursor is
        self.rounds: dict[int, int] = {}

    @property
    def eager(self) -> bool:
        """Whether a cursor that finds no block gets one cut, of as many rows as there are."""
        return self.awaited_rows > 0

    def begin_round(self, breadth: float, room: float) -> None:
        """Levels that go untouched until the next round are forgotten."""
        for level in self._levels.values():
            passed = bisect.bisect_left(level.blocks, level.lowest, key=FIRST_ROW)
            level.blocks[:passed] = [entry for entry in level.blocks[:passed] if entry.stop > level.lowest]
        self._earlier, self._levels, self._breadth, self._room = self._levels, {}, breadth, room
        self.wanted, self.asked = {}, []

    # ---- As a ledger

    def blocks(self, ids: Sequence[BlockId]) -> Sequence[Block]:
        entries = cast(list[Entry], list(map(self._ledger.first_level.get, ids)))
        if not all(entries):
            entries = list(map(self._first_level, ids))
        self.asked += entries
        return entries

    def block_at(self, place: BlockId, anchor: Anchor) -> Block | None:
        level = self._level(place)
        entry = level.at(place.part) or (self._cut(level, place, anchor, math.inf) if self.eager else None)
        self.asked += [entry] if entry else []
        return entry

    def round_end(self, first_copy: int) -> int | None:
        if (end := self._ledger.policy.round_end(first_copy, self.ending)) is not None:
            self.rounds[first_copy] = end
        return end

    # ---- As a planner

    def need(self, rows: float, most: float, share: float) -> Need:
        return Need(rows, self._breadth * share, self._room * share, most, share)

    def stretch(self, scan: Node) -> float:
        return max(1.0, self._ledger.costs[scan.number].rows)

    def want(self, block: BlockId, need: Need | None) -> Block | None:
        if need and need.met and self._ledger.first_level.get(block) not in self._ledger.wanted:
            return None
        self.wanted[entry := self._first_level(block)] = None
        return entry

    def want_level(self, place: BlockId, anchor: Anchor, need: Need) -> None:
        level, node, cost = self._level(place), self._stream.outline.nodes[place.node], self._ledger.costs[place.node]
        row, size, unfinished, first = place.part, self._block_rows(node), 0, True
        kept: object = None
        while True:
            enough = not first and (need.met or unfinished >= self._breadth * need.share)
            if (entry := level.at(row)) is None and not enough:
                entry = self._cut(level, place._replace(part=row), anchor, need.most if node.keeps_count else math.inf)
            if entry is None:
                break
            if not (enough or entry.outcome or entry.attempts) and entry.input_rows > OVERRUN / 2 * size:
                entry.split(size)
            # Queued blocks are called back if the rows have turned out far larger than they were thought to be.
            if not enough or entry.outcome or (entry.attempts and need.bytes > -self._room):
                self.wanted[entry] = None
            elif need.bytes > 0 and entry.inputs is not kept:  # the look-ahead has shrunk; they will be needed soon
                self.wanted.update((each, None) for each in entry.inputs if each.home)
                kept = entry.inputs
            if entry.outcome and entry.outcome.HasField("failure"):
                need.most = 0
            if not entry.input_rows or (entry.outcome and entry.outcome.HasField("failure")):
                return
            rows = entry.outcome.rows if entry.outcome else entry.input_rows * cost.rows
            rows *= (entry.stop - row) / entry.input_rows
            need.cover(rows, entry.outcome.bytes if entry.outcome else entry.input_rows * cost.bytes, 1)
            unfinished += not entry.outcome
            row, anchor, first = entry.stop, _anchor_after(entry), False
        state = level.progress[1] if level.progress and level.progress[0] == row else anchor()
        gathers = (
            node.inputs[0].has_blocks and node.op == "level" and place._replace(part=row) not in self._ledger.cache
        )
        if gathers and (need.most > 0 or not node.keeps_count):
            each = self._stream.share.size if node.wrapped else 1
            most = need.most * each + self._stream.group_rows(node) if node.keeps_count else math.inf
            below = self.need(size * max(1.0, need.blocks), most, need.share)
            self._stream.below(place._replace(part=row), state, self).prepare(below, self)
        need.most = 0

    def _block_rows(self, node: Node) -> int:
        """Fewer where the stream is so short that executors would stand idle, or the stores are small."""
        stream, cost = self._stream, self._ledger.costs[node.number]
        executors = self._breadth / self._ledger.timing.ahead
        most = stream.estimate(node.inputs[0]) / (OVERRUN * executors) if node.stages else math.inf
        most = min(most, self._room / 2 / max(1.0, cost.bytes))
        return cost.block_rows(stream, node, most, self._ledger.block_seconds, self._room / self._breadth)

    def _first_level(self, name: BlockId) -> Entry:
        if (entry := self._ledger.first_level.get(name)) is None:
            entry = self._ledger.first_level[name] = self._ledger.new_entry(name)
        return entry

    def _level(self, place: BlockId) -> _Level:
        if (level := self._levels.get(place[:3])) is None:
            level = self._levels[place[:3]] = self._earlier.get(place[:3]) or _Level()
            level.lowest = place.part
        level.lowest = min(level.lowest, place.part)
        return level

    def _cut(self, level: _Level, place: BlockId, anchor: Anchor, most: float) -> Entry | None:
        """None while the rows below are not counted. It is not tried again until more of them are."""
        stream, ledger, node = self._stream, self._ledger, self._stream.outline.nodes[place.node]
        if place in ledger.cache:
            return self._add(level, ledger.cache.entry_for(ledger, place))
        row, asked, finished = level.stuck.get(self.eager, (-1, [], 0))
        if row == place.part and finished == _finished(asked) < len(asked):
            self.asked += asked
            for each in asked:
                if each.node.op != "scan":
                    self._level(each.id)
            return None
        state = level.progress[1] if level.progress and level.progress[0] == place.part else anchor()
        group, rows = stream.group_rows(node), self._block_rows(node)
        if node.number in stream.top_nodes and node.op == "level":
            left = stream.estimate(node.inputs[0]) - place.part
            if rows < left < rows + stream.share.in_rows_of(node.inputs[0]).size <= 2 * rows:
                rows = math.ceil(left / group) * group  # or a batch could span the rest, and be three ranges
        # A lost level is cut again up to the blocks that it still has.
        index = level.index_after(place.part)
        later = [each.id.part - place.part for each in level.blocks[index : index + 1]]
        most = min([most * (group if node.wrapped else 1), ledger.cache.rows_before_next(place), *later])
        rows, before = rows if rows <= most else max(1, -(-int(most) // group)) * group, len(self.asked)
        entry, cut = cut_block(stream, place, state, rows, self, ledger.new_entry, self.eager)
        if node.number in stream.top_nodes and self.eager:
            # A reader waits for the rest of its step, and for no more.
            step = min(rows, math.ceil(self.awaited_rows * (group if node.wrapped else 1) / group) * group)
            if step < rows and _falls_short(entry, step):
                del self.asked[before:]
                entry, cut = cut_block(stream, place, state, step, self, ledger.new_entry, eager=True)
            if _falls_short(entry, step) and len({each for each in self.asked[before:] if not each.outcome}) > 1:
                entry = None  # a part is of no use yet, and they would no longer be awaited
        if entry is None:
            asked = list(dict.fromkeys(self.asked[before:]))
            level.stuck[self.eager] = (place.part, asked, _finished(asked))
            if (progress := cut.progress) and cut.cursor.context.blocked and progress != state:
                level.progress, level.stuck, ledger.changed = (place.part, progress), {}, True
            return None
        del self.asked[before:]
        inputs = list(cut.sink.blocks)
        if index and (last := level.blocks[index - 1]).inputs == inputs and last.seen == entry.seen:
            entry.inputs, entry.seen = last.inputs, last.seen  # so that a window is looked through once for them all
        else:
            entry.inputs = [each for each in inputs if isinstance(each, Entry)]
        ledger.cache.offer(entry)
        return self._add(level, entry)

    def _add(self, level: _Level, entry: Entry) -> Entry:
        entry.turn, level.cuts = level.cuts, level.cuts + 1
        bisect.insort(level.blocks, entry, key=FIRST_ROW)
        entry.siblings, level.stuck = level.blocks, {}
        self._ledger.changed |= bool(entry.outcome)  # it ends a level or was cached; those above have yet to see it
        return entry


def _falls_short(entry: Entry | None, rows: int) -> bool:
    return entry is None or 0 < entry.input_rows < rows


def _finished(entries: list[Entry]) -> int:
    return sum(1 for entry in entries if entry.outcome)


def _anchor_after(entry: Entry) -> Anchor:
    return lambda: entry.ledger.stream.anchor_in(entry, entry.stop)
