"""Computing blocks in this process, when a cursor asks for them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.compute.gathering import Piece
from dataset_core.compute.sizes import MOST_WINDOW_BYTES
from dataset_core.errors import DataServiceError, to_failure
from dataset_core.order.blocks import Block, BlockId, State
from dataset_core.order.cutting import BLOCK_SECONDS, Cost, cut_block
from dataset_core.protos import service_pb2 as pb

if TYPE_CHECKING:
    from dataset_core.compute.blocks import Computer


@dataclass(eq=False)
class _Held(Block):
    batch: pa.RecordBatch | None = None


class OnDemand:
    """A ledger that computes each block when it is asked for, and keeps it while the level above is using it."""

    def __init__(self, computer: "Computer") -> None:
        self._computer, self._stream = computer, computer.stream
        self._costs = list(map(Cost.of_sample, self._stream.outline.nodes))
        self._held: dict[int, dict[BlockId, _Held]] = {node.number: {} for node in self._stream.outline.nodes}
        self._errors: dict[str, DataServiceError] = {}
        self.first_skipped = ""

    def blocks(self, ids: Sequence[BlockId]) -> list[Block]:
        return [self._held[each.node].get(each) or self._compute(_Held(each)) for each in ids]

    def block_at(self, place: BlockId, anchor: Callable[[], State | None]) -> Block | None:
        held, stream = self._held[place.node], self._stream
        covering = (
            each for each in held.values() if each.id[:3] == place[:3] and each.id.part < place.part < each.stop
        )
        if block := held.get(place) or next(covering, None):
            return block
        rows = self._costs[place.node].block_rows(stream, stream.outline.nodes[place.node])
        block, _ = cut_block(stream, place, anchor(), rows, self, _Held, eager=True)
        assert block is not None
        if block.input_rows:
            self.keep_only(self._compute(block).seen)
        return block

    def round_end(self, first_copy: int) -> int:
        return 1

    def fetch(self, pieces: Sequence[Piece]) -> list[picks.Part | None]:
        batches = [(getattr(block, "batch", None), rows) for block, rows in pieces]
        return [None if batch is None else picks.Part(batch, rows) for batch, rows in batches]

    def keep_only(self, blocks: Sequence[Block]) -> None:
        """Frees the other blocks of their levels, but for the first of a cached one."""
        kept = set(blocks)
        for node in {block.id.node for block in blocks}:
            spare = [block for block in self._held[node].values() if block not in kept]
            if self._stream.outline.nodes[node].cache is not None:
                sizes = itertools.accumulate(block.outcome.bytes if block.outcome else 0 for block in spare)
                spare = [block for block, size in zip(spare, sizes, strict=True) if size > MOST_WINDOW_BYTES]
            for block in spare:
                block.batch = self._held[node].pop(block.id).batch = None

    def original(self, error: DataServiceError) -> DataServiceError:
        """The error as it was raised, with the user's own exception as its cause, for a debugger."""
        return self._errors.get(str(error), error)

    def _compute(self, block: _Held) -> _Held:
        try:
            made = self._computer.compute(block, self.fetch, BLOCK_SECONDS)
            # The copy stands in for the store: a function may reuse the buffer that it returned.
            block.outcome, block.batch, error = made.outcome, picks.copy(made.batch), made.error
            if block.input_rows:
                block.input_rows = made.outcome.input_rows
                self._costs[block.id.node].add(self._stream.outline.nodes[block.id.node], made.outcome, made.seconds)
        except DataServiceError as raised:
            block.outcome, error = pb.Outcome(failure=to_failure(raised)), raised
        if error:
            self._errors.setdefault(block.outcome.failure.message, error)
        self.first_skipped = self.first_skipped or block.outcome.first_skipped
        self._held[block.id.node][block.id] = block
        return block
