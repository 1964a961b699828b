"""The interface that every source implements."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.sources.stores.base import File

PATIENCE_ROWS = 20_000  # read before settling for few results, or for a column of nothing but None


@dataclass(frozen=True)
class Split:
    """A part of the input that is read from its start, such as a file or a row group."""

    rows: int  # an estimate if the source is not `counted`; 0 only if it is surely empty
    file: str = ""
    locator: Any = None  # whatever the source needs to find it again
    first_row: int = 0  # its place in the file, for messages
    first_byte: int = 0  # likewise, where the rows before it have not been counted
    size: int = 0  # its uncompressed bytes according to the files' metadata; 0 if unknown

    @property
    def label(self) -> str:
        """What its row numbers refer to."""
        return f"{self.file} from byte {self.first_byte}" if self.first_byte else self.file

    def origin(self, row: int) -> tuple[str, int]:
        """Where a row, counted from `first_row`, lies: a file's label and its number there."""
        return self.label, row


@dataclass(frozen=True)
class Listing:
    """What a source found. It is made once and sent to every worker."""

    schema: pa.Schema
    splits: Sequence[Split]
    fingerprint: str  # changes when the rows do; checkpoints and shared jobs compare it
    reader_bytes: int = 4 << 20  # the memory that an open split holds; splits are bundled only if it is small
    contents: str = ""  # a digest of bytes from all over the files, to compare as well as `fingerprint`
    # A source that gives these can be resumed after files were added.
    files: Sequence[File] = ()  # in the order of their rows
    stamps: Sequence[str] = ()  # for each, whatever else `fingerprint` covers that is the same among other files
    file_rows: Sequence[int] = ()  # of each, if it is an `IndexedSource`
    density: float = 0  # unless it is `counted`: the rows for each stored byte of the files that were not sampled
    other_files: Sequence[str] = ()  # that it reads too, but does not count its rows by


class Source(abc.ABC):
    """Frozen, picklable data that says what to read. Creating one touches no file."""

    #: The name in messages and in a checkpoint's structure.
    name: ClassVar[str]
    #: Whether `inspect` learns each split's exact number of rows.
    counted: ClassVar[bool] = True
    #: Whether several executors may read one split side by side, each keeping its own blocks.
    shareable: ClassVar[bool] = True
    #: Whether `read` may be given only some of the schema's columns, and then saves the work of the others.
    columnar: ClassVar[bool] = False

    @abc.abstractmethod
    def inspect(self) -> Listing:
        """Lists the splits and fixes one schema. Runs on a worker, at registration."""

    @abc.abstractmethod
    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """Yields the split's rows, the same each time, in batches of any size (best `batch_rows`).

        An OSError is retried unless it says that the file is missing or forbidden. Raise SourceError
        for damage that no retry will mend.
        """

    def decode(self, batch: pa.RecordBatch, split: Split, row: int, schema: pa.Schema) -> pa.RecordBatch:
        """Finishes a slice of what `read` gave, one row for each; `row` is its place in the split.

        Rows that a reader passes over never get here, so parsing in this method makes resuming and sharing cheap.
        """
        return batch

    def files(self) -> list[str]:
        return []


class IndexedSource(Source):
    """A source with random access, and so with one split. `shuffle` permutes it fully."""

    @abc.abstractmethod
    def take(self, rows: range | NDArray[np.int64], schema: pa.Schema, split: Split) -> pa.RecordBatch:
        """These rows, in this order, in memory that is either read-only or the caller's to change."""

    def read(self, split: Split, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
        for start in range(0, split.rows, batch_rows):
            yield self.take(range(start, min(start + batch_rows, split.rows)), schema, split)
