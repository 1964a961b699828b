"""A source that has grown since a pass over it began: by files, or by a longer `take`.

The pass finishes the *edition* that it began, in the order that it had, and then reads what each later edition added.
Those are streams of their own, up to the first `repeat`, `take` or `mix`, and the `copy` of their blocks tells them
apart: 2n is the whole of edition n, and 2n - 1 what it added. The next pass reads the whole of the latest.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataset_core.order.blocks import BlockId, Spans, State
from dataset_core.order.cursor import Context, Cursor, Need, Planner, Sink, tally
from dataset_core.order.eras import restored
from dataset_core.order.outline import Edition, Node, Runs
from dataset_core.protos import service_pb2 as pb

Ints = NDArray[np.int64]


def members(runs: Runs) -> Ints:
    return np.concatenate([np.arange(0), *(np.arange(*run) for run in runs)])


def _without(runs: Runs, fewer: Runs) -> Runs:
    """`fewer` lies within `runs`."""
    edges = sorted(edge for run in (*runs, *fewer) for edge in run)
    return [[start, stop] for start, stop in zip(edges[::2], edges[1::2], strict=True) if stop > start]


def estimates(info: pb.ScanInfo, density: float) -> Ints:
    """The rows of each split of an uncounted source, in the files that were not sampled."""
    rows: Ints = np.maximum(1, np.round(density * np.array(info.split_stored))).astype(np.int64)
    return rows


class Portion(NamedTuple):
    """What one copy of a scan reads."""

    node: Node  # with its sizes
    spans: Spans
    first: int  # the number of its first span, among those of all copies
    rows: Runs | None  # of an indexed source, those that it reads, end to end


class AllSpans(Spans):
    """The spans of the source as it is now, followed by those of its other copies."""

    def __init__(self, node: Node, info: pb.ScanInfo) -> None:
        super().__init__(node, info)
        self._node, self._info, self._whole = node, info, Portion(node, self, 0, None)
        self._portions: dict[int, Portion] = {}
        if not node.editions:
            return
        self._whole = Portion(node, Spans(node, info), 0, None)
        so_far = node.editions[0].units
        for before, edition in zip((None, *node.editions), node.editions, strict=False):
            if edition is not node.editions[-1]:
                self._add(2 * edition.number, edition, edition.units, node.start)
            if before and info.counted:
                given = self._rows_in(so_far) if before.stop is None else min(before.stop, self._rows_in(so_far))
                so_far = [*so_far, *_without(edition.units, before.units)]
                self._add(2 * edition.number - 1, edition, so_far, max(node.start, given))
            elif before:
                self._add(2 * edition.number - 1, edition, _without(edition.units, before.units), 0)

    def portion(self, copy: int) -> Portion:
        return self._portions.get(copy, self._whole)

    def placed(self, block: BlockId, rows: range | Ints) -> range | Ints:
        """Where some rows of a block's span lie in their split."""
        if (runs := self.portion(block.copy).rows) is None:
            return rows
        starts, stops = np.array(runs).T
        ends = (stops - starts).cumsum()
        places = np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
        placed: Ints = places + (stops - ends)[ends.searchsorted(places, side="right")]
        return placed

    def _rows_in(self, units: Runs) -> int:
        if self._node.indexed:
            return sum(stop - start for start, stop in units)
        return int(np.array(self._info.split_rows, np.int64)[members(units)].sum())

    def _add(self, copy: int, edition: Edition, units: Runs, start: int) -> None:
        info, indexed = self._info, self._node.indexed
        splits = np.arange(1) if indexed else members(units)
        rows = np.array(info.split_rows, np.int64) if info.counted else estimates(info, edition.density)
        for first, stop, each in edition.sampled:
            rows[first:stop] = each
        own = pb.ScanInfo(
            split_rows=[self._rows_in(units)] if indexed else rows[splits].tolist(),
            split_bytes=np.array(info.split_bytes)[splits].tolist() if info.split_bytes and not indexed else [],
            counted=info.counted,
        )
        node = replace(self._node, start=start, stop=edition.stop, sizes=edition.sizes)
        spans = Spans(node, own)
        self._portions[copy] = Portion(node, spans, len(self.spans), units if indexed else None)
        self.spans += [span._replace(splits=splits[span.splits].tolist()) for span in spans.spans]
        self.parts += spans.parts


def copy_of(state: State) -> int:
    return int(2 * state["last"] - (state["last"] > state["first"]))


class Grown(Cursor):
    """One pass over the editions of a source. Which is its first is settled when it first moves."""

    def __init__(self, context: Context, scan: Node, child: Callable[[int], Cursor]) -> None:
        super().__init__(context)
        self._editions, self._child = scan.editions, child
        self._inner: Cursor | None = None
        self._first = self._last = self._skipped = 0

    def advance(self, count: int, sink: Sink | None) -> int:
        moved = (inner := self._begun()).advance(count, sink)
        while moved < count and not self.context.blocked and self._last < self._latest:
            self._last, self._skipped = self._last + 1, self._skipped + tally(inner.state(), "skipped")
            inner = self._inner = self._child(2 * self._last - 1)
            moved += inner.advance(count - moved, sink)
        return moved

    def prepare(self, need: Need, planner: Planner) -> None:
        self._begun().prepare(need, planner)
        for number in range(self._last + 1, self._latest + 1):
            if not need.met:
                self._child(2 * number - 1).prepare(need, planner)

    def state(self) -> State:
        of = self._inner and self._inner.state()
        return {"first": self._first, "last": self._last, "skipped": self._skipped, "of": of}

    def restore(self, state: State) -> None:
        self._first, self._last, self._skipped = state["first"], state["last"], state["skipped"]
        self._inner = state["of"] and restored(self._child(copy_of(state)), state["of"])

    @property
    def _latest(self) -> int:
        seen = (each.number for each in self._editions if each.era <= self.context.era)
        return max(seen, default=self._editions[0].number)

    def _begun(self) -> Cursor:
        if self._inner is None:
            self._first = self._last = self._latest
            self._inner = self._child(2 * self._last)
        return self._inner
