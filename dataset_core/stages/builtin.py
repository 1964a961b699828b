"""Stages that run no user code."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.hashing import hash_column
from dataset_core.order.permutations import permutation
from dataset_core.seeds import scramble
from dataset_core.stages.base import Stage, StageRun


@dataclass(frozen=True)
class Select(Stage):
    takes_surprises = True

    columns: tuple[str, ...]

    @property
    def structure(self) -> str:
        return f"select({', '.join(self.columns)})"

    @property
    def keeps_count(self) -> bool:
        return True

    def reads(self, column: str) -> bool:
        return False

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        fields = [self.column(surprises.visible(schema), name) for name in self.columns]
        return pa.schema(fields + surprises.hidden(schema))

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        return surprises.select(batch, self.columns)


@dataclass(frozen=True)
class HashFilter(Stage):
    """One side of `split`."""

    takes_surprises = True

    key: str
    fraction: float
    salt: int
    below: bool

    @property
    def structure(self) -> str:
        return f"split({self.fraction}, key={self.key}, salt={self.salt:x})[{0 if self.below else 1}]"

    @property
    def label(self) -> str:
        return f"split(key={self.key})"

    def reads(self, column: str) -> bool:
        return column == self.key

    def output_schema(self, schema: pa.Schema) -> pa.Schema:
        hash_column(pa.nulls(0, self.column(surprises.visible(schema), self.key).type), self.key)
        return schema

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        keys = surprises.typed(surprises.select(batch, [self.key]))[0]
        hashes = scramble(hash_column(keys, self.key) ^ np.uint64(self.salt))
        keep = (hashes < np.uint64(int(self.fraction * 2**64))) == self.below
        run.block.note_survivors(keep)
        return picks.take(batch, np.flatnonzero(keep))


@dataclass(frozen=True)
class Shuffle(Stage):
    """Permutes the rows of a block. Its presence also permutes and interleaves the blocks."""

    row_wise = False
    takes_surprises = True

    seed: int
    window_rows: int | None

    @property
    def structure(self) -> str:
        return f"shuffle(seed={self.seed}" + (f", window_rows={self.window_rows})" if self.window_rows else ")")

    @property
    def label(self) -> str:
        return "shuffle"

    def reads(self, column: str) -> bool:
        return False

    def apply(self, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch:
        return picks.take(batch, permutation(len(batch), run.seed))
