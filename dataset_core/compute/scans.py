"""Reading the blocks of level 0."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.picks import Rows
from dataset_core.compute import released
from dataset_core.compute.bundles import bundled
from dataset_core.compute.origins import Origins
from dataset_core.compute.parts import OpenReaders, PartReader
from dataset_core.compute.reading import Read, take_rows
from dataset_core.order.blocks import BlockId
from dataset_core.order.editions import AllSpans
from dataset_core.order.outline import Node
from dataset_core.order.permutations import permutation, permute
from dataset_core.seeds import derive
from dataset_core.sources.base import IndexedSource, Source, Split

Numbers = range | NDArray[np.int64]


class Scan:
    """One source in one process, as one node of an outline reads it."""

    def __init__(
        self,
        node: Node,
        spans: AllSpans,
        source: Source,
        splits: Sequence[Split],
        schema: pa.Schema,
        skip_errors: bool,
        origins: Origins | None,
    ) -> None:
        self._node, self._spans, self._source, self._schema = node, spans, source, schema
        self._splits, self._bundles = splits, dict[int, Split]()
        self._readers, self._skip_errors, self._origins = OpenReaders(), skip_errors, origins
        self.order = functools.lru_cache(2 * node.sizes.window_blocks)(self._order)

    def split(self, block: BlockId) -> Split:
        if block.split not in self._bundles:  # kept, since reading one teaches it the true sizes of its members
            self._bundles[block.split] = bundled([self._splits[i] for i in self._spans.spans[block.split].splits])
        return self._bundles[block.split]

    def numbers(self, block: BlockId, rows: Rows | None = None) -> Numbers:
        """The places in their split of a block's rows, or of some of them, as they are read."""
        span, within = self._spans.spans[block.split], self._spans.rows_of(block)
        scattered = self._node.indexed and self._node.shuffled == "rows"
        spread = not (self._node.indexed or self._node.sizes.sequential)
        if isinstance(rows, range):
            within, rows = within[rows.start : rows.stop], None
        if rows is None and not (scattered or spread):
            return self._spans.placed(block, range(span.start + within.start, span.start + within.stop))
        places = np.arange(within.start, within.stop) if rows is None else within.start + rows.astype(np.int64)
        if spread:
            return span.start + released.spread(places, span.rows)
        seed = derive(self._node.seed, 0, block.copy, block.lap)
        return self._spans.placed(block, span.start + (permute(places, span.rows, seed) if scattered else places))

    def place(self, block: BlockId) -> str:
        """Names a block for people."""
        split = self.split(block)
        if not (self._node.indexed or self._node.sizes.sequential):
            return f"some of rows {split.first_row} to {split.first_row + split.rows - 1} of {split.label}"
        first = self.first_row(block)
        return f"rows {first} to {first + len(self._spans.rows_of(block)) - 1} of {self.name(block)}"

    def first_row(self, block: BlockId) -> int:
        return self.split(block).first_row + self._spans.spans[block.split].start + self._spans.rows_of(block).start

    def name(self, block: BlockId) -> str:
        shuffled = "the shuffled " * (self._node.indexed and self._node.shuffled == "rows")
        return self.split(block).label or shuffled + self._source.name

    def trace(self, block: BlockId, number: int) -> tuple[str, str]:
        """The file of a row of a block's split, and its place in words."""
        file, row = self.split(block).origin(self.split(block).first_row + number)
        return file, f"row {row}" + (f" of {file}" if file else "")

    def shuffle_seed(self, block: BlockId) -> int:
        return derive(self._node.seed, *block._replace(split=block.split - self._spans.portion(block.copy).first)[1:])

    def _order(self, block: BlockId, rows: int) -> NDArray[np.int64]:
        """How `shuffle` permutes a block."""
        return permutation(rows, self.shuffle_seed(block))

    def take(self, block: BlockId, rows: Rows | None = None) -> Read:
        assert isinstance(self._source, IndexedSource)
        numbers = self.numbers(block, rows)
        return self._traced(block, take_rows(self._source, numbers, self._schema, self.split(block)), numbers)[0]

    def read(self, block: BlockId) -> tuple[Read, Numbers]:
        """The block's rows, and their places in the split."""
        numbers, span = self.numbers(block), self._spans.spans[block.split]
        sizes = self._spans.portion(block.copy).node.sizes
        if self._node.indexed:
            return self.take(block), numbers
        if not isinstance(numbers, range):
            read = released.read_spread(self._source, self.split(block), self._schema, numbers)
            return self._traced(block, read, numbers)
        counted = self._source.counted
        ends = counted and numbers.stop == span.start + span.rows
        reader = self._readers.take(block[:4], block.part, 2 * sizes.open_splits + 8) or PartReader(
            self._source,
            self.split(block),
            self._schema,
            len(numbers) if ends and not block.part else span.block_rows,
            0 if counted else sizes.block_bytes,
            self._skip_errors,
        )
        read = reader.read(block.part, numbers)
        if ends or read.failure:
            reader.close()
        else:  # also after the last block of an uncounted split: blocks beyond it may have been drawn
            self._readers.keep(block[:4], reader)
        places = range(reader.first_row, reader.first_row + len(read.batch) + read.skipped)
        return self._traced(block, read, np.setdiff1d(np.array(places), read.skipped_rows) if read.skipped else places)

    def _traced(self, block: BlockId, read: Read, numbers: Numbers) -> tuple[Read, Numbers]:
        if self._origins:
            read = replace(read, batch=self._origins.add(read.batch, self.split(block), numbers))
        return read, numbers

    def close(self) -> None:
        self._readers.close()
