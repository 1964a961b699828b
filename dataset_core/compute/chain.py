"""Passing a batch through the block stages of one scan."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dataset_core.errors import DataServiceError, SchemaError
from dataset_core.plan.plan import Scan
from dataset_core.seeds import derive, seeded_globals
from dataset_core.stages.base import BlockRun, StageRun
from dataset_core.stages.builtin import Shuffle


@dataclass
class Passage:
    """The batch before the first stage and after each one. None is no rows."""

    batches: list[pa.RecordBatch | None]
    seconds: list[float] = field(default_factory=list)


class Chain:
    """A scan's stages in one process, with what they set up there."""

    def __init__(self, scan: Scan) -> None:
        self._stages, self._salt = scan.stages, scan.salt
        self._shuffled_already = scan.fully_permuted
        self._tools: dict[int, Any] = {}

    def run(self, batch: pa.RecordBatch, block: BlockRun, seed: int, schemas: Sequence[pa.Schema | None]) -> Passage:
        """Errors go to `block`; the rows before a bad one carry on through the later stages."""
        passage, rows = Passage([batch]), batch
        for number, (stage, schema) in enumerate(zip(self._stages, schemas, strict=True)):
            began, count = time.perf_counter(), 0 if rows is None else len(rows)
            if not count:
                rows = None
            elif not (self._shuffled_already and isinstance(stage, Shuffle)):
                salt = [self._salt] if self._salt and not isinstance(stage, Shuffle) else []
                rows = self._apply(number, rows, block, derive(seed, number, *salt), schema)
                if not stage.keeps_count or rows is None or len(rows) != count:
                    block.origins = None
            passage.batches.append(rows)
            passage.seconds.append(time.perf_counter() - began)
        return passage

    def _apply(
        self, number: int, batch: pa.RecordBatch, block: BlockRun, seed: int, schema: pa.Schema | None
    ) -> pa.RecordBatch | None:
        stage = self._stages[number]
        try:
            if number not in self._tools:
                # One seed for every process, so that they all build the same object.
                with seeded_globals(derive("set up", number)):
                    self._tools[number] = stage.set_up()
            with seeded_globals(seed) if stage.code else contextlib.nullcontext():
                return stage.apply(batch, StageRun(block, seed, schema, self._tools[number]))
        except SchemaError as error:
            block.failure = SchemaError(f"{stage.label} on {block.place}: {error}")
        except DataServiceError as error:
            block.failure = error
        except Exception as cause:
            block.failure = block.blame(cause, stage.label)
        return None
