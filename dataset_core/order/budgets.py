"""Length buckets whose batches hold a budget of tokens, and so fewer rows the longer those are.

Every step of the stream has as many *slots* as the shortest bucket's has rows. A batch's rows come first in its slots.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataset_core.order.blocks import State
from dataset_core.order.cursor import Sink
from dataset_core.order.permutations import Refs, permutation
from dataset_core.order.windows import BUCKET_SHIFT, FILLER, Below, Buckets
from dataset_core.seeds import derive

Ints = NDArray[np.int64]


class Budget(NamedTuple):
    tokens: int  # in one consumer's batch
    consumers: int

    def step_rows(self, lengths: Sequence[int]) -> list[int]:
        """For each bucket."""
        return [self.tokens // length * self.consumers for length in lengths]


def cut(counts: Ints, step_rows: Sequence[int]) -> Ints:
    """Where each step starts and the last one ends, among rows that are sorted with the longest bucket first.

    What is left of a bucket is made up to a step from the next, so only the last step can be short.
    """
    edges = [0]
    for end, size in zip(counts[::-1].cumsum().tolist(), step_rows[::-1], strict=True):
        edges += range(edges[-1] + size, end + size, size)
    return np.array([*edges[:-1], counts.sum()])


class Budgeted(Buckets):
    """A reader with another budget, or other consumers, cuts what is left of the window afresh.

    So the state lists each budget that this window has been read under, with the slot at which it began.
    """

    _budgets: list[tuple[int, Budget]]

    def __init__(self, below: Below, rows: int, lengths: Sequence[int], budget: Budget, seed: int) -> None:
        self._lengths, self._budget, self._slots = lengths, budget, budget.step_rows(lengths)[0]
        # Even where no block need be read, their buckets say how many steps there are.
        super().__init__(below._replace(exact=False), max(1, rows // budget.consumers), budget.consumers, seed)

    def study(self, window: Sink) -> None:
        self._buckets = buckets = self.buckets_of(window)
        left = np.argsort(~buckets, kind="stable")
        for (first, budget), (last, _) in itertools.pairwise([*self._budgets, (-1, self._budget)]):
            step_rows = budget.step_rows(self._lengths)
            edges = cut(np.bincount(buckets[left], minlength=len(step_rows)), step_rows)
            order = np.append(permutation(len(edges) - 2, derive(self._seed, self._number)), len(edges) - 2)
            if last >= 0:
                unread = np.ones(len(order), bool)
                unread[order[: (last - first) // step_rows[0]]] = False
                left = left[unread.repeat(np.diff(edges))]
        self._left, self._starts, self._stops = left, edges[order], edges[order + 1]

    def length(self, rows: int) -> int:
        return self._budgets[-1][0] + len(self._starts) * self._slots

    def arrange(self, window: Sink, rows: int, wanted: range) -> Refs:
        steps, slots = np.divmod(np.arange(wanted.start, wanted.stop) - self._budgets[-1][0], self._slots)
        consumers = self._budget.consumers
        consumer, row = np.divmod(slots, self._slots // consumers)
        places = self._starts[steps] + row * consumers + consumer  # in turn, so that all share a short step
        real, refs = places < self._stops[steps], np.full(len(places), FILLER)
        refs[real] = window.refs(self._left[places[real]])
        arranged: Refs = self._buckets[self._left[self._starts[steps]]].astype(np.int64) << BUCKET_SHIFT | refs
        return arranged

    def state(self) -> State:
        return {**super().state(), "budgets": [[slot, *budget] for slot, budget in self._budgets if slot < self._row]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._budgets = [(slot, Budget(*budget)) for slot, *budget in state["budgets"]]
        if not self._budgets or self._budgets[-1][1] != self._budget:
            self._budgets.append((self._row, self._budget))

    def _begin(self) -> None:
        super()._begin()
        self._budgets = [(0, self._budget)]
