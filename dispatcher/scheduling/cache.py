"""The blocks of a job's `cache`, which outlast the ledger that had them computed.

Each is remembered with its outcome, so a later pass takes it as finished and asks for nothing beneath it.
"""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dataset_core.order.blocks import Block, BlockId, is_same
from dispatcher.outbox import Outbox
from dispatcher.scheduling.cluster import Worker

if TYPE_CHECKING:
    from dispatcher.scheduling.ledger import Entry, Ledger


@dataclass(eq=False)
class Kept:
    """With a `notice`, it lies in its worker's store. Without, that worker can load it from a file."""

    cache: "Cache"
    block: Block
    worker: Worker | None  # None if it has no rows
    ticket: int = 0
    notice: bytes = b""
    size: int = 0
    borrowers: dict["Entry", None] = field(default_factory=dict)


class Cache:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._kept: dict[BlockId, Kept] = {}
        self._first_rows: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by level, in order

    def __contains__(self, place: BlockId) -> bool:
        return place in self._kept

    def rows_before_next(self, place: BlockId) -> float:
        rows = self._first_rows.get(place[:3], [])
        return rows[at] - place.part if (at := bisect.bisect(rows, place.part)) < len(rows) else math.inf

    def entry_for(self, ledger: "Ledger", place: BlockId) -> "Entry":
        block = self._kept[place].block
        return ledger.new_entry(place, **_facts(block))

    def offer(self, entry: "Entry") -> None:
        """Keeps a finished block. The caches of all jobs together fill half a store at most."""
        outcome, worker = entry.outcome, entry.home
        if entry.node.cache is None or entry.id in self._kept or not outcome or outcome.HasField("failure"):
            return
        kept = Kept(self, Block(entry.id, **_facts(entry)), worker)  # type: ignore[arg-type]
        if worker and not worker.usable:
            return
        if worker and not entry.node.cache:
            if worker.kept_bytes + entry.size > worker.budget / 2:
                return
            kept.ticket, kept.notice, kept.size = entry.ticket, entry.notice, entry.size
            worker.kept_bytes += kept.size
            del worker.held[entry]  # its bytes stay among the held ones
            self._lend(kept, entry)
        if worker:
            worker.kept[kept] = None
        self._kept[entry.id] = kept
        bisect.insort(self._first_rows[entry.id[:3]], entry.id.part)

    def lend(self, entry: "Entry") -> bool:
        """Gives an entry its home, if a store has it."""
        if (kept := self._find(entry)) and kept.notice:
            self._lend(kept, entry)
        return bool(entry.kept)

    def holder(self, entry: "Entry") -> Worker | None:
        kept = self._find(entry)
        return kept.worker if kept else None

    def drop(self, kept: Kept) -> None:
        del self._kept[kept.block.id]
        rows = self._first_rows[kept.block.id[:3]]
        del rows[bisect.bisect_left(rows, kept.block.id.part)]
        for entry in list(kept.borrowers):
            entry.ledger.evict(entry)
        if worker := kept.worker:
            del worker.kept[kept]
            worker.kept_bytes, worker.held_bytes = worker.kept_bytes - kept.size, worker.held_bytes - kept.size
            if kept.notice and worker.alive:
                self._outbox.to_worker(worker.id, urgent=False).drop.append(kept.ticket)

    def close(self) -> None:
        for kept in reversed(list(self._kept.values())):
            self.drop(kept)

    def _find(self, entry: "Entry") -> Kept | None:
        kept = self._kept.get(entry.id) if entry.outcome else None
        same = kept and kept.block.outcome and entry.outcome and is_same(kept.block.outcome, entry.outcome)
        return kept if kept and same and kept.block.input_rows == entry.input_rows else None

    def _lend(self, kept: Kept, entry: "Entry") -> None:
        entry.home, entry.ticket, entry.notice, entry.size = kept.worker, kept.ticket, kept.notice, kept.size
        entry.kept, kept.borrowers[entry] = kept, None


def _facts(block: Block) -> dict[str, object]:
    return {name: getattr(block, name) for name in ("outcome", "input_rows", "anchor", "seen", "anchors", "cut_short")}
