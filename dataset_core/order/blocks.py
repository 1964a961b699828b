"""How blocks are named, what is known of one, and how a source's splits are divided into them."""

import bisect
import functools
import itertools
import json
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataset_core.limits import MIB
from dataset_core.order.outline import Node
from dataset_core.order.shards import own_spans
from dataset_core.protos import service_pb2 as pb

State = dict[str, Any]
_KEY = struct.Struct("<HIQIQ")


class BlockId(NamedTuple):
    node: int
    copy: int  # which worker's copy, under parallel_epochs
    lap: int  # the epoch, mixed with the pass of each `repeat`
    split: int
    part: int  # above level 0, the first row of its input

    @property
    def key(self) -> bytes:
        return _KEY.pack(*self)

    @classmethod
    def from_key(cls, key: bytes) -> "BlockId":
        return cls(*_KEY.unpack(key))


@dataclass(eq=False)
class Block:
    """A range of what lies beneath it. Above level 0, one without input rows marks the end of its level."""

    id: BlockId
    outcome: pb.Outcome | None = None
    input_rows: int = 0
    anchor: State | None = None  # the state of the cursor below at its first row
    seen: Sequence["Block"] = ()  # what that cursor asks about on its way through
    cut_short: pb.Failure | None = None  # the failure below that ends it
    anchors: dict[int, State] = field(default_factory=dict)  # at other rows, as far as they were worked out
    _wire: bytes = b""

    @property
    def stop(self) -> int:
        return self.id.part + self.input_rows

    @functools.cached_property
    def known(self) -> "Known":
        return Known(self.seen)

    def message(self) -> pb.Block:
        anchor = "" if self.anchor is None else json.dumps(self.anchor)
        return pb.Block(
            key=self.id.key, input_rows=self.input_rows, anchor=anchor, outcome=self.outcome, cut_short=self.cut_short
        )

    @property
    def wire(self) -> bytes:
        """A Blocks message. Many tasks and consumers are told of one finished block, so it is serialised once."""
        self._wire = self._wire or pb.Blocks(blocks=[self.message()]).SerializeToString()
        return self._wire


def is_same(first: pb.Outcome, again: pb.Outcome) -> bool:
    """Whether a block that was computed again holds the same rows."""
    return all(
        getattr(first, name) == getattr(again, name)
        for name in ("rows", "digest", "group_digests", "group_counts", "buckets")
    )


def to_wire(blocks: Iterable[Block]) -> bytes:
    """The finished blocks, with all that they were worked out from."""
    found: dict[Block, None] = {}
    while blocks := [block for block in dict.fromkeys(blocks) if block not in found]:
        found.update(dict.fromkeys(blocks))
        blocks = itertools.chain.from_iterable({id(block.seen): block.seen for block in blocks}.values())
    return b"".join([block._wire or block.wire for block in found if block.outcome])


class Known:
    """A ledger of a few blocks: enough to walk one stretch of a stream again."""

    def __init__(self, blocks: Iterable[Block], rounds: Mapping[int, int] | None = None) -> None:
        self._by_id = {block.id: block for block in blocks}
        self._rounds = rounds or {}

    @classmethod
    def from_wire(cls, data: bytes, rounds: Mapping[int, int] | None = None) -> "Known":
        known = cls((), rounds)
        known._by_id = {block.id: block for block in map(known.parse, pb.Blocks.FromString(data).blocks)}
        return known

    def parse(self, message: pb.Block) -> Block:
        block = Block(
            BlockId.from_key(message.key),
            message.outcome if message.HasField("outcome") else None,
            message.input_rows,
            json.loads(message.anchor) if message.anchor else None,
            cut_short=message.cut_short if message.HasField("cut_short") else None,
        )
        block.known = self
        return block

    @functools.cached_property
    def _sorted(self) -> list[BlockId]:
        return sorted(self._by_id)

    def blocks(self, ids: Sequence[BlockId]) -> list[Block]:
        return [self._by_id.get(each) or Block(each) for each in ids]

    def block_at(self, place: BlockId, anchor: Callable[[], State | None]) -> Block | None:
        if place in self._by_id:
            return self._by_id[place]
        before = reversed(self._sorted[: bisect.bisect(self._sorted, place)])
        level = itertools.takewhile(lambda name: name[:3] == place[:3], before)
        return next((block for block in map(self._by_id.__getitem__, level) if block.stop > place.part), None)

    def round_end(self, first_copy: int) -> int | None:
        return self._rounds.get(first_copy)


def count_parts(split_rows: int, block_rows: int) -> int:
    """How many blocks a split has. A short remainder joins the block before it."""
    return max(1, (split_rows + block_rows // 2) // block_rows) if split_rows else 0


class Span(NamedTuple):
    """The rows that a scan reads of one split, or of a bundle of them."""

    splits: Sequence[int]
    start: int
    rows: int
    block_rows: int


class Spans:
    """A scan's splits as blocks are named after them."""

    def __init__(self, node: Node, info: pb.ScanInfo) -> None:
        sizes, self._counted = node.sizes, info.counted
        self.spans: list[Span] = []
        size, offset, split_rows, split_bytes = sizes.bundle or 1, 0, info.split_rows[:], info.split_bytes[:]
        for at in range(0, len(split_rows), size):
            rows, block_rows = sum(split_rows[at : at + size]), sizes.block_rows
            if sizes.block_bytes and (stored := sum(split_bytes[at : at + size])):
                block_rows = max(1, min(block_rows, sizes.block_bytes * rows // stored))
            start, stop = max(0, node.start - offset), rows if node.stop is None else min(rows, node.stop - offset)
            if stop > start:
                self.spans.append(Span(range(at, min(at + size, len(split_rows))), start, stop - start, block_rows))
            offset += rows
        if node.shards:
            self.spans = own_spans(self.spans, node, info)
        self.rows = sum(span.rows for span in self.spans)
        # A remainder that could not be foreseen is a block of its own.
        self.parts = [
            count_parts(span.rows, span.block_rows) if info.counted else -(-span.rows // span.block_rows)
            for span in self.spans
        ]
        self.blocks = sum(self.parts)

    def rows_of(self, block: BlockId) -> range:
        """Within its span. Where the source is not counted, the most that it can hold."""
        span, part = self.spans[block.split], block.part
        last = self._counted and part + 1 >= self.parts[block.split]
        return range(part * span.block_rows, span.rows if last else (part + 1) * span.block_rows)


def handy_rows(row_bytes: float) -> float:
    """How many rows to handle at once: few enough to stay in cache, and enough to outweigh a message.

    Large rows are only ever copied, at several GB/s, so it takes more of their bytes to do that.
    """
    return max(8 * MIB, min(256 * row_bytes, 32 * MIB)) / max(32.0, row_bytes)
