"""`with_origin`: each row's file, and its number there. They are added as rows are read, so no cursor knows of them."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks, surprises
from dataset_core.compute.bundles import Bundle
from dataset_core.compute.reading import reading
from dataset_core.errors import SchemaError
from dataset_core.plan.names import printable
from dataset_core.plan.plan import ORIGIN_COLUMNS
from dataset_core.sources.base import Listing, Source, Split
from dataset_core.sources.files import retry_transient

FIELDS = tuple(map(pa.field, ORIGIN_COLUMNS, (pa.string(), pa.int64())))
_COUNTED_AT_ONCE = 4096
#: Of a source with random access: its files, and the row at which each begins.
Starts = tuple[list[str], NDArray[np.int64]]


def added_to(schema: pa.Schema) -> pa.Schema:
    if taken := set(ORIGIN_COLUMNS) & set(schema.names):
        raise SchemaError(f"with_origin adds the column {min(taken)!r}, which the source has already")
    return pa.schema([*surprises.visible(schema), *FIELDS, *surprises.hidden(schema)])


def appended(batch: pa.RecordBatch, files: pa.Array, rows: NDArray[np.int64]) -> pa.RecordBatch:
    place = len(surprises.visible(batch.schema))
    return batch.add_column(place, FIELDS[1], pa.array(rows, pa.int64())).add_column(place, FIELDS[0], files)


def bytes_without(batch: pa.RecordBatch) -> int:
    """What sizes that fix the order are measured on, since asking for origins must not change it."""
    return int(batch.drop_columns([name for name in ORIGIN_COLUMNS if name in batch.schema.names]).nbytes)


def starts_of(listing: Listing) -> Starts:
    return [file.name for file in listing.files] or [""], np.cumsum([0, *listing.file_rows[:-1]])


class Origins:
    """Those of one source, in one process."""

    def __init__(self, source: Source, splits: Sequence[Split], schema: pa.Schema, starts: Starts) -> None:
        self._source, self._splits, self._schema, self._starts = source, splits, schema, starts
        self._counts: dict[tuple[str, int], int] = {}

    def add(self, batch: pa.RecordBatch, split: Split, numbers: range | NDArray[np.int64]) -> pa.RecordBatch:
        """`numbers` are the places of the batch's rows in the split."""
        rows = (np.arange(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers)[: len(batch)]
        if split.file:
            members = split.members if isinstance(split, Bundle) else [split]
            names = pa.array([printable(member.file) for member in members], pa.string())
            starts = np.cumsum([0, *(member.rows for member in members[:-1])])
            shifts = np.array(list(map(self._first_row, members))) - starts
        else:
            names, starts, shifts = self._names, self._starts[1], -self._starts[1]
        owners = starts.searchsorted(rows, side="right") - 1
        return appended(batch, picks.take(pa.record_batch([names], ["_file"]), owners)[0], rows + shifts[owners])

    @functools.cached_property
    def _names(self) -> pa.Array:
        return pa.array(map(printable, self._starts[0]), pa.string())

    def _first_row(self, split: Split) -> int:
        """Where a file was cut by its bytes, the records before a split have to be counted."""
        if not split.first_byte:
            return split.first_row
        before = (each for each in self._splits if each.file == split.file and each.first_byte < split.first_byte)
        return sum(map(self._count, before))

    def _count(self, split: Split) -> int:
        if (key := (split.file, split.first_byte)) not in self._counts:
            with reading(split.label, 0):
                self._counts[key] = retry_transient(
                    lambda: sum(map(len, self._source.read(split, self._schema, _COUNTED_AT_ONCE)))
                )
        return self._counts[key]
