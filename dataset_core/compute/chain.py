"""Passing rows through the stages of one level."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks, surprises
from dataset_core.errors import DataServiceError, SchemaError, shortened
from dataset_core.seeds import derive, seeded_globals
from dataset_core.stages.base import MOST_TRACEBACK, BlockRun, Stage, StageRun
from dataset_core.stages.held import HELD, Held
from dataset_core.stages.results import joined


@dataclass
class Passage:
    """The batch before the first stage and after each one. None is no rows.

    Between row functions a column may stand for Python objects. Without schemas, each is shown as it would be stored.
    """

    batches: list[pa.RecordBatch | None]
    seconds: list[float] = field(default_factory=list)


class Chain:
    """Stages in one process, with what they set up there."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self._tools: dict[int, Any] = {}

    def run(
        self,
        batch: pa.RecordBatch,
        block: BlockRun,
        seeds: Sequence[int | None],
        schemas: Sequence[pa.Schema | None],
        first: int = 0,
        call_rows: int = 0,
    ) -> Passage:
        """`batch` is whole groups of the block's input, from row `first` on. A stage without a seed is passed over.

        Errors go to `block`; the rows before a bad one carry on through the later stages.
        """
        passage, rows, trace = Passage([batch]), batch, block.trace
        block.origins, block.held = np.arange(first, first + len(batch)), Held()
        active = [None if seed is None else stage for stage, seed in zip(self.stages, seeds, strict=True)]
        for number, (stage, seed, schema) in enumerate(zip(self.stages, seeds, schemas, strict=True)):
            began = time.perf_counter()
            if rows is None or not len(rows):
                rows = None
            elif seed is not None:
                run = StageRun(block, seed, schema, None, call_rows, later=list(filter(None, active[number + 1 :])))
                rows = self._apply(number, rows, run) if stage.row_wise else self._apply_to_groups(number, rows, run)
                block.trace = block.trace if stage.row_wise or stage.keeps_count else None
                rows = self._store_objects(rows, run, passage) if block.held and rows is not None else rows
            block.origins = block.origins[: 0 if rows is None else len(rows)]
            passage.batches.append(block.held.shown(rows) if schema is None and rows is not None else rows)
            passage.seconds.append(time.perf_counter() - began)
        block.trace, block.held = trace, Held()
        return passage

    def _store_objects(self, batch: pa.RecordBatch, run: StageRun, passage: Passage) -> pa.RecordBatch | None:
        """Puts into Arrow what the next stage needs there, or all if there is none."""
        block, learning = run.block, run.schema is None
        names = [name for name in block.held.among(batch) if not run.later or run.later[0].reads(name)]
        if not (names and len(batch)):
            return batch if len(batch) else None
        try:
            batch = block.held.stored(batch, names, learning=learning)
        except SchemaError as error:
            block.failure, block.stop = _placed(error, block.held[names[0]].maker, block), int(block.origins[0])
            return None
        for name in names if learning else ():
            _settle(passage, batch.schema.field(name))
        return batch

    def _apply_to_groups(self, number: int, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        block, origins, began = run.block, run.block.origins, time.perf_counter()
        size, outputs, kept = block.group_rows, list[pa.RecordBatch](), [origins[:0]]
        groups = range(block.group_of(int(origins[0])), block.group_of(int(origins[-1])) + 1)
        edges = [*origins.searchsorted([group * size for group in groups]).tolist(), len(origins)]
        for group, (start, stop) in zip(groups, itertools.pairwise(edges), strict=True):
            if start == stop:
                continue
            if start and block.stops_before(group * size, began, sum(map(len, outputs))):
                break
            block.origins, failure = origins[start:stop], block.failure
            whole = failure is None or (size > 0 and (group + 1) * size <= (block.stop or 0))
            seed = derive(run.seed, block.first_row + group * size) if size else run.seed
            output = self._apply(number, batch[start:stop], replace(run, seed=seed, whole=whole))
            if output is not None and len(output):
                # The stage may use its memory again for the next group.
                outputs.append(picks.copy(output) if stop < len(origins) else output)
                kept.append(origins[start:stop] if len(output) == stop - start else np.full(len(output), group * size))
            if block.failure is not failure:
                break
        block.origins = np.concatenate(kept)
        try:
            return joined(outputs)
        except SchemaError as error:
            block.failure, block.stop = _placed(error, self.stages[number].label, block), int(origins[0])
            return None

    def _apply(self, number: int, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        stage, block, first = self.stages[number], run.block, int(run.block.origins[0])
        try:
            if number not in self._tools:
                # One seed for every process, so that they all build the same object.
                with seeded_globals(derive("set up", number)):
                    self._tools[number] = stage.set_up()
            batch = block.held.unpickled(batch) if stage.takes_objects else batch
            batch = batch if stage.takes_surprises else surprises.typed(batch)
            return stage.apply(batch, replace(run, tool=self._tools[number]))
        except SchemaError as error:
            block.failure = _placed(error, stage.label, block)
        except DataServiceError as error:
            block.failure = error
        except Exception as cause:
            block.failure = block.blame(cause, stage.label)
        block.stop = first
        return None


def _placed(error: SchemaError, label: str, block: BlockRun) -> SchemaError:
    return SchemaError(f"{label} on {block.place}: {shortened(str(error), MOST_TRACEBACK)}")


def _settle(passage: Passage, column: pa.Field) -> None:
    """Gives a column's type to the batches just before, which had none for it until a filter dropped some rows."""
    for place, batch in reversed(list(enumerate(passage.batches))):
        index = -1 if batch is None else batch.schema.get_field_index(column.name)
        if batch is None or index < 0 or batch.schema.types[index] != HELD:
            return
        passage.batches[place] = batch.set_column(index, column, pa.nulls(len(batch), column.type))
