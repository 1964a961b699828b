"""Reading ranges of rows from splits that can only be read from their start."""

from collections.abc import Generator
from dataclasses import dataclass

import pyarrow as pa

from dataset_core.errors import DataServiceError, SourceError
from dataset_core.sources.base import Source, Split
from dataset_core.sources.files import retry_transient


@dataclass(frozen=True)
class Read:
    batch: pa.RecordBatch
    last: bool
    failure: DataServiceError | None = None  # follows the rows of `batch`


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in schema.types], schema=schema)


class SplitReader:
    """Goes forward through one split. After a transient error it opens the split again and catches up."""

    def __init__(self, source: Source, split: Split, schema: pa.Schema, batch_rows: int) -> None:
        self._source, self._split, self._schema, self._batch_rows = source, split, schema, batch_rows
        self._batches: Generator[pa.RecordBatch, None, None] | None = None
        self._ahead: pa.RecordBatch | None = None  # starts at `row`
        self.row = 0

    def read(self, start: int, stop: int) -> Read:
        parts, last, failure = [], False, None
        try:
            while self.row < stop and (batch := self._peek()) is not None:
                used = min(len(batch), stop - self.row)
                if self.row + used > start:
                    unwanted = max(0, start - self.row)
                    parts.append(self._conform(batch.slice(unwanted, used - unwanted)))
                self._ahead = batch.slice(used) if used < len(batch) else None
                self.row += used
            if not self._source.counted:
                last = self._peek() is None
            elif self.row < stop:
                raise SourceError(f"{self._name} ends after {self.row} rows, not {self._split.rows}")
        except DataServiceError as error:
            failure = error
        batch = pa.concat_batches(parts) if len(parts) > 1 else parts[0] if parts else no_rows(self._schema)
        return Read(batch, last, failure)

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        self._batches = None

    @property
    def _name(self) -> str:
        return self._split.file or self._source.name

    def _peek(self) -> pa.RecordBatch | None:
        if self._ahead is None:
            try:
                self._ahead = retry_transient(self._next)
            except DataServiceError:
                raise
            except Exception as error:
                row = self._split.first_row + self.row
                raise SourceError(
                    f"cannot read {self._name} at row {row}: {type(error).__name__}: {error}"
                ) from error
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

    def _conform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if batch.schema.equals(self._schema):
            return batch
        columns = []
        for field in self._schema:
            try:
                columns.append(batch[field.name].cast(field.type))
            except (KeyError, pa.ArrowException) as error:
                raise SourceError(
                    f"column {field.name!r} of {self._name} does not fit the dataset's type {field.type}: {error}"
                ) from error
        return pa.RecordBatch.from_arrays(columns, schema=self._schema)


class OpenReaders:
    """The readers that one executor keeps between blocks; the least recently used are closed."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._readers: list[tuple[object, SplitReader]] = []

    def take(self, name: object, row: int) -> SplitReader | None:
        """Removes and returns the reader of this name that is nearest before `row`."""
        usable = [entry for entry in self._readers if entry[0] == name and entry[1].row <= row]
        if not usable:
            return None
        best = max(usable, key=lambda entry: entry[1].row)
        self._readers.remove(best)
        return best[1]

    def keep(self, name: object, reader: SplitReader) -> None:
        self._readers.append((name, reader))
        if len(self._readers) > self._capacity:
            self._readers.pop(0)[1].close()

    def close(self) -> None:
        while self._readers:
            self._readers.pop()[1].close()
