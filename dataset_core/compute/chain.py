"""Passing rows through the stages of one level."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks
from dataset_core.errors import DataServiceError, SchemaError
from dataset_core.seeds import derive, seeded_globals
from dataset_core.stages.base import BlockRun, Stage, StageRun


@dataclass
class Passage:
    """The batch before the first stage and after each one. None is no rows."""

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
        block.origins = np.arange(first, first + len(batch))
        for number, (stage, seed, schema) in enumerate(zip(self.stages, seeds, schemas, strict=True)):
            began = time.perf_counter()
            if rows is None or not len(rows):
                rows = None
            elif seed is not None:
                run = StageRun(block, seed, schema, None, call_rows)
                rows = self._apply(number, rows, run) if stage.row_wise else self._apply_to_groups(number, rows, run)
                block.trace = block.trace if stage.row_wise or stage.keeps_count else None
            block.origins = block.origins[: 0 if rows is None else len(rows)]
            passage.batches.append(rows)
            passage.seconds.append(time.perf_counter() - began)
        block.trace = trace
        return passage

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
                outputs.append(picks.gather([output], None) if stop < len(origins) else output)
                kept.append(origins[start:stop] if len(output) == stop - start else np.full(len(output), group * size))
                run = replace(run, schema=run.schema or output.schema)
            if block.failure is not failure:
                break
        block.origins = np.concatenate(kept)
        return pa.concat_batches(outputs) if len(outputs) > 1 else next(iter(outputs), None)

    def _apply(self, number: int, batch: pa.RecordBatch, run: StageRun) -> pa.RecordBatch | None:
        stage, block, first = self.stages[number], run.block, int(run.block.origins[0])
        try:
            if number not in self._tools:
                # One seed for every process, so that they all build the same object.
                with seeded_globals(derive("set up", number)):
                    self._tools[number] = stage.set_up()
            return stage.apply(batch, replace(run, tool=self._tools[number]))
        except SchemaError as error:
            block.failure = SchemaError(f"{stage.label} on {block.place}: {error}")
        except DataServiceError as error:
            block.failure = error
        except Exception as cause:
            block.failure = block.blame(cause, stage.label)
        block.stop = first
        return None
