"""Reading ranges of rows from splits that can only be read from their start."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks
from dataset_core.errors import DataServiceError, SourceError
from dataset_core.sources import schemas
from dataset_core.sources.bad_records import BadRecords
from dataset_core.sources.base import IndexedSource, Source, Split
from dataset_core.sources.files import retry_transient


@dataclass(frozen=True)
class Read:
    batch: pa.RecordBatch
    last: bool
    failure: DataServiceError | None = None  # follows the rows of `batch`
    skipped: int = 0  # records that do not parse, and are not in `batch`
    first_skipped: DataServiceError | None = None
    skipped_rows: tuple[int, ...] = ()  # their places in the split


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


@contextlib.contextmanager
def reading(name: str, row: int) -> Iterator[None]:
    """Names the place in any error that a source lets out."""
    try:
        yield
    except DataServiceError:
        raise
    except BadRecords as bad:
        raise bad.error from None
    except Exception as error:
        raise SourceError(f"cannot read {name} at row {row}: {type(error).__name__}: {error}") from error


def take_rows(source: IndexedSource, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> Read:
    try:
        with reading(source.name, int(rows[0])):
            return Read(retry_transient(lambda: source.take(rows, schema, split)), last=False)
    except DataServiceError as error:
        return Read(no_rows(schema), last=False, failure=error)


def decoded(source: Source, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
    """What a source has read from this row of a split on, with the dataset's columns and types."""
    with reading(split.label or source.name, split.first_row + row):
        return _decoded(source, batch, split, row, schema)


def _decoded(source: Source, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
    batch = source.decode(batch, split, row, schema)
    if batch.schema.equals(schema):
        return batch
    columns = []
    for field in schema:
        try:
            columns.append(schemas.cast(batch[field.name], field.type))
        except (KeyError, TypeError, ValueError, pa.ArrowException) as error:
            raise SourceError(
                f"column {field.name!r} of {split.label or source.name} does not fit the dataset's type "
                f"{field.type}: {error}"
            ) from error
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def decoded_parts(
    source: Source, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema
) -> Iterator[pa.RecordBatch | DataServiceError]:
    """As `decoded`, in parts, with an error in place of each record that does not parse."""
    todo: list[range | DataServiceError] = [range(len(batch))]
    while todo:
        if not isinstance(rows := todo.pop(), range):
            yield rows
            continue
        with reading(split.label or source.name, split.first_row + row + rows.start):
            try:
                part = _decoded(source, picks.cut(batch, rows), split, row + rows.start, schema)
            except BadRecords as bad:
                for at in reversed(bad.rows):
                    todo += filter(None, [rows[at + 1 :], bad.error])
                    rows = rows[:at]
                todo += [rows] if rows else []
                continue
        yield part


class SplitReader:
    """Goes forward through one split. After a transient error it opens the split again and catches up."""

    def __init__(
        self, source: Source, split: Split, schema: pa.Schema, batch_rows: int, *, skip_errors: bool = False
    ) -> None:
        self._source, self._split, self._schema, self._batch_rows = source, split, schema, batch_rows
        self._skip_errors = skip_errors
        self._batches: Generator[pa.RecordBatch, None, None] | None = None
        self._ahead: pa.RecordBatch | None = None  # starts at `row`
        self.row = 0

    def read(self, start: int, stop: int) -> Read:
        """`start` and `stop` count records, those that do not parse among them."""
        parts, last, failure = [], False, None
        skipped: dict[int, DataServiceError] = {}
        try:
            while self.row < stop and (batch := self._peek()) is not None:
                used = min(len(batch), stop - self.row)
                if self.row + used > start:
                    at = max(start, self.row)
                    for part in self._decode(batch[at - self.row : used], at):
                        if not isinstance(part, DataServiceError):
                            parts.append(part)
                            at += len(part)
                        elif self._skip_errors:
                            skipped[at], at = part, at + 1
                        else:
                            raise part
                self._ahead = batch.slice(used) if used < len(batch) else None
                self.row += used
            if not self._source.counted:
                last = self._peek() is None
            elif self.row < stop:
                raise SourceError(f"{self._name} ends after {self.row} rows, not {self._split.rows}")
        except DataServiceError as error:
            failure = error
        batch = pa.concat_batches(parts) if len(parts) > 1 else parts[0] if parts else no_rows(self._schema)
        return Read(batch, last, failure, len(skipped), next(iter(skipped.values()), None), tuple(skipped))

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    @property
    def _name(self) -> str:
        return self._split.label or self._source.name

    def _decode(self, records: pa.RecordBatch, row: int) -> Iterator[pa.RecordBatch | DataServiceError]:
        return decoded_parts(self._source, records, self._split, row, self._schema)

    def _peek(self) -> pa.RecordBatch | None:
        if self._ahead is None:
            with reading(self._name, self._split.first_row + self.row):
                self._ahead = retry_transient(self._next)
        return self._ahead

    def _next(self) -> pa.RecordBatch | None:
        self._batches = self._batches or self._open()
        try:
            return next(self._batches, None)
        except BaseException:
            self._batches = None
            raise

    def _open(self) -> Generator[pa.RecordBatch, None, None]:
        behind = self.row
        for batch in self._source.read(self._split, self._schema, self._batch_rows):
            if len(batch) > behind:
                yield batch.slice(behind)
            behind = max(0, behind - len(batch))
