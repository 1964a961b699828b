"""The interface of a block stage, and what it is given while it runs."""

import abc
import traceback
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.errors import DataServiceError, SchemaError, UserFunctionError


@dataclass
class BlockRun:
    """The fate of one block as it passes through the stages."""

    file: str
    place: str  # the block, for messages
    skip_errors: bool
    origins: range | NDArray[np.int64] | None = None  # each row's number in the input, while that is known
    origin: Callable[[int], tuple[str, int]] | None = None  # the file and row of such a number, if `file` is several
    failure: DataServiceError | None = None
    skipped: int = 0
    first_skipped: DataServiceError | None = None
    digest: int = 0
    bucket_rows: Sequence[int] = ()

    def note_survivors(self, counts: NDArray[Any]) -> None:
        """Records how many rows came of each input, so that a recomputed block can be compared."""
        self.digest = zlib.crc32(counts.astype("<i8").tobytes(), self.digest)

    def reject(self, error: DataServiceError) -> bool:
        """Records a bad row. True if the block goes on without it, False if it ends there."""
        if self.skip_errors:
            self.skipped += 1
            self.first_skipped = self.first_skipped or error
        else:
            self.failure = error
        return self.skip_errors

    def where(self, row: int | None) -> str:
        return self._trace(row)[1]

    def _trace(self, row: int | None) -> tuple[str, str]:
        if row is None or self.origins is None:
            return self.file, self.place
        file, number = self.origin(int(self.origins[row])) if self.origin else (self.file, self.origins[row])
        return file, f"row {number}" + (f" of {file}" if file else "")

    def blame(self, cause: Exception, stage: str, row: int | None = None) -> UserFunctionError:
        file, place = self._trace(row)
        frames = cause.__traceback__ and cause.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(cause), cause, frames)).rstrip()
        kind = type(cause).__name__
        error = UserFunctionError(f"{stage} raised {kind} on {place}: {cause}\n\n{trace}", kind, stage, file)
        error.__cause__ = cause
        return error


@dataclass(frozen=True)
class StageRun:
    block: BlockRun
    seed: int
    schema: pa.Schema | None  # of the stage's output; None while it is being learned
    tool: Any  # what `Stage.set_up` returned in this process


class Stage(abc.ABC):
    """Frozen, picklable data. It keeps no state from one block to the next."""

    #: Whether a row's result is independent of the other rows in its block.
    row_wise: ClassVar[bool] = True
    #: Whether it gives at most one row for each input row.
    never_adds: ClassVar[bool] = True
    #: Whether only running it can tell the schema of its output.
    learns_schema: ClassVar[bool] = False
    #: The range of input rows that suits a block, given the cost of a row; None for a cheap stage.
    block_rows: ClassVar[range | None] = None
    #: How many rows a block should give, if each block wastes some of one.
    fewest_outputs: ClassVar[int] = 0

    @property
    @abc.abstractmethod
    def structure(self) -> str:
        """What a checkpoint must agree with. It leaves code out."""

    @property
    def label(self) -> str:
        return self.structure

    @property
    def keeps_count(self) -> bool:
        """Whether output row i always comes from input row i."""
        return False

    @property
    def code(self) -> Callable[..., Any] | None:
        return None

    def expansion(self, before: pa.RecordBatch, after: pa.RecordBatch) -> float:
        """Output rows for each input row, judging by a sample. Filters count as passing everything."""
        return 1 if self.never_adds else len(after) / len(before)

    def set_up(self) -> Any:
        """Runs once in each process."""
        return None

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        """Checks the input's schema, and gives the output's unless that must be learned."""
        return schema

    @abc.abstractmethod
    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        """Transforms a batch that has rows. None stands for no rows."""

    def column(self, schema: pa.Schema, name: str) -> pa.Field:
        if name not in schema.names:
            raise SchemaError(f"{self.label}: there is no column {name!r}; the columns are {schema.names}")
        return schema.field(name)
