"""Reading the blocks of a split in turn, and the readers that an executor keeps open between them."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays.types import is_ragged
from dataset_core.compute.bundles import source_of
from dataset_core.compute.reading import Read, SplitReader
from dataset_core.sources.base import Listing, Source, Split

Name = tuple[int, ...]  # starts as a block's id does, with the node, the copy and the lap


def _row_bytes(array: pa.Array) -> NDArray[np.int64] | int:
    """The bytes of each row's strings and lists, which are the same however the rows were batched."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(_row_bytes, array.flatten()))
    wide = kind in (pa.large_binary(), pa.large_string()) or pa.types.is_large_list(kind)
    if not (wide or is_ragged(kind) or kind in (pa.binary(), pa.string())):
        return 0
    width = 8 if wide else 4
    offsets: NDArray[np.int64] = np.frombuffer(
        array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width
    ).astype(np.int64)
    if is_ragged(kind) and len(array.values):
        offsets = np.append(0, np.cumsum(np.full(len(array.values), 4) + _row_bytes(array.values)))[offsets]
    return np.diff(offsets)


@dataclass(frozen=True)
class _Watched(Source):
    """Shows each batch of records, with its first row, before it is decoded."""

    counted = False

    source: Source
    show: Callable[[pa.RecordBatch, int], None]

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.source.name)

    def inspect(self) -> Listing:
        return self.source.inspect()

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        row = 0
        for batch in self.source.read(split, schema, batch_rows):
            self.show(batch, row)
            row += len(batch)
            yield batch

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        return self.source.decode(batch, split, row, schema)


class PartReader:
    """Goes forward through one split. With `block_bytes`, a block also ends where its records reach that size."""

    def __init__(
        self,
        source: Source,
        split: Split,
        schema: pa.Schema,
        block_rows: int,
        block_bytes: int = 0,
        skip_errors: bool = False,
    ) -> None:
        self._block_rows, self._block_bytes = block_rows, block_bytes
        self._edges, self._shown, self._bytes = [0], 0, 0  # the last: since the last edge
        source = source_of(source, split)
        self._reader = SplitReader(
            _Watched(source, self._show) if block_bytes else source, split, schema, block_rows, skip_errors=skip_errors
        )
        self.part = self.first_row = 0  # the next to read, and where the last began
        self.ended = False

    def read(self, part: int, rows: range) -> Read:
        """`rows` are the block's, unless its bytes decide."""
        self.part, self.first_row = part + 1, rows.start
        if not self._block_bytes:
            return self._reader.read(rows.start, rows.stop)
        reads: list[Read] = []
        while not reads or not (
            reads[-1].last or reads[-1].failure or self._edges[part + 1 : part + 2] == [self._reader.row]
        ):
            stop = self._edges[part + 1] if len(self._edges) > part + 1 else self._shown
            self.first_row = self._edges[part] if len(self._edges) > part else stop
            reads.append(self._reader.read(max(self.first_row, self._reader.row), stop))
        filled = [read.batch for read in reads if len(read.batch)] or [reads[-1].batch]
        batch, skipped = pa.concat_batches(filled) if len(filled) > 1 else filled[0], [r for r in reads if r.skipped]
        places = tuple(row for read in skipped for row in read.skipped_rows)
        self.ended = reads[-1].last
        return Read(
            batch, reads[-1].last, reads[-1].failure, len(places), skipped[0].first_skipped if skipped else None, places
        )

    def close(self) -> None:
        self._reader.close()

    def _show(self, batch: pa.RecordBatch, row: int) -> None:
        if not len(batch := batch.slice(max(0, self._shown - row))):  # read again after a failure
            return
        ends = self._bytes + np.cumsum(np.ones(len(batch), np.int64) + sum(map(_row_bytes, batch.columns)))
        first, self._shown, before = self._shown, self._shown + len(batch), 0
        while True:
            full = first + int(ends.searchsorted(before + self._block_bytes)) + 1
            if (edge := min(full, self._edges[-1] + self._block_rows)) > self._shown:
                break
            self._edges.append(edge)
            before = int(ends[edge - first - 1])
        self._bytes = int(ends[-1]) - before


class OpenReaders:
    """Nobody says when a reader is no longer needed, so the one that has waited longest makes room."""

    def __init__(self) -> None:
        self._readers: dict[PartReader, Name] = {}

    def take(self, name: Name, part: int, capacity: int) -> PartReader | None:
        """Removes and returns the reader of this name that is nearest before `part`."""
        usable = [reader for reader, its in self._readers.items() if its == name and reader.part <= part]
        if best := max(usable, key=lambda reader: reader.part, default=None):
            del self._readers[best]
        others = [(reader, its[2]) for reader, its in self._readers.items() if its[:2] == name[:2]]
        # Two passes may be under way at once. An earlier one was left unfinished.
        laps = [*dict.fromkeys([name[2], *(lap for _, lap in reversed(others))])][:2]
        # Those that have ended take no room from the others.
        ages = {False: itertools.count(1), True: itertools.count(1)}
        for reader, lap in reversed(others):
            if next(ages[reader.ended]) >= capacity or lap not in laps:
                del self._readers[reader]
                reader.close()
        return best

    def keep(self, name: Name, reader: PartReader) -> None:
        self._readers[reader] = name

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[0].close()
