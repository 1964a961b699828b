"""Running a few rows through a plan, to learn what each function returns and roughly what it costs."""

import contextlib
import itertools
import math
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dataset_core.arrays import picks, surprises
from dataset_core.arrays.types import is_settled
from dataset_core.compute.bundles import source_of
from dataset_core.compute.chain import Chain, Passage
from dataset_core.compute.origins import bytes_without
from dataset_core.compute.reading import SplitReader, no_rows, take_rows
from dataset_core.compute.sizes import Measures
from dataset_core.errors import SchemaError, SourceError
from dataset_core.order.blocks import handy_rows
from dataset_core.order.cutting import BLOCK_SECONDS, OVERRUN
from dataset_core.seeds import derive
from dataset_core.sources.base import PATIENCE_ROWS, IndexedSource, Source, Split
from dataset_core.stages.base import BlockRun, Stage
from dataset_core.stages.builtin import Shuffle
from dataset_core.stages.functions import MapBatches
from dataset_core.stages.packing import Pack

PLACES = 4
ROWS = 4  # from each place

Sample = tuple[pa.RecordBatch, str]  # and its file
Place = tuple[Split, int, int]  # the first row that the scan reads of it, and how many


def read_samples(
    source: Source, schema: pa.Schema, spans: Sequence[Place], skip_budget: int
) -> Generator[Sample, None, None]:
    """A few rows from several places; then ever more, from ever more places."""

    def batches(span: Place, start: int, size: int) -> Generator[pa.RecordBatch, None, None]:
        (split, first, rows), skipped = span, 0
        with contextlib.closing(
            SplitReader(source_of(source, split), split, schema, size, skip_errors=skip_budget > 0)
        ) as reader:
            while not source.counted or start < rows:
                stop = min(start + size, rows) if source.counted else start + size
                if isinstance(source, IndexedSource):
                    read = take_rows(source, range(first + start, first + stop), schema, split)
                else:
                    read = reader.read(first + start, first + stop)
                if read.failure and not len(read.batch):
                    raise read.failure
                skipped += read.skipped
                if read.first_skipped and skipped > skip_budget and not len(read.batch):
                    raise read.first_skipped
                if len(batch := read.batch):
                    yield batch
                if read.last:
                    return
                start, size = (
                    start + len(batch) + read.skipped,
                    max(size, int(min(4 * size, 4096, handy_rows(batch.nbytes / max(1, len(batch)))))),
                )

    def from_places(count: int, size: int) -> Iterator[Sample]:
        places = [(spans[0], 0, count * size)]
        if isinstance(source, IndexedSource) and spans[0][2] > count * size:
            places = [(spans[0], (spans[0][2] - size) * i // (count - 1), size) for i in range(count)]
        elif len(spans) >= count:
            places = [(spans[(len(spans) - 1) * i // (count - 1)], 0, size) for i in range(count)]
        found: list[pa.RecordBatch] = []
        for place in places:
            # Damage further on is reported when the stream gets there, after the good rows.
            with contextlib.suppress(SourceError), contextlib.closing(batches(*place)) as some:
                found += itertools.islice(some, 1)
        if found:
            yield pa.concat_batches(found), spans[0][0].file

    if not spans:
        return
    first = list(from_places(PLACES, ROWS))
    yield from first
    total = sum(rows for _, _, rows in spans)
    if total > PATIENCE_ROWS:
        yield from from_places(PLACES**2, ROWS)
    if not source.counted or sum(len(batch) for batch, _ in first) < total:
        for span in spans:
            yield from ((batch, span[0].file) for batch in batches(span, 0, 4 * PLACES * ROWS))


def schemas_after(stages: Iterable[Stage], schema: pa.Schema, learned: Iterable[pa.Schema | None]) -> list[pa.Schema]:
    """After each stage. A function that no row ever reaches has no columns, and neither has anything after it."""
    schemas = []
    for stage, its in zip(stages, learned, strict=False):
        schema = schema if stage.takes_surprises else surprises.visible(schema)
        schema = stage.output_schema(schema) if len(schema) else schema
        schemas.append(schema := (its or pa.schema([])) if stage.learns_schema else schema)
    return schemas


def _shown(passage: Passage) -> list[pa.Schema | None]:
    return [None if batch is None else batch.schema for batch in passage.batches[1:]]


class Trial:
    """One level's stages on the samples of its input."""

    def __init__(
        self, chain: Chain, schema: pa.Schema, samples: Iterator[Sample], skip_budget: int, *, real: bool = True
    ) -> None:
        """Unless the samples are `real` rows, that a filter drops them all says nothing."""
        self._patience = PATIENCE_ROWS if real else 0
        self._chain, self._stages, self._samples, self._seconds = chain, chain.stages, samples, math.inf
        self._best, self._file = Passage([no_rows(schema)]), ""
        schemas_after(self._stages, schema, itertools.repeat(None))  # an unknown column is reported before any row
        self._learn(schema, skip_budget)
        self.learned = _shown(self._best) or [None] * len(self._stages)
        self.schema = [schema, *schemas_after(self._stages, schema, self.learned)][-1]

    def samples(self) -> Iterator[Sample]:
        """Of its output."""
        if (best := self._best.batches[-1]) is not None and len(best):
            yield best, self._file
        for batch, file in self._samples:
            made = self._run(batch, file)[0].batches[-1]
            yield made if made is not None and made.schema == self.schema else no_rows(self.schema), file

    def measures(self) -> Measures:
        filled = [batch for batch in self._best.batches if batch is not None and len(batch)]
        if not filled:
            return Measures()
        for place, stage in enumerate(self._stages, 1):  # what `pack` keeps is not to change the order
            if isinstance(stage, Pack):
                filled[place:] = [each.drop_columns({*stage.keep} & {*each.column_names}) for each in filled[place:]]
        found = Measures(bytes_without(filled[-1]) / len(filled[-1]), bytes_without(filled[0]) / len(filled[0]))
        for stage, before, after in zip(self._stages, filled, filled[1:], strict=False):
            found.expansion *= stage.expansion(before, after) or 1
            found.work_bytes = max(found.work_bytes, found.expansion * bytes_without(after) / len(after))
            found.fewest_rows = max(found.fewest_rows, stage.fewest_outputs / found.expansion)
        found.seconds = self._seconds
        if any(isinstance(stage, MapBatches) and not stage.batch_size for stage in self._stages):
            found.call_rows = self._rows_of_a_slow_call(filled[0], handy_rows(found.work_bytes))
        return found

    def _run(
        self, batch: pa.RecordBatch, file: str, seed: int = 0, *, filters: bool = True
    ) -> tuple[Passage, BlockRun]:
        block = BlockRun(file, f"the first rows of {file or 'the input'}", skip_errors=True)
        seeds = [
            None
            if isinstance(stage, Shuffle)
            or not (filters or stage.learns_schema or stage.keeps_count or not stage.row_wise)
            else derive(seed, i)
            for i, stage in enumerate(self._stages)
        ]
        # A function may change its input.
        return self._chain.run(picks.copy(batch), block, seeds, [None] * len(seeds)), block

    def _learn(self, schema: pa.Schema, skip_budget: int) -> None:
        """Runs ever more rows until every function has shown what it returns."""
        best_score, seen, bad = (-1, 0), 0, 0
        needed = [i + 1 for i, stage in enumerate(self._stages) if stage.learns_schema or stage.fewest_outputs]
        for batch, file in self._samples:
            # Rows that a filter drops show the types as well as others, unless the function cannot take them.
            for filters in (True, False)[: 1 + (seen >= self._patience)] if len(batch) else ():
                if not (filters or self._patience) and best_score[1]:
                    break
                passage, block = self._run(batch, file, filters=filters)
                schemas_after(self._stages, schema, _shown(passage))
                if block.failure and filters:
                    raise block.failure
                outputs: list[Any] = [passage.batches[i] for i in needed]
                rows = min((0 if each is None else len(each) for each in outputs), default=2 * ROWS)
                settled = rows > 0 and all(is_settled(kind) for each in outputs for kind in each.schema.types)
                bad += len(block.skipped) * filters
                self._seconds = min(self._seconds, sum(passage.seconds) / len(batch))
                if (settled, rows) > best_score:
                    self._best, self._file, best_score = passage, file, (settled, rows)
                if block.first_skipped and not best_score[1] and bad > skip_budget and filters:
                    raise block.first_skipped
            seen += len(batch) or PATIENCE_ROWS // 5
            few = any(not stage.row_wise for stage in self._stages if not isinstance(stage, MapBatches | Shuffle))
            if best_score >= (True, 1 if few else 2 * ROWS) or (best_score[1] > 0 and seen >= PATIENCE_ROWS):
                return
            if seen >= 50 * PATIENCE_ROWS:
                return self._take_declared(seen)

    def _take_declared(self, seen: int) -> None:
        for number, stage in enumerate(self._stages):
            if stage.learns_schema and self._best.batches[number + 1] is None:
                if not (declared := getattr(stage, "declared", None)):
                    raise SchemaError(
                        f"{stage.label} gave no row for the first {seen:,}, so its columns are unknown. "
                        "Name them all, with their types, in its schema=."
                    )
                self._best.batches[number + 1] = no_rows(pa.schema(declared))

    def _rows_of_a_slow_call(self, batch: pa.RecordBatch, most: float) -> float:
        """How many rows make a `map_batches` call slow. Draws must not hang on that, so a random one has no limit."""
        rows, seconds, slow = len(batch), self._seconds * len(batch), OVERRUN * BLOCK_SECONDS
        while seconds * most / rows > OVERRUN**2 * slow and rows < most:  # one row's time says little of many's
            began = time.perf_counter()
            made = self._run(picks.take(batch, np.arange(rows) % len(batch)), self._file)[0].batches[-1]
            seconds = time.perf_counter() - began
            if seconds > slow:
                again = self._run(picks.take(batch, np.arange(rows) % len(batch)), self._file, seed=1)[0].batches[-1]
                return rows if made is not None and again is not None and made.equals(again) else math.inf
            if seconds * most / rows <= OVERRUN**2 * slow:
                break
            rows *= 4
            seconds *= 4
        return math.inf
