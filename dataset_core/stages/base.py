"""The interface of a block stage, and what it is given while it runs."""

import abc
import itertools
import math
import time
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataset_core.arrays import picks
from dataset_core.errors import DataServiceError, SchemaError, UserFunctionError, shortened
from dataset_core.seeds import scramble
from dataset_core.stages.held import Held

MOST_TRACEBACK = 8000


@dataclass
class BlockRun:
    """The fate of one block as it passes through the stages. Its input rows are numbered from 0.

    A block is made of groups, and each group's result is the same in whichever block it is computed. So a block may
    stop after any group, and draws are seeded for each `draw_rows` of a group.
    """

    file: str
    place: str  # the block, for messages
    skip_errors: bool
    trace: Callable[[int], tuple[str, str] | None] | None = None  # an input row's file, and its place in words
    first_row: int = 0  # of its input, in the stream below
    group_rows: int = 0  # 0: it is one group, with one seed for each stage
    draw_rows: int = 0
    most_seconds: float = math.inf  # a stage stops the block once it has taken this long,
    most_rows: float = math.inf  # or has made this many rows
    origins: NDArray[np.int64] = field(default_factory=lambda: np.arange(0))  # the input row of each row in hand
    stop: int | None = None  # the input row at which it failed or stopped
    failure: DataServiceError | None = None
    skipped: list[int] = field(default_factory=list)  # input rows
    first_skipped: DataServiceError | None = None
    notes: dict[int, int] = field(default_factory=dict)  # a checksum for each group
    buckets: NDArray[np.uint8] | None = None
    held: Held = field(default_factory=Held)
    epoch: int = 0

    def group_of(self, origin: int) -> int:
        return origin // self.group_rows if self.group_rows else 0

    def note(self, values: NDArray[Any]) -> None:
        """Records what decided the rows of the group in hand, so that a recomputed one can be compared."""
        group = self.group_of(int(self.origins[0]))
        self.notes[group] = zlib.crc32(values.astype("<i8").tobytes(), self.notes.get(group, 0))

    def note_survivors(self, counts: NDArray[Any]) -> None:
        """Records how many rows came of each row in hand, up to the one at which the block stopped."""
        if not self.group_rows:
            self.note(counts)
        self.origins = np.repeat(self.origins[: len(counts)], counts.astype(np.intp))

    def reject(self, error: DataServiceError, row: int) -> bool:
        """Records a bad row. True if the block goes on without it, False if it ends there."""
        if self.skip_errors:
            self.skipped.append(int(self.origins[row]))
            self.first_skipped = self.first_skipped or error
        else:
            self.failure, self.stop = error, int(self.origins[row])
        return self.skip_errors

    def without(
        self, batch: pa.RecordBatch, bad: NDArray[np.intp], error: Callable[[int], DataServiceError]
    ) -> pa.RecordBatch:
        """Rejects some of the rows in hand. Gives the others, or those before the first if the block ends there."""
        if not len(bad):
            return batch
        kept = np.ones(len(batch), bool)
        kept[bad] = False
        if not all(self.reject(error(row), row) for row in bad.tolist()):
            kept = kept[: bad[0]]
        self.note_survivors(kept)
        return picks.take(batch, np.flatnonzero(kept))

    def stops_before(self, origin: int, began: float, rows_made: int) -> bool:
        """Ends the block before this input row's group, if a stage that `began` then has done enough."""
        if rows_made < self.most_rows and time.perf_counter() - began < self.most_seconds:
            return False
        self.failure, self.stop = None, origin - origin % self.group_rows
        return True

    def where(self, row: int | None) -> str:
        return self._trace(row)[1]

    def _trace(self, row: int | None) -> tuple[str, str]:
        found = None if row is None or self.trace is None else self.trace(int(self.origins[row]))
        return found or (self.file, self.place)

    def blame(self, cause: Exception, stage: str, row: int | None = None) -> UserFunctionError:
        file, place = self._trace(row)
        frames = cause.__traceback__ and cause.__traceback__.tb_next
        lines = map(shortened, traceback.format_exception(type(cause), cause, frames))
        trace, kind = shortened("".join(lines).rstrip(), MOST_TRACEBACK), type(cause).__name__
        text = f"{stage} raised {kind} on {place}: {shortened(str(cause))}\n\n{trace}"
        error = UserFunctionError(text, kind, stage, file)
        error.__cause__ = cause
        return error


@dataclass(frozen=True)
class StageRun:
    block: BlockRun
    seed: int
    schema: pa.Schema | None  # of the stage's output; None while it is being learned
    tool: Any  # what `Stage.set_up` returned in this process
    call_rows: int = 0  # the most that a function of many rows gets, unless it says so itself
    whole: bool = True  # False if a failure has cut the group short
    later: Sequence["Stage"] = ()  # the stages that follow it in this process

    def draws(self, rows_made: Callable[[], int] = int, *, seeded: bool = True) -> Iterator[tuple[range, int]]:
        """The stretches of the rows in hand that each have a seed. They end early if the block stops.

        For a stage that draws nothing, they need not be `seeded` and are whole groups.
        """
        block, origins, began = self.block, self.block.origins, time.perf_counter()
        if not block.group_rows:
            yield range(len(origins)), self.seed
            return
        firsts = origins - origins % block.group_rows % (block.draw_rows if seeded else block.group_rows)
        starts = np.concatenate(([0], (firsts[1:] != firsts[:-1]).nonzero()[0] + 1))
        seeds = (firsts[starts] + block.first_row).view(np.uint64) ^ np.uint64(self.seed)
        seeds = scramble(seeds) if seeded else seeds
        group = block.group_of(int(origins[0]))
        stretches = itertools.starmap(range, itertools.pairwise([*starts.tolist(), len(origins)]))
        for rows, first, seed in zip(stretches, firsts[starts].tolist(), seeds.tolist(), strict=True):
            before, group = group, first // block.group_rows
            if group != before and block.stops_before(first, began, rows_made()):
                return
            yield rows, seed


class Stage(abc.ABC):
    """Frozen, picklable data. It keeps no state from one block to the next."""

    #: Whether a row's result is independent of the other rows. If not, the stage is given one group at a time.
    row_wise: ClassVar[bool] = True
    #: Whether it gives at most one row for each input row.
    never_adds: ClassVar[bool] = True
    #: Whether only running it can tell the schema of its output.
    learns_schema: ClassVar[bool] = False
    #: Whether it calls a function on each row, and so takes any Python objects.
    takes_objects: ClassVar[bool] = False
    #: Whether it copes with the hidden column of `arrays.surprises`. If not, it gets only rows that fit their types.
    takes_surprises: ClassVar[bool] = False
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

    @property
    def may_reject(self) -> bool:
        """Whether it can find a row bad, which `skip_errors` then leaves out."""
        return self.code is not None

    def expansion(self, before: pa.RecordBatch, after: pa.RecordBatch) -> float:
        """Output rows for each input row, judging by a sample. Filters count as passing everything."""
        return 1 if self.never_adds else len(after) / len(before)

    def reads(self, column: str) -> bool:
        """Whether it needs this column in Arrow. If not, objects in it pass on to a later row function."""
        return not self.takes_objects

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


def reaches_row_function(column: str, stages: Iterable[Stage]) -> bool:
    """Whether the first of these stages to look at the column is a row function."""
    first = next((stage for stage in stages if stage.takes_objects or stage.reads(column)), None)
    return first is not None and first.takes_objects
